"""The sampler against the exact distribution.

The statistical tests reject at p < 1e-6. There are ten of them, so with a new key a correct sampler would fail this
file about once in 100,000 runs. The keys are fixed, so the outcome is deterministic.
"""

from decimal import Context, Decimal, localcontext
from fractions import Fraction
from itertools import accumulate

import numpy as np
import pytest
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from pipeline.privacy.distributions import Distribution, compute_exp_bounds
from pipeline.privacy.keys import Key, Stream
from pipeline.privacy.sampler import Sampler
from tests.samples import draw_samples

SIGNIFICANCE_LEVEL = 1e-6
VARIANCES = [Fraction(49, 100), Fraction(9), Fraction(900), Fraction(643312550121, 80785100)]
DECIMAL_CONTEXT = Context(prec=200)


def draw_gaussians(variance, stream, size):
    return draw_samples(Sampler(Distribution.from_gaussian_variance(variance)), stream, size)


def compute_exact_tails(variance):
    """Return P(|x| > i) for each i, with far more precision than any test needs."""
    with localcontext(DECIMAL_CONTEXT):
        scale = Decimal(variance.denominator) / (2 * variance.numerator)
        weights = [(-scale * x * x).exp() for x in range(1, int(26 * variance**0.5) + 5)]
        tails = list(accumulate(reversed(weights)))[::-1]
        return [Fraction(2 * tail / (1 + 2 * tails[0])) for tail in tails]


def compute_p_value(draws, variance):
    """Return the chi-squared p-value over values expected at least 20 times, with the tails in the outermost bins."""
    values = np.arange(-int(12 * variance**0.5) - 2, int(12 * variance**0.5) + 3)
    expected = np.exp(-(values**2) / (2 * float(variance)))
    expected *= len(draws) / expected.sum()
    max_magnitude = values[expected >= 20].max()
    expected_by_bin = np.bincount(np.clip(values, -max_magnitude, max_magnitude) + max_magnitude, expected)
    return stats.chisquare(
        np.bincount(np.clip(draws, -max_magnitude, max_magnitude) + max_magnitude, minlength=len(expected_by_bin)),
        expected_by_bin,
    ).pvalue


class ScriptedStream:
    """A stream whose draw `i` has the sign bit `signs[i]` and the uniform variate `uniforms[i]`."""

    def __init__(self, signs, uniforms):
        self.signs, self.uniforms, self.max_round_index = signs, uniforms, 0

    def read_first_bits(self, start, count):
        pairs = zip(self.signs[start : start + count], self.uniforms[start : start + count], strict=True)
        return np.array([sign << 15 | int(uniform * 2**15) for sign, uniform in pairs], np.uint16)

    def read_further_bits(self, draw_indices, round_index):
        self.max_round_index = max(self.max_round_index, round_index)
        skipped_bits = 15 if round_index == 0 else 62 + 64 * (round_index - 1)
        return np.array(
            [int(self.uniforms[draw_index] * 2 ** (skipped_bits + 64)) % 2**64 for draw_index in draw_indices],
            np.uint64,
        )


@pytest.mark.parametrize("variance", VARIANCES)
def test_draws_fit_the_distribution_and_not_one_with_sigma_changed_by_five_percent(variance):
    draws = draw_gaussians(variance, Stream(Key.from_seed(1)), 8_000_000)
    assert compute_p_value(draws, variance) > SIGNIFICANCE_LEVEL
    assert compute_p_value(draws, variance * Fraction(105, 100) ** 2) < SIGNIFICANCE_LEVEL
    assert compute_p_value(draws, variance * Fraction(95, 100) ** 2) < SIGNIFICANCE_LEVEL


@pytest.mark.parametrize("variance", VARIANCES[1:])
def test_the_far_tail_fits_the_distribution(variance):
    """With the first 15 bits zero, no draw is resolved by table lookup, and all exceed 3.9 standard deviations."""

    class TailStream(Stream):
        def read_first_bits(self, start, count):
            return np.zeros(count, np.uint16)

    magnitudes = draw_samples(
        Sampler(Distribution.from_gaussian_variance(variance)), TailStream(Key.from_seed(2)), 4096 * 50
    )
    survival = np.minimum([1.0, *(float(tail * 2**15) for tail in compute_exact_tails(variance))], 1)
    expected = -np.diff(survival) * len(magnitudes)
    first, last = np.flatnonzero(expected >= 20)[[0, -1]]
    assert magnitudes.min() >= np.flatnonzero(expected)[0] > 3.9 * variance**0.5
    expected = np.bincount(np.clip(np.arange(len(expected)), first, last), expected)[first:]
    assert stats.chisquare(np.bincount(np.clip(magnitudes, first, last))[first:], expected).pvalue > SIGNIFICANCE_LEVEL


@pytest.mark.parametrize("variance", VARIANCES[:3])
@pytest.mark.parametrize("bit_count", [20, 60, 100, 200])
def test_a_variate_adjacent_to_each_threshold_yields_the_exact_value(variance, bit_count):
    """Includes thresholds beyond the lookup table, and variates so close that they need several rounds of bits."""
    tails = compute_exact_tails(variance)
    threshold_indices = np.unique(np.linspace(0, 17 * variance**0.5, 25).astype(int)).tolist()
    uniforms = [
        tails[i] * (1 + direction * Fraction(1, 2**bit_count)) for i in threshold_indices for direction in (1, -1)
    ]
    signs = [index % 3 == 0 for index in range(len(uniforms))]
    stream = ScriptedStream(signs, uniforms)
    draws = draw_gaussians(variance, stream, len(uniforms))
    assert draws.tolist() == [
        (i + step) * (-1) ** signs[2 * n + step] for n, i in enumerate(threshold_indices) for step in (0, 1)
    ]
    assert stream.max_round_index >= 2


@pytest.mark.parametrize("variance", VARIANCES[:3])
def test_every_sixteen_bit_prefix_yields_the_exact_value(variance):
    tails = np.array([float(tail) for tail in compute_exact_tails(variance)])[::-1]
    for offset in (Fraction(1, 1000), Fraction(999, 1000)):
        uniforms = [(prefix + offset) / 2**15 for prefix in range(2**15)]
        magnitudes = len(tails) - np.searchsorted(tails, np.array(uniforms, float))
        draws = draw_samples(
            Sampler(Distribution.from_gaussian_variance(variance)),
            ScriptedStream([0] * 2**15 + [1] * 2**15, uniforms * 2),
            2**16,
        )
        assert draws.tolist() == [*magnitudes, *-magnitudes]


@given(st.fractions(Fraction(1, 50), 200, max_denominator=10**6), st.sampled_from([62, 126]))
def test_tail_bounds_enclose_the_tails_tightly(variance, bits):
    lower, upper = Distribution.from_gaussian_variance(variance).compute_tail_bounds(bits)
    for low, high, tail in zip(lower, upper, compute_exact_tails(variance)[: len(lower)], strict=True):
        assert low <= tail * 2**bits <= high <= low + 2
    assert lower[-1] == 0


@given(st.fractions(0, 300, max_denominator=10**12))
def test_exp_bounds_enclose_the_exponential(exponent):
    low, high = compute_exp_bounds(exponent, 160)
    exact = Fraction(DECIMAL_CONTEXT.exp(DECIMAL_CONTEXT.divide(-exponent.numerator, exponent.denominator)))
    assert low <= exact * 2**160 <= high < low + 2**20


def test_a_tiny_variance_yields_zeros():
    assert not draw_samples(
        Sampler(Distribution.from_gaussian_variance(Fraction(1, 10**12))), Stream(Key.from_seed(3)), 500_000
    ).any()


@given(st.integers(0, 40), st.integers(1, 37), st.sets(st.integers(0, 19), min_size=1))
def test_a_draw_depends_only_on_its_index(first_row, width, rows):
    sampler, stream, rows = (
        Sampler(Distribution.from_gaussian_variance(Fraction(10**5))),
        Stream(Key.from_seed(4)),
        np.array(sorted(rows)),
    )
    output = np.zeros((20, width + 3), np.int32)
    sampler.fill_rows(stream, first_row, rows, 2, width, output)
    expected = np.zeros_like(output)
    expected[rows, 2:-1] = draw_samples(sampler, stream, 60 * width).reshape(60, width)[first_row + rows]
    assert (output == expected).all()


def test_first_bits_are_aes_at_the_draws_counter():
    key, draw_index = Key.from_seed(5), 15_000_000_003
    cipher = Cipher(algorithms.AES(key.derive_subkey("first bits").secret), modes.ECB()).encryptor()
    block = np.frombuffer(cipher.update((draw_index // 8).to_bytes(16, "big")), "<u2")
    assert Stream(key).read_first_bits(draw_index, 5).tolist() == block[3:].tolist()


def test_no_two_streams_draws_or_rounds_share_bits():
    key = Key.from_seed(6)
    streams = [Stream(key.derive_subkey(*labels)) for labels in [("a", "b"), ("ab",), ("b", "a"), (1,), ("1",)]]
    words = [stream.read_further_bits(np.arange(100), round_index) for stream in streams for round_index in range(3)]
    words += [stream.read_first_bits(0, 800).copy().view(np.uint64) for stream in streams]
    assert len(np.unique(np.concatenate(words))) == sum(map(len, words))
    assert Key.from_entropy() != Key.from_entropy()
    assert "secret" not in repr(key)
