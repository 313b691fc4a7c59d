"""The sections of a report on sums of amounts and on analyses of the records."""

from pipeline.model.labels import Labels
from pipeline.reports.page import MetricIndex, PageSection, build_table

SUM_COLUMNS = {
    "sum_me": "ME of a sum",
    "sum_mae": "MAE of a sum",
    "mean_mae": "MAE of a mean",
    "clamping_bias": "Clamping bias",
    "clamping_bias_percent": "Clamping bias, % of the true sum",
}
OVERLAP_COLUMNS = {"overlap_mean": "Means", "overlap_correlation": "Correlations", "overlap_coefficient": "Regression"}
SUM_TEXT = "Errors in the amount that the tables aggregate."
OVERLAP_TEXT = (
    "Estimates from the protected records, compared with those from the confidential records. The overlap of "
    "the two 95% intervals is 1 if they are identical, and 0 or less if they are disjoint."
)
_ANALYSIS_COLUMNS = {
    f"analysis_{source}{suffix}": f"{source_heading}{bound_heading}"
    for source, source_heading in (("true", "Confidential"), ("protected", "Protected"))
    for suffix, bound_heading in (("", ""), ("_low", ", lower"), ("_high", ", upper"))
} | {"interval_overlap": "Overlap"}


def build_record_sections(index: MetricIndex, labels: Labels) -> list[PageSection]:
    """Return the section on sums and means, and the section on analyses."""
    rows = [
        ([labels.get_table_title(key.table), labels.get_level_title(key.level)], metrics)
        for key, metrics in index.find_rows("sum_mae")
    ]
    sum_tables, analysis_tables = build_table("By table and level", ["Table", "Level"], SUM_COLUMNS, rows), []
    analyses = index.find_rows("analysis_true")
    for overlap_metric, caption in OVERLAP_COLUMNS.items():
        rows = [
            ([_describe_variables(key.category, labels)], metrics)
            for key, metrics in analyses
            if overlap_metric.endswith(key.size_class)
        ]
        analysis_tables += build_table(caption, ["Variable"], _ANALYSIS_COLUMNS, rows)
    sum_section = PageSection("Sums and means", SUM_TEXT, sum_tables)
    return [sum_section, PageSection("Analyses of the records", OVERLAP_TEXT, analysis_tables, is_collapsed=True)]


def _describe_variables(name: str, labels: Labels) -> str:
    """Return a name such as "sex = f with income" with titles and labels."""
    terms = (variable.partition(" = ") for variable in name.split(" with "))
    return " with ".join(labels.describe_filter({axis: [code]}) if code else axis for axis, _, code in terms)
