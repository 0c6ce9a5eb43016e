"""A constraint written out for a grammar back end: as GBNF, as Lark, or as one regex."""

import functools
import sys
from collections.abc import Callable, Iterable
from typing import ParamSpec

from tokenrail.errors import ConstraintError
from tokenrail.grammar import limits
from tokenrail.grammar.backends.lowering import Lowering
from tokenrail.grammar.cfg import expressions
from tokenrail.grammar.cfg.expressions import Alternation, Concatenation, Expression, Repetition
from tokenrail.grammar.core.machine import Symbol
from tokenrail.grammar.regex import derivatives, terms
from tokenrail.grammar.regex.charsets import Charset
from tokenrail.grammar.regex.terms import EMPTY, Kind, Term
from tokenrail.pacing import checkpoint

# xgrammar takes minutes over a count of thousands, so those are left to tokenrail's own check.
_LARGEST_GBNF_COUNT = 128
_Arguments = ParamSpec("_Arguments")


def _require_short(size: int) -> None:
    limits.require(size, "characters for another back end", limits.EXPORT_CHARACTERS)


def _limited(write: Callable[_Arguments, str]) -> Callable[_Arguments, str]:
    """`write`, within the limits on an export's work and length."""

    @functools.wraps(write)
    def limited(*arguments: _Arguments.args, **options: _Arguments.kwargs) -> str:
        what = "to write it for another back end"
        text = limits.within_work(what, limits.COMPILE_WORK, write, *arguments, **options)
        _require_short(len(text))
        return text

    return limited


class _Regex:
    """Writes expressions in the syntax of Rust's regex crate."""

    empty, joiner, group = "", "", "(?:{})"

    def __init__(self, largest_count: int = sys.maxsize) -> None:
        self._largest_count = largest_count
        self.is_loose = False
        self._written: dict[Term, str] = {}

    def write(self, expression: Expression) -> str:
        if isinstance(expression, Concatenation):
            text = self._joined(self.joiner, expression.parts)
        elif isinstance(expression, Alternation):
            text = self.group.format(self._joined("|", expression.parts))
        elif isinstance(expression, Repetition):
            low, high = self._counts(expression.low, expression.high)
            counts = {(0, None): "*", (1, None): "+", (0, 1): "?"}.get((low, high))
            text = self.group.format(self.write(expression.body))
            text += counts or f"{{{low},{'' if high is None else high}}}"
        else:
            assert isinstance(expression, Term | str)
            text = self._leaf(expression)
        _require_short(len(text))
        return text

    def _joined(self, joiner: str, parts: Iterable[Expression]) -> str:
        texts, size = [], 0
        for part in parts:
            texts.append(self.write(part))
            _require_short(size := size + len(texts[-1]))
        checkpoint(len(texts) // 4 + size // 1024)
        return joiner.join(texts)

    def _counts(self, low: int, high: int | None) -> tuple[int, int | None]:
        if (high or low) <= self._largest_count:
            return low, high
        self.is_loose = True
        return min(low, 1), None

    def _leaf(self, leaf: Term | str) -> str:
        if isinstance(leaf, str):
            return leaf
        if leaf not in self._written:
            self._written[leaf] = self._term(leaf)
        return self._written[leaf]

    def _term(self, term: Term) -> str:
        if term is EMPTY:
            return self.empty
        if term.kind is Kind.CHARS:
            return self._charset(term.args[0])
        if term.kind is Kind.REPEAT:
            return self.write(Repetition(*term.args))
        return self.write(
            Alternation(term.args)
            if term.kind is Kind.ALT
            else Concatenation(tuple(terms.chain(term)))
        )

    def _charset(self, charset: Charset) -> str:
        checkpoint(len(charset) // 4)
        ranges = ["-".join(map(self._character, dict.fromkeys(span))) for span in charset]
        return f"[{''.join(ranges)}]"

    def _character(self, point: int) -> str:
        return chr(point) if point < 128 and chr(point).isalnum() else f"\\U{point:08x}"


class _Gbnf(_Regex):
    """Writes expressions in GBNF."""

    empty, joiner, group = '""', " ", "({})"

    def _charset(self, charset: Charset) -> str:
        if len(charset) == 1 and charset[0][0] == charset[0][1] != 0:
            return f'"{self._character(charset[0][0])}"'
        return super()._charset(charset)


class _GbnfWithLoops(_Gbnf):
    """Writes GBNF in which a loop is a recursive rule.

    xgrammar's masks are a thousand times quicker for `r ::= a r

    b r

    c` than for `(a

    b)* c`.
    """

    def __init__(self) -> None:
        super().__init__(_LARGEST_GBNF_COUNT)
        self.loops: list[str] = []

    def _term(self, term: Term) -> str:
        parts = terms.chain(term)
        for index, part in enumerate(parts[:-1]):
            if part.kind is Kind.REPEAT and part.args[0].kind is Kind.ALT:
                body, (low, high) = part.args[0], self._counts(*part.args[1:])
                if high is None:
                    ending = self.write(terms.cat(*parts[index + 1 :]))
                    rounds = list(map(self.write, body.args))
                    name = f"loop{len(self.loops)}"
                    self.loops.append(
                        f"{name} ::= {''.join(f'{r} {name} | ' for r in rounds)}{ending}"
                    )
                    start = terms.cat(*parts[:index], terms.repeat(body, low, low))
                    return f"{self.write(start)} {name}"
        return super()._term(term)


class _Lark(_Gbnf):
    """Writes Lark with a terminal for each character, so a greedy lexer has nothing to decide."""

    def _charset(self, charset: Charset) -> str:
        return f"/{_Regex._charset(self, charset)}/"


class _LarkWithLexemes(_Lark):
    """Writes Lark with a terminal for each term."""

    def _term(self, term: Term) -> str:
        return self.empty if term is EMPTY else f"/{_Regex().write(term)}/"


class ExportedGrammar:
    """A constraint in the notations that other grammar back ends read.

    Each may allow more than the constraint does, as tokenrail checks every token itself.
    """

    def __init__(self, symbol: Symbol) -> None:
        self._symbol = symbol
        self.is_loose = False

    def _lower(self, is_flat: bool = False) -> Lowering:
        with limits.charged():
            lowering = Lowering(self._symbol, is_flat)
        self.is_loose |= lowering.is_loose
        return lowering

    @_limited
    def gbnf(self) -> str:
        definitions = self._lower().definitions
        writer = _GbnfWithLoops()
        lines = [f"{name} ::= {writer.write(body)}" for name, body in definitions.items()]
        self.is_loose |= writer.is_loose
        return "\n".join(["root ::= r0", *lines, *writer.loops])

    @_limited
    def lark(self) -> str:
        lowering = self._lower()
        definitions = lowering.definitions
        by_character, by_lexeme = _Lark(), _LarkWithLexemes()
        lines = ["start: r0"]
        for name, body in definitions.items():
            is_one_term = len(definitions) == 1 and _is_one_term(body)
            writer = by_character if name in lowering.undelimited and not is_one_term else by_lexeme
            lines.append(f"{name}: {writer.write(body)}")
        return "\n".join(lines)

    @_limited
    def regex(self, most_states: int = sys.maxsize) -> str:
        """The constraint as one regex.

        Raises ConstraintError if the constraint is recursive, or its automaton is too large.
        """
        term = expressions.inline_regular_rules(self._lower(is_flat=True).definitions).get("r0")
        if term is None:
            raise ConstraintError("it is recursive, so no regex describes it")
        states, seen = [term], {term}
        for state in states:
            limits.require(len(states), "states of a regex for this back end", most_states)
            checkpoint()
            fresh = {target for _, target in derivatives.edges(state)} - seen
            states += fresh
            seen |= fresh
        return _Regex().write(term)


def _is_one_term(body: Expression) -> bool:
    if isinstance(body, Concatenation | Alternation):
        return len(body.parts) == 1 and _is_one_term(body.parts[0])
    return isinstance(body, Term)
