"""Tables of households beside tables of persons: accuracy, the other commands, and what is refused."""

import copy
from functools import partial
from unittest.mock import patch

import numpy as np
import polars as pl
import pytest

import pipeline
from pipeline.errors import InputError, VerificationError
from pipeline.estimation.households import passes, reconciliation
from pipeline.methods.topdown import measure
from tests.samples import read_all_tables, rewrite_parquet

TOWN_COUNT, HOUSEHOLD_COUNT = 40, 600
AREAS = pl.DataFrame({"town": [f"t{index:02}" for index in range(TOWN_COUNT)]}).with_columns(
    region=pl.col("town").str.head(2)
)
LEVELS = {name: {"weight": 1} for name in ("nation", "region", "town")}
CONFIG = {
    "data": {"household": "hid", "householder": {"role": "head"}},
    "geography": {"levels": ["region", "town"]},
    "attributes": {
        "role": {"values": ["head", "partner", "other"]},
        "age": {"values": ["child", "adult", "old"]},
        "size": {"derive": "household_size", "bins": [1, 2, 3, 4]},
        "head_age": {"derive": "householder", "source": "age"},
        "has_child": {"derive": "any_member", "where": {"age": "child"}},
        "couple": {
            "unit": "households",
            "values": ["no", "yes"],
            "members": [{"where": {"role": "partner"}, "counts": {"yes": 1}}],
        },
    },
    "tables": {"persons": "role * age"}
    | {name: {"query": name, "unit": "households"} for name in ("size", "head_age", "has_child", "couple")},
    "protect": [
        {
            "method": "topdown",
            "rho": 8,
            "publish_measurements": True,
            "levels": LEVELS,
            "households": {"levels": LEVELS},
        }
    ],
}


def generate_persons():
    random, rows = np.random.default_rng(0), []
    for household in range(HOUSEHOLD_COUNT):
        has_partner, other_count = random.random() < 0.5, random.geometric(0.6) - 1
        shared = household, AREAS["town"][int(random.integers(TOWN_COUNT))], "yes" if has_partner else "no"
        rows += [(*shared, role, random.choice(["adult", "old"])) for role in ["head", "partner"][: 1 + has_partner]]
        rows += [(*shared, "other", random.choice(["child", "adult"])) for _ in range(other_count)]
    return pl.DataFrame(rows, ["hid", "town", "couple", "role", "age"], orient="row")


PERSONS = generate_persons()
run = partial(pipeline.run, data=PERSONS, geography=AREAS, seed=0)


def edit_config(*path, value):
    config = section = copy.deepcopy(CONFIG)
    for key in path[:-1]:
        section = section[key]
    section[path[-1]] = value
    return config


def count_town_error(release, name, true_rows):
    """Return the total absolute error by town of the table `name`, whose true records are `true_rows`."""
    published = release.table(name).filter(level="town").drop("level").rename({"geocode": "town"})
    keys = published.columns[:-1]
    true = true_rows.group_by(keys).agg(count=-pl.len().cast(pl.Int64))
    return pl.concat([published, true], how="vertical_relaxed").group_by(keys).sum()["count"].abs().sum()


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    return run(CONFIG, tmp_path_factory.mktemp("households"))


def test_verify_checks_every_condition(release):
    verification = pipeline.verify(release.public)
    assert verification.not_shown == ()
    assert verification.checked[-7:-1] == (
        "households have members, and members have households",
        "size adds up to the household population",
        "has_child agrees with the persons that match it",
        "couple agrees with the persons with role = partner",
        "households equal householders",
        "households equal householders by head_age",
    )


@pytest.mark.parametrize(
    ("name", "mapping", "condition"),
    [
        ("size", {"1": "2", "2": "1"}, "size adds up"),
        ("has_child", {"no": "yes", "yes": "no"}, "has_child agrees"),
        ("couple", {"no": "yes", "yes": "no"}, "couple agrees"),
        ("head_age", {"adult": "old", "old": "adult"}, "householders by head_age"),
    ],
)
def test_verify_rejects_tables_that_add_up_but_contradict_the_persons(release, tmp_path, name, mapping, condition):
    def exchange_categories(frame):
        order = {code: index for index, code in enumerate(release.manifest["schema"][name]["values"])}
        frame = frame.with_columns(pl.col(name).cast(pl.String).replace(mapping))
        return frame.sort(pl.struct("level", "geocode").rle_id(), pl.col(name).replace_strict(order))

    rewrite_parquet(public := release.public.copy(tmp_path / "public"), f"tables/{name}.parquet", exchange_categories)
    with pytest.raises(VerificationError, match=f"town t.. violates the condition: .*{condition}"):
        pipeline.verify(public)


def test_verify_lists_the_conditions_that_the_tables_do_not_show(tmp_path):
    release = run(edit_config("tables", "persons", value="age"), tmp_path)
    assert "households equal householders" in pipeline.verify(release.public).not_shown


def test_negligible_noise_gives_the_true_tables(tmp_path):
    release, heads = run(edit_config("protect", 0, "rho", value=10**5), tmp_path), PERSONS.filter(role="head")
    assert count_town_error(release, "persons", PERSONS) == 0
    sizes = PERSONS.group_by("hid", "town").agg(size=pl.len().clip(1, 4).cast(pl.String).replace("4", "4+"))
    assert count_town_error(release, "size", sizes) == 0
    assert count_town_error(release, "couple", heads) == 0


@pytest.mark.parametrize("share", ["0.0001", "0.9999"])
def test_the_universe_with_the_budget_sharpens_the_other(tmp_path, share):
    config = edit_config("protect", 0, "households", "share", value=share)
    config["protect"][0]["rho"] = 300
    heads = PERSONS.filter(role="head").rename({"age": "head_age"})
    # The other universe's own noise has a standard deviation above 10, and a town has about 7 householders of an age.
    assert count_town_error(run(config, tmp_path), "head_age", heads) < 2 * TOWN_COUNT


def test_estimate_query_export_and_report_take_the_tables(release, tmp_path):
    assert read_all_tables(pipeline.estimate(release.public, tmp_path / "again")) == read_all_tables(release)
    (row,) = pipeline.query(release.public, where={"couple": "yes"}, unit="households").rows(named=True)
    assert abs(row["estimate"] - len(PERSONS.filter(role="partner"))) < 4 * row["standard_error"] < 20
    assert tmp_path / "csv/size.csv" in pipeline.export(release.public, tmp_path / "csv", "csv")
    rows = pipeline.report(release.public.parent, data=PERSONS, geography=AREAS).rows
    errors = rows.filter(table="couple", level="town", metric="mae", category="all", size_class="all")["value"]
    error_sum = count_town_error(release, "couple", PERSONS.filter(role="head"))
    assert errors.item() == pytest.approx(error_sum / (2 * TOWN_COUNT))


def test_a_study_of_a_sample_scores_the_tables_of_households(tmp_path):
    PERSONS.write_csv(persons := tmp_path / "persons.csv")
    AREAS.write_csv(areas := tmp_path / "areas.csv")
    config = edit_config("data", "path", value=persons) | {"geography": CONFIG["geography"] | {"path": areas}}
    study = {"replicates": 1, "sample": 3, "scenario": [{"name": "households", "config": config}]}
    errors = pipeline.compare(study, tmp_path / "out", seed=1, workers=1).rows.filter(pl.col("value") > 0, metric="mae")
    assert set(errors["table"]) >= set(CONFIG["tables"])


def test_an_interrupted_run_resumes_to_the_same_files(release, tmp_path):
    with patch.object(passes, "improve_assignment", side_effect=MemoryError), pytest.raises(MemoryError):
        run(CONFIG, tmp_path)
    assert run(CONFIG, tmp_path).manifest["checksums"] == release.manifest["checksums"]


def test_batches_of_one_sibling_group_agree_too(tmp_path, monkeypatch):
    monkeypatch.setattr(reconciliation, "MAX_BATCH_PERSONS", 1)
    assert pipeline.verify(run(CONFIG, tmp_path).public).not_shown == ()


def test_several_batches_keep_the_national_estimates(tmp_path, monkeypatch):
    monkeypatch.setattr(reconciliation, "MAX_BATCH_PERSONS", 800)
    reconcile_counts, changes = reconciliation.Reconciliation.reconcile_counts, []

    def record_change(self, estimates, *arguments):
        result = reconcile_counts(self, estimates, *arguments)
        change = result.households.subtract_counts(estimates.households).to_dense().sum(axis=0)
        changes.append(change.reshape(4, -1).sum(axis=1))
        return result

    monkeypatch.setattr(reconciliation.Reconciliation, "reconcile_counts", record_change)
    assert pipeline.verify(run(CONFIG, tmp_path).public).not_shown == ()
    assert np.abs(changes).max() <= 4  # of about 150 households of each size


@pytest.mark.parametrize(("rho", "expected_depths"), [(0.1, {0}), (100, {0, 1, 2})])
def test_cells_on_demand_are_read_below_the_root_only_if_they_are_informative(tmp_path, rho, expected_depths):
    config = edit_config("attributes", "tenure", value={"unit": "households", "values": "0..19"})
    config["protect"][0]["rho"] = rho
    measure_cells = measure._AreaRange.measure_cells
    with patch.object(measure._AreaRange, "measure_cells", autospec=True, side_effect=measure_cells) as spy:
        run(config, tmp_path, data=PERSONS.with_columns(tenure=pl.col("hid") % 20))
    assert {call.args[1].depth for call in spy.call_args_list} == expected_depths


@pytest.mark.parametrize(("attribute", "condition"), [(1, "householders by head_age"), (3, "couple agrees")])
def test_the_run_rejects_counts_that_break_a_condition_which_no_table_shows(
    tmp_path, monkeypatch, attribute, condition
):
    reconcile_counts, shape = reconciliation.Reconciliation.reconcile_counts, (4, 3, 2, 2)

    def reverse_attribute(self, *arguments):
        result = reconcile_counts(self, *arguments)
        cell_map = np.flip(np.arange(np.prod(shape)).reshape(shape), attribute).ravel()
        return result._replace(households=result.households.project_cells(cell_map, len(cell_map)))

    monkeypatch.setattr(reconciliation.Reconciliation, "reconcile_counts", reverse_attribute)
    with pytest.raises(VerificationError, match=condition):
        run(edit_config("tables", value={"persons": "age", "size": {"query": "size", "unit": "households"}}), tmp_path)


def test_a_household_that_breaks_a_rule_stops_the_run_before_any_noise(tmp_path):
    PERSONS.with_columns(couple=pl.lit("no")).write_csv(path := tmp_path / "persons.csv")
    line = PERSONS["couple"].index_of("yes") + 2
    with pytest.raises(InputError, match=f"persons.csv, line {line}.*breaks the rule that couple agrees"):
        pipeline.run(CONFIG, tmp_path / "out", data=path, geography=AREAS, seed=0)
    assert not (tmp_path / "out/public").exists()


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        (("invariants",), {"exact": [{"level": "nation", "query": "role"}]}, "role = partner.*can live alone"),
        (("tables", "size"), {"query": "age", "unit": "households"}, "an attribute of persons"),
        (("protect", 0, "households", "share"), 1, "share must be below 1"),
        (("attributes", "couple", "members"), [{"counts": {"yes": "many"}}], r"members\[1\].*not a count"),
        (("attributes", "couple", "members"), [{"counts": {"yess": 1}}], "no category 'yess'"),
        (("attributes", "couple", "members"), [{"by": "size", "counts": {"1": 1}}], "not a grouping of couple"),
        (("attributes", "age", "members"), [{"counts": {"old": 1}}], "only households have members"),
        (("tables",), {"persons": "role"}, 'no table has unit = "households"'),
    ],
)
def test_plan_refuses(path, value, message):
    with pytest.raises(InputError, match=message):
        pipeline.plan(edit_config(*path, value=value), geography=AREAS)


def test_the_shared_case_runs_unchanged(shared, tmp_path):
    release = pipeline.run(shared / "cases/households.toml", tmp_path, seed=0)
    assert "size adds up to the household population" in pipeline.verify(release.public).checked
