"""The extraction workload with replayed answers, beside transformers on the same weights."""

import functools
import gc
import json
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import xgrammar
from xgrammar.contrib.hf import LogitsProcessor

from benchmarks.gpu import inputs
from benchmarks.gpu.inputs import Request
from benchmarks.gpu.replay import Replay

# Each batch size, and how many requests it gets.
_BATCHES = {1: 4, 64: 64, 256: 256}
HEADER = ["Engine", *(f"Batch {batch}" for batch in _BATCHES), "Right records"]
_MAX_TOKENS = 128
# It takes one batch, and gives the texts.
Engine = Callable[[list[Request]], list[str]]


def own_texts(llm: Any, replay: Replay, is_constrained: bool, batch: list[Request]) -> list[str]:
    llm.reset_prefix_cache()
    with replay.steering(llm):
        results = llm.chat(
            [each.messages for each in batch],
            constraint=[each.schema for each in batch] if is_constrained else None,
            temperature=0,
            max_tokens=_MAX_TOKENS,
        )
    return [result.outputs[0].text for result in results]


def _stock_texts(
    model: Any, tokenizer: Any, compiler: Any, replay: Replay, batch: list[Request]
) -> list[str]:
    grammars = [compiler.compile_json_schema(each.schema, any_whitespace=False) for each in batch]
    prompts = tokenizer.apply_chat_template(
        [each.messages for each in batch],
        add_generation_prompt=True,
        padding=True,
        return_tensors="pt",
    ).to(model.device)
    ids = model.generate(
        **prompts,
        do_sample=False,
        max_new_tokens=_MAX_TOKENS,
        logits_processor=[replay, LogitsProcessor(grammars)],
    )
    return tokenizer.batch_decode(ids[:, prompts["input_ids"].shape[1] :], skip_special_tokens=True)


def measure(
    engine: Engine, tokenizer: Any, requests: list[Request], batch: int, rounds: int
) -> tuple[float, int]:
    """Find the median output tokens per second, and how many records are right.

    The tokens are those of the expected answers and their stop tokens, so all engines are paid
    alike. The first round, or the first two if there are graphs to capture, only warm up.
    """
    times = []
    for _ in range(rounds):
        began = time.perf_counter()
        starts = range(0, len(requests), batch)
        texts = [text for start in starts for text in engine(requests[start : start + batch])]
        times.append(time.perf_counter() - began)
    answers = [each.answer for each in requests]
    tokens = sum(len(tokenizer.encode(answer)) + 1 for answer in answers)
    right = sum(json.loads(a) == json.loads(b) for a, b in zip(texts, answers, strict=True))
    return tokens / statistics.median(times[min(2, rounds - 1) :]), right


def _row(name: str, engine: Engine, tokenizer: Any, rounds: int) -> list[str]:
    found = [
        measure(engine, tokenizer, inputs.requests(count), batch, rounds)
        for batch, count in _BATCHES.items()
    ]
    right = f"{sum(right for _, right in found)} of {sum(_BATCHES.values())}"
    return [name, *(f"{rate:,.0f}" for rate, _ in found), right]


def rows(model: Any, tokenizer: Any) -> Iterator[list[str]]:
    replay = Replay(tokenizer, inputs.requests(max(_BATCHES.values())))
    for suffix, speculative in (("", None), (", no lookup", False)):
        llm = inputs.engine_for(model, tokenizer, speculative=speculative)
        for name, is_constrained in (("tokenrail", True), ("tokenrail, no constraint", False)):
            engine = functools.partial(own_texts, llm, replay, is_constrained)
            yield _row(name + suffix, engine, tokenizer, rounds=4)
        del llm, engine
        gc.collect()


def stock_rows(model: Any, tokenizer: Any) -> Iterator[list[str]]:
    replay = Replay(tokenizer, inputs.requests(max(_BATCHES.values())))
    info = xgrammar.TokenizerInfo.from_huggingface(tokenizer, vocab_size=model.config.vocab_size)
    stock = functools.partial(
        _stock_texts, model, tokenizer, xgrammar.GrammarCompiler(info), replay
    )
    yield _row("transformers with xgrammar", stock, tokenizer, rounds=2)
