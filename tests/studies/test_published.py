"""A finished release as a scenario of a study."""

import pickle

import pytest

import pipeline
from pipeline.studies.scenarios import Study
from tests.reports.county import PUBLISHED_COUNTS, TRUE_COUNTS, convert_to_rows, create_config
from tests.samples import get_metrics_by_name


def test_a_published_release_is_scored_beside_simulated_ones_and_again_if_it_changes(tmp_path):
    config, path = create_config(tmp_path), tmp_path / "published.csv"
    noise = {"name": "Noise", "config": config | {"protect": [{"method": "noise", "rho": 1}]}}
    study = {"replicates": 1, "sample": 0, "scenario": [{"name": "Given", "config": config, "published": path}, noise]}
    for counts in (PUBLISHED_COUNTS, TRUE_COUNTS):
        convert_to_rows(counts).write_csv(path)
        result = pipeline.compare(study, tmp_path / "study", workers=1)
        metrics = get_metrics_by_name(result.rows, "block", "sex_age", scenario="Given")
        assert metrics["mae"] == pytest.approx(abs(counts - TRUE_COUNTS).mean())
    assert "as published" in result.page.read_text()
    copy = pickle.loads(pickle.dumps(Study(study, None).scenarios[0].published))
    assert copy.cells(copy.design.tables[0])[copy.design.hierarchy.spine[0]].counts.tolist() == [TRUE_COUNTS.sum()]
    with pytest.raises(pipeline.InputError, match="so it has no steps"):
        pipeline.compare({"scenario": [noise | {"published": path, "set": {"rho": 2}}]}, tmp_path / "study")
