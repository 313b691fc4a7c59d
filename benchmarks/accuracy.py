"""The tables of docs/reference/accuracy.md on scores, bias, predicted errors and the optimised spine.

python -m benchmarks.accuracy
"""

import json
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import polars as pl

import pipeline
from benchmarks.common import SHARED, print_table, read_config, require_shared_data

REPLICATE_COUNT, PLANNED_REPLICATE_COUNT = 5, 20
IS_SCORED = pl.col("level").is_in(["tract", "block_group", "block"])
KEYS = ["scenario", "level", "table"]
MIN_CLASS_CELLS = 30  # the bias of a class with fewer cells is not reported


def compute_mean_metrics(configs: Mapping[str, Any], replicate_count: int = REPLICATE_COUNT) -> pl.DataFrame:
    """Run each config as a scenario, and return each metric's mean over the replicates."""
    scenarios = [{"name": name, "config": config} for name, config in configs.items()]
    study = {"replicates": replicate_count, "sample": 0, "inference_sample": 0, "split_up_to": 0, "scenario": scenarios}
    with tempfile.TemporaryDirectory() as output_directory:
        rows = pipeline.compare(study, output_directory, seed=0).rows.filter(category="all")
    return rows.group_by(*KEYS, "size_class", "metric", maintain_order=True).agg(pl.mean("value"))


def select_mae(rows: pl.DataFrame) -> pl.DataFrame:
    return rows.filter(metric="mae", size_class="all").select(*KEYS, "value")


def compute_ratios(
    rows: pl.DataFrame, reference: pl.DataFrame, on: tuple[str, ...] = ("level", "table")
) -> pl.DataFrame:
    """Divide each value of `rows` by the matching value of `reference`, where that is positive."""
    joined = rows.join(reference.select(*on, reference="value"), on, maintain_order="left")
    return joined.filter(pl.col("reference") > 0).select(*KEYS, pl.col("value") / pl.col("reference"))


def print_scores(heading: str, ratios: pl.DataFrame) -> None:
    value = pl.col("value")
    by_scenario = ratios.filter(IS_SCORED).group_by("scenario", maintain_order=True)
    print_table(heading, by_scenario.agg(score=value.log().mean().exp(), best=value.min(), worst=value.max()), 3)


def print_bias(rows: pl.DataFrame, metric_suffix: str) -> None:
    rows = rows.filter(
        IS_SCORED, pl.col("scenario").is_in(["das2020", "bayes"]), pl.col("metric").str.ends_with(metric_suffix)
    )
    classes = (
        rows.pivot("metric", values="value")
        .rename({f"me_{metric_suffix}": "me", f"cells_{metric_suffix}": "cells"})
        .filter(pl.col("cells") >= MIN_CLASS_CELLS)
        .sort("level", "table", "scenario", maintain_order=True)
    )
    block_classes = classes.filter(pl.col("table").is_in(["total", "detailed"]), level="block")
    print_table(
        f"Mean error {metric_suffix}, blocks",
        block_classes.pivot("size_class", index=["table", "scenario"], values="me"),
    )
    mean_bias = classes.group_by(KEYS, maintain_order=True).agg(
        value=(pl.col("me").abs() * pl.col("cells")).sum() / pl.sum("cells")
    )
    ratios = compute_ratios(mean_bias.filter(scenario="bayes"), mean_bias.filter(scenario="das2020"))
    print_table(
        f"Absolute bias {metric_suffix}, averaged over cells, relative to das2020",
        ratios.drop("scenario").pivot("table", values="value"),
    )
    paired = classes.pivot("scenario", index=["level", "table", "size_class"], values="me")
    worse = paired.with_columns(excess=pl.col("bayes").abs() - pl.col("das2020").abs()).filter(pl.col("excess") > 0.1)
    print_table(
        f"Of {len(paired)} classes {metric_suffix}, worse than das2020 by over 0.1",
        worse.sort("excess", descending=True),
    )


def print_predictions(rows: pl.DataFrame, configs: Mapping[str, Any], levels: list[str]) -> None:
    predicted = pl.concat(
        pipeline.plan(config).frame("error").select("level", "table", scenario=pl.lit(name), value="expected_mae")
        for name, config in configs.items()
    )
    ratios = compute_ratios(predicted.filter(pl.col("level").is_in(levels)), select_mae(rows), tuple(KEYS))
    print_table("Ratio of predicted to measured error", ratios.pivot("table", values="value"))


def benchmark_rhode_island() -> None:
    path, hint = SHARED / "cases/ri2010.toml", {"size_hint": "housing_units"}
    configs = {name: read_config(path, estimator=name) for name in ("das2020", "pooled", "bayes")}
    configs["bayes, size hint"] = read_config(path, hint)
    configs["planned"] = read_config(path, hint, levels=None, plan={"caps": {"block": "0.205292"}})
    targets = {"for " + " and ".join(names): names for names in (["place"], ["sduni"], ["place", "sduni"])}
    spines = {name: read_config(path, {"optimise_for": names}) for name, names in targets.items()}
    rows = compute_mean_metrics(configs | spines)
    errors = select_mae(rows)
    scores = json.loads((SHARED / "baseline/ri2010_scores.json").read_text())["mae"]
    reference = pl.DataFrame(
        [(*key.split("/"), value) for key, value in scores.items()], [*KEYS[1:], "value"], orient="row"
    )
    ratios = compute_ratios(errors.filter(pl.col("scenario").is_in(list(configs))), reference)
    print_scores("Rhode Island, relative to the reference", ratios)
    planned_rows = compute_mean_metrics({"planned": configs["planned"]}, PLANNED_REPLICATE_COUNT)
    planned_ratios = compute_ratios(select_mae(planned_rows), reference)
    print_scores(f"Over {PLANNED_REPLICATE_COUNT} seeds", planned_ratios)
    print_table("Its worst tables at any level", planned_ratios.top_k(3, by="value"))
    print_table("By table", ratios.filter(pl.col("scenario") != "bayes, size hint").pivot("table", values="value"))
    for metric_suffix in ("by_size", "by_homogeneity"):
        print_bias(rows, metric_suffix)
    print_predictions(
        rows, {name: configs[name] for name in ("bayes", "planned")}, ["state", "county", "tract", "block"]
    )
    totals = errors.filter(pl.col("scenario").is_in(["bayes", *spines]), table="total").drop("table")
    print_table("Error of totals, by spine", totals.pivot("level", values="value").drop("nation", "state"))
    print_scores(
        "Optimised spines, relative to the declared spine",
        compute_ratios(errors.filter(pl.col("scenario").is_in(list(spines))), errors.filter(scenario="bayes")),
    )


def benchmark_synthetic_census(directory: Path) -> None:
    path, plan = pipeline.synth(1_000_000, directory, seed=7), {"people": 1_000_000}
    configs = {name: read_config(path, estimator=name, plan=plan) for name in ("das2020", "pooled", "bayes")}
    configs["planned"] = read_config(path, levels=None, plan=plan | {"caps": {"block": "0.2058"}})
    rows = compute_mean_metrics(configs)
    errors = select_mae(rows)
    print_scores(
        "A million synthetic persons, relative to das2020", compute_ratios(errors, errors.filter(scenario="das2020"))
    )
    print_predictions(rows, {name: configs[name] for name in ("bayes", "planned")}, ["county", "tract", "block"])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        benchmark_synthetic_census(Path(temporary_directory))
    require_shared_data()
    benchmark_rhode_island()
