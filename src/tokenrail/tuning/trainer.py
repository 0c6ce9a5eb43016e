"""Train an adapter until the held-out examples stop improving, or the time is up.

The learning rate is constant, and the result is a moving average of the weights. So a run needs no
plan of its length, and may stop or resume at any step.
"""

import contextlib
import math
import random
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from tokenrail.errors import ConfigError
from tokenrail.tuning.adapter import Adapter
from tokenrail.tuning.sequences import TrainingSequence

_BATCH = 4
# Among so many shuffled sequences, those of like lengths share a batch.
_SORTED_TOGETHER = 64
# The learning rate is this over the model's hidden size, within bounds.
_RATE, _LEAST_RATE, _GREATEST_RATE = 0.8, 1e-4, 5e-3
_WARM_UP_STEPS = 10
_DECAY_OF_AVERAGE = 0.97
# The held-out examples are checked after each epoch, but within these numbers of steps.
_FEWEST_STEPS, _MOST_STEPS = 25, 100
# Training ends after so many checks in which the doubt has not fallen by this share.
_PATIENCE, _LEAST_GAIN = 3, 0.02
# With less doubt than this for each sequence, there is nothing left to learn.
_NO_DOUBT = 0.002


@dataclass
class Progress:
    steps: int = 0
    seconds: float = 0.0
    # How many tokens of a held-out answer the best weights are expected to choose wrongly.
    doubt: float = math.inf
    checks_without_gain: int = 0

    @property
    def has_converged(self) -> bool:
        return self.checks_without_gain >= _PATIENCE or self.doubt < _NO_DOUBT


class Trainer:
    def __init__(
        self,
        adapter: Adapter,
        trained: Sequence[TrainingSequence],
        held_out: Sequence[TrainingSequence],
    ) -> None:
        self._adapter, self._trained, self._held_out = adapter, trained, held_out
        self._rate = min(max(_RATE / adapter.hidden_size, _LEAST_RATE), _GREATEST_RATE)
        self._optimizer = torch.optim.AdamW(adapter.weights, self._rate, (0.9, 0.99), fused=True)
        self._average, self._best = _copy_of(adapter.weights), _copy_of(adapter.weights)
        self.steps_of_an_epoch = math.ceil(len(trained) / _BATCH)
        self.progress = Progress()

    def state(self) -> dict[str, Any]:
        """All that a run needs to resume."""
        return {
            "weights": [each.detach() for each in self._adapter.weights],
            "average": self._average,
            "best": self._best,
            "optimizer": self._optimizer.state_dict(),
            "progress": vars(self.progress),
        }

    def restore(self, state: dict[str, Any]) -> None:
        _assign(self._adapter.weights, state["weights"])
        _assign(self._average, state["average"])
        _assign(self._best, state["best"])
        self._optimizer.load_state_dict(state["optimizer"])
        self.progress = Progress(**state["progress"])

    def run(self, seconds: float, on_step: Callable[[bool], object]) -> None:
        """Train, and leave the best weights in place. `on_step` hears if a step was checked."""
        progress, batches = self.progress, self._batches(self.progress.steps)
        interval = min(max(self.steps_of_an_epoch, _FEWEST_STEPS), _MOST_STEPS)
        began, last_check = time.monotonic() - progress.seconds, 0.0
        if progress.seconds >= seconds:
            # An earlier run took all the time, and may have ended between two checks.
            self._check()
        while not progress.has_converged and progress.seconds < seconds:
            self._step(next(batches))
            # The last check must fit in the time too.
            is_last = time.monotonic() - began + last_check >= seconds
            if is_checked := is_last or progress.steps % interval == 0:
                start = time.monotonic()
                self._check()
                last_check = time.monotonic() - start
            progress.seconds = time.monotonic() - began
            on_step(is_checked)
            if is_last:
                break
        _assign(self._adapter.weights, self._best)

    def _batches(self, skipped: int) -> Iterator[list[TrainingSequence]]:
        epoch, skipped = divmod(skipped, self.steps_of_an_epoch)
        while True:
            shuffler, sequences, batches = random.Random(epoch), list(self._trained), []
            shuffler.shuffle(sequences)
            for start in range(0, len(sequences), _SORTED_TOGETHER):
                some = sequences[start : start + _SORTED_TOGETHER]
                some.sort(key=lambda sequence: len(sequence.tokens))
                batches += [some[at : at + _BATCH] for at in range(0, len(some), _BATCH)]
            shuffler.shuffle(batches)
            yield from batches[skipped:]
            epoch, skipped = epoch + 1, 0

    def _step(self, batch: list[TrainingSequence]) -> None:
        weights, steps = self._adapter.weights, self.progress.steps + 1
        self._optimizer.zero_grad()
        count = self._adapter.count_choices(batch)
        with torch.enable_grad():
            for logprobs in self._adapter.logprobs(batch):
                (-logprobs.sum() / count).backward()
        if not torch.nn.utils.clip_grad_norm_(weights, 1.0).isfinite():
            raise ConfigError("The model's gradients are NaN. Check its weights, or tune another.")
        self._optimizer.param_groups[0]["lr"] = self._rate * min(steps / _WARM_UP_STEPS, 1)
        self._optimizer.step()
        # At first the average follows closely, as the earliest weights are of no use.
        decay = min(_DECAY_OF_AVERAGE, steps / (steps + 5))
        for average, weight in zip(self._average, weights, strict=True):
            average.lerp_(weight.detach(), 1 - decay)
        self.progress.steps = steps

    def _check(self) -> None:
        # The loss would not do: a few sure mistakes raise it while the answers still get better.
        with torch.no_grad(), self._with_weights(self._average):
            chances = torch.cat([*self._adapter.logprobs(self._held_out)]).exp()
        doubt, progress = float((1 - chances).sum()) / len(self._held_out), self.progress
        has_gained = doubt < progress.doubt * (1 - _LEAST_GAIN)
        progress.checks_without_gain = 0 if has_gained else progress.checks_without_gain + 1
        if doubt < progress.doubt:
            progress.doubt = doubt
            _assign(self._best, self._average)

    @contextlib.contextmanager
    def _with_weights(self, weights: list[torch.Tensor]) -> Iterator[None]:
        own = _copy_of(self._adapter.weights)
        try:
            _assign(self._adapter.weights, weights)
            yield
        finally:
            _assign(self._adapter.weights, own)


def _copy_of(weights: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return [each.detach().clone() for each in weights]


def _assign(targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.detach().copy_(source)
