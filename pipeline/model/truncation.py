"""The truncated join: a table of persons by household attributes counts at most `max_members` of each household."""

import numpy as np

from geography.arrays import Ints
from pipeline.model.counts import Aggregator, Counts
from pipeline.model.design import Design
from pipeline.model.records import HOUSEHOLD, Records
from pipeline.model.table import Table


def truncate_households(design: Design, records: Records, table: Table) -> Ints:
    """Return how many persons of each record `table` counts: at most `table.max_members` in each household.

    Only persons who pass the table's filter compete. They are kept in the order of a hash of their finest area and
    their own attributes, so the cells that are counted do not depend on row order, and the same category is not dropped
    in every area.
    """
    cells, households = records.get_cells(table.query), records.arrays[HOUSEHOLD]
    counts = records.counts * (cells >= 0)
    is_oversized = np.bincount(households, counts) > table.max_members
    rows = np.flatnonzero(is_oversized[households] & (cells >= 0))
    subset = Records({name: array[rows] for name, array in records.arrays.items()})
    person_categories = [subset.categories[axis.attribute] for axis in design.schema.detailed.axes]
    rows = rows[
        np.lexsort((cells[rows], subset.hash_rows([subset.get_leaves(), *person_categories]), households[rows]))
    ]
    offsets = np.cumsum(counts[rows], dtype=np.int64) - counts[rows]
    is_first = np.diff(households[rows], prepend=-1) != 0
    ranks = offsets - np.maximum.accumulate(offsets * is_first)
    counts[rows] = np.clip(table.max_members - ranks, 0, counts[rows])
    return counts


def aggregate_truncated(design: Design, records: Records, table: Table) -> Counts:
    """Return the true counts of the join `table` after truncation."""
    return Aggregator(design, records, truncate_households(design, records, table))
