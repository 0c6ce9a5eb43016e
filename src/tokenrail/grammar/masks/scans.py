"""What the scanner finds out: about one lexeme and a trie, and about one whole mask."""

from typing import NamedTuple

import numpy as np

from tokenrail.grammar.lexemes import Lexeme
from tokenrail.grammar.machine import Continuation
from tokenrail.grammar.masks import walk
from tokenrail.grammar.masks.vocabulary import Trie

_MOST_LISTED_TOKENS = 256


class Group(NamedTuple):
    """Tokens that leave a lexeme in the same state."""

    state: Lexeme
    tokens: np.ndarray


class Scan:
    """The tokens that a lexeme reads whole: `tokens` lists them, or `words` is their bitmask.

    `exits` maps each label to the trie's nodes before which the lexeme can end with it.
    """

    __slots__ = ("exits", "groups", "remainders", "reserve", "tokens", "variety", "words")

    def __init__(self, tokens: np.ndarray, exits: np.ndarray, word_count: int) -> None:
        self.tokens = self.words = None
        if len(tokens) > _MOST_LISTED_TOKENS:
            self.words = np.zeros(word_count, np.int32)
            walk.set_bits(self.words, tokens)
        elif len(tokens):
            self.tokens = tokens.copy()
        labels = np.bincount(exits[1]).nonzero()[0].tolist() if exits.size else []
        self.exits = {
            label: exits[0][exits[1] == label] if len(labels) > 1 else exits[0].copy()
            for label in labels
        }
        # The scanner fills these in as they are needed.
        self.remainders: dict[tuple[int, int], Trie | None] = {}
        self.groups: list[Group] | None = None
        self.reserve: int | None = None
        self.variety: int | None = None

    def add_to(self, words: np.ndarray) -> None:
        if self.words is not None:
            np.bitwise_or(words, self.words, out=words)
        elif self.tokens is not None:
            walk.set_bits(words, self.tokens)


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
