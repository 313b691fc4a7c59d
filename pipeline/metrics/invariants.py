"""Measures violations of the declared invariants. Only a study allows steps that violate them."""

from collections.abc import Iterator

import numpy as np
import polars as pl

from pipeline.metrics.ground_truth import GroundTruth
from pipeline.metrics.rows import build_rows
from pipeline.model import NULL
from pipeline.model.invariant import BoundInvariant, ExactInvariant
from pipeline.release.published import PublishedTables


def score_invariants(truth: GroundTruth, published: PublishedTables) -> Iterator[pl.DataFrame]:
    """Yield the violations of each invariant: at its level if exact, or else at the finest published spine level."""
    spine = published.design.hierarchy.spine
    for invariant in (invariant for invariant in published.design.invariants if invariant.invariant_type != "earlier"):
        levels = [invariant.level] if isinstance(invariant, ExactInvariant) else reversed(spine)
        level = next((level for level in levels if published.can_answer_query(invariant.query, level)), None)
        if level is None:
            continue
        histogram = published.get_level_counts(invariant.query, level)
        if isinstance(invariant, BoundInvariant):
            actual = histogram.to_dense()
            expected = np.clip(actual, *invariant.get_bounds(level))
        else:
            aligned, expected = histogram.align_cells(truth.compute_counts(invariant.query, level))
            actual = aligned.counts
        violations = np.abs(actual - expected)[actual != NULL]
        metrics = {
            "invariant_cells": len(level) * invariant.query.size,
            "invariant_missed": np.count_nonzero(violations),
            "invariant_largest_miss": violations.max(initial=0),
            "invariant_suppressed": (actual == NULL).sum(),
        }
        yield build_rows(metrics, level=level.name, category=invariant.name)
