"""JSON inside a string: a number that is an object's key or a Decimal, or a `pydantic.Json`."""

import itertools

from tokenrail.grammar.regex import python, terms
from tokenrail.grammar.regex.terms import EMPTY, NOTHING, Term, cat, either, literal
from tokenrail.grammar.schema.containers import Array, Object
from tokenrail.grammar.schema.nodes import Node
from tokenrail.grammar.schema.scalars import Bare, Listed, Shape, String, spellings
from tokenrail.pacing import checkpoint

_DEEPEST = 3
_MOST_LISTED = 200
_SPACE = terms.optional(literal(" "))
_COMMA, _COLON, _QUOTE = cat(literal(","), _SPACE), cat(literal(":"), _SPACE), literal('"')


def texts_of(node: Node, depth: int = 0) -> Term:
    """A term for valid JSON texts of `node`. It cannot count or recurse, so some are left out."""
    checkpoint(1 + len(node.shapes))
    shapes = [shape for shape in node.shapes if depth < _DEEPEST or not _is_container(shape)]
    exact = [shape for shape in shapes if _is_regular(shape)]
    listed = itertools.islice(node.distinct.besides(()), 0 if exact == shapes else _MOST_LISTED)
    return either(
        *[_term(shape, depth + 1) for shape in exact if shape.example()],
        *[literal(found.text.decode()) for found in listed],
    )


def _is_container(shape: Shape) -> bool:
    return isinstance(shape, Array | Object)


def _is_regular(shape: Shape) -> bool:
    if isinstance(shape, Array):
        return not (shape.checks or shape.is_unique or shape.hit)
    if isinstance(shape, Object):
        return not shape.checks and shape.low <= len(shape.required) and shape.high is None
    return not (shape.checks or shape.source)


def _term(shape: Shape, depth: int) -> Term:
    if isinstance(shape, Bare):
        return shape.term
    if isinstance(shape, Listed):
        words = either(*[literal(word.decode()) for word in shape.written])
        return cat(_QUOTE if shape.is_quoted else EMPTY, words)
    if isinstance(shape, String):
        return _string(shape.whole_term)
    if isinstance(shape, Array):
        return cat(literal("["), _items(shape, depth), literal("]"))
    assert isinstance(shape, Object)
    return cat(literal("{"), _members(shape, depth), literal("}"))


def _string(term: Term) -> Term:
    """A JSON string that matches `term` and has no escapes."""
    return cat(_QUOTE, terms.both(term, python.parse(r'[^"\\\x00-\x1f]*')), _QUOTE)


def _items(shape: Array, depth: int) -> Term:
    first = [*shape.first, shape.rest][: shape.high]
    most = None if shape.high is None else shape.high - len(first)
    tail = terms.repeat(
        cat(_COMMA, texts_of(shape.rest, depth)), max(shape.low - len(first), 0), most
    )
    for index, node in reversed(list(enumerate(first))):
        tail = cat(_COMMA if index else EMPTY, texts_of(node, depth), tail)
        tail = tail if index < shape.low else terms.optional(tail)
    return tail


def _members(shape: Object, depth: int) -> Term:
    """An object's members: the named keys in their order, or any keys if it names none."""
    if not shape.names:
        members = [
            cat(_string(key), _COLON, texts_of(node, depth)) for key, node in shape.undeclared()
        ]
        return terms.optional(cat(either(*members), terms.repeat(cat(_COMMA, either(*members)))))
    first, later = NOTHING if shape.required else EMPTY, EMPTY
    for index, name in reversed(list(enumerate(shape.names))):
        key = either(*[literal(word.decode()) for word in sorted(spellings(name))])
        member = cat(_QUOTE, key, _COLON, texts_of(shape.node(index), depth))
        is_required = index in shape.required
        first = either(cat(member, later), NOTHING if is_required else first)
        later = cat(terms.repeat(cat(_COMMA, member), int(is_required), 1), later)
    return first
