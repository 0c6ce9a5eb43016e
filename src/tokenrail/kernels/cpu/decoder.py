"""A whole forward pass of a Llama-style decoder, in one call."""

import math

import numpy as np

from tokenrail.jit import entry_point
from tokenrail.kernels.cpu import attention, simd
from tokenrail.kernels.cpu.attention import Heads
from tokenrail.kernels.cpu.matmul import ADD, GATED, STORE, Matrix, multiply
from tokenrail.kernels.cpu.simd import LANES, Pointer, advance, helper, pointer, splat
from tokenrail.kernels.cpu.threads import Pool, threaded

# The columns of a layer's row: the addresses of four norms' weights (the heads' may be 0) and of
# the keys and values, and then the fields of four matrices.
ATTENTION_NORM, MLP_NORM, QUERY_NORM, KEY_NORM, KEYS, VALUES = range(6)
_QKV, _OUTPUT, _GATE_AND_UP, _DOWN = range(6, 26, 5)
_TOKENS_PER_ITEM = 16


@helper
def _normalise(source: Pointer, size: int, weight: int, epsilon: float, out: Pointer) -> None:
    squares = splat(0.0)
    for index in range(0, size, LANES):
        squares = simd.fma(simd.load(source, index), simd.load(source, index), squares)
    scale = splat(1.0 / math.sqrt(simd.lane_sum(squares) / size + epsilon))
    for index in range(0, size, LANES):
        simd.store(
            out,
            index,
            simd.load(source, index) * scale * simd.load(pointer(weight, np.float32), index),
        )


@threaded
def _normalise_rows(
    item: int, thread: int, source: int, rows: int, size: int, weight: int, epsilon: float, out: int
) -> None:
    for row in range(item * _TOKENS_PER_ITEM, min((item + 1) * _TOKENS_PER_ITEM, rows)):
        offset = 4 * row * size
        _normalise(
            pointer(source + offset, np.float32),
            size,
            weight,
            epsilon,
            pointer(out + offset, np.float32),
        )


@helper
def _rotate(head: Pointer, turn: Pointer, size: int, scale: float, out: Pointer) -> None:
    """`turn` holds the cosines of half a head, and then the sines."""
    half = size // 2
    for index in range(0, half, LANES):
        low, high = simd.load(head, index), simd.load(head, half + index)
        cos, sin = simd.load(turn, index), simd.load(turn, half + index)
        simd.store(out, index, (low * cos - high * sin) * splat(scale))
        simd.store(out, half + index, (high * cos + low * sin) * splat(scale))


@threaded
def _rotate_and_cache(
    item: int,
    thread: int,
    projected: int,
    tokens: int,
    heads: Heads,
    norms: tuple[int, int, float],
    turns: int,
    cache: tuple[int, int, int],
    cells: int,
) -> None:
    query_heads, key_heads, size = heads
    for token in range(item * _TOKENS_PER_ITEM, min((item + 1) * _TOKENS_PER_ITEM, tokens)):
        turn = advance(pointer(turns, np.float32), token * size)
        for index in range(query_heads + key_heads):
            head = advance(
                pointer(projected, np.float32),
                (token * (query_heads + 2 * key_heads) + index) * size,
            )
            if norms[0]:
                _normalise(
                    head, size, norms[0] if index < query_heads else norms[1], norms[2], head
                )
            if index < query_heads:
                _rotate(head, turn, size, 1.0 / math.sqrt(size), head)
                continue
            place = ((index - query_heads) * cache[2] + pointer(cells, np.int32)[token]) * size
            _rotate(head, turn, size, 1.0, advance(pointer(cache[0], np.float32), place))
            for offset in range(0, size, LANES):
                # A tile mixes sequences, and a weight of zero would not keep another's NaN out.
                value = simd.load(head, key_heads * size + offset)
                finite = simd.select(simd.at_least(value - value, splat(0.0)), value, splat(0.0))
                simd.store(pointer(cache[1], np.float32), place + offset, finite)


@helper
def _matrix(row: np.ndarray, first: int) -> Matrix:
    return row[first], row[first + 1], row[first + 2], row[first + 3], row[first + 4]


@helper
def _keep_rows(rows: int, size: int, wanted: np.ndarray) -> None:
    """Move the `wanted` rows, which are in order, to the front."""
    floats = pointer(rows, np.float32)
    for row, token in enumerate(wanted):
        for index in range(0, size, LANES):
            simd.store(floats, row * size + index, simd.load(floats, token * size + index))


@helper
def _aligned(room: np.ndarray) -> np.int64:
    return (np.int64(room.ctypes.data) + 63) // 64 * 64


@entry_point
def forward(
    pool: Pool,
    hidden: int,
    layers: np.ndarray,
    head: tuple[int, Matrix],
    sizes: tuple[Heads, int, int, float],
    batch: tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, np.ndarray, np.ndarray],
    work: tuple[int, int],
    logits: int,
) -> None:
    """`hidden` holds the tokens' embeddings, and is overwritten. `work` is two buffers, each with
    room for the widest activation of every token."""
    heads, capacity, window, epsilon = sizes
    positions, cells, tables, table_starts, turns, wanted = batch
    normed, projected = work
    # As plain integers, or numba compiles the product once for each.
    store, add, gated = np.int64(STORE), np.int64(ADD), np.int64(GATED)
    tokens, width, group = len(positions), head[1][2], heads[0] // heads[1]
    starts, seen_cells, lanes = attention.plan_tiles(positions, tables, table_starts, group, window)
    scratch_bytes = 4 * LANES * (heads[2] + np.diff(starts).max())
    room = np.empty(pool[1] * scratch_bytes + 64, np.uint8)
    for index in range(len(layers)):
        layer = layers[index]
        cache = (layer[KEYS], layer[VALUES], capacity)
        items = (tokens + _TOKENS_PER_ITEM - 1) // _TOKENS_PER_ITEM
        _normalise_rows(
            pool, items, (hidden, tokens, width, layer[ATTENTION_NORM], epsilon, normed)
        )
        multiply(pool, normed, tokens, _matrix(layer, _QKV), projected, store)
        norms = (layer[QUERY_NORM], layer[KEY_NORM], epsilon)
        addresses = np.int64(turns.ctypes.data), np.int64(cells.ctypes.data)
        _rotate_and_cache(
            pool, items, (projected, tokens, heads, norms, addresses[0], cache, addresses[1])
        )
        # Taken here, so that numba keeps the arrays alive through the loop.
        plan = (
            np.int64(starts.ctypes.data),
            np.int64(seen_cells.ctypes.data),
            np.int64(lanes.ctypes.data),
        )
        scratch = (_aligned(room), scratch_bytes)
        attention.attend(
            pool,
            (len(starts) - 1) * heads[1],
            (projected, tokens, heads, cache, plan, scratch, normed),
        )
        if index == len(layers) - 1:
            # The other tokens have left all that is needed of them in the cache.
            _keep_rows(hidden, width, wanted)
            _keep_rows(normed, heads[0] * heads[2], wanted)
            tokens = len(wanted)
        multiply(pool, normed, tokens, _matrix(layer, _OUTPUT), hidden, add)
        _normalise_rows(pool, items, (hidden, tokens, width, layer[MLP_NORM], epsilon, normed))
        multiply(pool, normed, tokens, _matrix(layer, _GATE_AND_UP), projected, gated)
        multiply(pool, projected, tokens, _matrix(layer, _DOWN), hidden, add)
    items = (tokens + _TOKENS_PER_ITEM - 1) // _TOKENS_PER_ITEM
    _normalise_rows(pool, items, (hidden, tokens, width, head[0], epsilon, normed))
    multiply(pool, normed, tokens, head[1], logits, store)
