"""Rounds a fit by error diffusion, keeping the parent's cells and each sibling's atoms exactly.

Most fitted counts are small fractions, so rounding each one alone would ruin the sums. Each cell's remaining persons
go instead to the siblings whose sums are furthest below their fit so far. Any sibling may take any cell of an atom in
which it has room, so this never fails. Exchanges between siblings then repair the choices that were forced at the end.
"""

from typing import NamedTuple

import numpy as np

from geography.arrays import Floats, Ints, compile_kernel, compute_offsets, mix_bits

_CELL_WEIGHT, _ATOM_WEIGHT = 0.3, 3.0  # of an error in one cell and in an atom, relative to one in a table
_IMPLAUSIBILITY = 0.1  # the penalty for giving a person to a cell, times the square root of its fitted fraction
_EXCHANGE_CANDIDATES = 16


class RoundedSums(NamedTuple):
    """The sums to keep near the fit: each cell's `groups`, [cell, partition], and each partition's `weights`.

    No exchange is sought for a person whose own move would gain less than `min_exchange_gain` times the total weight.
    """

    groups: Ints
    weights: Floats
    min_exchange_gain: float = 0.0


def round_counts(fit: Floats, sums: RoundedSums, atoms: Ints, totals: Ints, parent: Ints | None, salt: Ints) -> Ints:
    """Return integer counts, [cell, sibling], near `fit`.

    Args:
        fit: Non-negative counts that nearly satisfy `totals` and `parent`.
        sums: The sums to keep near those of `fit`.
        atoms: The atom of each cell.
        totals: The count of each [atom, sibling] in the result.
        parent: The count of each cell over all siblings; None for the root.
        salt: A number for each cell, whose hash orders the cells of an atom.
    """
    sibling_count = fit.shape[1]
    if parent is None:  # a second sibling takes what the root leaves of each ceiling
        parent = np.ceil(fit[:, 0] + 1e-6).astype(np.int64)
        fit = np.column_stack([fit, parent - fit[:, 0]])
        totals = np.column_stack([totals, np.bincount(atoms, parent).astype(np.int64) - totals[:, 0]])
    hashes = mix_bits(salt) >> np.uint64(32)
    if len(totals) == 1:
        order, atom_starts = hashes.argsort(), np.array([0, len(fit)])
    else:  # the largest atoms come last, since they have the most freedom to correct the errors of the others
        atom_order = totals.sum(axis=1).argsort(kind="stable")
        order = (atom_order.argsort()[atoms] << 32 | hashes.view(np.int64)).argsort()
        atom_starts = compute_offsets(np.bincount(atoms)[atom_order])
    counts, deficits = _diffuse_errors(fit, sums, atoms, totals.copy(), parent, order)
    _exchange_persons(fit, sums, counts, deficits, order, atom_starts)
    return counts[:, :sibling_count]


@compile_kernel
def _diffuse_errors(
    fit: Floats, sums: RoundedSums, atoms: Ints, room: Ints, parent: Ints, order: Ints
) -> tuple[Ints, Floats]:
    """Return the counts, and by how much each [group, sibling] is below its fit."""
    groups, weights, _ = sums
    sibling_count = fit.shape[1]
    counts, remainders = np.empty(fit.shape, np.int32), parent.copy()
    for cell in range(len(fit)):
        atom = np.uint64(atoms[cell])
        for sibling in range(sibling_count):
            count = min(np.int64(fit[cell, sibling]), room[atom, sibling], remainders[cell])
            counts[cell, sibling] = count
            room[atom, sibling] -= count
            remainders[cell] -= count
    deficits = np.zeros((groups.max() + 1 if groups.size else 0, sibling_count))
    atom_deficits = np.zeros(room.shape)
    scores, fractions, step = np.empty(sibling_count), np.empty(sibling_count), weights.sum()
    for cell in order:
        atom = np.uint64(atoms[cell])
        for sibling in range(sibling_count):
            fractions[sibling] = fraction = fit[cell, sibling] - counts[cell, sibling]
            atom_deficits[atom, sibling] += fraction
            scores[sibling] = _CELL_WEIGHT * fraction + _ATOM_WEIGHT * atom_deficits[atom, sibling]
            scores[sibling] -= _IMPLAUSIBILITY / (np.sqrt(abs(fraction)) + 1e-3)
        for partition, weight in enumerate(weights):
            group = np.uint64(groups[cell, partition])
            for sibling in range(sibling_count):
                deficits[group, sibling] += fractions[sibling]
                scores[sibling] += weight * deficits[group, sibling]
        for _ in range(remainders[cell]):
            best, best_score = -1, -np.inf
            for sibling in range(sibling_count):
                if scores[sibling] > best_score and room[atom, sibling] > 0:
                    best, best_score = sibling, scores[sibling]
            if best < 0:
                raise ArithmeticError("the atoms of a sibling group do not sum to those of its parent")
            counts[cell, best] += 1
            room[atom, best] -= 1
            atom_deficits[atom, best] -= 1
            scores[best] -= step + _CELL_WEIGHT + _ATOM_WEIGHT
            for partition in range(len(weights)):
                deficits[groups[cell, partition], best] -= 1
    return counts, deficits


@compile_kernel
def _exchange_persons(
    fit: Floats, sums: RoundedSums, counts: Ints, deficits: Floats, order: Ints, atom_starts: Ints
) -> None:
    """For each cell, try to move a person to the sibling that lacks one most, in exchange for one of the same atom."""
    groups, weights, min_exchange_gain = sums
    sibling_count, min_gain = fit.shape[1], min_exchange_gain * weights.sum()
    scores, differences = np.empty(sibling_count), np.empty(len(weights))
    for atom in range(len(atom_starts) - 1):
        cells = order[atom_starts[atom] : atom_starts[atom + 1]]
        starts, occupied = _list_occupied_cells(counts, cells)
        for cell in cells:
            for sibling in range(sibling_count):
                scores[sibling] = _CELL_WEIGHT * (fit[cell, sibling] - counts[cell, sibling])
            for partition, weight in enumerate(weights):
                group = np.uint64(groups[cell, partition])
                for sibling in range(sibling_count):
                    scores[sibling] += weight * deficits[group, sibling]
            source, target, lowest, highest = -1, -1, np.inf, -np.inf
            for sibling in range(sibling_count):
                if scores[sibling] < lowest and counts[cell, sibling]:
                    source, lowest = sibling, scores[sibling]
                if scores[sibling] > highest and starts[sibling + 1] > starts[sibling] and fit[cell, sibling] > 1e-3:
                    target, highest = sibling, scores[sibling]
            if source < 0 or highest <= lowest:
                continue
            # Unsigned indices are not tested for wraparound, which would dominate the search.
            donor, recipient, row, own_gain = np.uint64(source), np.uint64(target), np.uint64(cell), 0.0
            for partition in range(len(weights)):
                group = np.uint64(groups[row, partition])
                differences[partition] = deficits[group, recipient] - deficits[group, donor]
                own_gain += weights[partition] * max(differences[partition] - 1, 0.0)
            if own_gain < min_gain:
                continue
            cell_gain = fit[row, recipient] - counts[row, recipient] - fit[row, donor] + counts[row, donor] - 2
            size = starts[target + 1] - starts[target]
            stride, best, best_gain = max(size // _EXCHANGE_CANDIDATES, 1), -1, 1e-9
            for index in range(starts[target] + cell % stride, starts[target + 1], stride):
                other = np.uint64(occupied[index])
                if other == row or not counts[other, recipient] or fit[other, donor] <= 1e-3:
                    continue
                # Half of the fall in the weighted sum of squared deficits.
                gain = cell_gain + fit[other, donor] - counts[other, donor]
                gain = _CELL_WEIGHT * (gain - fit[other, recipient] + counts[other, recipient])
                for partition in range(len(weights)):
                    group = np.uint64(groups[other, partition])
                    difference = differences[partition] + deficits[group, donor] - deficits[group, recipient]
                    gain += weights[partition] * (difference - 2 * (groups[other, partition] != groups[row, partition]))
                if gain > best_gain:
                    best, best_gain = index, gain
            if best >= 0:
                for moved, origin, destination in ((cell, source, target), (occupied[best], target, source)):
                    counts[moved, origin] -= 1
                    counts[moved, destination] += 1
                    for partition in range(len(weights)):
                        deficits[groups[moved, partition], origin] += 1
                        deficits[groups[moved, partition], destination] -= 1


@compile_kernel
def _list_occupied_cells(counts: Ints, cells: Ints) -> tuple[Ints, Ints]:
    """Return where each sibling's list starts, and the lists of those `cells` in which it has persons."""
    starts = np.zeros(counts.shape[1] + 1, np.int64)
    for cell in cells:
        for sibling in range(counts.shape[1]):
            starts[sibling + 1] += counts[cell, sibling] > 0
    starts = np.cumsum(starts)
    ends, occupied = starts.copy(), np.empty(starts[-1], np.int64)
    for cell in cells:
        for sibling in range(counts.shape[1]):
            if counts[cell, sibling]:
                occupied[ends[sibling]] = cell
                ends[sibling] += 1
    return starts, occupied
