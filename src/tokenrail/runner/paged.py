"""A KV cache in which each token has a cell of its own, so that prefixes can be shared.

These hold between any two calls:

- A slot's `state[i]` is the cell of its `tokens[i]`, and the two are equally long.
- `_users[cell]` counts the slots that list the cell, and the prefix tree if that does. The cells
  with no user are those in `_free`. Their count is already 1, for the slot that will take them.
- An open slot holds the part of its prompt that it took from the tree or gave to it.
- Cell 0 is never handed out. It takes what padding writes.
- A cell is written once, by the first pass after `queue` handed it out, and is then only read. So
  sharing needs no copy. A prefix may be shared before that pass has run, as each layer writes all
  its cells before it reads any. If the pass fails, no slot or prefix can be trusted.
"""

import operator
from collections.abc import Iterator

import numpy as np
import torch

from tokenrail.runner.base import Runner, Slot, Work
from tokenrail.runner.prefixes import PrefixTree

_FIRST_CELLS = 1024
# How many prompts are kept beyond those in use, and how many of the latest are sure to be.
_CACHED_PROMPTS, _LATEST_PROMPTS = 32, 8
_LAST_USED = operator.attrgetter("last_used")


class PagedRunner(Runner):
    # With more tokens than this in the prefix tree, old prompts go before the cache grows.
    cached_tokens = 16_384

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device
        self._users = np.ones(1, np.int32)
        # A stack. Its first `_free_count` cells are free, and the last of those goes first.
        self._free, self._free_count = np.zeros(1, np.int32), 0
        self._prefixes = PrefixTree()

    @property
    def cells(self) -> int:
        """How many cells the cache must have."""
        return len(self._users)

    @property
    def cells_in_use(self) -> int:
        return self.cells - self._free_count - 1

    def shares_cells(self, length: int) -> bool:
        return True

    def cached_length(self, prompt: np.ndarray) -> int:
        return self._prefixes.match(prompt[:-1])[1]

    def open(self, prompt: list[int], *shared_lengths: int) -> Slot:
        slot = Slot([], None)
        slot.state = self._prefixes.hold_match(slot, np.array(prompt[:-1], np.int32))
        slot.tokens = prompt[: len(slot.state)]
        self._users[slot.state] += 1
        return slot

    def share_prefix(self, slot: Slot, length: int) -> None:
        tokens = np.array(slot.tokens[:length], np.int32)
        self._users[self._prefixes.add(slot, tokens, slot.state[:length])] += 1

    def close(self, slot: Slot) -> None:
        super().close(slot)
        self._prefixes.release(slot)
        while len(self._prefixes.idle_leaves) > _CACHED_PROMPTS:
            # The shortest is the cheapest to read again. So the many endings of one document push
            # out each other, and not other documents.
            older = sorted(self._prefixes.idle_leaves, key=_LAST_USED)[:-_LATEST_PROMPTS]
            lengths = [leaf.tokens.size for leaf in older]
            self._release(self._prefixes.drop(older[lengths.index(min(lengths))]))

    def forget_prefixes(self) -> None:
        self._release(self._prefixes.all_cells())
        self._prefixes = PrefixTree()

    def reset(self) -> None:
        self._prefixes = PrefixTree()
        self._users[:] = 1
        self._free, self._free_count = np.arange(self.cells, dtype=np.int32)[::-1], self.cells - 1
        super().reset()

    def queue(self, slot: Slot, tokens: list[int], wanted: list[int]) -> None:
        super().queue(slot, tokens, wanted)
        while self._free_count < len(tokens):
            self._free_some(len(tokens))
        end, self._free_count = self._free_count, self._free_count - len(tokens)
        slot.state = np.concatenate((slot.state, self._free[self._free_count : end][::-1]))

    def _free_some(self, wanted: int) -> None:
        """Drop an old prompt if the cache is full, and else make the cache larger."""
        is_full = self.cells >= self.capacity or self._prefixes.size > self.cached_tokens
        if is_full and (idle := self._prefixes.idle_leaves):
            return self._release(self._prefixes.drop(min(idle, key=_LAST_USED)))
        # Only a request that is too large to share the cache takes it past its capacity.
        room = max(self.capacity - self.cells, wanted - self._free_count)
        added = max(min(self.cells // 2, room), _FIRST_CELLS)
        fresh = np.arange(self.cells, self.cells + added, dtype=np.int32)
        self._free, self._free_count = np.append(fresh[::-1], self._free), self._free_count + added
        self._users = np.append(self._users, np.ones(added, np.int32))

    def rewind(self, slot: Slot, length: int) -> None:
        if length < len(slot.tokens):
            super().rewind(slot, length)
            self._release(slot.state[length:])
            slot.state = slot.state[:length]

    def _release(self, cells: np.ndarray) -> None:
        users = self._users[cells]
        self._users[cells] = np.maximum(users - 1, 1)
        freed, start = cells[users == 1], self._free_count
        self._free_count += len(freed)
        self._free[start : self._free_count] = freed[::-1]


def wanted_rows(queued: list[Work]) -> Iterator[int]:
    """Yield where the wanted positions lie among the tokens of a pass."""
    offset = 0
    for slot, start, wanted in queued:
        yield from (offset + position - start for position in wanted)
        offset += len(slot.tokens) - start
