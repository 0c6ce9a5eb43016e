"""One walk of a lexeme, from which the scan for any count of its characters follows."""

import numpy as np

from tokenrail.grammar.core.lexemes import Counted, Lexeme, counted
from tokenrail.grammar.masks import walk
from tokenrail.grammar.masks.scans import Group
from tokenrail.grammar.masks.vocabulary import Trie, Vocabulary
from tokenrail.grammar.masks.walker import Walker
from tokenrail.pacing import cached_property, checkpoint

# A maximum length this far past any token's reach cannot decide whether the token fits.
_SLACK = 64


class Lengths:
    """The tokens that a lexeme reads whole, grouped by outcome.

    An *outcome* is a state that some tokens leave the lexeme in, and the characters that they add.
    """

    def __init__(self, lexeme: Lexeme, trie: Trie, walker: Walker, vocabulary: Vocabulary) -> None:
        count, exits = walker.walk(lexeme, trie, counts=True)
        self.exits, self._word_count = exits.copy(), vocabulary.words
        self.labels = np.unique(exits[1]).tolist()
        # The exits before certain bytes, which are mostly few.
        self.exits_before: dict[int, np.ndarray] = {}
        self._outcomes: list[tuple[Lexeme, int]] = []
        self._tokens, self._starts = np.empty(0, np.int32), np.zeros(1, np.int64)
        if count:
            walker.name_last_states(count)
            self._tokens, self._starts, pairs = walk.group_tokens(
                walker.found, count, vocabulary.longest
            )
            self._outcomes = [(walker.states[state], added) for state, added in pairs.tolist()]
        least = {state: state.least_characters for state, _ in self._outcomes}
        checkpoint(len(least))
        # The outcomes that must be asked one by one whether they fit, and what the others need.
        self._unknown = [at for at, (state, _) in enumerate(self._outcomes) if least[state] is None]
        self._needed = np.array([added + (least[state] or 0) for state, added in self._outcomes])
        owed = {
            state: min((len(text) for text, _ in state.endings()), default=0)
            if size is None
            else size
            for state, size in least.items()
        }
        reach = max((added + owed[state] for state, added in self._outcomes), default=0)
        self._reach = max(reach, int(exits[2].max(initial=0)))
        self.size = self._tokens.nbytes + self.exits.nbytes + 100 * len(self._outcomes)

    def deciding_counts(self, lexeme: Counted) -> tuple[int, int | None]:
        """The lexeme's bounds, without a maximum that is too far off to affect any token."""
        is_far = lexeme.high is None or lexeme.high > lexeme.low + self._reach + _SLACK
        return lexeme.low, None if is_far else lexeme.high

    def _fitting(self, low: int, high: int | None) -> np.ndarray:
        fits = np.ones(len(self._needed), bool) if high is None else self._needed <= high
        checkpoint(len(self._unknown) // 8)
        for at in self._unknown:
            state, added = self._outcomes[at]
            fits[at] = state.fits(low - added, None if high is None else high - added)
        return fits

    @cached_property
    def _all_words(self) -> np.ndarray:
        words = np.zeros(self._word_count, np.int32)
        walk.set_bits(words, self._tokens)
        return words

    def mask(self, low: int, high: int | None) -> np.ndarray:
        return walk.mask_of_groups(
            self._all_words, self._tokens, self._starts, self._fitting(low, high)
        )

    def groups(self, low: int, high: int | None) -> list[Group]:
        starts = self._starts.tolist()
        return [
            Group(
                counted(state, low - added, None if high is None else high - added),
                self._tokens[starts[at] : starts[at + 1]],
            )
            for at in np.flatnonzero(self._fitting(low, high)).tolist()
            for state, added in [self._outcomes[at]]
        ]
