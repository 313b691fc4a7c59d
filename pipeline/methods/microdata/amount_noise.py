"""Additive and multiplicative noise on amounts, as a record step. Neither changes an amount's expected value."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Self, override

import numpy as np
from pydantic import Field, model_validator
from scipy.special import ndtri

from geography.arrays import Floats
from pipeline.config.base import FiniteFloat, Section
from pipeline.errors import InputError
from pipeline.model import Design
from pipeline.model.records import AMOUNT, Records
from pipeline.privacy.keys import Key
from pipeline.steps.coverage import DEFAULT_MIN_COUNT, Coverage
from pipeline.steps.error_models import AmountError, AmountStep, Heaping
from pipeline.steps.protocols import MethodSummary, StepContext, StepSettings
from pipeline.steps.record_sampling import assign_person_indices, draw_uniforms, round_to_decimals
from pipeline.tabular.parsing import MAX_AMOUNT

_MIN_RELATIVE_NOISE = 0.01  # of the median non-zero amount


class NoiseScale(Section):
    """The standard deviations of a normal term (`add`) and of a log-normal factor with mean 1 (`multiply`)."""

    add: Annotated[FiniteFloat, Field(ge=0, le=MAX_AMOUNT)] = 0
    multiply: Annotated[FiniteFloat, Field(ge=0, le=1)] = 0

    @model_validator(mode="after")
    def _validate_nonzero(self) -> Self:
        if not self.add and not self.multiply:
            raise ValueError("give add or multiply a standard deviation above 0")
        return self


class AmountNoiseSettings(Section):
    """The noise scale of each amount, by name."""

    amounts: Annotated[dict[str, NoiseScale], Field(min_length=1)]


@dataclass(frozen=True)
class _NoiseError(AmountError):
    scale: NoiseScale
    decimals: int

    @property
    @override
    def log_variance(self) -> float:
        return math.log1p(self.scale.multiply**2)

    @override
    def correct_moments(
        self, values: Floats, squares: Floats, *, keep_limits: bool, heaping: Heaping
    ) -> tuple[Floats, Floats]:
        # Random rounding adds 1/6 of a squared unit on average, but nothing to a 0 that is only multiplied.
        rounding_variance = 100.0**-self.decimals / 6 * ((values != 0) | (self.scale.add > 0))
        return values, (squares - self.scale.add**2 - rounding_variance) / (1 + self.scale.multiply**2)


class AmountNoise(AmountStep):
    """Perturbs each record's amounts independently, and rounds them randomly to their declared decimals."""

    summary = MethodSummary(
        "Noise on amounts",
        "Random noise is added to the listed amounts of each record. Counts do not change.",
    )
    settings: AmountNoiseSettings
    is_per_record = True

    def __init__(self, settings: StepSettings, design: Design, config_directory: Path) -> None:
        self.settings, self.design = AmountNoiseSettings.from_mapping(settings), design
        self._decimals = {name: design.get_amount(name).decimals for name in self.settings.amounts}
        self.coverage = Coverage(randomised=frozenset(AMOUNT + name for name in self.settings.amounts))
        scales = self.settings.amounts.items()
        self.amount_errors = {name: _NoiseError(scale, self._decimals[name]) for name, scale in scales}

    @override
    def get_public_settings(self) -> dict[str, Any]:
        return self.settings.model_dump(mode="json", exclude_defaults=True)

    @override
    def transform_records(self, records: Records, key: Key, context: StepContext) -> Records:
        with context.progress.track_stage("Adding noise to amounts"):
            records = assign_person_indices(records)
            for name, scale in self.settings.amounts.items():
                amounts, subkey = records.arrays[AMOUNT + name], key.derive_subkey("amount", name)
                if context.is_only_protection:
                    validate_noise_size("amount_noise", name, scale, amounts, self._decimals[name])
                if scale.multiply:
                    sigma = math.sqrt(self.amount_errors[name].log_variance)
                    normal_draws = ndtri(draw_uniforms(records, subkey.derive_subkey("factor")))
                    amounts = amounts * np.exp(sigma * normal_draws - sigma**2 / 2)
                if scale.add:
                    amounts = amounts + scale.add * ndtri(draw_uniforms(records, subkey.derive_subkey("term")))
                rounding_draws = draw_uniforms(records, subkey.derive_subkey("rounding"))
                amounts = round_to_decimals(amounts, self._decimals[name], rounding_draws)
                records = records.with_arrays({AMOUNT + name: amounts})
        return records


def validate_noise_size(
    method: str, name: str, scale: NoiseScale, amounts: Floats, decimals: int, remedy: str | None = None
) -> None:
    """Raise `InputError` if the noise is negligible relative to a typical or isolated amount, or is rounded away.

    `remedy` replaces the advice on `add` and `multiply`, for a `method` that has other keys.
    """
    magnitudes = np.abs(amounts[np.abs(amounts) > 0])
    median = float(np.median(magnitudes)) if len(magnitudes) else 0.0
    if math.hypot(scale.add, scale.multiply * median) < max(_MIN_RELATIVE_NOISE * median, 10.0**-decimals / 2):
        raise InputError(
            f"{method}: the noise on {name} is below {_MIN_RELATIVE_NOISE:.0%} of its median or below its last "
            f"decimal, so it would protect nothing. {remedy or 'Raise add or multiply'}"
        )
    values = np.sort(amounts[~np.isnan(amounts)])
    deviations = np.hypot(scale.add, scale.multiply * values)
    neighbour_counts = values.searchsorted(values + 3 * deviations) - values.searchsorted(values - 3 * deviations)
    is_exposed = (deviations < _MIN_RELATIVE_NOISE * np.abs(values)) & (neighbour_counts < DEFAULT_MIN_COUNT)
    if is_exposed.any():
        raise InputError(
            f"{method}: {is_exposed.sum():,} extreme values of {name} would stay recognisable, with noise below "
            f"{_MIN_RELATIVE_NOISE:.0%} of their size. {remedy or 'Set multiply'}, or top-code them with recode before "
            "this step"
        )
