"""Groups records into households, and labels the households by the variables on which partners must match."""

from functools import cached_property

import numpy as np
import polars as pl

from geography.arrays import Ints, compile_kernel, renumber_labels
from pipeline.model import Design, Query
from pipeline.model.records import COUNT, HOUSEHOLD, Records
from pipeline.steps.record_sampling import PERSON_INDEX
from pipeline.tabular.source import ROW

LABEL, RISK = "label:", "risk:"
_INDEX = "\0index"


class Households:
    """The households of `records`, indexed by id or else by content, so that no result depends on the row order.

    Attributes:
        index_of_record: The household index of each record.
        heads: The index of one record of each household.
        leaves: The finest area of each household.
    """

    def __init__(self, design: Design, records: Records) -> None:
        self.design, self.records = design, records
        if HOUSEHOLD in records.arrays:
            self.index_of_record, self.heads = records.arrays[HOUSEHOLD], records.household_heads
        else:
            self.heads = _sort_persons(records)
            self.index_of_record = np.empty(len(records), np.int32)
            self.index_of_record[self.heads] = np.arange(len(records))
        self.leaves = records.get_leaves()[self.heads]
        self._labels: dict[str, Ints] = {}

    def __len__(self) -> int:
        return len(self.heads)

    @cached_property
    def sizes(self) -> Ints:
        """The number of persons in each household."""
        return self._sum_members(self.records.counts)

    def label_by_column(self, name: str) -> Ints:
        """Return labels that are equal for households with the same value, or multiset of values, in column `name`."""
        if name not in self._labels:
            values = self.get_person_labels(name)
            head_values = values[self.heads]
            is_constant = _is_constant_in_households(values, head_values, self.index_of_record)
            self._labels[name] = head_values if is_constant else self._label_multisets(values)
        return self._labels[name]

    def label_by_query(self, query: Query) -> Ints:
        """Return labels that are equal for households with the same counts in all cells of `query`."""
        cells = self.records.get_cells(query)
        if query.size == 1:
            return self._sum_members(self.records.counts * (cells >= 0))
        return self._label_multisets(cells)

    def get_person_labels(self, name: str) -> Ints:
        """Return each record's index in the attribute, grouping or other column `name`."""
        if LABEL + name in self.records.arrays:
            return self.records.arrays[LABEL + name]
        (axis,) = (query := self.design.schema.parse_query(name)).axes
        groups, categories = query.groups[axis.attribute], self.records.categories[axis.attribute]
        return categories if (groups == np.arange(len(groups))).all() else groups.astype(np.int32)[categories]

    def _sum_members(self, amounts: Ints) -> Ints:
        return sum_by_group(self.index_of_record, amounts, len(self))

    def _label_multisets(self, values: Ints) -> Ints:
        """Label each household by the multiset of its non-negative `values`, hashed as a sum of random 64-bit words."""
        hashes = np.random.default_rng(0).integers(-(2**63), 2**63, values.max(initial=0) + 1)
        return renumber_labels(self._sum_members(np.append(hashes, 0)[values] * self.records.counts))


def _sort_persons(records: Records) -> Ints:
    """Sort by all input columns, so that the order does not depend on which of them the config declares."""
    assert records.rows is not None
    frame = records.rows.frame.drop(ROW, records.rows.source.columns.get(COUNT, ROW))
    frame = frame.select(name for name, dtype in frame.schema.items() if not dtype.is_nested() and dtype != pl.Object)
    if PERSON_INDEX in records.arrays:  # a previous step may have made identical rows differ
        frame = frame.with_columns(pl.Series(ROW, records.arrays[PERSON_INDEX]))
    order = frame.with_row_index(_INDEX).sort(pl.exclude(_INDEX), maintain_order=True).get_column(_INDEX)
    return order.to_numpy().astype(np.int32)


@compile_kernel
def sum_by_group(groups: Ints, amounts: Ints, group_count: int) -> Ints:
    """Return the sum of `amounts` in each of `group_count` groups, modulo 2**64."""
    sums = np.zeros(group_count, np.int64)
    for index, group in enumerate(groups):
        sums[group] += amounts[index]
    return sums


@compile_kernel
def _is_constant_in_households(values: Ints, head_values: Ints, households: Ints) -> bool:
    is_constant = True
    for index, household in enumerate(households):
        is_constant &= values[index] == head_values[household]
    return is_constant
