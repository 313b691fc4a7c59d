"""The confidential counts of a table of adaptive detail."""

from dataclasses import dataclass
from typing import Self

import numpy as np
lazy from scipy import sparse

from geography.arrays import Ints, combine_labels, compile_kernel, renumber_labels
from pipeline.estimation.adaptive.problem import DetailChain, SparseMatrix
from pipeline.methods.adaptive.table import AdaptiveTable
from pipeline.model.records import Records

_CHUNK_ROWS = 1 << 20


@dataclass(frozen=True, eq=False)
class GroupCounts:
    """True counts by group, atom and cell of the finest detail. Atoms are the intersections of all levels' areas.

    Attributes:
        matrix: The counts, [group, atom * cell count + cell].
        atom_areas: For each level, the area of each atom, or -1.
        area_counts: The number of areas of each level.
    """

    matrix: SparseMatrix
    atom_areas: list[Ints]
    area_counts: list[int]
    chain: DetailChain

    @classmethod
    def from_records(cls, table: AdaptiveTable, records: Records) -> Self:
        """Aggregate `records`. A household is counted on the record of its householder."""
        leaf_areas = [level.map_leaves_to_areas() for level in table.levels]
        leaf_atoms, query = renumber_labels(combine_labels(leaf_areas)), table.queries[-1]
        first_leaves = np.unique(leaf_atoms, return_index=True)[1]
        width, chunks = len(first_leaves) * query.size, []
        index_type = np.int32 if width < 2**31 else np.int64
        for start in range(0, len(records) + 1, _CHUNK_ROWS):
            rows = slice(start, start + _CHUNK_ROWS)
            chunk = Records({name: array[rows] for name, array in records.arrays.items()})
            if table.householders:
                is_householder = chunk.get_cells(table.householders) >= 0
                chunk = Records({name: array[is_householder] for name, array in chunk.arrays.items()})
            keys = leaf_atoms[chunk.get_leaves()] * query.size + chunk.get_cells(query)
            entries = chunk.counts.astype(np.int32), keys.astype(index_type), np.arange(len(keys) + 1, dtype=index_type)
            placement = sparse.csr_array(entries, shape=(len(keys), width))
            chunks.append((table.groups.find_memberships(chunk.arrays).T.tocsr() @ placement).tocoo())
        data, *coordinates = (
            np.concatenate(arrays) for arrays in zip(*((c.data, *c.coords) for c in chunks), strict=True)
        )
        del chunks
        matrix = sparse.csr_array((data, tuple(coordinates)), shape=(len(table.groups), width))
        return cls(
            matrix, [areas[first_leaves] for areas in leaf_areas], list(map(len, table.levels)), table.detail_chain
        )

    def slice_groups(self, first: int, last: int) -> GroupCounts:
        """Return the counts of the groups in `range(first, last)`."""
        return GroupCounts(self.matrix[first:last], self.atom_areas, self.area_counts, self.chain)

    def compute_cells(self, level_index: int, detail: int, rows: Ints) -> Ints:
        """Return the counts, [row, cell], of `detail` for `rows`, each of which is `group * area_count + area`."""
        matrix, cell_map = self.matrix, self.chain.map_cells(len(self.chain) - 1, detail)
        positions = np.full((matrix.shape[0], self.area_counts[level_index]), -1)
        positions.flat[rows] = np.arange(len(rows))
        counts = np.zeros((len(rows), self.chain.get_size(detail)), np.int64)
        _add_entries(
            (matrix.indptr, matrix.indices, matrix.data), self.atom_areas[level_index], positions, cell_map, counts
        )
        return counts


@compile_kernel
def _add_entries(
    matrix: tuple[Ints, Ints, Ints], atom_areas: Ints, positions: Ints, cell_map: Ints, counts: Ints
) -> None:
    """Add `GroupCounts.matrix` to `counts`, in which `positions` has the row of each [group, area], or -1."""
    starts, columns, values = matrix
    for group in range(len(positions)):
        for entry in range(starts[group], starts[group + 1]):
            atom, cell = divmod(columns[entry], len(cell_map))
            if atom_areas[atom] >= 0 and positions[group, atom_areas[atom]] >= 0:
                counts[positions[group, atom_areas[atom]], cell_map[cell]] += values[entry]
