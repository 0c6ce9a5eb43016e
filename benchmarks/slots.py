"""Slot F1 on the Snips requests, from a class of optional, described fields.

The first four requests of each kind are the examples, and no set-up is scored on them.
"""

import argparse
import collections
import contextlib
import functools
import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pydantic

import tokenrail
from benchmarks import engines
from benchmarks.data import SHARED, read_cases
from benchmarks.report import print_machine, print_table
from benchmarks.scores import Answer, auroc_of, report_on
from benchmarks.versions import in_own_process

EXAMPLES = 4
Case = dict[str, Any]


def class_of(case: Case, kind: type) -> type[pydantic.BaseModel]:
    fields: dict[str, Any] = {
        name: (kind | None, pydantic.Field(None, description=description))
        for name, description in case["fields"].items()
    }
    return pydantic.create_model("Request", **fields)


def plain_question(case: Case) -> str:
    return f"Extract the details of this request as JSON.\n\n{case['text']}"


def chat(llm: tokenrail.LLM, cases: list[Case], _: list, max_tokens: int) -> list[Answer]:
    messages = [[{"role": "user", "content": plain_question(case)}] for case in cases]
    record = class_of(cases[0], str)
    results = llm.chat(messages, constraint=record, temperature=0, max_tokens=max_tokens)
    return [Answer.of(result.outputs[0]) for result in results]


def extract(
    kind: type, count: int, llm: tokenrail.LLM, cases: list[Case], examples: list, max_tokens: int
) -> list[Answer]:
    texts, record = [case["text"] for case in cases], class_of(cases[0], kind)
    outputs = llm.extract(texts, record, examples=examples[:count], max_tokens=max_tokens)
    return list(map(Answer.of, outputs))


def peer(
    count: int | None, run: engines.Run, cases: list[Case], examples: list, _: int
) -> list[Answer]:
    """With `count`, it gets the prompt that `extract` writes."""
    # An earlier version, which `--against` runs, has it elsewhere.
    from tokenrail.tasks.extract import Extraction

    record = class_of(cases[0], str)
    prompt = Extraction(record, examples[:count]).readers.prompt
    questions = [plain_question(c) if count is None else prompt.about(c["text"]) for c in cases]
    schema = record.model_json_schema()
    texts = run(
        [{"messages": [{"role": "user", "content": q}], "schema": schema} for q in questions]
    )
    return [Answer(_parsed(text)) for text in texts]


def _parsed(text: str) -> dict[str, Any]:
    try:
        return json.loads(text)
    except ValueError:
        return {}


SET_UPS: dict[str, Callable[..., list[Answer]]] = {
    "chat": chat,
    "extract, str": functools.partial(extract, str, 0),
    "extract, str, 4 examples": functools.partial(extract, str, EXAMPLES),
    "extract, Quote": functools.partial(extract, tokenrail.Quote, 0),
    "extract, Quote, 4 examples": functools.partial(extract, tokenrail.Quote, EXAMPLES),
    "transformers + xgrammar": functools.partial(peer, None),
    "transformers + xgrammar, extract's prompt, 4 examples": functools.partial(peer, EXAMPLES),
}


def figures(cases: list[Case], answers: list[Answer], seconds: float) -> list[str]:
    report = report_on(cases, answers)
    exact = [
        case["text"][slice(*span)].split() == record[pointer[1:]].split()
        for case, (record, _, spans) in zip(cases, answers, strict=True)
        for pointer, span in (spans or {}).items()
        if span
    ]
    spans = f"{sum(exact)} of {report.found}" if exact else ""
    return [f"{report.f1:.3f}", auroc_of(report), spans, f"{len(cases) / seconds:.2f}"]


def measure(name: str, arguments: argparse.Namespace) -> tuple[list[Case], list[Answer], float]:
    kinds = collections.defaultdict(list)
    for case in read_cases(arguments.data):
        kinds[tuple(case["fields"])].append(case)
    with contextlib.ExitStack() as stack:
        if name.startswith("transformers"):
            run = engines.run_transformers(arguments.batch, arguments, False, True)
            engine = stack.enter_context(run)
        else:
            engine = tokenrail.LLM(arguments.model, max_batch_size=arguments.batch)
            engine.extract("A warm-up", class_of({"fields": {"word": "A word"}}, tokenrail.Quote))
        cases, answers, start = [], [], time.perf_counter()
        for of_kind in kinds.values():
            examples = [(case["text"], case["expected"]) for case in of_kind[:EXAMPLES]]
            scored = of_kind[EXAMPLES : EXAMPLES + arguments.requests]
            cases += scored
            answers += SET_UPS[name](engine, scored, examples, arguments.max_tokens)
        return cases, answers, time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--data", type=Path, default=SHARED / "data" / "slots.jsonl.gz")
    parser.add_argument("--requests", type=int, default=46, help="of each kind")
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--max-tokens", type=int, default=200)
    parser.add_argument("--set-ups", nargs="+", choices=SET_UPS, default=list(SET_UPS))
    parser.add_argument("--against", metavar="COMMIT", help="also run tokenrail as it was then")
    arguments = parser.parse_args()
    print_machine("transformers", "xgrammar")

    def rows() -> Any:
        for name in arguments.set_ups:
            yield [name, *figures(*in_own_process(None, measure, name, arguments))]
            if (commit := arguments.against) and not name.startswith("transformers"):
                earlier = in_own_process(commit, measure, name, arguments)
                yield [f"{name}, at {commit}", *figures(*earlier)]

    print_table(["Set-up", "Slot F1", "AUROC", "Exact spans", "Records per second"], rows())


if __name__ == "__main__":
    main()
