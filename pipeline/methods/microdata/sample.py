"""Bernoulli sampling as a record step: each person or household is selected independently of all others."""

from pathlib import Path
from typing import Any, Literal, Self, override

import numpy as np
from pydantic import StrictBool, model_validator

from pipeline.config.base import PositiveFraction, Section
from pipeline.errors import InputError
from pipeline.model import Design
from pipeline.model.records import COUNT, HOUSEHOLD, WEIGHT, WEIGHT_UNITS, Records
from pipeline.privacy.keys import Key
from pipeline.steps.coverage import Coverage
from pipeline.steps.protocols import MethodSummary, RecordStep, StepContext, StepSettings
from pipeline.steps.record_sampling import assign_person_indices, draw_words, round_weights

_MAX_PROTECTIVE_RATE = 0.5  # above it, a person who is unique in the sample is probably unique in the population


class SampleSettings(Section):
    """The selection probability, the sampling unit, and whether the sample is weighted by 1 / `rate`."""

    rate: PositiveFraction
    unit: Literal["persons", "households"] = "persons"
    weights: StrictBool = True

    @model_validator(mode="after")
    def _validate_rate(self) -> Self:
        if not 1e-6 <= self.rate < 1:
            raise ValueError('rate is the share that is kept, from 0.000001 to below 1. Write "0.05" for 5%')
        return self


class Sample(RecordStep):
    """Keeps each person or household with probability `rate`."""

    summary = MethodSummary(
        "Sampling",
        "A random sample of the records is kept. This step does not change their values.",
    )
    settings: SampleSettings
    drops_records = True

    def __init__(self, settings: StepSettings, design: Design, config_directory: Path) -> None:
        self.settings, self.design = SampleSettings.from_mapping(settings), design
        self.is_per_record = self.splits_households = self.settings.unit == "persons"
        self.adds_weights, self.requires_household_ids = self.settings.weights, not self.is_per_record
        if self.settings.rate <= _MAX_PROTECTIVE_RATE:
            self.coverage = Coverage(randomised=frozenset([COUNT]))

    @override
    def get_public_settings(self) -> dict[str, Any]:
        return self.settings.model_dump(mode="json")

    @override
    def validate_records(self, records: Records) -> None:
        super().validate_records(records)
        if self.settings.unit == "households" and HOUSEHOLD not in records.arrays:
            raise InputError("a sample of households needs their ids. Name data.household")

    @override
    def transform_records(self, records: Records, key: Key, context: StepContext) -> Records:
        rate, by_household = self.settings.rate, self.settings.unit == "households"
        with context.progress.track_stage("Sampling"):
            records = assign_person_indices(records)
            is_selected = draw_words(records, key.derive_subkey("take"), by_household) < int(rate * 2**32)
            sample = records.take_rows(np.flatnonzero(is_selected))
            context.notes.append(f"sampled {len(sample):,} of {len(records):,} records")
            if not self.adds_weights:
                return sample
            weights = sample.arrays.get(WEIGHT, np.full(len(sample), WEIGHT_UNITS)) / float(rate)
            return round_weights(sample, weights, key.derive_subkey("weights"))
