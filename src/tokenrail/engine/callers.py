"""Who a submission is for: a caller is one call of a user's, and an item one text of that call."""

import itertools
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch

if TYPE_CHECKING:
    from tokenrail.engine.submission import Submission


class Caller:
    """One call of a user's, which may make any number of submissions, from any thread."""

    def __init__(
        self,
        threads: int,
        autocast: torch.dtype | None,
        on_close: Callable[["Caller"], object],
        on_item_close: Callable[["Item"], object],
    ) -> None:
        # torch keeps these two for each thread, so they are those of the thread that called.
        self.threads, self.autocast = threads, autocast
        self._on_close, self._on_item_close = on_close, on_item_close
        self._numbers = itertools.count()
        self.is_closed = False
        # The open items that have submitted anything. For the engine's thread alone.
        self.items: set[Item] = set()

    def open_item(self) -> "Item":
        """Begin an item. Those that were opened earlier are served first."""
        return Item(self, next(self._numbers), self._on_item_close)

    def close(self) -> None:
        """End the call and its items, and cancel what is left of them.

        Any thread may call it, any number of times, even from the collector. It never waits.
        """
        if not self.is_closed:
            self.is_closed = True
            self._on_close(self)


class Item:
    """The submissions for one text. Their requests' shared prefixes stay cached until `close`."""

    def __init__(self, caller: Caller, number: int, on_close: Callable[["Item"], object]) -> None:
        self.caller, self.number, self._on_close = caller, number, on_close
        self._is_closed = False
        # Those that are not over. For the engine's thread alone.
        self.submissions: set[Submission] = set()

    @property
    def is_closed(self) -> bool:
        return self._is_closed or self.caller.is_closed

    def close(self) -> None:
        """End the item and cancel what is left of it, under the rules of `Caller.close`."""
        if not self.is_closed:
            self._is_closed = True
            self._on_close(self)
