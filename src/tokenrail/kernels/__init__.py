"""Sample tokens from logits, under a bitmask of the allowed ones.

A bitmask is an int32 tensor `[rows, ceil(vocab_size / 32)]` in which bit `t % 32` of word
`t // 32` allows token `t`. Logit columns past the end of the mask are forbidden.
"""

import torch

from tokenrail.errors import RequestError
from tokenrail.kernels.backends import kernels_for
from tokenrail.kernels.options import parse_options

__all__ = ["apply_bitmask", "sample"]

_KERNEL_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def sample(
    logits: torch.Tensor,
    bitmask: torch.Tensor | None = None,
    *,
    temperature: float | torch.Tensor = 1.0,
    top_k: int | torch.Tensor = 0,
    top_p: float | torch.Tensor = 1.0,
    min_p: float | torch.Tensor = 0.0,
    seeds: int | torch.Tensor | None = None,
    positions: int | torch.Tensor = 0,
    backend: str | None = None,
) -> torch.Tensor:
    """Draw one allowed token for each row of `logits`, which are left untouched.

    The order is mask, temperature (0 is greedy), min-p, top-k, top-p. Tokens that tie at a
    filter's edge all stay. A row's random numbers depend only on its seed and its position;
    without `seeds` they come from torch's generator. A NaN counts as -inf, and a row with no
    allowed logit above -inf gives -1. `backend` defaults to the best for the tensors' device.
    """
    _check_logits(logits)
    kernels = kernels_for(backend, logits.device)
    if bitmask is not None:
        bitmask = _checked_bitmask(bitmask, logits)
    if logits.stride(1) != 1:
        logits = logits.contiguous()
    if seeds is None and isinstance(temperature, int | float) and temperature == 0:
        seeds = 0
    elif seeds is None:
        seeds = torch.empty(len(logits), dtype=torch.int64, device=logits.device).random_()
    options = parse_options(logits, [temperature, top_k, top_p, min_p, seeds, positions])
    return kernels.sample(logits, bitmask, options)


def apply_bitmask(
    logits: torch.Tensor, bitmask: torch.Tensor, *, backend: str | None = None
) -> None:
    """Set the logit of every forbidden token to -inf, in place."""
    _check_logits(logits)
    # Writes behind torch's back would be lost on autograd.
    if logits.stride(1) != 1 or logits.requires_grad:
        backend = "pytorch"
    kernels_for(backend, logits.device).apply_bitmask(logits, _checked_bitmask(bitmask, logits))


def _describe(value: object) -> str:
    if isinstance(value, torch.Tensor):
        return f"a {value.dtype} tensor of shape {list(value.shape)}"
    return f"a {type(value).__name__}"


def _check_logits(logits: torch.Tensor) -> None:
    is_matrix = isinstance(logits, torch.Tensor) and logits.ndim == 2 and logits.shape[1] > 0
    if not (is_matrix and logits.dtype in _KERNEL_DTYPES):
        raise RequestError(
            f"logits is {_describe(logits)}. "
            "Give a float32, float16 or bfloat16 tensor of shape [rows, vocabulary]."
        )


def _checked_bitmask(bitmask: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
    is_matrix = isinstance(bitmask, torch.Tensor) and bitmask.ndim == 2 and bitmask.shape[1] > 0
    if not (is_matrix and bitmask.dtype is torch.int32 and bitmask.shape[0] == logits.shape[0]):
        raise RequestError(
            f"bitmask is {_describe(bitmask)}. "
            f"Give an int32 tensor of shape [{len(logits)}, ceil(vocabulary / 32)]."
        )
    if bitmask.device != logits.device:
        bitmask = bitmask.to(logits.device)
    return bitmask if bitmask.stride(1) == 1 else bitmask.contiguous()
