"""Opens a frame, or a file in the format that its suffix indicates."""

from os import PathLike
from pathlib import Path

import polars as pl

from pipeline.config.sections import FileSection
from pipeline.errors import InputError
from pipeline.tabular.source import (
    PARQUET_SUFFIXES,
    ForeignFrame,
    Frame,
    InputSource,
    PartitionedSource,
    Source,
    Spellings,
)
from pipeline.tabular.text import TextSource, open_encoded_text
lazy from pipeline.tabular.frames import convert_frame
lazy from pipeline.tabular.statistical import StatisticalSource
lazy from pipeline.tabular.workbooks import open_workbook

_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_STATISTICAL_SUFFIXES = (".dta", ".sav", ".zsav", ".por", ".sas7bdat", ".xpt")


def open_source(
    input_source: InputSource, label: str, required: Spellings, optional: Spellings, section: FileSection | None = None
) -> Source:
    """Open `input_source` and locate its columns.

    Args:
        input_source: A frame, a file, or a directory of Parquet files.
        label: The name of a frame in error messages. A file is named by its path.
        required: For each column that must exist, its key and the headings that it can have.
        optional: The same, for columns that can be absent.
        section: The format settings of the file.
    """
    section = section or FileSection()
    if isinstance(input_source, Frame):
        source = Source(label, input_source.lazy(), required, optional)
    elif isinstance(input_source, str | PathLike):
        source = _open_path(Path(input_source), required, optional, section)
    elif isinstance(input_source, ForeignFrame):
        source = Source(label, convert_frame(input_source, label).lazy(), required, optional)
    else:
        expected = "a polars frame or a path, or else a pandas frame or an Arrow table"
        raise InputError(f"{label}: must be {expected}, not {type(input_source).__name__}")
    source.decimal = section.decimal
    return source


def _open_path(path: Path, required: Spellings, optional: Spellings, section: FileSection) -> Source:
    if not path.exists():
        raise InputError(f"{path}: there is no such file. Paths in a config are relative to the config")
    suffix = "" if section.format == "csv" else path.suffix.lower()
    if path.is_dir():
        return PartitionedSource(path, required, optional)
    if section.format == "parquet" or suffix in PARQUET_SUFFIXES:
        source = Source(str(path), pl.scan_parquet(path, glob=False), required, optional)
        source.files = [path]
        return source
    if suffix in _WORKBOOK_SUFFIXES:
        return open_workbook(path, section.sheet, required, optional)
    if suffix in _STATISTICAL_SUFFIXES:
        return StatisticalSource(path, section, required, optional)
    if section.encoding != "utf-8":
        return open_encoded_text(path, section.encoding, required, optional)
    return TextSource(str(path), path, required, optional)
