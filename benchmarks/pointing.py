"""Numbers and dates: how many of the present ones are right, and of the absent ones invented.

The documents are generated (see pointing_set/), or are SROIE's receipts. The plain way has the
same model, prompt and examples, under the schema alone.
"""

import argparse
import collections
import datetime
import re
import time
from collections.abc import Iterator
from decimal import Decimal
from typing import Any, NamedTuple

import pydantic
from dateutil import parser as date_parser

import tokenrail
from benchmarks.data import SHARED, read_cases
from benchmarks.pointing_set.generate import CURRENCIES, Case, cases_of, record_of, templates
from benchmarks.report import print_machine, print_table
from benchmarks.scores import auroc
from tokenrail.tasks.extract import Extraction

HEADER = ["Way", "Examples", "Right", "Invented", "Right spans", "AUROC", "CPU seconds a text"]


class Workload(NamedTuple):
    record: type[pydantic.BaseModel]
    cases: list[Case]
    examples: list[Case]


class Receipt(pydantic.BaseModel):
    date: datetime.date | None = pydantic.Field(None, description="Date of the receipt")
    total: Decimal | None = pydantic.Field(None, description="Total amount to pay")


def generated(split: str, count: int, examples: int) -> Iterator[Workload]:
    for kind, template in templates(split).items():
        cases = cases_of(template, count, f"{split} {kind}")
        shown = cases_of(template, examples, f"{split} {kind} examples")
        yield Workload(record_of(template), cases, shown)


def receipts(split: str, count: int, examples: int) -> Iterator[Workload]:
    """The examples are the last of the train rows, and are never scored."""
    cases = collections.defaultdict(list)
    for row in read_cases(SHARED / "data" / "labelled" / "sroie.jsonl.gz"):
        day, total = row["expected"]["date"], row["expected"]["total"]
        # The receipts are from Malaysia, where the day comes first unless the year does.
        expected = {"date": date_parser.parse(day, dayfirst=not day[:4].isdecimal()).date()}
        expected |= {"total": Decimal(re.sub(r"[^-\d.]", "", total))} if total else {}
        cases[row["split"]].append(Case("", row["text"], expected, {}))
    shown = [cases["train"].pop() for _ in range(examples)]
    yield Workload(Receipt, cases[split][:count], shown)


def outputs_of(llm: tokenrail.LLM, way: str, workload: Workload) -> list[tokenrail.Output]:
    texts = [case.text for case in workload.cases]
    examples = [(case.text, case.expected) for case in workload.examples]
    if way == "extract":
        return llm.extract(texts, workload.record, examples=examples)
    prompt = Extraction(workload.record, examples).readers.prompt
    messages = [[{"role": "user", "content": prompt.about(text)}] for text in texts]
    results = llm.chat(messages, constraint=workload.record, temperature=0, max_tokens=128)
    return [result.outputs[0] for result in results]


def figures(pairs: list[tuple[Case, dict[str, Any], dict[str, Any]]]) -> list[str]:
    """Each pair has a case, the value of each field, and the reports on them."""
    right, invented, spans, scored = [], [], [], []
    for case, values, reports in pairs:
        for name, value in values.items():
            is_right, report = value == case.expected.get(name), reports.get(f"/{name}")
            if name in case.expected:
                right.append(is_right)
            else:
                invented.append(not is_right)
            if value is not None and report:
                scored.append((report.confidence, is_right))
                if is_right and report.span and (own := case.spans.get(name)):
                    spans.append(report.span[0] < own[1] and own[0] < report.span[1])
    has_both = len({is_right for _, is_right in scored}) == 2
    return [*map(_share, (right, invented, spans)), f"{auroc(scored):.2f}" if has_both else ""]


def _share(flags: list[bool]) -> str:
    return f"{sum(flags) / len(flags):.0%} of {len(flags)}" if flags else ""


def rows(llm: tokenrail.LLM, way: str, examples: int, workloads: list[Workload]) -> Iterator[list]:
    """The figures of all the documents, and then of each locale's."""
    pairs, start = [], time.process_time()
    for workload in workloads:
        absent = dict.fromkeys(workload.record.model_fields)
        for case, output in zip(workload.cases, outputs_of(llm, way, workload), strict=True):
            pairs.append((case, dict(output.value) if output.valid else absent, output.fields))
    yield [way, examples, *figures(pairs), f"{(time.process_time() - start) / len(pairs):.1f}"]
    for locale in CURRENCIES if way == "extract" else ():
        if own := [pair for pair in pairs if pair[0].locale == locale]:
            yield [f"{way}, {locale}", examples, *figures(own), ""]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--quantization", default="int8")
    parser.add_argument("--data", choices=["generated", "sroie"], default="generated")
    parser.add_argument("--split", choices=["train", "test"], default="test")
    parser.add_argument("--texts", type=int, default=10, help="of each kind")
    parser.add_argument("--examples", type=int, nargs="+", default=[0, 4])
    parser.add_argument(
        "--ways", nargs="+", choices=["extract", "plain"], default=["extract", "plain"]
    )
    arguments = parser.parse_args()
    print_machine()
    llm = tokenrail.LLM(arguments.model, quantization=arguments.quantization)
    llm.extract("A warm-up on 3 May 2014", Receipt)
    data = generated if arguments.data == "generated" else receipts
    print_table(
        HEADER,
        (
            row
            for way in arguments.ways
            for count in arguments.examples
            for row in rows(llm, way, count, list(data(arguments.split, arguments.texts, count)))
        ),
    )


if __name__ == "__main__":
    main()
