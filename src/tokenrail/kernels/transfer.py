"""Copies between the host and a device that hold up the host as little as they can."""

import numpy as np
import torch


def upload(values: np.ndarray | torch.Tensor, device: torch.device) -> torch.Tensor:
    return staged(values, device).to(device, non_blocking=True)


def staged(values: np.ndarray | torch.Tensor, device: torch.device) -> torch.Tensor:
    """Put the values in pinned memory, from which a copy to a GPU waits for no earlier work.

    torch does not hand out a pinned block again before the copies from it are done.
    """
    tensor = torch.as_tensor(values)
    return tensor.pin_memory() if device.type == "cuda" else tensor


def download(tensors: dict[str, torch.Tensor]) -> dict[str, list]:
    """Fetch each tensor as a list. From a GPU they all come in one copy, so the host waits once."""
    device = next(iter(tensors.values())).device
    if device.type not in ("cuda", "meta") or len(tensors) == 1:
        return {name: tensor.cpu().tolist() for name, tensor in tensors.items()}
    # A float64 holds any token id exactly.
    joined = torch.cat([tensor.flatten().double() for tensor in tensors.values()]).cpu()
    parts = joined.split([tensor.numel() for tensor in tensors.values()])
    return {
        name: part.view(tensor.shape).to(tensor.dtype).tolist()
        for (name, tensor), part in zip(tensors.items(), parts, strict=True)
    }
