"""Permanent multiplicative noise for tables of sums, as in the Quarterly Workforce Indicators.

Each contributor has one factor, for all their records and all releases, so no averaging or differencing removes it.
Format version 1 of the secret fixes the map from an id to its factor: changing that would give each a second factor.
"""

from pathlib import Path
from typing import Self, override

import numpy as np
from pydantic import Field, model_validator

from geography.arrays import Floats, Ints
from pipeline.errors import InputError
from pipeline.methods.cellkey.record_keys import read_ids
from pipeline.methods.microdata.amount_noise import NoiseScale, validate_noise_size
from pipeline.methods.microdata.factor_disclosure import count_derivable_factors
from pipeline.model import Design
from pipeline.model.records import AMOUNT, Column, Records
from pipeline.privacy.keys import Key, Stream, hash_texts
from pipeline.steps.coverage import Coverage
from pipeline.steps.noise_secret import FactorSettings, read_noise_secret
from pipeline.steps.protocols import MethodSummary, RecordStep, StepContext, StepSettings
from pipeline.steps.record_sampling import assign_person_indices, draw_words
from pipeline.tabular.source import RowBatch

_ID_KEY = Key(bytes(32))  # public: it only turns an id into a counter, which the secret then encrypts


class PermanentNoiseSettings(FactorSettings):
    """The factors' settings, the column of the `contributor` ids, and the file of the `secret`."""

    contributor: str | None = None
    secret: Path | None = Field(default=None, exclude=True)  # the ledger compares the results, so the file may move

    @model_validator(mode="after")
    def _validate_secret(self) -> Self:
        if self.secret and not self.contributor:
            raise ValueError("secret needs contributor, the column of the ids that select the factors")
        return self


class PermanentNoise(RecordStep):
    """Multiplies an amount by its contributor's factor, which has mean 1 and is at least `min_distortion` from it."""

    summary = MethodSummary(
        "Permanent multiplicative noise",
        "Each contributor's amounts are multiplied by a confidential factor, which is the same in every release. "
        "Counts do not change, an amount of 0 stays 0, and the ratios of one contributor's amounts are not hidden.",
    )
    settings: PermanentNoiseSettings
    is_per_record = protects_sums_alone = True
    settings_ignored_in_studies = ("secret",)

    def __init__(self, settings: StepSettings, design: Design, config_directory: Path) -> None:
        self.settings = parsed = PermanentNoiseSettings.from_mapping(settings)
        self.design, self._decimals = design, design.get_amount(parsed.amount).decimals
        self.coverage = Coverage(randomised=frozenset([AMOUNT + parsed.amount]))
        self._id_column = f"contributor id of {parsed.amount}"
        if parsed.contributor:
            self.columns = {self._id_column: Column(parsed.contributor, _read_contributors, is_per_row=True)}
        secret_path = parsed.secret and config_directory / parsed.secret.expanduser()
        self._secret = read_noise_secret(secret_path, parsed) if secret_path else None
        if self._secret:
            self.confidential_inputs = self._secret.derive_subkey("identity").secret.hex()

    @override
    def validate_publishable(self) -> None:
        if not self._secret:
            raise InputError(
                "permanent_noise needs factors that stay the same from release to release, since fresh ones could be "
                'averaged away. Give contributor = "COLUMN", and secret = "FILE" from `tallyveil secret`'
            )
        if (name := self.settings.amount) in self.design.sections.output.public_use:
            cause = f"a contributor's records share one factor, which round values of {name} would disclose"
            raise InputError(f"output.public_use: after permanent_noise, {cause}. Drop the column, or use amount_noise")

    @override
    def transform_records(self, records: Records, key: Key, context: StepContext) -> Records:
        name, scale = self.settings.amount, 10**self._decimals
        with context.progress.track_stage("Distorting amounts"):
            if self.columns:
                contributors = records.arrays[self._id_column]
            else:
                records = assign_person_indices(records)
                contributors = draw_words(records, key.derive_subkey("contributors"))
            distortions = draw_distortions(self._secret or key, contributors, self.settings)
            units = np.rint(records.arrays[AMOUNT + name] * scale)
            if context.is_only_protection:
                self._validate_amounts(records, contributors, units)
            # Rounding away from the true amount keeps the least distance, and is symmetric, so it has no bias.
            changes = np.sign(units * distortions) * np.ceil(np.abs(units * distortions))
            if coarse_count := np.count_nonzero(np.abs(changes) > 2 * float(self.settings.max_distortion) * abs(units)):
                cause = f"rounding changed {coarse_count:,} small values of {name} by over twice max_distortion"
                context.notes.append(f"{cause}; `times` under [amounts.{name}] gives it smaller units")
        return records.with_arrays({AMOUNT + name: ((units + changes) / scale).round(self._decimals) + 0.0})

    def _validate_amounts(self, records: Records, contributors: Ints, units: Floats) -> None:
        """Raise `InputError` if the amounts, in their smallest `units`, are too small or too round to be hidden."""
        name, scale = self.settings.amount, NoiseScale(multiply=float(self.settings.min_distortion))
        validate_noise_size("permanent_noise", name, scale, units, 0, remedy="Raise min_distortion")
        span = 2 * float(self.settings.max_distortion)
        if derivable_count := count_derivable_factors(self.design, records, contributors, units, span):
            raise InputError(
                f"permanent_noise: {derivable_count:,} contributors are alone in several cells whose true sums of "
                f"{name} are round, which would disclose their factors and amounts. Put amount_noise before this "
                "step, or use coarser tables"
            )


def draw_distortions(key: Key, contributors: Ints, bounds: FactorSettings) -> Floats:
    """Return each factor minus 1. Its sign is fair, and its density falls linearly from the least size to 0."""
    bits = Stream(key).read_further_bits(contributors, 0)
    lower, upper = float(bounds.min_distortion), float(bounds.max_distortion)
    sizes = upper - (upper - lower) * np.sqrt(((bits >> np.uint64(12)) + 0.5) / 2**52)
    distortions: Floats = np.maximum(sizes, lower) * np.where(bits & np.uint64(1), 1, -1)
    return distortions


def _read_contributors(batch: RowBatch, column: str) -> Ints:
    return (hash_texts(_ID_KEY, read_ids(batch, column)) >> np.uint64(1)).astype(np.int64)
