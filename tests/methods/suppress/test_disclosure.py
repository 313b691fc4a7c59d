"""Releases against a reader who solves a dense linear program. It shares no code with the method."""

from itertools import combinations, product

import numpy as np
import polars as pl
import pytest
from scipy.optimize import Bounds, LinearConstraint, linprog, milp

import pipeline

AREAS = pl.DataFrame({"town": list("abcd"), "region": list("xxyy"), "zone": list("pqqr")})
SQUARES = [("a", "s"), ("b", "s"), ("b", "t"), ("c", "t"), ("d", "t")]
AGES, SEXES = ["0", "1", "2"], ["f", "m"]
GROUPINGS = {"minor": {"yes": ["0", "1"], "no": ["2"]}, "child": {"yes": ["0"], "no": ["1", "2"]}}
LABELS = {"age": AGES, "sex": SEXES, "minor": ["yes", "no"], "child": ["yes", "no"]}
GRID = (
    pl.DataFrame(
        [(*square, *rest) for square, *rest in product(SQUARES, AGES, SEXES)],
        ["town", "square", "age", "sex"],
        orient="row",
    )
    .join(AREAS, "town", maintain_order="left")
    .with_columns(
        nation=pl.lit("nation"),
        minor=pl.col("age").replace({"0": "yes", "1": "yes", "2": "no"}),
        child=pl.col("age").replace({"0": "yes", "1": "no", "2": "no"}),
    )
)
SPINE = ["nation", "region", "town"]
DESIGNS = {
    "margins": {"t": {"query": "age * sex", "margins": True, "levels": SPINE}},
    "crossing groupings": {"t": {"query": "minor", "levels": SPINE}, "u": {"query": "child", "levels": SPINE}},
    "off-spine level": {"t": {"query": "sex", "margins": True, "levels": ["nation", "region", "zone"]}},
    "second geography": {"t": {"query": "age", "levels": ["town", "square"]}},
    "separate attributes": {"t": {"query": "age", "levels": ["town"]}, "u": {"query": "sex", "levels": SPINE}},
    "linked tables": {
        "t": {"query": "age * sex", "levels": ["region"]},
        "u": {"query": "age", "margins": True, "levels": ["town"]},
        "v": {"query": "sex", "levels": ["town", "zone"]},
    },
    "subpopulation": {
        "t": {"query": "age", "levels": ["town"]},
        "u": {"query": "minor", "where": {"sex": "f"}, "levels": ["region", "town"]},
    },
}
TOLERANCE = 1e-6


def run_suppression(directory, persons, tables, invariants=None, **rules):
    (directory / "squares.csv").write_text("square\ns\nt\n")
    config = {
        "geography": {
            "levels": ["region", "town"],
            "off_spine": ["zone"],
            "second": {"square": {"path": str(directory / "squares.csv")}},
        },
        "attributes": {"age": {"values": AGES, "groupings": GROUPINGS}, "sex": {"values": SEXES}},
        "tables": tables,
        "invariants": invariants or {},
        "protect": [{"method": "suppress", **rules}],
    }
    if "magnitude" in rules:
        config["amounts"] = {"amount": {"missing": ["N"]}}
        persons = persons.with_columns(pl.col("amount").cast(pl.String).fill_null("N"))
    return pipeline.run(config, directory / "out", data=persons, geography=AREAS, seed=0)


def draw_persons(seed):
    """Persons with the `index` of their row in GRID. Some amounts are 0 and some are missing."""
    random = np.random.default_rng(seed)
    size = random.choice([15, 50, 150])
    indices = random.choice(len(GRID), size, p=random.dirichlet(np.full(len(GRID), random.choice([0.2, 1]))))
    amounts = pl.Series(random.lognormal(6, 1.5, size).astype(int) * (random.random(size) < 0.85))
    return GRID.with_row_index()[indices].with_columns(amount=amounts.set(pl.Series(random.random(size) < 0.15), None))


def select_rows(**labels):
    return (
        GRID.select(
            pl.all_horizontal(True, *(pl.col(name) == label for name, label in labels.items()))
            & pl.col("town").is_not_null()
        )
        .to_series()
        .to_numpy()
    )


class Reader:
    """One variable per row of GRID. An absent cell is 0, and a null is at least 0."""

    def __init__(self, release, tables, column):
        self.rows, self.values = [np.zeros(len(GRID))], [0]
        memberships = []
        for name, table in tables.items():
            axes = table["query"].split(" * ")
            published = {
                row[:-1]: row[-1] for row in release.table(name).select("level", "geocode", *axes, column).rows()
            }
            labels = [LABELS[axis] + ["Total"] * table.get("margins", False) for axis in axes]
            for level in table["levels"]:
                for area, *cell in product(GRID[level].unique(), *labels):
                    conditions = {axis: label for axis, label in zip(axes, cell, strict=True) if label != "Total"}
                    memberships.append(select_rows(**{level: area}, **conditions, **table.get("where", {})))
                    if (value := published.get((level, area, *cell), 0)) is not None:
                        self.rows.append(memberships[-1])
                        self.values.append(value)
        self.intersections = np.unique(memberships, axis=1, return_inverse=True)[1]  # a label for each row of GRID

    def compute_maximum(self, selected, known_bounds=None):
        bounds = [(known_bounds or {}).get(index, (0, None)) for index in range(len(GRID))]
        result = linprog(-1.0 * selected, A_eq=self.rows, b_eq=self.values, bounds=bounds, options={"presolve": False})
        assert result.status in (0, 3)
        return -result.fun if result.status == 0 else np.inf


def group_amounts(persons):
    """The amounts in each row of GRID, largest first."""
    grouped = persons.drop_nulls("amount").group_by("index").agg(pl.col("amount").sort(descending=True))
    return dict(grouped.sort("index").rows())


def list_insiders(amounts_by_index, seed):
    """Return the bounds known to the largest contributor of up to 8 rows, in order of contributor count."""
    indices = np.random.default_rng(seed).permutation(list(amounts_by_index)).tolist()
    indices = sorted(indices, key=lambda index: len(amounts_by_index[index]))[:8]
    return {
        i: (amounts_by_index[i][0], amounts_by_index[i][0] if len(amounts_by_index[i]) == 1 else None) for i in indices
    }


UNIT_VECTORS = np.eye(len(GRID))


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("design", DESIGNS)
def test_no_reader_bounds_a_small_count_or_proves_an_area_uniform(tmp_path, design, seed):
    persons, tables, threshold = draw_persons([seed, len(design)]), DESIGNS[design], 3 + seed % 2
    reader = Reader(run_suppression(tmp_path, persons, tables, threshold=threshold), tables, "count")
    counts = np.bincount(persons["index"], minlength=len(GRID))
    assert (np.array(reader.rows) @ counts).tolist() == reader.values
    insiders = list_insiders(group_amounts(persons.with_columns(amount=1)), seed)
    for selected in (reader.intersections == label for label in np.unique(reader.intersections)):
        if 0 < counts @ selected < threshold:
            for known_bounds in [{}, *({index: bounds} for index, bounds in insiders.items() if not selected[index])]:
                assert reader.compute_maximum(selected, known_bounds) >= threshold - TOLERANCE
    for table in tables.values():
        for level, axis in product(table["levels"], table["query"].split(" * ")):
            for area, label in product(GRID[level].unique(), LABELS[axis]):
                universe = select_rows(**{level: area}, **table.get("where", {}))
                if counts @ universe:
                    assert reader.compute_maximum(universe & ~select_rows(**{axis: label})) >= 1 - TOLERANCE


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("design", DESIGNS)
def test_no_contributor_estimates_another_amount_within_the_default_percentage(tmp_path, design, seed):
    persons, tables = draw_persons([seed, len(design), 1]), DESIGNS[design]
    reader = Reader(run_suppression(tmp_path, persons, tables, magnitude="amount"), tables, "sum")
    amounts_by_index = group_amounts(persons)
    insiders = list_insiders(amounts_by_index, seed)
    for index, (largest, *others) in amounts_by_index.items():
        expected = largest + max(0.1 * largest, 1) - TOLERANCE
        assert reader.compute_maximum(UNIT_VECTORS[index]) - sum(others[:1]) >= expected
        for other in insiders.keys() - {index} if largest + sum(others) < expected else ():
            assert reader.compute_maximum(UNIT_VECTORS[index], {other: insiders[other]}) >= expected


@pytest.mark.parametrize(("n", "k"), [(2, 80), (3, 90)])
@pytest.mark.parametrize("seed", range(4))
def test_no_union_of_cells_is_dominated(tmp_path, seed, n, k):
    persons, tables = draw_persons([seed, n]), DESIGNS["margins"]
    release = run_suppression(tmp_path, persons, tables, magnitude="amount", dominance=[{"n": n, "k": k}])
    reader, cells = Reader(release, tables, "sum"), ["town", "age", "sex"]
    largest = persons.drop_nulls("amount").sort("amount", descending=True).head(8)
    for contributors in combinations(largest.iter_rows(named=True), n):
        union = np.any([select_rows(**{name: row[name] for name in cells}) for row in contributors], axis=0)
        assert reader.compute_maximum(union) >= sum(row["amount"] for row in contributors) * 100 / k - TOLERANCE


def build_persons(amounts_by_cell):
    """Return person records from the amounts in each (town, age, sex)."""
    rows = [(*cell, amount) for cell, amounts in amounts_by_cell.items() for amount in amounts]
    return pl.DataFrame(rows, ["town", "age", "sex", "amount"], orient="row").with_columns(square=pl.lit("s"))


AGE_TABLE = {"t": {"query": "age", "margins": True, "levels": ["nation", "town"]}}
SAFE_CELLS = {(town, age, "f"): [100] * 9 for town, age in product("ab", AGES)}


def list_nulls(release):
    return release.table("t").filter(pl.col("count").is_null()).select("geocode", "age").rows()


@pytest.mark.parametrize(
    ("amounts", "rules", "is_null"),
    [
        ([60, 50, None, None, None], {"dominance": [{"n": 1, "k": 85}]}, True),
        ([60, 50, 40, None, None], {"dominance": [{"n": 1, "k": 85}]}, False),
        ([60, 50, 0], {"dominance": [{"n": 1, "k": 85}]}, True),
        ([0, 0, 0], {}, True),
        ([None, None, None], {}, False),
        ([1000, 500, 99], {}, True),
        ([1000, 500, 100], {}, False),
        ([1000, 500, 99], {"p": 5}, False),
        ([1000, 500, 99], {"dominance": [{"n": 1, "k": 85}]}, False),
    ],
)
def test_the_rules_decide_whether_a_sum_is_null(tmp_path, amounts, rules, is_null):
    persons = build_persons(SAFE_CELLS | {("a", "0", "f"): amounts})
    release = run_suppression(tmp_path, persons, AGE_TABLE, magnitude="amount", **rules)
    assert (("a", "0") in list_nulls(release)) == is_null


UNIFORM_TOWN = {cell: amounts for cell, amounts in SAFE_CELLS.items() if cell[0] == "b" or cell[1] == "0"}


@pytest.mark.parametrize("rules", [{}, {"magnitude": "amount"}])
def test_a_uniform_area_gets_a_null_in_an_empty_cell_and_keeps_its_total(tmp_path, rules):
    release = run_suppression(tmp_path, build_persons(UNIFORM_TOWN), AGE_TABLE, **rules)
    other_age = list_nulls(release)[1][1]
    assert list_nulls(release) == [("a", "0"), ("a", other_age), ("b", "0"), ("b", other_age)]
    assert release.manifest["promises"]["nulls"] == "suppressed or empty"


def test_the_group_disclosure_rule_can_be_turned_off(tmp_path):
    release = run_suppression(tmp_path, build_persons(UNIFORM_TOWN), AGE_TABLE, group_disclosure=False)
    assert list_nulls(release) == []
    assert release.manifest["promises"]["nulls"] == "suppressed"


def test_a_null_is_never_put_in_a_structural_zero(tmp_path):
    persons = build_persons({cell: amounts for cell, amounts in UNIFORM_TOWN.items() if cell[1] != "1"})
    zeros = {"zero": [{"where": {"age": "1"}}]}
    assert {age for _, age in list_nulls(run_suppression(tmp_path, persons, AGE_TABLE, zeros))} == {"0", "2"}


def test_an_alternative_category_may_need_a_second_attribute_to_change(tmp_path):
    persons = build_persons({("a", "0", "f"): [1] * 9, ("b", "0", "f"): [1] * 9, ("b", "1", "m"): [1] * 9})
    zeros = {"zero": [{"where": {"age": ["1", "2"], "sex": "f"}}]}
    assert ("a", "1") in list_nulls(run_suppression(tmp_path, persons, AGE_TABLE, zeros))


def test_a_filter_that_selects_all_persons_of_an_area_is_group_disclosure(tmp_path):
    persons = build_persons(SAFE_CELLS | {("b", "0", "m"): [1] * 9})
    tables = {
        "t": {"query": "total", "levels": "town"},
        "u": {"query": "total", "levels": "town", "where": {"sex": "f"}},
    }
    release = run_suppression(tmp_path, persons, tables)
    assert sum(release.table(name).filter(geocode="a")["count"].null_count() for name in tables) == 1


def test_large_interior_cells_are_suppressed_before_a_small_area_total(tmp_path):
    counts = {"a": [1, 4, 0], "b": [900, 800, 700], "c": [4, 0, 0]}
    persons = build_persons({(town, age, "f"): [1] * row[int(age)] for town, row in counts.items() for age in AGES})
    release = run_suppression(tmp_path, persons, AGE_TABLE, group_disclosure=False)
    assert list_nulls(release) == [("a", "0"), ("a", "1"), ("b", "0"), ("b", "1")]


def compute_max_count(release, tables, selected, max_sum):
    """Return the largest count in `selected` over integer counts and sums with no amount in an empty row of GRID."""
    counts, sums = (Reader(release, tables, column) for column in ("count", "sum"))
    constraints = [
        LinearConstraint(np.pad(counts.rows, [(0, 0), (0, len(GRID))]), counts.values, counts.values),
        LinearConstraint(np.pad(sums.rows, [(0, 0), (len(GRID), 0)]), sums.values, sums.values),
        LinearConstraint(np.hstack([max_sum * UNIT_VECTORS, -UNIT_VECTORS]), 0),
    ]
    costs = np.pad(-1.0 * selected, (0, len(GRID)))
    result = milp(costs, constraints=constraints, integrality=1, bounds=Bounds(0, max_sum))
    assert result.success
    return round(-result.fun)


def test_positive_sums_do_not_bound_a_small_count(tmp_path):
    """If all cells are published, each sum by town and age exceeds that of all men, so each has exactly one woman."""
    persons = build_persons({cell: [1000] if cell[2] == "f" else [20] * 9 for cell in product("ab", AGES, SEXES)})
    tables = {"t": {"query": "age", "levels": ["town"]}, "u": {"query": "sex", "levels": ["region"]}}
    release = run_suppression(tmp_path, persons, tables, magnitude="amount")
    for age in AGES:
        assert compute_max_count(release, tables, select_rows(town="a", age=age, sex="f"), 10**4) >= 3


def test_an_insider_who_infers_a_second_contributor_does_not_bound_a_small_count(tmp_path):
    cells = {(town, age, "f"): [100] * 9 for town, age in product("abc", AGES)}
    persons = build_persons(cells | {("a", "0", "f"): [100, 100], ("a", "1", "f"): [100, 100]})
    reader = Reader(run_suppression(tmp_path, persons, AGE_TABLE, magnitude="amount"), AGE_TABLE, "count")
    known_bounds = {select_rows(town="a", age="1", sex="f").argmax(): (2, None)}
    assert reader.compute_maximum(select_rows(town="a", age="0"), known_bounds) >= 3 - TOLERANCE


def test_a_sum_is_protected_without_an_amount_in_an_empty_base_cell(tmp_path):
    cells = {("a", age, sex): [100] * 9 for age, sex in ("0m", "1f", "2m")}
    persons = build_persons(cells | {("a", "0", "f"): [1000, 1, 1]})
    tables = DESIGNS["separate attributes"]
    reader = Reader(run_suppression(tmp_path, persons, tables, magnitude="amount"), tables, "sum")
    known_bounds = {select_rows(town="a", age=age, sex=sex).argmax(): (0, 0) for age, sex in ("1m", "2f")}
    assert reader.compute_maximum(select_rows(town="a", age="0", sex="f"), known_bounds) >= 1101 - TOLERANCE


def test_the_largest_holding_does_not_estimate_the_second_largest_in_a_margin(tmp_path):
    cells = {("a", "0", "f"): [5000], ("a", "1", "f"): [1000, 1, 1], ("a", "2", "f"): [1000] + [10] * 15}
    cells |= {(town, age, "f"): [1001] * 9 for town, age in ("b1", "b2", "c0")}
    persons = build_persons(cells | {("d", age, "f"): [10**5] * 40 for age in AGES})
    persons = persons.with_columns(firm=pl.when(amount=1000).then(-1).otherwise(pl.int_range(pl.len())))
    release = run_suppression(tmp_path, persons, AGE_TABLE, magnitude="amount", holding="firm", group_disclosure=False)
    reader = Reader(release, AGE_TABLE, "sum")
    reader.rows.append(select_rows(town="a", age="0"))
    reader.values.append(5000)
    assert reader.compute_maximum(select_rows(town="a")) - 5000 >= 2200 - TOLERANCE


def test_a_small_intersection_that_no_reader_can_bound_is_not_suppressed(tmp_path):
    persons = build_persons({("a", "0", "f"): [1], ("a", "0", "m"): [1] * 9, ("a", "1", "f"): [1] * 9})
    release = run_suppression(tmp_path, persons, DESIGNS["separate attributes"])
    assert [release.table(name)["count"].null_count() for name in "tu"] == [0, 0]


@pytest.mark.parametrize("design", DESIGNS)
def test_the_release_does_not_depend_on_the_order_of_rows(tmp_path, design):
    persons, results = draw_persons(len(design)), []
    for name, rows in {"first": persons, "second": persons.reverse()}.items():
        (tmp_path / name).mkdir()
        release = run_suppression(tmp_path / name, rows, DESIGNS[design], magnitude="amount")
        results.append([release.table(table).rows() for table in DESIGNS[design]])
    assert results[0] == results[1]


def test_an_exchange_may_take_each_category_from_a_different_donor(tmp_path):
    """No two persons together have all three categories of the unique one."""
    persons = pl.DataFrame([(1, 1, 1)] + [(1, 0, 0), (0, 1, 0), (0, 0, 1)] * 9, list("xyz"), orient="row")
    config = {
        "geography": {"levels": ["town"]},
        "attributes": {name: {"values": ["0", "1"]} for name in "xyz"},
        "tables": {name: name for name in "xyz"},
        "protect": [{"method": "suppress"}],
    }
    release = pipeline.run(config, tmp_path, data=persons.with_columns(town=pl.lit("a")), geography=AREAS, seed=0)
    assert [release.table(name)["count"].null_count() for name in "xyz"] == [0, 0, 0]


@pytest.mark.parametrize(("second_amount", "is_null"), [(None, True), (50, False)])
def test_a_household_is_a_contributor_if_any_member_has_an_amount(tmp_path, second_amount, is_null):
    amounts = {"0": [60, 10, 50, None, None, second_amount], "1": [100] * 12}
    persons = pl.DataFrame(
        [(age, amount) for age in amounts for amount in amounts[age]], ["age", "amount"], orient="row"
    )
    persons = persons.with_columns(
        pl.col("amount").cast(pl.String).fill_null("N"), household=pl.int_range(pl.len()) // 2, town=pl.lit("a")
    )
    config = {
        "data": {"household": "household"},
        "geography": {"levels": ["town"]},
        "attributes": {"age": {"values": AGES}},
        "amounts": {"amount": {"missing": ["N"]}},
        "tables": {"t": {"query": "age", "unit": "households"}},
        "protect": [{"method": "suppress", "magnitude": "amount"}],
    }
    release = pipeline.run(config, tmp_path, data=persons, geography=AREAS, seed=0)
    assert (("a", "0") in list_nulls(release)) == is_null
