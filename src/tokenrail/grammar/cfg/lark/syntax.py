"""Lark's text as a tree. A rule runs on until the next one begins."""

import json
import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tokenrail.grammar import limits
from tokenrail.grammar.cfg.lark.common import MODULES
from tokenrail.grammar.cfg.reader import ATTRIBUTES, QUANTIFIER, Reader, Token

_NAME = r"\w++(?:-\w+)*+"
_PRIORITY = r"(?:\.-?\d+)?"
_HEAD = re.compile(
    rf"[?!]{{0,2}}(?P<name>{_NAME})(?:\{{(?P<parameters>[\w\s,]+)\}})?{_PRIORITY}"
    rf"(?P<attributes>{ATTRIBUTES})?{_PRIORITY}[ \t]*+:(?!:)"
)
_WITH_JSON = re.compile(r"(%(?:json|regex|llguidance|grammar_options))\s*(?=\{|true|false)")
_REFUSED = {
    "::": "parametric rules are not supported; write each case as a rule",
    "%if": "parametric rules are not supported; write each case as a rule",
    "@": "a grammar cannot refer to another; put it here with %lark { ... } or %json { ... }",
    "%declare": "a declared terminal has no text, so it cannot be written; define it",
}


class Node(NamedTuple):
    """A node of the syntax tree.

    `kind` is sequence, options, and, not, repeat, template, or the kind of an atom's token.
    """

    kind: str
    token: Token
    parts: tuple["Node", ...] = ()
    value: Any = None


class Definition(NamedTuple):
    """A rule, a template or a terminal, as it is written."""

    token: Token
    body: Node
    parameters: tuple[str, ...] = ()
    attributes: str = ""


@dataclass
class Tree:
    """A whole Lark grammar, as it is written."""

    definitions: dict[str, Definition] = field(default_factory=dict)
    ignored: list[Node] = field(default_factory=list)
    # None unless the grammar says that it is llguidance's.
    options: dict[str, Any] | None = None


class Syntax(Reader):
    """Reads a Lark grammar into a syntax tree."""

    pattern = re.compile(
        r"(?P<blank>\s+|(?://|#)[^\n]*|\\ *\r?\n)"
        rf"|(?P<head>(?:(?<![^\s{{])[?!]{{1,2}})?{_NAME}(?:\{{[\w\s,]+\}})?{_PRIORITY}"
        rf"(?:{ATTRIBUTES})?{_PRIORITY}[ \t]*+:(?!:))"
        r"|(?P<nested>%lark\s*\{)|(?P<refused>::|@|%if\b|%declare\b)|(?P<directive>%\w+)"
        rf"|(?P<name>{_NAME}(?:\.\w+)*)"
        r'|(?P<literal>"(?:[^"\\\n]|\\.)*+"(?:i(?!\w))?)|(?P<regex>/(?:[^/\\]|\\.)++/[imslux]*)'
        rf"|(?P<quantifier>(?!\{{\s*\}}){QUANTIFIER}|~\s*\d+(?:\s*\.\.\s*\d+)?)"
        r"|(?P<token><\[[^\]<]*\]>|<[^<>\s]+>)|(?P<close>[)\]},])|(?P<mark>[(\[{|&~]|->|\.\.?)",
        re.DOTALL,
    )

    def scan(self, position: int) -> Token:
        if match := _WITH_JSON.match(self.source, position):
            try:
                end = json.JSONDecoder().raw_decode(self.source, match.end())[1]
            except (ValueError, RecursionError) as error:
                problem = f"{match[1]} must be followed by JSON ({error})"
                raise self.error(Token("", "", position), problem) from None
            kind = "directive" if match[1] in ("%llguidance", "%grammar_options") else match[1][1:]
            return Token(
                kind if kind != "regex" else "structured", self.source[position:end], position
            )
        token = super().scan(position)
        if token.kind == "refused":
            raise self.error(token, _REFUSED[token.text])
        return token

    def unknown_escape(self, token: Token, escape: str) -> list[tuple[str, bool]]:
        return [(character, False) for character in escape]

    def tree(self, depth: int = 0) -> Tree:
        tree = Tree()
        while self.upcoming.kind != "end" and not (depth and self.upcoming.text == "}"):
            if self.upcoming.kind == "directive":
                self._directive(self.take(), tree, depth)
            else:
                self._add(tree, *self._definition(depth))
        return tree

    def alone(self) -> Node:
        """Read the whole source as the body of one rule."""
        return self._options(0)

    def _add(self, tree: Tree, name: str, definition: Definition) -> None:
        known = tree.definitions.setdefault(name, definition)
        # An import may be repeated.
        if known is not definition and not (
            known.body.value and known.body[2:] == definition.body[2:]
        ):
            raise self.error(definition.token, f"{name!r} is defined twice; join the two with |")

    def _definition(self, depth: int) -> tuple[str, Definition]:
        head = self.take(
            "head", "a Lark rule such as start: ..., or a GBNF one such as root ::= ..."
        )
        parts = _HEAD.fullmatch(head.text)
        assert parts
        parameters = tuple(re.findall(r"\w+", parts["parameters"] or ""))
        return parts["name"], Definition(
            head, self._options(depth), parameters, parts["attributes"] or ""
        )

    def _directive(self, token: Token, tree: Tree, depth: int) -> None:
        if token.text == "%ignore":
            tree.ignored.append(self._options(depth))
        elif token.text == "%import":
            self._import(tree)
        elif token.text in ("%override", "%extend"):
            name, definition = self._definition(depth)
            if (known := tree.definitions.get(name)) is None:
                raise self.error(definition.token, f"{name!r} is not defined")
            both = known._replace(
                body=Node("options", definition.token, (definition.body, known.body))
            )
            tree.definitions[name] = definition if token.text == "%override" else both
        elif isinstance(options := json_after(token), dict):
            is_own = token.text.startswith("%llguidance")
            tree.options = (tree.options or {}) | options if is_own or options else tree.options
        else:
            raise self.error(token, f"{token.text[:20]} is not supported")

    def _import(self, tree: Tree) -> None:
        self.take_if(".")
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
            if name not in MODULES.get(module, ()):
                known = ", ".join(name for name in MODULES["common"] if name[0] != "_")
                raise self.error(token, f"only these of common can be imported: {known}")
            self._add(
                tree, alias, Definition(token, Node("pattern", token, (), MODULES[module][name]))
            )

    def _options(self, depth: int) -> Node:
        limits.require(depth, "nesting", limits.NESTING)
        token, options = self.upcoming, [self._conjunction(depth)]
        while self.take_if("|"):
            options.append(self._conjunction(depth))
        return Node("options", token, tuple(options)) if options[1:] else options[0]

    def _conjunction(self, depth: int) -> Node:
        operands, token = [self._sequence(depth)], self.upcoming
        while self.take_if("&"):
            operands.append(self._sequence(depth))
        if self.take_if("->"):
            self.take("name", "an alias")
        return Node("and", token, tuple(operands)) if operands[1:] else operands[0]

    def _sequence(self, depth: int) -> Node:
        token, parts = self.upcoming, []
        while self.upcoming.kind not in ("end", "head", "directive", "close"):
            if self.upcoming.text in ("|", "&", "->"):
                break
            part = self._atom(self.take(), depth)
            while self.upcoming.kind == "quantifier":
                part = Node("repeat", self.upcoming, (part,), self.counts(self.take()))
            parts.append(part)
        return parts[0] if len(parts) == 1 else Node("sequence", token, tuple(parts))

    def _close(self, opener: Token, closer: str) -> None:
        if not self.take_if(closer):
            raise self.error(opener, f"{opener.text!r} is not closed")

    def _atom(self, token: Token, depth: int) -> Node:
        if token.text in ("(", "["):
            inner = self._options(depth + 1)
            self._close(token, ")" if token.text == "(" else "]")
            return inner if token.text == "(" else Node("repeat", token, (inner,), (0, 1))
        if token.text == "~":
            limits.require(depth, "nesting", limits.NESTING)
            return Node("not", token, (self._atom(self.take(), depth + 1),))
        if token.kind == "nested":
            limits.require(depth, "nesting", limits.NESTING)
            tree = self.tree(depth + 1)
            self._close(token, "}")
            return Node("nested", token, (), tree)
        if token.kind == "name" and self.upcoming.text == "{":
            opener, arguments = self.take(), [self._options(depth + 1)]
            while self.take_if(","):
                arguments.append(self._options(depth + 1))
            self._close(opener, "}")
            return Node("template", token, tuple(arguments))
        if token.kind == "literal" and self.take_if(".."):
            first, last = self.text_of(token), self.text_of(self.take("literal", "the range's end"))
            if len(first) != 1 or len(last) != 1 or last < first:
                raise self.error(token, "a range goes from one character up to another")
            return Node("pattern", token, (), f"[{re.escape(first)}-{re.escape(last)}]")
        if token.kind == "quantifier":
            raise self.error(token, "there is nothing to repeat")
        if token.kind == "mark":
            raise self.error(token, f"{token.text!r} is unexpected")
        return Node(token.kind, token)


def json_after(token: Token) -> Any:
    """The JSON that follows a directive, or None if it has none."""
    match = _WITH_JSON.match(token.text)
    return json.loads(token.text[match.end() :]) if match else None
