"""Where a JSON text may have whitespace."""

import functools
import itertools
import re

from tokenrail.grammar.core import lexemes
from tokenrail.grammar.core.lexemes import Lexeme
from tokenrail.grammar.regex import python, search, terms
from tokenrail.grammar.regex.terms import EMPTY, Term
from tokenrail.pacing import cached_property, checkpoint

_SPACE = terms.literal(" ")
_BLANK = python.parse(r"[ \t\n\r]")
_INDENT = "  "
_PARTS_PER_UNIT = 16
_PARTS = re.compile(rb'"(?:[^"\\]+|\\.)*+"|\{\}|\[\]|[][{},:]')


class Layout:
    """The gaps of one `whitespace` mode, at one depth of nesting.

    "flexible 3" is flexible, with at most three blanks in a gap.
    """

    def __init__(self, mode: str, depth: int) -> None:
        mode, _, most = mode.partition(" ")
        self._mode, self._depth = mode, depth
        loose = (
            terms.repeat(_BLANK, 0, int(most) if most else None) if mode == "flexible" else EMPTY
        )
        spaced = loose if mode in ("compact", "flexible") else _SPACE
        self.before_separator = self.when_empty = self.after_open = self.before_close = loose
        self.after_colon = self.after_comma = spaced
        if mode == "indented":
            self.after_open = self.after_comma = terms.literal("\n" + _INDENT * (depth + 1))
            self.before_close = terms.literal("\n" + _INDENT * depth)
        self.colon, self.comma = (token(self.before_separator, mark) for mark in ":,")
        self.first_string = token(self.after_open, '"')
        self.later_string = token(self.before_separator, ",", self.after_comma, '"')
        # Of an empty container, and of any other.
        self.closers = {c: (token(self.when_empty, c), token(self.before_close, c)) for c in "]}"}
        # Bytes that are enough for a comma or a closing bracket, with its gap.
        self.mark_size = 1 + self.after_comma.least

    @cached_property
    def inner(self) -> "Layout":
        return layout(self._mode, self._depth + 1) if self._mode == "indented" else self

    def restyle(self, compact: bytes, is_inside: bool = False) -> bytes:
        """Give a compact JSON value the least whitespace of this mode.

        With `is_inside`, the text is instead the end of a container that has members.
        """
        if self._mode in ("compact", "flexible"):
            return compact
        stack = [self] if is_inside else []
        count = itertools.count(1)

        def spaced(match: re.Match[bytes]) -> bytes:
            if not next(count) % _PARTS_PER_UNIT:
                # Deep indentation takes memory.
                checkpoint(1 + (stack[-1].after_open.least // 4 if stack else 0))
            part = match[0]
            if part in (b"{", b"["):
                stack.append(stack[-1].inner if stack else self)
                return part + shortest(stack[-1].after_open)
            if part in (b"}", b"]"):
                return shortest(stack.pop().before_close) + part
            if part in (b",", b":"):
                gap = stack[-1].after_comma if part == b"," else stack[-1].after_colon
                return part + shortest(gap)
            return part

        return _PARTS.sub(spaced, compact)


@functools.lru_cache(maxsize=1024)
def layout(mode: str, depth: int = 0) -> Layout:
    return Layout(mode, depth)


def shortest(gap: Term) -> bytes:
    return (search.shortest(gap) or "").encode()


@functools.lru_cache(maxsize=16384)
def token(*parts: Term | str) -> Lexeme:
    """The lexeme for gaps and punctuation in a row."""
    return lexemes.text(terms.cat(*[terms.literal(p) if isinstance(p, str) else p for p in parts]))
