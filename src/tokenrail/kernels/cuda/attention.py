"""Paged attention, which reads each key and value where it lies in the cache.

torch's own fused attention needs contiguous keys or pages of many tokens, and a cell is one token.
Scores are kept in base 2, as a GPU's exponential is.
"""

import functools
import math

import torch
import triton
import triton.language as tl

from tokenrail.kernels.attention import Scoring
from tokenrail.kernels.cuda import tiles
from tokenrail.kernels.cuda.launch import blocks_in, launch, power_of_two

_LOG2_E = tl.constexpr(math.log2(math.e))
_FIELDS = tl.constexpr(tiles.FIELDS)
_NARROW = tl.constexpr(tiles.NARROW)
_NO_WINDOW = 1 << 30


@triton.jit
def _load_rows(
    starts: tl.tensor,
    is_row: tl.tensor,
    FIRST: tl.constexpr,
    BLOCK: tl.constexpr,
    SIZE: tl.constexpr,
) -> tl.tensor:
    """`BLOCK` columns from `FIRST` on, of rows that are `SIZE` long."""
    columns = FIRST + tl.arange(0, BLOCK)[None, :]
    mask = is_row[:, None]
    if FIRST + BLOCK > SIZE:
        mask = mask & (columns < SIZE)
    return tl.load(starts[:, None] + columns, mask=mask, other=0.0)


@triton.jit(do_not_specialize=["window"], do_not_specialize_on_alignment=["items", "tables"])
def attention_kernel(
    query: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    out: tl.tensor,
    partial: tl.tensor,
    sinks: tl.tensor,
    items: tl.tensor,
    tables: tl.tensor,
    token_stride: tl.tensor,
    head_stride: tl.tensor,
    key_stride: tl.tensor,
    value_stride: tl.tensor,
    scale: tl.float32,
    cap: tl.float32,
    window: tl.int32,
    KEY_HEADS: tl.constexpr,
    SHARING: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    IS_CAPPED: tl.constexpr,
    HAS_SINKS: tl.constexpr,
    # A key is read as two blocks, as their sizes must be powers of two. The second may be 0.
    FIRST_BLOCK: tl.constexpr,
    SECOND_BLOCK: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
    # A program takes TOKENS of a tile's queries, for HEADS heads, and KEYS keys at a time.
    TILE: tl.constexpr,
    TOKENS: tl.constexpr,
    HEADS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    head_blocks: tl.constexpr = (SHARING + HEADS - 1) // HEADS
    program = tl.program_id(0)
    head_block, program = program % head_blocks, program // head_blocks
    key_head, program = program % KEY_HEADS, program // KEY_HEADS
    skipped = program % (TILE // TOKENS) * TOKENS
    item = items + program // (TILE // TOKENS) * _FIELDS
    count = tl.minimum(tl.load(item + 1) - skipped, TOKENS)
    first_row, table = tl.load(item) + skipped, tables + tl.load(item + 2)
    position, part, parts = tl.load(item + 3) + skipped, tl.load(item + 4), tl.load(item + 5)
    if count <= 0:
        return

    token = tl.arange(0, TOKENS * HEADS) // HEADS
    sharer = head_block * HEADS + tl.arange(0, TOKENS * HEADS) % HEADS
    head, is_query = key_head * SHARING + sharer, (token < count) & (sharer < SHARING)
    row = (first_row + token).to(tl.int64)
    starts = query + row * token_stride + head.to(tl.int64) * head_stride
    first_query = _load_rows(starts, is_query, 0, FIRST_BLOCK, KEY_SIZE)
    if SECOND_BLOCK:
        second_query = _load_rows(starts, is_query, FIRST_BLOCK, SECOND_BLOCK, KEY_SIZE)

    low, end = tl.maximum(position - window + 1, 0), position + count
    share = tl.cdiv(tl.cdiv(end - low, parts), KEYS) * KEYS
    low += part * share
    end = tl.minimum(low + share, end)
    # It starts finite, so that a query which sees none of a block's keys makes no NaN.
    peak = tl.full([TOKENS * HEADS], -1e30, tl.float32)
    mass = tl.zeros([TOKENS * HEADS], tl.float32)
    if HAS_SINKS:
        sink = tl.load(sinks + head, mask=is_query, other=0.0).to(tl.float32) * _LOG2_E
        peak, mass = tl.where(part == 0, sink, peak), tl.where(part == 0, 1.0, mass)
    mixed = tl.zeros([TOKENS * HEADS, VALUE_BLOCK], tl.float32)
    keys += key_head * KEY_SIZE
    values += key_head * VALUE_SIZE
    for start in range(low, end, KEYS):
        places = start + tl.arange(0, KEYS)
        is_key = places < end
        cells = tl.load(table + places, mask=is_key, other=0).to(tl.int64)
        block = _load_rows(keys + cells * key_stride, is_key, 0, FIRST_BLOCK, KEY_SIZE)
        scores = tl.dot(first_query, tl.trans(block), input_precision="ieee")
        if SECOND_BLOCK:
            rest = _load_rows(
                keys + cells * key_stride, is_key, FIRST_BLOCK, SECOND_BLOCK, KEY_SIZE
            )
            scores = tl.dot(second_query, tl.trans(rest), scores, input_precision="ieee")
        if IS_CAPPED:
            scores = (2 * tl.sigmoid(scores * (2 * scale / cap)) - 1) * (cap * _LOG2_E)
        else:
            scores *= scale * _LOG2_E
        # A key in the future has a negative distance, which is huge without its sign. Blocks
        # past `end` are never begun, and a last block's spare places lie in the future.
        distance = ((position + token)[:, None] - places[None, :]).to(tl.uint32)
        scores = tl.where(distance < window.to(tl.uint32), scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        peak, mass = new_peak, mass * decay + tl.sum(weights, 1)
        seen = _load_rows(values + cells * value_stride, is_key, 0, VALUE_BLOCK, VALUE_SIZE)
        mixed = tl.dot(weights.to(seen.dtype), seen, mixed * decay[:, None], input_precision="ieee")

    mixed *= (1 / tl.maximum(mass, 1e-30))[:, None]
    columns = tl.arange(0, VALUE_BLOCK)[None, :]
    is_written = is_query[:, None] & (columns < VALUE_SIZE)
    if TILE != _NARROW or parts == 1:
        target = out + (row * (KEY_HEADS * SHARING) + head) * VALUE_SIZE
        tl.store(target[:, None] + columns, mixed, mask=is_written)
    else:
        slot = ((tl.load(item + 6) + part) * _NARROW + skipped + token) * (
            KEY_HEADS * SHARING
        ) + head
        result = partial + slot * (VALUE_BLOCK + 4)
        tl.store(result[:, None] + columns, mixed, mask=is_written)
        tl.store(result + VALUE_BLOCK, peak + tl.log2(mass), mask=is_query)


@triton.jit(do_not_specialize_on_alignment=["items"])
def merge_kernel(
    partial: tl.tensor,
    out: tl.tensor,
    items: tl.tensor,
    ALL_HEADS: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    """A part's result is its mixed value, and after that the log of its mass."""
    head, item = tl.program_id(0) % ALL_HEADS, items + tl.program_id(0) // ALL_HEADS * _FIELDS
    first_row, parts, first_part = tl.load(item), tl.load(item + 5), tl.load(item + 6)
    columns = tl.arange(0, VALUE_BLOCK)
    for token in range(tl.load(item + 1)):
        peak, mass = tl.full([], -1e30, tl.float32), tl.zeros([], tl.float32)
        mixed = tl.zeros([VALUE_BLOCK], tl.float32)
        for start in range(0, parts, PARTS):
            part = start + tl.arange(0, PARTS)
            slot = ((first_part + part) * _NARROW + token) * ALL_HEADS + head
            results = partial + slot * (VALUE_BLOCK + 4)
            log_masses = tl.load(results + VALUE_BLOCK, mask=part < parts, other=-float("inf"))
            block = _load_rows(results, part < parts, 0, VALUE_BLOCK, VALUE_SIZE)
            new_peak = tl.maximum(peak, tl.max(log_masses, 0))
            weights, decay = tl.exp2(log_masses - new_peak), tl.exp2(peak - new_peak)
            peak, mass = new_peak, mass * decay + tl.sum(weights, 0)
            mixed = mixed * decay + tl.sum(block * weights[:, None], 0)
        target = out + ((first_row + token).to(tl.int64) * ALL_HEADS + head) * VALUE_SIZE
        tl.store(target + columns, mixed / mass, mask=columns < VALUE_SIZE)


@triton.jit
def _store_row(
    source: tl.tensor,
    target: tl.tensor,
    head_stride: tl.tensor,
    block: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    places = block * BLOCK + tl.arange(0, BLOCK)
    is_inside = places < HEADS * SIZE
    entry = tl.load(source + (places // SIZE).to(tl.int64) * head_stride + places % SIZE, is_inside)
    tl.store(target + places, entry, mask=is_inside)


@triton.jit(do_not_specialize_on_alignment=["cells"])
def store_kernel(
    keys: tl.tensor,
    values: tl.tensor,
    key_cache: tl.tensor,
    value_cache: tl.tensor,
    cells: tl.tensor,
    key_token_stride: tl.tensor,
    key_head_stride: tl.tensor,
    value_token_stride: tl.tensor,
    value_head_stride: tl.tensor,
    HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    BLOCKS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, block = (tl.program_id(0) // BLOCKS).to(tl.int64), tl.program_id(0) % BLOCKS
    cell = tl.load(cells + token).to(tl.int64)
    keys, key_cache = keys + token * key_token_stride, key_cache + cell * HEADS * KEY_SIZE
    _store_row(keys, key_cache, key_head_stride, block, HEADS, KEY_SIZE, BLOCK)
    if VALUE_SIZE:
        values += token * value_token_stride
        value_cache += cell * HEADS * VALUE_SIZE
        _store_row(values, value_cache, value_head_stride, block, HEADS, VALUE_SIZE, BLOCK)


@functools.cache
def shape_of_work(tile: int, sharing: int, size: int, itemsize: int) -> dict[str, int]:
    """What one program takes on. `size` is a head's, and larger ones fill the registers sooner."""
    is_large, is_huge = size * itemsize > 256, size * itemsize > 512
    if itemsize == 4 or is_huge:
        # Without the matrix units, or with such heads, only the smallest blocks fit.
        heads = min(max(power_of_two(sharing), 16 // tile), 4)
        work = (16 // heads, heads, 16 if itemsize == 4 else 32, 8, 1 if itemsize == 4 else 2)
    elif tile == tiles.NARROW:
        heads = min(max(power_of_two(sharing), 4), 8)
        work = (tile, heads, 32 if is_large else 64, 4, 3)
    else:
        # The load of the cells takes up stages too, so with five the keys are fetched two ahead.
        work = (
            (tile, 1, 32, 8, 3) if is_large else (tile, min(sharing, 2), 64, 4 * min(sharing, 2), 5)
        )
    return dict(zip(("TOKENS", "HEADS", "KEYS", "num_warps", "num_stages"), work, strict=True))


def _with_whole_rows(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.stride(2) == 1 else tensor.contiguous()


class PagedAttention:
    """As `PlainAttention`, for a pass of `tokens` tokens. `plan` is `tiles.plan` on the device."""

    def __init__(self, plan: torch.Tensor, tokens: int, used: tiles.Lengths | None = None) -> None:
        lengths = tiles.Lengths.of(tokens)
        self._used, sizes = used or lengths, [length * tiles.FIELDS for length in lengths]
        self._narrow, self._wide, self._merges, self._tables = plan.split(
            [*sizes, len(plan) - sum(sizes)]
        )
        # The parts' results. All layers use the same.
        self._partial = plan.new_empty(0, dtype=torch.float32)

    def store(
        self, caches: list[torch.Tensor], cells: torch.Tensor, entries: list[torch.Tensor]
    ) -> None:
        """Write keys and values, or keys alone, to their cells."""
        keys, values = _with_whole_rows(entries[0]), _with_whole_rows(entries[-1])
        tokens, heads, key_size = keys.shape
        value_size = values.shape[2] if len(entries) == 2 else 0
        blocks = blocks_in(heads * max(key_size, value_size), 1024)
        launch(
            store_kernel,
            tokens * blocks,
            *(keys, values, caches[0], caches[-1], cells, *keys.stride()[:2], *values.stride()[:2]),
            HEADS=heads,
            KEY_SIZE=key_size,
            VALUE_SIZE=value_size,
            BLOCKS=blocks,
            BLOCK=1024,
        )

    def attend(
        self, query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, scoring: Scoring
    ) -> torch.Tensor:
        query = _with_whole_rows(query.to(keys.dtype))
        (tokens, heads, key_size), (_, key_heads, value_size) = query.shape, values.shape
        out = query.new_empty(tokens, heads, value_size)
        first_block = max(power_of_two(key_size + 1) // 2, 16)
        value_block, sharing = max(power_of_two(value_size), 16), heads // key_heads
        if len(self._partial) < (
            size := tiles.MOST_PARTS * tiles.NARROW * heads * (value_block + 4)
        ):
            self._partial = self._partial.new_empty(size)
        rest = key_size - first_block
        layer = {
            "KEY_HEADS": key_heads,
            "SHARING": sharing,
            "KEY_SIZE": key_size,
            "VALUE_SIZE": value_size,
            "IS_CAPPED": scoring.cap is not None,
            "HAS_SINKS": scoring.sinks is not None,
            "FIRST_BLOCK": first_block,
            "SECOND_BLOCK": max(power_of_two(rest), 16) if rest > 0 else 0,
            "VALUE_BLOCK": value_block,
        }
        sinks = out if scoring.sinks is None else scoring.sinks
        strides = (*query.stride()[:2], keys.stride(0), values.stride(0))
        window = min(scoring.window or _NO_WINDOW, _NO_WINDOW)
        for items, count, tile in (
            (self._wide, self._used.wide, tiles.WIDE),
            (self._narrow, self._used.narrow, tiles.NARROW),
        ):
            work = shape_of_work(tile, sharing, max(key_size, value_size), keys.dtype.itemsize)
            per_item = key_heads * blocks_in(sharing, work["HEADS"]) * (tile // work["TOKENS"])
            launch(
                attention_kernel,
                count * per_item,
                *(query, keys, values, out, self._partial, sinks, items, self._tables, *strides),
                *(scoring.scale, scoring.cap or 0.0, window),
                **layer,
                **work,
                TILE=tile,
            )
        launch(
            merge_kernel,
            self._used.merges * heads,
            *(self._partial, out, self._merges),
            ALL_HEADS=heads,
            VALUE_SIZE=value_size,
            VALUE_BLOCK=value_block,
            PARTS=max(4096 // value_block, 1),
        )
        return out
