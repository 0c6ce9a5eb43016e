"""A text that quotes come from, and the search for a quote in it."""

import bisect
import itertools
import threading
import weakref
from array import array
from collections.abc import Iterator, Sequence

from tokenrail.errors import RequestError
from tokenrail.grammar.core.lexemes import Lexeme
from tokenrail.grammar.core.recognizer import Span
from tokenrail.grammar.core.scope import Scope
from tokenrail.grammar.quotes.graph import ByteGraph, escaped
from tokenrail.grammar.quotes.lexeme import first_state
from tokenrail.grammar.quotes.shortcuts import Shortcut, is_layout, shortcuts
from tokenrail.grammar.quotes.units import units
from tokenrail.pacing import cached_property, checkpoint

MOST_MENTIONS = 256
_UNITS_PER_CHECKPOINT = 4096
_WALKED_BYTES_PER_UNIT, _SEARCHED_CHARACTERS_PER_UNIT = 32, 16384


class Source:
    """A text that quotes come from. Whatever is compiled for it lives in its `scope`.

    A quote is a run of the text's `units`, as it stands or with any of the `shortcuts` inside it.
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
            text.encode()
        except UnicodeEncodeError:
            raise RequestError(
                "The text to quote from holds a lone surrogate. Remove it."
            ) from None
        self.text, self.scope = text, Scope()
        self._starts, self._ends = array("i"), array("i")
        self._is_start = bytearray(len(text))
        for count, (start, end) in enumerate(units(text)):
            if not count % _UNITS_PER_CHECKPOINT:
                checkpoint()
            self._starts.append(start)
            self._ends.append(end)
            self._is_start[start] = True
        self.shortcuts = shortcuts(text)
        self._graph = ByteGraph(text, self._starts, self._ends, self.shortcuts)
        self._lexemes: dict[Lexeme | None, Lexeme] = {}
        self._mentions: dict[str, list[Span]] = {}

    def units(self) -> list[Span]:
        """The smallest pieces that a quote can have, in order."""
        return list(zip(self._starts, self._ends, strict=True))

    def lexeme(self, rules: Lexeme | None) -> Lexeme:
        """The lexeme for the rest of a JSON string that is a quote, and that `rules` takes too.

        It has no moves if there is no such quote.
        """
        # Fields with the same rules then share their masks.
        return self._lexemes.setdefault(rules, first_state(self._graph, rules))

    def may_hold(self, begun: bytes) -> bool:
        """Whether a JSON string that has these bytes so far could still turn out to be a quote."""
        return begun in self._graph.data or self.lexeme(None).after(begun) is not None

    def spans(self, quote: str) -> Iterator[Span]:
        """Yield each span of the text of which `quote` is an allowed spelling, in order."""
        for start in self._likely_starts(quote) if quote else ():
            checkpoint(1 + len(quote) // 4096)
            if self._is_start[start] and (end := self._end_of(quote, start)):
                yield start, end

    def has(self, quote: str) -> bool:
        return any(self.spans(quote))

    def mentions(self, span: Span) -> tuple[Span, ...]:
        """Every span with the same words as a quote's `span`, or the MOST_MENTIONS around it."""
        if (quote := self.spelling(span)) not in self._mentions:
            self._mentions[quote] = list(self.spans(quote))
        return tuple(around(self._mentions[quote], span, MOST_MENTIONS))

    def spelling(self, span: Span) -> str:
        """A quote's plain spelling: on one line, with single spaces, and with split words whole."""
        parts, (read, end) = [], span
        for shortcut in self._shortcuts_inside(span):
            if shortcut.is_plain and shortcut.start >= read:
                parts += [self.text[read : shortcut.start], shortcut.written]
                read = shortcut.end
        return "".join([*parts, self.text[read:end]])

    def quotes(self) -> Iterator[str]:
        """Yield every possible quote, those of fewer units first.

        Spellings that are neither the text's own nor the plain one come last, as they are many.
        """
        for span in self._every_span():
            yield from self._usual_spellings(span)
        for span in self._every_span() if self.shortcuts else ():
            usual = self._usual_spellings(span)
            yield from (each for each in self._every_spelling(span) if each not in usual)

    def _every_span(self) -> Iterator[Span]:
        for skipped in range(len(self._ends)):
            checkpoint(len(self._ends) // 16)
            yield from zip(self._starts, self._ends[skipped:], strict=False)

    def _usual_spellings(self, span: Span) -> list[str]:
        return list(dict.fromkeys([self.spelling(span), self.text[slice(*span)]]))

    def _every_spelling(self, span: Span) -> Iterator[str]:
        inside = self._shortcuts_inside(span)
        pending = [("", span[0])]
        while pending:
            written, read = pending.pop()
            yield written + self.text[read : span[1]]
            pending += [
                (written + self.text[read : each.start] + each.written, each.end)
                for each in inside
                if each.start >= read
            ]

    def _shortcuts_inside(self, span: Span) -> list[Shortcut]:
        first = bisect.bisect_right(self.shortcuts, span[0], key=lambda each: each.start)
        stop = bisect.bisect_left(self.shortcuts, span[1], key=lambda each: each.start)
        return [each for each in self.shortcuts[first:stop] if each.end < span[1]]

    def _likely_starts(self, quote: str) -> Iterator[int]:
        """Yield the places where `quote` stands if layout is ignored, and perhaps some others."""
        checkpoint(len(self.text) // _SEARCHED_CHARACTERS_PER_UNIT)
        text, places = self.text, None
        if self.shortcuts and is_layout(quote[0]):
            quote = quote[0]
        elif self.shortcuts:
            (text, places), quote = self._bare, _without_layout(quote)
        found = text.find(quote)
        while found >= 0:
            yield places[found] if places else found
            found = text.find(quote, found + 1)

    @cached_property
    def _bare(self) -> tuple[str, Sequence[int]]:
        """The text without white space and hyphens, and the place of each character that stays."""
        bare = _without_layout(self.text)
        stays = map(set(bare).__contains__, self.text)
        return bare, array("i", itertools.compress(itertools.count(), stays))

    def _end_of(self, quote: str, start: int) -> int | None:
        """Where the span ends that starts at `start` and that `quote` spells, if there is one."""
        graph = self._graph
        if self.text.startswith(quote, start):
            reached = [graph.offsets[start + len(quote)]]
        else:
            reached = [graph.offsets[start]]
            for count, byte in enumerate(escaped(quote), 1):
                if not (reached := graph.after(reached, byte)):
                    break
                if not count % _WALKED_BYTES_PER_UNIT:
                    checkpoint()
        ends = filter(graph.is_end.__getitem__, reached)
        return min(map(graph.characters_before, ends), default=None)


def around(spans: list[Span], middle: Span, count: int) -> list[Span]:
    """At most `count` of the sorted `spans`, with half on each side of `middle` if there are."""
    first = max(0, min(bisect.bisect_left(spans, middle) - count // 2, len(spans) - count))
    return spans[first : first + count]


def _without_layout(text: str) -> str:
    return text.translate({ord(each): None for each in set(text) if is_layout(each)})


_sources: weakref.WeakValueDictionary[str, Source] = weakref.WeakValueDictionary()
_sources_lock = threading.Lock()
