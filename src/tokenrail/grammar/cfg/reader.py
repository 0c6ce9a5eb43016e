"""What the GBNF and Lark parsers share: tokens, rules made of options, and errors with a place."""

import re
from typing import NamedTuple

from tokenrail.errors import ConstraintError
from tokenrail.grammar import limits
from tokenrail.grammar.cfg import expressions
from tokenrail.grammar.cfg.expressions import Expression

_COUNTS = {"*": (0, None), "+": (1, None), "?": (0, 1)}
QUANTIFIER = r"[*+?]|\{\s*\d*\s*(?:,\s*\d*\s*)?\}"
_ESCAPE = re.compile(r"\\(?:x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|.)|.", re.DOTALL)
_CONTROLS = {"n": "\n", "r": "\r", "t": "\t", "f": "\f", "0": "\0"}
_MOST_COUNT_DIGITS = 12


class Token(NamedTuple):
    kind: str
    text: str
    position: int


class Reader:
    """A subclass gives the pattern of its tokens, with one named group for each kind."""

    pattern: re.Pattern[str]
    brackets = {"(": ")"}  # noqa: RUF012

    def __init__(self, source: str) -> None:
        limits.require(len(source), "characters of a grammar", limits.GRAMMAR_CHARACTERS)
        self._source = source
        self._tokens = [Token("end", "", len(source))]
        position, found = 0, []
        while position < len(source):
            match = self.pattern.match(source, position)
            if match is None:
                raise self.error(
                    Token("", "", position), f"{source[position]!r} is unexpected or unclosed"
                )
            if match.lastgroup != "blank":
                found.append(Token(match.lastgroup or "", match[0], position))
            position = match.end()
        self._tokens += reversed(found)
        self.definitions: dict[str, Expression] = {}
        self._uses: dict[str, Token] = {}

    def error(self, token: Token, problem: str) -> ConstraintError:
        line = self._source.count("\n", 0, token.position) + 1
        column = token.position - self._source.rfind("\n", 0, token.position)
        return ConstraintError(
            f"The grammar is malformed at line {line}, column {column}: {problem}."
        )

    @property
    def upcoming(self) -> Token:
        return self._tokens[-1]

    def take(self, kind: str | None = None, what: str = "") -> Token:
        if self.upcoming.kind == "end" or kind not in (None, self.upcoming.kind):
            raise self.error(self.upcoming, f"expected {what or 'more'}")
        return self._tokens.pop()

    def take_if(self, text: str) -> bool:
        return self.upcoming.text == text and bool(self._tokens.pop())

    def define(self, token: Token, name: str, body: Expression) -> None:
        if name in self.definitions:
            raise self.error(token, f"{name!r} is defined twice; join the two with |")
        self.definitions[name] = body

    def use(self, token: Token) -> str:
        self._uses.setdefault(token.text, token)
        return token.text

    def require_defined(self, start: str) -> None:
        for name, token in self._uses.items():
            if name not in self.definitions:
                raise self.error(token, f"{name!r} is not defined")
        if start not in self.definitions:
            raise self.error(Token("", "", 0), f"the start rule {start!r} is not defined")

    def options(self, depth: int = 0) -> Expression:
        limits.require(depth, "nesting", limits.NESTING)
        options: list[list[Expression]] = [[]]
        while self.upcoming.kind not in ("end", "head", "directive", "close"):
            token = self.take()
            if token.text == "|":
                options.append([])
            elif token.kind == "quantifier":
                if not options[-1]:
                    raise self.error(token, "there is nothing to repeat")
                options[-1][-1] = expressions.repetition(options[-1][-1], *self._counts(token))
            elif token.text in self.brackets:
                inner = self.options(depth + 1)
                if not self.take_if(self.brackets[token.text]):
                    raise self.error(token, f"{token.text!r} is not closed")
                options[-1].append(expressions.repetition(inner, int(token.text == "("), 1))
            else:
                options[-1].append(self.atom(token))
        return expressions.options(*[expressions.sequence(*parts) for parts in options])

    def atom(self, token: Token) -> Expression:
        raise NotImplementedError

    def _counts(self, token: Token) -> tuple[int, int | None]:
        if token.text in _COUNTS:
            return _COUNTS[token.text]
        numerals = re.split(r",|\.\.", re.sub(r"[\s{}~]", "", token.text))
        if max(map(len, numerals)) > _MOST_COUNT_DIGITS:
            raise limits.exceeded("repetition", limits.REPETITION)
        low, high = int(numerals[0] or 0), int(numerals[-1]) if numerals[-1] else None
        if numerals == [""] or (high is not None and high < low):
            raise self.error(token, "a count needs a minimum that is at most its maximum")
        limits.require(high or low, "repetition", limits.REPETITION)
        return low, high

    def characters(self, token: Token, body: str) -> list[tuple[str, bool]]:
        """Each character of a literal or a class, and whether it was escaped."""
        found = []
        for piece in _ESCAPE.findall(body):
            if len(piece) > 2:
                if (point := int(piece[2:], 16)) > 0x10FFFF:
                    raise self.error(token, f"{piece} is not a character")
                found.append((chr(point), True))
            elif len(piece) == 2 and piece[1].isalnum() and piece[1] not in _CONTROLS:
                found += self.unknown_escape(token, piece)
            else:
                found.append((_CONTROLS.get(piece[1:], piece[-1]), len(piece) > 1))
        return found

    def unknown_escape(self, token: Token, escape: str) -> list[tuple[str, bool]]:
        raise self.error(token, f"{escape} is not an escape; write \\\\ for a backslash")
