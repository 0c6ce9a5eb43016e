"""Matrix products against weights that are packed once, for a few rows as well as for many.

Each output is summed in the same order whatever the number of rows, so batching changes no bit.
"""

from typing import Any

import numpy as np
from numba import types

from tokenrail.kernels.cpu import simd
from tokenrail.kernels.cpu.activations import RECORD_BYTES, round_block
from tokenrail.kernels.cpu.formats import BLOCK, PANEL
from tokenrail.kernels.cpu.simd import LANES, Vector, helper, pointer, splat
from tokenrail.kernels.cpu.threads import Pool, threaded

# The bytes of input rows that stay in a core's own cache while the panels pass.
_BAND_BYTES = 400_000
_FEWEST_BAND_ROWS, _MOST_BAND_ROWS = 32, 128
_RUNS_PER_THREAD = 4
# Each thread's room for the sums of two panels.
TILE_BYTES = 2 * _MOST_BAND_ROWS * PANEL * 4

# What becomes of a product. In a gated one, each panel of the gate is followed by one of `up`.
STORE, ADD, GELU, SILU_GATED, GELU_GATED, CLAMPED_GATED = range(6)
# Of gpt-oss's clamped SwiGLU.
CLAMP_LIMIT, CLAMP_ALPHA = 7.0, 1.702
MATRIX = np.dtype(
    [
        # An address: for each panel, those of its weights and of its kernel.
        ("table", np.int64),
        # The address of a float for each column, or 0.
        ("bias", np.int64),
        ("inputs", np.int64),
        ("panels", np.int64),
        ("is_integer", np.int64),
    ]
)
Matrix = Any
# Addresses: of room for the rounded rows, and of each thread's tile.
Scratch = tuple[int, int]


# A panel's kernel takes its weights, their inputs, the rows and their count, and a tile.
_call_kernel = simd.instruction(types.void, *[types.int64] * 6)(simd.emit_call)


@helper
def _band_rows(rows: int, row_bytes: int) -> int:
    """Bands are about equal, and a multiple of the rows that the kernels take at a time."""
    most = min(max(_BAND_BYTES // row_bytes // 8 * 8, _FEWEST_BAND_ROWS), _MOST_BAND_ROWS)
    bands = (rows + most - 1) // most
    return ((rows + bands - 1) // bands + 7) // 8 * 8


@threaded
def _round_rows(
    item: int, thread: int, source: int, rows: int, inputs: int, band: int, out: int
) -> None:
    """Four rows, which lie in one band."""
    blocks, first = inputs // BLOCK, 4 * item // band * band
    count = min(band, rows - first)
    for block in range(blocks):
        for row in range(4 * item, min(4 * item + 4, rows)):
            simd.prefetch(source + 4 * (row * inputs + block * BLOCK) + 512)
            simd.prefetch(source + 4 * (row * inputs + block * BLOCK) + 576)
            record = out + (first * blocks + block * count + row - first) * RECORD_BYTES
            floats = pointer(source + 4 * (row * inputs + block * BLOCK), np.float32)
            round_block(floats, pointer(record, np.int32))


@helper
def gated(gate: Vector, up: Vector, mode: int) -> Vector:
    """The activation of `gate`, times `up`."""
    opening = gate
    if mode == GELU_GATED:
        # (1 + tanh(x)) / 2 is sigmoid(2x).
        opening = splat(1.5957691216) * simd.fma(splat(0.044715) * gate * gate, gate, gate)
    elif mode == CLAMPED_GATED:
        gate = simd.clamp(gate, -np.inf, CLAMP_LIMIT)
        up = simd.clamp(up, -CLAMP_LIMIT, CLAMP_LIMIT) + splat(1.0)
        opening = gate * splat(CLAMP_ALPHA)
    return gate / (splat(1.0) + simd.exp(splat(0.0) - opening)) * up


@helper
def _write_tile(tile: int, rows: int, bias: int, out: int, width: int, mode: int) -> None:
    sums, target = pointer(tile, np.float32), pointer(out, np.float32)
    for row in range(rows):
        for lane in range(0, PANEL, LANES):
            value = simd.load(sums, row * PANEL + lane)
            if bias:
                value = value + simd.load(pointer(bias, np.float32), lane)
            if mode == ADD:
                value = value + simd.load(target, row * width + lane)
            elif mode == GELU:
                value = gated(value, splat(1.0), np.int64(GELU_GATED))
            elif mode != STORE:
                up = simd.load(sums, (rows + row) * PANEL + lane)
                if bias:
                    up = up + simd.load(pointer(bias, np.float32), PANEL + lane)
                value = gated(value, up, mode)
            simd.store(target, row * width + lane, value)


@helper
def _run_start(run: int, runs: int, units: int) -> int:
    """Later runs are shorter, so that no thread waits long for the last."""
    return units - units * (runs - run) ** 2 // runs**2


@threaded
def _multiply_run(
    item: int,
    thread: int,
    runs: int,
    source: tuple[int, int, int, int],
    matrix: Matrix,
    out: int,
    mode: int,
    tiles: int,
) -> None:
    """One band times a run of panels. `source` is its address, rows, row bytes and band rows."""
    address, rows, row_bytes, band = source
    run, first = item % runs, item // runs * band
    count, table = min(band, rows - first), pointer(matrix.table, np.int64)
    together = 2 if mode >= SILU_GATED else 1
    units, tile = matrix.panels // together, tiles + thread * TILE_BYTES
    for unit in range(_run_start(run, runs, units), _run_start(run + 1, runs, units)):
        target = out + 4 * (first * units + unit) * PANEL
        # Another core may have these lines, from the step before.
        for row in range(count):
            simd.prefetch_to_write(target + 4 * row * units * PANEL)
            simd.prefetch_to_write(target + 4 * row * units * PANEL + 64)
        for part in range(together):
            panel = unit * together + part
            _call_kernel(
                table[2 * panel + 1],
                table[2 * panel],
                matrix.inputs,
                address + first * row_bytes,
                count,
                tile + 4 * part * count * PANEL,
            )
        bias = matrix.bias + 4 * unit * together * PANEL if matrix.bias else 0
        _write_tile(tile, count, bias, target, units * PANEL, mode)


@helper
def multiply(
    pool: Pool, source: int, rows: int, matrix: Matrix, out: int, mode: int, scratch: Scratch
) -> None:
    row_bytes = matrix.inputs // BLOCK * RECORD_BYTES if matrix.is_integer else 4 * matrix.inputs
    band = _band_rows(rows, row_bytes)
    if matrix.is_integer:
        _round_rows(pool, (rows + 3) // 4, (source, rows, matrix.inputs, band, scratch[0]))
        source = scratch[0]
    # With few rows the weights' journey from memory sets the pace, and each new run stalls it.
    runs = min(pool[1] * (_RUNS_PER_THREAD if rows > 16 else 2), matrix.panels)
    bands = (rows + band - 1) // band
    arguments = (runs, (source, rows, row_bytes, band), matrix, out, mode, scratch[1])
    _multiply_run(pool, bands * runs, arguments)
