"""The sensitivity of a table of households to one person, by brute force over neighbouring populations."""

from itertools import product

import numpy as np
import polars as pl
import pytest

import pipeline

AREA_OF_HOUSEHOLD = (0, 0, 1)
PERSON_STATES = list(product(range(len(AREA_OF_HOUSEHOLD)), ("adult", "child")))
MAX_INCOME = 100


def count_households(persons):
    """Return household counts by [area, has exactly two members, has a child]."""
    counts = np.zeros((2, 2, 2))
    for household, area in enumerate(AREA_OF_HOUSEHOLD):
        if ages := [age for person_household, age in persons if person_household == household]:
            counts[area, int(len(ages) == 2), int("child" in ages)] += 1
    return counts


def compute_sensitivity(norm):
    """Return the maximum `norm` of the change in any table, over populations of 5 that differ in the first person."""
    changes = (
        count_households([first, *others]) - count_households([second, *others])
        for others in product(PERSON_STATES, repeat=4)
        if list(others) == sorted(others)
        for first, second in product(PERSON_STATES, repeat=2)
    )
    return max(norm(table) for change in changes for table in (change, change.sum(axis=1), change.sum(axis=2)))


def create_config(step):
    return {
        "data": {"household": "household"},
        "geography": {"levels": ["town"]},
        "tables": {"t": {"query": "total", "unit": "households", "levels": "town", "zeros": True}},
        "protect": [{"method": "noise", **step}],
    }


def test_planned_noise_matches_the_brute_force_sensitivity():
    areas = pl.DataFrame({"town": ["a"]})
    l1_norm, l2_squared = (
        compute_sensitivity(lambda change: np.abs(change).sum()),
        compute_sensitivity(lambda change: (change**2).sum()),
    )
    gaussian, laplace = (
        pipeline.plan(create_config(step), geography=areas).frame("noise")["sigma"].item()
        for step in ({"rho": "0.5"}, {"distribution": "laplace", "epsilon": 2})
    )
    assert l1_norm == 4
    assert laplace == pytest.approx(2**0.5 * l1_norm / 2)
    assert gaussian**2 == pytest.approx(l2_squared / (2 * 0.5))


def test_sampled_noise_has_the_calibrated_variance_and_a_household_total_is_clamped(tmp_path):
    town_count, member_count = 8000, 5
    areas = pl.DataFrame({"town": range(town_count)})
    persons = pl.concat([areas.with_columns(household="town", income=MAX_INCOME)] * member_count)
    config = create_config({"rho": 2, "magnitude": "income", "clamp": [0, MAX_INCOME]})
    table = pipeline.run(config, tmp_path, data=persons, geography=areas, seed=0).table("t")
    assert table["count"].var() == pytest.approx(8 / 2, rel=0.06)
    assert table["sum"].var() == pytest.approx(8 * MAX_INCOME**2 / 2, rel=0.06)
    assert table["sum"].mean() == pytest.approx(MAX_INCOME, abs=8)
