"""A runner and a sampler that compute nothing, and take as long as an H100 does.

They do the host's part of a pass as the real GPU runner does, and replay given answers. They work
with released versions of tokenrail too.
"""

import contextlib
import ctypes
import importlib
import importlib.util
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import numba
import numpy as np
import torch

from tokenrail.runner.paged import PagedRunner
from tokenrail.sampling import draws

# The runners had no folders in 8840e1c.
_IS_OLD = importlib.util.find_spec("tokenrail.runner.gpu") is not None
_gpu = importlib.import_module(f"tokenrail.runner{'' if _IS_OLD else '.packed'}.gpu")
_clock = ctypes.CDLL(None).clock_gettime
_clock.argtypes, _clock.restype = (ctypes.c_int, ctypes.c_void_p), ctypes.c_int
_MONOTONIC = time.CLOCK_MONOTONIC


@numba.njit(nogil=True)
def _spin_until(deadline: float) -> None:
    now = np.zeros(2, np.int64)
    while now[0] + now[1] * 1e-9 < deadline:
        _clock(_MONOTONIC, now.ctypes.data)


class Device:
    """A queue of work that runs by itself, as a CUDA stream does."""

    def __init__(self, pass_seconds: Callable[[int, int], float]) -> None:
        self._pass_seconds = pass_seconds
        self._free_at = self.busy_seconds = 0.0
        # The processor time that the simulation itself has taken.
        self.overhead_seconds = 0.0

    def launch(self, tokens: int, rows: int) -> None:
        seconds = self._pass_seconds(tokens, rows)
        self._free_at = max(self._free_at, time.monotonic()) + seconds
        self.busy_seconds += seconds

    def wait(self) -> None:
        """Wait for all that was launched. As CUDA does, it spins without the interpreter's lock."""
        began = time.thread_time()
        _spin_until(self._free_at)
        self.overhead_seconds += time.thread_time() - began


class Script:
    """Knows which token a model would write next, given each prompt's answer."""

    def __init__(self, tokenizer: Any, answers: dict[tuple[int, ...], str]) -> None:
        self._sizes = [len(data or b"") for data in tokenizer.token_bytes]
        self._lengths = sorted({len(prompt) for prompt in answers})
        stop, by_text = tokenizer.stop_ids[0], {}
        for text in set(answers.values()):
            data = text.encode()
            rests = (data[start:].decode(errors="ignore") for start in range(len(data) + 1))
            by_text[text] = [[*tokenizer.encode(rest), stop][0] for rest in rests]
        # For each prompt: the next token, by the number of bytes that are written.
        self._next = {prompt: by_text[text] for prompt, text in answers.items()}

    def next_token(self, slot: Any, last: int) -> int:
        if not hasattr(slot, "script"):
            prompts = (tuple(slot.tokens[:length]) for length in self._lengths)
            prompt = next(each for each in prompts if each in self._next)
            slot.script = len(prompt), self._next[prompt]
        start, tokens = slot.script
        return tokens[sum(map(self._sizes.__getitem__, slot.tokens[start : last + 1]))]


class SimulatedRunner(PagedRunner):
    """Every logit of a row is the id of the token that is to be drawn."""

    step_tokens = 4096

    def __init__(self, device: Device, script: Script, width: int) -> None:
        super().__init__(torch.device("cpu"))
        self._queue, self._script, self._width = device, script, width

    def _forward(self, queued: list[Any]) -> torch.Tensor:
        if _IS_OLD:
            spans, inputs = _gpu.spans_of(queued), _gpu.inputs_of(queued)
            tokens, rows = len(inputs[0]), len(inputs[3])
            _gpu._as_array(inputs, spans, tokens, rows)
        else:
            spans, *inputs = _gpu.PassArrays.of(queued)
            tokens, rows = len(inputs[0]), len(inputs[3])
            _gpu._as_array(inputs, tokens, rows, _gpu.tiles.plan(spans, for_graph=True)[1])
        self._queue.launch(tokens, rows)
        began = time.thread_time()
        drawn = [self._script.next_token(slot, at) for slot, _, wanted in queued for at in wanted]
        self._queue.overhead_seconds += time.thread_time() - began
        return torch.from_numpy(np.array(drawn, np.float32))[:, None].expand(rows, self._width)


class SimulatedSampler:
    """Its time on the device counts as part of the pass."""

    def sample(self, logits: torch.Tensor, *_: Any) -> torch.Tensor:
        return logits[:, 0].long()

    def sample_with_masses(self, logits: torch.Tensor, *_: Any) -> tuple[Any, Any]:
        return self.sample(logits), logits[:, :2]


@contextlib.contextmanager
def simulated(llm: Any, script: Script, device: Device) -> Iterator[None]:
    """Put a simulated device in the place of an `LLM`'s runner and sampler."""
    download, sampler = draws.download, SimulatedSampler()

    def download_when_done(tensors: dict[str, torch.Tensor]) -> dict[str, list]:
        device.wait()
        return download(tensors)

    runner = SimulatedRunner(device, script, len(llm.tokenizer))
    with (
        mock.patch.object(llm._engine, "runner", runner),
        mock.patch.object(llm._engine, "overlaps", True, create=True),
        mock.patch.object(draws, "kernels_for", lambda *_: sampler),
        mock.patch.object(draws, "download", download_when_done),
    ):
        yield
