"""One decode step, beside transformers on the same weights."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
import transformers

from benchmarks.gpu.timing import device_seconds, wall_seconds

STEP_HEADER = ["Batch", "`generate` (ms)", "Its pass as a graph (ms)", "tokenrail (ms)"]
STEP_HEADER += ["Speed-up", "Share of the memory limit"]
_PROMPT, _STEPS = 128, 32


def _prompts(batch: int) -> torch.Tensor:
    return torch.randint(10, 30_000, (batch, _PROMPT), generator=torch.Generator().manual_seed(0))


def _step_seconds(write: Any) -> float:
    """`write(n)` reads the prompts and writes n tokens. Reading is taken off."""
    longer = wall_seconds(functools.partial(write, 1 + _STEPS), rounds=3)
    return (longer - wall_seconds(functools.partial(write, 1))) / _STEPS


def own_step(llm: Any, batch: int) -> float:
    def write(count: int) -> None:
        llm.reset_prefix_cache()
        llm.generate(_prompts(batch).tolist(), temperature=0, max_tokens=count, min_tokens=count)

    return _step_seconds(write)


def _stock_step(model: Any, batch: int) -> float:
    ids = _prompts(batch).cuda()
    options = {"attention_mask": torch.ones_like(ids), "do_sample": False}
    return _step_seconds(
        lambda count: model.generate(ids, max_new_tokens=count, min_new_tokens=count, **options)
    )


@torch.inference_mode()
def _stock_graph(model: Any, batch: int) -> float:
    """The device's time alone, which no loop around the stock layers can beat."""
    ids, cache = _prompts(batch).cuda(), transformers.DynamicCache(config=model.config)
    model(ids, past_key_values=cache, logits_to_keep=1)
    positions = torch.full_like(ids[:, :1], _PROMPT)
    return device_seconds(lambda: model(ids[:, :1], position_ids=positions, past_key_values=cache))


def step_rows(llm: Any, model: Any, bandwidth: float) -> Iterator[list[object]]:
    weights = sum(each.nbytes for each in model.parameters())
    weights -= model.get_input_embeddings().weight.nbytes
    config = model.config
    token_bytes = config.num_hidden_layers * 2 * config.num_key_value_heads * config.head_dim * 2
    for batch in (1, 32, 128):
        times = _stock_step(model, batch), _stock_graph(model, batch), own_step(llm, batch)
        least = (weights + batch * (_PROMPT + _STEPS // 2) * token_bytes) / bandwidth
        speed_up, share = f"{times[0] / times[2]:.1f}x", f"{least / times[2]:.0%}"
        yield [batch, *(f"{seconds * 1000:.2f}" for seconds in times), speed_up, share]
