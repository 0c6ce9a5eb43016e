"""Waits that Ctrl-C ends on every system."""

import contextlib
import queue
from typing import TypeVar

T = TypeVar("T")

_WAKE_SECONDS = 0.2


def next_from(items: queue.SimpleQueue[T]) -> T:
    """Wait for a queue's next item. On Windows no signal ends a wait, so this wakes to hear one."""
    while True:
        with contextlib.suppress(queue.Empty):
            return items.get(timeout=_WAKE_SECONDS)
