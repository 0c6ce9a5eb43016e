"""The fused runner for a model with recurrent layers."""

import weakref

import numpy as np
import torch

from tokenrail.kernels.cpu.recurrent import SEGMENT
from tokenrail.runner.base import Work
from tokenrail.runner.fused.runner import FusedRunner
from tokenrail.runner.recurrent import STATES_IN_A_SLOT, RecurrentRunner, Segment, State
from tokenrail.weights.decoder import Attention, Decoder


class FusedHybridRunner(RecurrentRunner, FusedRunner):
    """A state's `layers` is one array of floats, for all the layers."""

    def __init__(self, decoder: Decoder, quantization: str | None = None) -> None:
        super().__init__(decoder, quantization)
        self._empty = np.zeros(self._weights.state_size, np.float32)
        # The arrays of states that are gone. A new one would have its pages mapped at each step.
        self._spare: list[torch.Tensor] = []
        self._running: list[Segment] = []
        self.slot_cells = (STATES_IN_A_SLOT + 1) * self._empty.nbytes // self._cell_bytes

    def _address_of(self, state: State) -> int:
        return state.layers.data_ptr() if state.length else self._empty.ctypes.data

    def _forward(self, queued: list[Work]) -> torch.Tensor:
        # Some of the states are held by nothing else, and must last through the pass.
        self._running = self._take_segments()
        # The kernels read by address, so no queued work may have been withdrawn.
        rows = sum(each.after.length - each.before.length for each in self._running)
        assert rows == sum(len(work.slot.tokens) - work.start for work in queued)
        try:
            return super()._forward(queued)
        finally:
            self._running = []

    def _segment_records(self) -> np.ndarray:
        records, spare = [], self._spare
        for before, after, row in self._running:
            after.layers = spare.pop() if spare else torch.from_numpy(self._empty).clone()
            weakref.finalize(after, spare.append, after.layers)
            count = after.length - before.length
            records.append((row, count, self._address_of(before), self._address_of(after)))
        # The next pass frees about as many as it takes.
        del spare[len(records) :]
        return np.array(records, SEGMENT)


def fused_runner(decoder: Decoder, quantization: str | None) -> FusedRunner:
    is_hybrid = any(not isinstance(layer.mixer, Attention) for layer in decoder.layers)
    return (FusedHybridRunner if is_hybrid else FusedRunner)(decoder, quantization)
