"""Random trees, households and definitions. The published tables are checked without the product's own conditions."""

import tempfile
from collections import Counter
from itertools import count, islice, pairwise

import numpy as np
import polars as pl
from hypothesis import given, settings
from hypothesis import strategies as st

import pipeline
from pipeline.errors import InputError

ROLES, AGES, LEVELS = ["head", "partner", "other", "inmate"], ["child", "adult", "old"], ["region", "town"]


class Scenario:
    """A random config, with data that satisfy it, determined by `seed`."""

    def __init__(self, seed, rho):
        self.random = random = np.random.default_rng(seed)
        self.uses = uses = {
            name: random.random() < probability
            for name, probability in {
                "size": 0.8, "householder": 0.7, "child": 0.6, "couple": 0.4, "housing": 0.3, "zeros": 0.4,
                "zones": 0.3,
            }.items()
        }  # fmt: skip
        self.bins = [1, *sorted(random.choice(range(2, 8), random.integers(5), replace=False).tolist())]
        towns = [(f"r{region}", f"t{region}{n}") for region in range(3) for n in range(random.integers(region > 0, 4))]
        self.persons, self.areas, mean = [], [], random.choice([0.5, 3, 25])
        for region, town in towns or [("r", "t")]:
            area, count = {"region": region, "town": town}, int(random.poisson(mean * random.gamma(0.7)))
            self.areas.append(
                area | {"zone": f"z{random.integers(2)}", "units": count + int(random.integers(2)), "occupied": count}
            )
            for _ in range(count):
                self._add_household(area)
            inmate = {"hid": None, "role": "inmate", "age": "adult", "tenure": None, "couple": None}
            self.persons += [area | inmate] * random.integers(not self.persons, 3)
        attributes = {"tenure": {"unit": "households", "values": ["own", "rent"]}}
        if uses["size"]:
            attributes["size"] = {"derive": "household_size", "bins": self.bins, "values": self.bins}
        if uses["householder"]:
            attributes["head_age"] = {"derive": "householder", "source": "age"}
        if uses["child"]:
            attributes["has_child"] = {"derive": "any_member", "where": {"age": "child"}}
        if uses["couple"]:
            members = [{"where": {"role": "partner"}, "counts": {"yes": 1}}]
            attributes["couple"] = {"unit": "households", "values": ["no", "yes"], "members": members}
        self.config = {
            "data": {"household": "hid", "household_population": {"role": ROLES[:3]}}
            | ({"householder": {"role": "head"}} if uses["householder"] else {}),
            "geography": {"levels": LEVELS},
            "attributes": {"role": {"values": ROLES}, "age": {"values": AGES}, **attributes},
            "tables": {"persons": "role * age", "households": {"query": " * ".join(attributes), "unit": "households"}},
            "invariants": self._draw_invariants(),
            "protect": [self._draw_step(rho)],
        }
        if uses["zones"]:  # an inserted level reorders the leaves
            self.config["geography"] |= {"off_spine": ["zone"], "optimise_for": ["zone"]}
        if uses["housing"]:
            self.config["housing"] = {"units": "units", "count": "count", "residents": {"role": ROLES[:3]}}

    def _add_household(self, area):
        random = self.random
        has_partner = random.random() < 0.5
        roles = ["head"] + ["partner"] * has_partner + ["other"] * random.geometric(0.5)
        shared = {
            "hid": len(self.persons),
            "tenure": random.choice(["own", "rent"]),
            "couple": ["no", "yes"][has_partner],
        }
        self.persons += [
            area | shared | {"role": role, "age": random.choice(AGES[role != "other" :])} for role in roles[:-1]
        ]

    def _draw_invariants(self):
        random, invariants = self.random, {"exact": [], "zero": [], "bound": []}
        for _ in range(random.integers(3)):
            query = random.choice(["total", "total", "total", "age", "role"])
            invariants["exact"].append({"level": str(random.choice(["nation", *LEVELS])), "query": str(query)})
        if self.uses["zeros"]:
            invariants["zero"].append({"where": {"role": ["head", "partner"], "age": "child"}})
            if self.uses["householder"]:
                invariants["zero"].append({"where": {"head_age": "child"}})
            if self.uses["size"] and self.uses["child"] and self.bins[1:2] == [2]:
                invariants["zero"].append({"where": {"size": "1", "has_child": "yes"}})
        if self.uses["housing"]:
            invariants["bound"].append({"where": {"role": ROLES[:3]}, "units": "units", "per_unit": [0, 99999]})
        return invariants

    def _draw_step(self, rho):
        estimators = self.random.choice(["entropic", "entropic", "bayes", "pooled", "das2020"], 2).tolist()
        levels = {name: {"weight": 1} for name in ["nation", *LEVELS]}
        households = {"estimator": estimators[1], "levels": levels}
        return {"method": "topdown", "rho": rho, "estimator": estimators[0], "levels": levels, "households": households}

    def run(self, directory):
        areas = pl.DataFrame(self.areas)
        units = areas.with_columns(vacant=pl.col("units") - pl.col("occupied"))
        units = units.unpivot(["occupied", "vacant"], index="town", variable_name="occupancy", value_name="count")
        data = pl.DataFrame(self.persons, infer_schema_length=None).cast(pl.String)
        housing = units if self.uses["housing"] else None
        return pipeline.run(self.config, directory, data=data, geography=areas, housing=housing, seed=0)


def count_by(rows, name):
    counts = Counter()
    for row in rows:
        counts[row[name]] += row["count"]
    return counts


def check_area(scenario, persons, households):
    members = [row for row in persons if row["role"] != "inmate"]
    member_count, household_count = (sum(row["count"] for row in rows) for rows in (members, households))
    assert min(member_count, 1) <= household_count <= member_count
    if scenario.uses["size"]:
        sizes, bins = count_by(households, "size"), scenario.bins
        assert sum(lower * sizes[str(lower)] for lower in bins) <= member_count
        max_count = sum((end - 1) * sizes[str(lower)] for lower, end in pairwise(bins))
        assert sizes[str(bins[-1])] or member_count <= max_count
    if scenario.uses["householder"]:
        assert count_by(households, "head_age") == count_by((row for row in members if row["role"] == "head"), "age")
    if scenario.uses["child"]:
        child_count = count_by(members, "age")["child"]
        assert min(child_count, 1) <= count_by(households, "has_child")["yes"] <= child_count
    if scenario.uses["couple"]:
        assert count_by(households, "couple")["yes"] == count_by(members, "role")["partner"]


def check_scenario(scenario):
    """Return whether the release was made, or else check that `plan` refuses its config."""
    try:
        pipeline.plan(scenario.config, geography=pl.DataFrame(scenario.areas))
    except InputError as error:
        assert "TopDown cannot guarantee" in str(error)
        assert scenario.uses["householder"] or scenario.uses["couple"] or scenario.uses["zeros"]
        return False
    with tempfile.TemporaryDirectory() as directory:
        release = scenario.run(directory)
        tables = {name: release.table(name) for name in release.table_names}
    areas = {name: frame.rows_by_key(["level", "geocode"], named=True) for name, frame in tables.items()}
    for area in {*areas["persons"], *areas["households"]}:
        check_area(scenario, areas["persons"].get(area, []), households := areas["households"].get(area, []))
        if scenario.uses["housing"]:
            assert count_by(areas["h1"].get(area, []), "occupancy")["occupied"] == sum(
                count_by(households, "tenure").values()
            )
    return True


def test_housing_units_go_with_rules_on_members_and_zeros_that_a_further_member_cannot_break():
    scenarios = (Scenario(seed, "0.001") for seed in count())
    required = ("housing", "couple", "zeros", "householder", "size", "child")
    supported = (s for s in scenarios if all(map(s.uses.get, required)) and not s.config["invariants"]["exact"])
    assert all(map(check_scenario, islice(supported, 2)))


@settings(max_examples=12)
@given(st.integers(0, 2**32), st.sampled_from(["0.001", "0.1", "5"]))
def test_no_area_breaks_a_condition(seed, rho):
    check_scenario(Scenario(seed, rho))
