"""Recoding as a record step: coarser categories and areas, minimum populations, and coarser amounts."""

from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, Self, override

import numpy as np
import polars as pl
from pydantic import Field, StrictBool, model_validator

from geography import Hierarchy, Level
from geography.arrays import Bools, Floats, Ints
from pipeline.config.base import FiniteFloat, NonNegativeInt, Section
from pipeline.errors import InputError, VerificationError, prefix_errors
from pipeline.methods.microdata.recoding_error import RecodingError
from pipeline.model import Design
from pipeline.model.records import AMOUNT, AREA, ATTRIBUTE, WEIGHT, WEIGHT_UNITS, Records
from pipeline.privacy.keys import Key
from pipeline.steps.coverage import Coverage
from pipeline.steps.error_models import AmountStep
from pipeline.steps.generalisation import (
    create_coarsened_query,
    draw_leaves,
    generalise_records,
    get_category_classes,
    get_other_category,
    get_spine_level,
)
from pipeline.steps.protocols import CountsLookup, MethodSummary, StepContext, StepSettings, VerifiableStep
from pipeline.steps.record_sampling import assign_person_indices, draw_uniforms, round_stochastically

_MERGES_FILE = "merged_areas.parquet"
MinimumPopulation = Annotated[NonNegativeInt, Field(ge=2)]
RoundingStep = Annotated[FiniteFloat, Field(gt=0)]


class Band(Section):
    """Magnitudes from `start` up to the next band: rounded to a multiple of `nearest`, or replaced by `value`."""

    start: Annotated[FiniteFloat, Field(ge=0)]
    nearest: RoundingStep | None = None
    value: Annotated[FiniteFloat, Field(ge=0)] | None = None

    @model_validator(mode="after")
    def _validate_rule(self) -> Self:
        if (self.nearest is None) == (self.value is None):
            raise ValueError("give either nearest or value")
        return self


# The US Census Bureau's rules for dollar amounts.
_CENSUS_BANDS = ({"value": 0}, {"value": 4}, {"nearest": 10}, {"nearest": 100}, {"nearest": 1000})
_CENSUS_STARTS = (0, 1, 8, 1000, 50_000)


class AmountRecoding(Section):
    """The `bottom` and `top` codes of an amount, and its rounding rule, which is unbiased if `random`."""

    bottom: FiniteFloat | None = None
    top: FiniteFloat | None = None
    round: Literal["census"] | RoundingStep | Annotated[list[Band], Field(min_length=1)] | None = None
    random: StrictBool = False

    @model_validator(mode="after")
    def _validate_limits_and_bands(self) -> Self:
        starts = [band.start for band in self.bands]
        if self.bottom is None and self.top is None and not starts:
            raise ValueError("give bottom, top or round")
        if self.bottom is not None and self.top is not None and self.bottom >= self.top:
            raise ValueError("bottom must be below top")
        if starts and (starts[0] or sorted(set(starts)) != starts):
            raise ValueError("the bands of round must start at 0, and rise")
        if self.random and (not starts or any(band.nearest is None for band in self.bands)):
            raise ValueError("random rounding needs round, with a step in every band")
        return self

    @property
    def bands(self) -> list[Band]:
        """The setting `round` as a list of bands, which is empty if there is no rounding."""
        if self.round == "census":
            return [Band(start=start, **band) for start, band in zip(_CENSUS_STARTS, _CENSUS_BANDS, strict=True)]
        return [Band(start=0, nearest=self.round)] if isinstance(self.round, float) else self.round or []

    def recode_amounts(self, amounts: Floats, uniforms: Floats | None) -> Floats:
        """Return `amounts` rounded and then clipped, in that order so that rounding cannot exceed the limits.

        `uniforms` has one draw in (0, 1) for each amount. If it is None, rounding is to nearest, ties away from zero.
        """
        if bands := self.bands:
            magnitudes = np.abs(amounts)
            band_indices = np.searchsorted([band.start for band in bands], magnitudes, "right") - 1
            steps, values = np.array([(band.nearest or 0, band.value or 0) for band in bands]).T[:, band_indices]
            offsets = np.full(1, 0.5 + 1e-9) if uniforms is None else uniforms
            rounded = round_stochastically(magnitudes, steps + (steps == 0), offsets)
            amounts = np.sign(amounts) * np.where(steps > 0, rounded, values)
        return np.clip(amounts, -np.inf if self.bottom is None else self.bottom, self.top)

    def describe_error(self, decimals: int) -> RecodingError:
        """Return the error that it gives an amount with this number of `decimals`."""
        starts = np.array([band.start for band in self.bands])
        return RecodingError(partial(self.recode_amounts, uniforms=None), starts, self.random, 10**decimals)


class RecodeSettings(Section):
    """The finest published level and groupings, the minimum populations, and the recoding of each amount."""

    level: str | None = None
    generalise: dict[str, str] = Field(default_factory=dict)
    min_area: MinimumPopulation | None = None
    min_category: dict[str, MinimumPopulation] = Field(default_factory=dict)
    amounts: dict[str, AmountRecoding] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _validate_nonempty(self) -> Self:
        if not any(vars(self).values()):
            raise ValueError("give level, generalise, min_area, min_category or amounts")
        return self


class Recode(VerifiableStep, AmountStep):
    """Generalises categories and areas, merges those below a minimum population, and rounds or clips amounts."""

    summary = MethodSummary(
        "Recoding",
        "Areas, categories or amounts are made coarser. What remains is not perturbed, apart from any rounding of "
        "amounts.",
    )
    settings: RecodeSettings

    def __init__(self, settings: StepSettings, design: Design, config_directory: Path) -> None:
        self.settings, self.design, spine = RecodeSettings.from_mapping(settings), design, design.hierarchy.spine
        groupings, min_area, min_category = self.settings.generalise, self.settings.min_area, self.settings.min_category
        self.level = get_spine_level(design, self.settings.level) if self.settings.level else spine[-1]
        if min_area and self.level is spine[0]:
            raise InputError("min_area needs a level below the root")
        with prefix_errors("min_category"):
            for name in min_category:
                get_other_category(design, name, groupings.get(name))
        with prefix_errors("amounts"):
            for name, recoding in self.settings.amounts.items():
                steps = [band.nearest or band.value or 0 for band in recoding.bands]
                values = np.array([recoding.bottom or 0, recoding.top or 0, *steps])
                if (values.round(design.get_amount(name).decimals) != values).any():
                    raise InputError(f"a step or limit of {name} has more decimals than the amount. Raise its decimals")
        recodings = self.settings.amounts.items()
        self.amount_errors = {name: item.describe_error(design.get_amount(name).decimals) for name, item in recodings}
        self.generalisation = groupings | ({AREA: self.level.name} if self.level is not spine[-1] or min_area else {})
        self.preserved_query = create_coarsened_query(design, {**groupings, **dict.fromkeys(min_category)})
        self.preserved_level = spine[0] if min_area else self.level
        self.is_per_record = not (min_area or min_category)
        category_queries = [design.schema.parse_query(groupings.get(name, name)) for name in min_category]
        self.minimum_count_queries = [(query, spine[0]) for query in category_queries]
        self._minimums = list(min_category.values())  # one for each of `minimum_count_queries`
        thresholded = [ATTRIBUTE + name for name in min_category]
        claims = [f"{minimum:,} or more people in each category of {name}" for name, minimum in min_category.items()]
        if min_area:
            self.public_files = [_MERGES_FILE]
            self.minimum_count_queries.append((design.schema.parse_query("total"), self.level))
            self._minimums.append(min_area)
            thresholded.append(AREA)
            claims.append(f"{min_area:,} or more people in each {self.level.name}")
        self.coverage = Coverage(thresholded=frozenset(thresholded))
        self.guarantee_statement = "; ".join(f"{claim} that has anybody" for claim in claims) or "none"

    @override
    def get_public_settings(self) -> dict[str, Any]:
        return self.settings.model_dump(mode="json", exclude_defaults=True)

    @override
    def check_result(self, public_directory: Path, get_counts: CountsLookup) -> list[str]:
        passed_checks = []
        for (query, level), minimum in zip(self.minimum_count_queries, self._minimums, strict=True):
            if (counts := get_counts(query, level)) is not None:
                subject = f"count of {query.name} by {level.name}"
                if (counts.counts < minimum).any():
                    raise VerificationError(f"a {subject} is below the minimum of {minimum:,}")
                passed_checks.append(f"each {subject} is 0, or {minimum:,} or more")
        return passed_checks

    @override
    def transform_records(self, records: Records, key: Key, context: StepContext) -> Records:
        settings, design = self.settings, self.design
        with context.progress.track_stage("Recoding"):
            level = None if settings.min_area else self.level
            records = generalise_records(design, records, settings.generalise, level, key)
            if settings.min_area:
                records = self._merge_areas(assign_person_indices(records), settings.min_area, key, context)
            for name, minimum in settings.min_category.items():
                classes, labels = get_category_classes(design, name, grouping := records.generalisation.get(name))
                categories, other = records.arrays[ATTRIBUTE + name], get_other_category(design, name, grouping)
                populations = np.bincount(classes[categories], _count_persons(records), len(labels))
                is_rare = select_rare_classes(populations, classes[other], minimum)
                recoded = np.where(is_rare[classes], other, np.arange(len(classes))).astype(categories.dtype)
                records = records.with_arrays({ATTRIBUTE + name: recoded[categories]})
            for name, recoding in settings.amounts.items():
                records = assign_person_indices(records) if recoding.random else records
                draws = draw_uniforms(records, key.derive_subkey("amount", name)) if recoding.random else None
                amounts = recoding.recode_amounts(records.arrays[AMOUNT + name], draws)
                records = records.with_arrays({AMOUNT + name: amounts.round(design.get_amount(name).decimals) + 0.0})
        return records

    def _merge_areas(self, records: Records, minimum: int, key: Key, context: StepContext) -> Records:
        """Move the records of areas below `minimum` to their merge targets, and publish the list of merges."""
        level, areas = self.level, records.get_areas(self.level)
        populations = np.bincount(areas, _count_persons(records), len(level))
        targets = find_merge_targets(self.design.hierarchy, level, populations, minimum)
        merged = level.code_order[targets[level.code_order] != level.code_order]
        merges = pl.DataFrame({"geocode": level.codes.gather(merged), "into": level.codes.gather(targets[merged])})
        merges.write_parquet(context.public_directory / _MERGES_FILE)
        note = f"{len(merged):,} of {len(level):,} areas were merged into others; {_MERGES_FILE} lists them"
        context.notes.append(note)
        leaves = draw_leaves(records, level, targets[areas], key)
        return records.with_arrays({AREA: leaves}).with_generalisation({AREA: level.name})


def _count_persons(records: Records) -> Floats:
    """Return the number of persons that each record represents, with any survey weight."""
    return records.get_weights("persons") / WEIGHT_UNITS if WEIGHT in records.arrays else records.counts.astype(float)


def find_merge_targets(hierarchy: Hierarchy, level: Level, populations: Floats, minimum: int) -> Ints:
    """Return the index of the area that each area of `level` is merged into, which is itself if it is not merged.

    Areas whose `populations` are below `minimum` merge with each other, under the lowest possible common ancestor.
    Empty areas are merged too, so that the list of merges does not distinguish them from small ones.
    """
    targets, populations = np.arange(len(level)), populations.copy()
    for ancestor_level in reversed(hierarchy.spine[: hierarchy.get_depth(level.name)]):
        ancestors = ancestor_level.map_leaves_to_areas()[level.starts[:-1]]
        starts = np.searchsorted(ancestors, np.arange(len(ancestor_level) + 1))
        small = np.flatnonzero((targets == np.arange(len(level))) & (populations < minimum))
        for group in np.split(small, np.flatnonzero(np.diff(ancestors[small])) + 1) if len(small) else ():
            target = -1  # the area that is still below the minimum, if any
            for area in group.tolist():
                if target < 0:
                    target = area
                else:
                    targets[area] = target
                    populations[target], populations[area] = populations[target] + populations[area], 0
                target = -1 if populations[target] >= minimum else target
            first, last = starts[ancestors[group[0]] : ancestors[group[0]] + 2]
            if target >= 0 and len(large := first + np.flatnonzero(populations[first:last] >= minimum)):
                targets[target] = nearest = large[np.abs(large - target).argmin()]
                populations[nearest], populations[target] = populations[nearest] + populations[target], 0
    while (targets[targets] != targets).any():
        targets = targets[targets]
    if 0 < populations.sum() < minimum:
        raise InputError(f"min_area: the total population is below {minimum:,}. Lower it")
    return targets


def select_rare_classes(populations: Floats, other_index: int, minimum: int) -> Bools:
    """Return a mask of the classes to merge into the class `other_index`.

    They are those whose `populations` are below `minimum`, and the next smallest if their union would be below it too.
    """
    is_rare = populations < minimum
    is_rare[other_index] = True
    if 0 < populations[is_rare].sum() < minimum:
        if is_rare.all():
            raise InputError(f"min_category: the total population is below {minimum:,}. Lower it")
        is_rare[np.where(is_rare, np.inf, populations).argmin()] = True
    return is_rare
