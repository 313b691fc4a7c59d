"""A large run aggregates its records from the mapped snapshot, by ranges of leaves."""

import weakref

import pytest

import pipeline
from pipeline.model import counts
from pipeline.storage import directory
from tests.samples import read_all_tables


@pytest.mark.parametrize("method", ["topdown", "noise"])
def test_the_tables_are_the_same_and_the_snapshot_is_unmapped_before_it_is_erased(town, monkeypatch, method):
    config = town.load_config() | {"invariants": {}, "protect": [{"method": method, "rho": "1"}]}
    expected = read_all_tables(pipeline.run(config, town.directory / "loaded", seed=1))
    monkeypatch.setattr(directory, "_MIN_MAPPED_ROWS", 1)
    monkeypatch.setattr(counts, "_CHUNK_ROWS", 5)
    arrays, mapped_at_publication = [], []
    map_array, publish_staged = directory.map_array, directory.ReleaseDirectory.publish_staged

    def map_and_track(path):
        arrays.append(weakref.ref(array := map_array(path)))
        return array

    def count_and_publish(self):
        mapped_at_publication.extend(reference for reference in arrays if reference() is not None)
        publish_staged(self)

    monkeypatch.setattr(directory, "map_array", map_and_track)
    monkeypatch.setattr(directory.ReleaseDirectory, "publish_staged", count_and_publish)
    assert read_all_tables(pipeline.run(config, town.directory / "mapped", seed=1)) == expected
    assert arrays
    assert not mapped_at_publication
