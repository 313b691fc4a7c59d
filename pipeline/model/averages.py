"""Averages such as persons per household: a table of households that has a table of persons as its sums."""

from collections.abc import Sequence
from dataclasses import replace

from pipeline.errors import InputError, suggest_name
from pipeline.model.households import Households
from pipeline.model.table import Table, validate_dense_size
from pipeline.model.universe import HOUSEHOLDS, PERSONS


def add_mean(table: Table, name: str, tables: Sequence[Table], households: Households) -> Table:
    """Return `table` with the one of `tables` called `name` as its `mean_of`, or raise `InputError`.

    The result lists its zeros, since a protected count of 0 can have a sum.
    """
    if table.universe != HOUSEHOLDS:
        raise InputError('only a table with unit = "households" takes it. Move it to the table of the denominator')
    candidates = {other.name: other for other in tables if other.universe == PERSONS}
    if not (numerator := candidates.get(name)):
        raise InputError(f"there is no table of persons {name!r}. {suggest_name(name, candidates)}")
    margins = {(item.margins, *(subtotals.grouping for subtotals in item.subtotals)) for item in (numerator, table)}
    if not is_in_same_households(numerator, table, households) or len(margins) > 1:
        raise InputError(
            f"{name} must have the query, the margins and the filter on households of {table.name}, and count only "
            "data.household_population. It may also filter persons"
        )
    if missing := [level.name for level in table.levels if level not in numerator.levels]:
        raise InputError(f"{name} is not published at the level {missing[0]}. Add it there, or drop it here")
    validate_dense_size(table)
    return replace(table, mean_of=numerator, zeros=True, has_means=True)


def is_in_same_households(persons: Table, table: Table, households: Households) -> bool:
    """Whether each cell of the table `persons` counts only members of the households in that cell of `table`."""
    described = {axis.attribute for axis in households.detailed.axes} | {axis.attribute for axis in table.query.axes}
    return persons.query.axes == table.query.axes and all(
        (left == right).all() if index in described else (left[right < 0] < 0).all()
        for index, (left, right) in enumerate(zip(persons.query.groups, table.query.groups, strict=True))
    )
