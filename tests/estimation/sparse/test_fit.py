"""Iterative scaling against a general conic solver, and error diffusion against its guarantees."""

import clarabel
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

from invariants.solver_limits import SolverLimitError
from pipeline.estimation.solver_status import SolverStatus
from pipeline.estimation.sparse.diffusion import RoundedSums, round_counts
from pipeline.estimation.sparse.dispersion import Sample, estimate_dispersions, estimate_sizes
from pipeline.estimation.sparse.fit import GroupFit, Observed
from pipeline.estimation.sparse.partitions import Partitions, sum_groups

SHAPE = (2, 3, 4, 2)
A, B, C, D = np.indices(SHAPE, np.int32).reshape(4, -1)
WHOLE_LABELS = [A, A * 3 + B, B * 4 + C, (C > 0) * 2 + A]  # overlapping, and none tells D apart
REFINES = np.ones((1, len(WHOLE_LABELS)), bool)  # the cells determine every whole query
COARSE_LABELS = ((A * 3 + B) * 4 + C)[None]
ATOMS = ((C > 1) * 2 + D).astype(np.int32)


def create_partitions(labellings):
    sizes = [labels.max() + 1 for labels in labellings]
    query_cells = np.concatenate([np.arange(size, dtype=np.int32) for size in sizes])
    return Partitions(np.array(labellings, np.int32), np.cumsum([0, *sizes]), query_cells)


class Group:
    """True counts [cell, sibling], with their exact sums and a start that satisfies those."""

    def __init__(self, seed, mean, sibling_count=3):
        self.generator = np.random.default_rng(seed)
        means = mean * self.generator.gamma(1, size=(len(A), 1)) * self.generator.gamma(5, 0.2, (len(A), sibling_count))
        self.true = self.generator.poisson(means)
        self.true[:, 0] += 1
        self.parent = self.true.sum(axis=1)
        self.totals = np.array([self.true[atom == ATOMS].sum(axis=0) for atom in range(4)])
        self.start = (self.parent / np.bincount(ATOMS, self.parent)[ATOMS])[:, None] * self.totals[ATOMS]

    def observe(self, labellings, deviation):
        partitions = create_partitions(labellings)
        sums = sum_groups(self.true.astype(float), *partitions[:2])
        return Observed(partitions, self.generator.normal(sums, deviation), np.full(sums.shape, deviation**2.0))

    def create_fit(self, observed):
        fit = GroupFit(self.start.copy(), self.parent, ATOMS, self.totals)
        fit.add_whole_queries(observed, COARSE_LABELS, np.zeros(len(observed.values)))
        return fit

    def solve_conic(self, *observations):
        """Minimise the Kullback-Leibler divergence from the start plus the weighted squared residuals."""
        sibling_count, is_free = self.start.shape[1], self.start.ravel() > 0
        start, size = self.start.ravel()[is_free], is_free.sum()

        def create_sums(labellings):
            rows = np.concatenate([np.arange(labels.max() + 1)[:, None] == labels for labels in labellings])
            return np.kron(rows, np.eye(sibling_count))[:, is_free]

        noisy = create_sums([labels for observed in observations for labels in observed.partitions.labels])
        values = np.concatenate([observed.values.ravel() for observed in observations])
        precisions = np.concatenate([1 / observed.variances.ravel() for observed in observations])
        exact = np.vstack([create_sums([ATOMS]), np.kron(np.eye(len(A)), np.ones(sibling_count))[:, is_free]])
        # Variables: x / start, a bound on its entropy term, and the residuals.
        identity, residual_count = np.eye(size), len(values)
        cone_rows = np.zeros((size, 3, 2 * size + residual_count))
        cone_rows[:, 0, size : 2 * size], cone_rows[:, 1, :size] = identity, -identity
        equalities = np.block(
            [
                [exact * start, np.zeros((len(exact), size + residual_count))],
                [noisy * start, np.zeros((residual_count, size)), -np.eye(residual_count)],
            ]
        )
        solver_settings = clarabel.DefaultSettings()
        solver_settings.verbose = False
        solution = clarabel.DefaultSolver(
            sparse.diags(np.concatenate([np.zeros(2 * size), precisions])).tocsc(),
            np.concatenate([np.zeros(size), start, np.zeros(residual_count)]),
            sparse.csc_matrix(np.vstack([equalities, cone_rows.reshape(3 * size, -1)])),
            np.concatenate([self.totals.ravel(), self.parent, values, np.tile([0, 0, 1], size)]),
            [clarabel.ZeroConeT(len(equalities)), *[clarabel.ExponentialConeT()] * size],
            solver_settings,
        ).solve()
        assert "Solved" in str(solution.status)
        counts = np.zeros(self.start.size)
        counts[is_free] = solution.x[:size] * start
        return counts.reshape(self.start.shape)


def compute_aggregates(counts):
    """Return the measured sums, each attribute's margin and the totals."""
    return sum_groups(counts, *create_partitions([*WHOLE_LABELS, B, C, D, 0 * A])[:2])


@pytest.mark.parametrize(("mean", "deviation"), [(0.2, 1), (3, 2), (3, 30), (300, 2)])
@pytest.mark.parametrize("seed", range(2))
def test_the_fit_of_whole_queries_is_the_optimum(seed, mean, deviation):
    group = Group(seed, mean)
    fit = group.create_fit(observed := group.observe(WHOLE_LABELS, deviation))
    expected = group.solve_conic(observed)
    fit.fit_whole_queries(iteration_limit=100)
    assert not fit.statuses
    assert compute_aggregates(fit.counts) == pytest.approx(compute_aggregates(expected), abs=0.15 * deviation)
    for _ in range(10):
        fit.fit_whole_queries(iteration_limit=100, tolerance=1e-7)
    assert fit.counts == pytest.approx(expected, abs=0.01, rel=1e-3)


@pytest.mark.parametrize("mean", [0.5, 5, 200])
def test_the_fit_of_all_queries_is_as_accurate_as_the_joint_optimum(mean):
    errors = np.zeros((2, 2))
    for seed in range(6):
        group = Group(seed, mean)
        whole, cells = group.observe(WHOLE_LABELS, 2), group.observe([np.arange(len(A))], 3)
        fit = group.create_fit(whole)
        fit.fit_all_queries(cells, [create_partitions([D])], REFINES, iteration_limit=100)
        for row, counts in zip(errors, (fit.counts, group.solve_conic(whole, cells)), strict=True):
            row += np.abs(counts - group.true).sum(), np.abs(compute_aggregates(counts - group.true)).sum()
    assert (errors[0] < 1.1 * errors[1]).all()


def test_measurements_that_contradict_the_parent_are_relaxed_with_a_status():
    group = Group(3, 10_000)
    group.true = Group(4, 10_000).true
    fit = group.create_fit(group.observe(WHOLE_LABELS, 0.03))
    fit.fit_all_queries(
        group.observe([np.arange(len(A))], 0.03), [create_partitions([D])], REFINES, iteration_limit=2000
    )
    assert SolverStatus.MEASUREMENTS_RELAXED in fit.statuses
    assert fit.counts.sum(axis=1) == pytest.approx(group.parent, abs=0.5)


def test_a_fit_that_cannot_converge_raises():
    group = Group(0, 30)
    group.totals[0, 0] += 1000
    with pytest.raises(SolverLimitError, match="iterative scaling has not converged"):
        group.create_fit(group.observe(WHOLE_LABELS, 1)).fit_whole_queries(iteration_limit=40)


@settings(max_examples=40)
@given(st.integers(0, 2**32), st.sampled_from([0.05, 1, 50]), st.integers(1, 40), st.booleans())
def test_rounding_keeps_the_parent_and_the_atoms_and_stays_near_every_sum(seed, mean, sibling_count, is_root):
    group = Group(seed, mean, 1 if is_root else sibling_count)
    partitions = create_partitions(WHOLE_LABELS)
    groups = np.ascontiguousarray((partitions.labels + partitions.offsets[:-1, None]).T, np.int32)
    fit = group.totals[ATOMS] / np.bincount(ATOMS)[ATOMS, None] if is_root else group.start
    parent, sums = None if is_root else group.parent, RoundedSums(groups, np.ones(len(WHOLE_LABELS)))
    counts = round_counts(fit, sums, ATOMS, group.totals, parent, np.arange(len(A)) + seed)
    assert counts.min() >= 0
    assert is_root or (counts.sum(axis=1) == group.parent).all()
    assert [counts[atom == ATOMS].sum(axis=0).tolist() for atom in range(4)] == group.totals.tolist()
    assert np.abs(sum_groups(counts - fit, *partitions[:2])).mean() < 0.6


def test_dispersions_are_learned_for_each_category():
    generator, dispersions = np.random.default_rng(0), np.array([1e-9, 0.02, 0.2])
    expected = np.full((3, 4000), 50.0)
    true = generator.poisson(expected * generator.gamma(1 / dispersions, dispersions, (4000, 3)).T)
    sample = Sample(expected, generator.normal(true, 5), np.full_like(expected, 25), np.ones_like(expected))
    learned = estimate_dispersions(sample, np.arange(3, dtype=np.int32), 3)
    assert learned == pytest.approx(dispersions, rel=0.15, abs=0.002)


@pytest.mark.parametrize(
    ("deviation", "is_hint_useful", "max_ratio"), [(40, True, 0.4), (40, False, 0.9), (1, False, 1.05)]
)
def test_sizes_improve_on_noisy_totals(deviation, is_hint_useful, max_ratio):
    generator = np.random.default_rng(0)
    hints, parents = generator.lognormal(3, 1, 600), np.arange(600) // 20
    sizes = 2.5 * hints * generator.lognormal(0, 0.2, 600)
    totals, hints = generator.normal(sizes, deviation), hints if is_hint_useful else generator.permutation(hints)
    estimates = estimate_sizes(totals, np.full(600, deviation**2.0), hints, parents, np.bincount(parents, sizes))
    assert np.abs(estimates - sizes).mean() < max_ratio * np.abs(totals - sizes).mean()
