"""The masks that a device holds, so that a draw need only send their numbers."""

import numpy as np
import torch

from tokenrail.kernels.transfer import staged

# The table grows up to this size, and then begins afresh.
MOST_BYTES = 64 << 20


class MaskTable:
    """A bitmask on the device, in which each shared mask has a row. Only a new mask travels."""

    def __init__(self, device: torch.device) -> None:
        self.bitmask = torch.empty(0, 0, dtype=torch.int32, device=device)
        # The row of each shared mask, by its number. They are the first rows.
        self._rows: dict[int | None, int] = {}

    def rows_of(self, masks: list[np.ndarray], numbers: list[int | None]) -> list[int]:
        """Put the masks into `bitmask`, and return their rows. These hold until the next call.

        A mask has its `Mask.number`, or None if it serves this draw only.
        """
        rows = [self._rows.get(number, -1) for number in numbers]
        if -1 not in rows:
            return rows
        self._make_room(len(masks), max(map(len, masks)))
        known = self._rows
        shared = {n: words for n, words in zip(numbers, masks, strict=True) if n not in known}
        shared.pop(None, None)
        added = {number: row for row, number in enumerate(shared, len(known))}
        fresh = list(shared.values())
        for index, number in enumerate(numbers):
            if number is None:
                rows[index] = len(known) + len(fresh)
                fresh.append(masks[index])
            else:
                rows[index] = known[number] if number in known else added[number]
        self._write(len(known), fresh)
        known.update(added)
        return rows

    def _make_room(self, count: int, width: int) -> None:
        """Make room for `count` more masks: by growing, or else by forgetting those it has."""
        old, used = self.bitmask, len(self._rows)
        if used + count <= len(old) and width <= old.shape[1]:
            return
        width = max(width, old.shape[1])
        most = max(MOST_BYTES // (4 * width), count)
        if used + count > most:
            self._rows, used = {}, 0
        shape = max(min(2 * (used + count), most), len(old)), width
        if shape != old.shape:
            self.bitmask = old.new_zeros(shape)
            self.bitmask[:used, : old.shape[1]] = old[:used]

    def _write(self, first_row: int, masks: list[np.ndarray]) -> None:
        stacked = np.zeros((len(masks), self.bitmask.shape[1]), np.int32)
        for row, words in zip(stacked, masks, strict=True):
            row[: len(words)] = words
        target = self.bitmask[first_row : first_row + len(masks)]
        target.copy_(staged(stacked, target.device), non_blocking=True)
