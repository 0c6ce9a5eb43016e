"""Lexemes that offer some of a list of fixed words, such as keys, enums and choices."""

import bisect
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from tokenrail.grammar.core.lexemes import UNFINISHED, Ending, Lexeme, Moves
from tokenrail.pacing import cached_property, checkpoint

_QUOTE = ord('"')
_MOST_WORD_STATES = 50_000
_BYTES = [bytes([byte]) for byte in range(256)]
# No UTF-8 holds this byte, so it sorts after every word with the same start.
_LAST_BYTE = b"\xff"


class Words:
    """A list of fixed byte strings, of which a lexeme may offer any subset."""

    def __init__(self, words: Iterable[Ending], is_shared: bool = False) -> None:
        self.is_shared = is_shared
        ordered = sorted(set(words))
        self.words: Sequence[bytes] = [word for word, _ in ordered]
        self.labels: Sequence[int] = [label for _, label in ordered]
        self.longest = max(map(len, self.words), default=0)
        self.are_strings = all(word.endswith(b'"') for word in self.words)
        self._states: dict[tuple[int, int, int], Lexeme] = {}

    @cached_property
    def packed(self) -> tuple[np.ndarray, np.ndarray]:
        """The words in a row, and a column for each: its start, its end and its label."""
        ends = list(itertools.accumulate(map(len, self.words)))
        places = np.array([[0, *ends[:-1]], ends, self.labels], np.int32)
        return np.frombuffer(b"".join(self.words), np.uint8), places

    def bits_by_label(self) -> dict[int, int]:
        bits: dict[int, int] = {}
        for index, label in enumerate(self.labels):
            bits[label] = bits.get(label, 0) | 1 << index
        return bits

    def offering(self, bits: int | None = None, start: int = 0, depth: int = 0) -> Lexeme:
        """The lexeme that reads some of the words.

        Bit `i` offers word `start + i`, whose first `depth` bytes are already read.
        """
        if bits is None:
            bits = (1 << len(self.words)) - 1
        skipped = (bits & -bits).bit_length() - 1
        key = (bits >> skipped, start + skipped, depth)
        state = self._states.get(key)
        if state is None:
            if len(self._states) > _MOST_WORD_STATES:
                self._states.clear()
            state = self._states[key] = WordChoice(self, *key)
        return state


@functools.lru_cache(maxsize=256)
def shared_words(words: tuple[Ending, ...]) -> Words:
    """The one `Words` for these words, so that all texts share its scans."""
    return Words(words, is_shared=True)


class WordChoice(Lexeme):
    """The words of `Words.offering`. Its moves are found when asked for, and not kept."""

    __slots__ = ("bits", "depth", "start", "table")

    def __init__(self, table: Words, bits: int, start: int, depth: int) -> None:
        self.label = table.labels[start] if len(table.words[start]) == depth else UNFINISHED
        self._moves, self._first = None, -1
        self.table, self.bits, self.start, self.depth = table, bits, start, depth

    @property
    def first(self) -> int:
        if self._first < 0:
            self._first = sum(1 << prefix[-1] for prefix, _, _ in self._branches())
        return self._first

    @property
    def moves(self) -> Moves:
        offering, depth = self.table.offering, self.depth + 1
        return [(prefix[-1:], offering(bits, at, depth)) for prefix, bits, at in self._branches()]

    def _branches(self) -> Iterator[tuple[bytes, int, int]]:
        """Yield for each next byte the words' prefix through it, their bits and first index."""
        words, depth = self.table.words, self.depth
        bits, start = self.bits & ~int(self.label != UNFINISHED), self.start
        while bits:
            skipped = (bits & -bits).bit_length() - 1
            bits, start = bits >> skipped, start + skipped
            prefix = words[start][: depth + 1]
            count = 1 if bits == 1 else bisect.bisect(words, prefix + _LAST_BYTE, start) - start
            yield prefix, bits & (1 << count) - 1, start
            bits, start = bits >> count, start + count

    def step(self, byte: int) -> Lexeme | None:
        return self.after(_BYTES[byte])

    def after(self, data: bytes) -> Lexeme | None:
        words, bits, start, depth = self.table.words, self.bits, self.start, self.depth
        if bits == 1:
            is_start = words[start].startswith(data, depth)
            return self.table.offering(1, start, depth + len(data)) if is_start else None
        prefix = words[start][:depth] + data
        low = bisect.bisect_left(words, prefix, start)
        bits = bits >> low - start & (1 << bisect.bisect(words, prefix + _LAST_BYTE, low) - low) - 1
        return self.table.offering(bits, low, depth + len(data)) if bits else None

    def skip(self, data: bytes) -> Lexeme | None:
        # The rest of a JSON string ends only at a quote.
        if self.table.are_strings and _QUOTE not in data:
            return self.after(data)
        return super().skip(data)

    def common_prefix(self) -> bytes:
        words, start = self.table.words, self.start
        # The words are sorted, so the first and the last differ the soonest.
        first, last = words[start], words[start + self.bits.bit_length() - 1]
        end = len(first) if first is last else self.depth
        while end < len(first) and first[end] == last[end]:
            end += 1
        return first[self.depth : end]

    @property
    def is_shared(self) -> bool:
        return self.table.is_shared

    @property
    def some_label(self) -> int:
        return self.table.labels[self.start]

    @property
    def reserve(self) -> int:
        """An upper bound on the bytes to the end, which holds for any later state too."""
        return self.table.longest - self.depth

    def _count_ways(self) -> int:
        return 1

    def remainders(self) -> list[Ending]:
        checkpoint(self.bits.bit_length() // 16)
        offered = (i for i, bit in enumerate(f"{self.bits:b}"[::-1], self.start) if bit == "1")
        return [(self.table.words[i][self.depth :], self.table.labels[i]) for i in offered]

    def endings(self, at_least: int = 0) -> Iterable[Ending]:
        longest_first = sorted(self.remainders(), key=lambda ending: -len(ending[0]))
        return {ending[1]: ending for ending in longest_first}.values()
