"""Charges every mechanism of a release against its guarantee, in exact fractions, before any noise is drawn."""

from dataclasses import replace
from fractions import Fraction

import numpy as np

from geography.arrays import Bools, Ints
from pipeline.errors import InputError
from pipeline.privacy.distributions import MAX_STANDARD_DEVIATION
from pipeline.privacy.guarantee import Guarantee, round_up
from pipeline.privacy.loss_distribution import LeafPath, compute_pld_epsilon
from pipeline.privacy.mechanisms import DiscreteGaussian, DiscreteLaplace, Mechanism, Sensitivity

HOUSEHOLD_SIZES = (1, 2, 3, 4, 6, 10, 20)
_ZERO = Fraction(0)


class BudgetExceededError(RuntimeError):
    """A method requested more than its guarantee allows. This is a defect of the method, not of the config."""


class Accountant:
    """Tracks the privacy loss of a person in each of `leaf_count` finest areas.

    Costs add up within an area, by sequential composition: rho under zCDP (Bun and Steinke, 2016, "Concentrated
    Differential Privacy: Simplifications, Extensions, and Lower Bounds"), or epsilon under pure DP. Mechanisms on
    disjoint areas compose in parallel. A person who moves from area a to area b uses at most half of the sensitivity
    (`l1` or `l2_squared`) in each, and so loses at most `(spent[a] + spent[b]) / 2 <= max(spent)`.

    Attributes:
        guarantee: The guarantee that the mechanisms must stay within.
        budget: The upper bound on `spent`: the guarantee's epsilon under pure DP, otherwise its rho.
    """

    def __init__(self, guarantee: Guarantee, leaf_count: int) -> None:
        self.guarantee = guarantee
        self.budget = guarantee.pure_epsilon or guarantee.rho
        # Leaves with the same mechanisms share one class, so that millions of leaves need only a few fractions.
        self._class_of_leaf = np.zeros(leaf_count, np.int32)
        self._groups: list[list[Mechanism]] = [[]]  # consecutive mechanisms with one scope
        self._path_by_class: list[LeafPath] = [(0,)]
        self._spent_by_class = [Fraction(0)]
        self._scope = np.ones(leaf_count, bool)
        self._is_class_in_scope = [True]

    @property
    def spent(self) -> Fraction:
        """The largest total cost charged to any leaf so far, in the unit of `budget`."""
        return max(self._spent_by_class)

    def create_mechanism(self, sensitivity: Sensitivity, cost: Fraction, scope: Bools | None = None) -> Mechanism:
        """Charge `cost` and return a mechanism: discrete Laplace under pure DP, otherwise discrete Gaussian.

        The charge covers one noisy measurement of each cell in `scope`. Nothing is charged if an error is raised.

        Args:
            sensitivity: The sensitivity of the query that the mechanism will measure.
            cost: The privacy loss, in the unit of `budget`. It must be positive.
            scope: A mask of shape [leaf] of the areas to charge; by default, all.

        Raises:
            BudgetExceededError: If the total cost of a leaf would exceed `budget`.
            InputError: If the standard deviation would exceed `MAX_STANDARD_DEVIATION`.
        """
        if cost <= 0:
            raise ValueError(f"cost must be positive, not {cost}")
        mechanism = (DiscreteLaplace if self.guarantee.pure_epsilon else DiscreteGaussian)(sensitivity, cost)
        if mechanism.variance > MAX_STANDARD_DEVIATION**2:
            raise InputError(
                f"the noise would have a standard deviation above {MAX_STANDARD_DEVIATION:,} units, the limit. "
                "Raise the budget, or drop the query"
            )
        scope = np.ones(len(self._scope), bool) if scope is None else scope
        if not np.array_equal(scope, self._scope):
            self._split_classes(scope)
        pairs = zip(self._spent_by_class, self._is_class_in_scope, strict=True)
        spent_by_class = [spent + cost if is_in_scope else spent for spent, is_in_scope in pairs]
        if (total := max(spent_by_class)) > self.budget:
            raise BudgetExceededError(f"a cost of {cost} brings the total to {total}, above {self.budget}")
        self._spent_by_class = spent_by_class
        self._groups[-1].append(mechanism)
        return mechanism

    def reorder_leaves(self, new_indices: Ints) -> None:
        """Move leaf `i` to the index `new_indices[i]`, for later scopes that list the same leaves in another order."""
        old_indices = np.argsort(new_indices)
        self._class_of_leaf, self._scope = self._class_of_leaf[old_indices], self._scope[old_indices]

    def compute_tight_guarantee(self) -> Guarantee:
        """Return `guarantee` with the epsilon of the mechanisms created so far, if that is proven and is smaller."""
        if self.guarantee.pure_epsilon:
            return self.guarantee
        groups, paths = tuple(map(tuple, self._groups)), tuple(self._path_by_class)
        if (bound := compute_pld_epsilon(groups, paths, self.guarantee.delta)) is None:
            return self.guarantee
        epsilon = Fraction(round_up(Fraction(bound), 9))
        return replace(self.guarantee, pld_epsilon=epsilon) if epsilon < self.guarantee.epsilon else self.guarantee

    def compute_household_cost(self, member_count: int) -> Fraction:
        """Return the loss, in the unit of `budget`, if all records of a household of up to `member_count` change.

        They leave one leaf together and enter another, so the bound for a person's two leaves applies.
        """
        is_pure = bool(self.guarantee.pure_epsilon)

        def compute_cost(mechanism: Mechanism) -> Fraction:
            return mechanism.cost * mechanism.sensitivity.get_household_cost_ratio(member_count, is_pure=is_pure)

        group_costs = [sum(map(compute_cost, group), _ZERO) for group in self._groups]
        return max(sum((group_costs[index] for index in path), _ZERO) for path in self._path_by_class)

    def add_household_costs(self, guarantee: Guarantee) -> Guarantee:
        """Return `guarantee` with the cost of a household of each of `HOUSEHOLD_SIZES`.

        Any rho of `guarantee` beyond this accountant's is that of a linked release, and grows with the squared size.
        """
        linked_rho = guarantee.rho - self.guarantee.rho
        costs = ((size, self.compute_household_cost(size) + linked_rho * size**2) for size in HOUSEHOLD_SIZES)
        return replace(guarantee, household_costs=tuple(costs))

    def _split_classes(self, scope: Bools) -> None:
        """Split each class by membership of `scope`, and start a group of mechanisms for the classes within it."""
        keys = 2 * self._class_of_leaf + scope
        is_present = np.bincount(keys) > 0
        classes = [divmod(key, 2) for key in np.flatnonzero(is_present).tolist()]
        self._class_of_leaf, self._scope = (np.cumsum(is_present, dtype=np.int32) - 1)[keys], scope.copy()
        self._spent_by_class = [self._spent_by_class[parent] for parent, _ in classes]
        self._is_class_in_scope = [bool(is_in_scope) for _, is_in_scope in classes]
        self._path_by_class = [
            (*self._path_by_class[parent], len(self._groups)) if is_in_scope else self._path_by_class[parent]
            for parent, is_in_scope in classes
        ]
        self._groups.append([])
