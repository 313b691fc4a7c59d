"""What a reader can derive from published cells, by linear programming. Masks are bool [..., atom]."""

import numpy as np
from scipy.optimize import Bounds, LinearConstraint, milp

_TOLERANCE = 1e-6
_INFEASIBLE = 2


def partition_atoms(masks):
    """Group the atoms that `masks` cannot distinguish. Return one atom of each class, and the class of each atom."""
    _, representatives, classes = np.unique(
        np.packbits(masks, axis=0).T, axis=0, return_index=True, return_inverse=True
    )
    return representatives, classes


def _minimize(objective, constraints, bounds=None, is_integer=False):
    """Return a minimizer, or None if the constraints are infeasible. Variables are non-negative by default."""
    result = milp(objective, constraints=constraints, bounds=bounds, integrality=int(is_integer))
    if result.status == _INFEASIBLE:
        return None
    assert result.success, result.message
    return result.x


class CountSystem:
    """All non-negative atom counts for which each cell of `masks` lies between `lower` and `upper`.

    `target_masks` are the further sets of atoms that will be queried.
    """

    def __init__(self, masks, lower, upper, target_masks):
        self._representatives, self._classes = partition_atoms(np.vstack([masks, target_masks]))
        self._constraint = LinearConstraint(masks[:, self._representatives].astype(float), lower, upper)
        self._solution = _minimize(np.zeros(len(self._representatives)), self._constraint, is_integer=True)
        self._witnesses = [self._solution]

    @property
    def is_feasible(self):
        return self._solution is not None

    def find_determined_count(self, target_masks, candidates):
        """Return (mask, count) for a target whose only possible integer count is in `candidates`, or None."""
        rows = target_masks[:, self._representatives].astype(float)
        counts = np.rint(rows @ self._solution)
        for index in np.flatnonzero(np.isin(counts, candidates)):
            if not self._can_differ(rows[index], counts[index]):
                return target_masks[index], int(counts[index])
        return None

    def find_small_maximum(self, threshold, is_integer=False):
        """Return (mask, maximum) for a class of atoms whose count can be above 0 but not `threshold`, or None."""
        size, matrix = len(self._representatives), self._constraint.A
        is_open = matrix.any(axis=0) & ~matrix[self._constraint.ub == 0].any(axis=0)
        while (is_open := is_open & (np.max(self._witnesses, axis=0) < threshold - _TOLERANCE)).any():
            index = int(is_open.argmax())
            # The other open classes are rewarded too, so that one solution is a witness for several.
            bounds = Bounds(threshold * (np.arange(size) == index))
            if (witness := _minimize(-is_open.astype(float), self._constraint, bounds, is_integer)) is not None:
                self._witnesses.append(witness)
            elif (maximum := _minimize(-np.eye(size)[index], self._constraint, None, is_integer)[index]) > _TOLERANCE:
                return self._classes == index, maximum
            is_open[index] = False
        return None

    def _can_differ(self, row, count):
        if (np.abs(np.array(self._witnesses) @ row - count) >= 1 - _TOLERANCE).any():
            return True
        for lower, upper in ((count + 1, np.inf), (-np.inf, count - 1)):
            witness = _minimize(np.zeros(len(row)), [self._constraint, LinearConstraint(row, lower, upper)])
            if witness is not None:
                self._witnesses.append(witness)
                return True
        return False


def list_intersections(masks):
    """Return the distinct masks, their pairwise intersections, and the classes of atoms that they cannot split."""
    representatives, classes = partition_atoms(masks)
    rows = np.unique(np.packbits(masks[:, representatives], axis=1), axis=0)
    first, second = np.triu_indices(len(rows))
    packed = np.vstack([rows[first] & rows[second], np.packbits(np.eye(len(representatives), dtype=bool), axis=1)])
    distinct = np.unique(packed.view(f"V{packed.shape[1]}")).view(np.uint8).reshape(-1, packed.shape[1])
    return np.unpackbits(distinct, axis=1, count=len(representatives)).astype(bool)[:, classes]


def find_bounded_amount(masks, is_published, person_atoms, amounts, percent):
    """Return persons (reader, target) such that the reader bounds the target's amount to within `percent`, or None.

    The sums of `masks[is_published]` are exact, and amounts are non-negative. A reader knows their own amount, and
    which cells have no other contributor.
    """
    representatives, classes = partition_atoms(masks)
    matrix, person_classes = masks[:, representatives].astype(float), classes[person_atoms]
    class_count = len(representatives)
    true_sums = np.bincount(person_classes, amounts, class_count)
    is_singleton = matrix @ np.bincount(person_classes, minlength=class_count) == 1
    ranked = {}
    for person in np.argsort(-amounts, kind="stable"):
        ranked.setdefault(person_classes[person], []).append(person)
    witnesses = np.zeros((1, class_count))  # changes to `true_sums` that preserve every published sum

    for target_class, (target, *others) in ranked.items():
        readers = [persons[0] for index, persons in ranked.items() if index != target_class] + others[:1]
        for reader in readers:
            reader_class = person_classes[reader]
            required_sums = np.zeros(class_count)
            required_sums[reader_class] += amounts[reader]
            required_sums[target_class] += max(amounts[target] * (1 + percent / 100) - 1, 0.5)
            min_changes = required_sums - true_sums
            known_rows = matrix[is_singleton & (matrix[:, reader_class] > 0)]
            is_consistent = (np.abs(witnesses @ known_rows.T) < _TOLERANCE).all(axis=1)
            if (is_consistent & (witnesses >= min_changes - _TOLERANCE).all(axis=1)).any():
                continue
            change = _find_smallest_change(np.vstack([matrix[is_published], known_rows]), min_changes)
            if change is None:
                return int(reader), int(target)
            witnesses = np.vstack([witnesses, change])
    return None


def _find_smallest_change(fixed_rows, min_changes):
    """Return x >= `min_changes` with `fixed_rows` @ x = 0, or None. A small L1 norm makes it serve more readers."""
    size = len(min_changes)
    bounds = Bounds(
        np.concatenate([np.maximum(min_changes, 0), np.zeros(size)]),
        np.concatenate([np.full(size, np.inf), np.maximum(-min_changes, 0)]),
    )
    solution = _minimize(np.ones(2 * size), LinearConstraint(np.hstack([fixed_rows, -fixed_rows]), 0, 0), bounds)
    return None if solution is None else solution[:size] - solution[size:]
