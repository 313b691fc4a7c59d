"""`query` on persons by household attributes: estimates that are unbiased for the counts after truncation."""

from collections.abc import Sequence

import numpy as np
from scipy import sparse

from geography import Level
from geography.arrays import Floats, Ints
from pipeline.errors import InputError
from pipeline.estimation.joins.pooling import estimate_area_sets
from pipeline.model import Query
from pipeline.release.reader import ReleaseReader


def estimate_join_cells(
    reader: ReleaseReader, target: Query, selection: Sequence[tuple[Level, Ints]], together: bool
) -> tuple[Floats, Floats]:
    """Return the estimates and standard errors, flattened from [area, cell], from the join that is most precise.

    `selection` has area indices by level. With `together`, their union is one area.
    """
    hierarchy, results = reader.design.hierarchy, []
    leaves = sparse.vstack([_list_leaves(level)[areas] for level, areas in selection], format="csr")
    leaves = sparse.csr_array(leaves.sum(axis=0)[None] > 0, dtype=float) if together else leaves
    joins = reader.measurement_step.pool_joins(reader.public_directory)
    for table, pooled in joins.items():
        finest = hierarchy.spine[len(pooled) - 1]
        sets = leaves @ _list_leaves(finest).T
        if table.query.is_refinement_of(target) and (sets.data == np.diff(finest.starts)[sets.indices]).all():
            values, variances = estimate_area_sets(hierarchy, pooled, (sets > 0).astype(float))
            cells = target.map_cells_from(table.query)
            kept = np.flatnonzero(cells >= 0)
            sums = sparse.csr_array((np.ones(len(kept)), (cells[kept], kept)), (target.size, len(cells)))
            results.append(((sums @ values).T.reshape(-1), np.outer(variances, sums.sum(axis=1)).reshape(-1)))
    if not results:
        names = ", ".join(table.name for table in joins) or "none"
        raise InputError(
            f"no table of persons by household attributes was measured with {target.name} in areas this small. "
            f"Ask for sums of the cells and areas of one of these: {names}"
        )
    estimates, variances = min(results, key=lambda result: result[1].sum())
    return estimates, np.sqrt(variances)


def _list_leaves(level: Level) -> sparse.csr_array:
    """Return the indicator matrix of shape [area, leaf]."""
    return sparse.csr_array((np.ones(len(level.leaves)), level.leaves, level.starts), (len(level), level.leaf_count))
