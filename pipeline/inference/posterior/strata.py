"""Strata: sets of cells that the same bounds count, such as household residents. Each has random effects of its own."""

from collections.abc import Iterator, Sequence

import numpy as np
from scipy import sparse

from geography.arrays import (
    Bools,
    Floats,
    Ints,
    combine_labels,
    compute_offsets,
    refine_partition,
    renumber_labels,
)
from pipeline.inference.posterior.classes import (
    compute_base_rates,
    compute_class_covariance,
    list_groupings,
    split_classes,
)
from pipeline.inference.posterior.clusters import Concentrations
from pipeline.inference.posterior.effects import EffectTree
from pipeline.inference.posterior.factors import GroupFactors, SizeFactors
from pipeline.inference.posterior.model import Model
from pipeline.inference.posterior.perturbations import Tilts, compute_size_scale

_PSEUDOCOUNT = 0.3  # added to each count of units, since an area with none may still be populated
_NEIGHBOURHOOD_SIZE = 12
# A small stratum's updates cost as much time as those of a large one, and mix faster, so only a share of them is made.
_MIN_LARGE_LEAVES, _MAX_RARE_LEAF_SHARE, _SMALL_UPDATE_SHARE = 100, 0.1, 1 / 3


class Stratum:
    """The cells that `is_member` marks, in the `leaves` where the bounds allow persons in them.

    Args:
        model: The model.
        is_member: A mask of the cells.
        leaves: Leaf indices, sorted by `ancestors[0]`.
        ancestors: The label of every leaf at each level of the effects, from the lowest up.
        rng: The source of randomness.

    Attributes:
        cells: The indices of the cells.
        classes: The class of each of them, from 0.
        base_rates: The mean of each one's rate in the root.
        initial_rates: The starting value of each one's rate.
        weights: The exponentials of the effects times the factors, [class, index into `leaves`].
    """

    def __init__(
        self, model: Model, is_member: Bools, leaves: Ints, ancestors: Sequence[Ints], rng: np.random.Generator
    ) -> None:
        space, initial, level = model.space, model.initial_counts, model.levels[-1]
        self._rng, self.cells, self.leaves = rng, np.flatnonzero(is_member), leaves
        self._is_rare = len(leaves) < _MAX_RARE_LEAF_SHARE * len(level)
        totals = np.bincount(initial.cells, initial.counts, space.size)[is_member]
        indices, shape = (ancestors[0][initial.areas], initial.cells), (ancestors[0].max() + 1, space.size)
        occupancy, persons = (
            sparse.csr_array((values, indices), shape)[:, self.cells]
            for values in (np.ones(len(initial.cells)), initial.counts.astype(float))
        )
        categories = list_groupings(model.design, space)[:, is_member]
        self.classes, groups = split_classes(categories, occupancy, persons, len(leaves))
        self.base_rates = compute_base_rates(np.indices(space.shape).reshape(-1, space.size)[:, is_member], totals)
        self.initial_rates = (self.base_rates + totals) / (1 + totals.sum())

        sizes = initial.project_cells(is_member - 1, 1).compute_totals()
        hint = model.design.unit_counts.get(model.design.sections.geography.size_hint or "")
        units = [np.diff(level.starts), *([] if hint is None else [level.sum_leaves(hint)])]
        units += [bound.unit_counts for bound in model.list_bounds() if bound.is_member[self.cells[0]]]
        has_exact_sizes = _has_exact_sizes(model, is_member)
        units += [sizes] if has_exact_sizes else []
        unit_counts, labels = np.array(units)[:, leaves], [areas[leaves] for areas in ancestors]
        # The reciprocal frees the rate of the smallest areas from the power law of the others.
        covariates = np.vstack([np.log(unit_counts + _PSEUDOCOUNT), 1 / (unit_counts + 1)])
        covariance = compute_class_covariance(categories, persons, self.classes, groups)
        self._effects = EffectTree(rng, labels, covariates, sizes[leaves], covariance)
        self._size_shares = ((sizes[leaves] + 1) / (sizes[leaves] + 1).sum()).astype(np.float32)
        self.weights: Floats = np.exp(self._effects.leaf_values)
        # Given exact sizes that are alike, a group's factor would imitate an effect, without its covariances.
        self._factors = SizeFactors(rng) if has_exact_sizes else GroupFactors(rng, groups)
        shares = self.initial_rates / np.bincount(self.classes, self.initial_rates)[self.classes]
        self._diversities = np.maximum(1 - np.bincount(self.classes, shares**2), 0)
        self._size_scale = 1.0

    def update_effects(self, counts: Floats, rates: Floats, *, learns: bool, adapts: bool) -> Floats:
        """Update the effects with the factors integrated out. `update_weights` must follow.

        Args:
            counts: Poisson counts with mean `rates` * `weights`, both [class, index into `leaves`].
            rates: Their means at a weight of 1.
            learns: Whether to update the hyperparameters too.
            adapts: Whether to tune the step sizes.

        Returns:
            The exposures at which `counts` have a Poisson likelihood in `rates`.
        """
        exposures = self._factors.draw_exposures(counts, rates * np.exp(self._effects.leaf_values), learns=learns)
        is_selected = len(self.leaves) >= _MIN_LARGE_LEAVES or self._rng.random() < _SMALL_UPDATE_SHARE
        if is_selected or not self._is_rare or (adapts and not learns):
            self._effects.update_effects(counts, exposures * rates, learns=learns and is_selected, adapts=adapts)
        return exposures * np.exp(self._effects.leaf_values)

    def update_weights(self, counts: Floats, rates: Floats) -> None:
        """Draw the factors and set `weights`. The arguments are those of `update_effects`."""
        weights = np.exp(self._effects.leaf_values)
        self.weights = weights * self._factors.draw_factors(counts, rates * weights)

    def list_concentrations(self) -> list[Concentrations]:
        """Return those of the groups' factors, if it has any."""
        return [self._factors.concentrations] if isinstance(self._factors, GroupFactors) else []

    def fix_size_scale(self) -> None:
        """Scale the tilts of the sizes by the current effects, unless exact sizes leave their variance unidentified."""
        if isinstance(self._factors, GroupFactors):
            shares = np.bincount(self.classes, self.initial_rates) / self.initial_rates.sum()
            self._size_scale = compute_size_scale(float(shares @ self._effects.leaf_scale @ shares))

    def compute_tilt_factors(self, tilts: Tilts) -> Floats:
        """Return the factors [class, index into `leaves`] by which `tilts` perturb the weights. Their mean is 1.

        A class's effect is an average over its cells, and may be wrong for the rare ones. Its slopes are therefore
        scaled by the root of the Gini-Simpson index of its cells, which is 0 for a single cell.
        """
        effects, count = self._effects.leaf_values, len(self.weights)
        slopes = tilts.slopes[:count, :count] + self._size_scale * tilts.common_slope
        slopes = (slopes * np.sqrt(self._diversities / count)[:, None]).astype(np.float32)
        offsets = self._size_scale * tilts.offsets[:count].take(self.leaves, 1)
        factors: Floats = np.exp(slopes @ (effects - (effects @ self._size_shares)[:, None]) + offsets)
        factors /= (factors @ self._size_shares)[:, None]
        return factors


def iterate_strata(model: Model, ancestors: Sequence[Ints], rng: np.random.Generator) -> Iterator[Stratum]:
    """Yield the strata that may have persons. `ancestors` has every leaf's ancestor, from its parent up."""
    bounds, ancestors = model.list_bounds(), [_label_neighbourhoods(model, ancestors[0]), *ancestors]
    labels = combine_labels([np.zeros(model.space.size, np.int64), *(bound.is_member * 1 for bound in bounds)])
    labels[~model.find_possible_cells()] = -1
    for label in np.unique(labels[labels >= 0]):
        leaves = np.argsort(ancestors[0], kind="stable")
        for bound in bounds:
            if bound.is_member[labels == label].any():
                leaves = leaves[bound.upper[leaves] > 0]
        if len(leaves):
            yield Stratum(model, labels == label, leaves, ancestors, rng)


def _has_exact_sizes(model: Model, is_member: Bools) -> bool:
    """Return whether an exact invariant gives each leaf's sum of the cells that `is_member` marks."""
    others = model.find_possible_cells() & ~is_member
    for observation in model.observations:
        if observation.is_exact and len(observation.precisions) == len(model.levels[-1]):
            cell_map = observation.query.map_cells_from(model.space)
            if cell_map[is_member].min() >= 0 and not np.isin(cell_map[is_member], cell_map[others]).any():
                return True
    return False


def _label_neighbourhoods(model: Model, parents: Ints) -> Ints:
    """Return a label for each leaf, shared by a few consecutive siblings that are in the same off-spine areas.

    Neighbours are alike, so their errors are correlated, which matters to the interval of a sum.
    """
    labels = renumber_labels(combine_labels([parents, *model.map_off_spine_areas()]))
    sizes, order, ranks = np.bincount(labels), np.argsort(labels, kind="stable"), np.empty_like(labels)
    ranks[order] = np.arange(len(labels)) - compute_offsets(sizes)[labels[order]]
    return refine_partition(labels, ranks * -(-sizes // _NEIGHBOURHOOD_SIZE)[labels] // sizes[labels])
