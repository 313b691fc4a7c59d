"""Divides TopDown's rho among sums, housing units, households and persons, under one accountant."""

from dataclasses import replace
from typing import NamedTuple

from pipeline.errors import InputError
from pipeline.methods.adaptive.component import AdaptiveTables
from pipeline.methods.topdown.budget import Budget, add_inserted_levels
from pipeline.methods.topdown.household_budget import HouseholdBudget, Spines, select_plan
from pipeline.methods.topdown.joins import Joins
from pipeline.methods.topdown.occupancy import Occupancy
from pipeline.methods.topdown.planner.split import Planner
from pipeline.methods.topdown.settings import TopDownSettings
from pipeline.methods.topdown.spine import Spine
from pipeline.methods.topdown.sums import Sums
from pipeline.model import PERSONS
from pipeline.privacy.accountant import Accountant
from pipeline.privacy.guarantee import Guarantee


class Allocation(NamedTuple):
    """Every mechanism of a TopDown release. Their costs to any one person add up to exactly the configured rho."""

    persons: Budget
    occupancy: Occupancy | None
    sums: Sums | None
    accountant: Accountant
    households: HouseholdBudget | None
    joins: Joins | None
    adaptive: AdaptiveTables | None


def calibrate_settings(spines: Spines, settings: TopDownSettings) -> TopDownSettings:
    """Return `settings` with the rho that a budget in `epsilon` allows."""
    if spines.persons.declared.linked_releases:
        return settings
    return settings.calibrate_rho(lambda trial: allocate_budget(spines, trial).accountant.compute_tight_guarantee())


def compute_guarantee(spine: Spine, settings: TopDownSettings, allocation: Allocation) -> Guarantee:
    """Return the guarantee of a release, which includes the rho of any linked release whose counts it republishes."""
    guarantee = allocation.accountant.guarantee
    if linked_releases := spine.declared.linked_releases:  # the manifest has their rho, but not their mechanisms
        return replace(guarantee, rho=guarantee.rho + sum(release.rho for release in linked_releases))
    return allocation.accountant.compute_tight_guarantee() if settings.accounting == "pld" else guarantee


def allocate_budget(spines: Spines, settings: TopDownSettings) -> Allocation:
    """Create all mechanisms of a release, from public inputs only.

    Sums, housing units and households are charged first, and persons get the remainder. The level and query weights of persons
    come from `settings.levels` or, if that is empty, from the planner.
    """
    spine = spines.persons
    if spines.households and settings.housing:
        raise InputError("housing: occupied units are the households, and need no budget of their own. Drop it")
    accountant = Accountant(settings.guarantee, len(spine.measured.hierarchy.finest))
    sums = Sums.from_settings(spine.declared, settings, accountant)
    occupancy = None if spines.households else Occupancy.from_settings(spine.declared, settings, accountant)
    joins = Joins.from_settings(spines.entire, settings, accountant)
    if spine.leaf_indices is not None:  # a person and their housing unit are in the same leaf
        accountant.reorder_leaves(spine.leaf_indices)
    households = HouseholdBudget.from_settings(spines, settings, accountant)
    adaptive = AdaptiveTables.from_settings(spines.entire, settings.adaptive, accountant)
    persons_rho, design = accountant.budget - accountant.spent, spine.measured
    if settings.levels:
        levels = add_inserted_levels(spine, settings.levels)
    else:
        levels = Planner(design, select_person_settings(spines, settings)).plan_levels(persons_rho)
    stability = design.universes[PERSONS].stability
    persons = Budget(design, stability, persons_rho, levels, accountant, on_demand=settings.is_sparse)
    return Allocation(persons, occupancy, sums, accountant, households, joins, adaptive)


def select_person_settings(spines: Spines, settings: TopDownSettings) -> TopDownSettings:
    """Return `settings` without the entries of `plan` that name a table or an attribute of households."""
    if not spines.households:
        return settings
    plan = select_plan(settings.plan, spines.persons.measured, spines.households.measured)
    return settings.model_copy(update={"plan": plan})
