"""The Markov chain: its state, the schedule of its moves, and the loop that yields draws."""

import math
from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np

from geography import Histogram
from geography.arrays import Ints, combine_labels, compute_offsets, renumber_labels
from pipeline.inference.posterior.model import Model
from pipeline.inference.posterior.moves import (
    CountPrior,
    CountState,
    Moves,
    apply_moves,
    collect_entries,
    create_workspace,
)
from pipeline.inference.posterior.perturbations import iterate_perturbations
from pipeline.inference.posterior.prior import Entries, HierarchicalPrior

_WARM_UP_ENTRIES, _WARM_UP_LIMITS = 1_800_000, (40, 150)  # nonzero counts times sweeps; and sweeps
_FIXED_SWEEPS = 5  # at its start, with fixed hyperparameters
_SWEEPS_PER_ITERATION, _MIN_ITERATIONS = 2, 100
_LARGE_LEARNING_INTERVAL = 3  # iterations per update of a large model's rates and hyperparameters, to save time
_MIN_LARGE_COUNTS = 5_000_000  # cells times leaves. A model with the shortest warm-up is large too
_MIN_MOVED_LEAVES = 300
# The shares of the leaves in which a sweep moves persons to another cell, to a cousin, and to a more distant leaf.
_RECODED_SHARE, _NEAR_SHARE, _FAR_SHARE = 1 / 3, 1 / 6, 1 / 32
_TIGHT_PRECISION, _TIGHT_BOUND_WIDTH = 0.25, 10
_RARE_SHARE = 0.25  # of the leaves
_MEAN_PARTNER_HEIGHT = 1.3  # the levels between a rare leaf and the ancestor that it shares with its partner


class CountSampler:
    """Updates the counts of `model`, given their prior."""

    def __init__(self, model: Model, rng: np.random.Generator) -> None:
        self._model, self._rng, self._state = model, rng, _create_state(model)
        self._work = create_workspace(rng, self._state)
        self._ancestors = np.ascontiguousarray(model.map_ancestors().T)
        self._exact = exact = [observation for observation in model.observations if observation.is_exact]
        self._has_crossing_invariants = any(
            not first.query.is_refinement_of(second.query) and not second.query.is_refinement_of(first.query)
            for first in exact
            for second in exact
        )
        # By depth: the cells that no invariant from there down tells apart, and whether one of those counts all cells.
        cell_maps = [(item.depth, item.query.map_cells_from(model.space)) for item in exact]
        below = [[cells for level, cells in cell_maps if level >= depth] for depth in range(len(model.levels))]
        self._atoms = [self._label_atoms(items) for items in below]
        self._has_fixed_sums = [any(cells.min() >= 0 for cells in items) for items in below]
        # Persons of a rare stratum, such as those in group quarters, have no sibling with their cell to move to. Where
        # they are alone in a leaf, its size changes only if they move to another cell and another leaf at once.
        is_allowed = [bound.upper > 0 for bound in model.list_bounds()]
        rare = [np.flatnonzero(mask) for mask in is_allowed if mask.mean() < _RARE_SHARE]
        self._rare_leaves = np.unique(np.concatenate([np.zeros(0, np.int64), *rare])).astype(np.uint64)
        # Tight bounds and precise margins of the leaves resist moves as exact invariants do.
        tight = [
            bound.is_member * 1
            for bound in model.list_bounds()
            if ((bound.upper > 0) & (bound.upper - bound.lower < _TIGHT_BOUND_WIDTH)).any()
        ]
        self._tight_atoms = [self._label_atoms([*items, *tight]) for items in below]
        self._has_tight_margins = bool(tight) or any(
            item.depth == len(model.levels) - 1
            and item.query.size < model.space.size
            and item.precisions.max() > _TIGHT_PRECISION
            for item in model.observations
        )

    def update_counts(self, prior: CountPrior, sweep_count: int) -> Entries:
        """Apply `sweep_count` sweeps of moves, and return the nonzero counts.

        Only the first sweep is complete. The others move persons between siblings, which most intervals depend on.
        """
        for sweep in range(sweep_count):
            for moves in self._iterate_moves(is_complete=sweep == 0):
                apply_moves(self._state, prior, moves, self._work)
        entries = np.empty((3, np.bitwise_count(self._state.nonzero_bits).sum()), np.int64)
        collect_entries(self._state, entries, self._work.candidates)
        return Entries(*entries)

    def _iterate_moves(self, *, is_complete: bool) -> Iterator[Moves]:
        levels, shares = self._model.levels, iter([1, _NEAR_SHARE])
        atoms = self._atoms if self._rng.random() < 0.5 else self._tight_atoms
        for depth in reversed(range(len(levels) - 1)):
            if len(levels[depth]) == len(levels[depth + 1]):
                continue
            share = next(shares, _FAR_SHARE)
            if not self._has_fixed_sums[depth + 1]:
                yield Moves(*self._pair_leaves(depth, share), is_mirrored=True)
            if (self._has_tight_margins and share == 1) or any(item.depth > depth for item in self._exact):
                yield Moves(*self._pair_leaves(depth, share), is_mirrored=True, atom_of_cell=atoms[depth + 1])
            if not is_complete:
                return
        leaves = self._sample_leaves(_RECODED_SHARE)
        yield Moves(leaves, leaves, is_mirrored=False, atom_of_cell=atoms[0])
        if len(leaves := self._rare_leaves):
            yield Moves(
                leaves, self._draw_relatives(leaves), is_mirrored=False, atom_of_cell=atoms[0], is_thorough=True
            )
        if not self._has_fixed_sums[0]:
            leaves = self._sample_leaves(_FAR_SHARE)
            yield Moves(leaves, leaves, is_mirrored=False)
        if self._has_crossing_invariants:
            leaves, shape = self._sample_leaves(1), self._model.space.shape
            categories = np.indices(shape).reshape(len(shape), -1)
            digits = np.ravel_multi_index(tuple(categories * self._rng.integers(2, size=(len(shape), 1))), shape)
            one_atom = np.zeros(len(digits), np.uint64)
            yield Moves(leaves, leaves, is_mirrored=False, atom_of_cell=one_atom, digits=digits.astype(np.uint64))

    def _draw_relatives(self, leaves: Ints) -> Ints:
        """Return a random leaf that shares a near ancestor with each of `leaves`, or that leaf itself."""
        heights, relatives = self._rng.poisson(_MEAN_PARTNER_HEIGHT, len(leaves)), leaves.copy()
        for height, ancestors in enumerate(self._ancestors[-2::-1], 1):
            is_selected = heights >= height
            first, last = (
                np.searchsorted(ancestors, ancestors[leaves[is_selected]], side) for side in ("left", "right")
            )
            relatives[is_selected] = self._rng.integers(first, last)
        return relatives

    def _sample_leaves(self, share: float) -> Ints:
        leaf_count = len(self._state.counts)
        if (share := max(share, _MIN_MOVED_LEAVES / leaf_count)) >= 1:
            return np.arange(leaf_count, dtype=np.uint64)
        return np.flatnonzero(self._rng.random(leaf_count) < share).view(np.uint64)

    def _pair_leaves(self, depth: int, share: float) -> tuple[Ints, Ints]:
        """Return a random matching of `share` of the leaves, in which each pair has the same ancestor at `depth`."""
        leaves = self._sample_leaves(share)
        ancestors = self._ancestors[depth].take(leaves.view(np.int64))
        leaves = leaves[np.argsort(ancestors + self._rng.random(len(leaves)))]
        ranks = np.arange(len(leaves)) - compute_offsets(np.bincount(ancestors))[ancestors]
        seconds = np.flatnonzero(ranks & 1)
        return leaves[seconds - 1], leaves[seconds]

    def _label_atoms(self, cell_maps: Sequence[Ints]) -> Ints:
        labels = combine_labels([np.zeros(self._model.space.size, np.int64), *cell_maps])
        return renumber_labels(labels).astype(np.uint64)


def sample_draws(model: Model, rng: np.random.Generator, draw_count: int) -> list[Histogram]:
    """Return draws [leaf, cell] in the order of the chain. A few are thinned from as long a chain as many."""
    stride = math.ceil(_MIN_ITERATIONS / draw_count)
    return list(islice(iterate_draws(model, rng), stride - 1, stride * draw_count, stride))


def iterate_draws(model: Model, rng: np.random.Generator) -> Iterator[Histogram]:
    """Yield draws [leaf, cell] of `model` without end, after a warm-up, under a prior that varies between them."""
    initial = model.initial_counts
    entries = Entries(initial.areas, initial.cells.astype(np.int64), initial.counts)
    sampler, prior = CountSampler(model, rng), HierarchicalPrior(model, rng)
    warm_up_count = int(np.clip(_WARM_UP_ENTRIES / (1 + len(entries.counts)), *_WARM_UP_LIMITS))
    for sweep in range(warm_up_count):
        prior.update_parameters(entries, learns=sweep >= _FIXED_SWEEPS, adapts=True)
        entries = sampler.update_counts(prior.get_count_prior(), 1)
    is_large = warm_up_count == _WARM_UP_LIMITS[0] or len(initial) * initial.width >= _MIN_LARGE_COUNTS
    learning_interval = _LARGE_LEARNING_INTERVAL if is_large else 1
    prior.end_warm_up()
    for iteration, (dispersion_factor, tilts) in enumerate(iterate_perturbations(model, rng)):
        prior.scale_dispersions(dispersion_factor)
        prior.update_parameters(entries, learns=iteration % learning_interval == 0, adapts=False)
        entries = sampler.update_counts(prior.get_count_prior(tilts), _SWEEPS_PER_ITERATION)
        starts = np.searchsorted(entries.areas, np.arange(len(initial) + 1))
        yield Histogram(starts, entries.cells.astype(np.int32), entries.counts.copy(), initial.width)


def _create_state(model: Model) -> CountState:
    """Return the state at the initial counts of `model`."""
    initial, space, levels, observations = model.initial_counts, model.space, model.levels, model.observations
    area_counts = np.array([len(item.precisions) for item in observations])
    first_rows = compute_offsets(area_counts)
    row_starts = compute_offsets(np.repeat([1 + item.query.size for item in observations], area_counts))
    residuals = np.zeros(row_starts[-1], np.int32)
    matrices = [
        values.reshape(area_count, -1)[:, 1:]
        for values, area_count in zip(np.split(residuals, row_starts[first_rows[1:-1]]), area_counts, strict=True)
    ]
    columns, orders = np.zeros((space.size + 1, len(observations)), np.uint32), []
    for index, (depth, query, _, _) in enumerate(observations):
        cell_map, starts = query.map_cells_from(space), np.searchsorted(levels[-1].starts, levels[depth].starts)
        sums = initial.merge_areas(starts).project_cells(cell_map, query.size)
        orders.append(_sort_by_frequency(sums))
        positions = np.argsort(orders[-1])
        matrices[index][sums.areas, positions[sums.cells]] = -sums.counts
        columns[:-1, index] = np.where(cell_map < 0, 0, 1 + positions[cell_map])
    for index, areas, values in model.iterate_values():
        matrices[index][areas] += values.take(orders[index], axis=1)
    bounds = model.list_bounds()
    members = np.zeros((space.size + 1, len(bounds)), np.int8)
    slack = np.zeros((len(initial), len(bounds), 2), np.int64)
    for index, bound in enumerate(bounds):
        totals = initial.project_cells(bound.is_member - 1, 1).compute_totals()
        members[:-1, index] = bound.is_member
        slack[:, index] = np.column_stack([totals - bound.lower, bound.upper - totals])
    counts, slots = np.zeros((len(initial), space.size), np.int32), np.argsort(_sort_by_frequency(initial))
    counts[initial.areas, slots[initial.cells]] = initial.counts
    nonzero_bits = np.zeros((len(initial), -(-space.size // 64)), np.uint64)
    bits = np.uint64(1) << (initial.cells % 64).astype(np.uint64)
    np.bitwise_or.at(nonzero_bits, (initial.areas, initial.cells // 64), bits)
    rows = model.map_ancestors()[:, [item.depth for item in observations]] + first_rows[:-1]
    return CountState(
        counts=counts,
        slots=slots.astype(np.uint32),
        nonzero_bits=nonzero_bits,
        rows=np.ascontiguousarray(rows, np.uint32),
        row_starts=row_starts.astype(np.uint64),
        precisions=np.concatenate([item.precisions for item in observations]),
        residuals=residuals,
        columns=columns,
        bound_members=members,
        slack=slack,
    )


def _sort_by_frequency(counts: Histogram) -> Ints:
    """Return the cells, starting with the one that is nonzero in the most areas."""
    return np.argsort(-np.bincount(counts.cells, minlength=counts.width), kind="stable")
