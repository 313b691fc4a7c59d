"""The choice of splits, and what it shows to a reader who knows the algorithm."""

import numpy as np
import polars as pl
import pytest

from geography import Histogram, build_hierarchy
from pipeline.methods.coarsen.areas import AreaUnits
from pipeline.methods.coarsen.category_tree import CategoryTree, _partition_ordered
from pipeline.methods.coarsen.levels import LevelChain
from pipeline.methods.coarsen.split_rule import SplitRule
from pipeline.methods.coarsen.splits import choose_splits
from pipeline.privacy.keys import Key

TREE = CategoryTree([(0b11,), (0b01,), (0b10,)], [3, 2, 3], np.array([1, 2]))


def list_parts(counts, decoy_rate=0, allows_zero=True, seed=0):
    """Return (unsplit, left, right) for each of the siblings with `counts` [unit, category]."""
    rule, parents = SplitRule(3, decoy_rate, allows_zero, Key.from_seed(seed)), np.zeros(len(counts), np.int64)
    by_node = np.pad(counts, [(0, 0), (1, 0)])
    root = choose_splits(TREE, Histogram.from_dense(by_node.sum(0, keepdims=True)), parents[:1], None, rule)
    parts = choose_splits(TREE, Histogram.from_dense(by_node), parents, root.splits, rule).parts
    return tuple(map(tuple, parts.to_dense().tolist()))


def test_smallest_safe_sibling_stays_unsplit_to_raise_the_remainder():
    assert list_parts([[20, 1], [30, 9], [10, 5]]) == ((21, 0, 0), (0, 30, 9), (15, 0, 0))


def test_zero_is_disclosed_only_if_it_is_allowed():
    counts = [[20, 0], [30, 9], [10, 5]]
    assert list_parts(counts) == ((0, 20, 0), (0, 30, 9), (0, 10, 5))
    assert list_parts(counts, allows_zero=False) == ((20, 0, 0), (0, 30, 9), (15, 0, 0))


def test_result_with_a_small_count_also_occurs_without_one():
    """Without decoys, this result would show that one of the two siblings has 1 or 2 in a category."""
    result = list_parts([[20, 1], [10, 5]])
    for counts in ([[21, 0], [9, 6]], [[18, 3], [12, 3]]):
        assert list_parts(counts) != result
        assert result in {list_parts(counts, 0.25, seed=seed) for seed in range(60)}


@pytest.mark.parametrize(("count", "expected"), [(0, 1 / 4), (1, 1), (2, 1), (3, 1 / 4), (4, 1 / 16), (5, 1 / 64)])
def test_rejection_probability_falls_by_the_decoy_rate_per_person(count, expected):
    rule = SplitRule(3, 0.25, True, Key.from_seed(0))
    rejections = [not rule.is_accepted(threshold, count, 100) for threshold in rule.draw_thresholds(10_000)]
    assert np.mean(rejections) == pytest.approx(expected, abs=0.04 * (expected * (1 - expected)) ** 0.5)


def list_rules():
    return [SplitRule(3, 0.5, True, Key.from_seed(seed)) for seed in range(40)]


@pytest.mark.parametrize("step", [1, -1])
def test_long_merge_of_areas_at_two_levels_does_not_imply_a_small_count(step):
    """With independent draws, 12 rejections would have a probability of 0.5 ** 12 without the small count."""
    areas = pl.DataFrame(
        {"tract": ["T1", *[f"T{1 if step == 1 else 2}"] * 10, "T2"], "block": [f"B{index:02}" for index in range(12)]}
    )
    spine = build_hierarchy(areas, ["tract", "block"], [])[0].spine
    chain = LevelChain(tuple(spine), (), frozenset(spine[:1]), ())

    def compute_merge_rate(small_count):
        totals = np.array([small_count, *[0] * 10, 50 - small_count])[::step]
        results = (AreaUnits.from_totals(chain, totals, {}, rule) for rule in list_rules())
        return np.mean([not units.by_area[spine[-1]].any() for units in results])

    assert compute_merge_rate(1) == 1
    assert compute_merge_rate(0) == pytest.approx(0.5, abs=0.2)


@pytest.mark.parametrize("step", [1, -1])
def test_long_merge_of_ordered_categories_does_not_imply_a_small_count(step):
    def compute_merge_rate(small_count):
        totals = [small_count, *[0] * 10, 50 - small_count][::step]
        return np.mean([len(_partition_ordered(totals, rule)) == 1 for rule in list_rules()])

    assert compute_merge_rate(1) == 1
    assert compute_merge_rate(0) == pytest.approx(0.5, abs=0.2)
