"""The sections of the certificate on the steps, on what they leave unprotected, and on the published tables."""

from collections.abc import Iterator, Mapping
from typing import Any

from geography import ROOT
from pipeline.certificate.guarantee import BUDGET_KEYS
from pipeline.certificate.markup import Content, create_list, create_table
from pipeline.config.sections import PublicSections, TableSection
from pipeline.methods.registry import EXTERNAL_METHOD, get_step_class
from pipeline.model.design import list_unit_columns
from pipeline.model.invariant_text import describe_bound, describe_exact, describe_zero
from pipeline.model.labels import Labels
from pipeline.steps.protocols import MethodSummary
from pipeline.storage.manifest import MANIFEST, Manifest

_METADATA_KEYS = ("method", "guarantee", "parameters", "weighted")
_MAX_SETTING_LENGTH = 200
_EXTERNAL_SUMMARY = MethodSummary(
    "Estimation from a Noisy Measurement File",
    "Non-negative, consistent counts are estimated from noisy measurements that another system published. This "
    "step adds no protection.",
)
_AREA_LIST = "geography.parquet"
_TEXT_OF_PREFIX = {
    "size hint: ": "The public count that predicts each area's population: ",
    "area names: ": "The names of the areas of these levels: ",
    "public-use column: ": "This column of the public-use file: ",
    "populated flag: ": "Whether each area of this level is inhabited: ",
    "through the earlier release: ": "Through the earlier release: ",
}
_TEXT_OF_NULLS = {
    "suppressed": "A blank cell is suppressed.",
    "suppressed or empty": "A blank cell is suppressed, and may be 0.",
    "withheld": "A blank cell is withheld.",
}


def describe_steps(manifest: Manifest) -> Content:
    """Return the section with each step's method, its public settings and its own claim."""
    items = [t"<li>{_describe_step(step, manifest)}</li>\n" for step in manifest.steps]
    is_record_step = "parameters" in manifest.steps[-1]
    note = t"<p>The tables are exact counts of the resulting records.</p>\n" if is_record_step else ()
    return t"<section>\n<h2>Method</h2>\n<ol>\n{items}</ol>\n{note}</section>\n"


def describe_unprotected(manifest: Manifest, sections: PublicSections, labels: Labels) -> Iterator[Content]:
    """Yield the section with the invariants, and all else that is published without protection."""
    invariants, unit_columns = sections.invariants, list_unit_columns(sections)
    areas = (
        f"The list of areas, with their counts of {', '.join(unit_columns)}" if unit_columns else "The list of areas"
    )
    others = manifest.unprotected[1 + len(invariants.exact) :]  # after the list of areas and the exact invariants
    items = [
        *(describe_exact(section, labels) for section in invariants.exact),
        *map(_describe_item, others),
        areas,
        "The lists of categories",
    ]
    yield t"<section>\n<h2>Invariants: published without protection</h2>\n{create_list(items)}"
    rules = [
        *(describe_zero(section, labels) for section in invariants.zero),
        *(describe_bound(section, labels) for section in invariants.bound),
    ]
    if rules:
        yield t"<p>The release also reveals that the records obey these rules:</p>\n"
        yield t'<div class="rules">{create_list(rules)}</div>\n'
    if not manifest.guarantee:
        yield t"<p>Other published figures can be the true ones too, as the method describes.</p>\n"
    yield t"</section>\n"


def describe_tables(manifest: Manifest, sections: PublicSections, labels: Labels) -> Content:
    """Return the section with the published tables and records, and the properties of the tables."""
    rows = [_describe_table(name, table, labels) for name, table in sections.tables.items()]
    if sections.housing:
        rows.append([sections.housing.table, labels.get_table_title(sections.housing.table), "all"])
    for name, table in manifest.steps[-1].get("adaptive", {}).get("tables", {}).items():
        levels = ", ".join(map(labels.get_level_title, table["levels"]))
        rows.append([name, f"{table['unit'].capitalize()} by group, in adaptive detail", levels])
    table_list = create_table(["Table", "Counts", "Levels"], rows)
    notes = " ".join([*_list_properties(manifest), *_list_other_files(manifest, sections)])
    geography = sections.geography
    levels = ", ".join(map(labels.get_level_title, [ROOT, *geography.levels, *geography.off_spine, *geography.second]))
    return t"<section>\n<h2>What is published</h2>\n<p>Levels: {levels}.</p>\n{table_list}<p>{notes}</p>\n</section>\n"


def _describe_step(step: Mapping[str, Any], manifest: Manifest) -> Iterator[Content]:
    method = step["method"]
    if summary := _EXTERNAL_SUMMARY if method == EXTERNAL_METHOD else get_step_class(method).get_summary(step):
        yield t"<b>{summary.title}</b> (<code>{method}</code>). {summary.description}"
    else:
        yield t"<b>{method}</b>."
    if (claim := step.get("guarantee", "none")) != "none" and manifest.publishable:
        yield t" For this step alone, not for the whole release: {claim}."
    hidden_keys = (*_METADATA_KEYS, *(BUDGET_KEYS if manifest.guarantee and step is manifest.steps[-1] else ()))
    texts = {key: _format_setting(value) for key, value in step.items() if key not in hidden_keys}
    settings = [
        f"{key} = {text if len(text) <= _MAX_SETTING_LENGTH else f'(see {MANIFEST})'}"
        for key, text in texts.items()
        if text
    ]
    if step.get("parameters") == "confidential":
        yield " Its settings are confidential."
    if settings:
        yield t'<br><span class="settings">Public settings: {"; ".join(settings)}</span>'


def _format_setting(value: object) -> str:
    """Return a JSON value as compact text, which is empty if the value is."""
    if isinstance(value, dict):
        entries = [f"{key}: {text}" for key, item in value.items() if (text := _format_setting(item))]
        return f"({', '.join(entries)})" if entries else ""
    if isinstance(value, list):
        return f"[{', '.join(map(_format_setting, value))}]" if value else ""
    if isinstance(value, bool):
        return str(value).lower()
    return "" if value is None else str(value)


def _describe_item(item: str) -> str:
    """Return an entry of the manifest's `unprotected` in words."""
    prefix = next((prefix for prefix in _TEXT_OF_PREFIX if item.startswith(prefix)), "")
    subject = item.removeprefix(prefix)
    return _TEXT_OF_PREFIX.get(prefix, "") + ("its list of areas" if subject == _AREA_LIST else subject)


def _describe_table(name: str, table: TableSection, labels: Labels) -> list[str]:
    counts = labels.describe_counts(table.unit, table.query, table.where)
    levels = ", ".join(map(labels.get_level_title, table.levels)) if table.levels else "all"
    return [f"{table.title} ({name})" if table.title else name, counts, levels]


def _list_properties(manifest: Manifest) -> Iterator[str]:
    properties = manifest.table_properties
    yield "Counts add up across levels and tables." if properties["additive"] else "Counts need not add up."
    if not properties["non_negative"]:
        yield "A count can be negative."
    if not properties["consistent"]:
        yield "A cell that is in two tables can have two values."
    if properties["multiple_of"] > 1:
        yield f"Every count is a multiple of {properties['multiple_of']}."
    if properties["threshold"]:
        yield f"A cell is blank if its published count would be below {properties['threshold']}."
    if nulls := _TEXT_OF_NULLS.get(properties["nulls"]):
        yield nulls
    if threshold := properties.get("merged_threshold"):
        yield f"Areas and categories are merged so that every count above 0 is at least {threshold}."
    if manifest.steps[-1].get("ranges"):
        yield (
            "The files in ranges/ give a lower and an upper bound for each original area and category. The true count "
            "is always within them. They show more than the merged counts, such as that most of an area is in one "
            f"category, but no upper bound is from 1 to below {threshold}."
        )
    if "adaptive" in manifest.steps[-1]:
        yield (
            "The tables in adaptive detail have their own rules: each count has a margin of error, and with the "
            "unpooled estimator it can be negative or blank, and need not add up."
        )
    if any(step.get("weighted") for step in manifest.steps):
        yield "Counts are sums of survey weights."
    if properties["sums"]:
        yield "Tables have sums beside their counts."


def _list_other_files(manifest: Manifest, sections: PublicSections) -> Iterator[str]:
    if sections.output.microdata:
        yield "The release has microdata: one row for each protected person."
    if sections.output.public_use:
        yield f"The release has a public-use file of records, with the columns {', '.join(sections.output.public_use)}."
    if manifest.steps[-1].get("publish_measurements"):
        yield "The release has the noisy measurements, which cost no further budget."
