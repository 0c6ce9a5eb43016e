"""A Lark tree as rules. There is no lexer: any split of a text into terminals may parse."""

from collections.abc import Mapping
from typing import Any

from tokenrail.errors import ConstraintError
from tokenrail.grammar import limits
from tokenrail.grammar.cfg import rules
from tokenrail.grammar.cfg.context import Context
from tokenrail.grammar.cfg.expressions import (
    Alternation,
    Concatenation,
    Expression,
    Repetition,
    options,
    repetition,
    sequence,
)
from tokenrail.grammar.cfg.lark import terminals
from tokenrail.grammar.cfg.lark.syntax import Definition, Node, Syntax, Tree, json_after
from tokenrail.grammar.cfg.reader import Token
from tokenrail.grammar.regex import automata, terms
from tokenrail.grammar.regex.terms import EMPTY, NOTHING, Term
from tokenrail.pacing import checkpoint
from tokenrail.types.constraints import JsonSchema

# They change how llguidance works, and not which texts it allows; or are read below.
_KNOWN_OPTIONS = ("no_forcing", "allow_invalid_utf8", "allow_initial_skip", "ignore_once")
_LAYOUTS = {(",", ":"): "compact", (", ", ": "): "spaced"}
# What a template's parameters stand for.
_Arguments = Mapping[str, Expression]


def parse(source: str, context: Context) -> rules.Rule:
    syntax = Syntax(source)
    return _Meaning(syntax, syntax.tree(), context).rule()


class _Meaning:
    """Turns the syntax tree of a Lark grammar into rules."""

    def __init__(self, syntax: Syntax, tree: Tree, context: Context) -> None:
        self._syntax, self._tree, self._context = syntax, tree, context
        self._patterns = terminals.Patterns(syntax, self._terminal_body, tree.options is not None)
        self._rules: dict[str, Expression] = {}
        self._terminals: dict[str, Expression] = {}
        self._instances: dict[tuple, str] = {}
        self._arguments: dict[Expression, str] = {}
        self._pending: list[tuple[str, Definition, _Arguments]] = []
        settings = tree.options or {}
        for name in settings.keys() - _KNOWN_OPTIONS:
            raise syntax.error(Token("", "", 0), f"the option {name!r} is not supported")
        ignored = options(NOTHING, *map(self._as_ignored, tree.ignored))
        self._ignored = repetition(ignored, 0, 1 if settings.get("ignore_once") else None)
        # Lark skips text before each terminal and at the end. llguidance skips none at the start.
        self._skips_first = tree.options is None or bool(settings.get("allow_initial_skip"))

    def rule(self) -> rules.Rule:
        if "start" not in self._tree.definitions:
            raise self._syntax.error(Token("", "", 0), "the start rule 'start' is not defined")
        for name, definition in self._tree.definitions.items():
            if name.isupper():
                self._terminal(name)
            elif not definition.parameters:
                self._pending.append((name, definition, {}))
        for name, definition, arguments in self._pending:
            self._rules[name] = self._body(definition, arguments)
        start = sequence("start", self._ignored if self._skips_first else EMPTY)
        return rules.build(start, self._rules, sees_across=True)

    def _as_ignored(self, node: Node) -> Expression:
        """The terminal of an `%ignore`. It runs to its end, so no rule reads a comment's words."""
        terminal = self._as_terminal(node)
        return automata.to_its_end(terminal, "e") if isinstance(terminal, Term) else terminal

    def _definition(self, token: Token, argument_count: int = 0) -> Definition:
        if (found := self._tree.definitions.get(token.text)) is None:
            raise self._syntax.error(token, f"{token.text!r} is not defined")
        if len(found.parameters) != argument_count:
            raise self._syntax.error(
                token, f"{token.text!r} takes {len(found.parameters)} arguments"
            )
        return found

    def _terminal_body(self, name: str) -> Node | None:
        found = self._tree.definitions.get(name)
        return found.body if found and name.isupper() else None

    def _terminal(self, name: str) -> Expression:
        if name not in self._terminals:
            # One that refers to itself is a rule in which nothing is skipped.
            self._terminals[name] = name
            definition = self._tree.definitions[name]
            body = self._with_attributes(definition) or self._as_terminal(definition.body)
            self._terminals[name] = body if isinstance(body, Term) else name
            self._rules[name] = body
        return self._terminals[name]

    def _with_attributes(self, definition: Definition) -> Expression | None:
        """A definition's texts under its options, such as `lazy`. None if those change nothing."""

        def terminal(text: str) -> Term:
            syntax = Syntax(text)
            return self._regular(self._as_terminal(syntax.alone()), definition.token, "its value")

        def body() -> Term:
            return self._regular(self._as_terminal(definition.body), definition.token, "its rule")

        return self._syntax.with_attributes(definition.token, definition.attributes, body, terminal)

    def _regular(self, expression: Expression, token: Token, what: str) -> Term:
        if not isinstance(expression, Term):
            raise self._syntax.error(token, f"{what} can hold only terminals here")
        return expression

    def _body(self, definition: Definition, arguments: _Arguments) -> Expression:
        terminal = self._with_attributes(definition)
        return self._skipping(terminal) if terminal else self._as_rule(definition.body, arguments)

    def _skipping(self, terminal: Expression) -> Expression:
        if self._skips_first:
            return sequence(self._ignored, terminal)
        return sequence(terminal, self._ignored)

    def _as_rule(self, node: Node, arguments: _Arguments) -> Expression:
        checkpoint()
        token = node.token
        if node.kind in ("sequence", "options", "repeat"):
            return _combined(node, [self._as_rule(part, arguments) for part in node.parts])
        if node.kind == "template":
            return self._instance(node, arguments)
        if node.kind == "name" and token.text in arguments:
            return arguments[token.text]
        if node.kind == "name" and not token.text.isupper():
            self._definition(token)
            return token.text
        return self._skipping(self._as_terminal(node))

    def _instance(self, node: Node, arguments: _Arguments) -> str:
        definition = self._definition(node.token, len(node.parts))
        values = tuple(self._as_leaf(self._as_rule(part, arguments)) for part in node.parts)
        if (key := (node.token.text, values)) not in self._instances:
            limits.require(len(self._instances), "uses of templates", limits.TEMPLATE_USES)
            # No rule can have this name.
            name = self._instances[key] = f"{node.token.text} {len(self._instances)}"
            self._pending.append(
                (name, definition, dict(zip(definition.parameters, values, strict=True)))
            )
        return self._instances[key]

    def _as_leaf(self, argument: Expression) -> Expression:
        """A template's argument, by name if it has parts. Those could double at each use."""
        if not isinstance(argument, Concatenation | Alternation | Repetition):
            return argument
        name = self._arguments.setdefault(argument, f" argument {len(self._arguments)}")
        self._rules[name] = argument
        return name

    def _as_terminal(self, node: Node) -> Expression:
        checkpoint()
        token = node.token
        if node.kind == "name":
            self._definition(token)
            return self._terminal(token.text) if token.text.isupper() else token.text
        if node.kind == "literal" and not token.text.endswith("i"):
            return terms.literal(self._syntax.text_of(token))
        if node.kind in ("literal", "regex", "pattern") or self._patterns.is_lazy(node):
            return self._patterns.term(node)
        parts = list(map(self._as_terminal, node.parts))
        match node.kind:
            case "and":
                return terms.both(*[self._regular(part, token, "&") for part in parts])
            case "not":
                return terms.negate(self._regular(parts[0], token, "~"))
            case "token":
                return self._syntax.tokens_named(token, self._context)
            case "json":
                return self._context.json(self._schema(token))
            case "nested":
                return _Meaning(self._syntax, node.value, self._context).rule()
            case "structured" if substrings := terminals.structured(json_after(token)):
                return substrings
            case "structured":
                raise self._syntax.error(token, "%regex takes substring_chunks, _words or _chars")
            case "template":
                raise self._syntax.error(token, "a terminal cannot use a template")
        return _combined(node, parts)

    def _schema(self, token: Token) -> JsonSchema:
        schema = json_after(token)
        settings: Any = schema.get("x-guidance", {}) if isinstance(schema, dict) else {}
        try:
            separators = settings.get("item_separator", ","), settings.get("key_separator", ":")
            is_flexible = settings.get("whitespace_flexible", True)
            if "whitespace_pattern" not in settings and (separators in _LAYOUTS):
                return JsonSchema(
                    schema, whitespace="flexible" if is_flexible else _LAYOUTS[separators]
                )
        except (AttributeError, TypeError, ConstraintError):
            pass
        raise self._syntax.error(
            token, "x-guidance can ask only for flexible, compact or spaced JSON"
        )


def _combined(node: Node, parts: list[Expression]) -> Expression:
    if node.kind == "repeat":
        return repetition(parts[0], *node.value)
    return sequence(*parts) if node.kind == "sequence" else options(*parts)
