"""The accountant composes costs within an area, and in parallel across areas."""

from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline.privacy.accountant import Accountant, BudgetExceededError
from pipeline.privacy.guarantee import Guarantee
from pipeline.privacy.mechanisms import Sensitivity

COUNT_SENSITIVITY = Sensitivity(l1=2, l2_squared=2)
LEAF_COUNT = 5
scopes = st.none() | st.lists(st.booleans(), min_size=LEAF_COUNT, max_size=LEAF_COUNT).map(np.array)


@given(st.lists(st.tuples(st.integers(1, 4), scopes), max_size=10))
def test_a_charge_is_rejected_exactly_when_some_leaf_would_exceed_the_budget(charges):
    accountant, spent_by_leaf = Accountant(Guarantee(Fraction(1), Fraction(0)), LEAF_COUNT), np.zeros(LEAF_COUNT, int)
    for tenths, scope in charges:
        expected = spent_by_leaf + tenths * (True if scope is None else scope)
        if expected.max() > 10:
            with pytest.raises(BudgetExceededError):
                accountant.create_mechanism(COUNT_SENSITIVITY, Fraction(tenths, 10), scope)
        else:
            mechanism = accountant.create_mechanism(COUNT_SENSITIVITY, Fraction(tenths, 10), scope)
            assert mechanism.variance == Fraction(10, tenths)
            spent_by_leaf = expected
        assert accountant.spent == Fraction(int(spent_by_leaf.max()), 10)


def test_pure_differential_privacy_adds_epsilons_and_uses_laplace_noise():
    accountant = Accountant(Guarantee.from_pure_epsilon(Fraction(3)), leaf_count=1)
    assert [accountant.create_mechanism(COUNT_SENSITIVITY, Fraction(epsilon)).scale for epsilon in (1, 2)] == [2, 1]
    with pytest.raises(BudgetExceededError):
        accountant.create_mechanism(COUNT_SENSITIVITY, Fraction(1, 1000))


@pytest.mark.parametrize("cost", [0, -1])
def test_a_non_positive_cost_is_rejected(cost):
    with pytest.raises(ValueError, match="cost must be positive"):
        Accountant(Guarantee(Fraction(1), Fraction(0)), leaf_count=1).create_mechanism(
            COUNT_SENSITIVITY, Fraction(cost)
        )


def test_a_scope_that_was_modified_in_place_is_charged_with_its_new_value():
    accountant, scope = Accountant(Guarantee(Fraction(2), Fraction(0)), leaf_count=2), np.array([False, True])
    accountant.create_mechanism(COUNT_SENSITIVITY, Fraction(1), ~scope)
    accountant.create_mechanism(COUNT_SENSITIVITY, Fraction(1, 2), scope)
    scope[0] = True
    accountant.create_mechanism(COUNT_SENSITIVITY, Fraction(1, 2), scope)
    assert accountant.spent == Fraction(3, 2)
