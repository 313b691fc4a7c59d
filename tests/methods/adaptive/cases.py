"""A small release with overlapping groups, off-spine places and households."""

import numpy as np
import polars as pl

import pipeline

CODES = ["a", "b", "c", "d", "e"]
SETS = {"A": ["a"], "AB": ["a", "b"], "C": ["c"], "rare": {"codes": "d..e", "match": "any"}}
DETAILS = ["sex", "sex * adult", "sex * age"]


def generate_areas(tract_count):
    """Return two blocks for each tract. The place "p" crosses counties, and "q" covers part of one tract."""
    blocks = np.arange(2 * tract_count)
    return pl.DataFrame(
        {
            "county": [f"c{block % 3}" for block in blocks // 2],
            "tract": [f"t{block // 2}" for block in blocks],
            "block": [f"b{block}" for block in blocks],
            "place": ["q" if block == 0 else "p" if block % 4 == 3 else "none" for block in blocks],
        }
    )


def generate_persons(areas, household_count, seed=0):
    """Return households of one to three persons. Each block has its own shares of the codes."""
    rng = np.random.default_rng(seed)
    sizes, blocks = rng.integers(1, 4, household_count), rng.integers(len(areas), size=household_count)
    households = np.repeat(np.arange(household_count), sizes)
    shares = rng.dirichlet([3, 1, 0.3, 0.05, 0.02], len(areas)).cumsum(axis=1)[blocks[households]]
    first, second = (pl.Series(CODES).gather((rng.random((len(shares), 1)) > shares[:, :-1]).sum(axis=1)) for _ in "12")
    return pl.select(
        block=areas["block"].gather(blocks[households]),
        hid=households,
        role=pl.Series(np.where(np.diff(households, prepend=-1), "head", "member")),
        sex=pl.Series(rng.choice(["f", "m"], len(households))),
        age=rng.choice(4, len(households), p=[0.2, 0.4, 0.3, 0.1]),
        code1=first,
        code2=second.set(pl.Series(rng.random(len(households)) < 0.8), None),
    )


def create_config(step_rho="20", adaptive=None, **table):
    """Return a config with the adaptive table "groups". `adaptive` and `table` override keys of those sections."""
    defaults = {"groups": "list", "details": DETAILS, "thresholds": [30, 60, 200], "share": "1/5"}
    defaults["levels"] = ["nation", "county", "tract", "place"]
    table = {key: value for key, value in (defaults | table).items() if value is not None}
    section = {
        "codes": {"race": {"columns": ["code1", "code2"], "values": CODES}},
        "groups": {"list": {"sets": SETS}},
        "tables": {"groups": table},
    }
    config = {
        "data": {},
        "geography": {"levels": ["county", "tract", "block"], "off_spine": ["place"], "no_area": {"place": "none"}},
        "attributes": {
            "role": {"values": ["head", "member"]},
            "sex": {"values": ["f", "m"]},
            "age": {"values": "0..3", "groupings": {"adult": {"no": "0", "yes": "1..3"}}},
        },
        "tables": {"population": "total"},
        "protect": [{"method": "topdown", "rho": step_rho, "levels": {"block": {"weight": 1}}, "adaptive": section}],
    }
    section |= adaptive or {}
    if table.get("unit") == "households":
        config["data"] = {"household": "hid", "householder": {"role": "head"}}
        config["attributes"]["size"] = {"derive": "household_size", "bins": [1, 2, 3], "values": ["1", "2", "3+"]}
        config["attributes"]["size"]["groupings"] = {"pair": {"no": ["1", "3+"], "yes": ["2"]}}
    return config


AREAS = generate_areas(12)
PERSONS = generate_persons(AREAS, 1000)


def run_release(config, output_directory, persons=PERSONS, areas=AREAS, seed=1, **options):
    return pipeline.run(config, output_directory, data=persons, geography=areas, seed=seed, **options)


def score_release(output_directory, persons=PERSONS, areas=AREAS, level="all", category="all"):
    """Return the report's metrics of the adaptive table, by name."""
    rows = pipeline.report(output_directory, data=persons, geography=areas).rows
    return dict(rows.filter(table="groups", level=level, category=category).select("metric", "value").rows())
