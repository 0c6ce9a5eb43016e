"""How the attention of one pass is cut into pieces of work, on the host.

A tile is a few neighbouring queries of one sequence. Sequences with few new tokens get narrow
tiles, and the others wide ones. A narrow tile that sees many keys is split into parts, which a
second kernel merges. The lists' lengths depend only on the number of tokens in the pass, so one
CUDA graph serves every pass of that size.
"""

from typing import NamedTuple

import numpy as np

from tokenrail.kernels.attention import Span

NARROW = 4
WIDE = 64
_MOST_NARROW_TOKENS = 32
# The keys of all narrow tiles are shared out to about this many parts, times the key heads.
_SHARES = 64
_SHORTEST_PART = 128
# A tile is split only if it is longer than a share, so into at most twice its fair number of parts.
MOST_PARTS = 2 * _SHARES
# A row of a list is: the first query's row, the number of queries, where the sequence's table
# starts, the first query's position, which part this is, of how many, and where the first part's
# result goes. Unused rows are zero.
FIELDS = 8


class Lengths(NamedTuple):
    """The rows of each list."""

    narrow: int
    wide: int
    merges: int

    @classmethod
    def of(cls, tokens: int) -> "Lengths":
        wide = tokens // (_MOST_NARROW_TOKENS + 1)
        return cls(tokens + MOST_PARTS, wide and wide + tokens // WIDE, min(tokens, _SHARES))


def used_lengths(spans: list[Span]) -> Lengths:
    """The rows that have work. A pass that is no graph starts no program for the others."""
    return Lengths(*map(len, _lists(spans)))


def plan(spans: list[Span]) -> np.ndarray:
    """The three lists, and then all tables, as one int32 array."""
    lengths = Lengths.of(sum(span.new for span in spans))
    lists = [np.zeros((length, FIELDS), np.int32) for length in lengths]
    for rows, used in zip(lists, _lists(spans), strict=True):
        if used:
            rows[: len(used)] = used
    pieces = [*(rows.ravel() for rows in lists), *(span.cells for span in spans)]
    return np.concatenate(pieces, dtype=np.int32)


def _lists(spans: list[Span]) -> list[list[tuple[int, ...]]]:
    narrow: list[tuple[int, ...]] = []
    wide: list[tuple[int, ...]] = []
    row = table = 0
    for cells, new in spans:
        tiles, size = (narrow, NARROW) if new <= _MOST_NARROW_TOKENS else (wide, WIDE)
        for done in range(0, new, size):
            tiles.append((row + done, min(size, new - done), table, len(cells) - new + done))
        row, table = row + new, table + len(cells)
    longest_part = max(_SHORTEST_PART, -(-sum(tile[3] + tile[1] for tile in narrow) // _SHARES))
    parts, merges, results = [], [], 0
    # The longest work starts first, so that none of it is left running alone at the end.
    for tile in sorted(narrow, key=lambda tile: -tile[3]):
        count = -(-(tile[3] + tile[1]) // longest_part)
        parts += [(*tile, part, count, results, 0) for part in range(count)]
        if count > 1:
            merges.append(parts[-1])
            results += count
    whole = [(*tile, 0, 1, 0, 0) for tile in sorted(wide, key=lambda tile: -tile[3])]
    return [parts, whole, merges]
