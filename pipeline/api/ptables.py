"""Perturbation tables outside a release: design or write one, and apply one to tabulated counts."""

from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from pipeline.errors import InputError, suggest_name
from pipeline.methods.cellkey.design import NoiseDesign
from pipeline.methods.cellkey.files import FORMATS, format_ptable
from pipeline.methods.cellkey.ptable import PerturbationTable
from pipeline.methods.cellkey.record_keys import read_record_keys
from pipeline.readers.records import MAX_RECORDED_PERSONS
from pipeline.runtime.paths import StrPath
from pipeline.runtime.writes import reject_unusable_path, translate_write_errors
from pipeline.tabular.files import open_source
from pipeline.tabular.parsing import read_integers
from pipeline.tabular.source import InputSource


def design_ptable(**settings: Any) -> PerturbationTable:
    """Design a perturbation table from the settings of a cellkey step.

    The settings are `max_noise`, `variance`, `forbid_up_to`, `stay`, `monotone` and `exact_variance`.
    """
    return NoiseDesign.from_mapping(settings).build_table()


def write_ptable(table: PerturbationTable, path: StrPath, format: str = "argus", *, keys: int = 256) -> None:
    """Write `table` to a new file that only its owner can read.

    `format` is "argus", "ptable" or "ons". The last has `keys` integer cell keys, so its probabilities are rounded
    to multiples of 1 / `keys`.
    """
    if format not in FORMATS:
        raise InputError(f"there is no format {format!r}. {suggest_name(format, FORMATS)}")
    if not 2 <= keys <= 2**16:
        raise InputError(f"keys must be from 2 to 65,536, not {keys}")
    text = format_ptable(table, format, keys)
    with reject_unusable_path(f"{path}: cannot be created", "Choose another name"):
        Path(path).touch(0o600, exist_ok=False)
    try:
        with translate_write_errors(Path(path)):
            Path(path).write_text(text)
    except OSError:
        Path(path).unlink()
        raise


def perturb(
    cells: InputSource, table: PerturbationTable, *, count: str = "count", key: str = "cell_key", threshold: int = 0
) -> pl.DataFrame:
    """Return `cells` with the column `count` perturbed and null below `threshold`, and without the column `key`."""
    source = open_source(cells, "the frame", {"count": [count], "key": [key]}, {})
    source.keeps_all_columns = True
    rows = source.read_all()
    counts = read_integers(rows, "count", MAX_RECORDED_PERSONS)
    keyed = rows.with_columns({"key": rows["key"].cast(pl.String).set(pl.Series(counts == 0), "0")})
    result = pl.Series(table.perturb_counts(np.array(counts), np.array(read_record_keys(table, keyed, "key"))))
    perturbed = rows.with_columns({"count": result.set(result < threshold, None)}).to_input_frame()
    key_heading = source.header[source.columns["key"]]
    return perturbed.select(column for column in perturbed.iter_columns() if column.name != key_heading)
