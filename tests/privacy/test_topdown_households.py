"""TopDown's cost for one person over both universes, against every pair of tiny neighbouring datasets."""

from collections import defaultdict
from fractions import Fraction
from itertools import combinations, combinations_with_replacement, product

import numpy as np
import polars as pl
import pytest

import pipeline
from pipeline.model.counts import Aggregator
from pipeline.model.projection import extract_household_records, extract_person_records
from pipeline.release.inputs import ReleaseInputs

RHO = Fraction(3)
# The first region has one town, so it is measured as a chain.
AREAS = pl.DataFrame({"region": ["r1", "r2", "r2"], "town": ["a", "b", "c"]})
TOWN_OF_HOUSEHOLD = ("a", "a", "b")
PERSON_STATES = list(product(range(len(TOWN_OF_HOUSEHOLD)), ["head", "other"], ["child", "adult"]))
PERSON_COUNT = 4
PAIRS = {"no": ["1", "3+"], "yes": ["2"]}


def create_config(person_query, household_query):
    def create_levels(query):
        return {name: {"weight": 1, "queries": {query: 1}} for name in ("nation", "region", "town")}

    households = {"share": "1/3", "levels": create_levels(household_query)}
    return {
        "data": {"household": "hid", "householder": {"role": "head"}},
        "geography": {"levels": ["region", "town"]},
        "attributes": {
            "role": {"values": ["head", "other"]},
            "age": {"values": ["child", "adult"]},
            "size": {"derive": "household_size", "bins": [1, 2, 3], "groupings": {"is_pair": PAIRS}},
            "head_age": {"derive": "householder", "source": "age"},
            "has_child": {"derive": "any_member", "where": {"age": "child"}},
        },
        "tables": {"persons": person_query, "households": {"query": household_query, "unit": "households"}},
        "protect": [
            {"method": "topdown", "rho": str(RHO), "levels": create_levels(person_query), "households": households}
        ],
    }


def list_datasets(person_count):
    """Return every multiset of persons in which each household has exactly one householder."""
    return [
        persons
        for persons in combinations_with_replacement(PERSON_STATES, person_count)
        if sorted(hid for hid, role, _ in persons if role == "head") == sorted({hid for hid, *_ in persons})
    ]


def count_leaves(inputs, datasets):
    """Return the product's counts of each universe, [dataset, leaf, cell]. All datasets are read as one file."""
    rows = [
        (f"{index}-{hid}", TOWN_OF_HOUSEHOLD[hid], *rest)
        for index, persons in enumerate(datasets)
        for hid, *rest in persons
    ]
    records = inputs.read_dataset(pl.DataFrame(rows, ["hid", "town", "role", "age"], orient="row")).persons
    spines, size = inputs.steps.table_step.spines, len(datasets[0])
    universes = [
        (spines.persons.declared, extract_person_records),
        (spines.households.declared, extract_household_records),
    ]
    subsets = [records.take_rows(np.arange(start, start + size)) for start in range(0, len(rows), size)]
    return [
        np.array(
            [
                Aggregator(design, extract(inputs.design, subset)).get_leaf_counts(design.schema.detailed).to_dense()
                for subset in subsets
            ]
        )
        for design, extract in universes
    ]


def list_neighbours(datasets):
    groups = defaultdict(set)
    for index, persons in enumerate(datasets):
        for position in range(len(persons)):
            groups[persons[:position] + persons[position + 1 :]].add(index)
    return np.array([pair for indices in groups.values() for pair in combinations(indices, 2)]).T


def compute_costs(design, budget, changes):
    """Return the zCDP cost of each of `changes`, [pair, leaf, cell], under the variances of the mechanisms."""
    costs = np.zeros(len(changes))
    for level, level_budget in zip(design.hierarchy.spine, budget.levels, strict=True):
        by_area = np.add.reduceat(changes, level.starts[:-1], axis=1)
        for area, profile in enumerate(level_budget.layout.profile):
            for query, mechanism in zip(level_budget.queries, level_budget.mechanisms[profile], strict=True):
                if mechanism:
                    sums = by_area[:, area] @ np.eye(query.size)[query.map_cells_from(design.schema.detailed)]
                    costs += (sums**2).sum(axis=1) / float(2 * mechanism.variance)
    return costs


@pytest.fixture(scope="module")
def changes():
    inputs, datasets = ReleaseInputs.from_config(create_config("age", "size"), AREAS), list_datasets(PERSON_COUNT)
    first, second = list_neighbours(datasets)
    return [counts[first] - counts[second] for counts in count_leaves(inputs, datasets)]


@pytest.mark.parametrize("query", ["is_pair", "total", "size", "head_age", "has_child", "size * head_age * has_child"])
def test_no_changed_person_costs_more_than_rho_and_the_bound_is_reached(changes, query):
    step = ReleaseInputs.from_config(create_config("role * age", query), AREAS).steps.table_step
    households = step._allocation.households
    person_costs = compute_costs(step.design, step.budget, changes[0])
    household_costs = compute_costs(households.spine.measured, households.budget, changes[1])
    assert person_costs.max() == pytest.approx(2 / 3 * RHO)
    assert (person_costs + household_costs).max() <= RHO + 1e-9
    # A household that moves between regions does not change the nation's total, which has a third of the cost.
    assert household_costs.max() == pytest.approx(RHO / 3 * (2 / 3 if query == "total" else 1))


@pytest.mark.parametrize(("sensitivity", "l2_squared"), [("per_query", 2), ("uniform", 8)])
def test_the_published_noise_has_the_stated_variance_and_is_independent_of_persons(tmp_path, sensitivity, l2_squared):
    towns = pl.DataFrame({"town": range(2000)})
    levels = {"town": {"weight": 1, "queries": {"total": 1}}}
    step = {"method": "topdown", "rho": "0.5", "publish_measurements": True, "levels": levels}
    config = {
        "data": {"household": "hid"},
        "geography": {"levels": ["town"]},
        "tables": {"persons": "total", "households": {"query": "total", "unit": "households"}},
        "protect": [step | {"households": {"levels": levels}, "household_sensitivity": sensitivity}],
    }
    release = pipeline.run(config, tmp_path, data=towns.with_columns(hid="town"), geography=towns, seed=0)
    persons, households = (
        pl.read_parquet(release.public / f"measurements/{name}.parquet")["values"].explode().to_numpy()
        for name in ("town", "households/town")
    )
    assert persons.var() == pytest.approx(2 / (2 * 0.25), rel=0.1)
    assert households.var() == pytest.approx(l2_squared / (2 * 0.25), rel=0.1)
    # A household of one costs what its member does, and 2 / l2_squared of the cost of households.
    assert Fraction(release.manifest["guarantee"]["household_rho"]["1"]) == Fraction(1 + Fraction(2, l2_squared), 4)
    assert abs(np.corrcoef(persons, households)[0, 1]) < 0.08
