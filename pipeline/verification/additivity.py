"""The relations that additive tables satisfy: across levels, across margins and with each other.

They are written once, over any `Additive` type. Counts without nulls are checked immediately, and counts with nulls
become linear equations.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations, islice
from typing import Protocol, Self

import numpy as np

from geography import Hierarchy, Histogram, Level
from geography.lazy_histogram import LazyHistogram
from pipeline.errors import VerificationError
from pipeline.model import Query
from pipeline.model.table import Summable, Table

# Takes a residual that must be zero, or non-negative if the flag is set, and the message for an area and cell index.
type ResidualCheck[Sums] = Callable[[Sums, bool, Callable[[int, int], str]], None]


class Additive(Summable, Protocol):
    """A `LazyHistogram`, or the `Terms` of cells that may be null."""

    def aggregate_leaves(self, level: Level) -> Self:
        """Return the sums by the areas of `level`."""

    def subtract_counts(self, other: Self) -> Self:
        """Return the difference in each area and cell."""


def check_count_residual(
    residual: LazyHistogram, may_be_positive: bool, describe_cell: Callable[[int, int], str]
) -> None:
    """Raise `VerificationError` for the first cell of `residual` that is negative, or nonzero where it must be 0."""

    def check_chunk(first: int, chunk: Histogram) -> None:
        if len(violations := np.flatnonzero((chunk.counts < 0) | (not may_be_positive))):
            entry = violations[0]
            raise VerificationError(describe_cell(first + int(chunk.areas[entry]), int(chunk.cells[entry])))

    list(residual.map_chunks(check_chunk))


@dataclass(frozen=True, eq=False)
class Marginals[Sums: Additive]:
    """The sums of one `query` at some levels, which determine those of any coarser query and level."""

    name: str
    query: Query
    hierarchy: Hierarchy
    by_level: dict[Level, Sums]
    universe: str = "persons"

    def has_level(self, level: Level) -> bool:
        """Whether the areas of `level` are unions of the areas of a stored level."""
        return any(self.hierarchy.nest_level(source, level) is not None for source in self.by_level)

    def can_answer_query(self, query: Query, levels: Sequence[Level], universe: str = "persons") -> bool:
        """Whether these sums determine those of `query` for `universe` at all of `levels`."""
        return universe == self.universe and self.query.is_refinement_of(query) and all(map(self.has_level, levels))

    def get_sums(self, level: Level, query: Query) -> Sums:
        """Return the sums of `query` at `level`, for which `can_answer_query` must hold."""
        for source, sums in self.by_level.items():
            if (nested := self.hierarchy.nest_level(source, level)) is not None:
                sums = sums if query is self.query else sums.project_cells(query.map_cells_from(self.query), query.size)
                return sums if source is level else sums.aggregate_leaves(nested)
        raise KeyError(level.name)


@dataclass(frozen=True)
class Relations[Sums: Additive]:
    """Computes the residual of each additivity relation, and passes it to `check_residual`."""

    hierarchy: Hierarchy
    check_residual: ResidualCheck[Sums]
    is_signed: bool = False  # for sums of signed amounts, where a subset can exceed its superset

    def check_within_table(self, name: str, table: Table, levels: Mapping[Level, Sums]) -> Marginals[Sums]:
        """Check the margins and levels of one table, and return the cells from which its others follow."""
        hierarchy, query = self.hierarchy, table.query
        marginals = Marginals[Sums](name, query, hierarchy, {}, table.universe)
        finer = marginals  # the last level of the spine that was checked. It has fewer cells to sum than the finest
        for level in (*reversed(hierarchy.spine), *hierarchy.off_spine, *hierarchy.second_geographies):
            if level not in levels:
                continue
            inner = table.drop_margins(levels[level])
            if table.margins:
                message = f"{name}: a margin is not the sum of its cells"
                self._check_residual(message, levels[level].subtract_counts(table.add_margins(inner)), level, None)
            if marginals.has_level(level):
                source = finer if level in hierarchy.spine else marginals
                residual = inner.subtract_counts(source.get_sums(level, query))
                self._check_residual(f"{name} is not additive", residual, level, query)
            else:
                at_level = Marginals(f"its level {level.name}", query, hierarchy, {level: inner})
                self._check_agreement(marginals, at_level, query)
                marginals.by_level[level] = inner
            finer = Marginals(name, query, hierarchy, {level: inner})
        return marginals

    def is_redundant(self, marginals: Marginals[Sums], others: Sequence[Marginals[Sums]]) -> bool:
        """Whether one of `others` determines `marginals`. If so their agreement is checked, which suffices."""
        levels = list(marginals.by_level)
        sources = [other for other in others if other.can_answer_query(marginals.query, levels, marginals.universe)]
        if sources:
            self._check_agreement(sources[-1], marginals, marginals.query)
        return bool(sources)

    def check_between_tables(self, independent: Sequence[Marginals[Sums]]) -> None:
        """Check that each pair of `independent` marginals agrees on every sum that both determine."""
        for first, second in combinations(independent, 2):
            if first.universe == second.universe:
                self._check_pair(first, second)

    def check_common_sums(self, first: Marginals[Sums], second: Marginals[Sums]) -> None:
        """Check that two marginals of one universe agree on every sum that both determine."""
        if (common := first.query.find_common_coarsening(second.query)) is not None:
            self._check_agreement(first, second, common)

    def _check_pair(self, first: Marginals[Sums], second: Marginals[Sums]) -> None:
        self.check_common_sums(first, second)
        self._check_containment(first, second)
        self._check_containment(second, first)

    def _check_agreement(self, first: Marginals[Sums], second: Marginals[Sums], query: Query) -> None:
        for level in self._list_common_levels(first, second):
            residual = first.get_sums(level, query).subtract_counts(second.get_sums(level, query))
            self._check_residual(f"{first.name} and {second.name} disagree", residual, level, query)

    def _check_containment(self, superset: Marginals[Sums], subset: Marginals[Sums]) -> None:
        """Check that no count of a subpopulation exceeds that of a population that contains it."""
        if self.is_signed or not subset.query.is_within(superset.query):
            return
        if (common := subset.query.drop_filters().find_common_coarsening(superset.query)) is not None:
            for level in self._list_common_levels(subset, superset):
                residual = superset.get_sums(level, common).subtract_counts(subset.get_sums(level, common))
                message = f"{subset.name} counts more persons than {superset.name}"
                self._check_residual(message, residual, level, common, may_be_positive=True)

    def _list_common_levels(self, first: Marginals[Sums], second: Marginals[Sums]) -> list[Level]:
        """Return the stored levels of either that both determine, and the finest such level of the spine."""

        def is_common(level: Level) -> bool:
            return first.has_level(level) and second.has_level(level)

        finest = islice(filter(is_common, reversed(self.hierarchy.spine)), 1)
        return list(filter(is_common, dict.fromkeys([*first.by_level, *second.by_level, *finest])))

    def _check_residual(
        self, message: str, residual: Sums, level: Level, query: Query | None, may_be_positive: bool = False
    ) -> None:
        def describe_cell(area: int, cell: int) -> str:
            categories = f", {query.describe_cell(cell)}" if query else ""
            return f"{message} at {level.name} {level.codes[area]}{categories}"

        self.check_residual(residual, may_be_positive, describe_cell)
