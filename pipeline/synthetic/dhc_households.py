"""The columns of the DHC household schema that a config cannot derive: tenure, elderly and household type.

The other four axes are the householder's sex, age group, Hispanic origin and race.
"""

from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

import numpy as np
import polars as pl
from numpy.random import Generator
from scipy.special import expit

from geography.arrays import Bools, Ints

NO_COUPLE, MARRIED_SAME_SEX, MARRIED_OPPOSITE_SEX, COHABITING_SAME_SEX, COHABITING_OPPOSITE_SEX = range(5)
_COUPLE_OF_RELGQ = {2: MARRIED_OPPOSITE_SEX, 4: MARRIED_SAME_SEX, 3: COHABITING_OPPOSITE_SEX, 5: COHABITING_SAME_SEX}
_OWN_CHILDREN, _OTHER_GENERATIONS = (6, 7, 8), (10, 11, 12)  # the latter: parent, grandchild and parent-in-law
_RELATIVES = (2, 4, *range(6, 15))
_LAST_PARTNER, _LAST_MEMBER = 5, 17
_SCHOOL_AGE, _VOTING_AGE, _ELDERLY_AGES = 6, 18, (60, 65, 75)
_MAX_SIZE = 7
_BOTH = 3

# Tenure by the householder's age: the log odds of owning, and the share of owners with no mortgage.
_TENURE_AGES, _OWNER_LOG_ODDS, _OUTRIGHT_SHARES = (20, 40, 60, 80), (-2.0, 0.4, 1.3, 1.5), (0.2, 0.15, 0.4, 0.75)
_BLOCK_STANDARD_DEVIATION = 1.3  # of the log odds of owning


class HouseholdType(NamedTuple):
    """A category of `hhtype`. A code of children is 0 for none, 1 for under 6 only, 2 for 6 to 17 only, 3 for both.

    Attributes:
        couple: One of the five constants, such as `NO_COUPLE`.
        is_multigenerational: 1 if it has a child of the householder, and a grandchild, parent or parent-in-law.
        own_children: The code of the householder's own children.
        size: The number of members, where 7 is 7 or more.
        children: The code of all members but the householder and a spouse or partner.
        has_minor: 1 if any member is under 18.
        has_relatives: 1 if any member is related to the householder.
    """

    couple: int
    is_multigenerational: int
    own_children: int
    size: int
    children: int
    has_minor: int
    has_relatives: int


@cache
def list_household_types() -> tuple[HouseholdType, ...]:
    """Return the 522 household types, in the order of the Census Bureau's codes."""
    couples = [*_COUPLE_OF_RELGQ.values(), NO_COUPLE]
    return tuple(household_type for couple in couples for household_type in _iterate_types(couple))


def _iterate_types(couple: int) -> Iterator[HouseholdType]:
    head_count = 1 if couple == NO_COUPLE else 2
    is_married = couple in (MARRIED_OPPOSITE_SEX, MARRIED_SAME_SEX)
    if couple == NO_COUPLE:
        yield from (HouseholdType(couple, 0, 0, 1, 0, has_minor, 0) for has_minor in (0, 1))
    # Each entry has own_children, children and has_minor.
    with_own = [(1, 1, 1), (1, _BOTH, 1), (2, 2, 1), (2, _BOTH, 1), (_BOTH, _BOTH, 1)]
    without_own = [(0, 1, 1), (0, 2, 1), (0, _BOTH, 1), (0, 0, 0), (0, 0, 1)]
    for own_children, children, has_minor in with_own + without_own:
        min_sizes = [head_count + max(children.bit_count(), not is_married)]
        if couple != NO_COUPLE or children or not has_minor:  # a single minor householder has no three generations
            min_sizes.append(head_count + 2 + (children == _BOTH and own_children in (0, _BOTH)))
        for is_multigenerational, min_size in enumerate(min_sizes):
            for size in range(min_size, _MAX_SIZE + 1):
                yield HouseholdType(couple, is_multigenerational, own_children, size, children, has_minor, 1)
    for _, children, has_minor in [] if is_married else without_own:
        for size in range(max(head_count + children.bit_count(), 2), _MAX_SIZE + 1):
            yield HouseholdType(couple, 0, 0, size, children, has_minor, 0)


def add_household_attributes(rng: Generator, persons: pl.DataFrame) -> pl.DataFrame:
    """Return `persons`, which are in order of block and household, with `tenure`, `elderly` and `hhtype`.

    `tenure` is 1 if mortgaged, 2 if owned outright and 3 if rented. `elderly` is the number of the ages 60, 65 and 75
    that the oldest member has reached. `hhtype` indexes `list_household_types`. All are null in group quarters.
    """
    is_member = persons["relgq"].cast(pl.Int64) <= _LAST_MEMBER
    members = persons.select("geoid", "household", pl.col("relgq", "age").cast(pl.Int64)).filter(is_member)
    household, relgq, age = members["household"].rle_id().to_numpy(), *members.select("relgq", "age").to_numpy().T
    is_householder = relgq <= 1
    oldest = np.zeros(is_householder.sum(), np.int64)
    np.maximum.at(oldest, household, age)
    columns = {
        "tenure": _draw_tenure(rng, members["geoid"].filter(is_householder), age[is_householder]),
        "elderly": np.searchsorted(_ELDERLY_AGES, oldest, "right"),
        "hhtype": _classify_households(household, relgq, age),
    }
    codes = pl.Series([str(code) for code in range(len(list_household_types()))])
    rows = (is_member.cum_sum().cast(pl.Int64) - 1).set(~is_member, None)
    return persons.with_columns(
        **{name: codes.gather(values[household]).gather(rows) for name, values in columns.items()}
    )


def _draw_tenure(rng: Generator, geoids: pl.Series, householder_age: Ints) -> Ints:
    block = geoids.rle_id().to_numpy()
    block_effects = rng.normal(0, _BLOCK_STANDARD_DEVIATION, geoids.n_unique())
    owner_share = expit(np.interp(householder_age, _TENURE_AGES, _OWNER_LOG_ODDS) + block_effects[block])
    is_outright = rng.random(len(block)) < np.interp(householder_age, _TENURE_AGES, _OUTRIGHT_SHARES)
    tenure: Ints = np.where(rng.random(len(block)) < owner_share, 1 + is_outright, 3)
    return tenure


def _classify_households(household: Ints, relgq: Ints, age: Ints) -> Ints:
    """Return the index in `list_household_types` of each household. The arguments have shape [member]."""
    sizes, is_minor, is_own_child = np.bincount(household), age < _VOTING_AGE, np.isin(relgq, _OWN_CHILDREN)

    def has_member(mask: Bools) -> Bools:
        return np.bincount(household[mask], minlength=len(sizes)) > 0

    def encode_children(mask: Bools) -> Ints:
        has_school_age = has_member(mask & is_minor & (age >= _SCHOOL_AGE))
        return np.where(has_school_age, 2, 0) + has_member(mask & (age < _SCHOOL_AGE))

    fields = [
        np.select([has_member(relgq == code) for code in _COUPLE_OF_RELGQ], list(_COUPLE_OF_RELGQ.values()), NO_COUPLE),
        has_member(is_own_child) & has_member(np.isin(relgq, _OTHER_GENERATIONS)),
        encode_children(is_own_child),
        np.minimum(sizes, _MAX_SIZE),
        encode_children(relgq > _LAST_PARTNER),
        has_member(is_minor),
        has_member(np.isin(relgq, _RELATIVES)),
    ]
    types = np.array(list_household_types())
    index_of_fields = np.full(types.max(axis=0) + 1, -1)
    index_of_fields[*types.T] = np.arange(len(types))
    indices: Ints = index_of_fields[*(field.astype(np.int64) for field in fields)]
    assert indices.min(initial=0) >= 0, "a generated household has none of the household types"
    return indices
