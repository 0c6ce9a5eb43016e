"""What run-time checks need to know about the text so far."""

import itertools
import threading
from collections.abc import Collection, Hashable

from tokenrail.pacing import checkpoint

_QUOTE, _BACKSLASH = b'"\\'
_BARE = frozenset(b"+-.0123456789Eaeflnrstu")
# Outputs on several threads may grow one set.
_growing = threading.RLock()


class Seen:
    """An immutable set that grows in constant time, by sharing one dict with its ancestors."""

    __slots__ = ("_order", "_size")

    def __init__(self, order: dict[Hashable, int] | None = None) -> None:
        self._order = order or {}
        self._size = len(self._order)

    def __contains__(self, key: object) -> bool:
        return self._order.get(key, self._size) < self._size

    @property
    def superset(self) -> Collection[Hashable]:
        """These keys, and perhaps some that a fork has added."""
        return self._order

    def plus(self, key: Hashable) -> "Seen":
        order = self._order
        with _growing:
            if order.get(key) != self._size:
                if len(order) != self._size or not order:
                    order = dict(itertools.islice(order.items(), self._size))
                order[key] = self._size
        larger = Seen(order)
        larger._size = self._size + 1
        return larger


def _opening_quote(text: bytearray, end: int) -> int:
    start = text.rfind(_QUOTE, 0, end)
    # Inside a string every quote is escaped, and no backslash comes before the first.
    while start > 0 and text[start - 1] == _BACKSLASH:
        start = text.rfind(_QUOTE, 0, start)
    return start


def open_string(text: bytearray) -> bytes:
    """The bytes so far of the string that `text` ends inside."""
    return bytes(text[_opening_quote(text, len(text)) + 1 :])


def last_bare(text: bytearray) -> bytearray:
    """The number or constant that `text` ends with or inside, if any."""
    start = len(text)
    while start and text[start - 1] in _BARE:
        start -= 1
    return text[start:]


def last_value(text: bytearray) -> bytearray:
    """The JSON value that `text` ends with."""
    start, depth = len(text), 0
    if text[-1] in _BARE:
        return last_bare(text)
    while True:
        start -= 1
        if text[start] == _QUOTE:
            start = _opening_quote(text, start)
        else:
            depth += (text[start] in b"]}") - (text[start] in b"[{")
        if depth == 0:
            checkpoint((len(text) - start) // 64)
            return text[start:]
