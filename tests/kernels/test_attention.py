"""Both paged attentions against attention as a textbook writes it, in float64."""

import operator

import numpy as np
import pytest
import torch

from tests.support import IS_INTERPRETED, KERNEL_DEVICE, runs_kernels
from tokenrail.kernels.attention import PlainAttention, Scoring, Span, Spans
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
FOR_TORCH = {
    "for torch": ((4, 2, 64, 64), {}),
    "for torch, with a window": ((4, 2, 64, 64), {"window": 89}),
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


def assert_agrees(make_attention, device, layer, dtype, lengths, prefixes=None):
    """`prefixes` says of a sequence which other one it begins as, and for how many tokens."""
    (heads, key_heads, *sizes), extras = (LAYERS | FOR_TORCH)[layer]
    torch.manual_seed(0)
    order = np.random.default_rng(0).permutation(sum(length for length, _ in lengths) + 5)
    tables = np.split(order.astype(np.int32), np.cumsum([length for length, _ in lengths]))
    for index, (other, length) in (prefixes or {}).items():
        tables[index][:length] = tables[other][:length]
    spans = [Span(cells, new) for cells, (_, new) in zip(tables, lengths, strict=False)]
    new = torch.from_numpy(np.concatenate([cells[-count:] for cells, count in spans])).long()
    query = torch.randn(heads, len(new), sizes[0]).to(dtype).transpose(0, 1)
    full = [torch.randn(len(order), key_heads, size).to(dtype) for size in sizes]
    scoring = Scoring(2 * sizes[0] ** -0.5, **extras)
    expected = textbook(query, *full, spans, scoring)

    caches = [each.to(device, copy=True) for each in full]
    for cache in caches:
        cache[new] = cache[tables[-1]] = torch.nan
    attention = make_attention(spans)
    attention.store(caches, new.to(device), [each[new].to(device) for each in full])
    if scoring.sinks is not None:
        scoring = scoring._replace(sinks=scoring.sinks.to(device))
    found = attention.attend(query.to(device), *caches, scoring).cpu().double()
    assert ((found - expected).norm(dim=2) / expected.norm(dim=2)).max() < TOLERANCES[dtype]
    # The next layer finds the counts of arrivals at zero again. A race would change some bits.
    for _ in range(0 if device.type == "cpu" else 5):
        assert attention.attend(query.to(device), *caches, scoring).cpu().double().equal(found)


def paged(spans, for_graph=True, **options):
    from tokenrail.kernels.cuda.attention import PagedAttention

    layout, plan = tiles.plan(Spans.of(spans), for_graph=for_graph, **options)
    return PagedAttention(layout, torch.from_numpy(plan).to(KERNEL_DEVICE))


@pytest.mark.skipif(IS_INTERPRETED, reason="it uses no Triton")
@pytest.mark.parametrize("layer", list(LAYERS)[:8])
def test_the_plain_attention(layer):
    cpu = torch.device("cpu")
    assert_agrees(lambda spans: PlainAttention(spans, cpu), cpu, layer, torch.float32, RAGGED)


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


@runs_kernels
@pytest.mark.parametrize("dtype", [torch.float16] if IS_INTERPRETED else TOLERANCES, ids=str)
@pytest.mark.parametrize("layer", ["grouped", "window", "sinks"] if IS_INTERPRETED else LAYERS)
def test_shared_prefixes(layer, dtype):
    def attention(spans):
        assert tiles.plan(Spans.of(spans), for_graph=True, least_saving=0)[0].shared
        return paged(spans, least_saving=0)

    # The first group has a row that is split, and more queries than one tile holds.
    lengths = [(310, 1), (600, 2), (335, 32), (340, 31), (9, 1), (160, 1), (200, 40), (151, 1)]
    prefixes = {1: (0, 300), 2: (0, 300), 3: (0, 305), 6: (5, 150), 7: (5, 150)}
    assert_agrees(attention, KERNEL_DEVICE, layer, dtype, lengths, prefixes)


@runs_kernels
@pytest.mark.parametrize("layer", ["for torch", "for torch, with a window"])
@pytest.mark.parametrize(
    "lengths",
    [[(128, 128)], [(90, 82)], [(30, 9), (75, 70), (40, 40), (100, 100)]],
    ids=["whole", "padded", "among others"],
)
def test_long_prompts(layer, lengths, monkeypatch):
    def attention(spans):
        assert tiles.plan(Spans.of(spans), for_graph=False)[0].prompts
        return paged(spans, for_graph=False)

    monkeypatch.setattr(tiles, "_LONG_PROMPT", 64)
    monkeypatch.setattr(tiles, "_PROMPT_STEP", 64)
    assert_agrees(attention, KERNEL_DEVICE, layer, torch.float16, lengths)


@pytest.mark.skipif(IS_INTERPRETED, reason="it uses no Triton")
def test_any_pass_fits_the_layout_of_its_size():
    random = np.random.default_rng(0)
    for _ in range(300):
        news = random.choice([1, 1, 2, 5, 32, 33, 65, 200][: random.integers(1, 9)], 40)
        news, longest = news[: random.integers(1, 40)], random.choice([10, 300, 20_000])
        spans = [
            Span(np.full(new + random.integers(longest), random.integers(12), np.int32), new)
            for new in news
        ]
        needed, _ = tiles.plan(Spans.of(spans), for_graph=False)
        layout, plan = tiles.plan(Spans.of(spans), for_graph=True)
        assert all(map(operator.le, needed[:4], layout[:4]))
        lists = plan[: sum(layout[:3]) * len(tiles.Item._fields)].reshape(sum(layout[:3]), -1)
        items = [tiles.Item(*each) for each in lists[layout.shared :]]
        rows = [item.row + i for item in items if not item.part for i in range(item.queries)]
        assert sorted(rows) == list(range(news.sum()))
