"""The queries among which the planner divides rho."""

from itertools import combinations

from pipeline.methods.topdown.budget import MAX_WHOLE_CELLS, select_table_queries
from pipeline.methods.topdown.planner.sparse_variances import list_marginals
from pipeline.methods.topdown.settings import TopDownSettings
from pipeline.model import Design, Query

_MAX_CROSS_COUNT = 32


def list_candidates(design: Design, settings: TopDownSettings) -> list[Query]:
    """Return the distinct candidate queries, of which the first is the detailed query."""
    schema = design.schema
    if settings.is_sparse:
        tables = [schema.parse_query(table.query.name) for table in design.tables]
        queries = [*list_marginals(design), *tables, *_list_crosses(design, tables)]
    else:
        queries = [schema.parse_query("total"), *select_table_queries(design)]
    return list({query.identity: query for query in (schema.detailed, *queries)}.values())


def _list_crosses(design: Design, tables: list[Query]) -> list[Query]:
    """Return the smallest crosses of two `tables` with no attribute in common. Each measures both at once."""
    crosses = [
        design.schema.parse_query(f"{left.name} * {right.name}")
        for left, right in combinations([query for query in tables if query.axes], 2)
        if left.size * right.size <= MAX_WHOLE_CELLS
        and {axis.attribute for axis in left.axes}.isdisjoint(axis.attribute for axis in right.axes)
    ]
    return sorted(crosses, key=lambda query: query.size)[:_MAX_CROSS_COUNT]
