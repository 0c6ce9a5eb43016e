"""The packed runner with Triton's attention, whose passes replay CUDA graphs where they can.

A pass's inputs travel as one array. What differs between two passes of one size is all in that
array, so sequences of any lengths, with any number of new tokens each, share a graph.
"""

import bisect
import functools
import weakref
from collections.abc import Iterable

import numpy as np
import torch

from tokenrail.kernels.attention import Span
from tokenrail.kernels.cuda import tiles
from tokenrail.kernels.cuda.attention import PagedAttention
from tokenrail.kernels.transfer import upload
from tokenrail.runner.base import Work
from tokenrail.runner.images import ImageRows, take_images
from tokenrail.runner.packed.graphs import Graphs
from tokenrail.runner.packed.hybrid import HybridRunner
from tokenrail.runner.packed.model import PackedModel
from tokenrail.runner.packed.runner import PackedRunner
from tokenrail.runner.paged import PassArrays

# The tokens of a graph. Small passes wait for the weights, so padding them is almost free. Past
# the largest, the device has so much to do that the host keeps ahead of it without a graph.
SIZES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, *range(128, 512, 64), *range(512, 1025, 128))
# The rows of logits. They are free up to about the first of these.
_ROWS = (128, 256, 512)
_FIRST_SHARED_CELLS = 16_384


class GpuRunner(PackedRunner):
    """Pads each pass up to one of `SIZES`, and replays that size's graph."""

    default_batch_size = 256
    lookup_batch_size = 2

    def __init__(self, model: PackedModel) -> None:
        super().__init__(model)
        self.graphs = Graphs(self.device, _ROWS[-1])

    def reserve(self, cells: int | None) -> None:
        """Allocate the cache for so many tokens, as far as its share of the memory goes.

        None is for a model whose owner needs memory too. Its cache starts small, and doubles.
        """
        self._cache.grow(max(min((cells or _FIRST_SHARED_CELLS) + 1, self.capacity), self.cells))
        self.graphs.clear()

    def _forward(self, queued: list[Work]) -> torch.Tensor:
        if self._cache.cells < self.cells:
            self._cache.grow(max(min(2 * self._cache.cells, self.capacity), self.cells))
            self.graphs.clear()
        spans, *inputs = PassArrays.of(queued)
        tokens, rows = len(inputs[0]), len(inputs[3])
        is_dense = inputs[1].max() < self._model.dense_up_to
        fits = is_dense and tokens <= SIZES[-1] and rows <= _ROWS[-1]
        inputs[1], images = take_images(queued, *inputs[:2])
        if images and images.lookahead:
            # Triton's kernel is causal.
            return self._plain_forward(spans, inputs, images)
        if images or not (self.graphs.is_on and fits):
            layout, plan = tiles.plan(spans, for_graph=False)
            array = upload(_as_array(inputs, tokens, rows, plan), self.device)
            return self._call(tokens, rows, layout, spans, array, images)
        size = SIZES[bisect.bisect_left(SIZES, tokens)]
        padded_rows = min(size, _ROWS[bisect.bisect_left(_ROWS, rows)])
        if padding := size - tokens:
            # The padding is one more sequence, which lives in cell 0. So it computes no NaN.
            spans = spans.plus(Span(np.zeros(padding, np.int32), padding))
        layout, plan = tiles.plan(spans, for_graph=True)
        shape = size, padded_rows, layout
        # A graph serves any spans, so it is given none. The runner is held weakly, as the graphs
        # of other devices than CUDA keep the call.
        call = functools.partial(GpuRunner._call, weakref.proxy(self), *shape, [])
        return self.graphs.run(shape, _as_array(inputs, size, padded_rows, plan), call)[:rows]

    def _call(
        self,
        size: int,
        rows: int,
        layout: tiles.Layout,
        spans: Iterable[Span],
        array: torch.Tensor,
        images: ImageRows | None = None,
    ) -> torch.Tensor:
        end = 3 * size + rows
        tokens, positions, cells, wanted = array[:end].long().split([size, size, size, rows])
        this = self._new_pass(PagedAttention(layout, array[end:]), cells, spans)
        return self._model(tokens, positions, wanted, this, images)


class HybridGpuRunner(GpuRunner, HybridRunner):
    """The same for a model with recurrent layers, which gets no graphs."""

    # To take a guess back is to read tokens again.
    lookup_batch_size = 0


def _as_array(inputs: list[np.ndarray], size: int, rows: int, plan: np.ndarray) -> np.ndarray:
    """Join a pass's inputs, padded to `size` tokens and `rows` logits, and its attention plan."""
    head = np.zeros(3 * size + rows, np.int32)
    for index, values in enumerate(inputs):
        head[index * size : index * size + len(values)] = values
    return np.concatenate([head, plan])
