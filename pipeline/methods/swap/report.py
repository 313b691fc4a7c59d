"""Confidential output of swapping: the pairs, the swap rate and the households that remain at risk."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from geography import Level
from geography.arrays import Ints
from pipeline.methods.swap.households import Households
from pipeline.methods.swap.selection import SwapOutcome
from pipeline.methods.swap.settings import SwapSettings
from pipeline.model import Design
from pipeline.model.records import HOUSEHOLD, Records
from pipeline.steps.protocols import StepContext
from pipeline.tabular.csv_writer import encode_csv

_MAX_LISTED_HOUSEHOLDS = 50


def report_swaps(
    settings: SwapSettings, households: Households, outcome: SwapOutcome, swapped: Records, context: StepContext
) -> None:
    """Write the confidential files and notes, and add households still at risk to `context.unprotected_units`."""
    design, rows = households.design, households.records.rows
    levels, finest = design.hierarchy.levels, design.hierarchy.finest
    assert rows is not None
    has_ids = HOUSEHOLD in households.records.arrays

    get_ids = (rows[HOUSEHOLD] if has_ids else rows.get_record_numbers()).gather(households.heads).gather
    moved, at_risk = np.flatnonzero(outcome.partner >= 0), np.flatnonzero(outcome.level_masks)
    heads, masks = households.heads[at_risk], outcome.level_masks[at_risk]
    level_indices = _find_unchanged_levels(levels, households.records, swapped, heads, masks)
    unprotected = at_risk[level_indices >= 0]
    unswapped = pl.DataFrame({"household": get_ids(unprotected)}).with_columns(
        pl.Series("level", [level.name for level in levels]).gather(level_indices[level_indices >= 0]),
        finest.codes.gather(households.leaves[unprotected]).alias(f"{finest.name} code"),
    )
    pairs = pl.DataFrame({"household": get_ids(moved), "partner": get_ids(outcome.partner[moved])})
    pairs.write_parquet(context.confidential_directory / "swaps.parquet")
    (context.confidential_directory / "unswapped.csv").write_bytes(b"".join(encode_csv([unswapped])))

    if not has_ids:
        context.notes.append("data.household is not given, so each person was swapped as a household of one")
    context.notes.append(
        f"swapped {len(moved):,} of {len(households):,} households, "
        f"a rate of {len(moved) / max(len(households), 1):.2%} "
        f"({'at most' if settings.cap else 'at least'} {float(settings.rate):.2%} was asked for)"
    )
    summary = f"{len(unswapped):,} of {len(at_risk):,} risky households did not leave every area where they are at risk"
    if unswapped.is_empty():
        context.notes.append(summary)
        return
    listed = ", ".join(map(repr, unswapped["household"][:_MAX_LISTED_HOUSEHOLDS]))
    summary += f": {'' if has_ids else 'records '}{listed}{', ...' if len(unswapped) > _MAX_LISTED_HOUSEHOLDS else ''}"
    context.notes.append(f"{summary}. All are in {context.confidential_directory / 'unswapped.csv'}")
    context.unprotected_units.append(
        f"swap: {summary} (levels: {', '.join(unswapped['level'].unique(maintain_order=True))}). "
        + _describe_remedies(settings, design, outcome)
    )


def _find_unchanged_levels(levels: Sequence[Level], before: Records, after: Records, heads: Ints, masks: Ints) -> Ints:
    """Return for each of `heads` the index of the first level in its mask at which its area is unchanged, or -1."""
    level_indices = np.full(len(heads), -1)
    for index, level in reversed(list(enumerate(levels))):
        at_risk, area_of_leaf = np.flatnonzero(masks & (1 << index)), level.map_leaves_to_areas()
        old_areas = area_of_leaf[before.get_leaves(level.base)[heads[at_risk]]]
        new_areas = area_of_leaf[after.get_leaves(level.base)[heads[at_risk]]]
        level_indices[at_risk[old_areas == new_areas]] = index
    return level_indices


def _describe_remedies(settings: SwapSettings, design: Design, outcome: SwapOutcome) -> str:
    remedies = ["add a table step such as cellkey after swap", "use coarser groupings in risk or fewer levels"]
    if outcome.is_capped:
        return f"The limit of cap = true was reached. Raise rate, remove cap, {', or '.join(remedies)}"
    if settings.same_size is True:
        remedies.append('set same_size = "preferred"')
    if all(settings.similar):
        remedies.append("end similar with the empty profile []")
    if settings.adults:
        remedies.append("remove adults")
    if design.exact_invariants or design.bounds:
        remedies.append("remove an exact or bound invariant")
    return f"No matching donor was found outside those areas. Remedies: {'; '.join(remedies)}"
