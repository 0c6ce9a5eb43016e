"""One sampling step: the fused kernel beside xgrammar's mask and the quickest stock sampling."""

import argparse
import functools
import statistics
import time
from collections.abc import Callable, Iterator

import numpy as np
import torch
import xgrammar

from benchmarks.report import print_machine, print_table
from tokenrail import kernels

VOCABULARY = 128_256
TEMPERATURE = 0.8
TOP_P = 0.9
TOP_K = 50
HEADER = ["Sampling", "Allowed"]
for _batch in (1, 32):
    HEADER += [f"Peer, batch {_batch} (µs)", "tokenrail (µs)", "Speed-up"]
Sampler = Callable[[torch.Tensor], torch.Tensor]


def by_multinomial(probabilities: torch.Tensor) -> torch.Tensor:
    return torch.multinomial(probabilities, 1)


def by_exponential_race(probabilities: torch.Tensor) -> torch.Tensor:
    noise = torch.empty_like(probabilities).exponential_()
    return (probabilities / noise).argmax(-1, keepdim=True)


def by_inverse_cdf(probabilities: torch.Tensor) -> torch.Tensor:
    running = probabilities.cumsum(-1)
    return torch.searchsorted(running, torch.rand_like(running[:, -1:]) * running[:, -1:])


def plain(draw: Sampler, logits: torch.Tensor) -> torch.Tensor:
    return draw(logits.div_(TEMPERATURE).softmax(-1, dtype=torch.float32))


def top_k(draw: Sampler, logits: torch.Tensor) -> torch.Tensor:
    values, tokens = logits.topk(TOP_K, sorted=False)
    return tokens.gather(1, plain(draw, values))


def top_p(draw: Sampler, logits: torch.Tensor) -> torch.Tensor:
    ranked, tokens = logits.div_(TEMPERATURE).softmax(-1, dtype=torch.float32).sort(descending=True)
    return tokens.gather(1, draw(ranked.masked_fill_(ranked.cumsum(-1) - ranked >= TOP_P, 0)))


def stock(method: Callable[[Sampler, torch.Tensor], torch.Tensor]) -> list[Sampler]:
    draws = (by_multinomial, by_exponential_race, by_inverse_cdf)
    return [functools.partial(method, draw) for draw in draws]


METHODS: dict[str, tuple[dict[str, float], list[Sampler]]] = {
    "temperature": ({"temperature": TEMPERATURE}, stock(plain)),
    "top-p": ({"temperature": TEMPERATURE, "top_p": TOP_P}, stock(top_p)),
    "top-k": ({"temperature": TEMPERATURE, "top_k": TOP_K}, stock(top_k)),
    "greedy": ({"temperature": 0}, [lambda logits: logits.max(-1).indices]),
}


def median_seconds(step: Callable[[torch.Tensor, int], object], logits: torch.Tensor) -> float:
    """Each call gets freshly written logits, as after a forward pass."""
    synchronize = torch.cuda.synchronize if logits.is_cuda else lambda: None
    work = logits.clone()
    step(work, 0)
    times: list[float] = []
    while len(times) < 5 or (sum(times) < 0.3 and len(times) < 500):
        work.copy_(logits)
        synchronize()
        start = time.perf_counter()
        step(work, len(times))
        synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def compare(logits: torch.Tensor, bitmask: torch.Tensor, method: str) -> tuple[float, float]:
    options, samplers = METHODS[method]
    seeds = torch.arange(len(logits), device=logits.device)

    def fused(work: torch.Tensor, position: int) -> torch.Tensor:
        return kernels.sample(work, bitmask, seeds=seeds, positions=position, **options)

    def peer(sampler: Sampler, work: torch.Tensor, position: int) -> torch.Tensor:
        xgrammar.apply_token_bitmask_inplace(work, bitmask)
        return sampler(work)

    theirs = min(median_seconds(functools.partial(peer, sampler), logits) for sampler in samplers)
    return theirs, median_seconds(fused, logits)


def rows(device: str, dtype: torch.dtype) -> Iterator[list[object]]:
    random = np.random.default_rng(0)
    for method in METHODS:
        for share in (0.96, 0.002):
            row: list[object] = [method, f"{share:.1%}"]
            for batch in (1, 32):
                logits = torch.from_numpy(random.normal(0, 3, (batch, VOCABULARY))).to(
                    device, dtype
                )
                allowed = random.random((batch, VOCABULARY)) < share
                words = np.packbits(allowed, axis=1, bitorder="little").view(np.int32)
                theirs, ours = compare(logits, torch.from_numpy(words).to(device), method)
                row += [f"{theirs * 1e6:,.0f}", f"{ours * 1e6:,.0f}", f"**{theirs / ours:.1f}x**"]
            yield row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--dtype", default="float32", choices=["float32", "float16", "bfloat16"])
    arguments = parser.parse_args()
    print_machine("xgrammar", "numba")
    dtype = getattr(torch, arguments.dtype)
    print_table(HEADER, rows(arguments.device, dtype))


if __name__ == "__main__":
    main()
