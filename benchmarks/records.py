"""CPU time of each record step, from records in memory to records in memory, compared with sorting as many values.

python -m benchmarks.records
"""

import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from benchmarks.common import print_table
from benchmarks.methods import CATEGORY_COUNTS, LEVELS, generate_census, measure_cpu_seconds
from pipeline.privacy.keys import Key
from pipeline.release.inputs import ReleaseInputs
from pipeline.runtime.progress import Progress
from pipeline.runtime.workers import Resources
from pipeline.steps.protocols import StepContext

PERSON_COUNTS = (1_000_000, 10_000_000)
STEP_SETTINGS: dict[str, dict[str, Any]] = {
    "recode": {
        "generalise": {"age": "broad"},
        "min_area": 400,
        "min_category": {"nat": 5000},
        "amounts": {"pay": {"round": "census"}},
    },
    "sample": {"rate": "0.1"},
    "amount_noise": {"amounts": {"pay": {"add": 500, "multiply": 0.1}}},
    "pram": {"change": {"nat": {"epsilon": 3}, "sex": {"keep": "0.9"}}},
    "k_anonymity": {"k": 5, "keys": ["g4", "sex", "marital", "age", "nat"], "generalise": {"age": "broad", "g4": "g3"}},
    "synthesise": {"columns": ["nat", "pay"]},
}


def main(directory: Path) -> None:
    attributes: dict[str, Any] = {
        name: {"values": list(range(CATEGORY_COUNTS[name])), "other": "x"} for name in ("sex", "age", "nat", "marital")
    }
    attributes["age"]["groupings"] = {"broad": {"young": [0, 1, 2], "old": [3, 4, 5, 6]}}
    config = {
        "geography": {"levels": LEVELS},
        "attributes": attributes,
        "amounts": {"pay": {}},
        "tables": {"t": {"query": "total", "levels": "g1"}},
    }
    context = StepContext(directory, directory, Resources(1), Progress())
    timings: dict[str, list[Any]] = {}
    for person_count in PERSON_COUNTS:
        areas, persons = generate_census(person_count)
        pay = np.random.default_rng(0).lognormal(10, 1, person_count).astype(int)
        persons, records = persons.select(*LEVELS, *attributes, pay=pay), None
        for name, settings in STEP_SETTINGS.items():
            inputs = ReleaseInputs.from_config({**config, "protect": [{"method": name, **settings}]}, areas)
            records = records or inputs.read_dataset(persons).persons
            run_step = partial(inputs.steps.record_steps[0].transform_records, records, Key.from_entropy(), context)
            seconds = None
            if name != "synthesise":
                seconds = measure_cpu_seconds(run_step, 3)
            elif person_count == PERSON_COUNTS[0]:
                seconds = measure_cpu_seconds(run_step, 1)
            timings.setdefault(name, []).append(seconds)
        values = np.random.default_rng(0).random(person_count)
        timings.setdefault("numpy's argsort", []).append(measure_cpu_seconds(values.argsort, 3))
    rows = [(name, small, large, large and large / small) for name, (small, large) in timings.items()]
    print_table("CPU seconds", pl.DataFrame(rows, ["step", "1 million", "10 million", "growth"], orient="row"))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(Path(temporary_directory))
