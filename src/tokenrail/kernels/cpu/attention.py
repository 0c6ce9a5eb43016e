"""Attention over a KV cache whose tokens may lie in any cells.

A thread takes a run of queries that share a key head. They belong to one sequence, or to several
with a common prefix. It copies a block of keys and values out of the cache once for the whole run,
and multiplies a tile of a few queries at a time with it, under an online softmax.

Blocks begin at fixed positions, and a query's sums go through them in order. So its result does
not depend on its tile, its run, or whether its prefix is shared.
"""

import itertools
from typing import Any

import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import register_jitable

from tokenrail.kernels.cpu import simd
from tokenrail.kernels.cpu.processor import HAS_FLOAT16, WIDTH
from tokenrail.kernels.cpu.simd import (
    LANES,
    NEGATIVE_INFINITY,
    Pointer,
    advance,
    helper,
    pointer,
    splat,
)
from tokenrail.kernels.cpu.threads import threaded

# The keys of a block, the queries of a tile, and the most queries of a run.
BLOCK, _TILE, _RUN = 64, 6, 192
# A softmax's peak starts finite, so that a query which sees none of a block's keys makes no NaN.
_LOWEST = np.float32(-3e38)
# It is put so far above the highest score, in base 2, that it seldom has to move again.
_HEADROOM = np.float32(4)
_LOG2_E = np.float32(np.log2(np.e))
_LONG = ir.IntType(64)
_FLOATS = ir.VectorType(ir.FloatType(), WIDTH)

# A token of a pass: its row, its position, and where its sequence's table starts. The tokens of a
# group follow one another, and their tables have the first `shared` cells in common. A token also
# sees `ahead` later ones in a layer with no sliding window, and `ahead_in_window` in the others.
_FIELDS = ("row", "position", "table", "group", "shared", "ahead", "ahead_in_window")
TOKEN = np.dtype([(name, np.int64) for name in _FIELDS])
NO_WINDOW = 1 << 40
# The query heads, the key heads and the size of a head.
Heads = tuple[int, int, int]
# The addresses of the keys and of the values, the cells, and the bytes of a number.
Cache = tuple[int, int, int, int]
# The address of some floats, and how many lie between one row and the next.
Rows = tuple[Pointer, int]


def _emit_product(builder: Any, height: int, operands: tuple) -> None:
    (left, left_stride), (right, right_stride), (out, out_stride) = (
        cgutils.unpack_tuple(builder, each) for each in operands[:3]
    )
    depth, width, adds = operands[3:]

    def row_of(floats: Any, row: Any, stride: Any) -> Any:
        return builder.gep(floats, [builder.mul(row, stride)])

    def columns(first: Any, end: Any, vectors: int) -> None:
        places = [_LONG(each * WIDTH) for each in range(vectors)]
        with cgutils.for_range_slice(builder, first, end, _LONG(vectors * WIDTH)) as (column, _):
            own_right, own_out = builder.gep(right, [column]), builder.gep(out, [column])
            rows = [row_of(own_out, _LONG(row), out_stride) for row in range(height)]
            targets = list(itertools.product(rows, places))
            sums = [cgutils.alloca_once_value(builder, _FLOATS(None)) for _ in targets]
            with builder.if_then(adds):
                for total, target in zip(sums, targets, strict=True):
                    builder.store(simd.emit_load(builder, *target, _FLOATS), total)
            with cgutils.for_range(builder, depth) as step:
                seen_row = row_of(own_right, step.index, right_stride)
                seen = [simd.emit_load(builder, seen_row, place, _FLOATS) for place in places]
                for row in range(height):
                    factor = builder.gep(row_of(left, _LONG(row), left_stride), [step.index])
                    factor = simd.emit_splat(builder, builder.load(factor), WIDTH)
                    for total, vector in zip(sums[row * vectors :], seen, strict=False):
                        added = simd.emit_fma(builder, factor, vector, builder.load(total))
                        builder.store(added, total)
            for total, target in zip(sums, targets, strict=True):
                simd.emit_store(builder, *target, builder.load(total))

    # A whole tile's sums take three quarters of the registers, of which there are twice `WIDTH`.
    vectors = WIDTH // 4 if height > 2 else min(WIDTH // height, BLOCK // WIDTH)
    whole = builder.sub(width, builder.urem(width, _LONG(vectors * WIDTH)))
    columns(_LONG(0), whole, vectors)
    columns(whole, width, LANES // WIDTH)


@simd.instruction(types.void, types.int64, *[None] * 3, *[types.int64] * 2, types.boolean)
def _product(builder: Any, height: Any, *operands: Any) -> None:
    done = builder.append_basic_block()
    choice = builder.switch(height, done)
    for count in range(1, _TILE + 1):
        choice.add_case(_LONG(count), case := builder.append_basic_block())
        builder.position_at_end(case)
        _emit_product(builder, count, operands)
        builder.branch(done)
    builder.position_at_end(done)


@helper
def _multiply(
    height: int, left: Rows, right: Rows, out: Rows, depth: int, width: int, adds: bool
) -> None:
    """Store or add `[height, depth] @ [depth, width]`. The width is a multiple of the lanes."""
    _product(height, left, right, out, depth, width, adds)


def _emit_transposed(builder: Any, rows: list[Any]) -> list[Any]:
    """Transpose a square of `WIDTH` floats a side."""
    rows, step = list(rows), 1
    while step < WIDTH:
        # Swap the two off-diagonal squares of `step` a side, in each square of twice that.
        lows = [WIDTH + lane - step if lane & step else lane for lane in range(WIDTH)]
        highs = [lane + step for lane in lows]
        for upper in (row for row in range(WIDTH) if not row & step):
            a, b = rows[upper], rows[upper + step]
            rows[upper] = simd.emit_pick(builder, a, lows, b)
            rows[upper + step] = simd.emit_pick(builder, a, highs, b)
        step *= 2
    return rows


def _emit_vector(builder: Any, address: Any, index: Any, number_bytes: int) -> Any:
    """Load `WIDTH` numbers from the `index`-th on, as float32."""
    item = ir.FloatType() if number_bytes == 4 else ir.IntType(16)
    base = builder.inttoptr(address, item.as_pointer())
    loaded = simd.emit_load(builder, base, index, ir.VectorType(item, WIDTH))
    return loaded if number_bytes == 4 else simd.emit_widen_float16(builder, loaded)


@simd.instruction(types.void, types.int64, None, *[types.int64] * 3, None)
def _gather_columns(
    builder: Any, cache: Any, cells: Any, last: Any, size: Any, number_bytes: Any, out: Any
) -> None:
    """Copy `WIDTH` cells' rows to columns of `[size, BLOCK]`. The `last` cell is repeated."""
    addresses = []
    for key in map(_LONG, range(WIDTH)):
        place = builder.select(builder.icmp_signed("<", key, last), key, last)
        cell = builder.sext(builder.load(builder.gep(cells, [place])), _LONG)
        addresses.append(builder.add(cache, builder.mul(cell, builder.mul(size, number_bytes))))
    for kind in (2, 4) if HAS_FLOAT16 else (4,):
        with (
            builder.if_then(builder.icmp_signed("==", number_bytes, _LONG(kind))),
            cgutils.for_range_slice(builder, _LONG(0), size, _LONG(WIDTH)) as (at, _),
        ):
            rows = [_emit_vector(builder, address, at, kind) for address in addresses]
            for index, column in enumerate(_emit_transposed(builder, rows)):
                place = builder.mul(builder.add(at, _LONG(index)), _LONG(BLOCK))
                simd.emit_store(builder, out, place, column)


@helper
def _gather_rows(
    cache: int, cells: Pointer, count: int, size: int, number_bytes: int, out: Pointer
) -> None:
    """Copy `count` cells' rows, as float32."""
    for key in range(count):
        row = cache + cells[key] * size * number_bytes
        for at in range(0, size, LANES):
            if HAS_FLOAT16 and number_bytes == 2:
                simd.store(out, key * size + at, simd.load_float16(pointer(row, np.uint16), at))
            else:
                simd.store(out, key * size + at, simd.load(pointer(row, np.float32), at))


@helper
def _prefetch(cache: int, cells: Pointer, first: int, end: int, row_bytes: int) -> None:
    for key in range(first, end):
        row = cache + cells[key] * row_bytes
        for line in range(row, row + row_bytes, 64):
            simd.prefetch(line)


@helper
def _hide(scores: Pointer, first: int, end: int) -> None:
    """Mask a block's scores, but for those from `first` to `end`."""
    for key in range(0, BLOCK, LANES):
        low, high = min(max(first - key, 0), LANES), min(max(end - key, 0), LANES)
        is_seen = ((1 << high) - 1) >> low << low
        hidden = simd.select(is_seen, simd.load(scores, key), splat(NEGATIVE_INFINITY))
        simd.store(scores, key, hidden)


@njit(error_model="numpy", forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True)
def _weigh(scores: Pointer, state: Pointer, size: int) -> None:
    """Turn a query's scores for a block, which are in base 2, into weights.

    `state` is its mixed values, a sum of weights for each lane, and its peak in all lanes.
    """
    peak = highest = simd.load(state, size + LANES)
    for key in range(0, BLOCK, LANES):
        highest = simd.maximum(simd.load(scores, key), highest)
    if simd.at_least(peak, highest) != (1 << LANES) - 1:
        highest = splat(simd.lane_max(highest) + _HEADROOM)
        peak, decay = highest, simd.exp2_of_negative(peak - highest)
        simd.store(state, size + LANES, peak)
        for at in range(0, size + LANES, LANES):
            simd.store(state, at, simd.load(state, at) * decay)
    total = simd.load(state, size)
    for key in range(0, BLOCK, LANES):
        weights = simd.exp2_of_negative(simd.load(scores, key) - peak)
        simd.store(scores, key, weights)
        total = total + weights
    simd.store(state, size, total)


@register_jitable
def _query_floats(size: int) -> int:
    """What a thread keeps of a query: itself, a block's scores, and the state of its softmax."""
    return size + BLOCK + size + 2 * LANES


def scratch_bytes(size: int) -> int:
    """For one thread: a block of keys or values, and a run's queries and their ranges."""
    return 4 * (BLOCK * size + _RUN * _query_floats(size)) + 16 * _RUN


@helper
def _attend_to_keys(
    queries: Pointer,
    ranges: Pointer,
    count: int,
    size: int,
    cache: tuple[int, int, int],
    table: int,
    keys: tuple[int, int],
    block: Pointer,
) -> None:
    """Take `count` queries through the positions from `keys[0]` to `keys[1]` of one table.

    `ranges` has two numbers for each query: the first position that it sees, and the end of those.
    The ends are in order, unless all lie past those keys. `cache` is the addresses of one head's
    keys and values, and the bytes of a number.
    """
    stride, row_bytes, earliest = _query_floats(size), size * cache[2], ranges[0]
    for query in range(count):
        earliest = min(earliest, ranges[2 * query])
    low, done = max(earliest, keys[0]) // BLOCK * BLOCK, 0
    for address in (cache[0], cache[1]):
        _prefetch(address, pointer(table, np.int32), low, min(low + BLOCK, keys[1]), row_bytes)
    for start in range(low, keys[1], BLOCK):
        cells, length = pointer(table + 4 * start, np.int32), min(keys[1] - start, BLOCK)
        while ranges[2 * done + 1] <= start:
            done += 1
        # Each tile prefetches its share of the next block, so that memory works while it does.
        share, next_end = BLOCK * _TILE // (count - done) + 1, min(keys[1] - start, 2 * BLOCK)

        for key in range(0, (length + LANES - 1) // LANES * LANES, WIDTH):
            own = pointer(table + 4 * (start + key), np.int32)
            _gather_columns(cache[0], own, length - 1 - key, size, cache[2], advance(block, key))
        for index, first in enumerate(range(done, count, _TILE)):
            ahead = BLOCK + index * share
            _prefetch(cache[0], cells, ahead, min(ahead + share, next_end), row_bytes)
            height, tile = min(count - first, _TILE), advance(queries, first * stride)
            columns, scores = (block, np.int64(BLOCK)), (advance(tile, size), stride)
            seen = min(ranges[2 * (first + height) - 1] - start, length)
            width = (seen + LANES - 1) // LANES * LANES
            _multiply(height, (tile, stride), columns, scores, size, width, np.bool_(False))
            for query in range(first, first + height):
                begin, end = ranges[2 * query] - start, min(ranges[2 * query + 1] - start, length)
                row = advance(queries, query * stride + size)
                if begin > 0 or end < BLOCK:
                    _hide(row, begin, end)
                _weigh(row, advance(row, BLOCK), size)

        _gather_rows(cache[1], cells, length, size, cache[2], block)
        for index, first in enumerate(range(done, count, _TILE)):
            ahead = BLOCK + index * share
            _prefetch(cache[1], cells, ahead, min(ahead + share, next_end), row_bytes)
            height, tile = min(count - first, _TILE), advance(queries, first * stride)
            weights, states = (advance(tile, size), stride), (advance(tile, size + BLOCK), stride)
            seen = min(ranges[2 * (first + height) - 1] - start, length)
            _multiply(height, weights, (block, size), states, seen, size, np.bool_(True))


@helper
def plan_runs(tokens: np.ndarray, heads: Heads, threads: int) -> np.ndarray:
    """Find where each run begins, and the last ends, among one key head's queries."""
    sharing = heads[0] // heads[1]
    starts, longest = np.empty(len(tokens) * sharing + 1, np.int64), _RUN
    # They are the longest of which each thread gets a few.
    while True:
        count = first = 0
        for end in range(1, len(tokens) + 1):
            if end == len(tokens) or tokens[end].group != tokens[first].group:
                tiles = ((end - first) * sharing + _TILE - 1) // _TILE
                runs = (tiles * _TILE + longest - 1) // longest
                for run in range(runs):
                    starts[count + run] = first * sharing + tiles * run // runs * _TILE
                count, first = count + runs, end
        if count * heads[1] >= 2 * threads or longest <= _TILE:
            starts[count] = len(tokens) * sharing
            return starts[: count + 1]
        longest //= 2


@threaded
def attend(
    item: int,
    thread: int,
    projected: tuple[int, int, int],
    heads: Heads,
    cache: Cache,
    window: int,
    sinks: int,
    plan: tuple[np.ndarray, np.ndarray, int],
    scratch: tuple[int, int],
    out: int,
) -> None:
    """Attend for one key head and run.

    `projected` is the queries' address, a row's floats, and the column of any gates of the output.
    `sinks` is the address of a score for each head that takes weight but has no value, or 0.
    `plan` is the `TOKEN`s, the runs' starts, and the address of the tables.
    """
    (query_heads, key_heads, size), (tokens, starts, tables) = heads, plan
    sharing, stride = query_heads // key_heads, _query_floats(size)
    head, run = divmod(item, len(starts) - 1)
    begin, end = starts[run], starts[run + 1]
    ranges = pointer(scratch[0] + thread * scratch[1], np.int64)
    block = pointer(scratch[0] + thread * scratch[1] + 16 * _RUN, np.float32)
    queries = advance(block, BLOCK * size)
    offset = head * cache[2] * size * cache[3]
    own_cache = (cache[0] + offset, cache[1] + offset, cache[3])

    for query in range(begin, end):
        token, own = tokens[query // sharing], advance(queries, (query - begin) * stride)
        ahead = token.ahead if window == NO_WINDOW else token.ahead_in_window
        ranges[2 * (query - begin)] = token.position + 1 - window
        ranges[2 * (query - begin) + 1] = token.position + 1 + ahead
        place = token.row * projected[1] + (head * sharing + query % sharing) * size
        for at in range(0, size, LANES):
            loaded = simd.load(pointer(projected[0], np.float32), place + at)
            simd.store(own, at, loaded * splat(_LOG2_E))
        for at in range(size + BLOCK, stride - LANES, LANES):
            simd.store(own, at, splat(0.0))
        simd.store(own, stride - LANES, splat(_LOWEST))
        if sinks:
            sink = pointer(sinks, np.float32)[head * sharing + query % sharing]
            simd.store(own, stride - 2 * LANES, splat(1 / LANES))
            simd.store(own, stride - LANES, splat(sink * _LOG2_E))

    table, shared = tokens[begin // sharing].table, tokens[begin // sharing].shared // BLOCK * BLOCK
    keys = (np.int64(0), shared)
    _attend_to_keys(queries, ranges, end - begin, size, own_cache, tables + 4 * table, keys, block)
    # Each sequence goes on alone after the prefix.
    first = begin
    for last in range(begin, end):
        token = tokens[last // sharing]
        if last + 1 == end or tokens[(last + 1) // sharing].table != token.table:
            own, count = advance(queries, (first - begin) * stride), last + 1 - first
            own_ranges = pointer(scratch[0] + thread * scratch[1] + 16 * (first - begin), np.int64)
            table, keys = tables + 4 * token.table, (shared, own_ranges[2 * count - 1])
            _attend_to_keys(own, own_ranges, count, size, own_cache, table, keys, block)
            first = last + 1

    for query in range(begin, end):
        state = advance(queries, (query - begin) * stride + size + BLOCK)
        total = splat(simd.lane_sum(simd.load(state, size)))
        row, column = tokens[query // sharing].row, (head * sharing + query % sharing) * size
        gates = pointer(projected[0] + 4 * (row * projected[1] + projected[2]), np.float32)
        for at in range(0, size, LANES):
            value = simd.load(state, at) / total
            if projected[2]:
                value = value * simd.sigmoid(simd.load(gates, column + at))
            simd.store(pointer(out, np.float32), row * query_heads * size + column + at, value)
