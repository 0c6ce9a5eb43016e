"""Right calls on BFCL's questions that have several tools, with a call required."""

import argparse
import time
from pathlib import Path
from typing import Any

import tokenrail
from benchmarks.data import SHARED, read_cases
from benchmarks.report import print_machine, print_table


def is_listed(value: Any, listed: list[Any]) -> bool:
    """Case and spaces do not count. Each key of a listed object lists its own values."""

    def is_same(own: Any, other: Any) -> bool:
        if isinstance(own, dict) and isinstance(other, dict):
            return has_listed_arguments(own, other)
        if isinstance(own, list) and isinstance(other, list):
            return len(own) == len(other) and all(map(is_same, own, other))
        if isinstance(own, str) and isinstance(other, str):
            return own.lower().replace(" ", "") == other.lower().replace(" ", "")
        return own == other

    return any(is_same(value, other) for other in listed)


def has_listed_arguments(given: dict[str, Any], listed: dict[str, list[Any]]) -> bool:
    """An empty string among the listed values lets the argument be left out."""
    return given.keys() <= listed.keys() and all(
        is_listed(given.get(name, ""), values) for name, values in listed.items()
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--data", type=Path, default=SHARED / "data" / "tool-calls.jsonl.gz")
    parser.add_argument("--requests", type=int, default=100)
    arguments = parser.parse_args()
    print_machine()
    llm, cases = tokenrail.LLM(arguments.model), read_cases(arguments.data)[: arguments.requests]
    valid = named = right = 0
    start = time.process_time()
    for case in cases:
        options = {"tools": case["tools"], "tool_choice": "required", "parallel_tool_calls": False}
        output = llm.chat(case["messages"], temperature=0, max_tokens=200, **options)[0].outputs[0]
        valid += bool(output.valid)
        for call in output.tool_calls:
            named += call.name == case["name"]
            right += call.name == case["name"] and has_listed_arguments(
                call.arguments, case["arguments"]
            )
    print_table(
        ["Questions", "Valid", "Right tool", "Right call", "CPU seconds"],
        [(len(cases), valid, named, right, round(time.process_time() - start))],
    )


if __name__ == "__main__":
    main()
