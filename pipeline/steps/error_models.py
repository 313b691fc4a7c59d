"""What a step with public parameters tells an analyst about its errors. The corrections read nothing else of it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from geography import Level
from geography.arrays import Floats
from pipeline.errors import InputError
from pipeline.model import Table
from pipeline.privacy.distributions import Distribution
from pipeline.steps.protocols import RecordStep, StepSettings, TableStep


class Heaping(Enum):
    """An assumption on where the true amounts lie within a step's resolution, which its output does not identify."""

    NONE = auto()  # they have a smooth density
    AT_VALUES = auto()  # all are values that the step leaves unchanged, such as multiples of a rounding step
    AT_EDGES = auto()  # all are at the closed edge of a band


class AmountError(ABC):
    """The error that one step adds to one amount. Each method maps from the step's output back to its input."""

    @property
    def depends_on_heaping(self) -> bool:
        """Whether the result of `correct_moments` can depend on `heaping`."""
        return False

    @property
    def dither_radius(self) -> float:
        """The greatest magnitude of the triangular noise that is added to the input before it is banded."""
        return 0

    @property
    def log_variance(self) -> float:
        """The variance of the logarithm of a log-normal factor of the input, whose mean is 1."""
        return 0

    @abstractmethod
    def correct_moments(
        self, values: Floats, squares: Floats, *, keep_limits: bool, heaping: Heaping
    ) -> tuple[Floats, Floats]:
        """Map unbiased estimates of each output and of its square to those of the input, or raise `InputError`.

        With `keep_limits`, they are of the input after any top-coding and bottom-coding by this step.
        """

    def find_intervals(self, lower: Floats, upper: Floats) -> tuple[Floats, Floats]:
        """Map inclusive bounds on each output to those on the input plus any dither, or raise `InputError`."""
        raise InputError("its error is random, so a published value is not an interval. Use fit_regression")

    def compute_edge_offsets(self, lower: Floats, upper: Floats) -> Floats:
        """Return the mean input under `Heaping.AT_EDGES` less that under `NONE`, for a result of `find_intervals`."""
        return np.zeros(len(lower))


class AmountStep(RecordStep):
    """A record step that changes amounts by a public rule.

    Attributes:
        amount_errors: The error of each amount that it changes, by name.
    """

    amount_errors: Mapping[str, AmountError]

    @classmethod
    def restore_settings(cls, public_settings: StepSettings) -> StepSettings:
        """Return a manifest's `public_settings` with each omitted key whose implied value is not today's default."""
        return public_settings


class CellNoise(NamedTuple):
    """The noise on one table at one level. It has mean 0, and does not depend on the true counts.

    Attributes:
        variances: Of shape [area, cell], without margins.
        distribution: That of each cell's independent noise, or None if exact invariants make the cells dependent.
    """

    variances: Floats
    distribution: Distribution | None


class AdditiveNoiseStep(TableStep):
    """A table step that publishes the true counts plus noise of a public distribution."""

    @abstractmethod
    def describe_noise(self, table: Table, level: Level) -> CellNoise:
        """Return the noise on the counts of `table` at `level`, which is one of its levels."""
