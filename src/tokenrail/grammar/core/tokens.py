"""Parts of a grammar that read one token by its id, whatever it spells.

Endings are planned as bytes. In those, such a token stands as `marked(token)`, which no text holds.
"""

import re
from collections.abc import Iterable

import numpy as np

from tokenrail.grammar.core.lexemes import CLOSED, Ending, Lexeme, Moves
from tokenrail.grammar.core.machine import Continuation, Position, Step, Symbol, merged
from tokenrail.grammar.core.words import Words

# No UTF-8 has this byte.
MARK = 0xFF
MARKED = re.compile(rb"\xff(\d+);")


def marked(token: int) -> bytes:
    return b"\xff%d;" % token


class OneToken(Lexeme):
    """A lexeme that reads any one of the sorted `ids`. A plan takes `planned`."""

    __slots__ = ("_planned", "ids")

    def __init__(self, ids: np.ndarray, planned: int) -> None:
        super().__init__()
        self.ids, self._planned = ids, marked(planned)

    def has(self, token: int) -> bool:
        place = self.ids.searchsorted(token)
        return bool(place < len(self.ids) and self.ids[place] == token)

    def _find_moves(self) -> Moves:
        rest = Words([(self._planned[1:], CLOSED.label)]).offering()
        return [(self._planned[:1], rest)]

    def endings(self, at_least: int = 0) -> Iterable[Ending]:
        return [(self._planned, CLOSED.label)]


class TokenSet(Symbol):
    """The symbol of a `OneToken`."""

    __slots__ = ("_lexeme", "_planned")

    def __init__(self, ids: np.ndarray, planned: int) -> None:
        self._lexeme, self._planned = OneToken(ids, planned), planned

    def start(self, then: Continuation) -> Iterable[Step]:
        return [(self._lexeme, then)]

    def shortest(self) -> bytes:
        return marked(self._planned)


def after_token(
    position: Position, token: int, data: bytes, spelling: bytes, text: bytearray
) -> Position | None:
    """Like `Position.after`, with the token read both by its id and as its `data`, if any."""
    as_text = position.after(data, text) if data and MARK not in data else None
    waiting = [
        then
        for lexeme, thens in position.threads.items()
        if type(lexeme) is OneToken and lexeme.has(token)
        for then in thens
    ]
    if not waiting:
        return as_text
    length = len(text)
    if as_text is None:
        text += spelling
    closures = position.closures
    begun = closures.checked(tuple(dict.fromkeys(waiting)), CLOSED.label, text)
    if as_text is not None:
        threads = merged(as_text.threads, begun.threads)
        return Position(threads, as_text.is_final or begun.is_final, closures)
    if begun.threads or begun.is_final:
        return Position(begun.threads, begun.is_final, closures)
    del text[length:]
    return None
