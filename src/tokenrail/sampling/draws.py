"""Draw a token for each row of a step, and answer for its logprobs."""

import math
from dataclasses import dataclass

import numpy as np
import torch

from tokenrail.bitmask import allows
from tokenrail.kernels.backends import kernels_for
from tokenrail.kernels.options import GREEDY, NO_TOKEN, Options, parse_options
from tokenrail.kernels.transfer import download, upload
from tokenrail.sampling import penalties
from tokenrail.sampling.masks import MaskBuffer
from tokenrail.types.backend import BackendType
from tokenrail.types.results import Logprob
from tokenrail.types.sampling import SamplingParams, derived_seed


def seed_for(seed: int | None, index: object) -> int:
    """The seed of a request's sample. Without one, it comes from torch's generator."""
    if seed is None or seed == -1:
        return int(torch.empty((), dtype=torch.int64).random_())
    return derived_seed(seed, index)


@dataclass(eq=False, slots=True)
class DrawRow:
    """The token after `tokens[:length]`, under `mask`."""

    params: SamplingParams
    seed: int
    tokens: list[int]
    length: int
    prompt_length: int
    mask: np.ndarray
    is_constrained: bool = False
    # A token to report on in place of the drawn one.
    forced: int | None = None
    # A second mask, to learn what the row would have drawn under it.
    wider_mask: np.ndarray | None = None
    # Tokens to report on in place of the likeliest.
    watched: tuple[int, ...] = ()


class Draws:
    """Draws a token for each row of logits, and works out the figures that the rows ask for.

    All of it is computed on the logits' device, and fetched in one copy. Without `with_reports`
    that is the tokens alone.
    """

    def __init__(
        self,
        logits: torch.Tensor,
        rows: list[DrawRow],
        masks: MaskBuffer,
        backend: BackendType,
        with_reports: bool = True,
    ) -> None:
        self._rows, self._kernels = rows, kernels_for(backend, logits.device)
        logits = logits if logits.dtype.itemsize <= 4 else logits.float()
        adjusted = penalties.adjusted(logits, [_history(row) for row in rows])
        wider = {
            index: row.wider_mask
            for index, row in enumerate(rows)
            if with_reports and row.wider_mask is not None
        }
        both = masks.on_device([*(row.mask for row in rows), *wider.values()])
        bitmask, options = both[: len(rows)], _options(logits, rows)
        if not (with_reports and any(map(_wants_report, rows))):
            found = {"tokens": self._kernels.sample(adjusted, bitmask, options)}
        else:
            if adjusted is logits:
                tokens, masses = self._kernels.sample_with_masses(logits, bitmask, options)
            else:
                tokens = self._kernels.sample(adjusted, bitmask, options)
                masses = self._kernels.log_masses(logits, bitmask)
            found = {"tokens": tokens, "masses": masses, "logits": self._logits_of(tokens, logits)}
            found |= self._likeliest(logits, bitmask) | self._watched(logits)
        if wider:
            again = adjusted[upload(np.array(list(wider)), logits.device)]
            options = _options(again, [rows[index] for index in wider])
            found["preferred"] = self._kernels.sample(again, both[len(rows) :], options)
        self._found = download(found)
        self.tokens: list[int] = self._found["tokens"]
        # By row: the token that was drawn under its wider mask.
        self.preferred_tokens = dict(zip(wider, self._found.get("preferred", ()), strict=True))

    def _logits_of(self, tokens: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        if any(row.forced is not None for row in self._rows):
            given = [NO_TOKEN if row.forced is None else row.forced for row in self._rows]
            forced = upload(np.array(given), logits.device)
            tokens = tokens.where(forced == NO_TOKEN, forced)
        return logits.gather(1, tokens.clamp(min=0)[:, None])[:, 0]

    def _likeliest(self, logits: torch.Tensor, bitmask: torch.Tensor) -> dict[str, torch.Tensor]:
        count = min(max(row.params.logprobs or 0 for row in self._rows), logits.shape[1])
        if not count:
            return {}
        masked = logits.clone()
        self._kernels.apply_bitmask(masked, bitmask)
        top, allowed = logits.topk(count), masked.topk(count)
        return {
            "top logits": torch.stack([top.values, allowed.values], 1),
            "top tokens": torch.stack([top.indices, allowed.indices], 1),
        }

    def _watched(self, logits: torch.Tensor) -> dict[str, torch.Tensor]:
        count = max(len(row.watched) for row in self._rows)
        if not count:
            return {}
        tokens = np.zeros((len(self._rows), count), np.int64)
        for padded, row in zip(tokens, self._rows, strict=True):
            padded[: len(row.watched)] = row.watched
        return {"watched logits": logits.gather(1, upload(tokens, logits.device))}

    def nan_rows(self) -> set[int]:
        """The rows whose token, logprob or confidence is not a number.

        The kernels take a NaN logit for -inf, so a row of them has no token to draw and no mass.
        """
        total = sum(self._found.get("logits", ()))
        for name in ("masses", "watched logits"):
            total += sum(map(sum, self._found.get(name, ())))
        if NO_TOKEN not in self.tokens and math.isfinite(total):
            return set()
        return set(filter(self._is_nan, range(len(self._rows))))

    def _is_nan(self, index: int) -> bool:
        row = self._rows[index]
        if row.forced is None and self.tokens[index] == NO_TOKEN:
            return bool(row.mask.any())
        if "masses" not in self._found or not _wants_report(row):
            return False
        (total, allowed), logit = self.log_masses(index), self.logit(index)
        if row.params.logprobs is not None:
            watched = self._found["watched logits"][index] if row.watched else []
            reported = [logit, *watched[: len(row.watched)]]
            if not math.isfinite(total) or any(map(math.isnan, reported)):
                return True
        return row.is_constrained and row.forced is None and math.isnan(logit - allowed)

    def log_masses(self, index: int) -> list[float]:
        """A row's log-sum-exp over all tokens, and over those that its mask allowed."""
        return self._found["masses"][index]

    def logit(self, index: int) -> float:
        """The logit of the row's forced token, or else of its drawn one."""
        return self._found["logits"][index]

    def logprob(self, index: int, count: int) -> Logprob:
        """The logprobs of the row's token, with the `count` likeliest or the watched ones."""
        row = self._rows[index]
        total, allowed = self.log_masses(index)
        allowed = allowed if row.is_constrained else total

        def entries(values: list[float], tokens: list[int]) -> tuple[Logprob, ...]:
            return tuple(
                Logprob(
                    other, value - total, value - allowed if allows(row.mask, other) else -math.inf
                )
                for value, other in zip(values[:count], tokens[:count], strict=True)
                if value > -math.inf
            )

        top: tuple[Logprob, ...] = ()
        top_allowed = top
        if row.watched:
            count = len(row.watched)
            top = entries(self._found["watched logits"][index], list(row.watched))
        elif count:
            values, tokens = self._found["top logits"][index], self._found["top tokens"][index]
            top, top_allowed = map(entries, values, tokens)
        token, value = self.tokens[index] if row.forced is None else row.forced, self.logit(index)
        # The model may rule out all that the mask allows, which leaves no mass to divide by.
        constrained = min(value - allowed, 0.0) if value > -math.inf else value
        logprobs = min(value - total, 0.0), constrained
        return Logprob(token, *logprobs, top, top_allowed, row.forced is not None)


def _wants_report(row: DrawRow) -> bool:
    return row.is_constrained or row.params.logprobs is not None


def _history(row: DrawRow) -> penalties.History | None:
    if not row.params.adjusts_logits:
        return None
    return penalties.History(row.params, row.tokens[: row.length], row.prompt_length)


def _options(logits: torch.Tensor, rows: list[DrawRow]) -> Options:
    if not any(row.params.temperature for row in rows):
        return GREEDY
    options = []
    for row in rows:
        params, position = row.params, row.length - row.prompt_length
        options.append(
            (params.temperature, params.top_k, params.top_p, params.min_p, row.seed, position)
        )
    columns = [
        column[0] if len(set(column)) == 1 else list(column)
        for column in zip(*options, strict=True)
    ]
    return parse_options(logits, columns)
