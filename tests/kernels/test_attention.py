"""Both paged attentions against attention as a textbook writes it, in float64."""

import numpy as np
import pytest
import torch

from tests.support import IS_INTERPRETED, KERNEL_DEVICE, runs_kernels
from tokenrail.kernels.attention import PlainAttention, Scoring, Span
from tokenrail.kernels.cuda import tiles

# Heads, key heads, key size and value size, and how scores are made.
LAYERS = {
    "grouped": ((4, 2, 32, 32), {}),
    "ungrouped": ((2, 2, 16, 16), {}),
    "seven to a key": ((7, 1, 24, 24), {}),
    "window": ((2, 1, 32, 32), {"window": 20}),
    "long window": ((2, 1, 32, 32), {"window": 200}),
    "cap": ((2, 1, 32, 32), {"cap": 1.5}),
    "sinks": ((4, 2, 16, 16), {"sinks": torch.tensor([0.0, 3, -2, 6]), "window": 150}),
    "latent": ((4, 1, 80, 64), {}),
}
if not IS_INTERPRETED:
    LAYERS |= {
        "llama": ((32, 8, 128, 128), {}),
        "gemma": ((8, 4, 256, 256), {"cap": 50.0, "window": 100}),
        "glm": ((64, 1, 576, 512), {}),
    }
# The interpreter cannot multiply bfloat16 matrices.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 5e-3} | (
    {} if IS_INTERPRETED else {torch.bfloat16: 3e-2}
)
# Each sequence's length and new tokens: one step, a split row, drafts, a prompt and a later chunk.
RAGGED = [(1, 1), (300, 1), (140, 6), (9, 9), (70, 70), (100, 33)]


def textbook(query, keys, values, spans, scoring):
    sharing, rows = query.shape[1] // keys.shape[1], []
    for cells, new in spans:
        for end in range(len(cells) - new + 1, len(cells) + 1):
            seen = cells[:end][-(scoring.window or end) :]
            key, value = (
                each[seen].double().repeat_interleave(sharing, 1) for each in (keys, values)
            )
            scores = torch.einsum("hd,khd->hk", query[len(rows)].double(), key) * scoring.scale
            if scoring.cap:
                scores = scoring.cap * (scores / scoring.cap).tanh()
            if scoring.sinks is not None:
                scores = torch.cat([scores, scoring.sinks[:, None]], 1)
            rows.append(torch.einsum("hk,khd->hd", scores.softmax(1)[:, : len(seen)], value))
    return torch.stack(rows)


def assert_agrees(make_attention, device, layer, dtype, lengths):
    (heads, key_heads, *sizes), extras = LAYERS[layer]
    torch.manual_seed(0)
    order = np.random.default_rng(0).permutation(sum(length for length, _ in lengths) + 5)
    tables = np.split(order.astype(np.int32), np.cumsum([length for length, _ in lengths]))
    spans = [Span(cells, new) for cells, (_, new) in zip(tables, lengths, strict=False)]
    new = torch.from_numpy(np.concatenate([cells[-count:] for cells, count in spans])).long()
    query = torch.randn(heads, len(new), sizes[0]).to(dtype).transpose(0, 1)
    full = [torch.randn(len(order), key_heads, size).to(dtype) for size in sizes]
    scoring = Scoring(2 * sizes[0] ** -0.5, **extras)
    expected = textbook(query, *full, spans, scoring)

    caches = [each.to(device, copy=True) for each in full]
    for cache in caches:
        cache[new] = cache[tables[-1]] = torch.nan
    attention = make_attention(spans, len(new))
    attention.store(caches, new.to(device), [each[new].to(device) for each in full])
    if scoring.sinks is not None:
        scoring = scoring._replace(sinks=scoring.sinks.to(device))
    found = attention.attend(query.to(device), *caches, scoring).cpu().double()
    assert ((found - expected).norm(dim=2) / expected.norm(dim=2)).max() < TOLERANCES[dtype]


def paged(spans, tokens):
    from tokenrail.kernels.cuda.attention import PagedAttention

    return PagedAttention(torch.from_numpy(tiles.plan(spans)).to(KERNEL_DEVICE), tokens)


@pytest.mark.skipif(IS_INTERPRETED, reason="it uses no Triton")
@pytest.mark.parametrize("layer", list(LAYERS)[:8])
def test_the_plain_attention(layer):
    cpu = torch.device("cpu")
    assert_agrees(lambda spans, _: PlainAttention(spans, cpu), cpu, layer, torch.float32, RAGGED)


@runs_kernels
@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("layer", LAYERS)
def test_the_kernel(layer, dtype):
    if IS_INTERPRETED and dtype is torch.float32 and layer not in ("grouped", "latent"):
        pytest.skip("float32 takes tiny blocks, which are slow in the interpreter")
    assert_agrees(paged, KERNEL_DEVICE, layer, dtype, RAGGED)


@runs_kernels
def test_one_long_row_among_short_ones():
    assert_agrees(paged, KERNEL_DEVICE, "window", torch.float16, [(9000, 2), (5, 1)])
    assert_agrees(paged, KERNEL_DEVICE, "cap", torch.float16, [(9000, 2), (5, 1)])


@pytest.mark.skipif(IS_INTERPRETED, reason="it uses no Triton")
def test_any_pass_fits_the_lists_of_its_size():
    random = np.random.default_rng(0)
    for _ in range(300):
        news = random.choice([1, 1, 2, 5, 32, 33, 65, 200], random.integers(1, 40))
        longest = random.choice([10, 300, 20_000])
        spans = [Span(np.zeros(new + random.integers(longest), np.int32), new) for new in news]
        narrow, wide, _ = tiles.Lengths.of(news.sum())
        items = tiles.plan(spans)[: (narrow + wide) * tiles.FIELDS].reshape(-1, tiles.FIELDS)
        rows = [row + i for row, count, _, _, part, *_ in items if not part for i in range(count)]
        assert sorted(rows) == list(range(news.sum()))
        assert (items[:, 6] + items[:, 5])[items[:, 5] > 1].max(initial=0) <= tiles.MOST_PARTS
