"""How often the 90% intervals of `query` and the uncalibrated ones of `bootstrap` contain the true count.

python -m benchmarks.coverage
"""

import tempfile
from pathlib import Path

import numpy as np
import polars as pl

import pipeline
from benchmarks.common import SHARED, print_table, read_config, require_shared_data
from pipeline.inference.bootstrap import correct_bias
from pipeline.metrics.accuracy import BIAS_BREAKS, BIAS_CLASSES
from pipeline.model.counts import Aggregator
from pipeline.release.inputs import ReleaseInputs
from pipeline.storage.table_reader import create_code_lists, read_table

TABLES, LEVELS = ("total", "hispanic_race7"), ("tract", "block_group", "block", "place", "sldl")
MIN_CLASS_CELLS = 30  # the coverage of a class with fewer cells is not reported


def main(directory: Path) -> None:
    config = read_config(SHARED / "cases/ri2010.toml", publish_measurements=True)
    inputs = ReleaseInputs.from_config(config, None)
    design = inputs.design
    aggregator, code_lists = Aggregator(design, inputs.read_dataset(None).persons), create_code_lists(design.hierarchy)
    tables = [table for table in design.tables if table.name in TABLES]
    releases = [pipeline.run(config, directory / str(seed), seed=seed).public for seed in range(5)]
    rows: list[dict[str, object]] = []
    for table in tables:
        for level in map(design.get_level, LEVELS):
            histogram = aggregator.get_level_counts(table.query, level)
            true_counts = histogram.take_areas(level.code_order).to_dense().ravel()
            results = [pipeline.query(public, table.query.name, level=level.name) for public in releases]
            is_covered = [
                (result["low"].to_numpy() <= true_counts) & (true_counts <= result["high"].to_numpy())
                for result in results
            ]
            rows.append({"table": table.name, "level": level.name, "covered": 100 * np.mean(is_covered)})
    print_table("query: percent covered, 5 releases", pl.DataFrame(rows).pivot("level", values="covered"), 1)

    replicates, rows = pipeline.bootstrap(releases[0], directory / "replicates", seed=0), []
    for table in tables:
        paths = (replicates.folder / str(index) / f"{table.name}.parquet" for index in range(replicates.count + 1))
        replicate_tables = [read_table(path, table, code_lists)[0] for path in paths]
        for level in map(design.get_level, LEVELS[:3]):
            published, *replicated = (histograms[level].to_dense().ravel() for histograms in replicate_tables)
            corrected, half_width = correct_bias(published, np.array(replicated), 0.9)
            true_counts = aggregator.get_level_counts(table.query, level).to_dense().ravel()
            is_within = np.abs(corrected - true_counts) <= half_width
            size_classes = np.searchsorted(BIAS_BREAKS, true_counts, "right")
            row: dict[str, object] = {"table": table.name, "level": level.name}
            for index, name in enumerate(BIAS_CLASSES):
                mask = size_classes == index
                row[name] = 100 * is_within[mask].mean() if mask.sum() >= MIN_CLASS_CELLS else None
            rows.append(row)
    print_table(
        "bootstrap, uncalibrated: percent covered by true count, 25 replicates of one release", pl.DataFrame(rows), 0
    )


if __name__ == "__main__":
    require_shared_data()
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(Path(temporary_directory))
