"""Draw a token for each row of a step, and answer for its logprobs."""

import hashlib
import math
from typing import NamedTuple

import numpy as np
import torch

from tokenrail.bitmask import allows
from tokenrail.kernels.backends import kernels_for
from tokenrail.kernels.options import parse_options
from tokenrail.pacing import cached_property
from tokenrail.sampling import penalties
from tokenrail.sampling.masks import MaskBuffer
from tokenrail.types.backend import BackendType
from tokenrail.types.results import Logprob
from tokenrail.types.sampling import SamplingParams


def seed_for(seed: int | None, index: object) -> int:
    """The seed of a request's sample. Without one, it comes from torch's generator."""
    if seed is None or seed == -1:
        return int(torch.empty((), dtype=torch.int64).random_())
    digest = hashlib.blake2b(f"{seed} {index!a}".encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)


class DrawRow(NamedTuple):
    """The token after `tokens[:length]`, under `mask`."""

    params: SamplingParams
    seed: int
    tokens: list[int]
    length: int
    prompt_length: int
    mask: np.ndarray


class Draws:
    def __init__(
        self, logits: torch.Tensor, rows: list[DrawRow], masks: MaskBuffer, backend: BackendType
    ) -> None:
        self._rows = rows
        self._kernels = kernels_for(backend, logits.device)
        self._logits = adjusted = logits if logits.dtype.itemsize <= 4 else logits.float()
        if any(row.params.adjusts_logits for row in rows):
            adjusted = logits.to(torch.float32, copy=True)
            for scores, row in zip(adjusted, rows, strict=True):
                penalties.adjust(scores, row.params, row.tokens[: row.length], row.prompt_length)
        self._bitmask = masks.on_device([row.mask for row in rows])
        self._adjusted = adjusted
        self.tokens = self._draw(adjusted, rows, self._bitmask)

    def token_under(self, index: int, mask: np.ndarray) -> int:
        """What that row would have drawn under another mask."""
        bitmask = torch.from_numpy(mask)[None].to(self._adjusted.device)
        return self._draw(self._adjusted[index : index + 1], [self._rows[index]], bitmask)[0]

    @cached_property
    def drawn_logits(self) -> list[float]:
        tokens = torch.tensor(self.tokens, device=self._logits.device).clamp(min=0)
        return self._logits.gather(1, tokens[:, None])[:, 0].tolist()

    def _draw(self, logits: torch.Tensor, rows: list[DrawRow], bitmask: torch.Tensor) -> list[int]:
        options = [
            (p.temperature, p.top_k, p.top_p, p.min_p, seed, length - prompt)
            for p, seed, _, length, prompt, _ in rows
        ]
        is_greedy = not any(option[0] for option in options)
        columns = [
            column[0] if is_greedy or len(set(column)) == 1 else torch.tensor(column)
            for column in zip(*options, strict=True)
        ]
        return self._kernels.sample(logits, bitmask, parse_options(logits, columns)).tolist()

    @cached_property
    def log_masses(self) -> list[list[float]]:
        """Each row's log-sum-exp over all tokens, and over those that its mask allowed."""
        return self._kernels.log_masses(self._logits, self._bitmask).tolist()

    def logprob(
        self, index: int, token: int, count: int, is_constrained: bool, is_forced: bool
    ) -> Logprob:
        """The entry for `token`, with the `count` likeliest."""
        logits, words = self._logits[index], self._rows[index].mask
        total, allowed = self.log_masses[index]
        allowed = allowed if is_constrained else total

        def likeliest(scores: torch.Tensor) -> tuple[Logprob, ...]:
            values, tokens = scores.topk(min(count, len(scores)))
            return tuple(
                Logprob(
                    other, value - total, value - allowed if allows(words, other) else -math.inf
                )
                for value, other in zip(values.tolist(), tokens.tolist(), strict=True)
                if value > -math.inf
            )

        top = top_allowed = likeliest(logits) if count else ()
        if any(entry.constrained_logprob == -math.inf for entry in top):
            masked = logits[None].clone()
            self._kernels.apply_bitmask(masked, self._bitmask[index : index + 1])
            top_allowed = likeliest(masked[0])
        value = float(logits[token])
        return Logprob(
            token, min(value - total, 0.0), min(value - allowed, 0.0), top, top_allowed, is_forced
        )
