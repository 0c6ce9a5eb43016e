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
    if not temperature > 0 or top_k == 1 or peak == np.inf:
        return _first_peak(values, peaks, peak)

    scale = min(1.0 / temperature, 1e30)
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
        for lane in range(0, CHUNK, LANES):
            logits = simd.load(values, chunk * CHUNK + lane)
            simd.store(spare, lane, _weights(logits, floor, peak, scale))
        index = chunk * CHUNK + _locate(spare, CHUNK, target)[0]
        if top_p >= 1 or values[index] == peak:
            return index
        # Top-p by rejection: the draw stands if the likelier tokens leave room in the nucleus.
        # If not, the whole nucleus is among them, and they are already weighed for the next draw.
        floor = _value_of(_rank_of(values[index]) + 1)
        total = _weigh_chunks(values, peaks, masses, chunks, floor, peak, scale)
        if not total >= nucleus:
            return index
        attempt += 1
