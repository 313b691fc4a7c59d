"""Merges the details of several tables, so that the tables can be compared in all cells that they share."""

from collections.abc import Sequence
from typing import NamedTuple

from pipeline.errors import InputError
from pipeline.estimation.adaptive.problem import DetailGraph
from pipeline.model import Query

MAX_MERGED_DETAILS = 200

type _Chains = Sequence[Sequence[Query]]  # the nested details of each table, from the total


class MergedDetails(NamedTuple):
    """The `queries` of all tables, and for each table the indices of those that its counts determine."""

    queries: Sequence[Query]
    determined: Sequence[Sequence[int]]


def merge_details(chains: _Chains) -> MergedDetails:
    """Return the distinct queries of `chains` and all of their common coarsenings, in ascending size."""
    queries, pending = list[Query](), [query for chain in reversed(chains) for query in reversed(chain)]
    while pending:
        query = pending.pop()
        if any(is_equivalent(query, other) for other in queries):
            continue
        if len(queries) == MAX_MERGED_DETAILS:
            raise InputError(
                f"adaptive: the details of its tables have over {MAX_MERGED_DETAILS} common coarsenings, the limit. "
                "Use the same groupings in each table"
            )
        pending = [common for other in queries if (common := query.find_common_coarsening(other))] + pending
        queries.append(query)
    queries.sort(key=lambda query: query.size)
    determined = [[i for i, query in enumerate(queries) if chain[-1].is_refinement_of(query)] for chain in chains]
    return MergedDetails(queries, determined)


def merge_nested_details(chains: _Chains) -> MergedDetails:
    """Return the details in which a release of `adaptive.version` 3 states that its tables agree.

    Two tables share a detail only if it nests among the details of both, and they share each coarser one.
    """
    queries, indices, determined = [chains[0][0]], dict[tuple[int, int], int](), []
    distinct = merge_details(chains).queries
    for chain in chains:
        nested = list(chain)
        for common in filter(None, (chain[-1].find_common_coarsening(query) for other in chains for query in other)):
            if all(query.is_refinement_of(common) != common.is_refinement_of(query) for query in nested):
                nested.append(common)
        determined.append(path := [0])
        for query in sorted(nested, key=lambda query: query.size)[1:]:
            key = path[-1], next(i for i, other in enumerate(distinct) if is_equivalent(query, other))
            path.append(indices.setdefault(key, len(queries)))
            queries += [query] if path[-1] == len(queries) else []
    return MergedDetails(queries, determined)


def build_detail_graph(queries: Sequence[Query]) -> DetailGraph:
    """Return how the `queries` of `merge_details` subdivide each other."""
    cell_maps = [
        {i: coarse.map_cells_from(query) for i, coarse in enumerate(queries) if query.is_refinement_of(coarse)}
        for query in queries
    ]
    parents = [[0]]
    for detail in range(1, len(queries)):
        coarser = cell_maps[detail].keys() - {detail}
        indirect = {index for other in coarser for index in cell_maps[other] if index != other}
        parents.append(sorted(coarser - indirect, reverse=True))
    coarse_cells = [maps[indices[0]] for maps, indices in zip(cell_maps, parents, strict=True)]
    return DetailGraph(coarse_cells, parents, cell_maps)


def is_equivalent(first: Query, second: Query) -> bool:
    """Whether both have the same cells, in any order."""
    return first.size == second.size and first.is_refinement_of(second)
