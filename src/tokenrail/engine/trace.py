"""How sure the model was along an output, and where the budget overruled it.

An offset here counts only the bytes that are not blank, so it outlasts a change of layout.
"""

from typing import NamedTuple

from tokenrail.grammar.core.lexemes import BLANKS

# No JSON has this byte, so it differs from whatever was written.
UNKNOWN_WISH = b"\xff"


def solid(data: bytes | bytearray) -> bytes:
    return bytes(data.translate(None, BLANKS))


class Draw(NamedTuple):
    offset: int
    # Of the token that was drawn, among those that the mask allowed.
    logprob: float
    # The log of the probability that the mask left.
    kept: float


class Push(NamedTuple):
    """The model wished for these bytes, and got `written` others."""

    offset: int
    wished: bytes
    written: int


class Trace:
    def __init__(self) -> None:
        self.draws: list[Draw] = []
        self.pushes: list[Push] = []
        self._size = 0
        # What lies before this is being written again, and has its entries already.
        self._known = 0

    def add(self, data: bytes, logprob: float | None, wished: bytes | None, kept: float) -> None:
        size = len(solid(data))
        if self._size >= self._known:
            if logprob is not None:
                self.draws.append(Draw(self._size, logprob, kept))
            if wished is not None:
                self.pushes.append(Push(self._size, solid(wished), size))
        self._size += size

    def go_back(self, written: bytearray, kept: bytes | bytearray, dropped: bytes) -> None:
        """The output is now `written`, and is to grow into `kept`. `dropped` was cut off there."""
        self._size, self._known = len(solid(written)), len(solid(kept))
        self.draws = [draw for draw in self.draws if draw.offset < self._known]
        self.pushes = [push for push in self.pushes if push.offset < self._known]
        if dropped:
            self.pushes.append(Push(self._known, solid(dropped), 0))
