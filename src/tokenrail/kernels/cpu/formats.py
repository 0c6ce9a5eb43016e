"""How integer weights lie in memory.

A weight is `scale * (code - offset) - minimum`. A block is 32 inputs. A panel holds 32 output
columns, chunk by chunk, and each field below has its 32 columns side by side:

    chunk: scale (float16), [minimum (float16)], then one block, or eight in a nested format
    block: [scale's multipliers (int8), [minimum's (int8)]], then the codes

A step is four inputs, which one instruction multiplies, and a line of codes has four bytes for each
column. With 8 bits, line `s` is step `s`. With fewer, line `s` has the low four bits of steps `s`
and `s + 4`, and the lines after the fourth have the remaining bits, step by step from the lowest.
"""

from typing import NamedTuple

import numpy as np

PANEL = 32
BLOCK = 32
STEPS = 8
LINE_BYTES = 4 * PANEL
# A mask of one byte, repeated for all four of a word.
EACH_BYTE = 0x01010101


class Format(NamedTuple):
    bits: int
    # A format without an offset has minimums.
    offset: int
    is_nested: bool = False
    # The scales of one block.
    groups: int = 1

    @property
    def has_minimum(self) -> bool:
        return not self.offset

    @property
    def blocks(self) -> int:
        """In a chunk."""
        return 8 if self.is_nested else 1

    @property
    def header_bytes(self) -> int:
        return 2 * PANEL * (1 + self.has_minimum)

    @property
    def multiplier_bytes(self) -> int:
        return PANEL * (self.groups + self.has_minimum) if self.is_nested else 0

    @property
    def block_bytes(self) -> int:
        return self.multiplier_bytes + self.bits * LINE_BYTES

    @property
    def chunk_bytes(self) -> int:
        return self.header_bytes + self.blocks * self.block_bytes

    def panel_bytes(self, inputs: int) -> int:
        return inputs // (BLOCK * self.blocks) * self.chunk_bytes


# By their names in GGUF, whose weights they hold exactly.
FORMATS = {
    "Q4_0": Format(4, 8),
    "Q4_1": Format(4, 0),
    "Q5_0": Format(5, 16),
    "Q5_1": Format(5, 0),
    "Q8_0": Format(8, 128),
    "Q4_K": Format(4, 0, is_nested=True),
    "Q5_K": Format(5, 0, is_nested=True),
    "Q6_K": Format(6, 32, is_nested=True, groups=2),
}


class Fields(NamedTuple):
    """Some panels, taken apart. Each array is `[panels, chunks, ..., PANEL]`."""

    # float16: `[1 or 2]`, the scale and any minimum.
    header: np.ndarray
    # uint32: `[blocks, STEPS]`, with a code in each byte.
    codes: np.ndarray
    # int8: `[blocks, 2]`, those of the scale and then any of the minimum.
    multipliers: np.ndarray | None = None


def _fields_in(data: np.ndarray, form: Format) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Views of `[panels, bytes]`, shaped as in `Fields`, but with lines in place of steps."""
    chunks = data.reshape(len(data), -1, form.chunk_bytes)
    header = chunks[..., : form.header_bytes].view(np.float16)
    blocks = chunks[..., form.header_bytes :].reshape(*chunks.shape[:2], form.blocks, -1)
    lines = blocks[..., form.multiplier_bytes :].view(np.uint32)
    multipliers = blocks[..., : form.multiplier_bytes].view(np.int8)
    return (
        header.reshape(*header.shape[:2], -1, PANEL),
        lines.reshape(*lines.shape[:3], form.bits, PANEL),
        multipliers.reshape(*blocks.shape[:3], form.multiplier_bytes // PANEL, PANEL),
    )


def pack(fields: Fields, form: Format, out: np.ndarray) -> None:
    """Into `[panels, bytes]`."""
    (header, lines, multipliers), codes = _fields_in(out, form), fields.codes
    header[:] = fields.header
    if form.is_nested:
        multipliers[:] = fields.multipliers
    if form.bits == 8:
        lines[:] = codes
        return
    low = codes if form.bits == 4 else codes & 15 * EACH_BYTE
    lines[..., :4, :] = low[..., :4, :] | low[..., 4:, :] << 4
    if extra := form.bits - 4:
        high = codes >> 4 & ((1 << extra) - 1) * EACH_BYTE
        high = high.reshape(*codes.shape[:3], extra, -1, PANEL)
        high <<= np.arange(0, 8, extra, dtype=np.uint32)[:, None]
        lines[..., 4:, :] = np.bitwise_or.reduce(high, -2)


def unpack(data: np.ndarray, form: Format, columns: np.ndarray) -> np.ndarray:
    """The weights of those columns, as `[columns, inputs]` of float32."""
    panels, places = np.divmod(columns, PANEL)
    header, codes, multipliers = (each[panels, ..., places] for each in _fields_in(data, form))
    if form.bits < 8:
        low, high = codes[..., :4], codes[..., 4:]
        codes = np.concatenate([low, low >> 4], axis=-1) & 15 * EACH_BYTE
        if extra := form.bits - 4:
            high = high[..., None] >> np.arange(0, 8, extra, dtype=np.uint32)
            codes |= (high.reshape(codes.shape) & ((1 << extra) - 1) * EACH_BYTE) << 4
    # Each group's scale, and then any minimum.
    factors = header.astype(np.float32)[:, :, None] * (multipliers if form.is_nested else 1)
    groups = np.ascontiguousarray(codes).view(np.uint8).reshape(*codes.shape[:3], form.groups, -1)
    weights = (groups - np.float32(form.offset)) * factors[..., : form.groups, None]
    if form.has_minimum:
        weights -= factors[..., -1:, None]
    return weights.reshape(len(columns), -1)
