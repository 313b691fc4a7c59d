"""Tables of adaptive detail: the error of pooled against unpooled estimates at equal rho, and the time that they add.

python -m benchmarks.adaptive accuracy [DIRECTORY]
python -m benchmarks.adaptive coverage [DIRECTORY [FIRST_SEED]]
python -m benchmarks.adaptive off-spine [DIRECTORY]
python -m benchmarks.adaptive speed DIRECTORY PERSONS

Run `speed` twice, since the first run compiles. DIRECTORY keeps the generated inputs.
The cases of Franklin County and Rhode Island are skipped without the shared census data.
"""

import json
import shutil
import sys
import tempfile
from collections.abc import Iterator, Mapping
from copy import deepcopy
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

import pipeline
from benchmarks.adaptive_coverage import ORDINARY_RHOS, measure_coverage
from benchmarks.common import SHARED, measure_command, print_table
from pipeline.config.loader import read_toml
from pipeline.metrics.adaptive import SELECTED
from pipeline.synthetic.groups import add_group_codes, generate_group_list
from pipeline.synthetic.nation import generate_counties, generate_nation
from pipeline.tabular.parquet import write_partitions

PRESET = Path(__file__).parents[1] / "configs/adaptive.toml"
TABLE = "detailed_groups"
ACCURACY_PERSONS = 3_000_000
OFF_SPINE_PERSONS = 500_000
SEEDS = (1, 2, 3)
RACE_SETS = [races for size in range(1, 7) for races in combinations(range(1, 7), size)]
RACE_COLUMNS = [f"race{index}" for index in range(6)]
ESTIMATORS = {
    "pooled": {},
    "unpooled": {"estimator": "unpooled"},
    "unsuppressed": {"estimator": "unpooled", "suppress": False},
}
_RUN_SCRIPT = "import json, sys, pipeline; pipeline.run(json.loads(sys.argv[1]), sys.argv[2], seed=0)"


def read_preset(directory: Path) -> dict[str, Any]:
    """Return the preset, with its input files in `directory`."""
    config = read_toml(PRESET)
    config["data"]["path"] = str(directory / "persons.parquet")
    config["geography"]["path"] = str(directory / "blocks.parquet")
    config["protect"][0]["adaptive"]["groups"]["detailed"]["path"] = str(directory / "groups.csv")
    return config


def drop_origin_attributes(config: dict[str, Any]) -> None:
    """Leave TopDown only sex and age."""
    del config["attributes"]["major_race"], config["attributes"]["cenhisp"], config["tables"]["origin"]


def generate_synthetic(directory: Path, person_count: int) -> dict[str, Any]:
    """Write a synthetic nation with group codes, unless `directory` has it, and return its config."""
    directory /= str(person_count)
    if not (directory / "groups.csv").exists():
        rng, all_blocks = np.random.default_rng(0), []

        def generate_persons() -> Iterator[pl.DataFrame]:
            for blocks, persons in generate_nation(generate_counties(person_count, 0), 0, with_dhc_attributes=True):
                all_blocks.append(blocks)
                yield add_group_codes(rng, persons)

        write_partitions(directory / "persons.parquet", generate_persons())
        pl.concat(all_blocks).write_parquet(directory / "blocks.parquet")
        generate_group_list().write_csv(directory / "groups.csv")
    return read_preset(directory)


def add_regional_groups(config: dict[str, Any]) -> dict[str, Any]:
    """Return `config` with a set for the codes of each race and of all ethnicities, and the rho that these need."""
    (step,) = (config := deepcopy(config))["protect"]
    rows = generate_group_list()
    sets = {name: {"code_list": code_list, "codes": [code]} for name, code_list, code in rows.rows()}
    for (region, code_list), members in rows.group_by(
        pl.col("code").str.head(1).alias("region"), "code_list", maintain_order=True
    ):
        sets[f"Region {region}"] = {"code_list": code_list, "codes": members["code"].to_list()}
    step["adaptive"]["groups"]["detailed"], step["rho"] = {"sets": sets}, "11"
    return config


def add_race_codes(persons: pl.DataFrame) -> pl.DataFrame:
    """Return `persons` with `RACE_COLUMNS` from `cenrace`, and an `origin` that crosses it with `cenhisp`."""
    indices = persons["cenrace"].cast(int) - 1
    races = pl.DataFrame([(*races, *[None] * (6 - len(races))) for races in RACE_SETS], RACE_COLUMNS, orient="row")
    return persons.hstack(races[indices]).with_columns(origin=indices + 63 * (pl.col("cenhisp").cast(int) - 1))


def prepare_franklin(directory: Path) -> dict[str, Any]:
    """Return a config for Franklin County, whose groups are the 6 races, their 15 pairs and the 126 origins."""
    (directory := directory / "franklin").mkdir(parents=True, exist_ok=True)
    persons = add_race_codes(pl.read_parquet(SHARED / "data/franklin2010_dhc.parquet"))
    persons.write_parquet(directory / "persons.parquet")
    pl.read_csv(SHARED / "data/franklin2010_blocks.csv", infer_schema=False).write_parquet(directory / "blocks.parquet")
    config = read_preset(directory)
    config["data"]["count"], adaptive = "count", config["protect"][0]["adaptive"]
    drop_origin_attributes(config)  # or the ordinary tables would publish these groups
    adaptive["codes"] = {
        "race": {"columns": RACE_COLUMNS, "values": "1..6"},
        "origin": {"columns": ["origin"], "values": "0..125"},
    }
    sets = {f"races {races}": {"code_list": "race", "codes": list(races)} for races in RACE_SETS[:21]}
    sets |= {f"origin {code}": {"code_list": "origin", "codes": [code]} for code in range(126)}
    adaptive["groups"]["detailed"], config["protect"][0]["rho"] = {"sets": sets}, "19"
    levels = adaptive["tables"][TABLE]["levels"]
    del levels["state"], levels["county"]  # both are the root
    config["geography"]["levels"] = {"state": 2, "tract": 11}  # so that tracts are suppressed
    return config


def add_off_spine_areas(config: dict[str, Any]) -> dict[str, Any]:
    """Return `config` with off-spine levels in its geography.

    Places are runs of blocks, of which a third are in no place. Districts are runs of 5 tracts.
    """
    config, rng = deepcopy(config), np.random.default_rng(0)
    blocks = pl.read_parquet(path := Path(config["geography"]["path"])).sort("geoid")
    run_lengths = rng.lognormal(4, 1, len(blocks)).astype(int) + 1
    runs = pl.Series(np.searchsorted(run_lengths.cumsum(), np.arange(len(blocks))))
    districts = pl.col("geoid").str.head(11).rle_id() // 5
    blocks = blocks.select("geoid", place=runs.cast(str).set(runs % 3 == 0, "none"), district=districts.cast(str))
    blocks.write_parquet(path := path.with_stem("off_spine"))
    config["geography"] |= {"path": str(path), "off_spine": ["place", "district"], "no_area": {"place": "none"}}
    config["geography"]["levels"]["block"] = 15
    return config


def add_off_spine_levels(config: dict[str, Any]) -> dict[str, Any]:
    """Return `config` with places and districts in its adaptive table, each with the budget of its tracts."""
    config = add_off_spine_areas(config)
    levels = config["protect"][0]["adaptive"]["tables"][TABLE]["levels"]
    levels["place"] = levels["district"] = levels["tract"]
    return config


def prepare_off_spine(directory: Path) -> dict[str, dict[str, Any]]:
    """Return configs with a fifth of the groups, and with off-spine areas that are unions of published areas."""
    config = add_off_spine_areas(generate_synthetic(directory, OFF_SPINE_PERSONS))
    drop_origin_attributes(config)
    (step,) = config["protect"]
    rows = generate_group_list().gather_every(5).rows()
    step["adaptive"]["groups"]["detailed"] = {
        "sets": {name: {"code_list": key, "codes": [code]} for name, key, code in rows}
    }
    step["rho"], table = "20", step["adaptive"]["tables"][TABLE]
    coarse, fine = table["levels"]["state"], table["levels"]["tract"]
    cases = {
        "Districts and tracts": [{"tract": fine, "district": fine}],
        "Precise districts and tracts": [{"tract": fine, "district": coarse}],
        "Districts and precise tracts": [{"tract": coarse, "district": fine}],
        "Places and blocks": [{"tract": fine, "block": fine, "place": fine}],
        "Precise places, districts and tracts": [{"tract": fine, "place": coarse, "district": fine}],
        "Places and districts, and tracts in another table": [{"place": fine, "district": fine}, {"tract": fine}],
    }
    del table["levels"]["tract"]
    configs = {}
    for name, tables in cases.items():
        configs[name] = deepcopy(config)
        configs[name]["protect"][0]["adaptive"]["tables"] = {
            table_name: table | {"levels": table["levels"] | levels}
            for table_name, levels in zip((TABLE, "other"), tables, strict=False)
        }
    return configs


def score_estimators(config: Mapping[str, Any], directory: Path, seed: int) -> pl.DataFrame:
    """Return the errors of the counts at the selected detail, and of the totals, by level."""
    frames, (step,) = [], config["protect"]
    for name, settings in ESTIMATORS.items():
        shutil.rmtree(output_directory := directory / name, ignore_errors=True)
        protect = [step | {"adaptive": step["adaptive"] | settings}]
        pipeline.run({**config, "protect": protect}, output_directory, seed=seed, workers=1)
        rows = pipeline.report(output_directory).rows.filter(table=TABLE)
        frames.append(rows.pivot("metric", index=["category", "level"], values="value"))
    pooled, *baselines = frames
    errors = [frame["mae_nulls_as_zero"] for frame in baselines]
    return pooled.select(
        "category",
        "level",
        pl.col("cells").cast(int),
        pl.col("mae").alias("pooled MAE"),
        errors[0].alias("unpooled"),
        (pl.col("mae") / errors[0]).alias("ratio"),
        errors[1].alias("without suppression"),
        (pl.col("mae") / errors[1]).alias("ratio without"),
        pl.col("margin_coverage").alias("coverage, %"),
        pl.col("margin_coverage_nonzero").alias("of nonzero counts"),
    ).filter(pl.col("category").is_in([SELECTED, "total"]) | (pl.col("level") == "all"))


def measure_accuracy(directory: Path) -> None:
    cases = {f"{ACCURACY_PERSONS:,} synthetic persons": generate_synthetic(directory, ACCURACY_PERSONS)}
    cases["The same with regional groups"] = add_regional_groups(*cases.values())
    if SHARED.exists():
        cases["Franklin County"] = prepare_franklin(directory)
    for name, config in cases.items():
        scores = pl.concat(score_estimators(config, directory, seed) for seed in SEEDS)
        print_table(f"{name}, by seed", scores.filter(category="all", level="all"))
        means = scores.group_by("category", "level", maintain_order=True).mean().cast({"cells": int})
        print_table(f"{name}, mean", means.sort("category", maintain_order=True))


def prepare_race_cases(directory: Path) -> dict[str, dict[str, Any]]:
    """Return configs for the 6 races in Franklin County's blocks and in Rhode Island's places, with rho = 3 in all."""
    franklin = prepare_franklin(directory)
    adaptive = franklin["protect"][0]["adaptive"]
    del adaptive["codes"]["origin"]
    adaptive["groups"]["detailed"]["sets"] = {f"races {races}": list(races) for races in RACE_SETS[:6]}
    franklin["geography"]["levels"]["block"], franklin["tables"] = 15, {"population": "total"}
    franklin["attributes"]["age"] = {"bins": [0, 18, 45, 65]}
    table = {"details": ["sex * age"], "thresholds": [50], "levels": ["nation", "tract", "block"], "rho": "1"}
    adaptive["tables"][TABLE] |= table

    config, path = deepcopy(franklin), directory / "rhode_island.parquet"
    add_race_codes(pl.read_csv(SHARED / "data/ri2010_counts.csv", infer_schema=False)).write_parquet(path)
    config["data"]["path"], config["attributes"] = str(path), {"voting_age": {"values": "1..2"}}
    config["geography"] |= {
        "path": str(SHARED / "data/ri2010_blocks.csv"),
        "off_spine": ["place", "sldl"],
        "no_area": {"place": "99999"},
    }
    levels = ["nation", "tract", "block", "place", "sldl"]
    config["protect"][0]["adaptive"]["tables"][TABLE] |= {"details": ["voting_age"], "levels": levels, "rho": "0.6"}
    return {"Franklin County's races": franklin, "Rhode Island's races": config}


def measure_race_coverage(directory: Path) -> None:
    """Print the coverage on census data, with little and much rho for the population."""
    for name, config in prepare_race_cases(directory).items():
        frames = []
        for seed, ordinary_rho in enumerate(ORDINARY_RHOS):
            config["protect"][0]["rho"] = str(3 + ordinary_rho)
            shutil.rmtree(output_directory := directory / "release", ignore_errors=True)
            pipeline.run(config, output_directory, seed=seed, workers=1)
            rows = pipeline.report(output_directory).rows.filter(
                pl.col("category").is_in(["total", "all"]), table=TABLE
            )
            scores = rows.pivot("metric", index=["category", "level"], values="value")
            frames.append(scores.with_columns(ordinary_rho=pl.lit(str(ordinary_rho))))
        columns = "category", "level", "ordinary_rho", "mae", "margin_coverage", "margin_coverage_nonzero"
        print_table(name, pl.concat(frames).select(columns).sort("category", "level", maintain_order=True))


def measure_off_spine(directory: Path) -> None:
    for name, config in prepare_off_spine(directory).items():
        print_table(name, score_estimators(config, directory, SEEDS[0]))


def measure_speed(directory: Path, person_count: int) -> None:
    config, rows = generate_synthetic(directory, person_count), []
    drop_origin_attributes(config)  # TopDown's time on them varies with its rho, and would hide the difference
    off_spine, without = add_off_spine_levels(config), {"protect": [{"method": "topdown", "rho": "1"}]}
    cases = {"without": config | without, "with": config, "with regional groups": add_regional_groups(config)}
    cases |= {"without, down to blocks": off_spine | without, "with places and districts": off_spine}
    for name, case in cases.items():
        shutil.rmtree(output_directory := directory / "release", ignore_errors=True)
        arguments = json.dumps(case), output_directory
        result = measure_command(sys.executable, "-c", _RUN_SCRIPT, *arguments)
        rows.append((name, result.cpu_seconds, result.wall_seconds, result.peak_gib))
    frame = pl.DataFrame(rows, ["adaptive tables", "CPU s", "wall s", "peak GiB"], orient="row")
    print_table(f"A whole run on {person_count:,} persons", frame, 1)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        work_directory = Path(sys.argv[2] if len(sys.argv) > 2 else temporary_directory).absolute()
        if sys.argv[1:2] == ["speed"]:
            measure_speed(work_directory, int(sys.argv[3]))
        elif sys.argv[1:2] == ["coverage"]:
            measure_coverage(work_directory, int(sys.argv[3]) if len(sys.argv) > 3 else 8000)
            if SHARED.exists():
                measure_race_coverage(work_directory)
        elif sys.argv[1:2] == ["off-spine"]:
            measure_off_spine(work_directory)
        else:
            measure_accuracy(work_directory)
