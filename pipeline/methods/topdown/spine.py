"""The measured spine: the declared one, with levels inserted so that target off-spine areas are sums of few areas.

It depends only on the public geography. Stored measurements are laid out by it, so its construction must never change.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
import polars as pl

from geography import Hierarchy, Histogram, Level, build_hierarchy
from geography.arrays import Ints, combine_labels, refine_partition, renumber_labels
from pipeline.errors import InputError, prefix_errors
from pipeline.model.design import Design, validate_file_names


@dataclass(frozen=True, eq=False)
class Spine:
    """A design on its declared spine and on its measured spine.

    Attributes:
        declared: The design as the config declares it.
        measured: The same tables and invariants, on the measured spine.
        leaf_indices: Each declared leaf's index in the measured spine; None if no level is inserted.
        group_levels: The inserted levels whose areas are unions of areas of the next declared level.
        split_level: The inserted level that splits the parents of the leaves at the boundaries of the targets.
    """

    declared: Design
    measured: Design
    leaf_indices: Ints | None = None
    group_levels: tuple[str, ...] = ()
    split_level: str | None = None

    @classmethod
    def from_design(cls, declared: Design) -> Self:
        """Insert the levels that `geography.optimise_for` calls for, if any."""
        sections, hierarchy = declared.sections, declared.hierarchy
        if not sections.geography.optimise_for:
            return cls(declared, declared)
        with prefix_errors("geography.optimise_for"):
            targets = [declared.get_level(name) for name in dict.fromkeys(sections.geography.optimise_for)]
            if invalid := [target.name for target in targets if target not in hierarchy.off_spine]:
                raise InputError(f"{invalid[0]} is not in off_spine. Only such a level needs optimising for")
            labels, group_levels, split_level = _insert_levels(hierarchy, [target for target in targets if len(target)])
            inserted = (*group_levels, split_level) if split_level else group_levels
            validate_file_names([*(level.name for level in hierarchy.levels), *inserted])
        if not inserted:
            return cls(declared, declared)
        codes = [pl.Series(name, labels[name] + 1).cast(pl.String).str.zfill(8) for name in labels if name in inserted]
        frame = hierarchy.to_frame().hstack(codes)
        measured_hierarchy, leaf_indices = build_hierarchy(frame, list(labels), sections.geography.off_spine)
        level_names = {table.name: [level.name for level in table.levels] for table in declared.tables}
        tables = {name: sections.tables[name].model_copy(update={"levels": level_names[name]}) for name in level_names}
        units = {name: counts[np.argsort(leaf_indices)] for name, counts in declared.unit_counts.items()}
        measured = Design(sections.model_copy(update={"tables": tables}), measured_hierarchy, units)
        return cls(declared, measured, leaf_indices, group_levels, split_level)

    @property
    def inserted_levels(self) -> tuple[str, ...]:
        """The names of the levels that only the measured spine has."""
        return (*self.group_levels, self.split_level) if self.split_level else self.group_levels

    def to_measured(self, counts: Histogram, level: Level) -> Histogram:
        """Return `counts`, which are by the areas of the declared `level`, in the order of the measured spine."""
        if self.leaf_indices is None:
            return counts
        return counts.take_areas(level.code_order[np.argsort(self.measured.get_level(level.name).code_order)])

    def to_declared(self, counts: Histogram) -> Histogram:
        """Return `counts`, which are by measured leaf, in the order of the declared leaves."""
        return counts if self.leaf_indices is None else counts.take_areas(self.leaf_indices)


def _insert_levels(hierarchy: Hierarchy, targets: list[Level]) -> tuple[dict[str, Ints], tuple[str, ...], str | None]:
    """Return each leaf's area at each level, coarsest first, and the names of the group levels and any split level."""
    spine, labels, group_levels = hierarchy.spine, dict[str, Ints](), list[str]()
    parents = spine[0].map_leaves_to_areas()
    for depth, level in enumerate(spine[1:-1], 1):
        areas = level.map_leaves_to_areas()
        # The coarsest level with at least twice a target's areas is grouped by the target area that each overlaps most.
        parent_count = len(spine[depth - 1]) if depth > 1 else 0
        eligible = [target for target in targets if parent_count < 2 * len(target) <= len(level)]
        for _, target, matches in sorted((_match_areas(level, areas, t) for t in eligible), key=lambda match: match[0]):
            groups = refine_partition(parents, matches[areas])
            if parents.max() < groups.max() < areas.max():
                group_levels.append(f"{target.name}_group")
                labels[group_levels[-1]] = parents = groups
        labels[level.name] = parents = areas
    intersections = renumber_labels(combine_labels([parents, *(target.map_leaves_to_areas() for target in targets)]))
    split_level = None
    if parents.max() < intersections.max() < len(hierarchy.finest) - 1:
        labels[split_level := f"{spine[-2].name}_part"] = intersections
    return labels | {spine[-1].name: np.arange(len(spine[-1]))}, tuple(group_levels), split_level


def _match_areas(level: Level, area_of_leaf: Ints, target: Level) -> tuple[int, Level, Ints]:
    """Match each area of `level` to the area of `target` that contains most of its leaves.

    Returns the number of leaves outside their area's match, `target`, and each area's match.
    """
    keys = area_of_leaf * (len(target) + 1) + target.map_leaves_to_areas() + 1
    overlaps = Histogram.from_keys(keys, np.ones(len(keys), np.int64), len(level), len(target) + 1)
    return len(keys) - int(overlaps.compute_maxima().sum()), target, overlaps.compute_modes()
