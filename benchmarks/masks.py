"""Conformance and mask speed on a file of cases, beside llguidance, xgrammar and outlines-core.

Each library runs in a worker process, which is started again if a case hangs or kills it.
Speeds are compared on the schemas that both tokenrail and the peer pass.
"""

import argparse
import collections
import functools
import gc
import json
import multiprocessing
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

import tokenrail
from benchmarks.data import SHARED, constraint_of, llama3_folder, read_cases
from benchmarks.report import print_machine, print_table

# Gives a function that fills the mask and one that accepts a token, at the start of a text.
Start = Callable[[], tuple[Callable[[], object], Callable[[int], object]]]
Compile = Callable[[dict[str, Any]], Start]


class Outcome(NamedTuple):
    verdict: str
    first_mask: float = 0.0
    steps: tuple[float, ...] = ()
    has_checks: bool = False


def with_tokenrail(
    tokenizer: Any,
    bitmask: torch.Tensor,
    backend: str = "auto",
    max_tokens: int | None = None,
    **options: Any,
) -> Compile:
    def compile_case(case: dict[str, Any]) -> Start:
        compiled = tokenrail.compile_constraint(
            constraint_of(case, **options), tokenizer, grammar_backend=backend
        )

        def start() -> Any:
            matcher = compiled.matcher(max_tokens)
            return functools.partial(matcher.fill_bitmask, bitmask, 0), matcher.accept

        start.compiled = compiled
        return start

    return compile_case


def with_llguidance(tokenizer: Any, bitmask: torch.Tensor) -> Compile:
    import llguidance.hf
    import llguidance.torch
    import transformers

    own = llguidance.hf.from_tokenizer(transformers.AutoTokenizer.from_pretrained(llama3_folder()))

    def compile_case(case: dict[str, Any]) -> Start:
        kind, given = case["kind"], case["constraint"]
        if kind == "json":
            grammar = llguidance.LLMatcher.grammar_from_json_schema(json.dumps(given))
        elif kind == "ebnf" and "::=" in given:
            # Its converter takes no rule that goes on in another line.
            grammar = llguidance.grammar_from("gbnf", re.sub(r"\n\s+(?=[|(\"])", " ", given))
        else:
            grammar = llguidance.grammar_from("regex" if kind == "regex" else "lark", given)
        first = llguidance.LLMatcher(own, grammar, log_level=0)
        if first.is_error():
            raise ValueError(first.get_error())

        def start() -> Any:
            matcher = first.deep_copy()
            return functools.partial(
                llguidance.torch.fill_next_token_bitmask, matcher, bitmask
            ), matcher.consume_token

        return start

    return compile_case


def with_xgrammar(tokenizer: Any, bitmask: torch.Tensor) -> Compile:
    import xgrammar

    spelled = [data or b"" for data in tokenizer.token_bytes]
    info = xgrammar.TokenizerInfo(spelled, stop_token_ids=tokenizer.stop_ids)
    compiler = xgrammar.GrammarCompiler(info, enable_dynamic_compilation=True)

    def compile_case(case: dict[str, Any]) -> Start:
        kind, given = case["kind"], case["constraint"]
        if kind == "json":
            compiled = compiler.compile_json_schema(json.dumps(given), strict_mode=False)
        elif kind == "regex":
            compiled = compiler.compile_regex(given)
        else:
            read = xgrammar.Grammar.from_ebnf if "::=" in given else xgrammar.Grammar.from_lark
            compiled = compiler.compile_grammar(read(given))

        def start() -> Any:
            matcher = xgrammar.GrammarMatcher(compiled)
            return functools.partial(matcher.fill_next_token_bitmask, bitmask), matcher.accept_token

        return start

    return compile_case


def with_outlines(tokenizer: Any, bitmask: torch.Tensor) -> Compile:
    import outlines_core
    from outlines_core.json_schema import build_regex_from_schema

    stop = tokenizer.stop_ids[0]
    vocabulary = outlines_core.Vocabulary(
        stop, {data: [t] for t, data in enumerate(tokenizer.token_bytes) if data}
    )

    def compile_case(case: dict[str, Any]) -> Start:
        index = outlines_core.Index(
            build_regex_from_schema(json.dumps(case["constraint"])), vocabulary
        )

        def start() -> Any:
            guide = outlines_core.Guide(index)
            fill = functools.partial(guide.write_mask_into, bitmask.data_ptr(), bitmask.numel(), 4)
            return (
                fill,
                lambda token: token == stop or guide.advance(token, return_tokens=False) is None,
            )

        return start

    return compile_case


LIBRARIES: dict[str, Callable[..., Compile]] = {
    "tokenrail": with_tokenrail,
    "llguidance": with_llguidance,
    "xgrammar": with_xgrammar,
    "outlines-core": with_outlines,
    "tokenrail with a budget": functools.partial(with_tokenrail, max_tokens=100_000),
    "tokenrail in any order": functools.partial(with_tokenrail, key_order="any"),
    **{
        f"tokenrail on {name}": functools.partial(with_tokenrail, backend=name)
        for name in ("llguidance", "xgrammar", "outlines")
    },
}


def run_case(
    case: dict[str, Any], compile_case: Compile, tokenizer: Any, words: np.ndarray
) -> Outcome:
    steps: list[float] = []

    def walks(text: str) -> bool:
        fill, accept = start()
        for token in [*tokenizer.encode(text), tokenizer.stop_ids[0]]:
            began = time.perf_counter()
            fill()
            is_taken = words[token >> 5] >> (token & 31) & 1 and accept(token)
            steps.append(time.perf_counter() - began)
            if not is_taken:
                return False
        return True

    began = time.perf_counter()
    try:
        start = compile_case(case)
        start()[0]()
    except (tokenrail.ConstraintError, ValueError, RuntimeError, TypeError):
        return Outcome("pass" if case["expect"] == "error" else "refused")
    first_mask = time.perf_counter() - began
    is_wide_enough, is_invalid = (
        all(list(map(walks, case["accept"]))),
        any(list(map(walks, case["reject"]))),
    )
    has_checks = hasattr(start, "compiled") and bool(start.compiled.run_time_checks)
    return Outcome(
        "invalid" if is_invalid else "pass" if is_wide_enough else "narrow",
        first_mask,
        tuple(steps),
        has_checks,
    )


def work(library: str, connection: Any, run: Callable[..., Any]) -> None:
    tokenizer = tokenrail.load_tokenizer(llama3_folder())
    bitmask = torch.zeros(1, (len(tokenizer) + 31) // 32, dtype=torch.int32)
    compile_case = LIBRARIES[library](tokenizer, bitmask)
    warm_up = {
        "kind": "json",
        "constraint": {"type": "string", "maxLength": 3},
        "accept": ['"a"'],
        "reject": [],
        "expect": "",
    }
    run_case(warm_up, compile_case, tokenizer, bitmask[0].numpy())
    gc.collect()
    connection.send(None)
    while True:
        case = connection.recv()
        try:
            connection.send(run(case, compile_case, tokenizer, bitmask[0].numpy()))
        except Exception:
            connection.send(None)


def run_library(
    library: str, cases: list[dict[str, Any]], seconds: float, run: Callable[..., Any] = run_case
) -> list[Any]:
    """What `run` gives for each case, or None if it raises, hangs or kills its process."""
    context, outcomes = multiprocessing.get_context("spawn"), []
    while len(outcomes) < len(cases):
        ours, theirs = context.Pipe()
        worker = context.Process(target=work, args=(library, theirs, run))
        worker.start()
        theirs.close()
        ours.recv()
        try:
            for case in cases[len(outcomes) :]:
                ours.send(case)
                if not ours.poll(seconds):
                    raise EOFError
                outcomes.append(ours.recv())
        except EOFError:
            outcomes.append(None)
        worker.kill()
        worker.join()
    return outcomes


def speeds(outcomes: list[Outcome]) -> np.ndarray:
    steps = np.concatenate([outcome.steps for outcome in outcomes])
    return 1e6 * np.array(
        [steps.mean(), np.percentile(steps, 99), np.median([o.first_mask for o in outcomes])]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=SHARED / "data" / "maskbench-sample.jsonl.gz")
    parser.add_argument("--every", type=int, default=1, help="take one case in this many")
    parser.add_argument(
        "--peers", nargs="*", choices=list(LIBRARIES)[1:], default=list(LIBRARIES)[1:4]
    )
    parser.add_argument("--seconds", type=float, default=10, help="the time limit of a case")
    arguments = parser.parse_args()
    print_machine("llguidance", "xgrammar", "outlines-core")
    cases = [case for case in read_cases(arguments.data) if case["kind"] == "json"]
    cases = cases[:: arguments.every]
    results = {
        name: [each or Outcome("crash") for each in run_library(name, cases, arguments.seconds)]
        for name in ["tokenrail", *arguments.peers]
    }
    verdicts = ("pass", "invalid", "narrow", "refused", "crash")
    counts = {
        name: collections.Counter(o.verdict for o in outcomes) for name, outcomes in results.items()
    }
    header = ["Library", "Pass", "Invalid", "Too narrow", "Refused", "Crash or timeout"]
    print_table(
        header, ([name, *(counts[name][verdict] for verdict in verdicts)] for name in results)
    )
    unchecked = sum(
        o.verdict not in ("refused", "crash") and not o.has_checks for o in results["tokenrail"]
    )
    print(f"tokenrail enforces {unchecked} of {len(cases)} by masks alone.\n")

    def rows() -> Any:
        for name in arguments.peers:
            both = [
                pair
                for pair in zip(results["tokenrail"], results[name], strict=True)
                if {o.verdict for o in pair} == {"pass"}
            ]
            ours, theirs = (speeds(list(side)) for side in zip(*both, strict=True))
            yield (
                name,
                len(both),
                *(
                    f"{a:,.0f} / {b:,.0f} = **{a / b:.2g}x**"
                    for a, b in zip(ours, theirs, strict=True)
                ),
            )

    print_table(
        [
            "tokenrail / peer, µs",
            "Schemas",
            "Mask and accept, mean",
            "99th percentile",
            "First mask, median",
        ],
        rows(),
    )


if __name__ == "__main__":
    main()
