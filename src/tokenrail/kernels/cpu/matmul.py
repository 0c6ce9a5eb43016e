"""Matrix products against weights that are packed once, for a few rows as well as for many.

A panel holds 32 output columns, input by input, so a product reads its weights in order. Each
output is summed in the same order whatever the number of rows, so batching changes no bit.
"""

from typing import Any

import numpy as np
import torch
from llvmlite import binding, ir
from numba import config, types
from numba.core import cgutils

from tokenrail.kernels.cpu import simd
from tokenrail.kernels.cpu.simd import LANES, Pointer, advance, helper, pointer, splat
from tokenrail.kernels.cpu.threads import Pool, threaded

PANEL = 2 * LANES
_FEATURES = config.CPU_FEATURES or (
    "" if config.CPU_NAME else binding.get_host_cpu_features().flatten()
)
# The floats in a register, and the rows of a tile: as many as the registers hold two sums for.
WIDTH, TILE_ROWS = (16, 8) if "+avx512f" in _FEATURES else (8, 6)
_STRIPS = LANES // WIDTH
# The bytes of input rows that stay in a core's own cache while the panels pass.
_ROW_BYTES = 400_000
_RUNS_PER_THREAD = 2

STORE, ADD, GATED = range(3)
# The addresses of the weights and of the bias, the inputs, the panels, and the bytes of a weight.
Matrix = tuple[int, int, int, int, int]


class PackedMatrix:
    """Weights that bfloat16 holds exactly are stored so. The arithmetic is always float32."""

    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None = None) -> None:
        columns, inputs = weight.shape
        padding = -columns % PANEL
        narrow = weight.bfloat16()
        is_narrow = all(
            a.equal(b.to(a.dtype))
            for a, b in zip(weight.split(4096), narrow.split(4096), strict=True)
        )
        source = narrow.view(torch.int16) if is_narrow else weight.float()
        if padding:
            source = torch.nn.functional.pad(source, (0, 0, 0, padding))
        # A narrow word holds a column and the one 16 further on, which a shift and a mask part.
        order = (0, 2, 4, 3, 1) if is_narrow else (0, 2, 4, 1, 3)
        panels = source.reshape(-1, 2, _STRIPS, WIDTH, inputs).permute(order)
        self._weights = panels.contiguous()
        self._bias = torch.zeros(columns + padding, dtype=torch.float32)
        if bias is not None:
            self._bias[:columns] = bias
        addresses = (self._weights.data_ptr(), self._bias.data_ptr())
        self.fields: Matrix = (*addresses, inputs, len(panels), source.element_size())


def interleave(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    """The columns of a GATED product: each panel has 16 of the gate's, and then the same of
    `up`."""
    pairs = [part.unflatten(0, (-1, LANES)) for part in (gate, up)]
    return torch.stack(pairs, dim=1).flatten(0, 2)


def _emit_strip(builder: Any, rows: int, is_narrow: bool, strip: Any, operands: tuple) -> None:
    """Two registers of columns, for each row."""
    source, inputs, weights, upcoming, stride, tile = operands
    int64, int32 = ir.IntType(64), ir.IntType(32)
    floats, ints = ir.VectorType(ir.FloatType(), WIDTH), ir.VectorType(int32, WIDTH)
    sums = [cgutils.alloca_once_value(builder, floats(None)) for _ in range(2 * rows)]
    starts = [builder.gep(source, [builder.mul(inputs, int64(row))]) for row in range(rows)]
    with cgutils.for_range(builder, inputs) as loop:
        step = builder.add(builder.mul(strip, inputs), loop.index)
        simd.emit_prefetch(builder, builder.add(upcoming, builder.mul(step, stride)))
        if is_narrow:
            words = simd.emit_load(builder, weights, builder.mul(step, int64(WIDTH)), ints)
            parts = (
                builder.shl(words, ints([16] * WIDTH)),
                builder.and_(words, ints([-65536] * WIDTH)),
            )
            halves = [builder.bitcast(part, floats) for part in parts]
        else:
            first = builder.gep(weights, [builder.mul(step, int64(2 * WIDTH))])
            halves = [simd.emit_load(builder, first, int64(at), floats) for at in (0, WIDTH)]
        for row, start in enumerate(starts):
            value = simd.emit_splat(builder, builder.load(builder.gep(start, [loop.index])), WIDTH)
            for total, half in zip(sums[2 * row :], halves, strict=False):
                builder.store(simd.emit_fma(builder, value, half, builder.load(total)), total)
    for index, total in enumerate(sums):
        place = builder.add(builder.mul(strip, int64(WIDTH)), int64(index * LANES))
        simd.emit_store(builder, tile, place, builder.load(total))


@simd.instruction(
    types.void, types.int64, types.int64, None, types.int64, None, types.int64, types.int64, None
)
def _multiply_tile(builder: Any, rows: Any, weight_bytes: Any, *operands: Any) -> None:
    """One panel times `rows` rows. Meanwhile it prefetches from `upcoming`, `stride` bytes a
    step."""
    done = builder.append_basic_block()
    choice = builder.switch(builder.add(builder.mul(rows, rows.type(8)), weight_bytes), done)
    for count in range(1, TILE_ROWS + 1):
        for size in (2, 4):
            choice.add_case(rows.type(count * 8 + size), case := builder.append_basic_block())
            builder.position_at_end(case)
            with cgutils.for_range(builder, rows.type(_STRIPS)) as strip:
                _emit_strip(builder, count, size == 2, strip.index, operands)
            builder.branch(done)
    builder.position_at_end(done)


@helper
def _write_tile(
    tile: Pointer, rows: int, bias: Pointer, out: Pointer, width: int, mode: int
) -> None:
    for row in range(rows):
        low = simd.load(tile, row * PANEL) + simd.load(bias, 0)
        high = simd.load(tile, row * PANEL + LANES) + simd.load(bias, LANES)
        if mode == GATED:
            simd.store(out, row * width, low / (splat(1.0) + simd.exp(splat(0.0) - low)) * high)
            continue
        if mode == ADD:
            low, high = (
                low + simd.load(out, row * width),
                high + simd.load(out, row * width + LANES),
            )
        simd.store(out, row * width, low)
        simd.store(out, row * width + LANES, high)


@threaded
def _multiply_run(
    run: int, thread: int, runs: int, source: int, rows: int, matrix: Matrix, out: int, mode: int
) -> None:
    weights, bias, inputs, panels, weight_bytes = matrix
    panel_bytes = inputs * PANEL * weight_bytes
    columns = LANES if mode == GATED else PANEL
    tile = simd.stack_floats()
    band = max(_ROW_BYTES // (4 * inputs) // TILE_ROWS, 4) * TILE_ROWS
    for first in range(0, rows, band):
        count = min(band, rows - first)
        tiles = (count + TILE_ROWS - 1) // TILE_ROWS
        stride = (2 * WIDTH * weight_bytes + tiles - 1) // tiles
        for panel in range(panels * run // runs, panels * (run + 1) // runs):
            address = weights + panel * panel_bytes
            for index in range(tiles):
                # Tiles of even size, as one of a row or two waits on its own sums.
                row = first + count * index // tiles
                height = first + count * (index + 1) // tiles - row
                upcoming = (
                    address
                    + (panel_bytes if tiles > 1 else 4096)
                    + index * _STRIPS * inputs * stride
                )
                rows_in = advance(pointer(source, np.float32), row * inputs)
                _multiply_tile(
                    height,
                    weight_bytes,
                    rows_in,
                    inputs,
                    pointer(address, np.float32),
                    upcoming,
                    stride,
                    tile,
                )
                target = advance(pointer(out, np.float32), (row * panels + panel) * columns)
                offsets = advance(pointer(bias, np.float32), panel * PANEL)
                _write_tile(tile, height, offsets, target, panels * columns, mode)


@helper
def multiply(pool: Pool, source: int, rows: int, matrix: Matrix, out: int, mode: int) -> None:
    """STORE the product in `out`, ADD it to `out`, or store silu(gate) * up for GATED."""
    runs = min(pool[1] * (_RUNS_PER_THREAD if rows > 4 * TILE_ROWS else 1), matrix[3])
    _multiply_run(pool, runs, (runs, source, rows, matrix, out, mode))
