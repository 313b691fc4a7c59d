"""Permanent multiplicative noise with its secret, and split sampling."""

import json
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import pipeline
from pipeline.methods.microdata.permanent_noise import draw_distortions
from pipeline.methods.microdata.split_sample import _ShiftedBands, _validate_band_sizes
from pipeline.privacy.keys import Key
from pipeline.steps.error_models import Heaping
from pipeline.steps.noise_secret import FactorSettings

TOWNS = pl.DataFrame({"town": [f"t{index:02}" for index in range(40)]})
FACTORS = {"amount": "pay", "min_distortion": "0.1", "max_distortion": "0.25"}
PERMANENT = {"method": "permanent_noise", "contributor": "employer_id", "secret": "secret.json", **FACTORS}
SPLIT = {"method": "split_sample", "amounts": {"pay": {"width": 1000, "splits": 5}}}
# Each town has one employer, so its sum shows that employer's factor.
JOBS = pl.DataFrame(
    {
        "town": TOWNS["town"].gather(np.arange(400) % 40),
        "employer_id": np.arange(400) % 40 + 7000,
        "pay": np.random.default_rng(0).integers(20_000, 25_000, 400),
    }
)


@pytest.fixture(autouse=True)
def secret(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return pipeline.create_noise_secret("secret.json", **FACTORS)


def make_config(step, **overrides):
    return {
        "geography": {"levels": ["town"]},
        "attributes": {"kind": {"values": ["job"]}},
        "amounts": {"pay": {}},
        "tables": {"pay": {"query": "total", "levels": ["town"]}},
        "invariants": {"exact": [{"level": "town", "query": "total"}]},
        "protect": [step, {"method": "tabulate", "magnitude": "pay"}],
    } | overrides


def run_step(step, out, data=JOBS, ledger=None, seed=None, **overrides):
    data = data.with_columns(kind=pl.lit("job"))
    return pipeline.run(make_config(step, **overrides), out, data=data, geography=TOWNS, ledger=ledger, seed=seed)


def compute_factors(release, data=JOBS):
    return (
        release.table("pay")["sum"].to_numpy() / data.group_by("town").agg(pl.sum("pay")).sort("town")["pay"].to_numpy()
    )


def test_factors_keep_their_distance_are_permanent_and_stay_out_of_public(secret):
    release = run_step(PERMANENT, "first")
    distances = np.abs((factors := compute_factors(release)) - 1)
    assert 0.1 <= distances.min() < distances.max() < 0.2501
    assert factors.min() < 1 < factors.max()
    assert release.manifest["steps"][0] == {
        "method": "permanent_noise",
        "parameters": "confidential",
        "guarantee": "none",
    }
    content = b"".join(path.read_bytes() for path in release.public.rglob("*") if path.is_file())
    assert not [
        text for text in (json.loads(secret.read_text())["secret"], "secret", "employer_id") if text.encode() in content
    ]

    next_quarter = (
        JOBS[40:].reverse().with_columns(pl.col("pay") * 2, employer_id="00" + pl.col("employer_id").cast(pl.String))
    )
    later = run_step(PERMANENT, "later", next_quarter, ledger="other.json")
    assert compute_factors(later, next_quarter) == pytest.approx(factors, abs=1e-4)


def test_ledger_allows_the_same_factors_and_refuses_others(secret):
    first = run_step(PERMANENT, "first")
    secret.rename("moved.json")
    assert run_step(PERMANENT | {"secret": "moved.json"}, "same").table("pay").equals(first.table("pay"))
    pipeline.create_noise_secret(secret, **FACTORS)
    with pytest.raises(pipeline.InputError, match="protected records that differ in amount"):
        run_step(PERMANENT, "other")
    assert not Path("other/public").exists()


def test_rounding_never_restores_a_small_amount():
    jobs = JOBS.with_columns(pay=1)
    with pytest.raises(pipeline.InputError, match=r"would protect nothing\. Raise min_distortion"):
        run_step(PERMANENT, "refused", jobs)
    release = run_step(PERMANENT, "out", jobs, seed=0)
    assert set(compute_factors(release, jobs)) == {0, 2}
    assert any("rounding changed 400 small values" in note for note in release.notes)


def test_round_sums_that_disclose_a_factor_are_refused():
    """Each employer is alone in four towns, so only its true factor makes all four sums multiples of 1,000."""
    jobs = JOBS.with_columns(pl.col("employer_id") % 10, pay=pl.col("pay") // 100 * 1000)
    sums = run_step(PERMANENT | {"secret": None}, "seeded", jobs, seed=0).table("pay")["sum"].to_numpy()[::10]
    candidates = 1000 * np.arange(sums[0] // 1250, sums[0] // 750)[:, None] * sums / sums[0]
    derived = candidates[(np.abs(candidates - candidates.round(-3)) < 15).all(axis=1)].round(-3)
    assert derived.tolist() == [jobs.group_by("town").agg(pl.sum("pay")).sort("town")["pay"].to_list()[::10]]
    with pytest.raises(pipeline.InputError, match="10 contributors are alone in several cells"):
        run_step(PERMANENT, "refused", jobs)
    noise = {"method": "amount_noise", "amounts": {"pay": {"multiply": 0.02}}}
    steps = [noise, PERMANENT, {"method": "tabulate", "magnitude": "pay"}]
    assert run_step(PERMANENT, "noisy", jobs, protect=steps).publishable
    assert run_step(PERMANENT, "unround", jobs.with_columns(JOBS["pay"]), ledger="other.json").publishable


@pytest.mark.parametrize(
    ("step", "overrides", "message"),
    [
        (PERMANENT, {"invariants": {}}, "declare them as exact invariants"),
        (SPLIT, {}, "changed no count that is published"),
        ({"method": "amount_noise", "amounts": {"pay": {"multiply": 0.1}}}, {}, "changed no count that is published"),
    ],
)
def test_changed_sums_do_not_cover_true_counts(step, overrides, message):
    with pytest.raises(pipeline.InputError, match=message):
        run_step(step, "out", **overrides)


@pytest.mark.parametrize("step", [SPLIT, {"method": "amount_noise", "amounts": {"pay": {"add": 500}}}])
def test_true_amount_is_not_perturbed_again_in_each_synthetic_copy(step):
    synthesis = {"method": "synthesise", "columns": ["kind"], "copies": 20}
    with pytest.raises(pipeline.InputError, match=r"the copies together would disclose it\. Put it first"):
        pipeline.plan(make_config(step, protect=[synthesis, step]), geography=TOWNS)


def test_members_of_a_household_share_one_band_of_a_repeated_amount():
    jobs = JOBS.with_columns(pay=20_000 + pl.int_range(pl.len()) % 40 * 130)
    data = jobs.with_columns(kind=pl.lit("job"))
    config = make_config(SPLIT, data={"household": "employer_id"}, output={"public_use": ["household", "pay"]})
    rows = pipeline.run(config, "out", data=data, geography=TOWNS, seed=0).public_use()
    assert rows.n_unique() == 40
    assert (rows["pay"] % 1000).n_unique() == 5


def test_distortions_have_mean_0_and_a_ramp_density():
    distortions = draw_distortions(Key.from_seed(0), np.arange(100_000), FactorSettings.from_mapping(FACTORS))
    assert abs(distortions.mean()) < 3 * distortions.std() / 100_000**0.5
    assert np.quantile(np.abs(distortions), [0, 0.75, 1]) == pytest.approx([0.1, 0.175, 0.25], abs=1e-3)


def test_format_version_1_fixes_each_factor(secret):
    content = {"format_version": 1, "secret": "5a" * 32, "amount": "pay", "min_distortion": "1/10"}
    checksum = "d1e0405382a040e159999a140ce22cc984accfd51935dd884f423ea02c763536"
    secret.write_text(json.dumps(content | {"max_distortion": "1/4", "sha256": checksum}))
    assert compute_factors(run_step(PERMANENT, "out"))[:3].round(4).tolist() == [0.8911, 0.8643, 1.163]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ({"secret": "0" * 64}, "is damaged"),
        ({"min_distortion": "1/20"}, "is damaged"),
        ({"format_version": 2}, "needs a later tallyveil"),
    ],
)
def test_edited_secret_is_refused(secret, edit, message):
    secret.write_text(json.dumps(json.loads(secret.read_text()) | edit))
    with pytest.raises(pipeline.InputError, match=message):
        pipeline.plan(make_config(PERMANENT), geography=TOWNS)


def test_secret_command_writes_a_private_file_once(cli):
    arguments = ("secret", "new.json", "--amount", "pay", "--min-distortion", "0.1", "--max-distortion", "0.25")
    assert (cli(*arguments)[0], Path("new.json").stat().st_mode & 0o777) == (0, 0o600)
    content = Path("new.json").read_text()
    assert (cli(*arguments)[0], Path("new.json").read_text()) == (2, content)


@pytest.mark.parametrize(
    ("step", "overrides", "message"),
    [
        (PERMANENT | {"secret": None}, {}, "fresh ones could be averaged away"),
        (PERMANENT | {"secret": "missing.json"}, {}, "cannot be read"),
        (PERMANENT | {"contributor": None}, {}, "secret needs contributor"),
        (PERMANENT | {"contributor": "pay"}, {}, "is an id or a key"),
        (PERMANENT | {"max_distortion": "0.3"}, {}, "another amount or other bounds"),
        (PERMANENT | {"amount": "hours"}, {"amounts": {"pay": {}, "hours": {}}}, "another amount or other bounds"),
        (PERMANENT | {"max_distortion": "0.11"}, {}, "could be guessed"),
        (PERMANENT | {"min_distortion": "0.001"}, {}, "at least 0.01"),
        (PERMANENT, {"output": {"public_use": ["pay"]}}, "share one factor"),
        (SPLIT | {"amounts": {"pay": {"width": 1001}}}, {}, "a multiple of splits"),
        (SPLIT | {"amounts": {"pay": {"width": 100}}}, {}, "would protect nothing. Raise width"),
    ],
)
def test_unsafe_settings_are_refused(step, overrides, message):
    with pytest.raises(pipeline.InputError, match=message):
        run_step(step, "out", **overrides)


def test_split_sample_publishes_shifted_bands_that_contain_the_amounts():
    jobs = JOBS.with_columns(pay=20_000 + pl.int_range(pl.len()) % 40 * 130)
    release = run_step(SPLIT, "out", jobs, output={"public_use": ["town", "pay"]})
    rows = release.public_use().join(jobs.unique("town"), "town", suffix="_true")
    assert (rows["pay_true"] - rows["pay"]).is_between(-699, 699).all()  # the band, and the dither's radius of 200
    assert set(rows["pay"] % 1000) == {100, 300, 500, 700, 900}
    assert (
        run_step(SPLIT, "again", jobs.reverse(), output={"public_use": ["town", "pay"]})
        .public_use()
        .equals(release.public_use())
    )
    with pytest.raises(pipeline.InputError, match="released before"):
        run_step(SPLIT | {"amounts": {"pay": {"width": 1500}}}, "other", jobs)


@pytest.mark.parametrize(("width", "splits"), [(20, 4), (15, 3), (6, 2), (4, 4)])
def test_split_sample_has_unbiased_moments_and_no_narrower_band_for_every_amount(width, splits):
    bands, uniforms = _ShiftedBands(width, splits, 1, is_dithered=True), (np.arange(240) + 0.5) / 240
    draws, subsamples = (uniforms[:, None] - uniforms[:120] * 2 + 1e-9).reshape(-1), np.arange(splits)[:, None]
    for amount in np.arange(-3.0, width):
        starts = bands.find_starts(bands.add_dither(amount, draws), subsamples)
        midpoints = starts + width // 2
        values, squares = bands.correct_moments(midpoints, midpoints**2, keep_limits=False, heaping=Heaping.NONE)
        assert (midpoints.mean(), values.mean()) == pytest.approx((amount, amount), abs=1e-9)
        assert squares.mean() == pytest.approx(amount**2, abs=1e-3)
        lower, upper = bands.find_dithered_range(starts)
        assert ((lower <= amount) & (amount <= upper)).all()
        assert set(bands.find_starts(amount, subsamples).flat) <= set(starts.flat)


def test_split_sample_refuses_an_amount_that_alone_can_be_dithered_into_a_band():
    units = np.array([100.0, 100, 100, 101])
    _validate_band_sizes("pay", units, _ShiftedBands(20, 4, 1, is_dithered=False))
    with pytest.raises(pipeline.InputError, match="fewer than 3 records"):
        _validate_band_sizes("pay", units, _ShiftedBands(20, 4, 1, is_dithered=True))


def test_split_sample_refuses_a_band_that_identifies_a_record():
    jobs = JOBS.with_columns(pay=pl.when(pl.int_range(pl.len()) == 0).then(27_000).otherwise("pay"))
    with pytest.raises(pipeline.InputError, match="fewer than 3 records"):
        run_step(SPLIT, "out", jobs)
