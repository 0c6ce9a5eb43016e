"""The steps that carry a state from token to token: short convolutions, and the gated delta rule.

A segment reads one state and writes another, so that the first can be gone back to. It may begin
from a state that an earlier segment of the same pass writes. So a thread takes some channels, or a
head, through all the segments in order. Tokens go one at a time, so no cut changes a bit.
"""

import math

import numpy as np

from tokenrail.kernels.cpu import simd
from tokenrail.kernels.cpu.row_steps import rms_norm
from tokenrail.kernels.cpu.simd import LANES, Pointer, Vector, advance, helper, pointer, splat
from tokenrail.kernels.cpu.steps import (
    NORMED,
    PASS,
    PROJECTED,
    SPARE,
    Record,
    floats_of,
    kernel,
    layout,
    pool_of,
    record,
    records,
)
from tokenrail.kernels.cpu.threads import threaded

# Some rows of one sequence, and the addresses of its states before and after them.
SEGMENT = layout("row count before after")
# In both, `state` is where the layer's floats begin in a state, and `width` is that of `PROJECTED`.
_CONVOLUTION = layout("channels length taps bias is_gated out state width")
_DELTA = layout(
    "key_heads value_heads key_size value_size cycles_keys decay_rates decay_bias norm "
    "state width gate_column beta_column alpha_column",
    "epsilon",
)
_CHANNELS_PER_ITEM = 512
# The tokens that pass over one strip of a head's state while that is in the nearest cache.
_CHUNK = 32
_UNIT_EPSILON = 1e-6
# A smaller decay counts as 0, as some processors are slow with the tiny floats that it would give.
_LEAST_DECAY = 1e-20


@threaded
def _convolve_channels(item: int, thread: int, step: Record, this: Record) -> None:
    """The state is `[length - 1, channels]`: the latest inputs, with the oldest first."""
    channels, last = step.channels, step.length - 1
    first, end = item * _CHANNELS_PER_ITEM, min((item + 1) * _CHANNELS_PER_ITEM, channels)
    taps, bias = pointer(step.taps, np.float32), pointer(step.bias, np.float32)
    for segment in records(this.segments, this.segment_count, SEGMENT):
        before = advance(pointer(segment.before, np.float32), step.state)
        after = advance(pointer(segment.after, np.float32), step.state)
        for row in range(segment.row, segment.row + segment.count):
            source = advance(floats_of(this, PROJECTED), row * step.width)
            out = advance(floats_of(this, step.out), row * channels)
            for at in range(first, end, LANES):
                simd.prefetch_float(source, step.width + at)
                value = simd.load(source, at)
                if step.is_gated:
                    value = value * simd.load(source, 2 * channels + at)
                total = simd.fma(value, simd.load(taps, last * channels + at), simd.load(bias, at))
                for place in range((last - 1) * channels + at, -1, -channels):
                    older = simd.load(before, place)
                    simd.store(after, place, value)
                    total, value = simd.fma(older, simd.load(taps, place), total), older
                gate = simd.load(source, channels + at) if step.is_gated else simd.sigmoid(total)
                simd.store(out, at, total * gate)
            before = after


@kernel(_CONVOLUTION)
def convolve(settings: int, at: int) -> None:
    """Convolve each channel of `PROJECTED` over the latest tokens, and apply SiLU.

    A gated one, as LFM2's, has no SiLU. Its row is an input gate, an output gate and the inputs.
    """
    step, this = record(settings, _CONVOLUTION), record(at, PASS)
    items = (step.channels + _CHANNELS_PER_ITEM - 1) // _CHANNELS_PER_ITEM
    _convolve_channels(pool_of(this), items, (step, this))


def scratch_bytes(key_size: int, value_size: int) -> int:
    """What one thread needs for the delta rule: a chunk's queries, keys, values and gates."""
    return 4 * _CHUNK * (2 * key_size + value_size + LANES)


@helper
def _scale_to_length(source: Pointer, size: int, length: float, out: Pointer) -> None:
    squares = splat(0.0)
    for at in range(0, size, LANES):
        squares = simd.fma(simd.load(source, at), simd.load(source, at), squares)
    scale = splat(length / math.sqrt(simd.lane_sum(squares) + _UNIT_EPSILON))
    for at in range(0, size, LANES):
        simd.store(out, at, simd.load(source, at) * scale)


@helper
def _prepare(step: Record, this: Record, head: int, row: int, out: Pointer) -> None:
    """Write a token's query, key, value, decay and beta for one head, one after the other."""
    size, keys = step.key_size, step.key_heads * step.key_size
    sharing = step.value_heads // step.key_heads
    key_head = head % step.key_heads if step.cycles_keys else head // sharing
    channels = 2 * keys + step.value_heads * step.value_size
    source = advance(floats_of(this, SPARE), row * channels)
    gates = advance(floats_of(this, PROJECTED), row * step.width)
    # Rows lie too far apart for the processor to foresee the next.
    for at in range(key_head * size, (key_head + 1) * size, LANES):
        simd.prefetch_float(source, 2 * channels + at)
        simd.prefetch_float(source, 2 * channels + keys + at)
    for at in range(head * step.value_size, (head + 1) * step.value_size, LANES):
        simd.prefetch_float(source, 2 * channels + 2 * keys + at)
        simd.prefetch_float(gates, step.gate_column + at)
    _scale_to_length(advance(source, key_head * size), size, 1 / math.sqrt(size), out)
    _scale_to_length(advance(source, keys + key_head * size), size, 1.0, advance(out, size))
    for at in range(0, step.value_size, LANES):
        simd.store(out, 2 * size + at, simd.load(source, 2 * keys + head * step.value_size + at))
    alpha = gates[step.alpha_column + head] + pointer(step.decay_bias, np.float32)[head]
    softplus = max(alpha, 0.0) + math.log1p(math.exp(-abs(alpha)))
    decay = math.exp(softplus * pointer(step.decay_rates, np.float32)[head])
    out[2 * size + step.value_size] = 0.0 if decay < _LEAST_DECAY else decay
    out[2 * size + step.value_size + 1] = 1 / (1 + math.exp(-gates[step.beta_column + head]))


@helper
def _recall(strip: Pointer, key: Pointer, size: int) -> Vector:
    """Multiply a key by a strip of the state, in the same order as `_update` does."""
    even = odd = splat(0.0)
    for at in range(0, size, 2):
        even = simd.fma(splat(key[at]), simd.load(strip, at * LANES), even)
        odd = simd.fma(splat(key[at + 1]), simd.load(strip, (at + 1) * LANES), odd)
    return even + odd


@helper
def _update(
    strips: tuple[Pointer, Pointer],
    query: Pointer,
    next_key: Pointer,
    size: int,
    decay: Vector,
    change: Vector,
) -> tuple[Vector, Vector]:
    """Decay the first strip and add the token's key times `change`, into the second.

    Return the products of the result with the token's query, and with the next token's key.
    """
    (before, after), key = strips, advance(query, size)
    a = b = c = d = splat(0.0)
    for at in range(0, size, 2):
        even = simd.fma(splat(key[at]), change, simd.load(before, at * LANES) * decay)
        odd = simd.fma(splat(key[at + 1]), change, simd.load(before, (at + 1) * LANES) * decay)
        simd.store(after, at * LANES, even)
        simd.store(after, (at + 1) * LANES, odd)
        a, b = simd.fma(splat(query[at]), even, a), simd.fma(splat(query[at + 1]), odd, b)
        c, d = simd.fma(splat(next_key[at]), even, c), simd.fma(splat(next_key[at + 1]), odd, d)
    return a + b, c + d


@threaded
def _delta_head(head: int, thread: int, step: Record, this: Record) -> None:
    """A head's state is `[strips, key_size, LANES]`: its columns do not depend on each other."""
    size, values = step.key_size, step.value_size
    room = pointer(this.room + thread * this.thread_bytes, np.float32)
    stride, own = 2 * size + values + LANES, step.state + head * size * values
    for segment in records(this.segments, this.segment_count, SEGMENT):
        before = advance(pointer(segment.before, np.float32), own)
        after, end = advance(pointer(segment.after, np.float32), own), segment.row + segment.count
        for first in range(segment.row, end, _CHUNK):
            count = min(_CHUNK, end - first)
            for index in range(count):
                _prepare(step, this, head, first + index, advance(room, index * stride))
            for column in range(0, values, LANES):
                old, new = advance(before, column * size), advance(after, column * size)
                recalled = _recall(old, advance(room, size), size)
                for index in range(count):
                    token = advance(room, index * stride)
                    next_key = advance(room, min(index + 1, count - 1) * stride + size)
                    decay, beta = splat(token[stride - LANES]), splat(token[stride - LANES + 1])
                    change = (simd.load(token, 2 * size + column) - recalled * decay) * beta
                    output, recalled = _update((old, new), token, next_key, size, decay, change)
                    # The output takes the value's place.
                    simd.store(token, 2 * size + column, output)
                    old = new
            before = after
            for index in range(count):
                row, result = first + index, advance(room, index * stride + 2 * size)
                rms_norm(result, values, step.norm, step.epsilon, result, np.bool_(False))
                gates = advance(floats_of(this, PROJECTED), row * step.width + step.gate_column)
                out = advance(floats_of(this, NORMED), (row * step.value_heads + head) * values)
                for at in range(0, values, LANES):
                    gate = simd.load(gates, head * values + at)
                    simd.store(out, at, simd.load(result, at) * gate * simd.sigmoid(gate))


@kernel(_DELTA)
def gated_delta(settings: int, at: int) -> None:
    """Run the gated delta rule on the queries, keys and values in `SPARE`, into `NORMED`."""
    step, this = record(settings, _DELTA), record(at, PASS)
    _delta_head(pool_of(this), step.value_heads, (step, this))
