"""A process's memory over many distinct constraints, each compiled and walked for a few tokens."""

import concurrent.futures
import gc
import multiprocessing
from typing import Any

import numpy as np
import psutil

import tokenrail
from benchmarks.data import llama3_folder
from benchmarks.report import print_machine, print_table

COUNTS = (1_000, 3_000, 10_000)


def constraint_and_text(kind: str, number: int) -> tuple[Any, str]:
    if kind == "regexes":
        return tokenrail.Regex(rf"[\w ]{{1,40}} #{number}|\w+@{number}"), f"a note #{number}"
    if kind == "grammars":
        return tokenrail.Grammar(f'root ::= [a-z]+ "{number}" | "(" root ")"'), f"(a{number})"
    text = {"type": "string", "pattern": f"^[a-z]+{number}$"}
    return {"properties": {f"key{number}": text}}, f'{{"key{number}": "a{number}"}}'


def measure(kind: str) -> list[int]:
    tokenizer, sizes = tokenrail.load_tokenizer(llama3_folder()), []
    bitmask = np.zeros((1, (len(tokenizer) + 31) // 32), np.int32)
    for number in range(1, COUNTS[-1] + 1):
        constraint, text = constraint_and_text(kind, number)
        matcher = tokenrail.compile_constraint(constraint, tokenizer).matcher()
        for token in tokenizer.encode(text)[:6]:
            matcher.fill_bitmask(bitmask, 0)
            assert matcher.accept(token)
        if number in COUNTS:
            gc.collect()
            sizes.append(psutil.Process().memory_info().rss >> 20)
    return sizes


def main() -> None:
    print_machine()
    kinds, context = ("regexes", "grammars", "schemas"), multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(2, context, max_tasks_per_child=1) as pool:
        rows = [[kind, *sizes] for kind, sizes in zip(kinds, pool.map(measure, kinds), strict=True)]
    print_table(["MB after", *(f"{count:,}" for count in COUNTS)], rows)


if __name__ == "__main__":
    main()
