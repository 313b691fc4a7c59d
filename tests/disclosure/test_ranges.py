"""Coarsened tables with subtotals and ranges pass the audit by integer programming, all files together."""

from itertools import product
from random import Random

import numpy as np
import pytest

import pipeline
from tests.disclosure.cells import AtomSpace, get_table_groups, read_cells
from tests.disclosure.inference import CountSystem
from tests.disclosure.scenarios import AGE_GROUPINGS, draw_scenario, get_attribute, get_axes
from tests.hypercubes import create_config


def read_ranges(scenario, space, release):
    """Yield the mask and the two bounds of every original cell. A cell that is not listed is 0."""
    for name, table in scenario.tables.items():
        rows = {row[:-2]: row[-2:] for row in release.read_ranges(name).rows()}
        groups = {axis: get_table_groups(space, table, axis) for axis in get_axes(table)}
        labels = [[*item, *["Total"] * table["margins"]] for item in groups.values()]
        areas = [(level, str(area)) for level in table["levels"] for area in np.unique(space.columns[level])]
        for (level, area), *cell in product(areas, *labels):
            pairs = [(axis, label) for axis, label in zip(groups, cell, strict=True) if label != "Total"]
            conditions = {get_attribute(axis): groups[axis][label] for axis, label in pairs}
            lower, upper = rows.pop((level, area, *cell), (0, 0))
            mask = space.create_mask({level: [area], **table.get("where", {}), **conditions})
            yield mask, lower, np.inf if upper is None else upper
        assert not rows


def audit_example(seed, directory):
    """Assert that a random release is true and safe. Return how many of its ranges the merged rows do not imply."""
    scenario = draw_scenario("coarsen", random := Random(seed))
    scenario.persons += [person for person in random.sample(scenario.persons, 12) for _ in range(random.randrange(20))]
    scenario.steps[-1] |= {"ranges": True, "range_step": scenario.threshold + 1}
    for table in scenario.tables.values():
        table["levels"] = [level for level in table["levels"] if level != "grid" or "block" not in scenario.levels]
        table["levels"] = table["levels"] or ["block"]
        if "age" in get_axes(table):
            table |= {"margins": True, "subtotals": list(AGE_GROUPINGS)}
    space = AtomSpace(scenario)
    release = pipeline.run(scenario.write_inputs(directory / "input"), directory / "out", seed=seed, workers=1)
    cells = [cell for cell in read_cells(scenario, space, release.public) if cell.count is not None]
    bounds = [*((cell.mask, cell.count, cell.count) for cell in cells), *read_ranges(scenario, space, release)]
    masks, lower, upper = map(np.array, zip(*bounds, strict=True))
    assert (lower <= masks @ space.true_counts).all()
    assert (masks @ space.true_counts <= upper).all()
    system = CountSystem(masks, lower, upper, masks)
    assert not system.find_small_maximum(scenario.threshold, is_integer=True)
    assert not system.find_determined_count(masks, range(1, scenario.threshold))
    is_within = ~(masks[: len(cells), None] & ~masks[None, len(cells) :]).any(axis=2)
    return int(((lower[len(cells) :] > 0) & ~is_within[lower[: len(cells)] > 0].any(axis=0)).sum())


def test_ranges_and_subtotals_are_true_and_leave_no_small_count(tmp_path_factory):
    assert sum(audit_example(seed, tmp_path_factory.mktemp("ranges")) for seed in range(4, 10)) > 0


@pytest.mark.parametrize("settings", [{}, {"ranges": True, "range_step": 4}])
def test_a_further_release_cannot_drop_the_ranges_or_change_their_step(tmp_path, settings):
    config = create_config(tmp_path, {"t": "sex * age"}, [{"method": "coarsen", "ranges": True}])
    first, second = (pipeline.run(config, tmp_path / name).read_ranges("t") for name in ("first", "second"))
    assert first.equals(second)
    with pytest.raises(pipeline.InputError, match="other tables and settings"):
        pipeline.run(config | {"protect": [{"method": "coarsen", **settings}]}, tmp_path / "third")
