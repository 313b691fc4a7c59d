"""Rounding and independent noise on Rhode Island's Hispanic by race table, through `run`.

python -m benchmarks.classical
"""

import tempfile
import time
from typing import Any

import pipeline
from benchmarks.common import SHARED, read_config, require_shared_data

LEVELS_TO_TRACT = ["state", "county", "tract"]
LEVELS_TO_BLOCK = [*LEVELS_TO_TRACT, "block_group", "block"]
CASES: list[tuple[dict[str, Any], dict[str, Any]]] = [  # the step and the table
    ({"method": "controlled_round", "base": 5}, {"levels": LEVELS_TO_BLOCK}),
    ({"method": "controlled_round", "base": 5, "steps": 2}, {"levels": LEVELS_TO_TRACT, "margins": True}),
    ({"method": "random_round", "base": 5}, {"levels": LEVELS_TO_BLOCK, "margins": True}),
    ({"method": "noise", "rho": 1}, {"levels": LEVELS_TO_BLOCK, "margins": True}),
]

if __name__ == "__main__":
    require_shared_data()
    print("| method | down to | margins | CPU s | result |\n|---|---|---|---|---|")
    for step, table in CASES:
        overrides = {"invariants": {}, "tables": {"t": {"query": "cenhisp * race7", **table}}, "protect": [step]}
        start_time = time.process_time()
        with tempfile.TemporaryDirectory() as output_directory:
            try:
                config = read_config(SHARED / "cases/ri2010.toml") | overrides
                result = "; ".join(pipeline.run(config, output_directory, seed=0).notes)
            except pipeline.InputError as error:
                result = f"rejected: {error}"
        row = step["method"], table["levels"][-1], "yes" if "margins" in table else "no"
        print(f"| {' | '.join(row)} | {time.process_time() - start_time:.1f} | {result} |", flush=True)
