"""The relations between groups, against a brute-force statement on every combination of a person's codes."""

from itertools import combinations

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

import pipeline
from pipeline.estimation.adaptive.least_moves import MoveProgram
from pipeline.estimation.adaptive.problem import AreaLinks, DetailChain, DetailCounts
from pipeline.estimation.adaptive.reconciliation import reconcile_groups
from pipeline.estimation.adaptive.relations import AreaLayout
from pipeline.methods.adaptive import relations
from pipeline.methods.adaptive.groups import CodeColumns, Group, GroupList
from pipeline.methods.adaptive.measure import raise_details
from tests.methods.adaptive.cases import AREAS, PERSONS, create_config, run_release
from tests.samples import rewrite_parquet

CODES = "abcd"
CHAIN = DetailChain([np.zeros(1, np.int64), np.zeros(3, np.int64)])
ROOT = AreaLinks(None, np.zeros(1, np.int64), np.ones(1, bool))


def create_groups(definitions, column_count):
    code_list = CodeColumns("race", [f"code{index}" for index in range(column_count)], list(CODES))
    return GroupList([Group(str(codes), match, code_list, frozenset(codes)) for codes, match in definitions])


DEFINITIONS = st.tuples(st.frozensets(st.integers(0, 3), min_size=1), st.sampled_from(["alone", "any"]))
GROUP_LISTS = st.builds(create_groups, st.lists(DEFINITIONS, min_size=3, max_size=8), st.sampled_from([4, 1]))


def list_memberships(groups):
    """Return whether each combination of a person's codes is in each group, of shape [group, combination]."""
    sizes = range(len(groups.code_lists[0].column_names) + 1)
    persons = [set(codes) for size in sizes for codes in combinations(range(len(CODES)), size)]
    return np.array(
        [
            [bool(person & group.codes) and (group.match == "any" or person <= group.codes) for person in persons]
            for group in groups.groups
        ]
    )


def list_inequalities(groups):
    """Return the coefficients, of each group and then the population, of every sum that must be at most 0."""
    members = np.vstack([memberships := list_memberships(groups), np.ones(memberships.shape[1], bool)])
    unit, inequalities = np.eye(len(members), dtype=int), []
    for family in (list(f) for size in range(len(groups)) for f in combinations(range(len(groups)), size + 1)):
        multiplicities, codes = members[family].sum(axis=0), set().union(*(groups.groups[i].codes for i in family))
        for other in set(range(len(members))) - set(family):
            if (multiplicities <= members[other]).all():
                inequalities.append(unit[family].sum(axis=0) - unit[other])
            if other < len(groups) and codes == groups.groups[other].codes and (multiplicities >= members[other]).all():
                inequalities.append(unit[other] - unit[family].sum(axis=0))
    return np.array(inequalities)


@settings(max_examples=60)
@given(GROUP_LISTS, st.integers(0, 99))
def test_the_derived_relations_are_equivalent_to_brute_force(groups, seed):
    rng, members, derived = np.random.default_rng(seed), list_memberships(groups), relations.derive_relations(groups)
    persons = rng.poisson(0.4, (members.shape[1], 300))
    counts = np.maximum(members @ persons + rng.choice([-1, 0, 1], (len(groups), 300), p=[0.1, 0.8, 0.1]), 0)
    is_violated = (list_inequalities(groups) @ np.vstack([counts, persons.sum(axis=0)]) > 0).any(axis=0)
    layout = AreaLayout(np.arange(len(groups))[:, None], persons.sum(axis=0)[None])
    matrix, bounds = derived.find_inequalities(counts, layout, 0)
    assert (matrix @ counts.reshape(-1) > bounds).all()
    assert set(matrix.indices % 300) == set(np.flatnonzero(is_violated))
    pairs = {(outer, inner) for outer, contained in derived.subgroups.items() for inner in contained}
    assert pairs == {(i, j) for i, j in np.argwhere((members[:, None] >= members).all(axis=2)) if i != j}


@settings(max_examples=20)
@given(GROUP_LISTS, st.sampled_from([1, 8, 300]), st.integers(0, 99))
def test_any_additive_counts_become_consistent(groups, scale, seed):
    """The counts are unrelated to each other. Six tracts cover two counties, and a place is part of the first."""
    rng, derived = np.random.default_rng(seed), relations.derive_relations(groups)
    links = [ROOT, AreaLinks(0, np.zeros(2, np.int64), np.ones(1, bool))]
    links += [AreaLinks(1, np.arange(6) // 3, np.ones(2, bool)), AreaLinks(1, np.zeros(1, np.int64), np.zeros(2, bool))]
    memberships = [
        np.ones((1, 6), int),
        np.eye(2, dtype=int).repeat(3, 1),
        np.eye(6, dtype=int),
        np.eye(1, 6, dtype=int),
    ]
    tracts = rng.integers(scale + 1, size=(len(groups) + 1, 6, 3)) * rng.integers(3, size=(len(groups) + 1, 6, 3))
    details = [rng.random((len(groups), len(link.parents))) < 0.4 for link in links]
    raise_details(details, links, derived.subgroups)
    levels, populations = [], []
    for membership, has_cells in zip(memberships, details, strict=True):
        cells, population = (membership @ tracts[:-1]).reshape(-1, 3), membership @ tracts[-1]
        selected = (np.arange(len(cells)), cells.sum(axis=1, keepdims=True)), (np.flatnonzero(has_cells), cells)
        levels.append([DetailCounts(rows, counts[rows], np.ones_like(counts[rows])) for rows, counts in selected])
        populations.append([population.sum(axis=1, keepdims=True), population])
    reconcile_groups(levels, links, CHAIN, derived, populations)

    inequalities, dense = list_inequalities(groups), []
    for (totals, cells), has_cells, bounds in zip(levels, details, populations, strict=True):
        dense.append(counts := np.zeros((*has_cells.shape, 4)))
        counts[..., 0].flat, counts[has_cells, 1:] = totals.counts, cells.counts
        assert counts.min() >= 0
        assert (counts[..., 0] == counts[..., 1:].sum(axis=2))[has_cells].all()
        is_violated = np.tensordot(inequalities, np.vstack([counts, np.hstack(bounds)[None]]), 1) > 0
        assert not is_violated[..., 0].any()
        assert not is_violated[~((inequalities[:, :-1] < 0) @ ~has_cells)].any()
    nation, counties, tracts, place = dense
    for parents, sums in ((nation, counties.sum(1, keepdims=True)), (counties, tracts.reshape(-1, 2, 3, 4).sum(2))):
        assert (sums <= parents).all()
        assert (sums == parents)[..., 0].all()
    assert (place <= counties[:, :1]).all()


def reconcile_two_areas(counts, populations, max_totals=None):
    """Reconcile one group's `counts`, by level and detail, with margins of 1. Return the levels and the deficit."""
    levels = [[DetailCounts(np.arange(len(c)), np.array(c), np.ones(np.shape(c))) for c in level] for level in counts]
    links, derived = [ROOT, AreaLinks(0, np.zeros(2, np.int64), np.ones(1, bool))], create_groups([([0], "any")], 1)
    populations = [list(map(np.array, level)) for level in populations]
    return levels, reconcile_groups(levels, links, CHAIN, relations.derive_relations(derived), populations, max_totals)


def test_totals_that_admit_no_cells_move_to_a_sibling():
    """The totals put 20 in the first area, whose persons are all in a cell where the root has 10."""
    counts = [[[[20]], [[10, 10, 0]]], [[[20], [0]], [[10, 10, 0], [0, 0, 0]]]]
    levels, deficit = reconcile_two_areas(counts, [[[[30]], [[20, 10, 0]]], [[[20], [10]], [[20, 0, 0], [0, 10, 0]]]])
    assert deficit == 0
    assert [[cells.counts.tolist() for cells in level] for level in levels] == [
        counts[0],
        [[[10], [10]], [[10, 0, 0], [0, 10, 0]]],
    ]
    assert (levels[1][0].margins > 10).all()


def test_a_parent_that_no_children_can_reach_is_lowered_within_its_margin():
    """The first area has no persons, and `max_totals` admits only 5 of the group in the second."""
    counts = [[[[20]], [[20, 0, 0]]], [[[10], [10]], [[10, 0, 0], [10, 0, 0]]]]
    populations = [[[[30]], [[30, 0, 0]]], [[[0], [30]], [[0, 0, 0], [30, 0, 0]]]]
    (root, areas), deficit = reconcile_two_areas(counts, populations, [np.array([[20]]), np.array([[15, 5]])])
    assert deficit == 15
    assert [cells.counts.tolist() for cells in (*root, *areas)] == [
        [[5]],
        [[5, 0, 0]],
        [[0], [5]],
        [[0, 0, 0], [5, 0, 0]],
    ]
    assert 15 < root[0].margins.item() < 17


def test_a_program_with_a_fractional_optimum_gets_the_best_integers():
    """Any two of three counts add up to at most 1, and each unit has a reward."""
    matrix, rewards = sparse.csr_array(1 - np.eye(3, dtype=int)), np.array([5, 6, 5])
    program = MoveProgram(np.ones(3), np.ones(3), rewards, matrix, np.full(3, -np.inf), np.ones(3))
    assert (relaxed := program.solve_relaxation()).tolist() == [0.5] * 3
    assert program.solve_integers(relaxed).tolist() == [0, 1, 0]


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """Every person has one code, so the groups fill the population, and their noise is larger than its."""
    sets = {name: list(name) for name in ("a", "b", "c", "ab", "de")}
    adaptive = {"codes": {"race": {"columns": ["code1"], "values": list("abcde")}}, "groups": {"list": {"sets": sets}}}
    config = create_config("4", adaptive, share="1/50", details=["sex"], thresholds=[0], levels=["nation", "tract"])
    config["tables"]["sexes"] = "sex"
    return run_release(config, tmp_path_factory.mktemp("relations"), PERSONS.filter(pl.col("hid") < 300))


def test_published_groups_agree_with_each_other_and_with_the_ordinary_table(release):
    rows = release.table("groups").pivot("group", index=["geocode", "sex"], values="count")
    assert rows.select((pl.col("ab") == pl.col("a") + pl.col("b")).all()).item()
    sexes = release.table("sexes").cast({"sex": pl.String})
    rows = rows.filter(pl.col("sex") != "Total").join(sexes, ["geocode", "sex"], "left").fill_null(0)
    assert rows.select((pl.col("count") - pl.sum_horizontal("ab", "c", "de")).min()).item() == 0


def swap_sexes(rows):
    """Exchange the two cells of every row. That keeps additivity, and the relations between groups."""
    return rows.with_columns(pl.col("count").reverse().over("geocode", "group", "detail"))


def set_group_to_zero(name):
    return lambda rows: rows.with_columns(pl.col("count") * (pl.col("group") != name))


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (set_group_to_zero("ab"), r"ab \(any\) is less than the sum of disjoint groups"),
        (set_group_to_zero("b"), r"ab \(any\) exceeds the groups that cover it"),
        (swap_sexes, "detail sex, the population is less than the sum of disjoint groups"),
        (lambda rows: rows.remove(group="ab", geocode="t0", detail="sex"), r"ab \(any\) lacks a detail"),
    ],
)
def test_verify_detects_a_contradiction(tmp_path, release, transform, message):
    public_directory = release.public.copy(tmp_path / "public")
    rewrite_parquet(public_directory, "tables/groups.parquet", transform)
    with pytest.raises(pipeline.VerificationError, match=message):
        pipeline.verify(public_directory)


def test_plan_refuses_a_list_with_too_many_families(monkeypatch):
    monkeypatch.setattr(relations, "_MAX_STEPS", 1)
    with pytest.raises(pipeline.InputError, match=r"adaptive\.tables\.groups: groups: its sets overlap in too many"):
        pipeline.plan(create_config(), geography=AREAS)
    assert pipeline.plan(create_config(adaptive={"estimator": "unpooled"}), geography=AREAS).guarantee
