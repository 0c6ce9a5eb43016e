"""Find the keys of a valid value that the masks would not have let a model write."""

import json
from typing import Any

from tokenrail.grammar.core.recognizer import Path
from tokenrail.grammar.quotes import Source
from tokenrail.grammar.schema.containers import Array, Object
from tokenrail.grammar.schema.nodes import Node
from tokenrail.pacing import checkpoint


def undeclared_key(root: Node, value: Any, source: Source | None) -> Path | None:
    """The path of a key that no alternative which holds for `value` declares, if there is one."""
    return _Search(source).in_any([root], value)


class _Search:
    def __init__(self, source: Source | None) -> None:
        self._source = source
        # Several alternatives may lead to the same node for the same part of the value.
        self._known: dict[tuple[Node, int], Path | None] = {}

    def in_any(self, nodes: list[Node], value: Any) -> Path | None:
        """The path of an undeclared key in `value`, or None if it has none under one of `nodes`."""
        if not isinstance(value, dict | list):
            return None
        if len(nodes) > 1:
            nodes = [node for node in nodes if node.admits(value, self._source)]
        return _unless_one_is_none([self._in_node(node, value) for node in nodes])

    def _in_node(self, node: Node, value: dict | list) -> Path | None:
        if (key := (node, id(value))) not in self._known:
            kind = Object if isinstance(value, dict) else Array
            shapes = [shape for shape in node.live_shapes if isinstance(shape, kind)]
            if len(shapes) > 1:
                shapes = [shape for shape in shapes if self._holds(shape, value)]
            self._known[key] = _unless_one_is_none([self._in_shape(s, value) for s in shapes])
        return self._known[key]

    def _in_shape(self, shape: Any, value: dict | list) -> Path | None:
        for key, nodes, part in _parts(shape, value):
            if not nodes:
                return (key,)
            if (path := self.in_any(nodes, part)) is not None:
                return (key, *path)
        return None

    def _holds(self, shape: Any, value: dict | list) -> bool:
        """Whether `value` has that shape, its undeclared keys apart."""
        source = self._source
        if len(value) < shape.low or (shape.high is not None and len(value) > shape.high):
            return False
        if isinstance(shape, Object) and any(shape.names[i] not in value for i in shape.required):
            return False
        return all(
            not nodes or any(node.admits(part, source) for node in nodes)
            for _, nodes, part in _parts(shape, value)
        ) and all(check.passes(json.dumps(value).encode(), source) for check in shape.checks)


def _parts(shape: Array | Object, value: Any) -> list[tuple[str | int, list[Node], Any]]:
    """Each key or index of `value`, the nodes that its part may have, and that part."""
    checkpoint(1 + len(value) // 4)
    if isinstance(shape, Object):
        return [(key, shape.member_nodes(key), member) for key, member in value.items()]
    return [(index, shape.item_nodes(index), item) for index, item in enumerate(value)]


def _unless_one_is_none(paths: list[Path | None]) -> Path | None:
    return None if None in paths else next(iter(paths), None)
