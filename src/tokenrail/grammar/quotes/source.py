"""Strings that stand verbatim in a source text.

A state is the places in the source that the string so far could have come from. So nothing is
built ahead but a list of word boundaries, and a long source costs only linear time.
"""

import bisect
import collections
import itertools
import json
import threading
import weakref
from array import array
from collections.abc import Iterable, Iterator, Sequence

import regex

from tokenrail.errors import RequestError
from tokenrail.grammar.core.lexemes import CLOSED, ENDLESS, Ending, Lexeme, Moves
from tokenrail.grammar.core.scope import Scope
from tokenrail.pacing import cached_property, checkpoint

# These put no space between words, or none before a particle, so any character may be the first.
_UNSPACED = ["Han", "Hiragana", "Katakana", "Bopomofo", "Hangul", "Yi", "Tibetan"]
_UNSPACED += ["Thai", "Lao", "Khmer", "Myanmar", "Javanese", "Balinese"]
_UNSPACED_CLASS = r"\u30fc\uff70" + "".join(rf"\p{{{name}}}" for name in _UNSPACED)
# What a quote takes whole or not at all: a word, or else one character with its accents.
_UNITS = regex.compile(
    rf"(?:(?=[^\W{_UNSPACED_CLASS}]|\p{{N}}(?<![{_UNSPACED_CLASS}]))\X)++|(?!\s)\X"
)
_CHARACTERS = regex.compile(rb"\\u.{4}|\\.|[^\x80-\xbf][\x80-\xbf]*", regex.DOTALL)
_QUOTE = ord('"')
_UNITS_PER_CHECKPOINT = 4096
_OFFSETS_PER_UNIT, _SEARCHED_CHARACTERS_PER_UNIT = 32, 16384


def _escaped(text: str) -> bytes:
    return json.dumps(text, ensure_ascii=False)[1:-1].encode()


class Source:
    """A text that quotes come from. Whatever is compiled for it lives in its `scope`.

    An offset counts the bytes of `data`, which is the text as a JSON string spells it.
    """

    @staticmethod
    def of(text: str) -> "Source":
        """The one source of `text`, for as long as anybody holds it."""
        if (known := _sources.get(text)) is not None:
            return known
        source = Source(text)
        with _sources_lock:
            return _sources.setdefault(text, source)

    def __init__(self, text: str) -> None:
        try:
            self.text, self.data = text, _escaped(text)
        except UnicodeEncodeError:
            raise RequestError(
                "The text to quote from holds a lone surrogate. Remove it."
            ) from None
        self.scope = Scope()
        self.starts = array("i")
        self._lexemes: dict[Lexeme | None, Lexeme] = {}
        self.is_end = bytearray(len(self.data) + 1)
        # The same boundaries, by character.
        self._may_start, self._may_end = bytearray(len(text) + 1), bytearray(len(text) + 1)
        read = offset = 0
        for count, unit in enumerate(_UNITS.finditer(text)):
            if not count % _UNITS_PER_CHECKPOINT:
                checkpoint()
            start, end = unit.span()
            offset += len(_escaped(text[read:start]))
            self.starts.append(offset)
            offset, read = offset + len(_escaped(unit[0])), end
            self.is_end[offset] = self._may_start[start] = self._may_end[end] = True

    @cached_property
    def begun(self) -> Sequence[int]:
        """How many characters begin before each offset."""
        begins = bytearray(len(self.data))
        for character in _CHARACTERS.finditer(self.data):
            begins[character.start()] = True
        return array("i", itertools.accumulate(begins, initial=0))

    def lexeme(self, rules: Lexeme | None) -> Lexeme:
        """The lexeme for the rest of a JSON string that is a quote, and that `rules` takes too.

        It has no moves if there is no such quote.
        """
        first = _Quoting(_Quotes(self), self.starts, rules, is_empty=True)
        # Fields with the same rules then share their masks.
        return self._lexemes.setdefault(rules, first)

    def spans(self, quote: str) -> Iterator[tuple[int, int]]:
        """Yield each place where `quote` stands as whole words, in characters."""
        checkpoint(len(self.text) // _SEARCHED_CHARACTERS_PER_UNIT)
        start = self.text.find(quote) if quote else -1
        while start >= 0:
            checkpoint(1 + len(quote) // 4096)
            if self._may_start[start] and self._may_end[start + len(quote)]:
                yield start, start + len(quote)
            start = self.text.find(quote, start + 1)

    def has(self, quote: str) -> bool:
        return any(self.spans(quote))

    def quotes(self) -> Iterator[str]:
        """Yield every possible quote, those of fewer words first."""
        starts = [index for index, flag in enumerate(self._may_start) if flag]
        ends = [index for index, flag in enumerate(self._may_end) if flag]
        for skipped in range(len(ends)):
            for start, end in zip(starts, ends[skipped:], strict=False):
                yield self.text[start:end]


_sources: weakref.WeakValueDictionary[str, Source] = weakref.WeakValueDictionary()
_sources_lock = threading.Lock()


class _Quotes:
    """Where the quotes under one string's rules can end."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self._ends: dict[tuple[int, Lexeme], int] = {}

    def next_end(self, offset: int, rules: Lexeme | None) -> int:
        """The first offset from this one on at which the quote may end, or -1."""
        data, is_end = self.source.data, self.source.is_end
        if rules is None:
            return is_end.find(True, offset)
        passed, end = [], -1
        state: Lexeme | None = rules
        while state is not None:
            if (offset, state) in self._ends:
                end = self._ends[offset, state]
                break
            passed.append((offset, state))
            if is_end[offset] and state.step(_QUOTE) is CLOSED:
                end = offset
                break
            state, offset = state.step(data[offset]) if offset < len(data) else None, offset + 1
        if len(passed) > _OFFSETS_PER_UNIT:
            checkpoint(len(passed) // _OFFSETS_PER_UNIT)
        self._ends.update(dict.fromkeys(passed, end))
        return end


class _Quoting(Lexeme):
    """A state inside a quote: the offsets in the source at which it may go on.

    It keeps no moves, or a cached first state would hold on to all that were ever reached.
    """

    __slots__ = ("_hash", "_is_empty", "_offsets", "_quotes", "_rules")

    def __init__(
        self, quotes: _Quotes, offsets: Sequence[int], rules: Lexeme | None, is_empty: bool = False
    ) -> None:
        super().__init__()
        self._quotes, self._offsets, self._rules, self._is_empty = quotes, offsets, rules, is_empty
        self._hash = hash((quotes, is_empty or offsets, rules))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, _Quoting)
            and (self._quotes, self._rules) == (other._quotes, other._rules)
            and (self._is_empty, self._offsets) == (other._is_empty, other._offsets)
        )

    @property
    def at_boundary(self) -> bool:  # type: ignore[override]
        begun, offset = self._quotes.source.begun, 0 if self._is_empty else self._offsets[0]
        return offset + 1 == len(begun) or begun[offset + 1] > begun[offset]

    @property
    def is_in_string(self) -> bool:
        return True

    @property
    def moves(self) -> Moves:
        data, onward = self._quotes.source.data, collections.defaultdict(list)
        for offset in self._offsets:
            onward[data[offset : offset + 1]].append(offset + 1)
        onward.pop(b"", None)
        targets = [(byte, self._after(byte[0], offsets)) for byte, offsets in onward.items()]
        moves = [(byte, target) for byte, target in targets if target]
        return [*moves, (b'"', CLOSED)] if self._may_close() else moves

    def step(self, byte: int) -> Lexeme | None:
        if byte == _QUOTE and self._may_close():
            return CLOSED
        data, size = self._quotes.source.data, len(self._quotes.source.data)
        return self._after(byte, [at + 1 for at in self._offsets if at < size and data[at] == byte])

    def _after(self, byte: int, offsets: list[int]) -> Lexeme | None:
        rules = self._rules and self._rules.step(byte)
        if self._rules and not rules:
            return None
        if len(offsets) > _OFFSETS_PER_UNIT:
            checkpoint(len(offsets) // _OFFSETS_PER_UNIT)
        live = tuple([at for at in offsets if self._quotes.next_end(at, rules) >= 0])
        return _Quoting(self._quotes, live, rules) if live else None

    def _may_close(self) -> bool:
        is_end = self._quotes.source.is_end
        return (
            not self._is_empty
            and any(map(is_end.__getitem__, self._offsets))
            and (self._rules is None or self._rules.step(_QUOTE) is CLOSED)
        )

    def _count_ways(self) -> int:
        return 1

    def _rests(self, characters: int) -> Iterator[tuple[int, int]]:
        """For each offset, the span of the shortest way to end in at least `characters` more."""
        source, characters = self._quotes.source, max(characters, self._is_empty)
        for count, start in enumerate(self._offsets, 1):
            if not count % _OFFSETS_PER_UNIT:
                # Rules read those characters one by one, at each place.
                checkpoint(1 + (characters // 2 if self._rules else 0))
            least, rules = start, self._rules
            if characters > 0:
                least = bisect.bisect_left(source.begun, source.begun[start] + characters)
                rules = rules and rules.after(source.data[start:least])
            is_reached = least <= len(source.data) and (rules or not self._rules)
            if is_reached and (end := self._quotes.next_end(least, rules)) >= 0:
                yield start, end

    def endings(self, at_least: int = 0) -> Iterable[Ending]:
        source = self._quotes.source
        rests = self._rests(at_least - 1)
        start, end = min(rests, key=self._length, default=(0, -1))
        return [(source.data[start:end] + b'"', 0)] if end >= 0 else []

    def fits(self, low: int, high: int | None) -> bool:
        most = ENDLESS if high is None else high - 1
        return any(self._length(rest) <= most for rest in self._rests(low - 1))

    def _length(self, rest: tuple[int, int]) -> int:
        return self._quotes.source.begun[rest[1]] - self._quotes.source.begun[rest[0]]
