"""A loaded model behind its engine: what `LLM`, `AsyncLLM`, the server, batch and bench all use."""

import asyncio
import concurrent.futures
import contextlib
import functools
import os
import queue
import threading
import time
import weakref
from collections.abc import AsyncGenerator, Callable, Generator, Iterable
from typing import Any, TypeVar

from tokenrail import pacing
from tokenrail.config import EngineConfig
from tokenrail.engine.request import Request
from tokenrail.engine.submission import Submission
from tokenrail.errors import RequestError
from tokenrail.models.local.assembly import assemble
from tokenrail.tasks.generate import Finished, Steps, next_step, results_of
from tokenrail.types.results import Piece

T = TypeVar("T")
# After this long, getting a request ready makes way for the steps of the others.
_FOREGROUND_SECONDS = 0.05


class Service:
    """`requests` checks and compiles what a caller asks for, and `engine.submit` takes that."""

    def __init__(self, **settings: Any) -> None:
        self.tokenizer, self.backend, self.requests, self.engine = assemble(
            EngineConfig(**settings)
        )
        # The engine's thread would keep the model in memory, and be in a kernel at exit.
        self.close = weakref.finalize(self, self.engine.close)

    def prepare(self, build: Callable[[], T]) -> T:
        """Tokenise and compile on this thread."""
        with pacing.Job(time.monotonic() + _FOREGROUND_SECONDS).running():
            return build()

    async def prepare_async(self, build: Callable[[], T]) -> T:
        """The same on a new thread, as slow requests could fill a pool. Cancelling stops it."""
        pacing.make_way()
        job = pacing.Job(time.monotonic() + _FOREGROUND_SECONDS)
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

    def run(
        self, steps: Steps, watch: Callable[[Iterable[Piece], int], Iterable[Piece]] | None = None
    ) -> Any:
        """What `steps` returns. `watch` sees each step's outputs go by, and their number."""
        results = None
        while True:
            step = self.prepare(functools.partial(next_step, steps, results))
            if isinstance(step, Finished):
                return step.value
            with contextlib.closing(self.pieces(step, is_streamed=False)) as pieces:
                total = sum(request.params.n for request in step)
                results = results_of(step, watch(pieces, total) if watch else pieces)

    async def run_async(self, steps: Steps) -> Any:
        results = None
        while True:
            step = await self.prepare_async(functools.partial(next_step, steps, results))
            if isinstance(step, Finished):
                return step.value
            async with contextlib.aclosing(self.pieces_async(step, False)) as pieces:
                results = results_of(step, [piece async for piece in pieces])

    def pieces(self, requests: list[Request], is_streamed: bool) -> Generator[Piece, None, None]:
        """Submit the requests, and wait for their pieces. Closing the generator cancels them."""
        arrived: queue.SimpleQueue[Piece] = queue.SimpleQueue()
        submission, process = self.engine.submit(requests, arrived.put, is_streamed), os.getpid()
        unfinished = len(submission.samples)
        try:
            while unfinished:
                piece = arrived.get()
                unfinished -= piece.output is not None
                yield piece
                if unfinished and process != os.getpid():
                    raise RequestError("A stream cannot go on in a forked child. Start it there.")
        finally:
            submission.cancel()
            if unfinished and self.engine.has_shared_weights:
                self.engine.wait_for_step()
        _raise_if_nothing_is_left(submission)

    async def pieces_async(
        self, requests: list[Request], is_streamed: bool
    ) -> AsyncGenerator[Piece, None]:
        """The same for an event loop. Cancelling the task that waits cancels the requests too."""
        loop = asyncio.get_running_loop()
        arrived: asyncio.Queue[Piece] = asyncio.Queue()
        submission = self.engine.submit(
            requests,
            lambda piece: loop.call_soon_threadsafe(arrived.put_nowait, piece),
            is_streamed,
        )
        unfinished = len(submission.samples)
        try:
            while unfinished:
                piece = await arrived.get()
                unfinished -= piece.output is not None
                yield piece
        finally:
            submission.cancel()
        _raise_if_nothing_is_left(submission)


def _raise_if_nothing_is_left(submission: Submission) -> None:
    """If the model failed for every sample, its own exception says most, and no result is lost."""
    if submission.model_error and submission.model_failures == len(submission.samples):
        raise submission.model_error
