"""A softmax's normalizer and its gradient, without a second copy of the logits. A row has at least LANES of them."""

from typing import Any

import numpy as np
from numba import njit, prange

from tutelage.network.kernels.launch import parallel_kernel
from tutelage.network.kernels.simd import LANES, exp, if_less, lane_max, lane_numbers, lane_sum, load, repeated, store

_RUN = 64 * LANES  # summed in fp32


@njit(_nrt=False)
def _normalizer(logits: Any, start: int, width: int) -> float:
    last = start + width - LANES  # this vector overlaps the one before it
    top = load(logits, last)
    for at in range(start, last, LANES):
        found = load(logits, at)
        top = if_less(top, found, found, top)
    peak = lane_max(top)
    total = np.float64(lane_sum(if_less(lane_numbers(), -width % LANES, 0.0, exp(load(logits, last) - peak))))
    for first in range(start, last, _RUN):
        sums = repeated(0.0)
        for at in range(first, min(first + _RUN, last), LANES):
            sums = sums + exp(load(logits, at) - peak)
        total += lane_sum(sums)
    return peak + np.log(total)


@parallel_kernel
def log_normalizers(out: Any, logits: Any) -> None:
    rows, width = logits.shape
    for row in prange(rows):
        out[row] = _normalizer(logits, np.intp(row) * width, width)


@parallel_kernel
def to_probabilities(logits: Any, normalizers: Any, scales: Any) -> None:
    """In place, each row times its scale."""
    rows, width = logits.shape
    for row in prange(rows):
        start = np.intp(row) * width
        last = start + width - LANES
        ending = exp(load(logits, last) - normalizers[row]) * scales[row]
        for at in range(start, last, LANES):
            store(logits, at, exp(load(logits, at) - normalizers[row]) * scales[row])
        store(logits, last, ending)
