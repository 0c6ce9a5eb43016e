"""Copy GGUF's blocks of integer weights into the fields of the kernels' panels.

Codes stay four to a 32-bit word throughout, and are never spread out to a byte each. So a step
below works on four or more at once, and the commonest formats need only a transposition.
"""

import numpy as np

from tokenrail.kernels.cpu.formats import EACH_BYTE, PANEL, Fields


class _Blocks:
    """GGUF's blocks for whole panels. Each becomes a column of a chunk."""

    def __init__(self, rows: np.ndarray, chunks: int) -> None:
        self._bytes = rows.reshape(len(rows) // PANEL, PANEL, chunks, -1)

    def view(self, start: int, size: int, dtype: type = np.uint32) -> np.ndarray:
        """Those bytes of each block, as `[panels, chunks, items, PANEL]`."""
        return self._bytes[..., start : start + size].view(dtype).transpose(0, 2, 3, 1)

    def copy(self, start: int, size: int, dtype: type = np.uint32) -> np.ndarray:
        """Like `view`, but in order in memory, where arithmetic is several times as quick."""
        return np.ascontiguousarray(self.view(start, size, dtype))


def copy_blocks(rows: np.ndarray, kind: str, out: Fields) -> None:
    """Fill `out` from `rows`, which is `[columns, bytes]` for as many panels."""
    _READERS[kind](_Blocks(rows, out.header.shape[1]), out)


def _split(field: np.ndarray, *counts: int) -> np.ndarray:
    """Split the items of `[panels, chunks, ..., PANEL]` anew, into `counts` runs."""
    return field.reshape(*field.shape[:2], *counts, -1, PANEL)


def _exchange(first: np.ndarray, second: np.ndarray, bits: int) -> None:
    """In each run of `2 * bits` bits, swap the high half of `first` and the low of `second`."""
    difference = first >> bits
    difference ^= second
    difference &= 0xFFFFFFFF // ((1 << bits) + 1)
    second ^= difference
    difference <<= bits
    first ^= difference


def _transposed(words: np.ndarray, bits: int) -> np.ndarray:
    """Turn words that each have one step of several blocks into lines of one block's steps.

    In `words`, which is `[panels, chunks, runs, 8, PANEL]` and is overwritten, each byte has `bits`
    bits for each of a run's blocks. The result is `[panels, chunks, 8 blocks, bits, PANEL]`.
    """
    # A square of bits is transposed by swapping its corners, then those of its quarters, and so on.
    for size in (4, 2, 1):
        if size >= bits:
            halves = words.reshape(-1, 2, size * PANEL)
            _exchange(halves[:, 0], halves[:, 1], size)
    return _split(words, 8)


def _small_blocks(blocks: _Blocks, out: Fields) -> None:
    """Q4_0, Q4_1, Q5_0, Q5_1, IQ4_NL and MXFP4: the header, any fifth bits, and the low four."""
    start = out.header.shape[2] * out.header.itemsize
    out.header[:] = blocks.view(0, start, out.header.dtype.type)
    if out.header.shape[2] == 2:
        # GGUF adds this minimum, and subtracts that of a nested format.
        out.header[:, :, 1] = -out.header[:, :, 1]
    if out.lines.shape[3] == 5:
        out.lines[:, :, :, 4] = _fifth_bits(blocks.copy(start, 4))
        start += 4
    out.lines[:, :, 0, :4] = blocks.view(start, 16)


def _fifth_bits(words: np.ndarray) -> np.ndarray:
    """Move bit `4 * step + byte` of each word to bit `8 * byte + step`."""
    line = np.zeros_like(words)
    for step in range(8):
        # The product moves four bits to a byte each.
        line |= ((words >> 4 * step & 15) * 0x00204081 & EACH_BYTE) << step
    return line


def _q8_0(blocks: _Blocks, out: Fields) -> None:
    out.header[:] = blocks.view(0, 2, np.float16)
    out.lines[:, :, 0] = blocks.view(2, 32)
    out.lines[:] ^= 0x80 * EACH_BYTE


def _q2_k(blocks: _Blocks, out: Fields) -> None:
    out.multipliers[:] = _split(blocks.view(0, 16, np.int8), 8)
    out.lines[:] = _transposed(_split(blocks.copy(16, 64), 2), 2)
    out.header[:] = blocks.view(80, 4, np.float16)


def _q3_k(blocks: _Blocks, out: Fields) -> None:
    out.lines[..., 2:, :] = _transposed(_split(blocks.copy(0, 32), 1), 1)
    out.lines[..., :2, :] = _transposed(_split(blocks.copy(32, 64), 2), 2)
    low, high = blocks.copy(96, 8, np.uint8), blocks.copy(104, 4, np.uint8)
    lows = np.concatenate([low & 15, low >> 4], axis=2)
    highs = np.concatenate([high >> shift & 3 for shift in (0, 2, 4, 6)], axis=2)
    out.multipliers[:] = _split((lows | highs << 4).view(np.int8) - 32, 8)
    out.header[:] = blocks.view(108, 2, np.float16)


def _q4_k_or_q5_k(blocks: _Blocks, out: Fields) -> None:
    out.header[:] = blocks.view(0, 4, np.float16)
    # Twelve bytes hold eight scales and eight minimums. The last four of each are in two pieces.
    packed = blocks.copy(4, 12, np.uint8)
    scales, minimums, rest = packed[:, :, 0:4], packed[:, :, 4:8], packed[:, :, 8:12]
    for index, (first, low) in enumerate([(scales, rest & 15), (minimums, rest >> 4)]):
        out.multipliers[:, :, :4, index] = first & 63
        out.multipliers[:, :, 4:, index] = first >> 6 << 4 | low
    start = 16
    if out.lines.shape[3] == 5:
        out.lines[..., 4:, :] = _transposed(_split(blocks.copy(start, 32), 1), 1)
        start += 32
    out.lines[..., :4, :] = _transposed(_split(blocks.copy(start, 128), 4), 4)


def _q6_k(blocks: _Blocks, out: Fields) -> None:
    # In each half of a chunk, the first block shares its bytes with the third.
    low = _transposed(_split(blocks.copy(0, 128), 4), 4)
    _split(out.lines, 2, 2, 2)[..., :4, :] = _split(low, 2, 2, 2).swapaxes(3, 4)
    # The lines of high bits have four steps in a row, where `_transposed` takes every other.
    high = _split(blocks.view(128, 64), 2, 2).swapaxes(3, 4).copy()
    out.lines[..., 4:, :] = _transposed(high, 2)
    out.multipliers[:] = _split(blocks.view(192, 16, np.int8), 8)
    out.header[:] = blocks.view(208, 2, np.float16)


def _iq4_xs(blocks: _Blocks, out: Fields) -> None:
    out.header[:] = blocks.view(0, 2, np.float16)
    high, low = blocks.copy(2, 2, np.uint8), blocks.copy(4, 4, np.uint8)
    highs = np.stack([high >> shift & 3 for shift in (0, 2, 4, 6)], axis=3)
    lows = np.stack([low & 15, low >> 4], axis=3)
    out.multipliers[:] = (_split(lows, 8) | _split(highs, 8) << 4).view(np.int8) - 32
    out.lines[:] = _split(blocks.view(8, 128), 8)


_READERS = {
    **dict.fromkeys(["Q4_0", "Q4_1", "Q5_0", "Q5_1", "IQ4_NL", "MXFP4"], _small_blocks),
    "Q8_0": _q8_0,
    "Q2_K": _q2_k,
    "Q3_K": _q3_k,
    "Q4_K": _q4_k_or_q5_k,
    "Q5_K": _q4_k_or_q5_k,
    "Q6_K": _q6_k,
    "IQ4_XS": _iq4_xs,
}
