"""The whole loop, beside transformers on the same weights."""

import functools
import json
import time
from collections.abc import Iterator
from typing import Any

import jsonschema_rs
import torch
import transformers
import xgrammar
from xgrammar.contrib.hf import LogitsProcessor

from benchmarks.gpu.inputs import WORKLOAD
from benchmarks.gpu.timing import device_seconds, wall_seconds

STEP_HEADER = ["Batch", "`generate` (ms)", "Its pass as a graph (ms)", "tokenrail (ms)"]
STEP_HEADER += ["Speed-up", "Share of the memory limit"]
RECORD_HEADER = ["Engine", "Batch", "Valid", "Seconds", "Output tokens per second"]
_PROMPT, _STEPS, _MAX_TOKENS = 128, 32, 64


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


def own_records(llm: Any, requests: list[Any], is_constrained: bool = True) -> list[list[int]]:
    llm.reset_prefix_cache()
    results = llm.chat(
        [each["messages"] for each in requests],
        constraint=[each["schema"] for each in requests] if is_constrained else None,
        temperature=0,
        max_tokens=_MAX_TOKENS,
    )
    return [result.outputs[0].token_ids for result in results]


def _stock_records(model: Any, tokenizer: Any, compiler: Any, requests: list[Any]) -> list[Any]:
    grammars = [compiler.compile_json_schema(r["schema"], any_whitespace=False) for r in requests]
    inputs = tokenizer.apply_chat_template(
        [each["messages"] for each in requests],
        add_generation_prompt=True,
        padding=True,
        return_tensors="pt",
    ).to("cuda")
    ids = model.generate(
        **inputs,
        do_sample=False,
        max_new_tokens=_MAX_TOKENS,
        logits_processor=[LogitsProcessor(grammars)],
    )
    rows = ids[:, inputs["input_ids"].shape[1] :].tolist()
    return [[token for token in row if token != tokenizer.pad_token_id] for row in rows]


def _is_valid(text: str, schema: Any) -> bool:
    try:
        return jsonschema_rs.is_valid(schema, json.loads(text), validate_formats=True)
    except ValueError:
        return False


def record_rows(llm: Any, model: Any, tokenizer: Any) -> Iterator[list[object]]:
    """Random weights seldom end a string, so most outputs run to the limit."""
    info = xgrammar.TokenizerInfo.from_huggingface(tokenizer, vocab_size=model.config.vocab_size)
    engines = {
        "tokenrail": functools.partial(own_records, llm),
        "tokenrail, no constraint": functools.partial(own_records, llm, is_constrained=False),
        "transformers with xgrammar": functools.partial(
            _stock_records, model, tokenizer, xgrammar.GrammarCompiler(info)
        ),
    }
    for batch, requests in ((1, WORKLOAD[:4]), (64, WORKLOAD)):
        groups = [requests[start : start + batch] for start in range(0, len(requests), batch)]
        for name, run in engines.items():
            for _ in range(3 if name.startswith("tokenrail") else 2):
                began = time.perf_counter()
                outputs = [ids for group in groups for ids in run(group)]
                seconds = time.perf_counter() - began
            texts = tokenizer.batch_decode(outputs, skip_special_tokens=True)
            valid = sum(map(_is_valid, texts, (each["schema"] for each in requests)))
            rate = f"{sum(map(len, outputs)) / seconds:,.0f}"
            yield [name, batch, f"{valid} of {len(requests)}", f"{seconds:.2f}", rate]
