"""Time in attention on a CPU, for many questions about one document, beside an earlier commit.

The model has SmolLM2-135M's layers and heads, and next to no other weights. A pass is one call of
the fused kernels, so its attention cannot be timed apart. It is the time that goes beyond that of
the same model with a sliding window of one token.
"""

import argparse
import concurrent.futures
import functools
import multiprocessing
import sys
import tempfile
import time
import unittest.mock
from typing import Any

import numpy as np
import torch
import transformers

import tokenrail
from benchmarks.report import print_machine, print_table
from benchmarks.versions import source_at
from tokenrail.tokenizer.bytewise import ByteTokenizer

_DOCUMENT, _QUESTIONS, _QUESTION, _ANSWER = 3000, 16, 16, 16
_VOCABULARY = 256
_READ, _ASK = f"Reading a document of {_DOCUMENT:,} tokens", f"{_QUESTIONS} questions about it"


@functools.cache
def _engine(folder: str) -> Any:
    return tokenrail.LLM(folder, tokenizer=ByteTokenizer(), backend="cpu", speculative=False)


def _save_model(folder: str, window: int | None) -> str:
    heads = {"num_attention_heads": 9, "num_key_value_heads": 3, "head_dim": 64}
    sizes = {"vocab_size": _VOCABULARY + 1, "hidden_size": 32, "intermediate_size": 32}
    config = transformers.MistralConfig(
        **heads, **sizes, num_hidden_layers=30, sliding_window=window, max_position_embeddings=4096
    )
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folder


def _seconds(folder: str, threads: int) -> dict[str, float]:
    """Time each stage. One thread is timed by its use of the processor, which is steadier."""
    torch.set_num_threads(threads)
    llm, random = _engine(folder), np.random.default_rng(0)
    clock = time.process_time if threads == 1 else time.perf_counter

    def text(length: int) -> list[int]:
        return random.integers(3, _VOCABULARY, length).tolist()

    document = text(_DOCUMENT)
    stages = {
        _READ: ([document + text(1)], 1),
        _ASK: ([document + text(_QUESTION) for _ in range(_QUESTIONS)], _ANSWER),
        "One more question, alone": ([document + text(_QUESTION)], _ANSWER),
        f"{_QUESTIONS} unrelated prompts of 100 tokens": (
            [text(100) for _ in range(_QUESTIONS)],
            4 * _ANSWER,
        ),
    }
    llm.reset_prefix_cache()
    times = {}
    for name, (prompts, tokens) in stages.items():
        began = clock()
        llm.generate(prompts, temperature=0, min_tokens=tokens, max_tokens=tokens)
        times[name] = clock() - began
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", metavar="COMMIT", default="8840e1c")
    parser.add_argument("--rounds", type=int, default=3, help="take the best of this many, in turn")
    parser.add_argument("--threads", type=int, default=1)
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    print_machine("numba")
    context = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as folder,
        concurrent.futures.ProcessPoolExecutor(1, context) as before,
        concurrent.futures.ProcessPoolExecutor(1, context) as now,
    ):
        # A spawned process takes its parent's path.
        with unittest.mock.patch.object(sys, "path", [source_at(arguments.against), *sys.path]):
            before.submit(int).result()
        full, narrow = _save_model(f"{folder}/full", None), _save_model(f"{folder}/narrow", 1)
        runs = {(pool, model): [] for model in (full, narrow) for pool in (before, now)}
        for _ in range(arguments.rounds):
            for (pool, model), times in runs.items():
                times.append(pool.submit(_seconds, model, arguments.threads).result())

    def in_attention(pool: Any, stage: str) -> float:
        whole, rest = (min(each[stage] for each in runs[pool, model]) for model in (full, narrow))
        return whole - rest

    def row(name: str, *stages: str) -> list[str]:
        old, new = (sum(in_attention(pool, each) for each in stages) for pool in (before, now))
        return [name, f"{old:.3f}", f"{new:.3f}", f"{new / old:.2f}"]

    rows = [row(stage, stage) for stage in runs[now, full][0]]
    rows.insert(2, row("Both", _READ, _ASK))
    print_table(["In attention", f"{arguments.against} (s)", "Now (s)", "Ratio"], rows)


if __name__ == "__main__":
    main()
