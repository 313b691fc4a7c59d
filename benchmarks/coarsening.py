"""Coarsening: its CPU time and detail on Rhode Island, its scaling, and a study beside other methods.

python -m benchmarks.coarsening [detail] [scaling] [study] [--persons 3000000 30000000]
"""

import argparse
import json
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

import pipeline
from benchmarks.common import (
    SHARED,
    TALLYVEIL,
    CommandResult,
    generate_inputs,
    measure_command,
    print_table,
    read_config,
    require_shared_data,
)

LEVELS = ["state", "county", "tract", "block_group", "block"]
TABLE = {"query": "cenhisp * race7", "margins": True, "levels": LEVELS}
THRESHOLD = 3
STEPS = {
    "default": {"method": "coarsen"},
    "group_disclosure = false": {"method": "coarsen", "group_disclosure": False},
    "ranges = true": {"method": "coarsen", "ranges": True},
    "group_disclosure = false, decoy_rate = 0": {"method": "coarsen", "group_disclosure": False, "decoy_rate": 0},
}
SWAP = {"method": "swap", "rate": "0.05", "k_anonymity": 2, "risk": ["cenhisp", "race7"], "similar": [["voting_age"]]}
SCENARIOS = {
    "Coarsening": [STEPS["default"]],
    "Coarsening, ranges = true": [STEPS["ranges = true"]],
    "Coarsening, group_disclosure = false": [STEPS["group_disclosure = false"]],
    "Suppression, group_disclosure = false": [{"method": "suppress", "group_disclosure": False}],
    "1980 rules, cells of 1 and 2 as 0": [
        {"method": "suppress_1980", "exempt": ["cenhisp", "cenrace"], "zero_below": 3}
    ],
    "Deterministic rounding to 5": [{"method": "nearest_round", "base": 5}],
    "Swapping, 5%": [SWAP],
    "TopDown, 2020 budget": None,
}


def create_config(path: Path, step: Mapping[str, object] | None = None) -> dict[str, Any]:
    """Return the config at `path` with `TABLE` alone and no invariant, and with `step` if there is one."""
    config = read_config(path) | {"tables": {"t": TABLE}, "invariants": {}, "output": {}}
    return config | ({"protect": [step]} if step else {})


def format_toml(value: object) -> str:
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{json.dumps(key)} = {format_toml(item)}" for key, item in value.items()) + "}"
    return f"[{', '.join(map(format_toml, value))}]" if isinstance(value, list) else json.dumps(value, default=str)


def measure_run(config: Mapping[str, Any], output_directory: Path) -> CommandResult:
    """Measure the whole `run` command on one worker."""
    path = output_directory.with_suffix(".toml")
    path.write_text("".join(f"{key} = {format_toml(value)}\n" for key, value in config.items()))
    return measure_command(TALLYVEIL, "run", path, "--out", output_directory, "--seed", 0, "--workers", 1)


def iterate_partitions(items: Sequence[int]) -> Iterator[list[list[int]]]:
    if not items:
        yield []
        return
    for rest in iterate_partitions(items[1:]):
        yield [[items[0]], *rest]
        yield from ([*rest[:index], [items[0], *group], *rest[index + 1 :]] for index, group in enumerate(rest))


def count_best_uniform_cells(counts: np.ndarray) -> int:
    """Return the most non-empty cells of any grouping of `counts` [area, origin, race] with no small count, or 0.

    Each origin may have its own grouping of the races, or the origins may be merged.
    """

    def count_cells(by_race: np.ndarray) -> int:
        groupings = (np.stack([by_race[:, group].sum(1) for group in groups]) for groups in partitions)
        return max(np.count_nonzero(sums) * (sums[sums > 0] >= THRESHOLD).all() for sums in groupings)

    partitions = list(iterate_partitions(range(counts.shape[2])))
    by_origin = [count_cells(counts[:, origin]) for origin in range(counts.shape[1])]
    return int(max(count_cells(counts.sum(1)), sum(by_origin) * all(by_origin)))


def report_detail(directory: Path) -> None:
    """Compare the non-empty inner cells with those of the best single choice of level and categories."""
    path, rows = SHARED / "cases/ri2010.toml", []
    persons = pl.read_csv(read_config(path)["data"]["path"], schema_overrides={"geoid": pl.String})
    cells = persons["cenhisp"].to_numpy() - 1, persons["cenrace"].to_numpy().clip(max=7) - 1
    best = {}
    for level, width in read_config(path)["geography"]["levels"].items():
        areas = persons["geoid"].str.head(width).rank("dense").to_numpy() - 1
        np.add.at(counts := np.zeros((areas.max() + 1, 2, 7), np.int64), (areas, *cells), persons["count"].to_numpy())
        best[level] = count_best_uniform_cells(counts)
    rows.append({"choice": "best grouping for the whole state", **best})
    measure_run(create_config(path, STEPS["default"]), directory / "compilation")
    for index, (name, step) in enumerate(STEPS.items()):
        result = measure_run(create_config(path, step), output_directory := directory / f"detail{index}")
        inner = pipeline.Release.open(output_directory).table("t").filter(pl.all_horizontal(pl.nth(2, 3) != "Total"))
        cell_counts = dict(inner["level"].value_counts().rows())
        ratio = cell_counts[LEVELS[-1]] / max(best.values())
        members = pl.read_parquet(output_directory / "public/units/areas.parquet").filter(level=LEVELS[-1])
        merge_count = len(members) - members["geocode"].n_unique()
        rows.append(
            {
                "choice": name,
                **cell_counts,
                "merges": merge_count,
                "blocks / best": ratio,
                "CPU s": result.cpu_seconds,
            }
        )
    print_table("Non-empty cells of Hispanic origin by 7 races", pl.DataFrame(rows), 1)


def report_scaling(directory: Path, person_counts: Sequence[int]) -> None:
    rows = []
    for person_count in person_counts:
        path = generate_inputs(directory / str(person_count), "--persons", person_count)
        config = create_config(path, STEPS["group_disclosure = false"])
        races = config["attributes"]["cenrace"]
        codes = [f"{code:02}" for code in range(1, 64)]
        races["groupings"] = {"race7": {code: [code] for code in codes[:6]} | {"two_or_more": codes[6:]}}
        for key in ("labels", "grouping_labels", "grouping_titles"):  # they name the replaced groupings
            races.pop(key, None)
        result = measure_run(config, directory / f"release{person_count}")
        seconds_per_million = result.cpu_seconds / person_count * 1e6
        rows.append((f"{person_count:,}", result.cpu_seconds, seconds_per_million, result.peak_gib))
    print_table("A whole run", pl.DataFrame(rows, ["persons", "CPU s", "per million", "GiB"], orient="row"))


def report_study(directory: Path) -> None:
    """Score each method on the original cells. A method that refuses the table is reported as such."""
    config, rows = create_config(SHARED / "cases/ri2010.toml"), []
    config["invariants"] = read_config(SHARED / "cases/ri2010.toml")["invariants"]
    for name, steps in SCENARIOS.items():
        scenario = {"name": name, "config": config | ({"protect": steps} if steps else {})}
        study = {"replicates": 1, "sample": 0, "inference_sample": 0, "scenario": [scenario]}
        try:
            scores = pipeline.compare(study, directory / f"study{len(rows)}", seed=0, workers=1).rows
        except pipeline.InputError as error:
            print(f"{name} is refused: {error}")
            continue
        pooled = scores.filter(table="t", category="all", size_class="all").select("level", "metric", "value")
        values = {(level, metric): value for level, metric, value in pooled.rows()}
        errors = {level: values.get((level, "mae_nulls_as_zero"), values[level, "mae"]) for level in LEVELS[1:]}
        risks = {metric: values.get(("block", metric)) for metric in ("uniques_kept", "ones_true")}
        rows.append({"method": name, **errors, **risks, "homogeneous": values["block", "homogeneous_disclosed"]})
    rows.append({"method": "Prediction from neighbours"} | {key: values["block", f"{key}_guess"] for key in risks})
    rows[-1]["homogeneous"] = values["block", "homogeneous_disclosed_guess"]
    print_table("Mean absolute error by level, and risk by block in percent", pl.DataFrame(rows))


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("sections", nargs="*", choices=["detail", "scaling", "study"])
    parser.add_argument("--persons", nargs="+", type=int, default=[3_000_000, 10_000_000, 30_000_000])
    arguments = parser.parse_args()
    sections = arguments.sections or ["detail", "scaling", "study"]
    with tempfile.TemporaryDirectory() as directory:
        if "scaling" in sections:
            report_scaling(Path(directory), arguments.persons)
        for name, report in {"detail": report_detail, "study": report_study}.items():
            if name in sections:
                require_shared_data()
                report(Path(directory))


if __name__ == "__main__":
    main()
