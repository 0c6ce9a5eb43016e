"""One request's masks in an engine that cannot draw again, and that one error would bring down."""

import collections
import copy
import functools
import itertools
import logging
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tokenrail.bitmask import allow, allows, forbid
from tokenrail.cursor.backends import compile_constraint
from tokenrail.cursor.compiler import CompiledConstraint
from tokenrail.cursor.matcher import Matcher
from tokenrail.errors import RequestError, describe
from tokenrail.tokenizer.base import Tokenizer
from tokenrail.tokenizer.loader import as_tokenizer
from tokenrail.types.constraints import Constraint

logger = logging.getLogger("tokenrail")

# Reasoning leaves this share of the budget to the answer, beyond its shortest form.
_ANSWER_SHARE, _MOST_ANSWER_TOKENS = 4, 256


def stopping_at(tokenizer: Any, stop_ids: list[int], vocab_size: int) -> Tokenizer:
    """The tokenizer with the engine's stop tokens alone, as the engine writes on after others."""
    twin = copy.copy(as_tokenizer(tokenizer))
    twin.stop_ids = []
    return twin.for_model(stop_ids, vocab_size)


def compile_for_host(constraint: Constraint, tokenizer: Any) -> CompiledConstraint:
    return compile_constraint(constraint.for_generation(), tokenizer)


def _warn_of(error: Exception) -> None:
    logger.warning("A request's constraint cannot go on: %s", describe(error))


class Reasoning(NamedTuple):
    """Free text that comes before the answer."""

    # Whether the output's last token ends it: None if not, and else whether that token is also
    # the answer's first.
    ends_with: Callable[[list[int]], bool | None]
    # The tokens that end it, if they are known, and those that end it by beginning the answer.
    closer: Sequence[int] = ()
    openers: Iterable[int] = ()


class HostedOutput:
    """One output's masks and tokens, for another engine.

    Only the constructor raises. After a later failure it allows a stop token, and refuses it.

    `accept` must take every token that `fill` allowed, even after drafts were rolled back. Near the
    budget, masks depend on the plans that a matcher has found on its way. So for `most_drafts`
    tokens, each has a matcher of its own, which is used again when the token is.
    """

    def __init__(
        self,
        compiled: CompiledConstraint,
        budget: int | None,
        stop_ids: Iterable[int] | None = None,
        reasoning: Reasoning | None = None,
        most_drafts: int = 0,
    ) -> None:
        self._compiled, self._budget, self._reasoning = compiled, budget, reasoning
        model_stops = compiled.vocabulary.stop_ids
        self._stops = frozenset(model_stops if stop_ids is None else stop_ids)
        # The matcher knows only the model's stop tokens.
        self._model_stop, self._other_stops = (
            model_stops[0] if model_stops else None,
            self._stops ^ set(model_stops),
        )
        self._first = compiled.matcher(budget)
        self._closer_start = self._room_to_think() if reasoning else None
        self.tokens: list[int] = []
        self.has_stopped = self._has_failed = False
        # None while it reasons.
        self._matcher: Matcher | None = None if reasoning else self._first
        # The tokens up to the one that ended the reasoning, with that one.
        self._reasoning_length = 0
        self._earlier: collections.deque[Matcher] = collections.deque(maxlen=most_drafts)
        self._undone: list[tuple[int, Matcher]] = []

    def _room_to_think(self) -> int | None:
        """How many tokens may come before the closer."""
        if self._budget is None or not (self._reasoning and self._reasoning.closer):
            return None
        needed = self._compiled.fewest_tokens() + len(self._reasoning.closer)
        if needed > self._budget:
            raise RequestError(
                f"Closing the reasoning and the shortest answer need {needed} tokens, and the "
                f"budget is {self._budget}. Raise it."
            )
        share = min(self._budget // _ANSWER_SHARE, _MOST_ANSWER_TOKENS)
        return max(self._budget - needed - 1 - share, 0)

    def fill(self, bitmask: np.ndarray, row: int) -> None:
        words = bitmask[row]
        try:
            if self.has_stopped:
                words.fill(-1)
            elif self._matcher is None:
                self._fill_reasoning(words)
            elif not self._has_failed:
                self._matcher.fill_bitmask(bitmask, row)
                if self._other_stops:
                    self._fit_stops(words)
        except Exception as error:
            _warn_of(error)
            self._has_failed = True
        # With nothing allowed, an engine would draw any token at all.
        if self._has_failed or not np.count_nonzero(words):
            words.fill(0)
            allow(words, min(self._stops, default=0))

    def _fit_stops(self, words: np.ndarray) -> None:
        """Put the request's stop tokens in place of the model's."""
        is_whole = self._model_stop is not None and allows(words, self._model_stop)
        for token in self._other_stops:
            (allow if is_whole and token in self._stops else forbid)(words, token)

    def _forced_closer(self) -> int | None:
        if self._closer_start is None or len(self.tokens) < self._closer_start:
            return None
        assert self._reasoning
        written = self.tokens[self._closer_start :]
        return next(iter(self._reasoning.closer[len(written) :]), None)

    def _fill_reasoning(self, words: np.ndarray) -> None:
        if (token := self._forced_closer()) is not None:
            words.fill(0)
            return allow(words, token)
        words.fill(-1)
        for token in self._banned_in_reasoning:
            forbid(words, token)

    @functools.cached_property
    def _banned_in_reasoning(self) -> frozenset[int]:
        """The tokens that would leave no answer: stops, and the starts of other kinds of answer."""
        assert self._reasoning
        others = {
            token for token in self._reasoning.openers if not self._first.fork().accept(token)
        }
        return frozenset(others | (self._stops if self._reasoning.closer else set()))

    def accept(self, token: int) -> bool:
        """Take `token` if it is allowed here. Otherwise nothing changes."""
        if self.has_stopped or self._has_failed:
            return False
        try:
            is_taken = self._answer(token) if self._matcher else self._think(token)
        except Exception as error:
            _warn_of(error)
            return False
        if is_taken:
            self.tokens.append(token)
            self.has_stopped = token in self._stops
        return is_taken

    def _think(self, token: int) -> bool:
        assert self._reasoning
        forced = self._forced_closer()
        if token in self._banned_in_reasoning or forced not in (None, token):
            return False
        begins_answer = self._reasoning.ends_with([*self.tokens, token])
        if begins_answer is None:
            return True
        matcher = self._matcher_from(len(self.tokens) if begins_answer else len(self.tokens) + 1)
        if begins_answer and not matcher.accept(token):
            return False
        self._matcher, self._reasoning_length = matcher, len(self.tokens) + 1
        return True

    def _matcher_from(self, start: int) -> Matcher:
        try:
            return self._compiled.matcher(self._budget and self._budget - start)
        except RequestError:
            # Reasoning that could not be closed has left too little. The engine will cut it off.
            return self._compiled.matcher()

    def _answer(self, token: int) -> bool:
        before = self._matcher
        assert before
        if self._undone and self._undone[-1][0] == token:
            after = self._undone.pop()[1]
        else:
            after, as_matched = before.fork() if self._earlier.maxlen else before, token
            if token in self._other_stops:
                if token not in self._stops or self._model_stop is None:
                    return False
                as_matched = self._model_stop
            if not after.accept(as_matched):
                return False
            self._undone.clear()
        self._earlier.append(before)
        self._matcher = after
        return True

    def accept_all(self, tokens: Iterable[int]) -> int:
        """Take tokens up to the first that is not allowed, and return how many."""
        return sum(1 for _ in itertools.takewhile(self.accept, tokens))

    def rollback(self, count: int) -> None:
        for _ in range(min(count, len(self.tokens))):
            # A mask that failed after a draft says nothing of the place before it.
            token, self.has_stopped, self._has_failed = self.tokens.pop(), False, False
            if self._matcher is None:
                continue
            if len(self.tokens) < self._reasoning_length:
                self._matcher = None
                self._earlier.clear()
                self._undone.clear()
            elif self._earlier:
                self._undone.append((token, self._matcher))
                self._matcher = self._earlier.pop()
            else:
                self._undone.clear()
                self._matcher.rollback(1)
