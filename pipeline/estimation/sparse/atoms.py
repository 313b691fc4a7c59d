"""The invariants of a range of areas, as limits on atoms: the sets of cells that no invariant tells apart.

Both classes index cells of the *invariant query*, the coarsest query that refines every invariant's.
"""

from dataclasses import dataclass, replace

import numpy as np

from geography import Histogram
from geography.arrays import Floats, Ints, compile_inner_kernel, compile_kernel
from invariants import UNBOUNDED, Limits
from invariants.implied import merge_limits
from invariants.repair import Repair, find_nearest_feasible
from invariants.rounding import PartitionChain, round_sibling_group

_PROJECTION_ROUNDS, _PROJECTION_TOLERANCE = 20, 0.05
_TOTAL_WEIGHT = 3


@dataclass(frozen=True, eq=False)
class ExactAtoms:
    """The known `counts` of each area in each cell of the invariant query, which is therefore an atom."""

    counts: Histogram

    def slice_areas(self, first: int, last: int) -> ExactAtoms:
        """Return the atoms of the areas in `range(first, last)`."""
        return ExactAtoms(self.counts.slice_areas(first, last))

    def merge_areas(self, starts: Ints) -> ExactAtoms:
        """Return the atoms of the unions of consecutive areas that begin at `starts`, which ends with their number."""
        return ExactAtoms(self.counts.merge_areas(starts))

    def find_atoms(self, cells: Ints) -> tuple[Ints, Ints]:
        """Return the atoms that distinct `cells` of the invariant query are in, and each cell's index among them."""
        return cells, np.arange(len(cells))

    def get_totals(self, atoms: Ints) -> Ints:
        """Return the counts of `atoms`, [atom, area]."""
        area_count = len(self.counts)
        areas, cells = np.tile(np.arange(area_count), len(atoms)), np.repeat(atoms, area_count)
        return self.counts.look_up_counts(areas, cells).reshape(len(atoms), area_count)

    def get_exact_counts(self, area: int) -> Floats:
        """Return the count of `area` in each cell of the invariant query."""
        counts: Floats = self.counts.slice_areas(area, area + 1).to_dense()[0].astype(float)
        return counts


@dataclass(frozen=True, eq=False)
class BoundedAtoms:
    """Any other invariants: the `limits` of each area, and the `chain` of sums by which atoms are rounded."""

    limits: Limits
    chain: PartitionChain

    def slice_areas(self, first: int, last: int) -> BoundedAtoms:
        """Return the atoms of the areas in `range(first, last)`."""
        return replace(self, limits=self.limits.slice_areas(first, last))

    def merge_areas(self, starts: Ints) -> BoundedAtoms:
        """Return the atoms of the unions of consecutive areas that begin at `starts`, which ends with their number."""
        return replace(self, limits=merge_limits(self.limits, starts))

    def find_atoms(self, cells: Ints) -> tuple[Ints, Ints]:
        """Return the atoms that distinct `cells` of the invariant query are in, and each cell's index among them."""
        atom_of_cell = self.limits.system.atom_of_cell[cells]
        atoms = np.flatnonzero(np.bincount(atom_of_cell))
        return atoms, atoms.searchsorted(atom_of_cell)

    def get_totals(self, atoms: Ints) -> Ints | None:
        """Return the counts of `atoms`, [atom, area], if the limits fix them all."""
        lower = self.limits.lower[:, atoms]
        return lower.T.astype(np.int64, order="C") if (lower == self.limits.upper[:, atoms]).all() else None

    def get_exact_counts(self, area: int) -> Floats:
        """Return the count of `area` in each cell of the invariant query; NaN where the limits do not fix it."""
        atoms = self.limits.system.atom_of_cell
        lower, upper = self.limits.lower[area, atoms], self.limits.upper[area, atoms]
        is_fixed = (atoms >= 0) & (np.bincount(atoms + 1)[atoms + 1] == 1) & (lower == upper)
        return np.where(is_fixed, lower, np.nan)

    def project_counts(self, counts: Floats, atoms: Ints, parent: Ints | None) -> Floats:
        """Return positive `counts`, [atom, area], scaled to sum to `parent` and to lie nearly within the limits."""
        system, counts = self.limits.system, np.maximum(counts, 1e-9, order="C")
        layers = system.layers.take(system.example_cells[atoms], axis=1).astype(np.int64)
        lower, upper = (limits.astype(float, order="C") for limits in (self.limits.lower.T, self.limits.upper.T))
        project_to_limits(counts, layers, lower, upper, np.zeros(0) if parent is None else parent.astype(float))
        return counts

    def round_counts(self, fit: Floats, atoms: Ints, parent: Ints | None, first_area: int, time_limit: float) -> Repair:
        """Return integers, [atom, area], near `fit` that sum to `parent` and keep every descendant feasible."""
        limits, system = self.limits, self.limits.system
        fit, cells = np.ascontiguousarray(fit.T), system.example_cells[atoms]
        counts = np.zeros((len(fit), system.atom_count), np.int64)
        counts[:, atoms] = round_sibling_group(fit, cells, parent, limits, self.chain, _TOTAL_WEIGHT, first_area)
        sums, is_optimal = system.sum_rows(counts), True
        if limits.components or ((sums < limits.lower) | (sums > limits.upper)).any():
            parent_atoms = None if parent is None else counts.sum(axis=0)
            counts, is_optimal = find_nearest_feasible(counts, limits, parent_atoms, time_limit)
        return Repair(np.ascontiguousarray(counts[:, atoms].T), is_optimal)


@compile_kernel
def project_to_limits(counts: Floats, layers: Ints, lower: Floats, upper: Floats, parent: Floats) -> None:
    """Scale `counts` in place. `layers` has the row of each [layer, atom] or -1, and the limits are [row, area]."""
    area_count, is_limited = counts.shape[1], np.zeros(len(layers), np.bool_)
    for layer in range(len(layers)):
        for row in layers[layer]:
            for area in range(area_count if row >= 0 else 0):
                is_limited[layer] |= lower[row, area] > 0 or upper[row, area] < UNBOUNDED
    applied, sums = np.ones((len(layers), len(lower), area_count)), np.empty(lower.shape)
    for _ in range(_PROJECTION_ROUNDS):
        change = 0.0
        for layer, rows in enumerate(layers):
            if is_limited[layer]:
                change = max(change, _apply_limits(counts, rows, (lower, upper), applied[layer], sums))
        for atom in range(len(parent)):
            total = 0.0
            for area in range(area_count):
                total += counts[atom, area]
            for area in range(area_count):
                counts[atom, area] *= parent[atom] / total
        if change < _PROJECTION_TOLERANCE:
            break


@compile_inner_kernel
def _apply_limits(counts: Floats, rows: Ints, limits: tuple[Floats, Floats], applied: Floats, sums: Floats) -> float:
    """Scale the sums of `counts` by `rows` into `limits`, and return the largest change. `sums` is scratch space."""
    (lower, upper), change = limits, 0.0
    sums[:] = 0
    for atom, row in enumerate(rows):
        for area in range(counts.shape[1] if row >= 0 else 0):
            sums[row, area] += counts[atom, area]
    for row in range(len(sums)):
        for area in range(counts.shape[1]):
            total = sums[row, area]
            if total > 0:
                # Each limit's earlier factor is undone first, so that it binds only as far as it must.
                limited = min(max(total / applied[row, area], lower[row, area] + 1e-9), upper[row, area] + 1e-9)
                sums[row, area], change = limited / total, max(change, abs(limited - total))
                applied[row, area] *= limited / total
    for atom, row in enumerate(rows):
        for area in range(counts.shape[1] if row >= 0 else 0):
            counts[atom, area] *= sums[row, area]
    return change


type Atoms = ExactAtoms | BoundedAtoms
