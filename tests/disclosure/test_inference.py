"""The auditor's linear programs, on a 2 x 2 table with margins and known solutions."""

import numpy as np
import pytest

from tests.disclosure.inference import CountSystem, find_bounded_amount, list_intersections

INTERIOR = np.eye(4, dtype=bool)
MARGINS = np.array([[1, 1, 0, 0], [0, 0, 1, 1], [1, 0, 1, 0], [0, 1, 0, 1]], bool)


@pytest.mark.parametrize(("counts", "expected"), [([1, 5, 6, 7], None), ([1, 0, 6, 0], ([1, 0, 0, 0], 1))])
def test_margins_determine_a_count_only_through_an_empty_column(counts, expected):
    totals = MARGINS @ counts
    result = CountSystem(MARGINS, totals, totals, INTERIOR).find_determined_count(INTERIOR, [1, 2])
    assert (result and (result[0].tolist(), result[1])) == expected


def test_difference_of_nested_cells_is_a_target():
    masks = np.array([[1, 1, 1, 0], [1, 1, 0, 0]], bool)
    targets = list_intersections(masks)
    mask, count = CountSystem(masks, [21, 20], [21, 20], targets).find_determined_count(targets, [1, 2])
    assert (mask.tolist(), count) == ([0, 0, 1, 0], 1)


@pytest.mark.parametrize(("counts", "expected"), [([1, 5, 6, 7], None), ([0, 0, 6, 7], None), ([1, 1, 6, 7], 2)])
def test_small_row_bounds_its_cells(counts, expected):
    totals = MARGINS @ counts
    result = CountSystem(MARGINS, totals, totals, INTERIOR).find_small_maximum(3)
    assert (result and round(result[1])) == expected


def test_contradictory_cells_are_infeasible():
    assert not CountSystem(MARGINS, [5, 5, 5, 6], [5, 5, 5, 6], INTERIOR).is_feasible


@pytest.mark.parametrize(
    ("person_atoms", "amounts", "expected_target"),
    [
        pytest.param([0, 0, 1, 1, 2, 2, 3, 3], [90, 5, 50, 50, 50, 50, 50, 50], None, id="safe"),
        pytest.param([0, 0, 1, 1, 2, 2, 3, 3], [900, 5, 20, 20, 50, 50, 50, 50], 0, id="dominated row"),
        pytest.param([0, 1, 1, 2, 2, 3], [90, 50, 50, 50, 50, 70], 0, id="diagonal singletons"),
    ],
)
def test_contributor_bounds_another_amount(person_atoms, amounts, expected_target):
    masks, is_published = np.vstack([INTERIOR, MARGINS]), np.arange(8) >= 4
    pair = find_bounded_amount(masks, is_published, np.array(person_atoms), np.array(amounts), percent=10)
    assert (pair and pair[1]) == expected_target
