"""What the engine asks of a runner."""

import functools
import logging
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from tokenrail.runner.images import PromptImages
from tokenrail.runner.memory import free_bytes
from tokenrail.types.backend import BackendType

logger = logging.getLogger("tokenrail")

# A draft seldom has more.
FEW_TOKENS = 16
_MEMORY_SHARE = 0.4


class RunnerOptions(NamedTuple):
    """How a model will be used, as far as its runner depends on that."""

    backend: BackendType
    # Whether someone else has the model too, and may train or change it between calls.
    is_shared: bool
    longest: int
    most_sequences: int | None


@functools.cache
def announce(name: str, how: str, level: int = logging.INFO) -> None:
    """Log once how a model runs."""
    logger.log(level, "%s runs %s.", name, how)


class Slot:
    """One sequence's share of the cache. `tokens` are those that it holds, or will after `run`."""

    images: PromptImages | None = None

    def __init__(self, tokens: list[int], state: Any) -> None:
        self.tokens, self.state = tokens, state


class Work(NamedTuple):
    """The slot's tokens from `start` on, with logits after each of those at `wanted`."""

    slot: Slot
    start: int
    wanted: list[int]


class Runner:
    """Runs forward passes over the tokens that are queued, and keeps the KV cache."""

    device: torch.device
    # The tokens that one pass should have, and those that the cache has room for.
    step_tokens = capacity = sys.maxsize
    # What a slot takes of that room, however few tokens it has.
    slot_cells = 0
    # Whether it heeds a slot's `images`.
    takes_images = False
    # Whether a prompt may be read over several passes.
    splits_prompts = True
    # Up to so many sequences, a few more tokens in a pass cost next to nothing. N-gram lookup is
    # then on by default. In a larger batch a wrong guess costs more than a right one saves.
    lookup_batch_size = 0
    # How many sequences run at once unless the user sets `max_batch_size`.
    default_batch_size = 32

    def __init__(self) -> None:
        self._queued: list[Work] = []
        # To be called with no slot open. It gives a new runner if the model's owner has changed it.
        self.successor: Callable[[], Runner | None] = lambda: None

    def share_memory(self, cell_bytes: int) -> None:
        """Set the capacity, from the bytes that one token takes."""
        self.capacity = int(free_bytes(self.device) * _MEMORY_SHARE) // cell_bytes

    def shares_cells(self, length: int) -> bool:
        """Whether slots that grow to `length` tokens store a common prefix only once."""
        return False

    def cached_length(self, prompt: np.ndarray) -> int:
        """How many of the prompt's tokens `open` would find cached."""
        raise NotImplementedError

    def open(self, prompt: list[int], *shared_lengths: int) -> Slot:
        """Open a slot that already holds as much of `prompt` as is cached, but not its last token.

        Other prompts are known to begin with, or to be, its prefixes of `shared_lengths` tokens.
        """
        raise NotImplementedError

    def pin(self, prefix: list[int]) -> Slot | None:
        """Open a slot that only keeps a shared prefix cached. None if that is not in the cache."""
        # Any token will do as the last, which is never looked up.
        slot = self.open([*prefix, 0], len(prefix))
        if len(slot.tokens) >= len(prefix) - 1:
            return slot
        self.close(slot)
        return None

    def queue(self, slot: Slot, tokens: list[int], wanted: list[int]) -> None:
        """Add `tokens` to the next pass. `wanted` are positions in the whole sequence."""
        self._queued.append(Work(slot, len(slot.tokens), wanted))
        slot.tokens += tokens

    def share_prefix(self, slot: Slot, length: int) -> None:
        """Let later slots begin from the first `length` tokens, even in the same pass."""

    @property
    def has_work(self) -> bool:
        return bool(self._queued)

    def run(self) -> torch.Tensor:
        """Run the pass, and return the logits at the wanted positions. They hold until the next."""
        queued, self._queued = self._queued, []
        with torch.inference_mode():
            return self._forward(queued)

    def _forward(self, queued: list[Work]) -> torch.Tensor:
        raise NotImplementedError

    def rewind(self, slot: Slot, length: int) -> None:
        """Cut the slot back to at most `length` tokens. It may have to go further back."""
        del slot.tokens[length:]

    def close(self, slot: Slot) -> None:
        self._queued = [work for work in self._queued if work.slot is not slot]
        self.rewind(slot, 0)

    def forget_prefixes(self) -> None:
        raise NotImplementedError

    def reset(self) -> None:
        """Forget every slot and prefix, whatever state a failure has left them in."""
        self._queued = []
        self.forget_prefixes()
