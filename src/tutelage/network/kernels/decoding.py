"""Attention for one new token in each row, over a cache that is cut into blocks.

A block is read once for all the rows that share it. Each thread keeps a running softmax for every query, as its highest
score, its sum of weights and its weighted sum of values, and the threads' are joined at the end.
"""

from typing import Any

import numpy as np
from numba import njit, prange

from tutelage.network.kernels.launch import parallel_kernel
from tutelage.network.kernels.simd import (
    LANES,
    exp,
    if_less,
    lane_max,
    lane_sum,
    load,
    multiply_add,
    prefetch,
    repeated,
    repeated_from,
    store,
)
from tutelage.network.kernels.tiles import HIDDEN, ROWS, compiled, gather, product, scratch, set_lane, squashed

BLOCK = 128  # keys
_AHEAD = 2  # tokens of each stream that are on their way from memory


@compiled
def _join(running: Any, query: int, values: Any, row: int, highest: float, total: float) -> None:
    """Add the softmax over some more keys, whose weighted values are `values[row]`, to a query's running one."""
    sums, highests, totals = running
    width, top = sums.shape[1], max(highests[query], highest)
    old, new = exp(repeated(highests[query] - top)), exp(repeated(highest - top))
    highests[query], totals[query] = top, lane_max(old * totals[query] + new * total)
    for column in range(0, width, LANES):
        at = query * width + column
        store(sums, at, multiply_add(load(sums, at), old, load(values, row * width + column) * new))


@njit(forceinline=True, _nrt=False)
def _four(slots: Any, index: int, quarter: int, size: int) -> Any:
    """Where a token from each quarter of a block starts. The last token stands in for any beyond it."""
    last = len(slots) - 1
    first, second = slots[min(index, last)], slots[min(index + quarter, last)]
    third, fourth = slots[min(index + 2 * quarter, last)], slots[min(index + 3 * quarter, last)]
    return first * size, second * size, third * size, fourth * size


@njit(forceinline=True, _nrt=False)
def _fetch(states: Any, starts: Any, offset: int, width: int) -> None:
    for column in range(offset, offset + width, 64 // states.itemsize):
        prefetch(states, starts[0] + column)
        prefetch(states, starts[1] + column)
        prefetch(states, starts[2] + column)
        prefetch(states, starts[3] + column)


@compiled
def _score(scores: Any, queries: Any, first_query: int, keys: Any, slots: Any) -> None:
    heads, (_, groups, width), quarter = len(scores), keys.shape, (len(slots) + 3) // 4
    together = heads // groups
    for key in range(quarter):
        at, coming = _four(slots, key, quarter, groups * width), _four(slots, key + _AHEAD, quarter, groups * width)
        for group in range(groups):
            _fetch(keys, coming, group * width, width)
            for head in range(group * together, (group + 1) * together):
                first = second = third = fourth = repeated(0)
                shift = (first_query + head - group) * width
                for column in range(group * width, (group + 1) * width, LANES):
                    query = load(queries, shift + column)
                    first = multiply_add(load(keys, at[0] + column), query, first)
                    second = multiply_add(load(keys, at[1] + column), query, second)
                    third = multiply_add(load(keys, at[2] + column), query, third)
                    fourth = multiply_add(load(keys, at[3] + column), query, fourth)
                own, step = scores[head], np.uintp(quarter)
                to = np.uintp(key)  # unsigned, which spares the check for an index from the end
                own[to], own[to + step] = lane_sum(first), lane_sum(second)
                own[to + step + step], own[to + step + step + step] = lane_sum(third), lane_sum(fourth)


@compiled
def _weigh(result: Any, weights: Any, values: Any, slots: Any) -> None:
    (heads, room), (_, groups, width), quarter = weights.shape, values.shape, (len(slots) + 3) // 4
    together = heads // groups
    for to in range(0, heads * width, LANES):
        store(result, to, repeated(0))
    for key in range(quarter):
        at, coming = _four(slots, key, quarter, groups * width), _four(slots, key + _AHEAD, quarter, groups * width)
        for group in range(groups):
            _fetch(values, coming, group * width, width)
            for head in range(group * together, (group + 1) * together):
                own, shift = head * room + key, (head - group) * width
                first, second = repeated_from(weights, own), repeated_from(weights, own + quarter)
                third, fourth = repeated_from(weights, own + 2 * quarter), repeated_from(weights, own + 3 * quarter)
                for column in range(group * width, (group + 1) * width, LANES):
                    total = multiply_add(load(values, at[0] + column), first, load(result, shift + column))
                    total = multiply_add(load(values, at[1] + column), second, total)
                    total = multiply_add(load(values, at[2] + column), third, total)
                    store(result, shift + column, multiply_add(load(values, at[3] + column), fourth, total))


@compiled
def _one_row(row: int, slots: Any, distance: int, inputs: Any, cap: float, space: Any, running: Any) -> None:
    """All heads of one row, reading memory in four streams. `distance` is from the first key to the query."""
    (queries, keys, values, bias), (scores, result, summary) = inputs, space
    heads, count = len(bias), len(slots)
    _score(scores, queries, row * heads, keys, slots)
    for head in range(heads):
        lanes = range(head * scores.shape[1], head * scores.shape[1] + count, LANES)
        if cap:
            for at in lanes:
                store(scores, at, squashed(load(scores, at), cap) * cap)
        if bias.shape[1]:
            for key in range(count):
                scores[head, key] += bias[head, bias.shape[1] // 2 + distance - key]
        store(scores, head * scores.shape[1] + count, repeated(HIDDEN))
        highest, total = repeated(HIDDEN), repeated(0)
        for at in lanes:
            highest = if_less(highest, load(scores, at), load(scores, at), highest)
        summary[0, head] = lane_max(highest)
        for at in lanes:
            weight = exp(load(scores, at) - summary[0, head])
            store(scores, at, weight)
            total = total + weight
        summary[1, head] = lane_sum(total)
    _weigh(result, scores, values, slots)
    for head in range(heads):
        _join(running, row * heads + head, result, head, summary[0, head], summary[1, head])


@compiled
def _many_rows(rows: Any, slots: Any, inputs: Any, cap: float, space: Any, running: Any) -> None:
    """Rows that all see the whole block, as matrix products with a query in each lane."""
    (queries, keys, values, bias), (own_keys, own_values, columns, weights, result, summary, chosen) = inputs, space
    (_, groups, width), heads, count = keys.shape, len(bias), len(slots)
    together, one, lanes, replace = heads // groups, np.intp(1), np.intp(LANES), np.bool_(False)
    for group in range(groups):
        gather(own_keys, keys, group, slots)
        gather(own_values, values, group, slots)
        for first in range(0, len(rows) * together, LANES):
            tile = min(LANES, len(rows) * together - first)
            for lane in range(tile):
                query = chosen[lane] = (
                    rows[(first + lane) // together] * heads + group * together + (first + lane) % together
                )
                set_lane(columns, lane, queries[query])
            product(weights, own_keys, width, one, columns, count, width, replace)
            highest, total = repeated(HIDDEN), repeated(0)
            for at in range(0, count * LANES, LANES):
                if cap:
                    store(weights, at, squashed(load(weights, at), cap) * cap)
                highest = if_less(highest, load(weights, at), load(weights, at), highest)
            for at in range(0, count * LANES, LANES):
                weight = exp(load(weights, at) - highest)
                store(weights, at, weight)
                total = total + weight
            store(summary, 0, highest)
            store(summary, summary.shape[1], total)
            product(result, weights, one, lanes, own_values, tile, count, replace)
            for lane in range(tile):
                _join(running, chosen[lane], result, lane, summary[0, lane], summary[1, lane])


@njit
def _some_blocks(part: int, parts: int, inputs: Any, plan: Any, window: int, cap: float, running: Any) -> None:
    (_, keys, _, bias), (slots, ends, lengths, blocks, members) = inputs, plan
    (_, groups, width), heads = keys.shape, len(bias)
    result, summary = scratch(max(heads, LANES), width), scratch(2, max(heads, LANES))
    for_one = scratch(heads, BLOCK + LANES), result, summary
    room = (BLOCK + ROWS) * (len(blocks) < len(members))
    tiles = scratch(room, width), scratch(room, width), scratch(width, LANES), scratch(room, LANES)
    for_many = (*tiles, result, summary, np.empty(LANES, np.intp))
    for block in range(part, len(blocks), parts):
        rows, position = members[blocks[block, 0] : blocks[block, 1]], blocks[block, 2]
        start = ends[rows[0]] - lengths[rows[0]] + position
        seen = slots[start : min(start + BLOCK, ends[rows[0]])]
        longest = 0
        for row in rows:
            longest = max(longest, lengths[row])
        plain = not bias.shape[1] and longest - position <= window
        if plain and len(rows) > 1 and 2 * len(rows) * heads >= LANES * groups:
            _many_rows(rows, seen, inputs, cap, for_many, running)
            continue
        for row in rows:
            hidden = max(0, lengths[row] - window - position)
            if hidden < len(seen):
                _one_row(row, seen[hidden:], lengths[row] - 1 - position - hidden, inputs, cap, for_one, running)


@njit
def _start(query: Any, new: Any, cache: Any, slots: Any, ends: Any, scale: float) -> Any:
    """Store the new keys and values, and return the scaled queries."""
    queries, size = scratch(query.shape[0] * query.shape[1], query.shape[2]), cache[0].shape[1] * query.shape[2]
    for at in range(0, query.size, LANES):
        store(queries, at, load(query, at) * scale)
    for row in range(len(new[0])):
        for at in range(0, size, LANES):
            store(cache[0], slots[ends[row] - 1] * size + at, load(new[0], row * size + at))
            store(cache[1], slots[ends[row] - 1] * size + at, load(new[1], row * size + at))
    return queries


@njit
def _running(parts: int, count: int, width: int) -> Any:
    sums, highests = scratch(parts * count, width).reshape(parts, count, width), np.empty((parts, count), np.float32)
    highests[:] = HIDDEN
    return sums, highests, scratch(parts, count)


@compiled
def _finish(out: Any, sums: Any, highests: Any, totals: Any) -> None:
    parts, count, width = sums.shape
    for query in range(count):
        for part in range(1, parts):
            if totals[part, query] != 0:
                first = sums[0], highests[0], totals[0]
                _join(first, query, sums[part], query, highests[part, query], totals[part, query])
        for at in range(query * width, (query + 1) * width, LANES):
            store(out, at, load(sums, at) / totals[0, query])


@parallel_kernel
def attend_blocks(
    out: Any,
    query: Any,
    key: Any,
    value: Any,
    keys: Any,
    values: Any,
    bias: Any,
    slots: Any,
    ends: Any,
    lengths: Any,
    blocks: Any,
    members: Any,
    window: int,
    scale: float,
    cap: float,
    parts: int,
) -> None:
    """Row `r` sees the `lengths[r]` slots before `ends[r]`; `key` and `value`, unless empty, go into its last.

    A block is the range of `members` that share it, and its first position.
    """
    queries = _start(query, (key, value), (keys, values), slots, ends, scale)
    sums, highests, totals = _running(parts, len(queries), query.shape[2])
    for task in prange(parts):
        part = np.intp(task)
        inputs, plan = (queries, keys, values, bias), (slots, ends, lengths, blocks, members)
        _some_blocks(part, parts, inputs, plan, window, cap, (sums[part], highests[part], totals[part]))
    _finish(out, sums, highests, totals)
