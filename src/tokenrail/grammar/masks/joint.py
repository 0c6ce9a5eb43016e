"""A whole parser state as one lexeme.

Where text can split almost anywhere, as in `WORD+`, what remains of the tokens after one lexeme is
about as much as the vocabulary, and again after the next. One walk with all readings at once is
then far cheaper. Its result holds only for this one parser state, so it is not the usual way.
"""

import itertools
import threading
from collections.abc import Iterable, Sequence

from tokenrail.grammar.core import completion, encodings
from tokenrail.grammar.core.lexemes import (
    ENDLESS,
    UNFINISHED,
    ByCharacter,
    Edges,
    Ending,
    Lexeme,
    Moves,
)
from tokenrail.grammar.core.machine import (
    Closures,
    Continuation,
    End,
    Threads,
    joined,
    merged,
)
from tokenrail.grammar.core.tokens import OneToken
from tokenrail.grammar.regex import charsets
from tokenrail.pacing import checkpoint

AT_END: tuple[Continuation, ...] = (End(),)
_MOST_ENDINGS = 8
# A lexeme after some step, and what waits for it.
_Moved = tuple[Lexeme, tuple[Continuation, ...]]


class TooTangled(Exception):
    """A joint has too many states, or reaches a run-time check, which it cannot show."""


class Joints:
    """Makes joints. Equal parser states get the same one, so that they share their scans."""

    def __init__(self, closures: Closures) -> None:
        self._closures = closures
        self._known: dict[tuple[frozenset, bool], Lexeme] = {}
        self._limit = threading.local()

    def allow_more(self, count: int | None) -> None:
        """Limit this thread to `count` new states. None lifts the limit."""
        self._limit.size = None if count is None else len(self._known) + count

    def __len__(self) -> int:
        return len(self._known)

    def of(self, threads: Threads, is_final: bool = False) -> Lexeme:
        key = (frozenset(threads.items()), is_final)
        if (known := self._known.get(key)) is not None:
            return known
        if len(self._known) > (getattr(self._limit, "size", None) or ENDLESS):
            raise TooTangled
        if any(then.pending for thens in threads.values() for then in thens):
            raise TooTangled
        readers = [lexeme for lexeme in threads if type(lexeme) is not OneToken]
        edges = [
            lexeme.edges() if lexeme.encoding is encodings.UTF8 else None for lexeme in readers
        ]
        checkpoint(1 + sum(map(len, threads.values())) // 4)
        kind = _JointOfBytes if None in edges else _JointOfCharacters
        return self._known.setdefault(key, kind(self, threads, is_final, readers))

    def after(self, moved: Iterable[_Moved]) -> Lexeme:
        threads: Threads = {}
        ended: dict[int, tuple[Continuation, ...]] = {}
        for target, thens in moved:
            if target.label != UNFINISHED:
                ended[target.label] = joined(ended.get(target.label), thens)
            if target.label == UNFINISHED or target.first:
                threads[target] = joined(threads.get(target), thens)
        is_final = False
        for label, thens in ended.items():
            if (begun := self._closures.unchecked(thens, label)).checks:
                raise TooTangled
            threads, is_final = merged(threads, begun.threads), is_final or begun.is_final
        checkpoint()
        return self.of(threads, is_final)


class Joint(Lexeme):
    """A parser state as one lexeme. It ends where the whole output may, so nothing follows it."""

    def __init__(
        self, joints: Joints, threads: Threads, is_final: bool, readers: Sequence[Lexeme]
    ) -> None:
        super().__init__(0 if is_final else UNFINISHED)
        self._joints, self._threads, self.readers = joints, threads, readers

    @property
    def reserve(self) -> int:
        sizes = (
            lexeme.reserve + then.reserve
            for lexeme, thens in self._threads.items()
            for then in thens
        )
        return min(sizes, default=ENDLESS) if self.label == UNFINISHED else 0

    def endings(self, at_least: int = 0) -> Iterable[Ending]:
        if self.label != UNFINISHED:
            return [(b"", 0)]
        found = itertools.islice(completion.completions(self._threads), _MOST_ENDINGS)
        return [(ending, 0) for ending in found]


class _JointOfCharacters(Joint, ByCharacter):
    def edges(self) -> Edges:
        by_charset: dict[charsets.Charset, list[_Moved]] = {}
        for lexeme in self.readers:
            for charset, target in zip(*lexeme.edges() or (), strict=True):
                by_charset.setdefault(charset, []).append((target, self._threads[lexeme]))
        groups, parts = list(by_charset.values()), charsets.partition(tuple(by_charset))
        return tuple(charset for charset, _ in parts), [
            self._joints.after(moved for index in members for moved in groups[index])
            for _, members in parts
        ]


class _JointOfBytes(Joint):
    def _find_moves(self) -> Moves:
        by_byte: dict[int, list[_Moved]] = {}
        for lexeme in self.readers:
            checkpoint(4)
            for written, target in lexeme.moves:
                for byte in written:
                    by_byte.setdefault(byte, []).append((target, self._threads[lexeme]))
        alike: dict[tuple[_Moved, ...], bytearray] = {}
        for byte, moved in by_byte.items():
            alike.setdefault(tuple(moved), bytearray()).append(byte)
        return [(bytes(written), self._joints.after(moved)) for moved, written in alike.items()]
