"""Checks whether tables of sums disclose a contributor's permanent factor.

All cells that have only one contributor are multiples of that contributor's factor. If their true sums are multiples of
a round unit, a reader can try each such value for one cell, and keep the factor that makes the others round too.
"""

import numpy as np
import polars as pl

from geography.arrays import Floats, Ints
from pipeline.model import Design
from pipeline.model.records import Records
from pipeline.steps import exact_marginals

_MIN_ROUND_SHARE = 0.25  # of the amounts; a tenth are multiples of 10 by chance


def count_derivable_factors(design: Design, records: Records, contributors: Ints, units: Floats, span: float) -> int:
    """Count the contributors for whom under one false factor is expected to make all their cells round.

    Args:
        design: Its tables have the sums.
        records: The records that the tables sum.
        contributors: The contributor of each record.
        units: Each record's true amount, in its smallest units.
        span: The difference between the greatest and the least possible factor.
    """
    is_contributing = np.abs(units) > 0
    amounts = units[is_contributing].astype(np.int64)
    if (round_unit := _find_round_unit(amounts)) == 1 or not design.tables:
        return 0
    marginals = [
        exact_marginals.create_marginal(design, table.query.groups, [level])
        for table in design.tables
        for level in table.levels
    ]
    rows, contributor = pl.DataFrame({"id": contributors[is_contributing], "amount": amounts}), pl.col("id")
    cells = pl.concat(
        rows.with_columns(cell=exact_marginals.label_records(records, marginal)[is_contributing])
        .group_by("cell")
        .agg(contributor.min(), is_alone=contributor.n_unique() == 1, total=pl.sum("amount").abs(), size=pl.len())
        .filter("is_alone", pl.col("total") > 0, pl.col("total") % round_unit == 0)
        .select("id", "total", "size")
        for marginal in exact_marginals.close_marginals(design.hierarchy, marginals)
    )
    # The largest cell gives the candidates. Each other one accepts a false candidate within its rounding error.
    log_acceptances = ((pl.col("size") + 1) / round_unit).clip(upper_bound=1).log().sort_by("total")
    log_false_counts = (span * pl.max("total") / round_unit).log() + log_acceptances.sum() - log_acceptances.last()
    by_contributor = cells.group_by("id", "total").agg(pl.min("size")).group_by("id")
    return int(by_contributor.agg(is_derivable=(pl.len() > 1) & (log_false_counts < 0))["is_derivable"].sum())


def _find_round_unit(amounts: Ints) -> int:
    """Return the greatest power of 10 that divides `_MIN_ROUND_SHARE` of the non-zero `amounts`."""
    unit = 1
    while len(amounts) and np.mean(amounts % (10 * unit) == 0) >= _MIN_ROUND_SHARE:
        unit *= 10
    return unit
