"""Attention over a KV cache whose tokens may lie in any cells.

A tile is up to 16 queries, one in each lane: a few consecutive tokens of the pass, times the heads
that share a key head. It reads the cells that any of its tokens sees, each with a mask of the
lanes that do, so a prefix that sequences share is read once for all of them.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from tokenrail.kernels.cpu import simd
from tokenrail.kernels.cpu.matmul import WIDTH
from tokenrail.kernels.cpu.simd import (
    FLOATS,
    LANES,
    NEGATIVE_INFINITY,
    Pointer,
    advance,
    helper,
    pointer,
    splat,
)
from tokenrail.kernels.cpu.threads import threaded

# How many sums are kept in registers at once.
_KEYS, _DIMENSIONS = (8, 16) if WIDTH == LANES else (4, 4)
# Past its last cell, a tile's list has this many that no lane sees.
PADDING = 8
_INT64 = ir.IntType(64)

# The query heads, the key heads and the size of a head.
Heads = tuple[int, int, int]
# Addresses: where each tile's entries begin, their cells, and their lanes.
Plan = tuple[int, int, int]


@helper
def plan_tiles(
    positions: np.ndarray, tables: np.ndarray, table_starts: np.ndarray, group: int, window: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Token `t` sees the cells `tables[table_starts[t] + p]`, for `p` up to its position."""
    size = LANES // group
    tiles = (len(positions) + size - 1) // size
    starts = np.zeros(tiles + 1, np.int64)
    cells = np.empty(positions.sum() + len(positions) + PADDING * tiles, np.int32)
    lanes = np.empty(len(cells), np.uint16)
    count = 0
    for tile in range(tiles):
        first, last = tile * size, min((tile + 1) * size, len(positions))
        for position in range(positions[first:last].max() + 1):
            earlier = count
            for token in range(first, last):
                if positions[token] - window < position <= positions[token]:
                    cell, entry = tables[table_starts[token] + position], earlier
                    while entry < count and cells[entry] != cell:
                        entry += 1
                    if entry == count:
                        cells[count], lanes[count] = cell, 0
                        count += 1
                    lanes[entry] |= ((1 << group) - 1) << (token - first) * group
        while (count - starts[tile]) % PADDING:
            cells[count], lanes[count] = cells[count - 1], 0
            count += 1
        starts[tile + 1] = count
    return starts, cells, lanes


def _emit_row(builder: Any, base: Any, cells: Any, index: Any, stride: Any) -> Any:
    cell = builder.sext(builder.load(builder.gep(cells, [index])), _INT64)
    return builder.gep(base, [builder.mul(cell, stride)])


@simd.instruction(types.void, None, types.int64, None, None, types.int64, types.int64, None)
def _score_keys(
    builder: Any,
    queries: Any,
    size: Any,
    keys: Any,
    cells: Any,
    first: Any,
    stride: Any,
    scores: Any,
) -> None:
    entries = [builder.add(first, _INT64(offset)) for offset in range(_KEYS)]
    rows = [_emit_row(builder, keys, cells, entry, stride) for entry in entries]
    sums = [cgutils.alloca_once_value(builder, FLOATS(None)) for _ in rows]
    with cgutils.for_range(builder, size) as loop:
        query = simd.emit_load(builder, queries, builder.mul(loop.index, _INT64(LANES)), FLOATS)
        for row, total in zip(rows, sums, strict=True):
            key = simd.emit_splat(builder, builder.load(builder.gep(row, [loop.index])))
            builder.store(simd.emit_fma(builder, key, query, builder.load(total)), total)
    for entry, total in zip(entries, sums, strict=True):
        simd.emit_store(builder, scores, builder.mul(entry, _INT64(LANES)), builder.load(total))


@simd.instruction(types.void, None, types.int64, types.int64, None, None, types.int64, None)
def _mix_values(
    builder: Any,
    weights: Any,
    first: Any,
    last: Any,
    values: Any,
    cells: Any,
    stride: Any,
    out: Any,
) -> None:
    places = [_INT64(index * LANES) for index in range(_DIMENSIONS)]
    sums = [
        cgutils.alloca_once_value(builder, simd.emit_load(builder, out, at, FLOATS))
        for at in places
    ]
    with cgutils.for_range(builder, last, start=first) as loop:
        weight = simd.emit_load(builder, weights, builder.mul(loop.index, _INT64(LANES)), FLOATS)
        row = _emit_row(builder, values, cells, loop.index, stride)
        for index, total in enumerate(sums):
            value = simd.emit_splat(builder, builder.load(builder.gep(row, [_INT64(index)])))
            builder.store(simd.emit_fma(builder, value, weight, builder.load(total)), total)
    for at, total in zip(places, sums, strict=True):
        simd.emit_store(builder, out, at, builder.load(total))


@helper
def _softmax(scores: Pointer, lanes: Pointer, count: int) -> simd.Vector:
    """Turn scores into weights in place, and return their sum."""
    peak = splat(NEGATIVE_INFINITY)
    for entry in range(count):
        peak = simd.select(lanes[entry], simd.maximum(simd.load(scores, entry * LANES), peak), peak)
    total = splat(0.0)
    for entry in range(count):
        weight = simd.select(
            lanes[entry], simd.exp(simd.load(scores, entry * LANES) - peak), splat(0.0)
        )
        simd.store(scores, entry * LANES, weight)
        total = total + weight
    return total


@threaded
def attend(
    item: int,
    thread: int,
    projected: int,
    tokens: int,
    heads: Heads,
    cache: tuple[int, int, int],
    plan: Plan,
    scratch: tuple[int, int],
    out: int,
) -> None:
    """`item` is a tile and a key head. `cache` is the keys' and values' address, and the cells."""
    query_heads, key_heads, size = heads
    group, tile, head = query_heads // key_heads, item // key_heads, item % key_heads
    first = tile * (LANES // group)
    used = min(LANES // group, tokens - first) * group
    start = pointer(plan[0], np.int64)[tile]
    count = pointer(plan[0], np.int64)[tile + 1] - start
    cells, lanes = pointer(plan[1] + 4 * start, np.int32), pointer(plan[2] + 2 * start, np.uint16)
    keys = advance(pointer(cache[0], np.float32), head * cache[2] * size)
    values = advance(pointer(cache[1], np.float32), head * cache[2] * size)
    across = pointer(scratch[0] + thread * scratch[1], np.float32)
    scores = advance(across, size * LANES)

    for index in range(size):
        simd.store(across, index * LANES, splat(0.0))
    for lane in range(used):
        row = (first + lane // group) * (query_heads + 2 * key_heads) + head * group + lane % group
        for index in range(size):
            across[index * LANES + lane] = pointer(projected, np.float32)[row * size + index]
    for entry in range(0, count, _KEYS):
        _score_keys(across, size, keys, cells, entry, size, scores)
    total = _softmax(scores, lanes, count)

    for index in range(size):
        simd.store(across, index * LANES, splat(0.0))
    for entry in range(0, count, 64):
        last = min(entry + 64, count)
        for index in range(0, size, _DIMENSIONS):
            _mix_values(
                scores,
                entry,
                last,
                advance(values, index),
                cells,
                size,
                advance(across, index * LANES),
            )
    for index in range(size):
        simd.store(across, index * LANES, simd.load(across, index * LANES) / total)
    for lane in range(used):
        row = (first + lane // group) * query_heads + head * group + lane % group
        for index in range(size):
            pointer(out, np.float32)[row * size + index] = across[index * LANES + lane]
