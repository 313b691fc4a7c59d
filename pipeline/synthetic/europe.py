"""Inputs for the `eu_census` preset: a fictional country with NUTS regions, municipalities and a 1 km grid."""

import math
from collections.abc import Sequence

import numpy as np
import polars as pl

from geography.arrays import Floats, Ints, compute_offsets

MAX_PERSONS = 100_000_000
_PERSONS_PER_MUNICIPALITY, _PERSONS_PER_SQUARE = 4_000, 120
_MIN_MUNICIPALITIES = 8
_MUNICIPALITIES_PER_NUTS3, _NUTS3_PER_NUTS2, _NUTS2_PER_NUTS1 = 70, 4, 3
_HOUSEHOLD_SIZE_SHARES = (0.36, 0.31, 0.15, 0.12, 0.06)
_AGE_CODES = ("Y_LT1", *(f"Y{age}" for age in range(1, 100)), "Y_GE100")


def generate_european_census(person_count: int, seed: int = 0) -> dict[str, pl.DataFrame]:
    """Return the frames by file name: the municipalities, the grid squares, and `person_count` persons."""
    rng = np.random.default_rng(seed)
    municipalities = _create_municipalities(max(person_count // _PERSONS_PER_MUNICIPALITY, _MIN_MUNICIPALITIES))
    square_count = max(person_count // _PERSONS_PER_SQUARE, 2 * len(municipalities))
    north, east = np.divmod(np.arange(square_count), math.isqrt(square_count))
    code = pl.format("XX_CRS3035RES1000mN{}000E{}000", pl.Series(2500 + north), pl.Series(4300 + east))
    grid = pl.select(square=code)

    sizes = rng.choice(len(_HOUSEHOLD_SIZE_SHARES), person_count, p=_HOUSEHOLD_SIZE_SHARES) + 1
    households = np.repeat(np.arange(person_count, dtype=np.int32), sizes)[:person_count]
    household_count = int(households[-1]) + 1
    ranks = np.arange(person_count) - compute_offsets(sizes)[households]
    # Squares and municipalities both divide one line, so that a square can lie in two municipalities.
    densities = rng.lognormal(0, 1.6, square_count) * (rng.random(square_count) < 0.6) + 1e-12
    squares = np.sort(rng.choice(square_count, household_count, p=densities / densities.sum()))
    positions = (squares + rng.random(household_count)) / square_count
    areas = (positions * len(municipalities)).astype(np.int32)
    columns = {
        "household": households + 1,
        "lau": municipalities["lau"].gather(areas[households]),
        "square": grid["square"].gather(squares[households]),
        **_draw_attributes(rng, households, ranks),
        "record_key": "0." + pl.Series(rng.integers(10**8, size=person_count)).cast(pl.String).str.zfill(8),
    }
    return {"municipalities.csv": municipalities, "grid.csv": grid, "persons.csv": pl.DataFrame(columns)}


def _create_municipalities(count: int) -> pl.DataFrame:
    nuts3 = np.arange(count) * max(count // _MUNICIPALITIES_PER_NUTS3, _NUTS3_PER_NUTS2) // count
    nuts2 = nuts3 // (_NUTS3_PER_NUTS2 if nuts3[-1] >= _NUTS3_PER_NUTS2 else 2)
    nuts1 = [f"XX{index // _NUTS2_PER_NUTS1 + 1}" for index in nuts2]
    frame = pl.DataFrame(
        {"nuts1": nuts1, "second": nuts2 % _NUTS2_PER_NUTS1 + 1, "third": nuts3 % _NUTS3_PER_NUTS2 + 1}
    )
    return frame.select(
        "nuts1",
        nuts2=pl.format("{}{}", "nuts1", "second"),
        nuts3=pl.format("{}{}{}", "nuts1", "second", "third"),
        lau=pl.format("XX_{}", pl.int_range(10_001, 10_001 + count)),
    )


def _draw_attributes(rng: np.random.Generator, households: Ints, ranks: Ints) -> dict[str, pl.Series]:
    """`ranks` is each person's index within the household: 0 for the householder, and 1 for any partner."""
    count = len(households)

    def draw_codes(codes: Sequence[str], *thresholds: Floats | float, by_household: bool = False) -> pl.Series:
        """Return code `i` where a uniform draw is at least exactly `i` of `thresholds`."""
        draws = rng.random(count, np.float32)[households if by_household else slice(None)]
        return pl.Series(codes).gather(sum((draws >= threshold).view(np.uint8) for threshold in thresholds))

    householder_ages = (18 + 88 * rng.beta(1.9, 2.9, int(households[-1]) + 1))[households]
    age_gaps = rng.normal(0, 4, count)
    ages = np.where(
        ranks < 2, np.maximum(householder_ages + ranks * age_gaps, 18), np.abs(householder_ages - 36 + age_gaps) % 25
    )
    ages = np.minimum(ages, 100).astype(np.int8)
    is_child = (ages < 15).astype(np.float32)  # as a threshold, 1 selects the first code
    single = np.clip(1.75 - ages / np.float32(30), 0.08, 1)
    widowed = (1 - single) * np.clip((ages - np.float32(55)) / 60, 0.005, 1)
    inactive = np.where((ages < 20) | (ages >= 65), 0.9 + 0.1 * is_child, 0.2)
    birthplace = draw_codes(["NAT", "EU_OTH", "NEU"], 0.83, 0.9, by_household=True)
    return {
        "sex": draw_codes(["F", "M"], 0.51),
        "age": pl.Series(_AGE_CODES).gather(ages),
        "marital": draw_codes(
            ["SIN", "WID", "DIV", "MAR"], single, single + widowed, np.minimum(single + widowed + 0.1, 1)
        ),
        "education": draw_codes(
            ["ED0_1", "ED2", "ED3_4", "ED5_6", "ED7_8"], *(is_child + share for share in (0.06, 0.25, 0.7, 0.88))
        ),
        "activity": draw_codes(["INAC", "UNE", "EMP"], inactive, inactive + 0.04),
        "birthplace": birthplace,
        "citizenship": birthplace.set(pl.Series(rng.random(count) < 0.35), "NAT"),
        "residence": draw_codes(["NCHG", "CHG_IN", "CHG_OUT"], 0.89, 0.985, by_household=True),
    }
