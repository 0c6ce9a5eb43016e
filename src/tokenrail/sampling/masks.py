"""Where the masks of one draw are gathered for the kernel."""

import numpy as np
import torch


class MaskBuffer:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._tensor = torch.empty(0, 0, dtype=torch.int32)
        self._words = self._tensor.numpy()

    def on_device(self, masks: list[np.ndarray]) -> torch.Tensor:
        """Gather the masks into one bitmask on the device. It holds until the next call."""
        if len(masks) > len(self._tensor):
            # Pinned memory travels to a GPU without holding up the host.
            is_pinned = self._device.type == "cuda"
            shape = (2 * len(masks), len(masks[0]))
            self._tensor = torch.empty(shape, dtype=torch.int32, pin_memory=is_pinned)
            self._words = self._tensor.numpy()
        for row, mask in enumerate(masks):
            self._words[row] = mask
        return self._tensor[: len(masks)].to(self._device, non_blocking=True)
