"""Stream weights from their files into the kernels' panels, so that memory holds one copy."""

import concurrent.futures
from collections.abc import Iterator, Sequence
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
        addresses = self.data.ctypes.data + np.arange(len(self.data)) * self.data.shape[1]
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


def _slabs(tensor: Stored) -> Iterator[tuple[int, int]]:
    rows, inputs = tensor.shape
    step = max(_SLAB_WEIGHTS // (inputs * PANEL), 1) * PANEL
    return ((start, min(start + step, rows)) for start in range(0, rows, step))


def pack(tensors: Sequence[Stored], kinds: Sequence[str]) -> list[Panels]:
    """Pack each tensor as its kind.

    All lie in one array, for which numpy asks the system for huge pages.
    """
    shapes = [_packed_shape(each, kind) for each, kind in zip(tensors, kinds, strict=True)]
    arena = np.empty(sum(count * size for count, size in shapes) + _LINE_BYTES, np.uint8)
    packed, start = [], -arena.ctypes.data % _LINE_BYTES
    for tensor, kind, (count, size) in zip(tensors, kinds, shapes, strict=True):
        packed.append(
            Panels(kind, tensor.shape[1], arena[start:][: count * size].reshape(-1, size))
        )
        start += count * size
    with concurrent.futures.ThreadPoolExecutor(torch.get_num_threads()) as threads:
        list(threads.map(_fill, tensors, packed))
    return packed


def _packed_shape(tensor: Stored, kind: str) -> tuple[int, int]:
    rows, inputs = tensor.shape
    if kind in FORMATS:
        return -(-rows // PANEL), FORMATS[kind].panel_bytes(inputs)
    return -(-rows // PANEL), inputs * PANEL * FLOAT_TYPES[kind].itemsize


def _fill(tensor: Stored, panels: Panels) -> None:
    for start, stop in _slabs(tensor):
        rows = tensor.read(start, stop)
        if missing := -len(rows) % PANEL:
            rows = np.pad(rows, ((0, missing), (0, 0)))
        out = panels.data[start // PANEL :][: len(rows) // PANEL]
        if not panels.is_integer:
            is_narrowed = panels.kind != tensor.kind
            float_panel.pack(
                rows.view(np.uint16)[:, 1::2] if is_narrowed else rows, panels.kind, out
            )
        elif panels.kind == tensor.kind:
            copy_blocks(rows, tensor.kind, formats.fields_in(out, FORMATS[panels.kind]))
        else:
            fields = formats.fields_in(out, FORMATS[panels.kind])
            quantise(widened(rows, tensor.kind), panels.kind, fields)
