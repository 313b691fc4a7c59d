"""Reads the counties of a synthetic nation from a file with geoid, count, and optionally age, origin and race."""

import numpy as np
import polars as pl

from pipeline.errors import InputError
from pipeline.formats.census import CODES, RACE_COUNTS
from pipeline.readers.areas import read_fixed_width_codes
from pipeline.synthetic.nation import MAX_PERSONS, County
from pipeline.synthetic.persons import NATIONAL_SHARES, RACE_COUNT, Quotas, compute_group_shares, compute_origin_shares
from pipeline.tabular.files import open_source
from pipeline.tabular.parsing import CodeList, read_integers
from pipeline.tabular.source import InputSource

_CODES = {name: CODES[name] for name in ("voting_age", "cenhisp", "cenrace")} | {"race11": CODES["cenrace"][:11]}
_RACE11 = np.where(RACE_COUNTS == 1, np.arange(RACE_COUNT), 4 + RACE_COUNTS)  # one race alone, then two to six races
_CATEGORY_OF_ORIGIN = {
    "cenhisp": np.repeat(np.arange(2), RACE_COUNT),
    "cenrace": np.tile(np.arange(RACE_COUNT), 2),
    "race11": np.tile(_RACE11, 2),
}


def read_counties(source: InputSource, population: int | None, seed: int) -> list[County]:
    """Return the counties in `source`, with exactly its counts or scaled to `population`.

    Attributes that a row does not specify are drawn from the national shares.
    """
    required, optional = ({name: [name] for name in names} for names in (("geoid", "count"), _CODES))
    rows = open_source(source, "the county frame", required, optional).read_all()
    codes = read_fixed_width_codes(rows, "geoid", [2, 5], 5)
    if len(invalid := (~codes.str.contains("^[0-9]{5}$")).arg_true()):
        raise rows.create_error(invalid, "geoid", "is not a county's code of 5 digits. Correct it")
    counts, rng = read_integers(rows, "count", MAX_PERSONS), np.random.default_rng([seed, 2])
    if not 1 <= counts.sum() <= MAX_PERSONS:
        raise InputError(f"{rows.source.label}: must count from 1 to {MAX_PERSONS:,} people, not {counts.sum():,}")
    counts = counts if population is None else rng.multinomial(population, counts / counts.sum())
    categories = {
        name: CodeList(pl.Series(codes)).read_cells(rows, name, f"a code of {name}", f"Use {codes[0]} to {codes[-1]}")
        for name, codes in _CODES.items()
        if name in rows
    }
    shares = np.tile(compute_origin_shares(), (len(rows), 1))
    for name in (origin_columns := categories.keys() & _CATEGORY_OF_ORIGIN):
        shares *= _CATEGORY_OF_ORIGIN[name] == categories[name][:, None]
    if len(conflicts := np.flatnonzero(~shares.any(axis=1))):
        raise rows.create_error(conflicts, "race11", "does not agree with cenrace. Drop one of the two columns")
    county_codes, county_of_row = np.unique(codes.cast(pl.Int64).to_numpy(), return_inverse=True)
    age_count = 2 if "voting_age" in categories else 1
    histogram = np.zeros((len(county_codes), age_count, 2 * RACE_COUNT), np.int64)
    draws = rng.multinomial(counts, shares / shares.sum(axis=1, keepdims=True))
    np.add.at(histogram.reshape(-1, 2 * RACE_COUNT), county_of_row * age_count + categories.get("voting_age", 0), draws)
    counties = []
    for code, cells in zip(county_codes, histogram, strict=True):
        if cells.any():
            group_shares = compute_group_shares(cells) if origin_columns else NATIONAL_SHARES
            quotas = Quotas(int(cells[0].sum()) if age_count > 1 else None, cells if origin_columns else None)
            counties.append(County(int(code), int(cells.sum()), group_shares, quotas))
    return counties
