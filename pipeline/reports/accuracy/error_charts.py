"""The charts of the accuracy report on error by level, and on bias."""

from collections.abc import Iterator, Mapping

from pipeline.metrics.accuracy import BIAS_CLASSES, HOMOGENEITY_BANDS
from pipeline.metrics.specification import MetricSpecification
from pipeline.model import Design
from pipeline.reports import charts, page
from pipeline.reports.accuracy.error_tables import build_overview_table, title_levels
from pipeline.reports.page import MetricIndex, PageSection

_MIN_CHARTED_CELLS = 10  # per point


def build_chart_sections(specification: MetricSpecification, index: MetricIndex) -> list[PageSection]:
    """Return the section on error and the section on bias."""
    design = specification.design
    bias_text = (
        "An unbiased method has a mean error of 0. The homogeneity of an area is the share of its population in its "
        f"largest group ({design.labels.describe_query(specification.homogeneity_query)}). Each point has "
        f"{_MIN_CHARTED_CELLS} or more cells."
    )
    error_text = "The mean absolute difference between a published count and the true one. Smaller is better."
    return [
        PageSection("Error", error_text, build_overview_table(design, index), list(_draw_error_charts(design, index))),
        PageSection("Bias", bias_text, charts=list(_draw_bias_charts(design, index))),
    ]


def _draw_error_charts(design: Design, index: MetricIndex) -> Iterator[str]:
    for table in page.select_headline_tables(design):
        levels, title = [level.name for level in table.levels if len(level)], design.labels.get_table_title(table.name)
        by_level = {name: index(level, table.name) for level, name in title_levels(design, levels).items()}
        if any(metrics["suppressed"] for metrics in by_level.values()):
            rates = {name: 100 * m["suppressed"] / (m["suppressed"] + m["cells"]) for name, m in by_level.items()}
            titles = charts.Titles(f"Suppressed cells in “{title}”", "Percent of cells", "")
            yield charts.draw_bars(titles, rates)
        errors = {name: metrics["mae"] for name, metrics in by_level.items() if "mae" in metrics}
        if any(errors.values()):
            titles = charts.Titles(f"Error in “{title}”", "Mean absolute error", "")
            yield charts.draw_bars(titles, errors)


def _draw_bias_charts(design: Design, index: MetricIndex) -> Iterator[str]:
    tables = page.select_headline_tables(design)
    for table, suffix, classes, factor, x_title in (
        (tables[-1], "by_size", BIAS_CLASSES, "size of count", "True count"),
        (tables[0], "by_homogeneity", HOMOGENEITY_BANDS[1:], "homogeneity", "Share of the area's largest group"),
    ):
        series = {
            title: [_get_charted_bias(index(level, table.name, size_class=name), suffix) for name in classes]
            for level, title in title_levels(design, page.select_fine_levels(design, table)).items()
        }
        series = {name: values for name, values in series.items() if set(values) != {None}}
        if any(map(any, series.values())):
            titles = charts.Titles(
                f"Bias in “{design.labels.get_table_title(table.name)}” by {factor}", x_title, "Mean error"
            )
            yield charts.draw_lines(titles, classes, series)


def _get_charted_bias(metrics: Mapping[str, float], suffix: str) -> float | None:
    return metrics[f"me_{suffix}"] if metrics.get(f"cells_{suffix}", 0) >= _MIN_CHARTED_CELLS else None
