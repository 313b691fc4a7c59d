"""The common coarsenings of a set of queries, held as one grouping per attribute and never as an array of cells."""

from collections.abc import Sequence
from functools import cache

import numpy as np

from geography.arrays import Floats, Ints
from pipeline.model.queries import Query, join_groupings

_MAX_ELEMENT_COUNT = 2000  # above it, the remaining coarsenings are omitted and the model is less precise


class QueryLattice:
    """The `queries` and their common coarsenings, for independent attributes with `category_shares`.

    Attributes:
        element_of_query: The index of each query among the elements.
        refines: [element, element]: whether each cell of the second is a sum of cells of the first.
        sizes: Each element's effective number of cells: the square of the sum of the square roots of their shares.
        cell_shares: The share of the population that each element counts, divided by its effective size.
        skews: The mean share of the cell that contains a random person, divided by `cell_shares`; 1 for equal cells.
        dimensions: The part of each element's effective size that no coarser element accounts for.
    """

    def __init__(self, queries: Sequence[Query], category_shares: Sequence[Floats]) -> None:
        # Interned groupings, so that an element is a tuple of small integers.
        groupings, index_by_grouping = list[Ints](), dict[bytes, int]()

        def intern_grouping(groups: Ints) -> int:
            index = index_by_grouping.setdefault(groups.astype(np.int64).tobytes(), len(groupings))
            if index == len(groupings):
                groupings.append(groups)
            return index

        @cache
        def coarsen_groupings(left: int, right: int) -> int:
            return intern_grouping(join_groupings(groupings[left], groupings[right]))

        keys = [tuple(intern_grouping(join_groupings(groups, groups)) for groups in query.groups) for query in queries]
        generators = list(dict.fromkeys(keys))
        elements, seen = generators.copy(), set(generators)
        for element in elements:  # grows during the loop
            for generator in generators if len(elements) < _MAX_ELEMENT_COUNT else ():
                if (coarsening := tuple(map(coarsen_groupings, element, generator, strict=True))) not in seen:
                    seen.add(coarsening)
                    if all(groupings[index].max() >= 0 for index in coarsening):
                        elements.append(coarsening)
        self.element_of_query = np.array([elements.index(key) for key in keys])

        self.refines = np.ones((len(elements), len(elements)), bool)
        self.sizes, masses, squares = np.ones((3, len(elements)))
        for column, shares in zip(np.array(elements).T, category_shares, strict=True):
            unique, inverse = np.unique(column, return_inverse=True)
            indices = unique.tolist()
            refines = np.array([[coarsen_groupings(fine, coarse) == coarse for coarse in indices] for fine in indices])
            self.refines &= refines[np.ix_(inverse, inverse)]
            group_shares = [sum_group_shares(groupings[index], shares) for index in indices]
            self.sizes *= np.array([np.sqrt(values / values.sum()).sum() ** 2 for values in group_shares])[inverse]
            masses *= np.array([values.sum() for values in group_shares])[inverse]
            squares *= np.array([values @ values for values in group_shares])[inverse]
        self.cell_shares = masses / self.sizes
        self.skews = squares / masses / self.cell_shares

        # Möbius inversion, coarsest first. The floor is for coarsenings that are linearly dependent.
        self.dimensions = np.zeros(len(elements))
        for index in np.argsort(self.refines.sum(axis=1), kind="stable"):
            self.dimensions[index] = self.sizes[index] - self.dimensions[self.refines[index]].sum()
        self.dimensions = np.maximum(self.dimensions, 1e-6 * self.sizes)


def sum_group_shares(groups: Ints, category_shares: Floats) -> Floats:
    """Return the positive share of the population in each group of one attribute. Group -1 is filtered out."""
    shares: Floats = np.maximum(np.bincount(groups + 1, category_shares, 2)[1:], 1e-12)
    return shares
