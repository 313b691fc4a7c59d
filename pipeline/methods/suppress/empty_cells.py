"""Empty base cells that no published cell shows to be empty. A witness may move units into them at no cost."""

import math

import numpy as np

from geography import Level
from geography.arrays import Ints
from pipeline.methods.suppress.groups import classify_categories, is_possible, list_constraint_queries
from pipeline.model import Design, Table
from pipeline.model.records import ATTRIBUTE, Records
from pipeline.steps.cell_system import MAX_MEMBERSHIPS, CellSystem

_MAX_CANDIDATES_PER_BASE = 20
_MIN_CANDIDATE_LIMIT = 20_000


def has_hidden_cells(system: CellSystem) -> bool:
    """Return whether no slice publishes every base cell on its own."""
    slices = system.cells_of_base.T[: len(system.slices)]
    return not any(cells.min(initial=0) >= 0 and np.bincount(cells).max(initial=0) <= 1 for cells in slices)


def count_combinations(system: CellSystem) -> int:
    """Return the number of combinations of the areas of `system` and all categories."""
    area_count = int(system.area_of_base.max(initial=-1)) + 1
    return area_count * math.prod(map(len, _list_distinct_categories(system.design)))


def can_list_hidden_cells(system: CellSystem) -> bool:
    """Return whether the combinations of areas and categories are few enough to enumerate."""
    limit = max(_MAX_CANDIDATES_PER_BASE * len(system.base_counts), _MIN_CANDIDATE_LIMIT)
    limit = min(limit, MAX_MEMBERSHIPS // (2 * len(system.slices)))
    return count_combinations(system) <= limit


def list_hidden_cells(system: CellSystem) -> Records:
    """Return an example of each combination of areas and categories whose published cells are all non-empty."""
    design, examples = system.design, system.representatives
    names = [name for name in examples.arrays if name.startswith(ATTRIBUTE)]
    area_rows = np.unique(system.area_of_base, return_index=True)[1]
    rows, *categories = np.meshgrid(area_rows, *_list_distinct_categories(design), indexing="ij", copy=False)
    arrays = {
        name: values.astype(examples.arrays[name].dtype).ravel() for name, values in zip(names, categories, strict=True)
    }
    candidates = examples.take_rows(rows.ravel()).with_arrays(arrays)
    candidates = candidates.take_rows(np.flatnonzero(is_possible(design, candidates)))
    for table in design.tables:
        for level in reversed(table.levels):
            occupied = np.append(_compute_keys(examples, table, level)[system.base_counts > 0], -1)
            candidates = candidates.take_rows(
                np.flatnonzero(np.isin(_compute_keys(candidates, table, level), occupied))
            )
    return candidates


def _list_distinct_categories(design: Design) -> list[Ints]:
    """Return for each attribute one category of each class that the tables and structural zeros distinguish."""
    queries = [table.query for table in design.tables] + list_constraint_queries(design)
    labels = (classify_categories(queries, index) for index in range(len(design.schema.attributes)))
    return [np.unique(classes, return_index=True)[1] for classes in labels]


def _compute_keys(records: Records, table: Table, level: Level) -> Ints:
    """Return a key of each record's area at `level` and cell in `table`, or -1 if it is not counted there."""
    areas, cells = records.get_areas(level).astype(np.int64), records.get_cells(table.query)
    return np.where((areas < 0) | (cells < 0), -1, areas * table.query.size + cells)
