"""Splits the base cells, which are ordered along the spine, into ranges that end at the borders of large areas."""

from collections.abc import Iterator

import numpy as np

from geography.arrays import Ints
from pipeline.model import Design
from pipeline.model.records import Records
from pipeline.steps.cell_system import list_published_levels


def compute_boundary_depths(design: Design, representatives: Records) -> Ints:
    """Return for each base cell the number of published spine levels on which it shares the previous one's area."""
    depths = np.zeros(len(representatives), np.int8)
    for level in set(list_published_levels(design)).intersection(design.hierarchy.spine):
        depths += np.diff(representatives.get_areas(level), prepend=-1) == 0
    return depths


def split_bases(boundary_depths: Ints, max_size: int) -> Iterator[int]:
    """Yield the offsets of ranges of at most `max_size` base cells, which end at the coarsest boundaries."""
    start = 0
    while len(boundary_depths) - start > max_size:
        yield start
        start += max_size - int(np.argmin(boundary_depths[start + max_size : start + max_size // 4 : -1]))
    yield from (start, len(boundary_depths))
