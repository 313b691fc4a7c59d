"""The pages of an accuracy report: names and labels as text, maps, and the limits on size."""

import base64
import hashlib
import json
import re

import numpy as np
import polars as pl
import pytest

import pipeline
from pipeline.metrics.rows import build_rows
from pipeline.reports import page
from pipeline.reports.accuracy.map_geometry import create_map_geometry
from pipeline.reports.result_files import encode_metrics_csv
from pipeline.tabular.boundaries import Boundaries
from pipeline.tabular.csv_writer import encode_csv
from tests.reports import county
from tests.reports.county import HOSTILE_NAME, Elements


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    directory = tmp_path_factory.mktemp("county")
    config = county.create_config(
        directory, boundaries={"town": county.write_squares(directory / "towns.json", [1, 2])}
    )
    return pipeline.score(config, county.convert_to_rows(county.PUBLISHED_COUNTS), directory / "out")


def test_pages_refer_to_no_other_resource_and_have_only_their_own_script(report):
    for name, script_count in {"report.html": 0, "areas.html": 2}.items():
        tags = Elements(report.page.with_name(name).read_text()).tags
        assert [value for _, attributes in tags for key, value in attributes.items() if re.search("src|href", key)] == [
            "data:,"
        ]
        assert [tag for tag, _ in tags].count("script") == script_count


def test_the_report_has_names_labels_a_map_and_pyramids(report):
    texts = Elements(report.page.read_text()).texts
    true, published = (counts[3:].sum() for counts in (county.TRUE_COUNTS, county.PUBLISHED_COUNTS))
    assert ("th", HOSTILE_NAME) in texts
    assert ("title", f"{HOSTILE_NAME}: {100 * (published - true) / true:+#.3g}%") in texts
    assert ("figcaption", "Error in “Sex by age”, by town") in texts
    assert ("text", "Sex: Female") in texts
    assert not [text for _, text in texts if "sex_age" in text or "sex = " in text]


def test_the_list_of_areas_has_names_and_a_script_that_its_policy_allows(report):
    html = report.page.with_name("areas.html").read_text()
    data, script = (text for tag, text in Elements(html).texts if tag == "script")
    assert f"'sha256-{base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()}'" in html
    towns, blocks = (level["rows"] for level in json.loads(data))
    assert {row[0]: row[1] for row in towns} == county.TOWNS
    block = next(row for row in blocks if row[0] == county.BLOCKS[5])
    assert [block[2], *block[4:6]] == [HOSTILE_NAME, county.TRUE_COUNTS[5].sum(), county.PUBLISHED_COUNTS[5].sum()]


def test_long_tables_are_cut_and_short_ones_are_not(monkeypatch):
    monkeypatch.setattr(page, "MAX_TABLE_BYTES", 20_000)
    long, short = (
        page.PageTable("t", ["a", "b"], [["<é>", text]] * count) for text, count in (("1", 3000), ("kept", 5))
    )
    sections = [page.PageSection("Long", "", [long, long]), page.PageSection("Short", "", [short])]
    html, empty = (page.render_page("", {}, [], items, "all.csv") for items in (sections, []))
    assert 15_000 < len(html.encode()) - len(empty.encode()) <= 20_000
    assert html.count("kept") == 5
    assert f"A further {6000 - html.count('<td>1</td>'):,} rows" in html


def test_a_large_csv_file_keeps_the_coarsest_metrics():
    keys = [{"category": "=c", "size_class": "0"}, {"category": "=c"}, {}]
    rows = pl.concat(build_rows({"mae": range(50)}, table="t", **key) for key in keys)
    complete = b"".join(encode_metrics_csv(rows))
    assert complete.count(b"'=c") == 100
    kept = pl.read_csv(b"".join(encode_metrics_csv(rows, len(complete) - 1)))
    assert kept.select("category", "size_class").unique(maintain_order=True).rows() == [("all", "all"), ("'=c", "all")]


def test_areas_that_are_too_many_to_outline_are_drawn_as_squares():
    corners = np.indices((100, 100)).reshape(2, -1).T * 1000.0
    vertices = (corners[:, None] + [[0, 0], [1000, 0], [0, 1000]]).reshape(-1, 2)
    boundaries = Boundaries(vertices, np.arange(0, len(vertices) + 1, 3), np.arange(len(corners)))
    outlines, squares = (create_map_geometry(boundaries, np.zeros(10_001, int), size) for size in (10**6, 10**4))
    assert (outlines.paths[0], outlines.shape_of_area[-1]) == ("M0 1600l0 0 16 0-16-16", -1)
    assert squares.paths.str.len_bytes().sum() <= 10**4
    assert set(np.bincount(squares.shape_of_area[:-1])) == {25}


def test_projected_boundaries_keep_their_aspect_ratio_and_degrees_are_scaled_by_latitude():
    corners = np.array([[0, 0], [2, 0], [2, 1], [0, 1]])
    sizes = []
    for vertices in (corners * 1000.0 + [300_000, 4_600_000], corners + np.array([-1, 59.5])):
        geometry = create_map_geometry(Boundaries(vertices, np.array([0, 4]), np.array([1])), np.zeros(2, int), 10**4)
        assert geometry.shape_of_area.tolist() == [-1, 0]
        sizes.append(geometry.width / geometry.height)
    assert sizes == pytest.approx([2, 1], abs=0.001)


def test_the_csv_file_equals_that_of_the_general_writer():
    texts = ["a,b", 'a "b"', "a\nb", "a\rb", "", " =1", "-1", "é"]
    rows = build_rows({"mae": [1e-7, 1e21, 0.1, 3, -2.5, 1 / 3, 7e-6, 0]}, table="t", category=texts)
    expected = b"".join(encode_csv([rows]))
    assert b"".join(encode_metrics_csv(rows, len(expected))) == expected
    assert b"".join(encode_metrics_csv(rows, len(expected) - 1)) == expected.splitlines(keepends=True)[0]
