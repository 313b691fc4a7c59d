"""An axis with subtotals has every level of its hierarchy, under every table method."""

import polars as pl
import pytest

import pipeline
from pipeline.release.reader import ReleaseReader
from tests.hypercubes import AGE_MEMBERS, CELL_KEY, SWAP, create_config, generate_persons, read_cells
from tests.samples import rewrite_parquet

CUBE = {"query": "sex * age", "subtotals": True, "zeros": True, "levels": ["nation", "region"]}
LABELS = [*"0123456", "0-1", "2-3", "4-5", "young", "old", "2-5", "Total"]


def test_subtotals_are_the_true_sums_in_one_dimension(tmp_path):
    config = create_config(tmp_path, {"cube": CUBE}, [SWAP])
    rows = pipeline.run(config, tmp_path / "out", seed=0).table("cube").filter(level="nation", sex="f")
    women = generate_persons().filter(sex="f")
    assert rows["age"].to_list() == LABELS
    assert rows["count"].to_list() == [women["age"].is_in(AGE_MEMBERS[label]).sum() for label in LABELS]


@pytest.mark.parametrize(
    "step",
    [
        {"method": "topdown", "rho": 1},
        {"method": "noise", "rho": 1},
        {"method": "suppress", "threshold": 10},
        {"method": "controlled_round", "base": 5, "steps": 2},
        {"method": "small_count_round", "base": 10},
    ],
    ids=lambda step: step["method"],
)
def test_subtotals_add_up(tmp_path, step):
    config = create_config(tmp_path, {"cube": CUBE}, [step])
    cells = read_cells(pipeline.run(config, tmp_path / "out", seed=0).table("cube"))
    assert len(cells) == 3 * 3 * len(LABELS)
    assert (None in cells.values()) == (step["method"] == "suppress")
    for (area, sex, label), count in cells.items():
        addends = [cells[area, sex, age] for age in AGE_MEMBERS[label]]
        if None not in (count, *addends):
            assert count == sum(addends)
        elif len(addends) > 1:
            assert [count, *addends].count(None) > 1


@pytest.mark.parametrize("step", [CELL_KEY, {"method": "random_round", "base": 5}], ids=lambda step: step["method"])
def test_a_subtotal_equals_the_same_cell_of_a_coarser_table(tmp_path, step):
    tables = {"cube": CUBE, "halves": CUBE | {"query": "sex * half", "subtotals": False}}
    release = pipeline.run(create_config(tmp_path, tables, [step]), tmp_path / "out", seed=0)
    assert read_cells(release.table("halves")).items() <= read_cells(release.table("cube")).items()
    change = pl.col("count") + 5 * (pl.col("age") == "young")
    rewrite_parquet(release.public, "tables/cube.parquet", lambda frame: frame.with_columns(change))
    with pytest.raises(pipeline.VerificationError, match="occurs elsewhere with another value"):
        pipeline.verify(release.public)


def test_a_reader_takes_a_subtotal_and_not_the_sum_of_its_perturbed_cells(tmp_path):
    release = pipeline.run(create_config(tmp_path, {"cube": CUBE}, [CELL_KEY]), tmp_path / "out", seed=0)
    reader, cells = ReleaseReader.from_directory(release.public), read_cells(release.table("cube"))
    counts = reader.get_level_counts(reader.design.schema.parse_query("band"), reader.design.get_level("region"))
    assert counts.to_dense().tolist() == [
        [cells[area, "Total", band] for band in ("0-1", "2-3", "4-5", "6")] for area in "AB"
    ]


def test_verify_detects_a_wrong_subtotal(tmp_path):
    release = pipeline.run(create_config(tmp_path, {"cube": CUBE}, [SWAP]), tmp_path / "out", seed=0)
    change = pl.col("count") + (pl.col("age") == "2-3")
    rewrite_parquet(release.public, "tables/cube.parquet", lambda frame: frame.with_columns(change))
    with pytest.raises(pipeline.VerificationError, match="a margin is not the sum of its cells"):
        pipeline.verify(release.public)


def test_one_nested_hierarchy_is_rounded_to_adjacent_multiples(tmp_path):
    tables = {"ages": {"query": "age", "subtotals": ["half", "band"], "levels": ["nation", "town"]}}
    config, persons = create_config(tmp_path, tables, [{"method": "controlled_round", "base": 5}]), generate_persons()
    rows = pipeline.run(config, tmp_path / "out", seed=0).table("ages").filter(level="town")
    errors = [
        count - persons.filter(town=town)["age"].is_in(AGE_MEMBERS[label]).sum()
        for (town, label), count in read_cells(rows).items()
    ]
    assert 0 < max(map(abs, errors)) < 5


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"query": "half", "subtotals": ["band"]}, "groups of band are not sums"),
        ({"query": "sex", "subtotals": ["band"]}, "groups of band are not sums"),
        ({"query": "sex", "subtotals": True}, "no grouping is coarser"),
        ({"query": "age", "subtotals": ["bands"]}, "Did you mean 'band'"),
        ({"query": "age", "subtotals": ["clash"]}, "'0' labels a group of clash and another"),
        ({"query": "age", "subtotals": ["everyone"]}, "margins are labelled 'Total'"),
    ],
)
def test_invalid_subtotals_are_rejected(tmp_path, table, message):
    config = create_config(tmp_path, {"t": table}, [SWAP])
    age = config["attributes"]["age"]
    age["groupings"] = age["groupings"] | {"clash": {"0": ["0", "1"]}, "everyone": {"Total": "0..6"}}
    with pytest.raises(pipeline.InputError, match=message):
        pipeline.plan(config)


@pytest.mark.parametrize("steps", [[], [{"method": "recode", "level": "region"}], [SWAP]])
def test_cell_key_subtotals_are_not_publishable_if_their_noise_averages_away(tmp_path, steps):
    with pytest.raises(pipeline.InputError, match="repeat the counts of cube by region"):
        pipeline.plan(create_config(tmp_path, {"cube": CUBE}, [*steps, CELL_KEY]))
    assert pipeline.plan(create_config(tmp_path, {"cube": CUBE}, [*steps, CELL_KEY | {"max_noise": 5, "variance": 2}]))
