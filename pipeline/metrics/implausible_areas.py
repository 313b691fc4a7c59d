"""Counts the finest areas that are impossible or improbable, such as those with children and no adult."""

from collections.abc import Iterator

import numpy as np
import polars as pl

from geography import Histogram
from geography.arrays import Floats
from pipeline.metrics.derivation import DerivedCounts
from pipeline.metrics.ground_truth import GroundTruth
from pipeline.metrics.rows import build_rows
from pipeline.metrics.specification import MetricSpecification
from pipeline.model import NULL
from pipeline.release.published import PublishedTables

IMPLAUSIBLE_AREA_LABELS = {
    "residents_without_home": "Residents, and no occupied housing unit",
    "fewer_residents_than_homes": "Fewer residents than occupied housing units",
    "homes_without_residents": "Occupied housing units, and no resident",
    "over_ten_a_home": "Over 10 residents per occupied housing unit",
    "children_only": "Children, and no adult",
}
TRUE_SUFFIX = "_true"


def count_implausible_areas(
    specification: MetricSpecification,
    truth: GroundTruth,
    published: DerivedCounts,
    housing_units: tuple[GroundTruth, PublishedTables] | None,
) -> Iterator[pl.DataFrame]:
    """Yield the true and the published number of areas of each type that the published tables can identify."""
    design, adults = specification.design, specification.adults
    finest, total, housing = design.hierarchy.finest, design.schema.parse_query("total"), design.housing
    for suffix, count_persons, count_units in (
        (TRUE_SUFFIX, truth.compute_counts, housing_units[0].compute_counts if housing_units else None),
        ("", published.get_level_counts, housing_units[1].get_level_counts if housing_units else None),
    ):
        masks = {}
        if housing and count_units and published.can_answer_query(housing.residents, finest):
            residents = _read_counts(count_persons(housing.residents, finest))
            occupied = _read_counts(count_units(housing.design.schema.detailed, finest))
            masks["residents_without_home"] = (residents > 0) & (occupied == 0)
            masks["fewer_residents_than_homes"] = (residents > 0) & (residents < occupied)
            masks["homes_without_residents"] = (residents == 0) & (occupied > 0)
            masks["over_ten_a_home"] = (occupied > 0) & (residents > 10 * occupied)
        if adults and published.can_answer_query(total, finest) and published.can_answer_query(adults, finest):
            adult_counts, population = (_read_counts(count_persons(query, finest)) for query in (adults, total))
            masks["children_only"] = (adult_counts == 0) & (population > 0)
        if masks:
            yield build_rows({name: mask.sum() for name, mask in masks.items()}, suffix, level=finest.name)


def _read_counts(counts: Histogram) -> Floats:
    """Return the first cell of each area, with 0 for a negative count and NaN for a null."""
    values = counts.to_dense()[:, 0]
    return np.where(values == NULL, np.nan, np.maximum(values, 0))
