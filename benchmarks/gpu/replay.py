"""Make a model of random weights write real answers.

Random weights never end a string. So after each forward pass, which still runs in full, the logit
of the answer's next token is raised above all others. Every engine gets the same treatment.
"""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import numpy as np
import torch

from benchmarks.gpu.inputs import Request
from tokenrail.kernels.transfer import upload

_WINNING_LOGIT = 100.0
_TURN = "assistant\n"


class Replay:
    """Knows the answer to each of `requests`. It is also a logits processor for transformers."""

    def __init__(self, tokenizer: Any, requests: list[Request]) -> None:
        self._tokenizer = tokenizer
        self._answers = {f"user\n{each.messages[0]['content']}\n": each.answer for each in requests}
        # Filled while an engine warms up, so that a timed run pays only for a look-up.
        self._next_tokens: dict[tuple[int, ...], int] = {}

    def __call__(self, input_ids: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        return self._steer(input_ids.tolist(), logits)

    @contextlib.contextmanager
    def steering(self, llm: Any) -> Iterator[None]:
        """Steer the logits of every pass of a tokenrail `LLM`."""
        forward = llm._engine.runner._forward

        def steered(queued: list[Any]) -> torch.Tensor:
            logits = forward(queued)
            contexts = [work.slot.tokens[: last + 1] for work in queued for last in work.wanted]
            return self._steer(contexts, logits)

        with mock.patch.object(llm._engine.runner, "_forward", steered):
            yield

    def _steer(self, contexts: list[list[int]], logits: torch.Tensor) -> torch.Tensor:
        tokens = np.array([self._next_token(tuple(each)) for each in contexts], np.int64)
        return logits.scatter_(1, upload(tokens, logits.device)[:, None], _WINNING_LOGIT)

    def _next_token(self, context: tuple[int, ...]) -> int:
        if (token := self._next_tokens.get(context)) is None:
            text = self._tokenizer.decode(context, skip_special_tokens=True)
            question, _, written = text.partition(_TURN)
            answer = self._answers[question]
            # After a wrong guess of a drafter, the token is thrown away.
            rest = answer[len(written) :] if answer.startswith(written) else ""
            tokens = self._tokenizer.encode(rest, add_special_tokens=False)
            token = self._next_tokens[context] = [*tokens, self._tokenizer.eos_token_id][0]
        return token
