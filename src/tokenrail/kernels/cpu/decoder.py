"""A whole forward pass of a decoder, in one call. The records below hold addresses, or 0."""

import math
from typing import Any

import numpy as np

from tokenrail.jit import entry_point
from tokenrail.kernels.cpu import attention, simd
from tokenrail.kernels.cpu.attention import Cache, Heads
from tokenrail.kernels.cpu.formats import PANEL
from tokenrail.kernels.cpu.matmul import ADD, MATRIX, STORE, TILE_BYTES, Matrix, Scratch, multiply
from tokenrail.kernels.cpu.simd import LANES, Pointer, advance, helper, pointer, splat
from tokenrail.kernels.cpu.threads import Pool, threaded


def _record(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


LAYER = np.dtype(
    _record(np.int64, "attention_norm query_norm key_norm after_attention_norm")
    + _record(np.int64, "mlp_norm after_mlp_norm keys values window")
    # Which of the pass's tables of turns it uses, and how many of a head's numbers those turn.
    + _record(np.int64, "rotation turned")
    + _record(MATRIX, "query_key_value output gate_and_up down")
)
MODEL = np.dtype(
    _record(np.int64, "query_heads key_heads head_size final_norm gating")
    # The cache's cells, and the bytes of each of its numbers.
    + _record(np.int64, "cells number_bytes")
    + _record(np.float64, "epsilon attention_scale")
    + _record(MATRIX, "head")
)
_TOKENS_PER_ITEM = 4


@helper
def _normalise(
    source: Pointer, size: int, weight: int, epsilon: float, out: Pointer, mode: int
) -> None:
    squares = splat(0.0)
    for index in range(0, size, LANES):
        squares = simd.fma(simd.load(source, index), simd.load(source, index), squares)
    scale = splat(1.0 / math.sqrt(simd.lane_sum(squares) / size + epsilon))
    for index in range(0, size, LANES):
        value = simd.load(source, index) * scale * simd.load(pointer(weight, np.float32), index)
        simd.store(out, index, value + simd.load(out, index) if mode == ADD else value)


@threaded
def _normalise_some_rows(
    item: int, thread: int, rows: tuple[int, int, int], norm: tuple[int, float], out: int, mode: int
) -> None:
    source, count, size = rows
    for row in range(item * _TOKENS_PER_ITEM, min((item + 1) * _TOKENS_PER_ITEM, count)):
        floats, target = pointer(source, np.float32), pointer(out, np.float32)
        first = row * size
        _normalise(advance(floats, first), size, norm[0], norm[1], advance(target, first), mode)


@helper
def _normalise_rows(
    pool: Pool, rows: tuple[int, int, int], norm: tuple[int, float], out: int, mode: int
) -> None:
    """`rows` is their address, number and size. `norm` is its weights' address and epsilon."""
    items = (rows[1] + _TOKENS_PER_ITEM - 1) // _TOKENS_PER_ITEM
    _normalise_some_rows(pool, items, (rows, norm, out, mode))


@helper
def _rotate(head: Pointer, turn: Pointer, turned: int) -> None:
    """`turn` holds the cosines of half the turned numbers, and then the sines."""
    half = turned // 2
    for index in range(0, half - LANES + 1, LANES):
        low, high = simd.load(head, index), simd.load(head, half + index)
        cos, sin = simd.load(turn, index), simd.load(turn, half + index)
        simd.store(head, index, low * cos - high * sin)
        simd.store(head, half + index, high * cos + low * sin)
    for index in range(half - half % LANES, half):
        first, second = head[index], head[half + index]
        head[index] = first * turn[index] - second * turn[half + index]
        head[half + index] = second * turn[index] + first * turn[half + index]


@helper
def _keep(head: Pointer, size: int, address: int, number_bytes: int) -> None:
    for index in range(0, size, LANES):
        if number_bytes == 4:
            simd.store(pointer(address, np.float32), index, simd.load(head, index))
        else:
            simd.store_float16(pointer(address, np.uint16), index, simd.load(head, index))


@threaded
def _rotate_and_cache(
    item: int,
    thread: int,
    projected: tuple[int, int],
    model: Any,
    layer: Any,
    turns: np.ndarray,
    cells: np.ndarray,
) -> None:
    """`item` is a token."""
    queries, keys, size = model.query_heads, model.key_heads, model.head_size
    turn = pointer(np.int64(turns.ctypes.data), np.float32)
    turn = advance(turn, (layer.rotation * turns.shape[1] + item) * turns.shape[2])
    for index in range(queries + 2 * keys):
        head = advance(pointer(projected[0], np.float32), item * projected[1] + index * size)
        if index < queries + keys:
            if layer.query_norm:
                norm = layer.query_norm if index < queries else layer.key_norm
                _normalise(head, size, norm, model.epsilon, head, np.int64(STORE))
            _rotate(head, turn, layer.turned)
        if index < queries:
            for at in range(0, size, LANES):
                simd.store(head, at, simd.load(head, at) * splat(model.attention_scale))
        else:
            cache = layer.keys if index < queries + keys else layer.values
            cell = (index - queries) % keys * model.cells + cells[item]
            _keep(head, size, cache + cell * size * model.number_bytes, model.number_bytes)


@helper
def _keep_rows(rows: int, size: int, wanted: np.ndarray) -> None:
    """Move the `wanted` rows, which are in order, to the front."""
    floats = pointer(rows, np.float32)
    for row, token in enumerate(wanted):
        for index in range(0, size, LANES):
            simd.store(floats, row * size + index, simd.load(floats, token * size + index))


@helper
def _add_product(
    pool: Pool,
    source: int,
    matrix: Matrix,
    norm: tuple[int, float],
    hidden: tuple[int, int, int],
    spare: int,
    scratch: Scratch,
) -> None:
    """Add it to the `hidden` rows, after a norm if there is one."""
    if norm[0]:
        multiply(pool, source, hidden[1], matrix, spare, np.int64(STORE), scratch)
        _normalise_rows(pool, (spare, hidden[1], hidden[2]), norm, hidden[0], np.int64(ADD))
    else:
        multiply(pool, source, hidden[1], matrix, hidden[0], np.int64(ADD), scratch)


@helper
def _address(array: np.ndarray) -> np.int64:
    return np.int64(array.ctypes.data)


@entry_point
def forward(
    pool: Pool,
    models: np.ndarray,
    layers: np.ndarray,
    batch: tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, np.ndarray],
    work: tuple[int, int, int, int],
    logits: int,
) -> None:
    """`work` is four buffers, each with room for any activation of every token.

    The first holds the tokens' embeddings. `tokens` are `attention.TOKEN`s, and `cells` are where
    each row's keys and values go. `turns` is `[rotations, tokens, turned]`.
    """
    model, (tokens, cells, tables, turns, wanted) = models[0], batch
    hidden, normed, projected, rounded = work
    # As a plain integer, or numba compiles a function once more for the constant.
    store, epsilon = np.int64(STORE), model.epsilon
    heads: Heads = (model.query_heads, model.key_heads, model.head_size)
    rows = (hidden, len(tokens), model.head.inputs)
    starts = attention.plan_runs(tokens, heads, pool[1])
    thread_bytes = max(attention.scratch_bytes(heads[2]), TILE_BYTES)
    room = np.empty(pool[1] * thread_bytes + 64, np.uint8)
    for index in range(len(layers)):
        layer = layers[index]
        # Taken here, so that numba keeps the arrays alive through the loop.
        scratch = (rounded, (_address(room) + 63) // 64 * 64)
        plan = (tokens, starts, _address(tables))
        cache: Cache = (layer.keys, layer.values, model.cells, model.number_bytes)
        heads_in = (projected, layer.query_key_value.panels * PANEL)

        _normalise_rows(pool, rows, (layer.attention_norm, epsilon), normed, store)
        multiply(pool, normed, rows[1], layer.query_key_value, projected, store, scratch)
        _rotate_and_cache(pool, rows[1], (heads_in, model, layer, turns, cells))
        attention.attend(
            pool,
            (len(starts) - 1) * heads[1],
            (heads_in, heads, cache, layer.window, plan, (scratch[1], thread_bytes), normed),
        )
        if index == len(layers) - 1:
            # The other tokens have left all that is needed of them in the cache.
            _keep_rows(hidden, rows[2], wanted)
            _keep_rows(normed, heads[0] * heads[2], wanted)
            rows = (hidden, len(wanted), rows[2])
        norm = (layer.after_attention_norm, epsilon)
        _add_product(pool, normed, layer.output, norm, rows, projected, scratch)
        _normalise_rows(pool, rows, (layer.mlp_norm, epsilon), normed, store)
        multiply(pool, normed, rows[1], layer.gate_and_up, projected, model.gating, scratch)
        norm = (layer.after_mlp_norm, epsilon)
        _add_product(pool, projected, layer.down, norm, rows, normed, scratch)
    _normalise_rows(pool, rows, (model.final_norm, epsilon), normed, store)
    scratch = (rounded, (_address(room) + 63) // 64 * 64)
    multiply(pool, normed, rows[1], model.head, logits, store, scratch)
    # Its last use, before which numba does not free it.
    room[0] = 0
