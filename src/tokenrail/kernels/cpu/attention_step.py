"""The step of an attention layer: norms and RoPE on the heads, the KV cache, and attention."""

import numpy as np

from tokenrail.kernels.cpu import attention, simd
from tokenrail.kernels.cpu.attention import TOKEN
from tokenrail.kernels.cpu.row_steps import rms_norm
from tokenrail.kernels.cpu.simd import LANES, Pointer, advance, helper, pointer, splat
from tokenrail.kernels.cpu.steps import (
    NORMED,
    PASS,
    PROJECTED,
    Record,
    address_of,
    floats_of,
    kernel,
    layout,
    pool_of,
    record,
    records,
)
from tokenrail.kernels.cpu.threads import threaded

_ATTENTION = layout(
    "query_heads key_heads head_size query_norm key_norm value_norm window sinks "
    # A row of `PROJECTED` has `width` floats: the queries, the keys and values unless the cache is
    # an earlier layer's, and any gates from `gate_column` on.
    "width cache fills_cache gate_column "
    # Which of the pass's RoPE tables it uses, and how many of a head's numbers that rotates.
    "rope rotary_dim",
    "epsilon scale",
)


@helper
def _rotate(head: Pointer, table: Pointer, rotary_dim: int) -> None:
    """Apply RoPE. `table` holds the cosines of half the rotated numbers, and then the sines."""
    half = rotary_dim // 2
    for index in range(0, half - LANES + 1, LANES):
        low, high = simd.load(head, index), simd.load(head, half + index)
        cos, sin = simd.load(table, index), simd.load(table, half + index)
        simd.store(head, index, low * cos - high * sin)
        simd.store(head, half + index, high * cos + low * sin)
    for index in range(half - half % LANES, half):
        first, second = head[index], head[half + index]
        head[index] = first * table[index] - second * table[half + index]
        head[half + index] = second * table[index] + first * table[half + index]


@helper
def _keep(head: Pointer, size: int, address: int, number_bytes: int) -> None:
    for index in range(0, size, LANES):
        if number_bytes == 4:
            simd.store(pointer(address, np.float32), index, simd.load(head, index))
        else:
            simd.store_float16(pointer(address, np.uint16), index, simd.load(head, index))


@threaded
def _rotate_and_cache(row: int, thread: int, step: Record, this: Record) -> None:
    queries, keys, size = step.query_heads, step.key_heads, step.head_size
    tables = pointer(this.rope_tables, np.float32)
    table = advance(tables, (step.rope * this.rows + row) * this.rope_width)
    for index in range(queries + 2 * keys * step.fills_cache):
        head = advance(floats_of(this, PROJECTED), row * step.width + index * size)
        is_query, is_value = index < queries, index >= queries + keys
        norm = step.query_norm if is_query else step.value_norm if is_value else step.key_norm
        if norm:
            rms_norm(head, size, norm, step.epsilon, head, np.bool_(False))
        if not is_value:
            _rotate(head, table, step.rotary_dim)
        if is_query:
            for at in range(0, size, LANES):
                simd.store(head, at, simd.load(head, at) * splat(step.scale))
        else:
            cache = pointer(this.caches, np.int64)[2 * step.cache + is_value]
            cell = (index - queries) % keys * this.cache_cells + pointer(this.cells, np.int32)[row]
            _keep(head, size, cache + cell * size * this.number_bytes, this.number_bytes)


@kernel(_ATTENTION)
def attend(settings: int, at: int) -> None:
    """Attend from the heads in `PROJECTED`, into `NORMED`."""
    step, this = record(settings, _ATTENTION), record(at, PASS)
    _rotate_and_cache(pool_of(this), this.rows, (step, this))
    tokens, caches = records(this.tokens, this.rows, TOKEN), pointer(this.caches, np.int64)
    heads = (step.query_heads, step.key_heads, step.head_size)
    starts = attention.plan_runs(tokens, heads, this.threads)
    arguments = (
        (address_of(this, PROJECTED), step.width, step.gate_column),
        heads,
        (caches[2 * step.cache], caches[2 * step.cache + 1], this.cache_cells, this.number_bytes),
        step.window,
        step.sinks,
        (tokens, starts, this.tables),
        (this.room, this.thread_bytes),
        address_of(this, NORMED),
    )
    attention.attend(pool_of(this), (len(starts) - 1) * step.key_heads, arguments)
