"""One synthetic county: its tracts, block groups, blocks and places, and their housing units and facilities."""

import numpy as np
import polars as pl
from numpy.random import Generator

from geography.arrays import Floats, Ints
from pipeline.synthetic.persons import Quotas, expand_runs, generate_persons, perturb_shares

OCCUPIED = "occupied"  # the only confidential column of the blocks
_NO_PLACE = "99999"
_PERSONS_PER_BLOCK_GROUP = 1400
_BLOCKS_PER_BLOCK_GROUP = 25
_TRACT_SIZES = [0.08, 0.34, 0.32, 0.17, 0.09]  # the probabilities of 1, 2, ... block groups
_HOUSEHOLD_SIZES = [0.28, 0.34, 0.15, 0.125, 0.06, 0.025, 0.012, 0.008]
_VACANT_UNITS_PER_HOUSEHOLD = 0.1
_PERSONS_PER_FACILITY = 1800
# By type of group quarters, 1 to 7: its share of facilities, and the mean number of residents.
_FACILITY_SHARES = [0.06, 0.04, 0.15, 0.02, 0.19, 0.03, 0.51]
_FACILITY_RESIDENTS = np.array([170, 12, 58, 20, 78, 60, 14])
_BLOCKS_PER_PLACE = 120


def generate_county(
    rng: Generator, code: int, population: int, shares: Floats, quotas: Quotas
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Return the blocks with their unit counts, and the persons in order of household. `shares` has shape (1, 8)."""
    group_count = max(1, round(population / _PERSONS_PER_BLOCK_GROUP))
    tract_of_group, group_offset = expand_runs(_draw_sizes(rng, _TRACT_SIZES, group_count))
    mean_blocks = _BLOCKS_PER_BLOCK_GROUP * min(1.0, population / _PERSONS_PER_BLOCK_GROUP)
    extra_blocks = rng.poisson(rng.gamma(3, max(mean_blocks - 1, 0) / 3, group_count))
    group_of_block, block_offset = expand_runs(1 + np.minimum(extra_blocks, 998))
    block_count = len(group_of_block)
    tract_code = code * 10**6 + (tract_of_group + 1) * 100
    geoids = ((tract_code * 10 + group_offset + 1)[group_of_block] * 1000 + block_offset).astype(np.int64)
    # The shares of the groups are spatially clustered, and vary most between tracts.
    shares = perturb_shares(rng, np.repeat(shares, tract_of_group[-1] + 1, axis=0), 9)
    shares = perturb_shares(rng, perturb_shares(rng, shares[tract_of_group], 60)[group_of_block], 25)

    types = rng.choice(7, rng.poisson(population / _PERSONS_PER_FACILITY), p=_FACILITY_SHARES)
    residents = 1 + (_FACILITY_RESIDENTS[types] * rng.lognormal(-0.5, 1, len(types))).astype(np.int64)
    is_kept = np.cumsum(residents) <= min(population // 4, population - (quotas.child_count or 0))
    types, residents, facility_block = types[is_kept], residents[is_kept], rng.integers(block_count, size=is_kept.sum())
    facilities = np.zeros((block_count, 7), np.int64)
    np.add.at(facilities, (facility_block, types), 1)

    sizes = _draw_sizes(rng, _HOUSEHOLD_SIZES, population - int(residents.sum()))
    weights = rng.lognormal(0, 1.15, block_count)
    weights *= (rng.gamma(8, size=group_count) / np.bincount(group_of_block, weights))[group_of_block]
    weights[facility_block[(rng.random(len(types)) < 0.3) & (facility_block > 0)]] = 0  # a campus or a prison
    occupied = rng.multinomial(len(sizes), weights / weights.sum())
    units = np.maximum(occupied + rng.poisson(occupied * _VACANT_UNITS_PER_HOUSEHOLD), ~facilities.any(axis=1))

    # A resident of group quarters is a household of one.
    block = np.append(np.repeat(np.arange(block_count), occupied), np.repeat(facility_block, residents))
    order = np.argsort(block, kind="stable")
    quarters = np.append(np.zeros(len(sizes), np.int64), np.repeat(types + 1, residents))[order]
    block, sizes = block[order], np.append(sizes, np.ones(residents.sum(), np.int64))[order]
    codes = pl.Series("geoid", geoids).cast(pl.String).str.zfill(15)
    blocks = {"geoid": codes, "place": _draw_places(rng, code, block_count), "housing_units": units, OCCUPIED: occupied}
    blocks |= {f"gq{quarters_type}": column for quarters_type, column in enumerate(facilities.T, 1)}
    persons = generate_persons(rng, shares, block, quarters, sizes, quotas)
    return pl.DataFrame(blocks), persons.insert_column(0, codes.gather(np.repeat(block, sizes)))


def _draw_places(rng: Generator, county_code: int, block_count: int) -> pl.Series:
    """Return the place of each block. Places are runs of blocks that cross tracts; a third of the runs are rural."""
    lengths = 1 + (_BLOCKS_PER_PLACE * rng.lognormal(-0.85, 1.3, block_count)).astype(np.int64)
    run, _ = expand_runs(_truncate_sizes(lengths, block_count))
    codes = [f"{county_code:05}{index:04}" if rng.random() < 2 / 3 else _NO_PLACE for index in range(1, run[-1] + 2)]
    return pl.Series(codes).gather(run)


def _draw_sizes(rng: Generator, probabilities: list[float], total: int) -> Ints:
    """Draw sizes that sum to `total`, from the `probabilities` of 1, 2, ..."""
    return _truncate_sizes(1 + rng.choice(len(probabilities), total, p=probabilities), total)


def _truncate_sizes(sizes: Ints, total: int) -> Ints:
    """Return the shortest prefix of `sizes` that reaches `total`, with the last one reduced to fit."""
    ends = np.cumsum(sizes)
    return np.diff(np.append(ends[ends < total], total), prepend=0)
