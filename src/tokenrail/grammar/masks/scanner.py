"""Which tokens a parser state allows.

A scan runs one lexeme down a trie. It gives the tokens that the lexeme reads whole, and a smaller
trie of what remains of the tokens in which it ends; the lexemes that follow then scan that. A scan
knows nothing of its context, so the inside of a string is scanned once for all constraints. Where
the remainders would not be small, the parser state is scanned as one lexeme: see `joint.py`.
"""

import functools
import itertools

import numpy as np

from tokenrail.grammar import limits
from tokenrail.grammar.core import lexemes
from tokenrail.grammar.core.lexemes import CLOSED, ENDLESS, ByCharacter, Counted, Lexeme
from tokenrail.grammar.core.machine import SHARED_CLOSURES, Closures, Threads
from tokenrail.grammar.core.tokens import OneToken
from tokenrail.grammar.core.words import WordChoice, Words
from tokenrail.grammar.masks import walk
from tokenrail.grammar.masks.joint import AT_END, Joint, Joints, TooTangled
from tokenrail.grammar.masks.lengths import Lengths
from tokenrail.grammar.masks.scans import Branch, CountedScan, Group, Scan, WalkedScan
from tokenrail.grammar.masks.vocabulary import Trie, Vocabulary
from tokenrail.grammar.masks.walker import ALL_WANTED, Walker, Walkers
from tokenrail.grammar.regex import terms
from tokenrail.pacing import checkpoint

_CACHE_BYTES, _CACHE_BYTES_OF_SOURCE = 48 << 20, 8 << 20
# What a scan and the lexeme that it keeps alive take, apart from their arrays.
_ENTRY_BYTES = 1000
_GROUP_BYTES, _KEY_BYTES = 400, 150
_JOINT_BYTES = 3000
_ANY_BYTE = (1 << 256) - 1
# With more exits than this, or more branches beyond those of the threads, a joint scan is cheaper.
_MOST_EXITS, _MOST_BRANCHES = 4000, 4000
# Past this many branches, a token that is allowed already is not read in yet another way.
_MOST_READINGS = 100
# The new parser states that one joint scan may meet.
_MOST_JOINTS = 600
_MOST_PLAIN_STATES = 24
_MANY_BRANCHES, _MOST_KEPT_MASKS = 24, 64
_ENTRIES_PER_UNIT, _THREADS_PER_UNIT = 80, 64
_NO_EXITS = np.empty((2, 0), np.int32)
_NOTHING_READ = Scan(())


class _Scattered(Exception):
    """Raised when a lexeme can end in so many places that a joint scan is cheaper."""


class Scanner:
    """Computes the masks of one vocabulary, and caches its scans for all constraints."""

    closures = SHARED_CLOSURES
    _most_bytes = _CACHE_BYTES

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self._walkers = Walkers(vocabulary.longest)
        self._forget_scans()
        _load_loops()

    def _forget_scans(self) -> None:
        self._forget_walked_scans()
        self._counted: dict[tuple, Scan] = {}
        self._lengths: dict[tuple[Lexeme, Trie], Lengths] = {}
        self._tries: dict[bytes, Trie] = {}
        # The lexemes of parser states that needed a joint scan, as others like them will.
        self._scattering: set[tuple[Lexeme, ...]] = set()
        # And those for which a joint scan was given up.
        self._tangled: set[tuple[Lexeme, ...]] = set()
        self._joints = Joints(self.closures)
        # Of parser states that had many branches.
        self._masks: dict[tuple, tuple[np.ndarray, tuple[list[Branch], bool]]] = {}
        self._cached_bytes = 0

    def _forget_walked_scans(self) -> None:
        self.vocabulary.trie.scans = {}

    def _keep_walked_scan(self, lexeme: Lexeme, trie: Trie, scan: Scan) -> None:
        trie.scans[lexeme] = scan

    def allow(self, words: np.ndarray, threads: Threads) -> tuple[list[Branch], bool]:
        """Set in the empty mask `words` each token that `threads` can read if every check passes.

        Returns the branches, and whether any of them waits for a check or passes one.
        """
        if self._cached_bytes > self._most_bytes:
            self._forget_scans()
        if self._masks and (known := self._masks.get(tuple(threads.items()))):
            words[:] = known[0]
            return known[1]
        found = limits.within_work("for one mask", limits.STEP_WORK, self._allow, words, threads)
        if len(found[0]) > _MANY_BRANCHES and not found[1]:
            if len(self._masks) >= _MOST_KEPT_MASKS:
                self._masks = {}
            self._masks[tuple(threads.items())] = words.copy(), found
        return found

    def _allow(self, words: np.ndarray, threads: Threads) -> tuple[list[Branch], bool]:
        """Scan lexeme by lexeme, or jointly where that is cheaper and possible."""
        try:
            if not (self._scattering and tuple(threads) in self._scattering):
                try:
                    is_tangled = bool(self._tangled) and tuple(threads) in self._tangled
                    return self._by_lexeme(words, threads, is_tangled)
                except _Scattered:
                    self._scattering.add(tuple(threads))
            return self._jointly(words, threads), False
        except TooTangled:
            self._scattering.discard(tuple(threads))
            self._tangled.add(tuple(threads))
            return self._by_lexeme(words, threads, True)

    def _jointly(self, words: np.ndarray, threads: Threads) -> list[Branch]:
        """Scan the whole parser state as one lexeme."""
        trie, known = self.vocabulary.trie, len(self._joints)
        branches = [
            Branch(self._scan_of(lexeme, trie), trie, lexeme, threads[lexeme], False)
            for lexeme in threads
        ]
        try:
            self._joints.allow_more(_MOST_JOINTS)
            joint = self._joints.of(threads)
            branches.append(Branch(self._scan_of(joint, trie), trie, joint, AT_END, False))
        finally:
            self._joints.allow_more(None)
            self._cached_bytes += _JOINT_BYTES * (len(self._joints) - known)
        for branch in branches:
            branch.scan.add_to(words)
        return branches

    def _wanted_by(self, lexeme: Lexeme, trie: Trie) -> np.ndarray:
        """The entries that a walk must visit.

        A joint skips the tokens that its lexemes read whole.
        """
        if not isinstance(lexeme, Joint):
            return ALL_WANTED
        words = np.zeros(self.vocabulary.words, np.int32)
        for each in lexeme.readers:
            self._scan_of(each, trie).add_to(words)
        return walk.count_unset(words, trie.tokens)

    def _by_lexeme(
        self, words: np.ndarray, threads: Threads, at_any_cost: bool
    ) -> tuple[list[Branch], bool]:
        """Scan each lexeme, then what follows it over the remainders of the tokens, and so on."""
        branches, visited, pending_checks = [], set(), 0
        root = self.vocabulary.trie
        pending = [(root, lexeme, thens, False, lexeme) for lexeme, thens in threads.items()]
        if len(threads) > _THREADS_PER_UNIT:
            checkpoint(len(threads) // 4)
        for trie, lexeme, thens, is_past_check, origin in pending:
            scan = trie.scans.get(lexeme) or self._scan(lexeme, trie)
            if scan is _NOTHING_READ and trie is not root:
                continue
            scan.add_to(words)
            branch = Branch(scan, trie, lexeme, thens, is_past_check, origin)
            branches.append(branch)
            pending_checks |= thens[0].pending | is_past_check
            for label in scan.labels:
                # Mostly no token goes on into what follows, whose closure is then not needed.
                first = thens[0].first_bytes() if len(thens) == 1 else None
                begun = self.closures.unchecked(thens, label) if first is None else None
                key = (label, begun.first if begun else first or 0)
                if (rest := scan.remainders.get(key, root)) is root:
                    rest = self._remainders(scan, trie, *key, at_any_cost)
                if rest is None:
                    continue
                begun = begun or self.closures.unchecked(thens, label)
                is_past = is_past_check
                if begun.checks:
                    branch.past_check, is_past = rest, True
                is_plenty = len(branches) > _MOST_READINGS and not pending_checks
                if is_plenty and not walk.has_unset(words, rest.tokens):
                    continue
                # Readings that pass a check stay apart, as that check may refuse only one of them.
                if (place := (rest, begun, is_past and origin)) not in visited:
                    visited.add(place)
                    if len(begun.threads) > _THREADS_PER_UNIT:
                        checkpoint(len(begun.threads) // _THREADS_PER_UNIT)
                    for following, waiting in begun.threads.items():
                        if following.first & rest.first:
                            pending.append((rest, following, waiting, is_past, origin))
                    if len(pending) > len(threads) + _MOST_BRANCHES:
                        checkpoint(len(begun.threads))
                        if not at_any_cost:
                            raise _Scattered
        return branches, bool(pending_checks)

    def groups(self, branch: Branch) -> list[Group]:
        """The tokens that end inside the branch's lexeme, by the state that they leave it in."""
        scan = branch.scan
        if scan.groups is not None:
            return scan.groups
        if scan.tokens is None and scan.words is None:
            scan.groups = []
        elif isinstance(scan, CountedScan):
            scan.groups = scan.lengths.groups(*scan.counts)
        else:
            wanted, walker = self._wanted_by(branch.lexeme, branch.trie), self._walkers.borrow()
            count, _ = walker.walk(branch.lexeme, branch.trie, wanted)
            walker.name_last_states(count)
            states, parts = _split(walker.found[0, :count], walker.found[1, :count])
            scan.groups = list(map(Group, map(walker.states.__getitem__, states), parts))
            self._walkers.give_back(walker)
            self._cached_bytes += 4 * count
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
        if scan.variety is None and _stays_endless(branch.lexeme):
            scan.variety = ENDLESS
        elif scan.variety is None:
            states = [group.state for group in self.groups(branch) if group.state.first]
            scan.variety = min((state.variety for state in states), default=ENDLESS)
        return scan.variety

    def tokens_along(self, lexeme: Lexeme, trie: Trie) -> list[int]:
        """The tokens of `trie` that `lexeme` reads whole, or that go on after its end."""
        scan = self._scan_of(lexeme, trie)
        rests = [self._remainders(scan, trie, label, _ANY_BYTE, True) for label in scan.labels]
        groups = self.groups(Branch(scan, trie, lexeme, (), False))
        parts = [group.tokens for group in groups] + [rest.tokens for rest in rests if rest]
        return [token for part in parts for token in part.tolist()]

    def _remainders(
        self, scan: Scan, trie: Trie, label: int, first: int, at_any_cost: bool
    ) -> Trie | None:
        """The trie of the tokens' rests after the lexeme's end that begin with one of `first`."""
        rest = None
        if first and len(nodes := scan.exits(trie, label, first)):
            if len(nodes) > _MOST_EXITS and not at_any_cost:
                raise _Scattered
            entries = self.vocabulary.remainders(
                trie, nodes, scan.words if scan.is_pruned else None
            )
            # In a trie of remainders, several ways to split a token can end at one place.
            rest = self._trie_of(entries, trie is not self.vocabulary.trie and len(nodes) > 1)
        scan.remainders[label, first] = rest
        return rest

    def _trie_of(self, entries: np.ndarray, may_repeat: bool) -> Trie | None:
        """The trie of `entries`.

        Equal remainders get one trie, so that its scans are shared too.
        """
        checkpoint(1 + entries.shape[1] // _ENTRIES_PER_UNIT // 8)
        if may_repeat:
            entries = entries[:, np.unique(entries[1], return_index=True)[1]]
        key = entries[1].tobytes()
        if key and key not in self._tries:
            checkpoint(4 + entries.shape[1] // _ENTRIES_PER_UNIT)
            trie = self._tries[key] = self.vocabulary.trie_of(entries)
            self._cached_bytes += _ENTRY_BYTES + trie.nodes.nbytes + 3 * trie.tokens.nbytes
        return self._tries.get(key)

    def _scan_of(self, lexeme: Lexeme, trie: Trie) -> Scan:
        return trie.scans.get(lexeme) or self._scan(lexeme, trie)

    def _scan(self, lexeme: Lexeme, trie: Trie) -> Scan:
        if type(lexeme) is Counted:
            return self._scan_counted(lexeme, trie)
        if type(lexeme) is OneToken:
            scan: Scan = self._scan_token(lexeme, trie)
        elif type(lexeme) is WordChoice:
            scan = _scan_words(lexeme, trie, self.vocabulary.words)
        elif trie is self.vocabulary.trie and lexeme.reads_anything:
            scan = self._scan_open_string(lexeme)
        else:
            wanted, walker = self._wanted_by(lexeme, trie), self._walkers.borrow()
            count, exits = walker.walk(lexeme, trie, wanted)
            exits = _NO_EXITS if isinstance(lexeme, Joint) else exits
            scan = _NOTHING_READ
            if count or exits.shape[1]:
                scan = WalkedScan(walker.found[0, :count], exits, trie, self.vocabulary.words)
            self._walkers.give_back(walker)
        self._keep_walked_scan(lexeme, trie, scan)
        self._cached_bytes += _ENTRY_BYTES + scan.size if scan is not _NOTHING_READ else _KEY_BYTES
        return scan

    def _scan_open_string(self, lexeme: Lexeme) -> WalkedScan:
        """Scan a string that `reads_anything`. Only a token with a quote needs a walk."""
        vocabulary, any_string = self.vocabulary, lexemes.text(terms.EVERYTHING, lexeme.encoding)
        wanted, unwalked = ALL_WANTED, None
        if lexeme is not any_string:
            wanted, unwalked = vocabulary.quotes_before, np.zeros(vocabulary.words, np.int32)
            self._scan_of(any_string, vocabulary.trie).add_to(unwalked)
            unwalked &= vocabulary.without_quote
        walker = self._walkers.borrow()
        count, exits = walker.walk(lexeme, vocabulary.trie, wanted)
        scan = WalkedScan(
            walker.found[0, :count], exits, vocabulary.trie, vocabulary.words, unwalked=unwalked
        )
        self._walkers.give_back(walker)
        return scan

    def _scan_token(self, lexeme: OneToken, trie: Trie) -> WalkedScan:
        """Scan a lexeme that reads one whole token by its id.

        Stop tokens are left to the cursor.
        """
        ids = lexeme.ids if trie is self.vocabulary.trie else lexeme.ids[:0]
        ids = ids[~np.isin(ids, self.vocabulary.stop_ids)]
        scan = WalkedScan(ids, _NO_EXITS, trie, self.vocabulary.words)
        scan.groups = [Group(CLOSED, ids)] if len(ids) else []
        return scan

    def _scan_counted(self, lexeme: Counted, trie: Trie) -> Scan:
        """Scan a lexeme with bounds on its length, from one walk that serves all bounds."""
        if (lengths := self._lengths.get((lexeme.inner, trie))) is None:
            walker = self._walkers.borrow()
            lengths = Lengths(lexeme.inner, trie, walker, self.vocabulary)
            self._walkers.give_back(walker)
            self._lengths[lexeme.inner, trie] = lengths
            self._cached_bytes += _ENTRY_BYTES + lengths.size + 4 * self.vocabulary.words
        key = (lengths, *lengths.deciding_counts(lexeme))
        if (scan := self._counted.get(key)) is None:
            scan = self._counted[key] = CountedScan(*key)
            self._cached_bytes += _ENTRY_BYTES + 4 * self.vocabulary.words
        return scan


class ScopedScanner(Scanner):
    """The scanner of one `Scope`.

    It caches the scans of that text, and `shared` caches the rest.
    """

    _most_bytes = _CACHE_BYTES_OF_SOURCE

    def __init__(self, shared: Scanner, closures: Closures) -> None:
        self._shared, self.closures = shared, closures
        super().__init__(shared.vocabulary)
        self._walkers = Walkers(self.vocabulary.longest, is_for_source=True)

    def _forget_walked_scans(self) -> None:
        self._scans: dict[tuple[Lexeme, Trie], Scan] = {}

    def _keep_walked_scan(self, lexeme: Lexeme, trie: Trie, scan: Scan) -> None:
        self._scans[lexeme, trie] = scan

    def allow(self, words: np.ndarray, threads: Threads) -> tuple[list[Branch], bool]:
        if self._shared._cached_bytes > _CACHE_BYTES:
            self._shared._forget_scans()
        return super().allow(words, threads)

    def groups(self, branch: Branch) -> list[Group]:
        return self._shared.groups(branch) if branch.lexeme.is_shared else super().groups(branch)

    def _trie_of(self, entries: np.ndarray, may_repeat: bool) -> Trie | None:
        return self._shared._trie_of(entries, may_repeat)

    def _scan(self, lexeme: Lexeme, trie: Trie) -> Scan:
        if lexeme.is_shared:
            return self._shared._scan(lexeme, trie)
        return self._scans.get((lexeme, trie)) or super()._scan(lexeme, trie)


def _stays_endless(lexeme: Lexeme) -> bool:
    """Whether it plainly has endless ways on after any text, which saves a walk."""
    if lexeme.reads_anything:
        return True
    states, seen = [lexeme], {lexeme}
    for state in states:
        if len(states) > _MOST_PLAIN_STATES or not (
            isinstance(state, ByCharacter) and state.is_endless
        ):
            return False
        fresh = set(state.by_character()[1]) - seen
        seen |= fresh
        states += fresh
    return True


def _scan_words(choice: WordChoice, trie: Trie, word_count: int) -> Scan:
    offered = choice.bits.to_bytes((choice.bits.bit_length() + 7) // 8, "little")
    tokens, exits = walk.walk_words(
        trie.nodes,
        trie.tokens,
        trie.shortcuts,
        *choice.table.packed,
        offered,
        choice.start,
        choice.depth,
    )
    checkpoint(1 + len(offered) // 8)
    return WalkedScan(tokens, exits, trie, word_count, may_prune=False)


@functools.cache
def _load_loops() -> None:
    """Call each numba loop once, so that loading it does not hold up a later mask."""
    sample = Vocabulary([b"a", b"ab"], ())
    any_text, trie = lexemes.text(terms.EVERYTHING), sample.trie
    walker = Walker(sample.longest)
    lengths = Lengths(any_text, trie, walker, sample)
    scan = WalkedScan(trie.tokens, lengths.exits, trie, sample.words)
    nodes = scan.exits(trie, 0, _ANY_BYTE)
    sample.trie_of(sample.remainders(trie, nodes, None))
    walk.leading_to_unset(trie.nodes, trie.tokens, lengths.mask(0, 1), nodes)
    walk.count_unset(trie.tokens, trie.tokens)
    walk.has_unset(trie.tokens, trie.tokens)
    walk.digest(trie.tokens)
    walk.distinct(trie.tokens)
    sample.fewest_tokens(b"a")
    sample.first_open_token(b"a", _ANY_BYTE)
    _scan_words(WordChoice(Words([(b"a", 0)]), 1, 0, 0), trie, sample.words)


def _split(tokens: np.ndarray, keys: np.ndarray) -> tuple[list[int], list[np.ndarray]]:
    """The distinct keys in order, and the tokens of each."""
    # numpy sorts 16-bit keys in linear time.
    order = (keys.astype(np.uint16) if keys.max() < 1 << 16 else keys).argsort(kind="stable")
    keys, tokens = keys[order], tokens[order]
    starts = [0, *(np.flatnonzero(keys[1:] != keys[:-1]) + 1).tolist()]
    return keys[starts].tolist(), [tokens[a:b] for a, b in itertools.pairwise([*starts, None])]
