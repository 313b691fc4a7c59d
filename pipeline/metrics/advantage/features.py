"""The evidence for each candidate, as the features of a ranking model.

The prior comes from the attacker's list, the neighbours, and the tables of the areas that contain the target's. The
likelihood comes from the step's noise model, and from indicators of the residuals, whose weights are fitted.
"""

from collections.abc import Iterator, Sequence
from itertools import chain, islice, product

import numpy as np

from geography import Histogram, Level
from geography.arrays import Floats, Ints
from pipeline.metrics.advantage.knowledge import Neighbours, ObservedRelease, Partition
from pipeline.metrics.advantage.likelihood import (
    CandidateCells,
    compute_keyed_ratios,
    compute_measurement_ratios,
    compute_merged_ratios,
    compute_table_ratios,
)
from pipeline.metrics.advantage.targets import list_person_tables
from pipeline.metrics.ground_truth import fill_nulls
from pipeline.model import NULL, Table

_MAX_PARTITIONS = 64  # margins are added up to this number
_MAX_FITTED_PARTITIONS = 12  # the others share their weights
_MAX_OUTER_TABLES = 8  # at the smallest containing level; the other levels use only their largest table


def list_partitions(tables: Sequence[Table]) -> list[Partition]:
    """Return the inner cells of each table, largest table first, and then as many margins as the limit allows."""
    tables = sorted(tables, key=lambda table: -table.query.size)
    margins = (
        Partition(table, layers)
        for table in tables
        for layers in product(*(range(len(table.get_layers(axis))) for axis in range(len(table.shape))))
        if any(layers)
    )
    inner = [Partition(table, (0,) * len(table.shape)) for table in tables]
    return inner + list(islice(margins, max(_MAX_PARTITIONS - len(inner), 0)))


def compute_features(release: ObservedRelease, neighbours: Neighbours) -> tuple[Floats, Floats]:
    """Return the features [candidate, feature], and the weight that each has before any fitting."""
    targets, tables = neighbours.targets, list_person_tables(release.tables.design, neighbours.targets.level)
    items = [_observe_partition(release, neighbours, partition) for partition in list_partitions(tables)]
    ratios = list(_iterate_likelihood_ratios(release, neighbours, items))
    match_counts = np.sum([item.published == item.known + 1 for item in items], axis=0)
    columns = [np.log(targets.candidates.counts), match_counts, *ratios]
    # Without a likelihood, cells that equal the neighbours plus the candidate decide until the fit shows otherwise.
    is_trusted = bool(ratios) and not release.has_record_steps
    weights = [1.0, float(not is_trusted), *[float(is_trusted)] * len(ratios)]
    groups = [[item] for item in items[:_MAX_FITTED_PARTITIONS]] + [items[_MAX_FITTED_PARTITIONS:]]
    residuals = [np.sum([_describe_residuals(item) for item in group], axis=0) for group in groups if group]
    outer = list(_iterate_outer_features(release, neighbours))
    columns += [*chain(*residuals), *outer]
    if release.has_record_steps:
        # Such steps move or change the rare records, so the meaning of a surplus depends on the candidate's rarity.
        rarities = [columns[0], *(item.known == 0 for item in items[1:_MAX_FITTED_PARTITIONS]), *outer]
        columns += [(items[0].published > items[0].known) * rarity for rarity in rarities]
    features = np.array(columns, np.float32).T
    return features, np.pad(weights, (0, features.shape[1] - len(weights)))


def _observe_partition(release: ObservedRelease, neighbours: Neighbours, partition: Partition) -> CandidateCells:
    targets, table = neighbours.targets, partition.table
    cells, known = (partition.get_cells(records) for records in (targets.candidates, neighbours.residents))
    known = neighbours.sum_by_cell(known, table.size).look_up_counts(targets.owners, cells)
    published = release.tables.cells(table)[targets.level].look_up_counts(targets.areas[targets.owners], cells)
    return CandidateCells(partition, cells, known, published)


def _iterate_likelihood_ratios(
    release: ObservedRelease, neighbours: Neighbours, items: Sequence[CandidateCells]
) -> Iterator[Floats]:
    if (model := release.noise_model) and model.is_keyed:
        yield compute_keyed_ratios(release, neighbours, items)
    elif model:
        yield compute_table_ratios(model, neighbours.targets.level, items)
    if release.measurements:
        yield compute_measurement_ratios(release.measurements, neighbours)
    for table, merged in release.tables.merged.items():
        if table.universe == "persons" and neighbours.targets.level in table.levels:
            yield compute_merged_ratios(merged, neighbours)


def _describe_residuals(item: CandidateCells) -> Floats:
    """Return the features [feature, candidate] of one cell: its neighbours, and the published count less those."""
    is_null, is_empty = item.published == NULL, item.known == 0
    residuals = np.where(is_null, 0, item.published - item.known)
    scaled = np.clip(residuals, -4, 4) / np.sqrt(item.known + 1)
    by_emptiness = [mask * values for mask in (is_empty, ~is_empty) for values in (is_null, residuals >= 1, scaled)]
    features = np.array([is_empty, np.log1p(item.known), residuals == 1, *by_emptiness], np.float32)
    return features * (item.cells >= 0)


def _iterate_outer_features(release: ObservedRelease, neighbours: Neighbours) -> Iterator[Floats]:
    """Yield features of the candidate's cells in each area that contains its target's."""
    targets, design, properties = neighbours.targets, release.tables.design, release.tables.properties
    areas, nestings = targets.areas[targets.owners], {}
    for outer in sorted(design.hierarchy.levels, key=len, reverse=True):
        if outer is not targets.level and (nested := design.hierarchy.nest_level(targets.level, outer)):
            nestings[outer] = nested
    nearest = next((outer for outer in nestings if outer in design.hierarchy.spine), None)
    counted: dict[Table, tuple[Ints, Ints]] = {}
    for outer, nested in nestings.items():
        parents = nested.map_leaves_to_areas()[areas]
        tables = sorted(list_person_tables(design, outer), key=lambda table: -table.query.size)
        for table in tables[: _MAX_OUTER_TABLES if outer is nearest else 1]:
            if table not in counted:
                counted[table] = neighbours.count_in_query(table.query)
            cells, known = counted[table]
            cells, published = np.where(parents >= 0, cells, -1), table.drop_margins(release.tables.cells(table)[outer])
            counts = published.look_up_counts(np.maximum(parents, 0), cells)
            is_shown = (cells >= 0) & (counts != NULL)
            surplus = np.where(is_shown, counts - known, 0)
            yield from (is_shown * np.log(np.maximum(surplus, 0) + 0.5), is_shown & (surplus <= 0), counts == NULL)
            if targets.level in table.levels and not (properties.additive and properties.nulls == "none"):
                inner = fill_nulls(table.drop_margins(release.tables.cells(table)[targets.level]))
                unexplained = is_shown * (surplus - _sum_siblings(inner, nested, areas, cells))
                yield from (is_shown & (unexplained <= 0), np.clip(unexplained, -4, 4) / np.sqrt(np.abs(surplus) + 1))


def _sum_siblings(counts: Histogram, parents: Level, areas: Ints, cells: Ints) -> Ints:
    """Return the sum of `counts` in each of `cells`, over the other children of the parent of each of `areas`."""
    parent_indices = np.maximum(parents.map_leaves_to_areas()[areas], 0)
    return counts.aggregate_leaves(parents).look_up_counts(parent_indices, cells) - counts.look_up_counts(areas, cells)
