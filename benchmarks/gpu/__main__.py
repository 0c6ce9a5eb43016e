"""Check the kernels and the graphs on a CUDA GPU, time them, and write a report."""

import argparse
import contextlib
import gc
import io
import json
import sys
import time
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch

from benchmarks import sampling
from benchmarks.report import print_machine, print_table

PARTS = ["sampler", "attention", "checks", "step", "passes", "extraction", "transformers"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--report", type=Path, default=Path("gpu-report.md"))
    parser.add_argument("--times", type=Path, help="write the passes' times to this JSON file")
    parser.add_argument("--layers", type=int, default=32, help="fewer, for a GPU under 40 GB")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a CUDA GPU and a CUDA build of torch.")
    from benchmarks.gpu import attention, checks, extraction, inputs, loop, passes, timing

    began, report, parts = time.perf_counter(), io.StringIO(), set(arguments.only)

    def add(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
        written = report.tell()
        with contextlib.redirect_stdout(report):
            print(f"## {title}\n")
            print_table(header, rows)
        print(f"{report.getvalue()[written:]}({time.perf_counter() - began:.0f} s)\n", flush=True)
        # After each table, so that a crash loses little.
        arguments.report.write_text(report.getvalue())

    with contextlib.redirect_stdout(report):
        print_machine("triton", "transformers", "xgrammar")
    if "sampler" in parts:
        add("Sampler", sampling.HEADER, sampling.rows("cuda", torch.bfloat16))
    if "attention" in parts:
        add("Attention, one layer", attention.HEADER, attention.rows())
        add("Attention with a shared prefix", attention.SHARED_HEADER, attention.shared_rows())
    if parts - {"sampler", "attention"}:
        tokenizer, layers = inputs.llama3_tokenizer(), arguments.layers
        model = inputs.random_model(torch.device("cuda"), tokenizer, num_hidden_layers=layers)
    if parts & {"checks", "step", "passes"}:
        size = passes.MOST_SEQUENCES
        llm = inputs.engine_for(model, tokenizer, max_batch_size=size, speculative=False)
        if "checks" in parts:
            add("Checks", checks.HEADER, checks.rows(llm, model))
        if "step" in parts:
            bandwidth = timing.bytes_per_second()
            title = f"One step of {layers} layers, with memory at {bandwidth / 1e12:.2f} TB/s"
            add(title, loop.STEP_HEADER, loop.step_rows(llm, model, bandwidth))
        if "passes" in parts:
            times = passes.measure(llm, model.config.vocab_size)
            add("One pass on the device", passes.HEADER, passes.rows(times))
            if arguments.times:
                arguments.times.write_text(json.dumps(times, indent=1) + "\n")
        del llm
        gc.collect()
    for part, rows in (("extraction", extraction.rows), ("transformers", extraction.stock_rows)):
        if part in parts:
            add("Extraction, output tokens per second", extraction.HEADER, rows(model, tokenizer))
    if checks.FAILED in report.getvalue():
        sys.exit("A check has failed.")


if __name__ == "__main__":
    main()
