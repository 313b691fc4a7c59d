"""The additivity of the tables as short linear equations, which let a solver stay near the cell that it changes."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse

from geography.arrays import Bools, Ints, mix_bits
from pipeline.steps.cell_system import CellSystem


class Equations(NamedTuple):
    """The equations `matrix @ x = 0` that hold exactly if each variable is the sum of its base cells.

    Cells with the same base cells share one variable. Variables are in the order of their first base cell.

    Attributes:
        matrix: Each row sets one variable equal to the sum of its parts in the next finer slice.
        variable_of_cell: The variable of each cell.
        first_bases: The smallest index of a base cell in each variable.
        last_bases: The largest.
    """

    matrix: sparse.csc_array
    variable_of_cell: Ints
    first_bases: Ints
    last_bases: Ints


def build_equations(system: CellSystem) -> Equations:
    """Return the equations of `system`, whose first unpublished slice must have one cell per base cell."""
    bases = np.arange(len(system.base_counts))
    first_bases, last_bases = np.zeros((2, system.size + 1), np.int32)
    for cells in system.cells_of_base.T:
        first_bases[cells[::-1]], last_bases[cells] = bases[::-1], bases
    # A collision of hashes could only make a witness invalid, which the audit would detect.
    hashes = system.sum_by_cell(mix_bits(bases).view(np.int64))
    _, representatives, labels = np.unique(hashes, return_index=True, return_inverse=True)
    order = np.lexsort((representatives, first_bases[representatives]))
    representatives, variables = representatives[order], np.argsort(order).astype(np.int32)[labels]
    blocks = [sparse.csr_array((0, len(order)), dtype=np.int8)]
    for coarse, fine in _list_slice_pairs(system) if len(bases) else ():
        fine_cells, coarse_cells = system.get_query_cells(fine), system.get_query_cells(coarse)
        rows = np.flatnonzero((first_bases[fine_cells] == bases) & (coarse_cells >= 0))
        parts, totals = variables[fine_cells[rows]], variables[coarse_cells[rows]]
        parts, totals = parts[parts != totals], totals[parts != totals]
        totals, rows = np.unique(totals, return_inverse=True)
        coordinates = np.append(rows, np.arange(len(totals))), np.append(parts, totals)
        signs = np.repeat(np.array([1, -1], np.int8), [len(parts), len(totals)])
        blocks.append(sparse.csr_array((signs, coordinates), (len(totals), len(order))))
    matrix = sparse.vstack(blocks, format="csr")
    row_hashes = np.add.reduceat(mix_bits(matrix.indices), matrix.indptr[:-1]) if matrix.nnz else bases[:0]
    matrix = matrix[np.sort(np.unique(row_hashes, return_index=True)[1])]
    return Equations(matrix.tocsc(), variables, first_bases[representatives], last_bases[representatives])


def _list_slice_pairs(system: CellSystem) -> Iterator[tuple[int, int]]:
    """Yield the column of each slice with that of each slice that refines it, with no third slice in between."""
    slices, base_column = system.slices, len(system.slices)
    area_examples = system.representatives.take_rows(np.unique(system.area_of_base, return_index=True)[1])
    areas = {level: area_examples.get_areas(level) for level in {slice_.level for slice_ in slices}}
    refines = _compare_labellings([areas[slice_.level] for slice_ in slices])
    for groups in zip(*(slice_.create_query(system.design).groups for slice_ in slices), strict=True):
        refines &= _compare_labellings(groups)
    distinct = np.flatnonzero(~np.tril(refines & refines.T, -1).any(axis=1))
    is_finer = refines[np.ix_(distinct, distinct)] & ~np.eye(len(distinct), dtype=bool)
    is_adjacent = is_finer & (is_finer.astype(np.float32) @ is_finer.astype(np.float32) == 0)
    for coarse, is_fine in zip(distinct.tolist(), is_adjacent.T, strict=True):
        yield from ((coarse, fine) for fine in distinct[is_fine].tolist() or [base_column])
    yield from ((column, base_column) for column in range(base_column + 1, system.cells_of_base.shape[1]))


def _compare_labellings(labellings: Sequence[Ints]) -> Bools:
    """Return whether each class of one labelling is a union of classes of another, with shape [finer, coarser].

    The label -1 is in no class.
    """
    keys = [labels.astype(np.int64).tobytes() for labels in labellings]
    distinct = dict(zip(keys, labellings, strict=True))
    refines = np.array([[_is_refinement(fine, coarse) for coarse in distinct.values()] for fine in distinct.values()])
    index_of_key = {key: index for index, key in enumerate(distinct)}
    indices = [index_of_key[key] for key in keys]
    return refines[np.ix_(indices, indices)]


def _is_refinement(fine: Ints, coarse: Ints) -> bool:
    coarse_of_fine = np.full(int(fine.max(initial=0)) + 2, -1)
    coarse_of_fine[fine] = coarse
    coarse_of_fine[-1] = -1
    return bool((coarse_of_fine[fine] == coarse).all())
