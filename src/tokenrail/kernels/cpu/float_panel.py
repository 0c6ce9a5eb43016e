"""One panel of float weights times a band of rows.

A panel holds its 32 columns input by input, so a product reads its weights in order. They are F32,
F16 or BF16, and the arithmetic is always float32.
"""

import functools
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from tokenrail.jit import c_function
from tokenrail.kernels.cpu import simd
from tokenrail.kernels.cpu.formats import PANEL
from tokenrail.kernels.cpu.processor import WIDTH
from tokenrail.kernels.cpu.simd import LANES, pointer

# The rows of a tile: as many as the registers hold two sums for.
TILE_ROWS = 8 if WIDTH == 16 else 6
STRIPS = LANES // WIDTH


_WORDS = {"F32": np.uint32, "F16": np.uint16, "BF16": np.uint16}


def _by_columns(data: np.ndarray, kind: str) -> np.ndarray:
    """A view of `[panels, bytes]` as `[panels, 2, STRIPS, WIDTH, inputs]`."""
    words = data.view(_WORDS[kind])
    if kind == "BF16":
        # 32 bits hold a column and the one 16 further on, which a shift and a mask part.
        return words.reshape(len(data), STRIPS, -1, WIDTH, 2).transpose(0, 4, 1, 3, 2)
    return words.reshape(len(data), STRIPS, -1, 2, WIDTH).transpose(0, 3, 1, 4, 2)


def pack(rows: np.ndarray, kind: str, out: np.ndarray) -> None:
    """From `[columns, inputs]`, or the bytes of that, into `[panels, bytes]`."""
    target = _by_columns(out, kind)
    source = rows.view(target.dtype).reshape(target.shape)
    if kind == "BF16":
        # It is several times as quick to pair the halves first, and move whole words.
        pairs = np.left_shift(source[:, 1], 16, dtype=np.uint32) | source[:, 0]
        out.view(np.uint32).reshape(len(out), STRIPS, -1, WIDTH)[:] = pairs.swapaxes(2, 3)
    else:
        target[:] = source


def unpack(data: np.ndarray, kind: str, columns: np.ndarray) -> np.ndarray:
    """The weights of those columns, as `[columns, bytes]`."""
    source = _by_columns(data, kind)
    return np.ascontiguousarray(source[np.unravel_index(columns, source.shape[:4])]).view(np.uint8)


def _emit_strip(builder: Any, rows: int, kind: str, strip: Any, operands: tuple) -> None:
    """Two registers of columns, for each row."""
    source, inputs, weights, upcoming, stride, tile = operands
    int64, int32 = ir.IntType(64), ir.IntType(32)
    floats, ints = ir.VectorType(ir.FloatType(), WIDTH), ir.VectorType(int32, WIDTH)
    sums = [cgutils.alloca_once_value(builder, floats(None)) for _ in range(2 * rows)]
    starts = [builder.gep(source, [builder.mul(inputs, int64(row))]) for row in range(rows)]
    with cgutils.for_range(builder, inputs) as loop:
        step = builder.add(builder.mul(strip, inputs), loop.index)
        simd.emit_prefetch(builder, builder.add(upcoming, builder.mul(step, stride)))
        if kind == "BF16":
            words = simd.emit_load(builder, weights, builder.mul(step, int64(WIDTH)), ints)
            parts = (
                builder.shl(words, ints([16] * WIDTH)),
                builder.and_(words, ints([-65536] * WIDTH)),
            )
            halves = [builder.bitcast(part, floats) for part in parts]
        elif kind == "F16":
            first = builder.gep(weights, [builder.mul(step, int64(WIDTH))])
            shorts = ir.VectorType(ir.IntType(16), WIDTH)
            loads = [simd.emit_load(builder, first, int64(at), shorts) for at in (0, WIDTH // 2)]
            halves = [simd.emit_widen_float16(builder, each) for each in loads]
        else:
            first = builder.gep(weights, [builder.mul(step, int64(2 * WIDTH))])
            halves = [simd.emit_load(builder, first, int64(at), floats) for at in (0, WIDTH)]
        for row, start in enumerate(starts):
            value = simd.emit_splat(builder, builder.load(builder.gep(start, [loop.index])), WIDTH)
            for total, half in zip(sums[2 * row :], halves, strict=False):
                builder.store(simd.emit_fma(builder, value, half, builder.load(total)), total)
    for index, total in enumerate(sums):
        place = builder.add(builder.mul(strip, int64(WIDTH)), int64(index * LANES))
        simd.emit_store(builder, tile, place, builder.load(total))


def _emit_tile(kind: str, builder: Any, rows: Any, *operands: Any) -> None:
    """Meanwhile it prefetches from `upcoming`, `stride` bytes a step."""
    done = builder.append_basic_block()
    choice = builder.switch(rows, done)
    for count in range(1, TILE_ROWS + 1):
        choice.add_case(rows.type(count), case := builder.append_basic_block())
        builder.position_at_end(case)
        with cgutils.for_range(builder, rows.type(STRIPS)) as strip:
            _emit_strip(builder, count, kind, strip.index, operands)
        builder.branch(done)
    builder.position_at_end(done)


# Each kernel is `_multiply`, with its own values under these names.
_tile: Any = None
_WEIGHT_BYTES = 0


def _multiply(weights: int, inputs: int, source: int, rows: int, tile: int) -> None:
    tiles = (rows + TILE_ROWS - 1) // TILE_ROWS
    stride = (2 * WIDTH * _WEIGHT_BYTES + tiles - 1) // tiles
    ahead = weights + (inputs * PANEL * _WEIGHT_BYTES if tiles > 1 else 4096)
    for index in range(tiles):
        # Tiles of even size, as one of a row or two waits on its own sums.
        row = rows * index // tiles
        _tile(
            rows * (index + 1) // tiles - row,
            pointer(source + 4 * row * inputs, np.float32),
            inputs,
            pointer(weights, np.float32),
            ahead + index * STRIPS * inputs * stride,
            stride,
            pointer(tile + 4 * row * PANEL, np.float32),
        )


@functools.cache
def kernel_for(kind: str) -> Any:
    number = types.int64
    operands = (number, None, number, None, number, number, None)
    tile = simd.instruction(types.void, *operands)(functools.partial(_emit_tile, kind))
    weight_bytes = np.dtype(_WORDS[kind]).itemsize
    return c_function(_multiply, kind, _tile=tile, _WEIGHT_BYTES=weight_bytes)
