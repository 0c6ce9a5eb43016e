"""A logits processor for `model.generate` and `pipeline`."""

from typing import Any

import torch
import transformers

from tokenrail import kernels
from tokenrail.cursor.backends import grammar_backend_named
from tokenrail.cursor.compiler import compiler_for
from tokenrail.cursor.matcher import Matcher
from tokenrail.errors import RequestError
from tokenrail.reply import Reply, recognizer_of_reply
from tokenrail.tokenizer.loader import as_tokenizer
from tokenrail.types.constraints import as_constraint, require_no_quotes

__all__ = ["LogitsProcessor"]

# How far back a rejected draft may take generation.
_REMEMBERED_TOKENS = 128
_REMEMBERED_CALLS = 4

# Which constraint a row has, and what it has generated.
_Key = tuple[int, tuple[int, ...]]


class _Call:
    """One call of `generate`. It finds matchers by their tokens, as beams and drafts move."""

    def __init__(
        self, prompts: torch.Tensor, starts: list[Matcher | None], stop_ids: list[int]
    ) -> None:
        self._prompts, self._stop_ids = prompts.clone(), stop_ids
        self._rows_each = len(prompts) // len(starts)
        self._is_free = [each is None for each in starts]
        # None once a row has stopped or left its constraint.
        self._matchers: dict[_Key, Matcher | None] = {
            (index, ()): each for index, each in enumerate(starts)
        }

    def matchers(self, input_ids: torch.Tensor) -> list[Matcher | None] | None:
        """Each row's matcher, or None if `input_ids` is not a step of this call."""
        length = self._prompts.shape[1]
        if input_ids.device != self._prompts.device or not input_ids[:, :length].equal(
            self._prompts
        ):
            return None
        keys = [
            (row // self._rows_each, tuple(ids))
            for row, ids in enumerate(input_ids[:, length:].tolist())
        ]
        if any((index, ids[:-1]) not in self._matchers for index, ids in keys):
            return None
        found = list(map(self._matcher, keys))
        has_ended = [
            matcher is None
            and (not self._is_free[index] or not set(ids).isdisjoint(self._stop_ids))
            for matcher, (index, ids) in zip(found, keys, strict=True)
        ]
        oldest = input_ids.shape[1] - length - _REMEMBERED_TOKENS
        if oldest > 0 and oldest % _REMEMBERED_TOKENS == 0:
            self._matchers = {
                key: m for key, m in self._matchers.items() if not 0 < len(key[1]) < oldest
            }
        return None if all(has_ended) else found

    def _matcher(self, key: _Key) -> Matcher | None:
        if key not in self._matchers:
            index, ids = key
            before = self._matchers[index, ids[:-1]]
            after = before.fork() if before and ids[-1] not in self._stop_ids else None
            self._matchers[key] = after if after and after.accept(ids[-1]) else None
        return self._matchers[key]


class LogitsProcessor(transformers.LogitsProcessor):
    """Masks the logits of `model.generate`, so that each output obeys its constraint.

    `constraint` is one, or a list with one (or None) for each prompt. Give it the `max_new_tokens`
    of `generate`, and each output closes within that many tokens. It can be used again.
    """

    def __init__(
        self,
        constraint: Any,
        tokenizer: Any,
        *,
        grammar_backend: str = "auto",
        max_new_tokens: int | None = None,
    ) -> None:
        self._max_new_tokens = max_new_tokens
        self._tokenizer = as_tokenizer(tokenizer)
        self._backend = grammar_backend_named(grammar_backend)
        given = constraint if isinstance(constraint, list | tuple) else [constraint]
        names = self._tokenizer.token_names
        self._constraints = [
            None if each is None else as_constraint(each).for_generation().for_tokens(names)
            for each in given
        ]
        for each in filter(None, self._constraints):
            require_no_quotes(each)
        self._starts("")
        self._calls: list[_Call] = []

    def reset(self) -> None:
        """Forget earlier calls.

        This is needed only before a prompt that is an earlier one plus the start of a valid output.
        """
        self._calls = []

    def _starts(self, prefix: str) -> list[Matcher | None]:
        compile_recognizer = compiler_for(self._tokenizer).compile
        return [
            compile_recognizer(recognizer_of_reply(Reply(each), prefix), *self._backend).matcher(
                self._max_new_tokens
            )
            if each
            else None
            for each in self._constraints
        ]

    def _matchers(self, input_ids: torch.Tensor) -> list[Matcher | None]:
        for call in self._calls:
            if (matchers := call.matchers(input_ids)) is not None:
                return matchers
        if not self._constraints or len(input_ids) % len(self._constraints):
            raise RequestError(
                f"There are {len(self._constraints)} constraints for {len(input_ids)} rows. Give "
                "one for each prompt."
            )
        # A decoder's whole text begins with a space that SentencePiece drops again.
        tokenizer = self._tokenizer
        is_bare = input_ids.shape[1] == 1 and not tokenizer.bytes_of(int(input_ids[0, 0]))
        has_space = is_bare and tokenizer.bytes_of(tokenizer.encode_plain("a")[0]).startswith(b" ")
        call = _Call(input_ids, self._starts(" " if has_space else ""), tokenizer.stop_ids)
        self._calls = [*self._calls[1 - _REMEMBERED_CALLS :], call]
        return call.matchers(input_ids) or []

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        vocabulary = compiler_for(self._tokenizer).vocabulary
        bitmask = torch.zeros(
            len(scores), max(vocabulary.words, (scores.shape[1] + 31) // 32), dtype=torch.int32
        )
        rows_each = len(scores) // max(len(self._constraints), 1)
        for row, matcher in enumerate(self._matchers(input_ids)):
            words = bitmask[row].numpy()
            if self._constraints[row // rows_each] is None:
                words.fill(-1)
            elif matcher:
                matcher.fill_bitmask(bitmask, row)
            if not words.any():
                vocabulary.allow_stop(words)
        masked = scores.clone()
        kernels.apply_bitmask(masked, bitmask)
        return masked
