"""Other sums of the base cells that agree with every published sum, and are 0 in some small base cells.

A witness for a count can empty a base cell only if its sum can be 0. Under the true sums few can, so where most base
cells hold one unit, no unit could move, although a reader cannot tell which of them have an amount.
"""

import numpy as np
from threadpoolctl import threadpool_limits

from geography.arrays import Bools, Floats, Ints
from pipeline.methods.suppress.area_matrices import FOLD_COUNT, create_membership_rows, split_groups
from pipeline.methods.suppress.lattice import LatticeRounder
from pipeline.steps.cell_system import CellSystem

_MAX_GROUP_SIZE = 600  # base cells in one dense matrix
_MIN_BASES_PER_ROW = 3.5  # a smaller group gets twice as many folds, so that more of its sums are free
_MOVABLE_THRESHOLDS = 3  # the units that each published cell should be able to give up, in multiples of the threshold
_MIN_RATIO = 0.05  # of a sum that is not set to 0 to the true one, so that rounding leaves it non-negative
_DEFICIT_BASE = 4.0  # a row weighs this many times as much as one whose deficit is smaller by 1
_TOLERANCE = 1e-9


def list_alternative_sums(system: CellSystem, base_sums: Ints, threshold: int) -> list[Ints]:
    """Return non-negative integer sums of the base cells that add up to the same published sums as `base_sums`.

    Each base cell has its true sum in at least one of them, so that its contributors cannot refute them all. Only
    positive sums change. The result is `[base_sums]` if no base cell below `threshold` needs to be 0, or none can.
    """
    alternatives, is_small = np.tile(base_sums, (2 * FOLD_COUNT, 1)), system.base_counts < threshold
    deficits = _MOVABLE_THRESHOLDS * threshold - system.sum_by_cell(system.base_counts - (base_sums > 0))
    with threadpool_limits(1):  # so that rounding errors do not depend on the thread count
        for group in split_groups(system.area_of_base, np.flatnonzero(base_sums), _MAX_GROUP_SIZE):
            group = group[np.argsort(base_sums[group], kind="stable")]
            cells, matrix = create_membership_rows(system.cells_of_base[group, : len(system.slices)])
            if not (is_small[group] & matrix[deficits[cells] > 0].any(axis=0)).any():
                continue
            fold_count = FOLD_COUNT if len(group) >= _MIN_BASES_PER_ROW * len(matrix) else len(alternatives)
            for index in range(fold_count):
                is_free = np.arange(len(group)) % fold_count != index
                bases, rows = group[is_free], matrix[:, is_free]
                steps = _empty_sums(rows, base_sums[bases], is_small[bases], deficits[cells])
                # The fewer zeros, the more integer solutions lie near the real one.
                for changes in (steps[-(2**power)] for power in range(len(steps).bit_length())):
                    if (rounded := _round_sums(rows, base_sums[bases], changes)) is not None:
                        alternatives[index::fold_count, bases] = rounded
                        break
    return list({sums.tobytes(): sums for sums in alternatives}.values())


def _empty_sums(matrix: Ints, sums: Ints, is_small: Bools, deficits: Ints) -> list[Floats]:
    """Return real changes to `sums`, in the null space of `matrix`, that set one more with `is_small` to 0 each.

    They are chosen greedily, while one of their rows has fewer than `deficits` such zeros. Each is compensated by the
    relative changes of least squares to the others.
    """
    scaled = matrix * sums.astype(float)
    scaled /= np.maximum(np.linalg.norm(scaled, axis=1, keepdims=True), 1)
    _, singular_values, vectors = np.linalg.svd(scaled, full_matrices=False)
    vectors = vectors[singular_values > _TOLERANCE]
    projector, ratios = np.eye(len(sums)) - vectors.T @ vectors, np.ones(len(sums))
    is_kept, is_candidate, steps = np.ones(len(sums), bool), is_small.copy(), []
    memberships = matrix.astype(float)
    while deficits.max(initial=0) > 0:
        benefits = (deficits > 0) * _DEFICIT_BASE ** (deficits - deficits.max()) @ memberships
        is_candidate &= (projector.diagonal() > _TOLERANCE) & (benefits > 0)
        if not is_candidate.any():
            break
        # The benefit is divided by the norm of the relative changes that set the column to 0.
        scores = benefits[is_candidate] * np.sqrt(projector.diagonal()[is_candidate]) / ratios[is_candidate]
        column = np.flatnonzero(is_candidate)[scores.argmax()]
        direction, is_candidate[column] = projector[column] / projector[column, column], False
        new_ratios = ratios - ratios[column] * direction
        if ((new_ratios < _MIN_RATIO) & is_kept).sum() == 1:  # that is `column` itself
            ratios, is_kept[column], deficits = new_ratios, False, deficits - matrix[:, column]
            projector -= np.outer(direction, projector[column])
            steps.append((ratios * is_kept - 1) * sums)
    return steps


def _round_sums(matrix: Ints, sums: Ints, changes: Floats) -> Ints | None:
    """Return non-negative integers near `sums + changes` with the same `matrix @ sums`, or None if it finds none."""
    scales = sums + changes
    rounded: Ints = sums + LatticeRounder(matrix, scales).round_vectors(changes[None])[0]
    return rounded if (rounded >= 0).all() and not rounded[scales == 0].any() else None
