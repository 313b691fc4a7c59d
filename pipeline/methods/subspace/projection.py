"""The orthogonal projection of noisy counts onto `Constraints`, rounded to integers without bias.

An *atom* is the intersection of a row and a column, or a whole sum that crosses no other. Each atom gets an integer
correction, which is divided evenly among its counts. Negating the noise negates the distribution of every correction,
and the noise is symmetric, so the mean error is exactly 0.
"""

import math
from typing import NamedTuple

import numpy as np

from geography.arrays import Floats, Ints, combine_labels, compute_offsets
from pipeline.errors import InputError
from pipeline.methods.subspace.constraints import Constraints, Partition, sum_by_label
from pipeline.privacy.distributions import Distribution
from pipeline.privacy.keys import Key, Stream
from pipeline.privacy.moments import compute_variance, tabulate_probabilities

_MAX_TRANSFORM_SIZE = 1 << 16  # above it, the variance of an atom's rounding is bounded and not computed
_DITHER_VARIANCE = 1 / 4  # of rounding after a triangular dither, whatever the value that is rounded
_INCOMPLETE_MESSAGE = "two invariants overlap there without forming the rows and columns of a complete table"


class _Grids(NamedTuple):
    """The atoms in which rows cross columns, as complete matrices in row-major order. Each array has shape [atom]."""

    atoms: Ints
    row_ranks: Ints
    column_ranks: Ints
    heights: Ints
    widths: Ints

    def accumulate_atoms(self, values: Ints, *, along_rows: bool) -> Ints:
        """Return the sum of `values` over each atom and the earlier atoms of its row, or else of its column."""
        ranks = self.column_ranks if along_rows else self.row_ranks
        indices = np.arange(len(values))
        order = indices if along_rows else np.argsort(indices - ranks * self.widths, kind="stable")
        sums, result = compute_offsets(values[order]), np.empty(len(values), np.int64)
        result[order] = sums[1:] - sums[indices - ranks[order]]
        return result

    def difference_atoms(self, sums: Ints) -> Ints:
        """Return the values whose two-dimensional cumulative sums are `sums`."""
        for ranks, stride in ((self.column_ranks, 1), (self.row_ranks, self.widths)):
            sums = sums - np.where(ranks > 0, sums[np.arange(len(sums)) - stride * (ranks > 0)], 0)
        return sums


class Projection:
    """Makes the noisy counts of one table at one level satisfy `constraints`.

    Raises:
        InputError: If rows and columns overlap, and are not orthogonal.
    """

    def __init__(self, constraints: Constraints) -> None:
        self._constraints = constraints
        rows, columns = constraints.rows, constraints.columns
        keys = combine_labels([rows.labels, columns.labels])
        _, first, self._atom_of_class = np.unique(keys, return_index=True, return_inverse=True)
        self._rows, self._columns = rows.labels[first], columns.labels[first]
        self._sizes = sum_by_label(self._atom_of_class, constraints.sizes, len(first))
        self._is_constrained = (self._rows >= 0) | (self._columns >= 0)
        self._row_sizes = self._sum_lines(self._rows, rows, self._sizes)
        self._column_sizes = self._sum_lines(self._columns, columns, self._sizes)
        self._grids, self._grid_sizes = self._find_grids()

    def project_counts(self, noisy_counts: Ints, key: Key) -> Ints:
        """Return `noisy_counts`, of shape [area, cell], less their corrections. `key` must serve nothing else."""
        constraints = self._constraints
        atoms = constraints.expand_classes(self._atom_of_class).reshape(-1)
        sums = sum_by_label(atoms, noisy_counts.reshape(-1), len(self._sizes))
        row_residuals, column_residuals = (
            self._sum_lines(labels, partition, sums) - np.append(partition.totals, 0)[labels]
            for labels, partition in ((self._rows, constraints.rows), (self._columns, constraints.columns))
        )
        corrections = row_residuals + column_residuals  # outside the grids, one of the two is 0
        if len(crossed := self._grids.atoms):
            stream = Stream(key.derive_subkey("dither"))
            corrections[crossed] = self._round_grids(row_residuals[crossed], column_residuals[crossed], stream)
        words = Stream(key.derive_subkey("order")).read_words(len(atoms))
        return noisy_counts - divide_evenly(corrections, atoms, words).reshape(noisy_counts.shape)

    def compute_variances(self, distribution: Distribution) -> Floats:
        """Return the variance of each projected count, of shape [area, cell], for noise of `distribution`.

        It is exact, but for the rounding within an atom that is very large or in a grid. There it has an upper bound
        of at most 1/4, since a fraction f of a correction c / size has f (1 - f) <= |c| / size.
        """
        variance, sizes, grids = compute_variance(distribution), self._sizes, self._grids
        leverages, dither_variances = self._is_constrained / sizes, np.zeros(len(sizes))
        row_sizes, column_sizes = self._row_sizes[grids.atoms], self._column_sizes[grids.atoms]
        leverages[grids.atoms] = 1 / row_sizes + 1 / column_sizes - 1 / self._grid_sizes
        inner_row_edges = np.minimum(grids.row_ranks, 1) + (grids.row_ranks < grids.heights - 1)
        inner_column_edges = np.minimum(grids.column_ranks, 1) + (grids.column_ranks < grids.widths - 1)
        dither_variances[grids.atoms] = inner_row_edges * inner_column_edges * _DITHER_VARIANCE
        dither_variances /= sizes.astype(float) ** 2
        rounding = np.minimum(np.sqrt(variance * leverages + dither_variances), 1 / 4) * (sizes > 1)
        is_exact = self._is_constrained & (sizes <= _MAX_TRANSFORM_SIZE)
        is_exact[grids.atoms] = False
        distinct_sizes, indices = np.unique(sizes[is_exact], return_inverse=True)
        rounding[is_exact] = np.array([_compute_rounding_variance(distribution, n) for n in distinct_sizes])[indices]
        variances: Floats = variance * (1 - leverages) + dither_variances + rounding
        return self._constraints.expand_classes(variances[self._atom_of_class])

    @staticmethod
    def _sum_lines(labels: Ints, partition: Partition, values: Ints) -> Ints:
        """Return, for each atom, the sum of `values` over its row or column, or 0 if it is in none."""
        return np.append(sum_by_label(labels, values, len(partition.totals)), 0)[labels]

    def _find_grids(self) -> tuple[_Grids, Ints]:
        """Return the grids, and the number of counts in the grid of each of their atoms."""
        is_crossed = (self._rows >= 0) & (self._columns >= 0)
        is_whole = self._row_sizes + self._column_sizes == self._sizes
        if (self._is_constrained & ~is_crossed & ~is_whole).any():
            raise InputError(_INCOMPLETE_MESSAGE)
        atoms = np.flatnonzero(is_crossed)
        rows, columns = self._rows[atoms], self._columns[atoms]
        # In a complete grid, every row has the same first column, which therefore identifies the grid.
        labels = np.full(len(self._constraints.rows.totals), len(self._constraints.columns.totals))
        np.minimum.at(labels, rows, columns)
        order = np.lexsort((columns, rows, labels[rows]))
        atoms, rows, columns, labels = atoms[order], rows[order], columns[order], labels[rows[order]]
        grid_sizes = sum_by_label(labels, self._sizes[atoms], len(self._constraints.columns.totals))[labels]
        heights, widths = np.bincount(columns)[columns], np.bincount(rows)[rows]
        is_orthogonal = self._sizes[atoms] * grid_sizes == self._row_sizes[atoms] * self._column_sizes[atoms]
        is_in_one_grid = np.bincount(columns, labels)[columns] == labels * heights
        if not (is_orthogonal & is_in_one_grid).all():
            raise InputError(_INCOMPLETE_MESSAGE)
        row_ranks, column_ranks = np.divmod(np.arange(len(atoms)) - np.searchsorted(labels, labels), widths)
        return _Grids(atoms, row_ranks, column_ranks, heights, widths), grid_sizes

    def _round_grids(self, row_residuals: Ints, column_residuals: Ints, stream: Stream) -> Ints:
        """Return integer corrections with these row and column sums, whose mean is the orthogonal projection.

        The projection's two-dimensional cumulative sums are rounded. Those of the last row and column are integers
        already, and get no dither, so every row and column keeps its sum.
        """
        grids = self._grids
        row_shares = grids.accumulate_atoms(self._row_sizes[grids.atoms], along_rows=False) / self._grid_sizes
        column_shares = grids.accumulate_atoms(self._column_sizes[grids.atoms], along_rows=True) / self._grid_sizes
        row_sums = grids.accumulate_atoms(row_residuals, along_rows=False)
        column_sums = grids.accumulate_atoms(column_residuals, along_rows=True)
        totals = column_sums[np.arange(len(column_sums)) - grids.column_ranks + grids.widths - 1]
        sums = row_sums * column_shares + (column_sums - totals * column_shares) * row_shares
        words = stream.read_words(2 * len(sums)).astype(np.int64)
        is_inner = (grids.row_ranks < grids.heights - 1) & (grids.column_ranks < grids.widths - 1)
        dither = (words[::2] - words[1::2]) / 2**32 * is_inner
        return grids.difference_atoms(np.rint(sums + dither).astype(np.int64))


def divide_evenly(totals: Ints, labels: Ints, words: Ints) -> Ints:
    """Divide each of `totals` among the entries with its label. Those with the least 32-bit `words` get the remainder.

    The result is an odd function of `totals` for any `words`.
    """
    sizes = np.bincount(labels, minlength=len(totals))
    order = np.argsort(labels << 32 | words, kind="stable")
    quotients, remainders = np.divmod(np.abs(totals), sizes)
    has_extra = np.empty(len(labels), bool)
    has_extra[order] = np.arange(len(labels)) < np.repeat(compute_offsets(sizes)[:-1] + remainders, sizes)
    shares: Ints = np.sign(totals)[labels] * (quotients[labels] + has_extra)
    return shares


def _compute_rounding_variance(distribution: Distribution, size: int) -> float:
    """Return E[f (1 - f)], where f is the fractional part of the mean of `size` draws from `distribution`."""
    values, probabilities = tabulate_probabilities(distribution)
    transform = np.fft.rfft(np.bincount(values % size, probabilities, size))
    fractions = np.arange(size) / size
    return max(math.fsum(np.fft.irfft(transform**size, size) * fractions * (1 - fractions)), 0.0)
