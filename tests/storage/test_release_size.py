"""Whether a release is small enough to be reported on with one thread."""

import pipeline
from pipeline.storage import release_size
from pipeline.storage.release_size import is_small_release


def test_a_release_is_small_only_if_its_records_are_found_and_are_small_too(tmp_path, monkeypatch):
    release = pipeline.run(pipeline.init(tmp_path, "noise"), tmp_path / "out", seed=1)
    assert is_small_release(tmp_path / "out")
    assert not is_small_release(release.public)
    with monkeypatch.context() as patch:
        patch.setattr(release_size, "_MAX_SMALL_BYTES", (tmp_path / "persons.csv").stat().st_size)
        assert not is_small_release(tmp_path / "out")
    (tmp_path / "persons.csv").unlink()
    assert not is_small_release(tmp_path / "out")
