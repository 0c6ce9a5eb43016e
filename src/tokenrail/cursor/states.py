"""The state tables: what each parser state allows, forces and leads to, worked out once.

All outputs under one constraint share a table, on any thread. An entry holds only what the state
alone decides, so a table changes no result, and may be emptied at any moment.

Python's collector takes time for each container that stays alive, so a state is a single object,
and the entries' keys are numbers.
"""

import collections
import functools
import itertools
import weakref
from typing import TYPE_CHECKING, NamedTuple

from tokenrail.bitmask import Mask
from tokenrail.grammar.core.machine import Closures, Position, Threads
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
# So many tables that have served just one finished output wait for a second.
_MOST_ON_TRIAL = 16
# States are numbered this far apart: more than any token, and odd so that the keys spread well.
_NUMBER_STRIDE = 2_654_435_761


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


class ParserState(Position):
    """A position of the parser, with what is known about it."""

    __slots__ = (
        *("branches", "fit", "forced", "is_in_key", "is_proven", "mask"),
        *("needs_checks", "number", "reach", "reserve", "scanned"),
    )

    def __init__(self, threads: Threads, is_final: bool, closures: Closures) -> None:
        self.threads, self.is_final, self.closures = threads, is_final, closures
        # A token's entries in the table are under the sum of this and the token.
        self.number = next(_numbers)
        self.is_in_key = self.needs_checks = self.is_proven = False
        self.forget()

    def forget(self) -> None:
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
        # By the hash of a position, or by a state's number and the key that is open in it.
        self._states: dict[int | tuple[int, bytes], ParserState] = {}
        # By a state's number plus a token. A step is None if it depends on the text.
        self.transitions: dict[int, ParserState] = {}
        self.steps: dict[int, Step | None] = {}
        self.size = self.last_used = self._outputs = 0
        self.closures = _KeptClosures(recognizer.start.closures)
        self._start = recognizer.start
        _tables[id(self)] = self

    def start(self) -> ParserState:
        self.last_used, self._outputs = next(_clock), self._outputs + 1
        return self.state_of(self._start, bytearray())

    def note_output_ended(self) -> None:
        """If that was its only one, put it on trial, and empty the table whose trial that ends.

        Where each request has its own constraint, memory is then freed as evenly as it is taken,
        and the collector runs less often.
        """
        if self._outputs == 1:
            _on_trial.append(weakref.ref(self))
            oldest = _on_trial.popleft()() if len(_on_trial) > _MOST_ON_TRIAL else None
            if oldest and oldest._outputs == 1:
                oldest.clear()

    def state_of(self, position: Position, text: bytearray) -> ParserState:
        """The one state for `position`, which `text` has led to."""
        threads, is_final = position.threads, position.is_final
        digest = hash((is_final, *threads, *threads.values()))
        state = self._states.get(digest)
        if state is None or state.threads != threads or state.is_final != is_final:
            state = ParserState(threads, is_final, self.closures)
            for thens in threads.values():
                for then in thens:
                    state.is_in_key |= then.checks_key
            self._keep(digest, state)
        if not state.is_in_key:
            return state
        # An object's key is checked for repeats. With the key as a part of the state, the masks
        # and steps of an object that allows any key are shared too.
        key = (state.number, open_string(text))
        if (in_key := self._states.get(key)) is None:
            in_key = ParserState(state.threads, is_final, self.closures)
            self._keep(key, in_key, len(key[1]))
        return in_key

    def _keep(self, key: int | tuple[int, bytes], state: ParserState, more_bytes: int = 0) -> None:
        if self.has_room_for(_STATE_BYTES + _THREAD_BYTES * len(state.threads) + more_bytes):
            self._states[key] = state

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
        """Forget all entries, even those of the states that outputs are in."""
        states, self._states, self.size = self._states, {}, 0
        self.transitions.clear()
        self.steps.clear()
        for state in list(states.values()):
            state.forget()
        self.closures.unchecked.cache_clear()


_tables: "weakref.WeakValueDictionary[int, StateTable]" = weakref.WeakValueDictionary()
_on_trial: "collections.deque[weakref.ref[StateTable]]" = collections.deque()
_clock = itertools.count(1)
_numbers = itertools.count(0, _NUMBER_STRIDE)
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
