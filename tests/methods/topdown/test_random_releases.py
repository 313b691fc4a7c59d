"""Random schemas, trees, budgets and invariants, checked by tabulating the published microdata."""

import tempfile
from collections import Counter
from itertools import product
from pathlib import Path

import numpy as np
import polars as pl
from hypothesis import example, given, settings
from hypothesis import strategies as st

import pipeline
from tests.samples import read_all_tables


class Scenario:
    """A random config, with data that satisfy its invariants, determined by `seed`."""

    def __init__(self, seed, rho):
        self.random = random = np.random.default_rng(seed)
        self.levels = [f"g{depth}" for depth in range(random.integers(1, 5))]
        paths = [()]
        for _ in self.levels:
            paths = [(*path, None) for path in paths for _ in range(random.choice([1, 1, 2, 3]))]
            paths = [(*path[:-1], str(code)) for path, code in zip(paths, random.permutation(len(paths)), strict=True)]
        self.areas = [
            {"nation": "nation", **dict(zip(self.levels, path, strict=True)), "zone": str(random.integers(3))}
            for path in paths
        ]
        self.axes = {}
        attributes = {name: self._draw_attribute(name) for name in "abc"[: random.integers(4)]}
        self.attribute_names = list(attributes)
        zeros = [where for _ in range(random.integers(3)) if (where := self._draw_filter())]
        cells = product(*(section["values"] for section in attributes.values()))
        cells = [dict(zip(self.attribute_names, cell, strict=True)) for cell in cells]
        self.possible_cells = [cell for cell in cells if not any(self.is_selected(where, cell) for where in zeros)]
        mean = random.choice([0, 0.3, 2, 2, 40])
        self.persons = [
            {**area, **cell, "count": int(random.poisson(mean * size * random.gamma(0.5)))}
            for area, size in zip(self.areas, random.choice([0, 1, 1, 3], len(paths)), strict=True)
            for cell in self.possible_cells
        ]
        exact = [
            {
                "level": self._draw_option(["nation", *self.levels]),
                "query": self._draw_query(),
                "where": self._draw_filter(0.15),
            }
            for _ in range(random.integers(4))
        ]
        bounds = [self._draw_bound(f"units{index}") for index in range(random.integers(4))]
        tables = {f"t{index}": {"query": self._draw_query(), "where": self._draw_filter(0.3)} for index in range(3)}
        self.config = {
            "data": {"count": "count"},
            "geography": {
                "levels": self.levels,
                "off_spine": ["zone"],
                "no_area": {"zone": "0"},
                "optimise_for": ["zone"] * (seed % 3 == 0),
            },
            "attributes": attributes,
            "tables": tables,
            "invariants": {"exact": exact, "zero": [{"where": where} for where in zeros], "bound": bounds},
            "output": {"microdata": True},
            "protect": [
                {
                    "method": "topdown",
                    "rho": rho,
                    "estimator": self._draw_option(["bayes", "bayes", "pooled", "das2020"]),
                }
            ],
        }

    def draw_budget(self):
        levels = {
            level: {"weight": int(self.random.integers(1, 30)), "queries": self._draw_query_weights()}
            for level in ["nation", *self.levels]
            if self.random.random() < 0.7
        }
        self.config["protect"][0]["levels"] = levels

    def run_release(self, output_directory, seed=0):
        columns = [self.levels[-1], *self.attribute_names, "count"]
        data = pl.DataFrame([[row[name] for name in columns] for row in self.persons], columns, orient="row")
        return pipeline.run(self.config, output_directory, data=data, geography=pl.DataFrame(self.areas), seed=seed)

    def is_selected(self, where, person):
        return all(self.get_label(name, person) in labels for name, labels in where.items())

    def get_label(self, axis, person):
        return self.axes[axis].get(person[axis[0]])

    def count_persons(self, persons, level, query="total", where=None):
        counts = Counter()
        for person in persons:
            labels = [self.get_label(axis, person) for axis in query.split(" * ") if axis != "total"]
            if self.is_selected(where or {}, person) and None not in labels and (level, person[level]) != ("zone", "0"):
                counts[(level, person[level], *labels)] += person["count"]
        return +counts

    def read_published_persons(self, release):
        areas = {area[self.levels[-1]]: area for area in self.areas}
        rows = release.microdata().group_by(pl.all()).len("count").iter_rows(named=True)
        return [{**areas[row["geocode"]], **row} for row in rows]

    def _draw_option(self, options):
        return options[self.random.integers(len(options))]

    def _draw_attribute(self, name):
        values = [str(value) for value in range(self._draw_option([1, 2, 2, 3, 3, 4, 5, 34 if name == "b" else 2]))]
        group_of = {value: self._draw_option("xxyyz") for value in values if value == "0" or self.random.random() < 0.9}
        self.axes |= {name: {value: value for value in values}, f"{name}g": group_of}
        groups = {group: [v for v in group_of if group_of[v] == group] for group in sorted(set(group_of.values()))}
        return {"values": values, "groupings": {f"{name}g": groups}}

    def _draw_query(self):
        axes = [name + self._draw_option(["", "", "g"]) for name in self.attribute_names if self.random.random() < 0.5]
        return " * ".join(self.random.permutation(axes)) or "total"

    def _draw_query_weights(self):
        queries = {tuple(sorted(query.split(" * "))): query for query in (self._draw_query() for _ in range(4))}
        return {query: int(self._draw_option([1, 2, 5, 400])) for query in queries.values()}

    def _draw_filter(self, probability=0.6):
        """Draw a filter. It includes category 0 or its group, so it selects at least one cell of any query."""
        axes = [
            name + self._draw_option(["", "", "g"])
            for name in self.attribute_names
            if self.random.random() < probability
        ]
        return {axis: [self.axes[axis]["0"], self._draw_option([*self.axes[axis].values()])] for axis in axes}

    def _draw_bound(self, column):
        where, (lower, upper) = (
            self._draw_filter(0.5),
            self._draw_option([(0, 2), (1, 3), (1, 99999), (0, 99999), (1, 1)]),
        )
        counts = self.count_persons(self.persons, self.levels[-1], where=where)
        for area in self.areas:
            person_count = counts[self.levels[-1], area[self.levels[-1]]]
            min_unit_count = -(-person_count // upper)
            area[column] = int(
                self.random.integers(min_unit_count, (person_count if lower else min_unit_count + 1) + 1)
            )
        return {"where": where, "units": column, "per_unit": [lower, upper]}


def check_release(scenario, release):
    persons, invariants, finest = (
        scenario.read_published_persons(release),
        scenario.config["invariants"],
        scenario.levels[-1],
    )
    for name, table in scenario.config["tables"].items():
        expected = sum(
            (scenario.count_persons(persons, level, **table) for level in ["nation", *scenario.levels, "zone"]),
            Counter(),
        )
        assert {row[:-1]: row[-1] for row in release.table(name).rows()} == expected
    for exact in invariants["exact"]:
        assert scenario.count_persons(persons, **exact) == scenario.count_persons(scenario.persons, **exact)
    for zero in invariants["zero"]:
        assert not scenario.count_persons(persons, "nation", **zero)
    for bound in invariants["bound"]:
        counts, (lower, upper) = scenario.count_persons(persons, finest, where=bound["where"]), bound["per_unit"]
        assert all(
            lower * area[bound["units"]] <= counts[finest, area[finest]] <= upper * area[bound["units"]]
            for area in scenario.areas
        )
    pipeline.verify(release.public)


def run_and_check_release(scenario, output_directory):
    try:
        release = scenario.run_release(output_directory)
    except pipeline.InputError as error:
        assert not scenario.possible_cells, error  # at this size, every combination of invariants is feasible
        assert not output_directory.exists()
        return None
    check_release(scenario, release)
    return release


@settings(max_examples=40)
@given(st.integers(0, 2**32), st.sampled_from(["1e-4", "0.1", "1", "1", "20", "1e9"]), st.booleans())
def test_run_ends_in_a_verified_release_or_is_rejected_before_any_noise(seed, rho, has_explicit_budget):
    scenario = Scenario(seed, rho)
    if has_explicit_budget:
        scenario.draw_budget()
    with tempfile.TemporaryDirectory() as directory:
        run_and_check_release(scenario, Path(directory, "out"))


@settings(max_examples=15)
@given(st.integers(0, 2**32))
@example(17898)
def test_very_large_rho_returns_the_input(seed):
    scenario = Scenario(seed, "1e9")
    with tempfile.TemporaryDirectory() as directory:
        if release := run_and_check_release(scenario, Path(directory, "out")):
            detailed_query = scenario.levels[-1], " * ".join(scenario.attribute_names) or "total"
            assert scenario.count_persons(
                scenario.read_published_persons(release), *detailed_query
            ) == scenario.count_persons(scenario.persons, *detailed_query)


@settings(max_examples=15)
@given(st.integers(0, 2**32))
def test_estimating_from_the_published_measurements_gives_the_published_tables(seed):
    scenario = Scenario(seed, "1")
    scenario.draw_budget()
    scenario.config["protect"][0]["publish_measurements"] = True
    with tempfile.TemporaryDirectory() as directory:
        if release := run_and_check_release(scenario, Path(directory, "out")):
            assert read_all_tables(pipeline.estimate(release.public, Path(directory, "again"))) == read_all_tables(
                release
            )
