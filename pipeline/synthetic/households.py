"""Assigns counted persons to synthetic households. Only the number of households in each block is real."""

import numpy as np

from geography import Histogram
from geography.arrays import Ints, compute_offsets

_MAX_MEAN_HOUSEHOLD_SIZE = 6  # in a block. If the group-quarters population is unknown, the excess is assigned to it


def assign_households(
    persons: Histogram, adult_cells: Ints, origins: Ints, occupied_units: Ints, quarters_counts: Ints | None
) -> tuple[Ints, Ints, Ints]:
    """Return the block, the cell and the household of each person, in order of household.

    Each occupied unit gets a head, an adult if there is one. The other persons join a head of the same origin if
    there is one. A resident of group quarters is a household of one.

    Args:
        persons: The counts by block and cell.
        adult_cells: The cells that count adults.
        origins: The index of the race and Hispanic origin of each cell.
        occupied_units: The number of occupied housing units in each block.
        quarters_counts: The group-quarters population of each block, if it is known.
    """
    rng, totals = np.random.default_rng(0), persons.compute_totals()
    block, cell = np.repeat(persons.areas, persons.counts), np.repeat(persons.cells, persons.counts)
    cell = cell[np.lexsort((rng.random(len(cell)), ~np.isin(cell, adult_cells), block))]
    rank, head_counts = np.arange(len(cell)) - compute_offsets(totals)[block], np.minimum(occupied_units, totals)
    if quarters_counts is None:
        quarters_counts = np.maximum(totals - _MAX_MEAN_HOUSEHOLD_SIZE * head_counts, 0)
    is_member = (rank >= (head_counts + quarters_counts)[block]) & (head_counts[block] > 0)
    stratum = block * np.int64(origins.max() + 1) + origins[cell]
    heads = np.flatnonzero(rank < head_counts[block])
    heads = heads[np.argsort(stratum[heads], kind="stable")]
    start, end = (np.searchsorted(stratum[heads], stratum[is_member], side) for side in ("left", "right"))
    offsets, member_block = compute_offsets(head_counts), block[is_member]
    start, end = np.where(start < end, (start, end), (offsets[member_block], offsets[member_block + 1]))
    head_of_person = np.arange(len(cell))
    head_of_person[is_member] = heads[rng.integers(start, end)]
    order = np.argsort(head_of_person, kind="stable")
    return block[order], cell[order], np.cumsum(np.diff(head_of_person[order], prepend=-1) > 0)
