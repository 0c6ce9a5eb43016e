"""Between the event loop and the engine's thread."""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from typing import TypeVar

import fastapi

from tokenrail.api.service import Service, prepare_async
from tokenrail.engine.request import Request
from tokenrail.models.base import Answer
from tokenrail.server.errors import Refusal
from tokenrail.server.metrics import Metrics
from tokenrail.server.settings import ServerSettings
from tokenrail.tasks.driver import Call, Watcher
from tokenrail.types.results import Output, Piece

_CLIENT_CLOSED = 499
T = TypeVar("T")


class Dispatcher:
    """Takes every route's work to the model, under the same limits and metrics."""

    def __init__(self, service: Service, settings: ServerSettings) -> None:
        self.service, self.settings = service, settings
        self.model = model = service.local_model("The server")
        self.requests, self.tokenizer = model.requests, model.tokenizer
        self.metrics = Metrics(lambda: len(model.engine.running), self._waiting)
        # The samples or items that are being compiled, wait for a place, or have one.
        self.unfinished = 0

    def _waiting(self) -> int:
        engine = self.model.engine
        return max(self.unfinished - min(len(engine.running), engine.max_batch_size), 0)

    def require_model(self, asked: str | None) -> None:
        name = self.settings.served_model_name
        if asked and asked != name:
            raise Refusal(
                f"The model {asked!r} is not served here. Use {name!r}.",
                "model",
                404,
                "model_not_found",
            )

    @contextlib.contextmanager
    def _admitted(self, prompts: int, n: int, param: str) -> Iterator[None]:
        """Check the limits, and count the samples as unfinished meanwhile."""
        settings = self.settings
        if n > settings.max_n:
            raise Refusal(
                f"n is above the limit of {settings.max_n} (--max-n). Ask for fewer.", "n"
            )
        if not 0 < prompts <= settings.max_prompts:
            noun = "prompts" if param == "prompt" else param
            raise Refusal(
                f"Send from 1 to {settings.max_prompts} {noun} (--max-prompts) in one request.",
                param,
            )
        if self._waiting() + prompts * n > settings.max_queue:
            raise Refusal(
                f"The queue holds {settings.max_queue} samples (--max-queue). Try later, or send "
                "fewer.",
                status=429,
            )
        self.unfinished += prompts * max(n, 0)
        try:
            yield
        except RecursionError:
            raise Refusal("The request is nested too deeply. Flatten it.") from None
        finally:
            self.unfinished -= prompts * max(n, 0)

    async def run_tasks(
        self, call: Call[T], client: fastapi.Request, items: int, param: str, n: int = 1
    ) -> T:
        """Do a call's tasks, unless the client leaves. Its `items` stand in the field `param`."""
        with self._admitted(items, n, param):
            return await _unless_gone(client, self.service.run_async(call, _Meter(self.metrics)))

    async def prepare(
        self, build: Callable[[], T], prompts: int, n: int, client: fastapi.Request
    ) -> T:
        """Check the limits, and then tokenise and compile on a thread, away from the batch."""
        with self._admitted(prompts, n, "prompt"):
            return await _unless_gone(client, prepare_async(build))

    async def pieces(self, requests: list[Request], is_streamed: bool) -> AsyncGenerator[Piece]:
        """Yield the pieces of all samples. Closing the generator frees the requests' places."""
        started, left = time.monotonic(), sum(request.params.n for request in requests)
        self.metrics.prompt_tokens.inc(sum(len(request.prompt) for request in requests))
        loop = asyncio.get_running_loop()
        arrived: asyncio.Queue[Piece] = asyncio.Queue()
        submission = self.model.engine.submit(
            requests,
            lambda piece: loop.call_soon_threadsafe(arrived.put_nowait, piece),
            is_streamed,
        )
        self.unfinished += left
        try:
            while left:
                piece = await arrived.get()
                self.metrics.output_tokens.inc(len(piece.token_ids))
                if output := piece.output:
                    left, self.unfinished = left - 1, self.unfinished - 1
                    self.metrics.count_output(output, time.monotonic() - started)
                    if output.finish_reason == "error" and output.valid is None:
                        raise Refusal(f"Generation failed: {output.error}.", status=422)
                yield piece
        finally:
            self.unfinished -= left
            submission.cancel()

    async def last_pieces(self, requests: list[Request], client: fastapi.Request) -> list[Piece]:
        """Wait for all samples, unless the client leaves. The first prompt's come first."""

        async def collect() -> list[Piece]:
            async with contextlib.aclosing(self.pieces(requests, is_streamed=False)) as pieces:
                ended = {piece.index: piece async for piece in pieces if piece.output}
            return [ended[index] for index in sorted(ended)]

        return await _unless_gone(client, collect())

    async def outputs(self, requests: list[Request], client: fastapi.Request) -> list[Output]:
        return [last.output for last in await self.last_pieces(requests, client) if last.output]


class _Meter(Watcher):
    """Counts the answers to a call's queries in the metrics."""

    def __init__(self, metrics: Metrics) -> None:
        self._metrics, self._started = metrics, time.monotonic()

    def answered(self, answer: Answer) -> None:
        self._metrics.prompt_tokens.inc(len(answer.result.prompt_token_ids))
        for output in answer.result.outputs:
            self._metrics.output_tokens.inc(len(output.token_ids))
            self._metrics.count_output(output, time.monotonic() - self._started)


async def _unless_gone(client: fastapi.Request, awaitable: Awaitable[T]) -> T:
    """Wait for a result. If the client leaves first, it is cancelled."""
    work, departure = asyncio.ensure_future(awaitable), asyncio.ensure_future(client.receive())
    try:
        await asyncio.wait([work, departure], return_when=asyncio.FIRST_COMPLETED)
        if not work.done():
            raise Refusal("The client closed the connection.", status=_CLIENT_CLOSED)
        return work.result()
    finally:
        work.cancel()
        departure.cancel()
