"""Counts that follow from several tables, rates, ages, and majority-minority districts."""

import numpy as np
import polars as pl
import pytest

from geography import Histogram
from pipeline.config.loader import Config
from pipeline.config.metrics import MetricSettings
from pipeline.errors import InputError
from pipeline.metrics.age_bands import list_age_bands
from pipeline.metrics.derivation import DerivedCounts
from pipeline.metrics.indicators.pyramids import score_pyramids
from pipeline.metrics.indicators.scoring import compute_medians
from pipeline.metrics.scoring import score_release
from pipeline.model import NULL
from pipeline.release.inputs import load_design
from pipeline.release.published import PublishedTables
from pipeline.runtime.progress import Progress
from pipeline.steps.protocols import TableProperties
from tests.samples import ScoringCase, get_metrics_by_name

AGES = {
    "values": ["0-4", "5-17", "18-19", "20-64", "65+"],
    "groupings": {"school": {"a": ["0-4"], "b": ["5-17", "18-19"], "c": ["20-64", "65+"]}},
}


def create_design(age=AGES, **tables):
    config = {
        "geography": {"levels": ["block"]},
        "attributes": {"age": age, "sex": {"values": ["f", "m"]}},
        "tables": tables or {"total": "total"},
    }
    return load_design(Config.from_source(config, needs_steps=False), pl.DataFrame({"block": ["a", "b"]}))[1]


def create_derived_counts(design, detailed, null_table=None):
    """Publish the sums of `detailed` by block. The first count of `null_table` is suppressed."""

    def get_cells(table):
        cell_map = table.query.map_cells_from(design.schema.detailed)
        counts = Histogram.from_dense(detailed.reshape(2, -1)).project_cells(cell_map, table.size)
        counts.counts[0] = NULL if table.name == null_table else counts.counts[0]
        return {design.hierarchy.finest: counts, design.hierarchy.spine[0]: counts.merge_areas(np.array([0, 2]))}

    return DerivedCounts(PublishedTables(design, TableProperties(False, False, ()), False, get_cells))


def test_counts_follow_from_differences_of_tables():
    adults = {"query": "sex", "where": {"age": ["18-19", "20-64", "65+"]}}
    design, detailed = create_design(sex="sex", adults=adults, school="school"), np.arange(1, 21).reshape(2, 5, 2) ** 2
    block, parse_query = design.hierarchy.finest, design.schema.parse_query
    derived, children = create_derived_counts(design, detailed), parse_query("sex", {"age": ["0-4", "5-17"]})
    assert derived.get_level_counts(children, block).to_dense().tolist() == detailed[:, :2].sum(1).tolist()
    actual = derived.get_level_counts(parse_query("total", {"age": ["5-17"]}), block)
    assert actual.compute_totals().tolist() == detailed[:, 1].sum(1).tolist()
    assert not derived.can_answer_query(parse_query("total", {"age": ["65+"]}), block)
    assert not derived.can_answer_query(parse_query("sex", {"age": ["5-17"]}), block)
    with_null = create_derived_counts(design, detailed, "adults").get_level_counts(children, block).to_dense()
    assert with_null.tolist() == [[NULL, detailed[0, :2, 1].sum()], detailed[1, :2].sum(0).tolist()]


@pytest.mark.parametrize(
    ("age", "edges"),
    [
        ({"values": ["Y_LT1", "Y1-14", "Y15-99", "Y_GE100", "UNK"]}, [0, 1, 15, 100]),
        ({"values": ["-9", "under 18", "18 to 64", "65+", "999"]}, [0, 18, 65]),
        ({"values": ["1", "2", "3"], "labels": {"1": "<30", "2": "30-59", "3": "60+"}}, [0, 30, 60]),
        ({"bins": [0, 15, 25], "values": ["child", "youth", "adult", "unknown"]}, [0, 15, 25]),
        ({"values": ["01", "02", "03"]}, None),
        ({"values": ["01", "02", "03", "99"]}, None),
        ({"values": ["0-17", "18-64", "65+", "99"]}, [0, 18, 65]),
        ({"values": ["0", "15", "65", "99"]}, [0, 15, 65]),
        ({"values": ["0", "50", "98", "99"], "labels": {"98": "98 years", "99": "Not stated"}}, [0, 50, 98]),
        ({"values": ["10", "20", "60"], "labels": {"10": "0-14", "20": "15-64", "60": "65+"}}, [0, 15, 65]),
        ({"values": ["14 and under", "15 and under 60", "60-64", "over 64"]}, [0, 15, 60, 65]),
        ({"values": ["0-17", "18-64", "65+", "65-84"]}, None),
    ],
)
def test_ages_come_from_bins_codes_or_labels(age, edges):
    bands = list_age_bands(design := create_design(age), MetricSettings())
    assert [item.edges.tolist() for item in bands] == ([edges] if edges else [])
    if not edges:
        with pytest.raises(InputError, match="age: the categories of age do not read as increasing ages"):
            list_age_bands(design, MetricSettings(age="age"))


def test_medians_are_interpolated_within_a_band():
    counts = np.array([[2, 4, 0], [0, 0, 0], [1, 0, 3], [5, 0, 5], [-3, 2, 0], [4, NULL, 1]])
    medians = compute_medians(Histogram.from_dense(counts), np.array([0.0, 20, 60]))
    np.testing.assert_allclose(medians, [30, np.nan, 60, 20, 40, np.nan])


def test_the_dissimilarity_of_pyramids_is_that_of_their_shares():
    bands, *_ = list_age_bands(design := create_design(), MetricSettings())
    true = np.full((2, 10), 10)
    published = np.array([[20] * 10, [30, 0, 0, *[10] * 7]])
    pair = Histogram.from_dense(true), Histogram.from_dense(published)
    metrics, (typical, worst) = score_pyramids(bands, design.hierarchy.finest, pair)
    assert metrics == pytest.approx({"pyramid_areas": 2, "pyramid_mean": 10, "pyramid_max": 20})
    assert (typical.geocode, worst.geocode, worst.edges.tolist()) == ("a", "b", [0, 5, 20, 65])
    assert worst.published.tolist() == [[30, 0, 10, 10], [10, 20, 10, 10]]


def score_counts(true_counts, published_counts, **settings):
    case = ScoringCase(true_counts, published_counts, **settings)
    return score_release(case.specification, case.ground_truth, case.published, Progress()).rows


def test_a_ratio_is_undefined_without_a_positive_denominator():
    rates = {"r": {"numerator": {"kind": 0}, "denominator": {"kind": 1}, "per": 10}}
    rows = score_counts([[1, 2], [3, 4], [5, 0], [1, 1]], [[2, 2], [3, 0], [5, 1], [None, 1]], rates=rates)
    metrics = get_metrics_by_name(rows, "block", category="r")
    assert [metrics[f"indicator_{name}"] for name in ("areas", "undefined", "mean_true", "me")] == [1, 2, 5, 5]


@pytest.mark.parametrize("settings", [{"groups": "kind"}, {"majority": {"where": {"kind": 1}}}])
def test_majority_minority_districts(settings):
    true_counts = [[6, 4], [5, 5], [6, 4], [1, 99], [9, 1]]
    published_counts = [[6, 4], [6, 5], [4, 4], [None, 99], [1, 9]]
    metrics = get_metrics_by_name(score_counts(true_counts, published_counts, districts="block", **settings), "block")
    names = ("true", "published", "gained", "lost", "suppressed")
    assert [metrics[f"majority_minority_{name}"] for name in names] == [3, 2, 1, 2, 1]


def test_a_district_without_a_positive_total_has_no_majority():
    rows = score_counts([[0, 0], [0, 0], [1, 9]], [[1, -1], [-3, 1], [1, 9]], districts="block", groups="kind")
    metrics = get_metrics_by_name(rows, "block")
    assert [metrics[name] for name in ("majority_minority_published", "majority_flips")] == [0, 0]


def test_a_difference_of_tables_may_be_negative():
    adults = {"query": "total", "where": {"age": ["18-19", "20-64", "65+"]}}
    design, detailed = create_design(total="total", adults=adults), np.ones((2, 5, 2), int)
    detailed[0, 0, 0] = -5
    children = design.schema.parse_query("total", {"age": ["0-4", "5-17"]})
    actual = create_derived_counts(design, detailed).get_level_counts(children, design.hierarchy.finest)
    assert actual.compute_totals().tolist() == [-2, 4]


def test_a_negative_count_of_adults_is_no_adult_and_a_null_is_unknown():
    rows = score_counts([[3, 4]] * 4, [[3, 0], [3, -1], [3, None], [3, 1]], adults={"kind": [1]})
    assert get_metrics_by_name(rows, "block")["children_only"] == 2
