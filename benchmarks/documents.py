"""`extract` on real documents, beside the plain way: the same prompt, under the schema alone.

The examples are the first train rows of each kind, and only test rows are scored. F1 is that of
`evaluate`: over distinct pairs of a field and a value, whatever the case and the white space.
"""

import argparse
import collections
import datetime
import itertools
import json
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from html import escape
from pathlib import Path
from typing import Any, NamedTuple

import pydantic

import tokenrail
from benchmarks.data import SHARED, read_cases
from benchmarks.report import print_machine, print_table
from benchmarks.scores import Answer, auroc_of, report_on
from benchmarks.versions import in_own_process

Case = dict[str, Any]

_EXAMPLES, _JOINED = 4, 16
# The plain way's budget, which is enough for every expected record.
_MAX_TOKENS = 400
_PAGE_CHARACTERS = 2000


class Contract(pydantic.BaseModel):
    document_name: tokenrail.Quote | None = pydantic.Field(
        None, description="The name of the contract"
    )
    parties: list[tokenrail.Quote] = pydantic.Field(
        [], description="The two or more parties who signed the contract"
    )
    agreement_date: datetime.date | None = pydantic.Field(
        None, description="The date of the contract"
    )
    governing_law: tokenrail.Quote | None = pydantic.Field(
        None, description="Which state/country's law governs the interpretation of the contract?"
    )


class Group(NamedTuple):
    """Test rows that have the same fields, with their class and their examples."""

    record: type[pydantic.BaseModel]
    examples: list[tuple[str, Any]]
    cases: list[Case]


def groups_of(name: str, every: int) -> list[Group]:
    by_fields = collections.defaultdict(list)
    for case in read_cases(SHARED / "data" / "labelled" / f"{name}.jsonl.gz"):
        by_fields[tuple(case["fields"].items())].append(case)
    kind, default = (
        (tokenrail.Quote | None, None)
        if name in ("sroie", "snips")
        else (list[tokenrail.Quote], [])
    )
    groups = []
    for fields, cases in by_fields.items():
        described: Any = {
            key: (kind, pydantic.Field(default, description=text)) for key, text in fields
        }
        examples = [(case["text"], case["expected"]) for case in cases if case["split"] == "train"]
        tested = [case for case in cases if case["split"] == "test"][::every]
        groups.append(Group(pydantic.create_model("Record", **described), examples, tested))
    return groups


def _plain(value: Any) -> str:
    return "".join(str(value).casefold().split())


def extract(llm: Any, texts: list[Any], record: Any, examples: list) -> list[Answer]:
    return list(map(Answer.of, llm.extract(texts, record, examples=examples)))


def plain_way(llm: Any, texts: list[str], record: Any, examples: list) -> list[Answer]:
    """The schema has strings in place of quotes, as it would in any other library."""
    from tokenrail.tasks.extract import Extraction

    prompt = Extraction(record, examples).readers.prompt
    schema = json.loads(json.dumps(record.model_json_schema()).replace('"x-quote": true', '"x": 0'))
    chats = [[{"role": "user", "content": prompt.about(text)}] for text in texts]
    fitting = [chat for chat in chats if _fits(llm, chat)]
    results = iter(
        llm.chat(fitting, constraint=schema, temperature=0, max_tokens=_MAX_TOKENS)
        if fitting
        else []
    )
    return [
        Answer.of(next(results).outputs[0]) if chat in fitting else Answer(None) for chat in chats
    ]


def _fits(llm: Any, chat: list[dict[str, str]]) -> bool:
    return (
        len(llm.tokenizer.encode(chat[0]["content"])) + _MAX_TOKENS < llm._model.abilities.context
    )


WAYS: dict[str, Callable[..., list[Answer]]] = {"extract": extract, "plain": plain_way}


def _loaded(arguments: argparse.Namespace) -> Any:
    llm = tokenrail.LLM(arguments.model, quantization=arguments.quantization)
    llm.extract("A warm-up in Oslo", Contract)
    return llm


def _joined(cases: list[Case]) -> list[Case]:
    """Each 16 cases as one text."""
    joined = []
    for start in range(0, len(cases) - _JOINED + 1, _JOINED):
        some, expected = cases[start : start + _JOINED], collections.defaultdict(list)
        for name, values in itertools.chain(*(case["expected"].items() for case in some)):
            expected[name] += values
        joined.append({"text": " ".join(case["text"] for case in some), "expected": expected})
    return joined


def _figures(cases: list[Case], answers: list[Answer], seconds: float) -> list[str]:
    report = report_on(cases, answers)
    scores = [f"{report.f1:.3f}", f"{report.precision:.2f}", auroc_of(report)]
    return [str(len(cases)), *scores, f"{seconds / len(cases):.2f}"]


def measure(
    name: str, way: Callable[..., Any], count: int, arguments: argparse.Namespace
) -> tuple[list[Case], list[Answer], float]:
    """The cases of a data set, their answers with so many examples, and the seconds."""
    llm, cases, answers = _loaded(arguments), [], []
    began = time.process_time()
    for record, examples, tested in groups_of(name.removeprefix("joined "), arguments.every):
        tested = _joined(tested) if name.startswith("joined") else tested
        cases += tested
        answers += way(llm, [case["text"] for case in tested], record, examples[:count])
    return cases, answers, time.process_time() - began


def _is_right_about(name: str, value: str, case: Case) -> bool:
    """Whether a contract's value is one of its labelled spans, or says what its answer does."""
    answer = case["answers"].get(name, "")
    if name == "agreement_date":
        day = datetime.date.fromisoformat(value)
        return answer == f"{day.month}/{day.day}/{day:%y}"
    if name == "governing_law":
        return bool(answer) and any(_plain(each) in value for each in answer.split(";"))
    return value in map(_plain, case["expected"].get(name, []))


def _values_of(value: Any) -> set[str]:
    return {_plain(each) for each in (value if isinstance(value, list) else [value]) if each}


def _one_by_one(
    way: Callable[..., Any], llm: Any, record: Any, cases: list[Case]
) -> Iterator[Answer]:
    """Answer each contract alone, and log it: read whole and together, they fill 10 GB of cache."""
    for number, case in enumerate(cases, 1):
        began = time.process_time()
        (answer,) = way(llm, [case["text"]], record, [])
        spent = f"{len(case['text']):,} characters in {time.process_time() - began:.0f} s"
        print(f"{number} of {len(cases)}: {spent}, {answer.record}", file=sys.stderr, flush=True)
        yield answer


def measure_contracts(way: Callable[..., Any], arguments: argparse.Namespace) -> list[str]:
    (cases,) = [group.cases for group in groups_of("cuad", arguments.every)]
    fields: Any = {
        name: (field.annotation, field)
        for name, field in Contract.model_fields.items()
        if name in arguments.contract_fields
    }
    record = pydantic.create_model("Contract", **fields)
    answers = list(_one_by_one(way, _loaded(arguments), record, cases))
    row = [f"{sum(answer.record is not None for answer in answers)} of {len(cases)}"]
    for name in arguments.contract_fields:
        given = [
            (value, case)
            for case, answer in zip(cases, answers, strict=True)
            for value in _values_of((answer.record or {}).get(name))
        ]
        right = sum(_is_right_about(name, value, case) for value, case in given)
        wanted = sum(
            len(set(map(_plain, case["expected"].get(name, []))))
            if name == "parties"
            else name in case["answers"]
            for case in cases
        )
        row.append(f"{2 * right / (len(given) + wanted):.2f}")
    return row


def _write_pdf(path: Path, pages: int) -> None:
    """Print pages of CUAD's contracts with Chromium."""
    text = " ".join(" ".join(case["text"] for case in groups_of("cuad", 1)[0].cases).split())
    starts = range(0, pages * _PAGE_CHARACTERS, _PAGE_CHARACTERS)
    shown = (
        f'<p style="break-after: page">{escape(text[at : at + _PAGE_CHARACTERS])}' for at in starts
    )
    (page := path.with_suffix(".html")).write_text('<meta charset="utf-8">' + "".join(shown))
    flags = ["--headless", "--no-sandbox", "--no-pdf-header-footer", f"--print-to-pdf={path}"]
    subprocess.run(["chromium", *flags, page.as_uri()], check=True, capture_output=True)


def measure_pdf(path: Path, arguments: argparse.Namespace) -> tuple[float, float]:
    """The seconds for one file, and the process's peak memory in MB."""
    llm, began = _loaded(arguments), time.process_time()
    (output,) = llm.extract([path], Contract, progress=False)
    assert output.valid, output.error
    return time.process_time() - began, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def _pdf_rows(arguments: argparse.Namespace) -> Iterator[list[str]]:
    with tempfile.TemporaryDirectory() as folder:
        for pages in (30, 300):
            _write_pdf(path := Path(folder, f"{pages}.pdf"), pages)
            yield [
                str(pages),
                *(f"{each:,.0f}" for each in in_own_process(None, measure_pdf, path, arguments)),
            ]


def _ways(arguments: argparse.Namespace) -> Iterator[tuple[str, str | None, Callable[..., Any]]]:
    """The label, the commit and the function of each way that was asked for."""
    yield from ((way, None, WAYS[way]) for way in arguments.ways)
    if arguments.against:
        yield f"extract at {arguments.against}", arguments.against, extract


def _rows(names: list[str], arguments: argparse.Namespace) -> Iterator[list[str]]:
    for name, count in itertools.product(names, arguments.examples):
        for label, commit, way in _ways(arguments):
            yield [
                name,
                str(count),
                label,
                *_figures(*in_own_process(commit, measure, name, way, count, arguments)),
            ]


def main() -> None:
    sets = ["crossner", "joined crossner", "uner-zh", "ncbi-disease", "sroie"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--quantization", default="int8")
    parser.add_argument(
        "--parts", nargs="+", choices=[*sets, "cuad", "pdf"], default=[*sets, "cuad", "pdf"]
    )
    parser.add_argument("--examples", type=int, nargs="+", default=[0, _EXAMPLES])
    parser.add_argument("--ways", nargs="*", choices=WAYS, default=list(WAYS))
    parser.add_argument("--every", type=int, default=1, help="take one test row in so many")
    parser.add_argument("--against", metavar="COMMIT", help="also run tokenrail as it was then")
    fields = list(Contract.model_fields)
    parser.add_argument("--contract-fields", nargs="+", choices=fields, default=fields)
    arguments = parser.parse_args()
    print_machine()
    if names := [name for name in arguments.parts if name in sets]:
        header = ["Data", "Examples", "Way", "Texts", "F1", "Precision", "AUROC", "Seconds a text"]
        print_table(header, _rows(names, arguments))
    if "cuad" in arguments.parts:
        rows = (
            [label, *in_own_process(commit, measure_contracts, way, arguments)]
            for label, commit, way in _ways(arguments)
        )
        print_table(["Way", "Records", *arguments.contract_fields], rows)
    if "pdf" in arguments.parts:
        print_table(["Pages", "Seconds", "Peak MB"], _pdf_rows(arguments))


if __name__ == "__main__":
    main()
