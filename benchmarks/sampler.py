"""Throughput of the exact discrete Gaussian sampler and of OpenDP's, on one core, including setup.

python -m benchmarks.sampler
"""

import time
from fractions import Fraction

import numpy as np
import opendp.prelude as dp

from pipeline.privacy.distributions import Distribution
from pipeline.privacy.keys import Key, Stream
from pipeline.privacy.sampler import Sampler

BATCH_SIZE, ROW_COUNT, BATCH_COUNT, OPENDP_DRAW_COUNT = 4_000_000, 1000, 100, 200_000


def measure_tallyveil_rate(sigma: str) -> float:
    start_time, output = time.process_time(), np.empty((ROW_COUNT, BATCH_SIZE // ROW_COUNT), np.int32)
    sampler, key = Sampler(Distribution.from_gaussian_variance(Fraction(sigma) ** 2)), Key.from_entropy()
    for batch_index in range(BATCH_COUNT):
        sampler.fill_rows(Stream(key.derive_subkey(batch_index)), 0, np.arange(ROW_COUNT), 0, output.shape[1], output)
    return BATCH_SIZE * BATCH_COUNT / (time.process_time() - start_time)


def measure_opendp_rate(sigma: str) -> float:
    mechanism = dp.m.make_gaussian(dp.vector_domain(dp.atom_domain(T=int)), dp.l2_distance(T=int), float(sigma))
    start_time = time.process_time()
    mechanism([0] * OPENDP_DRAW_COUNT)
    return OPENDP_DRAW_COUNT / (time.process_time() - start_time)


if __name__ == "__main__":
    dp.enable_features("contrib")
    measure_tallyveil_rate("1")  # loads the compiled kernel
    print("| sigma | tallyveil, millions per second | OpenDP | ratio |\n|---|---|---|---|")
    for sigma in ("0.7", "3", "30"):
        rate, opendp_rate = measure_tallyveil_rate(sigma), measure_opendp_rate(sigma)
        print(f"| {sigma} | {rate / 1e6:,.0f} | {opendp_rate / 1e6:.3f} | {rate / opendp_rate:,.0f} |")
