"""The data model: schema, queries, tables, invariants, universes and records.

The public types that most modules need are exported here. Records and counts are not, so that an import contract can
keep them from estimation.
"""

from pipeline.model.design import Design
from pipeline.model.queries import Query
from pipeline.model.table import NULL, Table
from pipeline.model.universe import HOUSEHOLDS, HOUSING_UNITS, PERSONS

__all__ = ["HOUSEHOLDS", "HOUSING_UNITS", "NULL", "PERSONS", "Design", "Query", "Table"]
