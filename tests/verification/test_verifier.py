"""`verify` on releases whose tables, manifest or file list were modified."""

import json

import polars as pl
import pytest

import pipeline
from tests.samples import increment_count, rewrite_parquet, update_checksums


def replace_in_statement(manifest, old, new):
    manifest["guarantee"]["statement"] = manifest["guarantee"]["statement"].replace(old, new)


@pytest.fixture
def public_directory(town):
    town.append_text("config.toml", "[output]\nmicrodata = true\n")
    return town.run().public


@pytest.mark.parametrize(
    "name", ["tables/total", "tables/full", "tables/adults", "tables/students", "invariants/exact_1"]
)
def test_one_changed_count_fails_even_with_an_updated_checksum(town, name):
    public_directory = town.run().public
    original = pl.read_parquet(public_directory / f"{name}.parquet")
    for row in range(0, len(original), 1 + len(original) // 15):
        rewrite_parquet(public_directory, f"{name}.parquet", lambda _, row=row: increment_count(row)(original))
        with pytest.raises(pipeline.VerificationError, match=r"not additive|disagree|margin|has a nonzero count"):
            pipeline.verify(public_directory)
    rewrite_parquet(public_directory, f"{name}.parquet", lambda _: original)
    assert pipeline.verify(public_directory).not_shown == ()


@pytest.mark.parametrize(
    ("name", "modify", "expected_message"),
    [
        ("tables/full", lambda frame: frame.with_columns(-pl.col("count")), "negative"),
        ("tables/full", lambda frame: frame.with_columns(pl.col("count") / 1), "columns"),
        ("tables/full", lambda frame: frame.with_columns(pl.col("sex").replace("m", "x")), "'x' is not declared"),
        (
            "tables/full",
            lambda frame: frame.with_columns(pl.col("geocode").replace("011", "01")),
            "'01' is not declared",
        ),
        ("tables/full", lambda frame: frame.reverse(), "out of order"),
        ("tables/full", lambda frame: pl.concat([frame, frame[-1]]), "repeated"),
        ("tables/full", lambda frame: frame[1:], "not additive"),
        ("tables/full", lambda frame: frame.with_columns(true_count=1), "columns"),
        ("tables/total", lambda frame: frame.with_columns(pl.col("count") * 2), "disagree"),
        ("tables/students", lambda frame: frame[1:], "all zeros"),
        ("microdata", lambda frame: frame[1:], "disagree"),
        ("geography", lambda frame: frame.with_columns(dorms=pl.col("dorms") + 1), "for each of dorms"),
        ("geography", lambda frame: frame.with_columns(secret=1), "only its columns"),
        ("measurements/block", lambda frame: frame.with_columns(pl.col("variance") / 2), "variances"),
        ("measurements/block", lambda frame: frame[:-1], "too few rows"),
    ],
)
def test_a_corrupt_file_fails_with_a_specific_message(public_directory, name, modify, expected_message):
    rewrite_parquet(public_directory, f"{name}.parquet", modify)
    with pytest.raises(pipeline.VerificationError, match=expected_message):
        pipeline.verify(public_directory)


@pytest.mark.parametrize(
    ("modify", "expected_message"),
    [
        (lambda manifest: manifest.update(publishable=True), "publishable"),
        (lambda manifest: manifest["guarantee"].update(epsilon=0.1), "guarantee"),
        (lambda manifest: manifest["promises"].update(additive=False), "promises"),
        (lambda manifest: manifest["invariants"]["zero"][0]["where"].update(age=["02"]), "nobody with"),
        (lambda manifest: manifest.pop("schema"), "damaged"),
        (lambda manifest: manifest.pop("product"), "damaged"),
        (lambda manifest: manifest.update(table_properties=manifest.pop("promises")), "damaged"),
        (lambda manifest: manifest.update(unprotected=["nothing" for _ in manifest["unprotected"]]), "unprotected"),
        (
            lambda manifest: manifest["guarantee"].update(
                statement=" ".join(reversed(manifest["guarantee"]["statement"].split()))
            ),
            "guarantee",
        ),
        (lambda manifest: replace_in_statement(manifest, "epsilon = ", "epsilon = -"), "guarantee"),
        (lambda manifest: replace_in_statement(manifest, "rho = ", "epsilon = "), "guarantee"),
    ],
)
def test_an_inconsistent_manifest_fails(public_directory, modify, expected_message):
    manifest = json.loads((public_directory / "manifest.json").read_text())
    modify(manifest)
    (public_directory / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(pipeline.VerificationError, match=expected_message):
        pipeline.verify(public_directory)


def test_changed_missing_and_unlisted_files_fail_with_exit_status_1(public_directory, cli):
    (public_directory / "notes.txt").write_text("true counts")
    assert cli("verify", public_directory) == (
        1,
        "Verifying\nerror: verification failed: notes.txt is not in the manifest\n",
    )
    update_checksums(public_directory)
    assert "notes.txt is not a file that this release publishes" in cli("verify", public_directory)[1]
    (public_directory / "notes.txt").unlink()
    assert "notes.txt is missing" in cli("verify", public_directory)[1]
    update_checksums(public_directory)
    assert cli("verify", public_directory)[0] == 0
    (public_directory / "tables/total.parquet").write_bytes(b"PAR1")
    assert "total.parquet has changed" in cli("verify", public_directory)[1]
    update_checksums(public_directory)
    assert cli("verify", public_directory)[0] == 1


def test_a_file_behind_a_symbolic_link_is_reported_as_unlisted(public_directory, tmp_path):
    (tmp_path / "linked").mkdir()
    (tmp_path / "linked/notes.txt").write_text("true counts")
    (public_directory / "extra").symlink_to(tmp_path / "linked")
    with pytest.raises(pipeline.VerificationError, match=r"extra/notes\.txt is not in the manifest"):
        pipeline.verify(public_directory)


def test_a_changed_csv_copy_fails(town):
    town.append_text("config.toml", "[output]\ncsv = true\n")
    public_directory = town.run().public
    town.replace_text("out/public/tables/total.csv", "nation,nation,", "nation,nation,1")
    update_checksums(public_directory)
    with pytest.raises(pipeline.VerificationError, match="does not repeat"):
        pipeline.verify(public_directory)


def test_tables_that_share_only_a_margin_are_compared_on_it(town):
    config = town.load_config() | {"invariants": {}}
    config["tables"] = {
        "first": {"query": "age * sex", "levels": ["county"]},
        "second": {"query": "adult * home", "levels": ["block"], "where": {"sex": "f"}},
    }
    public_directory = pipeline.run(config, town.output_directory, seed=1).public
    rewrite_parquet(public_directory, "tables/second.parquet", increment_count(0))
    with pytest.raises(pipeline.VerificationError, match="disagree at county 011"):
        pipeline.verify(public_directory)


def test_invariants_that_the_tables_do_not_show_are_named(town):
    release = pipeline.run(town.load_config() | {"tables": {"total": "total"}}, town.output_directory, seed=1)
    result = pipeline.verify(release.public)
    assert len(result.not_shown) == 2
    assert not any("dorm" in check for check in result.checked)


def test_a_newer_format_version_is_rejected(town, cli):
    town.run()
    town.replace_text("out/public/manifest.json", '"format_version": 3', '"format_version": 4')
    exit_status, output = cli("verify", town.output_directory)
    assert (exit_status, "needs a later tallyveil" in output) == (2, True)


@pytest.mark.parametrize(
    ("tables", "row", "expected_message"),
    [
        ({"t": {"query": "sex", "levels": ["county", "place"]}}, 0, "level place disagree at nation"),
        ({"t": {"query": "sex", "levels": "place"}}, 0, "exact_1.parquet disagree at nation"),
        ({"t": {"query": "total", "levels": "state", "where": {"age": ["01", "02"]}}}, 0, "counts more persons than"),
        ({"t": {"query": "home * age", "levels": "nation", "where": {"sex": "f"}, "zeros": True}}, 3, "nobody with"),
    ],
)
def test_indirectly_related_counts_are_checked(town, tables, row, expected_message):
    town.replace_text("areas.csv", "01103,00", "01103,08")
    public_directory = pipeline.run(town.load_config() | {"tables": tables}, town.output_directory, seed=1).public
    rewrite_parquet(public_directory, "tables/t.parquet", increment_count(row))
    if "more persons" in expected_message:
        rewrite_parquet(public_directory, "tables/t.parquet", lambda frame: frame.with_columns(pl.col("count") + 1000))
    with pytest.raises(pipeline.VerificationError, match=expected_message):
        pipeline.verify(public_directory)
