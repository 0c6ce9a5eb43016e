"""Which parts of a schema hold a text, a list or an object, so that each can be asked for alone."""

import itertools
from collections.abc import Iterable
from typing import TypeVar

from tokenrail.grammar.core.machine import Symbol
from tokenrail.grammar.regex import search, terms
from tokenrail.grammar.schema import frames
from tokenrail.grammar.schema.containers import Array, Object
from tokenrail.grammar.schema.layout import layout
from tokenrail.grammar.schema.nodes import Node
from tokenrail.grammar.schema.scalars import Bare, Shape, String

_Kind = TypeVar("_Kind", bound=Shape)


def record_shape(root: Node) -> Object | None:
    """The shape of `root`, if its value is always one kind of object."""
    shapes = root.live_shapes
    return shapes[0] if len(shapes) == 1 and isinstance(shapes[0], Object) else None


def may_be(node: Node, type_name: str) -> bool:
    return node.of_type(type_name).example() is not None


def only_shape(node: Node, kind: type[_Kind]) -> _Kind | None:
    """The node's one shape besides null, if it has no more and that is of this kind."""
    shapes = [shape for shape in node.live_shapes if not _is_null(shape)]
    return shapes[0] if len(shapes) == 1 and isinstance(shapes[0], kind) else None


def list_shape(node: Node) -> Array | None:
    """The shape of a value that is null, or a list whose items all have the same rules."""
    array = only_shape(node, Array)
    return None if array is None or array.first or array.hit else array


def item_or_self(node: Node) -> Node:
    """The node of a list's items, or else the node itself."""
    return array.rest if (array := list_shape(node)) else node


def node_at(root: Node, keys: Iterable[str]) -> Node | None:
    """The node that some keys lead to, through the items of any lists on the way."""
    node = root
    for key in keys:
        shape = only_shape(item_or_self(node), Object)
        if shape and key in shape.indices:
            node = shape.node(shape.indices[key])
        elif key:
            return None
    return node


def strings_of(node: Node) -> list[String]:
    """The node's shapes besides null, if they are all of strings."""
    shapes = [shape for shape in node.shapes if not _is_null(shape)]
    strings = [shape for shape in shapes if isinstance(shape, String)]
    return strings if len(strings) == len(shapes) else []


def is_quote(node: Node) -> bool:
    """Whether the value is a quote, or else null."""
    return bool(strings := strings_of(node)) and all(shape.is_quote for shape in strings)


def string_after(opening: str, node: Node) -> Symbol | None:
    """`opening` and then one of the node's strings, or None if it has none."""
    strings = node.of_type("string")
    if not strings.example():
        return None
    return frames.value(strings, layout("spaced"), terms.literal(opening))


def _is_null(shape: Shape) -> bool:
    texts = search.matches(shape.term) if isinstance(shape, Bare) else ()
    return list(itertools.islice(texts, 2)) == ["null"]
