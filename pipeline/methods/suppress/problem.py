"""Builds the suppression problem: the cell system with its unpublished cells, and the requirements on it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse

from geography.arrays import Bools, Ints
from pipeline.errors import InputError
from pipeline.methods.suppress.alternative_sums import list_alternative_sums
from pipeline.methods.suppress.contributors import Contributions
from pipeline.methods.suppress.empty_cells import (
    can_list_hidden_cells,
    count_combinations,
    has_hidden_cells,
    list_hidden_cells,
)
from pipeline.methods.suppress.exchanges import Exchanges, list_exchanges
from pipeline.methods.suppress.groups import add_group_cells, list_alternatives
from pipeline.methods.suppress.rules import apply_count_rules, apply_sum_rules, restrict_counts_to_sums
from pipeline.methods.suppress.settings import SuppressSettings
from pipeline.model.records import Records
from pipeline.steps.audit.requirements import Requirements
from pipeline.steps.cell_system import MAX_MEMBERSHIPS, CellSystem

MAX_WORK = 10**10  # small published cells times the square of the slice count, which bounds the running time
MAX_EXCHANGE_TARGETS = 200_000
_MAX_EXCHANGES = 24  # per base cell
_SUM_COMPLEMENTS = 3  # empty base cells that exchanges add per target and table with sums: 2.5 to 7 in trials


class Problem(NamedTuple):
    """The cells of the tables, and the requirements on them.

    Attributes:
        system: The cells, published and unpublished. Some base cells are empty.
        base_of_record: The base cell of each record.
        base_cells: The cell of each base cell.
        measures: The requirements on the counts, then on any sums. Either may have several entries, which differ in
            what the reader knows. The first entry has all sensitive counts, and the last all sensitive sums.
        settings: The rules. An empty cell may be published as null only with `group_disclosure`.
        label: A suffix for its stages and checkpoints, which distinguishes the shards of a release.
        exchange_witnesses: For each measure of counts, candidate witnesses from exchanges, if any were listed.
    """

    system: CellSystem
    base_of_record: Ints
    base_cells: Ints
    measures: list[Requirements]
    settings: SuppressSettings
    label: str = ""
    exchange_witnesses: Sequence[sparse.csr_array] = ()

    @property
    def is_sensitive(self) -> Bools:
        """Whether each cell is sensitive in any measure."""
        return np.any([measure.is_sensitive for measure in self.measures], axis=0)


def validate_work(small_count: int, slice_count: int) -> None:
    """Raise `InputError` if the search would take too long for `small_count` published cells below the threshold."""
    _check_limit(small_count, "cells", MAX_WORK // slice_count**2)


def validate_exchanges(settings: SuppressSettings, system: CellSystem, release_counts: Ints) -> None:
    """Raise `InputError` if the shard `system` needs too many exchanges, without listing them.

    `release_counts` are those of the base cells of all shards.
    """
    if not has_hidden_cells(system) or can_list_hidden_cells(system):
        return
    _check_limit(int((release_counts < settings.threshold).sum()), "intersections of cells", MAX_EXCHANGE_TARGETS)
    if count_combinations(system) > (max_base_count := MAX_MEMBERSHIPS // len(system.slices)):
        complement_count = len(system.design.tables) * (_SUM_COMPLEMENTS if settings.magnitude else 1)
        limit = (max_base_count - len(system.base_counts)) // complement_count
        _check_limit(int((system.base_counts < settings.threshold).sum()), "intersections of cells", limit)


def build_problem(settings: SuppressSettings, system: CellSystem, contributions: Contributions | None) -> Problem:
    """Return the problem for `system`, to which it may add unpublished cells.

    `contributions` are by record, or None for counts alone.
    """
    examples = list(list_alternatives(system)) if settings.group_disclosure else []
    needs_exchanges = False
    if has_hidden_cells(system):
        needs_exchanges = not can_list_hidden_cells(system)
        examples += [] if needs_exchanges else [list_hidden_cells(system)]
    extended = _add_empty_bases(system, examples)
    base_of_record = extended.base_of_record[system.base_of_record] if examples else system.base_of_record
    problem = _apply_rules(settings, extended, base_of_record, contributions)
    if not needs_exchanges:
        return problem
    exchanges = _list_exchanges(problem)
    examples = [item.complements for item in exchanges]
    extended, offsets = (
        _add_empty_bases(problem.system, examples),
        np.cumsum([len(problem.base_cells), *map(len, examples)]),
    )
    new_bases, *complement_bases = np.split(extended.base_of_record, offsets[:-1])
    problem = _apply_rules(settings, extended, new_bases[base_of_record], contributions)
    increases = (problem.measures[0].upper_targets - problem.measures[0].values)[problem.base_cells]
    pairs = zip(exchanges, complement_bases, strict=True)
    return problem._replace(
        exchange_witnesses=[item.create_witnesses(new_bases, bases, increases) for item, bases in pairs]
    )


def _add_empty_bases(system: CellSystem, examples: Sequence[Records]) -> CellSystem:
    """Return `system` if there are no `examples`, or else a system of its representatives followed by those records."""
    if not examples:
        return system
    records = Records.from_chunks([system.representatives, *examples])
    unit_counts = np.pad(system.base_counts, (0, len(records) - len(system.base_counts)))
    return CellSystem(system.design, records, unit_counts)


def _apply_rules(
    settings: SuppressSettings, system: CellSystem, base_of_record: Ints, contributions: Contributions | None
) -> Problem:
    base_cells = system.add_unpublished_cells(np.arange(len(system.base_counts)))
    group_cells = add_group_cells(system) if settings.group_disclosure else base_cells[:0]
    by_base = contributions._replace(bases=base_of_record[contributions.bases]) if contributions else None
    measures = [apply_count_rules(settings, system, base_cells, group_cells, by_base)]
    if by_base:
        sums = apply_sum_rules(settings, system, base_cells, by_base)
        counts, true_sums = measures[0], sums[-1].base_values
        if counts.is_sensitive.any() or has_hidden_cells(system):  # otherwise they would equal `counts`
            can_differ = has_hidden_cells(system) and not counts.insiders.collude
            choices = list_alternative_sums(system, true_sums, settings.threshold) if can_differ else [true_sums]
            measures += [restrict_counts_to_sums(system, counts, sums[-1], base_sums) for base_sums in choices]
        measures += sums
    return Problem(system, base_of_record, base_cells, measures, settings)


def _list_exchanges(problem: Problem) -> list[Exchanges]:
    """Return for each measure of counts the exchanges that may protect the sensitive counts of base cells."""
    system, counts = problem.system, problem.measures[0]
    # Enough for two disjoint witnesses, and a spare.
    increases = (counts.upper_targets - counts.values)[problem.base_cells] + (system.base_counts == 0)
    limits = np.minimum(2 * increases + (increases > 0), _MAX_EXCHANGES)
    return [
        list_exchanges(
            system, limits, (measure.values - measure.floors)[problem.base_cells], problem.measures[-1].base_values
        )
        for measure in problem.measures
        if measure.name == "count"
    ]


def _check_limit(sensitive_count: int, noun: str, limit: int) -> None:
    if sensitive_count > limit:
        raise InputError(
            f"at least {sensitive_count:,} {noun} are sensitive, and for these tables suppression can finish with "
            f"{limit:,}. Publish coarser levels or categories, or use a method that adds noise"
        )
