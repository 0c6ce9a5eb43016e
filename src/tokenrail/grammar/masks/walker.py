"""Run a lexeme down a trie, building its transition table as far as the walk needs it."""

import contextlib
from collections.abc import Iterator

import numpy as np

from tokenrail.grammar.lexemes import Lexeme
from tokenrail.grammar.masks import walk
from tokenrail.grammar.masks.vocabulary import Trie
from tokenrail.pacing import checkpoint

_MOST_STATES = 32768
_MOST_IDLE_WALKERS = 2


class Walker:
    """For one thread at a time. What a walk gives holds until the next."""

    def __init__(self, longest_token: int) -> None:
        self._path = np.zeros((longest_token + 1, 2), np.int32)
        self._progress = np.zeros(3, np.int64)
        self.found = self._exits = np.empty((3, 0), np.int32)
        self._forget_states()

    def _forget_states(self) -> None:
        self.states: list = [None]
        self._numbers: dict[Lexeme, int] = {}
        self._table = np.zeros((_MOST_STATES, walk.ROW_WIDTH), np.int32)
        self._cells = memoryview(self._table.reshape(-1))  # type: ignore[arg-type]

    def walk(self, lexeme: Lexeme, trie: Trie) -> tuple[int, np.ndarray]:
        """How many columns of `found` are filled, and the exits. See `walk.walk` for both."""
        if len(self.states) > _MOST_STATES // 2:
            self._forget_states()
        size = max(len(trie.nodes), len(trie.tokens))
        if size > self.found.shape[1]:
            self.found, self._exits = np.empty((2, 3, size), np.int32)
        self._path[0, 0] = self._number(lexeme)
        self._progress.fill(0)
        while state := walk.walk(
            trie.nodes,
            trie.tokens,
            self._table,
            self._path,
            self.found,
            self._exits,
            self._progress,
        ):
            checkpoint()
            self._fill_row(state)
        _, found, exits = self._progress.tolist()
        return found, self._exits[:, :exits]

    def _number(self, lexeme: Lexeme) -> int:
        number = self._numbers.get(lexeme)
        if number is None:
            number = self._numbers[lexeme] = len(self.states)
            self.states.append(lexeme)
            if number == len(self._table):
                self._table = np.concatenate([self._table, np.zeros_like(self._table)])
                self._cells = memoryview(self._table.reshape(-1))  # type: ignore[arg-type]
        return number

    def _fill_row(self, state: int) -> None:
        lexeme, row = self.states[state], state * walk.ROW_WIDTH
        for written, target in lexeme.moves:
            number, cells = self._number(target), self._cells
            for byte in written:
                cells[row + byte] = number
        self._cells[row + walk.LABEL] = lexeme.label
        self._cells[row + walk.AT_BOUNDARY] = lexeme.at_boundary
        self._cells[row + walk.IS_KNOWN] = 1


class Walkers:
    """Each thread borrows a walker of its own, so that a slow scan makes no other wait."""

    def __init__(self, longest_token: int) -> None:
        self._longest_token = longest_token
        self._idle: list[Walker] = []

    @contextlib.contextmanager
    def borrow(self) -> Iterator[Walker]:
        try:
            walker = self._idle.pop()
        except IndexError:
            walker = Walker(self._longest_token)
        yield walker
        if len(self._idle) < _MOST_IDLE_WALKERS:
            self._idle.append(walker)
