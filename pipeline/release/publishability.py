"""Checks the outcome of a run without a formal guarantee: what is published is protected, and is not empty."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from pipeline.errors import InputError
from pipeline.methods.sequence import StepSequence
from pipeline.model import NULL
from pipeline.model.counts import create_aggregators
from pipeline.model.records import AMOUNT, COUNT, Records
from pipeline.steps.coverage import REMEDY, Coverage, is_invariant, list_attributes
from pipeline.steps.magnitude import create_sum_aggregator
from pipeline.steps.outcome import (
    ExactMarginal,
    list_published_marginals,
    validate_published_marginals,
)
from pipeline.steps.protocols import ProtectedTables, StepContext
from pipeline.steps.public_use_classes import validate_public_use

_MATCHED_HINT = "A swap keeps each area's counts by all that partners match on: size, similar, adults and invariants"


class Outcome(NamedTuple):
    """The marginals of the protected records that are `published` unperturbed, and what the steps did protect."""

    published: Sequence[ExactMarginal]
    coverage: Coverage


def validate_outcome(
    steps: StepSequence, true_records: Records, protected: ProtectedTables, context: StepContext
) -> Outcome:
    """Raise `InputError` unless `protected` may be published."""
    design = steps.design
    levels = (counts for table in design.tables for counts in protected.counts(table))
    if not any((counts.counts != NULL).any() for counts in levels):
        notes = "".join(f" ({note})" for note in context.notes)
        cause = f"{steps.method} leaves no count above 0, so the release would be empty{notes}"
        raise InputError(f"{cause}. Use less strict settings or coarser tables")
    steps.table_step.validate_result((protected.records or [true_records])[0], protected)
    if not steps.table_step.is_plain_tabulation:
        return Outcome([], steps.coverage)
    if context.unprotected_units:
        raise InputError("\n".join(context.unprotected_units))
    coverage, records = steps.coverage, protected.records[0]
    if context.uncrossed_levels and COUNT not in coverage.randomised:
        coverage = replace(
            coverage,
            exact_levels=frozenset.intersection(*map(frozenset, context.uncrossed_levels)),
            matched_counts=context.matched_counts,
        )
    magnitude = steps.table_step.get_public_settings().get("magnitude")
    published = list_published_marginals(design, records, coverage, magnitude)
    try:
        if design.sections.output.public_use:
            validate_public_use(design, records, coverage)
        validate_published_marginals(design, records, published, coverage)
    except InputError as error:
        raise InputError(f"{error}. {_MATCHED_HINT}" if coverage.matched_counts else error) from None
    _validate_changed(steps, true_records, records)
    return Outcome(published, coverage)


def _validate_changed(steps: StepSequence, true_records: Records, records: Records) -> None:
    """Raise `InputError` if a randomised table with small counts is unchanged, or if all tables are.

    Under local differential privacy that outcome must stay possible, since ruling it out would itself disclose.
    """
    if any(step.secret_columns for step in steps.record_steps):
        return
    design, coverage = steps.design, steps.coverage
    is_any_changed = False
    true_aggregators, aggregators = create_aggregators(design, true_records), create_aggregators(design, records)
    for table in design.tables:
        levels = [level for level in table.levels if not is_invariant(design, table.query, level)]
        before, after = true_aggregators[table.universe].get_level_counts, aggregators[table.universe].get_level_counts
        pairs = [(before(table.query, level), after(table.query, level)) for level in levels]
        if any(len(true.subtract_counts(published).counts) for true, published in pairs):
            is_any_changed = True
        elif list_attributes(design, table) and any((true.counts < coverage.min_count).any() for true, _ in pairs):
            raise InputError(
                f"{steps.method} changed no count of the table {table.name}, which has counts below "
                f"{coverage.min_count}. {REMEDY}"
            )
    if is_any_changed or coverage.thresholded or design.sections.output.public_use:
        return
    cause = f"{steps.method} changed no count that is published, so the tables would be true. {REMEDY}"
    if not _has_changed_sums(steps, true_records, records):
        raise InputError(cause)
    if not all(is_invariant(design, table.query, level) for table in design.tables for level in table.levels):
        raise InputError(f"{cause}. To publish true counts beside the sums, declare them as exact invariants")


def _has_changed_sums(steps: StepSequence, true_records: Records, records: Records) -> bool:
    """Whether the tables sum an amount of a step that `protects_sums_alone`, and some sum is not the true one."""
    design, name = steps.design, steps.table_step.get_public_settings().get("magnitude")
    columns = {column for step in steps.record_steps if step.protects_sums_alone for column in step.coverage.randomised}
    if not name or AMOUNT + name not in columns:
        return False
    before, after = (create_sum_aggregator(design, item, name).get_level_counts for item in (true_records, records))
    requests = ((table.query, level) for table in design.tables for level in table.levels)
    return any(len(before(*request).subtract_counts(after(*request)).counts) for request in requests)
