"""A forward pass as a list of steps, which one call runs.

A step is a kernel with a record of settings. Kernels are C functions that are compiled on first
use, so a model pays only for the kinds of layer that it has. Records hold addresses, or 0.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numba import carray, types

from tokenrail.jit import c_function, entry_point
from tokenrail.kernels.cpu import simd
from tokenrail.kernels.cpu.simd import Pointer, helper, pointer
from tokenrail.kernels.cpu.threads import Pool

Record = Any
# The buffers that steps read and write, each with a row of floats for each token.
HIDDEN, NORMED, PROJECTED, SPARE, ROUNDED, EXPERT_OUTPUTS, PER_LAYER, LOGITS = BUFFERS = range(8)


def layout(integers: str, floats: str = "", **records: np.dtype) -> np.dtype:
    """The type of a record whose fields have those names."""
    fields = [(name, np.int64) for name in integers.split()]
    return np.dtype([*fields, *((name, np.float64) for name in floats.split()), *records.items()])


PASS = layout(
    # The thread pool, and room for each of its threads.
    "launcher threads room thread_bytes "
    # The table of the buffers, and how many rows they have. If only the rows that need logits go
    # on, `wanted` says which those were.
    "buffers rows wanted "
    # For attention: its `TOKEN`s, the cell of each row, the sequences' tables of cells, and
    # `[RoPEs, rows, rope_width]` cosines and sines.
    "tokens cells tables rope_tables rope_width "
    # The table of each KV cache's keys and values, its cells, and the bytes of one number.
    "caches cache_cells number_bytes "
    # For recurrent layers.
    "segments segment_count"
)
STEP = layout("kernel settings which_pass")


class Kernel(NamedTuple):
    """A function of the addresses of its settings and of a `PASS`, and the settings' type."""

    function: Callable[[int, int], None]
    settings: np.dtype

    @property
    def address(self) -> int:
        return _compiled(self.function).address


@functools.cache
def _compiled(function: Callable[[int, int], None]) -> Any:
    return c_function(function, "step")


def kernel(settings: np.dtype) -> Callable[[Callable[[int, int], None]], Kernel]:
    return lambda function: Kernel(function, settings)


@helper
def records(address: int, count: int, dtype: np.dtype) -> np.ndarray:
    return carray(simd.void_pointer(address), count, dtype)


@helper
def record(address: int, dtype: np.dtype) -> Record:
    return carray(simd.void_pointer(address), 1, dtype)[0]


@helper
def pool_of(this: Record) -> Pool:
    return this.launcher, this.threads


@helper
def address_of(this: Record, buffer: int) -> int:
    return pointer(this.buffers, np.int64)[buffer]


@helper
def floats_of(this: Record, buffer: int) -> Pointer:
    return pointer(pointer(this.buffers, np.int64)[buffer], np.float32)


_call = simd.instruction(types.void, *[types.int64] * 3)(simd.emit_call)


@entry_point
def run(steps: np.ndarray, passes: np.ndarray) -> None:
    """Run each of the `STEP`s on the rows of its `PASS`."""
    for step in steps:
        if passes[step.which_pass].rows:
            this = np.int64(passes.ctypes.data) + step.which_pass * passes.itemsize
            _call(step.kernel, step.settings, this)
