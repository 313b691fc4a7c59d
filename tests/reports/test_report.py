"""`report`, from a release directory to its CSV and HTML files."""

import csv
import re
import shutil
from html.parser import HTMLParser

import polars as pl
import pytest

import pipeline
from tests.samples import FAST_PRESETS, get_metrics_by_name, increment_count, init_runnable_preset


class ParsedPage(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if re.search("src|href", name) and value != "data:,"]

    def handle_data(self, data):
        self.text += data + "\n"


def compute_reference_mae(town, release, block_cell_count=6 * 12):
    published = release.table("full").filter(level="block").rename({"geocode": "geoid"})
    joined = town.persons.join(published, on=["geoid", "home", "age", "sex"], how="full").fill_null(0)
    return (joined["n"] - joined["count"]).abs().sum() / block_cell_count


def test_the_command_scores_every_level_and_writes_only_confidential_files(town, cli):
    release = town.run()
    exit_status, output = cli("report", town.output_directory)
    assert exit_status == 0
    assert "off by" in output
    rows = pl.read_csv(town.output_directory / "confidential/accuracy.csv")
    assert rows.columns == ["level", "table", "category", "size_class", "metric", "value"]
    assert not rows.drop("value").is_duplicated().any()
    assert get_metrics_by_name(rows, "block", "full")["mae"] == pytest.approx(compute_reference_mae(town, release))
    assert get_metrics_by_name(rows, "state", "total")["mae"] == 0
    assert get_metrics_by_name(rows, "place", "adults")["cells"] == 2 * 4
    assert get_metrics_by_name(rows, "place", "adults", "sex = Total, adult = yes")["cells"] == 2
    page = ParsedPage(town.output_directory / "confidential/report.html")
    assert "svg" in page.tags
    assert "script" not in page.tags
    assert not page.links
    assert "Confidential" in page.text
    assert pipeline.verify(town.output_directory)


@pytest.mark.parametrize("preset", FAST_PRESETS)
def test_every_preset_can_be_reported_on(preset, tmp_path):
    release = pipeline.run(init_runnable_preset(tmp_path, preset), tmp_path / "out", seed=1)
    report = pipeline.report(tmp_path / "out")
    overall = report.rows.filter(category="all", size_class="all")
    null_count = sum(release.table(name)["count"].null_count() for name in release.table_names)
    assert set(overall.filter(metric="cells")["table"]) == set(release.table_names)
    assert (
        (overall.filter(metric="suppressed")["value"].sum() > 0)
        == (null_count > 0)
        == ("suppressed" in report.summary[0])
    )
    assert (overall.filter(metric="mae")["value"].sum() > 0) == (preset != "suppress")


def test_weighted_counts_are_scored_against_weighted_true_counts(town):
    config = town.load_config() | {
        "invariants": {},
        "protect": [{"method": "cellkey", "max_noise": 1, "variance": "0.5"}],
    }
    config["data"]["weight"] = "w"
    persons = town.persons.with_columns(w=pl.lit(10))
    pipeline.run(config, town.output_directory, data=persons, seed=1)
    metrics = get_metrics_by_name(pipeline.report(town.output_directory, data=persons).rows, "nation", "total")
    assert metrics["mean_true"] == 10 * town.persons["n"].sum()
    assert metrics["mae"] in (0, 10)


def test_only_the_report_section_of_an_edited_or_removed_config_has_an_effect(town):
    town.run()
    before = pipeline.report(town.output_directory).rows
    town.replace_text("config.toml", 'total = "total"', 'other = "sex"')
    town.replace_text("config.toml", "persons.csv", "next-year.csv")
    town.append_text("config.toml", "[report]\nthreshold = 50\n")
    after = pipeline.report(town.output_directory).rows
    assert get_metrics_by_name(after, "block")["threshold_areas"] == 2
    assert after.filter(~pl.col("metric").str.starts_with("threshold")).equals(before)
    town.config.unlink()
    assert pipeline.report(town.output_directory).rows.equals(before)


def test_different_records_are_rejected_and_reordered_records_are_accepted(town, cli):
    town.run()
    town.persons.reverse().write_csv(town.directory / "persons.csv")
    assert cli("report", town.output_directory)[0] == 0
    town.persons.with_columns(pl.col("sex").reverse()).write_csv(town.directory / "persons.csv")
    exit_status, output = cli("report", town.output_directory)
    assert (exit_status, "its records are not those" in output) == (2, True)


def test_moved_input_and_a_second_estimate_need_the_config(town, cli, tmp_path):
    town.run()
    reestimated = pipeline.estimate(town.output_directory, tmp_path / "reestimated", estimator="das2020")
    assert "--config" in cli("report", tmp_path / "reestimated")[1]
    (new_directory := tmp_path / "moved").mkdir()
    for name in ("config.toml", "persons.csv", "areas.csv"):
        shutil.move(town.directory / name, new_directory)
    assert cli("report", town.output_directory)[0] == 2
    assert cli("report", town.output_directory, "--config", new_directory / "config.toml")[0] == 0
    rows = pipeline.report(tmp_path / "reestimated", config=new_directory / "config.toml").rows
    assert get_metrics_by_name(rows, "block", "full")["mae"] == pytest.approx(compute_reference_mae(town, reestimated))


def test_nothing_is_written_into_a_public_directory_and_a_corrupt_one_is_not_scored(town, cli):
    public_directory = town.run().public
    assert cli("report", public_directory)[0] == 2
    increment_count(0)(pl.read_parquet(public_directory / "tables/full.parquet")).write_parquet(
        public_directory / "tables/full.parquet"
    )
    assert cli("report", town.output_directory)[0] == 1
    assert not list(town.output_directory.rglob("report.html"))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ('groups = "sexx"', "Did you mean 'sex'"),
        ('within = "town"', "there is no level 'town'"),
        ("fund = { amount = 0 }", "must be above 0"),
        ('districts = "ward"', "there is no column 'ward'"),
        ('districts = "plan.csv"', "line 3, column district: block '01101' is in another district"),
        ('districts = "disjoint.csv"', "puts no area of the geography in a district"),
        ('districts = "inconsistent.csv"', "line 3, column district: '01' looks like another spelling"),
        ("treshold = 5", "Did you mean 'threshold'"),
    ],
)
def test_errors_name_the_invalid_report_key(town, cli, keys, message):
    town.run()
    town.append_text("config.toml", f"[report]\n{keys}\n")
    town.append_text("plan.csv", "geoid,district\n01101,1\n01101,2\n")
    town.append_text("inconsistent.csv", "geoid,district\n01101,1\n01102,01\n")
    town.append_text("disjoint.csv", "geoid,district\n99999,1\n")
    exit_status, output = cli("report", town.output_directory)
    assert exit_status == 2
    assert message in output


def test_districts_come_from_a_block_assignment_file(town):
    town.append_text("config.toml", '[report]\ndistricts = "plan.txt"\n')
    town.append_text("plan.txt", "BLOCKID|DISTRICT\n01101|A\n01201|A\n02101|B\n01102|ZZZ\n09999|C\n")
    totals = dict(town.run().table("total").filter(level="block").select("geocode", "count").rows())
    district_populations = totals["01101"] + totals["01201"], totals["02101"]
    metrics = get_metrics_by_name(pipeline.report(town.output_directory).rows, "district")
    assert metrics["districts"] == 2
    assert metrics["deviation_published"] == pytest.approx(
        200 * abs(district_populations[0] - district_populations[1]) / sum(district_populations)
    )


def test_user_text_is_escaped_in_html_and_csv(tmp_path):
    special_texts = ["<script>alert(1)</script>", "=1+1"]
    areas = pl.DataFrame({"=top": ["a"] * 40, "@low": [f"b{index}" for index in range(40)]})
    persons = areas.join(pl.DataFrame({"=category<script>": special_texts}), how="cross")
    config = {
        "geography": {"levels": areas.columns},
        "attributes": {"=category<script>": {"values": special_texts}},
        "tables": {"=1+1&amp;": "=category<script>"},
        "protect": [{"method": "topdown", "rho": 1}],
    }
    pipeline.run(config, tmp_path / "out", data=persons, geography=areas, seed=1)
    study = {
        "replicates": 1,
        "scenario": [{"name": name, "config": config, "sweep": {"rho": [1, 2]}} for name in special_texts],
    }
    for result in (
        pipeline.report(tmp_path / "out", data=persons, geography=areas),
        pipeline.compare(study, tmp_path / "study", data=persons, geography=areas),
    ):
        page = ParsedPage(result.page)
        assert "script" not in page.tags
        assert all(text in page.text for text in (*special_texts, "=1+1&amp;"))
        with result.csv.open(newline="") as file:
            texts = {cell for row in csv.reader(file) for cell in row[:-1]}
        assert "'=1+1&amp;" in texts
        assert not [text for text in texts if text[0] in "=+-@"]


def test_an_empty_dataset_has_a_report(town):
    config, empty_records = (
        town.load_config() | {"invariants": {}, "report": {"districts": "county"}},
        town.persons.clear(),
    )
    pipeline.run(config, town.output_directory, data=empty_records, seed=1)
    assert (
        get_metrics_by_name(pipeline.report(town.output_directory, data=empty_records).rows, "block", "total")[
            "mean_true"
        ]
        == 0
    )
