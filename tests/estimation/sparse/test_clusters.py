"""Whole queries that are swept on the classes of their cluster, and the fit on coarse cells alone."""

from itertools import pairwise

import numpy as np
import pytest

from pipeline.config.sections import AttributeSection
from pipeline.estimation.sparse import clusters
from pipeline.estimation.sparse.fit import GroupFit, Observed
from pipeline.estimation.sparse.partitions import CellPartitioner, QuerySet, sum_groups
from pipeline.model.cell_maps import refine_queries
from pipeline.model.schema import Schema

SCHEMA = Schema(
    {name: AttributeSection(values=f"0..{size - 1}") for name, size in zip("abcde", (2, 3, 4, 5, 6), strict=True)}
)
QUERIES = [
    *map(SCHEMA.parse_query, ["a", "d * e", "a * b", "e", "b * c", "d", "c * e"]),
    SCHEMA.parse_query("a", {"c": ["0", "1"]}),
]


@pytest.fixture(autouse=True)
def limit_classes(monkeypatch):
    monkeypatch.setattr(clusters, "MAX_CLASSES", 30)


def create_fit(cells, is_clustered):
    """Return the fit of 3 siblings in `cells` to `QUERIES`, and the number of its clusters."""
    order, starts = clusters.cluster_queries(QUERIES)
    queries, detailed = [QUERIES[index] for index in order], SCHEMA.detailed
    partitioner = CellPartitioner(detailed.shape)
    whole, refinements = (
        partitioner.partition_cells(partitioner.decode_cells(cells), QuerySet.from_queries(detailed, members))
        for members in (queries, [refine_queries(detailed, queries[first:last]) for first, last in pairwise(starts)])
    )
    generator = np.random.default_rng(0)
    true_counts = 1 + generator.poisson(generator.gamma(1, 3, (len(cells), 3)))
    sums, parent = sum_groups(true_counts.astype(float), *whole[:2]), true_counts.sum(axis=1)
    fit = GroupFit(np.outer(parent, np.full(3, 1 / 3)), parent, np.zeros(len(cells), np.int32), None)
    own = clusters.create_clusters(starts, refinements, whole.labels) if is_clustered else clusters.NO_CLUSTERS
    observed = Observed(whole, generator.normal(sums, 2), np.full(sums.shape, 4.0))
    fit.add_whole_queries(observed, np.arange(len(cells), dtype=np.int32)[None], np.zeros(len(sums)), own)
    return fit, len(own.classes)


def test_queries_that_share_attributes_are_clustered_up_to_the_limit():
    order, starts = clusters.cluster_queries(QUERIES)
    assert [order[first:last] for first, last in pairwise(starts)] == [[1, 3, 5], [0, 2, 4, 7]]
    assert order[starts[-1] :] == [6]


def test_clusters_do_not_change_the_fit():
    cells = np.arange(SCHEMA.detailed.size, dtype=np.int32)
    (fit, cluster_count), (expected, _) = create_fit(cells, True), create_fit(cells, False)
    assert cluster_count == 2
    assert fit.try_whole_queries(iteration_limit=100, tolerance=1e-4)
    expected.fit_whole_queries(iteration_limit=100, tolerance=1e-4)
    assert fit.counts == pytest.approx(expected.counts, rel=1e-3)


def test_cells_that_are_as_few_as_the_classes_are_not_clustered():
    assert create_fit(np.arange(0, SCHEMA.detailed.size, 47, dtype=np.int32), True)[1] == 0
