"""Put the run-time checks into a mask: drop the tokens that fail one or lead to a dead end."""

import numpy as np

from tokenrail.bitmask import allowed_among, forbid
from tokenrail.cursor import repeats
from tokenrail.cursor.parse import Parse
from tokenrail.cursor.sieve import Sieve
from tokenrail.grammar.core import completion
from tokenrail.grammar.core.completion import Effort
from tokenrail.grammar.core.lexemes import ENDLESS, UNFINISHED
from tokenrail.grammar.core.machine import DEAD_END, Continuation
from tokenrail.grammar.masks.scanner import Scanner
from tokenrail.grammar.masks.scans import Branch, Group

# The bytes to try after one token, and after all those of a mask. Each grows with the output, as
# more values are then taken.
_TRIES_PER_TOKEN, _TRIES_PER_MASK = 256, 2048
_QUOTE = ord('"')


def apply(
    words: np.ndarray, branches: list[Branch], scanner: Scanner, parse: Parse, needs_proof: bool
) -> bool:
    """Clear the tokens that fail a check or lead to a dead end. True if a sieve had to look."""
    _forbid_failing(words, branches, scanner, parse, needs_proof)
    return _forbid_dead_ends(words, branches, scanner, parse)


def _forbid_failing(
    words: np.ndarray, branches: list[Branch], scanner: Scanner, parse: Parse, needs_proof: bool
) -> None:
    """Clear from `words` the tokens that fail a run-time check."""
    suspects: set[int] = set()
    closing = set()
    for branch in branches:
        # A token that ends at a check gets through if any other continuation waits there too.
        if not (needs_proof or branch.past_check or branch.thens[0].pending):
            continue
        if len(branch.thens) == 1 and branch.thens[0].first_bytes() is not None:
            continue
        begun = scanner.closures.unchecked(branch.thens, branch.lexeme.some_label)
        if (needs_proof and begun.is_final) or not all(c.checks_key for c in begun.checks):
            parse.note_text_read()
        if needs_proof and begun.is_final:
            closing.add(branch)
            suspects.update(_ending_the_lexeme(branch, scanner))
        if begun.checks:
            closing.add(branch)
            suspects.update(_may_fail(words, branch, begun.checks, branches, scanner, parse.text))
    if not suspects:
        return
    # Most often they close a declared key, which another reading takes with no check.
    unchecked = np.zeros_like(words)
    for branch in branches:
        if not (branch.is_past_check or branch in closing):
            branch.scan.add_to(unchecked)
    for token in allowed_among(words & ~unchecked, np.fromiter(suspects, np.int32)):
        if parse.peek(scanner.vocabulary.token_bytes[token], token) is None:
            forbid(words, token)


def _may_fail(
    words: np.ndarray,
    branch: Branch,
    checks: tuple[Continuation, ...],
    branches: list[Branch],
    scanner: Scanner,
    text: bytearray,
) -> list[int]:
    """The tokens of `branch` that could fail one of `checks`, and so must be parsed singly."""
    taken = [check.taken() for check in checks]
    # Past another check, `taken` lacks the value which that one has just let through.
    if branch.lexeme.is_in_string and None not in taken and not branch.is_past_check:
        values = [each for collections in taken for each in collections or ()]
        ends = repeats.closing_a_repeat(branch, text, values, scanner.vocabulary)
        if ends is not None:
            if "" in ends and _cannot_close_here(branch, scanner, text):
                del ends[""]
                _forbid_closing(words, branch, branches, scanner)
            return [token for tokens in ends.values() for token in tokens]
    going_on = allowed_among(words, branch.past_check.tokens) if branch.past_check else []
    return going_on + _ending_the_lexeme(branch, scanner)


def _cannot_close_here(branch: Branch, scanner: Scanner, text: bytearray) -> bool:
    """Whether the checks refuse the branch's string as it stands."""
    is_at_hand = branch.trie is scanner.vocabulary.trie and branch.lexeme.step(_QUOTE) is not None
    return is_at_hand and all(t.is_check and t.settle(text + b'"') is None for t in branch.thens)


def _forbid_closing(
    words: np.ndarray, refused: Branch, branches: list[Branch], scanner: Scanner
) -> None:
    """Clear the tokens that close `refused`'s string here, unless another branch has them.

    After a declared key, hundreds of tokens would close it as an undeclared one.
    """
    kept = scanner.vocabulary.not_starting_with_quote.copy()
    for branch in branches:
        if branch.origin is not refused.origin:
            branch.scan.add_to(kept)
    words &= kept


def _ending_the_lexeme(branch: Branch, scanner: Scanner) -> list[int]:
    """The tokens that end exactly where the branch's lexeme does."""
    groups = [g for g in scanner.groups(branch) if g.state.label != UNFINISHED]
    return [token for group in groups if not group.state.first for token in group.tokens.tolist()]


def may_be_dead_end(thens: tuple[Continuation, ...]) -> bool:
    return all(then.pending & DEAD_END for then in thens)


def _forbid_dead_ends(
    words: np.ndarray, branches: list[Branch], scanner: Scanner, parse: Parse
) -> bool:
    """Clear the tokens after which the checks refuse every way to go on.

    Returns False if it is plain that there are none.
    """
    risky = [branch for branch in branches if branch.thens[0].pending & DEAD_END]
    if not risky:
        return False
    parse.note_text_read()
    if all(map((sieve := _DeadEndSieve(scanner, parse)).is_safe, risky)):
        return False
    sieve.narrow(words, branches)
    return True


class _DeadEndSieve(Sieve):
    """Drops a token only on proof that the checks refuse every way to go on after it."""

    keeps_unknown = True

    def __init__(self, scanner: Scanner, parse: Parse) -> None:
        super().__init__(scanner, parse)
        self._tries = _TRIES_PER_MASK + len(parse.text)

    def is_safe(self, branch: Branch) -> bool:
        if not may_be_dead_end(branch.thens):
            return True
        if not branch.lexeme.is_in_string or self._scanner.variety(branch) < self._enough(branch):
            return False
        # Those that close the string have passed its checks, and then only what follows counts.
        begun = self._scanner.closures.unchecked(branch.thens, branch.lexeme.some_label)
        return begun.is_final or not all(map(may_be_dead_end, begun.threads.values()))

    def judge_state(self, branch: Branch, group: Group) -> bytes | bool:
        return b"" if group.state.variety >= self._enough(branch) else True

    def _enough(self, branch: Branch) -> int:
        """The number of ways to go on that rules out a dead end.

        No search could try so many, and the output has fewer values to repeat.
        """
        if any(then.has_solutions for then in branch.thens):
            return ENDLESS
        return _TRIES_PER_TOKEN + len(self._parse.text)

    def judge_token(self, token: int) -> bytes | None:
        if (reached := self._parse.peek(self._vocabulary.token_bytes[token], token)) is None:
            return None
        allowed = min(_TRIES_PER_TOKEN + len(self._parse.text), self._tries)
        effort = Effort(allowed)
        ending = next(completion.search(*reached, effort, until=DEAD_END), None)
        self._tries = max(self._tries - (allowed - effort.tries), 0)
        return b"" if ending is None and effort.tries <= 0 else ending
