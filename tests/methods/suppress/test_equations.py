"""The equations of the search against the sums of the base cells."""

import numpy as np
import pytest

from pipeline.methods.suppress.equations import build_equations
from pipeline.release.inputs import ReleaseInputs
from pipeline.steps.cell_system import CellSystem
from tests.hypercubes import create_config


@pytest.mark.parametrize("subtotals", [["band"], ["band", "half"], ["band", "half", "working"]])
def test_equations_describe_subtotals_that_repeat_a_category(tmp_path, subtotals):
    tables = {"t": {"query": "age * sex", "subtotals": subtotals, "levels": ["nation", "region"]}}
    inputs = ReleaseInputs.from_config(create_config(tmp_path, tables, [{"method": "suppress"}]), None)
    system = CellSystem(inputs.design, inputs.read_dataset(None).persons)
    base_count = len(system.add_unpublished_cells(np.arange(len(system.base_counts))))
    equations = build_equations(system)
    matrix = equations.matrix.toarray()
    memberships = np.zeros((matrix.shape[1], base_count))
    memberships[equations.variable_of_cell] = system.create_membership_matrix().toarray().T
    assert not (matrix @ memberships).any()
    assert matrix.shape[1] - np.linalg.matrix_rank(matrix) == base_count
