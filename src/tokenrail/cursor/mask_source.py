"""The masks of another grammar back end."""

from typing import Protocol, Self

import numpy as np


class MaskSource(Protocol):
    """A back end's matcher. It supplies masks, and never sees a stop token."""

    def fill(self, words: np.ndarray) -> None:
        """Write the mask of the next token into the int32 array `words`."""

    def accept(self, token: int) -> bool: ...

    def rollback(self, count: int) -> None: ...

    def fork(self) -> Self: ...


class Follower:
    """Keeps a source beside an output. Once it refuses a token, it has no say until a rollback."""

    def __init__(self, source: MaskSource, taken: int = 0) -> None:
        self._source, self._taken = source, taken

    def narrow(self, words: np.ndarray, length: int) -> None:
        """The source may allow too much, so it only takes tokens away, and never the last."""
        if self._taken == length and words.any():
            own = np.zeros_like(words)
            self._source.fill(own)
            own &= words
            if own.any():
                words[:] = own

    def accept(self, token: int, length: int) -> None:
        if self._taken == length and self._source.accept(token):
            self._taken += 1

    def rollback_to(self, length: int) -> None:
        if length < self._taken:
            self._source.rollback(self._taken - length)
            self._taken = length

    def fork(self) -> "Follower":
        return Follower(self._source.fork(), self._taken)
