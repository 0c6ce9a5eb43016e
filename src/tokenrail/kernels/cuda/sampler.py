"""The `cuda` back end: one Triton program masks, filters and samples one row.

Token `t` belongs to lane `t % BLOCK`. Per-lane results stay in registers, so a sweep over the row
needs one reduction at its end, and a draw picks a lane and then a token in it.
"""

import contextlib

import torch
import triton
import triton.language as tl

from tokenrail.kernels.options import Options
from tokenrail.kernels.pytorch import log_masses

__all__ = ["apply_bitmask", "log_masses", "sample"]

BLOCK = 4096
WARPS = 16


@triton.jit
def _is_allowed(
    words: tl.tensor, tokens: tl.tensor, limit: tl.tensor, MASKED: tl.constexpr
) -> tl.tensor:
    allowed = tokens < limit
    if MASKED:
        allowed = (tl.load(words + (tokens >> 5), mask=allowed, other=0) >> (tokens & 31) & 1) != 0
        allowed = allowed & (tokens < limit)
    return allowed


@triton.jit
def _load(
    logits: tl.tensor, words: tl.tensor, tokens: tl.tensor, width: tl.tensor, MASKED: tl.constexpr
) -> tl.tensor:
    """The tokens' logits, with -inf for NaN. Forbidden ones are -inf too, and are not fetched."""
    allowed = _is_allowed(words, tokens, width, MASKED)
    values = tl.load(logits + tokens, mask=allowed, other=0.0).to(tl.float32)
    return tl.where(allowed & (values == values), values, -float("inf"))


@triton.jit
def _rank_of(value: tl.tensor) -> tl.tensor:
    """An integer that orders as the float does, with no gaps between neighbours."""
    bits = value.to(tl.int32, bitcast=True)
    return tl.where(bits >= 0, bits, -(bits & 0x7FFFFFFF)).to(tl.int64)


@triton.jit
def _value_of(rank: tl.tensor) -> tl.tensor:
    magnitude = tl.abs(rank).to(tl.int32).to(tl.float32, bitcast=True)
    return tl.where(rank >= 0, magnitude, -magnitude)


@triton.jit
def _weights(values: tl.tensor, floor: tl.tensor, peak: tl.tensor, scale: tl.tensor) -> tl.tensor:
    return tl.where(values >= floor, tl.exp((values - peak) * scale), 0.0)


@triton.jit
def _pick(weights: tl.tensor, bits: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """An index drawn by its weight. One without weight never is, whatever the rounding."""
    indices = tl.arange(0, SIZE)
    target = (bits >> 8).to(tl.float32) * (1.0 / 16777216) * tl.sum(weights, 0)
    is_past = (tl.cumsum(weights, 0) > target) & (weights > 0)
    last = tl.max(tl.where(weights > 0, indices, 0), 0)
    return tl.min(tl.where(is_past, indices, last), 0)


@triton.jit
def _weigh_lanes(
    logits: tl.tensor,
    words: tl.tensor,
    width: tl.tensor,
    floor: tl.tensor,
    peak: tl.tensor,
    scale: tl.tensor,
    MASKED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    masses = tl.zeros([BLOCK], tl.float32)
    for start in range(0, width, BLOCK):
        values = _load(logits, words, start + tl.arange(0, BLOCK), width, MASKED)
        masses += _weights(values, floor, peak, scale)
    return masses


@triton.jit
def _top_k_floor(
    logits: tl.tensor,
    words: tl.tensor,
    width: tl.tensor,
    best: tl.tensor,
    second: tl.tensor,
    k: tl.tensor,
    floor: tl.tensor,
    peak: tl.tensor,
    MASKED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """The k-th largest logit, or `floor` if that is higher, by bisection."""
    # The k-th largest of each lane's best two is a lower bound, found without a load.
    low, high = _rank_of(floor), _rank_of(peak)
    while low < high:
        middle = (low + high + 1) >> 1
        pivot = _value_of(middle)
        reached = tl.sum((best >= pivot).to(tl.int32) + (second >= pivot).to(tl.int32), 0) >= k
        low, high = tl.where(reached, middle, low), tl.where(reached, high, middle - 1)
    # It is exact unless three of the top k share a lane, so one probe just above it usually ends.
    high = _rank_of(peak)
    probe = low + 1
    while low < high:
        counts = tl.zeros([BLOCK], tl.int32)
        for start in range(0, width, BLOCK):
            values = _load(logits, words, start + tl.arange(0, BLOCK), width, MASKED)
            counts += (values >= _value_of(probe)).to(tl.int32)
        is_low = tl.sum(counts, 0) >= k
        low, high = tl.where(is_low, probe, low), tl.where(is_low, high, probe - 1)
        probe = (low + high + 1) >> 1
    return _value_of(low)


@triton.jit
def sample_kernel(
    logits: tl.tensor,
    words: tl.tensor,
    temperatures: tl.tensor,
    top_ks: tl.tensor,
    top_ps: tl.tensor,
    min_ps: tl.tensor,
    seeds: tl.tensor,
    positions: tl.tensor,
    out: tl.tensor,
    logits_stride: tl.tensor,
    words_stride: tl.tensor,
    width: tl.tensor,
    MASKED: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    logits += row * logits_stride
    words += row * words_stride

    best = tl.full([BLOCK], -float("inf"), tl.float32)
    second = tl.full([BLOCK], -float("inf"), tl.float32)
    best_tokens = tl.zeros([BLOCK], tl.int32)
    for start in range(0, width, BLOCK):
        tokens = start + tl.arange(0, BLOCK)
        values = _load(logits, words, tokens, width, MASKED)
        second = tl.maximum(second, tl.minimum(best, values))
        best_tokens = tl.where(values > best, tokens, best_tokens)
        best = tl.maximum(best, values)
    peak = tl.max(best, 0)
    token = tl.min(tl.where(best == peak, best_tokens, 0x7FFFFFFF), 0)

    temperature, top_k = tl.load(temperatures + row), tl.load(top_ks + row)
    if (temperature > 0) & (top_k != 1) & (tl.abs(peak) < float("inf")):
        top_p, min_p = tl.load(top_ps + row), tl.load(min_ps + row)
        scale = tl.minimum(1.0 / temperature, 1e30)
        floor = tl.where(min_p > 0, peak + temperature * tl.log(min_p), -float("inf"))
        floor = tl.minimum(tl.maximum(floor, -3.4028234e38), peak)
        if (top_k > 0) & (top_k < width):
            floor = _top_k_floor(
                logits, words, width, best, second, top_k, floor, peak, MASKED, BLOCK
            )
        masses = _weigh_lanes(logits, words, width, floor, peak, scale, MASKED, BLOCK)
        nucleus = top_p * tl.sum(masses, 0)
        seed, position = tl.load(seeds + row), tl.load(positions + row).to(tl.uint32)
        attempt = position * 0
        searching = temperature > 0
        while searching:
            lane_bits, depth_bits, _, _ = tl.philox(
                seed, position, attempt, position * 0, position * 0
            )
            lane = _pick(masses, lane_bits, BLOCK)
            column = _load(logits, words, lane + tl.arange(0, DEPTH) * BLOCK, width, MASKED)
            depth = _pick(_weights(column, floor, peak, scale), depth_bits, DEPTH)
            token = lane + depth * BLOCK
            value = tl.max(tl.where(tl.arange(0, DEPTH) == depth, column, -float("inf")), 0)
            searching = (top_p < 1) & (value < peak)
            if searching:
                # Top-p by rejection, as in the CPU kernel.
                floor = _value_of(_rank_of(value) + 1)
                masses = _weigh_lanes(logits, words, width, floor, peak, scale, MASKED, BLOCK)
                searching = tl.sum(masses, 0) >= nucleus
                attempt += 1
    tl.store(out + row, tl.where(peak > -float("inf"), token, -1).to(tl.int64))


@triton.jit
def mask_kernel(
    logits: tl.tensor,
    words: tl.tensor,
    logits_stride: tl.tensor,
    words_stride: tl.tensor,
    width: tl.tensor,
    covered: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    tokens = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    allowed = _is_allowed(words + row * words_stride, tokens, covered, True)
    forbidden = tl.full([BLOCK], -float("inf"), tl.float32)
    tl.store(logits + row * logits_stride + tokens, forbidden, mask=(tokens < width) & ~allowed)


def _on_device_of(logits: torch.Tensor) -> contextlib.AbstractContextManager:
    # Triton's interpreter runs on CPU tensors.
    return torch.cuda.device(logits.device) if logits.is_cuda else contextlib.nullcontext()


def sample(logits: torch.Tensor, bitmask: torch.Tensor | None, options: Options) -> torch.Tensor:
    rows, width = logits.shape
    out = torch.empty(rows, dtype=torch.int64, device=logits.device)
    if bitmask is not None:
        width = min(width, bitmask.shape[1] * 32)
    block = min(BLOCK, max(32, triton.next_power_of_2(width)))
    with _on_device_of(logits):
        sample_kernel[(rows,)](
            logits,
            out if bitmask is None else bitmask,
            *options.as_tensors(rows, logits.device),
            out,
            logits.stride(0),
            0 if bitmask is None else bitmask.stride(0),
            width,
            MASKED=bitmask is not None,
            BLOCK=block,
            DEPTH=max(2, triton.next_power_of_2(triton.cdiv(width, block))),
            num_warps=WARPS,
        )
    return out


def apply_bitmask(logits: torch.Tensor, bitmask: torch.Tensor) -> None:
    rows, width = logits.shape
    covered = min(width, bitmask.shape[1] * 32)
    with _on_device_of(logits):
        mask_kernel[(rows, triton.cdiv(width, BLOCK))](
            logits, bitmask, logits.stride(0), bitmask.stride(0), width, covered, BLOCK=BLOCK
        )
