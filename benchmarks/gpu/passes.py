"""The time of one forward pass by its tokens, and of the sampler by its rows."""

import functools
import statistics
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from benchmarks.gpu.timing import device_seconds
from tokenrail.kernels.cuda import sampler
from tokenrail.kernels.options import parse_options

MOST_SEQUENCES = 512
_CONTEXT, _JUMP = 128, 4
_SEQUENCES = (1, 2, 4, 8, 16, 32, 64, 128, 192, 256, 384, MOST_SEQUENCES)
_PREFILL_TOKENS = (16, 32, 64, 128, 256, 384, 512, 768, 1024, 1536, 2048, 4096, 8192)
_SAMPLER_ROWS = (1, 8, 32, 64, 128, 256, 512, 1024)
# About 25 ms, in which the host launches a whole pass.
_HEAD_START_CYCLES = 50_000_000
_ABOUT = {
    "decode": f"Each sequence has {_CONTEXT} cached tokens, 1 new one, and 1 row of logits.",
    "jumps": f"The same with {_JUMP} new tokens, as where some are forced.",
    "prefill": f"Prompts of up to {_CONTEXT} tokens, each with 1 row of logits.",
    "device_ms": "By the pass's tokens, or the sampler's rows, with no wait for the host.",
    "host_ms": "The runner's `run`, which plans the pass and launches it.",
}
HEADER = ["Tokens", "Decode (ms)", f"{_JUMP} tokens a sequence (ms)", "Prefill (ms)"]


def _pass_ms(runner: Any, slots: list[Any], new: int) -> tuple[float, float]:
    """Time a pass that adds `new` tokens to each slot, on the device and on the host."""
    random, start, times = np.random.default_rng(0), len(slots[0].tokens), []
    begin, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    for _ in range(5):
        for slot in slots:
            runner.queue(slot, random.integers(100_000, size=new).tolist(), [start + new - 1])
        torch.cuda._sleep(_HEAD_START_CYCLES)
        begin.record()
        began = time.perf_counter()
        runner.run()
        host_ms = (time.perf_counter() - began) * 1000
        end.record()
        end.synchronize()
        times.append((begin.elapsed_time(end), host_ms))
        for slot in slots:
            runner.rewind(slot, start)
    # The first pass compiles, and the second captures a graph.
    on_device, on_host = (
        round(statistics.median(each), 3) for each in zip(*times[2:], strict=True)
    )
    return on_device, on_host


def _pass_times(runner: Any) -> dict[str, dict[str, dict[int, float]]]:
    slots, random = [runner.open([0]) for _ in range(MOST_SEQUENCES)], np.random.default_rng(0)
    found = {"prefill": {}}
    for tokens in _PREFILL_TOKENS:
        new = min(tokens, _CONTEXT)
        found["prefill"][tokens] = _pass_ms(runner, slots[: tokens // new], new)
    for first in range(0, len(slots), 32):
        for slot in slots[first : first + 32]:
            runner.queue(slot, random.integers(100_000, size=_CONTEXT).tolist(), [_CONTEXT - 1])
        runner.run()
    for name, new in (("decode", 1), ("jumps", _JUMP)):
        found[name] = {count * new: _pass_ms(runner, slots[:count], new) for count in _SEQUENCES}
    runner.reset()
    return {
        name: {
            side: {tokens: pair[index] for tokens, pair in pairs.items()}
            for index, side in enumerate(("device_ms", "host_ms"))
        }
        for name, pairs in found.items()
    }


def _sampler_ms(rows: int, vocab_size: int, temperature: float, has_masses: bool) -> float:
    logits = 3 * torch.randn(rows, vocab_size, device="cuda", dtype=torch.bfloat16)
    bitmask = torch.randint(-(2**31), 2**31, (rows, vocab_size // 32), device="cuda").int()
    options = parse_options(logits, [temperature, 0, 1.0, 0.0, 0, 0])
    draw = sampler.sample_with_masses if has_masses else sampler.sample
    return round(device_seconds(functools.partial(draw, logits, bitmask, options)) * 1000, 4)


def measure(llm: Any, vocab_size: int) -> dict[str, Any]:
    draws = {"greedy": (0.0, False), "greedy with masses": (0.0, True), "temperature": (0.8, False)}
    samplers = {
        name: {"device_ms": {rows: _sampler_ms(rows, vocab_size, *draw) for rows in _SAMPLER_ROWS}}
        for name, draw in draws.items()
    }
    return {
        "device": torch.cuda.get_device_name(),
        "torch": torch.__version__,
        "about": _ABOUT,
        "passes": _pass_times(llm._engine.runner),
        "sampler": samplers,
    }


def rows(times: dict[str, Any]) -> Iterator[list[object]]:
    columns = [times["passes"][name]["device_ms"] for name in ("decode", "jumps", "prefill")]
    for tokens in sorted(set().union(*columns)):
        yield [tokens, *(f"{each[tokens]:.2f}" if tokens in each else "" for each in columns)]
