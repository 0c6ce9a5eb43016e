"""The small steps between a layer's matrix products, as one kernel each, with their references."""

import torch
import triton
import triton.language as tl

from tokenrail.kernels.cuda.launch import blocks_in, launch, power_of_two

ACTIVATIONS = ("silu", "gelu_tanh")
_BLOCK = 1024


@triton.jit(do_not_specialize=["rows"])
def norm_kernel(
    hidden: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    rows: tl.int32,
    epsilon: tl.float32,
    offset: tl.float32,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, BLOCK)[None, :]
    is_inside = (row < rows) & (columns < SIZE)
    values = tl.load(hidden + row * SIZE + columns, mask=is_inside, other=0.0).to(tl.float32)
    scales = tl.load(weight + columns, mask=columns < SIZE, other=0.0).to(tl.float32) + offset
    values *= tl.rsqrt(tl.sum(values * values, 1) / SIZE + epsilon)[:, None]
    tl.store(out + row * SIZE + columns, values * scales, mask=is_inside)


def norm(hidden: torch.Tensor, weight: torch.Tensor, epsilon: float, offset: float) -> torch.Tensor:
    """Apply RMSNorm over the last axis, scaled by `weight + offset`."""
    hidden, size = hidden.contiguous(), len(weight)
    out, rows, block = torch.empty_like(hidden), hidden.numel() // size, power_of_two(size)
    together = max(_BLOCK // block, 1)
    launch(
        norm_kernel,
        blocks_in(rows, together),
        *(hidden, weight, out, rows, epsilon, offset),
        SIZE=size,
        ROWS=together,
        BLOCK=block,
        num_warps=min(max(block // 512, 4), 16),
    )
    return out


def plain_norm(
    hidden: torch.Tensor, weight: torch.Tensor, epsilon: float, offset: float
) -> torch.Tensor:
    scales = weight.float() + offset
    return torch.nn.functional.rms_norm(hidden.float(), weight.shape, scales, epsilon).to(hidden)


@triton.jit
def _rotate_heads(
    source: tl.tensor,
    target: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    heads: tl.tensor,
    head_stride: tl.tensor,
    ALL_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    ROTARY_DIM: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    half: tl.constexpr = ROTARY_DIM // 2
    columns = tl.arange(0, BLOCK)[None, :]
    is_head, is_rotated = heads[:, None] < ALL_HEADS, columns < half
    source += heads[:, None].to(tl.int64) * head_stride + columns
    target += heads[:, None] * SIZE + columns
    mask = is_head & is_rotated
    left, right = tl.load(source, mask).to(tl.float32), tl.load(source + half, mask).to(tl.float32)
    cos, sin = cos + columns, sin + columns
    tl.store(target, left * tl.load(cos, is_rotated) - right * tl.load(sin, is_rotated), mask)
    later = right * tl.load(cos + half, is_rotated) + left * tl.load(sin + half, is_rotated)
    tl.store(target + half, later, mask)
    for start in tl.static_range(ROTARY_DIM, SIZE, BLOCK):
        is_kept = is_head & (start + columns < SIZE)
        tl.store(target + start, tl.load(source + start, is_kept), is_kept)


@triton.jit
def rotary_kernel(
    query: tl.tensor,
    key: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    query_out: tl.tensor,
    key_out: tl.tensor,
    query_head_stride: tl.tensor,
    query_token_stride: tl.tensor,
    key_head_stride: tl.tensor,
    key_token_stride: tl.tensor,
    QUERY_HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    ROTARY_DIM: tl.constexpr,
    HEADS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    query_blocks: tl.constexpr = (QUERY_HEADS + HEADS - 1) // HEADS
    blocks: tl.constexpr = query_blocks + (KEY_HEADS + HEADS - 1) // HEADS
    token, block = (tl.program_id(0) // blocks).to(tl.int64), tl.program_id(0) % blocks
    cos, sin = cos + token * ROTARY_DIM, sin + token * ROTARY_DIM
    if block < query_blocks:
        _rotate_heads(
            query + token * query_token_stride,
            query_out + token * QUERY_HEADS * SIZE,
            cos,
            sin,
            block * HEADS + tl.arange(0, HEADS),
            query_head_stride,
            QUERY_HEADS,
            SIZE,
            ROTARY_DIM,
            BLOCK,
        )
    else:
        _rotate_heads(
            key + token * key_token_stride,
            key_out + token * KEY_HEADS * SIZE,
            cos,
            sin,
            (block - query_blocks) * HEADS + tl.arange(0, HEADS),
            key_head_stride,
            KEY_HEADS,
            SIZE,
            ROTARY_DIM,
            BLOCK,
        )


def rotary(
    query: torch.Tensor, key: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Apply RoPE to the start of each head, as two halves. Heads are `[1, heads, tokens, size]`.

    `cos` and `sin` are `[1, tokens, rotary_dim]`.
    """
    query, key = (each if each.stride(3) == 1 else each.contiguous() for each in (query, key))
    (_, query_heads, tokens, size), key_heads = query.shape, key.shape[1]
    query_out = query.new_empty(1, tokens, query_heads, size)
    key_out = key.new_empty(1, tokens, key_heads, size)
    block = power_of_two(cos.shape[2] // 2)
    heads = min(max(_BLOCK // block, 1), 16)
    launch(
        rotary_kernel,
        tokens * (blocks_in(query_heads, heads) + blocks_in(key_heads, heads)),
        *(query, key, cos.contiguous(), sin.contiguous(), query_out, key_out),
        *(*query.stride()[1:3], *key.stride()[1:3]),
        QUERY_HEADS=query_heads,
        KEY_HEADS=key_heads,
        SIZE=size,
        ROTARY_DIM=cos.shape[2],
        HEADS=heads,
        BLOCK=block,
    )
    return query_out.transpose(1, 2), key_out.transpose(1, 2)


def plain_rotary(
    query: torch.Tensor, key: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    def rotated(heads: torch.Tensor) -> torch.Tensor:
        start, rest = heads.float().tensor_split([cos.shape[2]], -1)
        left, right = start.chunk(2, -1)
        return torch.cat([start * cos + torch.cat([-right, left], -1) * sin, rest], -1).to(heads)

    return rotated(query), rotated(key)


@triton.jit
def gate_kernel(
    gate: tl.tensor,
    up: tl.tensor,
    out: tl.tensor,
    gate_stride: tl.tensor,
    up_stride: tl.tensor,
    SIZE: tl.constexpr,
    IS_GELU: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    blocks: tl.constexpr = (SIZE + BLOCK - 1) // BLOCK
    row = (tl.program_id(0) // blocks).to(tl.int64)
    columns = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    is_inside = columns < SIZE
    values = tl.load(gate + row * gate_stride + columns, is_inside, 0.0).to(tl.float32)
    opening = values
    if IS_GELU:
        # (1 + tanh(x)) / 2 is sigmoid(2x).
        opening = 1.5957691216 * (values + 0.044715 * values * values * values)
    values *= tl.sigmoid(opening) * tl.load(up + row * up_stride + columns, is_inside, 0.0)
    tl.store(out + row * SIZE + columns, values, is_inside)


def gated(gate: torch.Tensor, up: torch.Tensor, activation: str) -> torch.Tensor:
    """Compute `activation(gate) * up`. It may overwrite `gate`."""
    size = gate.shape[-1]
    rows = [each.reshape(-1, size) for each in (gate, up)]
    rows = [each if each.stride(1) == 1 else each.contiguous() for each in rows]
    out = rows[0] if rows[0].is_contiguous() else rows[0].new_empty(rows[0].shape)
    launch(
        gate_kernel,
        len(out) * blocks_in(size, _BLOCK),
        *(*rows, out, rows[0].stride(0), rows[1].stride(0)),
        SIZE=size,
        IS_GELU=activation == "gelu_tanh",
        BLOCK=_BLOCK,
    )
    return out.view(gate.shape)


def plain_gated(gate: torch.Tensor, up: torch.Tensor, activation: str) -> torch.Tensor:
    if activation == "gelu_tanh":
        return (torch.nn.functional.gelu(gate.float(), approximate="tanh") * up).to(gate)
    return (torch.nn.functional.silu(gate.float()) * up).to(gate)
