"""Wall time of every feature, through the command and through the API, on a small and a large synthetic census.

python -m benchmarks.features [PERSON_COUNT ...]
"""

import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import polars as pl

import pipeline
from benchmarks.common import TALLYVEIL, measure_command, print_table

type Feature = tuple[list[object], Callable[[], object] | None]  # the command's arguments and the equivalent API call
LEVELS = ["state", "county", "tract", "block_group", "block"]
STEP_SETTINGS = {
    "swap": 'risk = ["cenhisp", "race7"]',
    "cellkey": "max_noise = 2\nvariance = 1",
    "suppress": "",
    "random_round": "base = 5",
    "controlled_round": "base = 5",
    "noise": "rho = 1",
    "recode": "min_area = 100",
    "sample": 'rate = "0.1"',
    "pram": "change.cenrace.epsilon = 4",
}


def format_tables_section(method: str) -> str:
    levels = LEVELS[:3] if method == "suppress" else LEVELS
    total = "" if method in ("suppress", "controlled_round") else 'total = "total"\n'
    return f'[tables]\n{total}races = {{ query = "cenhisp * race7", levels = {levels} }}\n'


def prepare_features(directory: Path, person_count: int) -> dict[str, Feature]:
    """Write the inputs of every feature to `directory`, and return the features by name."""
    config = pipeline.synth(person_count, directory, seed=person_count)
    out, release, persons_path = directory / "out", directory / "release", directory / "persons.parquet"
    text = config.read_text()

    def prepare_run(name: str, config_text: str) -> Feature:
        (path := directory / f"{name}.toml").write_text(config_text)
        return ["run", path, "--seed", 0, "--out", out], partial(pipeline.run, path, out, seed=0)

    pl.read_parquet(persons_path).write_csv(directory / "persons.csv")
    with_measurements = text.replace("publish_measurements = false", "publish_measurements = true")
    features: dict[str, Feature] = {
        "--help": (["--help"], None),
        "synth": (["synth", "--persons", person_count, "--out", out], partial(pipeline.synth, person_count, out)),
        "plan": (["plan", config], partial(pipeline.plan, config)),
        "run --check": (["run", config, "--out", out, "--check"], partial(pipeline.check, config, out)),
        "topdown, Parquet": prepare_run("parquet", text),
        "topdown, CSV in and out": prepare_run(
            "csv", text.replace("persons.parquet", "persons.csv").replace("csv = false", "csv = true")
        ),
        "topdown, planned split": prepare_run("planned", text.partition("[protect.levels")[0]),
        "topdown, with housing units": prepare_run("housing", config.with_name("with_housing.toml").read_text()),
        "topdown, with measurements": prepare_run(
            "measured", with_measurements.replace("microdata = false", "microdata = true")
        ),
    }
    pipeline.run(directory / "measured.toml", release, seed=0)
    input_sections = text.partition("[tables]")[0].replace("[data]", '[data]\nhousehold = "household"')
    for method, settings in STEP_SETTINGS.items():
        step = f'[[protect]]\nmethod = "{method}"\n{settings}\n'
        features[method] = prepare_run(method, input_sections + format_tables_section(method) + step)
    study = directory / "study.toml"
    study.write_text(
        "replicates = 1\nsample = 20\n"
        + "".join(f'[[scenario]]\nname = "{name}"\nconfig = "{name}.toml"\n' for name in ("swap", "cellkey", "noise"))
    )
    keys = ["geoid", "voting_age", "cenrace"]
    return features | {
        "verify": (["verify", release], partial(pipeline.verify, release)),
        "report": (["report", release], partial(pipeline.report, release)),
        "estimate": (["estimate", release, "--out", out], partial(pipeline.estimate, release, out)),
        "query, race by county": (
            ["query", release, "race7", "--level", "county"],
            partial(pipeline.query, release, "race7", level="county"),
        ),
        "compare, three methods": (["compare", study, "--out", out], partial(pipeline.compare, study, out)),
        **{
            f"export {name}": (
                ["export", release, "--format", name, "--out", out],
                partial(pipeline.export, release, out, name),
            )
            for name in ("csv", "duckdb", "pl", "ppmf", "nmf")
        },
        "anonymity": (
            ["anonymity", persons_path, *(f"--key={key}" for key in keys), "--ordered", "income"],
            partial(pipeline.anonymity, persons_path, keys, ordered=["income"]),
        ),
    }


def measure_wall_seconds(function: Callable[[], object]) -> float:
    start_time = time.monotonic()
    function()
    return time.monotonic() - start_time


def main(root_directory: Path, person_counts: list[int]) -> None:
    rows: dict[str, dict[str, object]] = {}
    for person_count in person_counts:
        directory = root_directory / str(person_count)
        for name, (arguments, api_call) in prepare_features(directory, person_count).items():
            row = rows.setdefault(name, {"feature": name})
            row[f"{person_count:,}: command"] = measure_command(TALLYVEIL, *arguments).wall_seconds
            shutil.rmtree(directory / "out", ignore_errors=True)
            row[f"{person_count:,}: API"] = measure_wall_seconds(api_call) if api_call else None
            shutil.rmtree(directory / "out", ignore_errors=True)
    print_table("Wall time in seconds", pl.DataFrame(list(rows.values())))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(Path(temporary_directory), [int(argument) for argument in sys.argv[1:]] or [20_000, 3_000_000])
