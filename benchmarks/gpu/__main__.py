"""Check the kernels and graphs on this GPU, time them beside the stock ones, and write a report."""

import argparse
import contextlib
import io
import sys
import time
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch
import transformers

from benchmarks import sampling
from benchmarks.report import print_machine, print_table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--report", type=Path, default=Path("gpu-report.md"))
    parser.add_argument("--layers", type=int, default=32, help="fewer, for a GPU under 40 GB")
    parser.add_argument("--tokenizer", help="a hub name or a folder, in place of a made-up one")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a CUDA GPU and a CUDA build of torch.")
    from benchmarks.gpu import attention, checks, inputs, loop, timing

    began, report = time.perf_counter(), io.StringIO()

    def add(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
        """The file is written after each part, so a failure keeps the earlier ones."""
        rows, start = list(rows), report.tell()
        with contextlib.redirect_stdout(report):
            print(f"## {title}\n")
            print_table(header, rows)
        arguments.report.write_text(report.getvalue(), encoding="utf-8")
        print(report.getvalue()[start:], flush=True)

    with contextlib.redirect_stdout(report):
        print_machine("triton", "transformers", "xgrammar")
    source = arguments.tokenizer or inputs.tokenizer_folder()
    tokenizer = transformers.AutoTokenizer.from_pretrained(source, padding_side="left")
    bandwidth = timing.bytes_per_second()
    model = inputs.random_model(torch.device("cuda"), arguments.layers, tokenizer)
    llm = inputs.engine_for(model, tokenizer, max_batch_size=128, max_seq_len=512)

    add("Checks", checks.HEADER, checks.rows(llm, model))
    add("Sampler", sampling.HEADER, sampling.rows("cuda", torch.bfloat16))
    add("Attention, one layer", attention.HEADER, attention.rows())
    title = f"One step of {arguments.layers} layers, with memory at {bandwidth / 1e12:.2f} TB/s"
    add(title, loop.STEP_HEADER, loop.step_rows(llm, model, bandwidth))
    title = f"Extraction, with {len(tokenizer):,} tokens in the vocabulary"
    add(title, loop.RECORD_HEADER, loop.record_rows(llm, model, tokenizer))
    print(f"Wrote {arguments.report} in {time.perf_counter() - began:.0f} s.")
    if checks.FAILED in report.getvalue():
        sys.exit("A check has failed.")


if __name__ == "__main__":
    main()
