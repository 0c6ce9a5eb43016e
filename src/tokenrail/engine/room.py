"""How much of the KV cache is spoken for, and the prefixes that open items keep in it."""

from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np

from tokenrail.engine.callers import Item
from tokenrail.engine.request import Request
from tokenrail.engine.sample import Sample
from tokenrail.engine.submission import Submission
from tokenrail.runner.base import Runner, Slot
from tokenrail.runner.prefixes import PrefixTree


@dataclass(eq=False)
class _Pin:
    """An item's shared prefix. Once that has been read, a slot that never runs keeps it cached."""

    slot: Slot | None = None


class CacheRoom:
    """Counts the cells that running samples, open items and kept turns may come to need.

    A prefix counts once wherever the runner stores it once. For the engine's thread alone.
    """

    def __init__(self) -> None:
        self._prompts = PrefixTree()
        # The cells that each sample or pin needs besides those in `_prompts`, and their sum.
        self._unshared: dict[Hashable, int] = {}
        self._unshared_cells = 0
        # For each item that is under way, by the bytes of the prefix.
        self.pins: dict[Item, dict[bytes, _Pin]] = {}

    def fits(self, submission: Submission, runner: Runner) -> bool:
        """Whether there is room for the submission's next sample."""
        request = submission.samples[submission.started][0]
        cells = request.longest + runner.slot_cells
        # Mostly there is room even if nothing is shared, and a prefix as long is pinned besides.
        if self._prompts.size + self._unshared_cells + 2 * cells <= runner.capacity:
            return True
        is_shared = runner.shares_cells(request.longest)
        if is_shared:
            cells -= self._prompts.match(request.prompt_array)[1]
        prefix = _prefix_to_pin(submission, request)
        if len(prefix) and prefix.tobytes() not in self.pins.get(submission.item, ()):
            cells += runner.slot_cells + (0 if is_shared else len(prefix))
        return self._prompts.size + self._unshared_cells + cells <= runner.capacity

    def reserve(self, sample: Sample, runner: Runner) -> None:
        """Count a sample that starts, and the prefix that its item is to keep."""
        request = sample.sequence.request
        self.count(sample, request.prompt_array, request.max_tokens, runner)
        if len(prefix := _prefix_to_pin(sample.submission, request)):
            pins = self.pins.setdefault(sample.submission.item, {})
            if (key := prefix.tobytes()) not in pins:
                pins[key] = _Pin()
                self.count(pins[key], prefix, 0, runner)

    def count(self, owner: Hashable, tokens: np.ndarray, more: int, runner: Runner) -> None:
        """Count a slot that has `tokens` and may get `more`, until `owner` is released."""
        cells = more + runner.slot_cells
        if runner.shares_cells(len(tokens) + more):
            self._prompts.add(owner, tokens)
        else:
            cells += len(tokens)
        self._unshared[owner] = cells
        self._unshared_cells += cells

    def release(self, owner: Hashable) -> None:
        self._unshared_cells -= self._unshared.pop(owner)
        self._prompts.release(owner)
        while self._prompts.idle_leaves:
            self._prompts.drop(next(iter(self._prompts.idle_leaves)))

    def pin(self, sample: Sample, runner: Runner) -> None:
        """Keep the shared prefix of a sample whose prompt has just been queued, for its item."""
        if pins := self.pins.get(sample.submission.item):
            prefix = _prefix_to_pin(sample.submission, sample.sequence.request)
            if (pin := pins.get(prefix.tobytes())) and not pin.slot:
                pin.slot = runner.pin(prefix.tolist())

    def unpin(self, item: Item, runner: Runner) -> None:
        """Leave the item's prefixes to the prefix cache, which may then drop them."""
        for pin in self.pins.pop(item, {}).values():
            self.release(pin)
            if pin.slot:
                runner.close(pin.slot)

    def take_pinned_slots(self) -> list[Slot]:
        """Give up the pins' slots. Each prefix is pinned again when it is next read."""
        slots = []
        for pins in self.pins.values():
            for pin in pins.values():
                if pin.slot:
                    slots.append(pin.slot)
                    pin.slot = None
        return slots


def _prefix_to_pin(submission: Submission, request: Request) -> np.ndarray:
    # A whole call may have any number of prefixes, and does not say when it is done with one.
    return request.prompt_array[: 0 if submission.is_whole_call else request.shared_length]
