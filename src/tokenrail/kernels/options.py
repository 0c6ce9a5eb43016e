"""What every sampling kernel is given, and the checks that make it safe to run."""

import math
import operator
from typing import Any, NamedTuple

import torch

from tokenrail.errors import RequestError
from tokenrail.kernels.transfer import upload

NO_TOKEN = -1

# SplitMix64, which turns a seed and a counter into a random number with no state in between.
GOLDEN_GAMMA = 0x9E3779B97F4A7C15
MIX_MULTIPLIERS = (0xBF58476D1CE4E5B9, 0x94D049BB133111EB)

# temperature, top_k, top_p, min_p, seed, position
RowOptions = tuple[float, int, float, float, int, int]

_NAMES = ("temperature", "top_k", "top_p", "min_p", "seeds", "positions")
OPTION_DTYPES = (torch.float32, torch.int64, torch.float32, torch.float32, torch.int64, torch.int64)
_NEUTRAL = (1.0, 0, 1.0, 0.0, 0, 0)
_SCALARS = frozenset({float, int})
_NO_TENSORS = (None,) * len(_NAMES)


class Options(NamedTuple):
    """A batch's sampling options. Each is `per_row[i]` if that is a tensor, or else `shared[i]`."""

    shared: RowOptions
    per_row: tuple[torch.Tensor | None, ...]
    # For each row of logits, its row of the bitmask, as int64. By default that is its own.
    mask_rows: torch.Tensor | None = None

    @property
    def is_greedy(self) -> bool:
        """Whether all rows are known to have a temperature of 0."""
        return self.per_row[0] is None and self.shared[0] == 0

    def masks_in(self, bitmask: torch.Tensor) -> torch.Tensor:
        """Gather a bitmask that has one row for each row of logits."""
        return bitmask if self.mask_rows is None else bitmask[self.mask_rows]

    def as_tensors(self, rows: int, device: torch.device) -> list[torch.Tensor]:
        return [
            torch.full((rows,), value, dtype=dtype, device=device) if values is None else values
            for value, values, dtype in zip(self.shared, self.per_row, OPTION_DTYPES, strict=True)
        ]


GREEDY = Options((0.0, 0, 1.0, 0.0, 0, 0), _NO_TENSORS)


def as_int64(value: int) -> int:
    """Wrap to the signed integer with the same low 64 bits."""
    return (value + 2**63) % 2**64 - 2**63


def parse_options(logits: torch.Tensor, given: list[Any]) -> Options:
    """Split scalars from tensors. Only scalars get a range check: a GPU tensor's would stall it."""
    per_row: tuple[torch.Tensor | None, ...] = _NO_TENSORS
    for index, value in enumerate(given):
        if type(value) not in _SCALARS and (
            isinstance(value, list) or getattr(value, "ndim", None)
        ):
            per_row = (*per_row[:index], _per_row(logits, index, value), *per_row[index + 1 :])
            given[index] = _NEUTRAL[index]
    try:
        temperature, top_p, min_p = float(given[0]), float(given[2]), float(given[3])
        top_k, position = operator.index(given[1]), operator.index(given[5])
        seed = as_int64(operator.index(given[4]))
    except (TypeError, ValueError) as error:
        raise RequestError(
            f"Give each of {', '.join(_NAMES)} as a number or a tensor with one per row: {error}."
        ) from None
    if not (0 <= temperature < math.inf and top_k >= -1 and 0 < top_p <= 1 and 0 <= min_p <= 1):
        raise RequestError(
            f"Got temperature={temperature}, top_k={top_k}, top_p={top_p} and min_p={min_p}. "
            "Use temperature >= 0, top_k >= -1, top_p in (0, 1] and min_p in [0, 1]."
        )
    return Options((temperature, min(top_k, 2**31 - 1), top_p, min_p, seed, position), per_row)


def _per_row(logits: torch.Tensor, index: int, value: Any) -> torch.Tensor:
    dtype = OPTION_DTYPES[index]
    is_typed = type(value) is torch.Tensor and value.dtype is dtype
    values = value if is_typed else torch.as_tensor(value, dtype=dtype)
    if values.shape != (logits.shape[0],):
        raise RequestError(
            f"{_NAMES[index]} has shape {list(values.shape)}. "
            f"Give a number, or one value for each of the {len(logits)} rows of logits."
        )
    if values.device != logits.device:
        values = upload(values, logits.device) if values.is_cpu else values.to(logits.device)
    return values.contiguous()
