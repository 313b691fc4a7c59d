import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pipeline

LOWERED_BY_R = {"D5_V2_pstay0p5", "D3_V1_pstay0p9"}
SMALL_PTABLE = "i;j;p;v;p_int_ub\n0;0;1;0;1\n1;0;0.25;-1;0.25\n1;1;0.5;0;0.75\n1;2;2.5E-01;1;1\n"


def test_designed_tables_match_the_r_package_or_are_rejected(shared):
    directory, matched_names = shared / "golden/ptable", []
    for case in pl.read_csv(directory / "index.csv", infer_schema=False).iter_rows(named=True):
        monotone = [flag == "TRUE" for flag in case["mono"].split()]
        settings = {"max_noise": int(case["D"]), "variance": case["V"], "forbid_up_to": int(case["js"])}
        settings |= {"monotone": monotone if len(monotone) > 1 else monotone[0], "exact_variance": case["optim"] == "4"}
        settings |= {"stay": case["pstay"] or None}
        if case["outcome"] == "error" or case["name"] in LOWERED_BY_R:
            with pytest.raises(pipeline.InputError, match="cannot be reached" if case["pstay"] else "at least"):
                pipeline.design_ptable(**settings)
            continue
        actual, expected = (
            pipeline.design_ptable(**settings).to_frame(),
            pl.read_csv(directory / f"{case['name']}.native.csv"),
        )
        assert actual.to_numpy() == pytest.approx(expected.drop("type").to_numpy(), abs=1e-6), case["name"]
        matched_names.append(case["name"])
    assert len(matched_names) == 9


@settings(max_examples=40)
@given(st.integers(1, 12), st.integers(1, 80), st.integers(0, 3), st.booleans())
def test_designed_table_satisfies_its_constraints(max_noise, eighths, forbid_up_to, monotone):
    forbid_up_to = min(forbid_up_to, max_noise - 1)
    variance = eighths / 8 + [0, 1, 2, 4][forbid_up_to]
    table = pipeline.design_ptable(max_noise=max_noise, variance=variance, forbid_up_to=forbid_up_to, monotone=monotone)
    entries, moments = table.to_frame(), table.moments()
    assert moments["mean"].abs().max() < 1e-5
    assert moments["variance"].max() < variance + 1e-4
    assert moments["variance"][-1] == pytest.approx(min(variance, max_noise * (max_noise + 1) / 3), abs=1e-4)
    assert entries["v"].abs().max() == max_noise
    assert not entries["j"].is_between(1, forbid_up_to).any()


def test_minimum_feasible_variance_is_accepted():
    moments = pipeline.design_ptable(max_noise=3, variance=2, forbid_up_to=2).moments()
    assert moments["variance"][1] == pytest.approx(2, abs=1e-5)


def test_unattained_variance_is_reported_or_rejected_if_exact(town):
    config = town.load_config() | {"invariants": {}, "protect": [{"method": "cellkey", "max_noise": 2, "variance": 3}]}
    notes = pipeline.run(config, town.output_directory, seed=0).notes
    assert notes[-1] == "the noise on a count of 2 or more has variance 2.000, below the bound of 3"
    with pytest.raises(pipeline.InputError, match="count of 1 has variance 3"):
        pipeline.design_ptable(max_noise=2, variance=3, exact_variance=True)


def test_r_package_formats_parse_to_the_same_table(shared):
    directory = shared / "golden/ptable"
    first, *others = (
        pipeline.read_ptable(directory / f"D2_V1.{suffix}").to_frame()
        for suffix in ("argus.txt", "native.csv", "sas.txt")
    )
    assert all(other.equals(first) for other in others)
    baseline, shuffled = (
        pipeline.read_ptable(directory / f"D3_V1p5{name}.native.csv").moments() for name in ("", "_shuffled")
    )
    assert shuffled.to_numpy() == pytest.approx(baseline.to_numpy(), abs=1e-7)
    with pytest.raises(pipeline.InputError, match="for magnitudes"):
        pipeline.read_ptable(directory / "num_D5_V2_step2_icat135.argus.txt")


@pytest.mark.parametrize("file_format", ["argus", "ptable", "ons"])
def test_table_round_trips_through_each_format(tmp_path, cli, file_format):
    table = pipeline.design_ptable(max_noise=3, variance="1.5")
    assert (
        cli("ptable", "--max-noise", 3, "--variance", 1.5, "--format", file_format, "--out", tmp_path / "first")[0] == 0
    )
    assert cli("ptable", "--from", tmp_path / "first", "--format", file_format, "--out", tmp_path / "second")[0] == 0
    assert cli("ptable", "--from", tmp_path / "first", "--format", file_format, "--out", tmp_path / "second")[0] == 2
    assert (tmp_path / "first").read_text() == (tmp_path / "second").read_text()
    parsed = pipeline.read_ptable(tmp_path / "first")
    assert parsed.moments()[:4].to_numpy() == pytest.approx(
        table.moments().to_numpy(), abs=0.04 if file_format == "ons" else 0
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (SMALL_PTABLE.replace("\n1;", "\n2;"), "line 3, column i: the rows must run"),
        (SMALL_PTABLE.replace("0;0.75", "0;0.2"), "line 4, column p_int_ub: is below"),
        (SMALL_PTABLE.replace("1;1\n", "1;0.99\n"), "line 5, column p_int_ub: a row's last bound"),
        (SMALL_PTABLE.replace("1;1;0.5", "1;1;0.4"), "line 4, column p: does not fit"),
        (SMALL_PTABLE.replace("0.25;-1", "0.25;1"), "line 3, column v"),
        (SMALL_PTABLE.replace("1;0;0.25", "1;-1;0.25"), "negative"),
        (SMALL_PTABLE.replace("0;0;1;0", "0;1;1;1"), "must be 0 where i is 0"),
        ("i;j;p_int_ub\n0;0;1\n1;1;1\n", "changes no count"),
        ("pcv,ckey,pvalue\n1,0,1\n1,1,-1\n2,1,0\n", "no row for pcv 2 and ckey 0"),
        ("pcv,ckey,pvalue\n1,0,1\n1,1,-1\n", "ends at pcv 1"),
        ("pcv,ckey,pvalue\n1,0,1\n1,0,-1\n", "line 3, column ckey: this pair is listed twice"),
        ("pcv,ckey,pvalue\n1,0,-2\n", "would make the count negative"),
        ("a,b\n1,2\n", "no header"),
        ("i;j;p_int_ub;type\n0;0;1;\n", "line 2, column type"),
    ],
)
def test_invalid_table_is_rejected(tmp_path, text, message):
    (tmp_path / "table").write_text(text)
    with pytest.raises(pipeline.InputError, match=message):
        pipeline.read_ptable(tmp_path / "table")


def test_perturb_changes_aggregated_counts_and_drops_the_cell_keys(tmp_path):
    (tmp_path / "table").write_text(SMALL_PTABLE)
    cells = pl.DataFrame(
        {"Area": list("abcde"), "count": [0, 1, 7, 7, 7], "cell_key": [None, 0.0, 0.25, 0.74999999, 0.75]}
    )
    result = pipeline.perturb(cells, pipeline.read_ptable(tmp_path / "table"), threshold=1)
    assert result.to_dict(as_series=False) == {"Area": list("abcde"), "count": [None, None, 7, 7, 8]}
    assert np.array_equal(cells["count"], [0, 1, 7, 7, 7])
