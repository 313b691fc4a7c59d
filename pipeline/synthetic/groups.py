"""Detailed race and ethnicity codes for synthetic persons, and the list of groups that goes with them.

Each of the six races has `CODES_PER_RACE` codes, whose sizes follow Zipf's law. A code's share varies at random between
counties and between tracts, more for some codes than for others. Members of a household tend to share their codes.
"""

from itertools import combinations

import numpy as np
import polars as pl
from numpy.random import Generator

from geography.arrays import Floats, Ints

CODES_PER_RACE = 24
RACE_COLUMNS = ("race1", "race2", "race3", "race4")
_RACE_COUNT = 6
_ETHNICITY = _RACE_COUNT  # the index of the ethnicity codes among the ranges of codes
_ETHNICITY_COUNT = 12
_TRACT_WIDTH = 11
_ZIPF_EXPONENT = 1.4
_MAX_LOG_DEVIATION = 1.8  # of a code's share, between counties and again between tracts
_HOUSEHOLD_CODE_PROBABILITY = 0.85
_SECOND_CODE_PROBABILITY = 0.25  # of a further code within a person's first race
# For each of the 63 values of `cenrace`, its first three races, padded with -1.
_RACES = np.array(
    [(*races, -1, -1)[:3] for size in range(1, _RACE_COUNT + 1) for races in combinations(range(_RACE_COUNT), size)]
)


def generate_group_list() -> pl.DataFrame:
    """Return the file of 300 groups: "alone" and "any" for each race code, and one group for each ethnicity code."""
    race_codes = [100 * (race + 1) + index for race in range(_RACE_COUNT) for index in range(CODES_PER_RACE)]
    rows = [(f"Race {code}", "race", str(code)) for code in race_codes]
    rows += [(f"Ethnicity {code}", "ethnicity", str(code)) for code in range(700, 700 + _ETHNICITY_COUNT)]
    return pl.DataFrame(rows, ["group", "code_list", "code"], orient="row")


def add_group_codes(rng: Generator, persons: pl.DataFrame) -> pl.DataFrame:
    """Return the `persons` of one county with `RACE_COLUMNS` and `ethnicity`, which are null where there is no code.

    The added `major_race` is 1 to 6 for a single race, and 7 for several.
    """
    tracts = persons["geoid"].str.head(_TRACT_WIDTH).rank("dense").to_numpy().astype(np.int64) - 1
    households = persons["household"].rank("dense").to_numpy() - 1
    ranks = np.arange(CODES_PER_RACE)
    deviations = _MAX_LOG_DEVIATION * (1 + 7 * ranks % CODES_PER_RACE) / CODES_PER_RACE
    shape = _RACE_COUNT + 1, CODES_PER_RACE
    effects = rng.normal(size=shape) + rng.normal(size=(tracts.max() + 1, *shape))
    weights = np.exp(deviations * effects - deviations**2) / (ranks + 1) ** _ZIPF_EXPONENT
    weights[:, _ETHNICITY, _ETHNICITY_COUNT:] = 0
    cumulative = (weights.cumsum(axis=2) / weights.sum(axis=2, keepdims=True)).reshape(-1, CODES_PER_RACE)
    edges = (cumulative + np.arange(len(cumulative))[:, None]).reshape(-1)

    def draw_uniforms() -> Floats:
        is_shared = rng.random(len(persons)) < _HOUSEHOLD_CODE_PROBABILITY
        return np.where(is_shared, rng.random(households.max() + 1)[households], rng.random(len(persons)))

    def draw_codes(races: Ints) -> pl.Series:
        indices = np.searchsorted(edges, tracts * shape[0] + np.maximum(races, 0) + draw_uniforms()) % CODES_PER_RACE
        return pl.Series(100 * (races + 1) + indices, dtype=pl.Int16).set(pl.Series(races < 0), None)

    races = _RACES[persons["cenrace"].cast(pl.Int64).to_numpy() - 1].T
    further_races = np.where(draw_uniforms() < _SECOND_CODE_PROBABILITY, races[0], -1)
    columns = dict(zip(RACE_COLUMNS, map(draw_codes, [*races, further_races]), strict=True))
    major_races = pl.Series(np.where(races[1] < 0, races[0], _RACE_COUNT) + 1, dtype=pl.Int8)
    return persons.with_columns(
        **columns, major_race=major_races, ethnicity=draw_codes(np.where(persons["cenhisp"] == "2", _ETHNICITY, -1))
    )
