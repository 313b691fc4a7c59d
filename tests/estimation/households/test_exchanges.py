"""The queries that an exchange of free attributes can change."""

from types import SimpleNamespace

import numpy as np
import pytest

from pipeline.estimation.households.exchanges import find_free_queries

AGE, TENURE, SIZE = np.indices((2, 3, 4)).reshape(3, -1)
AXES = np.array([[12, 2], [4, 3], [1, 4]])
# The last query shows tenure for one size only. The last row is that of no cell.
SLOTS = np.vstack([np.column_stack([1 + 0 * AGE, 2 + AGE, 4 + SIZE, 8 + TENURE, (11 + TENURE) * (SIZE == 3)]), [0] * 5])


@pytest.mark.parametrize(("attributes", "expected"), [([], []), ([0], [1]), ([1], [3, 4]), ([0, 2], [1, 2, 4])])
def test_a_query_is_free_if_it_depends_on_a_free_attribute_in_any_cell(attributes, expected):
    rules = SimpleNamespace(household_axes=AXES, free_attributes=np.array(attributes, int))
    assert find_free_queries(rules, SLOTS).tolist() == expected
