"""The steps that treat each row by itself: norms, matrix products, and a few small ones."""

import math

import numpy as np

from tokenrail.kernels.cpu import matmul, simd
from tokenrail.kernels.cpu.matmul import ADD, MATRIX
from tokenrail.kernels.cpu.simd import LANES, Pointer, advance, helper, pointer, splat
from tokenrail.kernels.cpu.steps import (
    PASS,
    PER_LAYER,
    ROUNDED,
    Record,
    address_of,
    floats_of,
    kernel,
    layout,
    pool_of,
    record,
)
from tokenrail.kernels.cpu.threads import threaded

# A row is `vectors` vectors of `size` floats, each of which is normalised alone.
_NORM = layout("source out size vectors weight mode", "epsilon")
_PRODUCT = layout("source out mode", matrix=MATRIX)
_ROWS = layout("buffer size", "factor")
_GATE = layout("buffer size column width gating")
_VECTORS_PER_ITEM = 4


@helper
def rms_norm(
    source: Pointer, size: int, weight: int, epsilon: float, out: Pointer, adds: bool
) -> None:
    """Store or add the RMS norm of one vector. `weight` is an address."""
    squares = splat(0.0)
    for index in range(0, size, LANES):
        squares = simd.fma(simd.load(source, index), simd.load(source, index), squares)
    scale = splat(1.0 / math.sqrt(simd.lane_sum(squares) / size + epsilon))
    for index in range(0, size, LANES):
        value = simd.load(source, index) * scale * simd.load(pointer(weight, np.float32), index)
        simd.store(out, index, value + simd.load(out, index) if adds else value)


@threaded
def _normalise_some(item: int, thread: int, step: Record, this: Record) -> None:
    end = min((item + 1) * _VECTORS_PER_ITEM, this.rows * step.vectors)
    for vector in range(item * _VECTORS_PER_ITEM, end):
        source = advance(floats_of(this, step.source), vector * step.size)
        out = advance(floats_of(this, step.out), vector * step.size)
        rms_norm(source, step.size, step.weight, step.epsilon, out, step.mode == ADD)


@kernel(_NORM)
def normalise(settings: int, at: int) -> None:
    step, this = record(settings, _NORM), record(at, PASS)
    items = (this.rows * step.vectors + _VECTORS_PER_ITEM - 1) // _VECTORS_PER_ITEM
    _normalise_some(pool_of(this), items, (step, this))


@kernel(_PRODUCT)
def multiply(settings: int, at: int) -> None:
    step, this = record(settings, _PRODUCT), record(at, PASS)
    source, out = address_of(this, step.source), address_of(this, step.out)
    scratch = (address_of(this, ROUNDED), this.room)
    matmul.multiply(pool_of(this), source, this.rows, step.matrix, out, step.mode, scratch)


@kernel(_ROWS)
def keep_wanted(settings: int, at: int) -> None:
    """Move the rows that need logits, which are in order, to the front of a buffer."""
    step, this = record(settings, _ROWS), record(at, PASS)
    floats, wanted = floats_of(this, step.buffer), pointer(this.wanted, np.int64)
    for row in range(this.rows):
        for index in range(0, step.size, LANES):
            value = simd.load(floats, wanted[row] * step.size + index)
            simd.store(floats, row * step.size + index, value)


@kernel(_ROWS)
def scale(settings: int, at: int) -> None:
    step, this = record(settings, _ROWS), record(at, PASS)
    floats = floats_of(this, step.buffer)
    for index in range(0, this.rows * step.size, LANES):
        simd.store(floats, index, simd.load(floats, index) * splat(step.factor))


@kernel(_GATE)
def gate_layer_input(settings: int, at: int) -> None:
    """Replace a buffer's gates by what they let through of this layer's columns of `PER_LAYER`."""
    step, this = record(settings, _GATE), record(at, PASS)
    for row in range(this.rows):
        gates = advance(floats_of(this, step.buffer), row * step.size)
        inputs = advance(floats_of(this, PER_LAYER), row * step.width + step.column)
        for index in range(0, step.size, LANES):
            gated = matmul.gated(simd.load(gates, index), simd.load(inputs, index), step.gating)
            simd.store(gates, index, gated)
