"""What the structural zeros imply for tables that are too coarse to show them in full."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from geography import Histogram, Level
from geography.arrays import Bools, Floats, combine_labels, iterate_slices
from geography.lazy_histogram import LazyHistogram
from pipeline.errors import VerificationError
from pipeline.model import PERSONS, Design, Query, Table
from pipeline.model.excluded_cells import find_excluded_cells
from pipeline.model.invariant import StructuralZero
from pipeline.verification.additivity import Marginals

_CHUNK_AREAS = 1 << 13


def check_zero_bounds(design: Design, tables: Sequence[Marginals[LazyHistogram]]) -> None:
    """Raise `VerificationError` if `tables`, which count one set of records, together contradict a structural zero.

    No person meets all k conditions of a zero, so the k counts of the persons who meet each sum to at most k - 1 times
    the population (the Fréchet bound). For example, an area has no more householders than persons aged 15 or over.
    """
    tables = [table for table in tables if table.universe == PERSONS]
    total = design.schema.parse_query("total")
    for level in dict.fromkeys(level for table in tables for level in table.by_level):
        sources = [table for table in tables if table.has_level(level)]
        zeros = [
            zero for zero in design.zeros if not any(table.query.is_refinement_of(zero.query) for table in sources)
        ]
        if zeros and any(table.query.is_refinement_of(total) for table in sources):
            _check_level_bounds(level, sources, zeros, total)


def _check_level_bounds(
    level: Level, tables: Sequence[Marginals[LazyHistogram]], zeros: Sequence[StructuralZero], total: Query
) -> None:
    conditions, zero_of_condition = [total], [-1]
    for index, zero in enumerate(zeros):
        for attribute in zero.query.filtered_attributes:
            conditions.append(zero.query.keep_attributes({attribute}))
            zero_of_condition.append(index)
    coefficients = np.equal.outer(zero_of_condition, np.arange(len(zeros))).astype(float)  # [condition, zero]
    coefficients[0] = 1 - coefficients.sum(axis=0)
    classified = [_classify_cells(table, conditions, level) for table in tables]
    for areas in iterate_slices(len(level), _CHUNK_AREAS):
        span = areas.start, min(areas.stop, len(level))
        # Each table gives a lower bound on the count of each condition. One without filters gives the population.
        lower_bounds = np.maximum.reduce([sums.slice_areas(*span).to_dense() @ within for sums, within in classified])
        if len(violations := np.argwhere(lower_bounds @ coefficients > 0)):
            area, index = violations[0]
            location = f"{level.name} {level.codes[int(areas.start + area)]}"
            raise VerificationError(f"at {location}, the tables together violate the invariant: {zeros[index].name}")


def _classify_cells(
    table: Marginals[LazyHistogram], conditions: Sequence[Query], level: Level
) -> tuple[LazyHistogram, Floats]:
    """Return the sums at `level` of the cells that are within the same `conditions`, and a mask [class, condition]."""
    is_within = np.column_stack([table.query.mask_cells_within(condition) for condition in conditions])
    labels = combine_labels([column.astype(np.int64) for column in is_within.T])
    _, first_cells, classes = np.unique(labels, return_index=True, return_inverse=True)
    by_level = {source: sums.project_cells(classes, len(first_cells)) for source, sums in table.by_level.items()}
    return replace(table, by_level=by_level).get_sums(level, table.query), is_within[first_cells].astype(float)


def mask_possible_cells(design: Design, table: Table) -> Bools:
    """Return whether each cell of `table`, margins included, has a part outside the structural zeros."""
    is_possible = find_excluded_cells(table.query, design, jointly=True) < 0
    result: Bools = table.add_margins(Histogram.from_dense(is_possible[None])).to_dense()[0] > 0
    return result
