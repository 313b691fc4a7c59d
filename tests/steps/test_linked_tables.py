"""Two tables that share a randomised variable can still determine a true count of their other variables."""

from contextlib import nullcontext

import polars as pl
import pytest

import pipeline

TOWNS = pl.DataFrame({"town": ["A", "B"]})


@pytest.mark.parametrize("releases", [[["job", "faith"]], [["job"], ["faith"]]], ids=["one release", "two releases"])
@pytest.mark.parametrize(("believer_count", "is_rejected"), [(1, True), (3, False)])
def test_areas_may_not_link_two_tables_to_a_small_national_count(tmp_path, releases, believer_count, is_rejected):
    """The swap leaves all the miners in A and nobody else, so the miners of faith b are its persons of faith b."""
    rows = [("A", "miner", "b", 0)] * believer_count + [("A", "miner", "a", 0)] * 6 + [("A", "clerk", "b", 1)]
    rows += [("B", "clerk", faith, 0) for faith in "ab" * 6] + [("B", "miner", "a", 1)]
    persons = pl.DataFrame(rows, ["town", "job", "faith", "risk"], orient="row")
    config = {
        "geography": {"levels": ["town"]},
        "attributes": {"job": {"values": ["miner", "clerk"]}, "faith": {"values": ["a", "b"]}},
        "protect": [{"method": "swap", "risk_columns": {"town": "risk"}, "rate": 0}],
    }
    with pytest.raises(pipeline.InputError, match=r"of job \* faith by nation") if is_rejected else nullcontext():
        for index, names in enumerate(releases):
            config["tables"] = {name: name for name in names}
            assert pipeline.run(config, tmp_path / str(index), data=persons, geography=TOWNS).publishable
