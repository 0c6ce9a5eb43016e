"""A node's distinct values, short ones first: for unique arrays, and to get past a check."""

import heapq
import itertools
import json
from collections.abc import Callable, Container, Hashable, Iterator
from typing import TYPE_CHECKING, NamedTuple

from tokenrail.grammar.limits import LimitError
from tokenrail.grammar.regex import search
from tokenrail.grammar.schema.atoms import identity
from tokenrail.grammar.schema.containers import Array, Object
from tokenrail.grammar.schema.scalars import Bare, Listed, Shape, String
from tokenrail.pacing import checkpoint

if TYPE_CHECKING:
    from tokenrail.grammar.schema.nodes import Node

# After this many candidates in a row that repeat a value or fail a check, the search gives up.
# A long one counts as several.
_MOST_MISSES, _BYTES_PER_MISS = 1024, 8
# The choices for one part of a container, by index. None is past the last.
_Column = Callable[[int], bytes | None]


class Found(NamedTuple):
    identity: Hashable
    text: bytes


class DistinctValues:
    """Lists a node's distinct valid values in compact JSON, finding each when it is asked for."""

    def __init__(self, node: "Node") -> None:
        self._node = node
        # False once some values may have been passed over. Running out then proves nothing.
        self.is_exhaustive = True
        self._found: list[Found] = []
        self._search: Iterator[Found] | None = None
        self._is_searching = False

    def get(self, index: int) -> Found | None:
        if index >= len(self._found):
            with self._node.normaliser.lock:
                self._search_through(index)
        return self._found[index] if index < len(self._found) else None

    def besides(self, seen: Container[Hashable]) -> Iterator[Found]:
        """The values whose identities are not in `seen`."""
        for index in itertools.count():
            if (value := self.get(index)) is None:
                return
            if index % 16 == 15:
                checkpoint()
            if value.identity not in seen:
                yield value

    def may_exceed(self, count: int, seen: Container[Hashable]) -> bool:
        """Whether the node may have a value outside `seen`, which has `count` values."""
        return bool(self.get(count) or not self.is_exhaustive or next(self.besides(seen), None))

    def _search_through(self, index: int) -> None:
        if self._is_searching:
            # A recursive schema asks for a value that is not found yet.
            self.is_exhaustive = False
            return
        self._is_searching = True
        try:
            # The order is fixed, so a search that was cancelled can begin again.
            values = self._search or itertools.islice(self._distinct(), len(self._found), None)
            self._search = None
            while index >= len(self._found) and (value := next(values, None)):
                self._found.append(value)
            self._search = values
        finally:
            self._is_searching = False

    def _distinct(self) -> Iterator[Found]:
        known, misses = set(), 0
        for text in heapq.merge(*map(self._passing, self._node.shapes), key=len):
            checkpoint(1 + len(text) // 64)
            value = identity(json.loads(text))
            misses = misses + 1 if value in known else 0
            if misses > _MOST_MISSES:
                self.is_exhaustive = False
                return
            if not misses:
                known.add(value)
                yield Found(value, text)

    def _passing(self, shape: Shape) -> Iterator[bytes]:
        misses = 0
        try:
            for text in self._candidates(shape):
                checkpoint(1 + len(text or b"") // 64)
                if text and self._is_valid(text, shape):
                    misses = 0
                    yield text
                elif (misses := misses + 1 + len(text or b"") // _BYTES_PER_MISS) > _MOST_MISSES:
                    self.is_exhaustive = False
                    return
        except (LimitError, RecursionError):
            self.is_exhaustive = False

    def _is_valid(self, text: bytes, shape: Shape) -> bool:
        normaliser = self._node.normaliser
        if not all(check.passes(text, normaliser.source) for check in shape.checks):
            return False
        # A container is made of its parts' examples, and one of those may fail its own check.
        is_suspect = normaliser.has_loose_examples and isinstance(shape, Array | Object)
        return not is_suspect or self._node.admits(json.loads(text), normaliser.source)

    def _candidates(self, shape: Shape) -> Iterator[bytes | None]:
        """Values of `shape`, its checks apart. None is an attempt that came to nothing."""
        if (example := shape.example()) is None:
            self.is_exhaustive &= not isinstance(shape, Array | Object)
            return
        yield example
        if isinstance(shape, Bare):
            yield from map(str.encode, search.matches(shape.term))
        elif isinstance(shape, Listed):
            yield from (shape.opener + word for word in sorted(shape.written, key=len))
        elif isinstance(shape, String) and shape.source:
            yield from (_quoted(q) if shape.admits(q) else None for q in shape.source.quotes())
        elif isinstance(shape, String):
            yield from map(_quoted, search.matches(shape.whole_term))
        elif isinstance(shape, Array):
            yield from self._arrays(shape)
        else:
            assert isinstance(shape, Object)
            yield from self._objects(shape)

    def _column(self, node: "Node", first: bytes) -> _Column:
        """`first`, and then the node's other values."""
        place_of_first = None

        def text_at(index: int) -> bytes | None:
            nonlocal place_of_first
            if not index:
                return first
            # `_product` asks for each index before the next, so the place is known in time.
            is_past = place_of_first is not None and index > place_of_first
            value = node.distinct.get(index - 1 + is_past)
            if value and value.text == first:
                place_of_first, value = index - 1, node.distinct.get(index)
            self.is_exhaustive &= bool(value) or node.distinct.is_exhaustive
            return value.text if value else None

        return text_at

    def _arrays(self, shape: Array) -> Iterator[bytes | None]:
        # The hits of `contains` could also stand in other places.
        self.is_exhaustive &= shape.hit is None
        items, hits = shape.missing(0, 0, ()) or [], 0
        nodes: list[Node] = []
        while True:
            if len(nodes) >= len(items):
                columns = list(map(self._column, nodes, items))
                for chosen in _product(columns):
                    values = {identity(json.loads(item)) for item in chosen}
                    has_repeat = shape.is_unique and len(values) < len(chosen)
                    yield None if has_repeat else b"[" + b",".join(chosen) + b"]"
            if not (options := list(shape.options(len(nodes), hits))):
                return
            node, hits = options[-1 if hits < shape.least_hits else 0]
            nodes.append(node)
            if len(nodes) > len(items):
                taken = {identity(json.loads(item)) for item in items if shape.is_unique}
                if not (fresh := next(node.distinct.besides(taken), None)):
                    self.is_exhaustive &= node.distinct.is_exhaustive and not shape.first
                    return
                items.append(fresh.text)

    def _objects(self, shape: Object) -> Iterator[bytes | None]:
        required, undeclared = set(shape.required), shape.undeclared()
        self.is_exhaustive &= not undeclared
        # With the required keys first, no key comes before one that it waits for.
        order = sorted(range(len(shape.names)), key=lambda index: index not in required)
        columns = [
            self._column(node, (index in required and node.example()) or b"")
            for index, node in zip(order, map(shape.node, order), strict=True)
        ]

        def joined(members: dict[str, bytes]) -> bytes | None:
            spare = shape.missing([], len(members), members)
            if spare is None or (shape.high is not None and len(members) > shape.high):
                return None
            written = [_quoted(name) + b":" + text for name, text in members.items()]
            return b"{" + b",".join(written + spare) + b"}"

        for chosen in _product(columns):
            yield joined(
                {shape.names[i]: text for i, text in zip(order, chosen, strict=True) if text}
            )
        least = {shape.names[index]: shape.node(index).example() or b"" for index in shape.required}
        for term, node in undeclared:
            for name in shape.keys_matching(term) if node.distinct.get(0) else ():
                for value in () if name in shape.indices else node.distinct.besides(()):
                    yield joined(least | {name: value.text})


def _quoted(text: str) -> bytes:
    return json.dumps(text, ensure_ascii=False).encode()


def _product(columns: list[_Column]) -> Iterator[list[bytes]]:
    """Every way to choose from each column, some more than once. A column may have no end."""
    firsts = [column(0) or b"" for column in columns]
    yield firsts
    # One change at a time comes first, as the count below never gets past an endless column.
    for index in (1, 2):
        for place, column in enumerate(columns):
            if (text := column(index)) is not None:
                yield [*firsts[:place], text, *firsts[place + 1 :]]
    indices, chosen = [0] * len(columns), firsts.copy()
    while True:
        for place, column in enumerate(columns):
            if (text := column(indices[place] + 1)) is not None:
                indices[place], chosen[place] = indices[place] + 1, text
                break
            indices[place], chosen[place] = 0, firsts[place]
        else:
            return
        yield chosen.copy()
