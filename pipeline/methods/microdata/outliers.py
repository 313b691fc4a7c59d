"""Excludes the outliers of a numeric column from the values that synthesis draws from. NaN is a missing value."""

import numpy as np

from geography.arrays import Floats, Ints, compute_offsets

MIN_DONOR_COUNT = 5  # fewer records than this with a value, or with a category, are not donors for their leaf
_FENCE_WIDTH = 5  # in interquartile ranges
_HIGH_POOL, _LOW_POOL, _SPARSE_POOL = -1, -2, -3


def replace_extreme_values(values: Floats, tail_count: int) -> Floats:
    """Replace the values beyond a fence in each tail by the midpoint of the two most extreme values inside it.

    With k = `tail_count` and x(k) the k-th most extreme value, the fence is 2 x(k) - x(3k). No cluster of fewer than k
    values can move it. At least 2k values must be present.
    """
    result = values.copy()
    for sign in (1, -1):
        ordered = np.sort(sign * values[~np.isnan(values)])
        fence = 2 * ordered[-tail_count] - ordered[max(len(ordered) - 3 * tail_count, tail_count - 1)]
        result[sign * values > fence] = sign * ordered[ordered <= fence][-2:].mean()
    return result


def pool_leaf_outliers(values: Floats, leaves: Ints, min_pool_size: int) -> tuple[Floats, Ints]:
    """Separate the values that are outliers within their leaf. Return the values and each record's donor pool.

    A pool is the record's leaf, or one of three negative labels that span all leaves: far above the leaf's quartiles,
    far below them, and in a leaf with fewer than `MIN_DONOR_COUNT` values. Drawing from those keeps the distribution of
    the column. Where one would have fewer than `min_pool_size` records, their values are clipped, or made missing.
    """
    present = np.flatnonzero(~np.isnan(values))
    present_leaves = leaves[present]
    ordered = values[present][np.lexsort((values[present], present_leaves))]
    starts = compute_offsets(np.bincount(present_leaves))
    first, last = starts[present_leaves], starts[present_leaves + 1] - 1
    lower, upper = ordered[first + (last - first) // 4], ordered[last - (last - first) // 4]
    margin = _FENCE_WIDTH * (upper - lower)
    is_sparse = last - first + 1 < MIN_DONOR_COUNT
    result, pools = values.copy(), leaves.copy()
    for pool, is_member, replacements in (
        (_HIGH_POOL, ~is_sparse & (values[present] > upper + margin), upper + margin),
        (_LOW_POOL, ~is_sparse & (values[present] < lower - margin), lower - margin),
        (_SPARSE_POOL, is_sparse, np.full(len(present), np.nan)),
    ):
        if is_member.sum() >= min_pool_size:
            pools[present[is_member]] = pool
        else:
            result[present[is_member]] = replacements[is_member]
    return result, pools
