"""Synthetic persons on the DHC schema, and the `dhc` preset that releases them."""

import json
from fractions import Fraction

import numpy as np
import polars as pl
import pytest

import pipeline
from pipeline.config.loader import Config
from pipeline.model.schema import Schema
from pipeline.synthetic.dhc_households import list_household_types

DHC_COLUMNS = ["relgq", "sex", "age"]
LINKED_COLUMNS = ["gqtype_pl", "voting_age", "cenhisp", "cenrace"]
RELGQ, SEX, AGE = map(pl.col, DHC_COLUMNS)


def read_persons(config):
    return pl.read_parquet(config.with_name("persons.parquet"))


def get_allowed_mask(sections):
    """Return whether the structural zeros allow each cell, with one axis for each attribute."""
    schema = Schema(sections.attributes)
    is_allowed = np.ones(schema.detailed.shape, bool)
    for zero in sections.invariants.zero:
        is_allowed[np.ix_(*(groups >= 0 for groups in schema.parse_query("total", zero.where).groups))] = False
    return is_allowed


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    return pipeline.synth(300_000, tmp_path_factory.mktemp("dhc"), schema="dhc", seed=2)


@pytest.fixture(scope="module")
def sections(config):
    return Config.from_source(config).sections


@pytest.fixture(scope="module")
def persons(config):
    """The persons, with integer DHC columns and the sex and age of their householder."""
    persons = read_persons(config).cast(dict.fromkeys(DHC_COLUMNS, pl.Int64))
    householders = persons.filter(RELGQ <= 1).select("household", householder_sex=SEX, householder_age=AGE)
    return persons.join(householders, "household", "left").with_columns(offset=AGE - pl.col("householder_age"))


def test_the_dhc_schema_only_adds_columns_and_is_seeded(tmp_path):
    default, first, second = (
        read_persons(pipeline.synth(20_000, tmp_path / str(index), schema=schema, seed=5))
        for index, schema in enumerate(["redistricting", "dhc", "dhc"])
    )
    assert first.drop(*DHC_COLUMNS, "tenure", "elderly", "hhtype").equals(default)
    assert first.equals(second)


def test_household_columns_follow_from_the_members(persons):
    columns = ["tenure", "elderly", "hhtype"]
    assert persons.filter(RELGQ > 17).select(columns).unique().rows() == [(None, None, None)]

    def encode_children(is_selected):
        return (is_selected & (AGE < 6)).any() + 2 * (is_selected & AGE.is_between(6, 17)).any()

    fields = {
        "couple": RELGQ.replace_strict({4: 1, 2: 2, 5: 3, 3: 4}, default=0).max(),
        "is_multigenerational": RELGQ.is_between(6, 8).any() & RELGQ.is_between(10, 12).any(),
        "own_children": encode_children(RELGQ.is_between(6, 8)),
        "size": pl.len().clip(upper_bound=7),
        "children": encode_children(RELGQ >= 6),
        "has_minor": AGE.min() < 18,
        "has_relatives": (RELGQ.is_in([2, 4]) | RELGQ.is_between(6, 14)).any(),
    }
    households = persons.filter(RELGQ <= 17).group_by("household", *columns).agg(oldest=AGE.max(), **fields)
    households = households.cast(pl.Int64)
    assert households["household"].is_unique().all()
    expected = np.array(list_household_types())[households["hhtype"]]
    assert (households.select(*fields).to_numpy() == expected).all()
    assert (households["elderly"] == sum((households["oldest"] >= age).cast(int) for age in (60, 65, 75))).all()
    assert households["tenure"].value_counts(normalize=True)["proportion"].is_between(0.15, 0.45).all()


def test_household_types_are_those_of_the_bureau(shared):
    rows = json.loads((shared / "facts" / "dhc_budget.json").read_text())["households"]["hhtype_rows"]
    assert list(map(list, list_household_types())) == rows


def test_an_unknown_schema_is_rejected(tmp_path, cli):
    status, output = cli("synth", "--persons", 10, "--schema", "DHC", "--out", tmp_path / "out")
    assert (status, (tmp_path / "out").exists()) == (2, False)
    assert "Did you mean 'dhc'?" in output


@pytest.mark.parametrize(("minor_count", "adult_count"), [(1, 0), (0, 1), (30_000, 0), (0, 30_000), (50_000, 150_000)])
def test_persons_agree_with_the_groupings_and_structural_zeros(tmp_path, sections, minor_count, adult_count):
    counties = pl.DataFrame({"geoid": "01001", "voting_age": ["1", "2"], "count": [minor_count, adult_count]})
    persons = read_persons(pipeline.synth(None, tmp_path, counties=counties, schema="dhc"))
    for attribute, grouping in (("relgq", "gqtype_pl"), ("age", "voting_age")):
        groups = sections.attributes[attribute].groupings[grouping]
        label_of_code = {code: label for label, codes in groups.items() for code in codes}
        assert (persons[attribute].replace_strict(label_of_code) == persons[grouping]).all()
    is_allowed = get_allowed_mask(sections)[:, 0, :, 0, 0]
    assert is_allowed[persons["relgq"].cast(int), persons["age"].cast(int)].all()


def test_households_have_a_valid_structure(persons):
    households = persons.filter(gqtype_pl="0").group_by("household")
    assert households.agg(
        is_valid=((RELGQ <= 1).sum() == 1)
        & (RELGQ.is_between(2, 5).sum() <= 1)
        & ((RELGQ == 0).any() == (pl.len() == 1))
    )["is_valid"].all()
    partners = persons.filter(RELGQ.is_between(2, 5))
    assert ((partners["sex"] == partners["householder_sex"]) == (partners["relgq"] >= 4)).all()
    assert persons.filter(relgq=6)["offset"].max() <= -15
    assert persons.filter(relgq=10)["offset"].min() >= 15
    assert persons.filter(relgq=11)["offset"].max() <= -30


def test_distributions_are_realistic(persons):
    assert 35 <= persons["age"].median() <= 40
    assert 0.13 < (persons["age"] >= 65).mean() < 0.18
    assert 0.48 < (persons["sex"] == 1).mean() < 0.51
    assert persons.filter(AGE >= 85)["sex"].mean() > 1.55
    counts_by_age = np.bincount(persons["age"])[:60]
    assert counts_by_age.max() < 1.6 * counts_by_age.min()
    spouses = persons.filter(relgq=2)
    assert 0.15 < len(spouses) / len(persons) < 0.2
    assert np.corrcoef(spouses["age"], spouses["householder_age"])[0, 1] > 0.9
    assert persons.filter(relgq=27)["age"].median() > 75 > 22 > persons.filter(relgq=33)["age"].median()
    tract_ages = persons.filter(RELGQ <= 1).group_by(pl.col("geoid").str.head(11)).agg(AGE.mean())["age"]
    assert tract_ages.std() > 2  # independent ages would give about 0.5


def test_both_configs_allow_the_same_linked_cells(config, sections):
    schema = Schema(sections.attributes)
    cell_map = schema.parse_query(" * ".join(LINKED_COLUMNS)).map_cells_from(schema.detailed)
    is_allowed = get_allowed_mask(sections)
    assert (is_allowed.size, is_allowed.sum()) == (1_227_744, 905_184)
    redistricting = Config.from_source(config.with_name("redistricting.toml")).sections
    assert np.array_equal(np.unique(cell_map[is_allowed.ravel()]), np.flatnonzero(get_allowed_mask(redistricting)))


def test_the_preset_has_the_production_budget_and_age_limits(sections, shared):
    production = json.loads((shared / "facts/dhc_budget.json").read_text())["persons"]
    allowed_ages = [np.flatnonzero(row).tolist() for row in get_allowed_mask(sections)[:, 0, :, 0, 0]]
    assert allowed_ages == [list(range(lower, upper + 1)) for lower, upper in production["allowed_age_range"].values()]
    schema, (step,) = Schema(sections.attributes), sections.protect
    assert Fraction(step["rho"]) == Fraction(production["US"]["total_rho"])
    production_rhos = [[Fraction(rho) for rho in rhos.values()] for rhos in production["US"]["rho"].values()]
    expected_rhos = np.add.reduceat(np.array(production_rhos), [0, 1, 2, 3, 6, 7])
    for level, rhos in zip(step["levels"].values(), expected_rhos, strict=True):
        assert [level["weight"], *level["queries"].values()] == [10_000 * rho for rho in (sum(rhos), *rhos)]
        sizes = [schema.parse_query(name).size for name in level["queries"]]
        assert sizes == list(production["query_cell_count"].values())
    for grouping, production_name in {
        "age3": "age_18_64_116",
        "age10": "age_10_groups",
        "age38": "age_38_groups",
        "age40": "age_40_groups",
        "gqtype_pl": "hhgq8lev",
        "relgq4": "relgq_4_groups",
        "relgq6": "gq_constr_groups",
        "relgq25": "relship_and_eight_level_GQ",
        "relationship": "popSehsdTargetsRelship",
    }.items():
        expected = production["groupings"][production_name]
        groups = sections.attributes[expected["axis"]].groupings[grouping]
        assert [list(map(int, codes)) for codes in groups.values()] == expected["groups"]


def test_the_dhc_release_repeats_the_noisy_redistricting_release(tmp_path, sections):
    config = pipeline.synth(4000, tmp_path, schema="dhc", seed=1)
    config.write_text(config.read_text().replace("microdata = false", "microdata = true"))
    earlier = pipeline.run(tmp_path / "redistricting.toml", tmp_path / "redistricting", seed=1).table("detailed")
    release = pipeline.run(config, tmp_path / "release", seed=2)
    keys = ["geocode", *LINKED_COLUMNS]
    true = read_persons(config).rename({"geoid": "geocode"}).group_by(keys).len()
    published = sorted(release.table("redistricting").select(*keys, "count").rows())
    assert published == sorted(earlier.select(*keys, "count").rows()) != sorted(true.rows())
    minors = release.table("p14").filter(AGE.cast(pl.String).cast(int) < 18, level="nation")["count"].sum()
    assert minors == earlier.filter(voting_age="1")["count"].sum()
    records = release.microdata().select(pl.col("relgq", "age").cast(pl.String).cast(int))
    assert len(records) == 4000
    assert get_allowed_mask(sections)[records["relgq"], 0, records["age"], 0, 0].all()


def test_the_household_preset_has_the_production_structural_zeros_and_no_household_breaks_one(config, shared):
    sections = Config.from_source(config.with_name("with_households.toml")).sections
    names = {"sex": "hh_sex", "hhage": "hh_age", "elderly": "elderly", "hhtype": "hhtype"}
    schema = Schema(sections.attributes)
    query = schema.parse_query(" * ".join(names.values()))
    is_zero, expected = np.zeros((2, *query.shape), bool)
    for zero in sections.invariants.zero:
        if schema.has_household_name(zero.where):
            is_zero |= schema.parse_query("total", zero.where).map_cells_from(query).reshape(query.shape) >= 0
    for zero in json.loads((shared / "facts/dhc_budget.json").read_text())["households"]["structural_zeros"]:
        expected[np.ix_(*(zero.get(name, range(size)) for name, size in zip(names, query.shape, strict=True)))] = True
    assert np.array_equal(is_zero, expected)
    heads = read_persons(config).select(pl.col("relgq", "sex", "age", "elderly", "hhtype").cast(int)).filter(RELGQ < 2)
    ages = np.searchsorted([25, 35, 45, 55, 60, 65, 75, 85], heads["age"], "right")
    assert not is_zero[heads["sex"] - 1, ages, heads["elderly"], heads["hhtype"]].any()
