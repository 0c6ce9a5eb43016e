"""How right and how fast `extract` is with 77 labels and no examples, on Banking77's test rows.

With `--baseline`, `classify` of another checkout is timed in the same run, on the first few texts.
Its prompt lists the labels before the text, so that it reads them only once.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, Literal

import tokenrail
from benchmarks.data import SHARED, read_cases
from benchmarks.report import print_machine, print_table

# It runs on the other checkout, and so uses nothing but public names.
_BASELINE = """
import json, sys, time
import tokenrail

model, labels, texts = json.load(sys.stdin)
task = f"Classify the text with one of these labels: {', '.join(labels)}."
chats = [[{"role": "user", "content": f"{task}\\n\\nText: {text}"}] for text in texts]
llm = tokenrail.LLM(model)
llm.classify([[{"role": "user", "content": f"{task}\\n\\nText: N/A"}]], labels[:2])
wall, processor = time.perf_counter(), time.process_time()
llm.classify(chats, labels)
print(json.dumps([time.perf_counter() - wall, time.process_time() - processor]))
"""


def time_baseline(checkout: Path, model: str, labels: list[str], texts: list[str]) -> list[float]:
    """The seconds of the clock and of the processor for each text."""
    done = subprocess.run(
        [sys.executable, "-c", _BASELINE],
        input=json.dumps([model, labels, texts]),
        env=os.environ | {"PYTHONPATH": str(checkout.resolve() / "src")},
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    )
    return [seconds / len(texts) for seconds in json.loads(done.stdout)]


def run_extract(model: str, labels: list[str], texts: list[str]) -> tuple[list[Any], list[float]]:
    """The labels, and the same two times. They include measuring the prior."""
    llm = tokenrail.LLM(model)
    llm.extract("Warm up", Literal["a", "b"])
    wall, processor = time.perf_counter(), time.process_time()
    outputs = llm.extract(texts, Literal[*labels])
    times = [time.perf_counter() - wall, time.process_time() - processor]
    return [output.value for output in outputs], [seconds / len(texts) for seconds in times]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--split", choices=["train", "test"], default="test")
    parser.add_argument("--texts", type=int, help="How many of the split's rows. By default all.")
    parser.add_argument("--baseline", type=Path, help="A checkout of an earlier release.")
    parser.add_argument("--baseline-texts", type=int, default=4)
    options = parser.parse_args()
    print_machine()
    cases = read_cases(SHARED / "data/labelled/banking77.jsonl.gz")
    labels = sorted({case["label"] for case in cases})
    cases = [case for case in cases if case["split"] == options.split][: options.texts]
    texts = [case["text"] for case in cases]
    found, times = run_extract(options.model, labels, texts)
    right = sum(label == case["label"] for label, case in zip(found, cases, strict=True))
    rows = [["`extract`", len(texts), f"{right / len(texts):.1%}", *(f"{t:.2f}" for t in times)]]
    if options.baseline:
        few = texts[: options.baseline_texts]
        before = time_baseline(options.baseline, options.model, labels, few)
        rows.append(["`classify` of the baseline", len(few), "", *(f"{t:.2f}" for t in before)])
        ratios = (f"{old / new:.1f}" for old, new in zip(before, times, strict=True))
        rows.append(["Ratio", "", "", *ratios])
    print_table(["", "Texts", "Right", "Seconds a text", "Processor seconds a text"], rows)


if __name__ == "__main__":
    main()
