"""Draw a token for each row of a step, and answer for its logprobs."""

import math
import struct
from dataclasses import dataclass, field
from typing import Self

import numpy as np
import torch

from tokenrail.bitmask import allows
from tokenrail.kernels.backends import kernels_for
from tokenrail.kernels.options import GREEDY, NO_TOKEN, Options, as_int64
from tokenrail.kernels.transfer import download, upload
from tokenrail.sampling import penalties
from tokenrail.sampling.masks import MaskTable
from tokenrail.types.backend import BackendType
from tokenrail.types.results import Logprob
from tokenrail.types.sampling import SamplingParams, derived_seed

# A row's temperature, top_k, top_p, min_p and seed, in the kernels' types.
_PACKED = struct.Struct("=fqffq")
_OPTIONS = np.dtype("f4, i8, f4, f4, i8")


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
    # It may be shorter than the logits, and then forbids the rest.
    mask: np.ndarray
    is_constrained: bool = False
    # A token to report on in place of the drawn one.
    forced: int | None = None
    # A second mask, to learn what the row would have drawn under it.
    wider_mask: np.ndarray | None = None
    # Tokens to report on in place of the likeliest.
    watched: tuple[int, ...] = ()
    # If `mask` is the words of a shared `Mask`, its number.
    mask_number: int | None = None
    # A logit bias for this position alone, besides that of `params`.
    bias: dict[int, float] | None = None
    # Whether it asks for no penalty, bias or logprob. Most rows are so, and need no more looks.
    is_plain: bool = field(init=False)
    # The kernels' options but the position, as one record of `_OPTIONS`.
    options: bytes = field(init=False)

    def __post_init__(self) -> None:
        params = self.params
        self.is_plain = params.logprobs is None and not (params.adjusts_logits or self.bias)
        top_k, seed = min(params.top_k, 2**31 - 1), as_int64(self.seed)
        self.options = _PACKED.pack(params.temperature, top_k, params.top_p, params.min_p, seed)


class Draws:
    """Draws a token for each row of logits, and works out the figures that the rows ask for.

    Making it only launches the work, on the logits' device. `fetch` then brings all the results
    in one copy. Without `with_reports` that is the tokens alone.
    """

    def __init__(
        self,
        logits: torch.Tensor,
        rows: list[DrawRow],
        masks: MaskTable,
        backend: BackendType,
        with_reports: bool = True,
    ) -> None:
        self._rows, self._kernels = rows, kernels_for(backend, logits.device)
        self._demanding = [row for row in rows if not row.is_plain]
        logits = adjusted = logits if logits.dtype.itemsize <= 4 else logits.float()
        if self._demanding:
            adjusted = penalties.adjusted(logits, [_history(row) for row in rows])
        self._wider = {
            index: row.wider_mask
            for index, row in enumerate(rows)
            if row.wider_mask is not None and with_reports
        }
        both = masks.rows_of(
            [row.mask for row in rows] + list(self._wider.values()),
            [row.mask_number for row in rows] + [None] * len(self._wider),
        )
        bitmask, options = masks.bitmask, _options(rows, both[: len(rows)], logits.device)
        if not (with_reports and any(map(_wants_report, rows))):
            found = {"tokens": self._kernels.sample(adjusted, bitmask, options)}
        else:
            if adjusted is logits:
                tokens, masses = self._kernels.sample_with_masses(logits, bitmask, options)
            else:
                tokens = self._kernels.sample(adjusted, bitmask, options)
                masses = self._kernels.log_masses(logits, options.masks_in(bitmask))
            # A list for each row would keep the garbage collector busy.
            found = {"tokens": tokens, "masses": masses.flatten()}
            found["logits"] = self._logits_of(tokens, logits)
            found |= self._likeliest(logits, bitmask, options) | self._watched(logits)
        if self._wider:
            again = adjusted[upload(np.array(list(self._wider)), logits.device)]
            wider_rows = [rows[index] for index in self._wider]
            options = _options(wider_rows, both[len(rows) :], logits.device)
            found["preferred"] = self._kernels.sample(again, bitmask, options)
        self._launched = found

    def fetch(self) -> Self:
        """Wait for the device, and bring the results."""
        self._found = found = download(self._launched)
        self.tokens: list[int] = found["tokens"]
        # By row: the token that was drawn under its wider mask.
        self.preferred_tokens = dict(zip(self._wider, found.get("preferred", ()), strict=True))
        # Each row's `logit`, and its two `log_masses`. They are 0 if no row asked for them.
        self.logits: list[float] = found.get("logits") or [0.0] * len(self.tokens)
        self.masses: list[float] = found.get("masses") or self.logits * 2
        return self

    def _logits_of(self, tokens: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        if any(row.forced is not None for row in self._demanding):
            given = [NO_TOKEN if row.forced is None else row.forced for row in self._rows]
            forced = upload(np.array(given), logits.device)
            tokens = tokens.where(forced == NO_TOKEN, forced)
        return logits.gather(1, tokens.clamp(min=0)[:, None])[:, 0]

    def _likeliest(
        self, logits: torch.Tensor, bitmask: torch.Tensor, options: Options
    ) -> dict[str, torch.Tensor]:
        asked = max((row.params.logprobs or 0 for row in self._demanding), default=0)
        if not (count := min(asked, logits.shape[1])):
            return {}
        masked = logits.clone()
        self._kernels.apply_bitmask(masked, options.masks_in(bitmask))
        top, allowed = logits.topk(count), masked.topk(count)
        return {
            "top logits": torch.stack([top.values, allowed.values], 1),
            "top tokens": torch.stack([top.indices, allowed.indices], 1),
        }

    def _watched(self, logits: torch.Tensor) -> dict[str, torch.Tensor]:
        count = max((len(row.watched) for row in self._demanding), default=0)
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
        total = sum(self.logits) + sum(self.masses)
        total += sum(map(sum, self._found.get("watched logits", ())))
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
        return self.masses[2 * index : 2 * index + 2]

    def logit(self, index: int) -> float:
        """The logit of the row's forced token, or else of its drawn one."""
        return self.logits[index]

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


def chance_and_kept(logit: float, total: float, allowed: float) -> tuple[float, float]:
    """The log of a token's probability within its mask, and of all that the mask left.

    It takes the token's logit, and its row's `Draws.log_masses`.
    """
    chance, kept = logit - allowed, allowed - total
    return 0.0 if chance > 0 else chance, kept if -math.inf < kept < 0 else 0.0


def _wants_report(row: DrawRow) -> bool:
    return row.is_constrained or row.params.logprobs is not None


def _history(row: DrawRow) -> penalties.History | None:
    if not (row.params.adjusts_logits or row.bias):
        return None
    return penalties.History(row.params, row.tokens[: row.length], row.prompt_length, row.bias)


def _options(rows: list[DrawRow], mask_rows: list[int], device: torch.device) -> Options:
    """Gather the rows' options. One that all rows share does not travel."""
    numbers = upload(np.array(mask_rows, np.int64), device)
    records = np.frombuffer(b"".join([row.options for row in rows]), _OPTIONS)
    columns = [records[name] for name in _OPTIONS.names or ()]
    if not columns[0].any():
        return GREEDY._replace(mask_rows=numbers)
    columns.append(np.array([row.length - row.prompt_length for row in rows], np.int64))
    per_row = [None if (each == each[0]).all() else upload(each.copy(), device) for each in columns]
    return Options(tuple(each[0].item() for each in columns), tuple(per_row), numbers)
