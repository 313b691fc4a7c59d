"""The layouts of tau-Argus hierarchies and perturbation tables."""

import polars as pl
import pytest

import pipeline
from pipeline.config.hrc import read_hrc
from tests.readers.helpers import load_hierarchy, read_records, write_text


@pytest.mark.parametrize("lead", ["@", "@ ", ".", "#", "--", "*", "+", "\t", "  "])
def test_lead_string_is_that_of_the_first_child(tmp_path, lead):
    path = write_text(tmp_path, f"A\r\n{lead}1\r\n{lead * 2}11\r\n{lead * 2}12\r\n{lead}2\r\nB\r\n\x1a", "x.hrc")
    assert read_hrc(path) == [("A", "1", "11"), ("A", "1", "12"), ("A", "2", "2"), ("B", "B", "B")]


@pytest.mark.parametrize(
    ("text", "lead_string", "expected"),
    [
        ("A\n@.A1\n", None, [("A", ".A1")]),
        ("1\n2\n-9\n", None, [("1",), ("2",), ("-9",)]),
        ("10\n 1\n 2\n", None, [("10",), ("1",), ("2",)]),
        ("10\n 1\n 2\n", " ", [("10", "1"), ("10", "2")]),
        ("1\n.a\n", "@", [("1",), (".a",)]),
        ("A\nxxA1\n", "xx", [("A", "A1")]),
        ("1\n@  2\n2\n@  1\n", None, [("1", "2"), ("2", "1")]),
    ],
)
def test_codes_that_resemble_a_lead_string_or_padding(tmp_path, text, lead_string, expected):
    assert read_hrc(write_text(tmp_path, text, "x.hrc"), lead_string=lead_string) == expected


@pytest.mark.parametrize("text", ["A\n@ 1\nB\n@1\n", "1\n@a\n 1\n@b\n"])
def test_codes_that_differ_only_in_padding_are_duplicates(tmp_path, text):
    with pytest.raises(pipeline.InputError, match=r"'1' is on line \d too"):
        read_hrc(write_text(tmp_path, text, "x.hrc"))


def test_hierarchy_of_areas_with_local_codes(tmp_path):
    path = write_text(tmp_path, "1\n@1\n@2\n2\n@1\n", "x.hrc")
    hierarchy = load_hierarchy(path, levels=["region", "area"], unique_within_parent=True)
    assert hierarchy.finest.codes.to_list() == ["1_1", "1_2", "2_1"]


@pytest.mark.parametrize(("code", "message"), [("A", "'A' is a group of trade_1"), ("C", "the hierarchy of trade")])
def test_record_requires_a_leaf_of_the_hierarchy(tmp_path, code, message):
    attributes = {"trade": {"hierarchy": write_text(tmp_path, "A\n@A1\n@A2\n", "x.hrc")}}
    with pytest.raises(pipeline.InputError, match=message):
        read_records(pl.DataFrame({"area": ["a"], "trade": [code]}), attributes=attributes)


ENTRIES = "0;0;1; 0;1\n1;0;2.50E-01;-1;0.25\n1;1;0.7499999; 0;0.9999999\n1;2;1.00E-07; 1;1.000\n"


@pytest.mark.parametrize(
    "text",
    [
        "i;j;p_ij;v;p_ij_ub\n" + ENTRIES,
        '"i";"j";"p";"diff";"kum_p_o"\n' + ENTRIES,
        "from;to;probability;noise;upper\n" + ENTRIES,
        "i;j;p;v;upper\n" + ENTRIES.replace(".", ","),
        "i,j,p,kum_p_u,kum_p_o,diff\n0,0,1,0,1,0\n1,0,.25,0,.25,-1\n1,1,.7499999,.25,.9999999,0\n1,2,1e-7,.9999999,1,1\n",
    ],
)
def test_perturbation_table_layouts(tmp_path, text):
    table = pipeline.read_ptable(write_text(tmp_path, text, "ptable.txt")).to_frame()
    assert table.select("i", "j", "p_int_ub").rows() == [(0, 0, 1), (1, 0, 0.25), (1, 1, 0.9999999), (1, 2, 1)]


def test_perturbation_table_requires_a_header(tmp_path):
    with pytest.raises(pipeline.InputError, match="no header"):
        pipeline.read_ptable(write_text(tmp_path, ENTRIES, "ptable.txt"))
