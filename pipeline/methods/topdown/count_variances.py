"""The approximate variance of TopDown's protected counts, from the public budget alone."""

import numpy as np

from geography import Level
from pipeline.estimation.households.objective import compute_precision_ratio
from pipeline.methods.topdown.budget import Budget
from pipeline.methods.topdown.planner.assumptions import sample_areas
from pipeline.methods.topdown.planner.model import is_determined
from pipeline.model import Design, Query

_MIN_PRECISION = 1e-9  # of a query that is not measured


def compute_count_variance(design: Design, budget: Budget, query: Query, level: Level) -> float:
    """Return the variance of a linear estimate of a cell of `query` in a typical area of `level`.

    `design` is that of `budget`, on the measured spine. Non-negativity and the prior lower that of a small count.
    """
    spine = design.hierarchy.spine
    ratios = np.array([compute_precision_ratio(query, measured) for measured in budget.queries])
    variances, child_precision = np.zeros(len(spine)), _MIN_PRECISION  # from each area and its descendants
    for depth, layout in reversed(list(enumerate(budget.layouts))):
        if is_determined(design, design.exact_invariants, query, spine[depth]):
            break
        precisions = (layout.precisions @ ratios[layout.query_indices])[layout.profile]
        is_measured = layout.is_measured.any(axis=1)  # an only child shares the measurements of its parent
        variances[depth] = 1 / (child_precision + (precisions[is_measured].mean() if is_measured.any() else 0))
        child_precision = len(spine[max(depth - 1, 0)]) / (len(spine[depth]) * variances[depth])
    loadings = sample_areas(design.hierarchy, design.get_level(level.name))[1]
    return float(np.mean(loadings @ variances))
