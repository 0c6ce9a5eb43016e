"""One layer's attention: the paged kernel beside torch's fastest, which gets contiguous keys."""

import collections
import contextlib
import sys
import warnings
from collections.abc import Iterator

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.gpu.timing import device_seconds
from tokenrail.kernels.attention import Scoring, Span, Spans
from tokenrail.kernels.cuda import tiles
from tokenrail.kernels.cuda.attention import PagedAttention
from tokenrail.runner.packed.gpu import SIZES

HEADER = ["Sequences", "torch (µs)", "tokenrail (µs)", "Speed-up", "Cache read (TB/s)"]
# Each sequence's length and new tokens.
Lengths = list[tuple[int, int]]
CASES: dict[str, Lengths] = {
    "1 of 1,000 tokens": [(1000, 1)],
    "1 of 20,000": [(20_000, 1)],
    "32 of 200": [(200, 1)] * 32,
    "32 of 2,000": [(2000, 1)] * 32,
    "31 of 300 and 1 of 20,000": [(300, 1)] * 31 + [(20_000, 1)],
    "32 prompts of 128": [(128, 128)] * 32,
    "1 prompt of 4,096": [(4096, 4096)],
}
SHARED_HEADER = ["Sequences", "Read by each (µs)", "Read once (µs)", "Speed-up"]
# With the length of the prefix.
SHARED_CASES: dict[str, tuple[Lengths, int]] = {
    "16 that share 3,000 tokens": ([(3040, 1)] * 16, 3000),
    "The same, with 20 new tokens each": ([(3020, 20)] * 16, 3000),
    "256 that share 500 and have 100 more": ([(600, 1)] * 256, 500),
    "64 that share 20,000": ([(20_040, 1)] * 64, 20_000),
}
_HEADS, _KEY_HEADS, _SIZE = 32, 8, 128


def _random(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def paged_seconds(lengths: Lengths, shared: int = 0, **options: int) -> float:
    """Time sequences whose cells lie in random order. Their first `shared` cells are the same."""
    ends, tokens = np.cumsum([length for length, _ in lengths]), sum(new for _, new in lengths)
    tables = np.split(np.random.default_rng(0).permutation(ends[-1]).astype(np.int32), ends[:-1])
    for table in tables:
        table[:shared] = tables[0][:shared]
    spans = [Span(cells, new) for cells, (_, new) in zip(tables, lengths, strict=True)]
    # As in the loop, where a pass that is small enough replays a graph.
    layout, plan = tiles.plan(Spans.of(spans), for_graph=tokens <= SIZES[-1], **options)
    attention = PagedAttention(layout, torch.from_numpy(plan).cuda())
    query, (keys, values) = _random(tokens, _HEADS, _SIZE), _random(2, ends[-1], _KEY_HEADS, _SIZE)
    return device_seconds(lambda: attention.attend(query, keys, values, Scoring(_SIZE**-0.5)))


def stock_seconds(lengths: Lengths) -> float:
    """One call for each length, so with no padding and no mask."""
    calls = [
        (_random(count, _HEADS, new, _SIZE), *_random(2, count, _KEY_HEADS, length, _SIZE))
        for (length, new), count in collections.Counter(lengths).items()
    ]

    def attend() -> None:
        for query, keys, values in calls:
            torch.nn.functional.scaled_dot_product_attention(
                query, keys, values, is_causal=query.shape[2] > 1, enable_gqa=True
            )

    times = []
    for backend in (SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION):
        # Not every GPU has both.
        with contextlib.suppress(RuntimeError), warnings.catch_warnings(), sdpa_kernel(backend):
            times.append(device_seconds(attend))
    return min(times, default=None) or device_seconds(attend)


def rows() -> Iterator[list[str]]:
    for name, lengths in CASES.items():
        theirs, ours = stock_seconds(lengths), paged_seconds(lengths)
        read = sum(length for length, _ in lengths) * 2 * _KEY_HEADS * _SIZE * 2
        rate = f"{read / ours / 1e12:.2f}" if lengths[0][1] == 1 else ""
        yield [name, f"{theirs * 1e6:,.0f}", f"{ours * 1e6:,.0f}", f"{theirs / ours:.2f}x", rate]


def shared_rows() -> Iterator[list[str]]:
    for name, (lengths, shared) in SHARED_CASES.items():
        apart = paged_seconds(lengths, shared, least_saving=sys.maxsize)
        once = paged_seconds(lengths, shared)
        yield [name, f"{apart * 1e6:,.0f}", f"{once * 1e6:,.0f}", f"{apart / once:.1f}x"]
