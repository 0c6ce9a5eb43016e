"""Narrow a mask to the tokens that have a way to end, parsing as few single tokens as possible.

Tokens that leave the parser in one state share their fate, unless a run-time check reads them.
"""

import numpy as np

from tokenrail.bitmask import allow, allowed_among, allows, forbid
from tokenrail.cursor import repeats
from tokenrail.cursor.parse import Parse
from tokenrail.grammar.core.machine import REPEATS
from tokenrail.grammar.masks import walk
from tokenrail.grammar.masks.scanner import Scanner
from tokenrail.grammar.masks.scans import Branch, Group

# A group of up to this many tokens is judged token by token.
_FEW_TOKENS = 4
# Of the tokens that a validator must see one by one, those past this many get no look.
_MOST_LOOKS = 2048
_REPRESENTATIVE_CANDIDATES = 64


class Sieve:
    """Narrows one mask. A subclass says what counts as a way to end."""

    # Whether a token stays when nothing is known about it.
    keeps_unknown = False

    def __init__(self, scanner: Scanner, parse: Parse) -> None:
        self._scanner, self._parse, self._vocabulary = scanner, parse, scanner.vocabulary
        # The endings that were found: for groups, and for single tokens, which have the last word.
        self._of_groups: list[tuple[np.ndarray, bytes]] = []
        self._of_tokens: dict[int, bytes | None] = {}

    def is_safe(self, branch: Branch) -> bool:
        """Whether all the tokens of `branch` stay, so that none need be judged."""
        raise NotImplementedError

    def judge_state(self, branch: Branch, group: Group) -> bytes | bool:
        """An ending for the whole group, False if it has none, or True if that needs parsing."""
        raise NotImplementedError

    def judge_token(self, token: int) -> bytes | None:
        """An ending after `token`, if there is one."""
        raise NotImplementedError

    def ending_after(self, token: int) -> bytes | None:
        """The ending that kept `token` in the mask, if one was found."""
        if token in self._of_tokens:
            return self._of_tokens[token]
        return next((ending for tokens, ending in self._of_groups if token in tokens), None)

    def narrow(self, words: np.ndarray, branches: list[Branch]) -> None:
        """Clear from `words` the tokens of `branches` that have no way to end."""
        sure, likely = np.zeros((2, len(words)), np.int32)
        suspects: list[int] = []
        unknown: list[np.ndarray] = []
        endings: set[bytes] = set()
        for branch in branches:
            if self.is_safe(branch):
                branch.scan.add_to(sure)
                continue
            pending = _pending(branch)
            for group in self._scanner.groups(branch):
                verdict = self.judge_state(branch, group)
                if isinstance(verdict, bytes):
                    self._keep(group, verdict, sure)
                elif not verdict:
                    continue
                elif len(group.tokens) <= _FEW_TOKENS:
                    suspects += group.tokens.tolist()
                elif _is_read_by_check(branch):
                    unknown.append(group.tokens)
                elif (ending := self._judge_representative(group, words)) is not None:
                    self._keep(group, ending, likely)
                    endings.add(ending)
                    if pending & REPEATS and not branch.lexeme.is_in_string:
                        suspects += repeats.spelling_a_number(
                            group.tokens.tolist(), self._parse.text, ending, self._vocabulary
                        )
                elif self.keeps_unknown:
                    unknown.append(group.tokens)
        for branch in branches if endings else ():
            if branch.lexeme.is_in_string and _pending(branch) & REPEATS:
                suspects += self._spelling_a_string(branch, endings)
        if unknown:
            # The lower ids are the commoner tokens in most vocabularies.
            tokens = np.sort(np.concatenate(unknown))
            suspects += tokens[:_MOST_LOOKS].tolist()
            if self.keeps_unknown:
                walk.set_bits(likely, tokens)
        for token in allowed_among(words & ~sure, np.array(suspects, np.int32)):
            (forbid if self._look(token) is None else allow)(likely, token)
        words &= sure | likely

    def _keep(self, group: Group, ending: bytes, words: np.ndarray) -> None:
        walk.set_bits(words, group.tokens)
        self._of_groups.append((group.tokens, ending))

    def _look(self, token: int) -> bytes | None:
        """`judge_token`, remembered."""
        if token not in self._of_tokens:
            self._of_tokens[token] = self.judge_token(token)
        return self._of_tokens[token]

    def _judge_representative(self, group: Group, words: np.ndarray) -> bytes | None:
        """Judge a group by its longest token, which is the least likely to repeat anything."""
        spaced = group.tokens[:: len(group.tokens) // _REPRESENTATIVE_CANDIDATES + 1].tolist()
        token_bytes = self._vocabulary.token_bytes
        for token in sorted(spaced, key=lambda token: -len(token_bytes[token])):
            if allows(words, token):
                return self._look(token)
        return None

    def _spelling_a_string(self, branch: Branch, endings: set[bytes]) -> list[int]:
        text = self._parse.text
        others = b' " '.join([text, *endings])
        return sorted(repeats.spelling_a_string(branch, text, others, self._scanner))


def _pending(branch: Branch) -> int:
    """The flags of all the run-time checks that wait for the branch's lexeme."""
    pending = 0
    for then in branch.thens:
        pending |= then.pending
    return pending


def _is_read_by_check(branch: Branch) -> bool:
    """Whether a check's answer may depend on which of the branch's tokens is written."""
    if any(then.is_check and then.taken() is None for then in branch.thens):
        return True
    # Such a token holds parts of two strings, which may repeat each other.
    return branch.is_past_check and branch.lexeme.is_in_string and bool(_pending(branch) & REPEATS)
