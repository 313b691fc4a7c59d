"""Rounding of real vectors in the null space of an integer matrix."""

import numpy as np
from scipy.linalg import null_space

from pipeline.methods.suppress.lattice import LatticeRounder


def test_corrections_are_small_for_the_margins_of_six_attributes():
    random = np.random.default_rng(0)
    matrix = np.vstack([np.eye(10, dtype=np.int64)[:, random.integers(10, size=130)] for _ in range(6)])
    basis, scales = null_space(matrix[:, 10:]), np.repeat([0.0, 1.0], [10, 120])
    vectors = np.pad(random.normal(0, 1000, (20, basis.shape[1])) @ basis.T, ((0, 0), (10, 0)))
    rounded = LatticeRounder(matrix, scales).round_vectors(vectors)
    assert not (rounded @ matrix.T).any()
    assert not rounded[:, :10].any()
    assert np.abs(rounded - vectors).max() < 20


def test_a_matrix_without_a_unit_pivot_is_solved():
    rounded = LatticeRounder(np.array([[3, 5]]), np.ones(2)).round_vectors(np.array([[51.0, -30.6]]))
    assert rounded.tolist() == [[50, -30]]


def test_a_vector_without_an_integer_correction_becomes_zero():
    rounder = LatticeRounder(np.array([[1, 2, 2]]), np.array([0.0, 1.0, 1.0]))
    assert rounder.round_vectors(np.array([[1, -0.25, -0.25], [2, -1, 0]])).tolist() == [[0, 0, 0], [2, -1, 0]]
