"""TopDown for tables of persons by household attributes. It runs after persons and households, and agrees with both."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
import polars as pl

from geography import Histogram
from geography.arrays import Ints
from invariants.solver_limits import SolverLimitError
from pipeline.errors import InputError, VerificationError, prefix_errors
from pipeline.estimation.joins.fit import MeasuredJoin, estimate_join
from pipeline.estimation.joins.pooling import NoisyCounts, pool_descendants
from pipeline.methods.topdown.join_groups import JoinGroup, group_joins, list_measured_depths
from pipeline.methods.topdown.settings import HouseholdSettings, TopDownSettings
from pipeline.model import HOUSEHOLDS, PERSONS, Design, Table
from pipeline.model.counts import Counts
from pipeline.model.records import Records
from pipeline.model.truncation import aggregate_truncated
from pipeline.privacy.accountant import Accountant
from pipeline.privacy.keys import Key, Stream
from pipeline.privacy.mechanisms import Mechanism, Sensitivity
from pipeline.steps.joins import describe_joins
from pipeline.steps.protocols import PlanSection, ProtectedTables, StepContext
from pipeline.tabular.parquet import scan_partitions, write_partitions

_BYTES_PER_JOINT_CELL = 60

type JoinMeasurements = Mapping[tuple[Table, int], Ints]  # of shape [area, cell], by table and depth


@dataclass(frozen=True, eq=False)
class Joins:
    """The mechanisms by table and depth. Tables share `rho * joins_share` equally, and so do their levels."""

    design: Design
    groups: list[JoinGroup]
    mechanisms: dict[tuple[Table, int], Mechanism]

    @classmethod
    def from_settings(cls, design: Design, settings: TopDownSettings, accountant: Accountant) -> Self | None:
        """Charge `accountant` for the mechanisms, or return None if `design` has no join."""
        if not (tables := [table for table in design.tables if table.is_join]):
            if "joins_share" in settings.model_fields_set:
                raise InputError("joins_share: no table counts persons by a household attribute. Drop it")
            return None
        if settings.joins_share + (settings.households or HouseholdSettings()).share >= 1:
            raise InputError(
                "joins_share and households.share add up to 1 or more, which leaves persons no rho. Lower one"
            )
        groups, mechanisms = group_joins(design), dict[tuple[Table, int], Mechanism]()
        for table in tables:
            depths, sensitivity = (
                list_measured_depths(design, table),
                Sensitivity.from_counts(design.get_stability(table)),
            )
            cost = settings.guarantee.rho * settings.joins_share / len(tables) / len(depths)
            with prefix_errors(f"the table {table.name}"):
                mechanisms |= {(table, depth): accountant.create_mechanism(sensitivity, cost) for depth in depths}
        return cls(design, groups, mechanisms)

    @property
    def file_names(self) -> list[str]:
        """The paths of the published measurements, relative to public/."""
        return [self._get_file_name(*index) for index in self.mechanisms]

    @property
    def memory_bytes(self) -> int:
        """The approximate memory that the estimation of the largest group needs."""
        return _BYTES_PER_JOINT_CELL * max(group.joint.size * len(group.level) for group in self.groups)

    def describe_noise(self) -> list[PlanSection]:
        """Return the plan section with the rho and standard deviation of each table and level."""
        spine = self.design.hierarchy.spine
        return describe_joins((table, spine[depth], mechanism) for (table, depth), mechanism in self.mechanisms.items())

    def measure_tables(self, records: Records, key: Key) -> JoinMeasurements:
        """Return the noisy truncated counts of every cell in every area."""
        measurements = {}
        for table in (table for group in self.groups for table in group.tables):
            true_counts = aggregate_truncated(self.design, records, table)
            for depth in list_measured_depths(self.design, table):
                level = self.design.hierarchy.spine[depth]
                stream = Stream(key.derive_subkey("table", table.name, "level", level.name))
                true_values = true_counts.get_level_counts(table.query, level).to_dense()
                measurements[table, depth] = self.mechanisms[table, depth].add_noise(true_values, stream)
        return measurements

    def add_tables(
        self, protected: ProtectedTables, measurements: JoinMeasurements, context: StepContext, *, publishes: bool
    ) -> ProtectedTables:
        """Return `protected` with the joins, estimated from `measurements` and its own persons and households."""
        if publishes:
            self._write_files(context.public_directory, measurements)
        counts, histograms, pooled = dict[str, Counts](), protected.histograms, self.pool_levels(measurements)
        with context.progress.track_stage("Fitting joins", len(self.groups)) as advance:
            for group in self.groups:
                estimates = self._estimate_group(group, histograms, pooled, context.notes)
                counts |= {table.name: estimates for table in group.tables}
                advance(1)

        def get_counts(table: Table) -> Iterator[Histogram]:
            yield from counts[table.name].iterate_table_levels(table) if table.is_join else protected.counts(table)

        return replace(protected, counts=get_counts)

    def pool_levels(self, measurements: JoinMeasurements) -> dict[Table, list[NoisyCounts]]:
        """Return the result of `pool_descendants` for each table."""
        by_table: dict[Table, dict[int, NoisyCounts]] = {}
        for (table, depth), values in measurements.items():
            variances = np.full(len(values), float(self.mechanisms[table, depth].variance))
            by_table.setdefault(table, {})[depth] = NoisyCounts(values.T.astype(float, order="C"), variances)
        return {table: pool_descendants(self.design.hierarchy, by_depth) for table, by_depth in by_table.items()}

    def _estimate_group(
        self,
        group: JoinGroup,
        protected: Mapping[str, Counts],
        pooled: Mapping[Table, list[NoisyCounts]],
        notes: list[str],
    ) -> Counts:
        """Return the joint counts of `group`. Append to `notes` if a repair is not proven minimal."""

        def describe_area(area: int) -> str:
            names = ", ".join(table.name for table in group.tables)
            return f"the joins {names} in {group.level.name} {group.level.codes[area]}"

        tables = [MeasuredJoin(table.query.map_cells_from(group.joint), pooled[table]) for table in group.tables]
        margins = group.compute_margins(protected[PERSONS], protected[HOUSEHOLDS])
        try:
            estimates, suboptimal_areas = estimate_join(self.design.hierarchy, margins, tables)
        except SolverLimitError as error:
            raise SolverLimitError(f"{describe_area(error.area_index or 0)}: {error}") from None
        if suboptimal_areas:
            notes.append(
                f"{len(suboptimal_areas):,} area(s), first {describe_area(suboptimal_areas[0])}: CP-SAT kept the rules "
                "on members with a change that is near, but not proven, minimal"
            )
        return group.convert_to_counts(estimates)

    def _write_files(self, public_directory: Path, measurements: JoinMeasurements) -> None:
        """Write one file for each table and level, with a row for each area."""
        for index, values in measurements.items():
            rows = self._describe_rows(*index).with_columns(values=pl.Series(values.astype(np.int64)))
            write_partitions(public_directory / self._get_file_name(*index), [rows])

    def read_files(self, public_directory: Path) -> JoinMeasurements:
        """Read the published measurements, or raise `VerificationError` if they do not match the budget."""
        measurements = {}
        for table, depth in self.mechanisms:
            rows = scan_partitions(public_directory / (name := self._get_file_name(table, depth))).collect()
            values = rows["values"]
            is_complete = values.dtype == pl.Array(pl.Int64, table.query.size) and not values.explode().has_nulls()
            if not is_complete or not rows.drop("values").equals(self._describe_rows(table, depth)):
                raise VerificationError(f"{name} does not have the areas, cells and variance that the budget states")
            measurements[table, depth] = values.to_numpy()
        return measurements

    def _describe_rows(self, table: Table, depth: int) -> pl.DataFrame:
        codes = self.design.hierarchy.spine[depth].codes.to_frame("geocode")
        return codes.with_columns(variance=pl.lit(str(self.mechanisms[table, depth].variance)))

    def _get_file_name(self, table: Table, depth: int) -> str:
        return f"measurements/joins/{table.name}/{self.design.hierarchy.spine[depth].name}.parquet"
