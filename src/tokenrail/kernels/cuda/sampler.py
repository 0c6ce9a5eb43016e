"""The `cuda` back end: many programs survey a row of logits, and then one draws from it.

Token `t` belongs to lane `t % BLOCK`. The survey leaves each lane's two best logits and its mass,
and a draw picks a lane and then a token in it. A filter needs the whole row again only if it keeps
three tokens of one lane.
"""

import functools

import torch
import triton
import triton.language as tl

from tokenrail.kernels.cuda.launch import blocks_in, launch, power_of_two
from tokenrail.kernels.options import GREEDY, OPTION_DTYPES, Options

BLOCK = 4096
# The logits that one program of the survey reads.
TILE = 4096
SURVEY_WARPS = 8
DRAW_WARPS = 16
_GREEDY_BLOCK = 16_384
_GREEDY_WARPS = 32

_LOWEST = tl.constexpr(-3.4028234e38)
# What a program of the survey reports, in this order: the best allowed logit, its token, the best
# third of any lane, and the log-sum-exp over all tokens and over the allowed ones.
_FINDINGS = tl.constexpr(5)


@triton.jit
def _mask_of(
    words: tl.tensor, mask_rows: tl.tensor, has_rows: tl.tensor, row: tl.tensor, stride: tl.tensor
) -> tl.tensor:
    """Find the words of a row's mask: by its number in `mask_rows` if there are any."""
    return (
        words + tl.where(has_rows != 0, tl.load(mask_rows + row, mask=has_rows != 0), row) * stride
    )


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
    """Load the tokens' logits, with -inf for NaN. Forbidden ones are -inf, and are not fetched."""
    allowed = _is_allowed(words, tokens, width, MASKED)
    values = tl.load(logits + tokens, mask=allowed, other=0.0).to(tl.float32)
    return tl.where(allowed & (values == values), values, -float("inf"))


@triton.jit
def _rank_of(value: tl.tensor) -> tl.tensor:
    """Map a float to an integer of the same order, with no gaps between neighbours."""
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
    """Draw an index by its weight. One without weight is never drawn, whatever the rounding."""
    indices = tl.arange(0, SIZE)
    target = (bits >> 8).to(tl.float32) * (1.0 / 16777216) * tl.sum(weights, 0)
    is_past = (tl.cumsum(weights, 0) > target) & (weights > 0)
    last = tl.max(tl.where(weights > 0, indices, 0), 0)
    return tl.min(tl.where(is_past, indices, last), 0)


@triton.jit
def _log_sum_exp(values: tl.tensor) -> tl.tensor:
    peak = tl.minimum(tl.maximum(tl.max(values), _LOWEST), -_LOWEST)
    return peak + tl.log(tl.sum(tl.exp(values - peak)))


@triton.jit
def _option(
    values: tl.tensor, shared: tl.tensor, row: tl.tensor, per_row: tl.tensor, INDEX: tl.constexpr
) -> tl.tensor:
    """Read an option: the row's value if bit `INDEX` of `per_row` is set, or the shared one."""
    is_per_row = (per_row >> INDEX & 1) != 0
    return tl.where(is_per_row, tl.load(values + row, mask=is_per_row, other=0), shared)


@triton.jit
def _without(values: tl.tensor, best: tl.tensor, DEPTH: tl.constexpr) -> tl.tensor:
    """Take one occurrence of its `best` out of each column of `values`."""
    depths = tl.arange(0, DEPTH)[:, None]
    first = tl.min(tl.where(values == best[None, :], depths, DEPTH), 0)
    return tl.where(depths == first[None, :], -float("inf"), values)


@triton.jit(do_not_specialize=["per_row", "wants_masses", "has_rows"])
def survey_kernel(
    logits: tl.tensor,
    words: tl.tensor,
    mask_rows: tl.tensor,
    has_rows: tl.int32,
    scratch: tl.tensor,
    temperatures: tl.tensor,
    temperature: tl.float32,
    per_row: tl.int32,
    wants_masses: tl.int32,
    logits_stride: tl.tensor,
    words_stride: tl.tensor,
    width: tl.tensor,
    covered: tl.tensor,
    scratch_stride: tl.tensor,
    MASKED: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPTH: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    """Summarise some lanes of one row into `scratch`, for `draw_kernel`."""
    row, part = (tl.program_id(0) // PARTS).to(tl.int64), tl.program_id(0) % PARTS
    scratch += row * scratch_stride
    findings = scratch + 3 * BLOCK + part * _FINDINGS
    lanes = part * (BLOCK // PARTS) + tl.arange(0, BLOCK // PARTS)
    tokens = tl.arange(0, DEPTH)[:, None] * BLOCK + lanes[None, :]
    every = tl.load(logits + row * logits_stride + tokens, mask=tokens < width, other=0.0)
    every = tl.where((tokens < width) & (every == every), every.to(tl.float32), -float("inf"))
    words = _mask_of(words, mask_rows, has_rows, row, words_stride)
    allowed = _is_allowed(words, tokens, covered, MASKED)
    values = tl.where(allowed, every, -float("inf"))

    peak = tl.max(values)
    token = tl.min(tl.where(values == peak, tokens, 0x7FFFFFFF))
    tl.store(findings, peak)
    tl.store(findings + 1, token.to(tl.float32, bitcast=True))
    if wants_masses != 0:
        tl.store(findings + 3, _log_sum_exp(every))
        tl.store(findings + 4, _log_sum_exp(values))
    heat = _option(temperatures, temperature, row, per_row, 0)
    if heat > 0:
        best = tl.max(values, 0)
        masses = _weights(values, _LOWEST, best[None, :], tl.minimum(1.0 / heat, 1e30))
        tl.store(scratch + lanes, best)
        tl.store(scratch + 2 * BLOCK + lanes, tl.sum(masses, 0))
        rest = _without(values, best, DEPTH)
        second = tl.max(rest, 0)
        tl.store(scratch + BLOCK + lanes, second)
        tl.store(findings + 2, tl.max(_without(rest, second, DEPTH)))


@triton.jit
def _weigh_lanes(
    logits: tl.tensor,
    words: tl.tensor,
    width: tl.tensor,
    best: tl.tensor,
    second: tl.tensor,
    third: tl.tensor,
    floor: tl.tensor,
    peak: tl.tensor,
    scale: tl.tensor,
    MASKED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Sum each lane's probability mass, of the tokens from `floor` up."""
    if floor > third:
        masses = _weights(best, floor, peak, scale) + _weights(second, floor, peak, scale)
    else:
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
    third: tl.tensor,
    k: tl.tensor,
    floor: tl.tensor,
    peak: tl.tensor,
    MASKED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Find the k-th largest logit, or `floor` if that is higher, by bisection."""
    # The k-th largest of each lane's best two is a lower bound, found without a load.
    low, high = _rank_of(floor), _rank_of(peak)
    while low < high:
        middle = (low + high + 1) >> 1
        pivot = _value_of(middle)
        reached = tl.sum((best >= pivot).to(tl.int32) + (second >= pivot).to(tl.int32), 0) >= k
        low, high = tl.where(reached, middle, low), tl.where(reached, high, middle - 1)
    # Only a token that is not among its lane's best two can raise it, and none is above `third`.
    high = tl.where(third > _value_of(low), _rank_of(peak), low)
    candidate = low + 1
    while low < high:
        counts = tl.zeros([BLOCK], tl.int32)
        for start in range(0, width, BLOCK):
            values = _load(logits, words, start + tl.arange(0, BLOCK), width, MASKED)
            counts += (values >= _value_of(candidate)).to(tl.int32)
        is_low = tl.sum(counts, 0) >= k
        low, high = tl.where(is_low, candidate, low), tl.where(is_low, high, candidate - 1)
        candidate = (low + high + 1) >> 1
    return _value_of(low)


@triton.jit(do_not_specialize=["top_k", "seed", "position", "per_row", "wants_masses", "has_rows"])
def draw_kernel(
    logits: tl.tensor,
    words: tl.tensor,
    mask_rows: tl.tensor,
    has_rows: tl.int32,
    scratch: tl.tensor,
    out: tl.tensor,
    log_masses: tl.tensor,
    temperatures: tl.tensor,
    top_ks: tl.tensor,
    top_ps: tl.tensor,
    min_ps: tl.tensor,
    seeds: tl.tensor,
    positions: tl.tensor,
    temperature: tl.float32,
    top_k: tl.int64,
    top_p: tl.float32,
    min_p: tl.float32,
    seed: tl.int64,
    position: tl.int64,
    per_row: tl.int32,
    wants_masses: tl.int32,
    logits_stride: tl.tensor,
    words_stride: tl.tensor,
    width: tl.tensor,
    scratch_stride: tl.tensor,
    MASKED: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPTH: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    """Filter one row by min-p, top-k and top-p, and draw its token."""
    row = tl.program_id(0).to(tl.int64)
    logits += row * logits_stride
    words = _mask_of(words, mask_rows, has_rows, row, words_stride)
    scratch += row * scratch_stride
    findings = scratch + 3 * BLOCK + tl.arange(0, PARTS) * _FINDINGS
    peaks, tokens = tl.load(findings), tl.load(findings + 1).to(tl.int32, bitcast=True)
    peak = tl.max(peaks, 0)
    token = tl.min(tl.where(peaks == peak, tokens, 0x7FFFFFFF), 0)
    if wants_masses != 0:
        tl.store(log_masses + 2 * row, _log_sum_exp(tl.load(findings + 3)))
        tl.store(log_masses + 2 * row + 1, _log_sum_exp(tl.load(findings + 4)))

    heat = _option(temperatures, temperature, row, per_row, 0)
    k = _option(top_ks, top_k, row, per_row, 1)
    if (heat > 0) & (k != 1) & (tl.abs(peak) < float("inf")):
        share = _option(top_ps, top_p, row, per_row, 2)
        least = _option(min_ps, min_p, row, per_row, 3)
        key = _option(seeds, seed, row, per_row, 4).to(tl.int64)
        counter = _option(positions, position, row, per_row, 5).to(tl.uint32)
        lanes = scratch + tl.arange(0, BLOCK)
        best, second = tl.load(lanes), tl.load(lanes + BLOCK)
        third = tl.max(tl.load(findings + 2), 0)
        scale = tl.minimum(1.0 / heat, 1e30)
        floor = tl.where(least > 0, peak + heat * tl.log(least), -float("inf"))
        floor = tl.minimum(tl.maximum(floor, _LOWEST), peak)
        if (k > 0) & (k < width):
            floor = _top_k_floor(
                logits, words, width, best, second, third, k, floor, peak, MASKED, BLOCK
            )
        if floor > _LOWEST:
            masses = _weigh_lanes(
                logits, words, width, best, second, third, floor, peak, scale, MASKED, BLOCK
            )
        else:
            masses = tl.load(lanes + 2 * BLOCK) * _weights(best, floor, peak, scale)
        nucleus = share * tl.sum(masses, 0)
        attempt = counter * 0
        searching = heat > 0
        while searching:
            lane_bits, depth_bits, _, _ = tl.philox(key, counter, attempt, counter * 0, counter * 0)
            lane = _pick(masses, lane_bits, BLOCK)
            column = _load(logits, words, lane + tl.arange(0, DEPTH) * BLOCK, width, MASKED)
            depth = _pick(_weights(column, floor, peak, scale), depth_bits, DEPTH)
            token = lane + depth * BLOCK
            value = tl.max(tl.where(tl.arange(0, DEPTH) == depth, column, -float("inf")), 0)
            searching = (share < 1) & (value < peak)
            if searching:
                # Top-p by rejection, as in the CPU kernel.
                floor = _value_of(_rank_of(value) + 1)
                masses = _weigh_lanes(
                    logits, words, width, best, second, third, floor, peak, scale, MASKED, BLOCK
                )
                searching = tl.sum(masses, 0) >= nucleus
                attempt += 1
    tl.store(out + row, tl.where(peak > -float("inf"), token, -1).to(tl.int64))


@triton.jit(do_not_specialize=["has_rows"])
def greedy_kernel(
    logits: tl.tensor,
    words: tl.tensor,
    mask_rows: tl.tensor,
    has_rows: tl.int32,
    out: tl.tensor,
    logits_stride: tl.tensor,
    words_stride: tl.tensor,
    covered: tl.tensor,
    MASKED: tl.constexpr,
    WORDS: tl.constexpr,
) -> None:
    """Find a row's best allowed token. Of several that tie, the lowest wins."""
    row = tl.program_id(0).to(tl.int64)
    logits += row * logits_stride
    words = _mask_of(words, mask_rows, has_rows, row, words_stride)
    word, bit = tl.arange(0, WORDS)[:, None], tl.arange(0, 32)[None, :]
    best = tl.full([WORDS, 32], -float("inf"), tl.float32)
    best_start = tl.zeros([WORDS, 32], tl.int32)
    for start in range(0, covered, WORDS * 32):
        tokens = start + word * 32 + bit
        values = tl.load(logits + tokens, mask=tokens < covered, other=-float("inf"))
        # A NaN is never better.
        is_better = values.to(tl.float32) > best
        if MASKED:
            bits = tl.load(words + start // 32 + word, mask=start + word * 32 < covered, other=0)
            is_better &= (bits >> bit & 1) != 0
        best = tl.where(is_better, values.to(tl.float32), best)
        best_start = tl.where(is_better, start, best_start)
    peak = tl.max(best)
    token = tl.min(tl.where(best == peak, best_start + word * 32 + bit, 0x7FFFFFFF))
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
    """Write -inf over the forbidden logits of one block."""
    blocks = tl.cdiv(width, BLOCK)
    row = (tl.program_id(0) // blocks).to(tl.int64)
    tokens = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    allowed = _is_allowed(words + row * words_stride, tokens, covered, True)
    forbidden = tl.full([BLOCK], -float("inf"), tl.float32)
    tl.store(logits + row * logits_stride + tokens, forbidden, mask=(tokens < width) & ~allowed)


@functools.cache
def _stand_ins(device: torch.device) -> list[torch.Tensor]:
    """Make unread tensors for the options that all rows share, so that one build serves all."""
    return [torch.empty(1, dtype=dtype, device=device) for dtype in OPTION_DTYPES]


def _mask_arguments(
    logits: torch.Tensor, bitmask: torch.Tensor | None, options: Options
) -> tuple[tuple[torch.Tensor, torch.Tensor, int], int, int]:
    """What finds a row's mask, the masks' stride, and how many tokens have a logit and a bit."""
    # A kernel never reads a stand-in.
    rows = _stand_ins(logits.device)[-1] if options.mask_rows is None else options.mask_rows
    if bitmask is None:
        return (logits, rows, 0), 0, logits.shape[1]
    covered = min(logits.shape[1], bitmask.shape[1] * 32)
    return (bitmask, rows, int(options.mask_rows is not None)), bitmask.stride(0), covered


def _draw_greedily(
    logits: torch.Tensor, bitmask: torch.Tensor | None, options: Options
) -> torch.Tensor:
    out = logits.new_empty(logits.shape[0], dtype=torch.int64)
    mask, words_stride, covered = _mask_arguments(logits, bitmask, options)
    launch(
        greedy_kernel,
        logits.shape[0],
        *(logits, *mask, out, logits.stride(0), words_stride, covered),
        MASKED=bitmask is not None,
        WORDS=_GREEDY_BLOCK // 32,
        num_warps=_GREEDY_WARPS,
    )
    return out


def _draw(
    logits: torch.Tensor,
    bitmask: torch.Tensor | None,
    options: Options,
    log_masses: torch.Tensor | None,
) -> torch.Tensor:
    (rows, width), device = logits.shape, logits.device
    block = min(BLOCK, max(32, power_of_two(width)))
    depth = max(2, power_of_two(blocks_in(width, block)))
    parts = min(max(block * depth // TILE, 1), block)
    out = torch.empty(rows, dtype=torch.int64, device=device)
    stride = 3 * block + 16 * blocks_in(parts * _FINDINGS.value, 16)
    scratch = torch.empty(rows, stride, dtype=torch.float32, device=device)
    mask, words_stride, covered = _mask_arguments(logits, bitmask, options)
    columns, per_row = list(_stand_ins(device)), 0
    for index, values in enumerate(options.per_row):
        if values is not None:
            columns[index], per_row = values, per_row | 1 << index
    flags, strides = (per_row, int(log_masses is not None)), (logits.stride(0), words_stride)
    shape = {"MASKED": bitmask is not None, "BLOCK": block, "DEPTH": depth, "PARTS": parts}
    launch(
        survey_kernel,
        rows * parts,
        *(logits, *mask, scratch, columns[0], options.shared[0], *flags),
        *(*strides, width, covered, stride),
        **shape,
        num_warps=SURVEY_WARPS,
    )
    launch(
        draw_kernel,
        rows,
        *(logits, *mask, scratch, out, scratch if log_masses is None else log_masses),
        *(*columns, *options.shared, *flags, *strides, covered, stride),
        **shape,
        num_warps=DRAW_WARPS,
    )
    return out


def sample(logits: torch.Tensor, bitmask: torch.Tensor | None, options: Options) -> torch.Tensor:
    if options.is_greedy:
        return _draw_greedily(logits, bitmask, options)
    return _draw(logits, bitmask, options, None)


def sample_with_masses(
    logits: torch.Tensor, bitmask: torch.Tensor, options: Options
) -> tuple[torch.Tensor, torch.Tensor]:
    masses = torch.empty(len(logits), 2, dtype=torch.float32, device=logits.device)
    return _draw(logits, bitmask, options, masses), masses


def log_masses(logits: torch.Tensor, bitmask: torch.Tensor) -> torch.Tensor:
    return sample_with_masses(logits, bitmask, GREEDY)[1]


def apply_bitmask(logits: torch.Tensor, bitmask: torch.Tensor) -> None:
    rows, width = logits.shape
    sizes = (logits.stride(0), bitmask.stride(0), width, min(width, bitmask.shape[1] * 32))
    launch(mask_kernel, rows * blocks_in(width, BLOCK), logits, bitmask, *sizes, BLOCK=BLOCK)
