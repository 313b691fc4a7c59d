"""Varies the prior between draws, so that they include its misspecification.

The prior's error is shared by all leaves, so it dominates the noise in a statistic of many. Drawing each table under
another plausible prior puts that error in every statistic: Siddique, Harel and Crespi's multiple-model imputation. It
vanishes where the measurements determine the counts. The perturbations oscillate, since a chain follows them with a
lag, and would learn a lasting one.
"""

import math
from collections.abc import Iterator
from itertools import count
from typing import NamedTuple

import numpy as np

from geography.arrays import Floats
from pipeline.inference.posterior.classes import MAX_CLASSES
from pipeline.inference.posterior.model import Model

_PERIOD, _RARE_PERIOD = 20, 100  # in iterations. A rare cell's sum over a large area changes slowly
# The amplitudes are empirical. `benchmarks.posterior` measures the coverage that they give.
_COMMON_SLOPE, _SLOPE_DEVIATION, _OFFSET_DEVIATION, _RARE_SLOPE = 0.17, 0.33, 0.04, 0.3
# The range leans upward: a negative binomial count has more clusters of one person than households do.
_MIN_DISPERSION_FACTOR, _MAX_DISPERSION_FACTOR = 0.3, 4.5
_FULL_AMPLITUDE_SIZE_VARIANCE = 0.09


class Tilts(NamedTuple):
    """Terms that are added to the log weights of the leaves.

    Attributes:
        slopes: Of each class's log weight on the effects of all classes, [class, class].
        offsets: Those of each leaf's off-spine areas, [class, leaf]. Their boundaries follow differences between
            neighbours, which add up along a boundary.
        common_slope: A term of every slope. It changes how rare cells grow with a leaf's size, and so every covariance
            of counts, which independent slopes hardly do.
        rare_slope: Of a rare cell's log rate in a parent of leaves, on its class's log share there. The common cells
            determine a class's effect, and the rare ones may be more or less segregated.
    """

    slopes: Floats
    offsets: Floats
    common_slope: float = 0.0
    rare_slope: float = 0.0


def compute_size_scale(size_variance: float) -> float:
    """Return the multiplier of `Tilts.offsets` and `Tilts.common_slope`, which change the leaves' sizes.

    `size_variance` is the variance of the leaves' log sizes that the covariates do not explain. If it is small, the
    unit counts nearly determine the sizes, which then cannot differ much across an off-spine boundary.
    """
    return math.sqrt(min(size_variance / _FULL_AMPLITUDE_SIZE_VARIANCE, 1.0))


def iterate_perturbations(model: Model, rng: np.random.Generator) -> Iterator[tuple[float, Tilts]]:
    """Yield the factor of the fixed dispersions, and tilts, for each iteration. Periods draw new tilts."""
    labels = model.map_off_spine_areas()
    for start in count(step=_PERIOD):
        slopes = rng.normal(0, _SLOPE_DEVIATION, (MAX_CLASSES, MAX_CLASSES))
        offsets = np.zeros((MAX_CLASSES, len(model.levels[-1])), np.float32)
        for areas in labels:  # a term for all classes and one for each. The last column is for leaves in no area
            terms = rng.normal(0, _OFFSET_DEVIATION, (1 + MAX_CLASSES, areas.max() + 2))
            offsets += (terms[0] + terms[1:]).take(areas, 1)
        for index in range(_PERIOD):
            sine, cosine = math.sin(angle := 2 * math.pi * index / _PERIOD), math.cos(angle)
            rare_slope = _RARE_SLOPE * math.sin(2 * math.pi * (start + index) / _RARE_PERIOD)
            factor = _MAX_DISPERSION_FACTOR * (_MIN_DISPERSION_FACTOR / _MAX_DISPERSION_FACTOR) ** ((1 - sine) / 2)
            yield factor, Tilts(slopes * cosine, offsets * cosine, _COMMON_SLOPE * cosine, rare_slope)
