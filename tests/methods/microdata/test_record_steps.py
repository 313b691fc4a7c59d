"""Recoding, sampling, noise, randomised response, k-anonymity and synthesis, and the public-use file."""

import json
import math
from collections import Counter
from itertools import count

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

import pipeline
from geography import build_hierarchy
from pipeline.config.loader import read_toml
from pipeline.methods.microdata.pram import DENOMINATOR, TransitionSettings, compute_local_epsilon
from pipeline.methods.microdata.recode import AmountRecoding, find_merge_targets
from pipeline.methods.registry import METHODS, get_step_class
from pipeline.privacy.keys import Key
from pipeline.release.executor import apply_steps
from pipeline.release.inputs import ReleaseInputs
from pipeline.runtime.progress import Progress
from pipeline.runtime.workers import Resources
from pipeline.steps.protocols import RecordStep, StepContext
from tests.samples import get_metrics_by_name, read_all_tables, rewrite_parquet

AREAS = pl.DataFrame({"region": list("AAAABBBB"), "town": [f"t{n}" for n in range(8)]})
COLUMNS = ["town", "sex", "age", "origin", "income"]
STEPS = {
    "swap": {"risk": ["origin"]},
    "recode": {"min_area": 150, "min_category": {"origin": 100}, "amounts": {"income": {"round": 100, "random": True}}},
    "sample": {"rate": "0.3", "weights": False},
    "amount_noise": {"amounts": {"income": {"add": 100, "multiply": 0.1}}},
    "permanent_noise": {"amount": "income", "min_distortion": "0.1", "max_distortion": "0.2"},
    "split_sample": {"amounts": {"income": {"width": 5000}}},
    "pram": {"change": {"sex": {"epsilon": 1}}},
    "k_anonymity": {"k": 4, "keys": COLUMNS[:-1]},
    "synthesise": {},
}


def make_persons(size=2000, seed=0):
    random = np.random.default_rng(seed)
    household, sex, age = np.arange(size) // 2, random.integers(2, size=size), random.integers(4, size=size)
    town = random.choice(8, size, p=[0.4, 0.01, 0.02, 0.1, 0.3, 0.15, 0.02, 0])[household]
    return pl.DataFrame(
        {
            "id": household + 70_000,
            "town": AREAS["town"].gather(town),
            "sex": pl.Series(["f", "m"]).gather(sex),
            "age": age,
            "origin": random.choice(list("abcd"), size, p=[0.8, 0.17, 0.02, 0.01]),
            "income": np.rint(10_000 + 3000 * sex + 1000 * age + random.normal(0, 2000, size)).astype(int),
        }
    )


PERSONS = make_persons()


def make_step(method, **settings):
    return {"method": method, **(settings or STEPS[method])}


def make_config(*steps, columns=COLUMNS, **overrides):
    return {
        "data": {"household": "id"},
        "geography": {"levels": ["region", "town"]},
        "attributes": {
            "sex": {"values": ["f", "m"], "other": "?"} if "k_anonymity" in str(steps) else {"values": ["f", "m"]},
            "age": {"values": [0, 1, 2, 3], "groupings": {"half": {"young": [0, 1], "old": [2, 3]}}, "other": "?"},
            "origin": {"values": list("abcd"), "other": "?"},
        },
        "amounts": {"income": {}},
        "tables": {"t": {"query": "sex * half", "margins": True}, "origin": "origin"},
        "output": {"public_use": columns},
        "protect": list(steps),
    } | overrides


@pytest.fixture
def run_steps(tmp_path):
    run_indices = count()

    def run_release(*steps, data=PERSONS, seed=0, **overrides):
        output_directory = tmp_path / str(next(run_indices))
        return pipeline.run(make_config(*steps, **overrides), output_directory, data=data, geography=AREAS, seed=seed)

    return run_release


def iterate_replicates(tmp_path, steps, datasets):
    """Yield the protected copies of each of `datasets`, without writing a release."""
    inputs = ReleaseInputs.from_config(make_config(*steps), AREAS)
    context = StepContext(tmp_path, tmp_path, Resources(1), Progress())
    return (
        apply_steps(inputs.steps, inputs.read_dataset(data), Key.from_seed(seed), context).records
        for seed, data in enumerate(datasets)
    )


def test_every_record_step_is_covered():
    assert set(STEPS) == {name for name in METHODS if issubclass(get_step_class(name), RecordStep)}


@pytest.mark.parametrize("method", STEPS)
def test_public_use_file_has_only_protected_records_and_is_independent_of_row_order(run_steps, method):
    release = run_steps(make_step(method))
    rows, shuffled = (
        release.public_use(),
        run_steps(make_step(method), data=PERSONS.sample(fraction=1, shuffle=True, seed=1)),
    )
    assert (rows.columns, rows.equals(rows.sort(COLUMNS)), rows.equals(shuffled.public_use())) == (COLUMNS, True, True)
    assert not rows.equals(PERSONS.select(COLUMNS).cast({"age": pl.String}).sort(COLUMNS))
    counts = rows.group_by("town", "origin").len()
    assert sorted(counts.rows()) == sorted(release.table("origin").filter(level="town").drop("level").rows())
    step_entry = release.manifest["steps"][0]
    assert (release.manifest["guarantee"], step_entry["parameters"]) == (
        None,
        "confidential" if method in ("swap", "permanent_noise") else "public",
    )
    assert (step_entry["guarantee"] != "none") == (method in ("recode", "pram", "k_anonymity"))
    assert (
        get_metrics_by_name(pipeline.report(release.public.parent, data=PERSONS, geography=AREAS).rows)["overlap_mean"]
        > 0
    )
    assert not len(run_steps(make_step(method), data=PERSONS.clear()).public_use())


@pytest.mark.parametrize("method", STEPS)
@pytest.mark.parametrize(
    "table_step",
    [
        {"method": "cellkey", "max_noise": 2, "variance": 1, "magnitude": "income"},
        {"method": "suppress", "magnitude": "income"},
        {"method": "random_round", "base": 3},
        {"method": "controlled_round", "base": 3, "steps": 2},
        {"method": "noise", "rho": 1},
        {"method": "topdown", "rho": 1},
    ],
    ids=lambda table_step: table_step["method"],
)
def test_each_record_step_composes_with_each_table_step_unless_it_breaks_a_guarantee(run_steps, method, table_step):
    if "rho" in table_step and method not in ("sample", "amount_noise", "permanent_noise", "split_sample", "pram"):
        with pytest.raises(pipeline.InputError, match="looks at the data"):
            run_steps(make_step(method), table_step, columns=[])
    else:
        assert (run_steps(make_step(method), table_step, columns=[]).manifest["guarantee"] is not None) == (
            "rho" in table_step
        )
    with pytest.raises(pipeline.InputError, match=r"would undo the protection|looks at the data"):
        run_steps(make_step(method), table_step)


def test_record_steps_compose_in_sequence(run_steps):
    release = run_steps(*map(make_step, ["swap", "synthesise", "sample", "amount_noise", "pram", "k_anonymity"]))
    assert release.public_use().group_by(COLUMNS[:-1]).len()["len"].min() >= 4
    assert release.manifest["steps"][4]["guarantee"] == "none"  # preceding steps read the true values


@pytest.mark.parametrize(
    ("steps", "overrides", "message"),
    [
        ([make_step("k_anonymity"), make_step("sample")], {}, "sample would undo what k_anonymity ensures"),
        ([make_step("recode"), make_step("swap")], {}, "swap would undo what recode ensures"),
        ([make_step("recode", level="region")], {}, "has the level town, and recode leaves only region"),
        (
            [make_step("recode", generalise={"age": "half"})],
            {"tables": {"t": "age"}},
            "categories that recode may merge",
        ),
        ([make_step("recode", generalise={"sex": "half"})], {}, "not a grouping of sex"),
        ([make_step("recode", min_category={"sex": 5})], {}, 'write other = "other"'),
        ([make_step("amount_noise")], {}, "no step protects age, sex"),
        ([make_step("recode", generalise={"age": "half"})], {}, "no step randomises a column"),
        (
            [make_step("swap")],
            {"tables": {"t": {"query": "origin", "levels": "nation"}}, "columns": []},
            "changed no count",
        ),
        ([make_step("k_anonymity")], {"amounts": {"income": {"column": "age"}}}, "is used as two"),
        ([make_step("k_anonymity")], {"columns": ["sex", "household"]}, "Do not list household"),
        (
            [make_step("synthesise"), make_step("sample", rate="0.5", unit="households")],
            {},
            "needs complete households",
        ),
        ([make_step("recode", amounts={"income": {"round": 2.5}})], {}, "more decimals"),
        ([{"method": "tabulate"}], {}, "protects nothing"),
        (
            [make_step("pram")],
            {"invariants": {"exact": [{"level": "nation", "query": "sex"}]}},
            "cannot keep the invariant",
        ),
        ([make_step("sample", rate="0.5"), {"method": "noise", "rho": 1}], {"columns": []}, "weights = false"),
        ([make_step("sample")], {"columns": ["id"]}, "there is no column 'id'"),
        ([make_step("sample")], {"amounts": {"income": {"column": "ID"}}}, "is an id or a key"),
        ([make_step("sample")], {"tables": {"t": {"query": "total", "unit": "households"}}}, "members apart"),
        ([make_step("synthesise", copies=2), make_step("k_anonymity")], {}, "cannot follow the several copies"),
    ],
)
def test_misleading_or_disclosive_config_is_rejected(run_steps, steps, overrides, message):
    with pytest.raises(pipeline.InputError, match=message):
        run_steps(*steps, seed=None, **overrides)


def test_generalised_release_is_independent_of_the_detailed_codes(run_steps):
    recode, tables = (
        make_step("recode", level="region", generalise={"age": "half"}),
        {"t": {"query": "half", "levels": "region"}},
    )
    modified = PERSONS.with_columns(pl.col("town").replace("t0", "t1"), age=pl.col("age") // 2 * 2)
    first, second = (run_steps(recode, tables=tables, data=data) for data in (PERSONS, modified))
    assert (set(first.public_use()["town"]), set(first.public_use()["age"])) == ({"A", "B"}, {"young", "old"})
    assert first.manifest == second.manifest


def test_recode_enforces_minimum_populations(run_steps):
    release = run_steps(make_step("recode"))
    rows, merged = release.public_use(), dict(pl.read_parquet(release.public / "merged_areas.parquet").rows())
    assert Counter(rows["town"]) == Counter(PERSONS["town"].replace(merged))
    assert (min(Counter(rows["town"]).values()) >= 150, set(merged)) == (True, {"t1", "t2", "t6", "t7"})
    assert Counter(rows["origin"]) == Counter(PERSONS["origin"].replace({"b": "?", "c": "?", "d": "?"}))
    assert "each count of total by town is 0, or 150 or more" in pipeline.verify(release.public).checked


@given(st.lists(st.integers(0, 30), min_size=8, max_size=8), st.integers(2, 40))
def test_merged_areas_meet_the_minimum_and_large_areas_are_unchanged(populations, min_population):
    hierarchy, _ = build_hierarchy(AREAS, ["region", "town"])
    populations[0] += min_population * (sum(populations) < min_population)
    targets = find_merge_targets(hierarchy, hierarchy.finest, np.array(populations, float), min_population)
    assert np.bincount(targets, populations)[targets].min() >= min_population
    assert all(targets[area] == area for area in range(8) if populations[area] >= min_population)


def test_census_rounding_and_top_and_bottom_coding():
    expected = {0: 0, 1: 4, 7: 4, 8: 10, 14: 10, 15: 20, 999: 1000, 1049: 1000, 49_950: 50_000, 50_499: 50_000, -6: -4}
    assert AmountRecoding(round="census").recode_amounts(np.array([*expected], float), None).tolist() == [
        *expected.values()
    ]
    recoded = AmountRecoding(round=100, bottom=0, top=950).recode_amounts(np.array([-70, 949, 960, np.nan]), None)
    assert recoded.tolist() == pytest.approx([0, 900, 950, np.nan], nan_ok=True)


@pytest.mark.parametrize(
    ("step", "standard_deviation"),
    [
        (make_step("recode", amounts={"income": {"round": 1000, "random": True}}), math.sqrt(130 * 870)),
        (make_step("amount_noise", amounts={"income": {"add": 300}}), 300),
        (make_step("amount_noise", amounts={"income": {"multiply": 0.5}}), 565),
    ],
)
def test_random_rounding_and_noise_are_unbiased(run_steps, step, standard_deviation):
    data = make_persons(40_000).with_columns(income=-1130)
    incomes = run_steps(step, data=data).public_use()["income"]
    assert incomes.mean() == pytest.approx(-1130, abs=4 * standard_deviation / 200)
    assert incomes.std() == pytest.approx(standard_deviation, rel=0.03)


@pytest.mark.parametrize("universe", ["persons", "households"])
def test_a_weighted_sample_is_unbiased(run_steps, universe):
    data = make_persons(40_000)
    release = run_steps(
        make_step("sample", rate="0.3", unit=universe), data=data, columns=["town", "household", "weight"]
    )
    rows = release.public_use()
    assert release.table("t").filter(sex="Total", half="Total")["count"][0] == rows["weight"].sum()
    assert (rows["weight"].sum(), set(rows["weight"])) == (pytest.approx(40_000, rel=0.035), {3, 4})
    assert (set(rows["household"].value_counts()["count"]) == {2}) == (universe == "households")
    assert rows["household"].max() == rows["household"].n_unique()
    data = data.sort("town").with_columns(id=pl.int_range(pl.len()) // 2)  # ids in the order of the towns
    assert (
        not run_steps(make_step("sample", rate="0.3", unit=universe), data=data, columns=["town", "household"])
        .public_use()["town"]
        .is_sorted()
    )


@pytest.mark.parametrize("category_count", [2, 7, 63])
def test_declared_epsilon_matches_the_transition_matrix(category_count):
    transition_matrix = TransitionSettings(epsilon="1.5").build_matrix(category_count)
    assert (transition_matrix.sum(axis=1) == DENOMINATOR).all()
    assert (
        1.5 - 1e-6
        < math.log(transition_matrix.max() / transition_matrix.min())
        <= compute_local_epsilon(transition_matrix)
        <= 1.5 + 1e-11
    )
    assert compute_local_epsilon(TransitionSettings(matrix=[[1, 0], ["1/2", "1/2"]]).build_matrix(2)) is None


def test_randomised_response_is_unbiased_with_calibrated_standard_errors(run_steps):
    transitions = {"sex": {"matrix": [["0.8", "0.2"], ["0.35", "0.65"]]}, "origin": {"epsilon": 2}}
    true_counts = Counter(PERSONS.filter(pl.col("age") < 2).select("town", "sex", "origin").rows())
    z_scores = []
    for seed in range(12):
        release = run_steps(make_step("pram", change=transitions), seed=seed, tables={"t": "sex * half * origin"})
        estimates = pipeline.query(release.public, "sex * origin", where={"half": "young"}, level="town")
        rows = estimates.filter(pl.col("geocode").is_in(["t0", "t4", "t5"]), pl.col("origin") != "?").rows()
        z_scores.append(
            [(estimate - true_counts[town, sex, origin]) / error for _, town, sex, origin, estimate, error, *_ in rows]
        )
    assert "epsilon = 1.17866 for sex, 2 for origin" in release.manifest["steps"][0]["guarantee"]
    assert np.abs(np.mean(z_scores, axis=0)).max() < 3.5 / math.sqrt(12)
    assert np.std(z_scores) == pytest.approx(1, abs=0.12)


def test_randomised_response_does_not_draw_the_category_for_hidden_values(run_steps):
    release = run_steps(make_step("pram", change={"origin": {"epsilon": 1}}))
    assert set(release.public_use()["origin"]) == set("abcd")
    assert pipeline.query(release.public, "origin")["estimate"].sum() == pytest.approx(len(PERSONS))


def test_suppressed_values_stay_in_grouped_tables_and_the_guarantee_lists_unprotected_columns(run_steps):
    release = run_steps(make_step("k_anonymity"))
    assert release.table("t").filter(level="nation", sex="Total", half="Total")["count"][0] == len(release.public_use())
    assert release.manifest["steps"][0]["guarantee"].endswith("can still be singled out by its income")


def test_synthesis_does_not_disclose_unique_amounts(run_steps):
    data = PERSONS.with_columns(income=pl.int_range(pl.len()).shuffle(0) ** 2 * 1000 + 10**6)
    synthetic = run_steps(make_step("synthesise", columns="income", copies=3), data=data).public_use()["income"]
    assert synthetic.is_in(data["income"].implode()).mean() < 0.01
    assert (synthetic.max() < data["income"].max(), synthetic.mean()) == (
        True,
        pytest.approx(data["income"].mean(), rel=0.04),
    )


@pytest.mark.parametrize("k", [2, 5, 40])
@pytest.mark.parametrize("hierarchies", [{}, {"age": "half", "town": ["region", "nation"]}])
def test_k_anonymity_holds_by_an_independent_count(run_steps, k, hierarchies):
    release = run_steps(
        make_step("k_anonymity", k=k, generalise=hierarchies), tables={"t": {"query": "half", "levels": "nation"}}
    )
    rows = release.public_use()
    assert min(Counter(rows.drop("income").rows()).values()) >= k
    assert len(rows) > 0.9 * len(PERSONS)
    assert not Counter(rows["income"]) - Counter(PERSONS["income"])
    assert ("young" in rows["age"] or "A" in rows["town"]) == (bool(hierarchies) and k > 2)
    rewrite_parquet(release.public, "public_use.parquet", lambda rows: rows.unique(COLUMNS[:-1], maintain_order=True))
    with pytest.raises(pipeline.VerificationError, match="share their keys with fewer"):
        pipeline.verify(release.public)


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda rows: rows.reverse(), "not sorted"),
        (lambda rows: rows.with_row_index("id"), "just the columns"),
        (lambda rows: rows.with_columns(sex=pl.lit("x")), "not declared"),
    ],
)
def test_verify_detects_an_invalid_public_use_file(run_steps, transform, message):
    rewrite_parquet(public := run_steps(make_step("sample")).public, "public_use.parquet", transform)
    with pytest.raises(pipeline.VerificationError, match=message):
        pipeline.verify(public)


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 6)), min_size=1, max_size=30))
def test_anonymity_metrics_match_their_definitions(rows):
    frame = pl.DataFrame(rows, ["key", "x"], orient="row").with_columns(y=pl.col("x").cast(pl.String))
    metrics = {
        (metric, column): value
        for metric, column, value in pipeline.anonymity(frame, ["key"], ["y"], ordered=["x"]).rows()
    }
    table = (
        frame.pivot("x", index="key", values="y", aggregate_function="len", sort_columns=True).drop("key").to_numpy()
    )
    shares = table / table.sum(axis=1, keepdims=True)
    differences = shares - table.sum(axis=0) / len(rows)
    assert (metrics["k", ""], metrics["l", "y"]) == (table.sum(axis=1).min(), (table > 0).sum(axis=1).min())
    assert metrics["entropy_l", "y"] == pytest.approx((1 / (shares**shares).prod(axis=1)).min())
    assert metrics["t", "y"] == pytest.approx(np.abs(differences).sum(axis=1).max() / 2)
    assert metrics["t", "x"] == pytest.approx(
        np.abs(differences.cumsum(axis=1)).sum(axis=1).max() / max(table.shape[1] - 1, 1)
    )


@pytest.mark.parametrize(("synthesis_type", "columns"), [("full", None), ("partial", ["income"])])
def test_combined_intervals_have_nominal_coverage(tmp_path, synthesis_type, columns):
    """The estimands are the mean income (13,000) and its difference by sex (3,000), over independent samples."""
    covered, naive_covered = [], []
    for copies in iterate_replicates(
        tmp_path,
        [make_step("synthesise", copies=3, columns=columns, leaf=10)],
        (make_persons(400, seed) for seed in range(150)),
    ):
        statistics = []
        for copy in copies:
            incomes, sex = copy.arrays["amount:income"], copy.arrays["attribute:sex"]
            (female_mean, female_variance), (male_mean, male_variance), overall = (
                (group.mean(), group.var(ddof=1) / len(group))
                for group in (incomes[sex == 0], incomes[sex == 1], incomes)
            )
            statistics.append([overall, (male_mean - female_mean, female_variance + male_variance)])
        for true_value, (estimates, variances) in zip((13_000, 3000), np.transpose(statistics, (1, 2, 0)), strict=True):
            combined = pipeline.combine(estimates, variances, synthesis_type)
            covered.append(combined.low <= true_value <= combined.high)
            naive_covered.append(abs(estimates[0] - true_value) <= 1.96 * variances[0] ** 0.5)
    assert np.mean(covered) == pytest.approx(0.95, abs=0.03)
    assert np.mean(naive_covered) < 0.92


def test_copies_are_numbered_and_partial_synthesis_preserves_the_other_columns(run_steps):
    rows = run_steps(make_step("synthesise", columns=["income"], copies=2)).public_use()
    first, second = (rows.filter(copy=copy_number).drop("copy") for copy_number in (1, 2))
    preserved = PERSONS.select(COLUMNS[:-1]).cast(pl.String).sort(COLUMNS[:-1])
    assert first.drop("income").equals(preserved)
    assert second.drop("income").equals(preserved)
    assert not first.equals(second)


def test_report_has_regression_correlation_and_mean_metrics(run_steps):
    release = run_steps(
        make_step("amount_noise", amounts={"income": {"add": 4000}}), report={"regression": "income ~ sex + half"}
    )
    report = pipeline.report(release.public.parent, data=PERSONS, geography=AREAS)
    for source, rows in (("true", PERSONS), ("protected", release.public_use())):
        x, y = (
            np.column_stack([np.ones(len(rows)), rows["sex"] == "m", rows["age"].cast(int) > 1]),
            rows["income"].to_numpy(),
        )
        coefficients, inverse = np.linalg.lstsq(x, y)[0], np.linalg.inv(x.T @ x)
        standard_error = np.sqrt((inverse @ (x.T * (y - x @ coefficients) ** 2) @ x @ inverse)[1, 1])
        coefficient = get_metrics_by_name(report.rows, category="sex = m", size_class="coefficient")
        assert (coefficient[f"analysis_{source}"], coefficient[f"analysis_{source}_high"]) == pytest.approx(
            (coefficients[1], coefficients[1] + 1.959964 * standard_error)
        )
        correlation = get_metrics_by_name(report.rows, category="income with sex = m", size_class="correlation")
        assert correlation[f"analysis_{source}"] == pytest.approx(np.corrcoef(y, x[:, 1])[0, 1])
        assert get_metrics_by_name(report.rows, category="income", size_class="mean")[
            f"analysis_{source}"
        ] == pytest.approx(y.mean())
    intervals = [
        [coefficient[f"analysis_{source}_{bound}"] for bound in ("low", "high")] for source in ("true", "protected")
    ]
    overlap = min(high for _, high in intervals) - max(low for low, _ in intervals)
    assert coefficient["interval_overlap"] == pytest.approx(
        np.mean([overlap / (high - low) for low, high in intervals])
    )
    assert (correlation["interval_overlap"] < 0, "Analyses of the records" in report.page.read_text()) == (True, True)


def test_aggregated_rows_are_equivalent_to_person_rows(run_steps):
    aggregated = PERSONS.group_by("town", "sex", "age", "origin").agg(n=pl.len(), income=pl.lit(7))
    config = make_config(make_step("pram"), data={"count": "n"})
    person_case = config | {"data": {}}, PERSONS.with_columns(income=7)
    first, second = (
        pipeline.run(
            case_config, run_steps(make_step("sample")).public.parent / "x", data=data, geography=AREAS, seed=0
        )
        for case_config, data in ((config, aggregated), person_case)
    )
    assert read_all_tables(first) == read_all_tables(second)


@pytest.mark.slow
def test_preset_and_its_study_run_on_the_acs_survey(shared, tmp_path):
    config = pipeline.init(tmp_path, "public_use")
    pumas = json.loads((shared / "data/nist_acs_data_dictionary.json").read_text())["PUMA"]["values"]
    pl.DataFrame({"PUMA": list(pumas)}).write_csv(tmp_path / "pumas.csv")
    (tmp_path / "survey.csv").write_bytes((shared / "data/nist_acs_national2019.csv").read_bytes())
    rows = pipeline.run(config, tmp_path / "out").public_use()
    assert (len(rows), rows["income"].max()) == (pytest.approx(27_253 / 2, rel=0.03), 250_000)
    study = read_toml(tmp_path / "study.toml") | {"replicates": 1, "sample": 0}
    study["scenario"] = [scenario | {"config": config} for scenario in study["scenario"]]
    assert pipeline.compare(study, tmp_path / "study").rows.filter(metric="overlap_coefficient").height == 7


def test_public_use_file_and_study_run_on_synthetic_data(tmp_path, monkeypatch):
    # Fix the key of the unseeded runs: a few random samples contain rare records and are rejected.
    monkeypatch.setattr(Key, "from_entropy", lambda: Key.from_seed(0))
    config = read_toml(pipeline.synth(10_000, tmp_path))
    for section in ("data", "geography"):
        config[section]["path"] = tmp_path / config[section]["path"]
    config["data"]["household"], config["amounts"], config["invariants"] = "household", {"income": {}}, {}
    config["output"] = {"public_use": ["county", "household", "voting_age", "race7", "income", "weight"]}
    config["protect"] = [make_step("sample", rate="0.1", unit="households"), make_step("amount_noise")]
    with pytest.raises(pipeline.InputError, match="households agree with fewer than 2 others"):
        pipeline.run(config, tmp_path / "out")
    config["output"]["unprotected_columns"] = ["household", "race7"]
    assert pipeline.run(config, tmp_path / "out").public_use()["weight"].sum() == pytest.approx(10_000, rel=0.3)
    scenarios = [
        {"name": "sample", "config": config},
        {"name": "synthetic", "config": config, "protect": [make_step("synthesise", columns="income")]},
    ]
    rows = pipeline.compare({"replicates": 1, "sample": 0, "scenario": scenarios}, tmp_path / "study").rows
    assert rows.filter(metric="overlap_mean").height == 2


def test_ordered_column_must_be_numeric():
    with pytest.raises(pipeline.InputError, match="row 1, column pay: 'low' is not a number"):
        pipeline.anonymity(pl.DataFrame({"key": ["a", "b"], "pay": ["low", "high"]}), ["key"], ordered=["pay"])


def test_household_ids_are_normalised_and_a_missing_id_is_rejected(run_steps):
    sample, ids = make_step("sample", rate="0.5", unit="households"), pl.col("id").cast(pl.String)
    mixed = PERSONS.with_columns(ids + pl.Series(["", ".0"] * (len(PERSONS) // 2)))
    assert read_all_tables(run_steps(sample, data=mixed)) == read_all_tables(run_steps(sample))
    with pytest.raises(pipeline.InputError, match="row 1, column id: '#N/A' is not an id"):
        run_steps(sample, data=PERSONS.with_columns(ids.replace("70000", "#N/A")))
