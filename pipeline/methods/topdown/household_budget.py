"""TopDown's designs of persons and of households, and the mechanisms of households."""

from dataclasses import dataclass
from fractions import Fraction
from functools import cache
from typing import Any, NamedTuple, Self

from pipeline.config.sections import TableSection
from pipeline.errors import InputError, prefix_errors
from pipeline.methods.topdown.budget import Budget, add_inserted_levels
from pipeline.methods.topdown.planner.assumptions import get_assumed_population
from pipeline.methods.topdown.planner.split import Planner
from pipeline.methods.topdown.settings import HouseholdSettings, PlanSettings, TopDownSettings
from pipeline.methods.topdown.spine import Spine
from pipeline.model import HOUSEHOLDS, Design, Query
from pipeline.model.projection import create_household_design, create_person_design
from pipeline.privacy.accountant import Accountant
from pipeline.privacy.household_sensitivity import compute_household_sensitivity
from pipeline.privacy.mechanisms import Sensitivity

MEMBER_COUNTS = "estimated members"  # the size hint of households, which exists only once persons are estimated
_ASSUMED_HOUSEHOLD_SIZE = Fraction(5, 2)


class Spines(NamedTuple):
    """The design of each universe on the declared and the measured spine. `households` needs a table of them."""

    persons: Spine
    households: Spine | None
    entire: Design

    @classmethod
    def from_design(cls, design: Design) -> Self:
        """Split `design`, or raise `InputError` for a table that neither universe can count."""
        persons = create_person_design(design)
        if HOUSEHOLDS not in design.universes:
            return cls(Spine.from_design(persons), None, design)
        households = create_household_design(design)
        geography = households.sections.geography.model_copy(update={"size_hint": MEMBER_COUNTS})
        households = Design(households.sections.model_copy(update={"geography": geography}), design.hierarchy, {})
        return cls(Spine.from_design(_add_total(persons)), Spine.from_design(households), design)


@dataclass(frozen=True, eq=False)
class HouseholdBudget:
    """The mechanisms of households, which cost one person `share` of the rho for counts.

    Attributes:
        settings: The settings of the step, with the estimator, levels and plan of households.
    """

    spine: Spine
    share: Fraction
    settings: TopDownSettings
    budget: Budget

    @classmethod
    def from_settings(cls, spines: Spines, settings: TopDownSettings, accountant: Accountant) -> Self | None:
        """Charge `accountant`, whose leaves are those of the measured spine. Return None without household tables."""
        if not (spine := spines.households):
            if settings.households:
                raise InputError('households: no table has unit = "households". Add one, or drop this')
            return None
        section, design = settings.households or HouseholdSettings(), spine.measured
        cost = settings.counts_rho * section.share
        plan = select_plan(settings.plan, design, spines.persons.measured)
        population = get_assumed_population(design, settings.plan)
        plan = plan.model_copy(update={"people": max(round(population / _ASSUMED_HOUSEHOLD_SIZE), 1), "caps": {}})
        own = TopDownSettings(rho=cost, estimator=section.estimator, publish_measurements=settings.publish_measurements)
        own = own.model_copy(update={"levels": section.levels, "plan": plan})

        @cache
        def get_sensitivity(query: Query) -> Sensitivity:
            entire = spines.entire
            if settings.household_sensitivity == "uniform":
                return Sensitivity.from_counts(entire.universes[HOUSEHOLDS].stability)
            return compute_household_sensitivity(entire, entire.schema.parse_query(query.name))

        with prefix_errors("households"):
            if section.levels:
                levels = add_inserted_levels(spine, section.levels)
            else:
                levels = Planner(design, own, get_sensitivity).plan_levels(cost)
            budget = Budget(design, get_sensitivity, cost, levels, accountant, on_demand=own.is_sparse)
        return cls(spine, section.share, own, budget)

    def to_settings(self) -> dict[str, Any]:
        """Return the `households` config table that reproduces this budget."""
        return {"share": str(self.share), "estimator": self.settings.estimator, "levels": self.budget.to_settings()}


def select_plan(plan: PlanSettings, design: Design, other: Design) -> PlanSettings:
    """Return `plan` for `design`, without the entries that name a table or an attribute of the `other` universe."""
    tables = other.sections.tables.keys() - design.sections.tables.keys()
    update = {
        "priorities": {name: value for name, value in plan.priorities.items() if name not in tables},
        "targets": [target for target in plan.targets if target.table not in tables],
        "shares": {name: value for name, value in plan.shares.items() if name not in other.sections.attributes},
    }
    return plan.model_copy(update=update)


def _add_total(persons: Design) -> Design:
    """Return `persons` with a total at every level, so that the planner measures what households are fitted to."""
    if any(table.query.size == 1 and persons.hierarchy.finest in table.levels for table in persons.tables):
        return persons
    tables = {**persons.sections.tables, "(all persons)": TableSection(query="total")}
    return Design(persons.sections.model_copy(update={"tables": tables}), persons.hierarchy, persons.unit_counts)
