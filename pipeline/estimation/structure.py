"""The structure that all precision matrices of a run share, so that none is ever stored as a dense matrix.

The attributes are split in two. A few *dense* ones, those that are constrained or measured through groupings, define
a small number of *classes*. The rest are *ungrouped*: every pooled query treats their categories symmetrically. A
matrix is then a sum of *terms*. Each term has a *key*, a set of ungrouped attributes, and a small class-by-class
matrix; it couples two cells if they agree on the key, by the entry for their classes. With the keys closed under
intersection, sums and inverses of such matrices have the same form, and inverting one takes one small inverse per key.

A query through a grouping that did not fit among the dense attributes gets a separate term. It is used in the fit of
the area that it measures, but is not pooled upward.
"""

import math
from collections.abc import Container, Sequence
from itertools import compress

import numpy as np

from geography.arrays import Floats, Ints, refine_partition
from pipeline.errors import InputError
from pipeline.estimation.linear import Precision
from pipeline.model import Query

MAX_CLASSES = 32
MAX_TERMS = 256
MAX_SOLVE_COST = 2e11  # multiplications to factorise one area's matrix with every cell in use


class PrecisionStructure:
    """The classes, terms and blocks of the precision matrices of `queries` over the cells of `detailed`.

    Attributes:
        min_weight: The smallest weight of any measurement.
        cell_order: The cell at each position of a vector with the layout [class, ungrouped cell].
        position_of_cell: The inverse permutation of `cell_order`.
        query_cells: By [query, cell], the query's cell that counts the detailed cell, or -1.
        is_total: Whether each query has no axes.
        is_complete: Whether each query counts every cell, and so measures the total.
        is_pooled: Whether each query is pooled upward.
        key_count: The number of pooled terms, which precede the others.
        term_keys: By [term, cell], the value of the term's key, or -1 where the term excludes the cell.
        block_of_cell: The diagonal block of each cell.
        low_rank_rows: By [term, cell], the row of the low-rank correction that sums the cell; -1 throughout for a
            term that is block diagonal.
    """

    def __init__(
        self, detailed: Query, queries: Sequence[Query], constraints: Sequence[Query], min_weight: float
    ) -> None:
        self.min_weight = min_weight
        self.shape = sizes = detailed.shape
        dense = [attribute for attribute, size in enumerate(sizes) if size == 1]
        for attribute in (a for query in (*constraints, *queries) for a in _list_grouped_attributes(query)):
            if attribute not in dense and math.prod(sizes[a] for a in dense) * sizes[attribute] <= MAX_CLASSES:
                dense.append(attribute)
        ungrouped = [attribute for attribute in range(len(sizes)) if attribute not in dense]
        self.class_count = math.prod(sizes[attribute] for attribute in dense)
        self.ungrouped_shape = tuple(sizes[attribute] for attribute in ungrouped)
        self.cell_order = np.arange(detailed.size).reshape(sizes).transpose(dense + ungrouped).reshape(-1)
        self.position_of_cell = np.argsort(self.cell_order)
        self.class_of_cell = self.position_of_cell // math.prod(self.ungrouped_shape)
        self.query_cells = np.array([query.map_cells_from(detailed) for query in queries], np.int32)
        self.is_total = np.array([not query.axes for query in queries])
        self.is_complete = np.array([all(groups.min() >= 0 for groups in query.groups) for query in queries], bool)
        self.is_pooled = np.array([set(_list_grouped_attributes(query)) <= set(dense) for query in queries])

        query_keys = [frozenset(a for a in ungrouped if query.groups[a].any()) for query in queries]
        keys = _close_under_intersection([frozenset(ungrouped), *compress(query_keys, self.is_pooled)])
        self.key_count = len(keys)
        self.summed_axes = [tuple(2 + i for i, a in enumerate(ungrouped) if a not in key) for key in keys]
        summed = np.array([math.prod(sizes[a] for a in ungrouped if a not in key) for key in keys])
        contains = np.array([[inner <= outer for outer in keys] for inner in keys], float)
        self._to_spectrum = contains * summed
        self._to_terms = np.rint(np.linalg.inv(contains)) / summed[:, None]

        term_keys = [_label_cells([np.arange(size) for size in sizes], key) for key in keys]
        self.term_of_query = np.zeros(len(queries), np.int64)
        self.class_couplings = np.zeros((len(queries), self.class_count, self.class_count))
        class_examples = self.cell_order.reshape(self.class_count, -1)[:, 0]
        for index, query in enumerate(queries):
            self.term_of_query[index] = keys.index(query_keys[index]) if self.is_pooled[index] else len(term_keys)
            if not self.is_pooled[index]:
                term_keys.append(_label_cells(query.groups, ungrouped))
            group = _label_cells(query.groups, dense)[class_examples]
            self.class_couplings[index] = (group[:, None] == group) & (group >= 0)
        self.term_keys = np.array(term_keys, np.int32)
        self.block_of_cell, self.low_rank_rows = self._choose_blocks()

    @property
    def factor_size(self) -> int:
        """The number of floats in the factorisation of one area's matrix, with every cell in use."""
        return int((np.bincount(self.block_of_cell) ** 2).sum()) + (int(self.low_rank_rows.max()) + 1) ** 2

    def compute_terms(self, queries: Ints, weights: Floats) -> Floats:
        """Return the precision [row, term, class, class] of measurements of `queries` with `weights[row, query]`."""
        terms = np.zeros((len(weights), len(self.term_keys), self.class_count, self.class_count))
        for query, weight in zip(queries, weights.T, strict=True):
            terms[:, self.term_of_query[query]] += weight[:, None, None] * self.class_couplings[query]
        return terms

    def create_precision(self, terms: Floats, term_set: Ints, cells: Ints) -> Precision:
        """Return the matrices `terms[term_set[sibling]]` restricted to `cells`, which must be sorted by block."""
        by_cell = self.class_of_cell, self.block_of_cell, self.term_keys, self.low_rank_rows
        return Precision(terms, term_set, cells, *by_cell)

    def to_spectrum(self, terms: Floats) -> Floats:
        """Return the matrices on each eigenspace of the ungrouped attributes, where sums and inverses separate."""
        return _combine_terms(self._to_spectrum, terms[:, : self.key_count])

    def to_terms(self, spectrum: Floats) -> Floats:
        """Return the terms of the matrices with this `spectrum`; the inverse of `to_spectrum`."""
        return _combine_terms(self._to_terms, spectrum)

    def multiply_vectors(self, terms: Floats, vectors: Floats) -> Floats:
        """Return each matrix of `terms` times its row of `vectors`, which is in `cell_order`."""
        count = len(vectors)
        shaped = vectors.reshape(count, self.class_count, *self.ungrouped_shape)
        result = (terms[:, 0] @ vectors.reshape(count, self.class_count, -1)).reshape(shaped.shape)  # the finest key
        for term, axes in enumerate(self.summed_axes[1:], 1):
            margin = shaped.sum(axis=axes, keepdims=True)
            result += (terms[:, term] @ margin.reshape(count, self.class_count, -1)).reshape(margin.shape)
        return result.reshape(count, -1)

    def _choose_blocks(self) -> tuple[Ints, Ints]:
        """Return `block_of_cell` and `low_rank_rows` for the decomposition that is cheapest to factorise."""
        rows = [refine_partition(key, self.class_of_cell) for key in self.term_keys]
        min_cost, best_blocks, best_in_blocks = math.inf, self.term_keys[0], [True]
        for blocks in (key for key in self.term_keys if key.min() >= 0):
            in_blocks = [_is_block_diagonal(key, blocks) for key in self.term_keys]
            rank = sum(int(row.max()) + 1 for row, is_inside in zip(rows, in_blocks, strict=True) if not is_inside)
            cost = float((np.bincount(blocks).astype(float) ** 3).sum() + 2 * rank**3)
            if cost < min_cost:
                min_cost, best_blocks, best_in_blocks = cost, blocks, in_blocks
        if min_cost > MAX_SOLVE_COST:
            raise InputError(
                f"the measured queries cross in so many cells that one area takes {min_cost:.1e} operations to fit, "
                f"and the limit is {MAX_SOLVE_COST:.0e}. Measure fewer large tables besides the cross of all attributes"
            )
        low_rank_rows, first = np.full(self.term_keys.shape, -1, np.int32), 0
        for term, (row, is_inside) in enumerate(zip(rows, best_in_blocks, strict=True)):
            if not is_inside:
                low_rank_rows[term] = np.where(self.term_keys[term] >= 0, first + row, -1)
                first += int(row.max()) + 1
        return best_blocks, low_rank_rows


def _list_grouped_attributes(query: Query) -> list[int]:
    """Return the attributes that `query` neither keeps in full detail nor marginalises out."""
    return [a for a, groups in enumerate(query.groups) if groups.any() and groups.max() + 1 < len(groups)]


def _close_under_intersection(keys: Sequence[frozenset[int]]) -> list[frozenset[int]]:
    closed: set[frozenset[int]] = set()
    for key in keys:
        closed |= {key, *(key & other for other in closed)}
        if len(closed) > MAX_TERMS:
            raise InputError(f"the measured queries overlap in more than {MAX_TERMS} ways, the limit. Measure fewer")
    return sorted(closed, key=lambda key: (-len(key), sorted(key)))


def _label_cells(groups: Sequence[Ints], attributes: Container[int]) -> Ints:
    """Label each cell by its `groups[attribute][category]` for all `attributes`, or -1 if any of those is -1."""
    labels = np.zeros(1, np.int64)
    for attribute, attribute_groups in enumerate(groups):
        group = attribute_groups if attribute in attributes else np.zeros(len(attribute_groups), np.int64)
        is_excluded = (labels[:, None] < 0) | (group < 0)
        labels = np.where(is_excluded, -1, labels[:, None] * (group.max() + 1) + group).reshape(-1)
    return labels


def _is_block_diagonal(key: Ints, blocks: Ints) -> bool:
    """Return whether cells with equal `key` are always in the same block."""
    block_of_key = np.zeros(key.max() + 2, np.int64)
    block_of_key[key] = blocks
    return bool(((block_of_key[key] == blocks) | (key < 0)).all())


def _combine_terms(coefficients: Floats, matrices: Floats) -> Floats:
    result: Floats = (coefficients @ matrices.reshape(*matrices.shape[:2], -1)).reshape(matrices.shape)
    return result
