"""The public functions that plan, make, re-estimate and verify releases."""

import operator
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any

import polars as pl

from pipeline.certificate.page import CERTIFICATE
from pipeline.config.loader import ConfigSource
from pipeline.errors import InputError, suggest_name
from pipeline.model.design import PUBLIC_USE
from pipeline.model.labels import Labels
from pipeline.privacy.guarantee import round_up
from pipeline.release.inputs import ReleaseInputs
from pipeline.release.planning import Plan, make_plan
from pipeline.release.preflight import Rehearsal, run_preflight
from pipeline.release.runner import RunRequest, make_release
from pipeline.runtime.display import describe_publishable, render_facts, render_rows
from pipeline.runtime.paths import StrPath
from pipeline.runtime.progress import Progress
from pipeline.runtime.workers import Resources
from pipeline.storage.contents import MICRODATA
from pipeline.storage.directory import NOTES, ReleaseDirectory
from pipeline.storage.ledger import Ledger, get_dataset_name
from pipeline.storage.manifest import find_public_directory, read_manifest
from pipeline.tabular.parquet import scan_partitions
from pipeline.tabular.source import InputSource
from pipeline.verification.verifier import Verification, verify_public_directory
lazy from pipeline.formats.nmf_reader import NoisyMeasurements, find_nmf
lazy from pipeline.release.reestimation import prepare_external, prepare_release, run_estimation


@dataclass(frozen=True)
class Release:
    """A finished release. `Release.open` reads one that is on disk; `verify` checks it.

    Attributes:
        public: The directory of the published files.
        manifest: The contents of its manifest.json.
    """

    public: Path
    manifest: dict[str, Any]

    @classmethod
    def open(cls, folder: StrPath) -> Release:
        """Open a release directory, or a copy of its public directory, without verifying it."""
        public = find_public_directory(Path(folder))
        return cls(public, read_manifest(public).to_json())

    @property
    def publishable(self) -> bool:
        """Whether the release may be published. A seeded one may not, since its noise can be removed."""
        return bool(self.manifest["publishable"])

    @property
    def certificate(self) -> Path | None:
        """The page that states its method, guarantee, budget and invariants. An earlier release may have none."""
        return self.public / CERTIFICATE if "certificate_version" in self.manifest else None

    @property
    def table_names(self) -> list[str]:
        """The names of the published tables, including that of housing units and those of adaptive detail."""
        names = [*self.manifest["tables"], *([housing["table"]] if (housing := self.manifest.get("housing")) else ())]
        return [*names, *self.manifest["steps"][-1].get("adaptive", {}).get("tables", ())]

    @property
    def notes(self) -> list[str]:
        """The run's notes for its operator. They are confidential, so a copy of public/ alone has none."""
        path = self.public.parent / "confidential" / NOTES
        return path.read_text(encoding="utf-8").splitlines() if self.public.name == "public" and path.exists() else []

    def scan(self, table: str) -> pl.LazyFrame:
        """Return the published table named `table` as a lazy frame."""
        if table not in self.table_names:
            raise InputError(f"there is no table {table!r}. {suggest_name(table, self.table_names)}")
        return scan_partitions(self.public / "tables" / f"{table}.parquet")

    def table(self, table: str) -> pl.DataFrame:
        """Read the published table named `table` into memory."""
        return self.scan(table).collect()

    def public_use(self) -> pl.DataFrame:
        """Read the public-use file. Raise `InputError` if the release has none."""
        if not self.manifest["output"].get("public_use"):
            raise InputError("the release has no public-use file. List its columns as public_use under [output]")
        return scan_partitions(self.public / PUBLIC_USE).collect()

    def microdata(self) -> pl.DataFrame:
        """Read the protected microdata, one row per person. Raise `InputError` if the release has none."""
        if not self.manifest["output"]["microdata"]:
            raise InputError("the release has no microdata. It is written by microdata = true under [output]")
        return scan_partitions(self.public / MICRODATA).collect()

    def _repr_html_(self) -> str:
        """Show only what the manifest has, and so none of the confidential `notes`."""
        manifest = read_manifest(self.public)
        guarantee, labels = manifest.guarantee, Labels(manifest.parse_sections())
        facts = {
            "Publishable": describe_publishable(self.publishable),
            "Method": manifest.method,
            "Guarantee": guarantee.statement if guarantee and self.publishable else "none",
            "Unprotected": "; ".join(manifest.unprotected),
            "Directory": self.public,
        }
        tables = [{"table": name, "title": labels.get_table_title(name)} for name in self.table_names]
        return render_facts("Release", facts.items()) + render_rows("Tables, which table(name) reads", tables)


def plan(config: ConfigSource, *, geography: InputSource | None = None) -> Plan:
    """Return a release's budget, noise, expected error and size, without opening the confidential file."""
    return make_plan(ReleaseInputs.from_config(config, geography))


def run(
    config: ConfigSource,
    out: StrPath,
    *,
    data: InputSource | None = None,
    geography: InputSource | None = None,
    housing: InputSource | None = None,
    seed: int | None = None,
    workers: int | None = None,
    memory: str | float | None = None,
    scheduler: str | None = None,
    ledger: StrPath | None = None,
    progress: bool = False,
) -> Release:
    """Make a release in `out`, or resume the one that was interrupted there.

    Args:
        config: A config file, or a mapping of the same keys.
        out: The output directory.
        data: Overrides the config's file of records.
        geography: Overrides the config's file of areas.
        housing: Overrides the config's file of housing units.
        seed: Makes the run reproducible, and the release unpublishable.
        workers: The number of worker processes. By default, a large job uses every core.
        memory: The memory limit, in GiB or as a string such as "800MB".
        scheduler: The address of a Dask scheduler to run the tasks on.
        ledger: The ledger that records an unseeded release. Defaults to the one in the user's state directory.
        progress: Whether to display progress.
    """
    seed, resources = None if seed is None else operator.index(seed), Resources.from_options(workers, memory, scheduler)
    request = RunRequest(config, Path(out), data, geography, housing, seed, resources, Ledger(ledger))
    make_release(request, Progress(progress))
    return Release.open(out)


def check(
    config: ConfigSource,
    out: StrPath,
    *,
    data: InputSource | None = None,
    geography: InputSource | None = None,
    housing: InputSource | None = None,
    seed: int | None = None,
    workers: int | None = None,
    memory: str | float | None = None,
    scheduler: str | None = None,
    ledger: StrPath | None = None,
    progress: bool = False,
) -> Rehearsal:
    """Run the preflight checks of `run` and list all errors by type, without drawing noise or writing a file."""
    resources = Resources.from_options(workers, memory, scheduler)
    request = RunRequest(config, Path(out), data, geography, housing, seed, resources, Ledger(ledger))
    return run_preflight(request, Progress(progress))


def estimate(
    release: StrPath,
    out: StrPath,
    *,
    estimator: str | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    progress: bool = False,
) -> Release:
    """Post-process a release's measurements, or a Noisy Measurement File. It reads no record and spends no budget."""
    resources = Resources.from_options(workers, None, scheduler)
    reporter, overrides = Progress(progress), {"estimator": estimator} if estimator else {}
    ReleaseDirectory(Path(out)).validate_unused()
    if nmf_directory := find_nmf(Path(release)):
        with reporter.track_stage("Reading and checking"):
            task = prepare_external(NoisyMeasurements(nmf_directory), overrides)
    else:
        task = prepare_release(find_public_directory(Path(release)).absolute(), overrides, resources, reporter)
    run_estimation(task, Path(out), resources, reporter)
    return Release.open(out)


def spending(ledger: StrPath | None = None) -> pl.DataFrame:
    """Return one row per release in `ledger`, by dataset, with its rho and the dataset's cumulative rho and name."""
    rows = []
    for dataset_id, entries in enumerate(Ledger(ledger).list_datasets(), 1):
        name = get_dataset_name(entries)
        for entry, spent in zip(entries, accumulate(entry.rho for entry in entries), strict=True):
            budgets = round_up(entry.rho, 7), round_up(spent, 7)
            rows.append((dataset_id, entry.time, entry.output_directory, *budgets, entry.method, name))
    schema = {"dataset": pl.Int64, **dict.fromkeys(("time", "out", "rho", "spent", "method", "name"), pl.String)}
    return pl.DataFrame(rows, schema, orient="row")


def verify(release: StrPath, *, progress: bool = False) -> Verification:
    """Recheck every declared property from the published files alone. Raise `VerificationError` on a violation."""
    public = find_public_directory(Path(release))
    return verify_public_directory(public, Progress(progress), Resources())[1]
