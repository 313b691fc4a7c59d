"""Checks that no record or household of a public-use file is rare on the columns that stay true."""

from collections.abc import Sequence

import numpy as np

from geography.arrays import combine_labels, compact_labels, mix_bits, renumber_labels
from pipeline.errors import InputError
from pipeline.model import PERSONS, Design
from pipeline.model.records import AMOUNT, HOUSEHOLD, WEIGHT, Records
from pipeline.steps import exact_marginals
from pipeline.steps.coverage import Coverage, ExactCounts
from pipeline.steps.exact_marginals import Marginal
from pipeline.steps.generalisation import get_published_groups, get_published_level


def validate_public_use(design: Design, records: Records, coverage: Coverage) -> None:
    """Raise `InputError` unless `min_count` records, or households, agree on every column that is not randomised."""
    columns, marginal = list_checked_columns(design), get_file_marginal(design, records)
    amounts = design.sections.amounts
    input_columns = {AMOUNT + name: amounts[name].column or name for name in columns if name in amounts}
    numbers = [name for name in (*input_columns, *{WEIGHT} & {*columns}) if name not in coverage.randomised]

    def validate_classes(counts: ExactCounts, names: Sequence[str]) -> None:
        other_labels = (renumber_labels(records.arrays[name]) for name in names)
        (exact,) = exact_marginals.project_marginals(design, [marginal], counts.groups, counts.levels)
        classes, _ = compact_labels(combine_labels([exact_marginals.label_records(records, exact), *other_labels]))
        sizes, unit = np.bincount(classes, records.counts), "records"
        if HOUSEHOLD in columns:
            compositions = np.zeros(len(records.household_heads), np.uint64)
            np.add.at(compositions, records.arrays[HOUSEHOLD], mix_bits(classes) * records.counts.astype(np.uint64))
            sizes, unit = np.bincount(renumber_labels(compositions)).astype(float), "households"
        if exposed_count := int(sizes[sizes < coverage.min_count].sum()):
            raise InputError(
                f"output.public_use: {exposed_count:,} {unit} agree with fewer than {coverage.min_count - 1} others on "
                f"the columns that no step randomises, among {', '.join(columns)}. Make those the keys of k_anonymity, "
                "randomise or drop them, or list those that no reader can know as output.unprotected_columns"
            )

    of_records, *matched_counts = coverage.list_exact_counts(design)
    validate_classes(of_records, numbers)
    for counts in matched_counts:
        matched_amounts = [name for name in numbers if input_columns.get(name, name).casefold() in counts.columns]
        # No marginal has the amounts, or the household sizes that the ids show.
        if matched_amounts or (HOUSEHOLD in columns and PERSONS in counts.universes):
            validate_classes(counts, matched_amounts)


def list_checked_columns(design: Design) -> list[str]:
    """Return the columns of the public-use file that are not declared unprotected."""
    output = design.sections.output
    return [name for name in output.public_use if name not in output.unprotected_columns]


def get_file_marginal(design: Design, records: Records) -> Marginal:
    """Return the cross of the attributes and levels among those columns, as far as `records` are not generalised."""
    columns = list_checked_columns(design)
    groups = [np.zeros(len(attribute.values), np.int64) for attribute in design.schema.attributes]
    for name in columns:
        if name in design.schema:
            index = design.schema.attributes.index(design.schema.resolve_attribute(name))
            groups[index] = combine_labels([groups[index], get_published_groups(design, records, name)[0]])
    levels = [get_published_level(design, records, level) for level in design.hierarchy.levels if level.name in columns]
    return exact_marginals.create_marginal(design, groups, levels)
