"""Finds the true small counts that two tables prove through a variable which they share and a step randomises.

If all persons of one area have some job, that area's table of religions counts them by religion, wherever they came
from. In general, a cell (a, b) has at least the sum of max(0, n(a, h) + n(b, h) - n(h)) over the shared cells h, and at
most the sum of min(n(a, h), n(b, h)). These are the Fréchet bounds.
"""

from collections.abc import Sequence
from functools import cache
from itertools import combinations

import numpy as np
lazy from scipy import sparse

from geography.arrays import Ints
from pipeline.model import Design
from pipeline.model.records import Records
from pipeline.steps import exact_marginals
from pipeline.steps.coverage import ExactCounts
from pipeline.steps.exact_marginals import Marginal, is_implied_by_any


def find_linked_cross(
    design: Design,
    records: Records,
    unit_counts: Ints,
    published: Sequence[Marginal],
    declared: Sequence[Marginal],
    exact: ExactCounts,
    min_count: int,
) -> Marginal | None:
    """Return a cross of `exact` variables with a cell that two of `published` bound from 1 to below `min_count`.

    `unit_counts` has the contribution of each of the protected `records` to the `published` marginals. Those of
    the `declared` invariants are published too, but what two of them prove is exempt.
    """
    hierarchy, published = design.hierarchy, [*published, *declared]
    variables = frozenset().union(*published)
    marginals = exact_marginals.keep_maximal(
        exact_marginals.add_implied(hierarchy, item, variables) for item in published
    )

    @cache
    def project_marginal(marginal: Marginal) -> Marginal:
        return exact_marginals.project_marginals(design, [marginal], exact.groups, exact.levels)[0]

    @cache
    def count_cell_units(marginal: Marginal) -> Ints:
        """Return the count of the cell of each record."""
        cells = exact_marginals.label_records(records, marginal)
        return np.bincount(cells, unit_counts).astype(np.int64)[cells]

    for first, second in combinations(marginals, 2):
        shared, sides = first & second, (project_marginal(first), project_marginal(second))
        cross = sides[0] | sides[1]
        if is_implied_by_any(hierarchy, cross, [*sides, *declared]) or is_implied_by_any(hierarchy, shared, [cross]):
            continue
        if all(is_implied_by_any(hierarchy, side | shared, declared) for side in sides):
            continue
        lower = count_cell_units(sides[0] | shared) + count_cell_units(sides[1] | shared) - count_cell_units(shared)
        if len(rows := np.flatnonzero(lower * unit_counts > 0)):
            cells = exact_marginals.label_records(records, cross)
            rows = rows[np.bincount(cells, unit_counts)[cells[rows]] < min_count]
            if _has_small_upper_bound(records, unit_counts, sides, shared, rows, min_count):
                return cross
    return None


def _has_small_upper_bound(
    records: Records, unit_counts: Ints, sides: Sequence[Marginal], shared: Marginal, rows: Ints, min_count: int
) -> bool:
    """Whether the upper bound of the cell of one of the records at `rows` is below `min_count`."""
    if not len(rows):
        return False
    shared_cells = exact_marginals.label_records(records, shared)
    labels = [exact_marginals.label_records(records, side) for side in sides]
    tables = [sparse.csr_array((unit_counts.astype(np.int64), (cells, shared_cells))) for cells in labels]
    for pair in set(zip(*(cells[rows].tolist() for cells in labels), strict=True)):
        spans = (slice(*table.indptr[cell : cell + 2]) for table, cell in zip(tables, pair, strict=True))
        entries = [(table.indices[span], table.data[span]) for table, span in zip(tables, spans, strict=True)]
        (few_cells, few_counts), (many_cells, many_counts) = sorted(entries, key=lambda entry: len(entry[0]))
        positions = np.searchsorted(many_cells, few_cells).clip(max=len(many_cells) - 1)
        if np.minimum(few_counts, many_counts[positions] * (many_cells[positions] == few_cells)).sum() < min_count:
            return True
    return False
