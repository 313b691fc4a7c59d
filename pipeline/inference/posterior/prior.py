"""The hierarchical prior of the counts, and the updates of its parameters given the counts.

An area's rate in a cell is gamma distributed with mean its parent's rate m, and variance m / concentration. A leaf's
count is Poisson with such a rate, where m is its parent's rate times its weight, so it is negative binomial. The weight
is a random effect times a group's factor. Drawing the `clusters` in each count makes every level conjugate.
"""

from typing import NamedTuple

import numpy as np

from geography.arrays import Floats, Ints, compile_scalar_kernel, compute_offsets
from pipeline.inference.posterior.clusters import (
    Concentrations,
    compute_cluster_factors,
    compute_scores,
    count_clusters,
)
from pipeline.inference.posterior.model import Model
from pipeline.inference.posterior.moves import CountPrior
from pipeline.inference.posterior.perturbations import Tilts
from pipeline.inference.posterior.strata import iterate_strata
from pipeline.inference.posterior.variates import create_generator, draw_gamma

# From a low concentration, the areas' rates would absorb the differences that the effects stand for, and keep them.
_LEAF_CONCENTRATION, _AREA_CONCENTRATION = 1.0, 1e5  # the medians of their priors, and their initial values
_LOG_MIN_CLUSTERS = -11.0  # a rate at which fewer clusters are expected is set to 0, which keeps the rates sparse
_MIN_CLASS_MEAN = 0.1  # persons that are added before a logarithm


class Entries(NamedTuple):
    """Nonzero counts, by area and cell."""

    areas: Ints
    cells: Ints
    counts: Ints


class HierarchicalPrior:
    """The current parameters of the prior of `model`.

    Its levels are numbered from the root to the leaves. `_parents[i]` and `_concentrations[i]` belong to the areas of
    level i, and `_rates[i]` to their parents. The parent of the root is a fixed base distribution.
    """

    def __init__(self, model: Model, rng: np.random.Generator) -> None:
        self._rng, self._generator = rng, create_generator(rng)
        # A level that repeats the areas of the next one adds nothing to the prior.
        sizes = [len(level) for level in model.levels]
        depths = [depth for depth in range(len(sizes) - 1) if sizes[depth] < sizes[depth + 1]] or [0]
        ancestors, self._parents, above = model.map_ancestors().T[depths], list[Ints](), np.zeros(sizes[-1], np.int64)
        for areas in (*ancestors, np.arange(sizes[-1])):
            self._parents.append(above[np.unique(areas, return_index=True)[1]])
            above = areas
        strata = list(iterate_strata(model, list(ancestors[::-1]), rng))
        starts = compute_offsets(np.array([len(stratum.weights) for stratum in strata], np.int64))
        self._strata = [(stratum, slice(*starts[index : index + 2])) for index, stratum in enumerate(strata)]
        self._classes, (base_rates, rates) = np.zeros(model.space.size, np.int64), np.zeros((2, model.space.size))
        self._weights = np.zeros((max(starts[-1], 1), sizes[-1]))  # [class, leaf]
        class_strata = np.zeros(len(self._weights), np.int64)
        for stratum, classes in self._strata:
            cells, class_strata[classes] = stratum.cells, classes.start
            self._classes[cells] = classes.start + stratum.classes
            self._weights[classes, stratum.leaves] = stratum.weights
            base_rates[cells], rates[cells] = stratum.base_rates, stratum.initial_rates
        self._rates = [base_rates[None], *(np.tile(rates, (len(parents), 1)) for parents in self._parents[:-1])]
        indicators = self._classes == np.arange(len(self._weights))[:, None]
        self._class_rates = [indicators @ level_rates.T for level_rates in self._rates]  # [class, area]
        self._leaf_concentrations = Concentrations(rng, class_strata, _LEAF_CONCENTRATION)
        self._concentrations = [Concentrations(rng, class_strata, _AREA_CONCENTRATION) for _ in depths]
        self._concentrations.append(self._leaf_concentrations)
        initial = model.initial_counts
        totals = np.bincount(initial.cells, initial.counts, model.space.size) + 0.5
        shares = totals / np.bincount(self._classes, totals)[self._classes]
        self._rarities = (1 - shares) / (1 + totals / len(self._rates[-1]))  # from 0 to 1
        self._support = np.zeros(self._rates[-1].size + 1, np.uint64)
        self._support_starts = np.zeros(len(self._rates[-1]) + 1, np.int64)

    def get_count_prior(self, tilts: Tilts | None = None) -> CountPrior:
        """Return the distribution of the counts given the parameters. `update_parameters` must have been called.

        `tilts` perturb the leaves' weights and their parents' rates.
        """
        concentrations = self._leaf_concentrations.values[:, 0]
        weights, rates = self._weights * concentrations[:, None], self._rates[-1]
        if tilts is not None:
            rates = rates * self._compute_rare_factors(tilts.rare_slope)
            for stratum, classes in self._strata:
                weights[classes, stratum.leaves] *= stratum.compute_tilt_factors(tilts)
        weights = np.ascontiguousarray(weights.T)
        indices = self._parents[-1].view(np.uint64), self._classes.view(np.uint64)
        support = self._support_starts, self._support
        return CountPrior(*indices, rates, weights, 1 / (1 + concentrations), *support)

    def end_warm_up(self) -> None:
        """Fix the estimates that the perturbations depend on: the clustered concentrations and the strata's scales."""
        has_clustered_groups = np.zeros(self._leaf_concentrations.values.shape, bool)
        for stratum, classes in self._strata:
            stratum.fix_size_scale()
            for concentrations in stratum.list_concentrations():
                concentrations.fix_clustered_values()
                has_clustered_groups[classes] = not concentrations.is_learned.any()
        self._leaf_concentrations.fix_clustered_values(has_clustered_groups)

    def scale_dispersions(self, factor: float) -> None:
        """Set the fixed dispersions to `factor` times their estimates."""
        for stratum, _ in self._strata:
            for concentrations in stratum.list_concentrations():
                concentrations.scale_dispersions(factor)
        self._leaf_concentrations.scale_dispersions(factor)

    def update_parameters(self, entries: Entries, *, learns: bool, adapts: bool) -> None:
        """Draw the parameters given the counts.

        Args:
            entries: The counts.
            learns: Whether to update the hyperparameters too. Unless it or `adapts` is set, the rates are kept.
            adapts: Whether to tune the step sizes, which is valid only during the warm-up.
        """
        level = len(self._parents) - 1
        clusters, class_clusters = self._draw_clusters(level, entries, self._weights, 1.0, learns=learns)
        cluster_factors = compute_cluster_factors(self._leaf_concentrations.values, 1.0)
        exposures, leaf_counts = np.zeros(self._weights.shape), []
        for stratum, classes in self._strata:
            leaf_counts.append(counts := class_clusters[classes].astype(np.float32).take(stratum.leaves, 1))
            rates = self._get_leaf_rates(cluster_factors, classes, stratum.leaves)
            exposures[classes, stratum.leaves] = stratum.update_effects(counts, rates, learns=learns, adapts=adapts)
        if learns or adapts:
            self._update_rates(entries, clusters, exposures * cluster_factors, learns=learns)
        for (stratum, classes), counts in zip(self._strata, leaf_counts, strict=True):
            stratum.update_weights(counts, self._get_leaf_rates(cluster_factors, classes, stratum.leaves))
            self._weights[classes, stratum.leaves] = stratum.weights

    def _update_rates(self, entries: Entries, clusters: Floats, factors: Floats, *, learns: bool) -> None:
        """Draw the areas' rates, given the `clusters` of `entries`, with mean `factors` [class, leaf] times a rate."""
        level, cell_count, evidence = len(self._parents) - 1, len(self._classes), []
        while level:  # upward, with the rates of the levels below integrated out
            parents = self._parents[level]
            keys = parents[entries.areas] * cell_count + entries.cells
            counts = np.bincount(keys, clusters, self._rates[level].size)
            keys = np.flatnonzero(counts > 0)
            entries = Entries(*np.divmod(keys, cell_count), counts[keys].astype(np.int64))
            exposures = np.add.reduceat(factors, np.flatnonzero(np.diff(parents, prepend=-1)), axis=1)
            evidence.append((counts.reshape(-1, cell_count), exposures))
            level -= 1
            clusters, _ = self._draw_clusters(level, entries, np.ones(exposures.shape), exposures, learns=learns)
            factors = compute_cluster_factors(self._concentrations[level].values, exposures)
        for level, (area_counts, exposures) in enumerate(reversed(evidence)):
            child_rates = self._rates[level + 1], self._class_rates[level + 1]
            above = self._rates[level], self._parents[level], self._classes, self._concentrations[level].values[:, 0]
            _draw_rates(above, area_counts, exposures, child_rates, self._generator)
        _list_support(self._rates[-1], self._support_starts, self._support)

    def _compute_rare_factors(self, slope: float) -> Floats:
        """Return the factors [parent of leaves, cell] of the rates at this `Tilts.rare_slope`."""
        starts = np.flatnonzero(np.diff(self._parents[-1], prepend=-1))
        means = np.add.reduceat(self._weights, starts, axis=1) * self._class_rates[-1] + _MIN_CLASS_MEAN
        log_shares = np.log(means / means.sum(axis=0))
        log_shares -= np.average(log_shares, axis=1, weights=means, keepdims=True)
        exponents = log_shares.T.astype(np.float32).take(self._classes, axis=1)
        factors: Floats = np.exp(exponents * (slope * self._rarities).astype(np.float32))
        return factors

    def _get_leaf_rates(self, cluster_factors: Floats, classes: slice, leaves: Ints) -> Floats:
        """Return the expected clusters [class, leaf] at a weight of 1."""
        rates: Floats = (cluster_factors * self._class_rates[-1])[classes].astype(np.float32)
        return rates.take(self._parents[-1][leaves], 1)

    def _draw_clusters(
        self, level: int, entries: Entries, weights: Floats, exposures: Floats | float, *, learns: bool
    ) -> tuple[Floats, Floats]:
        """Return the clusters of each entry and by [class, area], after an update of the concentrations if `learns`.

        An entry has the mean `weights` * `exposures` * its parent's rate, where both have shape [class, area].
        """
        parents, classes = self._parents[level], self._classes.take(entries.cells)
        keys, clusters = classes * len(parents) + entries.areas, np.empty(len(classes))
        concentrations = self._concentrations[level]
        rate_keys = (parents * len(self._classes)).take(entries.areas) + entries.cells
        means = self._rates[level].take(rate_keys) * weights.take(keys)

        def sum_entries(values: Floats) -> Floats:
            return np.bincount(keys, values, weights.size).reshape(weights.shape)

        def sum_clusters(generator: Ints) -> Floats:
            count_clusters(entries.counts, means * concentrations.values.take(classes), generator, clusters)
            return sum_entries(clusters)

        if learns and concentrations.is_learned.any():
            shapes = concentrations.values * self._class_rates[level][:, parents] * weights
            fractions = exposures / (concentrations.values + exposures)
            scores = compute_scores(sum_entries(entries.counts), sum_clusters(self._generator[:0]), shapes, fractions)
            concentrations.update_values(scores)
        return clusters, sum_clusters(self._generator)


@compile_scalar_kernel
def _draw_rates(
    parents: tuple[Floats, Ints, Ints, Floats],
    counts: Floats,
    exposures: Floats,
    output: tuple[Floats, Floats],
    generator: Ints,
) -> None:
    """Draw the rates [area, cell] of one level, and their sums [class, area], into `output`.

    `parents` has the parents' rates, each area's parent, each cell's class and each class's concentration. `counts`
    [area, cell] are Poisson with mean `exposures` [class, area] times the rate.
    """
    (parent_rates, parent_of_area, classes, concentrations), (rates, class_rates) = parents, output
    for area in range(len(rates)):
        for index in range(len(class_rates)):
            class_rates[index, area] = 0
        for cell in range(len(classes)):
            rates[area, cell], index = 0, classes[cell]
            shape = concentrations[index] * parent_rates[parent_of_area[area], cell] + counts[area, cell]
            if shape == 0 or exposures[index, area] == 0:
                continue
            gamma = draw_gamma(shape, _LOG_MIN_CLUSTERS, generator)
            rates[area, cell] = gamma / (concentrations[index] + exposures[index, area])
            class_rates[index, area] += rates[area, cell]


@compile_scalar_kernel
def _list_support(rates: Floats, starts: Ints, support: Ints) -> None:
    size = 0
    for area in range(len(rates)):
        for cell in range(rates.shape[1]):
            support[size] = cell
            size += rates[area, cell] > 0
        starts[area + 1] = size
