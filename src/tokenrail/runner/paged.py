"""A KV cache in which each token has a cell of its own, so that prefixes can be shared.

These hold between any two calls:

- A slot's `state[i]` is the cell of its `tokens[i]`, and the two are equally long. It is an
  `array`, which grows by a few cells far sooner than one of numpy's.
- `_users[cell]` counts the slots that list the cell, and the prefix tree if that does. The cells
  with no user are those in `_free`. Their count is already 1, for the slot that will take them.
- An open slot holds the part of its prompt that it took from the tree or gave to it.
- Cell 0 is never handed out. It takes what padding writes.
- A cell is written once, by the first pass after `queue` handed it out, and is then only read. So
  sharing needs no copy. A prefix may be shared before that pass has run, as each layer writes all
  its cells before it reads any. If the pass fails, no slot or prefix can be trusted.
"""

import operator
from array import array
from typing import NamedTuple

import numpy as np
import torch

from tokenrail.kernels.attention import Spans
from tokenrail.runner.base import Runner, Slot, Work
from tokenrail.runner.prefixes import PrefixTree

_FIRST_CELLS = 1024
# How many prompts are kept beyond those in use, and how many of the latest are sure to be.
_CACHED_PROMPTS, _LATEST_PROMPTS = 32, 8
_LAST_USED = operator.attrgetter("last_used")


class PagedRunner(Runner):
    # With more tokens than this in the prefix tree, old prompts go before the cache grows.
    # Those that the engine has pinned, such as a conversation's, stay.
    cached_tokens = 16_384
    takes_images = True

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device
        self._users = np.ones(1, np.int32)
        # A stack.
        self._free = array("i")
        self._prefixes = PrefixTree()

    @property
    def cells(self) -> int:
        """How many cells the cache must have."""
        return len(self._users)

    @property
    def cells_in_use(self) -> int:
        return self.cells - len(self._free) - 1

    def shares_cells(self, length: int) -> bool:
        return True

    def cached_length(self, prompt: np.ndarray) -> int:
        return self._prefixes.match(prompt[:-1])[1]

    def open(self, prompt: list[int], *shared_lengths: int) -> Slot:
        slot = Slot([], None)
        cells = self._prefixes.hold_match(slot, np.array(prompt[:-1], np.int32))
        slot.tokens, slot.state = prompt[: len(cells)], array("i", cells.tobytes())
        self._users[cells] += 1
        return slot

    def share_prefix(self, slot: Slot, length: int) -> None:
        tokens = np.array(slot.tokens[:length], np.int32)
        self._users[self._prefixes.add(slot, tokens, _in_numpy(slot.state[:length]))] += 1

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
        self._free = array("i", range(1, self.cells))
        super().reset()

    def queue(self, slot: Slot, tokens: list[int], wanted: list[int]) -> None:
        super().queue(slot, tokens, wanted)
        while (left := len(self._free) - len(tokens)) < 0:
            self._free_some(len(tokens))
        slot.state += self._free[left:]
        del self._free[left:]

    def _free_some(self, wanted: int) -> None:
        """Drop an old prompt if the cache is full, and else make the cache larger."""
        is_full = self.cells >= self.capacity or self._prefixes.size > self.cached_tokens
        if is_full and (idle := self._prefixes.idle_leaves):
            return self._release(self._prefixes.drop(min(idle, key=_LAST_USED)))
        # Only a request that is too large to share the cache takes it past its capacity.
        room = max(self.capacity - self.cells, wanted - len(self._free))
        added = max(min(self.cells // 2, room), _FIRST_CELLS)
        self._free[:0] = array("i", range(self.cells, self.cells + added))
        self._users = np.append(self._users, np.ones(added, np.int32))

    def rewind(self, slot: Slot, length: int) -> None:
        if length < len(slot.tokens):
            super().rewind(slot, length)
            self._release(_in_numpy(slot.state[length:]))
            del slot.state[length:]

    def _release(self, cells: np.ndarray) -> None:
        users = self._users[cells]
        self._users[cells] = np.maximum(users - 1, 1)
        self._free.frombytes(cells[users == 1].tobytes())


def _in_numpy(cells: "array[int] | bytearray") -> np.ndarray:
    return np.frombuffer(cells, np.int32)


class PassArrays(NamedTuple):
    """A pass's work, as arrays."""

    spans: Spans
    # For each new token: its id, its position and its cell.
    tokens: np.ndarray
    positions: np.ndarray
    cells: np.ndarray
    # Which of the new tokens need logits.
    wanted: np.ndarray

    @classmethod
    def of(cls, queued: list[Work]) -> "PassArrays":
        tokens: list[int] = []
        wanted, tables, olds = [], [], []
        for slot, start, positions in queued:
            for position in positions:
                wanted.append(len(tokens) + position - start)
            tokens += slot.tokens[start:]
            tables.append(slot.state)
            olds.append(start)
        lengths = np.array(list(map(len, tables)))
        # A kernel that is compiled for arrays that it may write to takes no other.
        spans = Spans(_in_numpy(bytearray().join(tables)), lengths, lengths - olds)
        places = np.arange(len(tokens)) + (lengths - spans.news.cumsum()).repeat(spans.news)
        cells = spans.cells[spans.starts.repeat(spans.news) + places]
        return cls(spans, np.array(tokens, np.int64), places, cells, np.array(wanted, np.int64))
