"""One ledger for all methods: a further release of the same persons adds nothing to average or to difference."""

import json
from contextlib import nullcontext
from itertools import count

import numpy as np
import polars as pl
import pytest

import pipeline
from tests.samples import read_all_tables

AREAS = pl.DataFrame({"region": list("AAABBB"), "town": [f"t{index}" for index in range(6)]})
ATTRIBUTES = {
    "sex": {"values": ["f", "m"]},
    "age": {
        "values": ["0", "1", "2"],
        "groupings": {"infant": {"yes": ["0"], "no": ["1", "2"]}, "child": {"yes": ["0", "1"], "no": ["2"]}},
    },
    "job": {"values": ["yes", "no"]},
}
SWAP = {"method": "swap", "risk": ["age"], "rate": "0.3"}
CELL_KEY = {"method": "cellkey", "record_key": "key", "max_noise": 2, "variance": 1}
PRAM = {"method": "pram", "change": {"sex": {"keep": "0.7"}}}
ROUND = {"method": "random_round", "base": 5}
SUPPRESS = {"method": "suppress"}
NOISE = {"method": "noise", "rho": 1}
STEPS = {
    "swap": [SWAP],
    "cellkey": [CELL_KEY],
    "swap and cellkey": [SWAP, CELL_KEY],
    "pram": [PRAM],
    "sample": [{"method": "sample", "rate": "0.5"}],
    "synthesise": [{"method": "synthesise"}],
    "random_round": [ROUND],
    "controlled_round": [{"method": "controlled_round", "base": 5}],
    "suppress": [SUPPRESS],
}


def create_persons(seed=0, person_count=600):
    generator = np.random.default_rng(seed)
    households = np.arange(person_count) // 2
    columns = {name: generator.choice(section["values"], person_count) for name, section in ATTRIBUTES.items()}
    towns = generator.choice(AREAS["town"].to_list(), person_count)[households]
    return pl.DataFrame({"household": households, "town": towns, "key": generator.random(person_count), **columns})


PERSONS = create_persons()


@pytest.fixture
def publish_release(tmp_path):
    indices = count()

    def run_unseeded(steps, tables=None, persons=PERSONS, attributes=ATTRIBUTES, **data):
        config = {
            "data": {"household": "household", **data},
            "geography": {"levels": ["region", "town"]},
            "attributes": attributes,
            "tables": tables or {"sex": "sex"},
            "protect": steps,
        }
        return pipeline.run(config, tmp_path / str(next(indices)), data=persons, geography=AREAS)

    return run_unseeded


@pytest.mark.parametrize("steps", STEPS.values(), ids=STEPS)
def test_a_repeat_has_the_same_tables_and_edited_records_are_rejected(publish_release, steps):
    first = publish_release(steps)
    assert read_all_tables(publish_release(steps, persons=PERSONS.reverse())) == read_all_tables(first)
    with pytest.raises(pipeline.InputError, match="released before"):
        publish_release(steps, persons=PERSONS.slice(2))
    assert publish_release(steps, persons=create_persons(seed=1)).publishable
    spending = pipeline.spending()
    assert spending.select("dataset", "rho").rows() == [(1, "0"), (1, "0"), (2, "0")]
    assert set(spending["method"]) == {first.manifest["method"]}


@pytest.mark.parametrize("name", ["swap", "cellkey", "swap and cellkey", "pram", "random_round"])
def test_more_tables_come_from_the_same_protected_records(publish_release, name):
    first, second = (
        publish_release(STEPS[name]),
        publish_release(STEPS[name], {"cross": {"query": "sex * job", "margins": True}}),
    )
    margins = second.table("cross").filter(pl.col("sex") != "Total", job="Total").drop("job")
    assert margins.equals(first.table("sex"))


@pytest.mark.parametrize("first_steps", [[SWAP], [SWAP, CELL_KEY]])
def test_swap_and_cell_key_can_be_extended_with_new_attributes_or_from_the_swapped_file(publish_release, first_steps):
    first = publish_release(first_steps, attributes={name: ATTRIBUTES[name] for name in ("sex", "age")})
    swapped_path, only_job = first.public.parent / "confidential/records.parquet", {"job": ATTRIBUTES["job"]}
    from_file = publish_release([CELL_KEY], {"job": "job"}, swapped_path, only_job)
    assert read_all_tables(publish_release([SWAP, CELL_KEY], {"job": "job"})) == read_all_tables(from_file)
    assert pipeline.spending()["dataset"].to_list() == [1, 1, 1]
    with pytest.raises(pipeline.InputError, match="released before"):
        publish_release([CELL_KEY], {"job": "job"}, PERSONS, only_job)  # the unswapped records
    with pytest.raises(pipeline.InputError, match="released before"):
        publish_release([SWAP, CELL_KEY], persons=swapped_path)  # a second swap


@pytest.mark.parametrize(
    ("first", "second", "arguments"),
    [
        ([SWAP], [SWAP | {"rate": "0.2"}], {}),
        ([SWAP, CELL_KEY], [SWAP], {}),
        ([CELL_KEY], [SWAP, CELL_KEY], {}),
        ([CELL_KEY], [CELL_KEY | {"max_noise": 5, "variance": 2}], {}),
        ([CELL_KEY | {"threshold": 10}], [CELL_KEY], {}),
        ([CELL_KEY], [CELL_KEY], {"persons": PERSONS.with_columns(pl.col("key").reverse())}),
        ([CELL_KEY], [ROUND], {}),
        ([ROUND], [ROUND | {"base": 3}], {}),
        ([ROUND], [ROUND], {"attributes": ATTRIBUTES | {"sex": {"values": ["m", "f"]}}}),
        ([PRAM], [PRAM], {"attributes": {"sex": ATTRIBUTES["sex"]}}),
        ([PRAM], [PRAM], {"attributes": ATTRIBUTES | {"sex": {"values": ["m", "f"]}}}),
        ([SUPPRESS], [SUPPRESS], {"tables": {"t": "sex * age"}}),
        ([SWAP], [SWAP, SUPPRESS], {}),
        ([NOISE], [ROUND], {}),
    ],
)
def test_a_release_that_could_be_differenced_is_rejected_unless_accepted(publish_release, first, second, arguments):
    publish_release(first)
    with pytest.raises(pipeline.InputError, match="accept_further_release = true"):
        publish_release(second, **arguments)
    assert len(pipeline.spending()) == 1
    assert publish_release(second, accept_further_release=True, **arguments).publishable
    assert pipeline.spending()["dataset"].to_list() == [1, 1]


def test_a_formal_release_after_another_method_needs_a_budget(publish_release):
    publish_release([ROUND])
    with pytest.raises(pipeline.InputError, match='total_rho = "1"'):
        publish_release([NOISE])
    assert publish_release([NOISE], total_rho=1).publishable
    with pytest.raises(pipeline.InputError, match='total_rho = "2"'):
        publish_release([NOISE], accept_further_release=True)


def test_exact_counts_are_checked_together_with_those_of_earlier_releases(publish_release):
    is_rare = (pl.col("town") == "t1") & (pl.col("age") == "1")
    persons = pl.concat([PERSONS.filter(~is_rare), PERSONS.filter(is_rare).head(1)])
    publish_release([PRAM], {"t": "sex * infant"}, persons)
    with pytest.raises(pipeline.InputError, match=r"together with the earlier releases.*age by town"):
        publish_release([PRAM], {"t": "sex * child"}, persons)


@pytest.mark.parametrize("person_count", [120, 600, 200_000])
@pytest.mark.parametrize(
    "edit",
    [
        lambda persons: persons.slice(1),
        lambda persons: persons.sample(fraction=0.96, seed=0, shuffle=True),
        lambda persons: persons.filter(pl.col("town") != "t0"),
        lambda persons: persons.filter(pl.col("town") > "t2"),
        lambda persons: persons.with_columns(persons["sex"].clone().scatter([0, 5, 9], "f")),
    ],
    ids=["one row", "4% of rows", "one town", "one region", "three values"],
)
def test_the_same_persons_are_recognised_after_an_edit_under_another_config(publish_release, person_count, edit):
    persons = create_persons(person_count=person_count)
    publish_release([NOISE], persons=persons)
    attributes = {"age": {"values": ["2", "1", "0", "unknown"]}, "gender": {"column": "sex", "values": ["m", "f"]}}
    with pytest.raises(pipeline.InputError, match="released before"):
        publish_release([NOISE], {"t": "total"}, edit(persons), attributes)


@pytest.mark.parametrize("person_count", [20, 120, 20_000])
def test_independent_samples_of_one_population_are_separate_datasets(publish_release, person_count):
    for seed in range(12):
        publish_release([NOISE], persons=create_persons(seed, person_count))
    assert pipeline.spending()["dataset"].n_unique() == 12


def test_plan_rejects_a_budget_above_the_total():
    config = {
        "data": {"total_rho": "0.5"},
        "geography": {"levels": ["town"]},
        "tables": {"t": "total"},
        "protect": [NOISE],
    }
    with pytest.raises(pipeline.InputError, match=r"above data\.total_rho"):
        pipeline.plan(config, geography=AREAS)


def test_the_stored_fingerprints_never_change(publish_release, temporary_ledger):
    publish_release([CELL_KEY])
    (entry,) = json.loads(temporary_ledger.read_text())["releases"]
    assert entry["protection"]["input_digests"] == {
        "area:": "46e224f436f7e6b6",
        "area: by record key": "df9a2014f0286ff6",
        "attribute:sex": "3bc2c9d239a7c0dc",
        "attribute:sex by record key": "0098097b95214b6c",
        "attribute:age": "acb6f4bf57e4b67e",
        "attribute:age by record key": "ca04c02717610e4e",
        "attribute:job": "3af57229f86ef685",
        "attribute:job by record key": "0a674da02b9cff58",
        "the combinations of values[f463a980fea22067eda5e7d17c170acc]": "9790550125a9decc",
    }
    assert {area: columns["sex"] for area, columns in entry["sketches"][0].items()} == {
        "4b688d4f45eb3a86": "0 0 0 322 0 0 0 0 0 0 0 0 0 0 0 278"
    }


def test_a_reused_output_directory_is_still_a_further_release(publish_release):
    directory = publish_release([SUPPRESS]).public.parent
    directory.rename(directory.with_name("archive"))
    config = {"geography": {"levels": ["region", "town"]}, "attributes": ATTRIBUTES, "protect": [SUPPRESS]}
    with pytest.raises(pipeline.InputError, match="released before"):
        pipeline.run(config | {"tables": {"t": "sex * age"}}, directory, data=PERSONS, geography=AREAS)


@pytest.mark.parametrize("steps", [[SUPPRESS], [SWAP]])
def test_other_bins_of_the_same_persons_cannot_be_differenced(publish_release, steps):
    persons = PERSONS.with_columns(years=pl.int_range(pl.len()) % 80)

    def publish_bands(edge, rows):
        years = {"bins": [0, edge], "values": ["minor", "adult"]}
        return publish_release(steps, {"t": "years"}, rows, {"age": ATTRIBUTES["age"], "years": years})

    publish_bands(18, persons)
    with pytest.raises(pipeline.InputError, match=r"released before|other bins"):
        publish_bands(19, persons.reverse())


@pytest.mark.parametrize(("steps", "column"), [([CELL_KEY], "key"), ([ROUND], "job"), ([SUPPRESS], "job")])
def test_values_that_are_permuted_within_areas_are_different_records(publish_release, steps, column):
    publish_release(steps)
    with pytest.raises(pipeline.InputError, match="released before"):
        publish_release(steps, persons=PERSONS.with_columns(pl.col(column).reverse().over("town")))


def test_small_bases_allow_only_an_identical_repeat(publish_release):
    publish_release([ROUND | {"base": 3}])
    with pytest.raises(pipeline.InputError, match="other tables and settings"):
        publish_release([ROUND | {"base": 3}], {"t": "total"})


def test_an_explicit_default_and_fractional_weights_preserve_the_swap(publish_release):
    persons = PERSONS.with_columns(factor=1.5)
    first = publish_release([SWAP], persons=persons, weight="factor")
    second = publish_release([SWAP | {"k_anonymity": 3}, CELL_KEY], persons=persons, weight="factor")
    swaps = [pl.read_parquet(release.public.parent / "confidential/swaps.parquet") for release in (first, second)]
    assert swaps[0].equals(swaps[1])


@pytest.mark.parametrize("is_carried", [False, True])
def test_a_later_second_geography_must_have_moved_with_the_swap(publish_release, tmp_path, is_carried):
    persons = PERSONS.with_columns(square=pl.col("household") % 2)
    first = publish_release([SWAP | {"carry_along": ["square"] if is_carried else []}, CELL_KEY], persons=persons)
    (tmp_path / "grid.csv").write_text("square\n0\n1\n")
    config = {
        "data": {"path": first.public.parent / "confidential/records.parquet"},
        "geography": {"levels": ["region", "town"], "second": {"square": {"path": tmp_path / "grid.csv"}}},
        "tables": {"t": "total"},
        "protect": [CELL_KEY],
    }
    with nullcontext() if is_carried else pytest.raises(pipeline.InputError, match="did not move the column square"):
        assert pipeline.run(config, tmp_path / "grid", geography=AREAS).publishable
