"""How long a GPU takes."""

import time
from collections.abc import Callable

import torch
import triton.testing


def device_seconds(work: Callable[[], object]) -> float:
    """The median of a CUDA graph's replays, with the L2 cache emptied before each."""
    work()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        work()
    return triton.testing.do_bench(graph.replay, warmup=5, rep=40, return_mode="median") / 1000


def wall_seconds(work: Callable[[], object], rounds: int = 2) -> float:
    """The best of a few runs, the first of which also warms up."""
    times = []
    for _ in range(rounds):
        torch.cuda.synchronize()
        start = time.perf_counter()
        work()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return min(times)


def bytes_per_second() -> float:
    """Of a large copy, counting what it reads and what it writes."""
    source, target = torch.randn(2, 1 << 28, device="cuda")
    return 2 * source.nbytes / device_seconds(lambda: target.copy_(source))
