"""What labels are worth: as many examples, and for tuning. Only test rows are scored.

The settings are the library's defaults, and so the same for every set.
"""

import argparse
import collections
import random
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import numpy as np
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression

import tokenrail
from benchmarks.data import SHARED, read_cases
from benchmarks.documents import Group, groups_of
from benchmarks.report import print_machine, print_table
from tokenrail.models.embedding import Embedder
from tokenrail.tasks.evaluation import Evaluation
from tokenrail.tasks.examples import checked_examples, schema_of_record
from tokenrail.tasks.thresholds import Judged, threshold_for
from tokenrail.tuning.run import Run
from tokenrail.tuning.tune import base_model

_SMOL = "HuggingFaceTB/SmolLM2-{}-Instruct"
_TUNED = ["snips/GetWeather", "snips/PlayMusic", "crossner/science", "crossner/music"]
_SPLITS, _PRECISION, _BINS = 200, 0.9, 10


def _pairs(group: Group) -> list[tuple[str, Any]]:
    return [(case["text"], case["expected"]) for case in group.cases]


def _loaded(model: Any) -> tokenrail.LLM:
    llm = tokenrail.LLM(model, quantization="int8", progress=False)
    llm.generate("A warm-up", max_tokens=2)
    return llm


def _figures(reports: list[Evaluation]) -> tuple[float, list[Judged]]:
    """The F1 of all the reports together, and their values, each with a case of its own number."""
    values, expected, first = [], 0, 0
    for report in reports:
        values += [value._replace(case=first + value.case) for value in report.judged()]
        expected, first = expected + report.expected, first + len(report.outputs)
    return 2 * sum(value.is_right for value in values) / (len(values) + expected), values


def calibration_error(values: list[Judged]) -> float:
    """How far the confidence is from the share that is right, on average over ten bins."""
    gaps: dict[int, float] = collections.defaultdict(float)
    for _, confidence, is_right in values:
        gaps[min(int((confidence or 0) * _BINS), _BINS - 1)] += (confidence or 0) - is_right
    return sum(map(abs, gaps.values())) / len(values)


def threshold_row(name: str, values: list[Judged]) -> list[str]:
    """Choose a threshold on half of the cases, and see whether it holds on the others."""
    cases, held, shares = sorted({value.case for value in values}), [], []
    for seed in range(_SPLITS):
        half = set(random.Random(seed).sample(cases, len(cases) // 2))
        threshold = threshold_for(_PRECISION, [value for value in values if value.case in half])
        if (least := threshold.confidence) is not None:
            rest = [value for value in values if value.case not in half]
            passed = [value.is_right for value in rest if (value.confidence or 0) >= least]
            held.append(sum(passed) >= _PRECISION * len(passed))
            shares.append(len(passed) / len(rest))
    share = f"{np.mean(shares):.0%}" if shares else ""
    return [name, str(len(values)), str(len(held)), str(len(held) - sum(held)), share]


def many_examples(arguments: argparse.Namespace, judged: dict[str, Any]) -> Iterator[list[str]]:
    llm, began = _loaded(_SMOL.format("360M")), time.process_time()
    groups = groups_of("snips", arguments.every)
    reports = [llm.evaluate(_pairs(each), each.record, examples=each.examples) for each in groups]
    seconds = (time.process_time() - began) / sum(len(group.cases) for group in groups)
    f1, judged["Snips, many examples"] = _figures(reports)
    yield ["Snips", "`extract`", f"{f1:.3f}", f"{seconds:.2f}"]

    cases = read_cases(SHARED / "data" / "labelled" / "banking77.jsonl.gz")
    train, test = (
        [(case["text"], case["label"]) for case in cases if case["split"] == split]
        for split in ("train", "test")
    )
    train, test, began = train[:770], test[:: arguments.every], time.process_time()
    report = llm.evaluate(test, Literal[*sorted({label for _, label in train})], examples=train)
    seconds = (time.process_time() - began) / len(test)
    judged["Banking77, many examples"] = report.judged()
    yield ["Banking77", "`extract`", f"{report.f1:.3f}", f"{seconds:.2f}"]

    (texts, labels), (new_texts, new_labels) = zip(*train, strict=True), zip(*test, strict=True)
    words = TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5), sublinear_tf=True).fit(texts)
    for name, vectors in (("TF-IDF", words.transform), ("all-MiniLM-L6-v2", Embedder().embed)):
        fitted = LogisticRegression(C=30, max_iter=1000).fit(vectors(texts), labels)
        right = fitted.score(vectors(new_texts), new_labels)
        yield ["Banking77", f"{name} with logistic regression", f"{right:.3f}", ""]


def _timed(llm: tokenrail.LLM, group: Group, examples: list) -> tuple[Evaluation, float]:
    """The report, and the records for each second of the processor."""
    began = time.process_time()
    report = llm.evaluate(_pairs(group), group.record, examples=examples)
    return report, len(group.cases) / (time.process_time() - began)


def tuned(arguments: argparse.Namespace, judged: dict[str, Any]) -> Iterator[list[str]]:
    for name in arguments.sets:
        data, kind = name.split("/")
        (group,) = (each for each in groups_of(data, 1) if kind in each.cases[0].values())
        schema = schema_of_record(group.record)
        examples = checked_examples(schema, group.examples)
        untuned, slow = _timed(_loaded(_SMOL.format("360M")), group, group.examples[:4])
        for loss in arguments.losses:
            with tempfile.TemporaryDirectory() as scratch:
                folder = (arguments.keep or Path(scratch)) / f"{kind}-{arguments.size}-{loss}"
                model, began = base_model(_SMOL.format(arguments.size)), time.monotonic()
                Run(model, schema, examples, folder, False, loss == "masked").finish(
                    arguments.minutes
                )
                minutes = (time.monotonic() - began) / 60
                report, fast = _timed(_loaded(folder), group, [])
            judged[f"{kind}, tuned, {loss}"] = report.judged()
            yield [
                *(name, str(len(examples)), loss, f"{minutes:.1f}", f"{untuned.f1:.2f}"),
                "{:.3f} ({:.2f} to {:.2f})".format(report.f1, *report.interval),
                *(f"{calibration_error(report.judged()):.3f}", f"{fast / slow:.1f}"),
            ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parts = ["examples", "tune"]
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--every", type=int, default=1, help="take one test row in so many")
    parser.add_argument("--sets", nargs="+", default=_TUNED, help="to tune on, as DATA/KIND")
    parser.add_argument("--size", choices=["135M", "360M"], default="135M", help="to tune")
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--losses", nargs="+", choices=["masked", "plain"], default=["masked"])
    parser.add_argument("--keep", type=Path, help="a folder for the tuned models")
    arguments = parser.parse_args()
    print_machine("peft", "scikit-learn")
    judged: dict[str, list[Judged]] = {}
    if "examples" in arguments.parts:
        print_table(["Data", "Way", "F1", "Seconds a text"], many_examples(arguments, judged))
    if "tune" in arguments.parts:
        header = ["Data", "Rows", "Loss", "Minutes in all", "F1 of 360M, 4 examples", "F1, tuned"]
        rows = list(tuned(arguments, judged))
        print_table([*header, "Calibration error", "Times the speed"], rows)
    header = ["Values of", "Values", f"Thresholds in {_SPLITS} splits", "Broken", "Share that pass"]
    print_table(header, (threshold_row(*each) for each in judged.items()))


if __name__ == "__main__":
    main()
