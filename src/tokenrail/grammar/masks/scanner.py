"""Which tokens a parser state allows.

A scan runs one lexeme down a trie. It gives the tokens that the lexeme reads whole, and a smaller
trie of what remains of the tokens in which it ends; the lexemes that follow then scan that. A scan
knows nothing of its context, so the inside of a string is scanned once for all constraints.
"""

import operator
from typing import NamedTuple

import numpy as np

from tokenrail.grammar.lexemes import CLOSING_QUOTE, QUOTE, Counted, Lexeme
from tokenrail.grammar.machine import Closure, Continuation, Threads, closure, unchecked_closure
from tokenrail.grammar.masks import walk
from tokenrail.grammar.masks.vocabulary import Trie, Vocabulary
from tokenrail.grammar.masks.walker import Walkers
from tokenrail.pacing import checkpoint

_CACHE_BYTES = 96 << 20
# What a scan and the lexeme that it keeps alive take, apart from their arrays.
_ENTRY_BYTES = 1000
_MOST_LISTED_TOKENS = 256
# A maximum length this far past any token's reach cannot decide whether the token fits.
_LENGTH_SLACK = 64
_IS_CHECK = operator.attrgetter("is_check")


class _Scan:
    """`tokens` lists ids, or `words` is their bitmask. `exits` maps each label to trie nodes."""

    __slots__ = ("exits", "remainders", "tokens", "words")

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
        self.remainders: dict[tuple[int, int], Trie | None] = {}


class _Lengths(NamedTuple):
    """A walk that remembers where each token leaves a string, and how many characters it adds."""

    tokens: np.ndarray
    groups: np.ndarray
    outcomes: list[tuple[Lexeme, int]]
    exits: np.ndarray
    reach: int


class Scanner:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self._walkers = Walkers(vocabulary.longest)
        self._forget_scans()

    def _forget_scans(self) -> None:
        self._scans: dict[tuple, _Scan] = {}
        self._lengths: dict[tuple[Lexeme, Trie], _Lengths] = {}
        self._tries: dict[tuple[Trie, bytes], Trie] = {}
        self._unclosed: dict[Lexeme, Lexeme] = {}
        self._cached_bytes = 0

    def allow(self, words: np.ndarray, threads: Threads, text: bytearray) -> None:
        """Set the bit of each token that `threads` can read after `text`."""
        if self._cached_bytes > _CACHE_BYTES:
            self._forget_scans()
        trie = self.vocabulary.trie
        pending: list[tuple[Trie, Lexeme, tuple[Continuation, ...] | Closure]] = []
        for lexeme, thens in threads.items():
            if any(map(_IS_CHECK, thens)) and _may_close(lexeme):
                # A quote here would settle the check, so the mask can know its answer.
                text.append(QUOTE)
                settled = closure(thens, 0, text)
                text.pop()
                if settled.threads or settled.is_final:
                    pending.append((trie, CLOSING_QUOTE, settled))
                lexeme = self._without_quote(lexeme)
            pending.append((trie, lexeme, thens))
        self._scan_all(words, pending)

    def _scan_all(self, words: np.ndarray, pending: list) -> None:
        visited = set()
        for trie, lexeme, after in pending:
            checkpoint()
            scan = self._scans.get((lexeme, trie)) or self._scan(lexeme, trie)
            if scan.words is not None:
                np.bitwise_or(words, scan.words, out=words)
            elif scan.tokens is not None:
                walk.set_bits(words, scan.tokens)
            for label in scan.exits:
                begun = after if type(after) is Closure else unchecked_closure(after, label)
                key = (label, begun.first)
                rest = (
                    scan.remainders[key]
                    if key in scan.remainders
                    else self._remainders(scan, trie, *key)
                )
                if rest is not None and (rest, begun) not in visited:
                    visited.add((rest, begun))
                    pending += [(rest, *thread) for thread in begun.threads.items()]

    def _without_quote(self, lexeme: Lexeme) -> Lexeme:
        if isinstance(lexeme, Counted):
            return Counted(lexeme.inner, max(lexeme.low, 2), lexeme.high)
        if lexeme not in self._unclosed:
            moves = [move for move in lexeme.moves if move[0] != b'"']
            self._unclosed[lexeme] = Lexeme(moves=moves)
        return self._unclosed[lexeme]

    def _remainders(self, scan: _Scan, trie: Trie, label: int, first: int) -> Trie | None:
        rest = None
        if first:
            wanted = np.unpackbits(
                np.frombuffer(first.to_bytes(32, "little"), np.uint8), bitorder="little"
            )
            nodes = scan.exits[label]
            nodes = nodes[wanted.view(bool)[trie.nodes[nodes, walk.BYTE]]]
            if len(nodes):
                # Equal remainders are one trie, so that the scans of it are shared too.
                key = (trie, nodes.tobytes())
                rest = self._tries.get(key)
                if rest is None:
                    rest = self._tries[key] = self.vocabulary.remainders(trie, nodes)
                    self._cached_bytes += _ENTRY_BYTES + rest.nodes.nbytes + 3 * rest.tokens.nbytes
        scan.remainders[label, first] = rest
        return rest

    def _scan(self, lexeme: Lexeme, trie: Trie) -> _Scan:
        if isinstance(lexeme, Counted):
            return self._scan_counted(lexeme, trie)
        with self._walkers.borrow() as walker:
            count, exits = walker.walk(lexeme, trie)
            return self._keep((lexeme, trie), walker.found[0, :count], exits)

    def _keep(self, key: tuple, tokens: np.ndarray, exits: np.ndarray) -> _Scan:
        scan = self._scans[key] = _Scan(tokens, exits, self.vocabulary.words)
        mask_bytes = 0 if scan.words is None else scan.words.nbytes
        self._cached_bytes += _ENTRY_BYTES + mask_bytes + exits[0].nbytes
        return scan

    def _scan_counted(self, lexeme: Counted, trie: Trie) -> _Scan:
        lengths = self._lengths.get((lexeme.inner, trie)) or self._measure(lexeme.inner, trie)
        low, high = lexeme.low, lexeme.high
        if high is not None and high > low + lengths.reach + _LENGTH_SLACK:
            high = None
        key = (lexeme.inner, trie, low, high)
        if known := self._scans.get(key):
            return known
        fits = [
            state.fits(low - characters, None if high is None else high - characters)
            for state, characters in lengths.outcomes
        ]
        characters = lengths.exits[2]
        exits = lengths.exits[:, (characters >= low) & (high is None or characters <= high)]
        return self._keep(key, lengths.tokens[np.array(fits, bool).take(lengths.groups)], exits)

    def _measure(self, lexeme: Lexeme, trie: Trie) -> _Lengths:
        groups, outcomes = np.empty(0, np.int32), []
        with self._walkers.borrow() as walker:
            count, exits = walker.walk(lexeme, trie)
            tokens, exits = walker.found[0, :count].copy(), exits.copy()
            if count:
                groups, pairs = walk.group_tokens(walker.found, count, self.vocabulary.longest)
                outcomes = [(walker.states[state], added) for state, added in pairs.tolist()]
        owed = {
            state: min((len(text) for text, _ in state.endings()), default=0)
            for state in {state for state, _ in outcomes}
        }
        reach = max((characters + owed[state] for state, characters in outcomes), default=0)
        reach = max(reach, int(exits[2].max(initial=0)))
        lengths = _Lengths(tokens, groups, outcomes, exits, reach)
        self._lengths[lexeme, trie] = lengths
        self._cached_bytes += _ENTRY_BYTES + 8 * count + exits.nbytes
        return lengths


def _may_close(lexeme: Lexeme) -> bool:
    """Whether `lexeme` is the inside of a JSON string that may end here."""
    return lexeme.step(QUOTE) is CLOSING_QUOTE.step(QUOTE)
