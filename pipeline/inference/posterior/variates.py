"""Random variates for the compiled kernels. They serve simulation only, never protection.

A *generator* is an array with the state of a 64-bit linear congruential generator. A tight loop copies the state to a
local variable, which stays in a register.
"""

import math
from functools import partial

import numpy as np
from numpy import uint64

from geography.arrays import Floats, Ints, compile_kernel, compile_scalar_kernel

compile_inlined = partial(compile_kernel, _nrt=False, no_cfunc_wrapper=True, no_cpython_wrapper=True, forceinline=True)

_MULTIPLIER = 0xD1342543DE82EF95  # Steele and Vigna's
_LOG_MIN_GAMMA = -60.0
_LAYER_COUNT, _TAIL_START, _LAYER_AREA = 256, 3.6541528853610088, 0.00492867323399  # Marsaglia and Tsang's ziggurat


def _compute_layer_widths() -> Floats:
    """Return the half-width of each layer of the ziggurat from its base up, followed by 0."""
    widths = [_LAYER_AREA / math.exp(-(_TAIL_START**2) / 2), _TAIL_START]
    while len(widths) < _LAYER_COUNT:
        widths.append(math.sqrt(-2 * math.log(_LAYER_AREA / widths[-1] + math.exp(-(widths[-1] ** 2) / 2))))
    return np.array([*widths, 0.0])


_LAYER_WIDTHS = _compute_layer_widths()
_LAYER_HEIGHTS = np.exp(-(_LAYER_WIDTHS**2) / 2)


def create_generator(rng: np.random.Generator) -> Ints:
    """Return a generator that is seeded from `rng`."""
    return rng.integers(2**63, size=1, dtype=uint64)


@compile_inlined
def advance_state(state: uint64) -> tuple[uint64, float]:
    """Return the next state, and the uniform variate in [0, 1) of its high bits."""
    state = state * uint64(_MULTIPLIER) + uint64(1)
    return state, float(np.int64(state >> uint64(11))) * 2.0**-53


@compile_inlined
def draw_uniform(generator: Ints) -> float:
    """Return a uniform variate in [0, 1)."""
    generator[0], uniform = advance_state(generator[0])
    return uniform


@compile_inlined
def draw_normal(generator: Ints) -> float:
    """Return a standard normal variate, by the ziggurat method."""
    while True:
        position = _LAYER_COUNT * draw_uniform(generator)
        layer = int(position)
        value: float = (2 * (position - layer) - 1) * _LAYER_WIDTHS[layer]
        if abs(value) < _LAYER_WIDTHS[layer + 1]:
            return value
        if layer:
            height = _LAYER_HEIGHTS[layer]
            if height + draw_uniform(generator) * (_LAYER_HEIGHTS[layer + 1] - height) < math.exp(-value * value / 2):
                return value
            continue
        while True:
            tail = math.sqrt(_TAIL_START**2 - 2 * math.log(1 - draw_uniform(generator)))
            if draw_uniform(generator) * tail < _TAIL_START:
                return math.copysign(tail, value)


@compile_inlined
def draw_gamma(shape: float, log_minimum: float, generator: Ints) -> float:
    """Return a standard gamma variate, by Marsaglia and Tsang's method.

    For `shape` below 1, a variate below about exp(`log_minimum`) is returned as 0, which takes less time.
    """
    factor = 1.0
    if shape < 1:  # Gamma(a) = Gamma(a + 1) * U ** (1 / a)
        uniform = draw_uniform(generator)
        if uniform < 1 + log_minimum * shape:
            return 0.0
        log_factor = math.log(uniform) / shape
        if log_factor < log_minimum:
            return 0.0
        factor, shape = math.exp(log_factor), shape + 1
    centre = shape - 1 / 3
    scale = 1 / math.sqrt(9 * centre)
    while True:
        normal = draw_normal(generator)
        root, square, uniform = 1 + normal * scale, normal * normal, draw_uniform(generator)
        cube: float = root * root * root
        if uniform < 1 - 0.0331 * square * square:
            break
        if cube > 0 and math.log(uniform) < square / 2 + centre * (1 - cube + math.log(cube)):
            break
    return centre * cube * factor


@compile_scalar_kernel
def _replace_with_gammas(shapes: Floats, generator: Ints) -> None:
    for index in range(len(shapes)):
        shapes[index] = draw_gamma(float(shapes[index]), _LOG_MIN_GAMMA, generator)


def draw_gammas(shapes: Floats, generator: Ints) -> Floats:
    """Return standard gamma variates with these `shapes`, in single precision."""
    values = shapes.astype(np.float32, order="C")
    _replace_with_gammas(values.reshape(-1), generator)
    return values
