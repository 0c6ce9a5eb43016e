"""Replay a function of one int32 array as CUDA graphs, one for each shape of pass."""

import logging
import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tokenrail.errors import describe
from tokenrail.kernels.transfer import staged

logger = logging.getLogger("tokenrail")

_FIRST_ROOM = 1 << 20
# torch hands out this many streams of each priority, and then the same ones again. Its own
# captures, and most programs, use priority 0.
_STREAMS_PER_PRIORITY = 32
_PRIORITIES = (-1, -2, -3)
# The stream of each live graph. `_capturing` guards it.
_capture_streams: "weakref.WeakKeyDictionary[torch.cuda.CUDAGraph, torch.cuda.Stream]" = (
    weakref.WeakKeyDictionary()
)
_capturing = threading.Lock()
Function = Callable[[torch.Tensor], torch.Tensor]


def _unused_stream(device: torch.device) -> torch.cuda.Stream:
    """Find a stream on which no live graph was captured.

    Graphs that were captured on one stream share a cuBLAS workspace, and torch frees it when any
    of them dies (pytorch/pytorch#193402). So only graphs that die together may share a stream.
    """
    taken = set(_capture_streams.values())
    for priority in _PRIORITIES:
        for _ in range(_STREAMS_PER_PRIORITY):
            if (stream := torch.cuda.Stream(device, priority)) not in taken:
                return stream
    raise RuntimeError("other models' graphs have taken all of torch's streams")


class Graphs:
    """All graphs read one input buffer and write one output buffer, of `most_rows` rows."""

    def __init__(self, device: torch.device, most_rows: int) -> None:
        self._device, self._most_rows = device, most_rows
        self._input = torch.empty(_FIRST_ROOM, dtype=torch.int32, device=device)
        self._output = self._input[:0]
        self.is_on, self.replays = False, 0
        self.clear()

    def clear(self) -> None:
        """A graph holds addresses, so it must go when any tensor that it uses moves."""
        self.captured: dict[Hashable, Callable[[], object]] = {}
        self._seen: set[Hashable] = set()
        self._pool: Any = None
        self.stream: torch.cuda.Stream | None = None

    def give_up(self, reason: str) -> None:
        logger.warning("This model's steps cannot be CUDA graphs, so they are slower: %s", reason)
        self.is_on = False
        self.clear()

    def run(self, shape: Hashable, array: np.ndarray, function: Function) -> torch.Tensor:
        """`function` must launch the same work for every array of that `shape`.

        A shape's first pass runs as it is, which also compiles and sets up all that it needs.
        """
        if len(array) > len(self._input):
            self._input = self._input.new_empty(2 * len(array))
            self.clear()
        self._input[: len(array)].copy_(staged(array, self._device), non_blocking=True)
        if shape not in self._seen:
            return self._first_run(shape, function)
        if shape not in self.captured:
            try:
                self.captured[shape] = self._capture(lambda: self._write(function))
            except RuntimeError as error:
                self.give_up(describe(error))
                return function(self._input)
        self.captured[shape]()
        self.replays += 1
        return self._output

    def _write(self, function: Function) -> None:
        output = function(self._input)
        self._output[: len(output)].copy_(output)

    def _first_run(self, shape: Hashable, function: Function) -> torch.Tensor:
        self._seen.add(shape)
        if len(self._output):
            return function(self._input)
        with _HostWatch() as watch:
            output = function(self._input)
        if watch.operation:
            self.give_up(f"its {watch.operation} needs the host in the middle of a pass")
        else:
            self._output = output.new_empty(self._most_rows, output.shape[1])
        return output

    def _capture(self, work: Callable[[], None]) -> Callable[[], object]:
        if self._device.type != "cuda":
            # Triton's interpreter and the meta device have no graphs, but take the same steps.
            return work
        graph = torch.cuda.CUDAGraph()
        self._pool = self._pool or torch.cuda.graph_pool_handle()
        # `torch.cuda.graph` would also wait for the device, and empty the allocator's cache.
        with _capturing:
            self.stream = _capture_streams[graph] = self.stream or _unused_stream(self._device)
            with torch.cuda.stream(self.stream):
                graph.capture_begin(self._pool, capture_error_mode="thread_local")
                try:
                    work()
                finally:
                    graph.capture_end()
        return graph.replay


class _HostWatch(TorchDispatchMode):
    """Finds an operation that no graph can hold. Trying to capture one can break torch's state."""

    operation: str | None = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if not self.operation and _needs_the_host(func, tree_leaves([args, kwargs]), result):
            self.operation = func.__name__
        return result


def _needs_the_host(func: Any, arguments: list[Any], result: Any) -> bool:
    tensors = [each for each in (*arguments, result) if isinstance(each, torch.Tensor)]
    if not any(tensor.is_cuda for tensor in tensors):
        return False
    name = func.overloadpacket.__name__
    if name == "_grouped_mm":
        # Elsewhere it is a loop on the host.
        has_kernel = torch.cuda.get_device_capability(tensors[0].device)[0] in (9, 10)
        return not (has_kernel and tensors[0].dtype is torch.bfloat16)
    # A number on the host can be an argument of a kernel, but not the source of a copy.
    if any(each.is_cpu and (each.ndim or name in ("to", "_to_copy", "copy_")) for each in tensors):
        return True
    if name in ("index", "index_put", "index_put_"):
        return any(tensor.dtype is torch.bool for tensor in tensors[1:])
    waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    return name in ("item", "is_nonzero") or (name != "one_hot" and bool(waits & set(func.tags)))
