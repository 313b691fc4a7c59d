"""`run` only verifies a finished release whose manifest has earlier versions of joins and adaptive tables."""

from unittest.mock import patch

import pytest

import pipeline
from pipeline.methods.adaptive.component import AdaptiveTables
from pipeline.methods.topdown.step import TopDown
from tests.methods.adaptive.cases import create_config, run_release


def replace_version(function, key, version):
    """Return `function` with `version` as the `key` of its result, or without `key` if `version` is None."""

    def get_settings(self):
        return {
            name: version if name == key else value for name, value in function(self).items() if name != key or version
        }

    return get_settings


@pytest.mark.parametrize("adaptive_version", [None, 2, 3])
def test_run_accepts_earlier_versions_and_refuses_another_config(tmp_path, adaptive_version):
    config = create_config(unit="households", details=[], thresholds=None, levels=["nation"])
    config["tables"] |= {"sizes": {"query": "size", "unit": "households"}, "members": "size * sex"}
    with (
        patch.object(
            TopDown, "get_public_settings", replace_version(TopDown.get_public_settings, "joins_version", None)
        ),
        patch.object(
            AdaptiveTables, "to_settings", replace_version(AdaptiveTables.to_settings, "version", adaptive_version)
        ),
    ):
        manifest = run_release(config, tmp_path).manifest
    (step,) = manifest["steps"]
    assert (step["adaptive"].get("version"), step.get("joins_version")) == (adaptive_version, None)
    assert run_release(config, tmp_path).manifest == manifest
    config["protect"][0]["adaptive"]["tables"]["groups"]["share"] = "1/6"
    with pytest.raises(pipeline.InputError, match="a finished run with another plan"):
        run_release(config, tmp_path)
