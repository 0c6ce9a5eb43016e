"""How sure the model was along an output, and where the budget overruled it.

An offset here counts only the bytes that are not blank, so it outlasts a change of layout.
"""

from typing import NamedTuple

from tokenrail.grammar.core.lexemes import BLANKS
from tokenrail.types.results import Logprob

# No JSON has this byte, so it differs from whatever was written.
UNKNOWN_PREFERENCE = b"\xff"


def without_blanks(data: bytes | bytearray) -> bytes:
    return bytes(data.translate(None, BLANKS))


# A token that the model chose: its offset, its logprob among the tokens that the mask allowed, and
# the log of the probability that the mask left. It is a plain tuple, as every draw makes one.
Draw = tuple[int, float, float]


class Override(NamedTuple):
    """A place where the budget overruled the model.

    The model would have written `preferred`, and got `written` other bytes.
    """

    offset: int
    preferred: bytes
    written: int


class Trace:
    """The draws and overrides of one output."""

    def __init__(self) -> None:
        self.draws: list[Draw] = []
        self.overrides: list[Override] = []
        # If there are logprobs: those of the drawn tokens, by offset.
        self._logprobs: dict[int, Logprob] = {}
        self._size = 0
        # What lies before this is being written again, and has its entries already.
        self._known = 0

    def add(self, data: bytes, logprob: float | None, preferred: bytes | None, kept: float) -> None:
        size = len(without_blanks(data))
        if self._size >= self._known:
            if logprob is not None:
                self.draws.append((self._size, logprob, kept))
            if preferred is not None:
                self.overrides.append(Override(self._size, without_blanks(preferred), size))
        self._size += size

    def keep_logprob(self, logprob: Logprob) -> None:
        """Keep the entry of the drawn token that is to be added next."""
        self._logprobs[self._size] = logprob

    def logprob_within(self, data: bytes) -> Logprob | None:
        """The entry of the first draw that began in `data`, which is to be added once again."""
        offsets = range(self._size, self._size + len(without_blanks(data)))
        return next(filter(None, map(self._logprobs.get, offsets)), None)

    def add_step(self, size: int, logprob: float | None, kept: float) -> None:
        """Add a drawn token and the forced ones after it, in an output that has never gone back."""
        if logprob is not None:
            self.draws.append((self._size, logprob, kept))
        self._size += size

    def go_back(self, written: bytearray, kept: bytes | bytearray, dropped: bytes) -> None:
        """Follow a retreat to the text `written`, which is to grow into `kept`.

        `dropped` is what was cut off after `kept`.
        """
        self._size, self._known = len(without_blanks(written)), len(without_blanks(kept))
        self.draws = [draw for draw in self.draws if draw[0] < self._known]
        self.overrides = [override for override in self.overrides if override.offset < self._known]
        self._logprobs = {at: each for at, each in self._logprobs.items() if at < self._known}
        if dropped:
            self.overrides.append(Override(self._known, without_blanks(dropped), 0))
