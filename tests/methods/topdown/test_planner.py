"""The budget planner, the size hint and the optimised spine."""

import tracemalloc
from contextlib import suppress
from fractions import Fraction

import numpy as np
import polars as pl
import pytest

import pipeline
from benchmarks.common import compute_mean_errors, read_config
from pipeline.methods.topdown.planner import dense_variances, split
from pipeline.methods.topdown.planner.sparse_variances import SparseVariances
from pipeline.methods.topdown.planner.split import Planner
from pipeline.methods.topdown.settings import TopDownSettings
from pipeline.methods.topdown.step import TopDown
from pipeline.release.inputs import ReleaseInputs
from tests.samples import read_all_tables, rewrite_parquet


@pytest.fixture(scope="module")
def make_config(tmp_path_factory):
    path = pipeline.init(tmp_path_factory.mktemp("nation"))

    def create_config(geography=None, **step):
        config = read_config(path, geography)
        config["protect"] = [{"method": "topdown", "rho": 1, "plan": {"people": 50_000} | step.pop("plan", {}), **step}]
        return config

    return create_config


def get_expected_mae(config, level, table):
    return pipeline.plan(config).frame("error").filter(level=level, table=table)["expected_mae"].item()


def get_level_rhos(config):
    levels = ReleaseInputs.from_config(config, None).steps.table_step.get_public_settings()["levels"]
    return {name: Fraction(level["weight"]) for name, level in levels.items()}


def assert_gains_match_finite_differences(model, depth_count):
    random = np.random.default_rng(0)
    rhos, weights = (
        random.uniform(0.01, 0.1, (depth_count, len(model.queries))),
        random.random(model.is_published.shape),
    )
    before = (model.predict_errors(rhos) * weights).sum()
    gains = model.compute_gains(weights)
    step = random.random(rhos.shape) * 1e-6
    assert before - (model.predict_errors(rhos + step) * weights).sum() == pytest.approx((gains * step).sum(), rel=1e-3)


def test_gains_are_the_negative_gradient_of_the_errors(make_config):
    model = Planner(ReleaseInputs.from_config(make_config(), None).design, TopDownSettings(rho=1)).model
    assert_gains_match_finite_differences(model, depth_count=5)


def test_planned_allocation_is_more_accurate_than_a_uniform_one(make_config, tmp_path):
    uniform = make_config(levels={level: {"weight": 1} for level in ("nation", "state", "county", "tract", "block")})
    planned, baseline = (
        compute_mean_errors(pipeline.run(config, tmp_path / str(index), seed=0))
        for index, config in enumerate((make_config(), uniform))
    )

    def compute_log_ratio(*prefixes):
        return np.mean([np.log(planned[key] / baseline[key]) for key in baseline if key.startswith(prefixes)])

    assert compute_log_ratio("tract", "block", "place") < -0.05
    assert compute_log_ratio("block") < -0.2
    assert compute_log_ratio("county/total", "tract/total") < -0.1


def test_caps_hold_exactly_and_priorities_shift_the_budget(make_config):
    capped = get_level_rhos(make_config(plan={"caps": {"block": "1/30", "county": 0}}))
    assert Fraction(1, 31) < capped["block"] <= Fraction(1, 30)
    assert (capped["county"], sum(capped.values())) == (0, 1)
    assert get_expected_mae(make_config(plan={"priorities": {"p5": 10}}), "tract", "p5") < 0.9 * get_expected_mae(
        make_config(), "tract", "p5"
    )
    assert (
        get_level_rhos(make_config(plan={"priorities": {"tract": 10}}))["tract"]
        > get_level_rhos(make_config())["tract"]
    )


@pytest.mark.parametrize("levels", [{}, {"tract": {"weight": 1}, "block": {"weight": 2}}])
def test_minimum_rho_meets_the_targets_and_a_smaller_rho_does_not(make_config, monkeypatch, levels):
    monkeypatch.setattr(dense_variances, "_JOINT_CELL_COUNT", 16)  # the search evaluates the model 1,800 times
    plan = {
        "targets": [{"table": "total", "level": "block", "mae": "1.5"}, {"table": "race7", "level": "tract", "mae": 2}]
    }
    min_rho = Fraction(pipeline.plan(make_config(plan=plan, levels=levels)).frame("targets")["least_rho"][0])
    for rho, is_met in ((min_rho, True), (min_rho * Fraction(9, 10), False)):
        config = make_config(plan=plan, levels=levels, rho=str(rho))
        assert (
            get_expected_mae(config, "block", "total") <= 1.5 and get_expected_mae(config, "tract", "race7") <= 2
        ) == is_met


def test_planning_reads_no_record(make_config):
    config = make_config()
    config["data"]["path"] = "absent.csv"
    assert get_level_rhos(config) == get_level_rhos(make_config())


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"plan": {"caps": dict.fromkeys(("nation", "state", "county", "tract", "block"), "0.1")}}, "less than rho"),
        ({"plan": {"caps": {"place": 1}}}, "off the spine"),
        ({"plan": {"priorities": {"blok": 2}}}, "Did you mean 'block'"),
        ({"plan": {"shares": {"cenhisp": [1]}}}, "each of the 2 categories"),
        ({"plan": {"targets": [{"table": "p9", "level": "block", "mae": 1}]}}, "there is no table 'p9'"),
        ({"plan": {"caps": {"block": 1}}, "levels": {"block": {"weight": 1}}}, "only if no levels are given"),
        ({"geography": {"optimise_for": ["tract"]}}, "not in off_spine"),
        ({"geography": {"size_hint": "homes"}}, "there is no column 'homes'"),
    ],
)
def test_invalid_settings_are_named_in_the_error(make_config, overrides, message):
    with pytest.raises(pipeline.InputError, match=message):
        pipeline.plan(make_config(**overrides))


@pytest.mark.parametrize(
    "hint_expression",
    [
        pl.col("len"),
        2 * pl.col("len") + 7,
        pl.col("len") // 3,
        2 * pl.col("len") + (pl.col("len") % 17 == 0) * 500,
        pl.col("len") + (pl.col("len") % 9 == 0) * 40,
    ],
)
def test_size_hint_derived_from_the_true_totals_is_rejected(make_config, tmp_path, hint_expression):
    config = make_config({"size_hint": "hint"})
    persons, blocks = (pl.read_csv(config[section]["path"], infer_schema=False) for section in ("data", "geography"))
    blocks = (
        blocks.join(persons.group_by("geoid").len(), "geoid", how="left")
        .fill_null(0)
        .with_columns(hint=hint_expression)
    )
    with pytest.raises(pipeline.InputError, match="repeats the confidential totals"):
        pipeline.run(config, tmp_path / "out", geography=blocks)
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_size_hint_reduces_error_is_not_a_bound_and_is_listed_as_unprotected(make_config, tmp_path):
    configs = {
        hint: make_config({"size_hint": hint}, rho="0.1", levels={"tract": {"weight": 1}, "block": {"weight": 1}})
        | {"invariants": {}}
        for hint in (None, "housing_units", "gq6")
    }
    releases = {hint: pipeline.run(config, tmp_path / str(hint), seed=0) for hint, config in configs.items()}
    errors = {hint: compute_mean_errors(release)["block/total"] for hint, release in releases.items()}
    assert errors["housing_units"] < 0.9 * errors[None]
    assert errors["gq6"] < 1.03 * errors[None], "an uninformative hint (0 in most blocks) must not increase the error"
    assert "size hint: housing_units" in releases["housing_units"].manifest["unprotected"]
    assert "size hint: housing_units" in str(pipeline.plan(configs["housing_units"]))


@pytest.mark.slow
def test_optimised_spine_reduces_place_error_and_preserves_the_published_levels(make_config, tmp_path):
    levels = {level: {"weight": 1} for level in ("county", "tract", "block")}
    config, baseline = (
        make_config({"optimise_for": ["place"]}, levels=levels, publish_measurements=True),
        make_config(levels=levels),
    )
    errors = []
    for name, case_config in (("optimised", config), ("baseline", baseline)):
        runs = [pipeline.run(case_config, tmp_path / f"{name}{seed}", seed=seed) for seed in range(3)]
        errors.append(sum(compute_mean_errors(run)["place/total"] for run in runs))
        assert set(runs[0].table("total")["level"]) == {"nation", "state", "county", "tract", "block", "place"}
    assert errors[0] < errors[1] / 2
    rows = pipeline.plan(config).frame("error").filter(table="total")
    assert rows.filter(level="place").select(pl.col("expected_mae") < pl.col("without_optimise_for") / 2).item()
    assert rows.filter(level="tract").select(pl.col("expected_mae") > pl.col("without_optimise_for")).item()
    assert sum(get_level_rhos(config).values()) == 1

    first = pipeline.Release.open(tmp_path / "optimised0")
    assert read_all_tables(pipeline.estimate(first.public, tmp_path / "again")) == read_all_tables(first)
    rewrite_parquet(first.public, "spine.parquet", lambda frame: frame.reverse())
    with pytest.raises(pipeline.VerificationError, match="spine"):
        pipeline.verify(first.public)


def test_inserted_spine_levels_are_stable():
    """The layout of stored measurements depends on these levels."""
    areas = pl.DataFrame({"block": range(12), "place": list("bbbbbaaaaaaz")}).with_columns(tract=pl.col("block") // 3)
    config = {
        "geography": {
            "levels": ["tract", "block"],
            "off_spine": ["place"],
            "no_area": {"place": "z"},
            "optimise_for": ["place"],
        },
        "tables": {"t": "total"},
        "protect": [{"method": "topdown", "rho": 1}],
    }
    spine = (
        ReleaseInputs.from_config(config, areas)
        .steps.table_step.design.hierarchy.to_frame()
        .sort(pl.col("block").cast(int))
    )
    assert spine.columns == ["place_group", "tract", "tract_part", "block", "place"]
    assert spine["place_group"].cast(int).to_list() == [2] * 6 + [1] * 6
    assert spine["tract_part"].cast(int).to_list() == [1, 1, 1, 3, 3, 2, 4, 4, 4, 6, 6, 5]


def test_totals_of_large_areas_are_as_accurate_as_those_of_small_ones(make_config):
    errors = pipeline.plan(make_config()).frame("error").filter(table="total")
    county, tract = (errors.filter(level=level)["expected_mae"].item() for level in ("county", "tract"))
    assert county < 1.15 * tract


@pytest.mark.parametrize("is_finished", [True, False])
def test_changed_planner_verifies_a_finished_run_and_refuses_an_interrupted_one(tmp_path, monkeypatch, is_finished):
    areas = pl.DataFrame({"block": range(6)}).with_columns(tract=pl.col("block") // 3)
    config = {
        "geography": {"levels": ["tract", "block"]},
        "attributes": {"sex": {"values": ["F", "M"]}},
        "tables": {"total": "total", "sex": "sex"},
        "protect": [{"method": "topdown", "rho": 1}],
    }
    inputs = {"geography": areas, "data": areas.with_columns(sex=pl.lit("F")), "seed": 0}

    def raise_interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, suppress(KeyboardInterrupt):
        patch.setattr(split, "_DENSE_OBJECTIVE", split._Objective(1, 1, 0.1, 0.1))
        if not is_finished:
            patch.setattr(TopDown, "protect_tables", raise_interrupt)
        pipeline.run(config, tmp_path / "out", **inputs)
    if is_finished:
        stored_tables = read_all_tables(pipeline.Release.open(tmp_path / "out"))
        assert read_all_tables(pipeline.run(config, tmp_path / "out", **inputs)) == stored_tables
        config["protect"][0]["plan"] = {"priorities": {"tract": 2}}
    with pytest.raises(pipeline.InputError, match="run with another plan"):
        pipeline.run(config, tmp_path / "out", **inputs)


def create_wide_config(sizes=(2, 100, 7, 9, 6), **step):
    """Return a config with attributes `a0`, `a1`, ... of `sizes`, and its areas."""
    attributes = {f"a{index}": {"values": list(range(size))} for index, size in enumerate(sizes)}
    attributes["a1"]["groupings"] = {
        name: {str(first): list(range(first, first + width)) for first in range(0, 100, width)}
        for name, width in (("by10", 10), ("by25", 25))
    }
    config = {
        "geography": {"levels": ["tract", "block"]},
        "attributes": attributes,
        "tables": {"ages": "a0 * by10", "a2": "a2", "large": "a0 * a1 * a3", "cube": "by10 * a2 * a3 * a4"},
        "protect": [{"method": "topdown", "estimator": "entropic", "rho": 2, "plan": {"people": 60_000}, **step}],
    }
    return config, pl.DataFrame({"block": range(120)}).with_columns(tract=pl.col("block") // 12)


def create_planner(config, areas):
    step = ReleaseInputs.from_config(config, areas).steps.table_step
    return Planner(step.design, step.settings)


def test_sparse_gains_are_the_negative_gradient_of_the_errors():
    config, areas = create_wide_config()
    config["invariants"] = {"exact": [{"level": "tract", "query": "by25"}]}
    assert_gains_match_finite_differences(create_planner(config, areas).model, depth_count=3)


def test_sparse_variances_equal_least_squares_for_equal_shares_and_a_flat_prior():
    plan = {"people": 10**11, "shares": {f"a{index}": "even" for index in range(5)}}
    config, areas = create_wide_config(plan=plan)
    config["tables"] = {"ages": "a0 * by10"}
    config["invariants"] = {"exact": [{"level": "block", "query": "a0"}]}
    step = ReleaseInputs.from_config(config, areas).steps.table_step
    rho_by_name = {"a0 * a1": 0.3, "by10": 0.2, "a0 * by10": 0.1, "a0": 1e7}  # the last stands for the invariant
    queries = [step.design.schema.parse_query(name) for name in rho_by_name]
    matrices = [np.equal.outer(np.arange(query.size), query.map_cells_from(queries[0])) * 1.0 for query in queries]
    covariance = np.linalg.inv(sum(rho * m.T @ m for rho, m in zip(rho_by_name.values(), matrices, strict=True)))
    expected = np.diag(matrices[2] @ covariance @ matrices[2].T).mean()
    rhos = np.outer([0, 0, 1], list(rho_by_name.values())[:3])
    variances = SparseVariances(step.design, queries[:3], step.settings).compute_variances(rhos)
    assert variances[-1] == pytest.approx(expected, rel=1e-4)


def test_planner_allocates_no_array_over_the_cross_of_all_attributes():
    config, areas = create_wide_config(sizes=(2, 100, 7, 9, 6, 25, 25))
    step = ReleaseInputs.from_config(config, areas).steps.table_step
    tracemalloc.start()
    try:
        Planner(step.design, step.settings).plan_levels(Fraction(2))
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < step.design.schema.detailed.size / 10


def test_large_tables_are_measured_wherever_they_are_published_and_within_caps():
    config, areas = create_wide_config(plan={"people": 1000, "caps": {"block": "1/500"}})
    config["tables"]["cube"] = {"query": config["tables"]["cube"], "levels": ["tract"]}
    levels = create_planner(config, areas).plan_levels(Fraction(2))
    assert (sum(level.weight for level in levels.values()), levels["block"].weight) == (2, Fraction(1, 500))
    for name, level in levels.items():
        assert {"a0 * a1 * a2 * a3 * a4", "a0 * a1 * a3"} <= set(level.queries)
        assert ("by10 * a2 * a3 * a4" in level.queries) == (name != "block")
    root = levels["nation"]
    assert root.weight * root.queries["a0 * a1 * a2 * a3 * a4"] / sum(root.queries.values()) > 0.03


def test_no_rho_goes_to_a_query_that_an_invariant_determines():
    config, areas = create_wide_config()
    assert "a2" in create_planner(config, areas).plan_levels(Fraction(2))["block"].queries
    config["invariants"] = {"exact": [{"level": "block", "query": "a2 * by25"}]}
    assert not any("a2" in level.queries for level in create_planner(config, areas).plan_levels(Fraction(2)).values())


def test_plan_counts_draws_on_demand_for_given_levels():
    level = {"weight": 1, "queries": {"a2": 1, "a0 * a1 * a3": 1}}
    config, areas = create_wide_config(levels=dict.fromkeys(("nation", "tract", "block"), level), plan={"people": 5000})
    size = pipeline.plan(config, geography=areas).frame("size")
    assert size["draws"].to_list() == [7, 10 * 7, 120 * 7]
    assert size["max_draws_on_demand"].to_list() == [1800, 10 * 1800, 120 * 500]
