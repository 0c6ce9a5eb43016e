"""Mask and accept on schemas that a library has seen before, through the public matcher.

Each schema's documents are walked once, and then timed on a second walk. For the extraction
workload, the timed documents are others than the first ones.
"""

import argparse
import collections
import json
from typing import Any

import numpy as np

from benchmarks.data import EXTRACTION, SHARED, read_cases
from benchmarks.masks import Compile, Outcome, run_case, run_library
from benchmarks.report import print_machine, print_table

_PEERS = ("llguidance", "xgrammar")


def run_again(case: dict[str, Any], compile_case: Compile, *more: Any) -> Outcome:
    start = compile_case(case)
    run_case(case | {"accept": case.get("seen", case["accept"])}, lambda _: start, *more)
    return run_case(case, lambda _: start, *more)


def extraction_cases() -> list[dict[str, Any]]:
    texts = collections.defaultdict(list)
    for case in read_cases(EXTRACTION):
        texts[json.dumps(case["schema"])].append(json.dumps(case["expected"]))
    common = {"kind": "json", "reject": [], "expect": "exact"}
    return [
        common | {"constraint": json.loads(schema), "seen": every[::2], "accept": every[1::2]}
        for schema, every in texts.items()
    ]


def row(name: str, cases: list[dict[str, Any]], seconds: float) -> list[object]:
    results = [run_library(each, cases, seconds, run_again) for each in ("tokenrail", *_PEERS)]
    passed = [
        outcomes
        for outcomes in zip(*results, strict=True)
        if all(outcome and outcome.verdict == "pass" for outcome in outcomes)
    ]
    means = [
        1e6 * np.concatenate([outcome.steps for outcome in outcomes]).mean()
        for outcomes in zip(*passed, strict=True)
    ]
    ratio = means[0] / min(means[1:])
    return [name, len(passed), *(f"{mean:.1f}" for mean in means), f"**{ratio:.2f}x**"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--every", type=int, default=5, help="take one MaskBench case in so many")
    parser.add_argument("--seconds", type=float, default=10, help="the time limit of a case")
    arguments = parser.parse_args()
    print_machine(*_PEERS)
    sample = read_cases(SHARED / "data" / "maskbench-sample.jsonl.gz")[:: arguments.every]
    workloads = {"Extraction": extraction_cases(), "MaskBench": sample}
    print_table(
        ["Mean, µs", "Schemas", "tokenrail", *_PEERS, "Against the faster peer"],
        (row(name, cases, arguments.seconds) for name, cases in workloads.items()),
    )


if __name__ == "__main__":
    main()
