"""The true counts that every metric compares with the published counts."""

import numpy as np

from geography import Histogram, Level
from geography.arrays import Bools, Floats
from pipeline.model import NULL, Design, Query, Table
from pipeline.model.counts import create_aggregators
from pipeline.model.records import ATTRIBUTE, COUNT, WEIGHT, WEIGHT_UNITS, Records

HistogramPair = tuple[Histogram, Histogram]  # true and published counts


class GroundTruth:
    """Aggregates the confidential records. Weighted counts are rounded to integers, as they are for publication."""

    def __init__(self, design: Design, records: Records) -> None:
        self.records, self._is_weighted = records, WEIGHT in records.arrays
        self._aggregators = create_aggregators(design, records, self._is_weighted)
        self._leaf_counts: dict[tuple[Query, str, str], Histogram] = {}  # of the last two queries, as in a ratio

    def compute_table_counts(self, table: Table) -> dict[Level, Histogram]:
        """Return the true cells of `table`, margins included, at each of its levels."""
        sums = self._aggregators[table.universe].iterate_table_levels(table)
        return dict(zip(table.levels, map(self._round_counts, sums), strict=True))

    def compute_counts(self, query: Query, level: Level, universe: str = "persons") -> Histogram:
        """Return the true counts of `query` in each area of `level`."""
        if (key := (query, level.base, universe)) not in self._leaf_counts:
            leaf_counts = self._aggregators[universe].get_leaf_counts(query, level.base)
            self._leaf_counts = dict([*list(self._leaf_counts.items())[-1:], (key, leaf_counts)])
        return self._round_counts(self._leaf_counts[key].aggregate_leaves(level))

    def _round_counts(self, sums: Histogram) -> Histogram:
        return sums.with_counts((sums.counts + WEIGHT_UNITS // 2) // WEIGHT_UNITS) if self._is_weighted else sums


def fill_nulls(counts: Histogram) -> Histogram:
    """Return `counts` with every null replaced by 0."""
    return counts.with_counts(np.where(counts.counts == NULL, 0, counts.counts))


def has_null(counts: Histogram) -> Bools:
    """Return, for each area, whether any of its cells is null."""
    return np.bincount(counts.areas[counts.counts == NULL], minlength=len(counts)) > 0


def convert_to_vectors(counts: HistogramPair) -> tuple[Floats, Floats]:
    """Return the true and the published count of each area, for a query of one cell, with NaN for a null."""
    true, published = (histogram.to_dense()[:, 0] for histogram in counts)
    return true.astype(float), np.where(published == NULL, np.nan, published)


def convert_to_records(design: Design, detailed_counts: Histogram) -> Records:
    """Return one counted record, without an area, for each nonzero cell of the detailed query."""
    shape = [1 if attribute.is_of_household else len(attribute.values) for attribute in design.schema.attributes]
    indices = np.unravel_index(detailed_counts.cells, shape) if shape else ()
    columns = {ATTRIBUTE + name: codes for name, codes in zip(design.sections.attributes, indices, strict=True)}
    return Records(columns | {COUNT: detailed_counts.counts})
