"""Round a product's inputs to 8 bits, with a power of two as each block's scale.

A block takes one cache line: its 32 codes, and then the 32-bit words named below.

`BASE` is the float `1.5 * 2**23 * scale`, whose last bit is worth one `scale`. Adding an integer to
its bits therefore adds that many scales to its value. So a sum of products that starts from those
bits needs neither converting nor scaling: as a float, it is the result plus `BASE`.
"""

from typing import Any

from llvmlite import ir
from numba import types

from tokenrail.kernels.cpu import simd
from tokenrail.kernels.cpu.formats import BLOCK

RECORD_BYTES = 64
BASE = 8
# Sums of the rounded inputs, as floats, by which minimums are multiplied: of all, and the last 16.
TOTALS = (9, 15)
# Where a sum starts so as to take off a format's offset: by offset, a word for each of its groups.
STARTS = {0: (BASE,), 8: (10,), 16: (11,), 128: (12,), 32: (13, 14)}

_INT = ir.IntType(32)
_FLOATS, _INTS = ir.VectorType(ir.FloatType(), BLOCK), ir.VectorType(_INT, BLOCK)
_NAN = 0x7FC00000


def _emit_base(builder: Any, inputs: Any) -> Any:
    """The bits of `BASE` for the smallest scale that keeps the codes within 127, or of NaN."""
    sizes = builder.and_(builder.bitcast(inputs, _INTS), _INTS([0x7FFFFFFF] * BLOCK))
    peak = simd.call_llvm(builder, f"llvm.vector.reduce.umax.v{BLOCK}i32", _INT, sizes)
    # The peak's exponent, or the next if its mantissa is above 127.5 / 64.
    exponent = builder.lshr(builder.add(peak, _INT(1 << 16)), _INT(23))
    base = builder.or_(builder.shl(builder.add(exponent, _INT(17)), _INT(23)), _INT(1 << 22))
    return builder.select(builder.icmp_unsigned("<", exponent, _INT(230)), base, _INT(_NAN))


@simd.instruction(types.void, None, None)
def round_block(builder: Any, source: Any, record: Any) -> None:
    """`record` points to 32-bit words."""
    inputs = simd.emit_load(builder, source, _INT(0), _FLOATS)
    base = _emit_base(builder, inputs)
    bases = simd.emit_splat(builder, base, BLOCK)
    rounded = builder.fadd(inputs, builder.bitcast(bases, _FLOATS))
    codes = builder.sub(builder.bitcast(rounded, _INTS), bases)
    narrow = builder.trunc(codes, ir.VectorType(ir.IntType(8), BLOCK))
    simd.emit_store(builder, record, _INT(0), narrow)

    halves = [
        simd.call_llvm(builder, "llvm.vector.reduce.add.v16i32", _INT, half)
        for half in (simd.emit_pick(builder, codes, range(at, at + 16)) for at in (0, 16))
    ]
    whole = builder.add(*halves)
    words = {}
    for place, total in zip(TOTALS, (whole, halves[1]), strict=True):
        ends = (builder.bitcast(each, ir.FloatType()) for each in (builder.add(base, total), base))
        words[place] = builder.bitcast(builder.fsub(*ends), _INT)
    for offset, places in STARTS.items():
        for place, total in zip(places, halves if len(places) == 2 else [whole], strict=True):
            words[place] = builder.sub(base, builder.mul(total, _INT(offset)))
    for place, word in words.items():
        builder.store(word, builder.gep(record, [_INT(place)]))
