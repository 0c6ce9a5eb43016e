"""Long work in Python that can be cancelled, and that makes way for the model's steps.

Threads share the interpreter's lock, so a slow grammar on one would slow every step on another.
Loops whose length a user controls therefore call `checkpoint`. Whatever they cache must stay
right when it raises.

Each call also counts units of work, of about 10 microseconds. Limits are set in those and not in
seconds, so that no result depends on how busy the machine is.
"""

import contextlib
import functools
import math
import threading
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

# A job in the background works in slices. While others are served, all such jobs together get about
# a fifth of the time.
_SLICE_SECONDS, _REST_PER_WORK, _LONGEST_REST_SECONDS = 0.0005, 4, 0.2
# Others count as being served for this long after their last work, which bridges the gaps in it.
_LINGER_SECONDS = 0.05
NO_LIMIT = 1 << 62
# After this long, getting a request ready makes way for the steps of the others.
FOREGROUND_SECONDS = 0.05


class Cancelled(BaseException):
    """Ends work whose result nobody waits for. It is no `Exception`, so no fallback catches it."""


class OutOfWork(Cancelled):
    """Ends work that has passed its limit. Whoever set the limit turns it into an error."""


class Job:
    """The work for one caller. Any thread may set `is_cancelled` or `background_from`."""

    def __init__(self, background_from: float = math.inf) -> None:
        self.is_cancelled = False
        # The time of `time.monotonic` from which it makes way.
        self.background_from = background_from

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        meter = current_meter()
        outer, meter.job = meter.job, self
        try:
            yield
        finally:
            meter.job = outer
            _in_background.discard(self)


class Meter:
    """One thread's job, the work that the thread has done, and where that must stop."""

    __slots__ = ("job", "most_work", "work")

    def __init__(self) -> None:
        self.job: Job | None = None
        self.work, self.most_work = 0, NO_LIMIT


class _Current(threading.local):
    def __init__(self) -> None:
        self.meter = Meter()


def current_meter() -> Meter:
    return _current.meter


_current = _Current()
_in_background: set[Job] = set()
_in_foreground: set[object] = set()
_served_until = 0.0


def make_way() -> None:
    """Have the background jobs make way for a request that has just arrived or been served."""
    global _served_until
    _served_until = time.monotonic() + _LINGER_SECONDS


@contextlib.contextmanager
def foreground() -> Iterator[None]:
    """Have the background jobs make way for what runs inside."""
    _in_foreground.add(mark := object())
    try:
        yield
    finally:
        make_way()
        _in_foreground.discard(mark)


def forget_other_threads() -> None:
    """Forget the jobs of other threads, which a forked child does not have."""
    _in_foreground.clear()
    _in_background.clear()


def checkpoint(units: int = 1) -> None:
    """Count some work. Raise if it must stop, and rest if it runs in the background."""
    meter = _current.meter
    meter.work += units
    if meter.work > meter.most_work:
        raise OutOfWork
    job = meter.job
    if job is None:
        return
    if job.is_cancelled:
        raise Cancelled
    if (now := time.monotonic()) > job.background_from:
        _in_background.add(job)
        worked, count = now - job.background_from + _SLICE_SECONDS, len(_in_background)
        # With nobody to serve they still take turns, so that a new request is soon heard.
        is_serving = _in_foreground or now < _served_until
        if rest := worked * (_REST_PER_WORK * count if is_serving else count - 1):
            time.sleep(min(rest, _LONGEST_REST_SECONDS))
        job.background_from = time.monotonic() + _SLICE_SECONDS


if TYPE_CHECKING:
    cached_property = functools.cached_property
else:

    class cached_property:
        """A cached property with no lock. Python 3.11's has one for all instances of a class."""

        def __init__(self, compute: Callable[[Any], Any]) -> None:
            self._compute, self.__doc__ = compute, compute.__doc__

        def __get__(self, instance: Any, owner: type | None = None) -> Any:
            if instance is None:
                return self
            return vars(instance).setdefault(self._compute.__name__, self._compute(instance))
