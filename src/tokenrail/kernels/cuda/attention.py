"""Paged attention, which reads each key and value where it lies in the cache.

torch's own fused attention needs contiguous keys or pages of many tokens, and a cell is one token.
So it gets only long prompts, for which a copy of the keys costs little beside the arithmetic.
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
_FIELDS = tl.constexpr(len(tiles.Item._fields))
_MEMBER_FIELDS = tl.constexpr(len(tiles.Member._fields))
_NARROW = tl.constexpr(tiles.NARROW)
_NO_WINDOW = 1 << 30
# The floats after a partial result: its log-sum-exp, and padding that keeps the next one aligned.
_SPARE = tl.constexpr(4)
# The floats of partial results that a program merges at a time.
_MERGED = tl.constexpr(4096)


@triton.jit
def _load_rows(
    starts: tl.tensor,
    is_row: tl.tensor,
    FIRST: tl.constexpr,
    BLOCK: tl.constexpr,
    SIZE: tl.constexpr,
) -> tl.tensor:
    """Load `BLOCK` columns from `FIRST` on, of rows that are `SIZE` long."""
    columns = FIRST + tl.arange(0, BLOCK)[None, :]
    mask = is_row[:, None]
    if FIRST + BLOCK > SIZE:
        mask = mask & (columns < SIZE)
    return tl.load(starts[:, None] + columns, mask=mask, other=0.0)


@triton.jit
def _merge_parts(
    results: tl.tensor,
    target: tl.tensor,
    is_head: tl.tensor,
    parts: tl.tensor,
    PART_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    """Combine one token's partial results. Each is an output, and then its log-sum-exp."""
    columns = tl.arange(0, VALUE_BLOCK)
    peak, mass = tl.full([HEADS], -1e30, tl.float32), tl.zeros([HEADS], tl.float32)
    mixed = tl.zeros([HEADS, VALUE_BLOCK], tl.float32)
    for start in tl.range(0, parts, PARTS, num_stages=1):
        part = start + tl.arange(0, PARTS)[:, None]
        rows, is_row = results[None, :] + part * PART_STRIDE, (part < parts) & is_head[None, :]
        # Other multiprocessors wrote these, so this one's own cache must be passed by.
        log_masses = tl.load(rows + VALUE_BLOCK, is_row, -float("inf"), cache_modifier=".cg")
        block = tl.load(rows[:, :, None] + columns, is_row[:, :, None], 0.0, cache_modifier=".cg")
        new_peak = tl.maximum(peak, tl.max(log_masses, 0))
        weights, decay = tl.exp2(log_masses - new_peak[None, :]), tl.exp2(peak - new_peak)
        peak, mass = new_peak, mass * decay + tl.sum(weights, 0)
        mixed = mixed * decay[:, None] + tl.sum(block * weights[:, :, None], 0)
    mixed *= (1 / tl.maximum(mass, 1e-30))[:, None]
    tl.store(target[:, None] + columns, mixed, mask=is_head[:, None] & (columns < VALUE_SIZE))


@triton.jit(do_not_specialize=["window"], do_not_specialize_on_alignment=["items", "tables"])
def attention_kernel(
    query: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    out: tl.tensor,
    partial: tl.tensor,
    arrivals: tl.tensor,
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
    TILE: tl.constexpr,
    IS_SHARED: tl.constexpr,
    # A program takes TOKENS of a tile's queries, for HEADS heads, and KEYS keys at a time.
    TOKENS: tl.constexpr,
    HEADS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """Attend for some queries and heads of one `tiles.Item`."""
    head_blocks: tl.constexpr = (SHARING + HEADS - 1) // HEADS
    per_item: tl.constexpr = head_blocks * KEY_HEADS * (TILE // TOKENS)
    item, program = items + tl.program_id(0) // per_item * _FIELDS, tl.program_id(0) % per_item
    head_block, key_head = program % head_blocks, program // head_blocks % KEY_HEADS
    skipped = program // (head_blocks * KEY_HEADS) * TOKENS
    first_row, count = tl.load(item), tl.minimum(tl.load(item + 1) - skipped, TOKENS)
    table, position, low = tables + tl.load(item + 2), tl.load(item + 3), tl.load(item + 4)
    part, parts = tl.load(item + 5), tl.load(item + 6)
    first_slot, slots = tl.load(item + 7), tl.load(item + 8)
    if count <= 0:
        return

    token = tl.arange(0, TOKENS * HEADS) // HEADS
    sharer = head_block * HEADS + tl.arange(0, TOKENS * HEADS) % HEADS
    head, is_query = key_head * SHARING + sharer, (token < count) & (sharer < SHARING)
    if IS_SHARED:
        member = tables + first_row + (skipped + tl.minimum(token, count - 1)) * _MEMBER_FIELDS
        row, positions, slot = tl.load(member), tl.load(member + 1), tl.load(member + 2) + part
        end, earliest, latest = position, tl.min(positions, 0), tl.max(positions, 0)
    else:
        first_row += skipped
        first_slot += skipped * slots
        earliest = position + skipped
        row, positions, slot = (
            first_row + token,
            earliest + token,
            first_slot + token * slots + part,
        )
        end, latest = earliest + count, earliest + count - 1
    low = tl.maximum(earliest - window + 1, low)
    if IS_SHARED or TILE == _NARROW:
        share = tl.cdiv(tl.cdiv(tl.maximum(end - low, 0), parts), KEYS) * KEYS
        low += part * share
        end = tl.minimum(low + share, end)
    # Cells are fetched a block ahead, as the keys' addresses depend on them.
    first_places = low + tl.arange(0, KEYS)
    next_cells = tl.load(table + first_places, mask=first_places < end, other=0)

    starts = query + row.to(tl.int64) * token_stride + head.to(tl.int64) * head_stride
    first_query = _load_rows(starts, is_query, 0, FIRST_BLOCK, KEY_SIZE)
    if SECOND_BLOCK:
        second_query = _load_rows(starts, is_query, FIRST_BLOCK, SECOND_BLOCK, KEY_SIZE)
    # It starts finite, so that a query which sees none of a block's keys makes no NaN.
    peak = tl.full([TOKENS * HEADS], -1e30, tl.float32)
    mass = tl.zeros([TOKENS * HEADS], tl.float32)
    if HAS_SINKS and not IS_SHARED:
        sink = tl.load(sinks + head, mask=is_query, other=0.0).to(tl.float32) * _LOG2_E
        peak, mass = tl.where(part == 0, sink, peak), tl.where(part == 0, 1.0, mass)
    mixed = tl.zeros([TOKENS * HEADS, VALUE_BLOCK], tl.float32)
    keys += key_head * KEY_SIZE
    values += key_head * VALUE_SIZE
    to_base_2 = (cap if IS_CAPPED else scale) * _LOG2_E
    for start in range(low, end, KEYS):
        places = start + tl.arange(0, KEYS)
        is_key, cells = places < end, next_cells.to(tl.int64)
        next_cells = tl.load(table + places + KEYS, mask=places + KEYS < end, other=0)
        block = _load_rows(keys + cells * key_stride, is_key, 0, FIRST_BLOCK, KEY_SIZE)
        scores = tl.dot(first_query, tl.trans(block), input_precision="ieee")
        if SECOND_BLOCK:
            rest = _load_rows(
                keys + cells * key_stride, is_key, FIRST_BLOCK, SECOND_BLOCK, KEY_SIZE
            )
            scores = tl.dot(second_query, tl.trans(rest), scores, input_precision="ieee")
        if IS_CAPPED:
            scores = 2 * tl.sigmoid(scores * (2 * scale / cap)) - 1
        # Most blocks lie wholly within what every query sees.
        if (start + KEYS > tl.minimum(earliest + 1, end)) | (latest - start >= window):
            # A key in the future has a negative distance, which is huge without its sign.
            is_seen = (positions[:, None] - places[None, :]).to(tl.uint32) < window.to(tl.uint32)
            if IS_SHARED:
                is_seen &= is_key[None, :]
            scores = tl.where(is_seen, scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1) * to_base_2)
        weights, decay = tl.exp2(scores * to_base_2 - new_peak[:, None]), tl.exp2(peak - new_peak)
        peak, mass = new_peak, mass * decay + tl.sum(weights, 1)
        seen = _load_rows(values + cells * value_stride, is_key, 0, VALUE_BLOCK, VALUE_SIZE)
        mixed = tl.dot(weights.to(seen.dtype), seen, mixed * decay[:, None], input_precision="ieee")

    mixed *= (1 / tl.maximum(mass, 1e-30))[:, None]
    all_heads: tl.constexpr = KEY_HEADS * SHARING
    slot_size: tl.constexpr = all_heads * (VALUE_BLOCK + _SPARE)
    columns = tl.arange(0, VALUE_BLOCK)[None, :]
    if not IS_SHARED and (TILE != _NARROW or slots == 1):
        target = out + (row.to(tl.int64) * all_heads + head) * VALUE_SIZE
        tl.store(target[:, None] + columns, mixed, mask=is_query[:, None] & (columns < VALUE_SIZE))
    else:
        result = partial + slot.to(tl.int64) * slot_size + head * (VALUE_BLOCK + _SPARE)
        tl.store(result[:, None] + columns, mixed, mask=is_query[:, None])
        tl.store(result + VALUE_BLOCK, peak + tl.log2(mass), mask=is_query)
        if not IS_SHARED:
            # All threads must have stored before one of them says so.
            tl.debug_barrier()
            arrived = arrivals + tl.program_id(0) - part * per_item
            if tl.atomic_add(arrived, 1, sem="acq_rel") == parts - 1:
                tl.store(arrived, 0)
                sharers = head_block * HEADS + tl.arange(0, HEADS)
                heads = key_head * SHARING + sharers
                results = partial + heads * (VALUE_BLOCK + _SPARE)
                for index in range(count):
                    _merge_parts(
                        results + (first_slot + index * slots).to(tl.int64) * slot_size,
                        out + ((first_row + index).to(tl.int64) * all_heads + heads) * VALUE_SIZE,
                        sharers < SHARING,
                        slots,
                        slot_size,
                        HEADS,
                        VALUE_SIZE,
                        VALUE_BLOCK,
                        _MERGED // (HEADS * VALUE_BLOCK),
                    )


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
    """Choose what one program takes on. `size` is a head's: larger ones fill registers sooner."""
    is_large, is_huge = size * itemsize > 256, size * itemsize > 512
    if itemsize == 4 or is_huge:
        # Without the matrix units, or with such heads, only the smallest blocks fit.
        heads = min(max(power_of_two(sharing), 16 // tile), 4)
        work = (16 // heads, heads, 16 if itemsize == 4 else 32, 8, 1 if itemsize == 4 else 2)
    elif tile == tiles.NARROW:
        heads = min(max(power_of_two(sharing), 4), 8)
        work = (tile, heads, 32 if is_large else 64, 4, 3)
    elif is_large:
        work = (tile, 1, 32, 8, 2)
    else:
        heads = min(sharing & -sharing, 4)
        work = (tile // heads, heads, 64, 4, 2)
    return dict(zip(("TOKENS", "HEADS", "KEYS", "num_warps", "num_stages"), work, strict=True))


def _with_whole_rows(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.stride(2) == 1 else tensor.contiguous()


class PagedAttention:
    """As `PlainAttention`, for what `tiles.plan` gives. Its array must be on the device."""

    def __init__(self, layout: tiles.Layout, plan: torch.Tensor) -> None:
        self._layout, sizes = layout, [length * _FIELDS.value for length in layout[:3]]
        *self._lists, self._tables = plan.split([*sizes, len(plan) - sum(sizes)])
        # The parts' results, and for each tile how many have arrived. All layers use the same.
        self._partial = plan.new_empty(0, dtype=torch.float32)
        self._arrivals = plan.new_empty(0)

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
        prompts = self._layout.prompts
        if not all(_suits_torch(prompt, keys, values, scoring) for prompt in prompts):
            prompts = ()
        if prompts and prompts[0].new == tokens:
            return self._attend_in_torch(prompts[0], query, keys, values, scoring)
        out = query.new_empty(tokens, heads, value_size)
        for prompt in prompts:
            mixed = self._attend_in_torch(prompt, query, keys, values, scoring)
            out[prompt.row : prompt.row + prompt.new] = mixed
        done = sum(blocks_in(prompt.new, tiles.WIDE) for prompt in prompts)

        first_block = max(power_of_two(key_size + 1) // 2, 16)
        value_block, sharing = max(power_of_two(value_size), 16), heads // key_heads
        # An empty tensor has no address for Triton to check.
        size = max(self._layout.slots, 1) * heads * (value_block + _SPARE.value)
        if len(self._partial) < size:
            self._partial = self._partial.new_empty(size)
        if len(self._arrivals) < (size := max(self._layout.narrow, 1) * tiles.NARROW * heads):
            self._arrivals = self._arrivals.new_zeros(size)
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
        shared, wide, narrow = self._lists
        # The narrow tiles merge the shared ones' results, so they come later.
        for items, tile, is_shared in (
            (shared, tiles.WIDE, True),
            (wide[done * _FIELDS.value :] if done else wide, tiles.WIDE, False),
            (narrow, tiles.NARROW, False),
        ):
            work = shape_of_work(tile, sharing, max(key_size, value_size), keys.dtype.itemsize)
            per_item = key_heads * blocks_in(sharing, work["HEADS"]) * (tile // work["TOKENS"])
            launch(
                attention_kernel,
                len(items) // _FIELDS.value * per_item,
                *(query, keys, values, out, self._partial, self._arrivals, sinks),
                *(items, self._tables, *strides),
                *(scoring.scale, scoring.cap or 0.0, window),
                **layer,
                **work,
                TILE=tile,
                IS_SHARED=is_shared,
            )
        return out

    def _attend_in_torch(
        self,
        prompt: tiles.Prompt,
        query: torch.Tensor,
        keys: torch.Tensor,
        values: torch.Tensor,
        scoring: Scoring,
    ) -> torch.Tensor:
        """Attend for one prompt. torch needs a query for each key, and any will do as padding."""
        row, cached, new, table, padded = prompt
        if 0 <= row - cached <= len(query) - padded:
            query = query[row - cached : row - cached + padded]
        else:
            padding = (0, 0, 0, 0, cached, padded - cached - new)
            query = torch.nn.functional.pad(query[row : row + new], padding)
        cells = self._tables[table : table + padded]
        operands = query, keys.index_select(0, cells), values.index_select(0, cells)
        query, keys, values = (each.transpose(0, 1)[None] for each in operands)
        mixed = torch.nn.functional.scaled_dot_product_attention(
            query, keys, values, is_causal=True, scale=scoring.scale, enable_gqa=True
        )
        return mixed[0].transpose(0, 1)[cached : cached + new]


def _suits_torch(
    prompt: tiles.Prompt, keys: torch.Tensor, values: torch.Tensor, scoring: Scoring
) -> bool:
    """Whether torch has a fused kernel for this layer. Otherwise it would store every score."""
    is_plain = scoring.cap is None and scoring.sinks is None
    sees_all = (scoring.window or _NO_WINDOW) >= prompt.cached + prompt.new
    fits = keys.dtype.itemsize == 2 and keys.shape[2] == values.shape[2] in (64, 128)
    is_old = keys.is_cuda and torch.cuda.get_device_capability(keys.device)[0] < 8
    return is_plain and sees_all and fits and not is_old
