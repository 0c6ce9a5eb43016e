"""One panel of integer weights times a band of rounded rows.

A block's weights are unpacked into registers once, and all rows pass by them. Each output is summed
block by block, however many rows there are.
"""

import functools
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils

from tokenrail.jit import c_function
from tokenrail.kernels.cpu import activations, processor, simd
from tokenrail.kernels.cpu.dots import Dot
from tokenrail.kernels.cpu.formats import BLOCK, EACH_BYTE, LINE_BYTES, PANEL, STEPS, TABLES, Format

_BYTE, _INT, _LONG = ir.IntType(8), ir.IntType(32), ir.IntType(64)
_PREFETCH_BYTES = 4096


class _Weights(NamedTuple):
    """A block of one register's columns, unpacked."""

    codes: list[Any]
    scales: list[Any]
    minimums: list[Any]


class _Emitter:
    """Writes the code of one format's kernel. Addresses are 64-bit integers."""

    def __init__(self, builder: Any, form: Format, dot: Dot) -> None:
        self._builder, self._form, self._dot = builder, form, dot
        self._ints = ir.VectorType(_INT, dot.lanes)
        self._floats = ir.VectorType(ir.FloatType(), dot.lanes)
        # A record has no room for the starts of Q3_K, whose codes so move up to be like Q6_K's.
        self._lift = 3 if form.offset == 4 else 0
        # The bits and the offset of the unpacked codes.
        self._bits = form.bits + self._lift + (4 if form.shares_multipliers else 0)
        if form.table:
            self._bits = form.offset.bit_length()
        self._offset = 0 if self._bits == 8 and dot.is_signed else form.offset << self._lift
        # A second group has sums of its own, which with several rows would spill the registers.
        self._rows = dot.rows if form.groups == 1 or dot.is_arm else 1

    def _at(self, address: Any, count: Any, size: int) -> Any:
        count = _LONG(count) if isinstance(count, int) else count
        return self._builder.add(address, self._builder.mul(count, _LONG(size)))

    def _load(self, address: Any, kind: Any) -> Any:
        pointer = self._builder.inttoptr(address, kind.as_pointer())
        return self._builder.load(pointer, typ=kind, align=1)

    def _word(self, record: Any, index: int) -> Any:
        word = self._load(self._at(record, index, 4), _INT)
        return simd.emit_splat(self._builder, word, self._dot.lanes)

    def _float(self, record: Any, index: int) -> Any:
        return self._builder.bitcast(self._word(record, index), self._floats)

    def _each(self, value: int) -> Any:
        return self._ints([value] * self._dot.lanes)

    def _shifted(self, words: Any, left: int) -> Any:
        shift = self._builder.shl if left > 0 else self._builder.lshr
        return shift(words, self._each(abs(left)))

    def _codes(self, block: Any, column: Any) -> list[Any]:
        """Unpack a block's codes into bytes, with a vector for each step."""
        builder, form = self._builder, self._form
        first = self._at(self._at(block, form.multiplier_bytes, 1), column, 4)
        lines = [self._load(self._at(first, i, LINE_BYTES), self._ints) for i in range(form.bits)]
        if form.bits == 8:
            flip = self._each((form.offset - self._offset) * EACH_BYTE)
            return [builder.xor(line, flip) for line in lines]
        steps = []
        for step in range(STEPS):
            codes = self._each(0)
            for piece in form.pieces(step):
                place = piece.in_code + self._lift
                bits = self._shifted(lines[piece.line], place - piece.in_line)
                codes = builder.or_(codes, builder.and_(bits, self._each(piece.mask << place)))
            if form.table:
                values = [value + self._offset for value in TABLES[form.table]]
                codes = self._dot.look_up(builder, values, codes)
            steps.append(codes)
        return steps

    def _header(self, chunk: Any, index: int, column: Any) -> Any:
        """A chunk's scale, or at index 1 its minimum."""
        builder, lanes = self._builder, self._dot.lanes
        if self._form.has_exponent:
            exponents = self._load(self._at(chunk, column, 1), ir.VectorType(_BYTE, lanes))
            # The two scales below 2 ** -126 become 0, as some processors are slow on subnormals.
            operands = builder.zext(exponents, self._ints), self._each(1)
            biased = simd.call_llvm(builder, f"llvm.usub.sat.v{lanes}i32", self._ints, *operands)
            return builder.bitcast(self._shifted(biased, 23), self._floats)
        field = self._at(self._at(chunk, index, 2 * PANEL), column, 2)
        halves = self._load(field, ir.VectorType(ir.IntType(16), lanes))
        return simd.emit_widen_float16(builder, halves, processor.HAS_FLOAT16 or self._dot.is_arm)

    def _multipliers(self, block: Any, place: int, column: Any) -> Any:
        field = self._at(self._at(block, place, PANEL), column, 1)
        multipliers = self._load(field, ir.VectorType(_BYTE, self._dot.lanes))
        return self._builder.sext(multipliers, self._ints)

    def _times(self, factor: Any, multipliers: Any) -> Any:
        return self._builder.fmul(factor, self._builder.sitofp(multipliers, self._floats))

    def _weights(self, chunk: Any, block: Any, column: Any) -> _Weights:
        builder, form = self._builder, self._form
        codes, scale = self._codes(block, column), self._header(chunk, 0, column)
        minimums = [self._header(chunk, 1, column)] if form.has_minimum else []
        if not form.is_nested:
            return _Weights(codes, [scale], minimums)
        places = range(form.multiplier_bytes // PANEL)
        multipliers = [self._multipliers(block, place, column) for place in places]
        if form.shares_multipliers:
            return self._folded(_Weights(codes, [scale], minimums), multipliers)
        if self._lift:
            scale = builder.fmul(scale, self._floats([0.5**self._lift] * self._dot.lanes))
        scales = [self._times(scale, each) for each in multipliers[: form.groups]]
        return _Weights(codes, scales, [self._times(each, multipliers[-1]) for each in minimums])

    def _folded(self, plain: _Weights, multipliers: list[Any]) -> _Weights:
        """Multiply Q2_K's codes by their scales' multipliers, so that a row needs one sum."""
        builder, shorts = self._builder, ir.VectorType(ir.IntType(16), 2 * self._dot.lanes)
        codes = []
        for step, each in enumerate(plain.codes):
            low = builder.and_(multipliers[2 * step // STEPS], self._each(15))
            # A product is at most 45, so none runs over into the next byte.
            factors = (each, builder.or_(low, self._shifted(low, 16)))
            product = builder.mul(*(builder.bitcast(factor, shorts) for factor in factors))
            codes.append(builder.bitcast(product, self._ints))
        first, second = (builder.and_(self._shifted(m, -4), self._each(15)) for m in multipliers)
        # The first meets the total of all inputs, so the second half needs only the difference.
        parts = (first, builder.sub(second, first))
        minimums = [self._times(plain.minimums[0], part) for part in parts]
        return _Weights(codes, plain.scales, minimums)

    def _sums(self, codes: list[Any], records: list[Any], group: int, groups: int) -> list[Any]:
        """Each row's integer products with one group of a block, added to the bits of `BASE`."""
        builder, dot, size = self._builder, self._dot, STEPS // groups
        steps = range(group * size, (group + 1) * size)
        start = activations.STARTS[self._offset][group] if self._offset else activations.BASE
        starts = [self._word(record, start) for record in records]
        if dot.add_two_rows and len(records) == 2:
            words = ir.VectorType(_INT, size)
            rows = [self._load(self._at(record, steps[0], 4), words) for record in records]
            return dot.add_two_rows(builder, starts, [codes[step] for step in steps], rows)
        return [
            dot.add_steps(
                builder, sums, [(codes[i], self._word(row, i)) for i in steps], self._bits
            )
            for sums, row in zip(starts, records, strict=True)
        ]

    def _add_rows(self, weights: _Weights, records: list[Any], targets: list[Any]) -> list[Any]:
        """The sums at each row's target, with this block's share added."""
        builder, count, totals = self._builder, len(weights.scales), []
        groups = [self._sums(weights.codes, records, group, count) for group in range(count)]
        for record, target, *sums in zip(records, targets, *groups, strict=True):
            total, base = self._load(target, self._floats), self._float(record, activations.BASE)
            for each, scale in zip(sums, weights.scales, strict=True):
                scaled = builder.fsub(builder.bitcast(each, self._floats), base)
                total = simd.emit_fma(builder, scaled, scale, total)
            for word, minimum in zip(activations.TOTALS, weights.minimums, strict=False):
                inputs = self._float(record, word)
                total = simd.emit_fma(builder, inputs, builder.fneg(minimum), total)
            totals.append(total)
        return totals

    def _strip(self, chunk: Any, block: Any, first: Any, band: tuple[Any, Any, Any]) -> None:
        """Multiply the columns from `first` on that fit the registers, for every row."""
        builder, dot, (records, rows, tile) = self._builder, self._dot, band
        columns = [self._at(first, vector, dot.lanes) for vector in range(dot.vectors)]
        weights = [self._weights(chunk, block, column) for column in columns]
        odd = builder.urem(rows, _LONG(self._rows))
        # Single rows come first, as `add_two_rows` then may reorder the codes in their registers.
        for start, end, count in [(_LONG(0), odd, 1), (odd, rows, self._rows)]:
            with cgutils.for_range_slice(builder, start, end, _LONG(count)) as (index, _):
                results: list[tuple[Any, Any]] = []
                together = count if dot.add_two_rows else 1
                for at in range(0, count, together):
                    taken = [self._at(index, at + each, 1) for each in range(together)]
                    inputs = [self._at(records, row, activations.RECORD_BYTES) for row in taken]
                    for column, each in zip(columns, weights, strict=True):
                        top = self._at(tile, column, 4)
                        targets = [self._at(top, row, 4 * PANEL) for row in taken]
                        results += zip(self._add_rows(each, inputs, targets), targets, strict=True)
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
    if dot.is_arm:
        # LLVM may not know that the processor has these. llvmlite's `add` takes no such attribute.
        features = ",".join("+" + each for each in ["neon", *dot.needs[0].split()])
        set.add(builder.function.attributes, f'"target-features"="{features}"')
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
