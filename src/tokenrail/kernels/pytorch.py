"""The `pytorch` back end: stock operations on any device, and the reference for the others."""

import torch

from tokenrail.kernels.options import GOLDEN_GAMMA, MIX_MULTIPLIERS, NO_TOKEN, Options, as_int64


def unpack_bitmask(bitmask: torch.Tensor, width: int) -> torch.Tensor:
    """Expand a bitmask to one bool per token. Columns past its end are forbidden."""
    shifts = torch.arange(32, dtype=torch.int32, device=bitmask.device)
    allowed = (bitmask[:, :, None] >> shifts & 1).bool().flatten(1)[:, :width]
    return torch.nn.functional.pad(allowed, (0, width - allowed.shape[1]))


def apply_bitmask(logits: torch.Tensor, bitmask: torch.Tensor) -> None:
    logits.masked_fill_(~unpack_bitmask(bitmask, logits.shape[1]), -torch.inf)


def log_masses(logits: torch.Tensor, bitmask: torch.Tensor) -> torch.Tensor:
    """Compute each row's log-sum-exp: over all tokens, and over the allowed ones."""
    scores = logits.float().masked_fill(logits.isnan(), -torch.inf)
    total = scores.logsumexp(1)
    apply_bitmask(scores, bitmask)
    return torch.stack([total, scores.logsumexp(1)], dim=1)


def _shift_right(bits: torch.Tensor, count: int) -> torch.Tensor:
    """Shift right without the sign, as torch has no unsigned 64-bit arithmetic."""
    return bits >> count & (1 << 64 - count) - 1


def _mix(bits: torch.Tensor) -> torch.Tensor:
    bits = (bits ^ _shift_right(bits, 30)) * as_int64(MIX_MULTIPLIERS[0])
    bits = (bits ^ _shift_right(bits, 27)) * as_int64(MIX_MULTIPLIERS[1])
    return bits ^ _shift_right(bits, 31)


def _uniform(seeds: torch.Tensor, positions: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    gamma = as_int64(GOLDEN_GAMMA)
    return _shift_right(_mix(_mix(seeds + gamma) + positions * gamma), 11).to(dtype) * 2.0**-53


def sample(logits: torch.Tensor, bitmask: torch.Tensor | None, options: Options) -> torch.Tensor:
    temperature, top_k, top_p, min_p, seeds, positions = (
        values[:, None] for values in options.as_tensors(len(logits), logits.device)
    )
    dtype = torch.float32 if logits.device.type == "mps" else torch.float64
    scores = logits.detach().to(dtype).masked_fill(logits.isnan(), -torch.inf)
    if bitmask is not None:
        apply_bitmask(scores, options.masks_in(bitmask))
    peak, greedy = scores.max(dim=1, keepdim=True)
    weights = ((scores - peak) / temperature).exp()
    weights = weights.where(weights >= min_p, 0)

    ranked = scores.sort(dim=1, descending=True)
    width = scores.shape[1]
    kth = ranked.values.gather(1, top_k.where(top_k > 0, width).clamp(max=width) - 1)
    weights = weights.where(scores >= kth, 0)
    running = weights.gather(1, ranked.indices).cumsum(dim=1)
    last_in_nucleus = (running < top_p * running[:, -1:]).sum(dim=1, keepdim=True)
    floor = ranked.values.gather(1, last_in_nucleus.clamp(max=width - 1))
    weights = weights.where((scores >= floor) | (top_p >= 1), 0)

    running = weights.cumsum(dim=1)
    is_past = (running > _uniform(seeds, positions, dtype) * running[:, -1:]) & (weights > 0)
    is_greedy = ~(temperature > 0) | (top_k == 1) | ~is_past.any(dim=1, keepdim=True)
    tokens = greedy.where(is_greedy, is_past.byte().argmax(dim=1, keepdim=True))
    return tokens.where(peak > -torch.inf, NO_TOKEN)[:, 0]


def sample_with_masses(
    logits: torch.Tensor, bitmask: torch.Tensor, options: Options
) -> tuple[torch.Tensor, torch.Tensor]:
    return sample(logits, bitmask, options), log_masses(logits, options.masks_in(bitmask))
