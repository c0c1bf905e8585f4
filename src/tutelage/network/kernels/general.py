"""A product of two float32 matrices that lie in any order. Each thread lays out a block at a time for the panels' tile.

A matrix comes flat, with the strides of its outer side and of the side that is summed over.
"""

from typing import Any

import numpy as np
from numba import njit, prange

from tutelage.network.kernels.launch import parallel_kernel
from tutelage.network.kernels.panels import BLOCK, TALLEST, tile
from tutelage.network.kernels.simd import LANES, load, store

_STEPS, _PANELS = 1024, 768 // LANES  # of a block
_LEAST_PANELS = 6  # for which a thread reads all the rows


@njit(forceinline=True, _nrt=False)
def _lay_out(target: Any, source: Any, start: int, strides: Any, lines: int, steps: int, width: int) -> None:
    """As [groups of `width` lines, steps, width]. It reads in the source's order."""
    across, along = strides
    if across != 1:
        for line in range(0, lines, width):
            for step in range(steps):
                for lane in range(width):
                    at = start + (line + lane) * across + step * along
                    target[np.uintp(line * steps + step * width + lane)] = source[np.uintp(at)]
        return
    for step in range(steps):
        for line in range(0, lines, width):
            to, at = line * steps + step * width, start + step * along + line
            if width == LANES:
                store(target, to, load(source, at))
            else:
                for lane in range(width):
                    target[np.uintp(to + lane)] = source[np.uintp(min(at + lane, len(source) - 1))]


@njit(_nrt=False)
def _block(out: Any, left: Any, first: Any, panels: Any, turned: Any, strides: Any, place: Any) -> None:
    (width, first_width, across, along), (low, high, column, count, step, steps) = strides, place
    for top in range(low, high, BLOCK):
        bottom, start = min(top + BLOCK, high), top * across + step * along
        rows, origin, row_stride, step_stride, tile_stride = left, start, across, 1, across
        if along != 1:
            _lay_out(turned, left, start, (across, along), bottom - top, steps, TALLEST)
            rows, origin, row_stride, step_stride, tile_stride = turned, 0, 1, TALLEST, steps
        arrays, pace = (out, rows, rows, panels, panels, first), 4 * LANES * TALLEST // BLOCK + 1
        for panel in range(count):
            at, ahead = column + panel * LANES, 4 * LANES * steps
            for row in range(top, bottom, TALLEST):
                own = origin + (row - top) * tile_stride
                offsets = row * width + at, own, 0, panel * steps * LANES, 0, row * first_width + at
                sizes = width, first_width, row_stride, step_stride, 0, 0, steps, steps, ahead, pace
                tile(min(TALLEST, bottom - row), 1, arrays, offsets, sizes)
                ahead += steps * pace


@parallel_kernel
def multiply(out: Any, left: Any, right: Any, first: Any, shape: Any, strides: Any, threads: int) -> None:
    """Adds the product to `first`, which is a row or `out` itself. It fills only whole panels of columns."""
    (rows, depth, width), whole = shape, shape[2] // LANES
    broad = max(1, min(threads, whole // _LEAST_PANELS))
    tall, most = threads // broad, -(-depth // -(-depth // _STEPS))
    for task in prange(broad * tall):
        upright, level = np.intp(task) % broad, np.intp(task) // broad
        panels, turned = np.empty(_PANELS * LANES * most, np.float32), np.empty(BLOCK * most, np.float32)
        low, high, end = rows * level // tall, rows * (level + 1) // tall, whole * (upright + 1) // broad
        for panel in range(whole * upright // broad, end, _PANELS):
            column, count = panel * LANES, min(_PANELS, end - panel)
            for step in range(0, depth, most):
                steps, before = min(most, depth - step), out if step else first
                start = column * strides[2] + step * strides[3]
                _lay_out(panels, right, start, (strides[2], strides[3]), count * LANES, steps, LANES)
                own = width, width * (len(before) == len(out)), strides[0], strides[1]
                _block(out, left, before, panels, turned, own, (low, high, column, count, step, steps))
