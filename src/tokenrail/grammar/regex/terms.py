"""Regular expressions with intersection, complement and assertions.

Terms are interned, so equal ones are identical and can serve as the states of an automaton.
"""

import enum
from collections.abc import Iterable
from typing import Any

from tokenrail.grammar.regex import charsets
from tokenrail.grammar.regex.charsets import Charset
from tokenrail.pacing import checkpoint

_MOST_INTERNED, _MOST_KEPT = 300_000, 30_000
_NEVER = 1 << 60
_PARTS_PER_UNIT = 16


class Kind(enum.Enum):
    """What a term's `args` are."""

    EMPTY = "nothing"
    CHARS = "a charset"
    CAT = "a head and a tail"
    ALT = "the options"
    REPEAT = "a body, a minimum, and a maximum or None"
    AND = "the operands"
    NOT = "the operand"
    AHEAD = "what the whole rest of the text must match"
    BEHIND = "the charset of the previous character, and whether the text's start will do"
    AFTER = "the BEHIND charsets that hold the previous character, and a term"
    STATE = "whether it is final, and its transitions"
    MULTIPLE = "a modulus, its decimal places, the remainder so far, and the places read or -1"

    __hash__ = object.__hash__


class Term:
    """A regular expression. `least` is a lower bound on a match's length, exact in a basic term.

    A basic term has only EMPTY, CHARS, CAT, ALT and REPEAT in it, so it always has a match.
    """

    __slots__ = ("args", "behind", "has_counts", "is_basic", "kind", "least", "memo")

    def __init__(self, kind: Kind, args: tuple, parts: Iterable["Term"], least: int) -> None:
        self.kind, self.args, self.least = kind, args, least
        self.is_basic: bool = kind in _BASIC_KINDS
        self.behind: frozenset[Charset] = _NO_CHARSETS
        # What other modules have worked out about this term.
        self.memo: dict[Any, Any] = {}
        # Whether a repetition other than ?, * and + is in it.
        self.has_counts: bool = kind is Kind.REPEAT and (args[2] or args[1]) > 1
        for part in parts:
            self.has_counts |= part.has_counts
            if not part.is_basic:
                self.is_basic = False
                self.behind = self.behind | part.behind if self.behind else part.behind


_BASIC_KINDS = (Kind.EMPTY, Kind.CHARS, Kind.CAT, Kind.ALT, Kind.REPEAT)
_NO_CHARSETS: frozenset[Charset] = frozenset()
_interned: dict[tuple, Term] = {}
_permanent: dict[tuple, Term] = {}


def forget_old_terms() -> None:
    """Empty the table of interned terms if it has grown large. Call it between two constraints."""
    if len(_interned) > _MOST_KEPT:
        _start_afresh()


def _start_afresh() -> None:
    # Two equal terms only cost time.
    _interned.clear()
    _interned.update(_permanent)


def _make(kind: Kind, args: tuple, parts: Iterable[Term], least: int, identity: Any = None) -> Term:
    key = (kind, identity or args)
    term = _interned.get(key)
    if term is None:
        checkpoint()
        if len(_interned) > _MOST_INTERNED:
            _start_afresh()
        term = _interned.setdefault(key, Term(kind, args, parts, least))
    return term


EMPTY = Term(Kind.EMPTY, (), (), 0)
NOTHING = Term(Kind.ALT, (), (), _NEVER)
NOTHING.is_basic = False
ANY = _make(Kind.CHARS, (charsets.ANY,), (), 1)
EVERYTHING = _make(Kind.REPEAT, (ANY, 0, None), (), 0)
_permanent.update(_interned)


def chars(charset: Charset) -> Term:
    return _make(Kind.CHARS, (charset,), (), 1) if charset else NOTHING


def literal(text: str) -> Term:
    checkpoint(len(text) // 4)
    return cat(*[chars(charsets.of_text(character)) for character in text])


def pair(head: Term, tail: Term) -> Term:
    if head is EMPTY or tail is NOTHING:
        return tail
    if tail is EMPTY or head is NOTHING:
        return head
    if tail is EVERYTHING and head.is_basic and not head.least:
        return tail
    if head.kind is Kind.AHEAD and tail.kind is Kind.CAT and tail.args[0].kind is Kind.AHEAD:
        # Without this, a lookahead in a loop would pile up without end.
        return pair(ahead(both(head.args[0], tail.args[0].args[0])), tail.args[1])
    if head.kind is Kind.REPEAT and tail.kind is Kind.REPEAT and head.args[0] is tail.args[0]:
        # x{a,b}x{c,d} is x{a+c,b+d}: one counter in place of every way to split the text.
        (body, low, high), (_, more_low, more_high) = head.args, tail.args
        return repeat(body, low + more_low, high and more_high and high + more_high)
    args = (head, tail)
    return _make(Kind.CAT, args, args, head.least + tail.least)


def cat(*parts: Term) -> Term:
    term = EMPTY
    for part in reversed(parts):
        term = pair(part, term)
    return term


def chain(term: Term) -> list[Term]:
    """The parts of a concatenation, however it is nested."""
    parts, pending = [], [term]
    while pending:
        if (part := pending.pop()).kind is Kind.CAT:
            pending += reversed(part.args)
        else:
            parts.append(part)
            # Shared parts can make a chain twice as long at each level.
            if not len(parts) % _PARTS_PER_UNIT:
                checkpoint()
    return parts


def _flatten(kind: Kind, terms: Iterable[Term]) -> dict[Term, None]:
    parts: list[Term] = []
    for term in terms:
        if term.kind is kind:
            checkpoint(len(term.args) // _PARTS_PER_UNIT)
            parts += term.args
        else:
            parts.append(term)
    if len(parts) > _PARTS_PER_UNIT:
        checkpoint(len(parts) // _PARTS_PER_UNIT)
    return dict.fromkeys(parts)


def either(*options: Term) -> Term:
    if len(options) == 1:
        return options[0]
    parts = tuple(_flatten(Kind.ALT, options))
    if len(parts) < 2:
        return parts[0] if parts else NOTHING
    if EVERYTHING in parts:
        return EVERYTHING
    return _make(Kind.ALT, parts, parts, min(part.least for part in parts), frozenset(parts))


def repeat(body: Term, low: int = 0, high: int | None = None) -> Term:
    if high == 0 or body is EMPTY:
        return EMPTY
    if body is NOTHING:
        return NOTHING if low else EMPTY
    if low == high == 1:
        return body
    if body.is_basic and body.least == 0:
        low = 0
    if body.kind is Kind.REPEAT and body.args[1] <= 1:
        # (x{0,a}){m,n} is x{0,an}: one counter in place of every way to split the text.
        inner, inner_low, inner_high = body.args
        most = None if high is None or inner_high is None else high * inner_high
        return repeat(inner, low * inner_low, most)
    return _make(Kind.REPEAT, (body, low, high), (body,), body.least * low)


def optional(body: Term) -> Term:
    return repeat(body, 0, 1)


def both(*operands: Term) -> Term:
    if NOTHING in operands:
        return NOTHING
    parts = tuple(part for part in _flatten(Kind.AND, operands) if part is not EVERYTHING)
    if len(parts) < 2:
        return parts[0] if parts else EVERYTHING
    return _make(Kind.AND, parts, parts, max(part.least for part in parts), frozenset(parts))


def negate(term: Term) -> Term:
    if term is NOTHING or term is EVERYTHING:
        return NOTHING if term is EVERYTHING else EVERYTHING
    return _make(Kind.NOT, (term,), (term,), 0)


def ahead(rest: Term) -> Term:
    if rest is NOTHING or rest is EVERYTHING:
        return EMPTY if rest is EVERYTHING else NOTHING
    return _make(Kind.AHEAD, (rest,), (rest,), 0)


def behind(charset: Charset, or_start: bool) -> Term:
    term = _make(Kind.BEHIND, (charset, or_start), (), 0)
    term.behind = frozenset([charset])
    return term


def after(previous: frozenset[Charset], term: Term) -> Term:
    """`term` in the middle of a text, which matters only if it looks behind."""
    return _make(Kind.AFTER, (previous, term), (), term.least) if term.behind else term


def multiple(modulus: int, places: int, remainder: int = 0, places_read: int = -1) -> Term:
    """Decimal numerals that are a multiple of `modulus / 10**places`."""
    return _make(Kind.MULTIPLE, (modulus, places, remainder, places_read), (), 0)


def state(is_final: bool) -> Term:
    """A state of an automaton that is given outright. `set_edges` must follow before it is used."""
    return Term(Kind.STATE, (is_final, []), (), 0 if is_final else 1)


def set_edges(state: Term, edges: list[tuple[Charset, Term]]) -> None:
    state.args[1][:] = edges


def containing(term: Term) -> Term:
    return cat(EVERYTHING, term, EVERYTHING)


def without(*texts: str) -> Term:
    """Any text that holds none of `texts`."""
    return negate(containing(either(*map(literal, texts))))
