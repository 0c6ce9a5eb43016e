"""Logit bias and penalties, in vLLM's order, each applied to the whole batch at once."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from tokenrail.kernels.transfer import upload
from tokenrail.types.sampling import SamplingParams


class History(NamedTuple):
    params: SamplingParams
    # The prompt and the output so far.
    tokens: list[int]
    prompt_length: int
    # For this position alone.
    bias: dict[int, float] | None = None


# Some tokens, and an amount for each.
_Amounts = tuple[np.ndarray, np.ndarray]


def adjusted(logits: torch.Tensor, histories: list[History | None]) -> torch.Tensor:
    """Apply bias and penalties to a copy of `logits`, or return it if no row has a history."""
    if not any(histories):
        return logits
    scores = logits.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
    flat = scores.view(-1)
    for amounts_of, change in (
        (lambda history: _listed(history.params.logit_bias), torch.add),
        (lambda history: _listed(history.bias), torch.add),
        (_repetition, _weaken),
        (_frequency_and_presence, torch.sub),
    ):
        if found := _gathered(amounts_of, histories, scores.shape[1]):
            places, amounts = (upload(each, scores.device) for each in found)
            # A place that is listed twice is given the same value twice.
            flat.scatter_(0, places, change(flat[places], amounts))
    return scores


def _gathered(
    amounts_of: Callable[[History], _Amounts | None], histories: list[History | None], width: int
) -> _Amounts | None:
    """Gather the amounts of all rows, by their places in the flattened logits."""
    places, amounts = [], []
    for row, history in enumerate(histories):
        if history and (found := amounts_of(history)):
            places.append(found[0] + row * width)
            amounts.append(found[1])
    return (np.concatenate(places), np.concatenate(amounts).astype(np.float32)) if places else None


def _listed(bias: dict[int, float] | None) -> _Amounts | None:
    return (np.array(list(bias), np.int64), np.array(list(bias.values()))) if bias else None


def _repetition(history: History) -> _Amounts | None:
    if (penalty := history.params.repetition_penalty) == 1:
        return None
    return np.array(history.tokens, np.int64), np.full(len(history.tokens), penalty)


def _weaken(scores: torch.Tensor, penalties: torch.Tensor) -> torch.Tensor:
    return torch.where(scores > 0, scores / penalties, scores * penalties)


def _frequency_and_presence(history: History) -> _Amounts | None:
    params, output = history.params, history.tokens[history.prompt_length :]
    if not (params.frequency_penalty or params.presence_penalty):
        return None
    tokens, counts = np.unique(np.array(output, np.int64), return_counts=True)
    return tokens, params.frequency_penalty * counts + params.presence_penalty
