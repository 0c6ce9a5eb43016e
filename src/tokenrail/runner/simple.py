"""Any causal model of transformers, one sequence at a time, on the cache that it makes itself."""

import contextlib
import copy
import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from tokenrail.runner.base import Runner, Slot, Work


@dataclass
class _State:
    # The start of the prompt that other slots will have too.
    repeated: list[int]
    cache: Any = None
    length: int = 0


class SimpleRunner(Runner):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self._model, self.device = model, model.device
        inner = model.get_base_model() if hasattr(model, "get_base_model") else model
        parameters = inspect.signature(inner.forward).parameters
        names = ("cache", "cache_params", "past_key_values")
        self._cache_name = next((name for name in names if name in parameters), names[-1])
        self._can_trim_logits = "logits_to_keep" in parameters
        self._snapshot: _State | None = None

    def open(self, prompt: list[int], shared: int = 0) -> Slot:
        return Slot([], _State(prompt[:shared]))

    def forget_prefixes(self) -> None:
        self._snapshot = None

    def close(self, slot: Slot) -> None:
        super().close(slot)
        slot.state.cache = None

    @contextlib.contextmanager
    def _evaluating(self) -> Iterator[None]:
        training = [module for module in self._model.modules() if module.training]
        try:
            for module in training:
                module.training = False
            yield
        finally:
            for module in training:
                module.training = True

    def _forward(self, queued: list[Work]) -> torch.Tensor:
        with self._evaluating():
            return torch.cat([self._forward_one(*work) for work in queued]).to(self.device)

    def _forward_one(self, slot: Slot, start: int, wanted: list[int]) -> torch.Tensor:
        state = slot.state
        if state.length > start:
            self._crop(state, start)
        if not state.length and state.repeated:
            if self._snapshot is None or self._snapshot.repeated != state.repeated:
                snapshot = _State(state.repeated)
                self._extend(snapshot, state.repeated, 1)
                self._snapshot = snapshot
            state.cache, state.length = copy.deepcopy(self._snapshot.cache), self._snapshot.length
        logits = self._extend(
            state, slot.tokens, len(slot.tokens) - min(wanted, default=len(slot.tokens) - 1)
        )
        return logits[[position - len(slot.tokens) for position in wanted]]

    def _crop(self, state: _State, length: int) -> None:
        try:
            state.cache.crop(length - state.length)
            state.length = length if state.cache.get_seq_length() == length else 0
        except (AttributeError, RuntimeError, ValueError):
            # A sliding window or a recurrent state cannot go back, so it is built again.
            state.length = 0

    def _extend(self, state: _State, tokens: list[int], keep: int) -> torch.Tensor:
        options = {self._cache_name: state.cache if state.length else None}
        options |= {"logits_to_keep": keep} if self._can_trim_logits else {}
        input_ids = torch.tensor([tokens[state.length :]], device=self.device)
        output = self._model(input_ids=input_ids, use_cache=True, **options)
        found = (getattr(output, name, None) for name in (self._cache_name, "past_key_values"))
        state.cache = next((cache for cache in found if cache is not None), None)
        state.length = 0 if state.cache is None else len(tokens)
        return output.logits[0]
