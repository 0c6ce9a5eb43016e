"""GBNF, the notation of llama.cpp. A rule runs on until the next one begins."""

import re

from tokenrail.grammar.cfg import rules
from tokenrail.grammar.cfg.expressions import Expression
from tokenrail.grammar.cfg.reader import QUANTIFIER, Reader, Token
from tokenrail.grammar.regex import charsets, terms

_FIRST_RULE = re.compile(r"(?:\s|#[^\n]*+)*+[\w-]+\s*::=")


def is_gbnf(source: str) -> bool:
    return _FIRST_RULE.match(source) is not None


class _Gbnf(Reader):
    pattern = re.compile(
        r"(?P<blank>\s+|#[^\n]*)|(?P<head>[\w-]++\s*+::=)|(?P<name>[\w-]+)"
        r'|(?P<literal>"(?:[^"\\]|\\.)*+")|(?P<charset>\[(?:[^\]\\]|\\.)*+\])'
        rf"|(?P<quantifier>{QUANTIFIER})|(?P<close>\))|(?P<token>!?<[^>\n]*>)|(?P<mark>[(|.])",
        re.DOTALL,
    )

    def atom(self, token: Token) -> Expression:
        match token.kind:
            case "name":
                return self.use(token)
            case "literal":
                return terms.literal(
                    "".join(c for c, _ in self.characters(token, token.text[1:-1]))
                )
            case "charset":
                return terms.chars(self._charset(token))
            case "token":
                raise self.error(token, "token references are not supported; quote the text")
        return terms.ANY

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


def parse(source: str) -> rules.Rule:
    reader = _Gbnf(source)
    while reader.upcoming.kind != "end":
        head = reader.take("head", "a rule such as name ::= ...")
        reader.define(head, head.text.removesuffix("::=").strip(), reader.options())
    reader.require_defined("root")
    return rules.build("root", reader.definitions)
