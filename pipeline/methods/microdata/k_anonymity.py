"""k-anonymity as a record step: global generalisation, then local suppression, then removal of the remaining records.

An equivalence class is a set of records with the same quasi-identifiers (`keys`). It is safe if it has at least k.
"""

from collections.abc import Mapping, Sequence
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any, override

import numpy as np
import polars as pl
from pydantic import Field

from geography.arrays import Bools, Ints, combine_labels, compact_labels, renumber_labels
from pipeline.config.base import Codes, NonNegativeFraction, NonNegativeInt, Section
from pipeline.errors import InputError, VerificationError, prefix_errors
from pipeline.model.design import COPY, PUBLIC_USE, Design
from pipeline.model.records import AREA, ATTRIBUTE, HOUSEHOLD, WEIGHT, WEIGHT_UNITS, Records
from pipeline.privacy.keys import Key
from pipeline.steps.coverage import DEFAULT_MIN_COUNT, Coverage
from pipeline.steps.generalisation import (
    create_coarsened_query,
    generalise_records,
    get_category_classes,
    get_other_category,
    get_spine_level,
)
from pipeline.steps.protocols import CountsLookup, MethodSummary, StepContext, StepSettings, VerifiableStep
from pipeline.steps.record_sampling import expand_to_persons
from pipeline.tabular.parquet import scan_partitions

type _Columns = dict[str, Ints]  # by attribute name or `AREA`: one value for each distinct combination of the keys
type _Groupings = Mapping[str, str]  # by attribute name, the published grouping; for `AREA`, the published level


class KAnonymitySettings(Section):
    """The quasi-identifiers, their generalisation hierarchies, and the unsafe share at which generalisation stops."""

    k: Annotated[NonNegativeInt, Field(ge=2, le=10**6)]
    keys: Codes | None = None
    generalise: dict[str, Codes] = Field(default_factory=dict)
    max_suppressed: NonNegativeFraction = Fraction(1, 20)


class KAnonymity(VerifiableStep):
    """Makes each record share its `keys`, which are `attributes` and an area of `level`, with k - 1 or more others."""

    summary = MethodSummary(
        "k-anonymity",
        "Values of the keys are generalised or hidden, or records are dropped, until at least k records share each "
        "combination. That does not hide a value that those records have in common.",
    )
    settings: KAnonymitySettings
    drops_records = splits_households = True

    def __init__(self, settings: StepSettings, design: Design, config_directory: Path) -> None:
        self.settings, self.design = KAnonymitySettings.from_mapping(settings), design
        schema, spine, output = design.schema, design.hierarchy.spine, design.sections.output
        level_names = {level.name for level in design.hierarchy.levels}
        default_keys = [name for name in output.public_use if name in level_names or name in schema]
        default_keys = [name if name in level_names else schema.resolve_attribute(name).name for name in default_keys]
        self.keys = list(dict.fromkeys(self.settings.keys or default_keys))
        with prefix_errors("keys"):
            if not self.keys:
                raise InputError("name the attributes, and optionally the level, that could identify a person")
            key_levels = [get_spine_level(design, name) for name in self.keys if name in level_names]
            self.level = max(key_levels, key=spine.index, default=spine[0])
            self.attributes = [schema.get_attribute(name).name for name in self.keys if name not in level_names]
        self._hierarchies: dict[str, list[str]] = {}  # the groupings or levels of each key, from fine to coarse
        for name, groupings in self.settings.generalise.items():
            with prefix_errors(f"generalise.{name}"):
                if name not in (self.level.name, *self.attributes):
                    raise InputError("is not one of the keys")
                self._hierarchies[AREA if name in level_names else name] = groupings
                self._validate_hierarchy(name, groupings, name in level_names)
        for name in self.attributes:
            for grouping in (None, *self._hierarchies.get(name, ())):
                get_other_category(design, name, grouping)
        self.generalisation = {name: groupings[-1] for name, groupings in self._hierarchies.items()}
        self.preserved_query = create_coarsened_query(design, dict.fromkeys(self.attributes))
        self.preserved_level = design.get_level(self.generalisation.get(AREA, spine[-1].name))
        self.minimum_count_queries = [(schema.parse_query(" * ".join(self.attributes) or "total"), self.level)]
        key_columns = frozenset([AREA, *(ATTRIBUTE + name for name in self.attributes)])
        self.coverage = Coverage(thresholded=key_columns, min_count=min(self.settings.k, DEFAULT_MIN_COUNT))
        self._averages_weights = WEIGHT in output.public_use and WEIGHT not in output.unprotected_columns
        key_names = ", ".join(self.keys)
        self.guarantee_statement = f"each record shares its {key_names} with {self.settings.k - 1:,} or more others"
        if HOUSEHOLD in output.public_use:
            raise InputError("a household's composition can identify its k-anonymous members. Do not list household")
        # The columns of the public-use file that the keys determine.
        levels = {level.name for level in spine if design.hierarchy.nest_level(self.level, level) is not None}
        names = output.public_use
        attribute_of = {name: schema.resolve_attribute(name).name for name in names if name in schema}
        self._covered_columns = [name for name in names if name in levels or attribute_of.get(name) in self.attributes]
        covered = [*self._covered_columns, WEIGHT] if self._averages_weights else self._covered_columns
        if uncovered := [name for name in names if name not in covered]:
            self.guarantee_statement += f", but can still be singled out by its {', '.join(uncovered)}"

    @override
    def get_public_settings(self) -> dict[str, Any]:
        return self.settings.model_dump(mode="json") | {"keys": self.keys}

    @override
    def check_result(self, public_directory: Path, get_counts: CountsLookup) -> list[str]:
        columns, k = self._covered_columns, self.settings.k
        if not columns:
            return []
        selector = pl.selectors.by_name(*columns, COPY, require_all=False)
        class_sizes = scan_partitions(public_directory / PUBLIC_USE).group_by(selector).len("\0").collect()["\0"]
        if (class_sizes < k).any():
            raise VerificationError(f"{PUBLIC_USE}: some records share their keys with fewer than {k - 1:,} others")
        return [f"the public-use file is {k}-anonymous in {', '.join(columns)}"]

    @override
    def transform_records(self, records: Records, key: Key, context: StepContext) -> Records:
        with context.progress.track_stage("Making records alike"):
            records = expand_to_persons(records)
            values = {AREA: records.get_areas(self.level)}
            values |= {name: records.arrays[ATTRIBUTE + name] for name in self.attributes}
            # The search works on the distinct combinations, which are far fewer than the records.
            codes, code_count = compact_labels(combine_labels(list(values.values())))
            counts, representatives = np.bincount(codes, minlength=code_count), np.zeros(code_count, np.int64)
            representatives[codes] = np.arange(len(codes))
            combination_of_record = (np.cumsum(counts > 0) - 1)[codes]
            representatives, counts = representatives[counts > 0], counts[counts > 0]
            values = {name: column[representatives] for name, column in values.items()}
            selected = self._select_groupings(values, counts, records.generalisation)
            groupings = {**records.generalisation, **selected}
            labels = self._generalise_values(values, groupings)
            suppressed, is_safe = self._suppress_values(labels, counts, groupings)
            if self._averages_weights and WEIGHT in records.arrays:
                classes = renumber_labels(combine_labels(list(labels.values())))
                records = _average_weights(records, classes[combination_of_record])
            level = self.design.get_level(selected.pop(AREA)) if AREA in selected else None
            records = generalise_records(self.design, records, selected, level, key)
            notes = [f"{self.level.name if name == AREA else name} is shown as {groupings[name]}" for name in groupings]
            for name, mask in suppressed.items():
                categories = records.arrays[column := ATTRIBUTE + name]
                other = categories.dtype.type(get_other_category(self.design, name, None))
                records = records.with_arrays({column: np.where(mask[combination_of_record], other, categories)})
                notes.append(f"{counts[mask & is_safe].sum():,} values of {name} were suppressed")
            notes.append(f"{counts[~is_safe].sum():,} of {len(records):,} records were dropped")
            context.notes.append("; ".join(notes))
            return records if is_safe.all() else records.take_rows(np.flatnonzero(is_safe[combination_of_record]))

    def _validate_hierarchy(self, name: str, groupings: Sequence[str], is_level: bool) -> None:
        design = self.design
        for finer, coarser in zip([name, *groupings], groupings, strict=False):
            if is_level:
                finer_level, coarser_level = get_spine_level(design, finer), get_spine_level(design, coarser)
                is_coarser = design.hierarchy.nest_level(finer_level, coarser_level) is not None
            else:
                finer_query = create_coarsened_query(design, {name: finer})
                is_coarser = finer_query.is_refinement_of(create_coarsened_query(design, {name: coarser}))
            if not is_coarser:
                raise InputError(f"{coarser} is not a coarsening of {finer}. List them from fine to coarse")

    def _generalise_values(self, values: _Columns, groupings: _Groupings) -> _Columns:
        hierarchy = self.design.hierarchy
        coarser = hierarchy.nest_level(self.level, hierarchy[groupings[AREA]]) if AREA in groupings else None
        labels = {AREA: values[AREA] if coarser is None else coarser.map_leaves_to_areas()[values[AREA]]}
        for name in self.attributes:
            labels[name] = get_category_classes(self.design, name, groupings.get(name))[0][values[name]]
        return labels

    def _is_safe(self, labels: _Columns, counts: Ints) -> Bools:
        """Return whether each combination's equivalence class has at least k records."""
        classes, class_count = compact_labels(combine_labels(list(labels.values())))
        return np.bincount(classes, counts, class_count)[classes] >= self.settings.k

    def _select_groupings(self, values: _Columns, counts: Ints, current: _Groupings) -> dict[str, str]:
        """Generalise greedily, one hierarchy level at a time, until at most `max_suppressed` of records are unsafe."""

        def count_unsafe(groupings: _Groupings) -> int:
            return int(counts[~self._is_safe(self._generalise_values(values, {**current, **groupings}), counts)].sum())

        selected, remaining = dict[str, str](), {name: list(groupings) for name, groupings in self._hierarchies.items()}
        while any(remaining.values()) and count_unsafe(selected) > self.settings.max_suppressed * int(counts.sum()):
            candidates = [name for name in remaining if remaining[name]]
            name = min(candidates, key=lambda name: count_unsafe(selected | {name: remaining[name][0]}))
            selected[name] = remaining[name].pop(0)
        return selected

    def _suppress_values(self, labels: _Columns, counts: Ints, groupings: _Groupings) -> tuple[dict[str, Bools], Bools]:
        """Suppress `labels` in place. Return each attribute's suppression mask, and which combinations are safe."""
        order, others = self.attributes[::-1], {}
        for name in order:
            classes, _ = get_category_classes(self.design, name, groupings.get(name))
            others[name] = classes[get_other_category(self.design, name, groupings.get(name))]
        suppressed = {name: np.zeros(len(counts), bool) for name in self.attributes}
        is_safe = self._is_safe(labels, counts)
        for names in [*([name] for name in order), *(order[:count] for count in range(2, len(order) + 1))]:
            if is_safe.all():
                break
            candidate = labels | {name: np.where(is_safe, labels[name], others[name]) for name in names}
            becomes_safe = self._is_safe(candidate, counts) & ~is_safe
            for name in names:
                suppressed[name] |= becomes_safe & (labels[name] != others[name])
                labels[name] = np.where(becomes_safe, others[name], labels[name])
            is_safe |= becomes_safe
        return suppressed, is_safe


def _average_weights(records: Records, classes: Ints) -> Records:
    """Give each record the mean weight of its class, as an integer, since a survey weight is nearly an identifier."""
    means = np.bincount(classes, records.arrays[WEIGHT]) / np.bincount(classes)
    return records.with_arrays({WEIGHT: np.rint(means / WEIGHT_UNITS).astype(np.int64)[classes] * WEIGHT_UNITS})
