"""The lexeme of a quote.

A state is the offsets in the source that the string so far could have led to. So no automaton is
built ahead, and a long source costs only linear time.
"""

import collections
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from tokenrail.grammar.core.lexemes import CLOSED, ENDLESS, Ending, Lexeme, Moves
from tokenrail.grammar.quotes.graph import ByteGraph
from tokenrail.pacing import checkpoint

# An offset in the source, and the state there of the string's other rules, if it has any.
Place = tuple[int, Lexeme | None]

_QUOTE = ord('"')
_OFFSETS_PER_UNIT, _COPIED_BYTES_PER_UNIT = 32, 1024


def first_state(graph: ByteGraph, rules: Lexeme | None) -> Lexeme:
    """The rest of a JSON string that is a quote from `graph`, and that `rules` takes too."""
    return _Quoting(_Ends(graph), graph.starts, rules, is_empty=True)


class _Rest(NamedTuple):
    """The shortest way to an end, which all places on one stretch of the source share.

    It follows the source's own spelling up to `stop`, and there ends or takes `shortcut`.
    """

    # The characters of the source before its end, less those that its shortcuts leave out.
    reach: int
    stop: int
    shortcut: tuple[int, Place] | None = None


class _Way(NamedTuple):
    """A way to end a quote: `written`, and then the shortest way on from `place`."""

    characters: int
    written: bytes
    place: Place


class _Ends:
    """How the quotes under one string's rules can end."""

    def __init__(self, graph: ByteGraph) -> None:
        self.graph = graph
        self._rests: dict[Place, _Rest | None] = {}

    def can_end(self, offset: int, rules: Lexeme | None) -> bool:
        if rules is None:
            return offset <= self.graph.last_end
        return self._rest((offset, rules)) is not None

    def shortest(self, place: Place) -> bytes:
        """The bytes of the fewest characters from a place to an end, which it must have."""
        written = bytearray()
        while rest := self._rest(place):
            written += self.graph.data[place[0] : rest.stop]
            if rest.shortcut is None:
                break
            byte, place = rest.shortcut
            written.append(byte)
        checkpoint(len(written) // _COPIED_BYTES_PER_UNIT)
        return bytes(written)

    def _rest(self, place: Place) -> _Rest | None:
        graph, (offset, rules) = self.graph, place
        end = -1 if rules else graph.is_end.find(True, offset)
        # With no rules and no fork before the next end, there is nothing to search for.
        if end >= 0 and graph.is_fork.find(True, offset, end) < 0:
            return _Rest(graph.characters_before(end), end)
        if place not in self._rests:
            self._search(place)
        return self._rests[place]

    def _search(self, first: Place) -> None:
        """Work out the rest of `first` and of the places after it, depth first."""
        rests, pending = self._rests, [self._stretch(first)]
        while pending:
            passed = pending[-1]
            if (last := passed[-1]) not in rests:
                if self._is_end(*last):
                    rests[last] = _Rest(self.graph.characters_before(last[0]), last[0])
                elif unknown := [to for _, to in self._steps(*last) if to not in rests]:
                    pending.append(self._stretch(unknown[0]))
                    continue
                else:
                    rests[last] = min(
                        self._choices(*last), key=lambda rest: rest.reach, default=None
                    )
            rests.update(dict.fromkeys(pending.pop(), rests[last]))

    def _stretch(self, place: Place) -> list[Place]:
        """The places from this one up to an end, a fork, a dead end or one that is known."""
        data, is_fork, passed = self.graph.data, self.graph.is_fork, [place]
        offset, rules = place
        while not (
            offset == len(data) or is_fork[offset] or place in self._rests or self._is_end(*place)
        ):
            if rules and not (rules := rules.step(data[offset])):
                break
            offset += 1
            passed.append(place := (offset, rules))
        if len(passed) > _OFFSETS_PER_UNIT or is_fork[offset]:
            checkpoint(1 + len(passed) // _OFFSETS_PER_UNIT)
        return passed

    def _choices(self, offset: int, rules: Lexeme | None) -> Iterator[_Rest]:
        """The rest by each step from a place, once those of the next places are known."""
        for byte, following in self._steps(offset, rules):
            if rest := self._rests[following]:
                dropped = self.graph.characters_between(offset + 1, following[0])
                is_own = following[0] == offset + 1
                yield rest if is_own else _Rest(rest.reach - dropped, offset, (byte, following))

    def _is_end(self, offset: int, rules: Lexeme | None) -> bool:
        return bool(self.graph.is_end[offset]) and (rules is None or rules.step(_QUOTE) is CLOSED)

    def ways(self, offsets: Sequence[int], rules: Lexeme | None, least: int) -> Iterator[_Way]:
        """Yield ways to end in at least `least` characters. The shortest of all is among them."""
        seen: set[tuple[Place, int]] = set()
        for count, offset in enumerate(offsets, 1):
            if not count % _OFFSETS_PER_UNIT:
                checkpoint()
            pending = [((offset, rules), least, b"")]
            while pending:
                place, missing, written = pending.pop()
                if not missing:
                    if rest := self._rest(place):
                        more = rest.reach - self.graph.characters_before(place[0])
                        yield _Way(least + more, written, place)
                elif (place, missing) not in seen:
                    seen.add((place, missing))
                    for read, characters, following in self._strides(*place, missing):
                        pending.append((following, missing - characters, written + read))

    def _strides(
        self, offset: int, rules: Lexeme | None, characters: int
    ) -> list[tuple[bytes, int, Place]]:
        """Go through a fork, or else up to the next one or into the last of some characters.

        Returns each way's bytes, the number of characters that those begin, and where it leads.
        """
        graph = self.graph
        last = graph.characters_before(offset) + characters - 1
        # No spelling is longer than the source's own.
        if last >= len(graph.offsets) - 1 or not self.can_end(offset, rules):
            return []
        if graph.is_fork[offset]:
            begun = int(graph.begins_character(offset))
            return [(bytes([byte]), begun, to) for byte, to in self._steps(offset, rules)]
        stop = graph.offsets[last] + 1
        if (fork := graph.is_fork.find(True, offset, stop)) >= 0:
            stop = fork
        read = graph.data[offset:stop]
        if rules:
            checkpoint(1 + len(read) // _OFFSETS_PER_UNIT)
            if (rules := rules.after(read)) is None:
                return []
        return [(read, graph.characters_between(offset, stop), (stop, rules))]

    def _steps(self, offset: int, rules: Lexeme | None) -> list[tuple[int, Place]]:
        steps = self.graph.steps(offset)
        if rules is None:
            return [(byte, (to, None)) for byte, to in steps]
        return [(byte, (to, after)) for byte, to in steps if (after := rules.step(byte))]


class _Quoting(Lexeme):
    """A state inside a quote: the offsets in the source at which it may go on.

    It keeps no moves, or a cached first state would hold on to all that were ever reached.
    """

    __slots__ = ("_ends", "_hash", "_is_empty", "_offsets", "_rules")

    def __init__(
        self, ends: _Ends, offsets: Sequence[int], rules: Lexeme | None, is_empty: bool = False
    ) -> None:
        super().__init__()
        self._ends, self._offsets, self._rules, self._is_empty = ends, offsets, rules, is_empty
        self._hash = hash((ends, is_empty or offsets, rules))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, _Quoting)
            and (self._ends, self._rules) == (other._ends, other._rules)
            and (self._is_empty, self._offsets) == (other._is_empty, other._offsets)
        )

    @property
    def at_boundary(self) -> bool:  # type: ignore[override]
        return self._is_empty or self._ends.graph.begins_character(self._offsets[0])

    @property
    def is_in_string(self) -> bool:
        return True

    @property
    def moves(self) -> Moves:
        graph, onward = self._ends.graph, collections.defaultdict(list)
        for offset in self._offsets:
            for byte, following in graph.steps(offset):
                onward[byte].append(following)
        targets = [(byte, self._after(byte, offsets)) for byte, offsets in onward.items()]
        moves = [(bytes([byte]), target) for byte, target in targets if target]
        return [*moves, (b'"', CLOSED)] if self._may_close() else moves

    def step(self, byte: int) -> Lexeme | None:
        if byte == _QUOTE and self._may_close():
            return CLOSED
        return self._after(byte, self._ends.graph.after(self._offsets, byte))

    def _after(self, byte: int, offsets: list[int]) -> Lexeme | None:
        rules = self._rules and self._rules.step(byte)
        if self._rules and not rules:
            return None
        if len(offsets) > _OFFSETS_PER_UNIT:
            checkpoint(len(offsets) // _OFFSETS_PER_UNIT)
        live = sorted({at for at in offsets if self._ends.can_end(at, rules)})
        return _Quoting(self._ends, tuple(live), rules) if live else None

    def _may_close(self) -> bool:
        return (
            not self._is_empty
            and any(map(self._ends.graph.is_end.__getitem__, self._offsets))
            and (self._rules is None or self._rules.step(_QUOTE) is CLOSED)
        )

    def _count_ways(self) -> int:
        return 1

    def _fewest_allowed(self, at_least: int) -> int:
        """How many characters must come before the closing quote, if `at_least` counts that too."""
        return max(at_least - 1, int(self._is_empty))

    def endings(self, at_least: int = 0) -> Iterable[Ending]:
        best, least = None, self._fewest_allowed(at_least)
        for way in self._ends.ways(self._offsets, self._rules, least):
            if best is None or way.characters < best.characters:
                best = way
            if way.characters == least:
                break
        return [(best.written + self._ends.shortest(best.place) + b'"', 0)] if best else []

    def fits(self, low: int, high: int | None) -> bool:
        least, most = self._fewest_allowed(low), ENDLESS if high is None else high - 1
        ways = self._ends.ways(self._offsets, self._rules, least)
        return least <= most and any(way.characters <= most for way in ways)
