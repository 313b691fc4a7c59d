"""The public counts that predict an area's population."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from geography import Level
from geography.arrays import Bools, Floats, Ints

_PSEUDOCOUNT = 0.3  # added to each count of units, since an area with none may still be populated

Predictor = tuple[Bools, Ints]  # the mask of the cells that it covers, and its count in each leaf


@dataclass(frozen=True, eq=False)
class Hints:
    """The predicted sizes of a range of areas.

    A *stratum* is the set of cells that one count predicts, such as household residents by housing units.
    """

    stratum_of_cell: Ints
    categories: Ints  # [attribute, cell]
    log_sizes: Floats  # [area, stratum]

    def slice_areas(self, first: int, last: int) -> Hints:
        """Return the hints of the areas in `range(first, last)`."""
        return Hints(self.stratum_of_cell, self.categories, self.log_sizes[first:last])


def compute_hints(level: Level, shape: tuple[int, ...], predictors: Sequence[Predictor]) -> Hints:
    """Return the hints of `level` for a schema of `shape`. Each cell uses the first predictor that covers it."""
    used, strata = np.unique(np.argmax([mask for mask, _ in predictors], axis=0), return_inverse=True)
    log_sizes = np.empty((len(level), len(used)), np.float32)
    for stratum, index in enumerate(used):
        sums = level.sum_leaves(predictors[index][1])
        log_sizes[:, stratum] = np.log(sums + _PSEUDOCOUNT, dtype=np.float32)
    return Hints(strata, np.indices(shape, np.int32).reshape(len(shape), len(strata)), log_sizes)
