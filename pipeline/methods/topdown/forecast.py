"""What `plan` reports about a TopDown run: noise by query, expected error and size. It uses only public inputs."""

import math
from fractions import Fraction

import numpy as np

from geography.arrays import Floats
from pipeline.methods.topdown.budget import MAX_WHOLE_CELLS, Budget
from pipeline.methods.topdown.planner.assumptions import get_assumed_population
from pipeline.methods.topdown.planner.model import MAX_RHO, ErrorModel, is_determined
from pipeline.methods.topdown.planner.split import Planner, build_target_matrix, find_min_rho
from pipeline.methods.topdown.settings import TopDownSettings
from pipeline.model import Design
from pipeline.privacy.guarantee import round_up
from pipeline.steps.protocols import PlanSection


def describe_noise(design: Design, budget: Budget) -> PlanSection:
    """Return the plan section with the rho and variance of each query at each level, before chains are merged."""
    rows = [
        {
            "level": level.name,
            "query": query.name,
            "cells": query.size,
            "rho": round_up(rho, 6),
            "variance": float(budget.get_variance(query, rho)),
            "sigma": math.sqrt(budget.get_variance(query, rho)),
        }
        for level, rhos in zip(design.hierarchy.spine, budget.query_rhos, strict=True)
        for query in budget.queries
        if (rho := rhos.get(query.identity))
    ]
    return PlanSection("noise", "Noise by query. An area with one child takes the child's rho too.", rows)


def describe_size(design: Design, budget: Budget, settings: TopDownSettings) -> PlanSection:
    """Return the plan section with the number of areas, cells and noise draws at each level."""
    rows = [
        {"level": level.name, "areas": len(level), "cells": design.schema.detailed.size, "draws": draw_count}
        for level, draw_count in zip(design.hierarchy.spine, count_draws(budget), strict=True)
    ]
    caption, population = "Size of the job.", get_assumed_population(design, settings.plan)
    if any(bounds := _bound_on_demand_draws(design, budget, population)):
        rows = [row | {"max_draws_on_demand": bound} for row, bound in zip(rows, bounds, strict=True)]
        caption += (
            f" Queries of over {MAX_WHOLE_CELLS} cells are drawn on demand, and are not in `draws`. Their maximum is "
            f"approximate, for {population:,.0f} people."
        )
    return PlanSection("size", caption, rows)


def list_unmeasured_tables(design: Design, budget: Budget) -> list[str]:
    """Return a warning for each table that no query or exact invariant determines at its finest level."""
    spine, warnings = design.hierarchy.spine, []
    for table in design.tables:
        level = table.levels[-1] if table.levels[-1] in spine else spine[-1]
        # Spine levels with the same number of areas have the same areas.
        depths = [depth for depth, other in enumerate(spine) if len(other) >= len(level)]
        queries = [q for q in budget.queries if any(q.identity in budget.query_rhos[depth] for depth in depths)]
        queries += [exact.query for exact in design.exact_invariants if len(exact.level) >= len(level)]
        if not any(query.is_refinement_of(table.query) for query in queries):
            warnings.append(
                f"no query measures the table {table.name} by {level.name}, so its counts there are guesses, "
                "and `query` will never give them"
            )
    return warnings


def list_unavailable_inference(design: Design, settings: TopDownSettings) -> list[str]:
    """Return a warning for each type of inference that this release will never support."""
    warnings, finest, detailed = [], design.hierarchy.finest, design.schema.detailed
    if not settings.publish_measurements:
        warnings.append(
            "the measurements are not published, and are erased with the key, so `query`, `estimate` and valid "
            "intervals will be impossible for good. publish_measurements = true costs no budget"
        )
    finest_queries = (table.query for table in design.tables if finest in table.levels)
    has_detailed_table = any(query.is_refinement_of(detailed) for query in finest_queries)
    if not design.sections.output.microdata and not has_detailed_table:
        warnings.append("`bootstrap` needs microdata = true, or a table of all attributes at the finest level")
    return warnings


def count_draws(budget: Budget) -> list[int]:
    """Return the number of noise draws at each depth, excluding those on demand."""
    return [int(layout.is_measured.sum(axis=0) @ np.diff(layout.column_offsets)) for layout in budget.layouts]


def describe_errors(
    design: Design, budget: Budget, settings: TopDownSettings, baseline: tuple[Design, Budget] | None
) -> PlanSection:
    """Return the plan section with the expected error of each table at each level.

    `baseline` is the same release without `optimise_for`, or None if that inserts no level.
    """
    errors = _predict_errors(design, budget, settings)
    baseline_errors = _predict_errors(*baseline, settings) if baseline else {}
    rows = [
        {"level": level, "table": table, "expected_mae": error}
        | ({"without_optimise_for": baseline_errors[level, table]} if baseline else {})
        for (level, table), error in errors.items()
        if not _is_republished(design, level, table)
    ]
    caption = (
        f"Expected mean absolute error of a published cell, for {get_assumed_population(design, settings.plan):,.0f} "
        "people in the assumed shares. Both can be set under [protect.plan]."
    )
    if design.linked_invariants:
        caption += " Cells that repeat an earlier release have its error."
    return PlanSection("error", caption, rows)


def describe_targets(design: Design, budget: Budget, settings: TopDownSettings) -> PlanSection:
    """Return the plan section with each accuracy target's expected error, and the smallest rho that meets all."""
    model, rhos = ErrorModel(design, budget.queries, settings), _build_rho_matrix(budget)
    targets, errors = build_target_matrix(design, model, settings.plan), model.predict_errors(rhos)
    if settings.levels:
        min_rho = find_min_rho(lambda rho: bool((model.predict_errors(rhos * rho / rhos.sum()) <= targets).all()))
    else:
        planner = Planner(design, settings)
        predict_errors = planner.model.predict_errors
        min_rho = find_min_rho(lambda rho: bool((predict_errors(planner.split_rho(rho)) <= targets).all()))
    rows = [
        {
            "level": model.levels[level].name,
            "table": model.tables[table].name,
            "target": float(targets[level, table]),
            "expected_mae": float(errors[level, table]),
            "least_rho": min_rho and f"{min_rho:g}",
        }
        for level, table in np.argwhere(np.isfinite(targets)).tolist()
    ]
    condition = "in the given split" if settings.levels else "with the split planned for it"
    if design.housing or settings.magnitude or settings.households:
        condition += ", excluding the rho of households, housing units and sums"
    result = f"The least rho that meets all is {min_rho:g}" if min_rho else f"No rho up to {MAX_RHO:,.0f} meets all"
    return PlanSection("targets", f"Targets. {result}, {condition}.", rows)


def _bound_on_demand_draws(design: Design, budget: Budget, population: float) -> list[int]:
    """Return the draws on demand at each depth, if every person of a parent were in a cell of their own."""
    bounds, occupied_count = [], math.inf  # the root reads every cell
    for level, level_budget in zip(design.hierarchy.spine, budget.levels, strict=True):
        on_demand = level_budget.select_queries(on_demand=True)
        cell_counts = np.array([min(query.size, occupied_count) for query in on_demand.queries])
        bounds.append(math.ceil(on_demand.layout.is_measured.sum(axis=0) @ cell_counts))
        occupied_count = population / len(level)
    return bounds


def _is_republished(design: Design, level_name: str, table_name: str) -> bool:
    """Return whether a linked release determines the table at this level."""
    query = next(table.query for table in design.tables if table.name == table_name)
    return is_determined(design, design.linked_invariants, query, design.get_level(level_name))


def _build_rho_matrix(budget: Budget) -> Floats:
    """Return the inverse variance by [depth, query], which for persons is rho."""
    matrix = [[float(rhos.get(query.identity, 0)) for query in budget.queries] for rhos in budget.query_rhos]
    precisions: Floats = np.array(matrix) / [float(budget.get_variance(q, Fraction(1))) for q in budget.queries]
    return precisions


def _predict_errors(design: Design, budget: Budget, settings: TopDownSettings) -> dict[tuple[str, str], float]:
    """Return the expected mean absolute error by the names of each published level and table."""
    model = ErrorModel(design, budget.queries, settings)
    errors, indices = model.predict_errors(_build_rho_matrix(budget)), np.argwhere(model.is_published).tolist()
    return {(model.levels[row].name, model.tables[column].name): float(errors[row, column]) for row, column in indices}
