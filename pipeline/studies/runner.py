"""The `compare` command: runs each replicate that the output directory does not hold yet, and writes the results."""

import json
import secrets
import shutil
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import polars as pl

from pipeline.config.loader import ConfigSource
from pipeline.errors import InputError
from pipeline.methods.adaptive.table import AdaptiveDesign
from pipeline.metrics.adaptive import score_adaptive_tables
from pipeline.metrics.advantage.attack import INFERENCE
from pipeline.metrics.ground_truth import GroundTruth
from pipeline.metrics.rows import concat_rows
from pipeline.metrics.scoring import Scores, score_release
from pipeline.model.dataset import Dataset
from pipeline.model.records import Records
from pipeline.privacy.keys import Key
from pipeline.reports.result_files import encode_metrics_csv, encode_parquet
from pipeline.reports.runner import Report
from pipeline.runtime.paths import StrPath
from pipeline.runtime.progress import Progress
from pipeline.runtime.workers import Resources
from pipeline.storage.directory import ReleaseDirectory, compute_fingerprint, lock_release_directory, write_atomically
from pipeline.studies.impacts import score_impacts
from pipeline.studies.inference import score_inference
from pipeline.studies.page import render_study_page
from pipeline.studies.published import NO_COUNTERFACTUAL
from pipeline.studies.run_store import RunStore, read_run
from pipeline.studies.scenarios import Scenario, Study
from pipeline.studies.simulation import RunContext, simulate_release
from pipeline.studies.solving import solve_for_budget
from pipeline.tabular.source import InputSource

STUDY_VERSION = 1


def compare(
    study: ConfigSource,
    out: StrPath,
    *,
    data: InputSource | None = None,
    geography: InputSource | None = None,
    seed: int | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    progress: bool = False,
) -> Report:
    """Run or resume a study, and write study.html and its results to its confidential directory.

    Args:
        study: The path of a study file, or a mapping with the same keys.
        out: The output directory. Completed runs in it are reused.
        data: Overrides every scenario's source of records.
        geography: Overrides every scenario's list of areas.
        seed: Overrides the seed that is generated and stored in `out`.
        workers: The number of worker processes.
        scheduler: The address of a Dask scheduler.
        progress: Whether to display progress.
    """
    resources, reporter = Resources.from_options(workers, None, scheduler), Progress(progress)
    ReleaseDirectory(Path(out)).validate_unused(by_study=False)
    with reporter.track_stage("Reading and checking"):
        plan = Study(study, geography)
        datasets = plan.read_datasets(data)
    with lock_release_directory(Path(out)) as directory:
        directory.validate_unused(by_study=False)
        seed = _resolve_seed(directory.study_path, seed)
        record_count = max(len(dataset.persons) for dataset in datasets.values())
        store = RunStore(directory.confidential_directory, seed, resources, record_count, reporter)
        tasks: dict[Path, Callable[[], Scores]] = {}
        paths: dict[tuple[Scenario, int], list[Path]] = {}
        baseline_paths: dict[object, Path] = {}
        for index, scenario in enumerate(plan.scenarios):
            dataset = datasets[scenario]
            if scenario.budget_range:
                scenario = plan.scenarios[index] = solve_for_budget(plan, scenario, dataset, store)
            digest = plan.compute_cache_key(scenario, compute_fingerprint(dataset))
            baseline_path = baseline_paths.setdefault(scenario.risk, store.get_path(digest, "baselines"))
            tasks.setdefault(baseline_path, partial(_score_baselines, scenario, dataset.persons))
            for replicate in range(1, plan.settings.replicates + 1):
                path = store.get_path(digest, seed, replicate)
                paths[scenario, replicate] = [path, baseline_path]
                arguments = store.derive_key(replicate), store.context, replicate, plan.settings.inference_sample
                tasks[path] = partial(_run_replicate, scenario, dataset, *arguments)
        store.run_missing(tasks, "Running")
        shutil.rmtree(store.context.scratch_directory)
        with reporter.track_stage("Writing results"):
            return _write_results(plan, paths, directory.confidential_directory)


def _resolve_seed(path: Path, override: int | None) -> int:
    """Return `override`, or the seed stored at `path` for resuming. Storing it is safe: a study publishes nothing."""
    if not path.exists():
        write_atomically(path, [json.dumps({"format_version": STUDY_VERSION, "seed": secrets.randbits(62)}).encode()])
    try:
        stored = json.loads(path.read_bytes())
        version, seed = stored["format_version"], int(stored["seed"])
    except ValueError, KeyError, TypeError:
        raise InputError(f"{path}: is damaged. Remove it to restart the study") from None
    if version != STUDY_VERSION:
        raise InputError(f"{path}: has format version {version!r}, which needs a later tallyveil. Upgrade it")
    return seed if override is None else int(override)


def _run_replicate(
    scenario: Scenario, dataset: Dataset, key: Key, context: RunContext, replicate: int, inference_sample: int
) -> Scores:
    design, risk, truth = scenario.inputs.design, scenario.risk, GroundTruth(scenario.inputs.design, dataset.persons)
    adaptive_rows, inference = concat_rows([]), Scores(concat_rows([]), {INFERENCE: NO_COUNTERFACTUAL})
    if not (tables := scenario.published):
        with simulate_release(scenario, dataset, key, context) as (release, directory):
            adaptive = AdaptiveDesign.from_public_settings(
                scenario.inputs.steps.table_step.get_public_settings(), design
            )
            adaptive_rows = score_adaptive_tables(adaptive, dataset.persons, directory)
            simulate = partial(simulate_release, scenario, key=key, context=context)
            inference = score_inference(scenario, dataset, release, simulate, replicate, inference_sample)
        tables = release.tables
    scores = score_release(scenario.specification, truth, tables, Progress())
    rows = [scores.rows, adaptive_rows, risk.score_tables(truth, tables), inference.rows]
    rows += score_impacts(scenario.specification, truth, tables)
    return Scores(concat_rows(rows), scores.skipped | risk.skipped | inference.skipped)


def _score_baselines(scenario: Scenario, records: Records) -> Scores:
    return Scores(scenario.risk.score_baselines(GroundTruth(scenario.inputs.design, records)), {})


def _write_results(study: Study, paths: Mapping[tuple[Scenario, int], list[Path]], directory: Path) -> Report:
    frames = []
    for (scenario, replicate), run_paths in paths.items():
        labels = pl.lit(scenario.name).alias("scenario"), pl.lit(replicate).alias("replicate")
        frames.append(concat_rows(map(read_run, run_paths)).select(*labels, pl.all()))
    skipped = {s.name: json.loads(pl.read_parquet_metadata(paths[s, 1][0])["skipped"]) for s in study.scenarios}
    html, summary = render_study_page(study, rows := pl.concat(frames), skipped)
    result = Report(directory / "study.html", directory / "results.csv", rows, summary)
    write_atomically(directory / "results.parquet", [encode_parquet(rows)])
    write_atomically(result.csv, encode_metrics_csv(rows))
    write_atomically(result.page, [html.encode()])
    return result
