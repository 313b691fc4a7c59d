"""`query`: unbiased estimates with standard errors, from TopDown's measurements or from randomised responses."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import NormalDist

import numpy as np
import polars as pl

from geography.arrays import Floats
from pipeline.config.base import Section, WhereClause
from pipeline.errors import InputError
from pipeline.inference.adaptive import AdaptiveSource
from pipeline.inference.joins import estimate_join_cells
from pipeline.inference.least_squares import Selection, estimate_from_measurements, name_areas
from pipeline.inference.pram import build_pram_estimator
from pipeline.methods.sequence import iterate_record_steps
from pipeline.model import HOUSEHOLDS, PERSONS, Design, Query
from pipeline.release.reader import ReleaseReader
from pipeline.runtime.paths import StrPath
from pipeline.steps.protocols import TransitionStep
from pipeline.tabular.parsing import CodeList
lazy from pipeline.inference.posterior.draws import JOIN_MESSAGE, Posterior
lazy from pipeline.inference.posterior.intervals import count_draws

_MAX_ROWS = 50_000_000


class _Conditions(Section):
    where: WhereClause


def query(
    release: StrPath,
    cells: str = "total",
    *,
    where: Mapping[str, Sequence[str] | str] | None = None,
    level: str | None = None,
    areas: Sequence[str] | str = (),
    together: bool = False,
    confidence: float = 0.9,
    unit: str = PERSONS,
    posterior: bool | Posterior = False,
) -> pl.DataFrame:
    """Return an unbiased estimate, its standard error and its confidence interval for each area and cell.

    Args:
        release: A TopDown release with published measurements, or a PRAM release.
        cells: "total", or attributes joined by `*`. The name of an adaptive table selects its published counts, which
            are not unbiased if they are pooled.
        where: The codes to count, by attribute.
        level: The level of the areas. Defaults to the root, or to the levels of `areas`.
        areas: Area codes. Defaults to all areas of `level`.
        together: Whether to sum over the areas.
        confidence: The confidence level of the intervals.
        unit: What to count: "persons", or "households" in a TopDown release with tables of them.
        posterior: Whether to return the mean, standard error and interval of the posterior instead, which is not
            unbiased. A result of `pipeline.posterior` for the same release supplies the draws.
    """
    if unit not in (PERSONS, HOUSEHOLDS):
        raise InputError(f'unit must be "{PERSONS}" or "{HOUSEHOLDS}", not {unit!r}')
    if not 0 < confidence < 1:
        raise InputError(f"confidence must be between 0 and 1, such as 0.9, not {confidence}")
    reader = ReleaseReader.from_directory(Path(release))
    if reader.adaptive and (table := {table.name: table for table in reader.adaptive.tables}.get(cells)):
        if posterior:
            raise InputError(f"the adaptive table {cells!r} has no posterior. Use `query` without --posterior")
        selection = _select_areas(reader.design, level, [areas] if isinstance(areas, str) else list(areas))
        conditions = _Conditions.from_mapping({"where": where or {}}).where
        source = AdaptiveSource(reader.adaptive, table, reader.public_directory)
        return source.query_counts(selection, conditions, confidence, together=together)
    step_classes = (step_class for step_class, _ in iterate_record_steps(reader.manifest.steps))
    is_randomised = reader.keeps_records and any(issubclass(step_class, TransitionStep) for step_class in step_classes)
    measurements = None
    if not is_randomised or unit == HOUSEHOLDS or posterior:
        measurements = reader.measurement_step.open_measurements(reader.public_directory, unit)
    conditions, schema = _Conditions.from_mapping({"where": where or {}}).where, reader.design.schema
    is_join = bool(measurements) and unit == PERSONS
    is_join = is_join and not schema.detailed.is_refinement_of(schema.parse_query(cells, conditions))
    design = measurements.design if measurements and not is_join else reader.design
    target = design.schema.parse_query(cells, conditions)
    selection = _select_areas(design, level, [areas] if isinstance(areas, str) else list(areas))
    names = name_areas(selection, together=together)
    if len(names) * target.size > _MAX_ROWS:
        raise InputError(f"the result would have over {_MAX_ROWS:,} rows, the limit. Ask for fewer areas or cells")
    if posterior:
        if is_join:
            raise InputError(JOIN_MESSAGE)
        draws = posterior if isinstance(posterior, Posterior) else Posterior(reader, count_draws(confidence))
        draws.validate_release(reader)
        area_indices = [(key.name, indices) for key, indices in selection]
        summary = draws.summarise_counts(unit, target, area_indices, confidence, together=together)
        return _build_frame(names, target, *summary)
    if is_join:
        estimates, errors = estimate_join_cells(reader, target, selection, together)
    elif measurements:
        estimates, errors = estimate_from_measurements(reader, measurements, target, selection, together=together)
    else:
        estimates, errors = _estimate_from_pram(reader, target, selection, together)
    margin = NormalDist().inv_cdf((1 + confidence) / 2) * errors
    return _build_frame(names, target, estimates, errors, estimates - margin, estimates + margin)


def _build_frame(names: pl.DataFrame, target: Query, *values: Floats) -> pl.DataFrame:
    """Return the result for the estimates, standard errors, lower and upper limits, flattened from [area, cell]."""
    rows, *indices = np.unravel_index(np.arange(len(values[0])), (len(names), *target.shape))
    labels = [pl.Series(axis.name, axis.labels).gather(index) for axis, index in zip(target.axes, indices, strict=True)]
    columns = dict(zip(("estimate", "standard_error", "low", "high"), values, strict=True))
    if conflicts := set(columns) & {label.name for label in labels}:
        raise InputError(f"{min(conflicts)!r} is a column of the result. Select its categories one by one, with where")
    return names[rows].hstack(labels).hstack(pl.DataFrame(columns))


def _estimate_from_pram(
    reader: ReleaseReader, target: Query, selection: Selection, together: bool
) -> tuple[Floats, Floats]:
    """Return the estimates and standard errors, flattened from [area, cell]."""
    if together and len(selection) > 1:
        raise InputError("areas that are added up must be of one level here")
    estimate_counts = build_pram_estimator(reader, target)
    results = np.concatenate([np.array(estimate_counts(level))[:, areas] for level, areas in selection], axis=1)
    estimates, variances = (results.sum(axis=1) if together else results).reshape(2, -1)
    return estimates, np.sqrt(np.maximum(variances, 0))


def _select_areas(design: Design, name: str | None, codes: Sequence[str]) -> Selection:
    """Look up `codes` in the level `name`, or in all levels. Without codes, select every area of the first level."""
    levels = [design.get_level(name)] if name else design.hierarchy.levels
    if not len(levels[0]):
        raise InputError(f"the level {name} has no areas")
    if not codes:
        return [(levels[0], levels[0].code_order)]
    requested = pl.Series(codes, dtype=pl.String).unique(maintain_order=True)
    find_codes = CodeList.find_indices if name else CodeList.find_exact_indices
    indices = np.array([find_codes(CodeList(level.codes), requested) for level in levels])
    if invalid := np.flatnonzero((indices >= 0).sum(axis=0) != 1).tolist():
        matches = " and ".join(level.name for level, row in zip(levels, indices, strict=True) if row[invalid[0]] >= 0)
        cause = f"is a code of {matches}. Name the level" if matches else f"is not a code of {name or 'any level'}"
        raise InputError(f"the area {requested[invalid[0]]!r} {cause}")
    return [(level, row[row >= 0]) for level, row in zip(levels, indices, strict=True) if row.max() >= 0]
