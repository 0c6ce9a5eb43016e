"""What the GBNF and Lark parsers share: tokens, escapes, counts, and errors with a place."""

import re
from collections.abc import Callable
from typing import NamedTuple

from tokenrail.errors import ConstraintError
from tokenrail.grammar import limits
from tokenrail.grammar.cfg.context import Context, Reference
from tokenrail.grammar.cfg.expressions import Expression
from tokenrail.grammar.regex import terms
from tokenrail.grammar.regex.terms import ANY, EVERYTHING, Term
from tokenrail.pacing import checkpoint

_COUNTS = {"*": (0, None), "+": (1, None), "?": (0, 1)}
QUANTIFIER = r"(?:[*+?]|\{\s*+\d*+\s*+(?:,\s*+(?:\d*+|-1)\s*+)?\})"
_VALUE = r'"(?:[^"\\\n]|\\.)*+"i?|/(?:[^/\\\n]|\\.)++/[imslux]*|[-\w.]++'
# The options of a rule, such as [lazy, capture="name"].
ATTRIBUTES = rf"\[(?:\s*+\w++\s*+(?:=\s*+(?:{_VALUE})\s*+)?,?)++\]"
_ATTRIBUTE = re.compile(rf"(\w+)\s*(?:=\s*({_VALUE}))?")
_TOKEN_RANGE = re.compile(r"\s*([0-9]{1,9})\s*(?:-\s*([0-9]{1,9})\s*)?")
_ESCAPE = re.compile(r"\\(?:x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|.)|.", re.DOTALL)
_CONTROLS = {"n": "\n", "r": "\r", "t": "\t", "f": "\f", "0": "\0"}
_MOST_COUNT_DIGITS = 12


class Token(NamedTuple):
    kind: str
    text: str
    position: int


class Reader:
    """Reads the tokens of a grammar's text, and what GBNF and Lark have in common.

    A subclass gives the pattern of its tokens, with one named group for each kind.
    """

    pattern: re.Pattern[str]

    def __init__(self, source: str) -> None:
        limits.require(len(source), "characters of a grammar", limits.GRAMMAR_CHARACTERS)
        self.source = source
        position, found = 0, []
        while position < len(source):
            checkpoint()
            token = self.scan(position)
            found += [token] if token.kind != "blank" else []
            position += len(token.text)
        self._tokens = [Token("end", "", len(source)), *reversed(found)]

    def scan(self, position: int) -> Token:
        match = self.pattern.match(self.source, position)
        if match is None:
            problem = f"{self.source[position]!r} is unexpected or unclosed"
            raise self.error(Token("", "", position), problem)
        return Token(match.lastgroup or "", match[0], position)

    def error(self, token: Token, problem: str) -> ConstraintError:
        line = self.source.count("\n", 0, token.position) + 1
        column = token.position - self.source.rfind("\n", 0, token.position)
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

    def tokens_named(self, token: Token, context: Context) -> Expression:
        """The model's tokens that `<name>` or `<[1,5-9]>` stands for.

        With `!` before it or `^` before the ids, it stands for any other token.
        """
        is_negated, text = token.text.startswith("!"), token.text.removeprefix("!")
        references: list[Reference] = [text]
        if text.startswith("<[") and text.endswith("]>"):
            ids = text[2:-2]
            is_negated ^= ids.startswith(("^", "*"))
            spans = [_TOKEN_RANGE.fullmatch(part) for part in ids.removeprefix("^").split(",")]
            references = [range(int(s[1]), int(s[2] or s[1]) + 1) for s in spans if s]
            if ids != "*" and not (all(spans) and all(references)):
                raise self.error(token, "a token's id is a number, or a range such as 5-9")
        try:
            return context.other_than(references) if is_negated else context.one_of(references)
        except ConstraintError as error:
            raise self.error(token, str(error).rstrip(".")) from None

    def with_attributes(
        self, head: Token, written: str, body: Callable[[], Term], terminal: Callable[[str], Term]
    ) -> Term | None:
        """A rule's texts under its options, or None if those change nothing."""
        # Captures only name parts of the text.
        given = {key: value for key, value in _ATTRIBUTE.findall(written) if "capture" not in key}
        for key in given.keys() - {"lazy", "suffix", "stop", "max_chars"}:
            raise self.error(head, f"the option {key} is not supported; remove it")
        if not given:
            return None
        term = body()
        if "max_chars" in given:
            most = self.counts(Token("", f"{{{given['max_chars']}}}", head.position))[0]
            term = terms.both(term, terms.repeat(ANY, 0, most))
        if given.get("stop", '""') != '""':
            # The stop itself is no part of the output.
            term = terms.both(term, terms.negate(terms.containing(terminal(given["stop"]))))
        if "suffix" in given:
            term = terms.pair(term, terminal(given["suffix"]))
        if given.keys() & {"lazy", "suffix"}:
            term = terms.both(term, terms.negate(terms.cat(term, ANY, EVERYTHING)))
        return term

    def counts(self, token: Token) -> tuple[int, int | None]:
        if token.text in _COUNTS:
            return _COUNTS[token.text]
        numerals = re.split(r",|\.\.", re.sub(r"[\s{}~]|(?<=[,\s])-1(?=\s*\})", "", token.text))
        if not all(re.fullmatch("[0-9]*", numeral) for numeral in numerals):
            raise self.error(token, "a count must be a number")
        if max(map(len, numerals)) > _MOST_COUNT_DIGITS:
            raise limits.exceeded("repetition", limits.REPETITION)
        low, high = int(numerals[0] or 0), int(numerals[-1]) if numerals[-1] else None
        if numerals == [""] or (high is not None and high < low):
            raise self.error(token, "a count needs a minimum that is at most its maximum")
        limits.require(high or low, "repetition", limits.REPETITION)
        return low, high

    def text_of(self, literal: Token) -> str:
        body = literal.text[1 : literal.text.rindex('"')]
        text = "".join(character for character, _ in self.characters(literal, body))
        # JSON writes some characters as two halves.
        return text.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")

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
