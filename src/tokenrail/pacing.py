"""Long work in Python that can be cancelled, and that makes way for the model's steps.

Threads share the interpreter's lock, so a slow grammar on one would slow every step on another.
Loops whose length a user controls therefore call `checkpoint`. Whatever they cache must stay
right when it raises.
"""

import contextlib
import functools
import math
import threading
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

# While a step is under way, the jobs in the background get about a fifth of the time between them.
_WORK_SECONDS, _REST_SECONDS = 0.0005, 0.002


class Cancelled(BaseException):
    """Nobody waits for the result. It is no `Exception`, so that no fallback catches it."""


class Job:
    """The work for one caller. Any thread may set `is_cancelled` or `background_from`."""

    def __init__(self, background_from: float = math.inf) -> None:
        self.is_cancelled = False
        # The time of `time.monotonic` from which it makes way.
        self.background_from = background_from

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        _current.job = self
        try:
            yield
        finally:
            _current.job = None
            _in_background.discard(self)


class _Current(threading.local):
    job: Job | None = None


_current = _Current()
_in_background: set[Job] = set()
# Whoever is in the middle of a step.
steppers: set[object] = set()


def checkpoint() -> None:
    job = _current.job
    if job is None:
        return
    if job.is_cancelled:
        raise Cancelled
    if steppers and time.monotonic() > job.background_from:
        _in_background.add(job)
        time.sleep(_REST_SECONDS * len(_in_background))
        job.background_from = time.monotonic() + _WORK_SECONDS


if TYPE_CHECKING:
    cached_property = functools.cached_property
else:

    class cached_property:
        """In Python 3.11, `functools.cached_property` has one lock for all instances of a class."""

        def __init__(self, compute: Callable[[Any], Any]) -> None:
            self._compute, self.__doc__ = compute, compute.__doc__

        def __get__(self, instance: Any, owner: type | None = None) -> Any:
            if instance is None:
                return self
            return vars(instance).setdefault(self._compute.__name__, self._compute(instance))
