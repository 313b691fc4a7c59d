"""Contributors to sums: persons, households, or holdings of several of them, who may have waived their protection."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import polars as pl

from geography.arrays import Bools, Ints, combine_labels, compile_scalar_kernel, group_equal_keys
from pipeline.errors import InputError
from pipeline.model import HOUSEHOLDS
from pipeline.model.records import AMOUNT, HOUSEHOLD, Column, Records
from pipeline.steps.cell_system import CellSystem
from pipeline.steps.magnitude import compute_contributions
from pipeline.tabular.parsing import read_labels
from pipeline.tabular.source import RowBatch

MAX_SUM = 10**12  # of all amounts; beyond it a solver's floating point cannot distinguish adjacent integers
_HOLDING, _WAIVER = "holding", "waiver"  # keys of `Records.arrays`
_FLAGS = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}


class Contributions(NamedTuple):
    """Amounts of persons or households. Each array has one entry for each.

    Attributes:
        bases: The base cell. `collect_contributions` returns the index of a record instead.
        amounts: The amount, which is 0 where it is missing.
        has_amount: Whether the amount is not missing.
        is_waived: Whether the contributor has waived protection.
        holdings: The index of the holding, or None if each is a contributor of its own.
    """

    bases: Ints
    amounts: Ints
    has_amount: Bools
    is_waived: Bools
    holdings: Ints | None

    def select_rows(self, is_selected: Bools) -> Contributions:
        """Return the contributions for which `is_selected` is set."""
        holdings = None if self.holdings is None else self.holdings[is_selected]
        return Contributions(*(array[is_selected] for array in self[:4]), holdings)  # type: ignore[call-arg]


class Ranking(NamedTuple):
    """For each cell, its number of contributors, and their `largest` amounts in descending order, padded with 0."""

    contributor_counts: Ints
    largest: Ints


def create_columns(holding: str | None, waiver: str | None) -> dict[str, Column]:
    """Return the input columns of holding ids and of waiver flags, for those of the two names that are set."""
    columns = {_HOLDING: Column(holding, read_labels, is_per_row=True)} if holding else {}
    return columns | ({_WAIVER: Column(waiver, _read_flags, is_per_row=True)} if waiver else {})


def _read_flags(batch: RowBatch, column: str) -> Ints:
    text = batch[column].cast(pl.String).str.strip_chars(' \t\xa0"').str.to_lowercase().str.strip_suffix(".0")
    flags = text.replace_strict(_FLAGS, default=None, return_dtype=pl.Boolean)
    if flags.has_nulls():
        raise batch.create_error(flags.is_null().arg_true(), column, f"is not a flag. Write one of {', '.join(_FLAGS)}")
    return flags.cast(pl.Int8).to_numpy()


def validate_contributors(records: Records, universe: str) -> None:
    """Raise `InputError` if a household is in several holdings, or a contributor's records disagree on the waiver."""
    for key in (_HOLDING, _WAIVER):
        if key in records.arrays and universe == HOUSEHOLDS:
            records.validate_constant_in_households(records.arrays[key], key, "Give all members the same value")
    if _HOLDING in records.arrays and _WAIVER in records.arrays:
        holdings, is_waived = records.arrays[_HOLDING], records.arrays[_WAIVER] > 0
        if len(mixed := np.flatnonzero(is_waived & np.isin(holdings, holdings[~is_waived]))):
            cause = "is set, but not in every row of the same holding. Set it in all of them or in none"
            raise records.create_error(mixed, _WAIVER, cause)


def validate_non_negative(records: Records, name: str) -> None:
    """Raise `InputError` if the amount `name` is negative in any record."""
    if len(negative := np.flatnonzero(records.arrays[AMOUNT + name] < 0)):
        cause = "is negative, and the rules need non-negative amounts. Correct it, or bottom-code it at 0"
        if records.rows is None:
            raise InputError(f"{name} {cause}")
        raise records.create_error(negative, AMOUNT + name, cause)


def collect_contributions(records: Records, name: str, universe: str) -> Contributions:
    """Return the contribution of each unit of `universe` to the sum of the amount `name`, or raise `InputError`."""
    if len(counted_rows := np.flatnonzero(records.counts > 1)):
        message = "the rules need the amount of each person. Give one row per person"
        raise records.create_error(counted_rows, AMOUNT + name, message)
    validate_non_negative(records, name)
    indices, amounts = np.arange(len(records)), compute_contributions(records, records.arrays[AMOUNT + name])
    if amounts.sum() > MAX_SUM:
        raise InputError(f"{name} adds up to more than {MAX_SUM:,}, the limit. Use larger units")
    has_amount = ~np.isnan(records.arrays[AMOUNT + name])
    if universe == HOUSEHOLDS:
        households = records.arrays[HOUSEHOLD]
        indices, amounts = records.household_heads, np.bincount(households, amounts).astype(np.int64)
        has_amount = np.bincount(households, has_amount) > 0
    is_waived = records.arrays[_WAIVER][indices] > 0 if _WAIVER in records.arrays else np.zeros(len(indices), bool)
    holdings = records.arrays[_HOLDING][indices] if _HOLDING in records.arrays else None
    return Contributions(indices, amounts, has_amount, is_waived, holdings)


def rank_contributors(system: CellSystem, contributions: Contributions, depth: int) -> Ranking:
    """Return the `depth` largest contributors of each cell. The amounts of a holding are summed within each cell."""
    ranking = Ranking(np.zeros(system.size, np.int64), np.zeros((system.size, depth), np.int64))
    if contributions.holdings is None:
        batches = iter([(system.cells_of_base, contributions.bases, contributions.amounts)])
    else:
        sums = _iterate_holding_sums(system, contributions)
        batches = ((cells.reshape(-1, 1), np.arange(len(cells)), amounts) for cells, amounts, _ in sums)
    for cells_of_row, rows, amounts in batches:
        order = np.argsort(-amounts)
        _append_amounts(cells_of_row, rows[order], amounts[order], *ranking)
    return ranking


def find_leading_bases(system: CellSystem, contributions: Contributions) -> Ints:
    """Return the base cells where the two largest holdings of a cell contribute most, or -1, with shape [cell, 2]."""
    leading_bases = np.full((system.size + 1, 2), -1)
    for cells, amounts, bases in _iterate_holding_sums(system, contributions):
        order = np.lexsort((bases, amounts))
        for rank in range(2):
            leading_rows = np.full(system.size + 1, -1)
            leading_rows[cells[order]] = order  # the last assignment wins
            is_leading = leading_rows[cells[order]] == order
            leading_bases[cells[order[is_leading]], rank] = bases[order[is_leading]]
            order = order[~is_leading]
    return leading_bases[:-1]


def _iterate_holding_sums(system: CellSystem, contributions: Contributions) -> Iterator[tuple[Ints, Ints, Ints]]:
    """Yield for each slice the cell, the sum and the base cell of the largest part of each holding in each cell."""
    assert contributions.holdings is not None
    order, starts = group_equal_keys(combine_labels([contributions.bases, contributions.holdings]))
    parts, rows = np.add.reduceat(contributions.amounts[order], starts), order[starts]
    descending = np.argsort(-parts, kind="stable")
    parts, rows = parts[descending], rows[descending]
    bases, holdings = contributions.bases[rows], contributions.holdings[rows]
    for cell_of_base in system.cells_of_base.T:
        cells = cell_of_base[bases]
        order, starts = group_equal_keys(combine_labels([cells, holdings]))
        yield cells[order[starts]], np.add.reduceat(parts[order], starts), bases[order[starts]]


@compile_scalar_kernel
def _append_amounts(cells_of_row: Ints, rows: Ints, amounts: Ints, lengths: Ints, largest: Ints) -> None:
    """Count each of the descending `amounts` in the cells of its row, and store it in those that are not yet full."""
    for index, row in enumerate(rows):
        for cell in cells_of_row[row]:
            if cell >= 0:
                if lengths[cell] < largest.shape[1]:
                    largest[cell, lengths[cell]] = amounts[index]
                lengths[cell] += 1
