"""Small steps that treat each row of a matrix alone, each in one pass over memory."""

from typing import Any

import numpy as np
from numba import njit, prange

from tutelage.network.kernels.launch import parallel_kernel
from tutelage.network.kernels.simd import LANES, load, multiply_add, store

_BLOCKS_AT_ONCE = 64
_fast = njit(fastmath={"reassoc", "contract"}, _nrt=False, error_model="numpy")


@_fast
def _normalize(out: Any, row: Any, weight: Any, epsilon: float) -> Any:
    squares = np.float32(0)
    for index in range(len(row)):
        squares += row[index] * row[index]
    inverse = np.float32(1 / np.sqrt(squares / len(row) + epsilon))
    for index in range(len(row)):
        out[index] = row[index] * inverse * weight[index]
    return inverse


@parallel_kernel
def normalize(out: Any, inverses: Any, rows: Any, weight: Any, epsilon: float) -> None:
    for row in prange(len(rows)):
        inverses[row] = _normalize(out[row], rows[row], weight, epsilon)


@parallel_kernel
def rotate(out: Any, states: Any, cos: Any, sin: Any, direction: float) -> None:
    """`states` are [tokens, heads, width], and half the width is a multiple of LANES."""
    tokens, heads, width = states.shape
    for token in prange(tokens):
        for column in range(0, width // 2, LANES):
            keep, turn = load(cos, token * width + column), load(sin, token * width + column) * direction
            for at in range(token * heads * width + column, (token + 1) * heads * width, width):
                first, second = load(states, at), load(states, at + width // 2)
                store(out, at, first * keep - second * turn)
                store(out, at + width // 2, multiply_add(first, turn, second * keep))


@_fast
def _to_integers(out: Any, row: Any, bits: Any) -> Any:
    largest = np.int32(0)
    for index in range(len(row)):  # magnitudes order as their bits do, with NaN above all
        largest = max(largest, np.int32(bits[index] & 0x7FFFFFFF))
    scale = np.int32(largest).view(np.float32) / np.float32(32767)
    inverse = np.float32(1) / scale if scale > 1e-30 else np.float32(0)
    for index in range(len(row)):
        out[index] = np.int32(np.rint(row[index] * inverse))
    return scale


@parallel_kernel
def to_integers(out: Any, scales: Any, rows: Any, bits: Any) -> None:
    """Each row as 16-bit integers and a scale. `bits` is `rows`, seen as int32."""
    for row in prange(len(rows)):
        scales[row] = _to_integers(out[row], rows[row], bits[row])


@parallel_kernel
def expand_blocks(out: Any, codes: Any, pairs: Any, scales: Any) -> None:
    """Each byte of `codes` stands for two floats, which `pairs` holds as one int64. Each block has a scale."""
    size = len(out) // len(scales)
    for part in prange((len(scales) + _BLOCKS_AT_ONCE - 1) // _BLOCKS_AT_ONCE):
        first = part * _BLOCKS_AT_ONCE
        last = min(first + _BLOCKS_AT_ONCE, len(scales))
        own = codes[first * size // 2 : last * size // 2]
        found = np.empty(len(own), np.int64)
        for at in range(len(own)):
            found[at] = pairs[own[at]]
        values = found.view(np.float32)
        for block in range(first, last):
            for at in range(block * size, (block + 1) * size, LANES):
                store(out, at, load(values, at - first * size) * scales[block])
