"""Construction of a hierarchy from a table of areas with one column per level."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from geography.arrays import Bools, Ints
from geography.hierarchy import ROOT, Hierarchy, Level, group_leaves


class GeographyError(ValueError):
    """The table of areas is not a tree. `rows` are the indices of two rows that conflict in `column`."""

    def __init__(self, message: str, column: str, rows: Sequence[int]) -> None:
        super().__init__(message)
        self.column = column
        self.rows = sorted(int(row) for row in rows)


def build_hierarchy(areas: pl.DataFrame, spine: Sequence[str], off_spine: Sequence[str] = ()) -> tuple[Hierarchy, Ints]:
    """Return the hierarchy, which does not depend on the row order, and the leaf index of each row of `areas`.

    `spine` names the text columns of the levels, coarsest first. A null in an `off_spine` column means "in no area".
    """
    order = np.arange(len(areas))
    if not all(areas[name].is_sorted() for name in spine):
        order = areas.select(pl.arg_sort_by(spine, maintain_order=True)).to_series().to_numpy()
        areas = areas[order]
    is_first_row = np.zeros(len(areas), bool)
    is_first_row[0] = True
    first_rows = [np.flatnonzero(is_first_row)]
    for parent, name in zip([ROOT, *spine], spine, strict=False):
        is_first_row |= _find_changes(areas[name])
        first_rows.append(np.flatnonzero(is_first_row))
        codes = areas[name].gather(first_rows[-1])
        if not codes.is_sorted() or not _find_changes(codes).all():
            _validate_unique_parents(codes, order[first_rows[-1]], name, parent)

    leaf_of_sorted = np.cumsum(is_first_row) - 1
    leaves = np.arange(len(first_rows[-1]))
    levels: list[Level] = []
    for name, rows in zip([ROOT, *spine], first_rows, strict=True):
        codes = areas[name].gather(rows) if levels else pl.Series([ROOT])
        levels.append(Level(name, codes, np.append(leaf_of_sorted[rows], len(leaves)), leaves, len(leaves)))

    off_spine_levels = []
    for name in off_spine:
        split_rows = np.flatnonzero(_find_changes(areas[name]) & ~is_first_row)
        if len(split_rows):
            leaf = areas[spine[-1]][int(split_rows[0])]
            message = f"{spine[-1]} {leaf!r} lies in two areas of {name}; an off-spine area must not split a leaf"
            raise GeographyError(message, name, order[split_rows[0] - 1 : split_rows[0] + 1].tolist())
        column = areas[name].gather(first_rows[-1])
        area_of_leaf = column.rank("dense").fill_null(0).to_numpy().astype(np.int64) - 1
        off_spine_levels.append(group_leaves(name, column.drop_nulls().unique().sort(), area_of_leaf))

    leaf_of_row = np.empty(len(areas), np.int64)
    leaf_of_row[order] = leaf_of_sorted
    return Hierarchy(tuple(levels), tuple(off_spine_levels)), leaf_of_row


def _find_changes(column: pl.Series) -> Bools:
    """Return whether each value differs from the previous one. The first does."""
    changes = column.ne_missing(column.shift(1)).to_numpy(writable=True)
    changes[0] = True
    return changes


def _validate_unique_parents(codes: pl.Series, rows: Ints, name: str, parent: str) -> None:
    duplicates = codes.filter(codes.is_duplicated())
    if len(duplicates):
        message = f"{name} {duplicates[0]!r} has two parents at level {parent}. Correct one row"
        raise GeographyError(message, name, rows[(codes == duplicates[0]).to_numpy()][:2].tolist())
