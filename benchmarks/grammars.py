"""Mask speed on grammars and regexes, beside llguidance and xgrammar.

Each case gets random outputs, drawn under llguidance's masks, or tokenrail's where llguidance
refuses the case. Each library then walks those in a fresh process, so its caches start cold.
"""

import argparse
import functools
import time
from typing import Any

import numpy as np

from benchmarks import grammar_cases
from benchmarks.masks import Compile, run_library
from benchmarks.report import print_machine, print_table

_TOKENS_PER_OUTPUT = 100
# Most draws are among the commonest tokens, and some among the single characters, which close.
_POOLS, _POOL_CHANCES = (94, 3000, 200_000), (0.25, 0.6, 0.15)


def drawn_outputs(
    case: dict[str, Any], compile_case: Compile, tokenizer: Any, words: np.ndarray, tokens: int
) -> list[list[int]]:
    start, random = compile_case(case), np.random.default_rng(0)
    is_text = np.array(
        [bool(d) and "�" not in d.decode(errors="replace") for d in tokenizer.token_bytes]
    )
    outputs: list[list[int]] = []
    while sum(map(len, outputs)) < tokens and len(outputs) < tokens:
        fill, accept = start()
        outputs.append([])
        while len(outputs[-1]) < _TOKENS_PER_OUTPUT:
            fill()
            bits = np.unpackbits(words.view(np.uint8), bitorder="little")[: len(is_text)]
            if not len(allowed := np.flatnonzero(bits & is_text)):
                break
            pool = allowed[allowed < random.choice(_POOLS, p=_POOL_CHANCES)]
            token = int(random.choice(pool if len(pool) else allowed))
            if not accept(token):
                break
            outputs[-1].append(token)
    return outputs


def timed_outputs(
    case: dict[str, Any], compile_case: Compile, tokenizer: Any, words: np.ndarray
) -> tuple[float, list[list[float]]]:
    """The seconds to compile, and those of each mask and its token, as far as the masks allow."""
    began = time.perf_counter()
    start = compile_case(case)
    compiling, times = time.perf_counter() - began, []
    for output in case["outputs"]:
        fill, accept = start()
        times.append([])
        for token in output:
            began = time.perf_counter()
            fill()
            if not (words[token >> 5] >> (token & 31) & 1 and accept(token)):
                break
            times[-1].append(time.perf_counter() - began)
    return compiling, times


def _shared_steps(ours: Any, theirs: Any) -> np.ndarray:
    """Two columns: the times of the steps that both libraries took."""
    pairs = zip(ours[1], theirs[1], strict=True) if ours and theirs else ()
    return np.array([step for a, b in pairs for step in zip(a, b, strict=False)]).reshape(-1, 2)


def _ratio(steps: np.ndarray) -> str:
    if not len(steps):
        return "none"
    ours, theirs = 1e6 * steps.mean(axis=0)
    return f"{ours:,.0f} / {theirs:,.0f} = **{ours / theirs:.2g}x**"


def _row(name: str, indices: list[int], results: dict[str, list[Any]]) -> list[Any]:
    own = [results["tokenrail"][at] for at in indices]
    row = [
        name,
        len(indices),
        " / ".join(str(sum(not r[at] for at in indices)) for r in results.values()),
    ]
    for peer in list(results)[1:]:
        row.append(
            _ratio(
                np.concatenate(
                    [_shared_steps(results["tokenrail"][at], results[peer][at]) for at in indices]
                )
            )
        )
    steps = [step for result in filter(None, own) for output in result[1] for step in output]
    compiling = [result[0] for result in filter(None, own)]
    return [*row, f"{1e3 * max(steps, default=0):.0f}", f"{1e3 * max(compiling, default=0):.0f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", nargs="*", default=["llguidance", "xgrammar"])
    parser.add_argument("--tokens", type=int, default=500, help="of each case")
    parser.add_argument("--seconds", type=float, default=10, help="the time limit of a case")
    parser.add_argument("--each", action="store_true", help="a row for each case too")
    arguments = parser.parse_args()
    print_machine("llguidance", "xgrammar")
    cases = cases_with_outputs(arguments.tokens, arguments.seconds)
    results = {
        name: run_library(name, cases, arguments.seconds, timed_outputs)
        for name in ["tokenrail", *arguments.peers]
    }
    groups: dict[str, list[int]] = {}
    for at, case in enumerate(cases):
        groups.setdefault(case["group"], []).append(at)
    rows = [(f"{c['group']}: {c['name']}", [at]) for at, c in enumerate(cases) if arguments.each]
    header = ["Group", "Cases", f"Failed ({' / '.join(results)})"]
    header += [f"Mean, tokenrail / {peer}, µs" for peer in arguments.peers]
    header += ["Slowest token, ms", "Slowest compile, ms"]
    print_table(header, (_row(*each, results) for each in [*rows, *groups.items()]))


def cases_with_outputs(tokens: int, seconds: float) -> list[dict[str, Any]]:
    cases, draw = list(grammar_cases.cases()), functools.partial(drawn_outputs, tokens=tokens)
    for library in ("llguidance", "tokenrail"):
        lacking = [case for case in cases if not any(case.get("outputs") or ())]
        for case, outputs in zip(
            lacking, run_library(library, lacking, seconds, draw), strict=True
        ):
            case["outputs"] = outputs or []
    return cases


if __name__ == "__main__":
    main()
