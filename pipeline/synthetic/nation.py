"""A synthetic nation with the structure of the United States, generated one county at a time."""

import math
from collections.abc import Iterable, Iterator
from functools import partial
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
import polars as pl

from geography.arrays import Floats, Ints
from pipeline.runtime.workers import Resources, run_in_threads
from pipeline.synthetic.county import OCCUPIED, generate_county
from pipeline.synthetic.dhc import add_dhc_attributes
from pipeline.synthetic.dhc_households import add_household_attributes
from pipeline.synthetic.persons import NATIONAL_SHARES, Quotas, perturb_shares

MAX_PERSONS = 1_000_000_000  # keeps county codes to three digits
_PERSONS_PER_COUNTY = 105_000
_COUNTY_STANDARD_DEVIATION = 1.55  # of log population; the largest of 3,000 counties then has about 9 million persons
_MAX_STATES = 51


class County(NamedTuple):
    """The parameters of a synthetic county. `shares` has the expected shares of the groups of `NATIONAL_SHARES`."""

    code: int
    population: int
    shares: Floats
    quotas: Quotas = Quotas()


def generate_nation(
    counties: Iterable[County], seed: int, *, with_dhc_attributes: bool = False
) -> Iterator[tuple[pl.DataFrame, pl.DataFrame]]:
    """Yield the blocks and the persons of each of `counties`. Household ids are unique across counties.

    `with_dhc_attributes` adds `relgq`, `sex`, `age`, `tenure`, `elderly` and `hhtype`, and changes no other.
    """

    def generate_frames(county: County) -> tuple[pl.DataFrame, pl.DataFrame]:
        code, population, mean_shares, quotas = county
        rng = np.random.default_rng([seed, 1, (code // 1000 - 1) % 100, (code - 1) % 1000])
        shares = perturb_shares(rng, mean_shares[None], 30) if quotas.origin_counts is None else mean_shares[None]
        blocks, persons = generate_county(rng, code, population, shares, quotas)
        return blocks, add_household_attributes(
            rng, add_dhc_attributes(rng, persons)
        ) if with_dhc_attributes else persons

    household_count, tasks = 0, (partial(generate_frames, county) for county in counties)
    for blocks, persons in run_in_threads(Resources().thread_count, tasks):
        yield blocks, persons.with_columns(pl.col("household") + household_count + 1)
        household_count += persons["household"][-1] + 1


def count_units_by_occupancy(blocks: pl.DataFrame, occupied: Ints) -> pl.DataFrame:
    """Return the nonzero counts of housing units by block and occupancy, given the `occupied` count of each block."""
    units = blocks.select("geoid", occupied=occupied, vacant=pl.col("housing_units") - occupied)
    units = units.unpivot(index="geoid", variable_name="occupancy", value_name="count")
    return units.filter(pl.col("count") > 0).sort("geoid", "occupancy")


def split_housing_units(blocks: pl.DataFrame) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Return the public list of blocks, and the confidential counts of their housing units by occupancy."""
    return blocks.drop(OCCUPIED), count_units_by_occupancy(blocks, blocks[OCCUPIED].to_numpy())


def generate_counties(population: int, seed: int) -> list[County]:
    """Return random counties in order of code, with exactly `population` persons in total."""
    rng = np.random.default_rng([seed, 0])
    state_count = min(_MAX_STATES, max(round(math.sqrt(population / 127_000)), min(3, 1 + population // 10_000)))
    county_count = max(round(population / _PERSONS_PER_COUNTY), min(2 * state_count, 1 + population // 4_000))
    quantiles = [NormalDist().inv_cdf((rank + 0.5) / county_count) for rank in range(county_count)]
    weights = np.exp(_COUNTY_STANDARD_DEVIATION * rng.permutation(quantiles))
    sizes = 1 + rng.multinomial(population - county_count, weights / weights.sum())
    state_weights = rng.uniform(0.2, 1, state_count)
    counties_per_state = 1 + rng.multinomial(county_count - state_count, state_weights / state_weights.sum())
    state_shares = perturb_shares(rng, np.tile(NATIONAL_SHARES, (state_count, 1)), 40)

    indices = ((state, county) for state, count in enumerate(counties_per_state) for county in range(count))
    return [
        County((state + 1) * 1000 + county + 1, size, state_shares[state])
        for (state, county), size in zip(indices, sizes.tolist(), strict=True)
    ]
