"""What the scanner finds out: about one lexeme and a trie, and about one whole mask."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tokenrail.grammar.core.lexemes import Lexeme
from tokenrail.grammar.core.machine import Continuation
from tokenrail.grammar.masks import walk
from tokenrail.grammar.masks.vocabulary import Trie

if TYPE_CHECKING:
    from tokenrail.grammar.masks.lengths import Lengths

_MOST_LISTED_TOKENS = 256
_MOST_EXITS_OF_WHOLE_TOKENS = 100


class Group(NamedTuple):
    """Tokens that leave a lexeme in the same state."""

    state: Lexeme
    tokens: np.ndarray


class Scan:
    """The tokens that a lexeme reads whole: `tokens` lists them, or `words` is their bitmask.

    `labels` are those with which it can end inside a token. One that can end almost anywhere
    `is_pruned`: the tokens that it reads whole are allowed anyway, and are not followed further.
    """

    __slots__ = (
        "groups",
        "is_pruned",
        "labels",
        "remainders",
        "reserve",
        "size",
        "tokens",
        "variety",
        "words",
    )

    def __init__(self, labels: tuple[int, ...]) -> None:
        self.labels, self.is_pruned, self.size = labels, False, 0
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

    def _needed(self, trie: Trie, nodes: np.ndarray) -> np.ndarray:
        """The indices in `nodes` of those that lead to a token which is not read whole."""
        return walk.leading_to_unset(trie.nodes, trie.tokens, self.words, nodes)

    def add_to(self, words: np.ndarray) -> None:
        if self.words is not None:
            np.bitwise_or(words, self.words, words)
        elif self.tokens is not None:
            walk.set_bits(words, self.tokens)


def _wanted(first: int) -> np.ndarray:
    return np.frombuffer(first.to_bytes(32, "little"), np.uint8)


class WalkedScan(Scan):
    """A scan made by walking a trie. `exits` has a row of nodes and a row of their labels."""

    __slots__ = ("_exits",)

    def __init__(
        self,
        tokens: np.ndarray,
        exits: np.ndarray,
        trie: Trie,
        word_count: int,
        may_prune: bool = True,
        unwalked: np.ndarray | None = None,
    ) -> None:
        """`unwalked` is a bitmask of more tokens that the lexeme reads whole, which it keeps."""
        super().__init__(())
        self.is_pruned = (
            may_prune and exits.shape[1] > _MOST_EXITS_OF_WHOLE_TOKENS and len(tokens) > 0
        )
        if len(tokens) > _MOST_LISTED_TOKENS or self.is_pruned or unwalked is not None:
            self.words = np.zeros(word_count, np.int32) if unwalked is None else unwalked
            walk.set_bits(self.words, tokens)
            self.size = self.words.nbytes
            exits = exits[:2, self._needed(trie, exits[0])] if self.is_pruned else exits
        elif len(tokens):
            self.tokens = tokens.copy()
        if exits.shape[1]:
            self._exits = exits[:2].copy()
            labels = self._exits[1]
            is_few = len(labels) <= _MOST_EXITS_OF_WHOLE_TOKENS
            self.labels = tuple(sorted(set((labels if is_few else walk.distinct(labels)).tolist())))
            self.size += self._exits.nbytes

    def exits(self, trie: Trie, label: int, first: int) -> np.ndarray:
        exits = self._exits
        return exits[0].take(walk.wanted_exits(trie.nodes, exits, label, _wanted(first)))


class CountedScan(Scan):
    """The scan of a lexeme that must read `low` to `high` more characters."""

    __slots__ = ("counts", "lengths")

    def __init__(self, lengths: "Lengths", low: int, high: int | None) -> None:
        super().__init__(tuple(lengths.labels))
        self.lengths, self.counts = lengths, (low, high)
        self.words = lengths.mask(low, high)
        self.is_pruned = lengths.exits.shape[1] > _MOST_EXITS_OF_WHOLE_TOKENS

    def exits(self, trie: Trie, label: int, first: int) -> np.ndarray:
        known, every = self.lengths.exits_before, self.lengths.exits
        if first not in known:
            known[first] = every[:, walk.wanted_exits(trie.nodes, every, label, _wanted(first))]
        (nodes, _, characters), (low, high) = known[first], self.counts
        nodes = nodes[(characters >= low) & (high is None or characters <= high)]
        is_many = self.is_pruned and len(nodes) > _MOST_EXITS_OF_WHOLE_TOKENS
        return nodes[self._needed(trie, nodes)] if is_many else nodes


class Branch:
    """One scan of a mask, with what waits for its lexeme. A mask is the union of its branches."""

    __slots__ = ("is_past_check", "lexeme", "origin", "past_check", "scan", "thens", "trie")

    def __init__(
        self,
        scan: Scan,
        trie: Trie,
        lexeme: Lexeme,
        thens: tuple[Continuation, ...],
        is_past_check: bool,
        origin: Lexeme | None = None,
    ) -> None:
        # The thread that it comes from.
        self.origin = origin
        self.scan, self.trie, self.lexeme, self.thens = scan, trie, lexeme, thens
        # Whether its tokens passed a run-time check before they came to this lexeme.
        self.is_past_check = is_past_check
        # The tokens that go on through a run-time check at this lexeme's end.
        self.past_check: Trie | None = None
