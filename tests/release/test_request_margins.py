"""No series of requests breaks down every term of a difference that equals a small count."""

from functools import reduce
from itertools import compress, product

import numpy as np
import polars as pl
import pytest

import pipeline
from tests.hypercubes import CELL_KEY, create_config, generate_persons
from tests.release.test_table_requests import NO_RULES, read_log

FLAGS = ["x", "y", "z"]
# The counts of 1 are age 1 in A1, age 3 in C1, and the totals of B2 and of the region D.
TOWN_AGES = {
    "A1": [160, 1, 160, 160],
    "A2": [240] * 4,
    "A3": [160] * 4,
    "B1": [320] * 4,
    "B2": [1, 0, 0, 0],
    "C1": [80, 80, 80, 1],
    "C2": [160] * 4,
    "C3": [80] * 4,
    "D1": [1, 0, 0, 0],
}
GROUPINGS = {
    "adult": {"no": ["0"], "yes": ["1", "2", "3"]},
    "voter": {"no": ["0", "1"], "yes": ["2", "3"]},
    "young": {"yes": ["0", "1", "2"]},
}


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    directory = tmp_path_factory.mktemp("margins")
    rows = [
        (town, str(age), *format(index % 8, "03b"))
        for town, counts in TOWN_AGES.items()
        for age, count in enumerate(counts)
        for index in range(count)
    ]
    persons = pl.DataFrame(rows, ["town", "age", *FLAGS], orient="row")
    config = {
        "geography": {"levels": ["region", "town"]},
        "attributes": {"age": {"values": list("0123"), "groupings": GROUPINGS}}
        | {name: {"values": ["0", "1"]} for name in FLAGS},
        "tables": {"population": "total"},
        "protect": [CELL_KEY | {"on_demand": NO_RULES | {"min_margin": 5}}],
    }
    data = persons.with_columns(key=np.random.default_rng(0).random(len(persons)).round(8))
    geography = pl.DataFrame({"region": [town[0] for town in TOWN_AGES], "town": list(TOWN_AGES)})
    pipeline.run(config, directory / "release", data=data, geography=geography, seed=0)
    return directory / "release"


def test_the_least_populous_sibling_is_withheld_too_and_one_child_of_it(release):
    assert pipeline.request_table(release, "x", level="region").withheld == ["C", "D"]
    for _ in range(2):
        assert pipeline.request_table(release, "x", level="town").withheld == ["B1", "B2", "C1", "D1"]
        assert read_log(release)[-1]["rules"] == {"min_margin": 2, "complement": 2}
    assert pipeline.request_table(release, "y", level="town", areas=["B1", "C2"]).withheld == ["B1"]
    assert pipeline.request_table(release, "total", level="town").withheld == []


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("adult", []),
        ("adult * x", ["A1", "A3"]),  # age 1 is the adults less the voters
        ("voter * x", ["A1", "A3"]),
        ("young * x", ["C3"]),  # age 3 is the total less the young
    ],
)
def test_a_small_difference_of_groups_is_not_broken_down(release, query, expected):
    areas = ["A1", "A2", "A3", "C2", "C3"]
    assert pipeline.request_table(release, query, level="town", areas=areas).withheld == expected


def test_least_squares_leaves_a_small_total_at_least_half_of_its_variance(release):
    rows, towns = [], np.array(list(TOWN_AGES))
    for is_used in product([False, True], repeat=len(FLAGS)):
        cells = reduce(np.kron, [np.eye(2) if flag else np.ones((1, 2)) for flag in is_used])
        for level in ("town", "region"):
            answer = pipeline.request_table(release, " * ".join(compress(FLAGS, is_used)) or "total", level=level)
            for code in set(answer.rows["geocode"]) - set(answer.withheld):
                rows.append(np.kron(np.char.startswith(towns, code)[None], cells))
    target = np.kron(towns == "B2", np.ones(8))
    coefficients = target @ np.linalg.pinv(np.vstack(rows))
    assert coefficients @ coefficients >= 0.5  # 0.37 if B1 is broken down, and less with each further attribute


def test_a_small_count_outside_the_household_population_is_not_broken_down(tmp_path):
    persons, rank = generate_persons((300, 400, 500, 300, 300)), pl.int_range(pl.len()).over("town")
    is_outside = rank < pl.when(pl.col("town") == "A1").then(1).otherwise(60)
    household_columns = pl.when(~is_outside).then(pl.col("household", "tenure")).name.keep()
    persons = persons.with_columns(
        household_columns, job=pl.when(is_outside).then(pl.lit("no")).otherwise(pl.lit("yes"))
    )
    step = CELL_KEY | {"on_demand": NO_RULES | {"min_margin": 5}}
    config = create_config(tmp_path, {"t": "job"}, [step], persons=persons)
    config["data"]["household_population"] = {"job": "yes"}
    config["attributes"]["tenure"]["unit"] = "households"
    pipeline.run(config, release := tmp_path / "out", seed=0)
    for query, expected in [("sex", []), ("tenure", []), ("tenure * sex", ["A1", "A2"])]:
        assert pipeline.request_table(release, query, level="town").withheld == expected
