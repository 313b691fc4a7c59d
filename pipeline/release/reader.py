"""A finished release, opened to read counts from."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Self

from geography import Histogram, Level
from pipeline.errors import InputError
from pipeline.model import HOUSING_UNITS, Design, Query, Table
from pipeline.release.published import PublishedSums, PublishedTables
from pipeline.steps.protocols import MeasurementStep
from pipeline.storage import contents
from pipeline.storage.manifest import find_public_directory, read_manifest
from pipeline.storage.table_reader import LevelHistograms, read_table
from pipeline.verification.verifier import StoredRelease, check_checksums, translate_read_errors


class ReleaseReader(StoredRelease):
    """A release that answers queries from its tables or its microdata."""

    @classmethod
    def from_directory(cls, release: Path) -> Self:
        """Open a release directory or a copy of its public/, after checking every checksum."""
        manifest = read_manifest(public := find_public_directory(release))
        with translate_read_errors():
            check_checksums(public, manifest)
            return cls(public, manifest, contents.read_design(public, manifest))

    @cached_property
    def persons(self) -> PublishedTables:
        """The tables that are counted from the person records."""
        settings, sums = self.manifest.last_step[1], None
        if "magnitude" in settings:
            clamp = self.step_class.get_clamp_function(settings)
            sums = PublishedSums(settings["magnitude"], lambda table: self.read_measures(table)[1], clamp)
        synthesis = next((step["kind"] for step in self.manifest.steps if "kind" in step), None)
        return replace(self._create_published(self.design), sums=sums, synthesis=synthesis)

    @property
    def keeps_records(self) -> bool:
        """Whether the tables are plain counts of the protected records."""
        return self.step_class.is_plain_tabulation

    @cached_property
    def housing_units(self) -> PublishedTables | None:
        """The tables of housing units, if the release has any."""
        universe = self.design.universes.get(HOUSING_UNITS)
        return self._create_published(self.design.get_record_design(universe)) if universe else None

    @cached_property
    def measurement_step(self) -> MeasurementStep:
        """The last step, which must be one that estimates from measurements."""
        if not issubclass(step_class := self.step_class, MeasurementStep):
            cause = f"was made by {self.manifest.method}, and this needs a TopDown release"
            remedy = "`query` also takes one of pram with no table step, and `estimate_counts` one of noise"
            raise InputError(f"{self.public_directory}: {cause}. {remedy}")
        return step_class(self.manifest.last_step[1], self.design, self.public_directory)

    def get_level_counts(self, query: Query, level: Level) -> Histogram | None:
        """Return the counts of persons from a table or else from the microdata, or None if neither has them."""
        if self.properties.merged_threshold:
            cause = f"{self.manifest.method} publishes merged areas and categories, and this needs the original ones"
            raise InputError(f"{self.public_directory}: {cause}. Read its tables, or export them as csv")
        if self.persons.can_answer_query(query, level):
            return self.persons.get_level_counts(query, level)
        if (
            not self.design.sections.output.microdata
            or level.base
            or not self.design.schema.detailed.is_refinement_of(query)
        ):
            return None
        cell_map = query.map_cells_from(self.design.schema.detailed)
        return self._microdata.project_cells(cell_map, query.size).aggregate_leaves(level)

    @cached_property
    def _microdata(self) -> Histogram:
        path, table = self.public_directory / contents.MICRODATA, contents.create_microdata_table(self.design)
        return read_table(path, table, self.codes, is_microdata=True)[0][self.design.hierarchy.finest]

    def _create_published(self, design: Design) -> PublishedTables:
        # All tables at once may not fit in memory.
        cells: Callable[[Table], LevelHistograms] = lru_cache(2)(lambda table: self.read_measures(table)[0])
        return PublishedTables(design, self.properties, self.step_class.has_backing_records, cells)
