"""The audit on fixed patterns of one table, towns by sector with margins, independently of the search."""

import numpy as np
import polars as pl
import pytest
from scipy import sparse
from scipy.optimize import linprog

from geography import build_hierarchy
from pipeline.config.sections import PublicSections
from pipeline.methods.suppress.contributors import Contributions
from pipeline.methods.suppress.costs import compute_costs
from pipeline.methods.suppress.pattern import choose_pattern
from pipeline.methods.suppress.problem import build_problem
from pipeline.methods.suppress.settings import SuppressSettings
from pipeline.model.design import Design
from pipeline.model.records import AREA, ATTRIBUTE, COUNT, Records
from pipeline.runtime.progress import Progress
from pipeline.runtime.workers import Resources
from pipeline.steps.audit.coverage import WitnessCoverage
from pipeline.steps.audit.violations import find_violations
from pipeline.steps.cell_system import CellSystem
from pipeline.steps.protocols import StepContext

SAFE = [100] * 9
RECTANGLE = [(0, 0), (0, 1), (1, 0), (1, 1)]
INTERIOR = [(town, sector) for town in range(3) for sector in range(3)]
TOTAL = 3


class Example:
    """Three towns by three sectors. `amounts_by_cell` replaces SAFE in some (town, sector).

    A negative amount is missing. If `holding_amount` is set, the records with that amount are one holding.
    """

    def __init__(self, amounts_by_cell, holding_amount=None, **rules):
        sections = PublicSections.from_mapping(
            {
                "geography": {"levels": ["town"]},
                "attributes": {"sector": {"values": ["0", "1", "2"]}},
                "tables": {"t": {"query": "sector", "margins": True}},
            }
        )
        self.design = Design(sections, build_hierarchy(pl.DataFrame({"town": list("abc")}), ["town"], [])[0], {})
        cells = dict.fromkeys(INTERIOR, SAFE) | amounts_by_cell
        towns, sectors, amounts = np.array([(*cell, amount) for cell in cells for amount in cells[cell]]).T
        self.records = records = Records({AREA: towns, ATTRIBUTE + "sector": sectors, COUNT: np.ones_like(towns)})
        self.settings = SuppressSettings.from_mapping(rules)
        indices = np.arange(len(towns))
        holdings = None if holding_amount is None else np.where(amounts == holding_amount, len(indices), indices)
        contributions = Contributions(indices, amounts, amounts >= 0, amounts < 0, holdings)
        self.problem = build_problem(
            self.settings, CellSystem(self.design, records), contributions if self.settings.magnitude else None
        )

    def list_violations(self, nulls, hints=()):
        """The violations in the last measure, if the cells (town, sector) in `nulls` are suppressed."""
        system = self.problem.system
        _, by_town = system.iterate_table_levels(np.arange(system.size) + 1, self.design.tables[0])
        suppressed = np.isin(np.arange(system.published_count), [by_town.to_dense()[cell] - 1 for cell in nulls])
        return list(find_violations(system, self.problem.measures[-1], suppressed, hints))

    def list_causes(self, nulls, hints=()):
        return {violation.cause for violation in self.list_violations(nulls, hints)}


SUMS = {"magnitude": "amount"}
INSIDER = {"upper bound for an insider"}


@pytest.mark.parametrize(
    ("amounts_by_cell", "rules", "nulls", "expected"),
    [
        pytest.param({(0, 0): [1]}, {}, [], {"upper bound"}, id="primary published"),
        pytest.param({(0, 0): [1]}, {}, RECTANGLE[:3], {"upper bound", "exact value"}, id="open rectangle"),
        pytest.param({(0, 0): [1]}, {}, RECTANGLE, set(), id="closed rectangle"),
        pytest.param({(0, 0): [1]}, {}, [*RECTANGLE, (2, 2)], {"exact value"}, id="isolated null"),
        pytest.param(
            {(0, 0): [1], (0, 1): [1, 1]}, {}, INTERIOR[:2] + INTERIOR[3:], {"upper bound"}, id="nulls are at least 1"
        ),
        pytest.param({(0, 0): [1], (1, 1): [1]}, {}, RECTANGLE, INSIDER, id="two singleton counts"),
        pytest.param({(0, 0): [1], (1, 1): [1]}, {}, INTERIOR, set(), id="two singleton counts, all null"),
        pytest.param(
            {(0, 0): [1, 1], (1, 1): [1]}, {}, RECTANGLE, INSIDER | {"lower bound"}, id="count cannot decrease"
        ),
        pytest.param({(0, 0): [500], (1, 1): [700]}, SUMS, RECTANGLE, INSIDER, id="two singleton sums"),
        pytest.param({(0, 0): [5000, 9, 9], (0, 1): [900, 9, 9]}, SUMS, RECTANGLE, INSIDER, id="dominated union"),
        pytest.param({(0, 0): [5000, 9, 9]}, SUMS, RECTANGLE, set(), id="dominated cell"),
        pytest.param({(0, 0): [50000, 9, 9]}, SUMS, RECTANGLE, {"upper bound", "lower bound"}, id="narrow interval"),
        pytest.param({(0, 0): [0, 0, 0]}, SUMS, [], {"upper bound"}, id="zero sum"),
        pytest.param({(0, 1): [], (0, 2): []}, {}, [], {"upper bound"}, id="uniform area"),
        pytest.param({(0, 1): [], (0, 2): []}, {}, RECTANGLE, set(), id="uniform area, empty cell null"),
        pytest.param(
            {(0, 1): [], (0, 2): []},
            {},
            [(0, 0), (0, TOTAL), (1, 0), (1, TOTAL)],
            {"upper bound"},
            id="uniform area, total null",
        ),
        pytest.param({(0, 1): [], (0, 2): []}, {"group_disclosure": False}, [], set(), id="uniform area allowed"),
    ],
)
def test_the_audit_decides_without_hints(amounts_by_cell, rules, nulls, expected):
    assert Example(amounts_by_cell, **rules).list_causes(nulls) == expected


@pytest.mark.parametrize(("extra_nulls", "expected"), [([], True), ([(2, 2)], False)])
def test_a_holding_that_is_alone_in_a_margin_knows_its_sum(extra_nulls, expected):
    """Without `extra_nulls`, cell (1, 0) can increase only with the total of town 0, which has one holding."""
    cells = {(0, 0): [500], (0, 1): [500], (0, 2): [-1], (1, 0): [777]}
    nulls = [(0, 0), (0, 1), (0, 2), (0, TOTAL), (1, 0), (1, 2), (2, 0), (2, TOTAL), *extra_nulls]
    sums = np.array([max(sum(cells.get(cell, SAFE)), 0) for cell in INTERIOR])
    inner, towns, sectors = np.eye(9), np.repeat(np.eye(3), 3, axis=1), np.tile(np.eye(3), 3)
    visible = [index for index, cell in enumerate(INTERIOR) if cell not in nulls]
    known = np.vstack([inner[visible], sectors, towns[1], inner[:2], towns[0]])
    assert (-linprog(-inner[3], A_eq=known, b_eq=known @ sums).fun < 1.1 * 777) == expected
    example = Example(cells, holding_amount=500, group_disclosure=False, **SUMS)
    violation = example.problem.base_cells[3], "upper bound for an insider"
    assert (violation in example.list_violations(nulls)) == expected


@pytest.mark.parametrize(
    ("bases", "changes"),
    [
        pytest.param([0], [2], id="changes a visible cell"),
        pytest.param([0, 1, 3, 4], [2, -2, -2, 2], id="empties a null"),
        pytest.param([0, 1, 3, 4], [5, -5, -5, 5], id="negative base cell"),
    ],
)
def test_an_invalid_hint_does_not_change_the_result(bases, changes):
    example = Example({(0, 0): [1], (0, 1): [1, 1], (0, 2): [1] * 5}, threshold=3)
    hints = [sparse.csr_array((changes, bases, [0, len(bases)]), (1, len(INTERIOR)))]
    for nulls in (RECTANGLE, RECTANGLE[:3]):
        assert example.list_causes(nulls, hints) == example.list_causes(nulls) >= {"upper bound"}


@pytest.mark.parametrize("rules", [{}, SUMS, SUMS | {"dominance": [{"n": 3, "k": 90}]}])
@pytest.mark.parametrize("seed", range(4))
def test_hints_do_not_change_the_result_on_the_search_pattern_or_on_one_with_a_null_removed(tmp_path, seed, rules):
    random = np.random.default_rng(seed)
    cells = {cell: random.lognormal(5, 1, random.choice([0, 1, 2, 9, 9])).astype(int).tolist() for cell in INTERIOR}
    example = Example(cells, **rules)
    problem, context = example.problem, StepContext(tmp_path, tmp_path, Resources(1), Progress())
    suppressed, witnesses, _ = choose_pattern(problem, compute_costs(problem, None, example.records), context)
    system, measure = problem.system, problem.measures[-1]
    assert list(find_violations(system, measure, suppressed)) == []
    for cell in random.choice(np.flatnonzero(suppressed), 3):
        reduced = suppressed & (np.arange(len(suppressed)) != cell)
        with_hints, without_hints = (
            [violation.cell for violation in find_violations(system, measure, reduced, hints)]
            for hints in (witnesses[-1], ())
        )
        assert with_hints == without_hints


@pytest.mark.parametrize("is_batched", [True, False])
@pytest.mark.parametrize(
    ("partners", "expected"), [([(1, 1)], [1]), ([(1, 1), (1, 1)], [1]), ([(1, 1), (2, 2)], None), ([(1, 2)], None)]
)
def test_an_insider_is_unmet_only_if_it_refutes_every_witness(partners, expected, is_batched):
    problem = Example({(0, 0): [1], (1, 1): [1], (2, 2): [1]}, group_disclosure=False).problem
    changes = np.zeros((len(partners), 3, 3), np.int64)
    for change, (town, sector) in zip(changes, partners, strict=True):
        change[[0, town, 0, town], [0, sector, sector, 0]] = 2, 2, -2, -2
    witnesses = sparse.csr_array(changes.reshape(-1, 9) @ problem.system.create_membership_matrix())
    coverage = WitnessCoverage(problem.measures[0])
    for batch in [witnesses] if is_batched else [witnesses[[index]] for index in range(len(partners))]:
        coverage.add_witnesses(batch)
    insiders = coverage.find_unmet_insiders(problem.base_cells[0])
    assert (None if insiders is None else (insiders // 3).tolist()) == expected
    assert coverage.find_unmet_cells()[problem.base_cells[0]] == (expected is not None)
