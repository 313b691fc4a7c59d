"""Checks the tables of adaptive detail from their files."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NoReturn

import numpy as np

from geography import Level
from geography.arrays import Bools, Floats, Ints, iterate_slices
from geography.lazy_histogram import LazyHistogram
from pipeline.errors import VerificationError
from pipeline.estimation.adaptive.problem import AreaLinks, DetailCounts, GroupPairs, concatenate_groups, sum_rows
from pipeline.estimation.adaptive.relations import AreaLayout
from pipeline.methods.adaptive.area_unions import AreaUnions
from pipeline.methods.adaptive.files import CountsBatch, TableFile
from pipeline.methods.adaptive.groups import GroupList
from pipeline.methods.adaptive.table import AdaptiveDesign, AdaptiveTable
from pipeline.methods.adaptive.unions import TableCounts, TableUnion, TableUnions
from pipeline.model import NULL, PERSONS, Query
from pipeline.tabular.parsing import CodeList
from pipeline.verification.additivity import Marginals

_CHUNK_ROWS = 1_000_000

type _Tables = Sequence[Marginals[LazyHistogram]]
type _Layout = AdaptiveTable | TableUnion
type _Check = Callable[[Ints, Bools, str], None]  # rows, whether each is valid, and the cause


def check_adaptive_tables(adaptive: AdaptiveDesign, public_directory: Path, published: _Tables) -> list[str]:
    """Return a description of each check, or raise `VerificationError`. `published` has all other counts."""
    has_bounds, has_relations = False, adaptive.is_pooled and adaptive.version >= 2
    has_unions, counts = adaptive.is_pooled and adaptive.version >= 3 and len(adaptive.tables) > 1, {}
    unions = TableUnions.from_design(adaptive, is_as_stated=True)
    has_area_sums = any(union.area_sums.list_partitions() for union in unions.unions)
    for table in adaptive.tables:
        bounds = [_find_upper_bounds(adaptive, table, level, published) for level in table.levels]
        has_bounds |= any(bounds)
        batches = []
        for batch in TableFile(adaptive, table, public_directory).read_batches():
            for level_index in range(len(table.levels)):
                _check_level(adaptive, table, batch, level_index, bounds[level_index])
            batches += [batch.levels] if has_relations else []
        levels = list(map(concatenate_groups, zip(*batches, strict=True)))
        del batches
        _check_levels(adaptive, table, levels, published)
        counts[table] = levels if has_unions or has_area_sums else []
    if has_unions or has_area_sums:
        _check_unions(adaptive, unions, counts, published)
    checked = ["adaptive tables have every group in every area, with margins of error, and add up across detail"]
    if adaptive.is_pooled:
        checked.append('adaptive tables are non-negative, add up across areas, and have "alone" at most "any"')
    if has_bounds:
        checked.append("no group of an adaptive table exceeds the total of its area, wherever that is published")
    if has_relations:
        checked += [
            "disjoint groups add up to at most any group that contains them, and any published count of that cell",
            "no group exceeds the sum of groups that cover it",
        ]
    if has_unions:
        checked.append("these relations hold across adaptive tables, and no group has more households than persons")
    if has_area_sums:
        checked.append("in adaptive tables, off-spine areas add up with the published areas that have the same union")
    return checked


def _check_levels(adaptive: AdaptiveDesign, table: _Layout, levels: TableCounts, published: _Tables) -> None:
    """Check the relations between the groups of `table`, if `levels` has any counts."""
    for level, details in zip(table.levels, levels, strict=False):
        for detail, cells in enumerate(details):
            _check_relations(table, level, detail, cells, _find_populations(adaptive, table, level, detail, published))


def _check_unions(
    adaptive: AdaptiveDesign, unions: TableUnions, counts: Mapping[AdaptiveTable, TableCounts], published: _Tables
) -> None:
    """Check the sums of areas, and the relations between tables in all that the `counts` of both determine."""
    all_totals = []
    for union in unions.unions:
        merged = union.merge_counts([counts[table] for table in union.tables], keeps_partial_sums=False)
        _check_levels(adaptive, union, merged if len(union.tables) > 1 else [], published)
        by_detail = [_check_area_sums(union, detail, cells) for detail, cells in enumerate(zip(*merged, strict=True))]
        all_totals.append(by_detail[0])
    if len(all_totals) == 1:
        return
    all_bounds = unions.compute_household_bounds(all_totals[0], union.levels)
    for level, totals, bounds in zip(union.levels, all_totals[1], all_bounds, strict=True):
        if len(invalid := totals.rows[totals.counts[:, 0] > bounds.flat[totals.rows]]):
            group, area = divmod(int(invalid[0]), len(level))
            name = _describe_group(union.groups, group)
            raise VerificationError(
                f"{union.name}: in {level.name} {level.codes[area]}, {name} has more households than there are persons "
                "in a group that contains it"
            )


def _check_area_sums(union: TableUnion, detail: int, levels: Sequence[DetailCounts]) -> list[DetailCounts]:
    """Check one `detail` in `union.area_sums`, and return `levels` with the rows that only those determine."""
    completed = union.add_area_sums(levels)
    for item in reversed(union.area_sums.unions):  # off-spine areas first, which locate an error more exactly
        level, sums = union.levels[item.level_index], item.sum_members(levels)
        if len(invalid := sums.rows[(completed[item.level_index].get_counts(sums.rows) != sums.counts).any(axis=1)]):
            group, area = divmod(int(invalid[0]), len(level))
            name = _describe_group(union.groups, group)
            members = " and ".join(union.levels[index].name for index, owners in item.members.items() if area in owners)
            raise VerificationError(
                f"{union.name}: in {level.name} {level.codes[area]}, detail {union.queries[detail].name}, {name} "
                f"differs from the sum of its areas by {members}"
            )
    for pair in union.area_sums.pairs:
        _check_equal_sums(union, detail, levels, pair)
    for level, cells, listed in zip(union.levels, completed, levels, strict=True):
        if len(cells.rows) > len(listed.rows) and len(union.tables) > 1:
            _check_relations(union, level, detail, cells, np.full((len(level), cells.counts.shape[1]), np.inf))
    return completed


def _check_equal_sums(
    union: TableUnion, detail: int, levels: Sequence[DetailCounts], pair: tuple[AreaUnions, AreaUnions]
) -> None:
    """Check that both partitions in `pair` have the same sums, wherever all their areas have `detail`."""
    first, second = (side.sum_members(levels) for side in pair)
    rows = np.intersect1d(first.rows, second.rows)
    if len(invalid := rows[(first.get_counts(rows) != second.get_counts(rows)).any(axis=1)]):
        group, region = divmod(int(invalid[0]), pair[0].area_count)
        name = _describe_group(union.groups, group)
        areas = " and ".join(
            f"{union.levels[index].name} {union.levels[index].codes[int(np.argmax(owners == region))]}"
            for side in pair
            for index, owners in side.members.items()
        )
        raise VerificationError(
            f"{union.name}: in detail {union.queries[detail].name}, {name} has different sums by two levels in the "
            f"region that has {areas}"
        )


def _find_counts(
    adaptive: AdaptiveDesign, published: _Tables, universe: str, query: Query, level: Level
) -> Ints | None:
    """Return the counts of `query`, [area of `level`, cell], or None if `published` does not show them."""
    declared = adaptive.design.get_level(level.name)
    if not (source := next((item for item in published if item.can_answer_query(query, [declared], universe)), None)):
        return None
    areas = CodeList(declared.codes).find_exact_indices(level.codes)  # `level` is ordered by parent
    counts: Ints = source.get_sums(declared, query).to_histogram().to_dense()[areas]
    return counts


def _find_populations(
    adaptive: AdaptiveDesign, table: _Layout, level: Level, detail: int, published: _Tables
) -> Floats:
    """Return the `published` counts that bound `detail`, [area, cell], or infinity if there are none."""
    populations, (universe, queries) = (
        np.full((len(level), table.queries[detail].size), np.inf),
        adaptive.get_bounding_queries(table.unit, table.queries),
    )
    if not detail:
        for totals in _find_upper_bounds(adaptive, table, level, published).values():
            populations = np.minimum(populations, totals[:, None])
    elif (
        detail < len(queries)
        and (counts := _find_counts(adaptive, published, universe, queries[detail], level)) is not None
    ):
        populations[:] = counts
    return populations


def _check_relations(table: _Layout, level: Level, detail: int, cells: DetailCounts, populations: Floats) -> None:
    """Check the `cells` of all groups against each other, and against `populations`."""
    relations, listed_areas = table.relations, np.unique(cells.rows % len(level))
    is_table = isinstance(table, AdaptiveTable)
    source = table.file_name if isinstance(table, AdaptiveTable) else table.name

    def raise_error(area: int, group: int | None, cause: str) -> NoReturn:
        name = "the population" if group is None else _describe_group(table.groups, group)
        location = f"{level.name} {level.codes[int(area)]}, detail {table.queries[detail].name}"
        raise VerificationError(f"{source}: in {location}, {name} {cause}")

    for chunk in iterate_slices(len(listed_areas), _CHUNK_ROWS // relations.group_count):
        positions = cells.find_positions(relations.group_count, len(level), areas := listed_areas[chunk])
        for group, contained in relations.subgroups.items() if detail and is_table else ():
            if (is_missing := (positions[group] < 0) & (positions[contained] >= 0).any(axis=0)).any():
                raise_error(areas[is_missing.argmax()], group, "lacks a detail of a group that it contains")
        if violation := relations.find_violation(cells.counts, AreaLayout(positions, populations[areas])):
            relation, index = violation
            cause = "is less than the sum of disjoint groups within it"
            raise_error(
                areas[index], relation.group, "exceeds the groups that cover it" if relation.is_cover else cause
            )


def _find_upper_bounds(adaptive: AdaptiveDesign, table: _Layout, level: Level, published: _Tables) -> dict[str, Ints]:
    """Return the `published` totals that bound the groups of `table`, by universe and area of `level`."""
    bounding_universe, queries = adaptive.get_bounding_queries(table.unit, table.queries)
    totals = {PERSONS: adaptive.design.schema.parse_query("total"), bounding_universe: queries[0]}
    bounds = {}
    for universe, query in totals.items() if adaptive.is_pooled else ():
        if (counts := _find_counts(adaptive, published, universe, query, level)) is not None:
            bounds[universe] = counts[:, 0]
    return bounds


def _check_level(
    adaptive: AdaptiveDesign, table: AdaptiveTable, batch: CountsBatch, level_index: int, upper_bounds: dict[str, Ints]
) -> None:
    level, link, details = table.levels[level_index], table.links[level_index], batch.levels[level_index]

    def check_rows(rows: Ints, is_valid: Bools, cause: str) -> None:
        if len(invalid := np.argwhere(~is_valid)):
            group, area = divmod(int(rows[invalid[0, 0]]), len(level))
            name = _describe_group(batch.groups, group)
            raise VerificationError(f"{table.file_name}: {name} in {level.name} {level.codes[area]} {cause}")

    for detail, (rows, counts, margins) in enumerate(details):
        is_null = (counts == NULL) & (not detail and adaptive.is_suppressed(level))
        check_rows(
            rows, np.where(is_null, margins == NULL, (counts != NULL) & (margins >= 0)), "lacks a count or a margin"
        )
        if detail:
            coarse_counts, is_listed = _look_up_rows(details[detail - 1], rows)
            check_rows(rows, is_listed, "lacks a coarser detail")
            sums = table.detail_chain.sum_cells(counts, detail, detail - 1)
            check_rows(rows, sums == coarse_counts, "does not add up across detail")
        if adaptive.is_pooled:
            check_rows(rows, counts >= 0, "has a negative count")
            _check_pairs(details[detail], batch.groups.get_pairs(), len(level), check_rows)
            if link.parent_level is not None:
                _check_parents(details[detail], batch.levels[link.parent_level][detail], link, check_rows)
    rows, totals, _ = details[0]
    for universe, bounds in upper_bounds.items():
        check_rows(rows, totals[:, 0] <= bounds[rows % len(level)], f"exceeds the published {universe} of its area")


def _describe_group(groups: GroupList, index: int) -> str:
    return f"{groups.groups[index].name} ({groups.groups[index].match})"


def _look_up_rows(source: DetailCounts, rows: Ints) -> tuple[Ints, Bools]:
    """Return the counts of `rows` in `source`, and whether it has each of them."""
    positions = np.searchsorted(source.rows, rows)
    padded = np.vstack([source.counts, np.zeros(source.counts.shape[1], np.int64)])
    return padded[positions], np.append(source.rows, -1)[positions] == rows


def _check_pairs(cells: DetailCounts, pairs: GroupPairs, area_count: int, check_rows: _Check) -> None:
    is_inner = np.isin(cells.rows // area_count, pairs.inner)
    rows = cells.rows[is_inner]
    outer_counts, is_listed = _look_up_rows(cells, rows + area_count)  # the outer group follows the inner one
    check_rows(rows, is_listed[:, None] & (cells.counts[is_inner] <= outer_counts), 'exceeds the group\'s "any" count')


def _check_parents(children: DetailCounts, parents: DetailCounts, link: AreaLinks, check_rows: _Check) -> None:
    """Children that have the detail add up to their parent if they cover it, and otherwise to no more."""
    parent_rows, positions, listed_counts = np.unique(link.get_parent_rows(children.rows), False, True, True)
    parent_counts, is_listed = _look_up_rows(parents, parent_rows)
    areas, sums = parent_rows % len(link.is_covered), sum_rows(children.counts, positions, len(parent_rows))
    is_complete = link.is_covered[areas] & (listed_counts == np.bincount(link.parents)[areas])
    is_valid = is_listed & np.where(is_complete[:, None], sums == parent_counts, sums <= parent_counts).all(axis=1)
    check_rows(children.rows, is_valid[positions], "and its siblings do not add up to their parent")
