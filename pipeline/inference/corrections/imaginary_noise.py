"""The bias of a regression under multiplicative noise, to all orders, by Stefanski's complex-valued simulation.

If log w is log x plus normal noise, then further, imaginary noise of the same variance cancels it: an analytic
function of the result has the expectation f(x). The jackknife removes only the bias of order 1 / size, and the higher
orders matter where a few records dominate a skewed term.
"""

import zlib
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from geography.arrays import Floats
from pipeline.inference.corrections.gram import CorrectedGram
from pipeline.inference.corrections.public_use import Variable

# Records times replicates. The simulation's error falls as 1 / size, so a large file needs few replicates.
_SIMULATED_RECORDS, _REPLICATE_LIMITS = 25_000, (1, 256)
_NEGLIGIBLE_VARIANCE_SHARE = 1e-3  # of a column's variance, for an error such as that of its last decimal

type _Complexes = NDArray[np.complex128]


def simulate_bias(
    gram: CorrectedGram, noisy_blocks: Sequence[tuple[slice, Variable]], outcome: Floats, coefficients: Floats
) -> Floats:
    """Return the bias of `coefficients`, which solve the corrected normal equations of `outcome`.

    Args:
        gram: The matrix of those equations.
        noisy_blocks: The indices of each perturbed term's columns, and that term.
        outcome: The response of each record.
        coefficients: The solution.
    """
    weights, replicate_count = gram.file.weights, np.clip(_SIMULATED_RECORDS // len(outcome), *_REPLICATE_LIMITS)
    # The seed is from the data, so that a file always gives one result, and files do not share the simulation's error.
    rng = np.random.default_rng(zlib.crc32(gram.columns.tobytes()))
    columns = np.tile(gram.columns.astype(complex), (replicate_count, 1, 1))  # [replicate, record, column]
    other_blocks: list[tuple[slice, _Complexes]] = []  # the squares of each term that has an error of another kind
    for block, (_, values, squares, log_variance) in noisy_blocks:
        factors, squares = np.ones(1, complex), squares * np.exp(log_variance)
        if log_variance:
            factors = np.exp(log_variance / 2 + 1j * rng.normal(0, np.sqrt(log_variance), columns[..., block].shape))
            columns[..., block] *= factors
        error_variances = np.abs(values**2 - squares).mean(axis=0)
        if not log_variance or (error_variances > _NEGLIGIBLE_VARIANCE_SHARE * values.var(axis=0)).any():
            other_blocks.append((block, squares * factors**2))
    weighted = columns.mT * weights
    matrices = weighted @ columns
    for block, block_squares in other_blocks:
        matrices[:, block, block] = (weights @ block_squares)[..., None] * np.eye(block.stop - block.start)
    inverses, products = np.linalg.inv(matrices), weighted @ outcome
    solutions = np.matvec(inverses, products)

    def multiply_terms(vectors: _Complexes) -> _Complexes:
        """Return each record's term of `matrices` times `vectors` [replicate, record or 1, column]."""
        summands = columns * vectors
        result: _Complexes = columns * summands.sum(axis=-1, keepdims=True)
        for block, block_squares in other_blocks:
            result[..., block] += block_squares * vectors[..., block]
            result[..., block] -= columns[..., block] * summands[..., block].sum(axis=-1, keepdims=True)
        return result * weights[:, None]

    if other_blocks:  # each replicate gets the correction of `CorrectedGram.estimate_bias`
        influences = (weighted.mT * outcome[:, None] - multiply_terms(solutions[:, None])) @ inverses
        real_parts = np.ascontiguousarray(influences.swapaxes(0, 1)).reshape(len(outcome), -1).view(float)
        sums = gram.file.sum_by_unit(real_parts)[gram.file.sampling_units].view(complex)
        unit_influences = sums.reshape(len(outcome), replicate_count, -1).swapaxes(0, 1)
        solutions += np.matvec(inverses, multiply_terms(unit_influences).sum(axis=1))
    # The linear term of a replicate's deviation has mean 0, and is most of its variance.
    linear_terms = (products - matrices @ coefficients) @ gram.inverse
    bias: Floats = coefficients - (solutions - linear_terms).real.mean(axis=0)
    return bias
