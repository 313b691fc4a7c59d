"""The amplitudes of the prior's perturbations."""

import numpy as np
import pytest

from pipeline.inference.posterior.perturbations import Tilts
from tests.inference.posterior.samples import warm_up_prior

BLOCK_COUNT = 300


def test_size_tilts_shrink_only_in_the_stratum_whose_unit_counts_predict_its_sizes(tmp_path):
    rng = np.random.default_rng(0)
    units, unrelated_sizes = 1 + rng.poisson(rng.lognormal(3, 0.8, (2, BLOCK_COUNT)))
    means = np.column_stack([unrelated_sizes, units]).repeat(6, axis=1)
    counts = rng.negative_binomial(means / 4, 0.25)
    prior, count_priors = warm_up_prior(counts, units, tmp_path / "out", rng)
    prior.end_warm_up()
    classes = count_priors[-1].class_of_cell[[0, 6]]
    prior.scale_dispersions(4.5)
    greatest = prior.get_count_prior()
    prior.scale_dispersions(0.3)
    scaled = prior.get_count_prior()
    *odds, max_odds, min_odds = (
        (item.probabilities / (1 - item.probabilities))[classes] for item in (*count_priors[-12:], greatest, scaled)
    )
    assert max_odds / np.mean(odds, axis=0) == pytest.approx([4.5, 4.5], rel=0.25)
    assert max_odds / min_odds == pytest.approx([15, 15], rel=0.1)

    class_count = len(scaled.probabilities)
    offsets = np.tile(rng.normal(0, 0.05, BLOCK_COUNT), (class_count, 1))
    tilted = prior.get_count_prior(Tilts(np.zeros((class_count, class_count)), offsets))
    unrelated_scale, predicted_scale = np.log(tilted.weights / scaled.weights).std(axis=0)[classes] / offsets.std()
    assert unrelated_scale == pytest.approx(1, rel=0.01)
    assert predicted_scale < 0.5


def test_rare_slope_tilts_only_rare_cells_towards_the_parents_of_their_class(tmp_path):
    rng, tracts = np.random.default_rng(0), np.arange(120) // 3
    is_even = np.arange(40) % 2 == 0
    means = np.outer(np.where(is_even[tracts], 20, 2), [1, 1, 1, 1, 1, 0.002])
    counts = rng.poisson(np.column_stack([means, np.full((120, 6), 10)]))
    prior, count_priors = warm_up_prior(counts, 1, tmp_path / "out", rng, tracts)
    class_count = len(count_priors[-1].probabilities)
    tilts = Tilts(np.zeros((class_count, class_count)), np.zeros((class_count, 120)), rare_slope=0.3)
    rates, tilted_rates = count_priors[-1].rates, prior.get_count_prior(tilts).rates
    even, odd = (tilted_rates[mask].sum(axis=0) / rates[mask].sum(axis=0) for mask in (is_even, ~is_even))
    assert even[5] / odd[5] > 1.25
    assert np.delete(even / odd, 5) == pytest.approx(1, abs=0.03)
