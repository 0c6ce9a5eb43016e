"""Between the event loop and the engine's thread."""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import TypeVar

import fastapi

from tokenrail.api.service import Service
from tokenrail.engine.request import Request
from tokenrail.server.errors import Refusal
from tokenrail.server.metrics import Metrics
from tokenrail.server.settings import ServerSettings
from tokenrail.types.results import Output, Piece

_CLIENT_CLOSED = 499
T = TypeVar("T")


class Dispatcher:
    def __init__(self, service: Service, settings: ServerSettings) -> None:
        self.service, self.settings = service, settings
        self.requests, self.tokenizer = service.requests, service.tokenizer
        self.metrics = Metrics(lambda: len(service.engine.running), self._waiting)
        # The samples that are being compiled, wait for a place, or have one.
        self.unfinished = 0

    def _waiting(self) -> int:
        engine = self.service.engine
        return max(self.unfinished - min(len(engine.running), engine.max_batch_size), 0)

    def require_model(self, asked: str | None) -> None:
        name = self.settings.served_model_name
        if asked and asked != name:
            raise Refusal(f"The model {asked!r} is not served here. Use {name!r}.", "model", 404)

    async def prepare(
        self, build: Callable[[], list[Request]], prompts: int, n: int, client: fastapi.Request
    ) -> list[Request]:
        """Check the limits, and then tokenise and compile on a thread, away from the batch."""
        settings = self.settings
        if n > settings.max_n:
            raise Refusal(
                f"n is above the limit of {settings.max_n} (--max-n). Ask for fewer.", "n"
            )
        if not 0 < prompts <= settings.max_prompts:
            raise Refusal(
                f"Send from 1 to {settings.max_prompts} prompts (--max-prompts) in one request.",
                "prompt",
            )
        if self._waiting() + prompts * n > settings.max_queue:
            raise Refusal(
                f"The queue holds {settings.max_queue} samples (--max-queue). Try later, or send "
                "fewer.",
                status=429,
            )
        self.unfinished += prompts * max(n, 0)
        try:
            return await _unless_gone(client, self.service.prepare_async(build))
        except RecursionError:
            raise Refusal("The request is nested too deeply. Flatten it.") from None
        finally:
            self.unfinished -= prompts * max(n, 0)

    async def pieces(self, requests: list[Request], is_streamed: bool) -> AsyncGenerator[Piece]:
        """Closing the generator frees the requests' places."""
        started, left = time.monotonic(), sum(request.params.n for request in requests)
        self.metrics.prompt_tokens.inc(sum(len(request.prompt) for request in requests))
        self.unfinished += left
        pieces = self.service.pieces_async(requests, is_streamed)
        try:
            while left:
                piece = await anext(pieces)
                self.metrics.output_tokens.inc(len(piece.token_ids))
                if output := piece.output:
                    left, self.unfinished = left - 1, self.unfinished - 1
                    labels = output.finish_reason, str(output.valid).lower()
                    self.metrics.outputs.labels(*labels).inc()
                    self.metrics.seconds.observe(time.monotonic() - started)
                    if output.finish_reason == "error" and output.valid is None:
                        raise Refusal(f"Generation failed: {output.error}.", status=422)
                yield piece
        finally:
            self.unfinished -= left
            await pieces.aclose()

    async def outputs(self, requests: list[Request], client: fastapi.Request) -> list[Output]:
        """All samples, those of the first prompt first, unless the client leaves."""

        async def collect() -> list[Output]:
            async with contextlib.aclosing(self.pieces(requests, is_streamed=False)) as pieces:
                ended = {piece.index: piece.output async for piece in pieces if piece.output}
            return [ended[index] for index in sorted(ended)]

        return await _unless_gone(client, collect())


async def _unless_gone(client: fastapi.Request, awaitable: Awaitable[T]) -> T:
    """Its result. If the client leaves first, it is cancelled."""
    work, departure = asyncio.ensure_future(awaitable), asyncio.ensure_future(client.receive())
    try:
        await asyncio.wait([work, departure], return_when=asyncio.FIRST_COMPLETED)
        if not work.done():
            raise Refusal("The client closed the connection.", status=_CLIENT_CLOSED)
        return work.result()
    finally:
        work.cancel()
        departure.cancel()
