"""The bitmask of one step, which grows a row at a time."""

import numpy as np
import torch


class MaskRows:
    def __init__(self, words: int, device: torch.device) -> None:
        self._device = device
        self._allocate(64, words)
        self.count = 0

    def _allocate(self, rows: int, words: int) -> None:
        # Pinned memory travels to a GPU without holding up the host.
        self._tensor = torch.zeros(
            rows, words, dtype=torch.int32, pin_memory=self._device.type == "cuda"
        )
        self.words = self._tensor.numpy()

    def add(self) -> int:
        if self.count == len(self.words):
            filled = self.words
            self._allocate(2 * len(filled), filled.shape[1])
            self.words[: len(filled)] = filled
        self.count += 1
        return self.count - 1

    def on_device(self, rows: list[int]) -> torch.Tensor:
        if rows == list(range(len(rows))):
            return self._tensor[: len(rows)].to(self._device, non_blocking=True)
        return self._tensor[: self.count].to(self._device, non_blocking=True)[rows]


def allows(words: np.ndarray, token: int) -> bool:
    return token >> 5 < len(words) and bool(int(words[token >> 5]) >> (token & 31) & 1)


def forbid(words: np.ndarray, token: int) -> None:
    words.view(np.uint32)[token >> 5] &= np.uint32(0xFFFFFFFF ^ 1 << (token & 31))
