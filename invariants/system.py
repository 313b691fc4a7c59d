"""The sums of cells that are constrained at one level, in reduced form.

An *atom* is a maximal set of cells that no rule at this level or below distinguishes. A *row* is an atom, or a *group*
of several. Whether an area's counts are feasible depends only on its sums by atom.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from geography.arrays import Bools, Ints, refine_partition
from invariants.rules import UNBOUNDED

_TIGHTENING_ROUNDS = 2  # tightening only adds implied limits, so it need not reach a fixed point


@dataclass(frozen=True, eq=False)
class RowSystem:
    """The rows of one level: first the atoms, then the groups."""

    atom_of_cell: Ints  # -1 for a structural zero
    atom_count: int
    groups: tuple[Ints, ...]  # the atoms of rows `atom_count` and up, largest group first

    @classmethod
    def from_labellings(cls, is_possible: Bools, labellings: Sequence[Ints]) -> RowSystem:
        """Build rows for the total and each class of each labelling, over the cells where `is_possible` is true."""
        atoms = np.zeros(int(is_possible.sum()), np.int64)
        for labels in labellings:
            atoms = refine_partition(atoms, labels[is_possible])
        atom_of_cell = np.full(len(is_possible), -1, np.int64)
        atom_of_cell[is_possible] = atoms
        ungrouped = cls(atom_of_cell, int(atoms.max()) + 1, ())
        partitions = map(ungrouped._group_atoms, (np.zeros(len(is_possible), np.int64), *labellings))
        groups = {group.tobytes(): group for classes in partitions for group in classes.values() if len(group) > 1}
        return cls(atom_of_cell, ungrouped.atom_count, tuple(sorted(groups.values(), key=len, reverse=True)))

    @property
    def row_count(self) -> int:
        """The number of atoms and groups."""
        return self.atom_count + len(self.groups)

    @property
    def total_row(self) -> int:
        """The index of the row that sums all cells."""
        return self.atom_count if self.groups else 0

    @cached_property
    def example_cells(self) -> Ints:
        """The first cell of each atom."""
        atoms, cells = np.unique(self.atom_of_cell, return_index=True)
        return cells[atoms >= 0]

    def find_rows(self, labels: Ints) -> tuple[Ints, Ints]:
        """Return the classes of `labels` that are not structural zeros, and the row index of each."""
        row_of_group = {group.tobytes(): self.atom_count + index for index, group in enumerate(self.groups)}
        classes = self._group_atoms(labels)
        rows = [row_of_group[group.tobytes()] if len(group) > 1 else group[0] for group in classes.values()]
        return np.array(list(classes), np.int64), np.array(rows, np.int64)

    @cached_property
    def layers(self) -> Ints:
        """The row index, or -1, by [layer, cell]. The rows of a layer are disjoint; the coarsest layer is first."""
        layers: list[Ints] = []
        for row, group in enumerate(self.groups, self.atom_count):
            layer = next((layer for layer in layers if (layer[group] < 0).all()), None)
            if layer is None:
                layers.append(layer := np.full(self.atom_count, -1, np.int64))
            layer[group] = row
        layers.append(np.arange(self.atom_count))
        return np.ascontiguousarray(np.where(self.atom_of_cell >= 0, np.array(layers)[:, self.atom_of_cell], -1))

    def sum_rows(self, atom_counts: Ints) -> Ints:
        """Return the sums [area, row] of `atom_counts`, which is [area, atom]."""
        return np.column_stack([atom_counts, *(atom_counts[:, group].sum(axis=1) for group in self.groups)])

    def tighten_limits(self, lower: Ints, upper: Ints) -> None:
        """Narrow the limits [area, row] of the atoms, in place, to those that their groups imply."""
        for _ in range(_TIGHTENING_ROUNDS):
            for row, group in enumerate(self.groups, self.atom_count):
                areas = np.flatnonzero((lower[:, row] > 0) | (upper[:, row] < UNBOUNDED))[:, None]
                low, high = lower[areas, group].astype(np.int64), upper[areas, group].astype(np.int64)
                implied_upper = upper[areas, row] - (low.sum(axis=1, keepdims=True) - low)
                implied_lower = lower[areas, row] - (high.sum(axis=1, keepdims=True) - high)
                upper[areas, group] = np.where(upper[areas, row] < UNBOUNDED, np.minimum(high, implied_upper), high)
                lower[areas, group] = np.maximum(low, implied_lower)

    def find_binding_groups(self, lower: Ints, upper: Ints) -> Bools:
        """Return, by [area, group], whether the group's limits are tighter than the summed limits of its atoms."""
        is_binding = np.zeros((len(lower), len(self.groups)), bool)
        for index, group in enumerate(self.groups):
            row = self.atom_count + index
            areas = np.flatnonzero((lower[:, row] > 0) | (upper[:, row] < UNBOUNDED))
            implied_lower = lower[areas[:, None], group].sum(axis=1, dtype=np.int64)
            implied_upper = np.minimum(upper[areas[:, None], group].sum(axis=1, dtype=np.int64), UNBOUNDED)
            is_binding[areas, index] = (implied_lower < lower[areas, row]) | (implied_upper > upper[areas, row])
        return is_binding

    def _group_atoms(self, labels: Ints) -> dict[int, Ints]:
        atom_labels = labels[self.example_cells]
        order = np.argsort(atom_labels, kind="stable")
        keys, starts = np.unique(atom_labels[order], return_index=True)
        return {int(key): atoms for key, atoms in zip(keys, np.split(order, starts[1:]), strict=True) if key >= 0}
