"""Refuses attributes whose counts are related in a way that a method's protection does not take into account."""

from collections.abc import Collection, Iterable

from pipeline.errors import InputError
from pipeline.model import PERSONS, Design
from pipeline.model.records import AMOUNT, ATTRIBUTE
from pipeline.steps.coverage import Coverage, list_attributes


def list_published_attributes(design: Design) -> list[str]:
    """Return the attributes that any table shows or filters on."""
    return list(dict.fromkeys(name for table in design.tables for name in list_attributes(design, table)))


def validate_distinct_columns(design: Design, attribute_names: Iterable[str], amount: str | None = None) -> None:
    """Raise `InputError` if one of `attribute_names` has the input column of another, of a level or of `amount`.

    The method would take them to be independent, although the bands 0 to 17 and 0 to 18 of one column differ by one
    age, and the bands of an amount bound the count and the contributions of each sum.
    """
    sections, second = design.sections, design.sections.geography.second
    columns = {name: name for name in (*sections.geography.levels, *sections.geography.off_spine)}
    columns |= {name: section.column or name for name, section in second.items()}
    conflicts = {column.casefold(): (f"the level {name}", "Use the level instead") for name, column in columns.items()}
    if amount:
        column = design.get_amount(amount).column or amount
        conflicts[column.casefold()] = f"the amount {amount}", "Drop one, or use a method that adds noise to it"
    for name in (name for name in attribute_names if name not in design.households.derivations):
        column = design.schema.get_attribute(name).column
        if conflict := conflicts.get(column.casefold()):
            other, remedy = conflict
            cause = f"the attribute {name} and {other} both read the column {column!r}"
            raise InputError(f"{cause}, so small counts could be derived by comparing them. {remedy}")
        remedy = "Declare one attribute with all their categories or bins, and a grouping for each"
        conflicts[column.casefold()] = f"the attribute {name}", remedy


def validate_record_columns(design: Design, coverage: Coverage, magnitude: str | None) -> None:
    """Like `validate_distinct_columns`, for what is published after record steps alone.

    A step changes one attribute or amount, and not another that was read from the same column.
    """
    columns = design.sections.output.public_use
    in_file = (design.schema.resolve_attribute(name).name for name in columns if name in design.schema)
    names = list(dict.fromkeys([*list_published_attributes(design), *in_file]))
    validate_distinct_columns(design, names, None if AMOUNT + str(magnitude) in coverage.randomised else magnitude)
    randomised = [name for name in names if ATTRIBUTE + name in coverage.randomised]
    for amount in design.sections.amounts:
        if amount in columns and AMOUNT + amount not in coverage.randomised:
            validate_distinct_columns(design, randomised, amount)


def validate_no_joins(design: Design, derived_names: Collection[str]) -> None:
    """Raise `InputError` if a table counts persons by one of the household attributes `derived_names`.

    A definition relates such counts: those in households of two are even, and those with a child include children.
    """
    for table in (table for table in design.tables if table.universe == PERSONS):
        if joined := [name for name in list_attributes(design, table) if name in derived_names]:
            raise InputError(
                f"the table {table.name} counts persons by {joined[0]}, whose definition relates those counts to each "
                'other, so small ones could be derived. Use unit = "households", or the cell key method'
            )
