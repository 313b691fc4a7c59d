"""The cell key method as a table step."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, override

import numpy as np

from geography import Level
from geography.arrays import Floats, Ints
from pipeline.errors import InputError, prefix_errors
from pipeline.methods.cellkey import record_keys
from pipeline.methods.cellkey.design import NoiseDesign
from pipeline.methods.cellkey.files import format_ptable, read_ptable
from pipeline.methods.cellkey.perturbation import KeyedRecords, Perturbation
from pipeline.methods.cellkey.residual import (
    MAX_NOISE_RATIO,
    Residual,
    compute_residuals,
    expand_view,
    list_noisy_views,
    validate_residuals,
)
from pipeline.methods.cellkey.settings import CellKeySettings
from pipeline.methods.cellkey.store import RecordStore, write_store
from pipeline.model import NULL, Design, Table
from pipeline.model.dataset import Dataset
from pipeline.model.records import Column, Records
from pipeline.model.table import validate_dense_size
from pipeline.model.views import View
from pipeline.privacy.keys import Key, Stream
from pipeline.steps.cell_keys import RecordKeys
from pipeline.steps.magnitude import validate_magnitude
from pipeline.steps.noise_model import NoiseModel, convert_to_log
from pipeline.steps.protocols import (
    EXACT_INVARIANTS,
    MethodSummary,
    PlanSection,
    ProtectedTables,
    StepContext,
    StepSettings,
    TableProperties,
    TableStep,
)
from pipeline.steps.related_attributes import list_published_attributes, validate_distinct_columns
lazy from pipeline.methods.cellkey.joint_fit import JointFit

_KEY, _ID = "record key", "record id"
_MAX_STAY = 0.99  # probability of no noise, which some count must not exceed
_MAX_TAIL_PROBABILITY = 0.002  # of the lowest noise on a large count
_FORBIDDEN_COUNT_MESSAGE = "the perturbation table never gives a count of 1, but additive can publish one"


class CellKey(TableStep):
    """Adds noise from a perturbation table, so that cells with the same records always get the same noise."""

    summary = MethodSummary(
        "Cell key method",
        "Each count gets a small random change, which may be 0, from a confidential perturbation table. Cells with "
        "the same records get the same change, and empty cells none. If additive is true, the counts are then "
        "adjusted to add up.",
    )
    supports_populated_flags = True
    uses_key = False  # only a seeded run lacks record keys
    settings_ignored_in_studies = ("record_key", "record_id", "secret", "on_demand")

    def __init__(self, settings: StepSettings, design: Design, config_directory: Path) -> None:
        self.settings = parsed = CellKeySettings.from_mapping(settings)
        self.design = design
        validate_magnitude(design, parsed.magnitude)
        noise_settings = {name: value for name, value in settings.items() if name in NoiseDesign.model_fields}
        if bool(noise_settings) == bool(parsed.ptable):
            raise InputError('give either ptable = "FILE", or max_noise and variance to design one')
        if parsed.ptable:
            self.table = read_ptable(config_directory / parsed.ptable.expanduser(), repeat_from=parsed.repeat_from)
        else:
            self.table = (noise_design := NoiseDesign.from_mapping(noise_settings)).build_table()
            self.warnings = noise_design.list_variance_warnings(self.table)
        if (self.table.moments()["stay"] > _MAX_STAY).all():
            raise InputError(f"the table leaves over {_MAX_STAY:.0%} of counts unchanged. Raise its variance")
        is_argus_compatible = self.table.has_fraction_keys and self.table.repeat_from == self.table.last_row
        file_format, self._file_name = ("argus", "ptable.txt") if is_argus_compatible else ("ons", "ptable.csv")
        self.confidential_inputs = format_ptable(self.table, file_format)
        if parsed.record_key:
            read_keys = partial(record_keys.read_record_keys, self.table)
            self.columns = {_KEY: Column(parsed.record_key, read_keys, is_per_row=True)}
        elif parsed.record_id and parsed.secret:
            secret = record_keys.read_secret(config_directory / parsed.secret.expanduser())
            self.columns = {
                _KEY: Column(parsed.record_id, partial(record_keys.derive_keys, self.table, secret), is_per_row=True),
                _ID: Column(parsed.record_id, record_keys.read_ids, is_distinct=True),
            }
        if parsed.threshold:
            for table in design.tables:
                validate_dense_size(table)
        if parsed.on_demand:
            with prefix_errors("on_demand"):
                parsed.on_demand.validate_names(design)
        self.serves_requests, self.supports_weights = parsed.on_demand is not None, not parsed.additive
        with prefix_errors("additive"):
            self._joint_fit = JointFit(design) if parsed.additive else None
        self.views = list_noisy_views(design, self._joint_fit.perturbed_tables if self._joint_fit else design.tables)
        self._defeats_forbidden_counts = parsed.additive and not (self.table.to_frame()["j"] == 1).any()
        if self._defeats_forbidden_counts:
            self.warnings = [*self.warnings, _FORBIDDEN_COUNT_MESSAGE]
        if design.sections.output.populated:
            self._validate_populated_flags()

    def _validate_populated_flags(self) -> None:
        """Raise `InputError` if a flagged area that is published as 0 or null can have only one small true count."""
        keys, min_shown = np.unique(np.maximum(self.table.bounds - 1, 0)), max(self.settings.threshold, 1)
        minima = [self.table.perturb_counts(np.full(len(keys), count), keys).min() for count in (1, 2)]
        if (minima[0] < min_shown) != (minima[1] < min_shown):
            raise InputError(
                "output.populated: only one of the counts 1 and 2 can be published as 0 or null, so a flag would "
                "disclose it. Use a perturbation table that can change both to 0, or a higher threshold"
            )

    @classmethod
    @override
    def get_properties(cls, public_settings: StepSettings, design: Design) -> TableProperties:
        parsed = CellKeySettings.from_mapping(public_settings)
        if parsed.additive:
            return TableProperties(True, True, ("exact", "zero"))
        properties = TableProperties(False, True, ("zero",), threshold=parsed.threshold, sums=bool(parsed.magnitude))
        return replace(properties, nulls="below threshold") if parsed.threshold else properties

    @override
    def get_public_settings(self) -> dict[str, Any]:
        return self.settings.model_dump(include={"threshold", "magnitude", "additive"}, exclude_none=True)

    @override
    def get_plan_sections(self) -> list[PlanSection]:
        rows = self.table.moments().slice(1, 20).to_dicts()
        residual_rows = [
            {"table": view.name, "level": view.levels[0].name, "share": share, "residual variance": variance}
            | {"proof rate": proof_rate}
            for view, share, variance, proof_rate, _ in self._residuals
        ]
        caption = "The noise that survives the best linear combination of all cells. Keep it confidential."
        return [
            PlanSection("noise", "Noise by true count (the first 20). Keep it confidential.", rows),
            PlanSection("residual", caption, residual_rows),
        ]

    @override
    def get_plan_warnings(self) -> list[str]:
        if (probability := self.table.tail_probabilities[0]) <= _MAX_TAIL_PROBABILITY:
            return []
        return [
            f"the lowest noise has probability {probability:.1%}, so a reader who learns that bound can prove a few "
            f"small counts from their margins. Make max_noise at least {MAX_NOISE_RATIO} times the square root "
            "of variance"
        ]

    @cached_property
    def _residuals(self) -> list[Residual]:
        return self._compute_residuals(self.views, self.serves_requests)

    def _compute_residuals(self, views: Sequence[View], serves_requests: bool) -> list[Residual]:
        published = [expand_view(self.design, view) for view in views] if serves_requests else views
        return compute_residuals(self.design, self.table, self.settings.threshold, views, published)

    @override
    def validate_earlier_views(self, earlier_views: Sequence[View], serves_requests: bool) -> None:
        validate_residuals(self._compute_residuals([*self.views, *earlier_views], serves_requests), self.settings)

    @override
    def validate_dataset(self, dataset: Dataset) -> None:
        if self.settings.magnitude and self.columns and len(dataset.persons):
            record_keys.validate_key_resolution(dataset.persons.arrays[_KEY], self.table.modulus)

    @override
    def validate_records(self, records: Records) -> None:
        if self.settings.record_key:
            record_keys.validate_key_uniformity(records.arrays[_KEY], self.table.modulus, self.settings.record_key)

    @override
    def validate_publishable(self) -> None:
        if self._defeats_forbidden_counts:
            remedy = "Drop additive or forbid_up_to, or use small_count_round, which adds up and has no small count"
            raise InputError(f"cellkey: {_FORBIDDEN_COUNT_MESSAGE}. {remedy}")
        if not self.columns:
            raise InputError(
                "cellkey needs record keys that stay the same from release to release, since fresh ones could be "
                'averaged away. Give record_key = "COLUMN", or record_id = "COLUMN" and secret = "FILE"'
            )
        if self.serves_requests:  # `min_margin` covers the differences of groupings, and not those of attributes
            with prefix_errors("on_demand"):
                validate_distinct_columns(self.design, (attribute.name for attribute in self.design.schema.attributes))
        validate_distinct_columns(self.design, list_published_attributes(self.design))  # as the residuals assume
        validate_residuals(self._residuals, self.settings)

    @override
    def get_repeat_conditions(self) -> Mapping[str, object]:
        conditions = {"perturbation table": self.confidential_inputs, "threshold": self.settings.threshold}
        if invariants := self.design.exact_invariants:
            # An exact count in one release would show the noise on that count in another.
            conditions[EXACT_INVARIANTS] = sorted(
                (exact.name, [groups.tolist() for groups in exact.query.groups if groups.any()]) for exact in invariants
            )
        if name := self.settings.magnitude:
            # A record has one factor for all amounts, so a second amount or noise level could be solved for it.
            column = self.design.get_amount(name).column or name
            conditions["sums"] = f"{column.casefold()} {self.settings.magnitude_noise}"
        return conditions

    @override
    def get_noise_model(self) -> NoiseModel | None:
        def compute_log_likelihood(table: Table, level: Level, true: Ints, published: Ints) -> Floats:
            is_null = published == NULL
            lower, upper = np.where(is_null, 0, published), np.where(is_null, self.settings.threshold - 1, published)
            return convert_to_log(self.table.compute_probabilities(true, lower, upper))

        return None if self.settings.additive else NoiseModel(compute_log_likelihood, is_keyed=True)

    @override
    def protect_tables(self, dataset: Dataset, key: Key, context: StepContext) -> ProtectedTables:
        records = dataset.persons
        if self.columns:
            keys = RecordKeys(records.arrays[_KEY], self.table.modulus)
        else:
            keys = RecordKeys.from_run_key(records, key)
        seeds = self._compute_record_seeds(records, key) if self.settings.magnitude else None
        keyed_records = KeyedRecords(records, keys, seeds)
        (context.confidential_directory / self._file_name).write_text(self.confidential_inputs)
        perturbation = Perturbation(self.design, keyed_records, self.table, self.settings)
        if self._joint_fit:
            return self._joint_fit.fit_tables(perturbation.iterate_counts, dataset.invariant_values, context)
        if self.serves_requests:
            with context.progress.track_stage("Storing records for requests"):
                write_store(
                    context.confidential_directory, self.design, RecordStore(keyed_records, self.table, self.settings)
                )
        return perturbation.get_protected_tables()

    def _compute_record_seeds(self, records: Records, key: Key) -> Ints:
        """Return the integer that selects each record's factor in sums."""
        if self.columns:
            return record_keys.round_keys(records.arrays[_KEY], self.table.modulus)[0]
        # `RecordKeys.from_run_key` gives all records of a cell one key, and their errors would not cancel.
        seeds, stream = np.empty(len(records), np.uint32), Stream(key.derive_subkey("record factors"))
        seeds[np.lexsort(list(records.arrays.values()))] = stream.read_words(len(records))
        return seeds
