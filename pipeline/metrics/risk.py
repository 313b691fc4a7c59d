"""Disclosure risk of the published tables, of unprotected tables and of a baseline prediction, all in percent."""

from collections.abc import Sequence
from functools import cache

import numpy as np
import polars as pl

from geography import Histogram
from geography.arrays import Ints, combine_labels, renumber_labels
from pipeline.errors import prefix_errors
from pipeline.methods.tabulate import Tabulate
from pipeline.metrics.baseline import BaselinePredictor
from pipeline.metrics.ground_truth import GroundTruth, has_null
from pipeline.metrics.reconstruction import MAX_RECORD_TYPES, reconstruct_records
from pipeline.metrics.rows import build_rows, compute_percent, concat_rows
from pipeline.model import Design
from pipeline.release.published import PublishedTables

UNPROTECTED_SUFFIX, PREDICTION_SUFFIX = "_unprotected", "_guess"  # of the metric names of the two baselines
RECONSTRUCTION, LINKAGE = "Reconstruction", "Linkage"


def compute_exposure(true: Histogram, published: Histogram) -> dict[str, float]:
    """Return the disclosure rates of cells with a count of 1, and of areas whose records are all in one cell."""
    aligned, published_counts = true.align_cells(published)
    preserved_count = ((aligned.counts == 1) & (published_counts == 1)).sum()
    population = true.compute_totals()
    is_homogeneous = true.compute_maxima() == population
    positive_cell_counts = np.bincount(published.areas[published.counts > 0], minlength=len(published))
    appears_homogeneous = (positive_cell_counts == 1) & ~has_null(published)
    correct = true.look_up_counts(np.arange(len(true)), published.compute_modes()) * appears_homogeneous
    disclosed_count = correct[is_homogeneous].sum()
    return {
        "uniques_kept": float(compute_percent(preserved_count, (true.counts == 1).sum())),
        "ones_true": float(compute_percent(preserved_count, (published.counts == 1).sum())),
        "homogeneous_disclosed": float(compute_percent(disclosed_count, population[is_homogeneous].sum())),
        "homogeneous_true": float(compute_percent(correct.sum(), population[appears_homogeneous].sum())),
    }


def compute_recovery(true: Histogram, reconstructed: Histogram) -> dict[str, float]:
    """Return the percentages of the records, unique records and areas of `true` that `reconstructed` matches."""
    aligned, counts = true.align_cells(reconstructed)
    unique_matches = ((aligned.counts == 1) & (counts == 1)).sum()
    area_matches = (np.diff(true.subtract_counts(reconstructed).starts) == 0).sum()
    return {
        "records_recovered": float(compute_percent(np.minimum(aligned.counts, counts).sum(), true.counts.sum())),
        "uniques_recovered": float(compute_percent(unique_matches, (true.counts == 1).sum())),
        "areas_recovered": float(compute_percent(area_matches, len(true))),
    }


def compute_linkage(
    true: Histogram, reconstructed: Histogram, neighbours: Histogram, link_keys: Ints
) -> dict[str, float]:
    """Return the percentage of persons who equal the modal `reconstructed` record with their area and link key.

    `link_keys` labels each cell by its quasi-identifiers. A person is unusual if the same rule, applied to
    `neighbours`, predicts the wrong cell.
    """

    def is_predicted(records: Histogram) -> Ints:
        key_count = int(link_keys.max()) + 1
        keys = (records.areas * key_count + link_keys[records.cells]) * records.width + records.cells
        modes = Histogram.from_keys(keys, records.counts, len(records) * key_count, records.width).compute_modes()
        matches: Ints = modes[true.areas * key_count + link_keys[true.cells]] == true.cells
        return matches

    is_correct, unusual_counts = is_predicted(reconstructed), true.counts * ~is_predicted(neighbours)
    return {
        "linked_right": float(compute_percent(true.counts @ is_correct, true.counts.sum())),
        "linked_right_unusual": float(compute_percent(unusual_counts @ is_correct, unusual_counts.sum())),
    }


class RiskScorer:
    """Scores each table at its finest level, and reconstructs records at the finest level of any table of persons.

    Attributes:
        skipped: The reason for each attack that cannot be run.
        level: The finest level of any table of persons.
        known: The query of each quasi-identifier.
    """

    def __init__(self, design: Design, quasi_identifiers: Sequence[str] | None, sample_size: int) -> None:
        self._design, self._sample_size, self.skipped = design, sample_size, dict[str, str]()
        spine = design.hierarchy.spine
        levels = {
            table: next((level for level in reversed(spine[1:]) if level in table.levels), table.levels[-1])
            for table in design.tables
        }
        self._scored_levels = {table: level for table, level in levels.items() if table.query.size > 1 and len(level)}
        person_tables = [table for table in design.tables if table.universe == "persons"]
        self.level = max((levels[table] for table in person_tables), key=len, default=spine[0])
        self._tables = [table for table in person_tables if self.level in table.levels]
        self._query = design.schema.find_common_refinement([table.query for table in self._tables])
        with prefix_errors("known"):
            self.known = [design.schema.parse_query(name) for name in quasi_identifiers or ()]
        self._link_keys = None
        if not sample_size:
            self.skipped[RECONSTRUCTION] = "sample is 0"
        elif not 1 < self._query.size <= MAX_RECORD_TYPES or not len(self.level):
            cause = f"the tables by {self.level.name} distinguish {self._query.size:,} record types"
            self.skipped[RECONSTRUCTION] = f"{cause}, and the attack requires 2 to {MAX_RECORD_TYPES:,}"
        if quasi_identifiers is None or self.skipped:
            self.skipped[LINKAGE] = "it requires a reconstruction" if self.skipped else "set known to measure it"
        else:
            labels = [
                np.zeros(self._query.size, np.int64),
                *(query.map_cells_from(self._query) for query in self.known),
            ]
            self._link_keys = renumber_labels(combine_labels(labels))

    def score_tables(self, truth: GroundTruth, published: PublishedTables, suffix: str = "") -> pl.DataFrame:
        """Return the risk metrics of `published` as rows, with `suffix` appended to each metric name."""
        rows = []
        for table, level in self._scored_levels.items():
            counts = table.drop_margins(published.cells(table)[level])
            metrics = compute_exposure(truth.compute_counts(table.query, level, table.universe), counts)
            rows.append(build_rows(metrics, suffix, level=level.name, table=table.name))
        if RECONSTRUCTION not in self.skipped and len(areas := self._sample_areas(truth)):
            reconstructed = reconstruct_records(published, self._tables, self._query, self.level, areas)
            rows.append(self._score_attack(truth, areas, reconstructed, suffix))
        return concat_rows(rows)

    def score_baselines(self, truth: GroundTruth) -> pl.DataFrame:
        """Return the risk metrics of the unprotected tables and of the `BaselinePredictor` as rows."""
        design, properties = self._design, Tabulate.get_properties({}, self._design)
        unprotected = PublishedTables(design, properties, True, cache(truth.compute_table_counts))
        rows = [self.score_tables(truth, unprotected, UNPROTECTED_SUFFIX)]
        for table, level in self._scored_levels.items():
            predictor = BaselinePredictor(design.hierarchy, truth, table.query, level, table.universe)
            metrics = compute_exposure(predictor.true_counts, predictor.predict_all_areas())
            rows.append(build_rows(metrics, PREDICTION_SUFFIX, level=level.name, table=table.name))
        if RECONSTRUCTION not in self.skipped and len(areas := self._sample_areas(truth)):
            rows.append(self._score_attack(truth, areas, None, PREDICTION_SUFFIX))
            rows.append(build_rows({"areas_sampled": len(areas)}, level=self.level.name))
        return concat_rows(rows)

    def _sample_areas(self, truth: GroundTruth) -> Ints:
        """Sample inhabited areas with a fixed seed, so that the metrics of scenarios differ by method alone."""
        inhabited = np.flatnonzero(truth.compute_counts(self._query, self.level).compute_totals())
        return np.sort(np.random.default_rng(0).permutation(inhabited)[: self._sample_size])

    def _score_attack(
        self, truth: GroundTruth, areas: Ints, reconstructed: Histogram | None, suffix: str
    ) -> pl.DataFrame:
        """Score recovery and linkage for `reconstructed`, or for the baseline prediction if it is None."""
        predictor = BaselinePredictor(self._design.hierarchy, truth, self._query, self.level)
        true, neighbours = predictor.true_counts.take_areas(areas), predictor.count_neighbours(areas)
        metrics = compute_recovery(true, predictor.predict_counts(areas) if reconstructed is None else reconstructed)
        if self._link_keys is not None:
            candidates = neighbours if reconstructed is None else reconstructed
            metrics |= compute_linkage(true, candidates, neighbours, self._link_keys)
        return build_rows(metrics, suffix, level=self.level.name)
