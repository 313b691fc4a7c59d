"""Builds report.html: key figures and a summary, then the areas, the errors and the uses, and then detailed tables."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain

import polars as pl

from geography import Level
from pipeline.metrics.implausible_areas import IMPLAUSIBLE_AREA_LABELS, TRUE_SUFFIX
from pipeline.metrics.merged import MERGED_TEXT
from pipeline.metrics.rows import ALL
from pipeline.metrics.scoring import Scores
from pipeline.metrics.specification import MetricSpecification
from pipeline.model import Design
from pipeline.model.invariant_text import describe_exact
from pipeline.reports.accuracy import error_tables
from pipeline.reports.accuracy.error_charts import build_chart_sections
from pipeline.reports.accuracy.indicators import build_indicator_sections
from pipeline.reports.accuracy.maps import build_map_section
from pipeline.reports.accuracy.small_groups import find_biased_groups
from pipeline.reports.accuracy.summary import list_key_figures, summarise_accuracy
from pipeline.reports.accuracy.worst_areas import Ranking, build_worst_area_section
from pipeline.reports.adaptive import build_adaptive_section
from pipeline.reports.formatting import SYNTHETIC_HOUSEHOLDS_FACT, explain_guarantee
from pipeline.reports.page import MetricIndex, PageTable, build_table, mask_values, render_page
from pipeline.reports.record_sections import build_record_sections
from pipeline.reports.subject import Subject
from pipeline.reports.use_cases import build_use_case_section, describe_use_cases
lazy from pipeline.tabular.boundaries import Boundaries

_MAX_NOTES = 10


def render_release_page(
    specification: MetricSpecification,
    scores: Scores,
    subject: Subject,
    rankings: Sequence[Ranking],
    boundaries: Mapping[Level, Boundaries],
    has_checksum: bool,
) -> tuple[str, tuple[str, ...]]:
    """Return the HTML of the accuracy report, and the sentences of its summary.

    `has_checksum` tells whether the release stores a checksum of its input, with which the input has been verified.
    """
    design, reader, index = specification.design, subject.reader, _index_metrics(specification.design, scores.rows)
    scope = [*([MERGED_TEXT] if reader and reader.properties.merged_threshold else ()), *subject.notes[:_MAX_NOTES]]
    if further := subject.notes[_MAX_NOTES:]:
        scope.append(f"Further omissions like these: {len(further):,}.")
    for level in (level for level in boundaries if level not in {ranking.level for ranking in rankings}):
        cause = "has fewer than two areas" if len(level) < 2 else "is in no scored table"
        scope.append(f"There is no map by {design.labels.get_level_title(level.name)}, since that level {cause}.")
    biased = find_biased_groups(scores.rows)
    summary = {"What is scored": scope, **summarise_accuracy(specification, index, rankings, biased.summarised)}
    summary["Privacy"] = [explain_guarantee(reader.properties.guarantee)] if reader else []
    details = [
        *error_tables.build_error_sections(design, index, biased.listed),
        error_tables.build_distance_section(specification, index),
    ]
    error_section, bias_section = build_chart_sections(specification, index)
    sum_section, analysis_section = build_record_sections(index, design.labels)
    sections = [
        error_section,
        build_map_section(design, rankings, boundaries),
        build_worst_area_section(design, rankings),
        bias_section,
        *build_indicator_sections(specification, index, scores.pyramids),
        build_use_case_section(_build_use_case_tables(specification, index), scores.skipped),
        sum_section,
        *error_tables.build_detail_sections(design, index),
        *error_tables.build_join_sections(design, index),
        build_adaptive_section(reader.adaptive if reader else None, scores.rows, design.labels),
        *(replace(section, is_collapsed=True) for section in details),
        analysis_section,
    ]
    html = render_page(
        "Accuracy report",
        _list_facts(subject, has_checksum),
        summary,
        sections,
        "accuracy.parquet",
        subtitle=design.sections.geography.root_name or "",
        key_figures=list_key_figures(design, index, rankings),
    )
    return html, tuple(chain.from_iterable(summary.values()))


def _index_metrics(design: Design, rows: pl.DataFrame) -> MetricIndex:
    """Index only the rows that the page can show, which are few of those by category."""
    listed_tables = [table.name for table in design.published_tables if table.size <= error_tables.MAX_CATEGORIES]
    is_listed = mask_values(rows, "table", listed_tables) & (pl.col("size_class") == ALL)
    is_pooled = (pl.col("category") == ALL) | (pl.col("table") == ALL)
    return MetricIndex(rows.filter(is_pooled | is_listed))


def _list_facts(subject: Subject, has_checksum: bool) -> dict[str, str]:
    design, facts = (
        subject.persons.design,
        {"Release": subject.origin, "Method": "not known: tallyveil did not make it"},
    )
    if subject.reader:
        manifest, invariants = subject.reader.manifest, design.sections.invariants
        texts = [describe_exact(section, design.labels) for section in invariants.exact]
        counts = {"structural zeros": len(invariants.zero), "bounds": len(invariants.bound)}
        texts += [f"{name}: {count:,}" for name, count in counts.items() if count]
        facts = {
            "Method": manifest.method,
            "Publishable": "yes" if manifest.publishable else "no: it was made with a seed",
            **{f"Guarantee of {step['method']}": step["guarantee"] for step in manifest.steps if "guarantee" in step},
            "Invariants": "; ".join(texts) or "none",
        }
    facts["Input"] = "verified by checksum" if has_checksum else "not verified against a checksum of the release"
    return facts | (SYNTHETIC_HOUSEHOLDS_FACT if subject.config.sections.data.synthetic_households else {})


def _build_use_case_tables(specification: MetricSpecification, index: MetricIndex) -> list[PageTable]:
    labels, tables, finest = specification.design.labels, [], specification.design.hierarchy.finest.name
    for caption, columns in describe_use_cases(specification):
        rows = [([labels.get_level_title(key.level)], metrics) for key, metrics in index.find_rows(next(iter(columns)))]
        tables += build_table(caption, ["Level"], columns, rows)
    counts, caption = index(finest), f"Impossible or improbable areas, by {labels.get_level_title(finest)}"
    rows = [
        ([label], {"published": counts[metric], "true": counts[metric + TRUE_SUFFIX]})
        for metric, label in IMPLAUSIBLE_AREA_LABELS.items()
        if metric in counts
    ]
    return tables + build_table(caption, ["Type"], {"published": "Published", "true": "True"}, rows)
