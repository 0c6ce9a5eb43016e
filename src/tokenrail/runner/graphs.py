"""Replay a function of fixed shapes as CUDA graphs, one for each shape."""

import logging
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

logger = logging.getLogger("tokenrail")

_MOST_GRAPHS = 48
# Each graph keeps its logits, so a pass of more tokens than this runs as it is.
_MOST_TOKENS = 256


class _Captured(NamedTuple):
    graph: Any
    inputs: list[torch.Tensor]
    output: torch.Tensor


class Graphs:
    def __init__(self, function: Callable[..., torch.Tensor], device: torch.device) -> None:
        self._function, self._device = function, device
        self._can_capture = device.type == "cuda"
        self.clear()

    def clear(self) -> None:
        self.captured: dict[tuple, _Captured] = {}
        self._pool: Any = None

    def run(self, *arrays: np.ndarray) -> torch.Tensor:
        shapes = tuple(array.shape for array in arrays)
        if known := self.captured.get(shapes):
            for tensor, array in zip(known.inputs, arrays, strict=True):
                tensor.copy_(torch.from_numpy(array))
            known.graph.replay()
            return known.output
        inputs = [torch.from_numpy(array).to(self._device) for array in arrays]
        # This also warms up whatever must not be set up during a capture.
        output = self._function(*inputs)
        if self._can_capture and len(self.captured) < _MOST_GRAPHS and len(output) <= _MOST_TOKENS:
            self._capture(shapes, inputs)
        return output

    def _capture(self, shapes: tuple, inputs: list[torch.Tensor]) -> None:
        graph = torch.cuda.CUDAGraph()
        try:
            with (
                torch.cuda.device(self._device),
                torch.cuda.graph(graph, pool=self._pool, capture_error_mode="thread_local"),
            ):
                output = self._function(*inputs)
        except RuntimeError as error:
            self._can_capture = False
            logger.warning("This model cannot run as a CUDA graph, so steps are slower: %s", error)
            return
        self._pool = self._pool or graph.pool()
        self.captured[shapes] = _Captured(graph, inputs, output)
