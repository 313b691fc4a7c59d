"""What record steps protect. Where they are a release's only protection, nothing else may disclose a person."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import NamedTuple, Self

import numpy as np

from geography import Level
from geography.arrays import Ints
from pipeline.errors import InputError
from pipeline.model import HOUSEHOLDS, PERSONS, Design, Table
from pipeline.model.queries import Query, join_groupings, list_used_attributes
from pipeline.model.records import AREA, ATTRIBUTE, COUNT

DEFAULT_MIN_COUNT = 3
MAX_UNCHANGED_PROBABILITY = 0.99  # a value that is unchanged with a higher probability does not count as randomised
REMEDY = "Add a step that covers it, such as k_anonymity or pram, or end with a table step such as cellkey or suppress"


class ExactCounts(NamedTuple):
    """Counts of `universes` by `groups`, one grouping of each attribute, that stay true in each area of `levels`.

    So do the values of the input `columns`, in lower case, which may be amounts.
    """

    groups: Sequence[Ints]
    levels: Collection[Level]
    universes: Collection[str] = (PERSONS, HOUSEHOLDS)
    columns: Collection[str] = ()


@dataclass(frozen=True, eq=False)
class Coverage:
    """What one or more record steps protect. Columns are named as in `Records.arrays`.

    Attributes:
        randomised: Columns whose published value may be any other. `COUNT` stands for a person's presence in the file.
        category_classes: For a randomised attribute whose categories change only within classes, the class of each
            category. Those classes stay exact.
        thresholded: Columns whose values are merged until each has enough persons.
        exact_levels: Where areas are randomised, the levels whose borders no record crossed after all.
        matched_counts: Where areas are randomised, the counts that are true at other levels too.
        min_count: The minimum number of persons who must share any value that stays exact.
    """

    randomised: frozenset[str] = frozenset()
    category_classes: Mapping[str, Ints] = field(default_factory=dict)
    thresholded: frozenset[str] = frozenset()
    exact_levels: frozenset[Level] = frozenset()
    matched_counts: Sequence[ExactCounts] = ()
    min_count: int = DEFAULT_MIN_COUNT

    @classmethod
    def from_steps(cls, coverages: Sequence[Coverage]) -> Self:
        """Combine the coverage of steps that run in sequence."""
        classes = {}
        for column in {column for coverage in coverages for column in coverage.category_classes}:
            by_step = [coverage.category_classes.get(column) for coverage in coverages if column in coverage.randomised]
            if len(partial := [labels for labels in by_step if labels is not None]) == len(by_step):
                classes[column] = reduce(join_groupings, partial)
        return cls(
            randomised=frozenset().union(*(coverage.randomised for coverage in coverages)),
            category_classes=classes,
            thresholded=frozenset().union(*(coverage.thresholded for coverage in coverages)),
            min_count=min((coverage.min_count for coverage in coverages), default=DEFAULT_MIN_COUNT),
        )

    def list_exact_counts(self, design: Design) -> list[ExactCounts]:
        """Return the finest counts that no step changes: first those of whole records, then `matched_counts`."""
        attributes, result = design.schema.attributes, []
        levels = self.exact_levels if AREA in self.randomised else design.hierarchy.levels
        for counts in (ExactCounts([np.arange(len(item.values)) for item in attributes], levels), *self.matched_counts):
            pairs = zip(attributes, counts.groups, strict=True)
            groups = [self._get_exact_groups(ATTRIBUTE + attribute.name, labels) for attribute, labels in pairs]
            result.append(counts._replace(groups=groups))
        return result

    def _get_exact_groups(self, column: str, groups: Ints) -> Ints:
        if column not in self.randomised:
            return groups
        return join_groupings(groups, self.category_classes.get(column, np.zeros_like(groups)))


def validate_coverage(design: Design, coverage: Coverage) -> None:
    """Raise `InputError` for a table of attributes that no step has any effect on."""
    if not coverage.randomised and not coverage.thresholded:
        raise InputError(f"protect: no step randomises a column or holds one to a minimum count. {REMEDY}")
    for table in design.tables:
        columns = {ATTRIBUTE + name for name in list_attributes(design, table)}
        is_covered = coverage.randomised & {AREA, COUNT, *columns} or columns <= coverage.thresholded
        if not is_covered and not all(is_invariant(design, table.query, level) for level in table.levels):
            names = ", ".join(sorted(column.removeprefix(ATTRIBUTE) for column in columns - coverage.thresholded))
            raise InputError(f"tables.{table.name}: no step protects {names}, so the counts would be true. {REMEDY}")


def is_invariant(design: Design, query: Query, level: Level) -> bool:
    """Whether an exact invariant determines the counts of `query` at `level`, so that they are declared unprotected."""
    return any(
        exact.query.is_refinement_of(query) and design.hierarchy.nest_level(exact.level, level) is not None
        for exact in design.exact_invariants
    )


def list_attributes(design: Design, table: Table) -> list[str]:
    """Return the attributes that `table` shows or selects on."""
    return [design.schema.attributes[index].name for index in sorted(list_used_attributes([table.query]))]
