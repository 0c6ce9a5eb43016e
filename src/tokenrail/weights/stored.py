"""A tensor that is still in its file, and is read a few rows at a time."""

import math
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
    # A row runs along the last axis, but each number of a vector is one.
    read: Callable[[int, int], np.ndarray]

    def floats(self, start: int = 0, stop: int | None = None) -> np.ndarray:
        """Those rows as float32, or else the whole tensor in its shape."""
        if stop is None:
            return widened(self.read(0, _row_count(self.shape)), self.kind).reshape(self.shape)
        return widened(self.read(start, stop), self.kind)

    def rows(self, first: int, count: int) -> "Stored":
        return Stored(
            self.kind,
            (count, self.shape[-1]),
            lambda start, stop: self.read(first + start, first + stop),
        )

    def matrices(self) -> list["Stored"]:
        """The matrices of a tensor with three axes."""
        count, height, _ = self.shape
        return [self.rows(index * height, height) for index in range(count)]

    def picked(self, rows: np.ndarray) -> "Stored":
        """The matrix of those rows. Neighbours among them should not lie far apart."""

        def read(start: int, stop: int) -> np.ndarray:
            wanted = rows[start:stop]
            return self.read(first := int(wanted.min()), int(wanted.max()) + 1)[wanted - first]

        return Stored(self.kind, (len(rows), self.shape[-1]), read)

    def rounded(self, kind: str) -> "Stored":
        """The tensor rounded to one of `FLOAT_TYPES`."""

        def read(start: int, stop: int) -> np.ndarray:
            return _bytes_of(torch.from_numpy(self.floats(start, stop)).to(FLOAT_TYPES[kind]))

        return self if kind in (self.kind, "F32") else Stored(kind, self.shape, read)


def _row_count(shape: tuple[int, ...]) -> int:
    return math.prod(shape[:-1] or shape)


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
        rows = np.empty((stop - start, size // _row_count(shape)), np.uint8)
        with path.open("rb") as file:
            file.seek(offset + start * rows.shape[1])
            if file.readinto(rows.data) != rows.nbytes:
                raise ConfigError(f"{path} is cut off. Download it again.")
        return rows

    return Stored(kind, shape, read)


def in_memory(tensor: torch.Tensor) -> Stored:
    kinds = {dtype: kind for kind, dtype in FLOAT_TYPES.items()}
    kind = kinds.get(tensor.dtype, str(tensor.dtype))
    rows = tensor.reshape(_row_count(tuple(tensor.shape)), -1)
    return Stored(kind, tuple(tensor.shape), lambda start, stop: _bytes_of(rows[start:stop]))


def _bytes_of(tensor: torch.Tensor) -> np.ndarray:
    return tensor.detach().contiguous().view(torch.uint8).numpy()
