"""A part of an output that a validator reads when it ends."""

from collections.abc import Callable, Iterable

from tokenrail.grammar.core.machine import (
    CHECK_MARGIN,
    DEAD_END,
    OPAQUE,
    Continuation,
    Step,
    Symbol,
    Then,
)


class Judged(Symbol):
    """A symbol whose texts are those of `inner` for which `passes` holds."""

    __slots__ = ("inner", "passes")

    def __init__(self, inner: Symbol, passes: Callable[[str], bool]) -> None:
        self.inner, self.passes = inner, passes

    def start(self, then: Continuation) -> Iterable[Step]:
        return [(None, _Beginning(self, then))]

    def shortest(self) -> bytes:
        return self.inner.shortest()


class _Beginning(Then):
    """Notes where a judged part begins. It is a check only to see the text, and refuses nothing."""

    __slots__ = ("_symbol", "_then")
    is_check = True

    def __init__(self, symbol: Judged, then: Continuation) -> None:
        super().__init__(symbol.inner, _Verdict(symbol, 0, then))
        self._symbol, self._then = symbol, then

    def settle(self, text: bytearray) -> Continuation:
        return Then(self._symbol.inner, _Verdict(self._symbol, len(text), self._then))


class _Verdict(Then):
    """Runs a judged part's validator where the part ends."""

    __slots__ = ("_start", "_symbol")
    is_check = True

    def __init__(self, symbol: Judged, start: int, then: Continuation) -> None:
        super().__init__(None, then)
        self._symbol, self._start = symbol, start
        self.pending |= OPAQUE | DEAD_END

    def settle(self, text: bytearray) -> Continuation | None:
        return self if self._symbol.passes(text[self._start :].decode(errors="replace")) else None

    def owed(self) -> tuple[int, Continuation]:
        return CHECK_MARGIN, self.then
