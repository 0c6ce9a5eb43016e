"""Threads that sessions take turns with, and a wait that ends when its work is cancelled."""

import collections
import concurrent.futures
import contextlib
import os
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from tokenrail.pacing import Cancelled, Job, checkpoint, current_meter

T = TypeVar("T")
Work = Callable[[], object]


class Cancellable(Job):
    """A job that can also be cancelled while it waits in `result_of`."""

    def __init__(self) -> None:
        super().__init__()
        self.cancellation: concurrent.futures.Future[None] = concurrent.futures.Future()

    def cancel(self) -> None:
        self.is_cancelled = True
        with contextlib.suppress(concurrent.futures.InvalidStateError):
            self.cancellation.set_result(None)


def result_of(future: concurrent.futures.Future[T]) -> T:
    """Wait for a future. If this thread's job is cancelled first, so is the future."""
    job = current_meter().job
    futures: list[concurrent.futures.Future[Any]] = [future]
    if isinstance(job, Cancellable):
        futures.append(job.cancellation)
    try:
        concurrent.futures.wait(futures, return_when=concurrent.futures.FIRST_COMPLETED)
        checkpoint(0)
        return future.result()
    finally:
        future.cancel()


class Workers:
    """At most `size` threads, which take one piece of work from each job in turn.

    They end when there is no work. The standard library's pool would not do: it serves work in
    order of arrival, and at exit it waits for a model that may never answer.
    """

    def __init__(self, size: int) -> None:
        self._size = size
        self._reset()

    def _reset(self) -> None:
        self._process, self._lock, self._threads = os.getpid(), threading.Lock(), 0
        self._waiting: dict[Job, collections.deque[Work]] = {}

    def add(self, job: Job, work: Work) -> None:
        """Have `work` done soon, unless its job is cancelled first."""
        if self._process != os.getpid():
            # A forked child has none of the threads.
            self._reset()
        with self._lock:
            self._waiting.setdefault(job, collections.deque()).append(work)
            if self._threads < self._size:
                threading.Thread(target=self._serve, name="tokenrail-remote", daemon=True).start()
                self._threads += 1

    def _serve(self) -> None:
        while taken := self._take():
            job, work = taken
            with contextlib.suppress(Cancelled), job.running():
                work()

    def _take(self) -> tuple[Job, Work] | None:
        """The next work, or None if this thread is to end."""
        with self._lock:
            while self._waiting:
                job = next(iter(self._waiting))
                queue = self._waiting.pop(job)
                if not job.is_cancelled:
                    work = queue.popleft()
                    if queue:
                        self._waiting[job] = queue
                    return job, work
            self._threads -= 1
            return None
