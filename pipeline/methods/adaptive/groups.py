"""Code lists, and the public lists of population groups that are defined on them."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple, Self

import numpy as np
import polars as pl
lazy from scipy import sparse

from geography.arrays import Ints, combine_labels, compute_offsets
from pipeline.config.codes import describe_spelling_variants, find_spelling_variants
from pipeline.config.ranges import expand_code_ranges
from pipeline.errors import InputError, prefix_errors, suggest_name
from pipeline.estimation.adaptive.problem import GroupPairs
from pipeline.methods.adaptive.overlap import compute_max_memberships
from pipeline.methods.adaptive.settings import ALONE, ANY, CodeListSettings, CodeSetSettings
from pipeline.model.records import CODE, Column, Records
from pipeline.tabular.parsing import CodeList
from pipeline.tabular.source import RowBatch

MAX_GROUPS = 20_000


@dataclass(frozen=True, eq=False)
class CodeColumns:
    """A code list and its input columns. A record's array has an index in `values`, or `len(values)` for no code."""

    name: str
    column_names: Sequence[str]
    values: Sequence[str]

    @classmethod
    def from_settings(cls, name: str, settings: CodeListSettings) -> Self:
        """Validate `settings`."""
        if len({column.casefold() for column in settings.columns}) < len(settings.columns):
            raise InputError("columns: a column is listed twice. Keep one")
        values = pl.Series(settings.values)
        if (values.str.strip_chars() == "").any():
            raise InputError("values: an empty cell means no code, so it is not a value. Remove it")
        if len(repeats := values.filter(values.is_duplicated())):
            raise InputError(f"values: {repeats[0]!r} is listed twice. Keep one")
        if variants := find_spelling_variants(values):
            raise InputError(f"values: {describe_spelling_variants(*variants).rpartition('. If')[0]}")
        return cls(name, settings.columns, settings.values)

    @cached_property
    def code_indices(self) -> dict[str, int]:
        """The index of each of `values`."""
        return {code: index for index, code in enumerate(self.values)}

    @cached_property
    def columns(self) -> dict[str, Column]:
        """The input columns, by their key in `Records.arrays`."""
        read = partial(_read_codes, self.name, CodeList(pl.Series([*self.values, ""])))
        # The scenarios of a study share the arrays that have equal keys, so a key must identify `values`.
        digest = hashlib.sha256(json.dumps(self.values).encode()).hexdigest()[:16]
        return {f"{CODE}{digest}:{name}": Column(name, read) for name in self.column_names}

    def expand_codes(self, entries: Sequence[str]) -> frozenset[int]:
        """Return the indices of `entries`, which are codes or ranges."""
        codes = [code for entry in entries for code in self._expand_entry(entry)]
        if unknown := [code for code in codes if code not in self.code_indices]:
            remedy = suggest_name(unknown[0], self.values)
            raise InputError(f"{unknown[0]!r} is not among the values of codes.{self.name}. {remedy}")
        return frozenset(self.code_indices[code] for code in codes)

    def _expand_entry(self, entry: str) -> list[str]:
        return [entry] if entry in self.code_indices else expand_code_ranges([entry], self.values)


class Group(NamedTuple):
    """The persons with any code in the set `name`, or with at least one code and none outside it."""

    name: str
    match: str
    code_list: CodeColumns
    codes: frozenset[int]


@dataclass(frozen=True, eq=False)
class GroupList:
    """Groups that may overlap. The two groups of a code set are adjacent, with "alone" first."""

    groups: Sequence[Group]

    @classmethod
    def from_sets(cls, sets: Mapping[str, CodeSetSettings], code_lists: Mapping[str, CodeColumns]) -> Self:
        """Create the groups of each of `sets`. By default a set has both, unless they cannot differ."""
        groups = []
        for name, settings in sets.items():
            with prefix_errors(f"sets.{name}"):
                code_list = select_code_list(settings.code_list, code_lists)
                codes = code_list.expand_codes(settings.codes)
            matches = settings.match or ([ALONE, ANY] if len(code_list.column_names) > 1 else [ANY])
            groups += [Group(name, match, code_list, codes) for match in sorted(set(matches))]
        if len(groups) > MAX_GROUPS:
            raise InputError(f"it has {len(groups):,} groups; the limit is {MAX_GROUPS:,}. Split the list")
        return cls(groups)

    def __len__(self) -> int:
        return len(self.groups)

    @cached_property
    def code_lists(self) -> list[CodeColumns]:
        """The code lists that any group uses."""
        return list(dict.fromkeys(group.code_list for group in self.groups))

    @cached_property
    def max_memberships(self) -> int:
        """The largest number of groups that any combination of codes is in."""
        total = 0
        for code_list in self.code_lists:
            alone_sets, any_sets = (
                tuple(group.codes for group in self.groups if group.code_list is code_list and group.match == match)
                for match in (ALONE, ANY)
            )
            total += compute_max_memberships(alone_sets, any_sets, len(code_list.column_names))
        return total

    @cached_property
    def set_starts(self) -> Ints:
        """The offsets of each code set's groups."""
        names = pl.Series([group.name for group in self.groups])
        return compute_offsets(names.rle().struct.field("len").to_numpy())

    def get_pairs(self) -> GroupPairs:
        """Return the indices of each code set's groups."""
        starts = self.set_starts
        return GroupPairs(starts[1:] - 1, np.where(np.diff(starts) == 2, starts[:-1], -1))

    def slice_sets(self, first: int, last: int) -> GroupList:
        """Return the groups of the code sets in `range(first, last)`."""
        return GroupList(self.groups[self.set_starts[first] : self.set_starts[last]])

    def to_frame(self) -> pl.DataFrame:
        """Return the columns `group` and `match`, with one row for each group."""
        return pl.DataFrame([group[:2] for group in self.groups], ["group", "match"], orient="row")

    def to_settings(self) -> dict[str, dict[str, object]]:
        """Return the `sets` config table that reproduces this list, with ranges and defaults made explicit."""
        sets: dict[str, dict[str, object]] = {}
        for first, last in zip(self.set_starts, self.set_starts[1:], strict=False):
            name, _, code_list, indices = self.groups[first]
            codes = [code_list.values[index] for index in sorted(indices)]
            matches = [group.match for group in self.groups[first:last]]
            sets[name] = {"code_list": code_list.name, "codes": codes, "match": matches}
        return sets

    def find_memberships(self, arrays: Mapping[str, Ints]) -> sparse.csr_array:
        """Return a matrix [record, group] with 1 for each group of a record, from its code columns in `arrays`."""
        is_alone = np.array([group.match == ALONE for group in self.groups])
        matrices = []
        for code_list, incidence in zip(self.code_lists, self._incidences, strict=True):
            codes = np.column_stack([arrays[key] for key in code_list.columns])
            has_code = codes < len(code_list.values)
            code_counts, indices = has_code.sum(axis=1), codes[has_code].astype(np.int32)
            entries = np.ones(len(indices), np.int8), indices, compute_offsets(code_counts).astype(np.int32)
            hits = sparse.csr_array(entries, shape=(len(codes), len(code_list.values))) @ incidence
            is_member = ~is_alone[hits.indices] | (hits.data == np.repeat(code_counts, np.diff(hits.indptr)))
            hits.data = is_member.astype(np.int8)
            hits.eliminate_zeros()
            matrices.append(hits)
        return sum(matrices[1:], matrices[0])

    @cached_property
    def _incidences(self) -> list[sparse.csr_array]:
        """For each of `code_lists`, a matrix [code, group] with 1 for each code of a group."""
        matrices = []
        for code_list in self.code_lists:
            codes = [group.codes if group.code_list is code_list else () for group in self.groups]
            indices = np.array([code for group_codes in codes for code in group_codes], np.int32)
            starts = compute_offsets(np.array([len(group_codes) for group_codes in codes])).astype(np.int32)
            entries = np.ones(len(indices), np.int8), indices, starts
            matrices.append(sparse.csc_array(entries, shape=(len(code_list.values), len(self))).tocsr())
        return matrices


def select_code_list(name: str | None, code_lists: Mapping[str, CodeColumns]) -> CodeColumns:
    """Return the code list called `name`, which may be omitted if there is only one."""
    if not name and len(code_lists) > 1:
        raise InputError(f"code_list is missing. Name one of {', '.join(code_lists)}")
    if name and name not in code_lists:
        raise InputError(f"there is no code list {name!r}. {suggest_name(name, code_lists)}")
    return code_lists[name or next(iter(code_lists))]


def compute_code_checksum(records: Records) -> str | None:
    """Return a checksum of the code columns that does not depend on row order, or None if `records` have none."""
    if not (keys := sorted(key for key in records.arrays if key.startswith(CODE))):
        return None
    labels = combine_labels([records.arrays[key] for key in keys])
    return f"{records.hash_rows([records.get_leaves(), labels]) @ records.counts.astype(np.uint64):016x}"


def _read_codes(name: str, codes: CodeList, batch: RowBatch, column: str) -> Ints:
    remedy = f"Correct it, or add it to adaptive.codes.{name}.values"
    if not batch.source.get_value_labels(column):  # most cells are empty, and matching those loosely is slow
        return codes.read_cells(batch, column, f"a code of {name}", remedy, batch[column].cast(pl.String).fill_null(""))
    return codes.read_cells(batch, column, f"a code of {name}", remedy)
