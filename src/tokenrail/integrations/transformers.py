"""A logits processor for `model.generate` and `pipeline`."""

import collections
import enum
from typing import Any

import numpy as np
import torch
import transformers

from tokenrail import kernels
from tokenrail.bitmask import allow, allows, forbid, word_count
from tokenrail.cursor.backends import grammar_backend_named
from tokenrail.cursor.compiler import compiler_for
from tokenrail.cursor.matcher import Matcher
from tokenrail.errors import RequestError
from tokenrail.integrations.generate_call import GenerateCall, current_call
from tokenrail.reply import Reply, recognizer_of_reply
from tokenrail.tokenizer.base import Tokenizer
from tokenrail.tokenizer.loader import as_tokenizer
from tokenrail.types.constraints import as_constraint, require_no_quotes

__all__ = ["LogitsProcessor"]

# How far back a rejected draft may take generation.
_REMEMBERED_TOKENS = 128
_REMEMBERED_CALLS = 4

_OPTIONS_CONFLICT = (
    "generate's options forbid every token that the constraint allows next. Remove the one that "
    "conflicts with it, such as min_new_tokens, no_repeat_ngram_size, bad_words_ids, "
    "suppress_tokens or forced_bos_token_id. The model's generation config may set it."
)
_DEAD_END = (
    "An output met a dead end: a check failed at run time, or its next token is an eos_token_id. "
    "Use tokenrail.LLM, which can go back."
)

# Which constraint a row has, and what it has generated.
_Key = tuple[int, tuple[int, ...]]


class _State(enum.Enum):
    """Where a row stands when it has no matcher."""

    FREE = "It has no constraint."
    ENDED = "Its output is valid, and over."
    BROKEN = "It has left its constraint, as a draft or a hopeless beam may."


_Row = Matcher | _State


class _Outputs:
    """The outputs of one call. It finds matchers by their tokens, as beams and drafts move."""

    def __init__(
        self,
        prompts: torch.Tensor,
        starts: list[_Row],
        tokenizer: Tokenizer,
        call: GenerateCall | None,
    ) -> None:
        self.call = call
        self._prompts, self._count = prompts.clone(), len(starts)
        self._rows: dict[_Key, _Row] = {(index, ()): each for index, each in enumerate(starts)}
        # For each prompt, the outputs that its beams have ended.
        self._finished: dict[int, set[_Key]] = collections.defaultdict(set)
        # A matcher knows only the tokenizer's stop tokens.
        self._matcher_stops = tokenizer.stop_ids
        # An id such as -1 is a common way to give `generate` none.
        given = [token for token in call.stop_ids if 0 <= token < len(tokenizer)] if call else []
        self._other_stops = [token for token in given if token not in tokenizer.stop_ids]
        # What follows a whole output. A token with text would spoil it.
        silent = [t for t in given if t in tokenizer.stop_ids or not tokenizer.bytes_of(t)]
        self.stop_ids = silent or tokenizer.stop_ids

    def _keys(self, input_ids: torch.Tensor) -> list[_Key]:
        rows_each = len(input_ids) // self._count
        written = input_ids[:, self._prompts.shape[1] :].tolist()
        return [(row // rows_each, tuple(ids)) for row, ids in enumerate(written)]

    def has_prompts_of(self, input_ids: torch.Tensor) -> bool:
        return input_ids[:, : self._prompts.shape[1]].to(self._prompts.device).equal(self._prompts)

    def goes_on_with(self, input_ids: torch.Tensor) -> bool:
        """Whether `input_ids` looks like a next step, in a loop that is not `generate`'s."""
        if not self.has_prompts_of(input_ids):
            return False
        keys = self._keys(input_ids)
        return all((index, ids[:-1]) in self._rows for index, ids in keys) and any(
            isinstance(row, Matcher) or (row is _State.FREE and set(ids).isdisjoint(self.stop_ids))
            for row, (_, ids) in zip(map(self._row, keys), keys, strict=True)
        )

    def rows(self, input_ids: torch.Tensor) -> list[_Row]:
        found = list(map(self._row, self._keys(input_ids)))
        oldest = input_ids.shape[1] - self._prompts.shape[1] - _REMEMBERED_TOKENS
        if oldest > 0 and oldest % _REMEMBERED_TOKENS == 0:
            self._rows = {
                key: row for key, row in self._rows.items() if not 0 < len(key[1]) < oldest
            }
        return found

    def _row(self, key: _Key) -> _Row:
        index, ids = key
        known = len(ids)
        while (row := self._rows.get((index, ids[:known]))) is None:
            known -= 1
        for token in ids[known:]:
            row = self._after(row, token)
        self._rows[key] = row
        return row

    def _after(self, row: _Row, token: int) -> _Row:
        if not isinstance(row, Matcher):
            return row
        if token in self.stop_ids and self._is_whole(row):
            return _State.ENDED
        if not (after := row.fork()).accept(token):
            return _State.BROKEN
        if token in self._other_stops:
            # `generate` stops here, so the token must be the output's last, as a "}" can be.
            return _State.ENDED if self._is_whole(after) else _State.BROKEN
        return _State.ENDED if token in self._matcher_stops else after

    def _is_whole(self, matcher: Matcher) -> bool:
        return matcher.fork().accept(self._matcher_stops[0])

    def fill(self, row: _Row, bitmask: np.ndarray, index: int) -> None:
        """Write a row's mask, with `generate`'s stop tokens in place of the tokenizer's."""
        words = bitmask[index]
        if not isinstance(row, Matcher):
            words.fill(-1 if row is _State.FREE else 0)
            return allow(words, self.stop_ids[0])
        row.fill_bitmask(bitmask, index)
        is_whole = allows(words, self._matcher_stops[0])
        for token in self._other_stops:
            if allows(words, token) and self._after(row, token) is _State.BROKEN:
                forbid(words, token)
        if is_whole:
            for token in self._matcher_stops:
                forbid(words, token)
            for token in self.stop_ids:
                allow(words, token)

    def check_stops(self, input_ids: torch.Tensor, stops: list[bool]) -> list[bool]:
        """Stop the rows that have ended too. Raise if `generate` stops one that is not valid."""
        assert self.call
        keys, has_beams, checked = self._keys(input_ids), self.call.has_beams, []
        for key, is_stopped in zip(keys, stops, strict=True):
            row = self._row(key)
            if row is _State.BROKEN and is_stopped and not has_beams:
                raise RequestError(
                    f"The output for constraint {key[0]} took a token that its mask forbids. "
                    "Put tokenrail's processor last in logits_processor."
                )
            if isinstance(row, Matcher) and is_stopped:
                if not self._is_whole(row):
                    raise RequestError(
                        f"generate stopped the output for constraint {key[0]} after {len(key[1])} "
                        "tokens, before it was whole. Remove the stop_strings, max_time or "
                        "stopping_criteria that did it."
                    )
                # Padding follows, which is no part of it.
                self._rows[key] = _State.ENDED
            checked.append(is_stopped or row is _State.ENDED)
        if has_beams:
            self._check_beams(keys, self.call)
        return checked

    def _check_beams(self, keys: list[_Key], call: GenerateCall) -> None:
        """Raise if a prompt's search is over with too few outputs, as it would return empty ones.

        `keys` has each prompt's candidates, best first. Only the first `num_beams` can finish.
        """
        beams = call.config.num_beams
        each = len(keys) * beams // len(self._prompts)
        for start in range(0, len(keys), each):
            candidates, finished = keys[start : start + each], self._finished[start // each]
            finished.update(key for key in candidates[:beams] if self._ends_at(key))
            is_over = all(self._row(key) in (_State.ENDED, _State.BROKEN) for key in candidates)
            if is_over and len(finished) < call.distinct_outputs:
                raise RequestError(
                    f"This beam search needs {call.distinct_outputs} different outputs, and found "
                    f"{len(finished)}. Lower num_return_sequences."
                )

    def _ends_at(self, key: _Key) -> bool:
        index, ids = key
        return self._row(key) is _State.ENDED and self._row((index, ids[:-1])) is not _State.ENDED


class LogitsProcessor(transformers.LogitsProcessor):
    """Masks the logits of `model.generate`, so that each output obeys its constraint.

    `constraint` is one, or a list with one (or None) for each prompt. Each output closes within
    the length that `generate` allows, or within `max_new_tokens` if that is less. Where the other
    options of `generate` leave no valid output, it raises `RequestError`. It can be used again.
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
        self._starts(self._tokenizer, "", max_new_tokens)
        self._calls: list[_Outputs] = []

    def reset(self) -> None:
        """Forget earlier calls.

        This is needed only in a loop that is not `generate`'s, before a prompt that is an earlier
        one plus the start of a valid output.
        """
        self._calls = []

    def _starts(self, tokenizer: Tokenizer, prefix: str, budget: int | None) -> list[_Row]:
        compile_recognizer = compiler_for(tokenizer).compile
        return [
            compile_recognizer(recognizer_of_reply(Reply(each), prefix), *self._backend).matcher(
                budget
            )
            if each
            else _State.FREE
            for each in self._constraints
        ]

    def _outputs(self, input_ids: torch.Tensor) -> _Outputs:
        call = current_call()
        for known in self._calls:
            if call and known.call and known.call.criteria is call.criteria:
                return known
            if not call and not known.call and known.goes_on_with(input_ids):
                return known
        outputs = self._start(call.prompts if call else input_ids, call)
        if call:
            call.watch(outputs.check_stops)
        self._calls = [*self._calls[1 - _REMEMBERED_CALLS :], outputs]
        return outputs

    def _start(self, prompts: torch.Tensor, call: GenerateCall | None) -> _Outputs:
        if not self._constraints or len(prompts) % len(self._constraints):
            raise RequestError(
                f"There are {len(self._constraints)} constraints for {len(prompts)} rows. Give "
                "one for each prompt."
            )
        tokenizer, budget = self._tokenizer, self._max_new_tokens
        if call:
            budget = min(call.max_new_tokens, budget or call.max_new_tokens)
            if not tokenizer.stop_ids:
                tokenizer = self._tokenizer = tokenizer.for_model(call.stop_ids)
        if not tokenizer.stop_ids:
            raise RequestError("No token can end an output. Set the tokenizer's eos_token.")
        # A decoder's whole text begins with a space that SentencePiece drops again.
        is_bare = prompts.shape[1] == 1 and not tokenizer.bytes_of(int(prompts[0, 0]))
        has_space = is_bare and tokenizer.bytes_of(tokenizer.encode_plain("a")[0]).startswith(b" ")
        starts = self._starts(tokenizer, " " if has_space else "", budget)
        return _Outputs(prompts, starts, tokenizer, call)

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        outputs = self._outputs(input_ids)
        if not outputs.has_prompts_of(input_ids):
            # It is an assistant with another tokenizer. Its drafts meet the masks when checked.
            return scores
        words = word_count(max(len(self._tokenizer), scores.shape[1]))
        rows, bitmask = outputs.rows(input_ids), np.zeros((len(scores), words), np.int32)
        for index, row in enumerate(rows):
            outputs.fill(row, bitmask, index)
        masked = scores.clone()
        kernels.apply_bitmask(masked, torch.from_numpy(bitmask))
        # `remove_invalid_values` turns -inf into the least number.
        has_token = (masked.amax(1) > torch.finfo(masked.dtype).min).tolist()
        for index, row in enumerate(rows):
            if has_token[index] or row is _State.FREE:
                continue
            if isinstance(row, Matcher):
                raise RequestError(_OPTIONS_CONFLICT if bitmask[index].any() else _DEAD_END)
            # Sampling needs a token even for a row that is over.
            masked[index, outputs.stop_ids[0]] = 0
        return masked
