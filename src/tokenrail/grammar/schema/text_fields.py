"""The fields of a record that hold a text or nothing, so that each can be asked for alone."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from tokenrail.grammar.core.machine import Symbol
from tokenrail.grammar.regex import search, terms
from tokenrail.grammar.schema import frames
from tokenrail.grammar.schema.containers import Object
from tokenrail.grammar.schema.layout import layout
from tokenrail.grammar.schema.nodes import Node
from tokenrail.grammar.schema.scalars import Bare, Shape, String


class TextField(NamedTuple):
    name: str
    is_quote: bool
    # Whether it may be null or left out.
    is_optional: bool
    # A space and then the string, or None if it is a quote and the source has none that will do.
    value: Symbol | None


def record_shape(root: Node) -> Object | None:
    """The shape of `root`, if its value is always one kind of object."""
    shapes = root.live_shapes
    return shapes[0] if len(shapes) == 1 and isinstance(shapes[0], Object) else None


def may_be(node: Node, type_name: str) -> bool:
    return node.of_type(type_name).example() is not None


def text_fields(root: Node) -> Iterator[TextField]:
    if (record := record_shape(root)) is None:
        return
    for index, name in enumerate(record.names):
        node = record.node(index)
        texts = [shape for shape in node.shapes if isinstance(shape, String)]
        others = [shape for shape in node.shapes if shape not in texts]
        if texts and all(map(_is_null, others)):
            strings = node.of_type("string")
            value = frames.value(strings, layout("spaced"), terms.literal(" "))
            yield TextField(
                name,
                is_quote=all(shape.is_quote for shape in texts),
                is_optional=bool(others) or index not in record.required,
                value=value if strings.example() else None,
            )


def _is_null(shape: Shape) -> bool:
    texts = search.matches(shape.term) if isinstance(shape, Bare) else ()
    return list(itertools.islice(texts, 2)) == ["null"]
