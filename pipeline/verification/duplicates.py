"""Checks that a cell which occurs more than once, in one table or in several, has one value.

Two cells are the same if they have the same leaves and the same categories. Each such set gets a 64-bit signature,
the sum of a random number for each of its members.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from geography import Level
from geography.arrays import Ints
from pipeline.errors import VerificationError
from pipeline.model import Design, Table
from pipeline.storage.table_reader import LevelHistograms


def check_duplicate_cells(design: Design, tables: Mapping[str, tuple[Table, LevelHistograms]]) -> None:
    """Raise `VerificationError` if a cell has different values in `tables`, which are keyed by file name."""
    cell_ids = _index_signatures({name: _compute_cell_signatures(table) for name, (table, _) in tables.items()})
    area_ids = _index_signatures({level: _compute_area_signatures(level) for level in design.hierarchy.levels})
    cell_count, area_count = (sum(map(len, ids.values())) for ids in (cell_ids, area_ids))
    occurrences = []
    for name, (table, _) in tables.items():
        by_area = np.bincount(np.concatenate([area_ids[level] for level in table.levels]), minlength=area_count)
        occurrences.append((np.bincount(cell_ids[name], minlength=cell_count), by_area))
    repeated = []
    for name, (_, levels) in tables.items():
        for level, counts in levels.items():
            areas = counts.areas
            cell, area = cell_ids[name][counts.cells], area_ids[level][areas]
            expected = np.sum([by_cell[cell] * by_area[area] for by_cell, by_area in occurrences], axis=0)
            mask = expected > 1
            keys = area * cell_count + cell
            repeated.append((name, level, areas[mask], keys[mask], counts.counts[mask], expected[mask]))
    keys, values, expected = (np.concatenate([chunk[index] for chunk in repeated]) for index in (3, 4, 5))
    _, first, group, actual = np.unique(keys, return_index=True, return_inverse=True, return_counts=True)
    if len(mismatches := np.flatnonzero((values != values[first][group]) | (actual[group] != expected))):
        entry = mismatches[0]
        for name, level, areas, *_ in repeated:
            if entry < len(areas):
                area = level.codes[int(areas[entry])]
                raise VerificationError(f"{name}: a cell at {level.name} {area} occurs elsewhere with another value")
            entry -= len(areas)


def _index_signatures(signatures: Mapping[Any, Ints]) -> dict[Any, Ints]:
    distinct = np.unique(np.concatenate(list(signatures.values())))
    return {name: np.searchsorted(distinct, values) for name, values in signatures.items()}


def _draw_signatures(count: int, *seed: int) -> Ints:
    return np.random.default_rng(seed).integers(2**64, size=count, dtype=np.uint64)


def _compute_area_signatures(level: Level) -> Ints:
    return level.sum_leaves(_draw_signatures(level.leaf_count, 0, *level.base.encode()))


def _compute_cell_signatures(table: Table) -> Ints:
    signatures = np.full(table.shape, table.universe == "persons", np.uint64)
    axis_of = {axis.attribute: index for index, axis in enumerate(table.query.axes)}
    for attribute, groups in enumerate(table.query.groups):
        sums = np.zeros(groups.max() + 1, np.uint64)
        np.add.at(sums, groups[groups >= 0], _draw_signatures(len(groups), 1, attribute)[groups >= 0])
        if attribute in axis_of and table.margins:
            layers, inner_sums = table.get_layers(axis_of[attribute]), sums
            sums = np.zeros(table.shape[axis_of[attribute]], np.uint64)
            for layer in layers:
                np.add.at(sums, layer[layer >= 0], inner_sums[layer >= 0])
        signatures += sums.reshape([-1 if axis_of.get(attribute) == index else 1 for index in range(len(table.shape))])
    return signatures.reshape(-1)
