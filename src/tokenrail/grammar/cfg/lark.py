"""Lark's notation. There is no lexer: a text is accepted if any split into terminals parses."""

import functools
import re

from tokenrail.errors import ConstraintError
from tokenrail.grammar.cfg import expressions, rules
from tokenrail.grammar.cfg.expressions import Expression
from tokenrail.grammar.cfg.reader import QUANTIFIER, Reader, Token
from tokenrail.grammar.regex import charsets, python, terms
from tokenrail.grammar.regex.terms import Term

_DECIMAL = r"(?:\d+\.\d*|\.\d+)"
_EXPONENT = r"[eE][-+]?\d+"
_FLOAT = rf"(?:\d+{_EXPONENT}|{_DECIMAL}(?:{_EXPONENT})?)"
_COMMON = {
    "DIGIT": r"\d",
    "HEXDIGIT": "[0-9a-fA-F]",
    "INT": r"\d+",
    "SIGNED_INT": r"[-+]?\d+",
    "DECIMAL": _DECIMAL,
    "FLOAT": _FLOAT,
    "SIGNED_FLOAT": f"[-+]?{_FLOAT}",
    "NUMBER": rf"{_FLOAT}|\d+",
    "SIGNED_NUMBER": rf"[-+]?(?:{_FLOAT}|\d+)",
    "ESCAPED_STRING": r'"(?:[^"\\\n]|\\.)*"',
    "LCASE_LETTER": "[a-z]",
    "UCASE_LETTER": "[A-Z]",
    "LETTER": "[a-zA-Z]",
    "WORD": "[a-zA-Z]+",
    "CNAME": "[a-zA-Z_][0-9a-zA-Z_]*",
    "WS_INLINE": "[ \t]+",
    "WS": "[ \t\f\r\n]+",
    "CR": "\r",
    "LF": "\n",
    "NEWLINE": "(?:\r?\n)+",
    "SH_COMMENT": "#.*",
    "CPP_COMMENT": "//.*",
    "SQL_COMMENT": "--.*",
    "C_COMMENT": r"/\*(?:[^*]|\*+[^*/])*\*+/",
}
_FLAGS = {"i": re.I, "m": re.M, "s": re.S, "x": re.X, "u": re.U, "l": 0}
_LAZY = re.compile(r"(?:\\.|\[\^?\]?(?:\\.|[^\]])*+\]|\(\?|(?![*+?}]\?).)*+[*+?}]\?", re.DOTALL)
# No rule can have this name.
_IGNORED = "%ignore"


class _Lark(Reader):
    pattern = re.compile(
        r"(?P<blank>\s+|(?://|#)[^\n]*|\\\n)"
        r"|(?P<head>(?:(?<!\S)[?!]{1,2})?\w++(?:\.-?\d+)?[ \t]*+:)|(?P<directive>%\w+)"
        r"|(?P<template>\w++\{\s*[^\s\d,}][^}]*\})|(?P<name>\w++(?:\.\w+)*)"
        r'|(?P<literal>"(?:[^"\\\n]|\\.)*+"(?:i(?!\w))?)|(?P<regex>/(?:[^/\\]|\\.)++/[imslux]*)'
        rf"|(?P<quantifier>{QUANTIFIER}|~\s*\d+(?:\s*\.\.\s*\d+)?)"
        r"|(?P<close>[)\]])|(?P<mark>[(\[|,]|->|\.\.)",
        re.DOTALL,
    )
    brackets = {"(": ")", "[": "]"}  # noqa: RUF012

    def __init__(self, source: str) -> None:
        super().__init__(source)
        self.ignored: list[Expression] = []
        self._is_in_terminal = False

    def statement(self) -> None:
        if self.upcoming.kind == "template":
            self.atom(self.upcoming)
        if self.upcoming.kind != "directive":
            head = self.take(
                "head", "a Lark rule such as start: ..., or a GBNF one such as root ::= ..."
            )
            name = re.split(r"[.\s:]", head.text.lstrip("?!"))[0]
            self._is_in_terminal = name.isupper()
            self.define(head, name, self.options())
        elif (directive := self.take()).text == "%ignore":
            self._is_in_terminal = True
            self.ignored.append(self.options())
        elif directive.text == "%import":
            self._import()
        else:
            raise self.error(directive, f"{directive.text} is not supported")

    def _import(self) -> None:
        token = self.take("name", "a terminal such as common.INT")
        module, _, name = token.text.partition(".")
        names = {self.take("name", "a name").text if self.take_if("->") else name: name}
        if not name and self.take_if("("):
            names = {}
            while not self.take_if(")"):
                name = self.take("name", "a terminal").text
                names[name] = name
                self.take_if(",")
        for alias, name in names.items():
            if module != "common" or name not in _COMMON:
                raise self.error(
                    token, f"only these of common can be imported: {', '.join(_COMMON)}"
                )
            self.define(token, alias, python.parse(_COMMON[name]))

    def atom(self, token: Token) -> Expression:
        if token.text == "->":
            self.take("name", "an alias")
            return terms.EMPTY
        if token.kind == "template":
            raise self.error(token, "templates are not supported; write the rule out")
        if token.kind not in ("name", "literal", "regex"):
            raise self.error(token, f"{token.text!r} is unexpected")
        atom = self.use(token) if token.kind == "name" else self._terminal(token)
        is_rule = token.kind == "name" and not token.text.isupper()
        return atom if is_rule or self._is_in_terminal else expressions.sequence(_IGNORED, atom)

    def _terminal(self, token: Token) -> Term:
        body, _, flags = token.text[1:].rpartition(token.text[0])
        if token.kind == "literal":
            text = self._text(token)
            if self.take_if(".."):
                last = self._text(self.take("literal", "the end of the range"))
                if len(text) != 1 or len(last) != 1 or last < text:
                    raise self.error(token, "a range goes from one character up to another")
                return terms.chars(charsets.of([(ord(text), ord(last))]))
            body = re.escape(text)
        try:
            term = python.parse(body, functools.reduce(int.__or__, (_FLAGS[f] for f in flags), 0))
        except ConstraintError as error:
            raise self.error(token, str(error).rstrip(".")) from None
        if _LAZY.match(body):
            # A lazy terminal ends at its first match.
            return terms.both(term, terms.negate(terms.cat(term, terms.ANY, terms.EVERYTHING)))
        # The double complement keeps a lookahead from seeing past its own terminal.
        return term if term.is_basic else terms.negate(terms.negate(term))

    def _text(self, token: Token) -> str:
        return "".join(c for c, _ in self.characters(token, token.text[1 : token.text.rindex('"')]))

    def unknown_escape(self, token: Token, escape: str) -> list[tuple[str, bool]]:
        return [(character, False) for character in escape]


def parse(source: str) -> rules.Rule:
    reader = _Lark(source)
    while reader.upcoming.kind != "end":
        reader.statement()
    reader.require_defined("start")
    ignored = expressions.repetition(expressions.options(*reader.ignored))
    return rules.build(
        expressions.sequence("start", _IGNORED), reader.definitions | {_IGNORED: ignored}
    )
