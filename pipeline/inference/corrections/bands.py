"""The intervals that a public-use file shows of one amount, traced back through the steps that changed it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from geography.arrays import Floats, Ints
from pipeline.errors import InputError, prefix_errors
from pipeline.steps.error_models import AmountError

_QUANTILE_COUNT = 1024  # of the dither
_LAYER_COUNT = 8  # into which they are merged where the amount is continuous

type NamedErrors = Sequence[tuple[str, AmountError]]  # each with the prefix of its messages, the last step's first


@dataclass(frozen=True, eq=False)
class Bands:
    """Inclusive bounds on each record's true amount or, if a step dithered it, on that step's input plus the dither.

    Attributes:
        lower: The lower bounds, which may be infinite.
        upper: The upper bounds, which may be infinite.
        edge_offsets: The sums of `AmountError.compute_edge_offsets`.
        scale: The number of the amount's smallest units in 1.
        dither_radius: That of the step that dithered the amount, or 0.
        earlier_errors: The errors of the steps before that one.
    """

    lower: Floats
    upper: Floats
    edge_offsets: Floats
    scale: int
    dither_radius: float = 0
    earlier_errors: NamedErrors = ()

    @classmethod
    def from_values(cls, values: Floats, errors: NamedErrors, scale: int) -> Self:
        """Return the bands of the published `values`, or raise `InputError` if one of `errors` is unbounded."""
        lower, upper, offsets = values, values, np.zeros(len(values))
        for position, (prefix, error) in enumerate(errors, 1):
            with prefix_errors(prefix):
                lower, upper = error.find_intervals(lower, upper)
            offsets += error.compute_edge_offsets(lower, upper)
            if error.dither_radius:
                return cls(lower, upper, offsets, scale, error.dither_radius, errors[position:])
        return cls(lower, upper, offsets, scale)

    def find_true_intervals(self, lower: Floats, upper: Floats, margin: Floats | None = None) -> tuple[Floats, Floats]:
        """Map bounds like those of the bands to inclusive bounds on the true amount.

        They are first widened by `margin`, which defaults to the dither's radius, so that they are certain.
        """
        if not self.dither_radius:
            return lower, upper
        margin = np.array(self.dither_radius) if margin is None else margin
        lower = np.ceil((lower - margin) * self.scale) / self.scale
        upper = np.floor((upper + margin) * self.scale) / self.scale
        for prefix, error in self.earlier_errors:
            with prefix_errors(prefix):
                if error.dither_radius:
                    raise InputError("a later step dithered the amount again. Use fit_regression")
                lower, upper = error.find_intervals(lower, upper)
        return lower, upper

    def compute_layers(self) -> tuple[Floats, Floats]:
        """Return nested intervals, of shape [2, layer, record], and their weights, of shape [layer, record].

        The probability of a record's band given a true amount is proportional to the weight of the layers that contain
        the amount. Their margins are quantiles of the dither. An empty layer has weight 0, and the bounds of the first.
        """
        if not self.dither_radius:
            return np.array([[self.lower], [self.upper]]), np.ones((1, len(self.lower)))
        quantiles = 1 - np.sqrt(2 * np.arange(_QUANTILE_COUNT // 2) / _QUANTILE_COUNT)
        margins = self.dither_radius * np.concatenate([quantiles, -quantiles[::-1]])
        _, distinct, indices = np.unique(self.lower, return_index=True, return_inverse=True)
        bounds = np.array(self.find_true_intervals(self.lower[distinct], self.upper[distinct], margins[:, None]))
        is_empty = (bounds[0] > bounds[1]) | (bounds[0] == np.inf) | (bounds[1] == -np.inf)
        starts = _find_changes(bounds)
        if len(starts) > 2 * _LAYER_COUNT:  # a top code has a large probability, so its own weight stays exact
            regular_starts = np.arange(0, _QUANTILE_COUNT, _QUANTILE_COUNT // _LAYER_COUNT)
            starts = np.union1d(regular_starts, _find_changes(np.array([*np.isinf(bounds), is_empty])))
        sizes = np.diff(starts, append=_QUANTILE_COUNT)
        bounds, is_empty = bounds[:, starts + sizes // 2], is_empty[starts + sizes // 2]
        return np.where(is_empty, bounds[:, :1], bounds)[:, :, indices], (sizes[:, None] * ~is_empty)[:, indices] * 1.0


def _find_changes(values: Floats) -> Ints:
    """Return 0 and each index on axis 1 at which the three-dimensional `values` differ from those before."""
    return np.flatnonzero(np.append(True, (values[:, 1:] != values[:, :-1]).any(axis=(0, 2))))
