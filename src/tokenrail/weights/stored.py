"""A tensor that is still in its file, and is read a few rows at a time."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from tokenrail.errors import ConfigError

FLOAT_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


class Stored(NamedTuple):
    # A key of `FLOAT_TYPES`, or another of GGUF's types.
    kind: str
    shape: tuple[int, ...]
    # The rows from `start` to `stop`, as `[rows, bytes]`. Several threads may call it at once.
    read: Callable[[int, int], np.ndarray]

    def floats(self, start: int = 0, stop: int | None = None) -> np.ndarray:
        raw = self.read(start, self.shape[0] if stop is None else stop)
        return widened(raw, self.kind).reshape(-1, *self.shape[1:])

    def rows(self, first: int, count: int) -> "Stored":
        return Stored(
            self.kind,
            (count, *self.shape[1:]),
            lambda start, stop: self.read(first + start, first + stop),
        )

    def reordered(self, order: np.ndarray) -> "Stored":
        """The tensor with each run of `len(order)` rows in that order."""
        size = len(order)

        def read(start: int, stop: int) -> np.ndarray:
            first, rows = start // size * size, np.arange(start, stop)
            runs = self.read(first, -(-stop // size) * size)
            return runs[rows // size * size + order[rows % size] - first]

        return self._replace(read=read)

    def rounded(self, kind: str) -> "Stored":
        """The tensor rounded to one of `FLOAT_TYPES`."""

        def read(start: int, stop: int) -> np.ndarray:
            return _bytes_of(torch.from_numpy(self.floats(start, stop)).to(FLOAT_TYPES[kind]))

        return self if kind in (self.kind, "F32") else Stored(kind, self.shape, read)


def widened(raw: np.ndarray, kind: str) -> np.ndarray:
    """Convert `[rows, bytes]` to `[rows, numbers]` of float32."""
    if kind == "BF16":
        return np.left_shift(raw.view(np.uint16), 16, dtype=np.uint32).view(np.float32)
    if kind in FLOAT_TYPES:
        return raw.view(np.float32) if kind == "F32" else raw.view(np.float16).astype(np.float32)
    import gguf

    return gguf.dequantize(raw, gguf.GGMLQuantizationType[kind])


def in_file(path: Path, offset: int, size: int, kind: str, shape: tuple[int, ...]) -> Stored:
    """A tensor at a place in a file.

    It is read and not mapped, as mapped pages would count as a second copy of the weights.
    """

    def read(start: int, stop: int) -> np.ndarray:
        rows = np.empty((stop - start, size // shape[0]), np.uint8)
        with path.open("rb") as file:
            file.seek(offset + start * rows.shape[1])
            if file.readinto(rows.data) != rows.nbytes:
                raise ConfigError(f"{path} is cut off. Download it again.")
        return rows

    return Stored(kind, shape, read)


def in_memory(tensor: torch.Tensor) -> Stored:
    kinds = {dtype: kind for kind, dtype in FLOAT_TYPES.items()}
    kind = kinds.get(tensor.dtype, str(tensor.dtype))
    return Stored(kind, tuple(tensor.shape), lambda start, stop: _bytes_of(tensor[start:stop]))


def _bytes_of(tensor: torch.Tensor) -> np.ndarray:
    return tensor.detach().reshape(len(tensor), -1).contiguous().view(torch.uint8).numpy()
