"""A tool's arguments that are not one JSON object: in tags, and in Python's or a bare notation.

The rules know types, keys, counts, ranges and patterns. The final judge sees to the rest.
"""

import functools
import json
from collections.abc import Callable, Iterable, Iterator

from tokenrail.chat.notations import Notation
from tokenrail.chat.tags import TaggedArguments
from tokenrail.chat.tool_syntax import ToolSyntax
from tokenrail.errors import ConstraintError
from tokenrail.grammar.cfg import rules
from tokenrail.grammar.cfg.expressions import Expression, options, repetition, sequence
from tokenrail.grammar.core.any_order import AnyOrder
from tokenrail.grammar.core.machine import Continuation, Step, Symbol
from tokenrail.grammar.regex import python, search, terms
from tokenrail.grammar.regex.terms import EMPTY, EVERYTHING, NOTHING, Term, literal
from tokenrail.grammar.schema import frames
from tokenrail.grammar.schema.containers import Array, Object
from tokenrail.grammar.schema.layout import layout
from tokenrail.grammar.schema.nodes import Node
from tokenrail.grammar.schema.scalars import Bare, Listed, Shape, String
from tokenrail.pacing import cached_property, checkpoint

# Where no quotes stand around a key, it can only be a word.
_BARE_KEY = python.parse(r"[\w.$@-]{1,64}")
_PYTHON_CONSTANTS = {"true": "True", "false": "False", "null": "None"}
_ESCAPE = python.parse(r"""\\[\\'"nrt]""")
_ESCAPED = {quote: python.parse(rf"[^{quote}\\\x00-\x1f]") for quote in "'\""}


def texts_of(node: Node) -> Term:
    """The term for the strings that `node` allows, unquoted."""
    texts = []
    for shape in node.live_shapes:
        if isinstance(shape, String) and shape.source:
            raise ConstraintError(
                "This model writes a tool's string arguments outside JSON, where a Quote cannot be "
                "enforced. Make the parameter a plain string."
            )
        if isinstance(shape, String):
            texts.append(shape.whole_term)
        elif isinstance(shape, Listed) and shape.is_quoted:
            texts += map(literal, shape.values)
    return terms.either(*texts)


def live(term: Term) -> Term:
    return term if search.is_live(term) else NOTHING


def members_of(
    shape: Object, separator: Term, member: Callable[[Term, Node, str | None], Expression]
) -> Expression:
    """The members of an object, with `separator` between them.

    `member` writes a key and its value. It also gets the key's name, if the schema has it.
    """
    members: list[Symbol] = []
    required = 0
    for index, name in enumerate(shape.names):
        checkpoint(1 + len(shape.required) // 512)
        written = member(literal(name), shape.node(index), name)
        if index in shape.required:
            if written is NOTHING:
                return NOTHING
            required |= 1 << len(members)
        members += [] if written is NOTHING else [rules.build(written)]
    unnamed = terms.both(_BARE_KEY, terms.negate(terms.either(*map(literal, shape.names))))
    other = options(
        NOTHING,
        *[member(live(terms.both(key, unnamed)), node, None) for key, node in shape.undeclared()],
    )
    free = None if other is NOTHING else rules.build(other)
    counts = (shape.low, shape.high)
    return AnyOrder(members, required, free, rules.build(separator), counts, shape.is_ordered)


def items_of(shape: Array, separator: Term, item: Callable[[Node], Expression]) -> Expression:
    """The items of an array, with `separator` between them.

    `contains` and `uniqueItems` are left to the judge.
    """

    def written(node: Node) -> Expression:
        return options(item(node), item(shape.hit) if shape.hit else NOTHING)

    first = [*shape.first, shape.rest][: shape.high]
    most = None if shape.high is None else shape.high - len(first)
    later = sequence(separator, written(shape.rest))
    tail = EMPTY if later is NOTHING else repetition(later, max(shape.low - len(first), 0), most)
    for index, node in reversed(list(enumerate(first))):
        tail = sequence(separator if index else EMPTY, written(node), tail)
        tail = options(tail, NOTHING if index < shape.low else EMPTY)
    return tail


def tagged(shape: Object, syntax: ToolSyntax, tags: TaggedArguments) -> Expression:
    def values(node: Node) -> Iterator[Expression]:
        for opening, closer in tags.strings:
            text = live(terms.both(texts_of(node), terms.without(*syntax.string_stops(closer))))
            yield sequence(literal(opening), text, literal(closer))
        for type_name, opening in tags.others:
            typed = node.without_strings() if tags.has_bare_strings else node
            typed = typed.of_type(type_name) if type_name else typed
            yield sequence(literal(opening), _in_notation(typed, syntax), literal(tags.after_other))

    def member(key: Term, node: Node, _: str | None) -> Expression:
        return sequence(literal(tags.before_key), key, options(*values(node)))

    return members_of(shape, literal(tags.separator), member)


def _in_notation(node: Node, syntax: ToolSyntax) -> Expression:
    notation = syntax.notation
    if node.example() is None:
        return NOTHING
    as_json = NOTHING if notation.quote else frames.value(node, layout(syntax.whitespace))
    return options(
        as_json, _notated(node, notation) if notation.quote or notation.has_python else NOTHING
    )


def _notated(node: Node, notation: Notation) -> Expression:
    if node.example() is None:
        return NOTHING
    return node.symbols.get(notation) or node.symbols.setdefault(notation, Notated(node, notation))


class Notated(Symbol):
    """A value as Python writes it, or in the bare notation. Its rule is built on demand."""

    def __init__(self, node: Node, notation: Notation) -> None:
        self._node, self._notation = node, notation
        self._comma, self._colon = notation.separators

    @cached_property
    def rule(self) -> Symbol:
        shapes = [self._shape(shape) for shape in self._node.live_shapes]
        return rules.build(options(self._string(texts_of(self._node)), *shapes))

    def start(self, then: Continuation) -> Iterable[Step]:
        return [(self.rule, then)]

    def shortest(self) -> bytes:
        value = json.loads(self._node.example() or b"")
        return (self._notation.write(value) if self._notation.quote else repr(value)).encode()

    def _string(self, text: Term) -> Term:
        if mark := self._notation.quote:
            return terms.cat(
                literal(mark), live(terms.both(text, terms.without(mark))), literal(mark)
            )
        spellings = []
        for quote, plain in _ESCAPED.items():
            # A pattern would have to see through an escape.
            is_free = text is EVERYTHING
            inner = (
                terms.repeat(terms.either(plain, _ESCAPE))
                if is_free
                else terms.both(text, terms.repeat(plain))
            )
            spellings.append(terms.cat(literal(quote), live(inner), literal(quote)))
        return terms.either(*spellings)

    def _shape(self, shape: Shape) -> Expression:
        comma = literal(self._comma)
        if isinstance(shape, Bare):
            return self._bare(shape.term)
        if isinstance(shape, Listed) and not shape.is_quoted:
            return terms.either(*[literal(word.decode()) for word in shape.written])
        if isinstance(shape, Array):
            item = functools.partial(_notated, notation=self._notation)
            return sequence(literal("["), items_of(shape, comma, item), literal("]"))
        if isinstance(shape, Object):
            return sequence(literal("{"), members_of(shape, comma, self._member), literal("}"))
        return NOTHING

    def _bare(self, term: Term) -> Term:
        constants = [
            word for word in _PYTHON_CONSTANTS if search.is_live(terms.both(term, literal(word)))
        ]
        in_python = [
            literal(_PYTHON_CONSTANTS[word]) for word in constants if self._notation.has_python
        ]
        return terms.either(term if self._notation.quote or not constants else NOTHING, *in_python)

    def _member(self, key: Term, node: Node, _: str | None) -> Expression:
        written = key if self._notation.quote else self._string(key)
        return sequence(written, literal(self._colon), _notated(node, self._notation))
