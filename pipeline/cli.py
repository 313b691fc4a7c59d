"""The `tallyveil` command. Exit status: 0 on success, 2 for an invalid config or input, 1 for any other error.

A command's docstring is its help text, and its parameter names are its options. Importing this module must not load
polars or numpy: they read their thread counts from environment variables that are set later.
"""

import gc
import os
import signal
import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import typer
lazy import polars as pl

import pipeline
lazy from pipeline.runtime.memory import retain_freed_memory
lazy from pipeline.storage.release_size import is_small_release
lazy from pipeline.tabular.csv_writer import encode_csv

# A traceback with local variables would print confidential counts and the key.
app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)

ConfigFile = Annotated[Path, typer.Argument(metavar="CONFIG", help="A config.toml.")]
ReleasePath = Annotated[Path, typer.Argument(metavar="DIR", help="A release, or a copy of its public directory.")]
OutputDirectory = Annotated[Path, typer.Option(metavar="DIR", help="The output directory.")]
Workers = Annotated[int | None, typer.Option(metavar="N", help="Processes. Default: all cores for a large job.")]
Scheduler = Annotated[str | None, typer.Option(metavar="ADDRESS", help="A Dask scheduler to run the tasks on.")]
LedgerFile = Annotated[Path | None, typer.Option(metavar="FILE", help="Default: the one in your state directory.")]


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"tallyveil {pipeline.__version__}")
        raise typer.Exit


@app.callback()
def declare_global_options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    """Turn confidential census records into tables that can be published."""
    retain_freed_memory()


@app.command("demo")
def run_demo(
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Default: a new tallyveil-demo directory.")] = None,
) -> None:
    """Make a small synthetic nation, release it, and report on its accuracy."""
    release = pipeline.demo(out, progress=True)
    print(f"Config: {release.public.parent / 'input' / 'config.toml'}")
    _print_release(release)
    print(f"Report (confidential): {release.public.parent / 'confidential' / 'report.html'}")


@app.command("init")
def initialise_config(
    directory: Annotated[Path, typer.Argument(metavar="DIR", help="The output directory.")],
    preset: Annotated[
        str | None, typer.Option(metavar="NAME", help="default, census2020, dhc, regions, public_use, ...")
    ] = None,
    source: Annotated[Path | None, typer.Option("--from", metavar="FILE", help="Data to draft a config for.")] = None,
    level: Annotated[
        list[str] | None, typer.Option(metavar="COLUMN", help="Levels, coarsest first; repeatable. Default: inferred.")
    ] = None,
    count: Annotated[str | None, typer.Option(metavar="COLUMN", help="The number of persons in each row.")] = None,
    encoding: Annotated[str, typer.Option(metavar="NAME", help="The encoding of the --from file.")] = "utf-8",
    sheet: Annotated[str | None, typer.Option(metavar="NAME", help="The sheet, if --from is a workbook.")] = None,
) -> None:
    """Write a commented config: a preset with sample files that it runs on, or a draft for your own file."""
    if (source and preset) or (not source and (level or count or sheet or encoding != "utf-8")):
        raise pipeline.InputError("give either --preset, or --from with its --level, --count, --encoding and --sheet")
    if source is None:
        _suggest_run(pipeline.init(directory, preset or "default"), is_linked=preset in ("dhc", "dhc_households"))
        return
    config = pipeline.draft(source, directory, levels=level or (), count=count, encoding=encoding, sheet=sheet)
    print(f"Wrote {config} and areas.csv. Their lists come from the records, so they are confidential.")
    print("Next: check each against a public list, and write checked = true beside it.")


@app.command("import")
def import_legacy(
    source: Annotated[Path, typer.Argument(metavar="FILE", help="The zip file, its directory, or one of its files.")],
    out: OutputDirectory,
    households: Annotated[bool, typer.Option("--households", help="Assign persons to synthetic households.")] = False,
) -> None:
    """Turn a state's P.L. 94-171 download into input files, with a config and a study."""
    _suggest_run(config := pipeline.import_legacy(source, out, households=households))
    print(f"Or: tallyveil compare {config.parent / 'study.toml'} --out {config.parent / 'study'}")


@app.command("export")
def export_release(
    directory: ReleasePath,
    out: OutputDirectory,
    format: Annotated[str, typer.Option(metavar="NAME", help="csv, xlsx, duckdb, sdmx, pl, ppmf, mdf or nmf.")] = "csv",
    table: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Default: all tables; repeatable.")] = None,
    agency: Annotated[str | None, typer.Option(metavar="ID", help="For sdmx: the dataflows' agency.")] = None,
    period: Annotated[str | None, typer.Option(metavar="DATE", help="For sdmx: the reference period.")] = None,
) -> None:
    """Write a release as wide tables, a workbook, a database, SDMX-CSV, or in the Census Bureau's layouts."""
    for path in pipeline.export(directory, out, format, tables=table or (), agency=agency, period=period):
        print(f"Wrote {path}")
    print(_format_status(pipeline.Release.open(directory).publishable))


@app.command("synth")
def synthesise_census(
    out: OutputDirectory,
    persons: Annotated[int | None, typer.Option(metavar="N", help="The total population.")] = None,
    counties: Annotated[Path | None, typer.Option(metavar="FILE", help="County sizes and compositions.")] = None,
    schema: Annotated[
        str,
        typer.Option(metavar="NAME", help="redistricting; dhc, which adds relationship, sex and age; or eu_census."),
    ] = "redistricting",
    seed: Annotated[int, typer.Option(metavar="N", help="The seed of the generator.")] = 0,
) -> None:
    """Write a synthetic census, with the config of its schema."""
    config = pipeline.synth(persons, out, counties=counties, schema=schema, seed=seed, progress=True)
    _suggest_run(config, is_linked=schema == "dhc")


@app.command("plan")
def print_plan(config: ConfigFile) -> None:
    """Show budget, noise, expected error and size, without opening the confidential file."""
    print(pipeline.plan(config))


@app.command("run")
def run_release(
    config: ConfigFile,
    out: OutputDirectory,
    seed: Annotated[int | None, typer.Option(metavar="N", help="For tests: the result is not publishable.")] = None,
    workers: Workers = None,
    memory: Annotated[str | None, typer.Option(metavar="SIZE", help="Memory limit, such as 6GiB.")] = None,
    scheduler: Scheduler = None,
    ledger: LedgerFile = None,
    check: Annotated[bool, typer.Option("--check", help="Preflight only: list all errors; draw no noise.")] = False,
) -> None:
    """Make a release. The same command resumes one that was interrupted."""
    if workers and workers > 0:
        os.environ.setdefault("POLARS_MAX_THREADS", str(workers))
    options: dict[str, Any] = {"seed": seed, "workers": workers, "memory": memory, "scheduler": scheduler}
    if not check:
        _print_release(pipeline.run(config, out, **options, ledger=ledger, progress=True))
        return
    print(preflight := pipeline.check(config, out, **options, ledger=ledger, progress=True))
    if preflight.faults:
        raise typer.Exit(2)


@app.command("spending")
def print_spending(ledger: LedgerFile = None) -> None:
    """Print the releases in the ledger, and the budget that each dataset has spent, as CSV."""
    _print_csv(pipeline.spending(ledger))


@app.command("estimate")
def estimate_release(
    directory: ReleasePath,
    out: OutputDirectory,
    estimator: Annotated[
        str | None, typer.Option(metavar="NAME", help="bayes, pooled or das2020. Default: the release's.")
    ] = None,
    workers: Workers = None,
    scheduler: Scheduler = None,
) -> None:
    """Post-process a release's measurements, or a Noisy Measurement File, with no records and no new budget."""
    result = pipeline.estimate(directory, out, estimator=estimator, workers=workers, scheduler=scheduler, progress=True)
    _print_release(result)


@app.command("verify")
def verify_release(directory: ReleasePath) -> None:
    """Recheck every declared property of a release from its published files alone."""
    result = pipeline.verify(directory, progress=True)
    for check in result.checked:
        print(f"ok: {check}")
    for invariant in result.not_shown:
        print(f"not visible in full in the published tables: {invariant}")
    print(f"Verified. {_format_status(result.publishable)}")


@app.command("query")
def print_estimates(
    directory: ReleasePath,
    cells: Annotated[str, typer.Argument(metavar="[QUERY]", help="total, or attributes joined by *.")] = "total",
    where: Annotated[list[str] | None, typer.Option(metavar="NAME=CODE", help="A filter; repeatable.")] = None,
    level: Annotated[str | None, typer.Option(metavar="NAME", help="Default: the root, or that of --area.")] = None,
    area: Annotated[
        list[str] | None, typer.Option(metavar="CODE", help="Default: all of the level; repeatable.")
    ] = None,
    together: Annotated[bool, typer.Option("--together", help="Sum over the areas.")] = False,
    confidence: Annotated[float, typer.Option(metavar="P", help="The confidence level of the intervals.")] = 0.9,
    unit: Annotated[str, typer.Option(metavar="NAME", help="What to count: persons or households.")] = "persons",
    posterior: Annotated[bool, typer.Option("--posterior", help="Narrower intervals, from a learned prior.")] = False,
) -> None:
    """Print unbiased estimates with their standard errors, as CSV, from the published measurements."""
    rows = pipeline.query(
        directory,
        cells,
        where=_parse_conditions(where),
        level=level,
        areas=area or (),
        together=together,
        confidence=confidence,
        unit=unit,
        posterior=posterior,
    )
    _print_csv(rows.with_columns(column.round(3) for column in rows if column.dtype.is_float()))


@app.command("table")
def write_requested_table(
    directory: Annotated[Path, typer.Argument(metavar="DIR", help="A cell key release with [protect.on_demand].")],
    cells: Annotated[str, typer.Argument(metavar="QUERY", help="total, or attributes joined by *.")],
    out: OutputDirectory,
    level: Annotated[str | None, typer.Option(metavar="NAME", help="Default: the root.")] = None,
    area: Annotated[list[str] | None, typer.Option(metavar="CODE", help="Default: all; repeatable.")] = None,
    where: Annotated[list[str] | None, typer.Option(metavar="NAME=CODE", help="A filter; repeatable.")] = None,
    margins: Annotated[bool, typer.Option("--margins", help="Add the total of each dimension.")] = False,
    subtotals: Annotated[list[str] | None, typer.Option(metavar="GROUPING", help="Repeatable.")] = None,
    unit: Annotated[str, typer.Option(metavar="NAME", help="What to count: persons or households.")] = "persons",
    ledger: LedgerFile = None,
) -> None:
    """Write a new table from a finished cell key release, with the same protected records and keys."""
    result = pipeline.request_table(
        directory,
        cells,
        level=level,
        areas=area or (),
        where=_parse_conditions(where),
        margins=margins,
        subtotals=subtotals or False,
        unit=unit,
        out=out,
        ledger=ledger,
    )
    print(f"Wrote {result.path}. Areas withheld: {len(result.withheld):,}")
    print(_format_status(result.publishable))


@app.command("bootstrap")
def bootstrap_release(
    directory: ReleasePath,
    out: OutputDirectory,
    replicates: Annotated[int, typer.Option(metavar="N", help="The number of replicates.")] = 25,
    seed: Annotated[int | None, typer.Option(metavar="N", help="Makes the replicates reproducible.")] = None,
    workers: Workers = None,
    scheduler: Scheduler = None,
) -> None:
    """Make replicates of a release from its own counts, for a confidence interval around any statistic."""
    result = pipeline.bootstrap(
        directory, out, replicates=replicates, seed=seed, workers=workers, scheduler=scheduler, progress=True
    )
    print(f"Wrote {result.count} replicates in {result.folder}")


@app.command("report")
def write_report(
    directory: Annotated[Path, typer.Argument(metavar="DIR", help="A release.")],
    config: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Its config, if the input has moved or `estimate` made it.")
    ] = None,
) -> None:
    """Measure a release against its input. The result is confidential."""
    if config is None and is_small_release(directory):
        os.environ.setdefault("POLARS_MAX_THREADS", "1")  # on small frames, more threads only add CPU time
    _print_report(pipeline.report(directory, config=config, progress=True))


@app.command("score")
def score_published(
    config: ConfigFile,
    published: Annotated[
        Path, typer.Option(metavar="PATH", help="Records, a PPMF, a P.L. 94-171 file, or a directory of tables.")
    ],
    out: OutputDirectory,
    skip_unlisted: Annotated[
        bool, typer.Option("--skip-unlisted", help="Skip published areas that the geography does not list.")
    ] = False,
) -> None:
    """Measure a release that another tool made against the config's records. The result is confidential."""
    _print_report(pipeline.score(config, published, out, skip_unlisted=skip_unlisted, progress=True))


@app.command("compare")
def run_study(
    study: Annotated[Path, typer.Argument(metavar="STUDY", help="A study.toml.")],
    out: OutputDirectory,
    seed: Annotated[int | None, typer.Option(metavar="N", help="Makes the study reproducible.")] = None,
    workers: Workers = None,
    scheduler: Scheduler = None,
) -> None:
    """Compare methods and budgets for accuracy and risk. The same command resumes a study."""
    _print_report(pipeline.compare(study, out, seed=seed, workers=workers, scheduler=scheduler, progress=True))


@app.command("anonymity")
def print_anonymity(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="Any file of records.")],
    key: Annotated[list[str], typer.Option(metavar="COLUMN", help="A quasi-identifier; repeatable.")],
    sensitive: Annotated[list[str] | None, typer.Option(metavar="COLUMN", help="Categorical; repeatable.")] = None,
    ordered: Annotated[list[str] | None, typer.Option(metavar="COLUMN", help="Sensitive and numeric.")] = None,
    encoding: Annotated[str, typer.Option(metavar="NAME", help="The encoding of the file.")] = "utf-8",
) -> None:
    """Print a file's k, l-diversity and t-closeness, as CSV."""
    _print_csv(pipeline.anonymity(file, key, sensitive or (), ordered=ordered or (), encoding=encoding))


@app.command("ptable")
def write_ptable(
    out: Annotated[Path, typer.Option(metavar="FILE", help="The file to write.")],
    format: Annotated[str, typer.Option(metavar="NAME", help="argus, ptable or ons.")] = "argus",
    source: Annotated[Path | None, typer.Option("--from", metavar="FILE", help="A table to convert.")] = None,
    max_noise: Annotated[int | None, typer.Option(metavar="N", help="The largest change to a count.")] = None,
    variance: Annotated[str | None, typer.Option(metavar="V", help="The maximum variance of the noise.")] = None,
    forbid_up_to: Annotated[int | None, typer.Option(metavar="N", help="No result from 1 to N.")] = None,
    stay: Annotated[str | None, typer.Option(metavar="P", help="The minimum probability of no change.")] = None,
) -> None:
    """Design or convert a perturbation table for the cell key method."""
    options = {"max_noise": max_noise, "variance": variance, "forbid_up_to": forbid_up_to, "stay": stay}
    settings = {name: value for name, value in options.items() if value is not None}
    if bool(source) == bool(settings):
        raise pipeline.InputError("give either --from FILE, or --max-noise and --variance")
    table = pipeline.read_ptable(source) if source else pipeline.design_ptable(**settings)
    pipeline.write_ptable(table, out, format)
    for count, _, actual_variance, _ in table.moments().slice(1, 20).rows():
        print(f"count {count}: variance {actual_variance:.3f}")
    print(f"Wrote {out}. Keep it confidential.")


@app.command("secret")
def create_noise_secret(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="The file to create.")],
    amount: Annotated[str, typer.Option(metavar="NAME", help="The amount that the factors multiply.")],
    min_distortion: Annotated[str, typer.Option(metavar="X", help="The least distance of a factor from 1.")],
    max_distortion: Annotated[str, typer.Option(metavar="X", help="The greatest distance of a factor from 1.")],
) -> None:
    """Create the secret of permanent multiplicative noise."""
    pipeline.create_noise_secret(file, amount=amount, min_distortion=min_distortion, max_distortion=max_distortion)
    print(f"Wrote {file}. Keep it confidential, and back it up.")


@app.command("validate")
def print_validation(
    directory: ReleasePath,
    formula: Annotated[str, typer.Argument(metavar="FORMULA", help="A regression, such as 'income ~ sex'.")],
    config: Annotated[Path, typer.Option(metavar="FILE", help="The config that the release was made with.")],
    rho: Annotated[str, typer.Option(metavar="X", help="The budget to spend.")] = "0.1",
    ledger: LedgerFile = None,
) -> None:
    """Compare a regression on a synthetic release with a private estimate from the confidential records, as CSV."""
    result = pipeline.validate_model(directory, formula, config=config, rho=rho, ledger=ledger)
    _print_csv(result.rows)
    print(_format_status(bool(result.diagnostics["publishable"])), file=sys.stderr)


def _parse_conditions(where: list[str] | None) -> dict[str, list[str]]:
    conditions: dict[str, list[str]] = {}
    for name, separator, code in (condition.partition("=") for condition in where or ()):
        if not separator:
            raise pipeline.InputError(f"--where {name}: write NAME=CODE")
        conditions.setdefault(name, []).append(code)
    return conditions


def _suggest_run(config: Path, *, is_linked: bool = False) -> None:
    commands = [f"tallyveil run {config} --out {config.parent / 'release'}"]
    if is_linked:
        linked_directory = config.parent / "redistricting"
        commands.insert(0, f"tallyveil run {linked_directory}.toml --out {linked_directory}")
    print(f"Wrote {config}. Next: {'\nThen: '.join(commands)}")


def _print_release(release: pipeline.Release) -> None:
    guarantee = release.manifest["guarantee"]
    for note in release.notes:
        print(f"Note (confidential): {note}")
    for step in release.manifest["steps"]:
        if step.get("guarantee", "none") != "none":
            print(f"By {step['method']}: {step['guarantee']}")
    print(f"Guarantee: {guarantee['statement'] if guarantee else 'none'}")
    print(f"Tables: {release.public / 'tables'}")
    if release.certificate:
        print(f"Certificate: {release.certificate}")
    for path in release.public.glob("public_use.*"):
        print(f"Public-use file: {path}")
    print(f"Verified. {_format_status(release.publishable)}")


def _print_report(report: pipeline.Report) -> None:
    for sentence in report.summary:
        print(f"- {sentence}")
    print(f"Report (confidential): {report.page}")
    if (area_page := report.page.with_name("areas.html")).exists():
        print(f"Searchable list of areas (confidential): {area_page}")
    print(f"Figures (confidential): {report.csv}")


def _print_csv(rows: pl.DataFrame) -> None:
    print(b"".join(encode_csv([rows])).decode(), end="")


def _format_status(publishable: bool) -> str:
    return "publishable: true" if publishable else "publishable: false (made with a seed, so its noise can be removed)"


def main() -> None:
    """Run the command in `sys.argv`, and translate expected errors into a message and an exit status."""
    # Estimation uses one thread per process, and idle BLAS threads spin when they start.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    gc.set_threshold(400_000)  # the libraries make many objects on import, and no garbage
    # Exiting through an exception also terminates the workers.
    signal.signal(signal.SIGTERM, lambda *_: _exit_with_error("stopped. The same command resumes", 1))
    try:
        _run_command()
    except pipeline.InputError as error:
        _exit_with_error(str(error), 2)
    except pipeline.VerificationError as error:
        _exit_with_error(f"verification failed: {error}", 1)
    except (OSError, MemoryError) as error:
        _exit_with_error(f"{str(error) or 'out of memory'}. Once that is fixed, the same command resumes", 1)
    finally:
        gc.freeze()  # skips the final garbage collection over those objects


def _run_command() -> None:
    """Run the command and flush standard output, so that a failed write is reported like any other."""
    try:
        app()
    finally:
        try:
            sys.stdout.flush()
        except OSError:
            with suppress(OSError):
                sys.stdout.close()  # otherwise the interpreter flushes it again at exit
            raise


def _exit_with_error(message: str, status: int) -> None:
    print(f"error: {message}", file=sys.stderr)
    sys.exit(status)
