"""Choose which mention in the source each quote of a value came from.

The quotes of one nested object or list item are a *group*. Each mention of its rarest quote is
tried as an anchor, the others take their nearest mentions, and the cheapest arrangement wins.
"""

import collections
import functools
import itertools
from collections.abc import Hashable, Iterator, Mapping

import regex

from tokenrail.grammar.core.recognizer import Path, Span
from tokenrail.grammar.quotes.source import Source, around
from tokenrail.grammar.quotes.units import cuts_a_word
from tokenrail.pacing import checkpoint

# A cost counts as that many characters between two quotes of a group. So a mention in the same
# sentence is shared with another item before one in another sentence is taken.
_PAST_SENTENCE, _PAST_CLAUSE = 400, 20
_TAKEN, _TAKEN_BY_SIBLING, _INSIDE_LONGER_QUOTE = 300, 100_000, 150
# It is spelt otherwise in the source, or is only a part of a word.
_INEXACT = 10
_SENTENCE_END = regex.compile(r"[\n\r\f\u2028\u2029。！？]|[.!?]\s")
_CLAUSE_END = regex.compile("[,;，；、]")
# The mentions that are tried for one group, and for each quote around an anchor.
_MOST_TRIES, _NEIGHBOURS = 2048, 6

Group = dict[Path, str]


def place(source: Source, quotes: Mapping[Path, str]) -> dict[Path, Span]:
    """The span of each of `quotes` that stands in `source`. They are in the value's order."""
    mentions = {quote: list(source.spans(quote)) for quote in set(quotes.values())}
    found = {path: quote for path, quote in quotes.items() if mentions[quote]}
    return _Placer(source.text, mentions).place(_groups(found))


def _groups(quotes: Mapping[Path, str]) -> list[tuple[Path, Group]]:
    """Each group with its path, outer ones first. A quote at the record's top is a group alone."""
    alone: list[tuple[Path, Group]] = []
    nested: dict[Path, Group] = collections.defaultdict(dict)
    for path, quote in quotes.items():
        # The items of a list of quotes belong to the object that has the list.
        is_listed = [*map(type, path[-2:])] == [str, int]
        if holder := path[: -2 if is_listed else -1]:
            nested[holder][path] = quote
        else:
            alone.append(((), {path: quote}))
    alone.sort(key=lambda pair: -max(map(len, pair[1].values())))
    return alone + sorted(nested.items(), key=lambda pair: len(pair[0]))


def _likeness(holder: Path, group: Group) -> Hashable:
    """What equal items of one list have in common, and so do equal quotes at the record's top."""
    is_item = holder and isinstance(holder[-1], int)
    return holder[:-1] if is_item else holder, *group.values()


class _Placer:
    def __init__(self, text: str, mentions: dict[str, list[Span]]) -> None:
        self._text, self._mentions = text, mentions
        self._is_taken = bytearray(len(text))
        self._inside_longer: set[Span] = set()
        is_covered = bytearray(len(text))
        for quote in sorted(mentions, key=lambda quote: (-len(quote), quote)):
            spans = mentions[quote]
            checkpoint(len(spans) // 8)
            self._inside_longer.update(span for span in spans if is_covered.find(0, *span) < 0)
            for span in spans:
                _mark(is_covered, span)

    def place(self, groups: list[tuple[Path, Group]]) -> dict[Path, Span]:
        counts = collections.Counter(itertools.starmap(_likeness, groups))
        anchors: dict[Hashable, Iterator[Span]] = {}
        # Where each nested object stands, for what it holds to be near it.
        holders: dict[Path, Span] = {}
        spans: dict[Path, Span] = {}
        for holder, group in groups:
            quotes, likeness = list(group.values()), _likeness(holder, group)
            outer = [holder[:size] for size in reversed(range(1, len(holder)))]
            if likeness not in anchors:
                near = next((holders[path] for path in outer if path in holders), None)
                anchors[likeness] = itertools.cycle(self._anchors(quotes, near, counts[likeness]))
            anchor = next(anchors[likeness])
            for path, span in zip(group, self._arrange(quotes, anchor)[1], strict=True):
                spans[path] = span
                _mark(self._is_taken, span)
            for path in [holder, *(each for each in outer if isinstance(holder[len(each)], str))]:
                holders.setdefault(path, anchor)
        return spans

    def _rarest(self, quotes: list[str]) -> str:
        return min(quotes, key=lambda quote: (len(self._mentions[quote]), -len(quote)))

    def _anchors(self, quotes: list[str], near: Span | None, count: int) -> list[Span]:
        """The best anchors for `count` equal groups, in the text's order."""

        def cost(anchor: Span) -> int:
            return self._arrange(quotes, anchor)[0] + (self._distance(near, anchor) if near else 0)

        most = count + _MOST_TRIES // len(quotes)
        tried = around(self._mentions[self._rarest(quotes)], near or (0, 0), most)
        return sorted(sorted(tried, key=cost)[:count]) if len(tried) > count else tried

    def _arrange(self, quotes: list[str], anchor: Span) -> tuple[int, list[Span]]:
        """The cost of a group whose rarest quote stands at `anchor`, and its quotes' spans."""
        rarest = self._rarest(quotes)
        total, anchored_at = self._cost(rarest, anchor), quotes.index(rarest)
        chosen, used = collections.defaultdict(list, {rarest: [anchor]}), set(range(*anchor))
        for index, quote in enumerate(quotes):
            if index != anchored_at:
                near = around(self._mentions[quote], anchor, _NEIGHBOURS + 2 * len(chosen[quote]))
                price = functools.partial(self._cost_near, anchor, index > anchored_at, used, quote)
                cost, span = min((price(each), each) for each in near)
                total += cost
                chosen[quote].append(span)
                used.update(range(*span))
        in_order = {quote: iter(sorted(spans)) for quote, spans in chosen.items()}
        return total, [next(in_order[quote]) for quote in quotes]

    def _cost_near(
        self, anchor: Span, is_written_later: bool, used: set[int], quote: str, span: Span
    ) -> int:
        # Fields are mostly in the text's own order, so the other side of the anchor costs more.
        is_out_of_order = (span > anchor) != is_written_later
        return (
            self._cost(quote, span)
            + self._distance(anchor, span)
            + (_PAST_CLAUSE if is_out_of_order else 0)
            + (0 if used.isdisjoint(range(*span)) else _TAKEN_BY_SIBLING)
        )

    def _cost(self, quote: str, span: Span) -> int:
        """What speaks against a mention, wherever the rest of its group is."""
        checkpoint()
        is_exact = self._text[slice(*span)] == quote and not cuts_a_word(self._text, span)
        return (
            (0 if is_exact else _INEXACT)
            + (_TAKEN if self._is_taken.find(1, *span) >= 0 else 0)
            + (_INSIDE_LONGER_QUOTE if span in self._inside_longer else 0)
        )

    def _distance(self, one: Span, other: Span) -> int:
        start, end = min(one[1], other[1]), max(one[0], other[0])
        if end <= start:
            return 0
        if end - start > _PAST_SENTENCE or _SENTENCE_END.search(self._text, start, end):
            return end - start + _PAST_SENTENCE
        return end - start + (_PAST_CLAUSE if _CLAUSE_END.search(self._text, start, end) else 0)


def _mark(flags: bytearray, span: Span) -> None:
    flags[slice(*span)] = b"\1" * (span[1] - span[0])
