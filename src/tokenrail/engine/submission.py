"""One call of `Engine.submit`, and the one way out for its samples."""

import logging
from collections.abc import Callable

from tokenrail import pacing
from tokenrail.engine.request import Request
from tokenrail.sampling.draws import seed_for
from tokenrail.types.results import Output, Piece

logger = logging.getLogger("tokenrail")

# It is called on the engine's threads, and must not wait.
Listener = Callable[[Piece], object]


class Submission:
    """A piece's `index` counts over all its samples, those of the first request first."""

    def __init__(
        self,
        requests: list[Request],
        listener: Listener,
        is_streamed: bool,
        wake_engine: Callable[[], object],
    ) -> None:
        self._listener, self.is_streamed, self._wake_engine = listener, is_streamed, wake_engine
        # Drawn now, on the caller's thread, so that `torch.manual_seed` decides them.
        self.samples = [
            (request, seed_for(request.params.seed, index))
            for request in requests
            for index in range(request.params.n)
        ]
        self._unfinished = dict.fromkeys(range(len(self.samples)), True)
        # How many of the samples have had a place in the batch.
        self.started = 0
        self.job = pacing.Job()
        # While a helper works on its samples, the engine leaves their sequences alone.
        self.is_busy = False
        # What the model raised, and for how many samples.
        self.model_error: BaseException | None = None
        self.model_failures = 0

    @property
    def is_over(self) -> bool:
        return self.job.is_cancelled or not self._unfinished

    def cancel(self) -> None:
        """Any thread may call it at any time, even from the collector. It never waits."""
        if not self.is_over:
            self.job.is_cancelled = True
            self._wake_engine()

    def send(self, piece: Piece) -> None:
        """Each sample's piece with an `output` is sent exactly once."""
        # `pop` is atomic, so of two threads that end a sample only one goes on.
        take = self._unfinished.pop if piece.output else self._unfinished.get
        if not take(piece.index, False):
            return
        try:
            self._listener(piece)
        except BaseException:
            if not self.job.is_cancelled:
                logger.exception("A request's listener failed, so the request is cancelled.")
            self.cancel()

    def fail(self, index: int, error: str) -> None:
        """End a sample with nothing but `error`, unless it has ended."""
        valid = False if self.samples[index][0].reply.is_judged else None
        output = Output("", [], "error", valid=valid, error=error)
        self.send(Piece("", "", [], None, index, output))

    def fail_rest(self, error: str) -> None:
        for index in list(self._unfinished):
            self.fail(index, error)
