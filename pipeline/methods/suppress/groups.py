"""Group disclosure: areas in which all units have one category, and the empty base cells that can hide that."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import chain, product
from typing import NamedTuple

import numpy as np

from geography.arrays import Bools, Ints, combine_labels, renumber_labels
from pipeline.model import Design, Query
from pipeline.model.records import ATTRIBUTE, Records
from pipeline.steps.cell_system import CellSystem
from pipeline.steps.household_definitions import PossibleCells, find_possible_cells

_ALTERNATIVES_PER_AREA = 3


class _Classification(NamedTuple):
    """One axis of `query` over the units that it counts, or if `attribute` is None, whether it counts a unit."""

    query: Query
    attribute: int | None

    @property
    def attributes(self) -> list[int]:
        if self.attribute is not None:
            return [self.attribute]
        return self.query.filtered_attributes

    def classify_records(self, records: Records) -> Ints:
        """Return the class of each record, or -1."""
        is_counted = records.get_cells(self.query) >= 0
        if self.attribute is None:
            return is_counted.astype(np.int64)
        return np.where(is_counted, self.query.groups[self.attribute][records.categories[self.attribute]], -1)

    def find_uniform_classes(self, system: CellSystem) -> Ints:
        """Return for each base cell the only class that occurs in its intersection of areas, or -1."""
        classes = self.classify_records(system.representatives)
        occupied = np.flatnonzero((system.base_counts > 0) & (classes >= 0))
        minima, maxima = np.full(len(classes), np.iinfo(np.int64).max), np.full(len(classes), -1)
        np.minimum.at(minima, system.area_of_base[occupied], classes[occupied])
        np.maximum.at(maxima, system.area_of_base[occupied], classes[occupied])
        uniform = np.where(minima == maxima, maxima, -1)[system.area_of_base]
        if self.attribute is None and sum((groups < 0).sum() for groups in self.query.groups) > 1:
            uniform[uniform == 0] = -1  # the uncounted units have several categories
        return uniform


def list_alternatives(system: CellSystem) -> Iterator[Records]:
    """Yield example records of empty base cells, each of which would put a second category in a uniform area."""
    for classification in _list_classifications(system.design):
        uniform = classification.find_uniform_classes(system)
        bases = np.flatnonzero((uniform >= 0) & (classification.classify_records(system.representatives) == uniform))
        bases = bases[np.argsort(-system.base_counts[bases], kind="stable")]
        bases = bases[np.unique(system.area_of_base[bases], return_index=True)[1]]
        examples, alternative_counts = system.representatives.take_rows(bases), np.zeros(len(bases), np.int64)
        names = [name for name in examples.arrays if name.startswith(ATTRIBUTE)]
        for assignment in _list_assignments(system, classification):
            limit = _ALTERNATIVES_PER_AREA if len(assignment) == 1 else 1
            if (alternative_counts >= limit).all():
                break
            changed = examples.with_arrays({names[i]: np.full(len(bases), value) for i, value in assignment.items()})
            classes = classification.classify_records(changed)
            is_selected = (classes >= 0) & (classes != uniform[bases]) & (alternative_counts < limit)
            is_selected &= is_possible(system.design, changed)
            alternative_counts += is_selected
            yield changed.take_rows(np.flatnonzero(is_selected))


def add_group_cells(system: CellSystem) -> Ints:
    """Add to `system` one empty cell per uniform area and axis, for all other categories. Return their indices."""
    cells = [np.zeros(0, np.int64)]
    for classification in _list_classifications(system.design):
        uniform = classification.find_uniform_classes(system)
        classes = classification.classify_records(system.representatives)
        is_other = (uniform >= 0) & (classes >= 0) & (classes != uniform)
        cells.append(system.add_unpublished_cells(np.where(is_other, system.area_of_base, -1)))
    return np.concatenate(cells)


def is_possible(design: Design, records: Records) -> Bools:
    """Return whether each record lies outside all structural zeros, and agrees with the household definitions."""
    possible_cells = _get_possible_cells(design)
    result: Bools = possible_cells.mask[records.get_cells(possible_cells.query)]
    for zero in design.zeros:
        result &= records.get_cells(zero.query) < 0
    return result


def list_constraint_queries(design: Design) -> list[Query]:
    """Return the queries whose cells determine `is_possible`."""
    return [*(zero.query for zero in design.zeros), _get_possible_cells(design).query]


def classify_categories(queries: Sequence[Query], attribute: int) -> Ints:
    """Return a label for each category of `attribute`, equal for those that none of `queries` distinguishes."""
    return renumber_labels(combine_labels([query.groups[attribute] for query in queries]))


@lru_cache(maxsize=1)
def _get_possible_cells(design: Design) -> PossibleCells:
    return find_possible_cells(design, [table.query for table in design.tables], with_declared=True)


def _list_classifications(design: Design) -> list[_Classification]:
    distinct = {}
    for query in (table.query for table in design.tables):
        is_counted = np.concatenate([np.zeros(0, bool), *(groups >= 0 for groups in query.groups)])
        for axis in query.axes:
            distinct[is_counted.tobytes(), axis.name] = _Classification(query, axis.attribute)
        if not is_counted.all():
            distinct[is_counted.tobytes(), ""] = _Classification(query, None)
    return list(distinct.values())


def _list_assignments(system: CellSystem, classification: _Classification) -> Iterator[dict[int, int]]:
    """Yield categories by attribute: single changes by frequency, then joint ones to avoid structural zeros."""
    queries = [classification.query, *list_constraint_queries(system.design)]
    constrained = {index for query in queries[1:] for index, groups in enumerate(query.groups) if groups.any()}
    choices = {}
    for attribute in sorted(constrained.union(classification.attributes)):
        labels = classify_categories(queries, attribute)
        frequencies = np.bincount(system.representatives.categories[attribute], system.base_counts, len(labels))
        order = np.argsort(-frequencies, kind="stable")
        choices[attribute] = order[np.sort(np.unique(labels[order], return_index=True)[1])].tolist()
    single = ({attribute: value} for attribute in classification.attributes for value in choices[attribute])
    joint = (dict(zip(choices, values, strict=True)) for values in product(*choices.values()))
    return chain(single, joint) if len(choices) > 1 else single
