"""Confidence limits for one coefficient of a set of linear moment inequalities, by calibrated projection.

Each inequality is relaxed by a *slack*, in standard errors. The slack that covers the extreme of one coefficient is
simulated at that extreme, after Kaido, Molinari and Stoye (2019). A slack for all inequalities and coefficients at once
would cover far more often than it states.
"""

import numpy as np
from scipy import sparse
from scipy.optimize import OptimizeResult, linprog, nnls
from scipy.stats import qmc

from geography.arrays import Floats

_DRAW_COUNT = 256
_SELECTION_MARGIN = 3  # in standard errors; an inequality that is closer than this to binding is taken to bind
_ESTIMATION_MARGIN = 5  # the same for the estimate, where dropping one for its error would give an inward bias
_MAX_MARGIN = 6  # in standard errors; an inequality that is further from binding is not simulated
_EQUALITY_WEIGHT = 1e6  # of the constraints of a least squares problem, against its objective
_INFEASIBLE, _UNBOUNDED = 2, 3


class MeanInequalities:
    """Each cell's mean lies between the linear model's values at the two ends of the cell's interval.

    Args:
        cells: The exact columns of each cell, followed by the lower and upper end of its interval.
        means: The mean response in each cell.
        covariance: That of `means`.
        sign: That of the last coefficient, which multiplies the amount.

    Attributes:
        least_slack: The least slack at which some coefficients satisfy all inequalities.
    """

    def __init__(self, cells: Floats, means: Floats, covariance: Floats, sign: int) -> None:
        self._sign, errors = sign, np.sqrt(np.diag(covariance))
        least, greatest = cells[:, -2:].T[::sign]
        sides = [np.column_stack([cells[:, :-2], least, means]), -np.column_stack([cells[:, :-2], greatest, means])]
        rows = np.vstack(sides) / np.tile(errors, 2)[:, None]
        is_finite = np.isfinite(rows).all(axis=1)
        # The unknowns are the coefficients times `_scales`, and then the slack: `_matrix @ x <= _upper`.
        matrix = np.column_stack([rows[is_finite, :-1], -np.ones(is_finite.sum())])
        self._scales = np.where(matrix.any(axis=0), np.abs(matrix).max(axis=0, initial=0), 1)
        self._matrix, self._upper = matrix / self._scales, rows[is_finite, -1]
        self._bounds = np.tile([-np.inf, np.inf], (len(self._scales), 1))
        self._bounds[-1, 0] = self._bounds[-2, int(sign < 0)] = 0
        normals = qmc.MultivariateNormalQMC(np.zeros(len(means)), covariance / np.outer(errors, errors), rng=0)
        draws = normals.random(_DRAW_COUNT)
        self._draws = np.hstack([draws, -draws])[:, is_finite]
        self.least_slack = float(self._minimise_unknown(-1, 1, np.inf).fun)

    def project_set(self, index: int, direction: int, confidence: float, min_slack: float) -> Floats:
        """Return an estimate of the minimum of `direction` times coefficient `index`, and its lower confidence limit.

        Both are infinite if the program is infeasible, and minus infinity if it is unbounded.
        """
        # At the least slack, two adjacent bands can force the extreme far from the true one.
        extreme = self._minimise_unknown(index, direction, self.least_slack + 1)
        if extreme.status == _UNBOUNDED:
            return np.full(2, -np.inf)
        slack = np.quantile(self._simulate_slacks(extreme.x, index), confidence)
        if not (limit := self._minimise_unknown(index, direction, max(slack, min_slack))).success:
            return np.full(2, np.inf)
        minima = (self._estimate_minimum(extreme.x, index, direction), limit.fun)
        return np.array([minimum / self._scales[index] for minimum in minima])

    def _estimate_minimum(self, point: Floats, index: int, direction: int) -> float:
        """Return the bound of least variance that follows from the inequalities that bind near `point`.

        It is a non-negative combination of them, which is linear in the means, and so unbiased. The optimum of the
        program itself selects the inequalities by their errors, and has a bias of the order of its standard error.
        """
        matrix, point = self._matrix[:, :-1], point[:-1]
        margins = self._upper - matrix @ point
        is_binding = margins < _ESTIMATION_MARGIN
        rows, margins, deviations = matrix[is_binding], margins[is_binding], np.ones(is_binding.sum())
        if abs(point[-1]) < 1e-9:  # the constraint on the sign binds, and has no error
            rows = np.vstack([rows, -self._sign * np.eye(len(point))[-1]])
            margins, deviations = np.append(margins, 0), np.append(deviations, 0)
        target = np.append(-_EQUALITY_WEIGHT * direction * np.eye(len(point))[index], np.zeros(len(rows)))
        multipliers = nnls(np.vstack([_EQUALITY_WEIGHT * rows.T, np.diag(deviations)]), target)[0]
        return float(direction * point[index] - multipliers @ margins)

    def _minimise_unknown(self, index: int, direction: int, max_slack: float) -> OptimizeResult:
        bounds = self._bounds.copy()
        bounds[-1, 1] = max_slack
        return _solve_program(direction * np.eye(len(bounds))[index], self._matrix, self._upper, bounds)

    def _simulate_slacks(self, point: Floats, index: int) -> Floats:
        """Return the least slack of each draw of the means around `point`, with coefficient `index` fixed there."""
        point = np.append(point[:-1], 0)
        margins = np.maximum(self._upper - self._matrix @ point - _SELECTION_MARGIN, 0)
        is_near = margins < _MAX_MARGIN
        bounds = self._bounds - point[:, None]
        bounds[index] = 0
        # The draws are the independent blocks of one program, whose unknowns are the changes from `point`.
        matrix = sparse.kron(sparse.eye_array(_DRAW_COUNT), sparse.csr_array(self._matrix[is_near]), format="csr")
        cost, upper = np.tile(np.eye(len(point))[-1], _DRAW_COUNT), (margins + self._draws)[:, is_near].reshape(-1)
        changes: Floats = _solve_program(cost, matrix, upper, np.tile(bounds, (_DRAW_COUNT, 1))).x
        return changes.reshape(_DRAW_COUNT, -1)[:, -1]


def _solve_program(cost: Floats, matrix: Floats | sparse.csr_array, upper: Floats, bounds: Floats) -> OptimizeResult:
    result = linprog(cost, matrix, upper, bounds=bounds, options={"presolve": False})
    if not result.success and result.status not in (_INFEASIBLE, _UNBOUNDED):
        raise RuntimeError(f"the linear program of the bounds stopped: {result.message}")
    return result
