"""Between the event loop and the engine's thread."""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator, Callable

import fastapi

from tokenrail.api.service import Service
from tokenrail.engine.request import Request
from tokenrail.server.errors import Refusal
from tokenrail.server.metrics import Metrics
from tokenrail.server.settings import ServerSettings
from tokenrail.types.results import Output, Piece

_CLIENT_CLOSED = 499


class Dispatcher:
    def __init__(self, service: Service, settings: ServerSettings) -> None:
        self.service, self.settings = service, settings
        self.requests, self.tokenizer = service.requests, service.llm.tokenizer
        self.metrics = Metrics(service.engine)
        self._compiling = 0

    async def prepare(
        self, build: Callable[[], list[Request]], prompts: int, n: int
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
        if len(self.service.engine.waiting) + self._compiling + prompts * n > settings.max_queue:
            raise Refusal(
                f"The queue holds {settings.max_queue} samples (--max-queue). Try later, or send "
                "fewer.",
                status=429,
            )

        def build_and_survey() -> list[Request]:
            requests = build()
            # Schemas compile lazily; this does the rest now rather than in the decode loop.
            if requests[0].rails:
                _ = requests[0].rails.compiled.run_time_checks
            return requests

        self._compiling += prompts * max(n, 0)
        try:
            return await asyncio.to_thread(build_and_survey)
        except RecursionError:
            raise Refusal("The request is nested too deeply. Flatten it.") from None
        finally:
            self._compiling -= prompts * max(n, 0)

    async def pieces(self, requests: list[Request], is_streamed: bool) -> AsyncGenerator[Piece]:
        """Closing the generator frees the requests' slots."""
        loop, started = asyncio.get_running_loop(), time.monotonic()
        queue: asyncio.Queue[Piece] = asyncio.Queue()
        cancel = self.service.submit(
            requests, lambda piece: loop.call_soon_threadsafe(queue.put_nowait, piece), is_streamed
        )
        self.metrics.prompt_tokens.inc(sum(len(request.prompt) for request in requests))
        unfinished = sum(request.params.n for request in requests)
        try:
            while unfinished:
                piece = await queue.get()
                self.metrics.output_tokens.inc(len(piece.token_ids))
                if output := piece.output:
                    unfinished -= 1
                    self.metrics.outputs.labels(
                        output.finish_reason, str(output.valid).lower()
                    ).inc()
                    self.metrics.seconds.observe(time.monotonic() - started)
                    if output.finish_reason == "error" and output.valid is None:
                        raise Refusal(f"Generation failed: {output.error}.", status=422)
                yield piece
        finally:
            cancel()

    async def outputs(self, requests: list[Request], client: fastapi.Request) -> list[Output]:
        """All samples, those of the first prompt first, unless the client leaves."""

        async def collect() -> list[Output]:
            async with contextlib.aclosing(self.pieces(requests, is_streamed=False)) as pieces:
                ended = {piece.index: piece.output async for piece in pieces if piece.output}
            return [ended[index] for index in sorted(ended)]

        work, departure = asyncio.ensure_future(collect()), asyncio.ensure_future(client.receive())
        try:
            await asyncio.wait([work, departure], return_when=asyncio.FIRST_COMPLETED)
            if not work.done():
                raise Refusal("The client closed the connection.", status=_CLIENT_CLOSED)
            return work.result()
        finally:
            work.cancel()
            departure.cancel()
