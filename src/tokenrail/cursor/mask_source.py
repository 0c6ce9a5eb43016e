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
    """Feeds an output's tokens to a back end's matcher.

    Once that refuses a token, it has no say until a rollback.
    """

    def __init__(self, source: MaskSource, taken: int = 0) -> None:
        self._source, self._taken = source, taken

    def narrow(self, words: np.ndarray, length: int) -> None:
        """Take from `words` the tokens that the back end forbids, unless that would leave none."""
        if self._taken == length and words.any():
            narrowed = np.zeros_like(words)
            self._source.fill(narrowed)
            narrowed &= words
            if narrowed.any():
                words[:] = narrowed

    def accept(self, token: int, length: int) -> None:
        if self._taken == length and self._source.accept(token):
            self._taken += 1

    def rollback_to(self, length: int) -> None:
        if length < self._taken:
            self._source.rollback(self._taken - length)
            self._taken = length

    def fork(self) -> "Follower":
        return Follower(self._source.fork(), self._taken)
