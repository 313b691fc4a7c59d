"""The codes of the US redistricting data, and the cells of its tables P1 to P5 and H1."""

import math
from itertools import combinations

import numpy as np

from geography.arrays import Ints
from pipeline.errors import InputError
from pipeline.model import Design, Query

CODES = {
    "gqtype_pl": [str(code) for code in range(8)],
    "voting_age": ["1", "2"],
    "cenhisp": ["1", "2"],
    "cenrace": [f"{code:02}" for code in range(1, 64)],
}
RESIDENCE = {"household": ["0"], "institutional": ["1", "2", "3", "4"], "noninstitutional": ["5", "6", "7"]}
RACE7 = {
    **{name: [f"0{code}"] for code, name in enumerate(("white", "black", "aian", "asian", "nhpi", "other"), 1)},
    "two_or_more": CODES["cenrace"][6:],
}
RACE7_LABELS = {
    "white": "White",
    "black": "Black",
    "aian": "American Indian or Alaska Native",
    "asian": "Asian",
    "nhpi": "Native Hawaiian or Pacific Islander",
    "other": "Some other race",
    "two_or_more": "Two or more races",
}
_RACES = ("White", "Black", "AIAN", "Asian", "NHPI", "Other")
_MULTIPLE_RACES = (" + ".join(races) for count in range(2, 7) for races in combinations(_RACES, count))
RACE_LABELS = dict(zip(CODES["cenrace"], [*list(RACE7_LABELS.values())[:6], *_MULTIPLE_RACES], strict=True))
# The number of races that each cenrace code combines.
RACE_COUNTS = np.repeat(np.arange(1, 7), [math.comb(6, count) for count in range(1, 7)])


def _build_subtotal_rows(groups: Ints) -> list[Ints]:
    """Return indicator rows over the categories: each positive group in `groups`, followed by its members."""
    members = np.eye(len(groups), dtype=bool)
    return [row for group in np.unique(groups[groups > 0]) for row in (groups == group, *members[groups == group])]


_BY_RACE = _build_subtotal_rows(RACE_COUNTS)
_P1 = np.array([RACE_COUNTS > 0, *_BY_RACE[:7], RACE_COUNTS > 1, *_BY_RACE[7:]], np.int64)
_P2 = np.vstack([np.ones(126, np.int64), np.repeat([0, 1], 63), np.hstack([_P1, 0 * _P1])])
_P5 = np.array([np.arange(8) > 0, *_build_subtotal_rows(np.repeat([0, 1, 2], [1, 4, 3]))], np.int64)
# Each table's query, whether it counts adults only, and its aggregation matrix [table cell, query cell].
TABLES = {
    "P1": ("cenrace", False, _P1),
    "P2": ("cenhisp * cenrace", False, _P2),
    "P3": ("cenrace", True, _P1),
    "P4": ("cenhisp * cenrace", True, _P2),
    "P5": ("gqtype_pl", False, _P5),
}
H1 = np.array([[1, 1], [1, 0], [0, 1]])


def find_census_attributes(design: Design) -> list[str]:
    """Return the names in `CODES` that `design` declares as attributes with exactly those codes."""
    attributes = design.sections.attributes
    return [name for name, codes in CODES.items() if name in attributes and attributes[name].values == codes]


def parse_census_query(design: Design, text: str, adults_only: bool = False) -> Query | None:
    """Return the query `text`, or None if `design` lacks a census attribute that it needs."""
    where = {"voting_age": ["2"]} if adults_only else None
    is_supported = {*text.split(" * "), *(where or ())} <= {"total", *find_census_attributes(design)}
    return design.schema.parse_query(text, where) if is_supported else None


def validate_block_codes(design: Design) -> None:
    """Raise `InputError` unless every area of the finest level has a 15-digit block code."""
    if not design.hierarchy.finest.codes.str.contains("^[0-9]{15}$").all():
        raise InputError("this layout needs census blocks, whose codes have 15 digits, as the finest level")
