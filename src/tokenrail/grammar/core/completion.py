"""Short texts that end an output, run-time checks included."""

import collections
import functools
import heapq
import itertools
import string
from collections.abc import Iterator

from tokenrail.grammar.core.lexemes import BLANKS, ENDLESS, UNFINISHED, Counted, Ending, Lexeme
from tokenrail.grammar.core.machine import ANY_CHECK, Continuation, End, Position, Threads
from tokenrail.pacing import checkpoint

_MOST_COMPLETIONS = 8
# Copying text is quick, but it also takes memory.
_BYTES_PER_UNIT = 1024
# A state that the search has tried this often counts as one byte longer. Without that, it would
# never get past the ways to fill one string.
_TRIES_PER_BYTE = 4
# A byte that this many readings of the text must all try counts as one more.
_READINGS_PER_TRY = 4
_READABLE = (string.ascii_lowercase + string.digits + string.ascii_uppercase).encode()


class Effort:
    """How many more bytes a search may try. It is not a time, so no result depends on the load."""

    def __init__(self, tries: int) -> None:
        self.tries = tries


def completions(threads: Threads, text: bytearray | None = None, until: int = 0) -> Iterator[bytes]:
    """Yield a few ways to end, shortest first, each of which takes every part's shortest text.

    Without `text`, the checks ahead are taken to pass. With `until`, a way ends as soon as none of
    those flags is pending.
    """
    order = itertools.count()
    starts = dict.fromkeys(
        (ending, label, then)
        for lexeme, thens in threads.items()
        for then in thens
        for ending, label in _endings(lexeme, then, text)
    )
    queue = [(len(start[0]), next(order), *start) for start in starts]
    checkpoint(len(queue) // 4)
    heapq.heapify(queue)
    visits: dict[tuple[Continuation, int], list[bytes]] = {}
    while queue:
        checkpoint()
        _, _, ending, label, then = heapq.heappop(queue)
        if then.is_check and text is not None:
            if (settled := then.settle(text + ending)) is None:
                continue
            then = settled
        earlier = visits.setdefault((then, label), [])
        if len(earlier) >= _MOST_COMPLETIONS or ending in earlier:
            continue
        earlier.append(ending)
        if type(then) is End or (until and not then.pending & until):
            yield ending
            continue
        for more, next_label, following in then.finish(label):
            longer = ending + more
            checkpoint(len(longer) // _BYTES_PER_UNIT)
            heapq.heappush(queue, (len(longer), next(order), longer, next_label, following))


def _endings(lexeme: Lexeme, then: Continuation, text: bytearray | None) -> list[Ending]:
    solutions = then.solutions(text) if then.is_check and text else None
    if solutions is None:
        return list(lexeme.endings())
    reached = [(ending, lexeme.after(ending)) for ending in solutions]
    return [(ending, to.label) for ending, to in reached if to and to.label != UNFINISHED]


def search(
    position: Position, text: bytearray, effort: Effort, until: int = 0, longest: int = ENDLESS
) -> Iterator[bytes]:
    """Like `completions`, but if the checks refuse them all, write other bytes first.

    If it gives nothing and `effort` is left, there is no way to end within `longest` bytes.
    """
    order = itertools.count()
    tries: collections.Counter[object] = collections.Counter()
    # An entry stands for `prefix` and then each of some bytes, which all lead to one state.
    queue: list[tuple] = []
    prefix, read, tried = b"", text.copy(), set()
    # Inside a string, most bytes lead back to the same few states.
    distances: dict[tuple[Lexeme, tuple], int] = {}
    while True:
        found = completions(position.threads, read, until)
        if (first := b"" if position.is_final else next(found, None)) is not None:
            yield from (prefix + ending for ending in itertools.chain([first], found))
            return
        for written, target, thens in _moves(position.threads, read) if effort.tries > 0 else ():
            if (distance := distances.get((target, thens))) is None:
                distance = distances[target, thens] = _distance_past_checks(target, thens)
            if (length := len(prefix) + distance) < longest:
                state = (target.inner if isinstance(target, Counted) else target, thens)
                rank = (length + tries[state] / _TRIES_PER_BYTE, -len(prefix), next(order))
                heapq.heappush(queue, (rank, length, state, prefix, position, iter(written)))
        following = None
        while following is None:
            if not queue or effort.tries <= 0:
                return
            rank, length, state, prefix, position, choices = entry = heapq.heappop(queue)
            if (byte := next(choices, None)) is None:
                continue
            tries[state] += 1
            rank = (length + tries[state] / _TRIES_PER_BYTE, *rank[1:])
            heapq.heappush(queue, (rank, *entry[1:]))
            read, prefix = text + prefix, prefix + bytes([byte])
            if prefix not in tried:
                tried.add(prefix)
                effort.tries -= 1 + sum(map(len, position.threads.values())) // _READINGS_PER_TRY
                following = position.after(prefix[-1:], read)
        position = following


def _distance_past_checks(lexeme: Lexeme, thens: tuple[Continuation, ...]) -> int:
    """The fewest bytes after which no check is pending, if they all pass."""
    ending = next(completions({lexeme: thens}, None, ANY_CHECK), None)
    return ENDLESS if ending is None else len(ending)


def _moves(threads: Threads, text: bytearray) -> Iterator[tuple[bytes, Lexeme, tuple]]:
    """The moves that could change what a check says, with the plainest bytes first."""
    for lexeme, thens in threads.items():
        if all(then.is_check and then.solutions(text) == [] for then in thens):
            continue
        for written, target in lexeme.moves:
            # A check sees a string's value, however that is spelled.
            if written == b"\\" and lexeme.has_needless_escapes:
                continue
            if lexeme.is_in_string or target is not lexeme or written.strip(BLANKS):
                yield _plainest_first(written), target, thens


@functools.lru_cache(maxsize=1024)
def _plainest_first(written: bytes) -> bytes:
    return bytes(sorted(written, key=lambda byte: _READABLE.find(byte) % 256))
