"""Run a lexeme down a trie, building its transition table as far as the walk needs it."""

import functools
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from tokenrail.grammar.core.encodings import CharacterState
from tokenrail.grammar.core.lexemes import ByCharacter, Lexeme, MidCharacter
from tokenrail.grammar.masks import walk
from tokenrail.grammar.masks.vocabulary import Trie
from tokenrail.pacing import checkpoint

# A row of the table takes a kilobyte. Each source that is under way has a table of its own.
_MOST_STATES, _MOST_STATES_OF_SOURCE = 8192, 1024
_FIRST_ROWS_OF_SOURCE = 64
_MOST_IDLE_WALKERS = 2
_NODES_PER_UNIT = 2000
ALL_WANTED = np.empty(0, np.int32)
_QUOTE = ord('"')


@functools.lru_cache(maxsize=256)
def _whole_kinds(looping: bytes) -> int:
    """A bit for each of `walk.KINDS` whose bytes are all in `looping`."""
    return sum(1 << at for at, kind in enumerate(walk.KINDS) if not kind.translate(None, looping))


class _Buffers(threading.local):
    """Where a walk writes its results. They are large, so a thread's walkers share them."""

    def __init__(self) -> None:
        self.found = self.exits = np.empty((4, 0), np.int32)


_buffers = _Buffers()


class Walker:
    """Runs lexemes down tries, for one thread at a time. A result holds until its next walk.

    A state is a lexeme, or else a place within a character, which all lexemes that read the same
    classes share. Such a place leads to a target of its *owner*: the lexeme before the character.
    """

    def __init__(self, longest_token: int, rows: int = 2 * _MOST_STATES) -> None:
        self._path = np.zeros((longest_token + 1, 3), np.int32)
        self._progress = np.zeros(3, np.int64)
        self.found = self._exits = np.empty((4, 0), np.int32)
        self.states: list[Any] = [None]
        self._numbers: dict[Lexeme | CharacterState, int] = {}
        self._table = np.zeros((rows, walk.ROW_WIDTH), np.int32)
        self._cells = memoryview(self._table.reshape(-1))  # type: ignore[arg-type]
        self._targets, self._target_count = np.zeros(4 * rows, np.int32), 1

    def walk(
        self,
        lexeme: Lexeme,
        trie: Trie,
        wanted_before: np.ndarray = ALL_WANTED,
        counts: bool = False,
    ) -> tuple[int, np.ndarray]:
        """Run `lexeme` down `trie`. Returns how many columns of `found` it filled, and the exits.

        See `walk.walk` for both. Only with `counts` are the characters of each token counted.

        Only with `counts` are the characters of each token counted.
        """
        size = max(len(trie.nodes), len(trie.tokens))
        if size > _buffers.found.shape[1]:
            _buffers.found, _buffers.exits = np.empty((2, 4, size), np.int32)
        self.found, self._exits = _buffers.found, _buffers.exits
        state = self._path[0, 0] = self._number(lexeme)
        self._progress.fill(0)
        while state:
            if not self._cells[state * walk.ROW_WIDTH + walk.IS_KNOWN]:
                self._fill_row(state)
            state = walk.walk(
                trie.nodes,
                trie.tokens,
                self._table,
                self._targets,
                wanted_before,
                ALL_WANTED if counts else trie.kinds,
                self._path,
                self.found,
                self._exits,
                self._progress,
            )
        _, found, exits = self._progress.tolist()
        checkpoint(1 + found // _NODES_PER_UNIT)
        return found, self._exits[:3, :exits]

    def name_last_states(self, count: int) -> None:
        """Give a lexeme as its state to each token of `found` that ends inside a character."""
        inside = np.flatnonzero(self.found[3, :count])
        if len(inside):
            pairs = self.found[1, inside].astype(np.int64) << 32 | self.found[3, inside]
            distinct, which = np.unique(pairs, return_inverse=True)
            states = self.states
            lexemes = [
                MidCharacter(states[pair >> 32], states[pair & 0xFFFFFFFF].by_character()[1])
                for pair in distinct.tolist()
            ]
            self.found[1, inside] = np.array(list(map(self._number, lexemes)))[which]

    def _number(self, state: Lexeme | CharacterState) -> int:
        number = self._numbers.get(state)
        if number is None:
            number = self._numbers[state] = len(self.states)
            self.states.append(state)
            if number == len(self._table):
                self._table = np.concatenate([self._table, np.zeros_like(self._table)])
                self._cells = memoryview(self._table.reshape(-1))  # type: ignore[arg-type]
            if type(state) is CharacterState:
                self._cells[number * walk.ROW_WIDTH + walk.IS_INSIDE] = 1
        return number

    def _fill_row(self, number: int) -> None:
        checkpoint(2)
        state, row = self.states[number], number * walk.ROW_WIDTH
        if isinstance(state, ByCharacter):
            self._fill_from_character(number, state)
        else:
            for written, to in state.moves:
                cell = ~to if isinstance(to, int) else self._number(to)
                cells = self._cells
                for byte in written:
                    cells[row + byte] = cell
        is_lexeme = isinstance(state, Lexeme)
        self._cells[row + walk.LABEL] = state.label if is_lexeme else -1
        self._cells[row + walk.AT_BOUNDARY] = is_lexeme and state.at_boundary
        self._cells[row + walk.IS_KNOWN] = 1

    def _fill_from_character(self, number: int, lexeme: ByCharacter) -> None:
        node, targets = lexeme.by_character()
        shared, row = self._number(node), number * walk.ROW_WIDTH
        source = shared * walk.ROW_WIDTH
        if not self._cells[source + walk.IS_KNOWN]:
            self._fill_row(shared)
        start, closed = self._add_targets(targets), lexeme.after_quote()
        after_quote = self._number(closed) if closed else self._cells[source + _QUOTE]
        cells = self._cells
        cells[row : row + 256] = cells[source : source + 256]
        cells[row + _QUOTE], cells[row + walk.TARGETS] = after_quote, start
        cells[row + walk.LOOPS] = _whole_kinds(lexeme.looping_bytes())

    def _add_targets(self, targets: Sequence[Lexeme]) -> int:
        start, numbers = self._target_count, list(map(self._number, targets))
        self._target_count += len(numbers)
        if self._target_count > len(self._targets):
            self._targets = np.resize(self._targets, 2 * self._target_count)
        self._targets[start : self._target_count] = numbers
        return start


class Walkers:
    """A pool of walkers. Each thread borrows one, so that a slow scan makes no other wait."""

    def __init__(self, longest_token: int, is_for_source: bool = False) -> None:
        self._longest_token = longest_token
        self._most_states = _MOST_STATES_OF_SOURCE if is_for_source else _MOST_STATES
        self._rows = _FIRST_ROWS_OF_SOURCE if is_for_source else 2 * _MOST_STATES
        self._idle: list[Walker] = []

    def borrow(self) -> Walker:
        try:
            return self._idle.pop()
        except IndexError:
            return Walker(self._longest_token, self._rows)

    def give_back(self, walker: Walker) -> None:
        """Keep `walker` for a later walk, unless it is full.

        After an error it need not come back.
        """
        if len(self._idle) < _MOST_IDLE_WALKERS and len(walker.states) <= self._most_states:
            self._idle.append(walker)
