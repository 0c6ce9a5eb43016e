"""Which tokens a parser state allows.

A scan runs one lexeme down a trie. It gives the tokens that the lexeme reads whole, and a smaller
trie of what remains of the tokens in which it ends; the lexemes that follow then scan that. A scan
knows nothing of its context, so the inside of a string is scanned once for all constraints.
"""

import itertools
from dataclasses import dataclass

import numpy as np

from tokenrail.grammar.lexemes import CLOSED, ENDLESS, Counted, Lexeme, WordChoice, counted
from tokenrail.grammar.machine import Threads, unchecked_closure
from tokenrail.grammar.masks import walk
from tokenrail.grammar.masks.scans import Branch, Group, Scan
from tokenrail.grammar.masks.vocabulary import Trie, Vocabulary
from tokenrail.grammar.masks.walker import Walkers
from tokenrail.grammar.tokens import OneToken
from tokenrail.pacing import cached_property, checkpoint

_CACHE_BYTES = 96 << 20
# What a scan and the lexeme that it keeps alive take, apart from their arrays.
_ENTRY_BYTES = 1000
_GROUP_BYTES = 400
# A maximum length this far past any token's reach cannot decide whether the token fits.
_LENGTH_SLACK = 64
_ANY_BYTE = (1 << 256) - 1


@dataclass
class _Lengths:
    """A walk that remembers where each token leaves a string, and how many characters it adds."""

    tokens: np.ndarray
    groups: np.ndarray
    outcomes: list[tuple[Lexeme, int]]
    exits: np.ndarray
    reach: int

    @cached_property
    def split(self) -> list[np.ndarray]:
        """The tokens of each outcome."""
        return _split(self.tokens, self.groups)[1]


class Scanner:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self._walkers = Walkers(vocabulary.longest)
        self._forget_scans()

    def _forget_scans(self) -> None:
        self._scans: dict[tuple, Scan] = {}
        self._lengths: dict[tuple[Lexeme, Trie], _Lengths] = {}
        self._tries: dict[tuple[Trie, bytes], Trie] = {}
        self._cached_bytes = 0

    def allow(self, words: np.ndarray, threads: Threads) -> tuple[list[Branch], bool]:
        """Set the bit of each token that `threads` can read if every run-time check passes.

        Returns the branches, and whether any of them waits for a check or passes one.
        """
        if self._cached_bytes > _CACHE_BYTES:
            self._forget_scans()
        branches, visited, pending_checks = [], set(), 0
        pending = [(self.vocabulary.trie, *thread, False) for thread in threads.items()]
        for trie, lexeme, thens, is_past_check in pending:
            scan = self._scans.get((lexeme, trie)) or self._scan(lexeme, trie)
            scan.add_to(words)
            branch = Branch(scan, trie, lexeme, thens, is_past_check)
            branches.append(branch)
            pending_checks |= thens[0].pending | is_past_check
            for label in scan.exits:
                begun = unchecked_closure(thens, label)
                key = (label, begun.first)
                rest = (
                    scan.remainders[key]
                    if key in scan.remainders
                    else self._remainders(scan, trie, *key)
                )
                if rest is None:
                    continue
                is_past = is_past_check
                if begun.checks:
                    branch.past_check, is_past = rest, True
                if (rest, begun, is_past) not in visited:
                    checkpoint()
                    visited.add((rest, begun, is_past))
                    pending += [(rest, *thread, is_past) for thread in begun.threads.items()]
        return branches, bool(pending_checks)

    def groups(self, branch: Branch) -> list[Group]:
        """The tokens that end inside the branch's lexeme, by the state that they leave it in."""
        scan, lexeme = branch.scan, branch.lexeme
        if scan.groups is None and scan.tokens is None and scan.words is None:
            scan.groups = []
        elif scan.groups is None and isinstance(lexeme, Counted):
            lengths = self._lengths_of(lexeme.inner, branch.trie)
            low, high = _deciding_counts(lexeme, lengths)
            ranges = [(low - n, None if high is None else high - n) for _, n in lengths.outcomes]
            scan.groups = [
                Group(counted(state, *left), tokens)
                for (state, _), left, tokens in zip(
                    lengths.outcomes, ranges, lengths.split, strict=True
                )
                if state.fits(*left)
            ]
        elif scan.groups is None:
            with self._walkers.borrow() as walker:
                count, _ = walker.walk(lexeme, branch.trie)
                states, parts = _split(walker.found[0, :count], walker.found[1, :count])
                scan.groups = list(map(Group, map(walker.states.__getitem__, states), parts))
            self._cached_bytes += 4 * count
        else:
            return scan.groups
        self._cached_bytes += _GROUP_BYTES * len(scan.groups)
        return scan.groups

    def reserve(self, branch: Branch) -> int:
        """Bytes that are enough to end the branch's lexeme after any of its tokens."""
        scan = branch.scan
        if scan.reserve is None:
            is_listed = isinstance(branch.lexeme, WordChoice)
            states = [branch.lexeme] if is_listed else [g.state for g in self.groups(branch)]
            scan.reserve = max((state.reserve for state in states), default=0)
        return scan.reserve

    def variety(self, branch: Branch) -> int:
        """The fewest ways on that a token leaves the branch's lexeme, if it leaves any."""
        scan = branch.scan
        if scan.variety is None:
            states = [group.state for group in self.groups(branch) if group.state.moves]
            scan.variety = min((state.variety for state in states), default=ENDLESS)
        return scan.variety

    def tokens_along(self, lexeme: Lexeme, trie: Trie) -> list[int]:
        """The tokens of `trie` that `lexeme` reads whole, or that go on after its end."""
        scan = self._scans.get((lexeme, trie)) or self._scan(lexeme, trie)
        rests = [self._remainders(scan, trie, label, _ANY_BYTE) for label in scan.exits]
        groups = self.groups(Branch(scan, trie, lexeme, (), False))
        parts = [group.tokens for group in groups] + [rest.tokens for rest in rests if rest]
        return [token for part in parts for token in part.tolist()]

    def _remainders(self, scan: Scan, trie: Trie, label: int, first: int) -> Trie | None:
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

    def _scan(self, lexeme: Lexeme, trie: Trie) -> Scan:
        if isinstance(lexeme, Counted):
            return self._scan_counted(lexeme, trie)
        if isinstance(lexeme, OneToken):
            return self._scan_token(lexeme, trie)
        with self._walkers.borrow() as walker:
            count, exits = walker.walk(lexeme, trie)
            return self._keep((lexeme, trie), walker.found[0, :count], exits)

    def _scan_token(self, lexeme: OneToken, trie: Trie) -> Scan:
        """It reads no part of a token. Whether a stop token may come is the cursor's to say."""
        ids = lexeme.ids if trie is self.vocabulary.trie else lexeme.ids[:0]
        ids = ids[~np.isin(ids, self.vocabulary.stop_ids)]
        scan = self._keep((lexeme, trie), ids, np.empty((3, 0), np.int32))
        scan.groups = [Group(CLOSED, ids)] if len(ids) else []
        return scan

    def _keep(self, key: tuple, tokens: np.ndarray, exits: np.ndarray) -> Scan:
        scan = self._scans[key] = Scan(tokens, exits, self.vocabulary.words)
        mask_bytes = 0 if scan.words is None else scan.words.nbytes
        self._cached_bytes += _ENTRY_BYTES + mask_bytes + exits[0].nbytes
        return scan

    def _scan_counted(self, lexeme: Counted, trie: Trie) -> Scan:
        lengths = self._lengths_of(lexeme.inner, trie)
        low, high = _deciding_counts(lexeme, lengths)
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

    def _lengths_of(self, lexeme: Lexeme, trie: Trie) -> _Lengths:
        if known := self._lengths.get((lexeme, trie)):
            return known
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
        self._cached_bytes += _ENTRY_BYTES + 12 * count + exits.nbytes
        return lengths


def _deciding_counts(lexeme: Counted, lengths: _Lengths) -> tuple[int, int | None]:
    is_far = lexeme.high is None or lexeme.high > lexeme.low + lengths.reach + _LENGTH_SLACK
    return lexeme.low, None if is_far else lexeme.high


def _split(tokens: np.ndarray, keys: np.ndarray) -> tuple[list[int], list[np.ndarray]]:
    """The distinct keys in order, and the tokens of each."""
    order = keys.argsort(kind="stable")
    keys, tokens = keys[order], tokens[order]
    starts = [0, *(np.flatnonzero(keys[1:] != keys[:-1]) + 1).tolist()]
    return keys[starts].tolist(), [tokens[a:b] for a, b in itertools.pairwise([*starts, None])]
