"""Run requests with a fixed number in flight, and time their tokens."""

import queue
import time
from typing import Any

import numpy as np

from tokenrail.engine.engine import Engine
from tokenrail.engine.request import Request
from tokenrail.types.results import Output, Piece
from tokenrail.waiting import next_from


class _Timer:
    """One request's listener."""

    def __init__(self, ended: queue.SimpleQueue[Output]) -> None:
        self._ended, self.started = ended, time.perf_counter()
        # When each output token arrived. Those of one step arrive together.
        self.arrivals: list[float] = []

    def __call__(self, piece: Piece) -> None:
        self.arrivals += [time.perf_counter()] * len(piece.token_ids)
        if piece.output:
            self._ended.put(piece.output)


def _percentiles(seconds: list[float]) -> dict[str, float]:
    milliseconds = 1000 * np.array(seconds or [0.0])
    ranks = {f"p{rank}": float(np.percentile(milliseconds, rank)) for rank in (50, 90, 95, 99)}
    return {"mean": float(milliseconds.mean()), **ranks}


def measure(engine: Engine, requests: list[Request], concurrency: int) -> dict[str, Any]:
    engine.reset_prefix_cache()
    ended: queue.SimpleQueue[Output] = queue.SimpleQueue()
    timers: list[_Timer] = []
    outputs = []
    started = time.perf_counter()
    for request in requests:
        if len(timers) >= concurrency:
            outputs.append(next_from(ended))
        timers.append(_Timer(ended))
        engine.submit([request], timers[-1], is_streamed=True)
    outputs += [next_from(ended) for _ in range(len(requests) - len(outputs))]
    seconds = time.perf_counter() - started
    tokens = sum(len(output.token_ids) for output in outputs)
    valid = sum(bool(output.valid) for output in outputs)
    timed = [timer for timer in timers if timer.arrivals]
    return {
        "num_requests": len(requests),
        "concurrency": concurrency,
        "seconds": seconds,
        "input_tokens": sum(len(request.prompt) for request in requests),
        "output_tokens": tokens,
        "constrained_requests": sum(request.compiled is not None for request in requests),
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
