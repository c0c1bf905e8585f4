"""A vector of floats for numba, so that a kernel decides what stays in registers. Nothing here checks bounds."""

import math
import operator
from typing import Any

import torch
from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

_CAPABILITY = torch.backends.cpu.get_cpu_capability()
LANES = 32 if _CAPABILITY == "AVX512" else 16  # two registers on x86
_PAIR_SUMS = {"AVX2": "llvm.x86.avx2.pmadd.wd", "AVX512": "llvm.x86.avx512.pmaddw.d.512"}
FLOATS, INTEGERS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(ir.IntType(32), LANES)
_HALVES = ir.VectorType(ir.IntType(16), LANES)
_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in a float's last bits
_LOG2_E, _LN2_HIGH = 1 / math.log(2), 0.693359375
_LN2_LOW = math.log(2) - _LN2_HIGH


class _Vector(types.Type):
    pass


_VECTOR = _Vector("tutelage_vector")


@register_model(_Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, FLOATS)


def spread(builder: Any, scalar: Any, kind: Any) -> Any:
    first = builder.insert_element(kind(ir.Undefined), scalar, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, INTEGERS(None))


def fused(builder: Any, *vectors: Any) -> Any:
    """The code for `first * second + third`."""
    kind = ir.FunctionType(FLOATS, [FLOATS] * 3)
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, f"llvm.fmuladd.v{LANES}f32"), vectors)


def fetch_ahead(builder: Any, pointer: Any) -> None:
    """The code that asks for a cache line. The address need not be valid."""
    kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, *[ir.IntType(32)] * 3])
    function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    builder.call(function, [builder.bitcast(pointer, cgutils.voidptr_t), *map(ir.IntType(32), (0, 3, 1))])


def pair_sums(builder: Any, first: Any, second: Any) -> Any:
    """The code that multiplies two vectors of 16-bit integers and adds each pair of neighbours, in 32 bits."""

    def pick(left: Any, right: Any, indices: range) -> Any:
        return builder.shuffle_vector(left, right, ir.VectorType(ir.IntType(32), len(indices))(list(indices)))

    if name := _PAIR_SUMS.get(_CAPABILITY):
        kind = ir.FunctionType(ir.VectorType(ir.IntType(32), LANES // 2), [_HALVES] * 2)
        function = cgutils.get_or_insert_function(builder.module, kind, name)
        registers = (range(LANES), range(LANES, 2 * LANES))
        halves = [builder.call(function, [pick(each, each, lanes) for each in (first, second)]) for lanes in registers]
        return pick(halves[0], halves[1], range(LANES))
    wide = ir.VectorType(ir.IntType(32), 2 * LANES)
    products = builder.mul(builder.sext(first, wide), builder.sext(second, wide))
    return builder.add(*(pick(products, products, range(start, 2 * LANES, 2)) for start in (0, 1)))


def _vectors(context: Any, builder: Any, signature: Any, values: Any) -> list[Any]:
    """Each argument as a vector, with a number repeated in every lane."""
    return [
        value if kind == _VECTOR else spread(builder, context.cast(builder, value, kind, types.float32), FLOATS)
        for kind, value in zip(signature.args, values, strict=True)
    ]


def _address(context: Any, builder: Any, kind: Any, array: Any, offset: Any) -> Any:
    start = context.make_array(kind)(context, builder, array).data
    pointee = FLOATS if kind.dtype == types.float32 else _HALVES
    return builder.bitcast(builder.gep(start, [offset]), pointee.as_pointer())


@intrinsic
def load(_: Any, array: Any, offset: Any) -> Any:
    """From a flat offset in an array of float32, or of int16 that holds bf16."""

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        loaded = builder.load(_address(context, builder, array, *values), align=2)
        if array.dtype == types.float32:
            return loaded
        return builder.bitcast(builder.shl(builder.zext(loaded, INTEGERS), INTEGERS(16)), FLOATS)

    return _VECTOR(array, types.intp), build


@intrinsic
def store(_: Any, array: Any, offset: Any, vector: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, values: Any) -> None:
        stored = values[2]
        if array.dtype != types.float32:  # to the nearest bf16, and to the even one on a tie
            bits = builder.bitcast(stored, INTEGERS)
            odd = builder.and_(builder.lshr(bits, INTEGERS(16)), INTEGERS(1))
            rounded = builder.lshr(builder.add(builder.add(bits, odd), INTEGERS(0x7FFF)), INTEGERS(16))
            stored = builder.trunc(rounded, _HALVES)
        builder.store(stored, _address(context, builder, array, *values[:2]), align=2)

    return types.none(array, types.intp, vector), build


@intrinsic
def prefetch(_: Any, array: Any, offset: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, values: Any) -> None:
        fetch_ahead(builder, _address(context, builder, array, *values))

    return types.none(array, types.intp), build


@intrinsic
def repeated(_: Any, number: Any) -> Any:
    return _VECTOR(number), lambda *call: _vectors(*call)[0]


@intrinsic
def repeated_from(_: Any, array: Any, offset: Any) -> Any:
    """One float32 at a flat offset, in every lane."""

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        start = context.make_array(array)(context, builder, values[0]).data
        return spread(builder, builder.load(builder.gep(start, [values[1]])), FLOATS)

    return _VECTOR(array, types.intp), build


@intrinsic
def lane_numbers(_: Any) -> Any:
    return _VECTOR(), lambda *_: FLOATS([float(lane) for lane in range(LANES)])


@intrinsic
def multiply_add(_: Any, first: Any, second: Any, addend: Any) -> Any:
    def build(context: Any, builder: Any, *call: Any) -> Any:
        return fused(builder, *_vectors(context, builder, *call))

    return _VECTOR(first, second, addend), build


@intrinsic
def if_less(_: Any, left: Any, right: Any, then: Any, otherwise: Any) -> Any:
    def build(context: Any, builder: Any, *call: Any) -> Any:
        left, right, then, otherwise = _vectors(context, builder, *call)
        return builder.select(builder.fcmp_ordered("<", left, right), then, otherwise)

    return _VECTOR(left, right, then, otherwise), build


def _across_lanes(operation: str) -> Any:
    @intrinsic
    def reduce(_: Any, vector: Any) -> Any:
        def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            start = [ir.FloatType()(-0.0)] if operation == "fadd" else []
            kind = ir.FunctionType(ir.FloatType(), [each.type for each in (*start, *values)])
            function = cgutils.get_or_insert_function(
                builder.module, kind, f"llvm.vector.reduce.{operation}.v{LANES}f32"
            )
            return builder.call(
                function, [*start, *values], fastmath=("reassoc", "nnan") if not start else ("reassoc",)
            )

        return types.float32(vector), build

    return reduce


lane_sum, lane_max = _across_lanes("fadd"), _across_lanes("fmax")


@intrinsic
def _power_of_two(_: Any, rounded: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        exponent = builder.add(builder.bitcast(values[0], INTEGERS), INTEGERS(127))
        return builder.bitcast(builder.shl(exponent, INTEGERS(23)), FLOATS)

    return _VECTOR(rounded), build


def _define(symbol: Any, instruction: str) -> None:
    @intrinsic
    def apply(_: Any, left: Any, right: Any) -> Any:
        def build(context: Any, builder: Any, *call: Any) -> Any:
            return getattr(builder, instruction)(*_vectors(context, builder, *call))

        return _VECTOR(left, right), build

    @overload(symbol)
    def on_vectors(left, right):  # type: ignore[no-untyped-def]  # numba wants the lambda's signature exactly
        return (lambda left, right: apply(left, right)) if _VECTOR in (left, right) else None


for _symbol, _instruction in (("add", "fadd"), ("sub", "fsub"), ("mul", "fmul"), ("truediv", "fdiv")):
    _define(getattr(operator, _symbol), _instruction)


@njit(forceinline=True)
def exp(power: Any) -> Any:
    """To fp32's precision. Below -60 it is 0, which keeps slow subnormal numbers out of later products."""
    power = if_less(80.0, power, 80.0, power)
    rounded = multiply_add(power, _LOG2_E, _ROUNDER)
    whole = rounded - _ROUNDER
    rest = multiply_add(whole, -_LN2_LOW, multiply_add(whole, -_LN2_HIGH, power))
    series = repeated(1 / 720)
    for coefficient in (1 / 120, 1 / 24, 1 / 6, 1 / 2, 1.0, 1.0):
        series = multiply_add(series, rest, coefficient)
    return if_less(power, -60.0, 0.0, series * _power_of_two(rounded))
