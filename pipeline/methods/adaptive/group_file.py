"""Reads a list of code sets from a file with one row for each code, or range of codes, of a set."""

from collections.abc import Mapping
from pathlib import Path

import polars as pl

from pipeline.config.codes import describe_spelling_variants, find_spelling_variants, strip_cells
from pipeline.errors import InputError
from pipeline.methods.adaptive.groups import CodeColumns, select_code_list
from pipeline.methods.adaptive.settings import ALONE, ANY, CodeSetSettings, GroupListSettings
from pipeline.tabular import parsing
from pipeline.tabular.files import open_source
from pipeline.tabular.source import RowBatch

MAX_ROWS = 500_000
_MATCHES = {"": None, ALONE: [ALONE], ANY: [ANY], "both": [ALONE, ANY]}


def read_code_sets(
    settings: GroupListSettings, directory: Path, code_lists: Mapping[str, CodeColumns]
) -> dict[str, CodeSetSettings]:
    """Return the sets in the file of `settings`, whose columns are group and code, and perhaps code_list and match."""
    assert settings.path
    required, optional = ({name: [name] for name in names} for names in (("group", "code"), ("code_list", "match")))
    rows = open_source(directory / settings.path.expanduser(), "", required, optional, settings).read_all(MAX_ROWS)
    if not 0 < len(rows) <= MAX_ROWS:
        raise InputError(f"{rows.source.label}: must have from 1 to {MAX_ROWS:,} rows, one for each code of a group")
    names, codes = _read_required_cells(rows, "group"), _read_required_cells(rows, "code")
    if not settings.distinct_spellings and (variants := find_spelling_variants(names)):
        raise rows.create_error((names == variants[1]).arg_true(), "group", describe_spelling_variants(*variants))
    list_names, matches = (strip_cells(rows[key]) if key in rows else pl.Series([""] * len(rows)) for key in optional)
    list_indices = parsing.CodeList(pl.Series(list(code_lists))).find_indices(list_names)
    code_indices = {
        name: parsing.CodeList(pl.Series(item.values)).find_indices(codes) for name, item in code_lists.items()
    }
    sets: dict[str, tuple[str, str, list[str]]] = {}
    for index, (name, code, match) in enumerate(zip(names, codes, matches.str.to_lowercase(), strict=True)):
        column = "code_list"
        try:
            list_name = list(code_lists)[list_indices[index]] if list_indices[index] >= 0 else list_names[index]
            code_list, column = select_code_list(list_name, code_lists), "code"
            code_index = code_indices[code_list.name][index]
            indices = code_list.expand_codes([code]) if code_index < 0 else [code_index]
        except InputError as error:
            raise rows.create_error(index, column, str(error)) from None
        if match not in _MATCHES:
            raise rows.create_error(index, "match", f"{match!r} is not a match. Write alone, any or both, or nothing")
        entry = sets.setdefault(name, (code_list.name, match, []))
        if entry[:2] != (code_list.name, match):
            cause = f"the group {name!r} has another code_list or match in an earlier row"
            raise rows.create_error(index, None, f"{cause}. Give all of its rows the same")
        entry[2].extend(code_list.values[code_index] for code_index in indices)
    return {
        name: CodeSetSettings.from_mapping({"codes": set_codes, "code_list": list_name, "match": _MATCHES[match]})
        for name, (list_name, match, set_codes) in sets.items()
    }


def _read_required_cells(rows: RowBatch, column: str) -> pl.Series:
    cells = strip_cells(rows[column])
    parsing.validate_no_error_values(rows, column, cells)
    if len(invalid := cells.str.contains(r"\p{Cc}").arg_true()):
        raise rows.create_error(invalid, column, f"{cells[invalid[0]]!r} has a control character. Remove it")
    if len(empty := (cells == "").arg_true()):
        raise rows.create_error(empty, column, parsing.describe_invalid_code("", ""))
    return cells
