"""Stream weights from their files into the kernels' panels, so that memory holds one copy."""

import concurrent.futures
import functools
import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from tokenrail.kernels.cpu import dots, float_panel, formats, integer_panel
from tokenrail.kernels.cpu.formats import FORMATS, PANEL
from tokenrail.weights.gguf_blocks import copy_blocks
from tokenrail.weights.quantise import quantise
from tokenrail.weights.stored import FLOAT_TYPES, Stored, widened

# The weights that are converted at a time, which then stay in a core's cache.
_SLAB_WEIGHTS = 1 << 18
# Integers that are only copied never become floats, so more of them fit.
_COPIED_WEIGHTS = 1 << 20
_LINE_BYTES = 64


class Panels(NamedTuple):
    """One packed tensor. Its last panel is filled up with zeros."""

    kind: str
    inputs: int
    # `[panels, bytes]`
    data: np.ndarray

    @property
    def is_integer(self) -> bool:
        return self.kind in FORMATS

    def table(self) -> np.ndarray:
        """The addresses of each panel, and of its kernel."""
        if self.is_integer:
            kernel = integer_panel.kernel_for(FORMATS[self.kind], dots.AVAILABLE[0])
        else:
            kernel = float_panel.kernel_for(self.kind)
        offsets = np.arange(len(self.data), dtype=np.int64) * self.data.shape[1]
        addresses = self.data.ctypes.data + offsets
        return np.stack([addresses, np.full_like(addresses, kernel.address)], axis=1)

    def rows(self, indices: np.ndarray) -> np.ndarray:
        """Those rows of the tensor, as float32. This is how a token's embedding is found."""
        if self.is_integer:
            return formats.unpack(self.data, FORMATS[self.kind], indices)
        return widened(float_panel.unpack(self.data, self.kind, indices), self.kind)


def kinds_for(tensors: Sequence[Stored], wanted: str | None) -> list[str]:
    """Choose the types for tensors that share their inputs: all integers or all floats."""
    if wanted is None and all(each.kind in FLOAT_TYPES for each in tensors):
        return ["BF16" if _is_exact_in_bfloat16(each) else each.kind for each in tensors]
    target = wanted or "Q8_0"
    small_enough = [kind for kind, form in FORMATS.items() if form.bits <= FORMATS[target].bits]
    return [each.kind if each.kind in small_enough else target for each in tensors]


def _is_exact_in_bfloat16(tensor: Stored) -> bool:
    """Whether a float32 tensor loses nothing as bfloat16, from which many were widened."""
    return tensor.kind == "F32" and not any(
        tensor.read(*slab).view(np.uint16)[:, ::2].any() for slab in _slabs(tensor)
    )


def _slabs(tensor: Stored, weights: int = _SLAB_WEIGHTS) -> Iterator[tuple[int, int]]:
    """The first and the end of each run of rows, in whole panels of about so many weights."""
    rows, inputs = tensor.shape
    step = max(weights // (inputs * PANEL), 1) * PANEL
    return ((start, min(start + step, rows)) for start in range(0, rows, step))


def pack(tensors: Sequence[Stored], kinds: Sequence[str]) -> list[Panels]:
    """Pack each tensor as its kind.

    All lie in one array, for which numpy asks the system for huge pages. Beside that, memory holds
    one slab for each thread.
    """
    shapes = [_packed_shape(each, kind) for each, kind in zip(tensors, kinds, strict=True)]
    room = [-(-count * size // _LINE_BYTES) * _LINE_BYTES for count, size in shapes]
    arena = np.empty(sum(room) + _LINE_BYTES, np.uint8)
    starts = itertools.accumulate(room, initial=-arena.ctypes.data % _LINE_BYTES)
    packed = [
        Panels(kind, tensor.shape[1], arena[start : start + count * size].reshape(count, size))
        for tensor, kind, (count, size), start in zip(tensors, kinds, shapes, starts, strict=False)
    ]
    _on_all_threads(
        functools.partial(_fill, tensor, panels, *slab)
        for tensor, panels in zip(tensors, packed, strict=True)
        for slab in _slabs(tensor, _COPIED_WEIGHTS if _is_copied(tensor, panels) else _SLAB_WEIGHTS)
    )
    return packed


def _on_all_threads(jobs: Iterator[Callable[[], None]]) -> None:
    """Run the jobs, taking each only once a thread is free. After a failure no more start."""
    lock, has_ended = threading.Lock(), threading.Event()

    def work() -> None:
        try:
            while not has_ended.is_set():
                with lock:
                    job = next(jobs, None)
                if job is None:
                    return
                job()
        finally:
            has_ended.set()

    # The caller works too, and so hears Ctrl-C.
    count = torch.get_num_threads()
    with concurrent.futures.ThreadPoolExecutor(count) as threads:
        others = [threads.submit(work) for _ in range(count - 1)]
        work()
    for each in others:
        each.result()


def _packed_shape(tensor: Stored, kind: str) -> tuple[int, int]:
    rows, inputs = tensor.shape
    if kind in FORMATS:
        return -(-rows // PANEL), FORMATS[kind].panel_bytes(inputs)
    return -(-rows // PANEL), inputs * PANEL * FLOAT_TYPES[kind].itemsize


def _is_copied(tensor: Stored, panels: Panels) -> bool:
    """Whether the panels take the tensor's own integers."""
    return panels.is_integer and panels.kind == tensor.kind


def _fill(tensor: Stored, panels: Panels, start: int, stop: int) -> None:
    rows = tensor.read(start, stop)
    if missing := -len(rows) % PANEL:
        rows = np.pad(rows, ((0, missing), (0, 0)))
    out = panels.data[start // PANEL :][: len(rows) // PANEL]
    if _is_copied(tensor, panels):
        copy_blocks(rows, tensor.kind, formats.fields_in(out, FORMATS[panels.kind]))
    elif panels.is_integer:
        fields = formats.fields_in(out, FORMATS[panels.kind])
        quantise(widened(rows, tensor.kind), panels.kind, fields)
    else:
        is_narrowed = panels.kind != tensor.kind
        float_panel.pack(rows.view(np.uint16)[:, 1::2] if is_narrowed else rows, panels.kind, out)
