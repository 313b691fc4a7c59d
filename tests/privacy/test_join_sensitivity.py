"""The sensitivity of a truncated join, and the cost of an entire household, by brute force on tiny populations."""

from fractions import Fraction
from functools import cache
from itertools import combinations_with_replacement, product

import numpy as np
import polars as pl
import pytest

import pipeline
from pipeline.model.records import AREA, ATTRIBUTE, COUNT, HOUSEHOLD, Records
from pipeline.model.truncation import truncate_households
from pipeline.privacy.mechanisms import Sensitivity
from pipeline.readers.households import complete_households
from pipeline.release.inputs import ReleaseInputs

AREAS = pl.DataFrame({"town": ["a", "b"]})
AREA_OF_HOUSEHOLD = np.array([0, 0, 1])
AGES = ADULT, CHILD = 0, 1
PERSON_STATES = list(product(range(len(AREA_OF_HOUSEHOLD)), AGES))
ATTRIBUTES = {
    "age": {"values": ["adult", "child"]},
    # Both households can change in the same way only if a category is not monotonic in the members, as with parity.
    "size": {
        "derive": "household_size",
        "bins": [1, 2, 3, 4, 5],
        "groupings": {"parity": {"odd": ["1", "3", "5+"], "even": ["2", "4"]}},
    },
    "has_child": {"derive": "any_member", "where": {"age": "child"}},
}


def create_config(table, **step):
    return {
        "data": {"household": "household"},
        "geography": {"levels": ["town"]},
        "attributes": ATTRIBUTES,
        "tables": {"t": {"levels": "town", **table}},
        "protect": [{"method": "noise", **(step or {"rho": 1})}],
    }


def count_populations(design, populations):
    """Return the table's true counts, [population, area and cell], from the product's derivation and truncation."""
    (table,) = design.tables
    rows = np.array([(index, *person) for index, persons in enumerate(populations) for person in persons])
    indices, households, ages = rows.T
    ids = np.unique(indices * len(AREA_OF_HOUSEHOLD) + households, return_inverse=True)[1]
    arrays = {AREA: AREA_OF_HOUSEHOLD[households], HOUSEHOLD: ids, COUNT: np.ones(len(rows), np.int32)}
    records = complete_households(design, Records(arrays | {ATTRIBUTE + name: ages for name in ATTRIBUTES}))
    amounts = truncate_households(design, records, table) if table.is_join else records.get_unit_counts(table.universe)
    cells, counts = records.get_cells(table.query), np.zeros((len(populations), len(AREAS), table.size), np.int64)
    np.add.at(counts, (indices, records.get_leaves(), cells), amounts * (cells >= 0))
    return counts.reshape(len(populations), len(AREAS), -1)


@cache
def list_neighbours(person_count):
    """Return all populations of `person_count`, and the indices of each pair that differs in one person."""
    populations = list(combinations_with_replacement(PERSON_STATES, person_count))
    index_of = {persons: index for index, persons in enumerate(populations)}
    others = combinations_with_replacement(PERSON_STATES, person_count - 1)
    groups = [[index_of[tuple(sorted([*persons, state]))] for state in PERSON_STATES] for persons in others]
    return populations, np.array([pair for group in groups for pair in product(group, repeat=2)]).T


def compute_changes(table, person_count):
    design = ReleaseInputs.from_config(create_config(table), AREAS).design
    populations, (first, second) = list_neighbours(person_count)
    counts = count_populations(design, populations)
    return np.abs(counts[first] - counts[second]), Sensitivity.from_counts(design.get_stability(design.tables[0]))


@pytest.mark.parametrize("max_members", [1, 2, 3])
def test_the_sensitivity_is_the_worst_case(max_members):
    changes, sensitivity = compute_changes({"query": "parity * age", "max_members": max_members}, person_count=8)
    assert changes.sum(axis=(1, 2)).max() == sensitivity.l1 == 4 * max_members
    assert (changes**2).sum(axis=(1, 2)).max() == sensitivity.l2_squared == 8 * max_members**2
    assert changes.max() == sensitivity.l_infinity


@pytest.mark.parametrize(
    "table",
    [
        {"query": "size * has_child * age"},
        {"query": "parity", "where": {"age": "child"}},
        {"query": "age", "where": {"has_child": "yes"}},
    ],
)
def test_no_change_exceeds_the_sensitivity_or_half_of_it_in_each_of_two_areas(table):
    changes, sensitivity = compute_changes(table | {"max_members": 2}, person_count=8)
    has_moved = changes.any(axis=2).all(axis=1)
    for power, bound in ((1, sensitivity.l1), (2, sensitivity.l2_squared)):
        by_area = (changes**power).sum(axis=2)
        assert by_area.sum(axis=1).max() <= bound
        assert 0 < by_area[has_moved].max() <= bound / 2


@pytest.mark.parametrize("step", [{"rho": 1}, {"distribution": "laplace", "epsilon": 1}], ids=["rho", "epsilon"])
@pytest.mark.parametrize(
    "table", [{"query": "age"}, {"query": "has_child", "unit": "households"}, {"query": "has_child", "max_members": 3}]
)
def test_the_cost_of_a_household_is_the_worst_case(table, step):
    config, power = create_config(table, **step), 2 if "rho" in step else 1
    design = ReleaseInputs.from_config(config, AREAS).design
    sensitivity = Sensitivity.from_counts(design.get_stability(design.tables[0]))
    stated = dict(pipeline.plan(config, geography=AREAS).guarantee.household_costs)
    for size in (1, 2, 3, 4, 6):
        compositions = (ages for count in range(1, size + 1) for ages in combinations_with_replacement(AGES, count))
        counts = count_populations(
            design, [[(index, age) for age in ages] for ages in compositions for index in (0, 2)]
        )
        worst = (np.abs(counts[:, None] - counts) ** power).sum(axis=(2, 3)).max()
        assert stated[size] == Fraction(int(worst), sensitivity.l2_squared if power == 2 else sensitivity.l1)
