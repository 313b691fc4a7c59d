"""The posterior means of one sibling group's counts, by expectation propagation.

Each cell connects two Gaussian models: that of the measurements, on counts, and that of the effects, on log rates.
It takes a cavity distribution from each, and returns to each a Gaussian *site* that approximates its exact factor.
"""

import numpy as np

from geography.arrays import Floats, Ints, compile_kernel, compile_scalar_kernel
from invariants import Limits
from pipeline.estimation.likelihood import Likelihood
from pipeline.estimation.prior import gaussian
from pipeline.estimation.prior import state as layers
from pipeline.estimation.prior.effects import GroupArrays, predict_rates, select_effects
from pipeline.estimation.prior.hints import Hints
from pipeline.estimation.prior.sites import initialise_sites, update_sites
from pipeline.estimation.prior.state import Prior

_MAX_ITERATIONS, _TOLERANCE = 10, 0.15
_INITIAL_DAMPING, _MIN_DAMPING = 0.8, 0.2
_MAX_GROUP_DRIFT = 0.5  # standard errors, root mean square over the siblings' totals
_LIMIT_TOLERANCE, _MAX_VIOLATION = 0.1, 0.5  # in persons
_MAX_ACTIVE_SET_SOLVES = 5
# A skewed count's median is about its mean minus a third of its variance over its mean, and the median minimises the
# absolute error; but sums of medians are biased. So the last iteration moves each count half way to its median.
_MEDIAN_SHIFT = 1 / 6
_DISPERSION_FACTOR = 2.0  # in that iteration, so that a count far above its prior mean is shrunk less
_MAX_DENSE_CELLS = 256
# The remaining constants are relative to the precision of one cell's measurements, or to its inverse.
_PARENT_VARIANCE = 0.25  # the parent's count is an estimate too, and is taken as exact only at the end
_EQUALITY_PENALTY = 300.0  # on a fixed count or sum
_MIN_SITE_PRECISION = 1e-6  # below it the linear systems are ill-conditioned


class Posterior:
    """The state of expectation propagation for one sibling group. `SiblingGroup` describes the arguments.

    Attributes:
        parent: The parent's count at each position.
        usable: By [sibling, position], 1 if the count may be nonzero, otherwise 0.
        log_sizes: The logarithm of the predictor, [stratum, sibling].
        state: The layers that the module `state` lists, [layer, sibling, position].
        sizes: The state of the size effects, [stratum, sibling, column].
    """

    def __init__(
        self, likelihood: Likelihood, areas: slice, cells: Ints, parent: Ints, limits: Limits, hints: Hints
    ) -> None:
        structure, term_set = likelihood.structure, likelihood.term_set[areas]
        self.parent, self.log_sizes = parent.astype(float), hints.log_sizes.T.astype(float, "C")
        self._total_weights, self._limits = likelihood.total_weights[areas], limits
        self._precision = structure.create_precision(likelihood.terms, term_set, cells)
        self._scale = float(likelihood.scales[term_set[0]])
        self.usable, is_uniform = _find_usable_cells(
            limits.lower, limits.upper, limits.system.atom_of_cell[cells], term_set
        )
        strata = hints.stratum_of_cell[cells]
        self._effects = {
            stratum: select_effects(stratum, strata, cells, self.parent, hints.categories)
            for stratum in sorted(set(strata.tolist()))
        }
        self.state = state = np.zeros((layers.LAYER_COUNT, *self.usable.shape))
        self.sizes = np.zeros((*self.log_sizes.shape, layers.COLUMN_COUNT))
        self._group = GroupArrays(self.usable, self.parent, state, self.log_sizes, self.sizes)
        self._means, sites = state[layers.MEAN], (state[layers.SITE_INFORMATION], state[layers.SITE_PRECISION])
        information, outputs = likelihood.compute_information(areas, cells), (self._means, state[layers.VARIANCE])
        self._model = gaussian.GaussianModel(information, *sites, self.usable, self.parent, *outputs)
        self._iteration_count, self._residual, self._damping = 0, np.inf, _INITIAL_DAMPING

        self._matrix = None
        if len(cells) <= _MAX_DENSE_CELLS and is_uniform:
            terms = likelihood.terms[term_set[0]]
            matrix = gaussian.build_dense_precision(terms, cells, structure.class_of_cell, structure.term_keys)
            self._matrix = matrix if gaussian.is_nearly_diagonal(matrix, self.parent) else None
        if self._matrix is None:
            penalties = ((limits.lower == limits.upper) & (limits.upper > 0)) * (_EQUALITY_PENALTY * self._scale)
            self._rows = gaussian.RowPenalties(limits.system.layers, penalties, limits.lower.astype(float))
            self._shifts = np.zeros(len(cells))

    def compute_means(self, prior: Prior) -> Floats | None:
        """Return non-negative means [sibling, position] that sum to the parent and approximately satisfy the limits.

        Returns None if they did not converge. That happens with many exact sums, where rescaling the means would
        distort the sums that are measured well.
        """
        self._iterate_to_convergence(prior)
        if not self._residual <= _TOLERANCE:
            return None
        sites = self.state[layers.SITE_PRECISION : layers.SITE_INFORMATION + 1]
        totals, converged_sites = np.add.reduce(self._means, 1), sites.copy()
        self._shift_to_medians(prior)
        self._solve_gaussian(0.0)
        drifts = (np.add.reduce(self._means, 1) - totals) * self._total_weights
        if drifts.dot(drifts) > len(drifts) * _MAX_GROUP_DRIFT**2:
            # The last iteration is one undamped step, and it overshot.
            sites[:] = converged_sites
            self._solve_gaussian(0.0)
        for _ in range(_MAX_ACTIVE_SET_SOLVES - 1):
            if not _fix_negative_counts(self.state, self._scale) | self._fix_violated_sums():
                break
            self._solve_gaussian(0.0)
        return self._means if _scale_to_parent(self._means, self.usable, self.parent) else None

    def compute_drift(self, prior: Prior) -> Floats:
        """Return the change in each sibling's total in the last iteration, in standard errors of its measurements."""
        totals = []
        for stage in (self._iterate_to_convergence, self._shift_to_medians):
            stage(prior)
            self._solve_gaussian(0.0)
            totals.append(self._means.sum(axis=1))
        drifts: Floats = (totals[1] - totals[0]) * self._total_weights
        return drifts

    def run_iteration(self, prior: Prior, median_shift: float = 0.0) -> Floats:
        """Update the rates, the means and the sites once, and return the `sums` of `predict_rates`."""
        sums, is_first = np.zeros((len(prior.variances), 2)), not self._iteration_count
        min_precision = _MIN_SITE_PRECISION * self._scale
        for stratum, effects in self._effects.items():
            predict_rates(stratum, effects, prior, self._group, sums, is_first)
        if is_first:
            initialise_sites(self.state, prior.dispersion, min_precision)
        self._solve_gaussian(_PARENT_VARIANCE / self._scale)
        damping = 1.0 if is_first or median_shift else self._damping
        self._residual = update_sites(
            self.state, prior.cell_variance, prior.dispersion, min_precision, damping, median_shift
        )
        self._iteration_count += 1
        return sums

    def _iterate_to_convergence(self, prior: Prior) -> None:
        while self._iteration_count < 2 or (self._iteration_count < _MAX_ITERATIONS and self._residual > _TOLERANCE):
            previous_residual = self._residual
            self.run_iteration(prior)
            # All sites move at once, so they overshoot where a well-measured sum couples badly measured cells.
            if self._iteration_count > 2 and self._residual > previous_residual:
                self._damping = max(self._damping / 2, _MIN_DAMPING)

    def _shift_to_medians(self, prior: Prior) -> None:
        self.run_iteration(prior._replace(dispersion=_DISPERSION_FACTOR * prior.dispersion), _MEDIAN_SHIFT)

    def _fix_violated_sums(self) -> bool:
        """Fix each sum outside its limits at the limit, and return whether there was any."""
        if self._matrix is not None:  # no sum is measured well, so rounding can repair them at no cost
            return False
        limits, (_, penalties, targets) = self._limits, self._rows
        atoms = limits.system.atom_of_cell[self._precision.cells, None] == np.arange(limits.system.atom_count)
        sums = limits.system.sum_rows(self._means @ atoms)
        nearest = np.minimum(np.maximum(sums, limits.lower), limits.upper)
        is_violated = (np.abs(nearest - sums) > _LIMIT_TOLERANCE) & (penalties == 0)
        penalties[is_violated], targets[is_violated] = _EQUALITY_PENALTY * self._scale, nearest[is_violated]
        return bool(is_violated.any())

    def _solve_gaussian(self, parent_variance: float) -> None:
        """Update the means and variances of the counts, given the current sites."""
        if self._matrix is not None:
            gaussian.solve_nearly_diagonal(self._matrix, self._model, parent_variance)
        else:
            gaussian.solve_coupled(self._precision, self._rows, self._model, parent_variance, self._shifts)


@compile_kernel
def _find_usable_cells(lower: Ints, upper: Ints, atoms: Ints, term_set: Ints) -> tuple[Floats, bool]:
    """Return `Posterior.usable`, and whether all siblings have one term set and no exact nonzero sum."""
    usable, is_uniform = np.empty((len(upper), len(atoms))), True
    for sibling in range(len(upper)):
        for i, atom in enumerate(atoms):
            usable[sibling, i] = upper[sibling, atom] > 0
        is_uniform &= term_set[sibling] == term_set[0]
        for row in range(upper.shape[1]):
            is_uniform &= not 0 < upper[sibling, row] == lower[sibling, row]
    return usable, is_uniform


@compile_scalar_kernel
def _fix_negative_counts(state: Floats, scale: float) -> bool:
    """Fix each negative count at 0, and return whether there was any."""
    has_negative = False
    for sibling in range(state.shape[1]):
        for i in range(state.shape[2]):
            if state[layers.MEAN, sibling, i] < -_LIMIT_TOLERANCE:
                precision = _EQUALITY_PENALTY * (scale + state[layers.SITE_PRECISION, sibling, i])
                state[layers.SITE_PRECISION, sibling, i], state[layers.SITE_INFORMATION, sibling, i] = precision, 0.0
                has_negative = True
    return has_negative


@compile_scalar_kernel
def _scale_to_parent(means: Floats, usable: Floats, parent: Floats) -> bool:
    """Make `means` non-negative and sum to `parent`, and return whether they were within `_MAX_VIOLATION` of that."""
    is_near = True
    for i in range(len(parent)):
        total = positive_total = 0.0
        for sibling in range(len(means)):
            is_near &= means[sibling, i] > -_MAX_VIOLATION
            total += means[sibling, i]
            means[sibling, i] = max(means[sibling, i], 1e-12) * usable[sibling, i]
            positive_total += means[sibling, i]
        is_near &= abs(total - parent[i]) < _MAX_VIOLATION
        for sibling in range(len(means)):
            means[sibling, i] *= parent[i] / positive_total
    return is_near
