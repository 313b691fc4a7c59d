"""The structured solvers against dense reference implementations."""

import clarabel
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import linalg, sparse

from geography.arrays import compute_offsets
from invariants import UNBOUNDED, Limits
from invariants.system import RowSystem
from pipeline.config.sections import AttributeSection
from pipeline.estimation.fit import fit_sibling_group
from pipeline.estimation.likelihood import Likelihood
from pipeline.estimation.structure import PrecisionStructure
from pipeline.model.measurements import Layout
from pipeline.model.schema import Schema


class SiblingGroupCase:
    """Siblings with random counts and noisy measurements. `is_wide` makes attribute `c` too large to be dense."""

    def __init__(self, seed, sibling_count, is_wide=False, scale=1):
        generator = np.random.default_rng(seed)
        values = [str(value) for value in range(33 if is_wide else 4)]
        sections = {
            "a": {"values": ["0", "1", "2"]},
            "b": {"values": ["0", "1"]},
            "c": {"values": values, "groupings": {"g": {"x": values[:1], "y": values[1:-1]}}},
        }
        schema = Schema({name: AttributeSection.from_mapping(section) for name, section in sections.items()})
        query_names = [
            "a * b * c",
            *generator.choice(["total", "a", "b", "c", "a * b", "c * b", "g", "b * g"], 4, replace=False),
        ]
        queries, cell_count = [schema.parse_query(name) for name in query_names], schema.detailed.size
        self.a_labels, self.b_labels = (schema.parse_query(name).map_cells_from(schema.detailed) for name in "ab")
        self.structure = PrecisionStructure(schema.detailed, queries, [schema.parse_query("total", {"a": ["0"]})], 0.01)
        self.is_allowed = np.column_stack([np.ones(sibling_count, bool), generator.random((sibling_count, 2)) < 0.7])
        self.true_counts = (
            generator.poisson(scale * generator.gamma(0.5, 6, (sibling_count, cell_count)))
            * self.is_allowed[:, self.a_labels]
        )
        self.query_matrix = np.vstack(
            [query.map_cells_from(schema.detailed) == np.arange(query.size)[:, None] for query in queries]
        )
        column_offsets = compute_offsets(np.array([query.size for query in queries]))
        variances = np.exp(generator.uniform(1.5, 5, (2, len(queries))))
        self.layout = Layout(
            np.arange(len(queries)), column_offsets, variances, generator.integers(2, size=sibling_count)
        )
        self.weights = np.repeat(1 / variances[self.layout.profile], np.diff(column_offsets), axis=1)
        noise = generator.normal(0, self.weights**-0.5)
        self.measurements = np.rint(self.true_counts @ self.query_matrix.T + noise).astype(np.int32)
        self.likelihood = Likelihood(self.structure, self.layout, lambda: self.measurements, None)

    def compute_precision(self, sibling):
        return self.query_matrix.T @ (self.weights[sibling, :, None] * self.query_matrix)

    def create_limits(self, limit_type):
        labels = {
            "none": [],
            "bounds": [self.a_labels],
            "totals": [self.a_labels],
            "crossing": [self.a_labels, self.b_labels],
        }[limit_type]
        system = RowSystem.from_labellings(np.ones(len(self.a_labels), bool), labels)
        members = np.array([(system.layers == row).any(axis=0) for row in range(system.row_count)])
        sums = self.true_counts @ members.T
        lower, upper = np.zeros_like(sums), np.full_like(sums, UNBOUNDED)
        for labelling, slack in zip(labels, (3, 0), strict=False):
            rows = system.find_rows(labelling)[1]
            lower[:, rows], upper[:, rows] = (
                np.maximum(sums[:, rows] - slack, 0),
                (sums[:, rows] + slack) * (sums[:, rows] > 0),
            )
        if limit_type == "totals":
            lower[:, system.total_row] = upper[:, system.total_row] = sums[:, system.total_row]
        system.tighten_limits(lower, upper)
        return Limits(system, lower, upper), members


def solve_reference_fit(case, members, limits, has_parent):
    """Fit with an interior-point solver. The variables are offsets from the true counts, to preserve precision."""
    sibling_count, cell_count = case.true_counts.shape
    hessian = linalg.block_diag(*(case.compute_precision(sibling) for sibling in range(sibling_count)))
    gradient = -((case.measurements - case.true_counts @ case.query_matrix.T) * case.weights) @ case.query_matrix
    rows, sums = np.kron(np.eye(sibling_count), members), (case.true_counts @ members.T).ravel()
    equalities = np.kron(np.ones(sibling_count), np.eye(cell_count))[: cell_count * has_parent]
    inequalities = np.vstack([-np.eye(sibling_count * cell_count), rows, -rows])
    slack = np.minimum([*case.true_counts.ravel(), *(limits.upper.ravel() - sums), *(sums - limits.lower.ravel())], 1e4)
    options = clarabel.DefaultSettings()
    options.verbose = False
    cones = [clarabel.ZeroConeT(len(equalities)), clarabel.NonnegativeConeT(len(inequalities))]
    constraints = sparse.csc_array(np.vstack([equalities, inequalities])), np.append(np.zeros(len(equalities)), slack)
    solver = clarabel.DefaultSolver(sparse.csc_array(np.triu(hessian)), gradient.ravel(), *constraints, cones, options)
    solution = solver.solve()
    assert "Solved" in str(solution.status)
    return case.true_counts + np.reshape(solution.x, (sibling_count, cell_count))


@settings(max_examples=60)
@given(
    st.integers(0, 10**6),
    st.integers(1, 5),
    st.booleans(),
    st.sampled_from([1, 1, 10**6]),
    st.sampled_from(["none", "bounds", "totals", "crossing"]),
)
def test_the_fit_matches_an_interior_point_solver(seed, sibling_count, is_wide, scale, limit_type):
    case = SiblingGroupCase(seed, sibling_count, is_wide, scale // (10 if is_wide else 1) or 1)
    limits, members = case.create_limits(limit_type)
    parent = case.true_counts.sum(axis=0) if sibling_count > 1 else None
    cells = np.arange(len(case.a_labels)) if parent is None else np.flatnonzero(parent)
    cells = cells[np.argsort(case.structure.block_of_cell[cells], kind="stable")]
    likelihood, actual = case.likelihood, np.zeros(case.true_counts.shape)
    information, counts = likelihood.compute_information(slice(None), cells), None if parent is None else parent[cells]
    precision = case.structure.create_precision(likelihood.terms, likelihood.term_set, cells)
    fit = fit_sibling_group(precision, information, counts, limits)
    actual[:, cells] = fit.counts
    assert actual == pytest.approx(solve_reference_fit(case, members, limits, parent is not None), abs=0.1, rel=0)
    assert actual.min() >= 0
    assert parent is None or actual.sum(axis=0) == pytest.approx(parent, abs=1e-6, rel=0)


@settings(max_examples=30)
@given(st.integers(0, 10**6))
def test_pooling_returns_the_best_linear_estimate_and_its_precision(seed):
    case = SiblingGroupCase(seed, sibling_count=7)
    structure, group_offsets = case.structure, np.array([0, 1, 4, 7])
    active_classes = case.is_allowed[:, case.a_labels[structure.cell_order.reshape(structure.class_count, -1)[:, 0]]]
    information, terms = case.likelihood.pool_siblings(
        group_offsets, active_classes, np.logical_or.reduceat(active_classes, group_offsets[:-1])
    ).to_dense()
    for parent in range(3):
        mean, covariance = 0, 0
        for sibling in range(group_offsets[parent], group_offsets[parent + 1]):
            is_usable = case.is_allowed[sibling, case.a_labels]
            sibling_covariance = linalg.pinvh(
                case.compute_precision(sibling) * np.outer(is_usable, is_usable), atol=1e-9
            )
            mean = mean + sibling_covariance @ case.query_matrix.T @ (
                case.weights[sibling] * case.measurements[sibling]
            )
            covariance = covariance + sibling_covariance
        precision = linalg.pinvh(covariance, atol=1e-9)
        dense_precision = structure.multiply_vectors(terms[[parent]], np.eye(len(mean)))
        assert dense_precision == pytest.approx(precision[np.ix_(structure.cell_order, structure.cell_order)], abs=1e-9)
        assert information[parent] == pytest.approx((precision @ mean)[structure.cell_order], abs=1e-7)
