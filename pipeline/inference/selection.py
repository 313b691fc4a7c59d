"""Looks up the table, level and areas that an analyst names."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from geography import Level
from geography.arrays import Ints
from pipeline.errors import InputError, suggest_name
from pipeline.model import Design, Table


class TableSelection(NamedTuple):
    """The indices of some `areas` of a `level` at which `table` is published."""

    table: Table
    level: Level
    areas: Ints


def select_table(design: Design, name: str, level_name: str | None, codes: Sequence[str] | str) -> TableSelection:
    """Return the selection, or raise `InputError`. The defaults are the table's first level, and all areas by code."""
    if name not in (tables := {table.name: table for table in design.tables}):
        raise InputError(f"there is no table {name!r}. {suggest_name(name, tables)}")
    return select_areas(design, tables[name], level_name, codes)


def select_areas(design: Design, table: Table, level_name: str | None, codes: Sequence[str] | str) -> TableSelection:
    """Return the selection in `table`, which `design` need not declare. The defaults are those of `select_table`."""
    if (level := design.get_level(level_name) if level_name else table.levels[0]) not in table.levels:
        names = ", ".join(other.name for other in table.levels)
        raise InputError(f"the table {table.name} is not published by {level.name}. Use one of {names}")
    if not (codes := [codes] if isinstance(codes, str) else list(dict.fromkeys(codes))):
        return TableSelection(table, level, level.code_order)
    indices = {code: index for index, code in enumerate(level.codes)}
    if unknown := [code for code in codes if code not in indices]:
        raise InputError(f"areas: there is no {level.name} {unknown[0]!r}. Use the codes of the release's geography")
    return TableSelection(table, level, np.array([indices[code] for code in codes]))
