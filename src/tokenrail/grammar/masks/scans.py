"""What the scanner finds out: about one lexeme and a trie, and about one whole mask."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tokenrail.grammar.lexemes import Lexeme
from tokenrail.grammar.machine import Continuation
from tokenrail.grammar.masks import walk
from tokenrail.grammar.masks.vocabulary import Trie

if TYPE_CHECKING:
    from tokenrail.grammar.masks.lengths import Lengths

_MOST_LISTED_TOKENS = 256
_MOST_LISTED_EXITS = 8192


class Group(NamedTuple):
    """Tokens that leave a lexeme in the same state."""

    state: Lexeme
    tokens: np.ndarray


class Scan:
    """The tokens that a lexeme reads whole: `tokens` lists them, or `words` is their bitmask.

    `labels` are those with which it can end inside a token.
    """

    __slots__ = ("groups", "labels", "remainders", "reserve", "tokens", "variety", "words")

    def __init__(self, labels: tuple[int, ...]) -> None:
        self.labels = labels
        self.tokens: np.ndarray | None = None
        self.words: np.ndarray | None = None
        # The scanner fills these in as they are needed.
        self.remainders: dict[tuple[int, int], Trie | None] = {}
        self.groups: list[Group] | None = None
        self.reserve: int | None = None
        self.variety: int | None = None

    def exits(self, trie: Trie, label: int, first: int) -> np.ndarray:
        """The nodes before which the lexeme can end with `label`, and whose byte is in `first`."""
        raise NotImplementedError

    def add_to(self, words: np.ndarray) -> None:
        if self.words is not None:
            np.bitwise_or(words, self.words, words)
        elif self.tokens is not None:
            walk.set_bits(words, self.tokens)


def _wanted(first: int) -> np.ndarray:
    return np.frombuffer(first.to_bytes(32, "little"), np.uint8)


class WalkedScan(Scan):
    __slots__ = ("_exits", "size")

    def __init__(self, tokens: np.ndarray, exits: np.ndarray, word_count: int) -> None:
        """`exits` has a row of nodes and one of their labels."""
        count = exits.shape[1]
        super().__init__(tuple(walk.distinct(exits[1]).tolist()) if count else ())
        self.size = 0
        if len(tokens) > _MOST_LISTED_TOKENS:
            self.words = np.zeros(word_count, np.int32)
            walk.set_bits(self.words, tokens)
            self.size = self.words.nbytes
        elif len(tokens):
            self.tokens = tokens.copy()
        if count > _MOST_LISTED_EXITS and len(self.labels) == 1:
            # A lexeme that can end almost anywhere has a bit for each node, in place of a list.
            self._exits = np.zeros(int(exits[0, -1]) // 32 + 1, np.int32)
            walk.set_bits(self._exits, exits[0])
            self.size += self._exits.nbytes
        elif count:
            self._exits = exits[:2].copy()
            self.size += self._exits.nbytes

    def exits(self, trie: Trie, label: int, first: int) -> np.ndarray:
        if self._exits.ndim == 1:
            return walk.marked_nodes(trie.nodes, self._exits, _wanted(first))
        own = self._exits
        return own[0].take(walk.wanted_exits(trie.nodes, own, label, _wanted(first)))


class CountedScan(Scan):
    __slots__ = ("counts", "lengths")

    def __init__(self, lengths: "Lengths", low: int, high: int | None) -> None:
        super().__init__(tuple(lengths.labels))
        self.lengths, self.counts = lengths, (low, high)
        self.words = lengths.mask(low, high)

    def exits(self, trie: Trie, label: int, first: int) -> np.ndarray:
        known, every = self.lengths.exits_before, self.lengths.exits
        if first not in known:
            known[first] = every[:, walk.wanted_exits(trie.nodes, every, label, _wanted(first))]
        (nodes, _, characters), (low, high) = known[first], self.counts
        return nodes[(characters >= low) & (high is None or characters <= high)]


class Branch:
    """One scan of a mask, with what waits for its lexeme. A mask is the union of its branches."""

    __slots__ = ("is_past_check", "lexeme", "past_check", "scan", "thens", "trie")

    def __init__(
        self,
        scan: Scan,
        trie: Trie,
        lexeme: Lexeme,
        thens: tuple[Continuation, ...],
        is_past_check: bool,
    ) -> None:
        self.scan, self.trie, self.lexeme, self.thens = scan, trie, lexeme, thens
        # Whether its tokens passed a run-time check before they came to this lexeme.
        self.is_past_check = is_past_check
        # The tokens that go on through a run-time check at this lexeme's end.
        self.past_check: Trie | None = None
