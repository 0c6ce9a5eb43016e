"""A constraint written out for a grammar back end: as GBNF, as Lark, or as one regex."""

from typing import TYPE_CHECKING

from tokenrail.errors import ConstraintError
from tokenrail.grammar import limits
from tokenrail.grammar.backends import plain
from tokenrail.grammar.backends.lowering import Lowering
from tokenrail.grammar.cfg.expressions import Expression, Options, Repetition, Sequence
from tokenrail.grammar.machine import Symbol
from tokenrail.grammar.regex.terms import EMPTY, Kind, Term

if TYPE_CHECKING:
    from tokenrail.grammar.regex.charsets import Charset


class _Regex:
    """The syntax of Rust's regex crate. Each rule is written in place."""

    empty, joiner, group = "", "", "(?:{})"

    def __init__(self, definitions: dict[str, Expression]) -> None:
        self._definitions = definitions
        self._written: dict[Term | str, str | None] = {}

    def write(self, expression: Expression) -> str:
        if isinstance(expression, Sequence):
            text = self.joiner.join(map(self.write, expression.parts))
        elif isinstance(expression, Options):
            text = self.group.format("|".join(map(self.write, expression.parts)))
        elif isinstance(expression, Repetition):
            low, high = expression.low, expression.high
            counts = {(0, None): "*", (1, None): "+", (0, 1): "?"}.get((low, high))
            text = self.group.format(self.write(expression.body))
            text += counts or f"{{{low},{'' if high is None else high}}}"
        else:
            assert isinstance(expression, Term | str)
            text = self._leaf(expression)
        limits.require(len(text), "characters for another back end", limits.EXPORT_CHARACTERS)
        return text

    def _leaf(self, leaf: Term | str) -> str:
        if leaf not in self._written:
            self._written[leaf] = None
            self._written[leaf] = self._name(leaf) if isinstance(leaf, str) else self._term(leaf)
        text = self._written[leaf]
        if text is None:
            raise ConstraintError("it is recursive, so no regex describes it")
        return text

    def _name(self, name: str) -> str:
        return self.write(self._definitions[name])

    def _term(self, term: Term) -> str:
        if term is EMPTY:
            return self.empty
        if term.kind is Kind.CHARS:
            return self._charset(term.args[0])
        if term.kind is Kind.REPEAT:
            return self.write(Repetition(*term.args))
        return self.write(
            Options(term.args) if term.kind is Kind.ALT else Sequence(tuple(plain.chain(term)))
        )

    def _charset(self, charset: "Charset") -> str:
        ranges = ["-".join(map(self._character, dict.fromkeys(span))) for span in charset]
        return f"[{''.join(ranges)}]"

    def _character(self, point: int) -> str:
        return chr(point) if point < 128 and chr(point).isalnum() else f"\\U{point:08x}"


class _Gbnf(_Regex):
    empty, joiner, group = '""', " ", "({})"

    def _name(self, name: str) -> str:
        return name

    def _charset(self, charset: "Charset") -> str:
        if len(charset) == 1 and charset[0][0] == charset[0][1] != 0:
            return f'"{self._character(charset[0][0])}"'
        return super()._charset(charset)


class _Lark(_Gbnf):
    """Each character is a terminal, so that a greedy lexer has nothing to decide."""

    def _charset(self, charset: "Charset") -> str:
        return f"/{_Regex._charset(self, charset)}/"


class _LarkWithLexemes(_Lark):
    def _term(self, term: Term) -> str:
        return self.empty if term is EMPTY else f"/{_Regex({}).write(term)}/"


class ExportedGrammar:
    """Each notation may allow more than the constraint, as tokenrail checks every token itself."""

    def __init__(self, symbol: Symbol) -> None:
        self._symbol = symbol
        self.is_loose = False

    def _lower(self, is_flat: bool = False) -> Lowering:
        lowering = Lowering(self._symbol, is_flat)
        self.is_loose |= lowering.is_loose
        return lowering

    def gbnf(self) -> str:
        definitions = self._lower().definitions
        writer = _Gbnf(definitions)
        lines = [f"{name} ::= {writer.write(body)}" for name, body in definitions.items()]
        return "\n".join(["root ::= r0", *lines])

    def lark(self) -> str:
        lowering = self._lower()
        definitions = lowering.definitions
        by_character, by_lexeme = _Lark(definitions), _LarkWithLexemes(definitions)
        lines = ["start: r0"]
        for name, body in definitions.items():
            is_one_term = len(definitions) == 1 and _is_one_term(body)
            writer = by_character if name in lowering.undelimited and not is_one_term else by_lexeme
            lines.append(f"{name}: {writer.write(body)}")
        return "\n".join(lines)

    def regex(self) -> str:
        """Raises ConstraintError if the constraint is recursive."""
        return _Regex(self._lower(is_flat=True).definitions).write("r0")

    def regex_size(self) -> int:
        """How many characters the regex has once each count is written out."""
        definitions = self._lower(is_flat=True).definitions
        sizes: dict[Expression, int] = {}

        def size(part: Expression) -> int:
            if isinstance(part, Sequence | Options):
                return sum(map(size, part.parts))
            if isinstance(part, Repetition):
                return size(part.body) * max(part.high or part.low, 1)
            if part not in sizes:
                sizes[part] = 1
                if isinstance(part, str):
                    sizes[part] = size(definitions[part])
                elif isinstance(part, Term) and part.kind is Kind.REPEAT:
                    sizes[part] = size(Repetition(*part.args))
                elif isinstance(part, Term) and part.kind is not Kind.CHARS:
                    sizes[part] = size(
                        Options(tuple(plain.chain(part) if part.kind is Kind.CAT else part.args))
                    )
            return sizes[part]

        return size("r0")


def _is_one_term(body: Expression) -> bool:
    if isinstance(body, Sequence | Options):
        return len(body.parts) == 1 and _is_one_term(body.parts[0])
    return isinstance(body, Term)
