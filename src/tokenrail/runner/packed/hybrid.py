"""The packed runner for a model with recurrent layers."""

from collections.abc import Iterable

import torch

from tokenrail.kernels.attention import Span
from tokenrail.runner.packed.forward_pass import Pass
from tokenrail.runner.packed.model import PackedModel
from tokenrail.runner.packed.recurrent import rounds_of
from tokenrail.runner.packed.runner import PackedRunner
from tokenrail.runner.recurrent import STATES_IN_A_SLOT, RecurrentRunner
from tokenrail.runner.stock import caches as stock_caches


class HybridRunner(RecurrentRunner, PackedRunner):
    def end_trial(self) -> None:
        layers = self._cached[0].layers.values()
        states = (state[0] for row in layers for state in stock_caches.states_of(row.layer))
        # A pass also holds a slot's last state twice more: as it was, and joined to the others.
        slot_bytes = (STATES_IN_A_SLOT + 2) * sum(state.nbytes for state in states)
        super().end_trial()
        self.slot_cells = slot_bytes // max(self._cache.cell_bytes, 1)
        self.splits_prompts = all(mixer.continues for mixer in self._model.mixers.values())

    def _new_pass(self, attention: object, cells: torch.Tensor, spans: Iterable[Span]) -> Pass:
        this = super()._new_pass(attention, cells, spans)
        this.rounds = rounds_of(self._take_segments(), self.device)
        return this


def runner_of(packed: PackedModel) -> PackedRunner:
    """The runner for a packed model, with or without recurrent layers."""
    return HybridRunner(packed) if packed.mixers else PackedRunner(packed)
