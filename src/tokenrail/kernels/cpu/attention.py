"""Attention over a KV cache whose tokens may lie in any cells.

A tile is up to four queries of one sequence that share a key head. A thread takes a run of tiles,
of which only the first waits for memory. A query's sums are made in an order that depends only on
the keys' positions, so its result does not depend on its tile.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from tokenrail.kernels.cpu import simd
from tokenrail.kernels.cpu.processor import HAS_FLOAT16, WIDTH
from tokenrail.kernels.cpu.simd import LANES, NEGATIVE_INFINITY, Pointer, helper, pointer, splat
from tokenrail.kernels.cpu.threads import threaded

TILE = 4
_LONG = ir.IntType(64)
_FLOATS = ir.VectorType(ir.FloatType(), WIDTH)
# A key's row is fetched when that of the key so many before it is used.
_AHEAD = 16
# Past its keys, a tile's list of rows has this many spare entries.
PADDING = 2 * LANES + _AHEAD

# The query heads, the key heads and the size of a head.
Heads = tuple[int, int, int]
# The addresses of the keys and of the values, the cells, and the bytes of a number.
Cache = tuple[int, int, int, int]


def _emit_vector(builder: Any, address: Any, index: Any, number_bytes: int) -> Any:
    """`WIDTH` numbers from the `index`-th on, as float32."""
    item = ir.FloatType() if number_bytes == 4 else ir.IntType(16)
    base = builder.inttoptr(address, item.as_pointer())
    loaded = simd.emit_load(builder, base, index, ir.VectorType(item, WIDTH))
    return loaded if number_bytes == 4 else simd.emit_widen_float16(builder, loaded)


def _emit_totals(builder: Any, vectors: list[Any]) -> Any:
    """Each vector's sum of lanes, in one vector. All are halved together, to save shuffles."""
    while len(vectors) > 1:
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [simd.emit_pick(builder, a, range(2 * a.type.count), b) for a, b in pairs]
    joined, width = vectors[0], WIDTH
    while width > 1:
        width //= 2
        lows = [lane for lane in range(joined.type.count) if not lane & width]
        highs = [lane + width for lane in lows]
        joined = builder.fadd(*(simd.emit_pick(builder, joined, each) for each in (lows, highs)))
    return joined


def _emit_scores(builder: Any, height: int, number_bytes: int, operands: tuple) -> None:
    queries, size, keys, values, rows, count, scores, stride, is_cold = operands
    together = min(WIDTH // height, 4)

    def row_of(key: Any, later: int) -> Any:
        return builder.load(builder.gep(rows, [builder.add(key, _LONG(later))]))

    with cgutils.for_range_slice(builder, _LONG(0), count, _LONG(together)) as (key, _):
        own = [row_of(key, each) for each in range(together)]
        with builder.if_then(is_cold):
            row_bytes = builder.mul(size, _LONG(number_bytes))
            with cgutils.for_range_slice(builder, _LONG(0), row_bytes, _LONG(64)) as (line, _):
                for each, row in enumerate(own):
                    later = builder.add(keys, row_of(key, each + _AHEAD))
                    simd.emit_prefetch(builder, builder.add(later, line))
                    simd.emit_prefetch(builder, builder.add(builder.add(values, row), line))
        sums = [cgutils.alloca_once_value(builder, _FLOATS(None)) for _ in range(height * together)]
        with cgutils.for_range_slice(builder, _LONG(0), size, _LONG(WIDTH)) as (at, _):
            seen = [_emit_vector(builder, builder.add(keys, row), at, number_bytes) for row in own]
            for index, total in enumerate(sums):
                place = builder.add(builder.mul(size, _LONG(index // together)), at)
                query = simd.emit_load(builder, queries, place, _FLOATS)
                added = simd.emit_fma(builder, query, seen[index % together], builder.load(total))
                builder.store(added, total)
        totals = _emit_totals(builder, [builder.load(total) for total in sums])
        for query in range(height):
            part = simd.emit_pick(builder, totals, range(query * together, (query + 1) * together))
            place = builder.add(builder.mul(stride, _LONG(query)), key)
            simd.emit_store(builder, scores, place, part)


def _emit_mix(builder: Any, height: int, number_bytes: int, operands: tuple) -> None:
    out, size, _, values, rows, count, weights, stride, _ = operands

    def mix(first: Any, end: Any, vectors: int) -> None:
        with cgutils.for_range_slice(builder, first, end, _LONG(vectors * WIDTH)) as (at, _):
            places = [builder.add(at, _LONG(each * WIDTH)) for each in range(vectors)]
            sums = [
                [cgutils.alloca_once_value(builder, _FLOATS(None)) for _ in places]
                for _ in range(height)
            ]
            with cgutils.for_range(builder, count) as key:
                row = builder.add(values, builder.load(builder.gep(rows, [key.index])))
                seen = [_emit_vector(builder, row, place, number_bytes) for place in places]
                for query, own in enumerate(sums):
                    index = builder.add(builder.mul(stride, _LONG(query)), key.index)
                    weight = builder.load(builder.gep(weights, [index]))
                    weight = simd.emit_splat(builder, weight, WIDTH)
                    for total, value in zip(own, seen, strict=True):
                        added = simd.emit_fma(builder, weight, value, builder.load(total))
                        builder.store(added, total)
            for query, own in enumerate(sums):
                for total, place in zip(own, places, strict=True):
                    index = builder.add(builder.mul(size, _LONG(query)), place)
                    simd.emit_store(builder, out, index, builder.load(total))

    vectors = min(WIDTH // height, 64 // WIDTH)
    whole = builder.sub(size, builder.urem(size, _LONG(vectors * WIDTH)))
    mix(_LONG(0), whole, vectors)
    mix(whole, size, LANES // WIDTH)


def _for_any_tile(emit: Any) -> Any:
    """It takes the tile's height and the bytes of a number, and then `emit`'s operands."""
    number = types.int64

    kinds = (None, number, number, number, None, number, None, number, types.boolean)

    @simd.instruction(types.void, number, number, *kinds)
    def choose(builder: Any, height: Any, number_bytes: Any, *operands: Any) -> None:
        done = builder.append_basic_block()
        choice = builder.switch(builder.add(builder.mul(height, _LONG(8)), number_bytes), done)
        for count in (1, TILE):
            for size in (2, 4) if HAS_FLOAT16 else (4,):
                choice.add_case(_LONG(count * 8 + size), case := builder.append_basic_block())
                builder.position_at_end(case)
                emit(builder, count, size, operands)
                builder.branch(done)
        builder.position_at_end(done)

    return choose


_score, _mix = _for_any_tile(_emit_scores), _for_any_tile(_emit_mix)


@helper
def _softmax(scores: Pointer, first: int, end: int, count: int) -> float:
    """Turn the scores from `first` to `end` into weights, and the rest into 0. Returns the sum."""
    for key in range(first):
        scores[key] = NEGATIVE_INFINITY
    for key in range(end, (count + LANES - 1) // LANES * LANES):
        scores[key] = NEGATIVE_INFINITY
    peaks, total = splat(NEGATIVE_INFINITY), splat(0.0)
    for key in range(0, count, LANES):
        peaks = simd.maximum(simd.load(scores, key), peaks)
    peaks = splat(simd.lane_max(peaks))
    for key in range(0, count, LANES):
        weights = simd.exp(simd.load(scores, key) - peaks)
        simd.store(scores, key, weights)
        total = total + weights
    return simd.lane_sum(total)


@helper
def plan_runs(table_starts: np.ndarray, heads: Heads, threads: int) -> np.ndarray:
    """Where each run begins, and the last ends. Token `t` has `group` queries from `t * group`."""
    group = heads[0] // heads[1]
    total = len(table_starts) * group
    starts, count = np.empty(total + 1, np.int64), 0
    # The longest runs of which each thread gets a few.
    for length, least in ((4 * TILE, 4), (TILE, 1), (1, 0)):
        count = 0
        for query in range(total):
            if (
                not count
                or query - starts[count - 1] == length
                or table_starts[query // group] != table_starts[starts[count - 1] // group]
            ):
                starts[count] = query
                count += 1
        if count * heads[1] >= least * threads:
            break
    starts[count] = total
    return starts[: count + 1]


@helper
def scratch_bytes(size: int, longest: int) -> int:
    """For one thread: a tile's queries, its keys' rows and its scores."""
    return (4 * TILE * size + (8 + 4 * TILE) * (longest + PADDING + LANES) + 63) // 64 * 64


@threaded
def attend(
    item: int,
    thread: int,
    projected: tuple[int, int],
    heads: Heads,
    cache: Cache,
    window: int,
    plan: tuple[int, int, int, int, int],
    scratch: tuple[int, int],
    out: int,
) -> None:
    """`item` is a key head and a run. `projected` is the queries' address and a row's floats.

    `plan` is the number of runs, and the addresses of their starts and of the tokens' positions,
    table starts and tables.
    """
    query_heads, key_heads, size = heads
    group, head, run = query_heads // key_heads, item // plan[0], item % plan[0]
    begin, end = pointer(plan[1], np.int64)[run], pointer(plan[1], np.int64)[run + 1]
    positions = pointer(plan[2], np.int64)
    table = pointer(plan[4] + 4 * pointer(plan[3], np.int64)[begin // group], np.int32)
    # The keys begin at a multiple of the lanes, so that each always falls into the same lane.
    low = max(positions[begin // group] - window + 1, 0) // LANES * LANES
    most = positions[(end - 1) // group] + 1 - low
    stride = (most + PADDING) // LANES * LANES
    own, row_bytes = scratch[0] + thread * scratch[1], size * cache[3]
    vectors, rows = pointer(own, np.float32), pointer(own + 4 * TILE * size, np.int64)
    scores = pointer(own + 4 * TILE * size + 8 * stride, np.float32)
    keys, values = cache[0] + head * cache[2] * row_bytes, cache[1] + head * cache[2] * row_bytes
    totals = simd.stack_floats()

    for key in range(most):
        rows[key] = table[low + key] * row_bytes
    for key in range(most, stride):
        rows[key] = rows[most - 1]
    for key in range(_AHEAD):
        for line in range(0, row_bytes, 64):
            simd.prefetch(keys + rows[key] + line)
    for first in range(begin, end, TILE):
        last = min(first + TILE, end) - 1
        height, count = 1 if first == last else TILE, positions[last // group] + 1 - low
        for index in range(height):
            query = min(first + index, last)
            place = query // group * projected[1] + (head * group + query % group) * size
            for at in range(0, size, LANES):
                loaded = simd.load(pointer(projected[0], np.float32), place + at)
                simd.store(vectors, index * size + at, loaded)
        operands = (vectors, size, keys, values, rows, count, scores, stride, first == begin)
        _score(height, cache[3], *operands)
        for index in range(last + 1 - first):
            seen = positions[(first + index) // group] + 1 - low
            totals[index] = _softmax(
                simd.advance(scores, index * stride), seen - window, seen, count
            )
        _mix(height, cache[3], *operands)
        for index in range(last + 1 - first):
            query = first + index
            place = (query // group * query_heads + head * group + query % group) * size
            for at in range(0, size, LANES):
                mixed = simd.load(vectors, index * size + at) / splat(totals[index])
                simd.store(pointer(out, np.float32), place + at, mixed)
