"""Caches that live only as long as one text does, in place of those that all requests share."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from tokenrail.grammar.core.machine import Closures

_Kept = TypeVar("_Kept")


class Scope:
    """Holds the recognizers, compiled constraints, closures and scans that rest on one text.

    No shared cache may point to any of them, or it would keep the text in memory.
    """

    def __init__(self) -> None:
        self.closures = Closures()
        self._kept: dict[Hashable, Any] = {}

    def cached(self, make: Callable[..., _Kept], *arguments: Hashable) -> _Kept:
        """`make(*arguments)`, which is called once for equal arguments."""
        key = (make, *arguments)
        if key not in self._kept:
            self._kept.setdefault(key, make(*arguments))
        return self._kept[key]
