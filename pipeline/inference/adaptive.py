"""`query` on a table of adaptive detail: its published counts, with the intervals that their margins of error imply."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
import polars as pl

from geography import Level
from geography.arrays import Ints
from pipeline.errors import InputError, suggest_name
from pipeline.estimation.adaptive.problem import MARGIN_DEVIATIONS
from pipeline.methods.adaptive.settings import ALONE, ANY
from pipeline.methods.adaptive.table import COUNT, MARGIN_OF_ERROR, AdaptiveDesign, AdaptiveTable
from pipeline.model.table import MARGIN
from pipeline.tabular.parquet import scan_partitions

type _Selection = Sequence[tuple[Level, Ints]]  # area indices by level


class AdaptiveSource(NamedTuple):
    """The file of `table` in `public_directory`."""

    adaptive: AdaptiveDesign
    table: AdaptiveTable
    public_directory: Path

    def query_counts(
        self, selection: _Selection, where: Mapping[str, Sequence[str]], confidence: float, *, together: bool
    ) -> pl.DataFrame:
        """Return the rows that match `where` in the areas of `selection`, or with `together` in their union."""
        level_names = [level.name for level in self.table.levels]
        if missing := {level.name for level, _ in selection} - set(level_names):
            remedy = f"Ask for {', '.join(level_names)}"
            raise InputError(f"{self.table.name} is not published at the level {min(missing)}. {remedy}")
        areas = pl.concat(
            pl.DataFrame({"geocode": level.codes.gather(indices)}).with_columns(level=pl.lit(level.name))
            for level, indices in (self._partition_union(selection) if together else selection)
        )
        rows = self._filter_rows(where).join(areas.lazy(), ["level", "geocode"], "semi", maintain_order="left")
        rows = rows.select(
            pl.exclude(COUNT, MARGIN_OF_ERROR),
            estimate=pl.col(COUNT).cast(float),
            standard_error=(pl.col(MARGIN_OF_ERROR) + 0.5) / MARGIN_DEVIATIONS,
        )
        rows = _sum_areas(rows, len(areas)) if together else rows
        estimate, half_width = pl.col("estimate"), NormalDist().inv_cdf((1 + confidence) / 2) * pl.col("standard_error")
        return rows.with_columns(low=estimate - half_width, high=estimate + half_width).collect(engine="streaming")

    def _filter_rows(self, where: Mapping[str, Sequence[str]]) -> pl.LazyFrame:
        adaptive, table, public_directory = self
        valid_labels = {"group": [group.name for group in table.groups.groups], "match": [ALONE, ANY]}
        valid_labels["detail"] = [query.name for query in table.queries]
        axes = [axis for query in table.queries for axis in query.axes]
        for name, finest in zip(adaptive.get_attribute_names(table), table.queries[-1].axes, strict=True):
            labels = (label for axis in axes if axis.attribute == finest.attribute for label in axis.labels)
            valid_labels[name] = [MARGIN, *labels]
        rows = scan_partitions(public_directory / table.file_name)
        for name, selected in where.items():
            if name not in valid_labels:
                raise InputError(f"where: {table.name} has no column {name!r}. {suggest_name(name, valid_labels)}")
            if unknown := [label for label in selected if label not in valid_labels[name]]:
                remedy = suggest_name(unknown[0], valid_labels[name])
                raise InputError(f"where: there is no {name} {unknown[0]!r}. {remedy}")
            rows = rows.filter(pl.col(name).is_in(selected))
        return rows

    def _partition_union(self, selection: _Selection) -> _Selection:
        """Return disjoint areas with the union of `selection`, or raise `InputError`.

        Pooled counts add up along the spine, so an ancestor replaces its descendants, with a smaller margin.
        """
        spine = self.adaptive.design.hierarchy.spine
        multiplicities = np.sum([np.isin(level.map_leaves_to_areas(), areas) for level, areas in selection], axis=0)
        if not self.adaptive.is_pooled or any(level not in spine for level, _ in selection):
            if multiplicities.max() > 1:
                raise InputError(
                    f"together: the areas overlap, so {self.table.name} has no count of their union. Drop some"
                )
            return [(level, np.unique(areas)) for level, areas in selection]
        is_remaining, partition = multiplicities > 0, []
        for level in (level for level in spine if level.name in self.table.settings.levels):
            is_within = np.bincount(leaf_areas := level.map_leaves_to_areas(), ~is_remaining, len(level)) == 0
            partition.append((level, np.flatnonzero(is_within)))
            is_remaining &= ~is_within[leaf_areas]
        return partition


def _sum_areas(rows: pl.LazyFrame, area_count: int) -> pl.LazyFrame:
    """Sum the cells that all areas have, with independent errors. A sum is null if one of its terms is withheld."""
    is_published = pl.col("estimate").count() == area_count
    sums = rows.group_by(pl.exclude("level", "geocode", "estimate", "standard_error"), maintain_order=True).agg(
        estimate=pl.when(is_published).then(pl.col("estimate").sum()),
        standard_error=pl.when(is_published).then(pl.col("standard_error").pow(2).sum().sqrt()),
        _area_count=pl.len(),
    )
    complete = sums.filter(_area_count=area_count).drop("_area_count")
    return complete.select(pl.lit("sum").alias("level"), pl.lit("sum").alias("geocode"), pl.all())
