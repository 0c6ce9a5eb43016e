"""Run requests with a fixed number in flight, and time their tokens."""

import collections
import time
from typing import Any

import numpy as np

from tokenrail.engine.engine import Engine
from tokenrail.engine.outputs import output_of
from tokenrail.engine.request import Request
from tokenrail.engine.sequence import Sequence


class _Timer:
    def __init__(self) -> None:
        self.started = time.perf_counter()
        # When each output token arrived. Those of one step arrive together.
        self.arrivals: list[float] = []

    def __call__(self, sequence: Sequence) -> None:
        self.arrivals += [time.perf_counter()] * (sequence.length - len(self.arrivals))


def _percentiles(seconds: list[float]) -> dict[str, float]:
    milliseconds = 1000 * np.array(seconds or [0.0])
    ranks = {f"p{rank}": float(np.percentile(milliseconds, rank)) for rank in (50, 90, 95, 99)}
    return {"mean": float(milliseconds.mean()), **ranks}


def measure(engine: Engine, requests: list[Request], concurrency: int) -> dict[str, Any]:
    engine.reset_prefix_cache()
    upcoming = collections.deque(requests)
    active: dict[Sequence, _Timer] = {}
    timers, tokens, valid = [], 0, 0
    started = time.perf_counter()
    while upcoming or active:
        while upcoming and len(active) < concurrency:
            sequence = Sequence(upcoming.popleft())
            sequence.listener = active[sequence] = _Timer()
            engine.add([sequence])
        for sequence in engine.step_and_collect(active):
            timers.append(active.pop(sequence))
            tokens += sequence.length
            valid += bool(output_of(sequence).valid)
    seconds = time.perf_counter() - started
    timed = [timer for timer in timers if timer.arrivals]
    return {
        "num_requests": len(requests),
        "concurrency": concurrency,
        "seconds": seconds,
        "input_tokens": sum(len(request.prompt) for request in requests),
        "output_tokens": tokens,
        "constrained_requests": sum(request.rails is not None for request in requests),
        "valid_outputs": valid,
        "requests_per_second": len(requests) / seconds,
        "output_tokens_per_second": tokens / seconds,
        "valid_outputs_per_second": valid / seconds,
        "time_to_first_token_ms": _percentiles(
            [timer.arrivals[0] - timer.started for timer in timed]
        ),
        "inter_token_latency_ms": _percentiles(
            [gap for timer in timed for gap in np.diff(timer.arrivals)]
        ),
        "request_latency_ms": _percentiles([timer.arrivals[-1] - timer.started for timer in timed]),
    }
