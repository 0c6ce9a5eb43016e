"""Logit bias and penalties, in vLLM's order."""

import collections

import torch

from tokenrail.types.sampling import SamplingParams


def adjust(
    logits: torch.Tensor, params: SamplingParams, tokens: list[int], prompt_length: int
) -> None:
    """Change one row in place. `tokens` is the prompt and the output so far."""

    def on_device(values: object, dtype: torch.dtype = torch.int64) -> torch.Tensor:
        return torch.tensor(values, dtype=dtype, device=logits.device)

    if bias := params.logit_bias:
        logits[on_device(list(bias))] += on_device(list(bias.values()), logits.dtype)
    if (penalty := params.repetition_penalty) != 1:
        seen = on_device(list(set(tokens)))
        scores = logits[seen]
        logits[seen] = torch.where(scores > 0, scores / penalty, scores * penalty)
    if params.frequency_penalty or params.presence_penalty:
        counts = collections.Counter(tokens[prompt_length:])
        amounts = [params.frequency_penalty * n + params.presence_penalty for n in counts.values()]
        logits[on_device(list(counts))] -= on_device(amounts, logits.dtype)
