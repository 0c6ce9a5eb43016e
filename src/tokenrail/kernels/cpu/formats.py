"""How integer weights lie in memory.

A weight is `scale * (code - offset) - minimum`, or `scale * table[code]`. A block is 32 inputs. A
panel holds 32 output columns, chunk by chunk, and each field below has its 32 columns side by side:

    chunk: scale (float16), [minimum (float16)], then one block, or eight in a nested format
    block: [scale's multipliers (int8), [minimum's (int8)]], then the codes

MXFP4's scale is one byte, an exponent. Q2_K has a byte for each half of a block, whose low four
bits multiply the scale, and whose high four the minimum.

A step is four inputs, which one instruction multiplies, and a line of codes has four bytes for each
column. The first `n` lines have the low `n` bits of the codes, where `n` is 8, 4 or 2: line `s` has
steps `s`, `s + n` and so on, from the lowest bit. Any further lines have the remaining bits, step
by step from the lowest.
"""

import functools
from typing import NamedTuple

import numpy as np

PANEL = 32
BLOCK = 32
STEPS = 8
LINE_BYTES = 4 * PANEL
# A mask of one byte, repeated for all four of a word.
EACH_BYTE = 0x01010101
# What four-bit codes stand for. FP4's values are doubled, to be integers.
TABLES = {
    "FP4": (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12),
    "IQ4": (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113),
}


class Format(NamedTuple):
    bits: int
    # A format without an offset has minimums. With a table, it makes all the values positive.
    offset: int
    is_nested: bool = False
    # The scales of one block, and as many minimums.
    groups: int = 1
    # A key of `TABLES`.
    table: str = ""

    @property
    def has_minimum(self) -> bool:
        return not self.offset

    @property
    def has_exponent(self) -> bool:
        """Whether the scale is a byte `e` that stands for `2 ** (e - 128)`."""
        return self.table == "FP4"

    @property
    def shares_multipliers(self) -> bool:
        """Whether one byte has the multipliers of both a scale and a minimum."""
        return self.has_minimum and self.groups > 1

    @property
    def low_bits(self) -> int:
        """The bits of a code that the first lines have."""
        return 1 << self.bits.bit_length() - 1

    @property
    def blocks(self) -> int:
        """The blocks in a chunk."""
        return 8 if self.is_nested else 1

    @property
    def header_bytes(self) -> int:
        return PANEL if self.has_exponent else 2 * PANEL * (1 + self.has_minimum)

    @property
    def multiplier_bytes(self) -> int:
        if not self.is_nested:
            return 0
        return PANEL * (self.groups + (self.has_minimum and not self.shares_multipliers))

    @property
    def block_bytes(self) -> int:
        return self.multiplier_bytes + self.bits * LINE_BYTES

    @property
    def chunk_bytes(self) -> int:
        return self.header_bytes + self.blocks * self.block_bytes

    def panel_bytes(self, inputs: int) -> int:
        return inputs // (BLOCK * self.blocks) * self.chunk_bytes

    def pieces(self, step: int) -> list["Piece"]:
        """Where the bits of a step's codes are, from the lowest."""
        low, extra = self.low_bits, self.bits - self.low_bits
        pieces = [Piece(step % low, step // low * low, low, 0)]
        if extra:
            pieces.append(Piece(low + step * extra // 8, step * extra % 8, extra, low))
        return pieces


class Piece(NamedTuple):
    """Some bits of a code: `bits` from `in_line` in each byte of a line, and from `in_code`."""

    line: int
    in_line: int
    bits: int
    in_code: int

    @property
    def mask(self) -> int:
        """That many low bits of each byte."""
        return ((1 << self.bits) - 1) * EACH_BYTE


# By their names in GGUF, whose weights they hold exactly.
FORMATS = {
    "Q4_0": Format(4, 8),
    "Q4_1": Format(4, 0),
    "Q5_0": Format(5, 16),
    "Q5_1": Format(5, 0),
    "Q8_0": Format(8, 128),
    "Q2_K": Format(2, 0, is_nested=True, groups=2),
    "Q3_K": Format(3, 4, is_nested=True, groups=2),
    "Q4_K": Format(4, 0, is_nested=True),
    "Q5_K": Format(5, 0, is_nested=True),
    "Q6_K": Format(6, 32, is_nested=True, groups=2),
    "MXFP4": Format(4, 16, table="FP4"),
    "IQ4_NL": Format(4, 128, table="IQ4"),
    "IQ4_XS": Format(4, 128, is_nested=True, table="IQ4"),
}


class Fields(NamedTuple):
    """Views of some panels. Each is `[panels, chunks, ..., PANEL]`."""

    # float16 or an exponent: `[1 or 2]`, the scale and any minimum.
    header: np.ndarray
    # uint32: `[blocks, bits]`
    lines: np.ndarray
    # int8: `[blocks, 0 to 2]`, those of the scale and then any of the minimum.
    multipliers: np.ndarray


def fields_in(data: np.ndarray, form: Format) -> Fields:
    """The fields of `[panels, bytes]`, to read or to write."""
    chunks = data.reshape(len(data), -1, form.chunk_bytes)
    header = chunks[..., : form.header_bytes].view(np.uint8 if form.has_exponent else np.float16)
    blocks = chunks[..., form.header_bytes :].reshape(*chunks.shape[:2], form.blocks, -1)
    lines = blocks[..., form.multiplier_bytes :].view(np.uint32)
    multipliers = blocks[..., : form.multiplier_bytes].view(np.int8)
    return Fields(
        header.reshape(*header.shape[:2], -1, PANEL),
        lines.reshape(*lines.shape[:3], form.bits, PANEL),
        multipliers.reshape(*blocks.shape[:3], form.multiplier_bytes // PANEL, PANEL),
    )


def unpack(data: np.ndarray, form: Format, columns: np.ndarray) -> np.ndarray:
    """The weights of those columns, as `[columns, inputs]` of float32."""
    panels, places = np.divmod(columns, PANEL)
    header, lines, multipliers = (each[panels, ..., places] for each in fields_in(data, form))
    codes = _codes_in(lines, form).reshape(*lines.shape[:3], form.groups, -1)
    if form.table:
        values = np.array(TABLES[form.table], np.float32)[codes]
    else:
        values = codes - np.float32(form.offset)
    if form.has_exponent:
        header = np.ldexp(np.float32(1), header.astype(np.int32) - 128)
    header = header.astype(np.float32)[:, :, None]
    scales, minimums = header[..., :1], header[..., 1:]
    if form.shares_multipliers:
        scales, minimums = scales * (multipliers & 15), minimums * (multipliers >> 4 & 15)
    elif form.is_nested:
        scales = scales * multipliers[..., : form.groups]
        minimums = minimums * multipliers[..., form.groups :]
    weights = values * scales[..., None]
    if form.has_minimum:
        weights -= minimums[..., None]
    return weights.reshape(len(columns), -1)


def _codes_in(lines: np.ndarray, form: Format) -> np.ndarray:
    """Convert `[..., bits]` of words to `[..., BLOCK]` of bytes."""
    words = np.zeros((*lines.shape[:-1], STEPS), np.uint32)
    for indices, shifts, mask, in_code in _pieces_of_all_steps(form):
        words |= (lines.take(indices, -1) >> shifts & mask) << in_code
    return words.view(np.uint8)


@functools.cache
def _pieces_of_all_steps(form: Format) -> list[tuple[np.ndarray, np.ndarray, int, int]]:
    """For the codes' low bits, and then any others: each step's line and its place in that."""
    return [
        (
            np.array([each.line for each in pieces]),
            np.array([each.in_line for each in pieces], np.uint32),
            pieces[0].mask,
            pieces[0].in_code,
        )
        for pieces in zip(*map(form.pieces, range(STEPS)), strict=True)
    ]
