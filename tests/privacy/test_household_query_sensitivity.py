"""The sensitivity of each TopDown query of households equals the worst case over all pairs of tiny valid datasets."""

from collections import defaultdict
from functools import cache
from itertools import combinations, combinations_with_replacement, product

import numpy as np
import polars as pl
import pytest

from pipeline.privacy.household_sensitivity import compute_household_sensitivity
from pipeline.release.inputs import ReleaseInputs

PERSON_COUNT, HOUSEHOLD_IDS, AREAS = 6, range(2), range(2)
SIZE_GROUPS = {
    "is_pair": {"no": ["1", "3", "4+"], "yes": ["2"]},
    "is_alone": {"yes": ["1"], "no": ["2", "3", "4+"]},
    "is_large": {"no": ["1", "2"], "yes": ["3", "4+"]},
    "only_pairs": {"yes": ["2"]},
    "from_pairs": {"2": ["2"], "3+": ["3", "4+"]},
    "only_several": {"yes": ["2", "3", "4+"]},
}
ATTRIBUTES = {
    "tenure": {"unit": "households", "values": ["0", "1"]},
    "size": {"derive": "household_size", "bins": [1, 2, 3, 4], "groupings": SIZE_GROUPS},
    "has_child": {"derive": "any_member", "where": {"age": "child"}},
    "has_adult": {"derive": "any_member", "where": {"age": "adult"}},
    "has_child_head": {"derive": "any_member", "where": {"age": "child", "role": "head"}},
    "head_age": {"derive": "householder", "source": "age"},
}


def create_design(has_householders, **declared):
    attributes = {name: item for name, item in ATTRIBUTES.items() if has_householders or name != "head_age"}
    config = {
        "data": {"household": "hid", "household_population": {"role": ["head", "other"]}}
        | ({"householder": {"role": "head"}} if has_householders else {}),
        "geography": {"levels": ["town"]},
        "attributes": {"role": {"values": ["head", "other", "inmate"]}, "age": {"values": ["adult", "child"]}}
        | attributes
        | declared,
        "tables": {"households": {"query": "total", "unit": "households"}},
        "protect": [{"method": "noise", "rho": 1}],
    }
    return ReleaseInputs.from_config(config, pl.DataFrame({"town": AREAS})).design


def iterate_datasets(has_householders):
    """Yield the valid multisets of records (household id, role, age, area, tenure). An inmate has no household."""
    kinds = [("head", "adult"), ("head", "child"), ("other", "adult"), ("other", "child")]
    states = [(hid, *kind) for hid in HOUSEHOLD_IDS for kind in kinds] + [(None, "inmate", "adult")]
    for persons in combinations_with_replacement(states, PERSON_COUNT):
        ids = sorted({hid for hid, *_ in persons} - {None})
        if not has_householders or ids == [hid for hid, role, _ in persons if role == "head"]:
            # The last id has one area and tenure only, which by symmetry loses no case.
            for shared in product(*([(0, 0)] if hid == HOUSEHOLD_IDS[-1] else product(AREAS, (0, 1)) for hid in ids)):
                by_id = dict(zip(ids, shared, strict=True))
                yield tuple((*person, *by_id.get(person[0], (0, 0))) for person in persons)


def list_households(records):
    """Return the area, and the category index of each of `ATTRIBUTES`, of each household."""
    households = []
    for hid in HOUSEHOLD_IDS:
        if members := [record[1:] for record in records if record[0] == hid]:
            (*_, area, tenure), ages = members[0], [age for _, age, *_ in members]
            is_child_head = ("head", "child", area, tenure) in members
            matches = "child" in ages, "adult" in ages, is_child_head
            households.append((area, tenure, min(len(members), 4) - 1, *matches, is_child_head))
    return tuple(sorted(households))


@cache
def list_changes(has_householders):
    """Return every change by one record: the households, [change, household, column], and each one's sign."""
    groups = defaultdict(set)
    for records in iterate_datasets(has_householders):
        households = list_households(records)
        for position in range(PERSON_COUNT):
            groups[records[:position] + records[position + 1 :]].add(households)
    pairs = {pair for group in groups.values() for pair in combinations(sorted(group), 2)}
    padding = [(0,) * (1 + len(ATTRIBUTES))] * 2 * len(HOUSEHOLD_IDS)
    rows = [[*old, *new, *padding][: len(padding)] for old, new in pairs]
    signs = [([-1] * len(old) + [1] * len(new) + [0] * len(padding))[: len(padding)] for old, new in pairs]
    return np.array(rows, np.int8), np.array(signs, np.int8)


def measure_norms(query, has_householders):
    """Return the largest L1, squared L2 and maximum norms, and the squared L2 norm in one of two changed areas."""
    rows, signs = list_changes(has_householders)
    columns = rows.reshape(signs.size, -1).T
    categories = [np.zeros(signs.size, np.int8)] * 2 + list(columns[1 : len(query.groups) - 1])
    cells = query.get_cells(categories, signs.size)
    keys = (np.arange(len(signs)).repeat(signs.shape[1]) * len(AREAS) + columns[0]) * query.size + cells
    sums = np.bincount(keys[cells >= 0], signs.ravel()[cells >= 0], len(signs) * len(AREAS) * query.size)
    changes = np.abs(sums).reshape(len(signs), len(AREAS), query.size)
    by_area = (changes**2).sum(axis=2)
    in_one_area = by_area[by_area.all(axis=1)].max(initial=0)
    return changes.sum(axis=(1, 2)).max(), by_area.sum(axis=1).max(), changes.max(), in_one_area


@pytest.mark.parametrize("has_householders", [True, False])
def test_each_sensitivity_equals_the_worst_case(has_householders):
    design, values = create_design(has_householders), {}
    names = [name for name in ATTRIBUTES if name != "size" and name in design.schema]
    crosses = [cross for count in range(3) for cross in combinations(names, count)]
    for size, cross in product([[], ["size"], *([name] for name in SIZE_GROUPS)], crosses):
        query = design.schema.parse_query(" * ".join([*size, *cross]) or "total")
        sensitivity = compute_household_sensitivity(design, query)
        l1, l2_squared, l_infinity, l2_squared_in_one_area = measure_norms(query, has_householders)
        assert sensitivity.l2_squared == l2_squared, query.name
        assert sensitivity.l1 >= l1, query.name
        assert sensitivity.l_infinity >= l_infinity, query.name
        assert 2 * l2_squared_in_one_area <= l2_squared, query.name  # the accountant charges each area half
        values[query.name] = l2_squared
    expected = {"total": 2, "tenure": 2, "only_pairs": 4, "has_child": 5, "size": 6, "is_pair": 8}
    expected |= {"head_age": 2, "has_child_head": 2} if has_householders else {"has_child_head": 5}
    assert {name: values[name] for name in expected} == expected


def test_a_declared_attribute_with_rules_on_members_has_the_sensitivity_of_a_derived_one():
    members = [{"counts": {"single": 1, "pair": 2, "large": "3+"}}]
    kind = {"unit": "households", "values": ["single", "pair", "large"], "members": members}
    design = create_design(True, kind=kind | {"groupings": {"paired": {"no": ["single", "large"], "yes": ["pair"]}}})
    worst_case = measure_norms(create_design(True).schema.parse_query("is_pair"), True)[1]
    for name, expected in [("paired", worst_case), ("tenure * paired", worst_case), ("tenure", 2)]:
        assert compute_household_sensitivity(design, design.schema.parse_query(name)).l2_squared == expected
