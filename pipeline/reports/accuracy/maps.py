"""Maps of error and of bias. Lightness gives the magnitude and hatching the sign, so they can be printed in grey."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice, pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl

from geography import Level
from geography.arrays import Floats
from pipeline.errors import prefix_errors
from pipeline.metrics.rows import compute_ratio
from pipeline.metrics.specification import MetricSpecification
from pipeline.model import Design
from pipeline.reports.accuracy.worst_areas import (
    MIN_RANKED_COUNT,
    Ranking,
    describe_area,
    describe_total,
    sort_worst_first,
)
from pipeline.reports.formatting import format_number
from pipeline.reports.page import PageSection, render_template
lazy from pipeline.reports.accuracy.map_geometry import MapGeometry, create_map_geometry, position_labels
lazy from pipeline.tabular.boundaries import Boundaries, read_boundaries

MAX_MAP_BYTES = 2_200_000  # of all maps of a page
_MAX_MAPS = 4  # per level
_MARKER_COUNT = 3
_ERROR_COLOURS = ("#f3f0f7", "#cbc4e2", "#9a8fc6", "#6a51a3", "#35146b")
_BIAS_COLOURS = ("#dd7327", "#fdd9b4", "#f4f4f2", "#92c5de", "#1b5e9e")  # the first two are hatched
_ROUND_NUMBERS = np.array([1, 1.5, 2, 3, 4, 5, 6, 8, 10])
_QUANTILES, _SIGNED_QUANTILES = (0.25, 0.5, 0.75, 0.93), (0.45, 0.87)


class _Variable(NamedTuple):
    """The value of each area, or NaN. `unit` follows each number."""

    title: str
    note: str
    values: Floats
    unit: str
    is_signed: bool


class _Class(NamedTuple):
    """An entry of the legend, and the path data and the tooltip of each of its shapes."""

    label: str
    colour: str
    is_hatched: bool
    shapes: Sequence[tuple[str, str]]


def read_map_boundaries(specification: MetricSpecification) -> dict[Level, Boundaries]:
    """Read the polygons of each level under `boundaries`, whose paths are absolute."""
    result = {}
    for name, section in specification.settings.boundaries.items():
        with prefix_errors(f"boundaries.{name}"):
            level = specification.design.get_level(name)
            result[level] = read_boundaries(section, Path(), level)
    return result


def build_map_section(
    design: Design, rankings: Sequence[Ranking], boundaries: Mapping[Level, Boundaries], max_bytes: int = MAX_MAP_BYTES
) -> PageSection:
    """Return the maps of each level that has `boundaries`, in about `max_bytes`. One without an error is omitted."""
    variables = {
        item: list(islice(_list_variables(design, item), _MAX_MAPS)) for item in rankings if item.level in boundaries
    }
    map_bytes, charts = max_bytes // max(1, sum(map(len, variables.values()))), list[str]()
    text = f"The numbered areas are the worst-hit, with true counts of {MIN_RANKED_COUNT} or more ranked first."
    for ranking, level_variables in variables.items():
        names = ranking.rows.select(pl.concat_str("name", "within", separator=", in ", ignore_nulls=True)).to_series()
        name_bytes = names.str.len_bytes() + 5 * names.str.count_matches("""[&<>"']""")
        geometry = create_map_geometry(boundaries[ranking.level], name_bytes.to_numpy().astype(np.int64), map_bytes)
        if absent_count := int((geometry.shape_of_area < 0).sum()):
            title = design.labels.get_level_title(ranking.level.name)
            text += f" By {title}, {absent_count:,} of {len(ranking.level):,} areas have no polygon, and are not drawn."
        for variable in level_variables:
            charts.append(_draw_map(variable, ranking, geometry, names, f"hatch{len(charts)}"))
    return PageSection("Maps of error and bias", text, charts=charts)


def _list_variables(design: Design, ranking: Ranking) -> Iterator[_Variable]:
    level, rows = design.labels.get_level_title(ranking.level.name), ranking.rows
    table, total = design.labels.get_table_title(ranking.cell_table.name), describe_total(design, ranking.total_table)
    signed = "Published minus true"
    variables = [
        _Variable(
            f"Error in “{table}”, by {level}",
            "Absolute errors summed over the cells, in percent of the area's total",
            rows["absolute_percent_error"].to_numpy(),
            "%",
            False,
        ),
        _Variable(
            f"Bias in {total}, by {level}",
            f"{signed}, in percent of the true count",
            rows["percent_error"].to_numpy(),
            "%",
            True,
        ),
        _Variable(
            f"Suppression in “{table}”, by {level}",
            "The true count in suppressed cells, in percent of the area's total",
            rows["suppressed_percent"].to_numpy(),
            "%",
            False,
        ),
        *(
            _Variable(f"Bias in “{name}”, by {level}", signed, errors.to_numpy(), "", True)
            for name, errors in ranking.indicators.items()
        ),
    ]
    return (variable for variable in variables if np.nan_to_num(variable.values).any())


def _draw_map(variable: _Variable, ranking: Ranking, geometry: MapGeometry, names: pl.Series, pattern_id: str) -> str:
    def format_value(value: float) -> str:
        return format_number(value, variable.is_signed) + variable.unit

    is_drawn = (geometry.shape_of_area >= 0) & ~np.isnan(variable.values)
    shapes, shape_count = geometry.shape_of_area[is_drawn], len(geometry.paths)
    true_totals = ranking.rows["true_total"].to_numpy()
    weights = np.maximum(true_totals, 1)[is_drawn] if geometry.is_gridded else np.ones(len(shapes))
    sums = np.bincount(shapes, weights * variable.values[is_drawn], shape_count)
    values = compute_ratio(sums, np.bincount(shapes, weights, shape_count))
    breaks = _choose_breaks(values[~np.isnan(values)], variable.is_signed)
    indices = np.where(np.isnan(values), len(breaks) + 1, np.searchsorted(breaks, values, "right"))
    bounds = [f"{value:{'+' if variable.is_signed else ''},g}{variable.unit}" for value in breaks]
    labels = [f"below {bounds[0]}", *map(" to ".join, pairwise(bounds)), f"{bounds[-1]} or more", "no value"]
    palette = _BIAS_COLOURS if variable.is_signed else _ERROR_COLOURS
    colours = [*(palette[round(index)] for index in np.linspace(0, len(palette) - 1, len(breaks) + 1)), "none"]
    shape_names, classes = names.filter(geometry.shape_of_area >= 0), []
    for index, (label, colour) in enumerate(zip(labels, colours, strict=True)):
        paths = geometry.paths.filter(mask := indices == index)
        members = [(paths.str.join("").item(), "")]
        if not geometry.is_gridded:
            texts = (label if np.isnan(value) else format_value(value) for value in values[mask].tolist())
            members = [
                (path, f"{name}: {text}")
                for path, name, text in zip(paths, shape_names.filter(mask), texts, strict=True)
            ]
        if mask.any() or colour != "none":
            classes.append(_Class(label, colour, variable.is_signed and index < len(breaks) / 2, members))
    errors = np.where(is_drawn, variable.values, 0)
    worst = [int(area) for area in sort_worst_first(errors, true_totals)[:_MARKER_COUNT] if errors[area]]
    texts = (f"{describe_area(ranking.rows.row(area, named=True))}: {format_value(errors[area])}" for area in worst)
    markers = list(zip(geometry.centres[worst].tolist(), position_labels(geometry, worst), texts, strict=True))
    return render_template(
        "accuracy/map.html",
        variable=variable,
        geometry=geometry,
        classes=classes,
        markers=markers,
        pattern_id=pattern_id,
    )


def _choose_breaks(values: Floats, is_signed: bool) -> list[float]:
    """Return round numbers near quantiles of the nonzero magnitudes, mirrored about 0 if `is_signed`."""
    magnitudes = np.abs(values[values != 0])
    quantiles = np.quantile(magnitudes if len(magnitudes) else [1.0], _SIGNED_QUANTILES if is_signed else _QUANTILES)
    candidates = 10 ** np.floor(np.log10(quantiles))[:, None] * _ROUND_NUMBERS
    nearest = candidates[np.arange(len(quantiles)), np.abs(np.log(candidates / quantiles[:, None])).argmin(axis=1)]
    breaks = sorted({float(f"{value:.2g}") for value in nearest})
    return [*(-value for value in reversed(breaks)), *breaks] if is_signed else breaks
