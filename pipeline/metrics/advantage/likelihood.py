"""Log-likelihood ratios of the published values, with against without one more person in a candidate's cells."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from geography import Histogram, Level
from geography.arrays import Floats, Ints
from pipeline.metrics.advantage.knowledge import Neighbours, ObservedRelease, Partition
from pipeline.metrics.ground_truth import fill_nulls
from pipeline.model import NULL
from pipeline.model.measurements import PublishedMeasurements
from pipeline.model.merged import MergedTable, convert_to_matrix
from pipeline.model.records import ATTRIBUTE, COUNT, Records
from pipeline.steps.noise_model import NoiseModel

IMPOSSIBLE = -12.0  # the log-likelihood of an impossible value. It is finite, since record steps make any possible
_RESIDUAL_LIMIT = 10**6  # a residual of minus this represents a null


@dataclass(frozen=True, eq=False)
class CandidateCells:
    """Each candidate's cell of `partition` in its target's area: the index, the neighbours and the published count."""

    partition: Partition
    cells: Ints
    known: Ints
    published: Ints


def compute_table_ratios(model: NoiseModel, level: Level, observations: Sequence[CandidateCells]) -> Floats:
    """Return each candidate's log-likelihood ratio, for cells whose noise is independent."""
    ratios = np.zeros(len(observations[0].cells))
    for item in observations:
        if model.covers_margins or not any(item.partition.layers):
            present, absent = (
                _compute_log_likelihood(model, item.partition, level, item.known + added, item.published)
                for added in (1, 0)
            )
            ratios += (present - absent) * (item.cells >= 0)
    return ratios


def compute_keyed_ratios(release: ObservedRelease, neighbours: Neighbours, items: Sequence[CandidateCells]) -> Floats:
    """Return each candidate's log-likelihood ratio, for cells whose noise is determined by their records.

    Cells with the same neighbours form a class, which has one published value. A candidate splits each class into the
    cells that contain it and the others. Each part is one draw, and is impossible unless its values are equal.
    """
    model, targets, weights = release.noise_model, neighbours.targets, neighbours.hash_residents()
    assert model
    entry_keys, entry_residuals, signatures = [], [], []
    for item in items:
        table, cells = item.partition.table, item.partition.get_cells(neighbours.residents)
        sums, counts = (neighbours.sum_by_cell(cells, table.size, factors) for factors in (weights, 1))
        published = release.tables.cells(table)[targets.level].look_up_counts(targets.areas[sums.areas], sums.cells)
        entry_keys.append(sums.counts * len(targets) + sums.areas)  # overflow only mixes the bits further
        entry_residuals.append(_encode_residuals(counts.counts, published))
        signatures.append(np.where(item.cells >= 0, sums.look_up_counts(targets.owners, item.cells), -1))
    class_keys, labels = np.unique(np.concatenate(entry_keys), return_inverse=True)
    # The moments of order 0 to 2 of a set of residuals show whether they are equal. The last class is empty.
    moments = [np.bincount(labels, np.concatenate(entry_residuals) ** k, len(class_keys) + 1) for k in range(3)]
    signature, residuals = np.array(signatures), np.array([_encode_residuals(i.known, i.published) for i in items])
    ratios = np.zeros(len(targets.owners))
    for index, item in enumerate(items):
        is_same, is_empty = signature == signature[index], signature[index] == 0
        compute = partial(_compute_class_log_likelihood, model, item, targets.level)
        covered = np.array([is_same.sum(0), *((residuals**k * is_same).sum(0) for k in (1, 2))], float)
        classes = np.where(is_empty, -1, np.searchsorted(class_keys, signature[index] * len(targets) + targets.owners))
        entire = np.array([moment[classes] for moment in moments])
        split = compute(covered, 1) + np.where(is_empty, 0, compute(entire - covered, 0) - compute(entire, 0))
        ratios += split * (~is_same[:index].any(0) & (item.cells >= 0))
        # Empty cells have no key, so each is a draw of its own.
        ratios -= _compute_log_likelihood(model, item.partition, targets.level, item.known, item.published) * is_empty
    return ratios


def compute_measurement_ratios(measurements: PublishedMeasurements, neighbours: Neighbours) -> Floats:
    """Return each candidate's log-likelihood ratio from the Gaussian measurements of exactly its target's area.

    An area is measured at its own level, and at each coarser one where it is an only child.
    """
    targets, design = neighbours.targets, measurements.design
    level, ratios = design.get_level(targets.level.name), np.zeros(len(targets.owners))
    indices = level.code_order[np.argsort(targets.level.code_order)][targets.areas]
    names = [COUNT, *(ATTRIBUTE + attribute.name for attribute in design.schema.attributes)]  # none of households
    candidates = Records({name: targets.candidates.arrays[name] for name in names})
    residents = Records({name: neighbours.residents.arrays[name] for name in names})
    for depth, (outer, layout) in enumerate(zip(design.hierarchy.spine, measurements.layouts, strict=True)):
        if not layout.width or (containing := design.hierarchy.find_containing_level(level, outer)) is None:
            continue
        parents = containing.map_leaves_to_areas()[indices]
        areas = np.where(np.diff(containing.starts)[parents] == 1, parents, -1)[targets.owners]
        if not len(selected := np.flatnonzero(areas >= 0)):
            continue
        queries = [measurements.queries[index] for index in layout.query_indices]
        cells = np.array([candidates.get_cells(query)[selected] for query in queries])
        noisy, columns = np.zeros(cells.shape), np.maximum(cells, 0) + layout.column_offsets[:-1, None]
        for first, last in measurements.iterate_area_ranges(depth):
            if (is_inside := (areas[selected] >= first) & (areas[selected] < last)).any():
                values = measurements.slice_areas(depth, first, last)()
                noisy[:, is_inside] = values[areas[selected][is_inside] - first, columns[:, is_inside]]
        precisions = 1 / layout.variances[layout.profile[areas[selected]]].T
        for query, query_cells, values, precision in zip(queries, cells, noisy, precisions, strict=True):
            counts = neighbours.sum_by_cell(residents.get_cells(query), query.size)
            residuals = values - counts.look_up_counts(targets.owners[selected], query_cells)
            ratios[selected] += (residuals - 0.5) * precision * (query_cells >= 0)
    return ratios


def compute_merged_ratios(merged: MergedTable, neighbours: Neighbours) -> Floats:
    """Return each candidate's log-likelihood ratio from the merged row that contains it.

    A row's surplus over the neighbours is the target, or lives in the other areas of the unit. The number in those is
    taken as Poisson, with the mean of their population times the row's share of all residents that the attacker knows.
    """
    targets, query, owners = neighbours.targets, merged.table.query, neighbours.targets.owners
    rows, units = merged.select_slice(targets.level), merged.units[targets.level][targets.areas]
    row_numbers = Histogram(rows.starts, rows.cells, np.arange(1, len(rows.cells) + 1), rows.width)
    matrix = (convert_to_matrix(row_numbers)[units] @ merged.incidence).sorted_indices()
    rows_by_cell = Histogram(matrix.indptr.astype(np.int64), matrix.indices.astype(np.int32), matrix.data, query.size)
    known = neighbours.sum_by_cell(neighbours.residents.get_cells(query), query.size)
    width, cells = len(rows.cells) + 1, targets.candidates.get_cells(query)
    keys = known.areas * width + rows_by_cell.look_up_counts(known.areas, known.cells)
    numbers = rows_by_cell.look_up_counts(owners, cells)  # 0 where no row is stored, so that the count is 0
    published = np.append(0, rows.counts)[numbers]
    surplus = published - Histogram.from_keys(keys, known.counts, len(targets), width).look_up_counts(owners, numbers)
    cell_counts = np.bincount(known.cells, known.counts, query.size) + 1 / query.size
    shares = np.append(0, (merged.incidence @ cell_counts)[rows.cells] / cell_counts.sum())[numbers]
    has_other_areas = np.bincount(merged.units[targets.level])[units] > 1
    strangers = np.maximum(fill_nulls(rows).compute_totals()[units] - known.compute_totals(), 0) * has_other_areas
    ratios = np.log(np.maximum(surplus, 1) / (shares * strangers[owners] + np.exp(IMPOSSIBLE)))
    result: Floats = np.where(surplus > 0, ratios, IMPOSSIBLE) * ((cells >= 0) & (published != NULL))
    return result


def _compute_log_likelihood(model: NoiseModel, partition: Partition, level: Level, true: Ints, noisy: Ints) -> Floats:
    return np.nan_to_num(model.compute_log_likelihood(partition.table, level, true, noisy), neginf=IMPOSSIBLE)


def _encode_residuals(known: Ints, published: Ints) -> Floats:
    residuals = np.clip(published - known, 1 - _RESIDUAL_LIMIT, _RESIDUAL_LIMIT)
    return np.where(published == NULL, -_RESIDUAL_LIMIT, residuals).astype(float)


def _compute_class_log_likelihood(
    model: NoiseModel, item: CandidateCells, level: Level, moments: Floats, added: int
) -> Floats:
    """Return the log-likelihood of cells with `item.known + added` records, whose residuals have these `moments`."""
    count, total, squares = moments
    residuals = np.rint(total / np.maximum(count, 1)).astype(np.int64)
    published = np.where(residuals == -_RESIDUAL_LIMIT, NULL, item.known + residuals)
    likelihood = _compute_log_likelihood(model, item.partition, level, item.known + added, published)
    return np.where(count > 0, np.where(squares == count * residuals**2, likelihood, IMPOSSIBLE), 0)
