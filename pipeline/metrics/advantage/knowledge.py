"""What the attacker knows: the release, and the record of every other resident of each target's area."""

from dataclasses import dataclass

import numpy as np

from geography import Histogram
from geography.arrays import Bools, Ints, mix_bits
from pipeline.metrics.advantage.targets import Targets
from pipeline.model import Query, Table
from pipeline.model.measurements import PublishedMeasurements
from pipeline.model.records import COUNT, Records
from pipeline.release.published import PublishedTables
from pipeline.steps.noise_model import NoiseModel

_SIGNATURE_SHIFT = 31  # leaves 33 bits, so that a sum over 2**30 persons fits in an int64


@dataclass(frozen=True, eq=False)
class ObservedRelease:
    """The published `tables`, any published `measurements`, and any `noise_model` that the table step declares.

    Attributes:
        has_record_steps: Whether records were changed before the table step, so that `noise_model` is approximate.
    """

    tables: PublishedTables
    noise_model: NoiseModel | None
    measurements: PublishedMeasurements | None
    has_record_steps: bool


@dataclass(frozen=True, eq=False)
class Partition:
    """Disjoint cells of one table: those in the layer `layers[axis]` of `Table.get_layers` on each axis."""

    table: Table
    layers: tuple[int, ...]

    def get_cells(self, records: Records) -> Ints:
        """Return each record's cell index in the table, or -1 if no cell of the partition contains it."""
        inner = records.get_cells(self.table.query)
        if not self.table.margins:
            return inner
        return np.where(inner >= 0, self.table.locate_cells(np.maximum(inner, 0), self.layers), -1)


class Neighbours:
    """Counts the other residents of each target's area. No result depends on the target's own record.

    Args:
        targets: The targets, whose rows index `records`.
        records: All person records.
        is_absent: Whether each target is left out of the data.

    Attributes:
        residents: The records of the targets' areas, with a count of 0 for an absent target.
    """

    def __init__(self, targets: Targets, records: Records, is_absent: Bools) -> None:
        self.targets, areas = targets, records.get_areas(targets.level)
        rows = np.flatnonzero(np.isin(areas, targets.areas))
        counts = records.counts[rows].astype(np.int64)
        self._own_rows = np.searchsorted(rows, targets.rows)
        counts[self._own_rows[is_absent]] = 0
        self.residents = Records({name: array[rows] for name, array in records.arrays.items()} | {COUNT: counts})
        self._areas = areas[rows]

    def sum_by_cell(self, cells: Ints, width: int, weights: Ints | int = 1) -> Histogram:
        """Return the histogram [target, cell] of `weights` times the counts. `cells` follows `residents`."""
        values, target_count = self.residents.counts * weights * (cells >= 0), len(self.targets)
        keys = self._areas * width + np.maximum(cells, 0)
        sums = Histogram.from_keys(keys, values, len(self.targets.level), width).take_areas(self.targets.areas)
        own_keys = np.arange(target_count) * width + np.maximum(cells[self._own_rows], 0)
        return sums.subtract_counts(Histogram.from_keys(own_keys, values[self._own_rows], target_count, width))

    def count_in_query(self, query: Query) -> tuple[Ints, Ints]:
        """Return each candidate's cell of `query`, or -1, and the number of its target's neighbours in that cell."""
        cells = self.targets.candidates.get_cells(query)
        counts = self.sum_by_cell(self.residents.get_cells(query), query.size)
        return cells, counts.look_up_counts(self.targets.owners, cells)

    def hash_residents(self) -> Ints:
        """Return a weight for each of `residents`, such that distinct sets of them have distinct sums."""
        return (mix_bits(np.arange(1, len(self.residents) + 1)) >> _SIGNATURE_SHIFT).astype(np.int64)
