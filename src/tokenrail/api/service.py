"""An engine that runs on a thread of its own, for callers that must not wait for it."""

import logging
import threading
from collections.abc import Callable

from tokenrail.api.llm import LLM
from tokenrail.engine.request import Request
from tokenrail.engine.sequence import Sequence
from tokenrail.engine.streaming import Streamer
from tokenrail.types.results import Piece

logger = logging.getLogger("tokenrail")


class Service:
    def __init__(self, llm: LLM) -> None:
        self.llm, self.requests, self.engine = llm, llm._requests, llm._engine
        self._wake = threading.Event()
        self._is_closed = False
        self._thread = threading.Thread(target=self._run, name="tokenrail-engine", daemon=True)
        self._thread.start()

    def submit(
        self, requests: list[Request], send: Callable[[Piece], object], is_streamed: bool
    ) -> Callable[[], None]:
        """Start the requests, and return what cancels them.

        `send` is called on the engine's thread. A piece's `index` counts over all the samples.
        """
        sequences = [
            Sequence(request, index) for request in requests for index in range(request.params.n)
        ]
        for index, sequence in enumerate(sequences):
            sequence.listener = Streamer(send, index, is_streamed)
        self.engine.add(sequences)
        self._wake.set()
        return lambda: self.engine.cancel(sequences)

    def close(self) -> None:
        self._is_closed = True
        self._wake.set()
        self._thread.join()

    def _run(self) -> None:
        while self._wake.wait() and not self._is_closed:
            self._wake.clear()
            while (self.engine.waiting or self.engine.running) and not self._is_closed:
                try:
                    self.engine.step()
                except Exception:
                    logger.exception("A step failed, and its requests with it.")
