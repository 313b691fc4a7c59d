import math
import tempfile
from fractions import Fraction

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import pipeline
from pipeline.privacy.distributions import Distribution
from pipeline.privacy.keys import Key, Stream
from pipeline.privacy.sampler import Sampler
from tests.samples import draw_samples

ATTRIBUTES = {name: {"values": [0, 1, 2]} for name in "abc"}


def run_release(directory, rows, tables, step, seed=0):
    config = {
        "data": {"count": "n"},
        "geography": {"levels": ["region", "town"]},
        "attributes": ATTRIBUTES,
        "tables": tables,
        "protect": [step],
    }
    areas = rows.select("town", region=pl.col("town") // 4).unique()
    return pipeline.run(config, directory, data=rows, geography=areas, seed=seed)


def draw_rows(seed, town_count=10):
    cells = np.indices((town_count, 3, 3, 3)).reshape(4, -1)
    counts = np.random.default_rng(seed).negative_binomial(0.4, 0.15, cells.shape[1])
    return pl.DataFrame(dict(zip(["town", "a", "b", "c"], cells, strict=True)) | {"n": counts})


def make_equal_towns(size, town_count=6000):
    return pl.DataFrame({"town": range(town_count)}).with_columns(a=0, b=0, c=0, n=size)


def compute_errors(directory, rows, tables, step):
    """Return the published counts minus those of the same tables without noise."""
    tables = {name: table | {"zeros": True} for name, table in tables.items()}
    protected, baseline = (
        run_release(f"{directory}/ours", rows, tables, step),
        run_release(f"{directory}/true", rows, tables, {"method": "noise", "rho": 10**9}),
    )
    published_counts, true_counts = (
        pl.concat(release.table(name)["count"] for name in tables).to_numpy() for release in (protected, baseline)
    )
    assert not published_counts[true_counts == 0].any()
    assert not (published_counts % step["base"]).any()
    return published_counts - true_counts


@pytest.mark.parametrize(("size", "base"), [(1, 3), (12, 10), (5, 10), (24, 5), (10, 5)])
def test_random_rounding_is_unbiased(tmp_path, size, base):
    tables = {"t": {"query": "total", "levels": "town", "zeros": True}}
    counts = run_release(tmp_path, make_equal_towns(size), tables, {"method": "random_round", "base": base}).table("t")[
        "count"
    ]
    assert set(counts) == {size // base * base, -(-size // base) * base}
    assert stats.binomtest((counts > size).sum(), len(counts), size % base / base).pvalue > 1e-6


def test_cells_with_the_same_persons_are_rounded_identically(tmp_path):
    tables = {"t": {"query": "a * b", "levels": "town", "margins": True}}
    table = run_release(tmp_path, make_equal_towns(7, 200), tables, {"method": "random_round", "base": 5}).table("t")
    assert table.group_by("geocode").agg(pl.col("count").n_unique())["count"].max() == 1


@settings(max_examples=25)
@given(
    st.integers(0, 10**6),
    st.sampled_from([2, 3, 5, 10]),
    st.sampled_from(
        [
            {"t": {"query": "a", "margins": True}},
            {"t": {"query": "a", "where": {"b": 1}}, "u": {"query": "total", "where": {"b": 1}}},
            {"t": {"query": "a * b", "margins": True, "levels": "nation"}},
            {"t": {"query": "a * b"}},
        ]
    ),
)
def test_controlled_rounding_of_a_network_uses_adjacent_multiples(seed, base, tables):
    with tempfile.TemporaryDirectory() as directory:  # `run` verifies that the tables are additive
        differences = compute_errors(directory, draw_rows(seed), tables, {"method": "controlled_round", "base": base})
    assert np.abs(differences).max() < base


@pytest.mark.parametrize("seed", range(3))
def test_controlled_rounding_of_a_non_network_requires_and_satisfies_a_wider_bound(tmp_path, seed):
    rows, tables = draw_rows(seed), {"t": {"query": "a * b * c", "margins": True}}
    with pytest.raises(pipeline.InputError, match="Declare a wider bound"):
        run_release(tmp_path / "out", rows, tables, {"method": "controlled_round", "base": 5})
    assert (
        np.abs(compute_errors(tmp_path, rows, tables, {"method": "controlled_round", "base": 5, "steps": 2})).max() < 10
    )


def test_infeasible_bound_is_rejected_and_the_output_directory_stays_usable(tmp_path):
    """Ones at the corners of a tetrahedron: each pair has a margin of 2, so exactly one of each pair rounds up."""
    rows = pl.DataFrame(
        [(0, 0, 0, 0, 1), (0, 1, 1, 0, 1), (0, 1, 0, 1, 1), (0, 0, 1, 1, 1)], ["town", *"abc", "n"], orient="row"
    )
    tables = {"t": {"query": "a * b * c", "margins": True}}
    with pytest.raises(pipeline.InputError, match="no additive rounding was found"):
        run_release(tmp_path, rows, tables, {"method": "controlled_round", "base": 2, "steps": 1})
    manifest = run_release(tmp_path, rows, tables, {"method": "controlled_round", "base": 2, "steps": 2}).manifest
    assert manifest["promises"]["additive"]


@pytest.mark.parametrize("scale", [Fraction(1, 2), Fraction(40, 3)])
def test_laplace_samples_fit_their_scale_and_not_a_scale_five_percent_larger(scale):
    samples = draw_samples(Sampler(Distribution.from_laplace_scale(scale)), Stream(Key.from_seed(1)), 4_000_000)
    cutoff = int(9 * scale)

    def compute_p_value(scale):
        cumulative = stats.dlaplace(float(1 / scale)).cdf(np.arange(-cutoff, cutoff))
        expected = np.diff(cumulative, prepend=0, append=1) * len(samples)
        return stats.chisquare(np.bincount(np.clip(samples, -cutoff, cutoff) + cutoff), expected).pvalue

    assert compute_p_value(scale) > 1e-6 > compute_p_value(scale * Fraction(105, 100))


@pytest.mark.parametrize(
    ("budget", "variance"),
    [
        ({"rho": "0.4"}, 1 / (0.4 / 4 / 2)),
        ({"distribution": "laplace", "epsilon": 4}, stats.dlaplace(4 / 4 / 2 / 2).var()),
    ],
)
def test_each_table_and_level_uses_its_share_of_the_budget(tmp_path, budget, variance):
    tables = {"t": {"query": "a * b", "levels": ["region", "town"], "zeros": True}, "u": "total"}
    release = run_release(tmp_path, make_equal_towns(0), tables, {"method": "noise", "weights": {"u": 3}, **budget})
    noise = release.table("t")["count"].to_numpy()
    assert noise.var() == pytest.approx(variance, rel=0.05)
    assert abs(noise.mean()) < 5 * math.sqrt(variance / len(noise))
    assert abs(np.corrcoef(noise[:13500], noise[13500:27000])[0, 1]) < 0.05
    assert release.manifest["guarantee"]["definition"] == ("zCDP" if "rho" in budget else "pure DP")


def test_controlled_rounding_is_unbiased(tmp_path):
    true_counts = np.random.default_rng(0).integers(1, 5, (2000, 4))
    areas = pl.DataFrame({"town": [f"{n:04}" for n in range(2000)]}).with_columns(region=pl.col("town").str.head(3))
    persons = areas.join(pl.DataFrame({"a": range(4)}), how="cross", maintain_order="left_right").with_columns(
        n=true_counts.ravel()
    )
    config = {
        "data": {"count": "n"},
        "geography": {"levels": ["region", "town"]},
        "attributes": {"a": {"values": list(range(4))}},
        "tables": {"t": {"query": "a", "margins": True, "zeros": True}},
        "protect": [{"method": "controlled_round", "base": 5}],
    }
    table = pipeline.run(config, tmp_path, data=persons, geography=areas, seed=0).table("t")
    rounded = table.filter(level="town")["count"].to_numpy().reshape(-1, 5)[:, :4]
    assert [rounded[true_counts == n].mean() for n in range(1, 5)] == pytest.approx([1, 2, 3, 4], abs=0.2)
