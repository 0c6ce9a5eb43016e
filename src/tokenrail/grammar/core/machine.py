"""The parser that every constraint runs on.

A state maps each lexeme that may be under way to the continuations that wait for its end. All
readings of the text advance together, and those that call one symbol at one place share its
work, so ambiguity and left recursion cost polynomial time.
"""

import functools
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence

from tokenrail.grammar.core.lexemes import CLOSED, UNFINISHED, Ending, Lexeme
from tokenrail.pacing import checkpoint

Threads = dict[Lexeme, tuple["Continuation", ...]]
# What to read, if anything, and what comes after it.
Step = tuple["Lexeme | Symbol | None", "Continuation"]
_BYTES_PER_CHECKPOINT = 64
# The steps of the parser that count as one unit of work.
_STEPS_PER_UNIT, _STEPS_PER_CHECKPOINT = 8, 1024
# The same for continuations that are only copied or compared.
_COPIES_PER_UNIT = 128

# The flags of `Continuation.pending`, about the run-time checks of values that have begun.
# One of them refuses a key or an item that repeats an earlier one.
REPEATS = 1
# One of them is a validator, of which nothing more is known.
OPAQUE = 2
# They might refuse every way to go on.
DEAD_END = 4
ANY_CHECK = REPEATS | OPAQUE
# The bytes held in reserve for making a value pass its check.
CHECK_MARGIN = 64


class Symbol:
    """A rule of a grammar, or a JSON value of some schema."""

    __slots__ = ()
    # Whether all its texts begin with a lexeme of its own, which reads something.
    is_leaf = False

    def start(self, then: "Continuation") -> Iterable[Step]:
        raise NotImplementedError

    def shortest(self) -> bytes:
        raise NotImplementedError

    def first_bytes(self) -> int | None:
        """One bit for each byte that the symbol can begin with, if it is a leaf."""
        return None

    @property
    def reserve(self) -> int:
        return len(self.shortest())

    @property
    def is_endless(self) -> bool:
        """Whether the symbol is known to have more texts than any output could use up."""
        return False


class Continuation:
    """What remains to be read. `label` is that of the lexeme which has just ended."""

    __slots__ = ("_reserve", "pending")
    # Whether `settle` needs to see the text.
    is_check = False
    # Whether that is all that it sees: the key of an object, which has just closed.
    checks_key = False
    # Whether a grammar's rule made it, so that another may stand for the same.
    has_twins = False
    pending: int
    _reserve: int

    def follow(self, label: int) -> Iterable[Step]:
        return ()

    def settle(self, text: bytearray) -> "Continuation | None":
        """What to go on with, given the output so far, or None if that breaks the constraint."""
        return self

    def taken(self) -> list[Collection] | None:
        """Collections that hold all that this check refuses, if it refuses only repeats."""
        return None

    @property
    def has_solutions(self) -> bool:
        """Whether `solutions` gives an answer once the value has begun."""
        return False

    def solutions(self, text: bytearray) -> list[bytes] | None:
        """Some ways to end the checked value: empty if there are none, None if unknown."""
        return None

    def first_bytes(self) -> int | None:
        """The bytes that may come next, a bit for each, if that is known and no check is near."""
        return None

    def rank(self) -> tuple[Hashable, int] | None:
        """A key and a count.

        Of continuations with the same key, the lowest count allows the most.
        """
        return None

    def owed(self) -> tuple[int, "Continuation"]:
        """A continuation nearer to the end, after an upper bound on the bytes that lead to it."""
        raise NotImplementedError

    @property
    def reserve(self) -> int:
        """An upper bound on the bytes to the end, which is far cheaper to know than a way there."""
        if hasattr(self, "_reserve"):
            return self._reserve
        unknown, then = [], self
        while not hasattr(then, "_reserve"):
            size, following = then.owed()
            unknown.append((then, size))
            then = following
        total = then._reserve
        for then, size in reversed(unknown):
            then._reserve = total = total + size
        return total

    def chain(self) -> Iterator["Continuation"]:
        """Yield this continuation and those after it, along one way to the end."""
        then = self
        while type(then) is not End:
            yield then
            then = then.owed()[1]

    def finish(self, label: int) -> Iterator[tuple[bytes, int, "Continuation"]]:
        """Short texts that make headway to the end, each with its label and what follows it."""
        for item, then in self.follow(label):
            endings: Iterable[Ending] = [(b"", 0)]
            if item is not None:
                endings = item.endings() if isinstance(item, Lexeme) else [(item.shortest(), 0)]
            for text, next_label in endings:
                yield text, next_label, then


class End(Continuation):
    """The continuation after the whole output."""

    __slots__ = ()

    def __init__(self) -> None:
        self.pending = self._reserve = 0


class Then(Continuation):
    """Read `item`, if there is one, and go on with `then`."""

    __slots__ = ("item", "then")

    def __init__(self, item: Lexeme | Symbol | None, then: Continuation) -> None:
        self.item, self.then, self.pending = item, then, then.pending
        if then.pending & DEAD_END and item is not None and item.is_endless:
            self.pending &= ~DEAD_END

    def follow(self, label: int) -> Iterable[Step]:
        return ((self.item, self.then),)

    def first_bytes(self) -> int | None:
        return None if self.item is None or self.is_check else self.item.first_bytes()

    def owed(self) -> tuple[int, Continuation]:
        return 0 if self.item is None else self.item.reserve, self.then


class InRule(Continuation):
    """The items of a rule's option from `at` on. Most are never reached, so each is made late."""

    __slots__ = ("_at", "_items", "_next", "_then")
    has_twins = True

    def __init__(self, items: Sequence[Lexeme | Symbol], at: int, then: Continuation) -> None:
        self._items, self._at, self._then, self.pending = items, at, then, then.pending
        self._next: Continuation | None = then if at + 1 == len(items) else None
        if then.pending & DEAD_END and any(item.is_endless for item in items[at:]):
            self.pending &= ~DEAD_END

    def step(self) -> Step:
        if self._next is None:
            self._next = InRule(self._items, self._at + 1, self._then)
        return self._items[self._at], self._next

    def follow(self, label: int) -> Iterable[Step]:
        return (self.step(),)

    def owed(self) -> tuple[int, Continuation]:
        if len(self._items) > _STEPS_PER_CHECKPOINT:
            checkpoint(len(self._items) // _COPIES_PER_UNIT)
        return sum(item.reserve for item in self._items[self._at :]), self._then


class _Return(Continuation):
    """Everything that waits for one symbol that began at one place."""

    __slots__ = ("_first_caller", "callers")
    has_twins = True

    def __init__(self, first_caller: Continuation) -> None:
        # One way to the end is enough, and that of the first caller cannot lead back here.
        self._first_caller, self.pending = first_caller, first_caller.pending
        self.callers: list[Continuation] = []

    def owed(self) -> tuple[int, Continuation]:
        return 0, self._first_caller

    def follow(self, label: int) -> Iterable[Step]:
        return [(None, caller) for caller in self.callers]

    def skip_tail_calls(self) -> None:
        """Replace each caller that only returns with its own callers.

        Without this, each end of a right-recursive rule would climb through every level.
        """
        seen: dict[Continuation, None] = {}
        pending = self.callers[::-1]
        while pending:
            caller = pending.pop()
            if caller not in seen:
                seen[caller] = None
                if type(caller) is _Return:
                    checkpoint(len(caller.callers) // _STEPS_PER_UNIT)
                    pending += caller.callers
        checkpoint(len(seen) // _STEPS_PER_UNIT)
        self.callers = [caller for caller in seen if type(caller) is not _Return]


class Closure:
    """The lexemes that may begin at some place, and whether the text may end there."""

    __slots__ = ("checks", "first", "is_final", "threads")

    def __init__(self, steps: Iterable[Step], label: int, text: bytearray | None) -> None:
        """Follow `steps` up to their lexemes. Without `text`, every check is taken to pass."""
        self.is_final = False
        self.checks: tuple[Continuation, ...] = ()
        threads: Threads = {}
        returns: dict[Symbol, _Return] = {}
        leaves: dict[Symbol, list[Continuation]] = {}
        visited: set[Continuation] = set()
        pending: list[Step] = list(steps)
        counted = 0
        for item, then in pending:
            if item is None:
                if then in visited:
                    continue
                if len(pending) > counted + _STEPS_PER_CHECKPOINT:
                    checkpoint((len(pending) - counted) // _STEPS_PER_UNIT)
                    counted = len(pending)
                visited.add(then)
                settled: Continuation | None = then
                if then.is_check:
                    self.checks += (then,)
                    settled = then if text is None else then.settle(text)
                if type(settled) is End:
                    self.is_final = True
                elif settled is not None:
                    pending += settled.follow(label)
            elif isinstance(item, Lexeme):
                waiting = threads.get(item, ())
                if waiting and len(waiting) > _COPIES_PER_UNIT:
                    checkpoint(len(waiting) // _COPIES_PER_UNIT)
                if then not in waiting:
                    if item.label == UNFINISHED or item.first:
                        threads[item] = (*waiting, then)
                    if item.label != UNFINISHED:
                        pending.append((None, then))
            elif item.is_leaf:
                leaves.setdefault(item, []).append(then)
            else:
                back = returns.get(item)
                if back is None:
                    back = returns[item] = _Return(then)
                    pending += item.start(back)
                elif back in visited:
                    pending.append((None, then))
                back.callers.append(then)
        for symbol, callers in leaves.items():
            # A leaf cannot call itself here, so one caller needs nothing between them.
            then = callers[0]
            if len(callers) > 1:
                then = returns[symbol] = _Return(then)
                then.callers = callers
            for item, following in symbol.start(then):
                threads[item] = joined(threads.get(item), (following,))  # type: ignore[index, arg-type]
        checkpoint(1 + (len(pending) - counted) // _STEPS_PER_UNIT)
        for back in returns.values():
            if _Return in map(type, back.callers):
                back.skip_tail_calls()
        self.threads = threads
        # One bit for each byte that may come next.
        self.first = _first_bytes(threads)


class Closures:
    """A cache of the closures that follow recent continuations.

    They are not kept on the continuations, which would form cycles for the garbage collector.
    """

    # Counts the times that a result has depended on more of the text than an open key.
    text_reads = 0

    def __init__(self) -> None:
        # The closure after some continuations and a label, if every check passes.
        self.unchecked = functools.lru_cache(maxsize=256)(self._unchecked)
        self._of_steps = functools.lru_cache(maxsize=1024)(_closure_of_steps)

    def _unchecked(self, thens: tuple[Continuation, ...], label: int) -> Closure:
        for then in thens:
            if then.has_twins:
                return self._of_steps(_essence(thens), label)
        return Closure([(None, then) for then in thens], label, None)

    def checked(self, thens: tuple[Continuation, ...], label: int, text: bytearray) -> Closure:
        """The closure after `thens`, with their run-time checks applied to `text`."""
        known = self.unchecked(thens, label)
        if not known.checks:
            return known
        if not all(check.checks_key for check in known.checks):
            self.text_reads += 1
        # Where the checks change nothing, a cached closure leads to states that are known.
        if len(known.checks) == 1 and (validator := known.checks[0]).taken() is None:
            if (settled := validator.settle(text)) is validator:
                return known
            if settled is None and thens == known.checks:
                return Closure((), label, None)
        unchecked = tuple(then for then in thens if not then.is_check)
        if 0 < len(unchecked) < len(thens) and not any(
            then.settle(text) for then in thens if then.is_check
        ):
            return self.checked(unchecked, label, text)
        return Closure([(None, then) for then in thens], label, text)


def _essence(thens: tuple[Continuation, ...]) -> "_Steps":
    """The steps that `thens` come down to, once returns and needless ones are taken away.

    Text that can split anywhere then leads back to the same closure, so that the state stays small.
    """
    steps: dict[Step, None] = {}
    best: dict[Hashable, tuple[int, Continuation]] = {}
    pending: list[Step] = [(None, then) for then in thens]
    seen = set(pending)
    for item, then in pending:
        following: list[Step] = []
        if type(then) is _Return and not isinstance(item, Lexeme):
            following = [(item, caller) for caller in then.callers]
            if len(following) > _STEPS_PER_UNIT:
                checkpoint(len(following) // (4 * _STEPS_PER_UNIT))
        elif item is None and type(then) is InRule:
            following = [then.step()]
        elif item is None and (rank := then.rank()):
            if rank[0] not in best or rank[1] < best[rank[0]][0]:
                best[rank[0]] = rank[1], then
        else:
            steps[item, then] = None
        pending += [step for step in following if step not in seen]
        seen.update(following)
    checkpoint(len(pending) // _STEPS_PER_UNIT)
    return _Steps([*steps, *((None, then) for _, then in best.values())])


class _Steps(frozenset[Step]):
    """A set that also keeps its order, so that no result depends on where objects lie in memory."""

    __slots__ = ("in_order",)

    def __init__(self, steps: list[Step]) -> None:
        self.in_order = steps


def _closure_of_steps(steps: _Steps, label: int) -> Closure:
    return Closure(steps.in_order, label, None)


SHARED_CLOSURES = Closures()


def _advance(
    threads: Threads, byte: int, text: bytearray, closures: Closures
) -> tuple[Threads, bool]:
    """The state after `byte`, which `text` already ends with, and whether it may end there."""
    moved: Threads = {}
    ended: dict[int, tuple[Continuation, ...]] | None = None
    if len(threads) > _STEPS_PER_UNIT:
        checkpoint(len(threads) // _STEPS_PER_UNIT)
    for lexeme, thens in threads.items():
        target = lexeme.step(byte)
        if target is None:
            continue
        if target.label != UNFINISHED:
            ended = ended or {}
            ended[target.label] = joined(ended.get(target.label), thens)
            if not target.first:
                continue
        moved[target] = joined(moved[target], thens) if target in moved else thens
    is_final = False
    for label, thens in ended.items() if ended else ():
        begun = closures.checked(thens, label, text)
        if not moved and len(ended or ()) == 1:
            # Nothing changes a state's threads, so it can have those of the closure.
            return begun.threads, begun.is_final
        is_final |= begun.is_final
        for lexeme, waiting in begun.threads.items():
            moved[lexeme] = joined(moved[lexeme], waiting) if lexeme in moved else waiting
    return moved, is_final


def _skipped(threads: Threads, data: bytes) -> Threads | None:
    """The state after `data` in one go, if no lexeme could end in it."""
    moved: Threads = {}
    if len(threads) > _STEPS_PER_UNIT:
        checkpoint(len(threads) * len(data) // (4 * _STEPS_PER_UNIT))
    for lexeme, thens in threads.items():
        if (target := lexeme.skip(data)) is CLOSED:
            return None
        if target is not None:
            moved[target] = joined(moved[target], thens) if target in moved else thens
    return moved


def merged(first: Threads, second: Threads) -> Threads:
    return first | {lexeme: joined(first.get(lexeme), thens) for lexeme, thens in second.items()}


def joined(first: tuple | None, second: tuple) -> tuple:
    if first is None or first == second:
        return second
    both = first + second
    if len(both) > _COPIES_PER_UNIT:
        checkpoint(len(both) // _COPIES_PER_UNIT)
    return tuple(dict.fromkeys(both))


class Position:
    """The state of the parser after some text. It never changes."""

    __slots__ = ("closures", "is_final", "threads")

    def __init__(
        self, threads: Threads, is_final: bool, closures: Closures = SHARED_CLOSURES
    ) -> None:
        self.threads, self.is_final, self.closures = threads, is_final, closures

    @staticmethod
    def start(symbol: Symbol, closures: Closures = SHARED_CLOSURES) -> "Position":
        begun = Closure([(symbol, End())], 0, bytearray())
        return Position(begun.threads, begun.is_final, closures)

    def after(self, data: bytes, text: bytearray) -> "Position | None":
        """Read `data` and add it to `text`. If it cannot be read, `text` stays as it was."""
        threads, is_final, closures = self.threads, self.is_final, self.closures
        length = len(text)
        # Most tokens stay inside their lexemes, unless they end with a quote.
        inside = data[:-1] if data.endswith(b'"') else data
        if 1 < len(inside) <= _BYTES_PER_CHECKPOINT and (moved := _skipped(threads, inside)):
            threads, is_final = moved, False
            text += inside
            data = data[len(inside) :]
        for byte in data:
            text.append(byte)
            if not len(text) % _BYTES_PER_CHECKPOINT:
                checkpoint(_BYTES_PER_CHECKPOINT // _STEPS_PER_UNIT)
            threads, is_final = _advance(threads, byte, text, closures)
            if not threads and not is_final:
                del text[length:]
                return None
        return Position(threads, is_final, closures)

    @property
    def next_bytes(self) -> int:
        return _first_bytes(self.threads)


def _first_bytes(threads: Threads) -> int:
    """One bit for each byte that some thread can read."""
    first = 0
    for lexeme in threads:
        first |= lexeme.first
    return first
