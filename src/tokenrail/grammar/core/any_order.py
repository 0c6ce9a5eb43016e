"""Members that may come in any order, each at most once."""

from collections.abc import Iterable, Iterator

from tokenrail.grammar.core.lexemes import ENDLESS
from tokenrail.grammar.core.machine import Continuation, Step, Symbol, Then
from tokenrail.pacing import checkpoint


class AnyOrder(Symbol):
    """A symbol that reads `members` in any order, each at most once.

    `required` has a bit for each member that must come. `other` may come any number of times.

    With `is_ordered` they keep the order of `members` after all, and `other` comes last.
    """

    __slots__ = ("high", "is_ordered", "low", "members", "other", "required", "separator")

    def __init__(
        self,
        members: list[Symbol],
        required: int,
        other: Symbol | None,
        separator: Symbol,
        counts: tuple[int, int | None],
        is_ordered: bool,
    ) -> None:
        self.is_ordered = is_ordered
        self.members, self.required, self.other = members, required, other
        self.separator, (self.low, high) = separator, counts
        self.high = ENDLESS if high is None else high

    def start(self, then: Continuation) -> Iterable[Step]:
        return [(None, _Between(self, 0, 0, then))]

    def shortest(self) -> bytes:
        return self.missing(0, 0)

    def missing(self, used: int, count: int) -> bytes:
        """The text of the fewest members that let it end, after `count` others."""
        checkpoint(len(self.members) // 16)
        unused = [at for at in range(len(self.members)) if not used >> at & 1]
        unused.sort(key=lambda at: not self.required >> at & 1)
        owed = max((self.required & ~used).bit_count(), self.low - count)
        texts = [self.members[at].shortest() for at in unused[:owed]]
        separator = self.separator.shortest()
        return (separator if count and texts else b"") + separator.join(texts)


class _Between(Continuation):
    """What remains of an `AnyOrder` after the `used` members."""

    __slots__ = ("_count", "_symbol", "_then", "_used")

    def __init__(self, symbol: AnyOrder, used: int, count: int, then: Continuation) -> None:
        self._symbol, self._used, self._count, self._then = symbol, used, count, then
        self.pending = then.pending

    def follow(self, label: int) -> Iterator[Step]:
        symbol, used, count = self._symbol, self._used, self._count
        owed = symbol.required & ~used
        if not owed and count >= symbol.low:
            yield None, self._then
        has_room = count + owed.bit_count() < symbol.high
        choices = [(member, 1 << at) for at, member in enumerate(symbol.members)]
        for member, bit in [*choices, *([(symbol.other, 0)] if symbol.other else [])]:
            passed = bit - 1 if symbol.is_ordered else 0
            if not used & bit and not owed & passed and (has_room or owed & bit):
                after = _Between(symbol, used | bit | passed, count + 1, self._then)
                yield (symbol.separator, Then(member, after)) if count else (member, after)

    def owed(self) -> tuple[int, Continuation]:
        return len(self._symbol.missing(self._used, self._count)), self._then

    def finish(self, label: int) -> Iterator[tuple[bytes, int, Continuation]]:
        yield self._symbol.missing(self._used, self._count), 0, self._then
