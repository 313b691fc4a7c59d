"""Age, Hispanic origin, race and income of synthetic persons, in the codes of the 2020 census.

An "origin" is an index over Hispanic origin and race: the index of the race, plus `RACE_COUNT` if Hispanic.
"""

import math
from itertools import combinations
from typing import NamedTuple

import numpy as np
import polars as pl
from numpy.random import Generator

from geography.arrays import Floats, Ints, compute_offsets

# Not Hispanic: White, Black, American Indian, Asian, Pacific Islander, some other race, several races. Then Hispanic.
NATIONAL_SHARES = np.array([0.578, 0.121, 0.007, 0.059, 0.002, 0.005, 0.041, 0.187])
_MULTIRACIAL, _HISPANIC = 6, 7
RACE_COUNT = 63
_HISPANIC_RACE_SHARES = np.array([0.203, 0.019, 0.024, 0.004, 0.001, 0.422, 0.327])
# The weight of each race in a combination of races, for persons who are not Hispanic and for those who are.
_RACE_WEIGHTS = ([1, 0.16, 0.2, 0.15, 0.025, 0.12], [1, 0.05, 0.06, 0.025, 0.008, 2.0])
_ADDITIONAL_RACE_WEIGHT = 0.35
_HOUSEHOLD_ORIGIN_PROBABILITY = 0.9
_ADULT_BY_MEMBER = np.array([1, 0.88, 0.36, 0.24])  # probability for the first, second, third and any later member
_NURSING_HOME = 3
_ADULT_BY_QUARTERS = np.array([0, 0.998, 0.12, 1, 0.93, 0.995, 0.997, 0.92])  # probability by type of group quarters


class Quotas(NamedTuple):
    """The counts that a county must match exactly, or None where they are unknown."""

    child_count: int | None = None
    origin_counts: Ints | None = None  # shape (2, origins) for children and adults, or (1, origins) for all persons


def compute_group_shares(origin_counts: Ints) -> Floats:
    """Return the smoothed shares of the eight groups of `NATIONAL_SHARES` in `origin_counts`, shape (ages, origins)."""
    counts = origin_counts.sum(axis=0)
    groups = np.array([*counts[:_MULTIRACIAL], counts[_MULTIRACIAL:RACE_COUNT].sum(), counts[RACE_COUNT:].sum()])
    smoothed: Floats = groups + NATIONAL_SHARES
    return smoothed / float(smoothed.sum())


def compute_origin_shares() -> Floats:
    """Return the national share of each origin."""
    shares = []
    for is_hispanic, races in enumerate((NATIONAL_SHARES, NATIONAL_SHARES[_HISPANIC] * _HISPANIC_RACE_SHARES)):
        shares += [races[:_MULTIRACIAL], races[_MULTIRACIAL] * _compute_multiracial_shares(is_hispanic)]
    return np.concatenate(shares)


def perturb_shares(rng: Generator, shares: Floats, concentration: float) -> Floats:
    """Return a Dirichlet draw around each row of `shares`, mixed with that row so that no share becomes zero."""
    draws = rng.gamma(concentration * shares)
    perturbed: Floats = 0.9 * draws / draws.sum(axis=1, keepdims=True) + 0.1 * shares
    return perturbed


def expand_runs(lengths: Ints) -> tuple[Ints, Ints]:
    """Return the run index and the offset in that run of each element, for consecutive runs of `lengths`."""
    run = np.repeat(np.arange(len(lengths)), lengths)
    return run, np.arange(len(run)) - compute_offsets(lengths)[run]


def generate_persons(
    rng: Generator, shares: Floats, blocks: Ints, quarters_types: Ints, sizes: Ints, quotas: Quotas
) -> pl.DataFrame:
    """Return the household index and the attributes of each person, in order of household.

    Args:
        rng: The source of randomness.
        shares: The shares of the eight groups, shape (blocks, 8).
        blocks: The block index of each household.
        quarters_types: The type of group quarters of each household, or 0 for a housing unit.
        sizes: The number of members of each household.
        quotas: The counts to match exactly.
    """
    household, member = expand_runs(sizes)
    origin = _draw_origins(rng, shares, blocks)[household]
    redrawn = np.flatnonzero((member > 0) & (rng.random(len(member)) > _HOUSEHOLD_ORIGIN_PROBABILITY))
    origin[redrawn] = _draw_origins(rng, shares, blocks[household[redrawn]])
    quarters = quarters_types[household]
    adult_probability = np.where(quarters > 0, _ADULT_BY_QUARTERS[quarters], _ADULT_BY_MEMBER[np.minimum(member, 3)])
    draws = rng.random(len(member))
    is_adult = draws < adult_probability
    if quotas.child_count is not None:  # the most probable children, with residents of nursing homes last
        scores = adult_probability / (draws + 1e-9) + 1e10 * (quarters == _NURSING_HOME)
        is_adult[:] = True
        is_adult[np.argsort(scores)[: quotas.child_count]] = False
    if quotas.origin_counts is not None:
        ranks = rng.permutation(household[-1] + 1)[household]
        for age, target_counts in enumerate(quotas.origin_counts):
            selected = np.flatnonzero((is_adult == age) | (len(quotas.origin_counts) == 1))
            origin[selected] = _match_origin_counts(origin[selected], ranks[selected], target_counts)
    return pl.DataFrame({"household": household}).with_columns(
        gqtype_pl=pl.Series([str(code) for code in range(8)]).gather(quarters),
        voting_age=pl.Series(["1", "2"]).gather(is_adult.astype(np.int64)),
        cenhisp=pl.Series(["1", "2"]).gather(origin // RACE_COUNT),
        cenrace=pl.Series([f"{code:02}" for code in range(1, 64)]).gather(origin % RACE_COUNT),
        income=(rng.lognormal(10.3, 0.9, len(member)) * is_adult / (1 + 2 * (quarters > 0))).astype(np.int32),
    )


def _draw_origins(rng: Generator, shares: Floats, blocks: Ints) -> Ints:
    """Draw one origin for each of `blocks`, from that block's row of `shares`."""
    draws = rng.random(len(blocks))
    group = sum((draws > edge[blocks] for edge in shares.cumsum(axis=1).T[:-1]), np.zeros(len(blocks), np.int64))
    is_hispanic = group == _HISPANIC
    race = np.where(is_hispanic, rng.choice(7, len(blocks), p=_HISPANIC_RACE_SHARES), group)
    is_multiracial = race == _MULTIRACIAL
    for hispanic_index in range(2):
        mask = is_multiracial & (is_hispanic == hispanic_index)
        race[mask] += rng.choice(RACE_COUNT - _MULTIRACIAL, mask.sum(), p=_compute_multiracial_shares(hispanic_index))
    origins: Ints = RACE_COUNT * is_hispanic + race
    return origins


def _compute_multiracial_shares(is_hispanic: int) -> Floats:
    subsets = [races for size in range(2, 7) for races in combinations(_RACE_WEIGHTS[is_hispanic], size)]
    weights = np.array([math.prod(races) * _ADDITIONAL_RACE_WEIGHT ** len(races) for races in subsets])
    shares: Floats = weights / weights.sum()
    return shares


def _match_origin_counts(origin: Ints, ranks: Ints, targets: Ints) -> Ints:
    """Change the fewest origins to reach the counts `targets`. The highest `ranks` change, equal ones together."""
    order, counts = np.lexsort((ranks, origin)), np.bincount(origin, minlength=len(targets))
    surplus = order[np.arange(len(order)) - compute_offsets(counts)[origin[order]] >= targets[origin[order]]]
    origin[surplus[np.argsort(ranks[surplus])]] = np.repeat(np.arange(len(targets)), np.maximum(targets - counts, 0))
    return origin
