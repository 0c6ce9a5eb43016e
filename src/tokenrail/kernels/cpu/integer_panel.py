"""One panel of integer weights times a band of rounded rows.

A block's weights are unpacked into registers once, and all rows pass by them. Each output is summed
block by block, however many rows there are.
"""

import functools
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from tokenrail.jit import c_function
from tokenrail.kernels.cpu import activations, processor, simd
from tokenrail.kernels.cpu.dots import Dot
from tokenrail.kernels.cpu.formats import BLOCK, EACH_BYTE, LINE_BYTES, PANEL, STEPS, Format

_BYTE, _INT, _LONG = ir.IntType(8), ir.IntType(32), ir.IntType(64)
_PREFETCH_BYTES = 4096


class _Emitter:
    """Addresses are 64-bit integers."""

    def __init__(self, builder: Any, form: Format, dot: Dot) -> None:
        self._builder, self._form, self._dot = builder, form, dot
        self._ints = ir.VectorType(_INT, dot.lanes)
        self._floats = ir.VectorType(ir.FloatType(), dot.lanes)
        self._loses_offset = form.bits == 8 and dot.is_signed

    def _at(self, address: Any, count: Any, size: int) -> Any:
        count = _LONG(count) if isinstance(count, int) else count
        return self._builder.add(address, self._builder.mul(count, _LONG(size)))

    def _load(self, address: Any, kind: Any) -> Any:
        pointer = self._builder.inttoptr(address, kind.as_pointer())
        return self._builder.load(pointer, typ=kind, align=1)

    def _word(self, record: Any, index: int) -> Any:
        word = self._load(self._at(record, index, 4), _INT)
        return simd.emit_splat(self._builder, word, self._dot.lanes)

    def _each_byte(self, value: int) -> Any:
        return self._ints([value * EACH_BYTE] * self._dot.lanes)

    def _shifted(self, words: Any, left: int) -> Any:
        shift = self._builder.shl if left > 0 else self._builder.lshr
        return shift(words, self._ints([abs(left)] * self._dot.lanes))

    def _codes(self, block: Any, column: Any) -> list[Any]:
        """A vector for each step."""
        builder, form = self._builder, self._form
        first = self._at(self._at(block, form.multiplier_bytes, 1), column, 4)
        lines = [self._load(self._at(first, i, LINE_BYTES), self._ints) for i in range(form.bits)]
        if form.bits == 8:
            flip = self._each_byte(0x80 if self._loses_offset else 0)
            return [builder.xor(line, flip) for line in lines]
        steps, extra = [], form.bits - 4
        for step in range(STEPS):
            low = self._shifted(lines[step % 4], -4 * (step // 4))
            steps.append(builder.and_(low, self._each_byte(15)))
            if extra:
                line, place = divmod(step * extra, 8)
                high = self._shifted(lines[4 + line], 4 - place)
                mask = self._each_byte((1 << extra) - 1 << 4)
                steps[-1] = builder.or_(steps[-1], builder.and_(high, mask))
        return steps

    def _factors(self, chunk: Any, block: Any, column: Any) -> list[Any]:
        """Each group's scale, and then any minimum."""
        builder, form, lanes = self._builder, self._form, self._dot.lanes
        factors = []
        for index in range(form.groups + form.has_minimum):
            field = self._at(chunk, int(index == form.groups), 2 * PANEL)
            halves = self._load(self._at(field, column, 2), ir.VectorType(ir.IntType(16), lanes))
            has_instruction = processor.HAS_FLOAT16 or self._dot.name == "arm"
            factor = simd.emit_widen_float16(builder, halves, has_instruction)
            if form.is_nested:
                field = self._at(self._at(block, index, PANEL), column, 1)
                multipliers = self._load(field, ir.VectorType(_BYTE, lanes))
                factor = builder.fmul(factor, builder.sitofp(multipliers, self._floats))
            factors.append(factor)
        return factors

    def _add_row(self, codes: list[Any], factors: list[Any], record: Any, target: Any) -> Any:
        """The sums at `target`, with this block's share added."""
        builder, form = self._builder, self._form
        total = self._load(target, self._floats)
        base = builder.bitcast(self._word(record, activations.BASE), self._floats)
        steps = [(codes[step], self._word(record, step)) for step in range(STEPS)]
        size = STEPS // form.groups
        for group, start in enumerate(activations.STARTS[0 if self._loses_offset else form.offset]):
            own = steps[group * size : (group + 1) * size]
            sums = self._dot.add_steps(builder, self._word(record, start), own, form.bits)
            scaled = builder.fsub(builder.bitcast(sums, self._floats), base)
            total = simd.emit_fma(builder, scaled, factors[group], total)
        if form.has_minimum:
            inputs = builder.bitcast(self._word(record, activations.TOTAL), self._floats)
            total = simd.emit_fma(builder, inputs, builder.fneg(factors[-1]), total)
        return total

    def _strip(self, chunk: Any, block: Any, first: Any, band: tuple[Any, Any, Any]) -> None:
        """The columns from `first` on that fit the registers, for every row."""
        builder, dot, (records, rows, tile) = self._builder, self._dot, band
        columns = [self._at(first, vector, dot.lanes) for vector in range(dot.vectors)]
        weights = [(self._codes(block, at), self._factors(chunk, block, at)) for at in columns]
        whole = builder.sub(rows, builder.urem(rows, _LONG(dot.rows)))
        for start, end, count in [(_LONG(0), whole, dot.rows), (whole, rows, 1)]:
            with cgutils.for_range_slice(builder, start, end, _LONG(count)) as (index, _):
                results = []
                for row in (self._at(index, each, 1) for each in range(count)):
                    record = self._at(records, row, activations.RECORD_BYTES)
                    for column, (codes, factors) in zip(columns, weights, strict=True):
                        target = self._at(self._at(tile, row, 4 * PANEL), column, 4)
                        results.append((self._add_row(codes, factors, record, target), target))
                # Only now, or LLVM would have to load each record again after a store.
                for total, target in results:
                    builder.store(total, builder.inttoptr(target, total.type.as_pointer()), align=1)

    def panel(self, weights: Any, inputs: Any, records: Any, rows: Any, tile: Any) -> None:
        builder, form, width = self._builder, self._form, self._dot.lanes * self._dot.vectors
        sums = builder.inttoptr(tile, cgutils.voidptr_t)
        cgutils.memset(builder, sums, builder.mul(rows, _LONG(4 * PANEL)), 0)
        with cgutils.for_range(builder, builder.udiv(inputs, _LONG(BLOCK))) as loop:
            blocks = _LONG(form.blocks)
            chunk = self._at(weights, builder.udiv(loop.index, blocks), form.chunk_bytes)
            block = self._at(chunk, builder.urem(loop.index, blocks), form.block_bytes)
            block = self._at(block, form.header_bytes, 1)
            for line in range(0, form.header_bytes + form.block_bytes, 64):
                simd.emit_prefetch(builder, self._at(block, _PREFETCH_BYTES + line, 1), level=1)
            own = self._at(records, builder.mul(loop.index, rows), activations.RECORD_BYTES)
            with cgutils.for_range(builder, _LONG(PANEL // width)) as strip:
                self._strip(chunk, block, builder.mul(strip.index, _LONG(width)), (own, rows, tile))


def emit_panel(form: Format, dot: Dot, builder: Any, *operands: Any) -> None:
    """The operands are those of `_multiply`. The records are `[blocks, rows]`."""
    _Emitter(builder, form, dot).panel(*operands)


# Each format's kernel is `_multiply`, with its own code under this name.
_emitted: Any = None


def _multiply(weights: int, inputs: int, records: int, rows: int, tile: int) -> None:
    _emitted(weights, inputs, records, rows, tile)


@functools.cache
def kernel_for(form: Format, dot: Dot) -> Any:
    """It is compiled only for the formats that a model has."""
    emit = functools.partial(emit_panel, form, dot)
    emitted = simd.instruction(types.void, *[types.int64] * 5)(emit)
    return c_function(_multiply, "_".join(map(str, (*form, dot.name))), _emitted=emitted)
