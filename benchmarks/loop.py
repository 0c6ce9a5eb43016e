"""What a constraint does to tokens per second, and what a shared system prompt costs."""

import argparse
import time
from pathlib import Path
from typing import Any

import tokenrail
from benchmarks.data import EXTRACTION, read_cases
from benchmarks.report import plot_bars, print_machine, print_table

SYSTEM_TOKENS = 500
RULE = (
    "You turn short texts into JSON records. Copy names, numbers and dates exactly as they stand. "
)


def run(
    llm: Any, conversations: list[Any], schemas: Any, max_tokens: int = 160
) -> tuple[float, int]:
    """The seconds, and the output tokens."""
    llm.reset_prefix_cache()
    began = time.perf_counter()
    results = llm.chat(conversations, constraint=schemas, temperature=0, max_tokens=max_tokens)
    return time.perf_counter() - began, sum(len(result.outputs[0].token_ids) for result in results)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--plot", type=Path)
    arguments = parser.parse_args()
    print_machine()
    requests = read_cases(EXTRACTION)
    conversations, schemas = (
        [request[key] for request in requests] for key in ("messages", "schema")
    )
    speeds, times = {}, {}
    for batch in (1, 16):
        llm = tokenrail.LLM(arguments.model, max_batch_size=batch)
        run(llm, conversations[:4], schemas[:4])
        system = llm.tokenizer.decode(llm.tokenizer.encode(RULE * SYSTEM_TOKENS)[:SYSTEM_TOKENS])
        longer = [[{"role": "system", "content": system}, *messages] for messages in conversations]
        seconds, tokens = run(llm, conversations, schemas)
        times[f"Batch {batch}"] = seconds
        times[f"Batch {batch}, {SYSTEM_TOKENS}-token system prompt"] = run(llm, longer, schemas)[0]
        if batch == 1:
            free_seconds, free_tokens = run(llm, conversations, None, tokens // len(requests))
            speeds = {"No constraint": free_tokens / free_seconds, "JSON Schema": tokens / seconds}
    panels = {"Output tokens per second, batch 1": speeds, "Seconds for 64 requests": times}
    for title, figures in panels.items():
        print_table(["", title], ([name, f"{figure:.1f}"] for name, figure in figures.items()))
    if arguments.plot:
        plot_bars(panels, arguments.plot, lambda name: "Schema" in name or "system" in name)


if __name__ == "__main__":
    main()
