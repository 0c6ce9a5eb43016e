"""Put the budget into a mask: keep the tokens after which a plan still fits.

A plan is the fewest tokens that spell some short, valid ending.
"""

import functools
import itertools
from collections.abc import Callable, Iterable
from typing import TypeVar

import numpy as np

from tokenrail.cursor.checks import may_be_dead_end
from tokenrail.cursor.parse import Parse
from tokenrail.cursor.sieve import Sieve
from tokenrail.cursor.states import ENTRY_BYTES
from tokenrail.grammar import limits
from tokenrail.grammar.core import completion
from tokenrail.grammar.core.completion import Effort
from tokenrail.grammar.core.lexemes import ENDLESS, Lexeme
from tokenrail.grammar.core.machine import OPAQUE, Continuation, Position
from tokenrail.grammar.core.recognizer import Recognizer
from tokenrail.grammar.masks.scanner import Scanner
from tokenrail.grammar.masks.scans import Branch, Group
from tokenrail.grammar.masks.vocabulary import Vocabulary
from tokenrail.pacing import cached_property

# The ending of the fewest bytes need not have the fewest tokens.
_MOST_ENDINGS = 8
# The bytes to try for one plan, and for all the plans of a mask.
TRIES_PER_PLAN, TRIES_PER_MASK = 256, 1024
_REMEMBERED_STATES, _REMEMBERED_TOKENS = 1024, 32
_Result = TypeVar("_Result")


def planning(function: Callable[..., _Result], *arguments: object) -> _Result:
    """Call `function` within the limit on the work of plans and run-time checks."""
    return limits.within_work("to find a way to end", limits.PLAN_WORK, function, *arguments)


class Planner:
    """Searches for plans, for all the outputs of one constraint."""

    def __init__(self, recognizer: Recognizer, vocabulary: Vocabulary) -> None:
        self.recognizer, self._vocabulary = recognizer, vocabulary

    @cached_property
    def unchecked(self) -> Callable[[Lexeme, tuple[Continuation, ...]], tuple[int, bytes]]:
        """`_unchecked_ending`, cached: inside a string, every mask asks about the same states."""
        ending = functools.partial(_unchecked_ending, self._vocabulary)
        return functools.lru_cache(_REMEMBERED_STATES)(ending)

    def plan(
        self, position: Position, text: bytearray, room: int | None, effort: Effort
    ) -> list[int] | None:
        """Find a plan of at most `room` tokens, or the shortest one if `room` is None."""
        return self._best(position, text, room, effort)[0]

    def shortest_plan(self, position: Position, text: bytearray) -> list[int] | None:
        """The shortest way to end that the search finds, whatever the budget."""
        return planning(self.plan, position, text, None, Effort(TRIES_PER_MASK))

    def ending(
        self, position: Position, text: bytearray, room: int | None, effort: Effort
    ) -> bytes | None:
        """Like `plan`, but returns the bytes that the plan spells."""
        return self._best(position, text, room, effort)[1]

    def _best(
        self, position: Position, text: bytearray, room: int | None, effort: Effort
    ) -> tuple[list[int] | None, bytes | None]:
        most = ENDLESS if room is None else room
        longest = min(most * self._vocabulary.longest, ENDLESS)
        endings: Iterable[bytes] = completion.search(position, text, effort, longest=longest)
        if not text:
            # This one was chosen with the run-time checks in mind.
            endings = itertools.chain([self.recognizer.symbol.shortest()], endings)
        best: tuple[list[int] | None, bytes | None] = None, None
        for ending in itertools.islice(endings, _MOST_ENDINGS):
            if len(ending) > longest:
                break
            tokens = self._vocabulary.fewest_tokens(ending)
            if tokens is None or len(tokens) > most:
                continue
            if not self.recognizer.needs_proof() or self.is_ending(position, text, ending):
                best, most = (tokens, ending), len(tokens) - 1
                if room is not None:
                    break
        return best

    def is_ending(self, position: Position, text: bytearray, ending: bytes) -> bool:
        """Whether `ending` makes `text` a valid output, run-time checks included."""
        text = text.copy()
        reached = position.after(ending, text)
        return reached is not None and self.recognizer.is_whole(reached, text)


def _unchecked_ending(
    vocabulary: Vocabulary, state: Lexeme, thens: tuple[Continuation, ...]
) -> tuple[int, bytes]:
    """The fewest tokens that end the output if every check passes, and the bytes they spell."""
    endings = itertools.islice(completion.completions({state: thens}), _MOST_ENDINGS)
    spelled = [(vocabulary.fewest_tokens(ending), ending) for ending in endings]
    sizes = [(len(tokens), ending) for tokens, ending in spelled if tokens is not None]
    return min(sizes, default=(ENDLESS, b""))


def reserve_after(thens: tuple[Continuation, ...], is_wary: bool) -> int:
    """An upper bound on the bytes, and so the tokens, needed to end after a lexeme.

    With `is_wary`, a way that passes a validator counts as endless.
    """
    if len(thens) == 1 and not is_wary:
        return thens[0].reserve
    return min(ENDLESS if is_wary and then.pending & OPAQUE else then.reserve for then in thens)


def reserve_at(position: Position, is_wary: bool) -> int:
    """An upper bound on the bytes needed to end from `position`. See `reserve_after`."""
    if position.is_final:
        return 0
    sizes = (state.reserve + reserve_after(t, is_wary) for state, t in position.threads.items())
    return min(sizes, default=ENDLESS)


def reserve_without_dead_ends(position: Position, is_wary: bool) -> int:
    """`reserve_at`, over the readings that no run-time check can bring to a dead end."""
    alive = {
        lexeme: thens for lexeme, thens in position.threads.items() if not may_be_dead_end(thens)
    }
    return reserve_at(Position(alive, position.is_final), is_wary)


def reach_of(branches: Iterable[Branch], scanner: Scanner, is_wary: bool) -> int:
    """An upper bound on the bytes needed to end after any token of `branches`."""
    sizes = (scanner.reserve(each) + reserve_after(each.thens, is_wary) for each in branches)
    return max(sizes, default=0)


class Fit:
    """Shows that with `room` tokens after any of a mask's own, the budget takes none out of it."""

    def __init__(self, room: int, endings: list[tuple[np.ndarray, bytes]]) -> None:
        self.room, self._endings = room, endings
        self._of_tokens: dict[int, bytes | None] = {}
        # Its bytes at most, roughly.
        self.size = ENTRY_BYTES * (len(endings) + _REMEMBERED_TOKENS)

    @staticmethod
    def of(branches: list[Branch], scanner: Scanner, planner: Planner, room: int) -> "Fit | None":
        """Find one of at most `room`. None if some token needs more, or a check has a say."""
        needed, endings = 0, []
        for branch in branches:
            if branch.is_past_check or any(then.pending for then in branch.thens):
                return None
            if (size := reach_of([branch], scanner, False)) <= room:
                needed = max(needed, size)
                continue
            for group in scanner.groups(branch):
                size, ending = planner.unchecked(group.state, branch.thens)
                if size > room:
                    return None
                needed = max(needed, size)
                endings.append((group.tokens, ending))
        return Fit(needed, endings)

    def ending_after(self, token: int) -> bytes | None:
        """The ending that fits after `token`. None if the reserves alone show that one does."""
        if token in self._of_tokens:
            return self._of_tokens[token]
        found = next((ending for tokens, ending in self._endings if token in tokens), None)
        if len(self._of_tokens) < _REMEMBERED_TOKENS:
            self._of_tokens[token] = found
        return found


class BudgetSieve(Sieve):
    """Keeps the tokens after which the output can end within `room` more tokens."""

    def __init__(
        self, scanner: Scanner, parse: Parse, planner: Planner, room: int, is_wary: bool
    ) -> None:
        super().__init__(scanner, parse)
        self._planner, self._room, self._is_wary = planner, room, is_wary
        self._tries = TRIES_PER_MASK
        # The ending that is known from before the token, which is often one after it too.
        self.hint: bytes | None = None

    def is_safe(self, branch: Branch) -> bool:
        return reach_of([branch], self._scanner, self._is_wary) <= self._room

    def judge_state(self, branch: Branch, group: Group) -> bytes | bool:
        size, ending = self._planner.unchecked(group.state, branch.thens)
        if size > self._room:
            return False
        has_checks = branch.is_past_check or any(then.pending for then in branch.thens)
        return has_checks or self._planner.recognizer.needs_proof() or ending

    def judge_token(self, token: int) -> bytes | None:
        vocabulary, planner = self._vocabulary, self._planner
        if (reached := self._parse.peek(vocabulary.token_bytes[token], token)) is None:
            return None
        ending = planner.ending(*reached, self._room, Effort(0))
        if ending is None and self.hint is not None:
            tokens = vocabulary.fewest_tokens(self.hint) or []
            if len(tokens) <= self._room and planner.is_ending(*reached, self.hint):
                return self.hint
        if ending is None and self._tries > 0:
            effort = Effort(TRIES_PER_PLAN)
            ending = planner.ending(*reached, self._room, effort)
            self._tries -= TRIES_PER_PLAN - effort.tries
        return ending
