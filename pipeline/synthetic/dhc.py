"""Relationship, sex and age of synthetic persons: the attributes that the DHC adds to the redistricting schema.

They refine `gqtype_pl` and `voting_age`, and use the codes and age limits of the `dhc` preset. The distributions are
approximations of the United States, not estimates from a file.
"""

from typing import NamedTuple

import numpy as np
import polars as pl
from numpy.random import Generator
from numpy.typing import NDArray
from scipy.linalg import block_diag
from scipy.special import ndtr, ndtri

from geography.arrays import Floats, Ints, compute_offsets

type _Mask = NDArray[np.bool_]

_VOTING_AGE, _MIN_HOUSEHOLDER_AGE, _MAX_AGE = 18, 15, 115
_TRACT_CODE_LENGTH = 11


class _AgeModel(NamedTuple):
    """A truncated normal distribution of age, and the share of males.

    For a household member, `mean`, `min_offset` and `max_offset` are relative to the householder's age.
    """

    mean: float
    standard_deviation: float
    min_age: int = 0
    max_age: int = _MAX_AGE
    min_offset: int = -_MAX_AGE
    max_offset: int = _MAX_AGE
    male_share: float = 0.51


# By relgq code, from `_FIRST_MEMBER` on. Codes 0 and 1 are the householder, alone and not alone.
_FIRST_MEMBER = 2
_OPPOSITE_SEX_PARTNERS, _SAME_SEX_PARTNERS = (2, 3), (4, 5)
_OWN_CHILDREN, _GRANDCHILD = (6, 7, 8), 11
# The Census Bureau rules out own children under 6 for a woman from 60 and a man from 75, and under 18 for a woman
# from 75.
_SCHOOL_AGE, _MOTHER_AGE_LIMIT, _PARENT_AGE_LIMIT = 6, 60, 75
_ADULT_CHILD_AGE_OFFSET = -7  # the older ones have left home
_HUSBAND_AGE_OFFSET = 2.2  # of the man in an opposite-sex couple
_AGE_MODELS = np.array(
    [
        _AgeModel(0, 4.5, min_age=15),  # opposite-sex spouse
        _AgeModel(0, 5.5, min_age=15),  # opposite-sex partner
        _AgeModel(-1, 7, min_age=15),  # same-sex spouse
        _AgeModel(-1, 7, min_age=15),  # same-sex partner
        _AgeModel(-30, 6.5, max_age=89, max_offset=-15),  # biological child
        _AgeModel(-35, 8, max_age=89, max_offset=-15),  # adopted child
        _AgeModel(-27, 7, max_age=89, max_offset=-12),  # stepchild
        _AgeModel(-2, 7),  # sibling
        _AgeModel(26, 6, min_age=30, min_offset=15, male_share=0.3),  # parent
        _AgeModel(-51, 8, max_age=74, max_offset=-30),  # grandchild
        _AgeModel(27, 7, min_age=30, min_offset=10, male_share=0.27),  # parent-in-law
        _AgeModel(-27, 7, min_age=15, max_age=89, max_offset=-10),  # child-in-law
        _AgeModel(-15, 20),  # other relative
        _AgeModel(-2, 7, male_share=0.56),  # roommate
        _AgeModel(-38, 12, max_age=20, max_offset=-15),  # foster child
        _AgeModel(-10, 16),  # other nonrelative
        _AgeModel(33, 11, min_age=15, male_share=0.88),  # 101 federal detention centre
        _AgeModel(39, 12, min_age=15, male_share=0.93),  # 102 federal prison
        _AgeModel(36, 13, min_age=15, male_share=0.93),  # 103 state prison
        _AgeModel(31, 13, min_age=15, male_share=0.86),  # 104 local jail
        _AgeModel(35, 12, min_age=15, male_share=0.82),  # 105 correctional residential facility
        _AgeModel(25, 7, min_age=17, max_age=65, male_share=0.95),  # 106 military jail
        _AgeModel(15, 3.5, max_age=25, male_share=0.6),  # 201 juvenile group home
        _AgeModel(15, 3, max_age=25, male_share=0.65),  # 202 juvenile treatment centre
        _AgeModel(16.5, 2, max_age=25, male_share=0.86),  # 203 juvenile correctional facility
        _AgeModel(81, 11, min_age=20, max_age=108, male_share=0.36),  # 301 nursing home
        _AgeModel(42, 17, male_share=0.65),  # 401 psychiatric hospital
        _AgeModel(55, 20, max_age=105),  # 402 hospital
        _AgeModel(76, 13, max_age=108, male_share=0.45),  # 403 hospice
        _AgeModel(27, 9, min_age=17, max_age=65, male_share=0.85),  # 404 military hospital
        _AgeModel(16, 6, min_age=3, max_age=30, male_share=0.6),  # 405 residential school
        _AgeModel(19.5, 2, min_age=16, max_age=65, male_share=0.46),  # 501 student housing
        _AgeModel(21, 5, min_age=17, max_age=65, male_share=0.85),  # 601 barracks
        _AgeModel(24, 7, min_age=17, max_age=65, male_share=0.85),  # 602 military ship
        _AgeModel(38, 19, max_age=100, male_share=0.62),  # 701 shelter
        _AgeModel(47, 17, min_age=16, male_share=0.58),  # 801 adult group home
        _AgeModel(38, 14, min_age=16, male_share=0.66),  # 802 adult treatment centre
        _AgeModel(41, 13, min_age=16, max_age=75, male_share=0.93),  # 900 merchant vessel
        _AgeModel(26, 14, male_share=0.72),  # 901 workers' quarters
        _AgeModel(47, 21, max_age=105, male_share=0.58),  # 997 other
    ]
)

# By gqtype_pl from 1 to 7: the weights of its relgq codes, which are consecutive from `_FIRST_QUARTERS`.
_FIRST_QUARTERS = 18
_QUARTERS_WEIGHTS = (
    [3, 8, 54, 31, 4, 0.2],
    [25, 32, 43],
    [1],
    [55, 22, 11, 1, 11],
    [1],
    [85, 15],
    [20, 30, 14, 1, 12, 23],
)

# Householders: the edges of the age bands, and their weights by type of household.
_HOUSEHOLDER_AGE_EDGES = np.array([18, 21, 25, 30, 35, 40, 45, 50, 55, 60, 65, 70, 75, 80, 85, 90, 95, 100, 106])
_HOUSEHOLDER_AGE_WEIGHTS = (
    [0.7, 3.4, 6.8, 6.2, 5, 4.6, 5.4, 7, 9.3, 10.6, 10.3, 9.4, 7.6, 6.2, 4.6, 2.3, 0.6, 0.08],  # alone
    [1.8, 5.5, 6.8, 5.2, 3.6, 3.6, 5.8, 10, 13, 13.4, 11.8, 9.6, 6.3, 3.7, 1.8, 0.6, 0.1, 0.01],  # with adults only
    [0.6, 3.5, 9.5, 16.5, 20, 18.5, 14, 8.5, 4.3, 2.4, 1.5, 0.9, 0.5, 0.2, 0.1, 0.02, 0, 0],  # with minors
)
# The shares of the variance of a householder's latent age score that lie between tracts and between their blocks.
_TRACT_VARIANCE, _BLOCK_VARIANCE = 0.07, 0.08

# Other members: the weights of relgq 2 to 17, by the member's role and then the householder's age band. Only the
# second adult can be a spouse or partner, so a household has at most one.
_RELATIONSHIP_AGE_EDGES = np.array([_VOTING_AGE, 25, 40, 55, 70])
_SECOND_ADULT, _FURTHER_ADULT, _MINOR = range(3)
_RELATIONSHIP_WEIGHTS = np.array(
    [
        [0, 0, 0, 0, 0, 0, 0, 1, 0, 0, 0, 0, 0, 0, 0, 0],  # unused: a minor householder has no adult member
        [22, 27, 0.4, 1.2, 0, 0, 0, 6, 3, 0, 0, 0, 2, 35, 0, 3],
        [63, 19, 0.9, 1.1, 0, 0, 0, 3, 3.5, 0, 0.2, 0, 1, 7, 0, 1.3],
        [73, 8.5, 0.9, 0.6, 9, 0.2, 0.2, 1.6, 2.6, 0, 0.1, 0, 0.7, 1.6, 0, 1],
        [75, 5, 0.9, 0.4, 11, 0.3, 0.2, 1.8, 1.4, 0.7, 0.1, 0.1, 0.7, 1.4, 0, 1],
        [76, 2.8, 0.5, 0.2, 14, 0.3, 0.2, 1.3, 0, 2, 0, 0.2, 0.7, 1, 0, 0.8],
        [0, 0, 0, 0, 0, 0, 0, 1, 0, 0, 0, 0, 0, 0, 0, 0],  # unused
        [0, 0, 0, 0, 0, 0, 0, 12, 7, 0, 1, 0, 7, 65, 0, 8],
        [0, 0, 0, 0, 0, 0, 0, 20, 24, 0, 9, 0, 15, 22, 0, 10],
        [0, 0, 0, 0, 69, 1.5, 6, 3, 5, 0, 3, 1.5, 5, 2, 0.2, 4],
        [0, 0, 0, 0, 72, 2, 3, 2, 1.5, 5, 1.5, 4, 4, 1.5, 0.1, 3.5],
        [0, 0, 0, 0, 52, 1.5, 2, 2, 0, 24, 0, 9, 5, 1.5, 0, 3],
        [0, 0, 0, 0, 0, 0, 0, 70, 0, 0, 0, 0, 10, 10, 0, 10],
        [0, 0, 0, 0, 72, 0.3, 3, 14, 0, 0, 0, 0, 6, 0.7, 0, 4],
        [0, 0, 0, 0, 90, 1.1, 4.3, 0.7, 0, 0, 0, 0, 2, 0.1, 0.3, 1.5],
        [0, 0, 0, 0, 85, 2.4, 4, 0.1, 0, 5, 0, 0, 2, 0.1, 0.4, 1],
        [0, 0, 0, 0, 20, 3.5, 2, 0, 0, 67, 0, 0, 5, 0.1, 0.9, 1.5],
        [0, 0, 0, 0, 0, 2, 0, 0, 0, 80, 0, 0, 15, 0, 0.5, 2.5],
    ]
)


def add_dhc_attributes(rng: Generator, persons: pl.DataFrame) -> pl.DataFrame:
    """Return `persons` with the columns `relgq`, `sex` and `age`. They must be in order of block and household."""
    is_adult = (persons["voting_age"] == "2").to_numpy()
    is_resident = persons["gqtype_pl"] != "0"
    relgq, age = np.empty((2, len(persons)), np.int64)
    is_male = np.empty(len(persons), bool)
    for mask, draw_attributes in ((~is_resident, _draw_households), (is_resident, _draw_quarters_residents)):
        if mask.any():
            rows, selected = mask.to_numpy(), persons.select("geoid", "household", "gqtype_pl").filter(mask)
            relgq[rows], is_male[rows], age[rows] = draw_attributes(rng, selected, is_adult[rows])
    codes = pl.Series([str(number) for number in range(_MAX_AGE + 1)])
    return persons.with_columns(relgq=codes.gather(relgq), sex=codes.gather(2 - is_male), age=codes.gather(age))


def _draw_households(rng: Generator, persons: pl.DataFrame, is_adult: _Mask) -> tuple[Ints, _Mask, Ints]:
    """Return the relgq, whether male, and the age of `persons`, who live in housing units."""
    household = persons["household"].rle_id().to_numpy().astype(np.int64)
    sizes = np.bincount(household)
    starts = compute_offsets(sizes)[:-1]
    adult_counts = np.add.reduceat(is_adult, starts, dtype=np.int64)
    adult_rank = np.cumsum(is_adult) - compute_offsets(adult_counts)[household]  # from 1, for an adult
    is_householder = is_adult & (adult_rank == 1)
    is_householder[starts[adult_counts == 0]] = True
    householder_age = _draw_householder_ages(rng, persons["geoid"].gather(starts), sizes, adult_counts)
    # Women outlive men, so most older persons who live alone are women.
    male_share = np.where(sizes == 1, np.interp(householder_age, [50, 90], [0.55, 0.25]), 0.52)
    is_householder_male = rng.random(len(sizes)) < male_share
    relgq = (sizes > 1).astype(np.int64)[household]
    is_male, age = is_householder_male[household], householder_age[household]

    members = np.flatnonzero(~is_householder)
    reference_age, is_reference_male = age[members], is_male[members]
    role = np.where(is_adult[members], np.where(adult_rank[members] == 2, _SECOND_ADULT, _FURTHER_ADULT), _MINOR)
    age_band = np.searchsorted(_RELATIONSHIP_AGE_EDGES, reference_age, "right")
    weight_rows = role * (len(_RELATIONSHIP_AGE_EDGES) + 1) + age_band
    relgq[members] = codes = _FIRST_MEMBER + _draw_categories(rng, _RELATIONSHIP_WEIGHTS, weight_rows)
    is_opposite_sex = np.isin(codes, _OPPOSITE_SEX_PARTNERS)
    is_partner = is_opposite_sex | np.isin(codes, _SAME_SEX_PARTNERS)
    is_male[members] = np.where(is_partner, is_reference_male ^ is_opposite_sex, _draw_is_male(rng, codes))
    partner_offset = is_opposite_sex * np.where(is_reference_male, -_HUSBAND_AGE_OFFSET, _HUSBAND_AGE_OFFSET)
    mean_offset = np.where(is_adult[members] & np.isin(codes, _OWN_CHILDREN), _ADULT_CHILD_AGE_OFFSET, partner_offset)
    age[members] = _draw_ages(rng, codes, is_adult[members], reference_age, mean_offset)
    is_too_old = np.where(
        age[members] < _SCHOOL_AGE,
        reference_age >= np.where(is_reference_male, _PARENT_AGE_LIMIT, _MOTHER_AGE_LIMIT),
        ~is_adult[members] & ~is_reference_male & (reference_age >= _PARENT_AGE_LIMIT),
    )
    relgq[members[is_too_old & np.isin(codes, _OWN_CHILDREN)]] = _GRANDCHILD
    return relgq, is_male, age


def _draw_householder_ages(rng: Generator, geoids: pl.Series, sizes: Ints, adult_counts: Ints) -> Ints:
    """Return one age for each household. A Gaussian copula correlates the ages within tracts and blocks."""
    scores = rng.normal(0, np.sqrt(1 - _TRACT_VARIANCE - _BLOCK_VARIANCE), len(sizes))
    for area_codes, variance in ((geoids.str.head(_TRACT_CODE_LENGTH), _TRACT_VARIANCE), (geoids, _BLOCK_VARIANCE)):
        area = area_codes.rle_id().to_numpy()
        scores += rng.normal(0, np.sqrt(variance), area[-1] + 1)[area]
    ages = rng.integers(_MIN_HOUSEHOLDER_AGE, _VOTING_AGE, len(sizes))  # kept where a household has no adult
    household_type = np.where(adult_counts < sizes, 2, sizes > 1)
    for type_index, weights in enumerate(_HOUSEHOLDER_AGE_WEIGHTS):
        mask = (household_type == type_index) & (adult_counts > 0)
        ages[mask] = np.interp(ndtr(scores[mask]) * sum(weights), np.cumsum([0, *weights]), _HOUSEHOLDER_AGE_EDGES)
    return ages


def _draw_quarters_residents(rng: Generator, persons: pl.DataFrame, is_adult: _Mask) -> tuple[Ints, _Mask, Ints]:
    """Return the relgq, whether male, and the age of `persons`, who live in group quarters."""
    facility = persons.select(pl.struct("geoid", "gqtype_pl").rle_id()).to_series()
    facility_types = persons["gqtype_pl"].filter(facility.is_first_distinct()).cast(pl.Int64).to_numpy()
    facility_codes = _draw_categories(rng, block_diag(*_QUARTERS_WEIGHTS), facility_types - 1)
    relgq = _FIRST_QUARTERS + facility_codes[facility.to_numpy()]
    return relgq, _draw_is_male(rng, relgq), _draw_ages(rng, relgq, is_adult, 0, 0)


def _draw_categories(rng: Generator, weights: Floats, rows: Ints) -> Ints:
    """Draw one column index for each of `rows`, with probabilities proportional to that row of `weights`."""
    categories = np.empty(len(rows), np.int64)
    for row, row_weights in enumerate(weights):
        indices = np.flatnonzero(rows == row)
        categories[indices] = rng.choice(len(row_weights), len(indices), p=row_weights / row_weights.sum())
    return categories


def _draw_is_male(rng: Generator, relgq: Ints) -> _Mask:
    is_male: _Mask = rng.random(len(relgq)) < _AGE_MODELS[:, -1][relgq - _FIRST_MEMBER]
    return is_male


def _draw_ages(
    rng: Generator, relgq: Ints, is_adult: _Mask, reference_age: Ints | int, mean_offset: Floats | float
) -> Ints:
    """Draw from the `_AgeModel` of each of `relgq`, on the side of the voting age that `is_adult` gives."""
    mean, deviation, min_age, max_age, min_offset, max_offset, _ = _AGE_MODELS.T
    model = relgq - _FIRST_MEMBER
    lower = np.maximum(np.maximum(min_age[model], reference_age + min_offset[model]), is_adult * _VOTING_AGE)
    upper = np.minimum(max_age[model], reference_age + max_offset[model])
    upper = np.where(is_adult, upper, np.minimum(upper, _VOTING_AGE - 1))
    centre, scale = reference_age + mean[model] + mean_offset + 0.5, deviation[model]
    quantiles = rng.uniform(ndtr((lower - centre) / scale), ndtr((upper + 1 - centre) / scale))
    ages: Ints = np.clip(centre + scale * ndtri(quantiles), lower, upper).astype(np.int64)
    return ages
