"""Suppression: the two reference cases, other shapes, the distance from the optimum, and census blocks at scale.

python -m benchmarks.suppression [--baseline DIR] [cases] [costs] [shapes] [optimum] [blocks] [MILLIONS_OF_PERSONS ...]

Without arguments it runs `optimum`, `cases` and `blocks`. With `--baseline`, a checkout of version 0.1 runs `cases` and
`shapes` too. Times are CPU seconds of `tallyveil run --workers 1`, with its audit and verification.
"""

import argparse
import json
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice, product
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from ortools.sat.python import cp_model

import pipeline
from benchmarks.common import SHARED, CommandResult, generate_inputs, measure_command, read_config, require_shared_data
from benchmarks.suppression_shapes import SHAPES as TABLE_SHAPES
from benchmarks.suppression_shapes import generate_shape
from geography.arrays import Bools, Ints
from pipeline.model.records import AMOUNT
from pipeline.release.inputs import ReleaseInputs
from pipeline.steps.cell_system import CellSystem

RUN_SCRIPT = "from pipeline.cli import main; main()"
REPOSITORY = Path(__file__).parents[1]
NEW_KEYS = ("group_disclosure", "holding")  # which version 0.1 lacks
VARIANTS = [{"cost": "cells"}, {"cost": "value"}]
EXTRA_PASSES = {"extra_passes": 5}
STEP = {"method": "suppress", "group_disclosure": False}
THRESHOLD = 3
SHAPES = [(4, 4), (5, 5), (6, 4), (3, 3, 2)]
TABLES_PER_SHAPE = 5


def format_toml(value: object) -> str:
    """Return `value` as an inline TOML value."""
    if isinstance(value, dict):
        return f"{{{', '.join(f'{json.dumps(key)} = {format_toml(item)}' for key, item in value.items())}}}"
    return f"[{', '.join(map(format_toml, value))}]" if isinstance(value, list) else json.dumps(value, default=str)


def measure_release(config: dict[str, Any], output_directory: Path, checkout: Path = REPOSITORY) -> CommandResult:
    """Run `config` in a new process, with the code in `checkout`. The result's output is the notes."""
    if checkout != REPOSITORY:
        step = {key: value for key, value in config["protect"][-1].items() if key not in NEW_KEYS}
        config = config | {"protect": [*config["protect"][:-1], step]}
    path = output_directory.with_name(f"{output_directory.name}.toml")
    path.write_text("".join(f"{key} = {format_toml(value)}\n" for key, value in config.items() if value))
    python = "env", f"PYTHONPATH={checkout}", sys.executable, "-P", "-c", RUN_SCRIPT
    result = measure_command(*python, "run", path, "--out", output_directory, "--seed", 0, "--workers", 1)
    notes = [line.partition(": ")[2] for line in result.output.splitlines() if line.startswith("Note")]
    return replace(result, output="; ".join(notes))


def find_summary(result: CommandResult) -> str:
    """Return the note with the numbers of sensitive and null cells."""
    return next(note for note in result.output.split("; ") if "non-empty cells, " in note)


def list_null_values(config: dict[str, Any], output_directory: Path) -> pl.Series:
    """Return the true count or sum of each null. A cell that is in several tables occurs once, and a loss is 0."""
    inputs = ReleaseInputs.from_config(config, None)
    records = inputs.read_dataset(None).persons
    system, name = CellSystem(inputs.design, records), config["protect"][-1].get("magnitude")
    values = np.nan_to_num(records.arrays[AMOUNT + name]).clip(min=0) if name else records.counts
    sums, frames = system.sum_by_cell(np.bincount(system.base_of_record, values).astype(np.int64)), []
    for table in inputs.design.tables:
        # A histogram stores no 0, and a table has one row for each non-empty cell, in the same order.
        true_values = np.concatenate([level.counts for level in system.iterate_table_levels(sums + 1, table)]) - 1
        frame = pl.read_parquet(output_directory / f"public/tables/{table.name}.parquet")
        frames.append(frame.with_columns(true_value=true_values).filter(pl.col("count").is_null()))
    nulls = pl.concat(frames, how="diagonal").with_columns(pl.exclude("true_value").cast(pl.String).fill_null("Total"))
    return nulls.unique()["true_value"]


def measure_cases(directory: Path, checkouts: list[Path], variants: list[dict[str, Any]]) -> None:
    """Print the nulls of the two reference cases beyond the primaries of their reference figures."""
    references = json.loads((SHARED / "golden/suppression/results.json").read_text())["cases"]
    print("| case | code | settings | further nulls | their value | CPU s | note |\n|---|---|---|---|---|---|---|")
    for index, ((name, reference), variant, checkout) in enumerate(product(references.items(), variants, checkouts)):
        if variant is EXTRA_PASSES and name != "suppress_amounts":
            continue
        config = read_config(SHARED / f"cases/{name}.toml", group_disclosure=False, **variant)
        result = measure_release(config, directory / str(index), checkout)
        values = list_null_values(config, directory / str(index))
        count, value = len(values) - reference["primaries"], int(values.sum()) - reference["primary_value"]
        figures = f"{count:,} | {value:,} | {result.cpu_seconds:.1f} | {find_summary(result)}"
        print(f"| {name} | {checkout.name} | {variant or ''} | {figures} |", flush=True)


def measure_shapes(directory: Path, checkouts: list[Path]) -> None:
    """Print all nulls, primary and secondary, of synthetic tables of several shapes."""
    print("| shape | code | nulls | their value | CPU s | note |\n|---|---|---|---|---|---|")
    for name, shape in TABLE_SHAPES.items():
        config = generate_shape(shape, directory / name)
        for index, checkout in enumerate(checkouts):
            result = measure_release(config, directory / name / str(index), checkout)
            values = list_null_values(config, directory / name / str(index))
            figures = f"{len(values):,} | {values.sum():,} | {result.cpu_seconds:.1f} | {find_summary(result)}"
            print(f"| {name} | {checkout.name} | {figures} |", flush=True)


def list_cell_masks(counts: Ints) -> Bools:
    """Return the non-empty inner cells of each non-empty cell and margin of `counts`, with shape [cell, inner cell]."""
    indices, masks = np.argwhere(counts), []
    for cell in product(*([*range(length), -1] for length in counts.shape)):
        masks.append(((indices == cell) | (np.array(cell) < 0)).all(axis=1))
    return np.array([mask for mask in masks if mask.any()])


def compute_optimum(counts: Ints, cost: str) -> int:
    """Return the lowest cost of the nulls that meet the audit's requirements on `counts` and all margins."""
    masks, inner = list_cell_masks(counts), counts[counts > 0]
    values, model = masks @ inner, cp_model.CpModel()
    is_null = [model.new_bool_var("") for _ in masks]

    def require_witness(target: Bools, change: int, known: int | None) -> None:
        changes = np.array([model.new_int_var(max(1 - count, -THRESHOLD), THRESHOLD, "") for count in inner.tolist()])
        model.add(sum(changes[target]) == change)
        if known is not None:
            model.add(changes[known] == 0)
        for mask, flag in zip(masks, is_null, strict=True):
            model.add(sum(changes[mask]) <= THRESHOLD * flag)
            model.add(sum(changes[mask]) >= -THRESHOLD * flag)

    for mask, value in zip(masks[values < THRESHOLD], values[values < THRESHOLD].tolist(), strict=True):
        singletons = np.flatnonzero((inner == 1) & ~mask).tolist() if mask.sum() == 1 else []
        for known in singletons or [None]:
            require_witness(mask, THRESHOLD - value, known)
        if value > mask.sum():
            require_witness(mask, int(mask.sum()) - value, None)
    weights = (values if cost == "value" else np.ones_like(values)) * (values >= THRESHOLD)
    model.minimize(cp_model.LinearExpr.weighted_sum(is_null, weights.tolist()))
    solver = cp_model.CpSolver()
    solver.parameters.num_workers, solver.parameters.linearization_level = 1, 2
    if solver.solve(model) != cp_model.OPTIMAL:
        raise ArithmeticError("CP-SAT found no optimal pattern")
    return round(solver.objective_value)


def compute_pattern_cost(counts: Ints, cost: str, output_directory: Path) -> int:
    """Return the cost of the secondaries that `run` chooses for `counts`, whose first axis is the area."""
    names = [f"axis_{axis}" for axis in range(counts.ndim)]
    data = pl.DataFrame(np.argwhere(counts), names, orient="row").cast(pl.String).with_columns(count=counts[counts > 0])
    config = {
        "data": {"count": "count"},
        "geography": {"levels": names[:1]},
        "attributes": {names[axis]: {"values": list(range(counts.shape[axis]))} for axis in range(1, counts.ndim)},
        "tables": {"t": {"query": " * ".join(names[1:]), "margins": True}},
        "protect": [STEP | {"cost": cost}],
    }
    areas = pl.DataFrame({names[0]: list(map(str, range(len(counts))))})
    published = pipeline.run(config, output_directory, data=data, geography=areas, seed=0).table("t")["count"]
    values = list_cell_masks(counts) @ counts[counts > 0]
    safe_values = values[values >= THRESHOLD]
    return int(safe_values.sum() - published.sum() if cost == "value" else len(safe_values) - published.count())


def generate_tables(shape: tuple[int, ...]) -> Iterator[Ints]:
    """Yield random tables of skewed counts, each with some small ones."""
    generator = np.random.default_rng(shape)
    while True:
        counts = generator.lognormal(2.3, 1.3, shape).astype(np.int64)
        if ((counts > 0) & (counts < THRESHOLD)).sum() >= 2:
            yield counts


def measure_optimality(directory: Path) -> None:
    """Print the ratios of the secondaries' cost to the optimum, on small random tables."""
    print("| table | cost | mean ratio to the optimum | worst |\n|---|---|---|---|")
    for shape, cost in product(SHAPES, ["cells", "value"]):
        ratios = [
            max(compute_pattern_cost(counts, cost, directory / f"{shape}-{cost}-{index}"), 1)
            / max(compute_optimum(counts, cost), 1)
            for index, counts in enumerate(islice(generate_tables(shape), TABLES_PER_SHAPE))
        ]
        print(f"| {' by '.join(map(str, shape))} | {cost} | {np.mean(ratios):.3f} | {max(ratios):.2f} |", flush=True)


def measure_blocks(label: str, config_path: Path, output_directory: Path) -> None:
    """Print the cost of Hispanic origin by 7 races, with margins, at every level of the spine of a census config."""
    config = read_config(config_path)
    root = [] if label == "Rhode Island" else ["nation"]
    table = {"query": "cenhisp * race7", "margins": True, "levels": [*root, *config["geography"]["levels"]]}
    result = measure_release(config | {"invariants": {}, "tables": {"t": table}, "protect": [STEP]}, output_directory)
    print(f"| {label} | {result.cpu_seconds:.1f} | {result.peak_gib:.2f} | {result.output.strip()} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--baseline", type=lambda text: Path(text).resolve())
    parser.add_argument("parts", nargs="*", default=["optimum", "cases", "blocks"])
    arguments = parser.parse_args()
    checkouts = [arguments.baseline, REPOSITORY] if arguments.baseline else [REPOSITORY]
    for part in arguments.parts:
        if part in ("cases", "costs", "blocks"):
            require_shared_data()
        with tempfile.TemporaryDirectory() as name:
            directory = Path(name)
            if part == "optimum":
                measure_optimality(directory)
            elif part == "cases":
                measure_cases(directory, checkouts, [{}])
            elif part == "costs":
                measure_cases(directory, [REPOSITORY], [*VARIANTS, EXTRA_PASSES])
            elif part == "shapes":
                measure_shapes(directory, checkouts)
            elif part == "blocks":
                measure_blocks("Rhode Island", SHARED / "cases/ri2010.toml", directory / "out")
            else:
                path = generate_inputs(directory / "input", "--persons", round(float(part) * 10**6))
                measure_blocks(f"{part} million synthetic persons", path, directory / "out")


if __name__ == "__main__":
    main()
