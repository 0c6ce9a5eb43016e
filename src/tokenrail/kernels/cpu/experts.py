"""The step of a mixture of experts: route each row, and run each expert once on all its rows.

A row's outputs are added in the order of its own choices, so batching changes no bit.
"""

import math

import numpy as np

from tokenrail.kernels.cpu import simd
from tokenrail.kernels.cpu.matmul import ADD, MATRIX, STORE, TILE_BYTES, multiply
from tokenrail.kernels.cpu.simd import LANES, Pointer, advance, helper, pointer, splat
from tokenrail.kernels.cpu.steps import (
    EXPERT_OUTPUTS,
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
from tokenrail.kernels.cpu.threads import Pool, threaded

_EXPERTS = layout(
    # `matrices` has two for each expert. A shared expert comes after the `count` others.
    "count active matrices hidden widest gating out mode "
    # A row of `PROJECTED` has `width` floats: the router's logits, and at `shared_column` that of
    # any shared expert.
    "width shared_column "
    # `biases` and `factors` are the addresses of a float for each expert.
    "uses_sigmoid normalises biases factors"
)
# The most rows that an expert takes at a time.
_BAND_ROWS = 128
# With so many bands for each thread, none waits long for the last.
_BANDS_PER_THREAD = 4
# For each row and choice: the expert, its weight, and the row of `EXPERT_OUTPUTS`.
Choices = tuple[np.ndarray, np.ndarray, np.ndarray]


def scratch_bytes(widest: int) -> int:
    """What one thread needs: a tile, and a band's inputs, inner values and rounded rows."""
    return TILE_BYTES + 3 * 4 * _BAND_ROWS * widest


@helper
def _sigmoid(logit: float) -> float:
    return 1.0 / (1.0 + math.exp(-logit))


@helper
def _softmax(scores: Pointer, count: int) -> None:
    peak, total = scores[0], 0.0
    for expert in range(count):
        peak = max(peak, scores[expert])
    for expert in range(count):
        scores[expert] = math.exp(scores[expert] - peak)
        total += scores[expert]
    for expert in range(count):
        scores[expert] /= total


@threaded
def _route(row: int, thread: int, step: Record, this: Record, choices: Choices) -> None:
    """Choose a row's experts, and weigh them."""
    chosen, weights = choices[0][row], choices[1][row]
    scores = advance(floats_of(this, PROJECTED), row * step.width)
    if step.uses_sigmoid:
        for expert in range(step.count):
            scores[expert] = _sigmoid(scores[expert])
    else:
        _softmax(scores, step.count)
    biases, total = pointer(step.biases, np.float32), 0.0
    for choice in range(step.active):
        best, highest = 0, scores[0] + biases[0]
        for expert in range(1, step.count):
            if scores[expert] + biases[expert] > highest:
                best, highest = expert, scores[expert] + biases[expert]
        chosen[choice], weights[choice] = best, scores[best]
        total += scores[best]
        scores[best] = -np.inf
    for choice in range(step.active):
        factor = pointer(step.factors, np.float32)[chosen[choice]]
        weights[choice] *= factor / max(total, 1e-20) if step.normalises else factor
    if step.shared_column:
        chosen[step.active], weights[step.active] = step.count, _sigmoid(scores[step.shared_column])


@helper
def _group(choices: Choices, experts: int) -> tuple[np.ndarray, np.ndarray]:
    """Sort the choices by expert, and note each one's place.

    Return the row at each place, and the bands: an expert, a first place and a count each.
    """
    chosen, _, places = choices
    counts, nexts = np.empty(experts, np.int64), np.empty(experts, np.int64)
    for expert in range(experts):
        counts[expert] = 0
    for row in range(len(chosen)):
        for expert in chosen[row]:
            counts[expert] += 1
    bands, found, first = np.empty((experts + chosen.size // _BAND_ROWS, 3), np.int64), 0, 0
    for expert in range(experts):
        nexts[expert], count = first, counts[expert]
        parts = (count + _BAND_ROWS - 1) // _BAND_ROWS
        for part in range(parts):
            start, end = count * part // parts, count * (part + 1) // parts
            bands[found, 0], bands[found, 1], bands[found, 2] = expert, first + start, end - start
            found += 1
        first += count
    rows = np.empty(chosen.size, np.int64)
    for row in range(len(chosen)):
        for choice, expert in enumerate(chosen[row]):
            places[row, choice], rows[nexts[expert]] = nexts[expert], row
            nexts[expert] += 1
    return rows, bands[:found]


@threaded
def _run_band(
    item: int,
    thread: int,
    pool: Pool,
    step: Record,
    this: Record,
    rows: np.ndarray,
    bands: np.ndarray,
) -> None:
    """Run one expert on a band of its rows, with `pool` for the products."""
    expert, first, count = bands[item, 0], bands[item, 1], bands[item, 2]
    tiles, part = this.room + thread * this.thread_bytes, 4 * _BAND_ROWS * step.widest
    inputs = tiles + pool[1] * TILE_BYTES
    inner, scratch = inputs + part, (inputs + 2 * part, tiles)
    for row in range(count):
        source = advance(floats_of(this, NORMED), rows[first + row] * step.hidden)
        for at in range(0, step.hidden, LANES):
            simd.store(pointer(inputs, np.float32), row * step.hidden + at, simd.load(source, at))
    matrices = records(step.matrices, 2 * expert + 2, MATRIX)
    out = address_of(this, EXPERT_OUTPUTS) + 4 * first * step.hidden
    multiply(pool, inputs, count, matrices[2 * expert], inner, step.gating, scratch)
    multiply(pool, inner, count, matrices[2 * expert + 1], out, np.int64(STORE), scratch)


@threaded
def _mix(row: int, thread: int, step: Record, this: Record, choices: Choices) -> None:
    """Add up a row's outputs by their weights."""
    weights, places = choices[1][row], choices[2][row]
    outputs = floats_of(this, EXPERT_OUTPUTS)
    out = advance(floats_of(this, step.out), row * step.hidden)
    for at in range(0, step.hidden, LANES):
        total = simd.load(out, at) if step.mode == ADD else splat(0.0)
        for choice in range(len(places)):
            output = simd.load(outputs, places[choice] * step.hidden + at)
            total = simd.fma(splat(weights[choice]), output, total)
        simd.store(out, at, total)


@kernel(_EXPERTS)
def run_experts(settings: int, at: int) -> None:
    """Send the rows of `NORMED` through the experts that the logits in `PROJECTED` choose."""
    step, this = record(settings, _EXPERTS), record(at, PASS)
    pool, shared = pool_of(this), 1 if step.shared_column else 0
    shape = (this.rows, step.active + shared)
    choices = (np.empty(shape, np.int64), np.empty(shape, np.float32), np.empty(shape, np.int64))
    _route(pool, this.rows, (step, this, choices))
    rows, bands = _group(choices, step.count + shared)
    # Threads take whole bands where that keeps all of them busy, and else share each product.
    outer, inner = pool, (pool[0], np.int64(1))
    if len(bands) % pool[1] and len(bands) < _BANDS_PER_THREAD * pool[1]:
        outer, inner = inner, outer
    _run_band(outer, len(bands), (inner, step, this, rows, bands))
    _mix(pool, this.rows, (step, this, choices))
