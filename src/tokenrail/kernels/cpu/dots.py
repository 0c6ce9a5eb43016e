"""Each instruction set's way to multiply four bytes by four and add them to a 32-bit sum."""

from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import ir

from tokenrail.kernels.cpu import processor
from tokenrail.kernels.cpu.simd import call_llvm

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


class Dot(NamedTuple):
    name: str
    # The processor must have all features of one of these.
    needs: tuple[str, ...]
    add_steps: Callable[[Any, Any, Steps, int], Any]
    # A register's columns. The weights of `vectors` registers meet `rows` rows at a time.
    lanes: int
    vectors: int
    rows: int
    # Whether 8-bit codes must lose their offset first.
    is_signed: bool = True

    def runs_with(self, features: frozenset[str]) -> bool:
        return any(set(each.split()) <= features for each in self.needs)


# The fastest come first.
DOTS = (
    Dot("avx512_vnni", ("avx512vnni avx512bw",), _vnni, 16, 2, 4, is_signed=False),
    Dot("avx_vnni", ("avxvnni", "avx512vnni avx512vl"), _vnni, 8, 1, 4, is_signed=False),
    Dot("avx512", ("avx512bw",), _pairs, 16, 2, 1),
    Dot("avx2", ("avx2 fma f16c",), _pairs, 8, 1, 2),
    Dot("arm", ("dotprod",), _arm, 4, 2, 2),
    Dot("portable", ("",), _portable, 4, 1, 1),
)
AVAILABLE = [dot for dot in DOTS if dot.runs_with(processor.FEATURES)]
