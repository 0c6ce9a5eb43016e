"""What to give up when JSON meets its budget, so that the model can still write what remains.

In this order: a value that repeats itself, the whitespace, and the end of a value that is far
longer than the rest. Each is a *rewrite*: a text that the output is to have in place of its own.

A stream must never take anything back, and must end as an unstreamed output would. So no rewrite
changes what lies before the *floor*, which depends on the tokens alone, and a stream sends only
what lies before it.
"""

import bisect
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from tokenrail.cursor import budget
from tokenrail.cursor.budget import Planner
from tokenrail.cursor.options import CursorOptions
from tokenrail.cursor.outline import Outline, Value
from tokenrail.cursor.parse import Parse
from tokenrail.grammar.core.completion import Effort
from tokenrail.grammar.core.machine import Continuation, Position
from tokenrail.grammar.masks.vocabulary import Vocabulary
from tokenrail.grammar.schema.frames import Items, Members

# All these are numbers of tokens. No more than this is kept for the fields to come.
_MOST_KEPT = 256
# Kept for the value under way. It is about one item, as a list is cut between two.
_ITEM = 32
# The comma before a repeated item may lie this far before the repeat.
_COMMA = 3
_SHORTEST_REPEAT, _SHORTEST_RUNAWAY = 8, 12
_MOST_LATER_CUTS = 64
_STRINGS_AND_GAPS = re.compile(rb'("(?:[^"\\]+|\\.?)*+"?)|[ \n]+')


class Rewrite(NamedTuple):
    """A text that an output is to have in place of its own, and how to get there."""

    # How many tokens stay, and the whole text that the output is to have.
    length: int
    text: bytes
    # From the tokens that stay to a valid end.
    plan: list[int]
    # Where a value is cut in `text`, if one is.
    cut: int | None
    # The parse of the tokens that stay, if the rest is in another layout.
    parse: Parse | None = None


class Rescuer:
    """Finds the rewrites of one output. `room` is the tokens that fit after the end of `parse`."""

    def __init__(self, options: CursorOptions, planner: Planner, vocabulary: Vocabulary) -> None:
        self._options, self._planner, self._vocabulary = options, planner, vocabulary
        # The token from which on the text is a copy of some earlier part. It only grows.
        self._onset = 0

    def floor(self, parse: Parse, last_ample: int) -> int:
        """The number of tokens that no rewrite will change.

        `last_ample` is the last length, in tokens, at which `has_ample_room` held.
        """
        text, lengths, start = parse.text, parse.lengths, self._options.json_start(parse.text)
        if start is None:
            return last_ample
        while self._onset < len(lengths) - 1:
            offset = lengths[self._onset]
            if offset >= start and text.find(text[offset:], start) < offset:
                break
            self._onset += 1
        before_repeat = self._onset - _COMMA if b"[" in text else self._onset
        return min(last_ample, max(before_repeat, 0))

    def skip_required_repeat(self, parse: Parse) -> None:
        """Move the floor past a repeat that the schema requires, as no cut could remove it."""
        # A step may add several tokens, and so never end at a comma.
        text, lengths, last = parse.text, parse.lengths, len(parse.lengths) - 1
        recent = range(last, max(self._onset, last - _ITEM), -1)
        if comma := next((at for at in recent if text.endswith(b",", 0, lengths[at])), None):
            if comma < last:
                parse = parse.fork()
                parse.pop(last - comma)
            if _must_go_on(parse):
                self._onset = comma

    def has_ample_room(self, parse: Parse, room: int) -> bool:
        """Whether there is so much room that nothing written so far will have to be given up."""
        start, kept = self._options.json_start(parse.text), 0
        if start is not None and room < 2 * _MOST_KEPT:
            # After the first bracket alone, it is not yet known what the layout will cost.
            if len(parse.text) == start + 1:
                return False
            item = min(_ITEM, self._options.max_tokens // 4)
            kept = 2 * _allowance(parse.position) + item
        return self._fits(parse.position, parse.text, room - min(kept, _MOST_KEPT))

    def _fits(self, position: Position, text: bytearray, room: int) -> bool:
        needs_proof = self._planner.recognizer.needs_proof()
        if not needs_proof and budget.reserve_at(position, True) <= room:
            return True
        return room >= 0 and self._planner.plan(position, text, room, Effort(0)) is not None

    def rewrite(self, parse: Parse, room: int, settled: int) -> tuple[Rewrite, int] | None:
        """The rewrite for an output that is out of room, and its floor."""
        if (start := self._options.json_start(parse.text)) is None:
            return None
        scout, length = parse.fork(), len(parse.lengths) - 1
        last_ample = length
        while last_ample > settled and not self.has_ample_room(scout, room + length - last_ample):
            scout.pop(1)
            last_ample -= 1
        floor = max(self.floor(parse, last_ample), settled)
        rewrite = next(filter(None, self._rewrites(parse, room, start, parse.lengths[floor])), None)
        self._onset = floor
        return rewrite and (rewrite, floor)

    def _rewrites(
        self, parse: Parse, room: int, start: int, floor: int
    ) -> Iterator[Rewrite | None]:
        """Try each kind of rewrite, in order of preference.

        None stands for one that does not fit.
        """
        text, lengths = bytes(parse.text), parse.lengths
        outline, onset = Outline(text, start), lengths[self._onset]
        if len(lengths) - 1 - self._onset >= _SHORTEST_REPEAT:
            for value in reversed(list(outline.around(onset))):
                if value.is_open and (limit := _first_repeat(value, text, onset)):
                    yield self._best(parse, room, _cuts(value, parse, floor, limit))
                    # The schema may ask for more items or characters than were new.
                    later = list(_cuts(value, parse, max(floor, limit), value.end))[::-1]
                    del later[_MOST_LATER_CUTS:]
                    yield from (self._best(parse, room, [cut]) for cut in later)
        if floor <= start:
            yield self._compacted(parse, room, start)
        least = max(_SHORTEST_RUNAWAY, self._options.max_tokens // 4)
        for value in _runaways(outline, lengths, floor, least):
            yield self._best(parse, room, _cuts(value, parse, floor, value.end - 2))

    def _compacted(self, parse: Parse, room: int, start: int) -> Rewrite | None:
        """Rewrite the output without its whitespace, keeping as much as leaves room to end."""
        compact = _STRINGS_AND_GAPS.sub(rb"\1", parse.text[start:])
        if self._options.compact is None or compact == parse.text[start:]:
            return None
        recognizer, length = self._options.compact(), bisect.bisect(parse.lengths, start) - 1
        kept, planner = Parse(recognizer), Planner(recognizer, self._vocabulary)
        for first, last in itertools.pairwise(parse.lengths[: length + 1]):
            kept.push(bytes(parse.text[first:last]))
        scout, room = kept.fork(), room + len(parse.lengths) - 1 - length
        data = bytes(parse.text[len(kept.text) : start]) + compact
        tokens = self._vocabulary.fewest_tokens(data) or []
        for token in tokens:
            scout.push(self._vocabulary.token_bytes[token])
        while tokens:
            plan = planner.plan(scout.position, scout.text, room - len(tokens), Effort(0))
            if plan is not None:
                return Rewrite(length, bytes(scout.text), tokens + plan, None, kept)
            scout.pop(1)
            tokens.pop()
        return None

    def _best(self, parse: Parse, room: int, cuts: Iterable[tuple[int, bytes]]) -> Rewrite | None:
        """Choose the first cut that leaves later fields their allowance, or the last that fits."""
        scout, best = parse.fork(), None
        for offset, written in cuts:
            length = bisect.bisect(parse.lengths, offset) - 1
            scout.pop(len(scout.lengths) - 1 - length)
            data = bytes(parse.text[parse.lengths[length] : offset]) + written
            tokens, reached = self._vocabulary.fewest_tokens(data), scout.peek(data)
            if not tokens or reached is None:
                continue
            left = room + len(parse.lengths) - 1 - length - len(tokens)
            if left < 0 or (plan := self._planner.plan(*reached, left, Effort(0))) is None:
                continue
            best = Rewrite(length, bytes(reached[1]), tokens + plan, offset)
            if len(plan) + min(_allowance(reached[0]), _MOST_KEPT) <= left:
                break
        return best


def _allowance(position: Position) -> int:
    """The tokens that the fields to come should have, beyond their shortest values."""
    return sum(then.allowance() for then in _chain(position) if isinstance(then, Members))


def _chain(position: Position) -> Iterator[Continuation]:
    return next((thens[0].chain() for thens in position.threads.values()), iter(()))


def _must_go_on(parse: Parse) -> bool:
    """Whether the text ends in a comma, inside lists that are all too short to be closed."""
    if not parse.text.endswith(b",") or any(each.is_in_string for each in parse.position.threads):
        return False
    lists = [then for then in _chain(parse.position) if isinstance(then, Items)]
    return bool(lists) and all(items.count <= items.shape.low for items in lists)


def _first_repeat(value: Value, text: bytes, onset: int) -> int | None:
    """Where `value` begins to repeat itself, if it does. A list repeats only whole items."""
    if not value.is_container:
        return onset if text.find(text[onset:], value.start) < onset else None
    seen = set()
    for item in value.children:
        written = text[item.start : item.end]
        if item.end > onset and written in seen:
            return item.start
        seen.add(written)
    return None


def _runaways(outline: Outline, lengths: list[int], floor: int, least: int) -> list[Value]:
    """The long values that reach past the floor. One that is mostly a part of it comes later."""

    def size(value: Value) -> int:
        return bisect.bisect(lengths, value.end) - bisect.bisect(lengths, value.start)

    long = [value for value in outline.values if value.end > floor and size(value) >= least]
    return sorted(long, key=lambda value: -size(value) * 2 ** len(value.path))


def _cuts(value: Value, parse: Parse, floor: int, limit: int) -> Iterator[tuple[int, bytes]]:
    """The ways to close `value` early, from `limit` back to `floor`. None leaves it empty."""
    text, lengths = parse.text, parse.lengths
    if value.mark == b"[" and value.children:
        # The closing bracket of an indented list stands two spaces to the left of its items.
        gap = bytes(text[value.start + 1 : value.children[0].start]).removesuffix(b"  ")
        ends = [item.end for item in value.children if not item.is_open]
        yield from ((end, gap + b"]") for end in reversed(ends) if floor <= end <= limit)
    elif value.mark == b'"' or value.is_number:
        first = bisect.bisect_left(lengths, max(floor, value.start + 2))
        ends = lengths[first : bisect.bisect(lengths, limit)]
        between_words = [end for end in ends if text[end : end + 1] == b" "]
        closer = b"," if value.is_number else b'"'
        yield from ((end, closer) for end in reversed(between_words or ends))
