"""Bias and coverage of each correction and sampler, on releases that the real protection steps make.

Usage: python -m benchmarks.corrections [REPLICATES] [GROUP ...]

A replicate draws a new population, protects it, and estimates a parameter that is known.
"""

import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import polars as pl
from scipy import stats

import pipeline
from benchmarks.common import print_table
from pipeline.inference.corrections.public_use import PublicUseFile

ONE_AREA = pl.DataFrame({"town": ["t"]})
BANDS = [{"start": start, "value": start + 5} for start in (0, 10, 20, 30, 40, 50, 60, 70)]
RECORD_STEPS = [
    {"method": "amount_noise", "amounts": {"added": {"add": 8}, "multiplied": {"multiply": 0.15}}},
    {"method": "pram", "change": {"group": {"keep": "0.7"}, "score": {"keep": "0.7"}}},
    {
        "method": "recode",
        "amounts": {
            "rounded": {"round": 9},
            "randomly_rounded": {"round": 9, "random": True},
            "top_coded": {"top": 52},
            "banded": {"round": BANDS, "top": 55},
            "extreme": {"round": BANDS},
            "extreme_term": {"round": BANDS},
        },
    },
    {"method": "split_sample", "amounts": {"split": {"width": 20, "splits": 10}}},
]
PERTURBED_TERMS = {
    "added": "additive noise",
    "multiplied": "multiplicative noise",
    "rounded": "rounding",
    "randomly_rounded": "random rounding",
    "split": "split sampling",
}
IRREGULAR_STEPS = [
    {"method": "amount_noise", "amounts": {"skewed": {"multiply": 0.3}}},
    {
        "method": "recode",
        "amounts": {
            "rounded": {"round": 5},
            "randomly_rounded": {"round": 5, "random": True},
            "heaped_rounded": {"round": 5},
            "top_coded": {"top": 52},
        },
    },
    {
        "method": "split_sample",
        "amounts": {"split": {"width": 20, "splits": 4}, "undithered": {"width": 20, "splits": 4, "dither": False}},
    },
]
SKEWED_CASE = "skewed and heteroskedastic, multiplicative noise"
IRREGULAR_MODELS = {  # the response, the term, and the column that estimates the truth
    "heaped, split sampling, mean": ("split", None, "estimate"),
    "heaped, split sampling, slope": ("heaped_outcome", "split", "estimate"),
    "heaped, split sampling without dither, mean": ("undithered", None, "lower_bound"),
    "heaped, rounding": ("heaped_outcome", "heaped_rounded", "lower_bound"),
    "smooth, rounding": ("outcome", "rounded", "estimate"),
    "smooth, random rounding": ("outcome", "randomly_rounded", "estimate"),
    SKEWED_CASE: ("skewed_outcome", "skewed", "estimate"),
}
FILES_PER_RELEASE = 100
# The covariance of 50 sqrt(x) with x over the variance of x, from E[x**k] = exp(0.245 k**2).
CONCAVE_SLOPE = 50 * (np.exp(0.245 * 2.25) - np.exp(0.245 * 1.25)) / (np.exp(0.245 * 4) - np.exp(0.245 * 2))
SCORES = np.arange(-8, 8)
AGE_OFFSETS = np.linspace(-1, 1, 12)


class Outcome(NamedTuple):
    case: str
    truth: float
    naive: float
    estimate: float | None
    low: float
    high: float


def describe_outcome(
    case: str, truth: float, naive: float, result: pipeline.Estimates, index: int = -1, column: str = "estimate"
) -> Outcome:
    """Return row `index` of `result`. For bounds, `column` is the one that the truth attains."""
    row = result.rows.row(index, named=True)
    return Outcome(case, truth, naive, row[column], row["low"], row["high"])


def fit_naive_slope(outcome: pl.Series, *terms: object) -> float:
    """Return the least squares coefficient of the last of `terms`."""
    columns = np.column_stack([np.ones(len(outcome)), *terms])
    return float(np.linalg.lstsq(columns, outcome.to_numpy().astype(float))[0][-1])


def generate_records(generator: np.random.Generator, size: int) -> pl.DataFrame:
    """Return records in which each perturbed variable has an outcome, or is one, with a known coefficient."""
    amount, noise = generator.normal(40, 10, size).clip(1, 79), generator.normal(0, 5, size)
    group, score = generator.choice(3, size, p=[0.5, 0.3, 0.2]), generator.choice(SCORES, size)
    treated = generator.integers(2, size=size)
    takes_up = generator.random(size) < 0.1 + 0.7 * (score >= 0)
    income = 40 + 10 * treated + generator.normal(0, 8, size)
    band_start = 10 * generator.integers(1, 6, size)
    inexact = dict.fromkeys(PERTURBED_TERMS, amount) | {"top_coded": income, "banded": income}
    columns = inexact | {
        "outcome": 2 * amount + noise,
        "group_outcome": 10 * (group == 2) + noise,
        "jump_outcome": score + 10 * (score >= 0) + noise,
        "kink_outcome": score + 3 * np.maximum(score, 0) + noise,
        "fuzzy_outcome": score + 10 * takes_up + noise,
        "extreme": band_start + 9.99 * treated,  # at the ends of its bands, where the bounds are attained
        "extreme_term": band_start + 9.99 * (band_start < 30),
    }
    columns["extreme_outcome"] = 2 * columns["extreme_term"] + noise
    categories = {"group": group, "score": score, "treated": treated, "takes_up": takes_up * 1}
    return pl.DataFrame({name: values.round(2) for name, values in columns.items()} | categories).with_columns(
        town=pl.lit("t")
    )


def make_record_config(records: pl.DataFrame, steps: list[dict]) -> dict:
    """Return a config that releases every column of `records`, from `generate_records`, in a public-use file."""
    values = {"group": [0, 1, 2], "score": SCORES.tolist(), "treated": [0, 1], "takes_up": [0, 1]}
    return {
        "geography": {"levels": ["town"]},
        "attributes": {name: {"values": codes} for name, codes in values.items() if name in records},
        "amounts": {column.name: {"decimals": 2} for column in records if column.dtype.is_float()},
        "tables": {"total": "total"},
        "output": {"public_use": records.drop("town").columns},
        "protect": steps,
    }


def release_records(records: pl.DataFrame, steps: list[dict], directory: Path, seed: int) -> pipeline.Release:
    config = make_record_config(records, steps)
    return pipeline.run(config, directory, data=records, geography=ONE_AREA, seed=seed, workers=1)


def correct_records(release: pipeline.Release) -> Iterator[Outcome]:
    """Yield the outcome of each correction of a release of `generate_records` by `RECORD_STEPS`.

    These amounts are smooth and normal. `simulate_irregular_records` has the defaults, which do not assume that.
    """
    rows, public = release.public_use(), release.public
    treated, score = rows["treated"] == "1", rows["score"].cast(int).to_numpy()
    for term, label in PERTURBED_TERMS.items():
        result = pipeline.fit_regression(public, f"outcome ~ {term}", smooth=True)
        yield describe_outcome(f"regression, {label}", 2, fit_naive_slope(rows["outcome"], rows[term]), result)
    naive = fit_naive_slope(rows["group_outcome"], rows["group"] == "1", rows["group"] == "2")
    yield describe_outcome("regression, PRAM", 10, naive, pipeline.fit_regression(public, "group_outcome ~ group"))

    design, is_above, ramp = {"cutoff": 0, "bandwidth": 8}, score >= 0, np.maximum(score, 0)
    result = pipeline.fit_discontinuity(public, "jump_outcome", "score", **design)
    yield describe_outcome("discontinuity", 10, fit_naive_slope(rows["jump_outcome"], score, ramp, is_above), result)
    yield correct_kink(public, rows)
    result = pipeline.fit_discontinuity(public, "fuzzy_outcome", "score", treatment="takes_up", **design)
    naive = fit_naive_slope(rows["fuzzy_outcome"], score, ramp, is_above) / 0.7  # over the true jump in take-up
    yield describe_outcome("fuzzy discontinuity", 10, naive, result)

    for amount, label in (("top_coded", "top-coding"), ("banded", "banding")):
        result = pipeline.fit_interval_regression(public, f"{amount} ~ treated", assume_normal=True)
        yield describe_outcome(f"interval regression, {label}", 10, fit_naive_slope(rows[amount], treated), result, 1)
    result = pipeline.estimate_distribution(public, "split", [30], smooth=True)
    yield describe_outcome(
        "Turnbull, split sampling", stats.norm.cdf(29.995, 40, 10), (rows["split"] < 30).mean(), result
    )
    result = pipeline.bound_regression(public, "extreme ~ treated")
    naive = fit_naive_slope(rows["extreme"], treated)
    yield describe_outcome("bounds, banded response", 9.99, naive, result, column="upper_bound")
    yield bound_banded_term(public, rows)


def correct_kink(public: Path, rows: pl.DataFrame) -> Outcome:
    score = rows["score"].cast(int).to_numpy()
    result = pipeline.fit_discontinuity(public, "kink_outcome", "score", cutoff=0, bandwidth=8, kink=True)
    return describe_outcome("kink", 3, fit_naive_slope(rows["kink_outcome"], score, np.maximum(score, 0)), result)


def bound_banded_term(public: Path, rows: pl.DataFrame) -> Outcome:
    result = pipeline.bound_regression(public, "extreme_outcome ~ extreme_term")
    naive = fit_naive_slope(rows["extreme_outcome"], rows["extreme_term"])
    return describe_outcome("bounds, banded term", 2, naive, result, column="upper_bound")


def correct_irregular_model(public: Path, rows: pl.DataFrame, case: str) -> Outcome:
    response, term, column = IRREGULAR_MODELS[case]
    naive = fit_naive_slope(rows[response], *([rows[term]] if term else []))
    result = pipeline.fit_regression(public, f"{response} ~ {term or 1}")
    return describe_outcome(case, 2 if term else 40, naive, result, column=column)


def simulate_records(directory: Path, replicate_count: int) -> Iterator[Outcome]:
    for seed in range(replicate_count):
        records = generate_records(np.random.default_rng(seed), 4000)
        yield from correct_records(release_records(records, RECORD_STEPS, directory, seed))
        shutil.rmtree(directory)


def correct_slices(
    release: pipeline.Release, size: int, correct: Callable[[Path, pl.DataFrame], Outcome]
) -> Iterator[Outcome]:
    """Yield the outcome of each slice of `size` records of the public-use file, unless its model is refused.

    Steps that change each record independently make the slices independent files, at the cost of one release.
    """
    file = PublicUseFile.from_release(release.public, [name for name in release.public_use().columns if name != "town"])
    for rows in file.rows.sample(fraction=1, shuffle=True, seed=0).iter_slices(size):
        with (
            patch.object(PublicUseFile, "from_release", return_value=replace(file, rows=rows)),
            suppress(pipeline.InputError),
        ):
            outcome = correct(release.public, rows)
            yield outcome._replace(case=f"{outcome.case}, more files")


def simulate_replication(directory: Path, replicate_count: int) -> Iterator[Outcome]:
    """The three estimators that are furthest from linear, on 3 to 25 times as many files, with other seeds."""
    kink_steps = [{"method": "pram", "change": {"score": {"keep": "0.7"}}}]
    band_steps = [{"method": "recode", "amounts": {"extreme_term": {"round": BANDS}}}]
    correct_skewed = partial(correct_irregular_model, case=SKEWED_CASE)
    for generate, size, columns, steps, correct, factor in (
        (generate_records, 4000, ["score", "kink_outcome"], kink_steps, correct_kink, 10),
        (generate_records, 4000, ["extreme_term", "extreme_outcome"], band_steps, bound_banded_term, 3),
        (generate_irregular_records, 400, ["skewed", "skewed_outcome"], IRREGULAR_STEPS[:1], correct_skewed, 25),
    ):
        for seed in range(10**6, 10**6 + -(-factor * replicate_count // FILES_PER_RELEASE)):
            records = generate(np.random.default_rng(seed), FILES_PER_RELEASE * size).select("town", *columns)
            yield from correct_slices(release_records(records, steps, directory, seed), size, correct)
            shutil.rmtree(directory)


def generate_irregular_records(generator: np.random.Generator, size: int) -> pl.DataFrame:
    """Return amounts with a mean of 40 that are heaped on multiples of 5, smooth or skewed, each with a slope of 2."""
    smooth, noise = generator.normal(40, 10, size), generator.normal(0, 1, size)
    heaped, skewed = 5 * np.round(smooth / 5), 40 * generator.lognormal(-0.32, 0.8, size)
    columns = dict.fromkeys(("split", "undithered", "heaped_rounded"), heaped) | {
        "rounded": smooth,
        "randomly_rounded": smooth,
        "skewed": skewed,
        "top_coded": 10 * (treated := generator.integers(2, size=size)) + 40 + (5 + 6 * treated) * noise,
        "heaped_outcome": 2 * heaped + 5 * noise,
        "outcome": 2 * smooth + 5 * noise,
        "skewed_outcome": skewed * (2 + noise / 2),
    }
    frame = pl.DataFrame({name: values.round(2) for name, values in columns.items()})
    return frame.with_columns(treated=treated, town=pl.lit("t"))


def simulate_irregular_records(directory: Path, replicate_count: int) -> Iterator[Outcome]:
    """Files of 400 records, with default arguments. In the last case, the estimate is whether the model is refused."""
    for seed in range(replicate_count):
        records = generate_irregular_records(np.random.default_rng(seed), 400)
        release = release_records(records, IRREGULAR_STEPS, directory, seed)
        rows = release.public_use()
        for case in IRREGULAR_MODELS:
            with suppress(pipeline.InputError):  # one record can dominate a skewed term. The summary counts the others
                yield correct_irregular_model(release.public, rows, case)
        try:
            pipeline.fit_interval_regression(release.public, "top_coded ~ treated")
            is_refused = False
        except pipeline.InputError:
            is_refused = True
        yield Outcome("refusal of unequal variances", 1, 0, is_refused, 0, is_refused)
        shutil.rmtree(directory)


def generate_validation_records(generator: np.random.Generator, size: int, *, is_linear: bool) -> pl.DataFrame:
    """Return an outcome with slope 0.5, or else one that is concave in a log-normal amount, with `CONCAVE_SLOPE`."""
    amount = generator.normal(40, 10, size) if is_linear else generator.lognormal(0, 0.7, size)
    outcome = (0.5 * amount if is_linear else 50 * np.sqrt(amount)) + generator.normal(0, 5, size)
    return pl.DataFrame({"amount": amount.round(2), "outcome": outcome.round(2), "treated": 0, "town": "t"})


def validate_records(records: pl.DataFrame, directory: Path, seed: int, rho: float = 0.1) -> pipeline.Estimates:
    """Leaves of 1,000 records are too coarse for the slope, which the synthetic file therefore understates."""
    steps = [{"method": "synthesise", "columns": ["outcome"], "leaf": 1000, "copies": 2}]
    release_records(records, steps, directory, seed)
    sources = {"config": make_record_config(records, steps), "data": records, "geography": ONE_AREA}
    return pipeline.validate_model(directory, "outcome ~ amount", rho=rho, seed=seed, **sources)


def simulate_validation(directory: Path, replicate_count: int) -> Iterator[Outcome]:
    for seed in range(replicate_count):
        for case, truth in (("validation run", 0.5), ("validation run, concave mean", CONCAVE_SLOPE)):
            records = generate_validation_records(np.random.default_rng(seed), 4000, is_linear=truth == 0.5)
            result = validate_records(records, directory, seed)
            yield describe_outcome(case, truth, result.rows["synthetic"][-1], result)
            shutil.rmtree(directory)


def release_counts(counts: np.ndarray, directory: Path, step: dict, **overrides: object) -> pipeline.Release:
    """Release `counts`, of shape [area, row, column], as the table `cells`. Area `i` has the code `f"{i:05}"`."""
    areas, rows, columns = np.indices(counts.shape).reshape(3, -1)
    codes = pl.Series("town", [f"{index:05}" for index in range(len(counts))])
    records = pl.DataFrame({"town": codes.gather(areas), "row": rows, "column": columns, "n": counts.reshape(-1)})
    config = {
        "data": {"count": "n"},
        "geography": {"levels": ["town"]},
        "attributes": {
            name: {"values": list(range(size))} for name, size in zip(("row", "column"), counts.shape[1:], strict=True)
        },
        "tables": {"cells": {"query": "row * column", "levels": ["town"], "zeros": True}},
        "protect": [step],
    }
    return pipeline.run(config | overrides, directory, data=records, geography=codes.to_frame(), seed=0, workers=1)


def compute_age_means(level: np.ndarray, slope: np.ndarray) -> np.ndarray:
    return np.exp(level + slope * AGE_OFFSETS)


def simulate_mcmc(directory: Path, replicate_count: int) -> Iterator[Outcome]:
    """Each area is a replicate, with parameters from the prior. The naive estimate takes a negative count as 0."""
    generator, prior = np.random.default_rng(0), {"level": stats.norm(1.5, 0.5), "slope": stats.norm(1.5, 0.7)}
    levels, true_slopes = (item.rvs((replicate_count, 1), random_state=generator) for item in prior.values())
    true_counts = generator.poisson(compute_age_means(levels, true_slopes))
    release = release_counts(true_counts[:, None], directory, {"method": "noise", "rho": "1/25"})
    published = release.table("cells")["count"].to_numpy().reshape(replicate_count, -1).clip(min=0)
    slopes = np.linspace(-3, 6, 1001)
    weights = np.exp(np.outer(slopes, AGE_OFFSETS))
    mean_offsets = weights @ AGE_OFFSETS / weights.sum(axis=1)  # the Poisson estimate matches this moment
    for area, counts in enumerate(published):
        naive = np.interp(counts @ AGE_OFFSETS / counts.sum(), mean_offsets, slopes)
        options = {"areas": f"{area:05}", "seed": area, "draws": 4800}
        result = pipeline.sample_mcmc(release.public, "cells", prior, compute_age_means, **options)
        yield describe_outcome("data augmentation MCMC", true_slopes[area, 0], naive, result)


def simulate_abc(directory: Path, replicate_count: int) -> Iterator[Outcome]:
    """The parameter is from the prior, under which an exact posterior mean is unbiased and its intervals cover."""
    generator, prior = np.random.default_rng(0), {"rate": stats.gamma(2, scale=1)}
    rates = prior["rate"].rvs(replicate_count, random_state=generator)
    step = {"method": "noise", "distribution": "laplace", "epsilon": "2/3"}
    release = release_counts(generator.poisson(np.repeat(rates, 3)).reshape(-1, 1, 3), directory, step)
    published = release.table("cells")["count"].to_numpy().reshape(replicate_count, -1).clip(min=0)

    def simulate_counts(generator: np.random.Generator, rate: np.ndarray) -> np.ndarray:
        return generator.poisson(rate * np.ones(3))

    for area, (rate, counts) in enumerate(zip(rates, published, strict=True)):
        options = {"areas": f"{area:05}", "seed": area, "draws": 500}
        result = pipeline.sample_abc(release.public, "cells", prior, simulate_counts, **options)
        yield describe_outcome("exact ABC", rate, counts.mean(), result)


def simulate_independence(directory: Path, replicate_count: int) -> Iterator[Outcome]:
    """The estimates are whether each test rejects at 10%, and the interval covers if the corrected test does not."""
    means = 600 * np.outer([0.5, 0.3, 0.2], [0.6, 0.3, 0.1])
    counts = np.random.default_rng(0).poisson(means, (replicate_count, 3, 3))
    for name, budget in {"gaussian": {"rho": "1/64"}, "laplace": {"epsilon": "1/3"}}.items():
        release = release_counts(counts, directory / name, {"method": "noise", "distribution": name, **budget})
        for area, cells in enumerate(release.table("cells")["count"].to_numpy().reshape(counts.shape)):
            naive = stats.chi2_contingency(cells.clip(min=0) + 1e-9).pvalue <= 0.1
            result = pipeline.assess_independence(release.public, "cells", areas=f"{area:05}", seed=area)
            rejects = float(result.diagnostics["p_value"] <= 0.1)
            yield Outcome(f"independence test, {name}", 0.1, naive, rejects, rejects, 1)


def simulate_invariants(directory: Path, replicate_count: int) -> Iterator[Outcome]:
    """One small count of each area. The naive estimate takes a negative count as 0."""
    counts = np.tile([[1, 4, 9], [2, 30, 0]], (replicate_count, 1, 1))
    for name, queries in {"total": ["total"], "both margins": ["row", "column"]}.items():
        invariants = {"exact": [{"level": "town", "query": query} for query in queries]}
        step = {"method": "noise", "rho": "1/25"}
        release = release_counts(counts, directory / name, step, invariants=invariants)
        rows = pipeline.estimate_counts(release.public, "cells").rows.filter(row="0", column="0")
        for estimate, low, high in rows.select("estimate", "low", "high").rows():
            yield Outcome(f"noise, exact {name}", 1, max(estimate, 0), estimate, low, high)


def simulate_suppression(directory: Path, replicate_count: int) -> Iterator[Outcome]:
    """The first null of each area. The naive estimate takes it as 0."""
    counts = np.random.default_rng(0).poisson(6, (replicate_count, 3, 4))
    tables = {"cells": {"query": "row * column", "levels": ["town"], "margins": True}}
    release = release_counts(counts, directory, {"method": "suppress"}, tables=tables)
    rows = pipeline.bound_suppressed_cells(release.public, "cells").rows
    rows = rows.filter(pl.col("row") != "Total", pl.col("column") != "Total").unique("geocode", keep="first")
    for *labels, low, high in rows.select("geocode", "row", "column", "low", "high").rows():
        yield Outcome("suppressed cell", counts[tuple(map(int, labels))], 0, None, low, high)


GROUPS = {
    "records": simulate_records,
    "replication": simulate_replication,
    "irregular": simulate_irregular_records,
    "validation": simulate_validation,
    "mcmc": simulate_mcmc,
    "abc": simulate_abc,
    "independence": simulate_independence,
    "invariants": simulate_invariants,
    "suppression": simulate_suppression,
}


def collect_outcomes(outcomes: Iterator[Outcome]) -> pl.DataFrame:
    schema = dict.fromkeys(Outcome._fields, pl.Float64) | {"case": pl.String}
    return pl.DataFrame(
        [(case, *(x if x is None else float(x) for x in row)) for case, *row in outcomes], schema, orient="row"
    )


def summarise_outcomes(outcomes: pl.DataFrame) -> pl.DataFrame:
    """Return each case's biases, the Monte Carlo error of the corrected one, and the coverage in percent."""
    errors, truth = pl.col("estimate") - pl.col("truth"), pl.col("truth")
    return outcomes.group_by("case", maintain_order=True).agg(
        truth.mean(),
        naive_bias=(pl.col("naive") - truth).mean(),
        corrected_bias=errors.mean(),
        monte_carlo_error=errors.std() / pl.len().sqrt(),
        coverage=100 * truth.is_between("low", "high").mean(),
        replicate_count=pl.len(),
    )


def main() -> None:
    replicate_count = int(sys.argv[1]) if len(sys.argv) > 1 else 400
    for name in sys.argv[2:] or GROUPS:
        with tempfile.TemporaryDirectory() as directory:
            outcomes = collect_outcomes(GROUPS[name](Path(directory, name), replicate_count))
        print_table(f"{name}: {replicate_count} replicates", summarise_outcomes(outcomes), 4)


if __name__ == "__main__":
    main()
