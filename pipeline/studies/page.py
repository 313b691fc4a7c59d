"""Builds study.html: the committee page, a summary, then charts, then tables."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import batched, chain
from typing import Any

import polars as pl

from pipeline.errors import InputError
from pipeline.metrics.accuracy import BIAS_CLASSES, HOMOGENEITY_BANDS
from pipeline.metrics.advantage.attack import ADVANTAGE, INFERENCE
from pipeline.metrics.merged import MERGED_TEXT
from pipeline.metrics.risk import PREDICTION_SUFFIX, UNPROTECTED_SUFFIX
from pipeline.metrics.rows import ALL
from pipeline.privacy.guarantee import round_up
from pipeline.reports import charts, page
from pipeline.reports.adaptive import ADAPTIVE_COLUMNS
from pipeline.reports.charts import Estimate, Titles
from pipeline.reports.formatting import SIGNIFICANCE_LEVELS, SYNTHETIC_HOUSEHOLDS_FACT, format_number, format_power
from pipeline.reports.page import MetricIndex, PageSection, PageTable
from pipeline.reports.record_sections import OVERLAP_COLUMNS, OVERLAP_TEXT, SUM_COLUMNS, SUM_TEXT
from pipeline.reports.use_cases import build_use_case_section, describe_use_cases
from pipeline.studies.accuracy_targets import validate_measured
from pipeline.studies.committee import CommitteePage
from pipeline.studies.estimates import compute_estimates, format_estimate
from pipeline.studies.options import RiskAxis, get_risk
from pipeline.studies.scenarios import Study

_BASELINE_SUFFIXES = {"No protection": UNPROTECTED_SUFFIX, "Prediction from neighbours": PREDICTION_SUFFIX}
_ADVANTAGE_HEADING = "Inference advantage, %"
_INFERENCE_COLUMNS = {
    ADVANTAGE: _ADVANTAGE_HEADING,
    f"{ADVANTAGE}_bound": "Bound from the guarantee, %",
    "inferred": "Records inferred, %",
    "inferred_left_out": "Inferred if left out, %",
    "inference_targets": "Targets per attacked run",
    "unique_persons": "Unique persons",
}
_ATTACK_COLUMNS = {
    "uniques_recovered": "Unique persons recovered, %",
    "records_recovered": "All records recovered, %",
    "areas_recovered": "Areas recovered exactly, %",
    "linked_right": "Persons linked correctly, %",
    "linked_right_unusual": "Unusual persons linked correctly, %",
}
_EXPOSURE_COLUMNS = {
    "uniques_kept": "True 1s published as 1, %",
    "ones_true": "Published 1s that are true, %",
    "homogeneous_disclosed": "Persons in homogeneous areas that are published as such, %",
    "homogeneous_true": "Persons in areas published as homogeneous who are in that group, %",
}
_VIOLATION_COLUMNS = {
    "invariant_cells": "Cells",
    "invariant_missed": "Violations",
    "invariant_largest_miss": "Largest violation",
    "invariant_suppressed": "Suppressed",
}
_TRADE_OFF_TEXT = "The lower left is best. Risk as low as the prediction is statistical inference, not disclosure."
_INFERENCE_TEXT = (
    "An attacker who knows the release and all other residents of an area picks the record of a person who is unique "
    "there from a list of candidates. The advantage is the gain over a release without that person, as a percentage "
    "of the largest possible gain."
)
_GUARANTEE_TEXT = (
    "The last columns give the maximum power of any test of one person's record, at each false positive rate, "
    "between datasets that agree on the invariants."
)
_RISK_TEXT = (
    "The attacks use only the published tables. The prediction apportions each area's true total like the other "
    "persons of the surrounding area. A person is unique if no other record in the area is equal, and unusual if the "
    "prediction for that person is wrong."
)
_MAX_COLUMNS = 6  # more would be wider than a printed page
_NULL_TEXT = "A suppressed cell is treated as 0."

_build_table = partial(page.build_table, format_value=format_estimate)


def render_study_page(
    study: Study, rows: pl.DataFrame, skipped: Mapping[str, Mapping[str, str]]
) -> tuple[str, tuple[str, ...]]:
    """Return the HTML of the study page, and the sentences of its summary.

    `skipped` has, for each scenario, the reason for each group of metrics that has no rows.
    """
    validate_measured(study.settings.target, rows, study.label)
    builder = _PageBuilder(study, indexes := compute_estimates(rows))
    if study.settings.max_risk is not None and not (builder.risk_axis and builder.risk_axis.metric == ADVANTAGE):
        reason = next(iter(skipped.values()))[INFERENCE]
        raise InputError(f"{study.label}: max_risk: {ADVANTAGE} was not measured, because {reason}. Remove max_risk")
    committee = CommitteePage(study, rows, indexes, builder.risk_axis)
    summary, replicates = (f"{committee.heading}.", *builder.summarise_results()), study.settings.replicates
    link_keys = [*map(study.scenarios[0].inputs.design.labels.get_attribute_title, study.settings.known or ())]
    interval_text = "± and the whiskers give the 95% confidence interval of the mean over replicates"
    facts = {
        "Scenarios": f"{len(study.scenarios)}, each run {replicates} {'times' if replicates > 1 else 'time'}",
        "Intervals": interval_text if replicates > 1 else "only for the inference attack, with one replicate",
        "Known to the attacker": ", ".join(["the finest area", *link_keys]),
    }
    if any(scenario.inputs.config.sections.data.synthetic_households for scenario in study.scenarios):
        facts |= SYNTHETIC_HOUSEHOLDS_FACT
    scenarios_by_reason: dict[tuple[str, str], list[str]] = {}
    for name, scenario_reasons in skipped.items():
        for metric_and_reason in scenario_reasons.items():
            scenarios_by_reason.setdefault(metric_and_reason, []).append(name)
    reasons = {
        f"{metric} ({'; '.join(names)})" if len(names) < len(skipped) else metric: reason
        for (metric, reason), names in scenarios_by_reason.items()
    }
    sections = [
        PageSection(
            "Risk against error",
            _INFERENCE_TEXT if (inference_tables := builder.build_inference_tables()) else _TRADE_OFF_TEXT,
            inference_tables,
            list(builder.draw_risk_charts(committee.short_labels)),
        ),
        PageSection("Error", f"Shorter bars are better. {_NULL_TEXT}", charts=list(builder.draw_error_charts())),
        PageSection("Scenarios and their guarantees", _GUARANTEE_TEXT, [builder.build_guarantee_table()]),
        PageSection("Reconstruction and exposure", _RISK_TEXT, builder.build_risk_tables()),
        PageSection("Mean absolute error", f"Per cell. {_NULL_TEXT}", builder.build_error_tables()),
        PageSection("Bias", "The mean error, which is 0 for an unbiased method.", builder.build_bias_tables()),
        PageSection("Sums and means", SUM_TEXT, builder.build_sum_tables()),
        PageSection("Tables of adaptive detail", _NULL_TEXT, builder.build_adaptive_tables()),
        PageSection("Analyses of the records", OVERLAP_TEXT, builder.build_overlap_tables()),
        build_use_case_section(builder.build_use_case_tables(), reasons),
    ]
    sections[3:] = [replace(section, is_collapsed=True) for section in sections[3:]]
    root_name = study.scenarios[0].inputs.design.sections.geography.root_name
    title = f"Policy study: {root_name}" if root_name else "Policy study"
    return page.render_page(
        title, facts, summary, sections, "results.parquet", opening=committee.render_html()
    ), summary


class _PageBuilder:
    """Presents the tables of the first scenario. Those of other scenarios are matched to them by name."""

    def __init__(self, study: Study, indexes: Mapping[str, MetricIndex]) -> None:
        self._scenarios, self._indexes = study.scenarios, indexes
        self._design, self._first_index = study.scenarios[0].inputs.design, indexes[study.scenarios[0].name]
        self._get_level_title = self._design.labels.get_level_title
        self._get_table_title = self._design.labels.get_table_title
        guarantees = {scenario.name: scenario.inputs.steps.properties.guarantee for scenario in study.scenarios}
        self._guarantees = {name: guarantee for name, guarantee in guarantees.items() if guarantee}
        headline_tables = page.select_headline_tables(self._design)
        self._fine_levels = {table.name: page.select_fine_levels(self._design, table) for table in headline_tables}
        self._headlines = [(levels[0], table) for table, levels in self._fine_levels.items()]
        self._risk_tables = [(key[:2], _ATTACK_COLUMNS) for key, _ in self._first_index.find_rows("records_recovered")]
        self._risk_tables += [
            (key[:2], _EXPOSURE_COLUMNS)
            for key, _ in self._first_index.find_rows("uniques_kept" + UNPROTECTED_SUFFIX)
            if key.table == headline_tables[-1].name
        ]
        advantages = (
            RiskAxis(key.level, key.table, ADVANTAGE, _ADVANTAGE_HEADING)
            for index in indexes.values()
            for key, _ in index.find_rows(ADVANTAGE)
        )
        other_risks = (
            RiskAxis(*key, metric, heading)
            for key, columns in self._risk_tables
            for metric, heading in columns.items()
            if metric + UNPROTECTED_SUFFIX in self._first_index(*key)
        )
        self.risk_axis = next(chain(advantages, other_risks), None)

    def summarise_results(self) -> Iterator[str]:
        for level, table in self._headlines:
            subject, scope = f"table “{self._get_table_title(table)}”", f"by {self._get_level_title(level)}"
            if errors := self._get_errors(level, table):
                yield f"In the {subject}, the mean absolute error {scope} is {_format_range(errors, '')}."
            if absent := [f"“{name}”" for name in self._indexes if name not in errors]:
                yield f"The {subject} is not published {scope} under {', '.join(absent)}."
        for name, metrics in self._get_metrics(*self._headlines[-1]).items():
            if metrics and (null_count := metrics["suppressed"][0]):
                percent = format_number(100 * (null_count / (null_count + metrics["cells"][0])))
                yield f"“{name}” suppresses {percent}% of that table's cells at that level; its error treats each as 0."
        if merging := [f"“{item.name}”" for item in self._scenarios if item.inputs.steps.properties.merged_threshold]:
            yield f"Areas and categories are merged under {', '.join(merging)}. {MERGED_TEXT}"
        if axis := self.risk_axis:
            risks, baselines = self._get_risks(axis)
            context = "; ".join(f"{name.lower()}: {format_number(mean)}%" for name, (mean, _, _) in baselines.items())
            subject = f"{axis.heading.removesuffix(', %')} from the tables by {self._get_level_title(axis.level)}"
            yield f"{subject}: {_format_range(risks, '%')} ({context})."
        if self._guarantees:
            name, weakest = max(self._guarantees.items(), key=lambda item: item[1].rho)
            yield (
                f"{len(self._guarantees)} of the {len(self._scenarios)} scenarios give a formal guarantee. Under the "
                f"weakest, “{name}”, a test of one person's record with a false positive rate of 1% has a power of at "
                f"most {format_power(weakest, 0.01)}."
            )
        if len(self._guarantees) < len(self._scenarios):
            yield "Without a formal guarantee, the measured risk is a lower bound: a stronger attack may disclose more."
        violators = [
            f"“{name}”"
            for name, index in self._indexes.items()
            if any(metrics["invariant_missed"][0] for _, metrics in index.find_rows("invariant_missed"))
        ]
        if violators:
            yield f"A declared invariant is violated by {', '.join(violators)}."

    def draw_risk_charts(self, labels: Mapping[str, str]) -> Iterator[str]:
        if not self.risk_axis:
            return
        heading, (risks, baselines) = self.risk_axis.heading, self._get_risks(self.risk_axis)
        bars = {f"{label}. {name}": risks[name] for name, label in labels.items() if name in risks} | baselines
        yield charts.draw_bars(Titles("Risk by scenario", heading, ""), bars, len(baselines))
        for level, table in self._headlines:
            errors = self._get_errors(level, table)
            points = {labels[name]: (error[0], risks[name][0]) for name, error in errors.items() if name in risks}
            titles = Titles(
                f"Risk against error in {self._describe_table(level, table)}", "Mean absolute error", heading
            )
            yield charts.draw_scatter(titles, points, {name: mean for name, (mean, _, _) in baselines.items()})

    def draw_error_charts(self) -> Iterator[str]:
        coarser = [(levels[-1], table) for table, levels in self._fine_levels.items()]
        for level, table in dict.fromkeys([*self._headlines, *coarser]):
            errors, subject = self._get_errors(level, table), self._describe_table(level, table)
            yield charts.draw_bars(Titles(f"Error in {subject}", "Mean absolute error", ""), errors)
            sweeps: dict[str, list[tuple[float, float]]] = {}
            for scenario in self._scenarios:
                if scenario.name in errors and (guarantee := self._guarantees.get(scenario.name)):
                    sweeps.setdefault(scenario.base_name, []).append((float(guarantee.rho), errors[scenario.name][0]))
            if len({rho for points in sweeps.values() for rho, _ in points}) > 1:
                titles = Titles(f"Error against budget: {subject}", "Budget, rho (logarithmic)", "Mean absolute error")
                for names in batched(sweeps, charts.MAX_SERIES, strict=False):
                    yield charts.draw_log_curves(titles, {name: sorted(sweeps[name]) for name in names})

    def build_guarantee_table(self) -> PageTable:
        header = ["Scenario", "Method", "rho", "epsilon", "delta", *(f"At {rate:.0%}" for rate in SIGNIFICANCE_LEVELS)]
        rows = []
        for scenario in self._scenarios:
            cells = ["none", *[format_number(None)] * (2 + len(SIGNIFICANCE_LEVELS))]
            if guarantee := self._guarantees.get(scenario.name):
                cells = [round_up(guarantee.rho, 7), round_up(guarantee.epsilon, 6), f"{float(guarantee.delta):g}"]
                cells += [format_power(guarantee, rate) for rate in SIGNIFICANCE_LEVELS]
            rows.append([scenario.name, "as published" if scenario.published else scenario.inputs.steps.method, *cells])
        return PageTable("Formal guarantees", header, rows, 2)

    def build_inference_tables(self) -> list[PageTable]:
        rows = [([name], metrics) for name, index in self._indexes.items() for _, metrics in index.find_rows(ADVANTAGE)]
        # Only the advantage has a valid interval from a single attacked replicate.
        rows = [(name, {k: v if k == ADVANTAGE else (v[0],) * 3 for k, v in metrics.items()}) for name, metrics in rows]
        return _build_table("The inference attack", ["Scenario"], _INFERENCE_COLUMNS, rows)

    def build_risk_tables(self) -> list[PageTable]:
        tables = []
        for (level, table), columns in self._risk_tables:
            rows = [([name], metrics) for name, metrics in self._get_metrics(level, table).items()]
            first, caption = self._first_index(level, table), self._describe_table(level, table)
            for name, suffix in _BASELINE_SUFFIXES.items():
                baseline = {metric: first[metric + suffix] for metric in columns if metric + suffix in first}
                rows.append(([name], baseline))
            if sample_size := first.get("areas_sampled"):
                sample = f"{format_number(sample_size[0])} areas ({self._get_level_title(level)})"
                caption = f"Records reconstructed in a sample of {sample}"
            tables += _build_table(caption, ["Scenario"], columns, rows)
        return tables

    def build_error_tables(self) -> list[PageTable]:
        tables = []
        for table in self._design.tables:
            by_level = {level.name: self._get_errors(level.name, table.name) for level in table.levels}
            rows = [
                ([name], {level: errors[name] for level, errors in by_level.items() if name in errors})
                for name in self._indexes
            ]
            caption = f"{self._get_table_title(table.name)} ({self._design.labels.describe_query(table.query)})"
            for levels in batched(by_level, _MAX_COLUMNS, strict=False):
                tables += _build_table(
                    caption, ["Scenario"], {name: self._get_level_title(name) for name in levels}, rows
                )
        return tables

    def build_bias_tables(self) -> list[PageTable]:
        tables = []
        for (level, table), metric, classes, factor in (
            (self._headlines[-1], "me_by_size", BIAS_CLASSES, "the true count"),
            (self._headlines[0], "me_by_homogeneity", HOMOGENEITY_BANDS, "the share of the area's largest group"),
        ):
            rows = [
                ([name], {c: metrics[metric] for c in classes if metric in (metrics := index(level, table, ALL, c))})
                for name, index in self._indexes.items()
            ]
            caption = f"{self._describe_table(level, table)}, by {factor}"
            for names in batched(classes, _MAX_COLUMNS, strict=False):
                tables += _build_table(caption, ["Scenario"], {name: name for name in names}, rows)
        return tables

    def build_sum_tables(self) -> list[PageTable]:
        rows = [
            ([self._get_table_title(key.table), self._get_level_title(key.level), name], metrics)
            for name, index in self._indexes.items()
            for key, metrics in index.find_rows("sum_mae")
        ]
        return _build_table("By table and level", ["Table", "Level", "Scenario"], SUM_COLUMNS, rows)

    def build_adaptive_tables(self) -> list[PageTable]:
        rows = [
            ([self._get_table_title(key.table), self._get_level_title(key.level), name], metrics)
            for name, index in self._indexes.items()
            for key, metrics in index.find_rows("mean_margin")
        ]
        return _build_table("By table and level", ["Table", "Level", "Scenario"], ADAPTIVE_COLUMNS, rows)

    def build_overlap_tables(self) -> list[PageTable]:
        rows = [([name], metrics) for name, metrics in self._get_metrics(ALL, ALL).items()]
        return _build_table("Mean overlap, with 0 for disjoint intervals", ["Scenario"], OVERLAP_COLUMNS, rows)

    def build_use_case_tables(self) -> list[PageTable]:
        tables = []
        for caption, columns in describe_use_cases(self._scenarios[0].specification):
            levels = [key.level for key, _ in self._first_index.find_rows(next(iter(columns)))]
            rows = [
                ([self._get_level_title(level), name], index(level))
                for level in levels
                for name, index in self._indexes.items()
            ]
            tables += _build_table(caption, ["Level", "Scenario"], columns, rows)
        rows = [
            ([name, key.category, self._get_level_title(key.level)], metrics)
            for name, index in self._indexes.items()
            for key, metrics in index.find_rows("invariant_missed")
            if metrics["invariant_missed"][0] or metrics["invariant_suppressed"][0]
        ]
        caption = "Declared invariants that are violated or suppressed"
        return tables + _build_table(caption, ["Scenario", "Invariant", "Level"], _VIOLATION_COLUMNS, rows)

    def _describe_table(self, level: str, table: str) -> str:
        return f"“{self._get_table_title(table)}” by {self._get_level_title(level)}"

    def _get_metrics(self, level: str, table: str) -> dict[str, dict[str, Any]]:
        return {name: index(level, table) for name, index in self._indexes.items()}

    def _get_errors(self, level: str, table: str) -> dict[str, Estimate]:
        by_scenario = self._get_metrics(level, table).items()
        return {name: metrics.get("mae_nulls_as_zero") or metrics["mae"] for name, metrics in by_scenario if metrics}

    def _get_risks(self, axis: RiskAxis) -> tuple[dict[str, Estimate], dict[str, Estimate]]:
        """Return the risk of each scenario and of each baseline."""
        risks = {name: risk for name, index in self._indexes.items() if (risk := get_risk(index, axis))}
        if axis.metric == ADVANTAGE:
            # Sampling error can put an estimate below 0, where the charts have no room.
            clipped = {name: (max(mean, 0), low, min(max(high, 0), 100)) for name, (mean, low, high) in risks.items()}
            return clipped, {"No protection": (100, 100, 100)}
        first, baselines = self._first_index(axis.level, axis.table), _BASELINE_SUFFIXES.items()
        return risks, {name: first[axis.metric + suffix] for name, suffix in baselines if axis.metric + suffix in first}


def _format_range(values: Mapping[str, Estimate], unit: str) -> str:
    extremes = dict.fromkeys(select(values, key=values.__getitem__) for select in (min, max))
    phrases = [f"{format_number(values[name][0])}{unit} under “{name}”" for name in extremes]
    return f"between {' and '.join(phrases)}" if len(phrases) > 1 else phrases[0]
