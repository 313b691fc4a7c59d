"""Charts as inline SVG, without scripts or external files. Series are distinguishable without colour."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import pygal
from markupsafe import Markup
from pygal.style import Style

from pipeline.reports.formatting import format_number

# Okabe and Ito's palette for colour-blind readers. The legend names each line's pattern, for greyscale printing.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#000000")
_DASH_PATTERNS = {"solid": "1, 0", "dashed": "9, 5", "dotted": "1, 5", "dash-dot": "12, 5, 1, 5"}
_BAR_COLOUR, _MUTED_BAR_COLOUR = "#3D8FC4", "#BBBBBB"
_GUIDE_STYLE = {"color": "#ddd", "dasharray": "1, 0"}
MAX_SERIES = len(_DASH_PATTERNS)

Estimate = tuple[float, float, float]  # a mean, and the lower and upper bounds of its interval


class Titles(NamedTuple):
    """The titles of a chart and of its axes. An empty one is omitted."""

    title: str
    x_title: str
    y_title: str


def draw_lines(titles: Titles, x_labels: Sequence[str], series: Mapping[str, Sequence[Any]]) -> Markup:
    """Draw a line chart. Each series has a value, or None, for each of `x_labels`."""
    chart = _create_chart(pygal.Line, titles, x_labels=list(x_labels), include_x_axis=True)
    _add_lines(chart, series)
    return _render_svg(chart)


def draw_bars(titles: Titles, values: Mapping[str, Estimate | float], muted_count: int = 0) -> Markup:
    """Draw horizontal bars, each with its value in its label. The last `muted_count` bars are grey."""
    labels, bars = [], []
    for index, (name, value) in enumerate(values.items()):
        mean, low, high = value if isinstance(value, tuple) else (value,) * 3
        labels.append(f"{_truncate_label(name)}:  {format_number(mean)}")
        bars.append({"value": mean, "color": _MUTED_BAR_COLOUR if index >= len(values) - muted_count else _BAR_COLOUR})
        if low < high:
            bars[-1]["ci"] = {"low": max(low, 0), "high": high}
    x_max = max((max(value) if isinstance(value, tuple) else value for value in values.values()), default=0)
    options = {"x_labels": labels[::-1], "height": 80 + 28 * len(values), "range": (0, x_max or 1), "max_scale": 6}
    # The labels name the bars. pygal never returns if a y title has no room, as beside one bar with a long label.
    chart = _create_chart(pygal.HorizontalBar, titles._replace(y_title=""), show_legend=False, **options)
    chart.add("", bars[::-1])
    return _render_svg(chart)


def draw_log_curves(titles: Titles, series: Mapping[str, Sequence[tuple[float, float]]]) -> Markup:
    """Draw (x, y) series over a logarithmic x axis, with ticks at the points' x values."""
    ticks = sorted({x for points in series.values() for x, _ in points})
    min_gap = math.log(ticks[-1] / ticks[0]) / 12
    ticks = [x for x, last in zip(ticks, [0, *ticks], strict=False) if not last or math.log(x / last) > min_gap]
    labels = [{"label": f"{x:.3g}", "value": math.log(x)} for x in ticks]
    chart = _create_chart(pygal.XY, titles, x_labels=labels, include_x_axis=True)
    _add_lines(chart, {name: [(math.log(x), y) for x, y in points] for name, points in series.items()})
    return _render_svg(chart)


def draw_scatter(titles: Titles, points: Mapping[str, tuple[float, float]], baselines: Mapping[str, float]) -> Markup:
    """Draw labelled `points`, and a horizontal line for each of `baselines`. The y axis is in percent."""
    x_max = 1.15 * max((x for x, _ in points.values()), default=0) or 1
    chart = _create_chart(pygal.XY, titles, print_labels=True, xrange=(0, x_max), range=(0, 105), height=420)
    _add_lines(chart, {name: [(0, y), (x_max, y)] for name, y in baselines.items()}, show_dots=False)
    labels: dict[tuple[float, float], list[str]] = {}  # points that nearly coincide share one label
    for label, (x, y) in points.items():
        nearby = (point for point in labels if abs(point[0] - x) < x_max / 25 and abs(point[1] - y) < 5)
        labels.setdefault(next(nearby, (x, y)), []).append(label)
    dots = [{"value": point, "label": ", ".join(labels.get(point, ()))} for point in dict.fromkeys(points.values())]
    chart.add("Scenarios", dots, stroke=False, dots_size=5)
    return _render_svg(chart)


def _add_lines(chart: Any, series: Mapping[str, Sequence[Any]], **options: Any) -> None:
    for (name, values), (pattern, dashes) in zip(series.items(), _DASH_PATTERNS.items(), strict=False):
        stroke = {"width": 2.5, "dasharray": dashes, "linecap": "round"}
        if len(values) > 1:
            chart.add(f"{_truncate_label(name, 22)} ({pattern})", list(values), stroke_style=stroke, **options)
        else:
            chart.add(f"{_truncate_label(name, 22)} (large dot)", list(values), dots_size=7)


def _create_chart(chart_class: Any, titles: Titles, **options: Any) -> Any:
    fonts = {f"{element}_font_size": 14 for element in ("label", "major_label", "legend", "value_label", "title")}
    colours = {"foreground": "#111", "foreground_strong": "#111", "background": "#fff", "plot_background": "#fff"}
    strokes = {"opacity": 1, "stroke_opacity": 1, "stroke_width": 2.5}
    guides = {f"{prefix}guide_stroke_{key}": value for prefix in ("", "major_") for key, value in _GUIDE_STYLE.items()}
    style = Style(colors=_COLOURS, font_family="system-ui, sans-serif", **strokes, **colours, **guides, **fonts)
    defaults = {
        "width": 580,
        "height": 370,
        "js": [],
        "legend_at_bottom": True,
        "truncate_legend": -1,
        "truncate_label": -1,
        "dots_size": 3.5,
        "max_scale": 8,
        "margin": 10,
        "margin_right": 36,
        "legend_at_bottom_columns": 2,
        "value_formatter": lambda value: f"{value:,.6g}",
        "x_value_formatter": lambda value: f"{value:,.6g}",
    }
    return chart_class(
        style=style, **{key: text or None for key, text in titles._asdict().items()}, **defaults | options
    )


def _render_svg(chart: Any) -> Markup:
    def remove_scripts(root: Any) -> Any:
        for parent in list(root.iter()):
            parent[:] = [child for child in parent if child.tag not in ("script", "desc")]
        root.set("role", "img")
        root.set("aria-label", title)
        return root

    title, chart.config.title = chart.config.title or "", None  # a caption wraps, and a title in SVG is cut
    chart.add_xml_filter(remove_scripts)
    has_partial_legend_row = chart.config.show_legend and len(chart.raw_series) % 2
    chart.config.margin_bottom = 42 if has_partial_legend_row else 18
    # pygal serialises an element tree, which escapes the user's text.
    svg = Markup(chart.render(is_unicode=True, disable_xml_declaration=True))
    return Markup("<figcaption>{}</figcaption>{}").format(title, svg)


def _truncate_label(label: str, max_length: int = 36) -> str:
    return label if len(label) <= max_length else f"{label[: max_length // 2]}…{label[-(max_length // 2) + 1 :]}"
