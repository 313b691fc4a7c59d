"""Checks tables against the properties that their method declares, and against the invariants."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import product
from typing import Any

from geography import Histogram, Level
from geography.arrays import Ints
from geography.lazy_histogram import LazyHistogram
from pipeline.errors import VerificationError
from pipeline.model import NULL, PERSONS, Design, Query, Table
from pipeline.model.counts import Counts
from pipeline.model.excluded_cells import find_excluded_cells
from pipeline.model.invariant import find_bound_violation
from pipeline.steps.protocols import TableProperties
from pipeline.storage.table_reader import LazyLevels, LevelHistograms
from pipeline.verification.additivity import Additive, Marginals, Relations, check_count_residual
from pipeline.verification.duplicates import check_duplicate_cells
from pipeline.verification.structural_zeros import check_zero_bounds
lazy from pipeline.verification.suppression import Equations

MIN_NULL_COUNT = {"suppressed": 1, "suppressed or empty": 0}  # by `TableProperties.nulls`


class PropertyChecker:
    """Checks tables one at a time, ideally the largest first, and keeps only what comparisons between them need.

    Any failed check raises `VerificationError`. `has_backing_records` says that all tables count one set of records.
    """

    def __init__(self, design: Design, properties: TableProperties, has_backing_records: bool = False) -> None:
        self._design, self._properties, self._has_backing_records = design, properties, has_backing_records
        signs = (False, True) if properties.sums else (False,)
        self._is_suppressed = properties.nulls in MIN_NULL_COUNT
        self._equations = []
        self._relations: list[Relations[Any]]
        if self._is_suppressed:
            self._equations = [Equations(0 if is_sum else MIN_NULL_COUNT[properties.nulls]) for is_sum in signs]
            self._relations = [Relations(design.hierarchy, equations.add_residual) for equations in self._equations]
        else:
            self._relations = [Relations(design.hierarchy, check_count_residual, signed) for signed in signs]
        self._marginals: list[list[Marginals[Any]]] = [[] for _ in self._relations]  # for each measure
        self._non_additive: dict[str, tuple[Table, LevelHistograms]] = {}
        self._separate_levels: list[Marginals[Any]] = []  # of tables that keep exact invariants without adding up

    def add_table(self, name: str, table: Table, measures: Sequence[LazyLevels]) -> None:
        """Check `table`, from the file `name`. `measures` are its counts, and then its sums if it has any."""
        zero_indices = find_excluded_cells(table.query, self._design, jointly=self._has_backing_records)

        def check_chunk(level: Level, first: int, counts: Histogram) -> None:
            sums = (measure[level].slice_areas(first, first + len(counts)) for measure in measures[1:])
            self._check_values(f"{name}: at level {level.name}", [counts, *sums])
            if zero_indices.max() >= 0:
                self._check_zeros(name, table.drop_margins(counts), zero_indices)

        for level, counts in measures[0].items():
            list(counts.map_chunks(partial(check_chunk, level)))
        if not self._properties.additive:
            levels = measures[0].items() if self._properties.consistent else ()
            self._non_additive[name] = table, {level: counts.to_histogram() for level, counts in levels}
            if self._design.exact_invariants and table.universe == PERSONS and not table.is_join:
                check_level = partial(self._relations[0].check_within_table, name, table)
                self._separate_levels += [check_level({level: counts}) for level, counts in measures[0].items()]
            return
        for index, cells in enumerate(measures):
            sums: Mapping[Level, Additive] = cells
            if self._equations:
                add_cells = self._equations[index].add_cells
                sums = {level: add_cells(name, level, cells[level]) for level in cells}
            relations, kept = self._relations[index], self._marginals[index]
            if not relations.is_redundant(marginals := relations.check_within_table(name, table, sums), kept):
                kept.append(marginals)

    def finish_checks(self, invariant_values: Sequence[Marginals[LazyHistogram]]) -> tuple[list[str], list[str]]:
        """Check the tables against each other and against `invariant_values`.

        Returns:
            A description of each passed check, and the names of the invariants that the tables are too coarse to show.
        """
        design, properties, tables = self._design, self._properties, self._marginals[0]
        for relations, marginals in zip(self._relations, self._marginals, strict=True):
            exact = invariant_values if marginals is tables else ()
            independent = [item for item in exact if not relations.is_redundant(item, marginals)]
            relations.check_between_tables([*marginals, *independent])
        for counts, exact_counts in product(self._separate_levels, invariant_values):
            self._relations[0].check_common_sums(counts, exact_counts)
        for equations in self._equations:
            equations.check_nulls()
        if not properties.additive and properties.consistent:
            check_duplicate_cells(design, self._non_additive)
        _check_bounds(design, tables)
        if self._has_backing_records:
            check_zero_bounds(design, tables)
        for name, (table, _) in self._non_additive.items():
            if not (table.is_join and properties.truncates_joins):  # truncated counts show no invariant
                by_level = dict.fromkeys(table.levels)
                tables.append(Marginals(name, table.query, design.hierarchy, by_level, table.universe))
        required = [(exact.name, exact.query, exact.level) for exact in design.exact_invariants]
        required += [(item.name, item.query, design.hierarchy.finest) for item in design.leaf_constraints]
        not_shown = [name for name, query, level in required if not self._find_source(query, level)]
        checks = {
            "counts are integers, in declared areas and categories": True,
            "no count is negative": properties.non_negative,
            f"every count is a multiple of {properties.multiple_of}": properties.multiple_of > 1,
            f"every count is 0 or at least {properties.min_nonzero}": properties.min_nonzero > 1,
            f"every count is null or at least {properties.threshold}": properties.nulls == "below threshold",
            "tables add up across levels and margins, and agree with each other": properties.additive,
            "a cell that occurs more than once has one value": properties.consistent and not properties.additive,
            "every mean is within the bounds": bool(properties.mean_bounds),
            "no null can be derived from the other cells": self._is_suppressed,
            "the tables contradict no structural zero, though they are too coarse to show each in full": (
                self._has_backing_records and any(zero.name in not_shown for zero in design.zeros)
            ),
            **{f"invariant: {invariant.name}": invariant.name not in not_shown for invariant in design.invariants},
        }
        return [check for check, applies in checks.items() if applies], not_shown

    @property
    def counts(self) -> Sequence[Marginals[LazyHistogram]]:
        """The counts of the tables so far, without those that follow from others."""
        return self._marginals[0]

    def get_level_counts(self, query: Query, level: Level) -> Histogram | None:
        """Return the person counts of `query` at `level`, or None if the tables do not determine them."""
        source = self._find_source(query, level)
        return source.get_sums(level, query).to_histogram() if source else None

    def _find_source(self, query: Query, level: Level) -> Marginals[LazyHistogram] | None:
        return next((table for table in self._marginals[0] if table.can_answer_query(query, [level])), None)

    def _check_zeros(self, name: str, counts: Histogram, zero_indices: Ints) -> None:
        violated = zero_indices[counts.cells[(counts.counts != NULL) | self._is_suppressed]]
        if (index := violated.max(initial=-1)) >= 0:
            zero = self._design.zeros[index]
            raise VerificationError(f"{name}: has a nonzero count, against the invariant: {zero.name}")

    def _check_values(self, location: str, measures: Sequence[Histogram]) -> None:
        properties, counts = self._properties, measures[0].counts
        is_null = counts == NULL
        published = counts[~is_null] if is_null.any() else counts
        sums = [measure.look_up_counts(measures[0].areas, measures[0].cells) for measure in measures[1:]]
        unsigned = [values[~is_null] for values in sums if self._is_suppressed]
        min_value = min(values.min(initial=0) for values in (published, *unsigned))
        lower, upper = properties.mean_bounds or (0, 0)
        violations = {
            "a mean is outside the bounds": bool(properties.mean_bounds)
            and any(((values < lower * counts) | (values > upper * counts)).any() for values in sums),
            "a count is null": properties.nulls == "none" and is_null.any(),
            "a count and its sum are not null together": any(((values == NULL) != is_null).any() for values in sums),
            "a count or sum is negative": properties.non_negative and min_value < 0,
            "a count is not a multiple of the base": properties.multiple_of > 1
            and (published % properties.multiple_of).any(),
            "a small count is shown": properties.min_nonzero > 1
            and ((published > 0) & (published < properties.min_nonzero)).any(),
            "a count below the threshold is shown": properties.threshold > 0
            and (len(counts) < len(measures[0]) * measures[0].width or (published < properties.threshold).any()),
        }
        if message := next((message for message, is_violated in violations.items() if is_violated), None):
            raise VerificationError(f"{location}, {message}")


def check_person_invariants(design: Design, persons: Counts, invariant_values: Sequence[Histogram]) -> None:
    """Check every invariant on the counts behind the tables, which may themselves be too coarse to show it."""
    finest = design.hierarchy.finest
    for exact, values in zip(design.exact_invariants, invariant_values, strict=True):
        if len(persons.get_level_counts(exact.query, exact.level).subtract_counts(values).counts):
            raise VerificationError(f"the result violates the invariant: {exact.name}")
    for zero in design.zeros:
        if design.schema.detailed.is_refinement_of(zero.query) and len(persons.get_leaf_counts(zero.query).counts):
            raise VerificationError(f"the result violates the invariant: {zero.name}")
    for bound in design.bounds:
        if violation := find_bound_violation(bound, persons.get_leaf_counts(bound.query), finest):
            raise VerificationError(f"in the result, {violation.explanation}")


def check_housing_units(design: Design, occupancy: Histogram, residents: Histogram | None) -> None:
    """Check `occupancy`, the occupied and vacant units of each leaf, against the public count and any `residents`."""
    assert design.housing
    occupied, finest = occupancy.to_dense()[:, 0], design.hierarchy.finest
    is_total_different = occupancy.compute_totals() != design.housing.unit_counts
    violations = {"the housing units do not add up to their public count": is_total_different}
    if residents is not None:
        lower, upper = design.housing.get_occupancy_bounds(residents.compute_totals())
        violations["there are residents and no occupied unit"] = occupied < lower
        violations["there are more occupied units than residents"] = occupied > upper
    for message, is_violated in violations.items():
        if is_violated.any():
            raise VerificationError(f"in {finest.name} {finest.codes[int(is_violated.argmax())]}, {message}")


def _check_bounds(design: Design, tables: Sequence[Marginals[LazyHistogram]]) -> None:
    for bound in design.bounds:
        candidates = [table for table in tables if table.can_answer_query(bound.query, [])]
        by_leaf = [table for table in candidates if table.has_level(design.hierarchy.finest)]
        for table in by_leaf[:1] or candidates:
            for level in (level for level in table.by_level if not level.base):
                counts = table.get_sums(level, bound.query).to_histogram()
                if violation := find_bound_violation(bound, counts, level):
                    raise VerificationError(f"{table.name}: {violation.explanation}")
