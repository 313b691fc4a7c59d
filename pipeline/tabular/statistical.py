"""Reads the files of Stata, SPSS and SAS, with their value labels and user-missing values."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, override

import polars as pl
import pyreadstat

from pipeline.config.sections import FileSection
from pipeline.errors import InputError, suggest_name
from pipeline.tabular.source import ROW, RowBatch, Source, Spellings, find_header_indices

_CHUNK_ROWS = 500_000  # pyreadstat creates one Python object for each cell
_MAX_EXACT_INTEGER = 2**53
_READ_FUNCTIONS: dict[str, Any] = {
    ".dta": pyreadstat.read_dta,
    ".sav": pyreadstat.read_sav,
    ".zsav": pyreadstat.read_sav,
    ".por": pyreadstat.read_por,
    ".sas7bdat": pyreadstat.read_sas7bdat,
    ".xpt": pyreadstat.read_xport,
}


class StatisticalSource(Source):
    """Every cell is text. An integer has no `.0`, and an extended missing value is spelled `.a` or `.A`."""

    def __init__(self, path: Path, section: FileSection, required: Spellings, optional: Spellings) -> None:
        self.label, self._path = str(path), path
        suffix = path.suffix.lower()
        self._read_function = _READ_FUNCTIONS[suffix]
        self._options: dict[str, Any] = {"output_format": "dict"}
        if suffix not in (".por", ".xpt"):
            self._options["user_missing"] = True
        if suffix != ".por" and section.encoding != "utf-8":
            self._options["encoding"] = section.encoding
        metadata = self._read_file(metadataonly=True)[1]
        names = metadata.column_names
        self._select_columns(names, names, required, optional)
        self._storage_types = metadata.readstat_variable_types
        self._missing_ranges = metadata.missing_ranges
        self._labels = {
            name: dict(zip(self._format_values(name, list(labels)), labels.values(), strict=True))
            for name, labels in metadata.variable_value_labels.items()
        }
        self._uses_labels = {}
        for name, uses_labels in section.value_labels.items():
            if not (indices := find_header_indices(names, [name])) or names[indices[0]] not in self._labels:
                remedy = suggest_name(name, self._labels)
                raise InputError(f"{path}: value_labels: no column {name!r} has labels. {remedy}")
            self._uses_labels[names[indices[0]]] = uses_labels

    @override
    def get_value_labels(self, column: str) -> dict[str, str]:
        """Return the label of each code of `column`, unless the config's `value_labels` selects one of the two."""
        name = self.columns[column]
        return {} if name in self._uses_labels else self._labels.get(name, {})

    @override
    def find_numeric_cells(self, batch: RowBatch, column: str) -> pl.Series:
        name = self.columns[column]
        return pl.repeat(self._is_numeric(name) and not self._uses_labels.get(name), len(batch), eager=True)

    @override
    def find_user_missing_cells(self, batch: RowBatch, column: str) -> pl.Series:
        name, cells = self.columns[column], batch[column]
        is_numeric = self._is_numeric(name)
        is_missing = cells.str.contains(r"^\.[A-Za-z_]$") & is_numeric
        values = cells.cast(pl.Float64, strict=False) if is_numeric else cells
        for bounds in self._missing_ranges.get(name, ()):
            is_missing |= (values >= bounds["lo"]) & (values <= bounds["hi"])
        return is_missing.fill_null(False)

    @override
    def _scan_rows(self) -> pl.LazyFrame:
        names, chunks = self._get_retained_columns(), list[pl.DataFrame]()
        while not chunks or len(chunks[-1]) == _CHUNK_ROWS:
            columns = self._read_file(usecols=names, row_offset=len(chunks) * _CHUNK_ROWS, row_limit=_CHUNK_ROWS)[0]
            chunks.append(pl.DataFrame({name: self._format_values(name, columns[name]) for name in names}))
        labelled = (pl.col(name).replace(self._labels[name]) for name in names if self._uses_labels.get(name))
        return pl.concat(chunks).lazy().with_columns(labelled).with_row_index(ROW)

    def _read_file(self, **options: Any) -> Any:
        try:
            return self._read_function(self._path, **self._options, **options)
        except pyreadstat.ReadstatError, pyreadstat.PyreadstatError, UnicodeError, OSError:
            cause = f"is damaged, is not a {self._path.suffix} file, or has another encoding than it declares"
            remedy = 'Export it again, or name the encoding in the config, as in encoding = "cp1252"'
            raise InputError(f"{self.label}: {cause}. {remedy}") from None

    def _is_numeric(self, name: str) -> bool:
        return bool(self._storage_types[name] != "string")

    def _format_values(self, name: str, values: Sequence[object]) -> pl.Series:
        if not self._is_numeric(name):
            return pl.Series(values, dtype=pl.String)
        numbers = pl.Series([value if isinstance(value, int | float) else None for value in values], dtype=pl.Float64)
        # A 32-bit 0.7 is below 0.7 once it is widened to 64 bits.
        text = numbers.cast(pl.Float32 if self._storage_types[name] == "float" else pl.Float64).cast(pl.String)
        is_integer = (numbers == numbers.round()) & (numbers.abs() <= _MAX_EXACT_INTEGER)
        text = numbers.cast(pl.Int64, strict=False).cast(pl.String).zip_with(is_integer.fill_null(False), text)
        # A non-numeric value is the letter of an extended missing value, or a date.
        indices = [index for index in numbers.is_null().arg_true() if values[index] is not None]
        others = [f".{values[index]}" if isinstance(values[index], str) else str(values[index]) for index in indices]
        return text.scatter(indices, others) if indices else text
