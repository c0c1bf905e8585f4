"""Matrix products with weights laid out in panels of LANES outputs, which are read once and in order.

A panel's type says what it holds for each step along the inputs:

| type | step | layout |
|---|---|---|
| float32 | 1 input | LANES weights |
| int32 | 1 input | bf16, with output `i` in a word's low half and `i + LANES / 2` in its high half |
| int8 | 2 inputs | LANES pairs |
| uint8 | 4 inputs | LANES pairs of bytes, with the first two inputs in the low nibbles |

Integer weights meet inputs of 16 bits. That doubles the products in an instruction, and unlike 8 bits it has room for
the outliers in a language model's activations.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import njit, prange, types
from numba.core import cgutils
from numba.extending import intrinsic

from tutelage.network.kernels.launch import parallel_kernel
from tutelage.network.kernels.simd import FLOATS, INTEGERS, LANES, fetch_ahead, fused, pair_sums, spread

_TALLEST = 6  # rows whose sums fit in registers
_BLOCK = 66  # rows that stay in the cache while the panels pass
_PAIRS, _WORDS = ir.VectorType(ir.IntType(16), 2 * LANES), ir.VectorType(ir.IntType(32), LANES // 2)
_INT64 = ir.IntType(64)


def _at(builder: Any, pointer: Any, index: Any, kind: Any) -> Any:
    return builder.bitcast(builder.gep(pointer, [index]), kind.as_pointer())


def _weights(builder: Any, dtype: Any, panel: Any, step: Any) -> list[Any]:
    """One step of a panel, as a vector for each 32 bits of input that it multiplies."""

    def read(kind: Any) -> Any:
        return builder.load(builder.gep(builder.bitcast(panel, kind.as_pointer()), [step]), align=4)

    if dtype == types.float32:
        return [read(FLOATS)]
    if dtype == types.int32:
        words = read(_WORDS)
        halves = builder.shl(words, _WORDS(16)), builder.and_(words, _WORDS(-65536))
        return [builder.bitcast(builder.shuffle_vector(*halves, INTEGERS(list(range(LANES)))), FLOATS)]
    pairs = builder.sext(read(ir.VectorType(ir.IntType(8), 2 * LANES)), _PAIRS)
    if dtype == types.int8:
        return [pairs]
    return [builder.ashr(builder.shl(pairs, _PAIRS(12)), _PAIRS(12)), builder.ashr(pairs, _PAIRS(4))]


def _emit_tile(builder: Any, height: int, dtype: Any, pointers: Any, sizes: Any) -> None:
    """The code for `height` rows of one panel's outputs. Only here can a loop over registers be unrolled."""
    (out, rows, row_scales, panel, scales, bias), (out_width, width, steps, group, ahead, pace) = pointers, sizes
    whole = dtype in (types.int8, types.uint8)
    kind = INTEGERS if whole else FLOATS
    sums = [cgutils.alloca_once(builder, kind) for _ in range(height)]
    targets = [_at(builder, out, builder.mul(out_width, _INT64(row)), FLOATS) for row in range(height)]
    starts = [builder.gep(rows, [builder.mul(width, _INT64(row))]) for row in range(height)]
    for target in targets:
        builder.store(builder.load(builder.bitcast(bias, FLOATS.as_pointer()), align=4), target, align=4)

    with cgutils.for_range_slice(builder, _INT64(0), steps, group) as (first, number):
        for total in sums:
            builder.store(kind(None), total)
        last = builder.add(first, group)
        last = builder.select(builder.icmp_signed("<", last, steps), last, steps)
        with cgutils.for_range(builder, last, start=first) as loop:
            coming = builder.add(ahead, builder.mul(loop.index, pace))
            fetch_ahead(builder, builder.gep(builder.bitcast(panel, cgutils.voidptr_t), [coming]))
            vectors = _weights(builder, dtype, panel, loop.index)
            for part, weights in enumerate(vectors):
                index = builder.add(builder.mul(loop.index, _INT64(len(vectors))), _INT64(part))
                for start, total in zip(starts, sums, strict=True):
                    inputs = spread(builder, builder.load(builder.gep(start, [index])), kind)
                    if whole:
                        added = builder.add(
                            builder.load(total), pair_sums(builder, builder.bitcast(inputs, _PAIRS), weights)
                        )
                    else:
                        added = fused(builder, inputs, weights, builder.load(total))
                    builder.store(added, total)
        for row, (total, target) in enumerate(zip(sums, targets, strict=True)):
            found, before = builder.load(total), builder.load(target, align=4)
            if whole:
                scale = builder.load(_at(builder, scales, builder.mul(number, _INT64(LANES)), FLOATS), align=4)
                scale = builder.fmul(
                    scale, spread(builder, builder.load(builder.gep(row_scales, [_INT64(row)])), FLOATS)
                )
                builder.store(fused(builder, builder.sitofp(found, FLOATS), scale, before), target, align=4)
            else:
                builder.store(builder.fadd(found, before), target, align=4)


@intrinsic
def _tile(_: Any, height: Any, arrays: Any, offsets: Any, sizes: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, values: Any) -> None:
        given, places, numbers = (cgutils.unpack_tuple(builder, each) for each in values[1:])
        pointers = [
            builder.gep(context.make_array(kind)(context, builder, array).data, [place])
            for kind, array, place in zip(arrays, given, places, strict=True)
        ]
        for rows in range(1, _TALLEST + 1):
            with builder.if_then(builder.icmp_signed("==", values[0], _INT64(rows))):
                _emit_tile(builder, rows, arrays[3].dtype, pointers, numbers)

    return types.none(types.intp, arrays, offsets, sizes), build


@njit(_nrt=False)
def _some_panels(arrays: Any, group: int, low: int, high: int) -> None:
    out, rows, _, panels, scales, _ = arrays
    (count, width), out_width, (_, steps, length) = rows.shape, out.shape[1], panels.shape
    step_bytes = length * panels.itemsize
    for first in range(0, count, _BLOCK):
        last = min(first + _BLOCK, count)
        tiles = (last - first + _TALLEST - 1) // _TALLEST
        # Between them, a panel's tiles fetch the next panel, so that no tile waits for memory.
        pace = (step_bytes + tiles - 1) // tiles
        for panel in range(low, high):
            ahead = steps * step_bytes if tiles > 1 else 2048
            for row in range(first, last, _TALLEST):
                column = panel * LANES
                offsets = (
                    row * out_width + column,
                    row * width,
                    row,
                    panel * steps * length,
                    column * scales.shape[1],
                    column,
                )
                _tile(min(_TALLEST, last - row), arrays, offsets, (out_width, width, steps, group, ahead, pace))
                ahead += steps * pace


@parallel_kernel
def multiply(out: Any, rows: Any, row_scales: Any, panels: Any, scales: Any, bias: Any, group: int, parts: int) -> None:
    """`scales` are [panels, groups, LANES], each for `group` steps. Integer `rows` come as pairs in int32."""
    for part in prange(parts):
        low, high = len(panels) * np.intp(part) // parts, len(panels) * (np.intp(part) + 1) // parts
        _some_panels((out, rows, row_scales, panels, scales, bias), group, low, high)
