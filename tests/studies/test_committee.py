"""The committee page, the decision behind it, and solving for a budget."""

import re
import shutil
from fractions import Fraction
from html.parser import HTMLParser
from itertools import combinations
from pathlib import Path

import polars as pl
import pytest

import pipeline
from pipeline.studies import solving
from pipeline.studies.decision import compare_options
from pipeline.studies.estimates import compute_estimates
from pipeline.studies.frontier_chart import Point, lay_out_chart
from pipeline.studies.options import BOUND, FINE_ERROR, FUND, RISK, Option
from pipeline.studies.settings import StudySettings
from tests.metrics.advantage.cases import create_inputs
from tests.samples import get_metrics_by_name

HOSTILE_NAME = '<img src="x">&amp;'
TARGET = {"table": "total", "level": "block", "max": "0.8"}
NOISE = [{"method": "noise", "rho": 1}]


class PageParser(HTMLParser):
    """Collects the tags of a page, and the cells of each table row."""

    def __init__(self, html):
        super().__init__()
        self.tags, self.rows, self._is_in_cell = set(), [], False
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self._is_in_cell = tag in ("td", "th")
        self.rows += [[]] if tag == "tr" else []

    def handle_data(self, data):
        if self._is_in_cell:
            self.rows[-1].append(data)
            self._is_in_cell = False


def run_study(directory, scenarios, **settings):
    config, frames = create_inputs(40)
    study = {"replicates": 2, "sample": 0, "scenario": [item | {"config": config} for item in scenarios]} | settings
    return pipeline.compare(study, directory, seed=1, workers=1, **frames)


@pytest.fixture(scope="module")
def solved(tmp_path_factory):
    """Return a function that runs one study with further settings, from the same stored runs."""
    directory = tmp_path_factory.mktemp("study")
    scenarios = [
        {"name": "Noise", "protect": NOISE, "solve": {"rho": [4, 16]}},
        {"name": "Loud", "protect": NOISE},
        {"name": HOSTILE_NAME, "protect": []},
    ]
    settings = {"target": [TARGET], "fund": {"amount": 10**6, "levels": ["block"]}, "groups": "origin"}
    return lambda **overrides: run_study(directory, scenarios, districts="county", **settings | overrides)


def test_solve_finds_the_smallest_sufficient_budget(solved, tmp_path):
    rows = solved().rows
    budget = re.fullmatch(r"Noise rho=(.*) \(solved\)", name := rows["scenario"][0])[1]
    budgets = solving.list_budgets(Fraction(4), Fraction(16))
    smaller = {"name": "a", "protect": NOISE, "set": {"rho": budgets[budgets.index(budget) - 1]}}
    keys = {"metric": "mae", "table": "total", "level": "block", "size_class": "all"}
    other_rows = run_study(tmp_path, [smaller], inference_sample=0).rows
    assert rows.filter(scenario=name, **keys)["value"].max() <= 0.8 < other_rows.filter(**keys)["value"].max()


def test_a_finished_search_is_not_repeated(solved, monkeypatch):
    expected = solved().rows
    monkeypatch.setattr(solving, "simulate_release", None)
    assert solved().rows.equals(expected)


def test_the_page_states_the_figures_of_the_results_and_escapes_names(solved):
    report = solved()
    html, name = report.page.read_text(), report.rows["scenario"][0]
    page = PageParser(html[: html.index("<h2>Summary")])
    assert report.summary[0] == f"Recommended: {name}."
    assert pl.read_parquet(report.page.with_name("results.parquet")).equals(report.rows)
    assert not {"img", "script"} & PageParser(html).tags
    assert "url(" not in html[: html.index("<h2>Summary")]
    header, loud, recommended, unprotected = page.rows[:4]
    assert [loud[0], recommended[0], unprotected[0]] == ["A. Loud", f"B. {name}", f"C. {HOSTILE_NAME}"]
    assert "(1) mean absolute error in “total” by block at most 0.8." in html
    worst = report.rows.filter(scenario="Loud", metric="mae", table="total", level="block", size_class="all")["value"]
    assert loud[-1] == f"Fails (1) at {worst.max():.2f}."
    cells, own = dict(zip(header, recommended, strict=True)), report.rows.filter(scenario=name, size_class="all")
    assert cells["Funds misallocated"] == f"{own.filter(metric='fund_misallocated')['value'].mean():,.0f}"
    assert cells["Risk (95% interval)"].startswith(f"{own.filter(metric='inference_advantage')['value'].mean():.0f}%")
    errors = own.filter(metric="mae", level="block", category="all").group_by("table").agg(pl.col("value").mean())
    cell_counts = {"total": 1, "origin": 8, "full": 16}
    expected = sum(100 * mae * cell_counts[table] / 8 for table, mae in errors.rows()) / 3  # 8 persons per block
    assert cells["Error by block"] == f"{expected:.1f}"
    assert dict(zip(header, unprotected, strict=True))["Guaranteed limit on risk"] == "none"


def test_the_later_charts_use_the_letters_of_the_committee_page(solved):
    html = solved().page.read_text()
    assert "A. Loud:" in html[html.index("Risk by scenario") :]


def test_requirements_that_conflict_select_nothing(solved):
    assert solved(max_risk=5).summary[0] == "No option meets all requirements."


def test_a_target_that_no_budget_meets_is_reported_at_the_highest_budget(tmp_path):
    name = "One scenario, whose long name leaves little room in a chart"
    scenario = {"name": name, "protect": NOISE, "solve": {"rho": ["0.01", "0.011"]}}
    report = run_study(tmp_path, [scenario], target=[TARGET], replicates=1)
    assert (report.rows["scenario"][0], report.summary[0]) == (
        f"{name} rho=0.011 (solved)",
        "No option meets all requirements.",
    )


def test_impacts_match_a_direct_calculation(tmp_path):
    rounding = [{"method": "nearest_round", "base": 5}]
    rows = run_study(tmp_path, [{"name": "a", "protect": rounding}], replicates=1, fund=3200, inference_sample=0).rows
    persons, rounded = create_inputs(40)[1]["data"], (pl.col("len") + 2) // 5 * 5
    totals = persons.group_by("geoid").agg(pl.len().cast(int)).with_columns(shown=rounded).sort("len", "geoid")
    net_error = get_metrics_by_name(rows, "block", size_class="smallest quarter")["net_error_percent"]
    assert net_error == pytest.approx(100 * (totals["shown"][:10].sum() / totals["len"][:10].sum() - 1))
    group = persons.filter(origin="b").group_by("geoid").agg(pl.len().cast(int))
    missing = group.select((pl.col("len") - rounded).clip(0).sum() / pl.col("len").sum()).item()
    displaced = get_metrics_by_name(rows, "block", category="origin = b")["group_displaced_percent"]
    assert displaced == pytest.approx(100 * missing)
    losses = 3200 * (totals["len"] / totals["len"].sum() - totals["shown"] / totals["shown"].sum())
    assert rows.filter(metric="fund_top_loss")["value"].item() == pytest.approx(losses.max())


@pytest.mark.parametrize(
    ("scenario", "settings", "message"),
    [
        ({"solve": {"rho": [1, 2]}}, {}, "solve requires an accuracy target"),
        ({"solve": {"rho": [2, 1]}}, {"target": [TARGET]}, "the lowest and then the highest"),
        ({"solve": {"rho": [1, 2]}, "sweep": {"epsilon": [1]}}, {"target": [TARGET]}, "Remove epsilon"),
        ({"solve": {"rho": [1, 2]}, "protect": [{"method": "coarsen"}]}, {"target": [TARGET]}, "unknown key 'rho'"),
        ({}, {"target": [TARGET | {"level": "blocks"}]}, "Did you mean 'block'"),
        ({}, {"target": [TARGET | {"table": "totl"}]}, "Did you mean 'total'"),
        ({}, {"target": [TARGET | {"min": 1}]}, "either max or min"),
        ({}, {"target": [TARGET | {"metric": "rmsee"}], "replicates": 1}, "Did you mean 'rmse'"),
        ({}, {"max_risk": 10, "inference_sample": 5, "replicates": 1}, "because it requires 30 targets"),
        ({}, {"max_risk": 10, "inference_sample": 0}, "requires an inference_sample"),
    ],
)
def test_invalid_requirements_are_rejected(tmp_path, scenario, settings, message):
    with pytest.raises(pipeline.InputError, match=message):
        run_study(tmp_path, [{"name": "a"} | scenario], **settings)


def create_option(name, risk, error, *, fund=10, bound=None, value=None, violated=()):
    """Return an option whose `scenario` is its name. Each interval is the mean plus and minus 1."""
    means = {RISK: risk, FINE_ERROR: error, FUND: fund, BOUND: bound}
    measures = {key: (mean, mean - 1, mean + 1) for key, mean in means.items() if mean is not None}
    return Option(name, measures, [] if value is None else [value], violated)


def decide(options, **settings):
    return compare_options(
        options, StudySettings.from_mapping({"scenario": [{"name": "a", "config": "a"}], **settings})
    )


def test_an_option_is_dominated_only_if_it_has_no_merit():
    decision = decide(
        [
            create_option("best", 10, 5),
            create_option("worse", 20, 9),
            create_option("worst", 30, 12),
            create_option("close", 10.5, 5.5),
            create_option("cheap", 20, 9, fund=0),
            create_option("formal", 20, 9, bound=50),
            create_option("safe", 1, 40),
            create_option("breaks", 0, 39, violated=["total"]),
            create_option("unmeasured", None, 0),
        ]
    )
    dominators = {option.scenario: other.scenario for option, other in decision.dominators.items()}
    assert dominators == {"worse": "best", "worst": "best"}
    assert [option.scenario for option in decision.frontier] == ["breaks", "best"]
    assert decision.recommended is None


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"max_risk": 31}, "accurate"),
        ({"max_risk": "30.5"}, "middle"),
        ({"target": [TARGET | {"max": 2}]}, "middle"),
        ({"target": [TARGET | {"max": 1}]}, "accurate"),
        ({"target": [TARGET | {"max": 1}], "max_risk": 20}, None),
    ],
)
def test_the_requirements_select_the_option(settings, expected):
    options = [
        create_option("safe", 2, 30, value=3),
        create_option("middle", 10, 20, value=2),
        create_option("accurate", 30, 10, value=1),
        create_option("breaks", 1, 1, value=0, violated=["total"]),
    ]
    if "target" not in settings:
        options = [Option(item.scenario, item.measures, [], item.violated_invariants) for item in options]
    recommended = decide(options, **settings).recommended
    assert (recommended and recommended.scenario) == expected


def test_the_intervals_of_attacked_replicates_are_combined():
    keys = dict.fromkeys(("level", "table", "category", "size_class"), "all")
    metrics = {"metric": ["inference_advantage", "inference_advantage_low"] * 2, "value": [10.0, 7.0, 20.0, 16.0]}
    rows = pl.DataFrame({"scenario": "a", "replicate": [1, 1, 2, 2], **keys, **metrics})
    assert compute_estimates(rows)["a"]()["inference_advantage"] == pytest.approx((15, 12.5, 17.5))


def test_the_labels_of_coinciding_points_do_not_overlap():
    points = [Point(f"Option {index}", 5, (50, 49, 51), "dominated", False) for index in range(8)]
    placed = lay_out_chart(points, None, 720, 290).points
    assert all(a.label_x != b.label_x or round(abs(a.label_y - b.label_y), 1) >= 15 for a, b in combinations(placed, 2))


def test_a_study_of_run_format_1_is_repeated_from_its_seed_and_gains_the_committee_page(tmp_path):
    stored = shutil.copytree(Path(__file__).parents[1] / "compatibility/version_1", tmp_path / "stored")
    runs = stored / "study/confidential/runs"
    old_paths = set(runs.iterdir())
    old_rows = pl.concat(pl.read_parquet(path) for path in runs.glob("*-[12].parquet"))
    report = pipeline.compare(stored / "study.toml", stored / "study", workers=1)
    assert {pl.read_parquet_metadata(path)["format_version"] for path in set(runs.iterdir()) - old_paths} == {"2"}
    assert "net_error_percent" in set(report.rows["metric"]) - set(old_rows["metric"])
    assert len(errors := report.rows.filter(scenario="Rounding", metric="mae"))
    assert errors.join(old_rows, old_rows.columns, "anti").is_empty()
    assert "Who gains and who loses" in report.page.read_text()
