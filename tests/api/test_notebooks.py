"""Frames of other libraries, the display of results, and the tutorial notebook."""

import ast
import json
import re
import shutil
from html import escape
from pathlib import Path

import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import pipeline
from pipeline.release.inputs import ReleaseInputs
from pipeline.tabular.frames import convert_frame
from tests.formats.test_census_files import create_legacy_files

NOTEBOOK = Path(__file__).parents[2] / "docs/tutorial.ipynb"
MARKUP = "<script>x</script>"


def read_pandas(town, name, **options):
    return pd.read_csv(town.directory / name, **options)


def describe_input(town, data=None, geography=None):
    inputs = ReleaseInputs.from_config(town.config, geography)
    records = inputs.read_dataset(data).persons
    return inputs.design.hierarchy.to_frame().rows(), records.compute_checksum(["persons"])


CONVERSIONS = {
    "text": lambda frame: frame,
    "objects": lambda frame: frame.astype(object),
    "categoricals": lambda frame: frame.astype("category"),
    "arrow dtypes": lambda frame: frame.convert_dtypes(dtype_backend="pyarrow"),
    "index": lambda frame: frame.set_index("geoid"),
    "index that is a column": lambda frame: frame.set_index("geoid", drop=False),
    "two index levels": lambda frame: frame.set_index(list(frame.columns[:2])),
    "reversed rows": lambda frame: frame[::-1],
    "unused column of lists": lambda frame: frame.assign(extra=[[1]] * len(frame)),
    "arrow": pa.Table.from_pandas,
    "arrow dictionaries": lambda frame: pa.Table.from_pandas(frame.astype("category")),
    "arrow chunks": lambda frame: pa.concat_tables(map(pa.Table.from_pandas, (frame[:2], frame[2:]))),
}


@pytest.mark.parametrize("name", CONVERSIONS)
def test_frame_gives_the_result_of_the_file(town, name):
    data, areas = (CONVERSIONS[name](read_pandas(town, file, dtype=str)) for file in ("persons.csv", "areas.csv"))
    assert describe_input(town, data, areas) == describe_input(town)


@pytest.mark.parametrize("dtype", ["int64", "Int64", "float64", "category"])
def test_codes_that_pandas_read_as_numbers_are_restored(town, dtype):
    data = read_pandas(town, "persons.csv").astype(dict.fromkeys(["geoid", "age", "n"], dtype))
    assert describe_input(town, data) == describe_input(town)


def test_missing_values_become_null():
    frame = pd.DataFrame(
        {
            "integers": [7, None],
            "floats": [0.5, None],
            "nullable": pd.array([2**60 + 1, None], "Int64"),
            "objects": pd.Series(["07", pd.NA], dtype=object),
            "categories": pd.Categorical(["07", None], categories=["unused", "07"]),
            "empty": [None, None],
            3: pd.array([True, None]),
        }
    )
    first, second = convert_frame(frame, "").cast(pl.String).rows()
    assert (first, second) == (("7", "0.5", str(2**60 + 1), "07", "07", None, "true"), (None,) * 7)


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda frame: frame.assign(sex=frame["sex"].mask(frame.index == 2)), "row 3, column sex: the cell is empty"),
        (lambda frame: frame.assign(n=frame["n"].mask(frame.index == 2)), "row 3, column n: .*empty"),
        (lambda frame: frame.assign(sex=[[1]] * len(frame)), "column sex: holds Object"),
        (lambda frame: frame.set_index("geoid").rename_axis(None), "there is no column 'geoid'"),
        (lambda frame: pd.concat([frame, frame["sex"]], axis=1), "two columns are called 'sex'"),
        (lambda frame: pd.concat({"a": frame}, axis=1), "has 2 levels of column names"),
        (lambda frame: pa.table([[1], [2]], names=["n", "n"]), "two columns have one name"),
        (lambda frame: pa.Table.from_pandas(frame).to_reader(), "not RecordBatchReader"),
        (lambda frame: frame["n"], "not Series"),
        (lambda frame: frame[:0], "has no records"),
    ],
)
def test_invalid_frame_is_refused(town, transform, message):
    with pytest.raises(pipeline.InputError, match=f"the data frame.*{message}"):
        describe_input(town, transform(read_pandas(town, "persons.csv")))


def test_results_display_escaped_text_and_their_status(town):
    config = town.load_config() | {"protect": [{"method": "noise", "rho": 1}], "invariants": {}}
    config["tables"] = {"total": {"query": "total", "title": MARKUP}}
    plan, preflight = pipeline.plan(config), pipeline.check(config | {MARKUP: 1}, town.output_directory)
    release = pipeline.run(config, town.output_directory, seed=1, workers=1)
    runs = [("z", "a", 1.0), ("z", "a", 2.0), ("b", "a", 5.0), ("z", MARKUP, 4.0)]
    rows = pl.DataFrame(runs, ["table", "scenario", "value"], orient="row")
    rows = rows.with_columns(
        level=pl.lit("block"), metric=pl.lit("mae"), category=pl.lit("all"), size_class=pl.lit("all")
    )
    study = pipeline.Report(Path("study.html"), Path("results.csv"), rows, (MARKUP,))
    for result in (plan, preflight, release, study):
        html = result._repr_html_()
        assert escape(MARKUP) in html
        assert MARKUP not in html
        assert ("Confidential" in html) is (result is preflight or result is study)
    assert "NO: made with a seed" in release._repr_html_()
    assert "rho" not in release._repr_html_()
    assert re.findall(r">(\d\.\d+)<", study._repr_html_()) == ["1.500", "4.000", "5.000"]


def run_cell(source, namespace):
    """Run a cell as a kernel would, and return the HTML of its last expression."""
    *statements, last = ast.parse(source).body
    is_expression = isinstance(last, ast.Expr)
    exec(compile(ast.Module(statements if is_expression else [*statements, last]), NOTEBOOK, "exec"), namespace)
    return eval(compile(ast.Expression(last.value), NOTEBOOK, "eval"), namespace)._repr_html_() if is_expression else ""


def test_tutorial_notebook_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("download").mkdir()
    files = create_legacy_files(2010)
    files["algeo2010.pl"] += f"{'PLST  AL040':<27}{'01':<199}Añaland\r\n".encode("latin-1")
    for name, content in files.items():
        Path("download", name).write_bytes(content)
    monkeypatch.setenv("DOWNLOAD_URL", Path(shutil.make_archive("al2010.pl", "zip", "download")).absolute().as_uri())
    cells = [cell for cell in json.loads(NOTEBOOK.read_bytes())["cells"] if cell["cell_type"] == "code"]
    assert not any(cell["outputs"] or cell["execution_count"] for cell in cells)
    namespace = {}
    outputs = [run_cell("".join(cell["source"]), namespace) for cell in cells]
    assert "Añaland" in namespace["release"].certificate.read_text(encoding="utf-8")
    assert namespace["release"].table("total")["count"][0] == 46
    assert sum("Confidential" in html and "Mean absolute error" in html for html in outputs) == 2
    assert "shape: (6, 8)" in outputs[-1]  # three scenarios, twice
