"""One record per person, and random numbers for each person that do not depend on row order."""

from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

from geography.arrays import Floats, Ints
from pipeline.errors import InputError
from pipeline.model.records import AMOUNT, AREA, ATTRIBUTE, CODE, COUNT, HOUSEHOLD, WEIGHT, WEIGHT_UNITS, Records
from pipeline.privacy.keys import Key, Stream

MAX_SPLIT_PERSONS = 100_000_000  # counted rows are split into persons in memory
PERSON_INDEX = "number"


def validate_splittable(records: Records) -> None:
    """Raise `InputError` if rows with a count above 1 cannot be split into one record per person."""
    if records.counts.max(initial=1) > 1:
        if column := next((column for column in records.columns.values() if column.is_per_row), None):
            raise InputError(f"the step splits counted rows, which share one {column.name}. Use one row per person")
        if records.counts.sum() > MAX_SPLIT_PERSONS:
            raise InputError(f"the step splits counted rows into persons, and takes up to {MAX_SPLIT_PERSONS:,}")


def validate_column_uses(records: Records) -> None:
    """Raise `InputError` if one input column has two uses, since one would disclose what a step hides in the other."""
    assert records.rows is not None
    source, uses = records.rows.source, dict[str, set[str]]()
    for name, column in source.columns.items():
        if name.startswith((AREA, ATTRIBUTE, AMOUNT, WEIGHT, CODE)):
            use = next((prefix for prefix in (AREA, CODE) if name.startswith(prefix)), name)
            uses.setdefault(column, set()).add(use)
            if len(uses[column]) > 1:
                raise InputError(
                    f"the column {source.headings[name]} is used as two attributes, amounts, areas or group codes, "
                    "and one would show what a record step hides in the other. "
                    "Keep one, and use groupings for coarser forms"
                )


def expand_to_persons(records: Records) -> Records:
    """Return `records` with each row repeated by its count, so that every count is 1."""
    if records.counts.max(initial=1) == 1:
        return records
    persons = records.take_rows(np.repeat(np.arange(len(records)), records.counts))
    ones, rows = np.ones(len(persons), np.int32), persons.rows
    rows = None if rows is None else rows.with_columns({COUNT: pl.Series(ones).cast(rows[COUNT].dtype)})
    return replace(persons.with_arrays({COUNT: ones}), rows=rows)


def assign_person_indices(records: Records) -> Records:
    """Return one record per person, with a distinct `PERSON_INDEX` that is the rank of the record's hash."""
    if PERSON_INDEX in records.arrays:
        return records
    records = expand_to_persons(records)
    digests = records.hash_rows(list(records.arrays.values()))
    indices = np.empty(len(records), np.int32)
    indices[pl.Series(digests).arg_sort().to_numpy()] = np.arange(len(records))
    return records.with_arrays({PERSON_INDEX: indices})


def draw_words(records: Records, key: Key, by_household: bool = False) -> Ints:
    """Return 32 random bits per record, shared within a household if `by_household` and there are households.

    `records` must have been through `assign_person_indices`.
    """
    indices = records.arrays[HOUSEHOLD if by_household and HOUSEHOLD in records.arrays else PERSON_INDEX]
    return Stream(key).read_words(int(indices.max(initial=-1)) + 1)[indices]


def draw_uniforms(records: Records, key: Key, by_household: bool = False) -> Floats:
    """Return the result of `draw_words` as uniform numbers in the open interval (0, 1)."""
    return (draw_words(records, key, by_household) + 0.5) / 2**32


def round_stochastically(values: Floats, step: float | Floats, uniform_draws: Floats) -> Floats:
    """Round `values` to an adjacent multiple of `step` without bias, using one of `uniform_draws` for each."""
    return np.floor(values / step + uniform_draws) * step


def round_to_decimals(values: Floats, decimals: int, uniform_draws: Floats) -> Floats:
    """Round without bias, leaving no floating-point residue or negative zero that would reveal the direction."""
    return round_stochastically(values, 10.0**-decimals, uniform_draws).round(decimals) + 0.0


def round_weights(records: Records, weights: Any, key: Key) -> Records:
    """Return `records` with `weights`, in millionths, rounded without bias so that weighted tables are integers.

    A household shares one draw, so members with equal weights keep equal weights.
    """
    uniform_draws = draw_uniforms(records, key, by_household=True)
    return records.with_arrays({WEIGHT: round_stochastically(weights, WEIGHT_UNITS, uniform_draws).astype(np.int64)})
