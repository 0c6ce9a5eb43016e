"""The fused mask-and-sample kernel: each allowed logit is read from memory once."""

import threading

import numpy as np
import torch

from tokenrail.jit import entry_point
from tokenrail.kernels.cpu import simd
from tokenrail.kernels.cpu.draw import (
    CHUNK,
    chunk_mass,
    draw,
    draw_chunk,
    draw_within,
    is_unfiltered,
)
from tokenrail.kernels.cpu.simd import (
    LANES,
    NEGATIVE_INFINITY,
    Pointer,
    Vector,
    helper,
    pointer,
    splat,
)
from tokenrail.kernels.cpu.threads import Pool, current_pool, threaded
from tokenrail.kernels.options import NO_TOKEN, Options, RowOptions

_FLOAT32, _FLOAT16, _BFLOAT16 = range(3)
_FORMATS = {torch.float32: _FLOAT32, torch.float16: _FLOAT16, torch.bfloat16: _BFLOAT16}
# Picking logits out one by one beats masking whole vectors while under 1 in 16 is allowed.
_SPARSE_SHARE = 16
_SCRATCH_ARRAYS = 5

# An address, a row stride in bytes, a width in items, and one of `_FORMATS`.
_Logits = tuple[int, int, int, int]
# An address (0 allows every token), a row stride in bytes, a width in words, and the address of
# `Options.mask_rows` or 0.
_Bitmask = tuple[int, int, int, int]


@helper
def _mask_of(bitmask: _Bitmask, row: int) -> int:
    """The address of the mask for a row of logits."""
    return bitmask[0] + (pointer(bitmask[3], np.int64)[row] if bitmask[3] else row) * bitmask[1]


@helper
def _load(address: int, token: int, number_format: int) -> Vector:
    if number_format == _FLOAT32:
        return simd.load(pointer(address, np.float32), token)
    if number_format == _FLOAT16:
        return simd.load_float16(pointer(address, np.uint16), token)
    return simd.load_bfloat16(pointer(address, np.uint16), token)


@helper
def _load_one(address: int, token: int, number_format: int) -> np.float32:
    """One logit, with NaN as -inf."""
    if number_format == _FLOAT32:
        value = pointer(address, np.float32)[token]
    elif number_format == _FLOAT16:
        value = simd.widen_float16(pointer(address, np.uint16)[token])
    else:
        value = simd.float_from_bits(pointer(address, np.uint16)[token] << 16)
    return value if value > NEGATIVE_INFINITY else NEGATIVE_INFINITY


@helper
def _gather(
    address: int, number_format: int, words: Pointer, width: int, values: Pointer, tokens: Pointer
) -> int:
    """List the allowed tokens and their logits. Returns how many, or -1 if the mask is dense."""
    word_count = (width + 31) // 32
    count = 0
    for first in range(0, word_count, LANES):
        if first + LANES <= word_count:
            live = simd.nonzero_words(words, first)
        else:
            live = (1 << (word_count - first)) - 1
        while live:
            word = first + simd.lowest_bit(live)
            live &= live - 1
            bits = np.int64(words[word])
            while bits:
                tokens[count] = word * 32 + simd.lowest_bit(bits)
                count += 1
                bits &= bits - 1
        if count > CHUNK + first * 32 // _SPARSE_SHARE + width // 64:
            return -1
    while count and tokens[count - 1] >= width:
        count -= 1
    # Apart from the scan, so that the cache misses overlap.
    for index in range(count):
        values[index] = _load_one(address, tokens[index], number_format)
    return count


@helper
def _copy_masked(address: int, number_format: int, mask: int, width: int, values: Pointer) -> None:
    """Copy the logits as float32, with -inf for NaN and for forbidden tokens."""
    halves = pointer(mask, np.uint16)
    forbidden = splat(NEGATIVE_INFINITY)
    for half in range(width // LANES):
        bits = halves[half] if mask else 0xFFFF
        logits = _load(address, half * LANES, number_format) if bits else forbidden
        simd.store(values, half * LANES, simd.keep_allowed(bits, logits))
    for token in range(width - width % LANES, width):
        allowed = not mask or halves[token // LANES] >> (token % LANES) & 1
        values[token] = _load_one(address, token, number_format) if allowed else NEGATIVE_INFINITY


@helper
def _close_chunks(values: Pointer, count: int, peaks: Pointer) -> int:
    """Pad `values` to whole chunks and note each one's peak. Returns the number of chunks."""
    chunks = (count + CHUNK - 1) // CHUNK
    for start in range(count, chunks * CHUNK, LANES):
        simd.store(values, start, splat(NEGATIVE_INFINITY))
    for chunk in range(chunks):
        peak = splat(NEGATIVE_INFINITY)
        for start in range(chunk * CHUNK, (chunk + 1) * CHUNK, LANES):
            peak = simd.maximum(simd.load(values, start), peak)
        peaks[chunk] = simd.lane_max(peak)
    return chunks


@helper
def _read_chunk(
    source: tuple[int, int, int, int], chunk: int, values: Pointer, peak: Pointer
) -> None:
    """`source` is the address of a row, its format, the address of its mask, and its width."""
    address, number_format, mask, width = source
    chunk_bytes = CHUNK * (4 if number_format == _FLOAT32 else 2)
    address, mask = address + chunk * chunk_bytes, mask + chunk * CHUNK // 8 if mask else 0
    count = min(CHUNK, width - chunk * CHUNK)
    if count < CHUNK or number_format != _FLOAT32 or not mask:
        _copy_masked(address, number_format, mask, count, values)
        _close_chunks(values, count, peak)
        return
    logits, words = pointer(address, np.float32), pointer(mask, np.uint32)
    low_peak = high_peak = splat(NEGATIVE_INFINITY)
    for word in range(CHUNK // 32):
        simd.prefetch(address + 4 * chunk_bytes + 128 * word)
        simd.prefetch(address + 4 * chunk_bytes + 128 * word + 64)
        low = simd.keep_allowed(words[word], simd.load(logits, 32 * word))
        high = simd.keep_allowed(words[word] >> LANES, simd.load(logits, 32 * word + LANES))
        simd.store(values, 32 * word, low)
        simd.store(values, 32 * word + LANES, high)
        low_peak, high_peak = simd.maximum(low, low_peak), simd.maximum(high, high_peak)
    peak[0] = simd.lane_max(simd.maximum(low_peak, high_peak))


@helper
def _draw_streaming(
    source: tuple[int, int, int, int],
    values: Pointer,
    peaks: Pointer,
    masses: Pointer,
    spare: Pointer,
    options: RowOptions,
) -> int:
    """Without a filter, a dense row passes through one chunk's room, which stays in the cache."""
    chunks = (source[3] + CHUNK - 1) // CHUNK
    for chunk in range(chunks):
        _read_chunk(source, chunk, values, simd.advance(peaks, chunk))
        masses[chunk] = chunk_mass(values, peaks[chunk], options)
    chunk, target = draw_chunk(peaks, masses, chunks, options)
    _read_chunk(source, chunk, values, peaks)
    index = draw_within(values, peaks, spare, target, options)
    return index if index == NO_TOKEN else chunk * CHUNK + index


@threaded
def _sample_rows(
    row: int,
    thread: int,
    logits: _Logits,
    bitmask: _Bitmask,
    shared: RowOptions,
    per_row: tuple[int, ...],
    scratch: tuple[int, int],
    out: np.ndarray,
) -> None:
    address, width, number_format = logits[0] + row * logits[1], logits[2], logits[3]
    mask = _mask_of(bitmask, row)
    array_bytes = scratch[1]
    own = scratch[0] + thread * _SCRATCH_ARRAYS * array_bytes
    values = pointer(own, np.float32)
    tokens = pointer(own + array_bytes, np.int32)
    peaks = pointer(own + 2 * array_bytes, np.float32)
    masses = pointer(own + 3 * array_bytes, np.float32)
    spare = pointer(own + 4 * array_bytes, np.float32)

    count = -1
    if mask:
        width = min(width, bitmask[2] * 32)
        count = _gather(address, number_format, pointer(mask, np.uint32), width, values, tokens)
    is_dense = count < 0
    options = (
        pointer(per_row[0], np.float32)[row] if per_row[0] else shared[0],
        pointer(per_row[1], np.int64)[row] if per_row[1] else shared[1],
        pointer(per_row[2], np.float32)[row] if per_row[2] else shared[2],
        pointer(per_row[3], np.float32)[row] if per_row[3] else shared[3],
        pointer(per_row[4], np.int64)[row] if per_row[4] else shared[4],
        pointer(per_row[5], np.int64)[row] if per_row[5] else shared[5],
    )
    if is_dense and is_unfiltered(options):
        out[row] = _draw_streaming(
            (address, number_format, mask, width), values, peaks, masses, spare, options
        )
        return
    if is_dense:
        _copy_masked(address, number_format, mask, width, values)
        count = width
    index = draw(values, peaks, masses, spare, _close_chunks(values, count, peaks), options)
    out[row] = index if is_dense or index == NO_TOKEN else tokens[index]


@entry_point
def _sample(pool: Pool, rows: int, arguments: tuple) -> None:
    _sample_rows(pool, rows, arguments)


@threaded
def _mask_rows(row: int, thread: int, logits: _Logits, bitmask: _Bitmask) -> None:
    address, width, number_format = logits[0] + row * logits[1], logits[2], logits[3]
    words = pointer(_mask_of(bitmask, row), np.uint32)
    for word in range((width + 31) // 32):
        first, count = word * 32, min(32, width - word * 32)
        bits = np.int64(words[word]) if word < bitmask[2] else 0
        if bits == 0xFFFFFFFF:
            continue
        if number_format == _FLOAT32 and count == 32:
            floats = pointer(address, np.float32)
            for lane in (0, LANES):
                kept = simd.load(floats, first + lane)
                masked = simd.select(bits >> lane, kept, splat(NEGATIVE_INFINITY))
                simd.store(floats, first + lane, masked)
            continue
        forbidden = ~bits & ((1 << count) - 1)
        while forbidden:
            token = first + simd.lowest_bit(forbidden)
            forbidden &= forbidden - 1
            if number_format == _FLOAT32:
                pointer(address, np.float32)[token] = NEGATIVE_INFINITY
            else:
                pointer(address, np.uint16)[token] = 0xFC00 if number_format == _FLOAT16 else 0xFF80


@entry_point
def _mask(pool: Pool, rows: int, logits: _Logits, bitmask: _Bitmask) -> None:
    _mask_rows(pool, rows, (logits, bitmask))


@threaded
def _weigh_rows(row: int, thread: int, logits: _Logits, bitmask: _Bitmask, out: np.ndarray) -> None:
    address, width, number_format = logits[0] + row * logits[1], logits[2], logits[3]
    halves, lowest = pointer(_mask_of(bitmask, row), np.uint16), splat(NEGATIVE_INFINITY)
    tail = simd.stack_floats()
    simd.store(tail, 0, lowest)
    for token in range(width - width % LANES, width):
        tail[token % LANES] = _load_one(address, token, number_format)

    def read(half: int) -> tuple[Vector, int]:
        values = (
            _load(address, half * LANES, number_format)
            if half < width // LANES
            else simd.load(tail, 0)
        )
        return simd.maximum(values, lowest), halves[half] if half < 2 * bitmask[2] else 0

    peaks = allowed_peaks = lowest
    for half in range((width + LANES - 1) // LANES):
        values, bits = read(half)
        peaks = simd.maximum(values, peaks)
        allowed_peaks = simd.maximum(simd.keep_allowed(bits, values), allowed_peaks)
    peak, allowed_peak = simd.lane_max(peaks), simd.lane_max(allowed_peaks)
    total = allowed = splat(0.0)
    for half in range((width + LANES - 1) // LANES):
        values, bits = read(half)
        total = total + simd.exp(values - splat(peak))
        if bits:
            allowed = allowed + simd.exp(simd.keep_allowed(bits, values) - splat(allowed_peak))
    out[row, 0] = peak + np.log(np.float64(simd.lane_sum(total)))
    out[row, 1] = allowed_peak + np.log(np.float64(simd.lane_sum(allowed)))


@entry_point
def _weigh(pool: Pool, logits: _Logits, bitmask: _Bitmask, out: np.ndarray) -> None:
    _weigh_rows(pool, len(out), (logits, bitmask, out))


class _Scratch(threading.local):
    """Working memory that outlives a call, because fresh pages cost more than the kernel."""

    def __init__(self) -> None:
        self._memory = torch.empty(0, dtype=torch.uint8)
        self._size = 0

    def reserve(self, threads: int, width: int) -> tuple[int, int]:
        """The address of every thread's arrays, and the bytes of one array."""
        array_bytes = (width // CHUNK + 2) * CHUNK * 4
        size = threads * _SCRATCH_ARRAYS * array_bytes
        if size > self._size:
            self._memory, self._size = torch.empty(size, dtype=torch.uint8, device="cpu"), size
        return self._memory.data_ptr(), array_bytes


_scratch = _Scratch()


def _describe_logits(logits: torch.Tensor) -> _Logits:
    stride = logits.stride(0) * logits.element_size()
    return logits.data_ptr(), stride, logits.shape[1], _FORMATS[logits.dtype]


def _describe_bitmask(bitmask: torch.Tensor | None, rows: torch.Tensor | None = None) -> _Bitmask:
    if bitmask is None:
        return 0, 0, 0, 0
    address_of_rows = 0 if rows is None else rows.data_ptr()
    return bitmask.data_ptr(), bitmask.stride(0) * 4, bitmask.shape[1], address_of_rows


def sample(logits: torch.Tensor, bitmask: torch.Tensor | None, options: Options) -> torch.Tensor:
    rows, width = logits.shape
    pool = current_pool()
    out = np.empty(rows, np.int64)
    arguments = (
        _describe_logits(logits),
        _describe_bitmask(bitmask, options.mask_rows),
        options.shared,
        tuple([0 if values is None else values.data_ptr() for values in options.per_row]),
        _scratch.reserve(pool[1], width),
        out,
    )
    _sample(pool, rows, arguments)
    return torch.from_numpy(out)


def apply_bitmask(logits: torch.Tensor, bitmask: torch.Tensor) -> None:
    _mask(current_pool(), len(logits), _describe_logits(logits), _describe_bitmask(bitmask))


def log_masses(logits: torch.Tensor, bitmask: torch.Tensor) -> torch.Tensor:
    return _log_masses(logits, _describe_bitmask(bitmask))


def _log_masses(logits: torch.Tensor, bitmask: _Bitmask) -> torch.Tensor:
    out = np.empty((len(logits), 2))
    _weigh(current_pool(), _describe_logits(logits), bitmask, out)
    return torch.from_numpy(out)


def sample_with_masses(
    logits: torch.Tensor, bitmask: torch.Tensor, options: Options
) -> tuple[torch.Tensor, torch.Tensor]:
    masses = _log_masses(logits, _describe_bitmask(bitmask, options.mask_rows))
    return sample(logits, bitmask, options), masses
