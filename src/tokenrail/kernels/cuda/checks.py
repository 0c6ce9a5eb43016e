"""Before a kernel's first use on a device, compare it with its reference on a small input.

A driver, a Triton release or a GPU that nobody has tried may break one. It is then left out, with
one warning.
"""

import functools
import logging
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from tokenrail.kernels import pytorch
from tokenrail.kernels.attention import AttentionShape, PlainAttention, Scoring, Span, Spans
from tokenrail.kernels.cuda import layers, sampler, tiles
from tokenrail.kernels.cuda.attention import PagedAttention
from tokenrail.kernels.options import GREEDY, parse_options

logger = logging.getLogger("tokenrail")

# The share of a result's size by which rounding may move it.
_TOLERANCES = {torch.float32: 1e-3, torch.float16: 1e-2, torch.bfloat16: 4e-2}


def _check(name: str) -> Callable[[Callable[..., None]], Callable[..., bool]]:
    """Turn a comparison that raises into a question that is asked once for each input."""

    def decorate(compare: Callable[..., None]) -> Callable[..., bool]:
        @functools.cache
        def works(device: torch.device, *details: Any) -> bool:
            if device.type == "meta":
                return True
            try:
                with torch.inference_mode(), torch.autocast(device.type, enabled=False):
                    # On a GPU a kernel's second launch takes a shorter way than its first.
                    for _ in range(2 if device.type == "cuda" else 1):
                        compare(device, *details)
            except Exception as error:
                logger.warning(
                    "tokenrail's %s kernel failed its check on %s, so slower stock operations "
                    "take its place: %s",
                    *(name, device, " ".join(str(error).split())[:400]),
                )
                return False
            return True

        return works

    return decorate


def _random(*shapes: tuple[int, ...], dtype: torch.dtype) -> list[torch.Tensor]:
    """Draw tensors from a private generator, so that the user's seeded draws stay as they were."""
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator, device="cpu").to(dtype) for shape in shapes]


def _require_close(found: torch.Tensor, expected: torch.Tensor) -> None:
    """Compare row by row, so that one wrong row is not lost among many right ones."""
    difference = (found.cpu().float() - expected.float()).norm(dim=-1)
    error = (difference / expected.float().norm(dim=-1)).max()
    if not error <= _TOLERANCES[found.dtype]:
        raise ValueError(f"its result is off by {error:.2g} of the reference's size")


@_check("sampling")
def sampler_works(device: torch.device) -> None:
    (row,) = _random((1, 2 * sampler.BLOCK + 77), dtype=torch.float32)
    # Token 5 is the best, and is forbidden. The next three share a lane.
    favourites = [6, 6 + sampler.BLOCK, 6 + 2 * sampler.BLOCK]
    row[0, [5, *favourites]] = torch.tensor([12, 9, 8.9, 8.8])
    logits = row.repeat(7, 1)
    bitmask = torch.full((7, row.shape[1] // 32 + 1), 0x55555555, dtype=torch.int32)
    # The rows are: greedy, nearly so, narrowed to the best by top-p and by min-p, and top-3.
    # The last three have seeds that draw one favourite each.
    given = [[0.0, 1e-3] + [1.0] * 5, [0] * 4 + [3] * 3, [1, 1, 0.01] + [1] * 4]
    given += [[0, 0, 0, 0.99, 0, 0, 0], [0, 0, 0, 0, 1, 2, 3]]
    on_device = logits.to(device, copy=True), bitmask.to(device)
    tokens, masses = sampler.sample_with_masses(
        *on_device, parse_options(on_device[0], [*given, 0])
    )
    if set(tokens[:4].tolist()) != {6} or set(tokens[4:].tolist()) != set(favourites):
        raise ValueError(f"it drew {tokens.tolist()}, where the likely tokens are {favourites}")
    if set(sampler.sample(*on_device, GREEDY).tolist()) != {6}:
        raise ValueError("its greedy draw is not the best allowed token")
    _require_close(masses, pytorch.log_masses(logits, bitmask))
    sampler.apply_bitmask(*on_device)
    pytorch.apply_bitmask(logits, bitmask)
    if not on_device[0].cpu().equal(logits):
        raise ValueError("it masks other tokens than the reference")


@_check("attention")
def attention_works(device: torch.device, shape: AttentionShape) -> None:
    cells = np.random.default_rng(0).permutation(410).astype(np.int32)
    # A row that is split, a short draft, a prompt, and a row that begins as the first does.
    spans = [Span(cells[:300], 1), Span(cells[300:320], 5), Span(cells[320:400], 34)]
    spans.append(Span(np.concatenate([cells[:140], cells[400:]]), 2))
    new = torch.from_numpy(np.concatenate([span.cells[-span.new :] for span in spans])).long()
    sizes = (shape.key_size, shape.value_size)
    query, sinks, *rest = _random(
        (len(new), shape.heads, shape.key_size),
        (shape.heads,),
        *((rows, shape.key_heads, size) for rows in (len(cells), len(new)) for size in sizes),
        dtype=shape.dtype,
    )

    def result(attention: Any, to: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
        keys, values, *entries = map(to, rest)
        attention.store([keys, values], new.to(keys.device), entries)
        scoring = Scoring(
            shape.key_size**-0.5,
            30 if shape.is_windowed else None,
            2.0 if shape.is_capped else None,
            to(sinks) if shape.has_sinks else None,
        )
        return attention.attend(to(query), keys, values, scoring)

    layout, plan = tiles.plan(Spans.of(spans), for_graph=False, least_saving=0)
    paged = PagedAttention(layout, torch.from_numpy(plan).to(device))
    _require_close(
        result(paged, lambda tensor: tensor.to(device, copy=True)),
        result(PlainAttention(spans, torch.device("cpu")), torch.Tensor.float),
    )


@_check("norm")
def norm_works(device: torch.device, dtype: torch.dtype, size: int) -> None:
    hidden, weight = _random((3, size), (size,), dtype=dtype)
    found = layers.norm(hidden.to(device), weight.to(device), 0.5, 1.0)
    _require_close(found, layers.plain_norm(hidden, weight, 0.5, 1.0))


@_check("rotary")
def rotary_works(
    device: torch.device, dtype: torch.dtype, heads: tuple[int, int], size: int, rotary_dim: int
) -> None:
    given = _random(
        *((1, count, 3, size) for count in heads), *[(1, 3, rotary_dim)] * 2, dtype=dtype
    )
    found = layers.rotary(*(each.to(device) for each in given))
    _require_close(torch.cat(found, 1), torch.cat(layers.plain_rotary(*given), 1))


@_check("activation")
def gate_works(device: torch.device, dtype: torch.dtype, size: int, activation: str) -> None:
    gate, up = _random((3, size), (3, size), dtype=dtype)
    found = layers.gated(gate.to(device, copy=True), up.to(device), activation)
    _require_close(found, layers.plain_gated(gate, up, activation))
