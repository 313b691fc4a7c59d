"""Determined unknowns, against one linear program for each bound of each unknown."""

import numpy as np
import pytest
from scipy import sparse
from scipy.linalg import block_diag, null_space
from scipy.optimize import linprog

from pipeline.errors import VerificationError
from pipeline.verification import determinacy


@pytest.mark.parametrize("scale", [1, 10**9])
@pytest.mark.parametrize("seed", range(4))
def test_determined_unknowns_are_those_with_equal_bounds(monkeypatch, seed, scale):
    monkeypatch.setattr(determinacy, "_BATCH_SIZE", 8)
    random = np.random.default_rng(seed)
    blocks = [random.choice([0, 1, -1], (random.integers(2, 6), 6), p=[0.55, 0.35, 0.1]) for _ in range(3)]
    matrix = block_diag(*blocks)[:, random.permutation(18)]
    totals = matrix @ random.choice([0, 0, 1, 5], 18)
    expected = []
    for objective in np.eye(18):
        lower, upper = (linprog(sign * objective, A_eq=matrix, b_eq=totals, bounds=(0, 1000)).fun for sign in (1, -1))
        expected.append(bool(-upper - lower < 1e-6))
    assert determinacy.find_determined(sparse.csc_array(matrix, dtype=float), totals * scale).tolist() == expected


@pytest.mark.parametrize("totals", [[2, 3], [-1, -1]])
def test_equations_without_a_solution_are_an_error(totals):
    with pytest.raises(VerificationError, match="no values for the nulls"):
        determinacy.find_determined(sparse.csc_array(np.ones((2, 2))), np.array(totals))


def test_a_positive_solution_needs_no_linear_program(monkeypatch):
    monkeypatch.setattr(determinacy, "_find_zero_entries", lambda *_: pytest.fail("a linear program was solved"))
    margins = sparse.csc_array(np.vstack([np.kron(np.eye(30), np.ones(20)), np.kron(np.ones(30), np.eye(20))]))
    counts = np.random.default_rng(0).lognormal(1, 2, 600).astype(np.int64) + 1
    assert not determinacy.find_determined(margins, margins @ counts).any()


@pytest.mark.parametrize("seed", range(8))
def test_nulls_of_millions_beside_small_ones_need_no_linear_program(monkeypatch, seed):
    monkeypatch.setattr(determinacy, "_find_zero_entries", lambda *_: pytest.fail("a linear program was solved"))
    generator = np.random.default_rng(seed)
    margins = np.vstack([np.kron(np.eye(60), np.ones(60)), np.kron(np.ones(60), np.eye(60))])
    margins = margins[:, generator.random(3600) < 0.05]
    counts = generator.lognormal(1, 6, margins.shape[1]).clip(1, 1e8).astype(np.int64)
    expected = np.abs(null_space(margins)).max(axis=1) < 1e-9
    assert (determinacy.find_determined(sparse.csc_array(margins), margins @ counts) == expected).all()
