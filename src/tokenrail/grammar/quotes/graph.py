"""All spellings of a source, as a graph over the bytes of a JSON string."""

import bisect
import itertools
import json
from array import array
from collections.abc import Iterable, Sequence

from tokenrail.grammar.quotes.shortcuts import Shortcut

# A byte, and the offset that it leads to.
Step = tuple[int, int]


def escaped(text: str) -> bytes:
    """`text` as the inside of a JSON string."""
    return json.dumps(text, ensure_ascii=False)[1:-1].encode(errors="surrogatepass")


class ByteGraph:
    """A node is an offset in `data`, the source's own spelling, whose byte leads to the next one.

    A shortcut is a *fork*: one more step from some offset to a later one.
    """

    def __init__(
        self, text: str, starts: Iterable[int], ends: Iterable[int], shortcuts: list[Shortcut]
    ) -> None:
        self.data = data = escaped(text)
        widths = {character: len(escaped(character)) for character in set(text)}
        # Each character's offset, and then the end's.
        self.offsets = offsets = array(
            "i", itertools.accumulate(map(widths.__getitem__, text), initial=0)
        )
        self.starts = array("i", map(offsets.__getitem__, starts))
        self.is_end = self._flags(map(offsets.__getitem__, ends))
        self.last_end = self.is_end.rfind(True)
        self.forks: dict[int, list[Step]] = {}
        for start, end, written, _ in shortcuts:
            # What is dropped goes with the byte before it, so that no quote can start with it.
            offset = offsets[start] if written else offsets[start] - 1
            byte = ord(written) if written else data[offset]
            self.forks.setdefault(offset, []).append((byte, offsets[end]))
        self.is_fork = self._flags(self.forks)

    def _flags(self, offsets: Iterable[int]) -> bytearray:
        flags = bytearray(len(self.data) + 1)
        for offset in offsets:
            flags[offset] = True
        return flags

    def steps(self, offset: int) -> list[Step]:
        """The steps from one offset, with that of the source's own spelling last."""
        if offset == len(self.data):
            return []
        return [*self.forks.get(offset, ()), (self.data[offset], offset + 1)]

    def after(self, offsets: Sequence[int], byte: int) -> list[int]:
        """Where `byte` leads from any of `offsets`."""
        data, size, forks = self.data, len(self.data), self.forks
        reached = [at + 1 for at in offsets if at < size and data[at] == byte]
        if forks:
            forked = filter(forks.__contains__, offsets)
            reached += [to for at in forked for read, to in forks[at] if read == byte]
        return reached

    def characters_before(self, offset: int) -> int:
        """How many characters begin before `offset`."""
        return bisect.bisect_left(self.offsets, offset)

    def characters_between(self, start: int, end: int) -> int:
        return self.characters_before(end) - self.characters_before(start)

    def begins_character(self, offset: int) -> bool:
        return self.offsets[self.characters_before(offset)] == offset
