"""The layouts in which gpt-oss's checkpoints keep their experts, turned into the usual ones."""

import functools
from collections.abc import Callable, Mapping

import numpy as np

from tokenrail.weights.decoder import Malformed
from tokenrail.weights.stored import FLOAT_TYPES, Stored

# The bytes of an MXFP4 block's 32 codes.
_CODE_BYTES = 16


def with_mxfp4_joined(tensors: Mapping[str, Stored]) -> dict[str, Stored]:
    """Join each pair of tensors `NAME_blocks` and `NAME_scales` into one of GGUF's type MXFP4."""
    joined = dict(tensors)
    for name in [name.removesuffix("_blocks") for name in tensors if name.endswith("_blocks")]:
        blocks, scales = joined.pop(f"{name}_blocks"), joined.pop(f"{name}_scales", None)
        if not scales or (blocks.kind, scales.kind) != ("U8", "U8"):
            raise Malformed(f"its tensor {name}_blocks is not MXFP4 with scales")
        if len(scales.shape) != 3 or blocks.shape != (*scales.shape, _CODE_BYTES):
            raise Malformed(f"its tensor {name}_blocks does not fit its scales")
        joined[name] = _mxfp4(blocks, scales)
    return joined


def _mxfp4(blocks: Stored, scales: Stored) -> Stored:
    """Reorder the codes: a byte of transformers has two neighbours, and GGUF's are 16 apart."""
    experts, outputs, per_row = scales.shape

    def read(start: int, stop: int) -> np.ndarray:
        pairs = blocks.read(start * per_row, stop * per_row)
        codes = np.stack([pairs & 15, pairs >> 4], axis=2).reshape(-1, 2, _CODE_BYTES)
        fields = [scales.read(start, stop).reshape(-1, 1), codes[:, 0] | codes[:, 1] << 4]
        return np.concatenate(fields, axis=1).reshape(stop - start, -1)

    return Stored("MXFP4", (experts, outputs, per_row * 2 * _CODE_BYTES), read)


def transposer() -> Callable[[Stored], Stored]:
    """Make a function that transposes matrices of floats.

    Any row of a result needs all of its matrix, so the latest few stay in memory while they load.
    """

    @functools.lru_cache(maxsize=16)
    def whole(matrix: Stored) -> np.ndarray:
        return matrix.read(0, matrix.shape[0]).view(f"u{FLOAT_TYPES[matrix.kind].itemsize}").T

    def transposed(matrix: Stored) -> Stored:
        def read(start: int, stop: int) -> np.ndarray:
            return np.ascontiguousarray(whole(matrix)[start:stop]).view(np.uint8)

        return Stored(matrix.kind, matrix.shape[::-1], read)

    return transposed
