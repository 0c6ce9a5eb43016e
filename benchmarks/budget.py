"""How often a real schema is finished within a tight budget, with no help from a model.

By default each token is drawn uniformly from the matcher's mask, and none is ever taken back. With
--engine, a model with random weights writes through `LLM`.
"""

import argparse
import collections
import json
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jsonschema
import numpy as np

import tokenrail
from benchmarks.data import SHARED, SMOL, read_cases, save_random_model
from benchmarks.report import print_table

SLACK = 16


class Unfinished(Exception):
    """The message is the verdict."""


def draw_uniformly(tokenizer: Any, constraint: Any, budget: int, seed: int) -> str:
    matcher = tokenrail.compile_constraint(constraint, tokenizer).matcher(max_tokens=budget)
    bitmask = np.zeros((1, (len(tokenizer) + 31) // 32), np.int32)
    random, data = np.random.default_rng(seed), b""
    for _ in range(budget):
        matcher.fill_bitmask(bitmask, 0)
        allowed = np.flatnonzero(np.unpackbits(bitmask.view(np.uint8), bitorder="little"))
        if not len(allowed):
            raise Unfinished("a mask is empty")
        token = int(random.choice(allowed))
        if not matcher.accept(token):
            raise Unfinished("an allowed token is refused")
        if token in tokenizer.stop_ids:
            return data.decode()
        data += tokenizer.token_bytes[token]
    if not matcher.accept(tokenizer.stop_ids[0]):
        raise Unfinished("not finished")
    return data.decode()


def with_random_model() -> Callable[..., str]:
    with tempfile.TemporaryDirectory() as folder:
        llm = tokenrail.LLM(save_random_model(folder), speculative=False)

    def write(tokenizer: Any, constraint: Any, budget: int, seed: int) -> str:
        (result,) = llm.generate("x", constraint=constraint, max_tokens=budget, seed=seed)
        if not result.outputs[0].valid:
            raise Unfinished("invalid, and says so")
        return result.outputs[0].text

    return write


def verdict(write: Callable[..., str], tokenizer: Any, case: dict, seed: int) -> str:
    budget = min(len(tokenizer.encode(text)) for text in case["accept"]) + SLACK
    schema = case["constraint"]
    try:
        text = write(tokenizer, schema, budget, seed)
    except tokenrail.ConstraintError:
        return "does not compile"
    except tokenrail.RequestError:
        return "refused as too long"
    except Unfinished as failure:
        return str(failure)
    is_valid = jsonschema.validators.validator_for(schema)(schema).is_valid(json.loads(text))
    return "valid" if is_valid else "jsonschema disagrees"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=SHARED / "data" / "maskbench-sample.jsonl.gz")
    parser.add_argument("--every", type=int, default=1, help="take one schema in this many")
    parser.add_argument("--engine", action="store_true")
    arguments = parser.parse_args()
    cases = read_cases(arguments.data)[:: arguments.every]
    tokenizer = tokenrail.load_tokenizer(SMOL)
    write = with_random_model() if arguments.engine else draw_uniformly
    counts: collections.Counter[str] = collections.Counter()
    for seed, case in enumerate(cases):
        if case["accept"]:
            began = time.perf_counter()
            counts[found := verdict(write, tokenizer, case, seed)] += 1
            seconds = time.perf_counter() - began
            if found != "valid" or seconds > 5:
                print(f"{case['id']}: {found}, after {seconds:.1f} s", flush=True)
    print_table(["Output", "Schemas"], counts.most_common())


if __name__ == "__main__":
    main()
