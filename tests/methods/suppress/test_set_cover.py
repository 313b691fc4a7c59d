"""The initial secondaries from the set cover relaxation."""

from itertools import product

import numpy as np
import pytest
from scipy import sparse

from pipeline.methods.suppress import pattern, search, set_cover
from tests.methods.suppress.test_pattern import list_nulls, run_suppression


@pytest.mark.parametrize("seed", range(5))
def test_the_cover_is_complete_and_near_the_optimum(seed):
    random = np.random.default_rng(seed)
    matrix, costs = random.random((15, 12)) < 0.25, random.uniform(1, 2, 12)
    matrix = matrix[matrix.any(axis=1)].astype(float)
    subsets = np.array(list(product((0, 1), repeat=len(costs))))
    optimum = (subsets @ costs)[(subsets @ matrix.T).all(axis=1)].min()
    columns = set_cover.solve_set_cover(sparse.csr_array(matrix), costs)
    assert matrix[:, columns].any(axis=1).all()
    assert costs[columns].sum() <= 1.15 * optimum


def test_the_cover_takes_the_cell_that_serves_two_equations(tmp_path, monkeypatch):
    # Town 0 and category 2 have only counts of 1, none of which can decrease. Each 3 is cheaper but serves only one.
    counts = [[1, 1, 6, 3], [2, 2, 1, 2], [2, 2, 1, 2], [2, 2, 3, 2]]
    covers = []
    monkeypatch.setattr(set_cover, "_MAX_DEFICIENT_SHARE", np.inf)
    monkeypatch.setattr(
        search,
        "choose_initial_secondaries",
        lambda *args: covers.append(set_cover.choose_initial_secondaries(*args)) or covers[-1],
    )
    assert (0, 2) in list_nulls(run_suppression(tmp_path, counts))
    assert [len(cover) for cover in covers] == [1]


def test_an_initial_secondary_without_a_witness_is_published(tmp_path, monkeypatch):
    def solve_from_grand_total(subproblem):
        variables = subproblem.variables
        grand_total = np.argmax(variables["cost"], keepdims=True)
        variables["is_locked"] = variables["cost"] > 100  # the totals of the towns, so that their sum is determined
        variables["is_locked"][grand_total] = False
        monkeypatch.setattr(search, "choose_initial_secondaries", lambda *_: grand_total)
        return search.solve_subproblem(subproblem)

    counts = [[1, 5], [6, 7]]
    expected = run_suppression(tmp_path / "default", counts).table("t")
    monkeypatch.setattr(pattern, "solve_subproblem", solve_from_grand_total)
    assert run_suppression(tmp_path / "determined", counts).table("t").equals(expected)
