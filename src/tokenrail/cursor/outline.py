"""Where each value of a JSON text stands. The text may be cut off anywhere."""

import bisect
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass

_PARTS = re.compile(rb'("(?:[^"\\]+|\\.?)*+("?))(\s*:)?|[][{},]|[^\s\][{},:"]+', re.DOTALL)


@dataclass(eq=False, slots=True)
class Value:
    """One JSON value, from `start` to `end`. While it `is_open`, it ends with the whole text."""

    path: tuple[str | int, ...]
    pointer: str
    start: int
    end: int
    # Its first byte.
    mark: bytes
    is_container: bool
    is_open: bool
    children: list["Value"]

    @property
    def is_number(self) -> bool:
        return self.mark in b"-0123456789"


class Outline:
    """The first JSON value of a text and all the values in it, in the order in which they begin."""

    def __init__(self, text: bytes | bytearray, start: int = 0) -> None:
        self.values: list[Value] = []
        # From each of the offsets on, the text belongs to that owner. A key belongs to its own.
        self._offsets: list[int] = []
        self._owners: list[Value] = []
        parents: list[Value] = []
        key, lead = None, start
        for part in _PARTS.finditer(bytes(text), start):
            mark = part[0][:1]
            if mark == b",":
                lead = part.end()
            elif mark in b"]}" and parents:
                closed = parents.pop()
                closed.end, closed.is_open = part.end(), False
                self._offsets.append(closed.end)
                self._owners.append(closed)
            elif key is None and parents and parents[-1].mark == b"{":
                key, lead = _key_of(part[1]) if part[3] else None, part.start()
            else:
                value = _begun(part, mark, parents[-1] if parents else None, key)
                self.values.append(value)
                self._offsets.append(lead)
                self._owners.append(value)
                if value.is_container:
                    parents.append(value)
                key, lead = None, part.end()
            if not parents:
                break

    def owner_of(self, offset: int) -> Value:
        """The value that the byte at `offset` belongs to.

        Its key and the comma after it count too.
        """
        return self._owners[bisect.bisect(self._offsets, offset, 1) - 1]

    def around(self, offset: int) -> Iterator[Value]:
        """The values whose text includes the byte at `offset`, outermost first."""
        siblings = self.values[:1]
        while index := bisect.bisect(siblings, offset, key=lambda value: value.start):
            if offset >= (value := siblings[index - 1]).end:
                return
            yield value
            siblings = value.children


def _key_of(written: bytes) -> str:
    return json.loads(written, strict=False) if b"\\" in written else written[1:-1].decode()


def _begun(part: re.Match, mark: bytes, parent: Value | None, key: str | None) -> Value:
    """Make the value that starts at `part`, and add it to its parent."""
    start, end, is_container, is_open = part.start(), len(part.string), mark in b"[{", True
    if not is_container:
        end = part.end(1 if part[1] else 0)
        is_open = not part[2] if part[1] else end == len(part.string)
    if parent is None:
        return Value((), "", start, end, mark, is_container, is_open, [])
    name = len(parent.children) if key is None else key
    pointer = f"{parent.pointer}/{str(name).replace('~', '~0').replace('/', '~1')}"
    value = Value((*parent.path, name), pointer, start, end, mark, is_container, is_open, [])
    parent.children.append(value)
    return value
