"""Threads that do each sample's own work, so that the engine can leave a slow one behind.

A mask, a plan or a user's validator can take any time. One helper works through a round's
submissions in turn. If it stays on one for too long, it keeps that one, and another helper takes
over the rest.
"""

import collections
import enum
import functools
import logging
import math
import queue
import threading
import time
from collections.abc import Callable

from tokenrail import pacing
from tokenrail.engine.sample import Sample
from tokenrail.engine.submission import Submission
from tokenrail.errors import describe

logger = logging.getLogger("tokenrail")

# How long one submission's work may hold up another caller, and the rest of its own call. To leave
# it behind costs a thread and a smaller batch, which its own call gains little from.
_PATIENCE_SECONDS, _PATIENCE_WITHIN_A_CALL = 0.01, 0.2
_MOST_IDLE_THREADS = 2
Work = Callable[[Sample], None]
_Turns = collections.deque[tuple[Submission, list[Sample]]]


class Waiting(enum.Enum):
    """Who is held up by the submission that a helper is working on."""

    NOBODY = enum.auto()
    SAME_CALLER = enum.auto()
    OTHERS = enum.auto()


class Helpers:
    """A pool of helper threads.

    `wake_engine` is called when a submission that was left behind is ready again.
    """

    def __init__(self, wake_engine: Callable[[], object]) -> None:
        self._wake_engine = wake_engine
        # The inbox of each thread that has nothing to do.
        self._idle: list[queue.SimpleQueue] = []
        self._most_idle = _MOST_IDLE_THREADS

    def run(self, samples: list[Sample], work: Work, who_waits: Callable[[], Waiting]) -> None:
        """Do `work` for each sample. A submission that was left behind still `is_busy`."""
        by_submission = collections.defaultdict(list)
        for sample in samples:
            by_submission[sample.submission].append(sample)
            sample.submission.is_busy, sample.submission.job.background_from = True, math.inf
        turns = collections.deque(by_submission.items())
        while turns:
            self._wait_while_quick(turns, work, who_waits)
        for submission in by_submission:
            if submission.is_busy:
                submission.job.background_from = time.monotonic()

    def _wait_while_quick(
        self, turns: _Turns, work: Work, who_waits: Callable[[], Waiting]
    ) -> None:
        done: queue.SimpleQueue = queue.SimpleQueue()
        self._start(functools.partial(self._take_turns, turns, work), done)
        left, stalled_seconds = None, 0.0
        while True:
            if len(turns) != left:
                left, stalled_seconds = len(turns), 0.0
            elif (waiting := who_waits()) is Waiting.OTHERS or (
                waiting is Waiting.SAME_CALLER and stalled_seconds >= _PATIENCE_WITHIN_A_CALL
            ):
                return
            try:
                return done.get(timeout=_PATIENCE_SECONDS)
            except queue.Empty:
                stalled_seconds += _PATIENCE_SECONDS

    def _take_turns(self, turns: _Turns, work: Work) -> None:
        while True:
            try:
                submission, samples = turns.popleft()
            except IndexError:
                return
            with submission.job.running():
                for sample in samples:
                    _isolated(sample, work)
            submission.is_busy = False
            if submission.job.background_from != math.inf:
                self._wake_engine()

    def _start(self, task: Callable[[], None], done: queue.SimpleQueue) -> None:
        inbox: queue.SimpleQueue = queue.SimpleQueue()
        if self._idle:
            inbox = self._idle.pop()
        else:
            thread = threading.Thread(None, self._serve, "tokenrail-helper", (inbox,), daemon=True)
            try:
                thread.start()
            except RuntimeError:
                # The process may have no more threads. Waiting is better than failing.
                task()
                return done.put(None)
        inbox.put((task, done))

    def _serve(self, inbox: queue.SimpleQueue) -> None:
        stays = True
        while stays and (order := inbox.get()):
            task, done = order
            task()
            del task, order
            if stays := len(self._idle) < self._most_idle:
                self._idle.append(inbox)
            done.put(None)

    def close(self) -> None:
        self._most_idle = 0
        while self._idle:
            self._idle.pop().put(None)


def _isolated(sample: Sample, work: Work) -> None:
    """Do one sample's work. Whatever that raises ends that sample alone."""
    try:
        if not sample.submission.job.is_cancelled:
            work(sample)
    except pacing.Cancelled:
        pass
    except BaseException as error:
        logger.exception("A request failed.")
        sample.fail(describe(error))
