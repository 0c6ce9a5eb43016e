"""A KV cache in which each token has a cell of its own, so that prefixes can be shared.

These hold between any two calls:

- A slot's `state[i]` is the cell of its `tokens[i]`, and the two are equally long.
- `_users[cell]` counts the slots and cached prefixes that list the cell. A cell is in `_free`
  exactly when that count is 0.
- Cell 0 is never handed out. It takes what padding writes.
- A cell is written once, by the first pass after `queue` handed it out, and is then only read. So
  sharing needs no copy. A prefix may be shared before that pass has run, as each layer writes all
  its cells before it reads any. If the pass fails, no slot or prefix can be trusted.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from tokenrail.runner.base import Runner, Slot, Work

_FIRST_CELLS = 1024
_CACHED_PROMPTS = 32


class _Prefix(NamedTuple):
    tokens: np.ndarray
    cells: np.ndarray


def _shared_length(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    differences = (first[:length] != second[:length]).nonzero()[0]
    return int(differences[0]) if len(differences) else length


class PagedRunner(Runner):
    # Older prompts are dropped past this, whatever the length of the newest.
    cached_tokens = 16_384

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device
        self._users = np.ones(1, np.int32)
        self._free: list[int] = []
        self._prefixes: list[_Prefix] = []

    @property
    def cells(self) -> int:
        """How many cells the cache must have."""
        return len(self._users)

    @property
    def cells_in_use(self) -> int:
        return self.cells - len(self._free) - 1

    def open(self, prompt: list[int], shared: int = 0) -> Slot:
        tokens = np.array(prompt[:-1], np.int32)
        lengths = [_shared_length(prefix.tokens, tokens) for prefix in self._prefixes]
        length = max(lengths, default=0)
        cells = self._prefixes[lengths.index(length)].cells[:length] if length else tokens[:0]
        self._users[cells] += 1
        return Slot(prompt[:length], cells)

    def share_prefix(self, slot: Slot, length: int) -> None:
        fresh = _Prefix(np.array(slot.tokens[:length], np.int32), slot.state[:length])
        self._users[fresh.cells] += 1
        kept, room = [fresh], self.cached_tokens - length
        for prefix in self._prefixes:
            is_covered = _shared_length(prefix.tokens, fresh.tokens) == len(prefix.tokens)
            if is_covered or len(kept) == _CACHED_PROMPTS or len(prefix.tokens) > room:
                self._release(prefix.cells)
            else:
                kept.append(prefix)
                room -= len(prefix.tokens)
        self._prefixes = kept

    def forget_prefixes(self) -> None:
        while self._prefixes:
            self._release(self._prefixes.pop().cells)

    def reset(self) -> None:
        self._prefixes = []
        self._users[1:] = 0
        self._free = list(reversed(range(1, self.cells)))
        super().reset()

    def queue(self, slot: Slot, tokens: list[int], wanted: list[int]) -> None:
        super().queue(slot, tokens, wanted)
        while len(self._free) < len(tokens):
            if self._prefixes and (self.cells >= self.capacity or self._has_outsized_prefix):
                self._release(self._prefixes.pop().cells)
            else:
                # Only a request that is too large to share the cache takes it past its capacity.
                room = max(self.capacity - self.cells, len(tokens) - len(self._free))
                added = max(min(self.cells // 2, room), _FIRST_CELLS)
                self._free[:0] = reversed(range(self.cells, self.cells + added))
                self._users = np.pad(self._users, (0, added))
        cells = np.array([self._free.pop() for _ in tokens], np.int32)
        self._users[cells] = 1
        slot.state = np.concatenate([slot.state, cells])

    @property
    def _has_outsized_prefix(self) -> bool:
        """One that is past the limit is the only one. It stays until its room is needed."""
        cells = self._prefixes[0].cells
        return len(cells) > self.cached_tokens and self._users[cells[-1]] == 1

    def rewind(self, slot: Slot, length: int) -> None:
        if length < len(slot.tokens):
            super().rewind(slot, length)
            self._release(slot.state[length:])
            slot.state = slot.state[:length]

    def _release(self, cells: np.ndarray) -> None:
        self._users[cells] -= 1
        self._free += cells[self._users[cells] == 0][::-1].tolist()


def wanted_rows(queued: list[Work]) -> Iterator[int]:
    """Where the wanted positions lie among the tokens of a pass."""
    offset = 0
    for slot, start, wanted in queued:
        yield from (offset + position - start for position in wanted)
        offset += len(slot.tokens) - start
