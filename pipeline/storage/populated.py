"""The files of `output.populated`: whether each area of a level has any person, before any protection."""

from pathlib import Path

import numpy as np
import polars as pl

from geography import Level
from pipeline.errors import VerificationError
from pipeline.model import Design
from pipeline.model.records import Records
from pipeline.tabular.parquet import read_partition

POPULATED = "populated"


def list_populated_files(design: Design) -> list[str]:
    """Return the relative path of each file of flags."""
    return [_get_file_name(name) for name in design.sections.output.populated]


def write_populated_flags(public_directory: Path, design: Design, true_records: Records) -> None:
    """Write the flags of each level in `output.populated`, sorted by geocode."""
    for level in map(design.get_level, design.sections.output.populated):
        leaves = true_records.get_leaves(level.base)[true_records.counts > 0]
        record_counts = level.sum_leaves(np.bincount(leaves, minlength=level.leaf_count))
        flags = pl.DataFrame({"geocode": level.codes, POPULATED: record_counts > 0}).sort("geocode")
        flags.write_parquet(public_directory / _get_file_name(level.name), mkdir=True)


def read_populated_flags(public_directory: Path, level: Level) -> pl.DataFrame:
    """Return the columns geocode and populated. Raise `VerificationError` unless each area has exactly one flag."""
    flags = read_partition(public_directory / (name := _get_file_name(level.name)))
    has_columns = flags.schema == pl.Schema({"geocode": pl.String(), POPULATED: pl.Boolean()})
    if not has_columns or flags[POPULATED].has_nulls() or not flags["geocode"].equals(level.codes.sort()):
        raise VerificationError(f"{name} does not list each area once, in order, with only its flag")
    return flags


def _get_file_name(level_name: str) -> str:
    return f"{POPULATED}/{level_name}.parquet"
