"""Where each value of a JSON text stands. The text may be cut off anywhere."""

import bisect
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from tokenrail.grammar.schema.validator import pointer_of
from tokenrail.pacing import cached_property

_PARTS = re.compile(rb'("(?:[^"\\]+|\\.?)*+("?))(\s*:)?|[][{},]|[^\s\][{},:"]+', re.DOTALL)


@dataclass(eq=False)
class Value:
    """One JSON value, from `start` to `end`. While it `is_open`, it ends with the whole text."""

    path: tuple[str | int, ...]
    start: int
    end: int
    # Its first byte.
    mark: bytes
    is_open: bool = True
    children: list["Value"] = field(default_factory=list)

    @cached_property
    def pointer(self) -> str:
        return pointer_of(self.path)[1:]

    @property
    def is_container(self) -> bool:
        return self.mark in b"[{"

    @property
    def is_number(self) -> bool:
        return self.mark in b"-0123456789"


class Outline:
    """The first JSON value of a text and all the values in it, in the order in which they begin."""

    def __init__(self, text: bytes | bytearray, start: int = 0) -> None:
        self.values: list[Value] = []
        # From each offset on, the text belongs to that value. A key belongs to its own.
        self._owners: list[tuple[int, Value]] = []
        parents: list[Value] = []
        key, lead = None, start
        for part in _PARTS.finditer(text, start):
            mark = bytes(part[0][:1])
            if mark in b"]}" and parents:
                closed = parents.pop()
                closed.end, closed.is_open = part.end(), False
                self._owners.append((part.end(), closed))
            elif mark == b",":
                lead = part.end()
            elif parents and parents[-1].mark == b"{" and key is None:
                key, lead = json.loads(part[1], strict=False) if part[3] else None, part.start()
            else:
                value = _begun(part, mark, parents[-1] if parents else None, key)
                self.values.append(value)
                self._owners.append((lead, value))
                if value.is_container:
                    parents.append(value)
                key, lead = None, part.end()
            if not parents:
                break

    def owner_of(self, offset: int) -> Value:
        """The value that the byte at `offset` belongs to.

        Its key and the comma after it count too.
        """
        return self._owners[max(bisect.bisect(self._owners, offset, key=_first) - 1, 0)][1]

    def around(self, offset: int) -> Iterator[Value]:
        """The values whose text includes the byte at `offset`, outermost first."""
        siblings = self.values[:1]
        while index := bisect.bisect(siblings, offset, key=lambda value: value.start):
            if offset >= (value := siblings[index - 1]).end:
                return
            yield value
            siblings = value.children


def _first(pair: tuple[int, Value]) -> int:
    return pair[0]


def _begun(part: re.Match, mark: bytes, parent: Value | None, key: str | None) -> Value:
    """Make the value that starts at `part`, and add it to its parent."""
    path = (*parent.path, len(parent.children) if key is None else key) if parent else ()
    value = Value(path, part.start(), len(part.string), mark)
    if not value.is_container:
        value.end = part.end(1 if part[1] else 0)
        value.is_open = not part[2] if part[1] else value.end == len(part.string)
    if parent:
        parent.children.append(value)
    return value
