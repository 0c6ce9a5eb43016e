"""Choose by a schema what a text in tags stands for."""

from collections.abc import Iterator
from typing import Any

from tokenrail.chat.tags import Container
from tokenrail.grammar.schema.containers import Array, Object
from tokenrail.grammar.schema.nodes import Node


def value_of(readings: list[Any], nodes: list[Node]) -> Any:
    """Choose the first of a value's readings that one of `nodes` allows, or else the very first.

    Tags may write two values alike, such as 1 and "1".
    """
    values = [(node, value) for node in nodes for each in readings for value in _values(each, node)]
    if not values:
        return next((each for each in readings if not isinstance(each, Container)), None)
    allowed = (value for node, value in values if len(values) == 1 or node.admits(value))
    return next(allowed, values[0][1])


def _values(reading: Any, node: Node) -> Iterator[Any]:
    """The value of one reading. A container has one for each shape of `node` that it may have."""
    if not isinstance(reading, Container):
        yield reading
        return
    for shape in node.live_shapes:
        if isinstance(shape, Object) and "object" in reading.types:
            yield {key: value_of(each, shape.member_nodes(key)) for key, each in reading.members}
        elif isinstance(shape, Array) and "array" in reading.types:
            items = enumerate(each for _, each in reading.members)
            yield [value_of(each, shape.item_nodes(index)) for index, each in items]
