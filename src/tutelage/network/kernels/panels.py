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

from itertools import product
from typing import Any

import numpy as np
from llvmlite import ir
from numba import njit, prange, types
from numba.core import cgutils
from numba.extending import intrinsic

from tutelage.network.kernels.launch import parallel_kernel
from tutelage.network.kernels.simd import FLOATS, INTEGERS, LANES, fetch_ahead, fused, pair_sums, spread

TALLEST = 6  # rows whose sums fit in registers
# By a tile's rows, its panels. Few rows wait for memory, which is nearly twice as fast in several streams as in one.
_BREADTHS = (0, 3, 3, 2, 1, 1, 1)
_AHEAD = 768  # bytes of each stream that are on their way
BLOCK = 66  # rows that stay in the cache while the panels pass
_PAIRS, _WORDS = ir.VectorType(ir.IntType(16), 2 * LANES), ir.VectorType(ir.IntType(32), LANES // 2)
_INT64 = ir.IntType(64)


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


def _emit_tile(builder: Any, height: int, breadth: int, dtype: Any, pointers: Any, sizes: Any) -> None:
    """The code for `height` rows of `breadth` panels. Only here can a loop over registers be unrolled."""
    out, rows, row_scales, panels, scales, bias = pointers
    out_width, bias_width, width, step_size, panel_size, scales_size, steps, group, ahead, pace = sizes
    whole = dtype in (types.int8, types.uint8)
    kind = INTEGERS if whole else FLOATS

    def nth(pointer: Any, index: int, stride: Any) -> Any:
        return builder.gep(pointer, [builder.mul(stride, _INT64(index))])

    def vector_at(pointer: Any, index: Any) -> Any:
        return builder.gep(builder.bitcast(pointer, FLOATS.as_pointer()), [index])

    cells = list(product(range(height), range(breadth)))
    sums = {cell: cgutils.alloca_once(builder, kind) for cell in cells}
    targets = {(row, panel): vector_at(nth(out, row, out_width), _INT64(panel)) for row, panel in cells}
    for (row, panel), target in targets.items():
        builder.store(builder.load(vector_at(nth(bias, row, bias_width), _INT64(panel)), align=4), target, align=4)

    with cgutils.for_range_slice(builder, _INT64(0), steps, group) as (first, number):
        for total in sums.values():
            builder.store(kind(None), total)
        last = builder.add(first, group)
        last = builder.select(builder.icmp_signed("<", last, steps), last, steps)
        with cgutils.for_range(builder, last, start=first) as loop:
            for panel in range(breadth):
                start, coming = nth(panels, panel, panel_size), builder.add(ahead, builder.mul(loop.index, pace))
                fetch_ahead(builder, builder.gep(builder.bitcast(start, cgutils.voidptr_t), [coming]))
                vectors = _weights(builder, dtype, start, loop.index)
                for (part, weights), row in product(enumerate(vectors), range(height)):
                    index = builder.add(builder.mul(loop.index, step_size), _INT64(part))
                    inputs = spread(builder, builder.load(builder.gep(nth(rows, row, width), [index])), kind)
                    total = builder.load(sums[row, panel])
                    if whole:
                        total = builder.add(total, pair_sums(builder, builder.bitcast(inputs, _PAIRS), weights))
                    else:
                        total = fused(builder, inputs, weights, total)
                    builder.store(total, sums[row, panel])
        for (row, panel), target in targets.items():
            found, scale = builder.load(sums[row, panel]), FLOATS(1.0)
            if whole:
                row_scale = spread(builder, builder.load(builder.gep(row_scales, [_INT64(row)])), FLOATS)
                scale = builder.fmul(
                    builder.load(vector_at(nth(scales, panel, scales_size), number), align=4), row_scale
                )
                found = builder.sitofp(found, FLOATS)
            builder.store(fused(builder, found, scale, builder.load(target, align=4)), target, align=4)


@intrinsic
def tile(_: Any, height: Any, breadth: Any, arrays: Any, offsets: Any, sizes: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, values: Any) -> None:
        given, places, numbers = (cgutils.unpack_tuple(builder, each) for each in values[2:])
        pointers = [
            builder.gep(context.make_array(kind)(context, builder, array).data, [place])
            for kind, array, place in zip(arrays, given, places, strict=True)
        ]
        for shape in {(rows, panels) for rows in range(1, TALLEST + 1) for panels in (1, _BREADTHS[rows])}:
            tests = (builder.icmp_signed("==", value, _INT64(size)) for value, size in zip(values, shape, strict=False))
            with builder.if_then(builder.and_(*tests)):
                _emit_tile(builder, *shape, arrays[3].dtype, pointers, numbers)

    return types.none(types.intp, types.intp, arrays, offsets, sizes), build


@njit(_nrt=False)
def _some_panels(arrays: Any, group: int, low: int, high: int) -> None:
    out, rows, _, panels, scales, _ = arrays
    (count, width), out_width, (_, steps, length) = rows.shape, out.shape[1], panels.shape
    step_bytes, scales_size = length * panels.itemsize, scales.shape[1] * LANES
    for first in range(0, count, BLOCK):
        last = min(first + BLOCK, count)
        tiles, widest = (last - first + TALLEST - 1) // TALLEST, _BREADTHS[min(last - first, TALLEST)]
        # Between them, a panel's tiles fetch the next panel, so that no tile waits for memory.
        pace, panel = (step_bytes + tiles - 1) // tiles, low
        while panel < high:
            breadth, ahead = widest if panel + widest <= high else 1, steps * step_bytes if tiles > 1 else _AHEAD
            for row in range(first, last, TALLEST):
                column, start = panel * LANES, panel * steps * length
                offsets = row * out_width + column, row * width, row, start, panel * scales_size, column
                sizes = out_width, 0, width, width // steps, steps * length, scales_size, steps, group, ahead, pace
                tile(min(TALLEST, last - row), breadth, arrays, offsets, sizes)
                ahead += steps * pace
            panel += breadth


@parallel_kernel
def multiply(out: Any, rows: Any, row_scales: Any, panels: Any, scales: Any, bias: Any, group: int, parts: int) -> None:
    """`scales` are [panels, groups, LANES], each for `group` steps. Integer `rows` come as pairs in int32."""
    for part in prange(parts):
        low, high = len(panels) * np.intp(part) // parts, len(panels) * (np.intp(part) + 1) // parts
        _some_panels((out, rows, row_scales, panels, scales, bias), group, low, high)
