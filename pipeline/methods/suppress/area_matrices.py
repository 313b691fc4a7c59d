"""The published cells of one area as a dense matrix over its base cells, for methods of linear algebra."""

from collections.abc import Iterator

import numpy as np

from geography.arrays import Ints

FOLD_COUNT = 3  # each solution keeps the true sums of one fold of the base cells, so its contributors cannot refute it


def split_groups(area_of_base: Ints, bases: Ints, max_size: int) -> Iterator[Ints]:
    """Yield the `bases` of each area that has more than one. Above `max_size`, an area gives interleaved groups."""
    for members in np.split(bases, np.flatnonzero(np.diff(area_of_base[bases])) + 1):
        group_count = -(-len(members) // max_size) if len(members) > 1 else 0
        yield from (members[index::group_count] for index in range(group_count))


def create_membership_rows(cells_of_base: Ints) -> tuple[Ints, Ints]:
    """Return the cells in `cells_of_base` with the distinct rows of the 0-1 matrix [cell, base cell]."""
    columns, slices = np.nonzero(cells_of_base >= 0)
    cells, rows = np.unique(cells_of_base[columns, slices], return_inverse=True)
    matrix = np.zeros((len(cells), len(cells_of_base)), bool)
    matrix[rows, columns] = True
    distinct = list({row.tobytes(): index for index, row in enumerate(matrix)}.values())  # the finest level is last
    return cells[distinct], matrix[distinct].astype(np.int64)
