"""Split sampling by the shifting method (Chan, Mátyás and Reguly, 2025): each subsample has its own bands.

A record shows only a wide band of its amount. The bands of the subsamples are shifted against each other, so together
they identify the distribution at a resolution of `width / splits`.

Shifts alone leave the mean error dependent on an amount's position within that resolution, so amounts that are heaped
on band edges come out too high. A triangular dither of up to one resolution gives the error the same mean and variance
for every amount. Random rounding to the resolution would do so only for the mean.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, override

import numpy as np
from pydantic import Field, StrictBool

from geography.arrays import Floats, Ints
from pipeline.config.base import FiniteFloat, NonNegativeInt, Section
from pipeline.errors import InputError, prefix_errors
from pipeline.methods.microdata.amount_noise import NoiseScale, validate_noise_size
from pipeline.model import Design
from pipeline.model.records import AMOUNT, Records
from pipeline.privacy.keys import Key
from pipeline.steps.coverage import DEFAULT_MIN_COUNT, Coverage
from pipeline.steps.error_models import AmountError, AmountStep, Heaping
from pipeline.steps.protocols import MethodSummary, StepContext, StepIdentity, StepSettings
from pipeline.steps.record_sampling import assign_person_indices, draw_uniforms, draw_words
from pipeline.tabular.parsing import MAX_AMOUNT

_EDGE_GAP = 2.0**-10  # in units; turns the open interval of a dithered amount into a closed one


class SplitBands(Section):
    """The `width` of every band, the number of subsamples, and whether amounts are dithered before they are banded."""

    width: Annotated[FiniteFloat, Field(gt=0, le=MAX_AMOUNT)]
    splits: Annotated[NonNegativeInt, Field(ge=2, le=1000)] = 10
    dither: StrictBool = True


class SplitSampleSettings(Section):
    """The bands of each amount, by name."""

    amounts: Annotated[dict[str, SplitBands], Field(min_length=1)]


@dataclass(frozen=True)
class _ShiftedBands(AmountError):
    """Bands of `width` units of `1 / scale`. The one that starts at s is published as `s + width // 2`."""

    width: int
    splits: int
    scale: int
    is_dithered: bool

    @property
    def resolution(self) -> int:
        """The distance in units between the starts of the bands of adjacent subsamples."""
        return self.width // self.splits

    @property
    @override
    def depends_on_heaping(self) -> bool:
        return not self.is_dithered

    @property
    @override
    def dither_radius(self) -> float:
        return self.resolution / self.scale * self.is_dithered

    def find_starts(self, units: Floats, subsamples: Ints) -> Floats:
        """Return the start of the band that contains each of `units`, in its subsample."""
        starts: Floats = units - (units - subsamples * self.resolution) % self.width
        return starts

    def add_dither(self, units: Floats, triangular_draws: Floats) -> Floats:
        """Return the units to band, for draws in (-1, 1). An odd width has a floored midpoint, so it adds half."""
        dithered: Floats = units + np.floor(self.width % 2 / 2 + self.resolution * triangular_draws)
        return dithered

    def find_dithered_range(self, starts: Floats) -> tuple[Floats, Floats]:
        """Return the least and the greatest units that the dither can move into the band at each of `starts`."""
        return starts - self.resolution + 1 - self.width % 2, starts + self.width + self.resolution - 1

    @override
    def correct_moments(
        self, values: Floats, squares: Floats, *, keep_limits: bool, heaping: Heaping
    ) -> tuple[Floats, Floats]:
        if self.is_dithered:
            return values, squares - (self.width**2 + 2 * self.resolution**2) / 12 / self.scale**2
        # The error is uniform over the band, on a grid of the spacing of the amounts.
        spacing = 1 if heaping is Heaping.NONE else self.resolution
        bias = (self.width // 2 - (self.width - spacing) / 2) / self.scale
        variance = (self.width**2 - spacing**2) / 12 / self.scale**2
        return values - bias, squares - 2 * bias * values + bias**2 - variance

    @override
    def find_intervals(self, lower: Floats, upper: Floats) -> tuple[Floats, Floats]:
        if (lower < upper).any():
            raise InputError("a later step hides which bands some records had. The release must recode first")
        midpoints = np.rint(lower * self.scale)
        if self.is_dithered:
            radius = self.width / 2 - _EDGE_GAP
            return (midpoints - radius) / self.scale, (midpoints + radius) / self.scale
        starts = midpoints - self.width // 2
        return starts / self.scale, (starts + self.width - 1) / self.scale

    @override
    def compute_edge_offsets(self, lower: Floats, upper: Floats) -> Floats:
        return np.full(len(lower), 0 if self.is_dithered else (1 - self.resolution) / 2 / self.scale)


class SplitSample(AmountStep):
    """Assigns each record to a random subsample, and replaces its amount by the midpoint of that subsample's band."""

    summary = MethodSummary(
        "Split sampling",
        "Each listed amount is replaced by the midpoint of a band that contains it. Random subsamples have shifted "
        "bands. Counts do not change.",
    )
    settings: SplitSampleSettings
    amount_errors: dict[str, _ShiftedBands]
    is_per_record = True

    def __init__(self, settings: StepSettings, design: Design, config_directory: Path) -> None:
        self.settings, self.design, self.amount_errors = SplitSampleSettings.from_mapping(settings), design, {}
        for name, bands in self.settings.amounts.items():
            with prefix_errors(f"amounts.{name}"):
                scale = 10 ** design.get_amount(name).decimals
                if (width := round(bands.width * scale)) % bands.splits or width / scale != bands.width:
                    cause = f"width / splits = {bands.width / bands.splits:g} has more decimals than the amount"
                    raise InputError(f"{cause}. Make width a multiple of splits, or raise the amount's decimals")
            self.amount_errors[name] = _ShiftedBands(width, bands.splits, scale, bands.dither)
        self.coverage = Coverage(randomised=frozenset(AMOUNT + name for name in self.settings.amounts))

    @classmethod
    @override
    def restore_settings(cls, public_settings: StepSettings) -> StepSettings:
        return {"amounts": {name: {"dither": False, **bands} for name, bands in public_settings["amounts"].items()}}

    @classmethod
    @override
    def get_summary(cls, public_settings: StepSettings) -> MethodSummary:
        if not any(bands.get("dither") for bands in public_settings.get("amounts", {}).values()):
            return cls.summary
        dither = "With dither, an amount first moves at random by up to width / splits, so it can leave its band."
        return cls.summary._replace(description=f"{cls.summary.description} {dither}")

    @override
    def get_identity(self, entry: StepSettings, stored_entry: StepSettings | None) -> StepIdentity:
        """A finished run may predate `dither`."""
        return super().get_identity({**entry, "amounts": (stored_entry or {}).get("amounts", entry["amounts"])}, None)

    @override
    def get_public_settings(self) -> dict[str, Any]:
        return self.settings.model_dump(mode="json")

    @override
    def transform_records(self, records: Records, key: Key, context: StepContext) -> Records:
        with context.progress.track_stage("Banding amounts"):
            records = assign_person_indices(records)
            for name, bands in self.amount_errors.items():
                amounts, decimals = records.arrays[AMOUNT + name], self.design.get_amount(name).decimals
                # The members of a household can repeat one amount, which the intersection of their bands would show.
                words = draw_words(records, key.derive_subkey("subsample", name), by_household=True)
                subsamples = words * np.int64(bands.splits) >> 32
                units = np.rint(amounts * bands.scale)
                if context.is_only_protection:
                    scale = NoiseScale(add=self.settings.amounts[name].width / 12**0.5)
                    validate_noise_size("split_sample", name, scale, amounts, decimals, remedy="Raise width")
                    _validate_band_sizes(name, np.sort(units[~np.isnan(units)]), bands)
                if bands.is_dithered:
                    subkeys = (key.derive_subkey("dither", name, index) for index in range(2))
                    first, second = (draw_uniforms(records, subkey, by_household=True) for subkey in subkeys)
                    units = bands.add_dither(units, first - second)
                starts = bands.find_starts(units, subsamples)
                midpoints = ((starts + bands.width // 2) / bands.scale).round(decimals) + 0.0
                records = records.with_arrays({AMOUNT + name: midpoints})
        return records


def _validate_band_sizes(name: str, sorted_units: Floats, bands: _ShiftedBands) -> None:
    """Raise `InputError` if a band of any subsample contains the true amounts of too few records, but not of none.

    Checking every subsample, and not only those that were drawn, means that running again cannot select a draw.
    """
    cells = np.unique(sorted_units - sorted_units % bands.resolution)
    for subsample in range(bands.splits):
        starts = bands.find_starts(cells, np.array(subsample))
        ranges = [(starts, starts + bands.width - 1)]
        if bands.is_dithered:
            ranges += [bands.find_dithered_range(starts + shift * bands.width) for shift in (-1, 0, 1)]
        lower, upper = np.hstack(ranges)
        counts = sorted_units.searchsorted(upper, "right") - sorted_units.searchsorted(lower)
        if ((counts > 0) & (counts < DEFAULT_MIN_COUNT)).any():
            raise InputError(
                f"split_sample: a band of {name} would contain the amounts of fewer than {DEFAULT_MIN_COUNT} records, "
                "and so identify them. Top-code and bottom-code it with recode before this step, or raise width"
            )
