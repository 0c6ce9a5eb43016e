"""The value that a text in tags stands for."""

import contextlib
import html
import json
from typing import Any

from tokenrail.grammar.schema.containers import Array, Object
from tokenrail.grammar.schema.nodes import Node
from tokenrail.grammar.structural.styles import Element, Tags
from tokenrail.pacing import checkpoint


def object_of(elements: list[Element], node: Node, style: Tags) -> dict[str, Any]:
    shapes = [shape for shape in node.live_shapes if isinstance(shape, Object)]
    members = {}
    for element in elements:
        key = element.key or "item"
        key = key if style.escape_key is str else html.unescape(key)
        nodes = [each for shape in shapes for each in shape.member_nodes(key)]
        members[key] = value_of(element, nodes, style)
    return members


def value_of(element: Element, nodes: list[Node], style: Tags) -> Any:
    """The value that `element` stands for.

    Tags may write two values alike, such as 1 and "1". The first that the schema allows wins.
    """
    readings = [(node, value) for node in nodes for value in _readings(element, node, style)]
    for node, value in readings:
        if node.admits(value):
            return value
    return readings[0][1] if readings else element.text


def _readings(element: Element, node: Node, style: Tags) -> list[Any]:
    def may_be(json_type: str) -> bool:
        return element.type_name == style.types.get(json_type)

    checkpoint(1 + len(element.text) // 256)
    readings: list[Any] = []
    if style.item_opener and not element.text.strip():
        if may_be("object"):
            readings.append(object_of(element.inner, node, style))
        for shape in node.live_shapes if may_be("array") else ():
            if isinstance(shape, Array):
                nodes = [
                    shape.first[at : at + 1] or [shape.rest] for at in range(len(element.inner))
                ]
                readings.append(
                    [value_of(*item, style) for item in zip(element.inner, nodes, strict=True)]
                )
    if element.inner:
        return readings
    if not style.types or not may_be("string"):
        with contextlib.suppress(ValueError, RecursionError):
            readings.append(json.loads(element.text))
    return [*readings, element.text.strip(), element.text] if may_be("string") else readings
