"""Answers one request: check it, perturb its table, withhold areas, and enter it in the ledger and the log."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from geography import Level
from geography.arrays import Bools, Ints
from pipeline.config.base import Codes, Section
from pipeline.config.sections import TableSection
from pipeline.errors import InputError
from pipeline.methods.cellkey.perturbation import Perturbation
from pipeline.methods.cellkey.store import REQUEST_LOG, STORE, RecordStore, read_store
from pipeline.model import HOUSEHOLDS, Design, Table
from pipeline.model.records import HOUSEHOLD, Records
from pipeline.model.views import View
from pipeline.release.on_demand import rules
from pipeline.release.on_demand.binding import validate_binding
from pipeline.release.on_demand.ledger_entry import DatasetViews, register_request
from pipeline.release.on_demand.margins import check_margins
from pipeline.release.on_demand.request_log import LoggedAnswer, RequestLog, lock_request_log
from pipeline.storage.contents import read_design
from pipeline.storage.directory import ReleaseDirectory
from pipeline.storage.ledger import Ledger
from pipeline.storage.manifest import find_public_directory, read_manifest
from pipeline.storage.tables import TableLayout

MAX_ROWS = 20_000_000
WITHHELD = "withheld"
_COMPLEMENT = "complement"
_REQUESTED, _UNFILTERED = "request", "unfiltered"


class _AreaSelection(Section):
    areas: Codes | None


class Answer(NamedTuple):
    """The `rows` of a table on demand, and whether they may be published."""

    rows: pl.DataFrame
    is_publishable: bool


class _Decision(NamedTuple):
    rows: pl.DataFrame
    published_area_count: int
    view: View
    log_fields: dict[str, Any]


def answer_request(release: Path, request: dict[str, Any], ledger: Ledger) -> Answer:
    """Return the table that `request` describes, by `level`, `areas` and the other keys of a table in a config.

    Raises:
        InputError: If the release serves no requests, or the request is invalid or is refused.
    """
    public_directory = find_public_directory(release)
    confidential_directory = (directory := ReleaseDirectory(public_directory.parent)).confidential_directory
    if public_directory.name != "public" or not (confidential_directory / STORE).exists():
        raise InputError(
            f"{release}: has no confidential/{STORE}/. Add [protect.on_demand] after the cellkey step of its config, "
            "and run that into a new directory; the ledger gives it the same swaps"
        )
    manifest = read_manifest(public_directory)
    with lock_request_log(confidential_directory / REQUEST_LOG) as log:
        try:
            design = read_design(public_directory, manifest)
            validate_binding(directory, store := read_store(confidential_directory, design))
            views = [View.from_table(table) for table in design.tables]
            views += [_create_logged_view(design, answer) for answer in log.answers]
            registration = register_request(ledger, public_directory, design)
            with registration if manifest.publishable else nullcontext(DatasetViews([], [], [])) as dataset_views:
                history = [*views, *dataset_views.earlier]
                decision = _decide_request(design, store, request, log, history, dataset_views.other_releases)
                if not dataset_views.earlier:  # a ledger of format version 2 has no views
                    dataset_views.added.extend(views)
                if decision.published_area_count:
                    dataset_views.added.append(decision.view)
        except InputError as error:
            log.append_entry(request, 0, refused=str(error))
            raise
        log.append_entry(request, decision.published_area_count, **decision.log_fields)
    return Answer(decision.rows, manifest.publishable)


def _create_logged_view(design: Design, answer: LoggedAnswer) -> View:
    query = design.schema.parse_query(answer.query)
    return View.from_table(Table(query.name, query, (design.get_level(answer.level),)))


def _decide_request(
    design: Design,
    store: RecordStore,
    request: dict[str, Any],
    log: RequestLog,
    history: Sequence[View],
    other_views: Sequence[View],
) -> _Decision:
    request_rules = store.settings.on_demand
    assert request_rules
    schema, level = design.schema, design.get_level(request["level"])
    keys = {key: value for key, value in request.items() if key not in ("level", "areas")}
    section = TableSection.from_mapping(keys | {"levels": [level.name]})
    unfiltered_query = rules.get_unfiltered_query(schema, section.query, section.where)
    sections = {
        _REQUESTED: section,
        _UNFILTERED: TableSection(query=unfiltered_query, levels=section.levels, unit=section.unit),
    }
    request_design = Design(
        design.sections.model_copy(update={"tables": sections}), design.hierarchy, design.unit_counts
    )
    table, unfiltered = request_design.tables
    rules.validate_request(request_rules, design, unfiltered, history)
    rules.validate_declared_groups(schema, table)
    areas = _find_areas(level, _AreaSelection.from_mapping({"areas": request["areas"] or None}).areas)
    if (row_count := len(level if store.settings.threshold else areas) * table.size) > MAX_ROWS:
        raise InputError(f"the table has {row_count:,} rows, and the limit is {MAX_ROWS:,}. Use coarser groupings")
    if WITHHELD in table.query.identity:
        raise InputError(f"the table has its own column {WITHHELD}, so no axis can have that name. Use a grouping")
    _validate_households(store.keyed_records.records, request_design, unfiltered)

    perturbation = Perturbation(request_design, store.keyed_records, store.ptable, store.settings)
    margins = check_margins(design, perturbation, unfiltered, request_rules.min_margin)
    margin_violations = {"min_margin": margins.has_small_margin[areas]}
    if not log.was_answered_without(_COMPLEMENT, request):  # repeating an answer adds no view of any count
        margin_violations[_COMPLEMENT] = margins.is_complement[areas]
    perturbed = next(perturbation.iterate_record_counts(unfiltered)).take_areas(areas)
    violations = rules.find_violations(store, design, unfiltered, perturbed, margin_violations, other_views)
    is_withheld: Bools = np.any(list(violations.values()), axis=0)
    rows = _build_rows(perturbation, table, areas, is_withheld)
    withheld_counts = {name: int(mask.sum()) for name, mask in violations.items() if mask.any()}
    log_fields = {
        "unfiltered_query": unfiltered_query,
        "withheld_areas": int(is_withheld.sum()),
        "rules": withheld_counts,
    }
    if violations["min_margin"].all():
        log_fields["empty_margins"] = margins.empty_margins
    return _Decision(rows, int((~is_withheld).sum()), View.from_table(unfiltered), log_fields)


def _find_areas(level: Level, codes: Sequence[str] | None) -> Ints:
    """Return the indices of the areas with `codes`, or of all areas, sorted by code."""
    if codes is None:
        return level.code_order
    if unknown := set(codes) - set(level.codes):
        raise InputError(f"areas: there is no {level.name} {min(unknown)!r}. Use the codes of the release's geography")
    is_selected: Bools = level.codes.is_in(list(codes)).to_numpy()
    return level.code_order[is_selected[level.code_order]]


def _validate_households(records: Records, design: Design, table: Table) -> None:
    if HOUSEHOLDS in design.counted_universes and HOUSEHOLD not in records.arrays:
        raise InputError("the release stored no household ids. Use one that swaps households or has a table of them")
    if table.universe == HOUSEHOLDS:
        cells = records.get_cells(table.query)
        if (cells != cells[records.household_heads][records.arrays[HOUSEHOLD]]).any():
            raise InputError("a table of households can use only what all members share. Drop the other attributes")


def _build_rows(perturbation: Perturbation, table: Table, areas: Ints, is_withheld: Bools) -> pl.DataFrame:
    """Return every cell of each of `areas` in order, or one row of nulls for an area that `is_withheld`."""
    protected, (level,) = perturbation.get_protected_tables(), table.levels
    published, withheld = areas[~is_withheld], areas[is_withheld]
    functions = filter(None, [protected.counts, protected.sums])
    measures = [values.take_areas(published) for function in functions for values in function(table)]
    layout = TableLayout.from_table(replace(table, zeros=True), len(measures))
    cells = layout.build_frame(0, level.codes.gather(published), measures).cast({pl.Enum: pl.String})
    markers = level.codes.gather(withheld).to_frame("geocode").with_columns(level=pl.lit(level.name))
    frames = [frame.with_columns(pl.lit(frame is markers).alias(WITHHELD)) for frame in (cells, markers)]
    positions = np.concatenate([np.repeat(np.flatnonzero(~is_withheld), table.size), np.flatnonzero(is_withheld)])
    return pl.concat(frames, how="diagonal")[np.argsort(positions, kind="stable")]
