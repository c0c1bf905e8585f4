"""What the attention kernels share. A tile is LANES queries, whose scores are held a key to a row."""

from typing import Any

import numpy as np
from numba import njit

from tutelage.network.kernels.simd import LANES, exp, load, multiply_add, repeated, repeated_from, store

ROWS = 4  # of a product that stay in registers together
HIDDEN = -1e30  # finite, so that a lane past the last query gives no NaN
compiled = njit(_nrt=False)  # borrowed arrays need no reference counts


@compiled
def product(out: Any, left: Any, row_step: int, inner_step: int, right: Any, rows: int, inner: int, add: bool) -> None:
    """out[:rows] (+)= left @ right[:inner], up to the next multiple of ROWS. The steps say how `left` is read."""
    width = right.shape[1]
    for row in range(0, rows, ROWS):
        for column in range(0, width, LANES):
            to, at = row * width + column, row * row_step
            first = second = third = fourth = repeated(0)
            if add:
                first, second = load(out, to), load(out, to + width)
                third, fourth = load(out, to + 2 * width), load(out, to + 3 * width)
            for index in range(inner):
                factor = load(right, index * width + column)
                first = multiply_add(repeated_from(left, at), factor, first)
                second = multiply_add(repeated_from(left, at + row_step), factor, second)
                third = multiply_add(repeated_from(left, at + 2 * row_step), factor, third)
                fourth = multiply_add(repeated_from(left, at + 3 * row_step), factor, fourth)
                at += inner_step
            store(out, to, first)
            store(out, to + width, second)
            store(out, to + 2 * width, third)
            store(out, to + 3 * width, fourth)


@compiled
def gather(rows: Any, states: Any, head: int, tokens: Any) -> None:
    heads, width = states.shape[1:]
    for row in range(len(tokens)):
        for column in range(0, width, LANES):
            store(rows, row * width + column, load(states, (tokens[row] * heads + head) * width + column))


@njit
def scratch(rows: int, width: int) -> Any:
    """Zeros that start on a cache line."""
    memory = np.zeros(rows * width + 16, np.float32)
    start = -np.intp(memory.ctypes.data) % 64 // 4
    return memory[start : start + rows * width].reshape(rows, width)


@compiled
def squashed(scores: Any, cap: float) -> Any:
    """tanh(scores / cap)"""
    return 1.0 - 2.0 / (exp(scores * (2 / cap)) + 1.0)


@compiled
def set_lane(columns: Any, lane: int, vector: Any) -> None:
    for column in range(np.uintp(len(vector))):  # unsigned, which spares the check for an index from the end
        columns[column, np.uintp(lane)] = vector[column]
