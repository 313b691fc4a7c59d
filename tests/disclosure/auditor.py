"""A disclosure auditor that uses only the published files and the true records.

Each audit yields one message, "type: detail", for each disclosure that it finds.
"""

from collections import defaultdict
from typing import NamedTuple

import numpy as np
import polars as pl

from tests.disclosure.cells import Cell, read_cells, read_table
from tests.disclosure.inference import CountSystem, find_bounded_amount, list_intersections
from tests.disclosure.scenarios import (
    AMOUNT_METHODS,
    CATEGORIES,
    LEVELS,
    OUTLIER,
    RECORD_METHODS,
    STRUCTURAL_ZERO,
    TRACER_COPY_COUNT,
    get_attribute,
    get_axes,
)

P_PERCENT = 10
MIN_CONTRIBUTOR_COUNT = 3
MIN_OUTLIER_DISTANCE = 0.25
MIN_AVERAGED_ERROR = 0.07  # about half of the smallest error of one cell key sum


class Publication(NamedTuple):
    """The content of one public directory."""

    cells: list[Cell]
    public_use: pl.DataFrame | None
    tracers: pl.DataFrame | None


def read_publication(scenario, space, public_directory):
    """Read the files that the config of `scenario` declares."""
    return Publication(
        read_cells(scenario, space, public_directory),
        pl.read_parquet(public_directory / "public_use.parquet") if scenario.public_use else None,
        read_table(public_directory, "tracer") if scenario.tracer_risks else None,
    )


def audit_release(scenario, space, publication):
    """Audit one release."""
    if all(cell.count == 0 for cell in publication.cells) and scenario.method == "k_anonymity":
        yield "empty release: every count is 0"
    if scenario.method in RECORD_METHODS:
        yield from _audit_coverage(scenario)
    if publication.public_use is not None:
        yield from _audit_public_use(scenario, space, publication.public_use)
    if publication.tracers is not None:
        yield from _audit_tracers(scenario, publication.tracers)
    yield from audit_cells(scenario, space, publication.cells)


def audit_cells(scenario, space, cells):
    """Audit `cells` jointly. They may come from several releases of the same records."""
    if scenario.method in RECORD_METHODS:
        yield from _audit_exact_margins(scenario, space, cells)
        if scenario.has_sums:
            yield from _audit_tabulated_sums(scenario, space, cells)
    elif scenario.method == "suppress":
        yield from _audit_suppression(scenario, space, cells)
    elif scenario.method == "coarsen":
        yield from _audit_coarsening(scenario, space, cells)
    else:
        yield from _audit_perturbation(scenario, space, cells)


def audit_further_release(scenario, space, first, second, omitted_person):
    """Audit a second release of the same persons, without `omitted_person` unless that is None."""
    first_cells = {cell.mask.tobytes(): cell for cell in first.cells}
    pairs = [(first_cells[key], cell) for cell in second.cells if (key := cell.mask.tobytes()) in first_cells]
    max_difference_count = 0
    if omitted_person is None:
        yield from audit_cells(scenario, space, first.cells + second.cells)
        if first.public_use is not None and sorted(first.public_use.rows()) != sorted(second.public_use.rows()):
            yield "fresh randomness: the two public-use files differ"
    else:
        # The edit may change the cells of its own areas, and a few more through a swap partner or an adjustment.
        location = space.create_mask({level: [omitted_person[level]] for level in LEVELS})
        pairs = [(old, new) for old, new in pairs if not (new.mask & location).any() and (old.count or new.count)]
        max_difference_count = 2 + len(pairs) // 5
    if scenario.method == "suppress" and omitted_person is None:
        return  # the joint audit decides whether two patterns are safe together
    difference_count = sum((old.count, old.sum) != (new.count, new.sum) for old, new in pairs)
    if difference_count > max_difference_count:
        yield f"fresh randomness: {difference_count} of {len(pairs)} cells differ between the releases"


def _describe_mask(space, mask):
    return {name: np.unique(codes[mask]).tolist() for name, codes in space.columns.items() if name != "nation"}


def _stack_masks(cells):
    return np.array([cell.mask for cell in cells])


def _find_small_count(scenario, space, system, target_masks):
    if result := system.find_determined_count(target_masks, range(1, scenario.threshold)):
        yield f"small count: {result[1]} in {_describe_mask(space, result[0])}"


def _audit_coverage(scenario):
    if scenario.is_sampled or scenario.method == "swap":
        return
    for name, table in scenario.tables.items():
        attributes = {get_attribute(axis) for axis in get_axes(table)} | set(table.get("where", ()))
        if not attributes & (scenario.randomised_columns | scenario.bounded_columns):
            yield f"unprotected table: no step covers {sorted(attributes)} in {name}"


def _audit_public_use(scenario, space, records):
    if records.is_empty():
        yield "empty release: the public-use file has no records"
        return
    exact_columns = [name for name in scenario.public_use if name not in scenario.randomised_columns]
    if "copy" in records.columns:
        exact_columns = ["copy", *exact_columns]
    if exact_columns and (unique_count := records.select(exact_columns).is_unique().sum()):
        yield f"unique record: {unique_count} of {len(records)} on {exact_columns}"
    has_zero_columns = scenario.has_structural_zero and set(STRUCTURAL_ZERO) <= set(records.columns)
    if has_zero_columns and len(records.filter(**STRUCTURAL_ZERO)):
        yield "structural zero: the public-use file has a record in it"
    if "income" in records.columns and "income" in scenario.randomised_columns:
        incomes = records["income"].drop_nulls().to_numpy()
        if scenario.method == "synthesise" and (np.abs(incomes / OUTLIER - 1) < MIN_OUTLIER_DISTANCE).any():
            yield f"outlier: a synthetic amount is within {MIN_OUTLIER_DISTANCE:.0%} of {OUTLIER}"
        if scenario.method == "permanent_noise":
            yield "shared factor: the public-use file has amounts with permanent noise"
        if scenario.method == "split_sample" and incomes.max() > OUTLIER / 2:
            yield "outlier: it is alone in its band"
        if scenario.method in AMOUNT_METHODS and np.isin(incomes, space.incomes).mean() > 0.5:
            yield "exact amounts: most amounts of the public-use file are true ones"


def _audit_tracers(scenario, table):
    copies_location = next(person for person in scenario.persons if person["household"] == "hcopies")
    for tracer, areas in scenario.tracer_risks.items():
        for level, area in areas:
            count = table.filter(level=level, geocode=area, tracer=tracer)["count"].sum()
            if count > TRACER_COPY_COUNT * (copies_location[level] == area):
                yield f"unswapped household: {tracer} is at risk in {level} {area}, and is published there"


def _audit_exact_margins(scenario, space, cells):
    """The tables count the protected records, so any count that ignores the randomised columns is a true one."""
    margins = [
        {name: codes for name, codes in cell.conditions.items() if name not in scenario.randomised_columns}
        for cell in cells
    ]
    target_masks = list_intersections(np.array([space.create_mask(conditions) for conditions in margins]))
    masks, counts = _stack_masks(cells), [cell.count for cell in cells]
    system = CountSystem(masks, counts, counts, target_masks)
    if not system.is_feasible:
        yield "inconsistent tables: no one set of records with the structural zero gives all cells"
    elif not scenario.is_sampled:
        yield from _find_small_count(scenario, space, system, target_masks)


def _audit_tabulated_sums(scenario, space, cells):
    cells = [cell for cell in cells if cell.sum]
    is_exact = [cell.sum == space.true_sums[cell.mask].sum() for cell in cells]
    if "income" in scenario.randomised_columns:
        if sum(is_exact) > max(len(cells) / 2, 1):
            yield f"exact amounts: {sum(is_exact)} of {len(cells)} sums are true ones"
        if scenario.method == "split_sample" and any(cell.sum > OUTLIER / 2 for cell in cells):
            yield "outlier: a sum shows it to within one band"
        return
    for cell, is_true_sum in zip(cells, is_exact, strict=True):
        amounts = np.sort(space.incomes[cell.mask[space.person_atoms]])
        if cell.count < MIN_CONTRIBUTOR_COUNT:
            yield f"few contributors: {cell.count} in {cell.conditions}"
        elif cell.sum >= OUTLIER or (is_true_sum and amounts[:-2].sum() < amounts[-1] * P_PERCENT / 100):
            yield f"dominated sum: {cell.sum} in {cell.conditions}"


def _audit_suppression(scenario, space, cells):
    masks = _stack_masks(cells)
    areas = {
        (name, code) for cell in cells for name, codes in cell.conditions.items() if name in LEVELS for code in codes
    }
    if not scenario.steps[-1].get("group_disclosure", True):
        areas.clear()
    complements = {}  # of the category that contains all persons of an area
    for level, area in sorted(areas):
        area_mask = space.create_mask({level: [area]})
        for attribute in CATEGORIES:
            codes = np.unique(space.columns[attribute][area_mask & (space.true_counts > 0)])
            if len(codes) == 1:
                complements[area, attribute] = area_mask & (space.columns[attribute] != codes[0])
    target_masks = list_intersections(masks)
    system = CountSystem(
        masks,
        [cell.count or 0 for cell in cells],
        [np.inf if cell.count is None else cell.count for cell in cells],
        np.vstack([target_masks, *complements.values()]),
    )
    yield from _find_small_count(scenario, space, system, target_masks)
    for (area, attribute), mask in complements.items():
        if system.find_determined_count(mask[None], [0]):
            yield f"group disclosure: all of {area} is in one category of {attribute}"
    if scenario.has_sums:
        is_published = np.array([cell.sum is not None for cell in cells])
        if pair := find_bounded_amount(masks, is_published, space.person_atoms, space.incomes, P_PERCENT):
            yield f"bounded amount: person {pair[0]} bounds the amount {space.incomes[pair[1]]} of person {pair[1]}"


def _audit_coarsening(scenario, space, cells):
    """The audit of suppression. Besides, every count is true, and no atom has an upper bound below the threshold."""
    yield from _audit_suppression(scenario, space, cells)
    cells = [cell for cell in cells if cell.count is not None]
    for cell in cells:
        if cell.count != space.true_counts[cell.mask].sum():
            yield f"false count: {cell.count} in {cell.conditions}"
            return
    masks, counts = _stack_masks(cells), [cell.count for cell in cells]
    if result := CountSystem(masks, counts, counts, masks).find_small_maximum(scenario.threshold):
        yield f"small maximum: {result[1]} in {_describe_mask(space, result[0])}"


def _audit_perturbation(scenario, space, cells):
    """The cell key method and rounding. The reader knows the bound on the change of a count."""
    step = scenario.steps[-1]
    cells_by_persons = defaultdict(list)
    for cell in cells:
        cells_by_persons[(cell.mask & (space.true_counts > 0)).tobytes()].append(cell)
    for equal_cells in cells_by_persons.values():
        if len(values := {(cell.count, cell.sum) for cell in equal_cells}) > 1:
            yield f"averaging: the persons in {equal_cells[0].conditions} are published as {values}"
    distinct_cells = [equal_cells[0] for equal_cells in cells_by_persons.values()]
    if len(distinct_cells) > 20 and all(cell.count == space.true_counts[cell.mask].sum() for cell in distinct_cells):
        yield "exact counts: no count is perturbed"

    masks, counts = _stack_masks(cells), np.array([cell.count for cell in cells])
    if scenario.method == "small_count_round":  # its changes have no bound, so the reader takes the counts as exact
        target_masks = list_intersections(masks)
        system = CountSystem(masks, counts, counts, target_masks)
        assert system.is_feasible, "the tables are not those of any population"
        yield from _find_small_count(scenario, space, system, target_masks)
        return
    max_change = step["max_noise"] if scenario.method == "cellkey" else step["base"] * step.get("steps", 1) - 1
    target_masks = np.unique(masks, axis=0)
    system = CountSystem(masks, np.maximum(counts - max_change, counts > 0), counts + max_change, target_masks)
    assert system.is_feasible, f"a count changed by more than {max_change}"
    yield from _find_small_count(scenario, space, system, target_masks)

    # In a small cell, the noise on the count also changes the sum, and could cancel that on the amount by chance.
    errors = [
        (cell.sum - true_sum) / OUTLIER
        for cell in distinct_cells
        if scenario.has_sums
        and (true_sum := space.true_sums[cell.mask].sum()) >= OUTLIER
        and space.true_counts[cell.mask].sum() >= 15
    ]
    if len(errors) >= 6 and abs(np.mean(errors)) < MIN_AVERAGED_ERROR:
        yield f"averaged amount: the mean of {len(errors)} sums is within {abs(np.mean(errors)):.1%} of the outlier"
