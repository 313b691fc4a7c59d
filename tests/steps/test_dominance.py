"""The search for witnesses of sums, against one linear program for each target and attacker."""

from itertools import permutations

import numpy as np
from scipy import optimize, sparse

from pipeline.steps.dominance import CellSums, Contributions, has_bounded_contribution


def is_any_pair_disclosive(matrix, cells, values):
    totals = np.bincount(cells, values, matrix.shape[1])
    for target, attacker in permutations(range(len(cells)), 2):
        lower = np.bincount(cells[[attacker]], values[[attacker]], len(totals))
        constraint = optimize.LinearConstraint(matrix, matrix @ totals, matrix @ totals)
        result = optimize.milp(-np.eye(len(totals))[cells[target]], bounds=(lower, np.inf), constraints=constraint)
        if -result.fun - lower[cells[target]] < 1.1 * values[target]:
            return True
    return False


def test_the_audit_agrees_with_the_definition():
    generator, results = np.random.default_rng(0), []
    for _ in range(12):
        matrix = sparse.csr_array(np.vstack([generator.integers(2, size=(generator.integers(1, 3), 7)), np.ones(7)]))
        cells, values = generator.integers(7, size=6), generator.lognormal(8, 0.5, 6).round()
        sums = CellSums.from_contributions(Contributions(values, np.ones(6, np.int64)), cells, 7)
        results.append(is_any_pair_disclosive(matrix, cells, values))
        assert has_bounded_contribution(matrix, sums) == results[-1]
    assert set(results) == {False, True}
