"""Exchanges: units swap categories so that a *target* base cell gains a unit and no published cell changes.

Where the empty base cells are too many to list, exchanges select those that the search is likely to need. A *recipient*
in the area of the target takes the categories that it lacks from one or more *donors*. Each donor takes the recipient's
in return, and so moves to its *complement*, which is often an empty base cell.
"""

from collections.abc import Iterator, Sequence
from functools import cache, reduce
from itertools import chain, islice
from operator import and_
from typing import NamedTuple

import numpy as np
from scipy import sparse

from geography.arrays import Bools, Ints, compute_offsets
from pipeline.methods.suppress.groups import classify_categories, is_possible
from pipeline.model.records import ATTRIBUTE, Records
from pipeline.steps.cell_system import CellSystem, Slice

_DONOR_WINDOW = 400  # base cells with a capacity on either side of the target


class Exchanges(NamedTuple):
    """Each array has one entry per donor. `indices` numbers the exchanges, and the other arrays hold base cells."""

    indices: Ints
    targets: Ints
    recipients: Ints
    donors: Ints
    complements: Records

    def create_witnesses(self, new_bases: Ints, complement_bases: Ints, increases: Ints) -> sparse.csr_array:
        """Return candidate witnesses, each the sum of `increases[target]` consecutive exchanges of one target.

        `new_bases` maps the base cells to those of a system that also has the `complement_bases`. That system numbers
        `increases` and the columns of the result. Each exchange starts one witness, and the last ones wrap around.
        """
        _, firsts, rows = np.unique(self.indices, return_index=True, return_inverse=True)
        targets, exchanges = new_bases[self.targets[firsts]], np.arange(len(firsts))
        bases = np.concatenate([targets, complement_bases, new_bases[self.recipients[firsts]], new_bases[self.donors]])
        signs, rows = np.repeat([1, -1], len(bases) // 2), np.tile(np.append(exchanges, rows), 2)
        changes = sparse.csr_array((signs, (rows, bases)), (len(firsts), len(increases)))
        starts, ends = (np.searchsorted(self.targets[firsts], self.targets[firsts], side) for side in ("left", "right"))
        lengths = increases[targets] * (increases[targets] <= ends - starts)
        witnesses = np.repeat(exchanges, lengths)
        offsets = np.arange(len(witnesses)) - compute_offsets(lengths)[witnesses]
        terms = starts[witnesses] + (witnesses + offsets) % (ends - starts)[witnesses]
        return sparse.csr_array((np.ones_like(terms), (witnesses, terms)), (len(firsts), len(firsts))) @ changes


def list_exchanges(system: CellSystem, limits: Ints, capacities: Ints, priorities: Ints) -> Exchanges:
    """Return up to `limits[base]` exchanges per base cell, in the order of their targets.

    `capacities` are the units that each base cell can give up, and `priorities` rank the donors.
    """
    examples, queries = system.representatives, [table.query for table in system.design.tables]
    classes = [classify_categories(queries, index)[values] for index, values in enumerate(examples.categories)]
    features = np.column_stack([*classes, system.cells_of_base[:, : len(system.slices)]]).astype(np.int32)
    occupied, matcher = np.flatnonzero(capacities), _Matcher(system.slices, len(classes))
    # A base cell that is the only non-empty one in a published cell has no donor there.
    cell_counts = np.append(system.sum_by_cell(system.base_counts), -1)
    is_sole_member = (cell_counts[features[:, len(classes) :]] == system.base_counts[:, None]).any(axis=1)
    donor_features = np.ascontiguousarray(features[occupied].T)
    ranks = np.argsort(np.argsort(-priorities[occupied], kind="stable")).astype(np.int32)
    rows, exchange_count = [], 0
    for target in np.flatnonzero((limits > 0) & ~is_sole_member).tolist():
        position = int(np.searchsorted(occupied, target))
        window = slice(max(position - _DONOR_WINDOW, 0), position + _DONOR_WINDOW)
        order = np.argsort(ranks[window])
        order = order[occupied[window][order] != target]
        nearby, is_equal = occupied[window][order], donor_features[:, window] == features[target, :, None]
        recipients = np.flatnonzero(system.area_of_base[nearby] == system.area_of_base[target])
        matches = matcher.match_donors(is_equal.take(order, axis=1), recipients, capacities[nearby])
        for recipient, assignments in islice(matches, limits[target]):
            for donor, attributes in assignments:
                rows.append((exchange_count, target, nearby[recipient], nearby[donor], attributes))
            exchange_count += 1
    indices, targets, recipients, donors, swapped = np.array(rows, np.int64).reshape(-1, 5).T
    names = [name for name in examples.arrays if name.startswith(ATTRIBUTE)]
    sources = {name: np.where(swapped >> index & 1, recipients, donors) for index, name in enumerate(names)}
    complements = examples.take_rows(donors).with_arrays({name: examples.arrays[name][sources[name]] for name in names})
    kept = np.flatnonzero(~np.isin(indices, indices[~is_possible(system.design, complements)]))
    return Exchanges(indices[kept], targets[kept], recipients[kept], donors[kept], complements.take_rows(kept))


class _Matcher:
    """Features are the attributes, then the slices. Donors and attributes are bit sets, the preferred donor lowest."""

    def __init__(self, slices: Sequence[Slice], attribute_count: int) -> None:
        attributes = [1 << index for index in range(attribute_count)]  # that each feature depends on
        for slice_ in slices:
            query = slice_.table.query
            visible = {axis.attribute for axis, is_kept in zip(query.axes, slice_.has_axis, strict=True) if is_kept}
            attributes.append(sum(1 << index for index in visible.union(query.filtered_attributes)))
        self._attributes, self._attribute_count = np.array(attributes, np.int64), attribute_count
        self._get_components = cache(self._split_components)

    def match_donors(
        self, is_equal: Bools, recipients: Ints, counts: Ints
    ) -> Iterator[tuple[int, list[tuple[int, int]]]]:
        """Yield a recipient, and its donors with the attributes that each swaps.

        `is_equal`, with shape (features, base cells), compares each with the target. None is used more often than
        its entry of `counts`.
        """
        packed = np.packbits(is_equal, axis=1, bitorder="little")
        equal_bits = [int.from_bytes(row.tobytes(), "little") for row in packed]
        matching: dict[tuple[int, ...], int] = {}  # the donors that equal the target in those features
        remaining, available = counts.tolist(), (1 << len(counts)) - 1
        for recipient in chain.from_iterable(zip(recipients, recipients, strict=True)):
            if not remaining[recipient]:
                continue
            groups: list[list[int]] = []  # the candidate donors, and their attributes
            for attributes, features in self._get_components(is_equal[:, recipient].tobytes()):
                if features not in matching:
                    matching[features] = reduce(and_, map(equal_bits.__getitem__, features))
                if not (candidates := matching[features] & available):
                    break
                for group in groups:
                    if shared := group[0] & candidates:
                        group[:] = shared, group[1] | attributes
                        break
                else:
                    groups.append([candidates, attributes])
            else:
                donors = [((bits & -bits).bit_length() - 1, attributes) for bits, attributes in groups]
                for base in [int(recipient), *[donor for donor, _ in donors]]:
                    remaining[base] -= 1
                    if not remaining[base]:
                        available ^= 1 << base
                yield recipient, donors

    def _split_components(self, is_equal: bytes) -> list[tuple[int, tuple[int, ...]]]:
        """Return the sets of unequal attributes that unequal slices connect, and the features a donor must match."""
        is_unequal = ~np.frombuffer(is_equal, bool)
        links = self._attributes * is_unequal
        links &= links[: self._attribute_count].sum()
        components: list[int] = []
        for link in reversed(dict.fromkeys(links[links > 0][::-1].tolist())):  # in the order of their last features
            linked = sum(component for component in components if component & link)
            components = [*(component for component in components if not component & link), linked | link]
        return [(component, tuple(np.flatnonzero(links & component).tolist())) for component in components]
