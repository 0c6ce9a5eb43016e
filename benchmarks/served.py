"""Slot F1 of `extract` on a model behind a server, and whether each valid record really is."""

import argparse
import collections
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jsonschema

import tokenrail
from benchmarks import slots
from benchmarks.data import SHARED, SMOL, read_cases
from benchmarks.report import print_table
from benchmarks.scores import Answer

SLOTS = SHARED / "data" / "slots.jsonl.gz"
HEADER = ["Model", "Slot F1", "AUROC", "Exact spans", "Valid", "Wrongly called valid"]
MAX_TOKENS = 200


def is_sound(output: Any, record: Any, text: str) -> bool:
    """Judge a record of quotes with no code of tokenrail's."""
    try:
        value = json.loads(output.text)
        jsonschema.validate(value, record.model_json_schema() | {"additionalProperties": False})
    except (ValueError, jsonschema.ValidationError):
        return False
    return all(quote is None or (quote and quote in text) for quote in value.values())


def extracted(llm: tokenrail.LLM, data: Path, requests: int) -> Iterator[tuple[Any, Any, Any]]:
    """Each scored case, with its class and its output."""
    kinds = collections.defaultdict(list)
    for case in read_cases(data):
        kinds[tuple(case["fields"])].append(case)
    for cases in kinds.values():
        examples = [(case["text"], case["expected"]) for case in cases[: slots.EXAMPLES]]
        scored, record = (
            cases[slots.EXAMPLES :][:requests],
            slots.class_of(cases[0], tokenrail.Quote),
        )
        texts = [case["text"] for case in scored]
        outputs = llm.extract(texts, record, examples=examples, max_tokens=MAX_TOKENS)
        yield from ((case, record, output) for case, output in zip(scored, outputs, strict=True))


def row(name: str, llm: tokenrail.LLM, requests: int, data: Path = SLOTS) -> list[Any]:
    cases, records, outputs = zip(*extracted(llm, data, requests), strict=True)
    f1, auroc, spans, _ = slots.figures(list(cases), list(map(Answer.of, outputs)), 1)
    verdicts = [
        is_sound(output, record, case["text"])
        for case, record, output in zip(cases, records, outputs, strict=True)
        if output.valid
    ]
    return [name, f1, auroc, spans, f"{len(verdicts)} of {len(cases)}", verdicts.count(False)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--base-url", help="without it, the model is loaded here")
    parser.add_argument("--server", help="treat it as this kind of server, such as openai")
    parser.add_argument("--data", type=Path, default=SLOTS)
    parser.add_argument("--requests", type=int, default=4, help="of each kind")
    parser.add_argument("--batch", type=int, default=8)
    arguments = parser.parse_args()
    llm = tokenrail.LLM(
        arguments.model,
        base_url=arguments.base_url,
        max_batch_size=arguments.batch,
        model_kwargs={"server": arguments.server} if arguments.server else None,
    )
    print_table(HEADER, [row(arguments.model, llm, arguments.requests, arguments.data)])


if __name__ == "__main__":
    main()
