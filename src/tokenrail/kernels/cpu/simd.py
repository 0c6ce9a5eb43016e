"""Raw pointers and a vector of 16 floats for numba code.

numba's auto-vectoriser gives up on bit tests and reductions, so the kernels spell their vectors
out. LLVM maps one to an AVX-512 register, two AVX2 registers or four NEON ones.
"""

import operator
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from tokenrail.kernels.cpu.processor import HAS_FLOAT16

LANES = 16
NEGATIVE_INFINITY = np.float32(-np.inf)
# A fit of 2**x on [-0.5, 0.5], the highest power first.
_EXP2_SERIES = (0.00956051021, 0.0559170392, 0.240249811, 0.693121968, 0.999999191)

FLOATS = ir.VectorType(ir.FloatType(), LANES)
INTS = ir.VectorType(ir.IntType(32), LANES)
_SHORTS = ir.VectorType(ir.IntType(16), LANES)
_FLAGS = ir.VectorType(ir.IntType(1), LANES)

# What numba and LLVM types a value has is only known while numba compiles.
Pointer = Any
Vector = Any

helper = njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)


class _VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__(name="float32x16")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, FLOATS)


VECTOR = _VectorType()


def instruction(result: Any, *operands: Any) -> Callable[[Callable[..., Any]], Any]:
    """Make `emit(builder, *values)` callable from numba code. A None operand takes any type."""

    def define(emit: Callable[..., Any]) -> Any:
        def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            given = zip(cgutils.unpack_tuple(builder, values[0]), signature.args[0], strict=True)
            cast = [
                context.cast(builder, value, given_type, wanted or given_type)
                for (value, given_type), wanted in zip(given, operands, strict=True)
            ]
            emitted = emit(builder, *cast)
            return context.get_dummy_value() if result is types.void else emitted

        @intrinsic
        def typed(typing_context: Any, *given: Any) -> Any:
            return result(types.StarArgTuple.from_types(given)), lower

        return typed

    return define


def call_llvm(builder: Any, name: str, result: Any, *values: Any, **options: Any) -> Any:
    signature = ir.FunctionType(result, [value.type for value in values])
    function = cgutils.get_or_insert_function(builder.module, signature, name)
    return builder.call(function, values, **options)


def emit_call(builder: Any, address: Any, *operands: Any) -> None:
    """Call the C function at that address."""
    signature = ir.FunctionType(ir.VoidType(), [each.type for each in operands])
    builder.call(builder.inttoptr(address, signature.as_pointer()), operands)


def emit_splat(builder: Any, value: Any, lanes: int = LANES) -> Any:
    int32 = ir.IntType(32)
    first = builder.insert_element(ir.VectorType(value.type, lanes)(ir.Undefined), value, int32(0))
    return builder.shuffle_vector(first, first, ir.VectorType(int32, lanes)(None))


def emit_pick(builder: Any, vector: Any, lanes: Iterable[int], second: Any = None) -> Any:
    """These lanes, of `vector` and then `second`."""
    order = list(lanes)
    indices = ir.VectorType(ir.IntType(32), len(order))(order)
    return builder.shuffle_vector(vector, second or vector, indices)


def emit_prefetch(builder: Any, address: Any, level: int = 2, is_for_writing: bool = False) -> None:
    """Into the cache of that level."""
    options = map(ir.IntType(32), (int(is_for_writing), 4 - level, 1))
    line = builder.inttoptr(address, cgutils.voidptr_t)
    call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), line, *options)


def emit_fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return call_llvm(builder, f"llvm.fmuladd.v{a.type.count}f32", a.type, a, b, c)


def emit_load(builder: Any, base: Any, index: Any, vector_type: Any) -> Any:
    address = builder.bitcast(builder.gep(base, [index]), vector_type.as_pointer())
    return builder.load(address, typ=vector_type, align=1)


def emit_store(builder: Any, base: Any, index: Any, value: Any) -> None:
    address = builder.bitcast(builder.gep(base, [index]), value.type.as_pointer())
    builder.store(value, address, align=1)


def constant_ints(value: int) -> Any:
    return INTS([value] * LANES)


def _define_operator(python_operator: Any, llvm_name: str) -> None:
    @type_callable(python_operator)
    def type_call(context: Any) -> Any:
        return lambda a, b: VECTOR if a == VECTOR and b == VECTOR else None

    @lower_builtin(python_operator, _VectorType, _VectorType)
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return getattr(builder, llvm_name)(*values)


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")

splat = instruction(VECTOR, types.float32)(emit_splat)
fma = instruction(VECTOR, VECTOR, VECTOR, VECTOR)(emit_fma)
store = instruction(types.void, None, types.int64, VECTOR)(emit_store)


@intrinsic
def pointer(typing_context: Any, address: Any, dtype: Any) -> Any:
    """The integer `address` as a pointer to items of the numpy scalar type `dtype`."""
    result = types.CPointer(dtype.instance_type)

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.inttoptr(values[0], context.get_value_type(result))

    return result(types.int64, dtype), lower


@instruction(types.voidptr, types.int64)
def void_pointer(builder: Any, address: Any) -> Any:
    return builder.inttoptr(address, cgutils.voidptr_t)


@instruction(types.CPointer(types.float32), None, types.int64)
def advance(builder: Any, base: Any, count: Any) -> Any:
    return builder.gep(base, [count])


@instruction(VECTOR, None, types.int64)
def load(builder: Any, base: Any, index: Any) -> Any:
    return emit_load(builder, base, index, FLOATS)


@instruction(VECTOR, None, types.int64)
def load_bfloat16(builder: Any, base: Any, index: Any) -> Any:
    bits = builder.zext(emit_load(builder, base, index, _SHORTS), INTS)
    return builder.bitcast(builder.shl(bits, constant_ints(16)), FLOATS)


def emit_widen_float16(builder: Any, halves: Any, has_instruction: bool = HAS_FLOAT16) -> Any:
    """`halves` is a vector of 16-bit integers."""
    lanes = halves.type.count
    floats, ints = ir.VectorType(ir.FloatType(), lanes), ir.VectorType(ir.IntType(32), lanes)
    if has_instruction:
        return builder.fpext(builder.bitcast(halves, ir.VectorType(ir.HalfType(), lanes)), floats)

    def each(value: int) -> Any:
        return ints([value] * lanes)

    bits = builder.zext(halves, ints)
    shifted = builder.shl(builder.and_(bits, each(0x7FFF)), each(13))
    finite = builder.fmul(builder.bitcast(shifted, floats), floats([2.0**112] * lanes))
    magnitude = builder.select(
        builder.icmp_unsigned(">=", shifted, each(0x7C00 << 13)),
        builder.or_(shifted, each(0x7F800000)),
        builder.bitcast(finite, ints),
    )
    sign = builder.shl(builder.and_(bits, each(0x8000)), each(16))
    return builder.bitcast(builder.or_(magnitude, sign), floats)


@instruction(types.void, None, types.int64, VECTOR)
def store_float16(builder: Any, base: Any, index: Any, vector: Any) -> None:
    """Only for a processor that has the instruction. What is too large becomes the largest."""
    if HAS_FLOAT16:
        for relation, limit in ((">", 65504.0), ("<", -65504.0)):
            bound = FLOATS([limit] * LANES)
            vector = builder.select(builder.fcmp_ordered(relation, vector, bound), bound, vector)
        halves = builder.fptrunc(vector, ir.VectorType(ir.HalfType(), LANES))
        emit_store(builder, base, index, halves)


@instruction(VECTOR, None, types.int64)
def load_float16(builder: Any, base: Any, index: Any) -> Any:
    return emit_widen_float16(builder, emit_load(builder, base, index, _SHORTS))


@instruction(types.float32, types.uint16)
def widen_float16(builder: Any, half: Any) -> Any:
    lane = ir.IntType(32)(0)
    halves = builder.insert_element(_SHORTS(None), half, lane)
    return builder.extract_element(emit_widen_float16(builder, halves), lane)


def _emit_maximum(builder: Any, a: Any, b: Any) -> Any:
    """The larger of each pair; `b` where `a` is NaN."""
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


maximum = instruction(VECTOR, VECTOR, VECTOR)(_emit_maximum)


@instruction(VECTOR, VECTOR, types.float32, types.float32)
def clamp(builder: Any, vector: Any, lowest: Any, highest: Any) -> Any:
    """Bring each lane within those bounds. NaN stays."""
    for relation, limit in (("<", lowest), (">", highest)):
        bound = emit_splat(builder, limit)
        vector = builder.select(builder.fcmp_ordered(relation, vector, bound), bound, vector)
    return vector


def _emit_fold(builder: Any, vector: Any, combine: Callable[[Any, Any], Any]) -> Any:
    width = LANES
    while width > 1:
        width //= 2
        order = ir.VectorType(ir.IntType(32), width)
        low = builder.shuffle_vector(vector, vector, order(list(range(width))))
        high = builder.shuffle_vector(vector, vector, order(list(range(width, 2 * width))))
        vector = combine(low, high)
    return builder.extract_element(vector, ir.IntType(32)(0))


@instruction(types.float32, VECTOR)
def lane_sum(builder: Any, vector: Any) -> Any:
    return _emit_fold(builder, vector, builder.fadd)


@instruction(types.float32, VECTOR)
def lane_max(builder: Any, vector: Any) -> Any:
    return _emit_fold(builder, vector, lambda a, b: _emit_maximum(builder, a, b))


@instruction(types.int64, VECTOR, VECTOR)
def at_least(builder: Any, a: Any, b: Any) -> Any:
    """One bit per lane, set where `a >= b`."""
    flags = builder.bitcast(builder.fcmp_ordered(">=", a, b), ir.IntType(LANES))
    return builder.zext(flags, ir.IntType(64))


@instruction(VECTOR, types.uint16, VECTOR, VECTOR)
def select(builder: Any, bits: Any, chosen: Any, otherwise: Any) -> Any:
    """`chosen` in the lanes whose bit is set."""
    return builder.select(builder.bitcast(bits, _FLAGS), chosen, otherwise)


@instruction(types.int64, types.uint64)
def count_bits(builder: Any, bits: Any) -> Any:
    return builder.ctpop(bits)


@instruction(types.int64, types.uint64)
def lowest_bit(builder: Any, bits: Any) -> Any:
    return builder.cttz(bits, ir.IntType(1)(0))


@instruction(types.int64, None, types.int64)
def nonzero_words(builder: Any, base: Any, index: Any) -> Any:
    """One bit for each of 16 32-bit words, set where the word is not zero."""
    flags = builder.icmp_unsigned("!=", emit_load(builder, base, index, INTS), constant_ints(0))
    return builder.zext(builder.bitcast(flags, ir.IntType(LANES)), ir.IntType(64))


@instruction(types.float32, types.int32)
def float_from_bits(builder: Any, bits: Any) -> Any:
    return builder.bitcast(bits, ir.FloatType())


@instruction(types.int32, types.float32)
def bits_of_float(builder: Any, value: Any) -> Any:
    return builder.bitcast(value, ir.IntType(32))


@instruction(VECTOR, VECTOR)
def exp(builder: Any, x: Any) -> Any:
    """e**x within 3e-7 for x in [-87, 87]. It is 0 below that range and saturates above."""

    def floats(value: float) -> Any:
        return FLOATS([value] * LANES)

    x = builder.select(builder.fcmp_ordered(">", x, floats(87.0)), floats(87.0), x)
    # Adding 1.5 * 2**23 rounds to an integer, which lands in the low bits of the mantissa.
    rounder = floats(1.5 * 2**23)
    shifted = emit_fma(builder, x, floats(1.4426950408889634), rounder)
    power = builder.fsub(shifted, rounder)
    # ln 2 in two parts, so that the first product is exact.
    rest = emit_fma(builder, power, floats(-0.693359375), x)
    rest = emit_fma(builder, power, floats(2.12194440e-4), rest)
    series = floats(1 / 720)
    for coefficient in (1 / 120, 1 / 24, 1 / 6, 1 / 2, 1.0, 1.0):
        series = emit_fma(builder, series, rest, floats(coefficient))
    exponent = builder.add(builder.bitcast(shifted, INTS), constant_ints(127))
    scale = builder.bitcast(builder.shl(exponent, constant_ints(23)), FLOATS)
    underflows = builder.fcmp_ordered("<", x, floats(-87.0))
    return builder.select(underflows, floats(0.0), builder.fmul(series, scale))


@helper
def sigmoid(x: Vector) -> Vector:
    return splat(1.0) / (splat(1.0) + exp(splat(0.0) - x))


@intrinsic
def stack_floats(typing_context: Any) -> Any:
    """Room for 32 vectors on the calling function's stack."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        room = cgutils.alloca_once(builder, FLOATS, size=32)
        return builder.bitcast(room, ir.FloatType().as_pointer())

    return types.CPointer(types.float32)(), lower


@instruction(types.void, types.int64)
def prefetch(builder: Any, address: Any) -> None:
    emit_prefetch(builder, address)


@instruction(types.void, None, types.int64)
def prefetch_float(builder: Any, base: Any, index: Any) -> None:
    emit_prefetch(builder, builder.ptrtoint(builder.gep(base, [index]), ir.IntType(64)))


@instruction(types.void, types.int64)
def prefetch_to_write(builder: Any, address: Any) -> None:
    emit_prefetch(builder, address, level=1, is_for_writing=True)


@instruction(VECTOR, types.uint32, VECTOR)
def keep_allowed(builder: Any, bits: Any, logits: Any) -> Any:
    """-inf for NaN, and in the lanes whose bit is clear. AVX2 has no quick way to use `select`."""
    lanes = builder.and_(emit_splat(builder, bits), INTS([1 << lane for lane in range(LANES)]))
    lowest = FLOATS([-np.inf] * LANES)
    is_forbidden = builder.icmp_unsigned("==", lanes, constant_ints(0))
    return builder.select(is_forbidden, lowest, _emit_maximum(builder, logits, lowest))


@instruction(VECTOR, VECTOR)
def exp2_of_negative(builder: Any, x: Any) -> Any:
    """2**x within 4e-6, for x <= 0, in half the steps of `exp`. It is 0 below -126.5."""
    x = _emit_maximum(builder, x, FLOATS([-127.0] * LANES))
    rounder = FLOATS([1.5 * 2**23 + 127] * LANES)
    shifted = builder.fadd(x, rounder)
    rest = builder.fsub(x, builder.fsub(shifted, rounder))
    series = FLOATS([_EXP2_SERIES[0]] * LANES)
    for coefficient in _EXP2_SERIES[1:]:
        series = emit_fma(builder, series, rest, FLOATS([coefficient] * LANES))
    power = builder.shl(builder.bitcast(shifted, INTS), constant_ints(23))
    return builder.fmul(series, builder.bitcast(power, FLOATS))
