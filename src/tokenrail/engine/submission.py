"""One call of `Engine.submit`, and the one way out for its samples."""

import logging
from collections.abc import Callable

from tokenrail import pacing
from tokenrail.engine.callers import Item
from tokenrail.engine.request import Request
from tokenrail.sampling.draws import seed_for
from tokenrail.types.results import Output, Piece

logger = logging.getLogger("tokenrail")

# It is called on the engine's threads, and must not wait.
Listener = Callable[[Piece], object]


def _ignore(piece: Piece) -> None:
    pass


class Submission:
    """Some requests, and the listener for their pieces.

    A piece's `index` counts over all the samples, those of the first request first. `on_over` is
    called when the last sample ends or the submission is cancelled, and may be called again.
    """

    def __init__(
        self,
        requests: list[Request],
        listener: Listener,
        is_streamed: bool,
        item: Item,
        is_whole_call: bool,
        on_over: Callable[["Submission"], object],
    ) -> None:
        self._listener, self.is_streamed, self._on_over = listener, is_streamed, on_over
        # A submission that is a whole call has a caller and an item that end with it.
        self.item, self.is_whole_call = item, is_whole_call
        # Drawn now, on the submitting thread, so that `torch.manual_seed` decides them.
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
        # Whether it is cancelled, or all its samples have ended.
        self.is_over = not self._unfinished

    def cancel(self) -> None:
        """End the unfinished samples. Any thread may call it, or the collector. It never waits."""
        if not self.is_over:
            self.job.is_cancelled = self.is_over = True
            self._on_over(self)

    def send(self, piece: Piece) -> None:
        """Hand a piece to the listener, unless its sample has had its piece with an `output`."""
        listener = self._listener
        # `pop` is atomic, so of two threads that end a sample only one goes on.
        take = self._unfinished.pop if piece.output else self._unfinished.get
        if not take(piece.index, False):
            return
        # Before the listener hears of it, so that its next call finds the engine idle.
        if not self._unfinished:
            # A listener may hold its submission, and in a cycle the requests would outlive it.
            self.is_over, self._listener = True, _ignore
            self._on_over(self)
        try:
            listener(piece)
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
