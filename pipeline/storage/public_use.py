"""The public-use file: the listed columns of the protected records, sorted so that their order discloses nothing."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import polars as pl

from geography import Level
from geography.arrays import Ints
from pipeline.errors import VerificationError
from pipeline.model.design import COPY, PUBLIC_USE, Design
from pipeline.model.records import AMOUNT, ATTRIBUTE, HOUSEHOLD, WEIGHT, WEIGHT_UNITS, Records
from pipeline.steps.generalisation import get_published_groups, get_published_level
from pipeline.tabular.parquet import scan_partitions, write_partitions

_FRAME_ROWS = 1_000_000


def write_public_use(path: Path, design: Design, copies: Sequence[Records]) -> None:
    """Write one row per person for each of `copies`, with a column that numbers the copies if there are several."""

    def iterate_frames() -> Iterator[pl.DataFrame]:
        for position, records in enumerate(copies, 1):
            rows = _create_rows(design, records)
            copy_columns = [pl.lit(position, pl.Int64).alias(COPY)] if len(copies) > 1 else []
            for frame in rows.iter_slices(_FRAME_ROWS) if len(rows) else [rows]:
                yield frame.select(*copy_columns, pl.all()).cast({pl.Enum: pl.String})

    write_partitions(path, iterate_frames())


def check_public_use(public_directory: Path, design: Design) -> list[str]:
    """Check the file's columns, codes and row order, and return a description of the check."""
    rows, columns = scan_partitions(public_directory / PUBLIC_USE).collect(), design.sections.output.public_use
    if rows.columns not in (columns, [COPY, *columns]):
        raise VerificationError(f"{PUBLIC_USE}: does not have just the columns that the manifest lists")
    for name in columns:
        codes = _get_declared_codes(design, name)
        if codes is not None and not rows.get_column(name).drop_nulls().is_in(codes.implode()).all():
            raise VerificationError(f"{PUBLIC_USE}: has a value of {name} that is not declared")
    if not rows.equals(_sort_rows(rows)):
        raise VerificationError(f"{PUBLIC_USE}: is not sorted, so its order may disclose information")
    return ["the public-use file has the listed columns alone, declared codes, and sorted rows"]


def _create_rows(design: Design, records: Records) -> pl.DataFrame:
    names = design.sections.output.public_use
    rows = pl.DataFrame([create_column(design, records, name).alias(name) for name in names])
    if records.counts.max(initial=1) > 1:
        rows = rows[np.repeat(np.arange(len(rows)), records.counts)]
    return _sort_rows(rows)


def _sort_rows(rows: pl.DataFrame) -> pl.DataFrame:
    """Sort by all columns, keeping the members of a household adjacent."""
    first = [name for name in (COPY, HOUSEHOLD) if name in rows.columns]
    others = [name for name in rows.columns if name not in first]
    return rows.sort(pl.selectors.by_name(first), pl.selectors.by_name(others))


def create_column(design: Design, records: Records, name: str) -> pl.Series:
    """Return the column `name` of `records`, in the form that the file gives it."""
    if name in design.sections.amounts:
        amounts = pl.Series(records.arrays[AMOUNT + name], nan_to_null=True)
        return amounts if design.get_amount(name).decimals else amounts.cast(pl.Int64)
    if name in design.schema:
        groups, labels = get_published_groups(design, records, name)
        categories = records.arrays[ATTRIBUTE + design.schema.resolve_attribute(name).name]
        return _decode_labels(pl.Series(labels), groups[categories])
    if (level := _find_level(design, name)) is not None:
        level = get_published_level(design, records, level)
        return _decode_labels(level.codes, records.get_areas(level))
    values = records.arrays[HOUSEHOLD] + 1 if name == HOUSEHOLD else records.arrays[WEIGHT] // WEIGHT_UNITS
    return pl.Series(values, dtype=pl.Int64)


def _decode_labels(labels: pl.Series, label_indices: Ints) -> pl.Series:
    """Return the labels as an enum, which sorts like text but faster. An index of -1 becomes null."""
    indices = pl.Series(label_indices)
    return labels.cast(pl.Enum(labels.sort())).gather(indices.set(indices < 0, None))


def _find_level(design: Design, name: str) -> Level | None:
    return next((level for level in design.hierarchy.levels if level.name == name), None)


def _get_declared_codes(design: Design, name: str) -> pl.Series | None:
    if name in design.schema:
        section = design.sections.attributes[design.schema.resolve_attribute(name).name]
        return pl.Series([*section.values, *(label for groups in section.groupings.values() for label in groups)])
    level = _find_level(design, name)
    return None if level is None else pl.concat([level.codes, *(other.codes for other in design.hierarchy.spine)])
