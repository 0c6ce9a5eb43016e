"""GBNF, the notation of llama.cpp, and what xgrammar adds. A rule runs on until the next one."""

import re

from tokenrail.errors import ConstraintError
from tokenrail.grammar import limits
from tokenrail.grammar.cfg import expressions, macros, rules
from tokenrail.grammar.cfg.context import Context
from tokenrail.grammar.cfg.expressions import Expression
from tokenrail.grammar.cfg.reader import ATTRIBUTES, QUANTIFIER, Reader, Token
from tokenrail.grammar.regex import charsets, terms
from tokenrail.grammar.regex.terms import Term

_NAME = r"[\w-]++(?:\.\w[\w-]*+)*+"
_HEAD = rf"({_NAME})({ATTRIBUTES})?\s*+::="
_FIRST_RULE = re.compile(rf"(?:\s|#[^\n]*+)*+{_HEAD}")
_CONTROLS = {"a": "\a", "b": "\b", "e": "\x1b", "v": "\v"}


def is_gbnf(source: str) -> bool:
    return _FIRST_RULE.match(source) is not None


class _Gbnf(Reader):
    """Reads a grammar in GBNF."""

    pattern = re.compile(
        rf"(?P<blank>\s+|#[^\n]*)|(?P<head>{_HEAD})|(?P<macro>(?:{'|'.join(macros.NAMES)})\()"
        rf"|(?P<name>{_NAME})"
        r'|(?P<literal>"(?:[^"\\]|\\.)*+")|(?P<charset>\[(?:[^\]\\]|\\.)*+\])'
        rf"|(?P<quantifier>{QUANTIFIER})|(?P<close>\))|(?P<token>!?<[^>\n]*>)|(?P<mark>\(=|[(|.,=])",
        re.DOTALL,
    )

    def __init__(self, source: str, context: Context) -> None:
        super().__init__(source)
        self._context = context
        self._uses: dict[str, Token] = {}
        self._heads = {re.split(r"[\s\[:]", t.text)[0] for t in self._tokens if t.kind == "head"}

    def rule(self) -> rules.Rule:
        definitions: dict[str, Expression] = {}
        attributed = []
        while self.upcoming.kind != "end":
            head = self.take("head", "a rule such as name ::= ...")
            name, attributes = re.findall(_HEAD, head.text)[0]
            if name in definitions:
                raise self.error(head, f"{name!r} is defined twice; join the two with |")
            definitions[name] = self._options(0)
            attributed += [(name, head, attributes)] if attributes else []
        for name, token in self._uses.items():
            if name not in definitions:
                raise self.error(token, f"{name!r} is not defined")
        if "root" not in definitions:
            raise self.error(Token("", "", 0), "the start rule 'root' is not defined")
        for name, head, attributes in attributed:
            definitions[name] = self._attributed(name, head, attributes, definitions)
        return rules.build("root", definitions)

    def _attributed(
        self, name: str, head: Token, attributes: str, definitions: dict[str, Expression]
    ) -> Expression:
        def body() -> Term:
            if (term := expressions.inline_regular_rules(dict(definitions)).get(name)) is None:
                raise self.error(head, "a rule with these options cannot be recursive")
            return term

        def terminal(_: str) -> Term:
            raise self.error(head, "suffix and stop are options of Lark's rules alone")

        return self.with_attributes(head, attributes, body, terminal) or definitions[name]

    def _options(self, depth: int) -> Expression:
        limits.require(depth, "nesting", limits.NESTING)
        options: list[list[Expression]] = [[]]
        while self.upcoming.kind not in ("end", "head", "close"):
            token = self.take()
            if token.text == "|":
                options.append([])
            elif token.kind == "quantifier":
                if not options[-1]:
                    raise self.error(token, "there is nothing to repeat")
                options[-1][-1] = expressions.repetition(options[-1][-1], *self.counts(token))
            else:
                options[-1].append(self._atom(token, depth))
        return expressions.options(*[expressions.sequence(*parts) for parts in options])

    def _group(self, opener: Token, depth: int) -> Expression:
        inner = self._options(depth + 1)
        if not self.take_if(")"):
            raise self.error(opener, "'(' is not closed")
        return inner

    def _atom(self, token: Token, depth: int) -> Expression:
        match token.kind, token.text:
            case "name", _:
                return self._use(token)
            case "literal", _:
                return terms.literal(self.text_of(token))
            case "charset", _:
                return terms.chars(self._charset(token))
            case "token", _:
                return self.tokens_named(token, self._context)
            case "macro", text if text[:-1] in self._heads:
                return expressions.sequence(text[:-1], self._group(token, depth))
            case "macro", text:
                return self._macro(token, depth)
            case _, "(":
                return self._group(token, depth)
            case _, "(=":
                # It only tells xgrammar what follows the rule anyway.
                self._group(token, depth)
                return terms.EMPTY
            case _, ".":
                return terms.ANY
        raise self.error(token, f"{token.text!r} is unexpected")

    def _use(self, token: Token) -> str:
        self._uses.setdefault(token.text, token)
        return token.text

    def _macro(self, token: Token, depth: int) -> Expression:
        values, named = self._arguments(depth)
        try:
            return macros.expand(token.text[:-1], values, named, self._context)
        except ConstraintError as error:
            raise self.error(token, str(error).rstrip(".")) from None

    def _arguments(self, depth: int) -> tuple[list[macros.Value], dict[str, macros.Value]]:
        """Read a macro's arguments, up to the closing bracket."""
        limits.require(depth, "nesting", limits.NESTING)
        values, named = [], {}
        while not self.take_if(")"):
            token = self.take()
            if token.kind == "name" and self.take_if("="):
                named[token.text] = self._value(self.take(), depth)
            else:
                values.append(self._value(token, depth))
            self.take_if(",")
        return values, named

    def _value(self, token: Token, depth: int) -> macros.Value:
        if token.text == "(":
            return tuple(self._arguments(depth + 1)[0])
        if token.kind == "literal":
            return self.text_of(token)
        if token.kind != "name":
            raise self.error(token, f"{token.text!r} is unexpected")
        if token.text in ("true", "false"):
            return token.text == "true"
        is_number = re.fullmatch("[0-9]{1,10}", token.text)
        return int(token.text) if is_number else macros.RuleName(self._use(token))

    def unknown_escape(self, token: Token, escape: str) -> list[tuple[str, bool]]:
        if escape[1] in _CONTROLS:
            return [(_CONTROLS[escape[1]], True)]
        return super().unknown_escape(token, escape)

    def _charset(self, token: Token) -> charsets.Charset:
        members = self.characters(token, token.text[1:-1].removeprefix("^"))[::-1]
        ranges = []
        while members:
            low = high = ord(members.pop()[0])
            if len(members) > 1 and members[-1] == ("-", False):
                members.pop()
                if (high := ord(members.pop()[0])) < low:
                    raise self.error(token, f"the range {chr(low)!r}-{chr(high)!r} is backwards")
            ranges.append((low, high))
        charset = charsets.of(ranges)
        return charsets.complement(charset) if token.text[1] == "^" else charset


def parse(source: str, context: Context) -> rules.Rule:
    return _Gbnf(source, context).rule()
