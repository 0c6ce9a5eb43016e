"""The state tables: what each parser state allows, forces and leads to, worked out once.

All outputs under one constraint share a table, on any thread. An entry holds only what the state
alone decides, so a table changes no result, and may be emptied at any moment.
"""

import functools
import itertools
import weakref
from typing import TYPE_CHECKING, NamedTuple

from tokenrail.bitmask import Mask
from tokenrail.grammar.core.machine import Closures, Position
from tokenrail.grammar.core.recognizer import Recognizer
from tokenrail.grammar.masks.scans import Branch
from tokenrail.grammar.schema.written import open_string

if TYPE_CHECKING:
    from tokenrail.cursor.budget import Fit

# For all the tables of a process together. With 0 they keep nothing.
MOST_BYTES = 64 << 20
# What the entries take, roughly, with the parser's objects that they keep alive.
_STATE_BYTES, _THREAD_BYTES = 1000, 300
ENTRY_BYTES = 150
_KEPT_CLOSURES = 1024
# A mask waits while tables are emptied, so only a few are at a time.
_FREED_SHARE = 1 / 16


class Step(NamedTuple):
    """A token, and all the tokens that the constraint forces after it."""

    tokens: tuple[int, ...]
    # What each one spells, and the state after the last.
    parts: tuple[bytes, ...]
    state: "ParserState"
    # A guess at the next token, from forced text that a longer token may take in.
    likely: int | None
    # Whether only the stop token can follow, and that needs no draw.
    is_last: bool
    # How many of its bytes are not blank, and whether all those of the first token are.
    size: int
    starts_blank: bool


class ParserState:
    """A position of the parser, with what is known about it."""

    __slots__ = (
        *("after", "branches", "fit", "forced", "is_in_key", "is_proven", "mask"),
        *("needs_checks", "position", "reach", "reserve", "scanned", "steps"),
    )

    def __init__(self, position: Position, is_in_key: bool = False) -> None:
        self.position, self.is_in_key = position, is_in_key
        self.needs_checks = self.is_proven = False
        self.forget()

    def forget(self) -> None:
        self.after: dict[int, ParserState] = {}
        # None for a token whose step depends on the text.
        self.steps: dict[int, Step | None] = {}
        # The forced bytes, and a bit for each byte that may follow them.
        self.forced: tuple[bytes, int] | None = None
        # The mask before the budget, without the stop tokens. If it `needs_checks`, the run-time
        # checks depend on the text, and have yet to be applied. If it `is_proven`, a validator of
        # the whole text would take no token out.
        self.scanned: Mask | None = None
        # Its branches, only where checks or a budget need them: they are many objects.
        self.branches: list[Branch] | None = None
        # The whole mask far from the budget, stop tokens included, if no text can change it.
        self.mask: Mask | None = None
        # Bytes that are enough to end the output: from here, and after any token of the mask.
        self.reserve: int | None = None
        self.reach: int | None = None
        # Nearer to the budget than that, what shows that the mask still holds.
        self.fit: Fit | None = None


class _KeptClosures(Closures):
    """Keeps one constraint's closures, so that outputs which differ only in a value meet again."""

    def __init__(self, shared: Closures) -> None:
        self.unchecked = functools.lru_cache(_KEPT_CLOSURES)(shared.unchecked)


class StateTable:
    """The states that the outputs of one constraint have been in."""

    def __init__(self, recognizer: Recognizer) -> None:
        self._states: dict[tuple, ParserState] = {}
        self.size = self.last_used = 0
        self.closures = _KeptClosures(recognizer.start.closures)
        self._start = recognizer.start._replace(closures=self.closures)
        _tables[id(self)] = self

    def start(self) -> ParserState:
        self.last_used = next(_clock)
        return self.state_of(self._start, bytearray())

    def state_of(self, position: Position, text: bytearray) -> ParserState:
        """The one state for `position`, which `text` has led to."""
        threads = position.threads
        key: tuple = (position.is_final, *threads, *threads.values())
        if (state := self._states.get(key)) is None:
            is_in_key = any(then.checks_key for thens in threads.values() for then in thens)
            state = self._add(key, ParserState(position, is_in_key))
        if not state.is_in_key:
            return state
        # An object's key is checked for repeats. With the key as a part of the state, the masks
        # and steps of an object that allows any key are shared too.
        key = (state, open_string(text))
        return self._states.get(key) or self._add(key, ParserState(state.position), len(key[1]))

    def _add(self, key: tuple, state: ParserState, more_bytes: int = 0) -> ParserState:
        size = _STATE_BYTES + _THREAD_BYTES * len(state.position.threads) + more_bytes
        return self._states.setdefault(key, state) if self.has_room_for(size) else state

    def has_room_for(self, size: int) -> bool:
        """Count an entry that is about to be kept, and make room for it if any can be made."""
        global _counted_bytes
        if size > MOST_BYTES:
            return False
        if _counted_bytes + size > MOST_BYTES:
            _counted_bytes = _shrink_tables(size)
        _counted_bytes += size
        self.size += size
        return True

    def clear(self) -> None:
        """Forget all entries. States lead to each other, so only this frees them at once."""
        states, self._states, self.size = self._states, {}, 0
        for state in list(states.values()):
            state.forget()
        self.closures.unchecked.cache_clear()

    def __del__(self) -> None:
        for state in self._states.values():
            state.forget()


_tables: "weakref.WeakValueDictionary[int, StateTable]" = weakref.WeakValueDictionary()
_clock = itertools.count(1)
# At least the size of all live tables. Those that have died since the last count are still in it.
_counted_bytes = 0


def _shrink_tables(wanted: int) -> int:
    """Empty the least recently used tables until there is some room. Return what is left."""
    tables = [table for reference in _tables.valuerefs() if (table := reference())]
    total = sum(table.size for table in tables)
    for table in sorted(tables, key=lambda table: table.last_used):
        if total + wanted <= (1 - _FREED_SHARE) * MOST_BYTES:
            break
        total -= table.size
        table.clear()
    return total
