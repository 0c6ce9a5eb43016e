"""Lexemes: immutable states of byte automata, in which every state can still reach an end."""

import functools
import json
from collections.abc import Iterable, Sequence
from typing import cast

from tokenrail.grammar.core import encodings
from tokenrail.grammar.core.encodings import UTF8, Encoding
from tokenrail.grammar.limits import LimitError
from tokenrail.grammar.regex import derivatives, search
from tokenrail.grammar.regex.charsets import Charset
from tokenrail.grammar.regex.terms import EVERYTHING, Term

Moves = list[tuple[bytes, "Lexeme"]]
# Moves on whole characters: disjoint charsets, and where each leads.
Edges = tuple[tuple[Charset, ...], Sequence["Lexeme"]]
# Bytes that end a lexeme, and the label that it then has.
Ending = tuple[bytes, int]

UNFINISHED = -1
BLANKS = b" \t\n\r"
# More texts, or bytes, than any output could have.
ENDLESS = 1 << 40
_MOST_SURVEYED_STATES = 100
_QUOTE, _BACKSLASH = b'"\\'


class Lexeme:
    """A state of a byte automaton.

    `label` is UNFINISHED, or tells what follows which of the lexeme's words has ended.
    """

    __slots__ = ("_first", "_moves", "_reserve", "_variety", "label")
    # Whether the next byte begins a character. A closing quote counts as one.
    at_boundary = False
    # How the characters of its `edges` are written.
    encoding = UTF8
    _reserve: int
    _variety: int

    def __init__(self, label: int = UNFINISHED, moves: Moves | None = None) -> None:
        self.label, self._moves, self._first = label, moves, -1

    @property
    def moves(self) -> Moves:
        if self._moves is None:
            self._moves = self._find_moves()
        return self._moves

    @property
    def first(self) -> int:
        """One bit for each byte that may come next."""
        if self._first < 0:
            self._first = sum(1 << byte for written, _ in self.moves for byte in written)
        return self._first

    def first_bytes(self) -> int | None:
        """`first`, or None if the lexeme may end here, as what follows it then counts too."""
        return self.first if self.label == UNFINISHED else None

    def step(self, byte: int) -> "Lexeme | None":
        for written, target in self._moves or self.moves:
            if byte in written:
                return target
        return None

    def after(self, data: bytes) -> "Lexeme | None":
        lexeme: Lexeme | None = self
        for byte in data:
            lexeme = lexeme and lexeme.step(byte)
        return lexeme

    def skip(self, data: bytes) -> "Lexeme | None":
        """Like `after`, but it gives CLOSED as soon as it could end."""
        lexeme = self
        for byte in data:
            if (following := lexeme.step(byte)) is None:
                return None
            if following.label != UNFINISHED:
                return CLOSED
            lexeme = following
        return lexeme

    def common_prefix(self) -> bytes:
        """Bytes that all its texts are known to begin with. It cannot end before their last."""
        return b""

    @property
    def is_in_string(self) -> bool:
        """Whether it is the rest of a JSON string, other than one of some listed words."""
        return False

    @property
    def has_needless_escapes(self) -> bool:
        """Whether each character that a backslash would begin here can be written without one."""
        return False

    @property
    def reads_anything(self) -> bool:
        """Whether it is known to be inside a JSON string that no characters could spoil.

        So it is under a pattern that is not anchored at its start.
        """
        return False

    @property
    def is_shared(self) -> bool:
        """Whether it is known to hold nothing of a source, so that shared caches may keep it."""
        return False

    @property
    def some_label(self) -> int:
        """A label that the lexeme can end with."""
        return 0

    @property
    def reserve(self) -> int:
        """An upper bound on the bytes that are needed to end the lexeme."""
        if not hasattr(self, "_reserve"):
            self._reserve = max((len(text) for text, _ in self.endings()), default=ENDLESS)
        return self._reserve

    @property
    def is_endless(self) -> bool:
        return self.variety >= ENDLESS

    @property
    def variety(self) -> int:
        """A lower bound on how many ways it has to end, whitespace apart, up to ENDLESS."""
        if not hasattr(self, "_variety"):
            self._variety = self._count_ways()
        return self._variety

    def _count_ways(self) -> int:
        lexeme, count = self, 1
        for _ in range(ENDLESS.bit_length()):
            if count >= ENDLESS or not lexeme.moves:
                break
            widths = [(len(written.translate(None, BLANKS)), to) for written, to in lexeme.moves]
            width, lexeme = max(widths, key=lambda pair: pair[0])
            count *= width or 1
        return count

    def endings(self, at_least: int = 0) -> Iterable[Ending]:
        """The shortest way to each label, in `at_least` more characters."""
        if self.label != UNFINISHED:
            return [(b"", self.label)]
        options = [
            (written[:1] + rest, label)
            for written, target in self.moves
            for rest, label in target.endings(at_least)
        ]
        return sorted(options, key=lambda ending: len(ending[0]))[:1]

    def fits(self, low: int, high: int | None) -> bool:
        """Whether it can end after between `low` and `high` more characters."""
        return low <= 0 and (high is None or high >= 0)

    @property
    def least_characters(self) -> int | None:
        """A count such that the lexeme can end after any that is no lower, if one is known."""
        return None

    def edges(self) -> Edges | None:
        """The moves on whole characters, but for a closing quote. None inside a character."""
        return None

    def _find_moves(self) -> Moves:
        raise NotImplementedError


CLOSED = Lexeme(0, [])


class ByCharacter(Lexeme):
    """A lexeme that has `edges`. It steps by a table of characters that many states share."""

    __slots__ = ("_looping", "_node", "_reads_anything", "_targets")
    at_boundary = True

    def __init__(self, label: int) -> None:
        self.label, self._moves, self._first = label, None, -1
        self._node: encodings.CharacterState | None = None
        self._looping: bytes | None = None
        self._reads_anything: bool | None = None

    def _find_node(self) -> encodings.CharacterState:
        edges = self.edges()
        assert edges is not None
        self._targets = edges[1]
        self._node = encodings.start(edges[0], self.encoding)
        return self._node

    def by_character(self) -> tuple[encodings.CharacterState, Sequence[Lexeme]]:
        return self._node or self._find_node(), self._targets

    @property
    def first(self) -> int:
        if self._first < 0:
            self._first = (self._node or self._find_node()).first | bool(
                self.after_quote()
            ) << _QUOTE
        return self._first

    def step(self, byte: int) -> Lexeme | None:
        to = (self._node or self._find_node()).steps.get(byte)
        if to is None:
            return self.after_quote() if byte == _QUOTE else None
        return self._targets[to] if isinstance(to, int) else MidCharacter(to, self._targets)

    def skip(self, data: bytes) -> Lexeme | None:
        # Inside a string, most text leads back to the same state.
        if self._node and not data.translate(None, self.looping_bytes()):
            return self if self.label == UNFINISHED else CLOSED
        return super().skip(data)

    @property
    def has_needless_escapes(self) -> bool:
        return (self._node or self._find_node()).has_needless_escapes

    @property
    def reads_anything(self) -> bool:
        if self._reads_anything is None and self.is_in_string:
            states, seen, reads_anything = [self], {self}, True
            for state in states:
                if state._reads_anything:
                    continue
                node, targets = state.by_character()
                is_open = node.takes_any and state._reads_anything is None
                if not (is_open and len(states) <= _MOST_SURVEYED_STATES):
                    reads_anything = False
                    break
                fresh = cast(list[ByCharacter], [to for to in targets if to not in seen])
                seen.update(fresh)
                states += fresh
            # A False that is not proven only costs a walk, and saves surveying them again.
            for state in states:
                state._reads_anything = state._reads_anything or reads_anything
        return bool(self._reads_anything)

    def looping_bytes(self) -> bytes:
        if self._looping is None:
            node, targets = self.by_character()
            looping = (
                written for written, to in node.moves if isinstance(to, int) and targets[to] is self
            )
            self._looping = b"".join(looping)
        return self._looping

    def after_quote(self) -> Lexeme | None:
        """Where the quote that closes a JSON string leads, if it may come here."""
        return None

    def _find_moves(self) -> Moves:
        moves, closed = _follow(*self.by_character()), self.after_quote()
        return [*moves, (b'"', closed)] if closed else moves


class Text(ByCharacter):
    """A regex's matches in UTF-8, or else as the rest of a JSON string with its closing quote."""

    __slots__ = ("encoding", "term")

    def __init__(self, term: Term, written_as: Encoding) -> None:
        super().__init__(0 if written_as is UTF8 and derivatives.is_final(term) else UNFINISHED)
        self.term, self.encoding = term, written_as

    @property
    def is_in_string(self) -> bool:
        return self.encoding is not UTF8

    @property
    def is_shared(self) -> bool:
        return True

    def edges(self) -> Edges:
        live, encoding = search.live_edges(self.term), self.encoding
        return tuple([chars for chars, _ in live]), [text(target, encoding) for _, target in live]

    def after_quote(self) -> Lexeme | None:
        return CLOSED if self.is_in_string and derivatives.is_final(self.term) else None

    @property
    def least_characters(self) -> int | None:
        return self.term.least + self.is_in_string if search.can_stretch(self.term) else None

    def endings(self, at_least: int = 0) -> Iterable[Ending]:
        try:
            rest = search.shortest(self.term, at_least - self.is_in_string)
        except LimitError:
            return []
        if rest is None:
            return []
        written = rest if self.encoding is UTF8 else json.dumps(rest, ensure_ascii=False)[1:]
        return [(written.encode(), 0)]

    def fits(self, low: int, high: int | None) -> bool:
        quote = self.is_in_string
        return search.has_match(self.term, low - quote, None if high is None else high - quote)


def text(term: Term, written_as: Encoding = UTF8) -> Text:
    lexeme = term.memo.get(written_as)
    return lexeme or term.memo.setdefault(written_as, Text(term, written_as))


class MidCharacter(Lexeme):
    """A state inside a character, which leads to one of `targets`.

    They are made when asked for and compare by value, as a class such as `\\w` has hundreds.
    """

    __slots__ = ("_node", "_targets")

    def __init__(self, node: encodings.CharacterState, targets: Sequence[Lexeme]) -> None:
        super().__init__()
        self._node, self._targets = node, targets

    def __hash__(self) -> int:
        return id(self._node) ^ hash(self._targets[0])

    def __eq__(self, other: object) -> bool:
        return (
            type(other) is MidCharacter
            and self._node is other._node
            and self._targets == other._targets
        )

    @property
    def is_in_string(self) -> bool:
        return self._targets[0].is_in_string

    @property
    def is_shared(self) -> bool:
        return self._targets[0].is_shared

    @property
    def moves(self) -> Moves:
        return _follow(self._node, self._targets)

    @property
    def least_characters(self) -> int | None:
        counts = [self._targets[index].least_characters for index in self._node.charsets]
        return None if None in counts else min(each or 0 for each in counts)

    def endings(self, at_least: int = 0) -> Iterable[Ending]:
        options = [
            (_finish_character(self._node, index) + rest, label)
            for index in self._node.charsets
            for rest, label in self._targets[index].endings(at_least)
        ]
        return sorted(options, key=lambda ending: len(ending[0]))[:1]

    def fits(self, low: int, high: int | None) -> bool:
        return any(self._targets[index].fits(low, high) for index in self._node.charsets)


def _follow(node: encodings.CharacterState, targets: Sequence[Lexeme]) -> Moves:
    return [
        (written, targets[to] if isinstance(to, int) else MidCharacter(to, targets))
        for written, to in node.moves
    ]


@functools.lru_cache(maxsize=4096)
def _finish_character(node: encodings.CharacterState, index: int) -> bytes:
    for written, to in node.moves:
        if to == index:
            return written[:1]
    written, to = next(
        m for m in node.moves if not isinstance(m[1], int) and index in m[1].charsets
    )
    assert isinstance(to, encodings.CharacterState)
    return written[:1] + _finish_character(to, index)


class Counted(Lexeme):
    """`inner`, with between `low` and `high` more characters. A closing quote counts as one."""

    __slots__ = ("high", "inner", "low")

    def __init__(self, inner: Lexeme, low: int, high: int | None) -> None:
        self.label, self._moves, self._first = UNFINISHED if low else inner.label, None, -1
        self.inner, self.low, self.high = inner, low, high

    def __hash__(self) -> int:
        return self.low ^ (self.high or 0) << 8 ^ hash(self.inner)

    def __eq__(self, other: object) -> bool:
        return type(other) is Counted and (self.low, self.high, self.inner) == (
            other.low,
            other.high,
            other.inner,
        )

    @property
    def is_in_string(self) -> bool:
        return self.inner.is_in_string

    @property
    def is_shared(self) -> bool:
        return self.inner.is_shared

    @property
    def has_needless_escapes(self) -> bool:
        return self.inner.has_needless_escapes

    def _enter(self, target: Lexeme | None) -> Lexeme | None:
        used = self.inner.at_boundary
        low, high = self.low - used, None if self.high is None else self.high - used
        if target is None or not target.fits(low, high):
            return None
        return counted(target, low, high)

    def step(self, byte: int) -> Lexeme | None:
        return self._enter(self.inner.step(byte))

    def skip(self, data: bytes) -> Lexeme | None:
        if not (
            self.inner.at_boundary
            and data.isascii()
            and _BACKSLASH not in data
            and self.inner.is_in_string
        ):
            return super().skip(data)
        if (target := self.inner.skip(data)) is None or target is CLOSED:
            return target
        low, high = self.low - len(data), None if self.high is None else self.high - len(data)
        return counted(target, low, high) if target.fits(low, high) else None

    def edges(self) -> Edges | None:
        if self.is_in_string or (edges := self.inner.edges()) is None:
            return None
        kept = [
            (chars, to) for chars, each in zip(*edges, strict=True) if (to := self._enter(each))
        ]
        return tuple(chars for chars, _ in kept), [to for _, to in kept]

    @property
    def first(self) -> int:
        # A run of one class reads all that its inner lexeme does, until it is full.
        if not self.is_in_string:
            return self.inner.first if self.high != 0 or not self.inner.at_boundary else 0
        return self.inner.first if self._is_roomy() else super().first

    def _is_roomy(self) -> bool:
        """Whether the counts plainly refuse no next byte."""
        inner = self.inner
        is_any = type(inner) is Text and inner.term is EVERYTHING
        return is_any and self.low <= 1 and (self.high is None or self.high > 1)

    def _find_moves(self) -> Moves:
        return [(written, to) for written, inner in self.inner.moves if (to := self._enter(inner))]

    def endings(self, at_least: int = 0) -> Iterable[Ending]:
        return self.inner.endings(self.low)


def counted(inner: Lexeme, low: int, high: int | None) -> Lexeme:
    if inner is CLOSED or (high is None and low <= inner.is_in_string):
        return inner
    return Counted(inner, max(low, 0), high)
