"""A model, with the ways to wait for it: what `LLM`, `AsyncLLM`, the server and batch all use."""

import asyncio
import concurrent.futures
import contextlib
import functools
import os
import queue
import threading
import time
import weakref
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

from tokenrail import pacing
from tokenrail.config import EngineConfig
from tokenrail.errors import ConfigError, RequestError
from tokenrail.models.base import Answer, Session
from tokenrail.models.choice import open_model
from tokenrail.tasks.driver import Call, Driver, Outcome, Task, Watcher, raise_failure
from tokenrail.types.results import Piece
from tokenrail.waiting import next_from

if TYPE_CHECKING:
    from tokenrail.models.local.model import LocalModel

T = TypeVar("T")


class Service:
    """Holds a model, and runs calls on it from threads or an event loop.

    `settings` are the arguments of `LLM`.
    """

    def __init__(self, **settings: Any) -> None:
        self.config = EngineConfig(**settings)
        self.model = open_model(self.config)
        # The model's threads would keep it in memory, and be in a kernel at exit.
        self.close = weakref.finalize(self, self.model.close)

    def local_model(self, user: str) -> "LocalModel":
        """The model, for a `user` that works with its tokens."""
        from tokenrail.models.local.model import LocalModel

        if not isinstance(self.model, LocalModel):
            raise ConfigError(
                f"{user} needs a model that is loaded here. Give a hub name, a folder or a GGUF "
                "file, and no base_url."
            )
        return self.model

    def run(self, call: Call[T], watcher: Watcher | None = None) -> T:
        """Do a call on this thread, and give its value."""
        with self._driver(watcher) as (driver, wait):
            steps = driver.run(call)
            while not (value := _next_step(steps)):
                wait()
            return value[0]

    def outcomes(self, tasks: Iterable[Task[T]]) -> Generator[Outcome[T], None, None]:
        """Each task's outcome, in order, in bounded memory. Closing the generator cancels."""
        with self._driver(None) as (driver, wait):
            for outcome in driver.outcomes(tasks):
                if outcome is None:
                    wait()
                else:
                    yield outcome

    @contextlib.contextmanager
    def _driver(self, watcher: Watcher | None) -> Iterator[tuple[Driver, Callable[[], object]]]:
        """A driver, and a function that waits until it has more to do."""
        wakes: queue.SimpleQueue[None] = queue.SimpleQueue()
        driver = Driver(self.model, functools.partial(wakes.put, None), watcher)
        try:
            yield driver, functools.partial(next_from, wakes)
        finally:
            driver.close()
            driver.session.join()

    async def run_async(self, call: Call[T], watcher: Watcher | None = None) -> T:
        """Do a call without blocking the event loop. Cancelling the task cancels its work."""
        loop, has_work = asyncio.get_running_loop(), asyncio.Event()
        driver = Driver(self.model, lambda: loop.call_soon_threadsafe(has_work.set), watcher)
        with contextlib.closing(driver):
            step = functools.partial(_next_step, driver.run(call))
            while not (value := await prepare_async(step)):
                await has_work.wait()
                has_work.clear()
            return value[0]

    def pieces(self, prepared: Any) -> Generator[Piece, None, None]:
        """Stream a prepared query. Closing the generator cancels it."""
        arrived: queue.SimpleQueue[Piece | Answer] = queue.SimpleQueue()
        session, process = self._stream(prepared, arrived.put), os.getpid()
        try:
            while isinstance(event := next_from(arrived), Piece):
                yield event
                if process != os.getpid():
                    raise RequestError("A stream cannot go on in a forked child. Start it there.")
            session.finish(0)
        finally:
            session.close()
            session.join()
        _raise_what_spoilt(event)

    async def pieces_async(self, prepared: Any) -> AsyncGenerator[Piece, None]:
        """Like `pieces`, for an event loop.

        Cancelling the task that waits cancels the query too.
        """
        loop = asyncio.get_running_loop()
        arrived: asyncio.Queue[Piece | Answer] = asyncio.Queue()

        def put(event: Piece | Answer) -> None:
            loop.call_soon_threadsafe(arrived.put_nowait, event)

        with contextlib.closing(self._stream(prepared, put)):
            while isinstance(event := await arrived.get(), Piece):
                yield event
        _raise_what_spoilt(event)

    def _stream(self, prepared: Any, put: Callable[[Piece | Answer], object]) -> Session[Any]:
        session = self.model.open_session()
        session.submit(0, [prepared], lambda _, answer: put(answer), put)
        return session


def _next_step(steps: Generator[None, None, T]) -> tuple[T] | None:
    """The call's value if it has ended, and None if it has to wait."""
    try:
        return next(steps)
    except StopIteration as end:
        return (end.value,)


def _raise_what_spoilt(answer: Answer) -> None:
    if answer.refusal:
        raise answer.refusal
    raise_failure(answer.failure)


def prepare(build: Callable[[], T]) -> T:
    """Tokenise and compile on this thread, making way for the model's steps if that is slow."""
    with pacing.Job(time.monotonic() + pacing.FOREGROUND_SECONDS).running():
        return build()


async def prepare_async(build: Callable[[], T]) -> T:
    """Like `prepare`, on a new thread, as slow requests could fill a pool. Cancelling stops it."""
    pacing.make_way()
    job = pacing.Job(time.monotonic() + pacing.FOREGROUND_SECONDS)
    future: concurrent.futures.Future[T] = concurrent.futures.Future()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                with job.running():
                    future.set_result(build())
            except BaseException as error:
                future.set_exception(error)

    threading.Thread(target=run, name="tokenrail-prepare", daemon=True).start()
    try:
        return await asyncio.wrap_future(future)
    finally:
        job.is_cancelled = True
