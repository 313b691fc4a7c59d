"""Newton's method on one sibling's multipliers, for the few fits in which iterative scaling is slow.

That happens where three or more partitions nearly determine the same sum and disagree on it, as the noisy counts of an
earlier release and new measurements do. The objective is that of `pipeline.estimation.sparse.scaling`.
"""

import numpy as np

from geography.arrays import Floats, Ints
from pipeline.estimation.sparse.partitions import sum_groups
from pipeline.estimation.sparse.scaling import Margins

_MAX_SIBLINGS, _MAX_GROUPS, _MAX_STEPS = 32, 3000, 12
_RIDGE = 1e-9  # relative; exact sums may be linearly dependent
_MAX_EXPONENT = 30


def refine_siblings(counts: Floats, margins: Margins, tolerance: float) -> None:
    """Update `counts` and `margins.targets` in place, for the siblings with the largest residuals.

    The parent's multipliers stay fixed, so the counts no longer sum exactly to the parent.
    """
    if margins.offsets[-1] > _MAX_GROUPS or not len(margins.labels):
        return
    scales = margins.scales.repeat(np.diff(margins.offsets))
    residuals = (np.abs(margins.targets - sum_groups(counts, *margins[:2])) / scales[:, None]).max(axis=0)
    groups = np.where(margins.labels >= 0, margins.labels + margins.offsets[:-1, None], margins.offsets[-1])
    for sibling in np.argsort(-residuals, kind="stable")[:_MAX_SIBLINGS]:
        arrays = counts[:, sibling], margins.targets[:, sibling], margins.variances[:, sibling]
        for _ in range(_MAX_STEPS):
            if not _take_step(groups, *arrays, tolerance * scales):
                break


def _take_step(groups: Ints, counts: Floats, targets: Floats, variances: Floats, tolerances: Floats) -> bool:
    """Take one damped step, or return False if there is none to take. `groups` is [partition, cell]."""
    size = len(targets) + 1  # the last group stands for the cells that a partition leaves out
    sums = np.bincount(groups.ravel(), np.tile(counts, len(groups)), size)[:-1]
    if (np.abs(residuals := targets - sums) < tolerances).all():
        return False
    pairs = (groups[:, None] * size + groups).ravel()
    hessian = np.bincount(pairs, np.tile(counts, len(groups) ** 2), size**2).reshape(size, size)[:-1, :-1]
    direction = np.linalg.solve(hessian + np.diag(variances + _RIDGE * (sums + 1)), residuals)
    exponents = np.append(direction, 0)[groups].sum(axis=0)
    for length in 0.5 ** np.arange(30):
        step = np.clip(length * exponents, None, _MAX_EXPONENT)
        linear_gain = length * direction @ residuals
        if counts @ (np.expm1(step) - step) + length**2 / 2 * variances @ direction**2 < 0.9 * linear_gain:
            counts *= np.exp(np.maximum(step, -_MAX_EXPONENT))
            targets -= length * variances * direction
            return True
    return False
