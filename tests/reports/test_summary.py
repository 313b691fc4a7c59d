"""The sentences of an accuracy report's summary, and the ranking of small groups that one of them uses."""

import numpy as np
import polars as pl
import pytest

import pipeline
from pipeline.metrics.rows import build_rows
from pipeline.reports.accuracy.small_groups import find_biased_groups
from pipeline.reports.accuracy.summary import list_key_figures, summarise_accuracy
from pipeline.reports.page import MetricIndex
from tests.metrics.test_accuracy import score_counts
from tests.reports import county
from tests.samples import ScoringCase


def summarise_counts(true_counts, published_counts, **settings):
    specification = ScoringCase(true_counts, published_counts, **settings).specification
    index = MetricIndex(score_counts(true_counts, published_counts, **settings).rows)
    return {topic: " ".join(texts) for topic, texts in summarise_accuracy(specification, index, [], []).items()}


def test_few_cells_have_their_largest_error_instead_of_a_percentile():
    assert "the largest error is 20." in summarise_counts([50] * 10, [51] * 9 + [70])["Typical error"]
    assert "95% or more are within 1." in summarise_counts([50] * 200, [51] * 199 + [70])["Typical error"]


@pytest.mark.parametrize(("errors", "is_biased"), [([2, -2] * 19 + [2, 2], False), ([2, 0] * 20, True)])
def test_a_mean_error_is_called_bias_only_if_it_exceeds_its_sampling_error(errors, is_biased):
    true_counts = np.repeat([7, 50], len(errors))
    text = summarise_counts(true_counts, true_counts + np.tile(errors, 2))["Bias"]
    assert "for true counts of 5 to 9" in text
    assert ("does not cancel out" in text) == is_biased


def test_the_fund_names_suppression_as_a_cause():
    text = summarise_counts([30, 10], [30, None], fund={"amount": 100, "levels": ["block"]})
    assert "(25%) is misallocated. Suppressed areas get nothing: 1." in text["Decisions that use the counts"]


def test_the_sum_of_an_adaptive_table_over_its_levels_is_not_counted_again():
    case = ScoringCase([5] * 6, [5] * 6)
    adaptive = build_rows({"cells": [2, 2], "suppressed": [2, 2]}, level=["block", "all"], table="groups")
    index = MetricIndex(pl.concat([score_counts([5] * 6, [5] * 6).rows, adaptive]))
    assert list_key_figures(case.specification.design, index, [])[0] == ("20%", "of all cells are suppressed")


def test_small_groups_rank_by_bias_and_by_their_number_of_cells():
    metrics = {"cells": [0, 3, 40, 40], "mean_true": [np.nan, 1, 1, 1], "me": [np.nan, 1, 1, 0]}
    keys = {"table": "t", "category": ["null", "few", "many", "exact"], "size_class": "0 to 9"}
    groups = find_biased_groups(build_rows(metrics | {"malpe": [np.nan, 90, -10, 0]}, **keys))
    assert [(key.category, values["malpe"]) for key, values in groups.listed] == [("many", -10), ("few", 90)]
    assert groups.summarised == groups.listed[:1]


@pytest.fixture(scope="module")
def small_area_summary(tmp_path_factory):
    """The only error is in a block of 8 persons, and the level that has boundaries is in no table."""
    directory, true_counts = tmp_path_factory.mktemp("county"), county.TRUE_COUNTS.copy()
    config = county.create_config(directory, boundaries={"town": county.write_squares(directory / "t.json", [1, 2])})
    config["tables"] = {"total": {"query": "total", "levels": ["block"]}}
    true_counts[0] = 1
    true_rows = county.convert_to_rows(true_counts.copy())
    true_counts[0] = 2
    return pipeline.score(config, county.convert_to_rows(true_counts), directory / "out", data=true_rows).summary


def test_a_small_worst_hit_area_is_not_called_large(small_area_summary):
    expected = f"In “total”, the worst-hit block is {county.BLOCKS[0]}, in Éastham: 8 is published as 16."
    assert expected in small_area_summary


def test_boundaries_without_a_map_are_explained(small_area_summary):
    assert "There is no map by town, since that level is in no scored table." in small_area_summary
