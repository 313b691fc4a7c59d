"""The inference advantage of each method on Rhode Island, and a study of that state for a committee.

python -m benchmarks.risk [advantage] [study] [--out DIRECTORY]

With `--out`, the finished runs are kept, and the committee page is DIRECTORY/study/confidential/study.html.
"""

import argparse
import gc
import sys
import tempfile
import time
from pathlib import Path

import polars as pl

import pipeline
from benchmarks.common import SHARED, print_table, read_config, require_shared_data

SWAP = {"method": "swap", "k_anonymity": 2, "risk": ["cenhisp", "race7"], "similar": [["voting_age"]]}
CELL_KEY = {"method": "cellkey", "max_noise": 2, "variance": "1"}
METHODS = {
    **{f"TopDown, rho {rho}": {"set": {"rho": rho}} for rho in ("0.01", "1.66", "6", "30", "1000")},
    "TopDown, rho 30, measurements published": {"set": {"rho": "30", "publish_measurements": True}},
    "noise, rho 30": {"protect": [{"method": "noise", "rho": 30}]},
    "swapping": {"protect": [SWAP]},
    "cell key": {"protect": [CELL_KEY]},
    "swapping, then cell key": {"protect": [SWAP, CELL_KEY]},
    "random rounding to 5": {"protect": [{"method": "random_round", "base": 5}]},
    "coarsening": {"protect": [{"method": "coarsen"}]},
    "no protection": {"protect": []},
}
# Suppression is run on one table of 28 cells with its margins, since it is slow on all seven.
ONE_TABLE = {"t": {"query": "voting_age * cenhisp * race7", "margins": True, "levels": ["county", "tract", "block"]}}
ONE_TABLE_METHODS = {
    "one table: suppression": {"protect": [{"method": "suppress"}]},
    "one table: coarsening": {"protect": [{"method": "coarsen"}]},
}
COLUMNS = {
    "inference_advantage": "advantage",
    "inference_advantage_low": "low",
    "inference_advantage_high": "high",
    "inference_advantage_bound": "bound",
    "inferred": "inferred",
    "inferred_left_out": "if left out",
}
STUDY = """\
known = ["voting_age"]
fund = { amount = 100_000_000, levels = ["cousub"], where = { voting_age = ["1"] } }
max_risk = 25

[[target]]
name = "misallocated school funds"
metric = "fund_misallocated"
level = "cousub"
max = 100_000

[[target]]
name = "mean error of a block's population"
table = "total"
level = "block"
max = "1.5"

[[scenario]]
name = "TopDown"
config = "config.toml"
solve = { rho = ["1", "8"] }

[[scenario]]
name = "TopDown"
config = "config.toml"
sweep = { rho = ["0.5", "7"] }

[[scenario]]
name = "Swapping"
config = "config.toml"
protect = [{ method = "swap", risk = ["cenhisp", "race7"], rate = "0.05", cap = true, adults = { voting_age = ["2"] } }]

[[scenario]]
name = "Cell key"
config = "config.toml"
protect = [{ method = "cellkey", max_noise = 2, variance = "1" }]

[[scenario]]
name = "Rounding to 5"
config = "config.toml"
protect = [{ method = "random_round", base = 5 }]

[[scenario]]
name = "Coarsening"
config = "config.toml"
protect = [{ method = "coarsen" }]
"""


def report_advantage(directory: Path) -> None:
    """Print each method's advantage, and the CPU seconds of a replicate with and without the attack."""
    config, rows = read_config(SHARED / "cases/ri2010.toml"), []
    scenarios = {name: keys | {"config": config} for name, keys in METHODS.items()}
    scenarios |= {name: keys | {"config": config | {"tables": ONE_TABLE}} for name, keys in ONE_TABLE_METHODS.items()}
    for name, keys in scenarios.items():
        study = {"replicates": 1, "sample": 0, "known": ["voting_age"], "scenario": [{"name": name, **keys}]}
        seconds = []
        for overrides in ({"inference_sample": 0}, {}):
            gc.collect()
            start_time = time.process_time()
            scores = pipeline.compare(study | overrides, directory / "advantage", seed=0, workers=1).rows
            seconds.append(time.process_time() - start_time)
        values = dict(scores.filter(pl.col("metric").is_in(list(COLUMNS))).select("metric", "value").rows())
        figures = {heading: values.get(metric) for metric, heading in COLUMNS.items()}
        rows.append({"method": name, **figures, "CPU s without": seconds[0], "CPU s with": seconds[1]})
        print(rows[-1], file=sys.stderr, flush=True)
    print_table("Inference advantage in percent, by block", pl.DataFrame(rows), decimals=1)


def report_study(directory: Path) -> None:
    """Run `STUDY` on the published files of 2010, and print its summary."""
    if not (inputs := directory / "ri").exists():
        pipeline.import_legacy(SHARED / "data/ri2010.pl.zip", inputs, households=True)
    (inputs / "study.toml").write_text(STUDY)
    start_time = time.process_time()
    report = pipeline.compare(inputs / "study.toml", directory / "study", seed=0, workers=1)
    print(*report.summary, f"{time.process_time() - start_time:.0f} s of CPU", sep="\n")


def main() -> None:
    sections = {"advantage": report_advantage, "study": report_study}
    parser = argparse.ArgumentParser()
    parser.add_argument("sections", nargs="*", choices=list(sections))
    parser.add_argument("--out", type=Path)
    arguments = parser.parse_args()
    require_shared_data()
    with tempfile.TemporaryDirectory() as directory:
        for name in arguments.sections or sections:
            sections[name](arguments.out or Path(directory))


if __name__ == "__main__":
    main()
