"""The public face of a cursor, for a sampling loop that is not tokenrail's."""

import operator
from typing import Any

import numpy as np

from tokenrail.cursor.cursor import Cursor
from tokenrail.errors import RequestError


class Matcher:
    """Follows one output through a constraint: fill a mask, draw a token, accept it."""

    def __init__(self, cursor: Cursor, words: int) -> None:
        self._cursor, self._words = cursor, words
        # The last tensor's row, as an array. Making that view takes as long as a quick mask.
        self._view: tuple[Any, tuple, np.ndarray] | None = None

    def fill_bitmask(self, bitmask: Any, row: int = 0) -> None:
        """Overwrite `row` of an int32 tensor on the CPU with the tokens that may come next."""
        view = self._view
        if view and view[0] is bitmask and view[1] == (row, bitmask.data_ptr(), bitmask.shape):
            self._cursor.fill(view[2])
            return
        try:
            words = (bitmask if isinstance(bitmask, np.ndarray) else bitmask.numpy())[row]
            is_usable = words.dtype == np.int32 and len(words) >= self._words
        except (AttributeError, IndexError, TypeError):
            is_usable = False
        if not is_usable:
            raise RequestError(
                f"bitmask must be an int32 tensor on the CPU with a row {row} "
                f"and at least {self._words} columns."
            )
        if not isinstance(bitmask, np.ndarray):
            self._view = bitmask, (row, bitmask.data_ptr(), bitmask.shape), words
        self._cursor.fill(words)

    def accept(self, token: int) -> bool:
        """Take `token` if the constraint allows it here. Otherwise nothing changes."""
        return self._cursor.accept(operator.index(token))

    def rollback(self, count: int = 1) -> None:
        """Undo the last `count` accepted tokens."""
        self._cursor.rollback(count)

    def fork(self) -> "Matcher":
        """An independent matcher at the same place."""
        return Matcher(self._cursor.fork(), self._words)
