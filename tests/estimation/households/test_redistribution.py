"""The matching of a window's estimated households to its householders."""

from types import SimpleNamespace

import numpy as np

from pipeline.estimation.households.redistribution import Targets, match_targets

# A key is the householder's age (3) by sex (2). A household's cell is its key by a tenure (10), which identifies it.
RULES = SimpleNamespace(
    kinds={"offset": 10 * np.arange(6)},
    kind_of_cell=np.arange(6),
    household_axes=np.array([[20, 3, 0, 0, 1], [10, 2, 0, 0, 1], [1, 10, 0, 0, 0]]),
)
KEY_AXES = np.array([[1, 2], [2, 3]])  # sex is ignored first
WINDOW_OF_LEAF = np.array([0, 0, 1])


def list_matches(target_rows, householder_rows):
    """Return the sorted (leaf, key, index of the target) of each match. Both arguments have rows (leaf, key)."""
    leaves, keys = np.array(target_rows).T
    targets = Targets(leaves, (10 * keys + np.arange(len(keys))).astype(np.int32), keys)
    leaves, keys = np.array(householder_rows).T
    matched = match_targets(RULES, targets, Targets(leaves, keys, keys), KEY_AXES, WINDOW_OF_LEAF)
    assert (matched.cells // 10 == matched.keys).all()
    return sorted(zip(matched.leaves, matched.keys, matched.cells % 10, strict=True))


def test_an_equal_key_is_taken_from_the_own_leaf_before_another():
    assert list_matches([(0, 3), (0, 5), (1, 3)], [(0, 1), (1, 3), (1, 5)]) == [(0, 1, 0), (1, 3, 2), (1, 5, 1)]


def test_a_similar_key_agrees_on_the_axis_that_is_ignored_last():
    assert list_matches([(0, 0), (0, 3)], [(0, 2)]) == [(0, 2, 1)]


def test_a_target_is_used_once_and_only_in_its_window():
    assert list_matches([(0, 4), (2, 4), (2, 4)], [(0, 4), (1, 4), (2, 4)]) == [(0, 4, 0), (2, 4, 1)]
