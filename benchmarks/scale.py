"""Very large schemas, each walked through a whole document in a process of its own."""

import concurrent.futures
import gc
import json
import multiprocessing
import resource
import time
from typing import Any

import numpy as np

import tokenrail
from benchmarks.data import llama3_folder
from benchmarks.report import print_machine, print_table

SIZES = {
    "enum": 10_000,
    "optional properties": 1_000,
    "maxLength": 100_000,
    "maxItems": 10_000,
    "nesting": 50,
}


def schema_and_value(kind: str, size: int) -> tuple[Any, Any]:
    names = [f"{('alpha', 'river', 'stone')[index % 3]}_{index}" for index in range(size)]
    if kind == "enum":
        return {"enum": names}, names[-1]
    if kind == "optional properties":
        return {
            "type": "object",
            "properties": {name: {"type": "integer"} for name in names},
        }, dict.fromkeys(names, 1)
    if kind == "maxLength":
        return {"type": "string", "maxLength": size}, "word " * (size // 5)
    if kind == "maxItems":
        return {"type": "array", "items": {"type": "boolean"}, "maxItems": size}, [True] * size
    schema, value = {"type": "null"}, None
    for _ in range(size):
        schema, value = (
            {"type": "object", "properties": {"a": schema}, "required": ["a"]},
            {"a": value},
        )
    return schema, value


def measure(kind: str, size: int) -> list[str]:
    tokenizer = tokenrail.load_tokenizer(llama3_folder())
    bitmask = np.zeros((1, (len(tokenizer) + 31) // 32), np.int32)
    warm_up = tokenrail.compile_constraint({"type": "string", "maxLength": 3}, tokenizer).matcher()
    warm_up.fill_bitmask(bitmask, 0)
    schema, value = schema_and_value(kind, size)
    # Loading the tokenizer leaves a full collection due, which is no part of a mask.
    gc.collect()
    began = time.perf_counter()
    try:
        matcher = tokenrail.compile_constraint(schema, tokenizer).matcher()
    except tokenrail.ConstraintError as error:
        return [f"{time.perf_counter() - began:.3f}", str(error), "", "", "", ""]
    matcher.fill_bitmask(bitmask, 0)
    first, steps = time.perf_counter() - began, []
    for token in [*tokenizer.encode(json.dumps(value)), tokenizer.stop_ids[0]]:
        began = time.perf_counter()
        matcher.fill_bitmask(bitmask, 0)
        assert bitmask[0, token >> 5] >> (token & 31) & 1 and matcher.accept(token)
        steps.append(time.perf_counter() - began)
    early, late = (np.median(half) for half in np.array_split(steps, 2))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return [
        f"{first:.3f}",
        f"{len(steps):,}",
        f"{max(steps):.3f}",
        f"{first + sum(steps):.2f}",
        f"{late / early:.2f}",
        f"{peak:,.0f}",
    ]


def main() -> None:
    print_machine()
    header = [
        "Schema",
        "First mask (s)",
        "Tokens",
        "Slowest token (s)",
        "In all (s)",
        "Second half / first",
        "Peak MB",
    ]
    cases = [(kind, size * factor) for factor in (1, 10) for kind, size in SIZES.items()]
    with concurrent.futures.ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:
        print_table(
            header,
            (
                [f"{kind} {size:,}", *pool.submit(measure, kind, size).result()]
                for kind, size in cases
            ),
        )


if __name__ == "__main__":
    main()
