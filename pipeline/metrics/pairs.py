"""The joint frequencies of true and published counts: a small summary that is sufficient for most metrics."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from geography.arrays import Bools, Floats, Ints, combine_labels, compile_scalar_kernel, group_equal_keys
from pipeline.metrics.alignment import AlignedCounts
from pipeline.model import NULL


@dataclass(frozen=True, eq=False)
class CountPairs:
    """Columns of equal length. Each row represents `frequency` cells with the same true and published count."""

    level: Ints
    band: Ints  # the homogeneity band of the area
    category: Ints
    true: Ints
    published: Ints  # NULL for a suppressed cell
    frequency: Ints

    @classmethod
    def from_counts(cls, counts: AlignedCounts, level_index: int, bands: Ints, categories: Ints) -> CountPairs:
        """Count the pairs in all cells, empty ones included. `bands` labels each area, and `categories` each cell."""
        empty = np.outer(np.bincount(bands), np.bincount(categories))
        chunks = []
        for areas, (starts, cells, true, published) in counts:
            groups = np.repeat(bands[areas] * np.int32(empty.shape[1]), np.diff(starts)) + categories.take(cells)
            errors, null_error = _encode_errors(true, published)
            groups, true, errors, frequency = _count_distinct_rows([groups, true, errors])
            empty -= np.bincount(groups, frequency, empty.size).astype(np.int64).reshape(empty.shape)
            published = np.where(errors == null_error, NULL, true + errors)
            chunks.append((*np.divmod(groups, empty.shape[1]), true, published, frequency))
        band, category = np.nonzero(empty)
        chunks.append((band, category, np.zeros_like(band), np.zeros_like(band), empty[band, category]))
        columns = [np.concatenate(column) for column in zip(*chunks, strict=True)]
        return cls(np.full(len(columns[0]), level_index), *columns)

    @classmethod
    def from_chunks(cls, chunks: Iterable[CountPairs]) -> CountPairs:
        """Concatenate the rows of `chunks`."""
        return cls(*map(np.concatenate, zip(*(vars(chunk).values() for chunk in chunks), strict=True)))

    def select_rows(self, mask: Bools) -> CountPairs:
        """Return the rows where `mask` is true."""
        return self if mask.all() else CountPairs(*(column[mask] for column in vars(self).values()))

    def marginalise_columns(self, *names: str) -> CountPairs:
        """Set the columns `names` to 0, and merge the rows that become equal."""
        columns = [np.zeros_like(self.level) if name in names else column for name, column in vars(self).items()]
        labels = combine_labels([*columns[:4], _encode_errors(self.true, self.published)[0]])
        order, starts = group_equal_keys(labels)
        first_indices, frequency = order[starts], np.add.reduceat(self.frequency[order], starts)
        return replace(CountPairs(*(column[first_indices] for column in columns)), frequency=frequency)


class SortedValues:
    """`values` as floats, with the `order` that sorts them."""

    def __init__(self, values: Floats) -> None:
        self.values, self.order = values.astype(float, copy=False), np.argsort(values)


class WeightedGroups:
    """Statistics by group of values with frequency weights. Means and quantiles of an empty group are NaN."""

    def __init__(self, labels: Ints, frequencies: Ints, group_count: int) -> None:
        self.labels, self._weights, self._group_count = labels, frequencies.astype(float), group_count
        self.sizes = np.bincount(labels, self._weights, group_count).astype(float)
        self._divisors = np.where(self.sizes > 0, self.sizes, np.nan)

    def compute_sum(self, values: Floats) -> Floats:
        """Return the weighted sum of `values` in each group."""
        return np.bincount(self.labels, self._weights * values, self._group_count).astype(float, copy=False)

    def count_classes(self, classes: Ints, class_count: int) -> Floats:
        """Return the frequency of each class in each group, with shape [class, group]."""
        keys = classes * self._group_count + self.labels
        return np.bincount(keys, self._weights, class_count * self._group_count).reshape(class_count, -1)

    def compute_mean(self, values: Floats) -> Floats:
        """Return the weighted mean of `values` in each group."""
        return self.compute_sum(values) / self._divisors

    def compute_quantiles(self, source: SortedValues, probabilities: Sequence[float]) -> Floats:
        """Return the quantiles of ascending `probabilities`, [probability, group], interpolated as numpy and R do."""
        ranks = np.outer(self.sizes - 1, probabilities)
        bounds, state = np.full((2, *ranks.shape), np.nan), np.zeros((len(ranks), 3), np.int64)
        _select_ranks(source.values, source.order, self.labels, self._weights, ranks, state, bounds)
        low, high = bounds
        quantiles: Floats = low + (high - low) * (ranks - np.floor(ranks))
        return quantiles.T


@compile_scalar_kernel
def _select_ranks(
    values: Floats, order: Ints, labels: Ints, weights: Floats, ranks: Floats, state: Ints, bounds: Floats
) -> None:
    """Set `bounds[0]` and `bounds[1]` to the values at the floor and the ceiling of `ranks`, [group, ascending rank].

    `order` sorts `values`. `state` has, for each group, the ranks found in both bounds and the weight passed so far.
    """
    for index in order:
        group = labels[index]
        state[group, 2] += np.int64(weights[index])
        while state[group, 0] < ranks.shape[1] and ranks[group, state[group, 0]] < state[group, 2]:
            bounds[0, group, state[group, 0]] = values[index]
            state[group, 0] += 1
        while state[group, 1] < ranks.shape[1] and ranks[group, state[group, 1]] <= state[group, 2] - 1:
            bounds[1, group, state[group, 1]] = values[index]
            state[group, 1] += 1


def _encode_errors(true: Ints, published: Ints) -> tuple[Ints, int]:
    """Return the errors, and the value above them all that stands for a null among them."""
    errors = published - true
    null_error = int(errors.max(initial=0)) + 1
    errors[published == NULL] = null_error
    return errors, null_error


def _count_distinct_rows(columns: Sequence[Ints]) -> list[Ints]:
    """Return the distinct rows and their frequencies. Rows that do not fit an int64 key are not merged."""
    minima = [int(column.min(initial=0)) for column in columns]
    shape = [int(column.max(initial=0)) + 1 - low for column, low in zip(columns, minima, strict=True)]
    if math.prod(shape) >= 2**62:
        return [*columns, np.ones(len(columns[0]), np.int64)]
    keys = combine_labels(columns)
    distinct, frequency = np.unique(keys.astype(np.int32) if math.prod(shape) < 2**31 else keys, return_counts=True)
    return [*(digits + low for digits, low in zip(np.unravel_index(distinct, shape), minima, strict=True)), frequency]
