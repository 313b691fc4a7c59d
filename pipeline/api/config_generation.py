"""`init --from`: a config drafted from a user's file, which does not run until its lists are marked as checked."""

import os
import re
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import polars as pl

from pipeline.api.templates import render_template
from pipeline.config.codes import ERROR_VALUE, TOTAL_CODE, normalize_codes, strip_cells
from pipeline.config.sections import AttributeSection, FileSection
from pipeline.errors import InputError
from pipeline.model.schema import RESERVED
from pipeline.readers.records import WEIGHT_NAME
from pipeline.runtime.paths import StrPath
from pipeline.storage.atomic_files import create_files_atomically
from pipeline.tabular.files import open_source
from pipeline.tabular.parsing import TOTAL_ROW_MESSAGE

_AREA = re.compile(
    r"(^|[^a-z])(state|province|region|county|district|municipality|commune|ward|parish|town|city|village|tract|block|"
    r"puma|area|geo|geoid|geocode|postcode|zip|nuts|lau|canton|oa|lsoa|msoa|"
    r"bundesland|kanton|gemeinde|(land)?kreis|bezirk|région|regione|d[eé]partement|provinci[ae]|municipio|comune|"
    r"kommune?|gemeente)([^a-z]|$)"
)
_COUNT = re.compile(
    r"count|n|freq|frequency|persons|people|population|obs_value|anzahl|nombre|effectif|aantal|antal|personas"
)
_AGE = re.compile(r"(^|[^a-z])(age|agep|alter|edad)([^a-z]|$)")
_MAX_CATEGORIES, _MAX_CELLS = 64, 5000
_MAX_AGE = 125  # a higher value is a special code, such as one for "unknown"


def draft(
    source: StrPath,
    folder: StrPath,
    *,
    levels: Sequence[str] = (),
    count: str | None = None,
    encoding: str = "utf-8",
    sheet: str | None = None,
) -> Path:
    """Draft a config from a confidential file, and return its path. It runs once its lists are marked as checked.

    Args:
        source: The file of records or counts.
        folder: The output directory, for config.toml and areas.csv.
        levels: The columns of area codes, coarsest first. By default they are inferred from the column names.
        count: The column with the number of persons in each row. By default it is inferred too.
        encoding: The encoding of `source`.
        sheet: The sheet to read, if `source` is a workbook.
    """
    file = FileSection.from_mapping({"encoding": encoding, "sheet": sheet})
    rows, omitted, aliases = _read_input(Path(source), [*levels, *filter(None, [count])], file)
    levels = [aliases[name] for name in levels] or _infer_levels(rows)
    count = aliases.get(count or "") or next((name for name in rows.columns if _COUNT.fullmatch(name.casefold())), None)
    attributes, cell_count = list[dict[str, Any]](), 1
    weight = next((name for name in rows.columns if name != count and WEIGHT_NAME.fullmatch(name)), None)
    for column in rows.drop(*levels, *filter(None, [count, weight])):
        result = _infer_attribute(column, [attribute["name"] for attribute in attributes])
        if isinstance(result, str):
            omitted[column.name] = result
        elif cell_count * (size := len(result["codes"] or result["bins"])) > _MAX_CELLS:
            omitted[column.name] = f"it would make over {_MAX_CELLS:,} cells"
        else:
            attributes.append(result)
            cell_count *= size
    variables = {
        "path": os.path.relpath(Path(source).resolve(), Path(folder).resolve()),
        "file": file.model_dump(exclude_defaults=True),
        **{"count": count, "weight": weight, "levels": levels, "attributes": attributes, "omitted": omitted},
        "unique_within_parent": not all(_is_nested(rows, child, parent) for parent, child in pairwise(levels)),
        "crossing_columns": [name for name in rows.columns if _is_crossing_area(rows, name, levels)],
    }
    with create_files_atomically(Path(folder), ["areas.csv", "config.toml"]) as staging_directory:
        rows.select(pl.selectors.by_name(levels)).unique().sort(pl.all()).write_csv(staging_directory / "areas.csv")
        (staging_directory / "config.toml").write_text(render_template("draft.toml", variables), encoding="utf-8")
        for path in staging_directory.iterdir():
            path.chmod(0o600)
    return Path(folder, "config.toml")


def _read_input(path: Path, names: list[str], file: FileSection) -> tuple[pl.DataFrame, dict[str, str], dict[str, str]]:
    """Return the columns as strings, the reason for each omitted column, and the file's spelling of `names`."""
    try:
        source = open_source(path, "", {name: [name] for name in names}, {}, file)
        source.keeps_all_columns = True
        batch = source.read_all()
    except InputError as error:
        raise InputError(f"{error}. (For a draft, --encoding and --sheet stand for those keys)") from None
    columns, omitted, headings = {}, {}, [name.strip().casefold() for name in source.header.values()]
    if all(re.fullmatch(r"[-+.,\d]*( ?\(column \d+\))?", heading) for heading in headings):
        raise InputError(f"{path}: has no header: its first line has only numbers. Give it one line of column names")
    for (internal_name, heading), normalised in zip(source.header.items(), headings, strict=True):
        cells = batch.frame.to_series(batch.frame.get_column_index(internal_name))
        is_unnamed = (
            re.search(r"\(column \d+\)$|^\^.*\$$|^\*?$", normalised)
            or sum(other.startswith(f"{normalised} (column ") or other == normalised for other in headings) > 1
        )
        if is_unnamed or cells.dtype.is_nested() or cells.dtype in (pl.Binary, pl.Object, pl.Duration):
            omitted[heading] = "it has no valid, unique name, or holds neither codes nor numbers"
            continue
        columns[heading.strip()] = cells = strip_cells(cells)
        if (cells == heading.strip()).any():  # the header may be a confidential record, so the error omits it
            raise InputError(f"{path}: has no header, or repeats it further down. Give it one line of names")
        if len(total_rows := cells.str.contains(TOTAL_CODE).arg_true()):
            raise batch.create_error(total_rows, None, TOTAL_ROW_MESSAGE)
        if cells.str.contains(ERROR_VALUE).any() and heading.strip() not in source.headings.values():
            del columns[heading.strip()]
            omitted[heading] = "it has error values of a spreadsheet formula"
    if not len(batch):
        raise InputError(f"{path}: has no rows to draft a config from")
    return pl.DataFrame(columns), omitted, source.headings


def _infer_levels(rows: pl.DataFrame) -> list[str]:
    """Return the finest column that is named like an area and those that it nests in, coarsest first."""
    candidates = [name for name in rows.columns if _AREA.search(name.casefold())]
    levels: list[str] = []
    for name in sorted(candidates, key=lambda name: -rows[name].n_unique()):
        if not levels or _is_nested(rows, levels[0], name):
            levels.insert(0, name)
    if not levels:
        raise InputError(
            "no column is named like an area. Name them, coarsest first, with --level NAME for each. "
            "If the first line is a record, add a header above it"
        )
    return levels


def _is_nested(rows: pl.DataFrame, child: str, parent: str) -> bool:
    return child == parent or rows.select(child, parent).n_unique() == rows[child].n_unique()


def _is_crossing_area(rows: pl.DataFrame, name: str, levels: Sequence[str]) -> bool:
    """Return whether the column `name` may be a parent in which the codes of the finest level restart."""
    return name not in levels and bool(_AREA.search(name.casefold())) and not _is_nested(rows, levels[-1], name)


def _infer_attribute(column: pl.Series, used_names: Sequence[str]) -> dict[str, Any] | str:
    """Return the template variables of an attribute for `column`, or the reason why it cannot be one."""
    name = re.sub(r'[\s*^./\\:?"<>|]+', "_", column.name).strip("_") or "column"
    while name.casefold() in (other.casefold() for other in (*RESERVED, *used_names)):
        name += "_code"
    codes, attribute = column.unique(), {"name": name, "column": column.name, "bins": [], "codes": []}
    numbers = codes.str.replace(",", ".").cast(float, strict=False)
    if (codes == "").all():
        return "it is empty"
    is_numeric = (numbers.is_not_null() | (codes == "")).all()
    if _AGE.search(column.name.casefold()) and is_numeric and len(codes) > 25 and (numbers >= 0).all():
        bins, special = list(range(0, 90, 5)), codes.filter((numbers > _MAX_AGE) | (codes == "")).sort().to_list()
        values = [*AttributeSection.from_mapping({"bins": bins}).values, *special] if special else []
        return attribute | {"bins": bins, "codes": values}
    if len(codes) > _MAX_CATEGORIES:
        remedy = "; give it bins, or name it as count if it is the number of persons in a row" if is_numeric else ""
        return f"it has over {_MAX_CATEGORIES} values{remedy}"
    ordered = pl.DataFrame({"code": codes, "number": numbers}).sort("number", "code", nulls_last=True)["code"]
    return attribute | {"codes": ordered.filter(normalize_codes(ordered).is_first_distinct()).to_list()}
