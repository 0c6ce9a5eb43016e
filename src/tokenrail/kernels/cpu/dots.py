"""Each instruction set's way to multiply four bytes by four and add them to a 32-bit sum.

Each also has its way to look bytes up in a table. All give the same integers.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from llvmlite import ir

from tokenrail.kernels.cpu import processor
from tokenrail.kernels.cpu.simd import call_llvm, emit_pick

_BYTE, _SHORT = ir.IntType(8), ir.IntType(16)
# Vectors of 32-bit words: a step's weights, and its activations in every lane.
Steps = list[tuple[Any, Any]]


def _as(builder: Any, words: Any, item: Any) -> Any:
    return builder.bitcast(words, ir.VectorType(item, words.type.count * 32 // item.width))


def _vnni(builder: Any, sums: Any, steps: Steps, bits: int) -> Any:
    name = f"llvm.x86.avx512.vpdpbusd.{32 * sums.type.count}"
    for weights, inputs in steps:
        sums = call_llvm(builder, name, sums.type, sums, weights, inputs)
    return sums


def _pairs(builder: Any, sums: Any, steps: Steps, bits: int) -> Any:
    """Products are added in 16 bits, for as many steps as cannot overflow."""
    lanes = sums.type.count
    shorts = ir.VectorType(_SHORT, 2 * lanes)
    multiply, widen = (
        ("llvm.x86.avx2.pmadd.ub.sw", "llvm.x86.avx2.pmadd.wd")
        if lanes == 8
        else ("llvm.x86.avx512.pmaddubs.w.512", "llvm.x86.avx512.pmaddw.d.512")
    )
    together = 1 << max(7 - bits, 0)
    for first in range(0, len(steps), together):
        partial = None
        for step in steps[first : first + together]:
            weights, inputs = (_as(builder, each, _BYTE) for each in step)
            if bits == 8:
                weights, inputs = _move_sign(builder, weights, inputs)
            product = call_llvm(builder, multiply, shorts, weights, inputs)
            partial = builder.add(partial, product) if partial else product
        ones = shorts([1] * shorts.count)
        sums = builder.add(sums, call_llvm(builder, widen, sums.type, partial, ones))
    return sums


def _move_sign(builder: Any, weights: Any, inputs: Any) -> tuple[Any, Any]:
    """The instruction takes its first bytes as unsigned."""
    kind = weights.type
    is_negative = builder.icmp_signed("<", weights, kind(None))
    sizes = builder.select(is_negative, builder.sub(kind(None), weights), weights)
    if kind.count == 32:
        return sizes, call_llvm(builder, "llvm.x86.avx2.psign.b", kind, inputs, weights)
    return sizes, builder.select(is_negative, builder.sub(kind(None), inputs), inputs)


def _arm(builder: Any, sums: Any, steps: Steps, bits: int) -> Any:
    for step in steps:
        factors = (_as(builder, each, _BYTE) for each in step)
        sums = call_llvm(builder, "llvm.aarch64.neon.sdot.v4i32.v16i8", sums.type, sums, *factors)
    return sums


def _arm_two_rows(builder: Any, starts: list[Any], codes: list[Any], rows: list[Any]) -> list[Any]:
    """Multiply two rows by two columns over two steps with each instruction.

    `starts` and the result have a vector for each row. A row is a vector of its steps' words.
    """
    words, name = starts[0].type, "llvm.aarch64.neon.smmla.v4i32.v16i8"
    halves = []
    for column in (0, 2):
        sums = emit_pick(builder, starts[0], (0, 1, 4, 5), starts[1])
        for step in range(0, len(codes), 2):
            other = step + len(codes)
            inputs = emit_pick(builder, rows[0], (step, step + 1, other, other + 1), rows[1])
            order = (column, column + 4, column + 1, column + 5)
            weights = emit_pick(builder, codes[step], order, codes[step + 1])
            factors = (_as(builder, each, _BYTE) for each in (inputs, weights))
            sums = call_llvm(builder, name, words, sums, *factors)
        halves.append(sums)
    return [emit_pick(builder, halves[0], row, halves[1]) for row in ((0, 1, 4, 5), (2, 3, 6, 7))]


def _portable(builder: Any, sums: Any, steps: Steps, bits: int) -> Any:
    lanes = sums.type.count
    shorts = ir.VectorType(_SHORT, 2 * lanes)
    eight, sixteen = shorts([8] * shorts.count), sums.type([16] * lanes)

    def halves(words: Any) -> list[Any]:
        both = _as(builder, words, _SHORT)
        return [builder.ashr(builder.shl(both, eight), eight), builder.ashr(both, eight)]

    for weights, inputs in steps:
        even, odd = map(builder.mul, halves(weights), halves(inputs))
        pairs = builder.bitcast(builder.add(even, odd), sums.type)
        sums = builder.add(sums, builder.ashr(builder.shl(pairs, sixteen), sixteen))
        sums = builder.add(sums, builder.ashr(pairs, sixteen))
    return sums


def _pshufb(builder: Any, table: Any, indices: Any) -> Any:
    name = "llvm.x86.avx2.pshuf.b" if table.type.count == 32 else "llvm.x86.avx512.pshuf.b.512"
    return call_llvm(builder, name, table.type, table, indices)


def _tbl(builder: Any, table: Any, indices: Any) -> Any:
    return call_llvm(builder, "llvm.aarch64.neon.tbl1.v16i8", table.type, table, indices)


def _byte_by_byte(builder: Any, table: Any, indices: Any) -> Any:
    found = table
    for lane in map(ir.IntType(32), range(table.type.count)):
        value = builder.extract_element(table, builder.extract_element(indices, lane))
        found = builder.insert_element(found, value, lane)
    return found


class Dot(NamedTuple):
    name: str
    # The processor must have all features of one of these.
    needs: tuple[str, ...]
    add_steps: Callable[[Any, Any, Steps, int], Any]
    shuffle: Callable[[Any, Any, Any], Any]
    # A register's columns. The weights of `vectors` registers meet `rows` rows at a time.
    lanes: int
    vectors: int
    rows: int
    # Whether 8-bit codes must lose their offset first.
    is_signed: bool = True
    # What takes the place of `add_steps` where rows come in twos.
    add_two_rows: Callable[[Any, list[Any], list[Any], list[Any]], list[Any]] | None = None

    @property
    def is_arm(self) -> bool:
        return self.add_steps is _arm

    def look_up(self, builder: Any, values: Sequence[int], codes: Any) -> Any:
        """Replace each byte of a vector of words by that one of 16 values."""
        indices = _as(builder, codes, _BYTE)
        table = indices.type(list(values) * (indices.type.count // 16))
        return builder.bitcast(self.shuffle(builder, table, indices), codes.type)

    def runs_with(self, features: frozenset[str]) -> bool:
        return any(set(each.split()) <= features for each in self.needs)


# The fastest come first.
DOTS = (
    Dot("avx512_vnni", ("avx512vnni avx512bw",), _vnni, _pshufb, 16, 2, 4, is_signed=False),
    Dot("avx_vnni", ("avxvnni", "avx512vnni avx512vl"), _vnni, _pshufb, 8, 1, 4, is_signed=False),
    Dot("avx512", ("avx512bw",), _pairs, _pshufb, 16, 2, 1),
    Dot("avx2", ("avx2 fma f16c",), _pairs, _pshufb, 8, 1, 2),
    Dot("arm_i8mm", ("dotprod i8mm",), _arm, _tbl, 4, 2, 2, add_two_rows=_arm_two_rows),
    Dot("arm", ("dotprod",), _arm, _tbl, 4, 2, 2),
    Dot("portable", ("",), _portable, _byte_by_byte, 4, 1, 1),
)
AVAILABLE = [dot for dot in DOTS if dot.runs_with(processor.FEATURES)]
