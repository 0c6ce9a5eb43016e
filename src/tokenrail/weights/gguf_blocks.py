"""Take GGUF's blocks of integer weights apart, into the fields that the kernels' panels have.

Codes stay four to a 32-bit word throughout, so each step below works on four at once.
"""

import numpy as np

from tokenrail.kernels.cpu.formats import EACH_BYTE, FORMATS, PANEL, STEPS, Fields

_LOW = 15 * EACH_BYTE


def fields_of(rows: np.ndarray, kind: str, inputs: int) -> Fields:
    """Take apart `rows`, which is `[columns, bytes]` for whole panels."""
    form = FORMATS[kind]
    blocks = rows.reshape(len(rows) // PANEL, PANEL, inputs // (4 * STEPS * form.blocks), -1)

    def field(start: int, size: int, dtype: type = np.uint32) -> np.ndarray:
        """Those bytes of each block, as `[panels, chunks, items, PANEL]`."""
        items: np.ndarray = blocks[..., start : start + size].view(dtype)
        return np.ascontiguousarray(items.transpose(0, 2, 3, 1))

    if kind == "Q6_K":
        multipliers = _by_blocks(field(192, 16, np.int8), 8)
        return Fields(
            field(208, 2, np.float16), _six_bits(field(0, 128), field(128, 64)), multipliers
        )
    start = 4 if form.has_minimum else 2
    header = field(0, start, np.float16)
    if form.is_nested:
        codes = _nibbles(_by_blocks(field(48 if form.bits == 5 else 16, 128), 4))
        if form.bits == 5:
            codes |= _spread(field(16, 32)[:, :, None], range(8), 1)
        return Fields(header, codes, _six_bit_multipliers(field(4, 12, np.uint8)))
    if form.bits == 8:
        return Fields(header, _by_blocks(field(2, 32) ^ 0x80 * EACH_BYTE, 1))
    if form.has_minimum:
        # GGUF adds this one, and subtracts that of a nested format.
        header[:, :, 1] = -header[:, :, 1]
    codes = _by_blocks(_nibbles(_by_blocks(field(start + 4 * (form.bits - 4), 16), 1)), 1)
    if form.bits == 5:
        # Bit `i` of one word is the fifth of code `i`. The product moves four to a byte each.
        fours = field(start, 4)[:, :, None] >> np.arange(0, 32, 4, dtype=np.uint32)[:, None] & 15
        codes |= (fours * 0x00204081 & EACH_BYTE) << 4
    return Fields(header, codes)


def _by_blocks(field: np.ndarray, blocks: int) -> np.ndarray:
    return field.reshape(*field.shape[:2], blocks, -1, PANEL)


def _nibbles(words: np.ndarray) -> np.ndarray:
    """Split each block into one of its bytes' low halves, and one of their high halves."""
    both = np.empty((*words.shape[:3], 2, *words.shape[3:]), np.uint32)
    np.bitwise_and(words, _LOW, out=both[:, :, :, 0])
    np.bitwise_and(words >> 4, _LOW, out=both[:, :, :, 1])
    return _by_blocks(both, 2 * words.shape[2])


def _spread(words: np.ndarray, shifts: range, mask: int) -> np.ndarray:
    """Move each block's high bits, which it has at its own shift, above the low four."""
    return (words >> np.array(shifts, np.uint32)[:, None, None] & mask * EACH_BYTE) << 4


def _six_bits(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Join the low and high bits of Q6_K's codes.

    Each half of a chunk has four blocks, with two sets of low bits and one of high bits.
    """
    upper = _spread(_by_blocks(high, 2)[:, :, :, None], range(0, 8, 2), 3)
    return _by_blocks(_nibbles(_by_blocks(low, 2)), 8) | _by_blocks(upper, 8)


def _six_bit_multipliers(packed: np.ndarray) -> np.ndarray:
    """Unpack eight scales and eight minimums from twelve bytes.

    The last four of each are in two pieces.
    """
    scales, minimums, rest = packed[:, :, 0:4], packed[:, :, 4:8], packed[:, :, 8:12]
    both = [
        np.concatenate([first & 63, first >> 6 << 4 | low], axis=2)
        for first, low in ((scales, rest & 15), (minimums, rest >> 4))
    ]
    return np.stack(both, axis=3).view(np.int8)
