"""Logprobs in the shapes of the OpenAI routes."""

import codecs
from typing import Any

from tokenrail.tokenizer.base import Tokenizer
from tokenrail.types.results import Logprob

_LOWEST = -9999.0


def figure(entry: Logprob, is_constrained: bool) -> float:
    value = entry.constrained_logprob if is_constrained else entry.logprob
    return value if value > _LOWEST else _LOWEST


def alternatives(entry: Logprob, is_constrained: bool) -> tuple[Logprob, ...]:
    return entry.top_allowed if is_constrained else entry.top


class LogprobWriter:
    """Writes one choice's logprobs in OpenAI's formats. Its entries must come in order."""

    def __init__(
        self, tokenizer: Tokenizer, is_constrained: bool, as_ids: bool, with_details: bool = False
    ) -> None:
        self._tokenizer, self._is_constrained = tokenizer, is_constrained
        self._as_ids, self._with_details = as_ids, with_details
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._offset = 0

    def _name(self, entry: Logprob) -> str:
        if self._as_ids:
            return f"token_id:{entry.token_id}"
        return self._tokenizer.spelling_of(entry.token_id).decode(errors="backslashreplace")

    def _token(self, entry: Logprob) -> dict[str, Any]:
        details = {
            "forced": entry.forced,
            "pushed": entry.pushed,
            "constrained_logprob": figure(entry, True),
        }
        return {
            "token": self._name(entry),
            "logprob": figure(entry, self._is_constrained),
            "bytes": list(self._tokenizer.bytes_of(entry.token_id)),
            **(details if self._with_details else {}),
        }

    def _draw_details(self, entry: Logprob) -> dict[str, Any]:
        """The model's own likeliest tokens, whatever the mode, and any earlier draw of the text."""
        top = [self._token(each) | {"logprob": figure(each, False)} for each in entry.top]
        details: dict[str, Any] = {"top_unmasked": top}
        if earlier := entry.drawn_as:
            details["drawn_as"] = self._token(earlier) | self._draw_details(earlier)
        return details

    def for_chat(self, entries: list[Logprob]) -> dict[str, Any]:
        content = [
            {
                **self._token(entry),
                "top_logprobs": list(map(self._token, alternatives(entry, self._is_constrained))),
                **(self._draw_details(entry) if self._with_details else {}),
            }
            for entry in entries
        ]
        return {"content": content, "refusal": None}

    def for_completion(self, entries: list[Logprob], first: int | None = None) -> dict[str, Any]:
        """The logprobs as /v1/completions has them.

        `first` is the token that an echoed prompt begins with, which nothing predicts.
        """
        unscored = [] if first is None else [Logprob(first, 0.0, 0.0)]
        offsets = []
        for entry in [*unscored, *entries]:
            offsets.append(self._offset)
            self._offset += len(self._decoder.decode(self._tokenizer.bytes_of(entry.token_id)))
        mode, nothing = self._is_constrained, [None] * len(unscored)
        tops = [
            {self._name(each): figure(each, mode) for each in (*alternatives(entry, mode), entry)}
            for entry in entries
        ]
        return {
            "tokens": list(map(self._name, [*unscored, *entries])),
            "token_logprobs": [*nothing, *(figure(entry, mode) for entry in entries)],
            "top_logprobs": [*nothing, *tops],
            "text_offset": offsets,
        }


def by_token_id(tokenizer: Tokenizer, entries: list[Logprob], count: int) -> list[Any]:
    """vLLM's `prompt_logprobs`. A token that is not among the `count` likeliest has no rank."""

    def described(entry: Logprob) -> dict[int, Any]:
        ranks = {each.token_id: rank for rank, each in enumerate(entry.top[:count], 1)}
        return {
            each.token_id: {
                "logprob": figure(each, False),
                "rank": ranks.get(each.token_id),
                "decoded_token": tokenizer.decode([each.token_id]),
            }
            for each in (entry, *entry.top[:count])
        }

    return [None, *map(described, entries)]
