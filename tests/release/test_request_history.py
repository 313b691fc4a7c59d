"""A request is decided with the history of its whole dataset, and only from the store of its own release."""

import shutil

import polars as pl
import pytest

import pipeline
from tests.hypercubes import CELL_KEY, create_config, generate_persons
from tests.release.test_table_requests import NO_RULES, make_release, read_log

NATIONAL = {"t": {"query": "sex", "levels": ["nation"]}}


def copy_store(source, target):
    shutil.rmtree(target / "confidential/on_demand")
    shutil.copytree(source / "confidential/on_demand", target / "confidential/on_demand")


def test_forbidden_pairs_cover_all_releases_of_a_dataset(tmp_path):
    rules = {"forbidden_pairs": [["grid", "town"]]}
    first = make_release(tmp_path, rules, {"t": {"query": "job", "levels": ["town"]}}, "first", None)
    second = make_release(tmp_path, rules, NATIONAL, "second", None)
    pipeline.request_table(first, "sex * job", level="region")
    with pytest.raises(pipeline.InputError, match="job has been published by town"):
        pipeline.request_table(second, "job", level="grid")
    third = make_release(tmp_path, rules, name="third", seed=None)  # publishes the totals at both levels
    pipeline.request_table(third, "half", level="grid")
    with pytest.raises(pipeline.InputError, match="age has been published by grid"):
        pipeline.request_table(first, "band", level="town")


def test_a_store_of_another_release_is_refused_even_if_the_public_files_are_equal(tmp_path):
    first, second = (make_release(tmp_path, {}, NATIONAL, str(seed), seed) for seed in (0, 1))
    assert pipeline.Release.open(first).manifest == pipeline.Release.open(second).manifest
    copy_store(second, first)
    with pytest.raises(pipeline.InputError, match="belongs to another release"):
        pipeline.request_table(first, "age", level="town")


def test_a_store_without_a_binding_answers_only_if_it_reproduces_the_release(tmp_path):
    first, second = (make_release(tmp_path, {}, {"t": "sex * age"}, str(seed), seed) for seed in (0, 1))
    expected = pipeline.request_table(second, "job", level="town").rows
    (second / "confidential/on_demand/release.sha256").unlink()
    copy_store(second, first)
    with pytest.raises(pipeline.InputError, match="belongs to another release"):
        pipeline.request_table(first, "job", level="town")
    assert pipeline.request_table(second, "job", level="town").rows.equals(expected)


def create_small_cell_config(directory, tables, max_noise, variance):
    """Return a config whose only small cell of `age * sex` is in the town A1."""
    is_kept = (pl.int_range(pl.len()).over("town", "age", "sex") < 1) | (pl.concat_str("town", "age", "sex") != "A12f")
    step = CELL_KEY | {"max_noise": max_noise, "variance": variance, "on_demand": NO_RULES | {"min_margin": 5}}
    return create_config(directory, tables, [step], persons=generate_persons((400, 400, 400, 400, 0)).filter(is_kept))


@pytest.mark.parametrize(("max_noise", "variance", "expected"), [(4, "1", ["A1"]), (2, "2", ["A1"]), (5, "2", [])])
def test_a_small_cell_is_withheld_where_further_requests_could_disclose_it(tmp_path, max_noise, variance, expected):
    pipeline.run(create_small_cell_config(tmp_path, NATIONAL, max_noise, variance), release := tmp_path / "out", seed=0)
    assert pipeline.request_table(release, "age * sex", level="town", areas=["A1", "A2"]).withheld == expected
    assert list(read_log(release)[0]["rules"]) == ["min_residual_variance"] * len(expected)


def test_a_small_cell_is_withheld_where_another_release_repeats_it(tmp_path):
    def request_withheld_areas():
        return pipeline.request_table(tmp_path / "first", "age * sex", level="town", areas=["A1", "A2"]).withheld

    pipeline.run(create_small_cell_config(tmp_path, NATIONAL, 5, "1.5"), tmp_path / "first")
    assert request_withheld_areas() == []
    tables = {name: {"query": f"age * sex * {name}", "levels": ["town"]} for name in ("job", "tenure")}
    config = create_small_cell_config(tmp_path, tables, 5, "1.5")
    config["protect"][0]["min_residual_variance"] = 0
    pipeline.run(config, tmp_path / "second")
    assert request_withheld_areas() == ["A1"]


def test_the_log_lists_the_empty_margins_that_withhold_every_area(tmp_path):
    release = make_release(tmp_path, {"min_margin": 5}, NATIONAL)
    assert pipeline.request_table(release, "band * job * sex", level="region").withheld == ["A", "B"]
    assert read_log(release)[0]["empty_margins"] == [{"band": "0-1", "job": "yes"}]


def test_edited_records_are_named_as_the_cause_of_a_refusal(tmp_path):
    steps = [{"method": "coarsen"}]
    pipeline.run(create_config(tmp_path, NATIONAL, steps), tmp_path / "first")
    with pytest.raises(pipeline.InputError, match="from records that differ in"):
        pipeline.run(create_config(tmp_path, NATIONAL, steps, persons=generate_persons()[2:]), tmp_path / "second")
