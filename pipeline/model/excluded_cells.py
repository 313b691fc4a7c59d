"""The cells of a query that the structural zeros exclude."""

import numpy as np

from geography.arrays import Ints
from pipeline.model.design import Design
from pipeline.model.queries import Query

MAX_CROSS_CELLS = 2_000_000


def find_excluded_cells(query: Query, design: Design, *, jointly: bool) -> Ints:
    """Return, for each cell of `query`, the index of a structural zero that excludes it, or -1.

    With `jointly`, include the cells that only several zeros together exclude, unless the attributes that they
    filter cross in more than `MAX_CROSS_CELLS` cells.
    """
    zeros = [zero.query for zero in design.zeros]
    if jointly and len(zeros) > 1:
        filtered = query.keep_attributes({index for zero in zeros for index in zero.filtered_attributes})
        cross = design.schema.find_common_refinement([filtered, *zeros])
        if cross.size <= MAX_CROSS_CELLS:
            indices = np.full(filtered.size + 1, len(zeros), np.int32)  # the last is for cells that are filtered out
            np.minimum.at(indices, filtered.map_cells_from(cross), find_excluded_cells(cross, design, jointly=False))
            return indices[filtered.map_cells_from(query)]
    indices = np.full(query.size, -1, np.int32)
    for index, zero in enumerate(zeros):
        indices[query.mask_cells_within(zero)] = index
    return indices
