"""The stock layers on any device, with all sequences' tokens packed into one row."""

from collections.abc import Iterable

import numpy as np
import torch

from tokenrail.kernels.attention import AttentionShape, PlainAttention, Span, Spans
from tokenrail.kernels.transfer import upload
from tokenrail.runner.base import Work
from tokenrail.runner.images import ImageRows, take_images
from tokenrail.runner.packed.forward_pass import CellCache, Pass
from tokenrail.runner.packed.model import PackedModel
from tokenrail.runner.paged import PagedRunner, PassArrays


class PackedRunner(PagedRunner):
    """Runs a `PackedModel` over the paged KV cache, with attention in stock operations.

    Its first passes must be a trial (see `trial.py`), which shows what a cache cell holds.
    """

    def __init__(self, model: PackedModel) -> None:
        super().__init__(model.device)
        self.step_tokens = 512 if self.device.type == "cpu" else 4096
        self._model, self._cache = model, CellCache()
        self._is_on_trial = True
        self.attention_shapes: set[AttentionShape] = set()

    def end_trial(self) -> None:
        self._is_on_trial = False
        self.reset()
        self.share_memory(max(self._cache.cell_bytes, 1))

    def _forward(self, queued: list[Work]) -> torch.Tensor:
        if self._cache.cells < self.cells:
            self._cache.grow(self.cells)
        spans, *inputs = PassArrays.of(queued)
        inputs[1], images = take_images(queued, *inputs[:2])
        return self._plain_forward(spans, inputs, images)

    def _plain_forward(
        self, spans: Spans, inputs: list[np.ndarray], images: ImageRows | None
    ) -> torch.Tensor:
        joined = upload(np.concatenate(inputs), self.device)
        tokens, positions, cells, rows = joined.split([len(each) for each in inputs])
        attention = PlainAttention(spans, self.device, images.lookahead if images else None)
        return self._model(tokens, positions, rows, self._new_pass(attention, cells, spans), images)

    def _new_pass(self, attention: object, cells: torch.Tensor, spans: Iterable[Span]) -> Pass:
        this = Pass(self._cache, attention, cells, spans)
        this.is_trial, this.shapes = self._is_on_trial, self.attention_shapes
        return this
