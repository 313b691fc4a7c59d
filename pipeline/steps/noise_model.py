"""The distribution of a published cell given its true count, which a table step may declare for the risk metrics."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from geography import Level
from geography.arrays import Floats, Ints
from pipeline.model import NULL, Table

type CellLikelihood = Callable[[Table, Level, Ints, Ints], Floats]


@dataclass(frozen=True)
class NoiseModel:
    """What an attacker who knows all settings of a table step knows of its cells.

    Attributes:
        compute_log_likelihood: Maps a table, a level, true counts and published counts, which may be `NULL`, to
            log P(published | true). It may omit a term that does not depend on the true count.
        is_keyed: Whether cells that contain the same records have the same published count.
        covers_margins: Whether the likelihood applies to margins too. If not, they are sums of published cells.
    """

    compute_log_likelihood: CellLikelihood
    is_keyed: bool = False
    covers_margins: bool = True


def convert_to_log(probabilities: Floats) -> Floats:
    """Return the natural logarithm of `probabilities`, with -inf for 0."""
    with np.errstate(divide="ignore"):
        return np.log(probabilities, dtype=float)


def create_rounding_model(base: int, *, is_keyed: bool) -> NoiseModel:
    """Return the model of unbiased rounding to an adjacent multiple of `base`."""

    def compute_log_likelihood(table: Table, level: Level, true: Ints, published: Ints) -> Floats:
        return convert_to_log(np.maximum(1 - np.abs(published - true) / base, 0))

    return NoiseModel(compute_log_likelihood, is_keyed)


EXACT_CELLS = NoiseModel(
    lambda table, level, true, published: convert_to_log((published == true) | (published == NULL))
)
