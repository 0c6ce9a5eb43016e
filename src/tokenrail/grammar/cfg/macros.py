"""The macros of xgrammar's EBNF."""

import re
from dataclasses import dataclass
from typing import Any

from tokenrail.errors import ConstraintError
from tokenrail.grammar.cfg import dispatch, expressions
from tokenrail.grammar.cfg.context import Context
from tokenrail.grammar.cfg.expressions import Expression
from tokenrail.grammar.regex import python, terms


@dataclass(frozen=True)
class RuleName:
    """A macro's argument that names a rule, as against a string."""

    text: str


Value = str | int | bool | RuleName | tuple["Value", ...]
_DISPATCH = {"loop_after_dispatch": bool, "excludes": tuple}
# The type of each macro's arguments, and of those that it takes by name.
_SIGNATURES: dict[str, tuple[type, dict[str, type]]] = {
    "Regex": (str, {"json_string": bool, "flags": str}),
    "Substring": (str, {}),
    "TagDispatch": (tuple, _DISPATCH),
    "TokenTagDispatch": (tuple, _DISPATCH),
    "Token": (int, {}),
    "ExcludeToken": (int, {}),
}
NAMES = tuple(_SIGNATURES)
_FLAGS = {"i": re.IGNORECASE, "s": re.DOTALL, "u": 0}
_UNESCAPED = python.parse(r'[^"\\\x00-\x1f]*')


def expand(name: str, values: list[Any], named: dict[str, Any], context: Context) -> Expression:
    kind, options = _SIGNATURES[name]
    for key, value in named.items():
        _require(type(value) is options.get(key), name, f"such a {key}")
    _require(all(type(value) is kind for value in values), name, "such arguments")
    match name:
        case "Regex":
            return _regex(values, named)
        case "Substring":
            return expressions.substring(values)
        case "Token":
            return context.one_of(values)
        case "ExcludeToken":
            return context.other_than(values)
    kind, excludes = str if name == "TagDispatch" else int, named.get("excludes", ())
    _require(all(list(map(type, pair)) == [kind, RuleName] for pair in values), name, "such a pair")
    pairs = [(trigger, rule.text) for trigger, rule in values]
    triggers = [*excludes, *dict(pairs)]
    _require(all(type(each) is kind and each != "" for each in triggers), name, "such a trigger")
    build = dispatch.on_text if kind is str else dispatch.on_tokens
    return build(pairs, excludes, named.get("loop_after_dispatch", True), context)


def _regex(values: list[str], named: dict[str, Any]) -> Expression:
    flags = named.get("flags", "s")
    _require(len(values) == 1 and set(flags) <= _FLAGS.keys(), "Regex", "such arguments")
    term = python.parse(values[0], re.ASCII | sum(_FLAGS[flag] for flag in set(flags)))
    return terms.both(term, _UNESCAPED) if named.get("json_string") else term


def _require(holds: bool, name: str, what: str) -> None:
    if not holds:
        raise ConstraintError(f"{name} does not take {what}.")
