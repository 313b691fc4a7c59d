"""Tables that span several partitions, and are checked in several chunks."""

import duckdb
import polars as pl
import pytest

import pipeline
from geography import lazy_histogram
from pipeline.storage import tables
from pipeline.tabular import parquet
from tests.samples import increment_count, rewrite_parquet, update_checksums


@pytest.fixture
def split_tables(monkeypatch):
    """Make each area a partition of its own, and a chunk."""
    for module, name in ((parquet, "PARTITION_BYTES"), (tables, "_FRAME_ROWS"), (lazy_histogram, "_CHUNK_ENTRIES")):
        monkeypatch.setattr(module, name, 1)


def test_the_content_does_not_depend_on_the_partitions(town, request):
    expected = town.run("whole")
    request.getfixturevalue("split_tables")
    release = town.run()
    for name in ("total", "full", "adults", "students"):
        assert release.table(name).equals(expected.table(name))
    assert (release.public / "tables/full.parquet").is_dir()
    assert pipeline.verify(release.public) == pipeline.verify(expected.public)


@pytest.mark.usefixtures("split_tables")
def test_rows_must_ascend_across_partitions(town):
    public_directory = town.run().public
    first, second = sorted((public_directory / "tables/full.parquet").iterdir())[-4:-2]
    rows = pl.concat(map(pl.read_parquet, (first, second)))

    def write_pair(left, right):
        left.write_parquet(first)
        right.write_parquet(second)
        update_checksums(public_directory)

    write_pair(rows[:2], rows[2:])  # an area may continue in the next partition
    pipeline.verify(public_directory)
    for left, right in ((rows[:2], rows[1:]), (rows[2:], rows[:2])):
        write_pair(left, right)
        with pytest.raises(pipeline.VerificationError, match="repeated or out of order"):
            pipeline.verify(public_directory)


def test_a_violation_in_a_later_chunk_names_its_area(town, monkeypatch):
    monkeypatch.setattr(lazy_histogram, "_CHUNK_ENTRIES", 1)
    release = town.run()
    row = release.table("total").with_row_index().filter(geocode="02102")["index"].item()
    rewrite_parquet(release.public, "tables/total.parquet", increment_count(row))
    with pytest.raises(pipeline.VerificationError, match="not additive at county 021"):
        pipeline.verify(release.public)


def test_duckdb_reads_and_filters_the_labels_as_text(town):
    release = town.run()
    path, frame = release.public / "tables/adults.parquet", release.table("adults")
    assert set(pl.read_parquet_schema(path).values()) == {pl.String, pl.Int64}
    relation = duckdb.read_parquet(str(path))
    for column in ("level", "sex", "adult"):
        for label in frame[column].unique():
            assert relation.filter(f"{column} = '{label}'").fetchall() == frame.filter(**{column: label}).rows()
