"""Draw one of a row's candidate logits, under its filters and without sorting.

Every filter comes down to a floor: the smallest logit that may still be drawn. The candidates lie
in chunks, and a chunk whose peak is under the floor is never read again.
"""

import math

import numpy as np

from tokenrail.kernels.cpu import simd
from tokenrail.kernels.cpu.simd import LANES, NEGATIVE_INFINITY, Pointer, Vector, helper, splat
from tokenrail.kernels.options import GOLDEN_GAMMA, MIX_MULTIPLIERS, NO_TOKEN, RowOptions

CHUNK = 256
_LOWEST = np.finfo(np.float32).min


@helper
def _mix(bits: np.uint64) -> np.uint64:
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(MIX_MULTIPLIERS[0])
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(MIX_MULTIPLIERS[1])
    return bits ^ (bits >> np.uint64(31))


@helper
def _uniform(seed: int, position: int, attempt: int) -> float:
    counter = np.uint64(position) + (np.uint64(attempt) << np.uint64(40))
    key = _mix(np.uint64(seed) + np.uint64(GOLDEN_GAMMA))
    return float(_mix(key + counter * np.uint64(GOLDEN_GAMMA)) >> np.uint64(11)) * 2.0**-53


@helper
def _rank_of(value: float) -> int:
    """An integer that orders as the float does, with no gaps between neighbours."""
    bits = simd.bits_of_float(value)
    return bits if bits >= 0 else -(bits & 0x7FFFFFFF)


@helper
def _value_of(rank: int) -> float:
    return simd.float_from_bits(rank) if rank >= 0 else -simd.float_from_bits(-rank)


@helper
def _kth_largest(values: Pointer, size: int, k: int, floor: float, peak: float) -> float:
    """The k-th largest of `values`, or `floor` if that is higher, by bisection."""
    low, high = _rank_of(floor), _rank_of(peak)
    while low < high:
        middle = (low + high + 1) >> 1
        pivot, count = splat(_value_of(middle)), 0
        for start in range(0, size, LANES):
            count += simd.count_bits(simd.at_least(simd.load(values, start), pivot))
        if count >= k:
            low = middle
        else:
            high = middle - 1
    return _value_of(low)


@helper
def _top_k_floor(
    values: Pointer, peaks: Pointer, spare: Pointer, chunks: int, k: int, floor: float, peak: float
) -> float:
    # k chunks reach the k-th largest peak, so at least k logits do, and seldom many more.
    simd.store(peaks, chunks, splat(NEGATIVE_INFINITY))
    floor = _kth_largest(peaks, chunks, k, floor, peak)
    kept = 0
    for chunk in range(chunks):
        if peaks[chunk] < floor:
            continue
        for start in range(chunk * CHUNK, (chunk + 1) * CHUNK, LANES):
            lanes = simd.at_least(simd.load(values, start), splat(floor))
            while lanes:
                spare[kept] = values[start + simd.lowest_bit(lanes)]
                kept += 1
                lanes &= lanes - 1
    simd.store(spare, kept, splat(NEGATIVE_INFINITY))
    return _kth_largest(spare, kept, k, floor, peak)


@helper
def _weights(logits: Vector, floor: float, peak: float, scale: float) -> Vector:
    weights = simd.exp((logits - splat(peak)) * splat(scale))
    return simd.select(simd.at_least(logits, splat(floor)), weights, splat(0.0))


@helper
def _weigh_chunks(
    values: Pointer,
    peaks: Pointer,
    masses: Pointer,
    chunks: int,
    floor: float,
    peak: float,
    scale: float,
) -> float:
    """Store each chunk's probability mass from `floor` up, and return their sum."""
    total = 0.0
    for chunk in range(chunks):
        mass = splat(0.0)
        if peaks[chunk] >= floor:
            for start in range(chunk * CHUNK, (chunk + 1) * CHUNK, LANES):
                mass = mass + _weights(simd.load(values, start), floor, peak, scale)
        masses[chunk] = simd.lane_sum(mass)
        total += masses[chunk]
    return total


@helper
def _locate(masses: Pointer, count: int, target: float) -> tuple[int, float]:
    """The item that holds `target` in the running sum, and how far into it that is.

    An item without mass is never the answer, even if rounding puts `target` past the end.
    """
    found = 0
    for index in range(count):
        if masses[index] > 0:
            found = index
            if target < masses[index]:
                return found, target
            target -= masses[index]
    return found, np.inf


@helper
def _first_peak(values: Pointer, peaks: Pointer, peak: float) -> int:
    chunk = 0
    while peaks[chunk] != peak:
        chunk += 1
    index = chunk * CHUNK
    while values[index] != peak:
        index += 1
    return index


@helper
def _pick_in_chunk(
    values: Pointer, spare: Pointer, floor: float, peak: float, scale: float, target: float
) -> int:
    for lane in range(0, CHUNK, LANES):
        simd.store(spare, lane, _weights(simd.load(values, lane), floor, peak, scale))
    return _locate(spare, CHUNK, target)[0]


@helper
def is_unfiltered(options: RowOptions) -> bool:
    """Whether the draw needs no more of a chunk than its peak and its mass."""
    temperature, top_k, top_p, min_p = options[:4]
    return not temperature > 0 or top_k == 1 or (top_k <= 0 and top_p >= 1 and min_p <= 0)


@helper
def _scale(options: RowOptions) -> float:
    """The inverse of the temperature, or 0 for a greedy draw."""
    return min(1.0 / options[0], 1e30) if options[0] > 0 and options[1] != 1 else 0.0


@helper
def chunk_mass(values: Pointer, peak: float, options: RowOptions) -> float:
    """The mass of one chunk, relative to its own peak."""
    scale, mass = _scale(options), splat(0.0)
    if scale and abs(peak) < np.inf:
        top, in_bits = splat(peak), splat(scale / math.log(2))
        for start in range(0, CHUNK, LANES):
            mass = mass + simd.exp2_of_negative((simd.load(values, start) - top) * in_bits)
    return simd.lane_sum(mass)


@helper
def draw_chunk(
    peaks: Pointer, masses: Pointer, chunks: int, options: RowOptions
) -> tuple[int, float]:
    """A chunk drawn by `chunk_mass`, and how far into that mass the draw lies; -1 for its peak."""
    best, scale, total = 0, _scale(options), 0.0
    for chunk in range(chunks):
        best = chunk if peaks[chunk] > peaks[best] else best
    peak = peaks[best]
    if not scale or abs(peak) == np.inf:
        return best, -1.0
    for start in range(0, chunks, LANES):
        relative = _weights(simd.load(peaks, start), _LOWEST, peak, scale)
        simd.store(masses, start, simd.load(masses, start) * relative)
    for chunk in range(chunks):
        total += masses[chunk]
    chunk, target = _locate(masses, chunks, _uniform(options[4], options[5], 0) * total)
    return chunk, target / math.exp((peaks[chunk] - peak) * scale)


@helper
def draw_within(
    values: Pointer, peaks: Pointer, spare: Pointer, target: float, options: RowOptions
) -> int:
    """The index in the one chunk that `values` holds, given what `draw_chunk` returned."""
    if peaks[0] == NEGATIVE_INFINITY:
        return NO_TOKEN
    if target < 0:
        return _first_peak(values, peaks, peaks[0])
    return _pick_in_chunk(values, spare, _LOWEST, peaks[0], _scale(options), target)


@helper
def draw(
    values: Pointer,
    peaks: Pointer,
    masses: Pointer,
    spare: Pointer,
    chunks: int,
    options: RowOptions,
) -> int:
    """The index of the drawn candidate. `values` holds whole chunks and no NaN."""
    temperature, top_k, top_p, min_p, seed, position = options
    peak = NEGATIVE_INFINITY
    for chunk in range(chunks):
        peak = max(peak, peaks[chunk])
    if peak == NEGATIVE_INFINITY:
        return NO_TOKEN
    scale = _scale(options)
    if not scale or peak == np.inf:
        return _first_peak(values, peaks, peak)

    floor = _LOWEST
    if min_p > 0:
        floor = max(floor, min(peak, np.float32(peak + temperature * math.log(min_p))))
    if 0 < top_k < chunks * CHUNK:
        floor = _top_k_floor(values, peaks, spare, chunks, top_k, floor, peak)

    total = _weigh_chunks(values, peaks, masses, chunks, floor, peak, scale)
    nucleus = top_p * total
    attempt = 0
    while True:
        chunk, target = _locate(masses, chunks, _uniform(seed, position, attempt) * total)
        own = simd.advance(values, chunk * CHUNK)
        index = chunk * CHUNK + _pick_in_chunk(own, spare, floor, peak, scale, target)
        if top_p >= 1 or values[index] == peak:
            return index
        # Top-p by rejection: the draw stands if the likelier tokens leave room in the nucleus.
        # If not, the whole nucleus is among them, and they are already weighed for the next draw.
        floor = _value_of(_rank_of(values[index]) + 1)
        total = _weigh_chunks(values, peaks, masses, chunks, floor, peak, scale)
        if not total >= nucleus:
            return index
        attempt += 1
