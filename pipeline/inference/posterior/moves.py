"""Gibbs moves on the integer counts of the leaves, given the rates of their negative binomial prior.

A move adds t times a *direction* to the counts. A direction has up to four entries with alternating signs. The first
and the last are cells of a leaf, and the other two of its partner, which may be the same leaf. Along it the log
likelihood is quadratic in t, so t is drawn from its exact conditional distribution within a randomly placed window.
"""

import math
from typing import NamedTuple

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros
from numpy import uint64

from geography.arrays import Floats, Ints, compile_scalar_kernel
from pipeline.inference.posterior.variates import advance_state, compile_inlined, create_generator, draw_uniform

EXACT_PRECISION = 1e30  # of an exact invariant
NO_LABELS = np.zeros(0, uint64)
_MIN_WINDOW, _MAX_WINDOW = 8, 256
_MAX_EXPONENT, _MAX_WEIGHT = 200.0, 1e100  # prevent overflow while the chain is far from the measurements
_LEAVES_PER_PIVOT, _MAX_THINNING = 8, 11.0
# A move in one leaf mostly visits rare cells that have persons, since those mix slowest. Both factors multiply a shape.
_THINNING_FACTOR, _VISIT_FACTOR = 6.0, 2.0  # the odds against a visit; and the relative probability of one at 0

type _Pair = tuple[uint64, uint64]
type _Cells = tuple[uint64, uint64, uint64, uint64]
# A count, its shape, its probability, and the probability of the move's selection if the count is 0.
type _Entry = tuple[float, float, float, float]
type _Entries = tuple[_Entry, _Entry, _Entry, _Entry]
_FLAT_ENTRY = (2.0 * _MAX_WINDOW, 1.0, 1.0, 1.0)  # has equal masses throughout any window


class CountState(NamedTuple):
    """The counts, and the sums of them that the likelihood and the bounds read. Index arrays are unsigned, for speed.

    A *row* has the cells of one observation in one area. It starts with an unused position, for filtered-out cells.
    """

    counts: Ints  # [leaf, slot]
    slots: Ints  # [cell]: by descending frequency, as are the positions in a row, so that few cache lines are read
    nonzero_bits: Ints  # [leaf, cell // 64]: bit cell % 64 is set if the count is not 0
    rows: Ints  # [leaf, observation]: the row of the leaf's ancestor
    row_starts: Ints  # [row]: the offset into `residuals`
    precisions: Floats  # [row]
    residuals: Ints  # each observed value minus the corresponding sum of `counts`
    columns: Ints  # [cell + 1, observation]: the position in a row. The last cell stands for no cell
    bound_members: Ints  # [cell + 1, bound]: 1 if the bound counts the cell, otherwise 0
    slack: Ints  # [leaf, bound, 2]: the distance to the lower and to the upper bound


class CountPrior(NamedTuple):
    """Independent negative binomial counts, with shape `rates[group, cell] * weights[leaf, class]`."""

    group_of_leaf: Ints
    class_of_cell: Ints
    rates: Floats  # [group, cell]
    weights: Floats  # [leaf, class]
    probabilities: Floats  # [class]: the limit of the ratio of consecutive masses
    support_starts: Ints  # [group + 1]: offsets into `support`
    support: Ints  # the cells with a positive rate in each group


class Moves(NamedTuple):
    """Moves in which a cell changes by t, for several cells of each of `leaves`.

    Attributes:
        leaves: The leaves.
        partners: The partner of each.
        is_mirrored: If set, the partner gets the opposite of the leaf's changes, and each cell that is nonzero in
            either is visited. Otherwise a random subset of the leaf's support is.
        atom_of_cell: If not empty, a random *pivot* cell of the same atom changes by -t: in the leaf if `is_mirrored`,
            and otherwise in the partner.
        digits: If not empty, the part of each cell's index that some attributes contribute. The cell and the pivot
            then both change by t, and the two cells that result from exchanging those attributes by -t.
        is_thorough: Whether each leaf gets pivots of its own, and every nonzero count is visited.
    """

    leaves: Ints
    partners: Ints
    is_mirrored: bool
    atom_of_cell: Ints = NO_LABELS
    digits: Ints = NO_LABELS
    is_thorough: bool = False


class Workspace(NamedTuple):
    """The state of the random generator, and the scratch arrays of the kernels."""

    generator: Ints
    rows: Ints  # [row, 3]: the offsets of the leaf's and the partner's row in an observation, and its index
    row_precisions: Floats  # [row, 2]: those of the two rows
    candidates: Ints  # [cell]: the cells that a leaf's moves visit
    pivots: Ints  # [atom]
    atom_rates: Floats  # [atom]


def create_workspace(rng: np.random.Generator, state: CountState) -> Workspace:
    """Return a workspace for `state`, with a generator that is seeded from `rng`."""
    cell_count, observation_count = state.counts.shape[1], state.rows.shape[1]
    return Workspace(
        generator=create_generator(rng),
        rows=np.zeros((observation_count, 3), uint64),
        row_precisions=np.zeros((observation_count, 2)),
        candidates=np.zeros(cell_count, uint64),
        pivots=np.zeros(cell_count, uint64),
        atom_rates=np.zeros(cell_count),
    )


@compile_scalar_kernel
def apply_moves(state: CountState, prior: CountPrior, moves: Moves, work: Workspace) -> None:
    """Apply `moves` to `state`. Each leaves the posterior of the counts invariant."""
    is_mirrored, has_pivot, has_digits = moves.is_mirrored, len(moves.atom_of_cell) > 0, len(moves.digits) > 0
    entry_count = 4 if has_digits or (is_mirrored and has_pivot) else 2 if is_mirrored or has_pivot else 1
    previous, max_thinning = uint64(0), 0.0 if moves.is_thorough else _MAX_THINNING
    for index in range(len(moves.leaves)):
        leaves = leaf, partner = moves.leaves[index], moves.partners[index]
        row_count, group = _list_rows(state, leaves, is_mirrored, work), prior.group_of_leaf[partner]
        if has_pivot and (moves.is_thorough or index % _LEAVES_PER_PIVOT == 0 or group != previous):
            _draw_pivots(prior, partner, moves.atom_of_cell, work)
        previous = group
        if is_mirrored:
            size = _list_nonzero_cells(state.nonzero_bits, leaves, work.candidates)
        else:
            size = _select_cells(state, prior, leaf, max_thinning, not has_digits, work)
        for cell in work.candidates[:size]:
            visit_probability = 1.0 if is_mirrored else min(_VISIT_FACTOR * _get_shape(prior, leaf, cell), 1.0)
            # With digits, an earlier move may have changed the count, so zeros are thinned only now.
            if has_digits and not _get_count(state, leaf, cell) and draw_uniform(work.generator) >= visit_probability:
                continue
            cells = _create_direction(moves, cell, uint64(len(state.slots)), work)
            if cells[0] == cells[3] or (cells[0] == cells[1] and leaf == partner):
                continue
            entries = _load_entries(state, prior, leaves, cells, entry_count, visit_probability)
            lower, upper = _find_limits(state, leaves, cells, entries)
            if lower == upper:
                continue
            gradient, curvature = _compute_derivatives(state, cells, entry_count, row_count, work)
            if curvature >= EXACT_PRECISION:
                continue
            step = _draw_step(gradient, curvature, (lower, upper), entries, entry_count, work.generator)
            for entry in range(entry_count if step else 0):
                side, change = uint64(0 < entry < 3), -step if entry & 1 else step
                _add_count(state, partner if side else leaf, side, cells[entry], change, row_count, work)


@compile_inlined
def _get_count(state: CountState, leaf: uint64, cell: uint64) -> int:
    count: int = state.counts[leaf, state.slots[cell]]
    return count


@compile_inlined
def _get_shape(prior: CountPrior, leaf: uint64, cell: uint64) -> float:
    shape: float = prior.rates[prior.group_of_leaf[leaf], cell] * prior.weights[leaf, prior.class_of_cell[cell]]
    return shape


@compile_inlined
def _draw_pivots(prior: CountPrior, leaf: uint64, atom_of_cell: Ints, work: Workspace) -> None:
    """Draw each atom's pivot, by reservoir sampling in proportion to the shapes. These do not depend on the counts."""
    group, weights, generator_state = prior.group_of_leaf[leaf], prior.weights[leaf], work.generator[0]
    rates = prior.rates[group]
    support = prior.support[prior.support_starts[group] : prior.support_starts[group + uint64(1)]]
    for cell in support:
        work.atom_rates[atom_of_cell[cell]] = 0
    for cell in support:
        atom, shape = atom_of_cell[cell], rates[cell] * weights[prior.class_of_cell[cell]]
        work.atom_rates[atom] += shape
        generator_state, uniform = advance_state(generator_state)
        if uniform * work.atom_rates[atom] <= shape:
            work.pivots[atom] = cell
    work.generator[0] = generator_state


@compile_inlined
def _select_cells(
    state: CountState, prior: CountPrior, leaf: uint64, max_thinning: float, thins_zeros: bool, work: Workspace
) -> uint64:
    """Write a random subset of the support of `leaf` to `work.candidates`, and return its size."""
    group, weights, generator_state = prior.group_of_leaf[leaf], prior.weights[leaf], work.generator[0]
    rates = prior.rates[group]
    support = prior.support[prior.support_starts[group] : prior.support_starts[group + uint64(1)]]
    nonzero_bits, size, min_odds = state.nonzero_bits[leaf], uint64(0), 0.0 if thins_zeros else 1.0
    for cell in support:
        shape = rates[cell] * weights[prior.class_of_cell[cell]]
        generator_state, uniform = advance_state(generator_state)
        threshold = uniform * (1 + min(_THINNING_FACTOR * shape, max_thinning))
        is_nonzero = (nonzero_bits[cell >> uint64(6)] >> (cell & uint64(63))) & uint64(1)
        if (threshold < 1) & (is_nonzero | (threshold < _VISIT_FACTOR * shape + min_odds)):
            work.candidates[size] = cell
            size += uint64(1)
    work.generator[0] = generator_state
    return size


@compile_inlined
def _list_rows(state: CountState, leaves: _Pair, is_mirrored: bool, work: Workspace) -> int:
    """Set the rows of `work` to those that a move may change, and return their number."""
    size = 0
    for observation in range(state.rows.shape[1]):
        first, second = state.rows[leaves[0], observation], state.rows[leaves[1], observation]
        if first != second or not is_mirrored:
            work.rows[size, 0], work.rows[size, 1] = state.row_starts[first], state.row_starts[second]
            work.rows[size, 2] = observation
            work.row_precisions[size, 0], work.row_precisions[size, 1] = (
                state.precisions[first],
                state.precisions[second],
            )
            size += 1
    return size


@compile_inlined
def _list_nonzero_cells(nonzero_bits: Ints, leaves: _Pair, buffer: Ints) -> uint64:
    """Write the cells that are nonzero in either of `leaves` to `buffer`, in order, and return their number."""
    size = uint64(0)
    for word in range(nonzero_bits.shape[1]):
        bits = nonzero_bits[leaves[0], word] | nonzero_bits[leaves[1], word]
        while bits:
            buffer[size] = uint64(64 * word) + trailing_zeros(bits)  # type: ignore[call-arg]
            bits &= bits - uint64(1)
            size += uint64(1)
    return size


@compile_inlined
def _create_direction(moves: Moves, cell: uint64, no_cell: uint64, work: Workspace) -> _Cells:
    """Return the cell of each entry of the direction that `moves` has for `cell`, padded with `no_cell`."""
    if not len(moves.atom_of_cell):
        return cell, cell if moves.is_mirrored else no_cell, no_cell, no_cell
    pivot = work.pivots[moves.atom_of_cell[cell]]
    if len(moves.digits):
        shift = moves.digits[pivot] - moves.digits[cell]
        return cell, cell + shift, pivot, pivot - shift
    return (cell, cell, pivot, pivot) if moves.is_mirrored else (cell, pivot, no_cell, no_cell)


@compile_inlined
def _load_entry(state: CountState, prior: CountPrior, leaf: uint64, cell: uint64, visit_probability: float) -> _Entry:
    probability = prior.probabilities[prior.class_of_cell[cell]]
    return float(_get_count(state, leaf, cell)), _get_shape(prior, leaf, cell), probability, visit_probability


@compile_inlined
def _load_entries(
    state: CountState, prior: CountPrior, leaves: _Pair, cells: _Cells, entry_count: int, visit_probability: float
) -> _Entries:
    """Return the entries of a direction, padded with `_FLAT_ENTRY`."""
    first = _load_entry(state, prior, leaves[0], cells[0], visit_probability)
    second = _load_entry(state, prior, leaves[1], cells[1], 1.0) if entry_count > 1 else _FLAT_ENTRY
    if entry_count < 4:
        return first, second, _FLAT_ENTRY, _FLAT_ENTRY
    third = _load_entry(state, prior, leaves[1], cells[2], 1.0)
    return first, second, third, _load_entry(state, prior, leaves[0], cells[3], 1.0)


@compile_inlined
def _find_limits(state: CountState, leaves: _Pair, cells: _Cells, entries: _Entries) -> tuple[int, int]:
    """Return the range of t that keeps `entries` non-negative and the bounds satisfied."""
    (leaf, partner), members, slack = leaves, state.bound_members, state.slack
    lower, upper = -int(min(entries[0][0], entries[2][0])), int(min(entries[1][0], entries[3][0]))
    for bound in range(members.shape[1]):
        # Each change is -1, 0 or 1, since the cells of a bound are a product of sets of categories.
        change = members[cells[0], bound] - members[cells[3], bound]
        partner_change = members[cells[2], bound] - members[cells[1], bound]
        if leaf == partner:
            change, partner_change = change + partner_change, 0
        for changed_leaf, sign in ((leaf, change), (partner, partner_change)):
            if sign:
                lower = max(lower, -slack[changed_leaf, bound, uint64(sign < 0)])
                upper = min(upper, slack[changed_leaf, bound, uint64(sign > 0)])
    return lower, upper


@compile_inlined
def _compute_derivatives(
    state: CountState, cells: _Cells, entry_count: int, row_count: int, work: Workspace
) -> tuple[float, float]:
    """Return the first and the negated second derivative of the log likelihood in t, at t = 0."""
    columns, residuals, gradient, curvature = state.columns, state.residuals, 0.0, 0.0
    for row in range(row_count):
        start, partner_start, observation = work.rows[row, 0], work.rows[row, 1], work.rows[row, 2]
        a, b, is_shared = columns[cells[0], observation], columns[cells[1], observation], start == partner_start
        # For the entries of the leaf and of the partner: their residuals, their squared norms, and their product.
        total, partner_total = (a != 0) * residuals[start + a], (b != 0) * -residuals[partner_start + b]
        norm, partner_norm, product = int(a != 0), int(b != 0), -_multiply_columns(a, b)
        if entry_count == 4:
            c, d = columns[cells[2], observation], columns[cells[3], observation]
            total -= (d != 0) * residuals[start + d]
            partner_total += (c != 0) * residuals[partner_start + c]
            norm += (d != 0) - 2 * _multiply_columns(a, d)
            partner_norm += (c != 0) - 2 * _multiply_columns(b, c)
            product += _multiply_columns(a, c) + _multiply_columns(d, b) - _multiply_columns(d, c)
        if is_shared:  # summed as integers, since an exact invariant's precision would absorb every other term
            gradient += work.row_precisions[row, 0] * (total + partner_total)
            curvature += work.row_precisions[row, 0] * (norm + partner_norm + 2 * product)
        else:
            gradient += work.row_precisions[row, 0] * total + work.row_precisions[row, 1] * partner_total
            curvature += work.row_precisions[row, 0] * norm + work.row_precisions[row, 1] * partner_norm
    return gradient, curvature


@compile_inlined
def _multiply_columns(first: int, second: int) -> int:
    """Return the inner product of the unit vectors of two columns. That of column 0 is the zero vector."""
    return int((first != 0) & (first == second))


@compile_inlined
def _add_count(
    state: CountState, leaf: uint64, side: uint64, cell: uint64, change: int, row_count: int, work: Workspace
) -> None:
    """Add `change`, which is not 0, to `cell` in `leaf`. `side` is 1 if that is the move's partner, otherwise 0."""
    count = _get_count(state, leaf, cell)
    state.counts[leaf, state.slots[cell]] = count + change
    state.nonzero_bits[leaf, cell >> uint64(6)] ^= uint64((count == 0) | (count == -change)) << (cell & uint64(63))
    for bound in range(state.slack.shape[1]):
        if state.bound_members[cell, bound]:
            state.slack[leaf, bound, 0] += change
            state.slack[leaf, bound, 1] -= change
    for row in range(row_count):
        state.residuals[work.rows[row, side] + state.columns[cell, work.rows[row, 2]]] -= change


@compile_inlined
def _draw_step(
    gradient: float, curvature: float, limits: tuple[int, int], entries: _Entries, entry_count: int, generator: Ints
) -> int:
    """Draw t within `limits`, where the log likelihood is `gradient` * t - `curvature` * t**2 / 2."""
    (lower, upper), (first, second, third, fourth) = limits, entries
    if upper - lower >= _MIN_WINDOW:
        mean, complement = first[1] * first[2], (1 - first[2]) ** 2
        variance = (complement + mean) / (complement + curvature * (complement + mean))
        window = min(_MIN_WINDOW + int(2 * math.sqrt(variance)), _MAX_WINDOW)
        offset = int(draw_uniform(generator) * window)
        lower, upper = max(lower, -offset), min(upper, window - 1 - offset)
    result, total, decay = 0, 1.0, math.exp(-curvature) if upper - lower > 1 else 0.0
    for side in range(2):
        sign, step_count = (-1, -lower) if side else (1, upper)
        weight, ratio = 1.0, math.exp(min(sign * gradient - curvature / 2, _MAX_EXPONENT)) if step_count else 0.0
        for step in range(step_count):
            numerator, denominator = _compute_mass_ratio(first, second, step)
            if entry_count == 4:
                factor, divisor = _compute_mass_ratio(third, fourth, step)
                numerator, denominator = numerator * factor, denominator * divisor
            weight = min(weight * (ratio * numerator / denominator), _MAX_WEIGHT)
            total, ratio = total + weight, ratio * decay
            result += (draw_uniform(generator) * total < weight) * (sign * (step + 1) - result)  # reservoir sampling
        first, second, third, fourth = second, first, fourth, third
    return result


@compile_inlined
def _compute_mass_ratio(rising: _Entry, falling: _Entry, step: int) -> tuple[float, float]:
    """Return the numerator and denominator of the prior's ratio from `step` to `step` + 1 transferred persons."""
    higher, lower = rising[0] + step, falling[0] - step - 1
    numerator = (higher + rising[1]) * rising[2] * (lower + max(falling[3], min(lower, 1.0)))
    return numerator, (lower + falling[1]) * falling[2] * (higher + max(rising[3], min(higher, 1.0)))


@compile_scalar_kernel
def collect_entries(state: CountState, entries: Ints, buffer: Ints) -> None:
    """Write the leaf, cell and value of each nonzero count to the rows of `entries`. `buffer` has shape [cell]."""
    size = 0
    for leaf in range(len(state.counts)):
        for cell in buffer[: _list_nonzero_cells(state.nonzero_bits, (uint64(leaf), uint64(leaf)), buffer)]:
            entries[0, size], entries[1, size], entries[2, size] = leaf, cell, state.counts[leaf, state.slots[cell]]
            size += 1
