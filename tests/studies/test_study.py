"""`compare`: scenarios, sweeps and replicates."""

import polars as pl
import pytest

import pipeline
from pipeline.config.loader import read_toml
from pipeline.readers.records import RecordReader
from pipeline.studies import runner
from pipeline.studies.estimates import compute_estimates
from tests.samples import FAST_PRESETS, get_metrics_by_name, init_runnable_preset

STUDY_TOML = """\
replicates = 2
known = ["sex"]
fund = 1000

[[scenario]]
name = "TopDown"
config = "config.toml"
sweep = { rho = ["0.01", 1000] }

[[scenario]]
name = "Cell key"
config = "config.toml"
protect = [{ method = "cellkey", max_noise = 5, variance = 9, record_key = "n" }]

[[scenario]]
name = "Swapping"
config = "config.toml"
protect = [{ method = "swap", rate = "0.3", risk = ["age"] }]

[[scenario]]
name = "None"
config = "config.toml"
protect = []
"""
SCENARIO_NAMES = ["TopDown rho=0.01", "TopDown rho=1000", "Cell key", "Swapping", "None"]


@pytest.fixture
def study_path(town):
    town.append_text("study.toml", STUDY_TOML)
    return town.directory / "study.toml"


def get_metric_values(rows, scenario, metric, level="block", table="full"):
    keys = {"level": level, "table": table, "category": "all", "size_class": "all"}
    return rows.filter(scenario=scenario, metric=metric, **keys)["value"].to_list()


def test_a_study_compares_methods_that_run_would_reject(town, study_path, cli, monkeypatch):
    read_calls, read_records = [], RecordReader.read_records
    monkeypatch.setattr(
        RecordReader, "read_records", lambda *arguments: read_calls.append(arguments) or read_records(*arguments)
    )
    assert cli("compare", study_path, "--out", town.output_directory, "--seed", 1)[0] == 0
    assert len(read_calls) == 1
    assert [path.name for path in town.output_directory.iterdir()] == ["confidential"]
    rows = pl.read_csv(town.output_directory / "confidential/results.csv")
    assert rows["scenario"].unique(maintain_order=True).to_list() == SCENARIO_NAMES
    assert not rows.drop("value").is_duplicated().any()
    assert (
        min(get_metric_values(rows, SCENARIO_NAMES[0], "mae"))
        > max(get_metric_values(rows, SCENARIO_NAMES[1], "mae"))
        == 0
    )
    for name in ("Cell key", "Swapping", SCENARIO_NAMES[0]):
        assert len(set(get_metric_values(rows, name, "rmse"))) == 2
    violations = rows.filter(metric="invariant_missed", category="total exact by state")
    assert violations.filter(pl.col("value") > 0)["scenario"].unique().to_list() == ["Cell key"]
    unprotected = get_metrics_by_name(rows, "block", scenario="None", replicate=1)
    assert unprotected["areas_recovered"] == unprotected["areas_recovered_unprotected"] == 100
    assert unprotected["records_recovered_guess"] < 100
    page = (town.output_directory / "confidential/study.html").read_text()
    assert all(text in page for text in ("Error against budget", "Risk against error", "set threshold to measure it"))


def test_the_first_replicate_is_the_release_of_that_seed(town):
    study = {"replicates": 1, "split_up_to": 4096, "scenario": [{"name": "a", "config": town.config}]}
    rows = pipeline.compare(study, town.directory / "study", seed=7).rows.drop("scenario", "replicate")
    town.run(seed=7)
    reported = pipeline.report(town.output_directory).rows
    assert rows.head(len(reported)).equals(reported)


def test_workers_do_not_change_the_results_and_unseeded_studies_differ(town, study_path):
    serial, parallel = (
        pipeline.compare(study_path, town.directory / str(worker_count), seed=1, workers=worker_count).rows
        for worker_count in (1, 2)
    )
    assert serial.equals(parallel)
    assert not pipeline.compare(study_path, town.directory / "a").rows.equals(
        pipeline.compare(study_path, town.directory / "b").rows
    )


def test_an_interrupted_study_resumes_and_reruns_only_changed_scenarios(town, study_path, monkeypatch):
    executed, run_replicate = [], runner._run_replicate

    def record_and_interrupt(scenario, *arguments):
        executed.append(scenario.name)
        if len(executed) == 4:
            raise KeyboardInterrupt
        return run_replicate(scenario, *arguments)

    monkeypatch.setattr(runner, "_run_replicate", record_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        pipeline.compare(study_path, town.output_directory)
    rows = pipeline.compare(study_path, town.output_directory).rows
    assert len(executed) == 2 * len(SCENARIO_NAMES) + 1
    assert pipeline.compare(study_path, town.output_directory).rows.equals(rows)
    town.replace_text("study.toml", "variance = 9", "variance = 8")
    pipeline.compare(study_path, town.output_directory)
    assert executed[11:] == ["Cell key"] * 2
    town.append_text("persons.csv", "01101,house,01,f,1\n")
    pipeline.compare(study_path, town.output_directory)
    assert len(executed) == 23


def test_nested_keys_are_set_and_swept_and_epsilon_replaces_rho(town):
    changes = {
        "set": {"epsilon": 3, "levels": {"state": {"weight": 1}}},
        "sweep": {"levels": {"block": {"weight": [1, 9]}}, "estimator": ["das2020"]},
    }
    rows = pipeline.compare(
        {"replicates": 1, "scenario": [{"name": "a", "config": town.config, **changes}]}, town.output_directory
    ).rows
    assert rows["scenario"].unique(maintain_order=True).to_list() == [
        f"a levels.block.weight={n} estimator=das2020" for n in (1, 9)
    ]


def test_a_record_step_voids_the_formal_guarantee(town):
    steps = [{"method": "swap", "risk": ["age"]}, {"method": "topdown", "rho": 1}]
    result = pipeline.compare(
        {"replicates": 1, "scenario": [{"name": "a", "config": town.config, "protect": steps}]}, town.output_directory
    )
    assert "Without a formal guarantee" in " ".join(result.summary)
    assert "give a formal guarantee" not in " ".join(result.summary)


@pytest.mark.parametrize("preset", FAST_PRESETS)
def test_every_preset_can_be_studied(preset, tmp_path):
    config = init_runnable_preset(tmp_path, preset)
    study = {"replicates": 1, "sample": 3, "scenario": [{"name": preset, "config": config}]}
    rows = pipeline.compare(study, tmp_path / "out", seed=1, workers=1).rows
    # The tables of the DHC distinguish more record types than the reconstruction attack supports.
    attack_metrics = set() if preset.startswith("dhc") else {"records_recovered", "records_recovered_guess"}
    assert {"mae", *attack_metrics} <= set(rows["metric"])


def test_the_confidence_interval_uses_the_t_distribution():
    keys = dict.fromkeys(("level", "table", "category", "size_class"), "all")
    rows = pl.DataFrame({"scenario": "a", **keys, "metric": "mae", "value": [1.0, 2.0, 3.0]})
    assert compute_estimates(rows)["a"]()["mae"] == pytest.approx((2, 2 - 4.302653 / 3**0.5, 2 + 4.302653 / 3**0.5))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("replicates", "replicas", "Did you mean 'replicates'"),
        ('["sex"]', '["sexx"]', "known: 'sexx' is not an attribute"),
        ('["0.01", 1000]', '"1"', "sweep.rho: must be a list"),
        ('["0.01", 1000]', "[1, 1]", "two scenarios are called 'TopDown rho=1'"),
        ("{ rho", "{ rh", "scenario[1]: TopDown rh=0.01: protect[1]: "),
        ("config.toml", "other.toml", "other.toml: cannot be read"),
        ("replicates = 2", "replicates = 9000", "the limit"),
        ("protect = []", "protect = []\nset = { a = 1 }", "there is none"),
    ],
)
def test_an_invalid_study_is_rejected_before_anything_is_written(town, study_path, cli, old, new, message):
    town.replace_text("study.toml", old, new)
    exit_status, output = cli("compare", study_path, "--out", town.output_directory)
    assert (exit_status, town.output_directory.exists()) == (2, False)
    assert message in output


def test_a_study_and_a_release_cannot_share_a_directory(town, study_path, cli):
    town.run("release")
    assert cli("compare", study_path, "--out", town.directory / "release")[0] == 2
    pipeline.compare(study_path, town.output_directory)
    assert "holds a study" in cli("run", town.config, "--out", town.output_directory)[1]


@pytest.mark.slow
def test_the_rhode_island_study(shared, tmp_path):
    study = read_toml(shared / "cases/study.toml") | {"replicates": 2, "inference_sample": 0}
    for scenario in study["scenario"]:
        scenario["config"] = shared / "cases" / scenario["config"]
    rows = pipeline.compare(study, tmp_path, seed=0, workers=1).rows
    swept = [f"TopDown rho={rho}" for rho in ("0.4", "1.657937", "6")]
    for level, table in (("block", "total"), ("tract", "detailed")):
        low, middle, high = (get_metric_values(rows, name, "mae", level, table) for name in swept)
        assert min(low) > max(middle) > min(middle) > max(high)
    metrics = get_metrics_by_name(rows, "block", scenario=swept[1], replicate=1)
    assert metrics["records_recovered_unprotected"] == metrics["areas_recovered_unprotected"] == 100
    assert metrics["areas_recovered"] < 10
    assert metrics["uniques_recovered"] < metrics["uniques_recovered_guess"] + 10 < 50


def test_tables_are_compared_only_if_their_definitions_match(town):
    def create_scenarios(tables):
        return [{"name": "a", "config": town.config}, {"name": "b", "config": town.load_config() | {"tables": tables}}]

    with pytest.raises(pipeline.InputError, match="counts something else"):
        pipeline.compare({"scenario": create_scenarios({"total": "sex"})}, town.output_directory)
    result = pipeline.compare({"replicates": 1, "scenario": create_scenarios({"other": "sex"})}, town.output_directory)
    assert "is not published by block under “b”" in " ".join(result.summary)


def test_a_sweep_compares_the_entropic_estimator_with_the_dense_ones(town):
    sweep = {"estimator": ["entropic", "bayes"], "rho": ["0.01", 1000]}
    study = {"replicates": 1, "sample": 2, "scenario": [{"name": "T", "config": town.config, "sweep": sweep}]}
    rows = pipeline.compare(study, town.output_directory, seed=1).rows
    errors = {name: rows.filter(scenario=name, metric="mae")["value"].sum() for name in rows["scenario"].unique()}
    assert errors["T estimator=entropic rho=1000"] == errors["T estimator=bayes rho=1000"] == 0
    assert 0 < errors["T estimator=entropic rho=0.01"] != errors["T estimator=bayes rho=0.01"]
    assert rows.filter(metric="invariant_missed")["value"].max() == 0
