"""The quotes of a finished value, and where they stand in their source."""

from collections.abc import Iterator
from typing import Any

from tokenrail.grammar.core.recognizer import Path, Span
from tokenrail.grammar.quotes import Source
from tokenrail.grammar.quotes.placing import place
from tokenrail.grammar.schema.containers import Array, Object
from tokenrail.grammar.schema.nodes import Node
from tokenrail.pacing import checkpoint


def spans_of(root: Node, source: Source | None, value: Any) -> dict[Path, Span]:
    """The span of each quote in `value`, by its path."""
    return place(source, quotes_of(root, value)) if source else {}


def quotes_of(root: Node, value: Any) -> dict[Path, str]:
    """The strings of `value` that its schema marks as quotes, by their paths."""
    return dict(_quotes([root], value, ()))


def _quotes(nodes: list[Node], value: Any, path: Path) -> Iterator[tuple[Path, str]]:
    shapes = [shape for node in dict.fromkeys(nodes) for shape in node.live_shapes]
    checkpoint(1 + len(shapes) // 8)
    if isinstance(value, str):
        if any(shape.is_quote for shape in shapes):
            yield path, value
    elif isinstance(value, dict):
        objects = [shape for shape in shapes if isinstance(shape, Object)]
        for key, member in value.items():
            inner = [node for shape in objects for node in shape.member_nodes(key)]
            yield from _quotes(inner, member, (*path, key))
    elif isinstance(value, list):
        arrays = [shape for shape in shapes if isinstance(shape, Array)]
        for index, item in enumerate(value):
            inner = [
                shape.first[index] if index < len(shape.first) else shape.rest for shape in arrays
            ]
            yield from _quotes(inner, item, (*path, index))
