"""Summarises the accuracy of one release in key figures and sentences."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import polars as pl

from pipeline.metrics.accuracy import BIAS_CLASSES, HOMOGENEITY_BANDS
from pipeline.metrics.rows import ALL
from pipeline.metrics.specification import CHARACTERISTIC_BREAKS, MetricSpecification
from pipeline.metrics.use_cases import TARGET_POINTS, TARGET_POPULATION
from pipeline.model import Design
from pipeline.reports.accuracy.error_tables import describe_category
from pipeline.reports.accuracy.small_groups import MIN_BIAS_CELLS, Group
from pipeline.reports.accuracy.worst_areas import MIN_RANKED_COUNT, Ranking, describe_area, describe_total
from pipeline.reports.formatting import format_number
from pipeline.reports.page import KeyFigure, MetricIndex, select_fine_levels, select_headline_tables

_MIN_PERCENTILE_CELLS = 200  # of fewer, under 94.5% may be within the interpolated 95th percentile


def list_key_figures(design: Design, index: MetricIndex, rankings: Sequence[Ranking]) -> list[KeyFigure]:
    """Return up to four figures: on suppression, typical error, the worst-hit area, the fund and an indicator."""
    labels, figures = design.labels, []
    null_count, cell_count = _count_null_cells(index)
    if null_count:
        figures.append(KeyFigure(f"{format_number(100 * null_count / cell_count)}%", "of all cells are suppressed"))
    for table in select_headline_tables(design):
        level = select_fine_levels(design, table)[0]
        if (metrics := index(level, table.name)).get("mae"):
            subject = f"“{labels.get_table_title(table.name)}” by {labels.get_level_title(level)}"
            caption = f"mean absolute error in {subject}, where the mean count is {format_number(metrics['mean_true'])}"
            figures.append(KeyFigure(format_number(metrics["mae"]), caption))
    for ranking in _select_rankings(design, rankings)[:1]:
        for row in ranking.list_worst("total_rank", 1):
            area = f"the worst-hit {labels.get_level_title(ranking.level.name)}: {describe_area(row)}"
            caption = f"error in {describe_total(design, ranking.total_table)} of {area}"
            figures += (
                [KeyFigure(f"{format_number(row['percent_error'], True)}%", caption)] if row["true_total"] else []
            )
    if funds := index.find_rows("fund_misallocated"):
        key, metrics = max(funds, key=lambda row: row[1]["fund_misallocated"])
        caption = f"of the fund is misallocated, if it is shared by {labels.get_level_title(key.level)}"
        figures.append(KeyFigure(f"{format_number(metrics['fund_misallocated_percent'])}%", caption))
    if name_and_error := next(iter(_find_worst_levels(index).items()), None):
        name, (error, level) = name_and_error
        caption = f"mean absolute error in “{name}” by {labels.get_level_title(level)}"
        figures.append(KeyFigure(format_number(error), caption))
    return figures[:4]


def summarise_accuracy(
    specification: MetricSpecification, index: MetricIndex, rankings: Sequence[Ranking], biased_groups: Sequence[Group]
) -> dict[str, list[str]]:
    """Return sentences by topic, each only if its metrics exist."""
    design, errors, (null_count, cell_count) = specification.design, [], _count_null_cells(index)
    if null_count:
        errors.append(
            f"{format_number(null_count)} of {format_number(cell_count)} cells "
            f"({format_number(100 * null_count / cell_count)}%) are suppressed. The errors below exclude them."
        )
    headlines = [(table.name, select_fine_levels(design, table)) for table in select_headline_tables(design)]
    for table, levels in headlines:
        errors += _summarise_errors(design, table, levels, index)
    (smallest, (smallest_level, *_)), (largest, (largest_level, *_)) = headlines[0], headlines[-1]
    worst = _select_rankings(design, rankings)
    return {
        "Typical error": [*errors, *_summarise_indicators(design, index)],
        "Worst-hit areas": [sentence for ranking in worst for sentence in _summarise_worst_area(design, ranking)],
        "Bias": [
            *_summarise_bias(design, largest, largest_level, index),
            *_summarise_small_groups(design, biased_groups),
            *_summarise_homogeneity(specification, smallest, smallest_level, index),
        ],
        "Decisions that use the counts": list(_summarise_use_cases(specification, index)),
    }


def _summarise_homogeneity(
    specification: MetricSpecification, table: str, level: str, index: MetricIndex
) -> Iterator[str]:
    labels = specification.design.labels
    mixed, homogeneous = (index(level, table, ALL, HOMOGENEITY_BANDS[i]).get("me_by_homogeneity") for i in (1, -1))
    if mixed is not None and homogeneous is not None and (mixed or homogeneous):
        yield (
            f"By {labels.get_level_title(level)}, counts in “{labels.get_table_title(table)}” have a mean error of "
            f"{format_number(homogeneous, signed=True)} where all persons are in one group "
            f"({labels.describe_query(specification.homogeneity_query)}), and of "
            f"{format_number(mixed, signed=True)} where no group has half the population."
        )


def _count_null_cells(index: MetricIndex) -> tuple[float, float]:
    """Return the number of suppressed cells, and of all cells."""
    rows = ((key, metrics) for key, metrics in index.find_rows("suppressed") if key.level != ALL)  # no sum of levels
    pooled = [metrics for key, metrics in rows if key.category == key.size_class == ALL]
    null_count = sum(metrics["suppressed"] for metrics in pooled)
    return null_count, null_count + sum(metrics["cells"] for metrics in pooled)


def _select_rankings(design: Design, rankings: Sequence[Ranking]) -> list[Ranking]:
    """Return the ranking with the worst-hit area that has a name, if any does, and that of the largest level."""

    def get_largest_errors(ranking: Ranking) -> list[float]:
        rows = ranking.rows.filter(pl.col("true_total") >= MIN_RANKED_COUNT)
        return [
            rows[name].abs().fill_null(0).to_numpy().max(initial=0)
            for name in ("percent_error", "absolute_percent_error", "suppressed_percent")
        ]

    named = [ranking for ranking in rankings if ranking.level.name in design.sections.geography.names]
    selected = sorted(named, key=get_largest_errors)[-1:] + sorted(rankings, key=lambda item: len(item.level))[-1:]
    return list(dict.fromkeys(selected))


def _summarise_worst_area(design: Design, ranking: Ranking) -> Iterator[str]:
    labels, level = design.labels, design.labels.get_level_title(ranking.level.name)
    has_small_area = (ranking.rows["true_total"] < MIN_RANKED_COUNT).any()

    def describe_scope(row: Mapping[str, Any]) -> str:
        """A small area ranks first if no large one has an error."""
        is_restricted = has_small_area and row["true_total"] >= MIN_RANKED_COUNT
        return f"{level} with a count of {MIN_RANKED_COUNT} or more" if is_restricted else level

    if rows := ranking.list_worst("total_rank", 1):
        yield (
            f"In {describe_total(design, ranking.total_table)}, the worst-hit {describe_scope(rows[0])} is "
            f"{describe_area(rows[0])}: {rows[0]['true_total']:,} is published as {rows[0]['published_total']:,}."
        )
    elif rows := ranking.list_worst("cell_rank", 1):
        cell = labels.describe_cell(ranking.cell_table.query, rows[0]["largest_error_cell"])
        yield (
            f"In “{labels.get_table_title(ranking.cell_table.name)}”, the worst-hit {describe_scope(rows[0])} is "
            f"{describe_area(rows[0])}. Its largest error is {rows[0]['largest_error']:+,}, in the cell “{cell}”."
        )
    for row in ranking.list_worst("null_rank", 1):
        yield (
            f"In “{labels.get_table_title(ranking.cell_table.name)}”, the most suppressed {describe_scope(row)} is "
            f"{describe_area(row)}: its suppressed cells hold {format_number(row['suppressed_percent'])}% of its total."
        )


def _find_worst_levels(index: MetricIndex) -> dict[str, tuple[float, str]]:
    """Return the largest MAE of each indicator that has an error, with its level."""
    worst: dict[str, tuple[float, str]] = {}
    for key, metrics in index.find_rows("indicator_mae"):
        if key.size_class == ALL:
            worst[key.category] = max(worst.get(key.category, (0, "")), (metrics["indicator_mae"], key.level))
    return {name: (error, level) for name, (error, level) in worst.items() if error}


def _summarise_indicators(design: Design, index: MetricIndex) -> Iterator[str]:
    phrases = [
        f"{format_number(error)} in “{name}” by {design.labels.get_level_title(level)}"
        for name, (error, level) in _find_worst_levels(index).items()
    ]
    if phrases:
        yield f"At the level where each is least accurate, the mean absolute error is {'; '.join(phrases[:4])}."


def _summarise_errors(design: Design, table: str, levels: list[str], index: MetricIndex) -> Iterator[str]:
    get_title = design.labels.get_level_title
    if "mae" not in (finest := index(levels[0], table)):
        return
    if not any(index(level, table).get("mae") for level in levels):
        titles = " or ".join(map(get_title, levels))
        yield f"In “{design.labels.get_table_title(table)}”, every published count by {titles} is exact."
        return
    coarser = [f"{format_number(index(level, table).get('mae'))} by {get_title(level)}" for level in levels[1:]]
    bound = f"95% or more are within {format_number(finest['ae_p95'])}" if finest["ae_p95"] else "95% or more are exact"
    if finest["cells"] < _MIN_PERCENTILE_CELLS:
        bound = f"the largest error is {format_number(finest['ae_max'])}"
    sentence = (
        f"In “{design.labels.get_table_title(table)}”, a count by {get_title(levels[0])} is off by "
        f"{format_number(finest['mae'])} on average, against a mean true count of "
        f"{format_number(finest['mean_true'])}, and {bound}."
    )
    yield f"{sentence} The mean absolute error is {' and '.join(coarser)}." if coarser else sentence


def _summarise_bias(design: Design, table: str, level: str, index: MetricIndex) -> Iterator[str]:
    labels, metrics = design.labels, index(level, table)
    subject = f"In “{labels.get_table_title(table)}” by {labels.get_level_title(level)}"
    if metrics.get("false_zeros") or metrics.get("false_nonzeros"):
        yield (
            f"{subject}, {format_number(metrics['false_zeros'])} non-zero cells are published as 0, "
            f"and {format_number(metrics['false_nonzeros'])} empty cells are published as non-zero."
        )
    classes = {name: index(level, table, size_class=name) for name in BIAS_CLASSES[1:]}
    means = {name: m["me_by_size"] for name, m in classes.items() if m.get("cells_by_size", 0) >= MIN_BIAS_CELLS}
    if len(means) > 1 and any(means.values()):
        smallest, *_, largest = means
        standard_errors = {name: metrics["rmse"] / classes[name]["cells_by_size"] ** 0.5 for name in means}
        is_significant = any(abs(means[name]) > 2 * standard_errors[name] for name in (smallest, largest))
        yield (
            f"{subject}, the mean error is {format_number(means[smallest], signed=True)} for true counts of "
            f"{smallest}, and {format_number(means[largest], signed=True)} for those of {largest}."
        ) + (" Such bias does not cancel out when cells are aggregated." if is_significant else "")


def _summarise_small_groups(design: Design, groups: Sequence[Group]) -> Iterator[str]:
    labels = design.labels
    for key, metrics in groups:
        bias = metrics["malpe"]
        yield (
            f"The small group with the largest bias is “{describe_category(design, key)}”, in "
            f"“{labels.get_table_title(key.table)}” by {labels.get_level_title(key.level)}: where its "
            f"count is below {CHARACTERISTIC_BREAKS[0]}, it is {'over' if bias > 0 else 'under'}stated by "
            f"{format_number(abs(bias))}% on average."
        )


def _summarise_use_cases(specification: MetricSpecification, index: MetricIndex) -> Iterator[str]:
    def format_worst_level(metric: str, sign: int = 1) -> dict[str, str]:
        """Return the name and the formatted metrics of the level that maximises `sign * metric`, if there is one."""
        if not (rows := index.find_rows(metric)):
            return {}
        key, metrics = max(rows, key=lambda row: sign * row[1][metric])
        return {"level": specification.design.labels.get_level_title(key.level)} | {
            name: format_number(value) for name, value in metrics.items()
        }

    def describe_unknown(metric: str, noun: str) -> str:
        """Return a sentence on the largest `metric` of any level, which counts the `noun` that need a null."""
        count = max((metrics[metric] for _, metrics in index.find_rows(metric)), default=0)
        return f" Suppression leaves {noun} undetermined: {count:,.0f}." if count else ""

    if worst := format_worst_level("target_met", -1):
        is_met = all(metrics["target_met"] == 100 for _, metrics in index.find_rows("target_met"))
        extent = "all" if is_met else f"at the worst level ({worst['level']}), {worst['target_met']}% of"
        yield (
            f"Redistricting: {extent} areas of {TARGET_POPULATION} persons or more have their largest group's share "
            f"accurate to within {TARGET_POINTS} percentage points."
        )
    if worst := format_worst_level("fund_misallocated"):
        yield (
            f"If the fund is allocated by {worst['level']}, {worst['fund_misallocated']} of it "
            f"({worst['fund_misallocated_percent']}%) is misallocated."
        ) + ("" if worst["fund_suppressed"] == "0" else f" Suppressed areas get nothing: {worst['fund_suppressed']}.")
    if (by_level := index.find_rows("threshold_areas")) and (threshold := specification.settings.threshold):
        below, above, level = max(
            ((m["threshold_pushed_below"], m["threshold_pushed_above"], key.level) for key, m in by_level),
            key=lambda counts: counts[0] + counts[1],
        )
        yield (
            f"By {specification.design.labels.get_level_title(level)}, the number of areas that are published on the "
            f"wrong side of the threshold of {threshold.count:,} is {below + above:,.0f}, with {below:,.0f} below it."
            if below or above
            else f"No area is published on the wrong side of the threshold of {threshold.count:,}."
        ) + describe_unknown("threshold_suppressed", "areas")
    if "deviation_true" in (worst := format_worst_level("deviation_published")):
        flips = f" The majority flips in {worst['majority_flips']} of them." if "majority_flips" in worst else ""
        yield (
            f"The {worst['districts']} districts have a published population deviation of "
            f"{worst['deviation_published']}%, and a true one of {worst['deviation_true']}%.{flips}"
        ) + describe_unknown("majority_suppressed", "majorities")
    if worst := format_worst_level("majority_minority_true"):
        yield (
            f"The number of majority-minority districts is {worst['majority_minority_published']} as published, and "
            f"{worst['majority_minority_true']} in truth."
        ) + describe_unknown("majority_minority_suppressed", "districts")
