"""Attention over spans, and its gradient, in memory that is linear in their length.

A tile is one head's LANES consecutive queries. Its scores are held a key to a row, so the softmax runs down the rows
with every query in its own lane. The backward pass computes the weights again instead of keeping them.
"""

from typing import Any

import numpy as np
from numba import njit, prange

from tutelage.network.kernels.launch import parallel_kernel
from tutelage.network.kernels.simd import (
    LANES,
    exp,
    if_less,
    lane_numbers,
    load,
    multiply_add,
    repeated,
    store,
)
from tutelage.network.kernels.tiles import HIDDEN, ROWS, compiled, gather, product, scratch, set_lane, squashed


@compiled
def _scatter(states: Any, head: int, tokens: Any, rows: Any, scale: float, add: bool) -> None:
    heads, width = states.shape[1:]
    for row in range(len(tokens)):
        for column in range(0, width, LANES):
            to = (tokens[row] * heads + head) * width + column
            store(
                states,
                to,
                multiply_add(load(rows, row * width + column), scale, load(states, to) if add else repeated(0)),
            )


@compiled
def _read_tile(rows: Any, columns: Any, states: Any, head: int, tokens: Any) -> None:
    """A tile's vectors both ways round, with zeros after the last."""
    gather(rows, states, head, tokens)
    for at in range(len(tokens) * rows.shape[1], rows.size, LANES):
        store(rows, at, repeated(0))
    for row in range(LANES):
        set_lane(columns, row, rows[row])


@compiled
def _softmax(scores: Any, slopes: Any, count: int, distance: int, bias: Any, rules: Any) -> None:
    """Scores to weights, in place. `distance` is from the first key to the tile's first query."""
    causal, window, scale, cap = rules
    highest, total = repeated(HIDDEN), repeated(0)
    for key in range(count):
        score = load(scores, key * LANES) * scale
        if cap:
            share = squashed(score, cap)
            store(slopes, key * LANES, 1.0 - share * share)
            score = share * cap
        if len(bias):
            score = score + load(bias, len(bias) // 2 + distance - key)
        if causal and (key > distance or distance - key + LANES > window):
            apart = lane_numbers() + (distance - key)
            score = if_less(apart, 0, HIDDEN, if_less(apart, window, score, HIDDEN))
        highest = if_less(highest, score, score, highest)
        store(scores, key * LANES, score)
    for at in range(0, count * LANES, LANES):
        weight = exp(load(scores, at) - highest)
        total = total + weight
        store(scores, at, weight)
    share = 1.0 / total
    for at in range(0, count * LANES, LANES):
        store(scores, at, load(scores, at) * share)


@compiled
def _softmax_backward(
    d_scores: Any, weights: Any, slopes: Any, count: int, distance: int, d_bias: Any, cap: float
) -> None:
    expected = repeated(0)
    for at in range(0, count * LANES, LANES):
        expected = multiply_add(load(weights, at), load(d_scores, at), expected)
    for key in range(count):
        d_score = load(weights, key * LANES) * (load(d_scores, key * LANES) - expected)
        if len(d_bias):
            at = len(d_bias) // 2 + distance - key
            store(d_bias, at, load(d_bias, at) + d_score)
        store(d_scores, key * LANES, d_score * load(slopes, key * LANES) if cap else d_score)
    for at in range(count * LANES, (count + ROWS) * LANES, LANES):  # products read up to a multiple of ROWS
        store(weights, at, repeated(0))
        store(d_scores, at, repeated(0))


@njit
def _one_head(
    head: int,
    part: int,
    parts: int,
    inputs: Any,
    layout: Any,
    rules: Any,
    out: Any,
    grad: Any,
    sums: Any,
    backward: bool,
) -> None:
    """Every `parts`-th tile of one head."""
    (query, key, value, bias), (spans, key_tokens, tokens, longest) = inputs, layout
    d_key, d_value, d_bias = sums
    causal, window, scale, cap = rules
    group, width, room = head // (query.shape[1] // key.shape[1]), query.shape[2], longest + 2 * ROWS
    keys, values = scratch(room, width), scratch(room, width)
    d_keys, d_values = scratch(room * backward, width), scratch(room * backward, width)
    weights, d_scores, slopes = scratch(room, LANES), scratch(room, LANES), scratch(room, LANES)
    queries, d_outputs, result = scratch(LANES, width), scratch(LANES, width), scratch(LANES, width)
    columns, add, replace = scratch(width, LANES), np.bool_(True), np.bool_(False)
    one, lanes = np.intp(1), np.intp(LANES)  # as literals, each would compile its own copy of a function
    for span in range(len(spans)):
        start, stop, seen = spans[span, 0], spans[span, 1], key_tokens[spans[span, 2] : spans[span, 3]]
        own = range(start + (span + part) % parts * LANES, stop, parts * LANES)
        if not len(own):
            continue
        gather(keys, key, group, seen)
        gather(values, value, group, seen)
        for first in own:
            tile, position = tokens[first : min(first + LANES, stop)], len(seen) - (stop - first)
            low = max(0, position - window + 1) if causal else 0
            count = (position + len(tile) if causal else len(seen)) - low
            _read_tile(queries, columns, query, head, tile)
            product(weights, keys[low:], width, one, columns, count, width, replace)
            _softmax(weights, slopes, count, position - low, bias[head], rules)
            if not backward:
                product(result, weights, one, lanes, values[low:], len(tile), count, replace)
                _scatter(out, head, tile, result, 1.0, replace)
                continue
            _read_tile(d_outputs, columns, grad, head, tile)
            product(d_scores, values[low:], width, one, columns, count, width, replace)
            _softmax_backward(d_scores, weights, slopes, count, position - low, d_bias[part, head], cap)
            product(d_values[low:], weights, lanes, one, d_outputs, count, len(tile), add)
            product(d_keys[low:], d_scores, lanes, one, queries, count, len(tile), add)
            product(result, d_scores, one, lanes, keys[low:], len(tile), count, replace)
            _scatter(out, head, tile, result, scale, replace)
        if backward:
            _scatter(d_key[part], head, seen, d_keys, scale, add)
            _scatter(d_value[part], head, seen, d_values, 1.0, add)
            for at in range(0, len(seen) * width, LANES):
                store(d_keys, at, repeated(0))
                store(d_values, at, repeated(0))


@parallel_kernel
def attend(
    query: Any,
    key: Any,
    value: Any,
    bias: Any,
    spans: Any,
    key_tokens: Any,
    tokens: Any,
    longest: int,
    causal: bool,
    window: int,
    scale: float,
    cap: float,
    out: Any,
    grad: Any,
    d_key: Any,
    d_value: Any,
    d_bias: Any,
    parts: int,
    backward: bool,
) -> None:
    """Fills `out` with the output or, going `backward`, with the queries' gradient.

    The other gradients are summed apart for each part and query head, so no two threads write to one place.
    """
    heads = query.shape[1]
    for task in prange(heads * parts):
        head, part = divmod(np.intp(task), parts)
        inputs, layout = (query, key, value, bias), (spans, key_tokens, tokens, longest)
        _one_head(
            head,
            part,
            parts,
            inputs,
            layout,
            (causal, window, scale, cap),
            out,
            grad,
            (d_key, d_value, d_bias),
            backward,
        )
