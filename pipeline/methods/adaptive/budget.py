"""The mechanisms of a table of adaptive detail.

A unit is in at most s = `GroupList.max_memberships` groups, and in one area and one cell of each. So each stage at each
level is s histograms at once, and has s times their `l1` and `l2_squared`, with the same `l_infinity`.

The first stage selects which histogram the second measures. Every choice has that sensitivity and the same noise, so
the same pair of distributions dominates it. zCDP and the privacy loss distribution both compose adaptively.
"""

import math
from dataclasses import replace
from fractions import Fraction
from itertools import chain
from typing import NamedTuple

from pipeline.errors import InputError, prefix_errors
from pipeline.estimation.adaptive.problem import MARGIN_DEVIATIONS
from pipeline.methods.adaptive.table import AdaptiveTable
from pipeline.model.universe import Universe
from pipeline.privacy.accountant import Accountant
from pipeline.privacy.guarantee import round_up
from pipeline.privacy.mechanisms import Mechanism, Sensitivity

_RHO_DIGITS = 6


class LevelMechanisms(NamedTuple):
    """The mechanisms of one level's two stages. A table without details has no first stage."""

    sizes: Mechanism | None
    cells: Mechanism

    @property
    def cost(self) -> Fraction:
        """The rho of both stages."""
        return self.cells.cost + (self.sizes.cost if self.sizes else 0)

    @property
    def size_variance(self) -> float:
        """The variance of the first stage; infinite if there is none."""
        return float(self.sizes.variance) if self.sizes else math.inf


def compute_sensitivity(table: AdaptiveTable, *, is_total: bool) -> Sensitivity:
    """Return the sensitivity of one stage at one level.

    A group's households are counted as its householders, which is a count of persons. Only their cells depend on the
    other members, so that one changed record can change two households.
    """
    stability = Universe(table.settings.unit, ()).stability
    counts = Sensitivity.from_counts(stability._replace(unit_count=1, units_per_cell=1) if is_total else stability)
    factor = table.groups.max_memberships
    return replace(counts, l1=factor * counts.l1, l2_squared=factor * counts.l2_squared)


def compute_level_rhos(table: AdaptiveTable, step_rho: Fraction) -> list[Fraction]:
    """Return the rho of each level, for both stages together."""
    rhos, settings = [], table.settings
    for level in table.levels:
        budget = settings.get_budget(level.name)
        if budget.margin is None:
            rhos.append(budget.rho or step_rho * (budget.share or 0))
            continue
        # An integer error is within the margin m where a continuous one is within m + 1/2.
        variance = ((budget.margin + Fraction(1, 2)) / Fraction(str(MARGIN_DEVIATIONS))) ** 2
        cells_rho = compute_sensitivity(table, is_total=not settings.details).l2_squared / (2 * variance)
        rhos.append(Fraction(round_up(cells_rho / (1 - _get_selection_share(table)), _RHO_DIGITS)))
    return rhos


def create_mechanisms(tables: list[AdaptiveTable], accountant: Accountant) -> list[list[LevelMechanisms]]:
    """Charge `accountant` for each level of each of `tables`, in every leaf."""
    table_rhos = []
    for table in tables:
        with prefix_errors(f"adaptive.tables.{table.name}: groups"):
            table.groups.max_memberships  # noqa: B018 (raises the error of a list that is too complex)
        table_rhos.append(compute_level_rhos(table, accountant.budget))
    if (total := sum(chain(*table_rhos), Fraction(0))) >= (available := accountant.budget - accountant.spent):
        raise InputError(
            f"adaptive: its tables need rho = {round_up(total, 4)} of the {round_up(available, 4)} that is available, "
            "which leaves nothing for the other tables. Raise the step's budget, or lower theirs"
        )
    result: list[list[LevelMechanisms]] = []
    for table, rhos in zip(tables, table_rhos, strict=True):
        result.append([])
        for level, rho in zip(table.levels, rhos, strict=True):
            with prefix_errors(f"adaptive.tables.{table.name}: levels.{level.name}"):
                sizes, sizes_rho = None, rho * _get_selection_share(table)
                if sizes_rho:
                    sizes = accountant.create_mechanism(compute_sensitivity(table, is_total=True), sizes_rho)
                cells = accountant.create_mechanism(compute_sensitivity(table, is_total=not sizes), rho - sizes_rho)
            result[-1].append(LevelMechanisms(sizes, cells))
    return result


def _get_selection_share(table: AdaptiveTable) -> Fraction:
    return table.settings.selection_share if table.settings.details else Fraction(0)
