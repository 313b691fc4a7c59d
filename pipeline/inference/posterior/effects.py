"""Random effects: for each area, a multivariate t vector with one log rate for each class of cells.

Its mean is the parent's vector, plus a regression on public counts. The scale matrix of a level is unrestricted, so the
prior learns how the sizes and shares of areas covary, which a regression over areas needs. Arrays are [class, area].
"""

from collections.abc import Sequence

import numpy as np
from scipy.special import gammaln

from geography.arrays import Floats, Ints

_LEAPFROG_COUNT, _TARGET_ACCEPTANCE = 2, 0.8
_SIZE_VARIANCE = 0.3  # a term of every entry of a scale matrix's prior mean
_MIN_VARIANCE, _ROOT_VARIANCE = 1e-5, 25.0
_DEGREES_OF_FREEDOM, _INITIAL_DEGREES_INDEX = np.geomspace(3, 48, 33), 12
_MAX_LOG_RATE = 30.0
_METRIC_RIDGE, _METRIC_AREAS = 30.0, 3000
_MIN_CHILDREN = 30  # fewer areas share one parent, to save time


class EffectTree:
    """The effects of the leaves of one stratum and of their ancestors.

    Args:
        rng: The source of randomness.
        ancestors: The ancestor of each leaf, in ascending order, at each level from the parents up.
        covariates: Public predictors of the log rates, [covariate, leaf].
        sizes: The estimated persons of each leaf.
        covariance: The prior mean [class, class] of each level's scale matrix, without the variance of the size.
    """

    def __init__(
        self, rng: np.random.Generator, ancestors: Sequence[Ints], covariates: Floats, sizes: Ints, covariance: Floats
    ) -> None:
        labels, child_count = [], len(sizes)
        for areas in (np.unique(areas, return_inverse=True)[1] for areas in ancestors):
            if 1 < (count := areas[-1] + 1) < child_count and child_count >= _MIN_CHILDREN:
                labels.append(areas)
                child_count = count
        self._rng, self._levels = rng, list[_Level]()
        areas, values = np.arange(len(sizes)), np.tile(np.log(sizes + 0.5), (len(covariance), 1))
        for parents in (*labels, np.zeros(len(sizes), np.int64)):
            level = _Level(rng, parents[np.unique(areas, return_index=True)[1]], covariates, values, covariance)
            self._levels.append(level)
            areas, values = parents, level.average_siblings(values)
            covariates = level.average_siblings(covariates)
        self._root = values.astype(np.float32)

    @property
    def leaf_values(self) -> Floats:
        """The log rates of the leaves."""
        return self._levels[0].values

    @property
    def leaf_scale(self) -> Floats:
        """The scale matrix [class, class] of the leaves' log rates around their means."""
        return self._levels[0].scale

    def update_effects(self, counts: Floats, exposures: Floats, *, learns: bool, adapts: bool) -> None:
        """Update the effects, given Poisson `counts` with mean `exposures` * exp(`leaf_values`).

        Each level is updated twice: with its descendants' deviations held fixed, which mixes well where counts are
        small, and with their values held fixed, which does where they are large (Yu and Meng's interweaving).

        Args:
            counts: The clusters of each class and leaf.
            exposures: Their means at an effect of 0.
            learns: Whether to update the hyperparameters too.
            adapts: Whether to tune the step sizes, which is valid only during warm-up.
        """
        levels, shifts = self._levels, []
        for index, level in enumerate(levels):
            previous, parents = level.values, self._get_parent_values(index)
            level.update_values(parents, counts, exposures, adapts=adapts)
            if learns:
                level.rescale_values(parents, counts, exposures)
            shifts.append(level.values - previous)
            counts = level.sum_siblings(counts)
            exposures = level.sum_siblings(exposures * np.exp(level.values)) * np.exp(-parents)
        for index in range(len(levels) - 1, 0, -1):
            shift = levels[index - 1].expand_parents(shifts[index])
            levels[index - 1].values += shift
            shifts[index - 1] += shift
        for index, level in enumerate(levels):
            if index + 1 < len(levels):
                upper = levels[index + 1]
                means = upper.compute_means(self._get_parent_values(index + 1))
                upper.values = level.draw_parents(means, upper.scale, upper.weights)
            else:
                self._root = level.draw_parents(0 * self._root, _ROOT_VARIANCE * np.eye(len(self._root)), np.ones(1))
            if learns:
                level.update_scale(self._get_parent_values(index))
                level.update_weights(self._get_parent_values(index))

    def _get_parent_values(self, index: int) -> Floats:
        return self._levels[index + 1].values if index + 1 < len(self._levels) else self._root


class _Level:
    """The effects of one level: normal around their means, with covariance `scale` / `weights`.

    `scale` has Mulder and Pericchi's matrix-F prior: inverse Wishart, given a Wishart matrix with one degree of freedom
    for each class. More, or a plain inverse Wishart, would exclude small eigenvalues, and so attenuate correlations.
    """

    def __init__(
        self, rng: np.random.Generator, parents: Ints, covariates: Floats, values: Floats, covariance: Floats
    ) -> None:
        self._rng, self._sibling_counts = rng, np.bincount(parents)
        self._starts = self._sibling_counts.cumsum() - self._sibling_counts
        # Centred among siblings, so that the slopes mix independently of the parents' effects.
        centred = covariates - self.expand_parents(self.average_siblings(covariates))
        _, norms, directions = np.linalg.svd(centred, full_matrices=False)
        self._covariates = (directions[norms > 1e-6] * np.sqrt(len(parents))).astype(np.float32)
        self._slopes = values @ self._covariates.T / len(parents)
        self.scale = self._prior_scale = covariance + _SIZE_VARIANCE
        self._prior_degrees = 2 * len(values) + 1  # of the inverse Wishart, so that the prior mean is `_prior_scale`
        noise = np.linalg.cholesky(covariance) @ rng.standard_normal(values.shape)
        self.values: Floats = (values + noise).astype(np.float32)
        self.weights: Floats = np.ones(len(parents), np.float32)
        self._degrees_index, self._step_size = _INITIAL_DEGREES_INDEX, 0.5

    def sum_siblings(self, values: Floats) -> Floats:
        return np.add.reduceat(values, self._starts, axis=-1)

    def average_siblings(self, values: Floats) -> Floats:
        averages: Floats = self.sum_siblings(values) / self._sibling_counts
        return averages

    def expand_parents(self, values: Floats) -> Floats:
        return values.repeat(self._sibling_counts, axis=1)

    def compute_means(self, parents: Floats) -> Floats:
        means = self.expand_parents(parents)
        if len(self._covariates):
            means += np.dot(self._slopes.astype(np.float32), self._covariates)
        return means

    def update_values(self, parents: Floats, counts: Floats, exposures: Floats, *, adapts: bool) -> None:
        """Update the values by Hamiltonian Monte Carlo, with one acceptance test for each area."""
        rng, weights, totals = self._rng, self.weights, counts.sum(axis=0)
        shares = (counts.sum(axis=1, keepdims=True) + 1) / (totals.sum() + len(counts))
        # In this basis the prior is spherical, and the likelihood of an area with the average composition is diagonal.
        root = np.linalg.cholesky(self.scale)
        eigenvalues, vectors = np.linalg.eigh(root.T @ (shares * root))
        basis = (root @ vectors).astype(np.float32)
        floors = (1 / self.scale.diagonal()[:, None]).astype(np.float32) * weights
        stiffness = ((counts + floors) / (shares * totals + floors)).max(axis=0, initial=1)
        steps = self._step_size * (0.4 + 0.8 * rng.random(len(totals), np.float32)) / np.sqrt(stiffness)
        steps = steps / np.sqrt(weights + eigenvalues[:, None].astype(np.float32) * totals)
        means = self.compute_means(parents)
        positions = np.linalg.inv(basis) @ (self.values - means)
        momenta = rng.standard_normal(positions.shape, np.float32)

        def compute_energies() -> Floats:
            potentials = weights * np.einsum("ij,ij->j", positions, positions)
            energies: Floats = (potentials + np.einsum("ij,ij->j", momenta, momenta)) / 2
            return energies

        values, rates = self.values, exposures * np.exp(self.values)
        initial_rates, initial_energies = rates, compute_energies()
        with np.errstate(over="ignore", invalid="ignore"):  # a divergent trajectory is rejected
            for index in range(_LEAPFROG_COUNT + 1):
                impulses = (basis.T @ (counts - rates) - weights * positions) * steps
                momenta += impulses if 0 < index < _LEAPFROG_COUNT else impulses / 2
                if index < _LEAPFROG_COUNT:
                    positions += steps * momenta
                    values = means + basis @ positions
                    rates = exposures * np.exp(values)
            gains = (counts * (values - self.values) - (rates - initial_rates)).sum(axis=0)
            is_accepted = gains + initial_energies - compute_energies() > -rng.standard_exponential(len(totals))
        self.values = np.where(is_accepted & (values.max(axis=0) < _MAX_LOG_RATE), values, self.values)
        if adapts:
            self._step_size = min(self._step_size * float(np.exp((is_accepted.mean() - _TARGET_ACCEPTANCE) / 2)), 1.0)

    def rescale_values(self, parents: Floats, counts: Floats, exposures: Floats) -> None:
        """Update the slopes and a square root of the scale matrix, with the standardised deviations held fixed.

        Each class is then a Poisson regression, and takes a Langevin step. Its test includes the prior, so the
        classes are tested in turn. One test of all their steps would almost always fail in a level with few areas.
        """
        rng, root = self._rng, np.linalg.cholesky(self.scale)
        standardised = np.linalg.inv(root).astype(np.float32) @ (self.values - self.compute_means(parents))
        features, coefficients = np.vstack([standardised, self._covariates]), np.hstack([root, self._slopes])
        stride = 1 + features.shape[1] // _METRIC_AREAS
        sample = np.ascontiguousarray(features[:, ::stride])
        metrics = stride * (counts[:, None, ::stride] * sample) @ sample.T + _METRIC_RIDGE * np.eye(len(features))
        inverse_roots, rates = np.linalg.inv(np.linalg.cholesky(metrics)), exposures * np.exp(self.values)
        gradients, momenta = (counts - rates) @ features.T, rng.standard_normal(coefficients.shape)
        halfway = momenta + np.matvec(inverse_roots, gradients) / 2
        steps = np.vecmat(halfway, inverse_roots)
        changes = steps.astype(np.float32) @ features
        with np.errstate(over="ignore", invalid="ignore"):
            increments = rates * (np.exp(changes) - 1)
            final = halfway + np.matvec(inverse_roots, gradients - increments @ features.T) / 2
            gains = (counts * changes - increments).sum(axis=1) + (momenta**2 - final**2).sum(axis=1) / 2
        log_prior = self._compute_log_prior(coefficients)
        for index, margin in enumerate(gains + rng.standard_exponential(len(gains))):
            proposal = coefficients.copy()
            proposal[index] += steps[index]
            if margin + (new_log_prior := self._compute_log_prior(proposal)) > log_prior:
                coefficients, log_prior = proposal, new_log_prior
            else:
                changes[index] = 0
        root, slopes = np.split(coefficients, [len(root)], axis=1)
        if self._set_parameters(root @ root.T, slopes):
            self.values = self.values + changes

    def draw_parents(self, means: Floats, scale: Floats, weights: Floats) -> Floats:
        """Draw the parents' values given these, where their prior has `means` and covariance `scale` / `weights`."""
        root, precision = np.linalg.cholesky(scale), np.linalg.inv(self.scale)
        eigenvalues, vectors = np.linalg.eigh(root.T @ precision @ root)
        basis, sums = root @ vectors, self.sum_siblings((self.values - self.compute_means(means)) * self.weights)
        precisions = weights + eigenvalues[:, None] * self.sum_siblings(self.weights)
        positions = basis.T @ precision @ sums / precisions + self._rng.standard_normal(sums.shape) / np.sqrt(
            precisions
        )
        values: Floats = (means + basis @ positions).astype(np.float32)
        return values

    def update_scale(self, parents: Floats) -> None:
        """Draw the slopes, the Wishart matrix and the scale matrix in turn, each from its conjugate distribution."""
        rng, covariates, (class_count, area_count) = self._rng, self._covariates, self.values.shape
        deviations = (self.values - self.expand_parents(parents)).astype(float)
        weighted = covariates * self.weights.astype(float)
        # In the eigenvectors of both matrices, the slopes are independent. Their prior is standard normal.
        (variances, left), (norms, right) = np.linalg.eigh(self.scale), np.linalg.eigh(weighted @ covariates.T)
        precisions = 1 + norms / variances[:, None]
        means = left.T @ (deviations @ weighted.T) @ right / variances[:, None] / precisions
        slopes = left @ (means + rng.standard_normal(means.shape) / np.sqrt(precisions)) @ right.T
        deviations -= slopes @ covariates
        precision = np.linalg.inv(self._prior_scale) + np.linalg.inv(self.scale)
        scatter = _draw_wishart(rng, precision, self._prior_degrees + class_count)
        scatter += deviations * self.weights @ deviations.T
        self._set_parameters(np.linalg.inv(_draw_wishart(rng, scatter, self._prior_degrees + area_count)), slopes)

    def update_weights(self, parents: Floats) -> None:
        """Update the degrees of freedom of the t distribution, and draw each area's weight."""
        rng, root, (class_count, area_count) = self._rng, np.linalg.cholesky(self.scale), self.values.shape
        standardised = np.linalg.inv(root).astype(np.float32) @ (self.values - self.compute_means(parents))
        distances = np.einsum("ij,ij->j", standardised, standardised).astype(float)
        candidates = np.array([self._degrees_index, self._degrees_index + 2 * rng.integers(4) - 3])
        if 0 <= candidates[1] < len(_DEGREES_OF_FREEDOM):
            degrees = _DEGREES_OF_FREEDOM[candidates]
            constants = gammaln((degrees + class_count) / 2) - gammaln(degrees / 2) - class_count / 2 * np.log(degrees)
            kernels = np.log(1 + distances / degrees[:, None]).sum(axis=1)
            current, proposed = area_count * constants - (degrees + class_count) / 2 * kernels
            self._degrees_index = int(candidates[int(proposed - current > -rng.standard_exponential())])
        degrees = _DEGREES_OF_FREEDOM[self._degrees_index]
        self.weights = (rng.chisquare(degrees + class_count, area_count) / (degrees + distances)).astype(np.float32)

    def _compute_log_prior(self, coefficients: Floats) -> float:
        """Return the log density of `coefficients`: a square root of the scale matrix, followed by the slopes."""
        root, slopes = coefficients[:, : len(coefficients)], coefficients[:, len(coefficients) :]
        _, log_determinant = np.linalg.slogdet(self._prior_scale + root @ root.T)
        return float(-((self._prior_degrees + len(root)) * log_determinant + np.vdot(slopes, slopes)) / 2)

    def _set_parameters(self, scale: Floats, slopes: Floats) -> bool:
        """Set `scale` and `slopes` unless `scale` is nearly singular, and return whether they were set."""
        if is_regular := np.linalg.eigvalsh(scale)[0] > _MIN_VARIANCE:
            self.scale, self._slopes = scale, slopes
        return bool(is_regular)


def _draw_wishart(rng: np.random.Generator, inverse_scale: Floats, degrees: int) -> Floats:
    """Return a Wishart matrix with mean `degrees` times the inverse of `inverse_scale`, by Bartlett's decomposition."""
    bartlett = np.tril(rng.standard_normal(inverse_scale.shape), -1)
    bartlett += np.diag(np.sqrt(rng.chisquare(degrees - np.arange(len(bartlett)))))
    root = np.linalg.solve(np.linalg.cholesky(inverse_scale).T, bartlett)
    matrix: Floats = root @ root.T
    return matrix
