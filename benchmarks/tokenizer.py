"""Encoding through a plugin, and getting a 128k vocabulary ready for masks."""

import time
import timeit

import llguidance.hf
import numpy as np
import tokenizers
import transformers

import tokenrail
from benchmarks.data import EXTRACTION, llama3_folder, read_cases
from benchmarks.report import print_machine, print_table


def first_mask(tokenizer: object) -> None:
    matcher = tokenrail.compile_constraint(tokenrail.Regex("a"), tokenizer).matcher()
    matcher.fill_bitmask(np.zeros((1, 4008), np.int32), 0)


def main() -> None:
    print_machine("tokenizers", "llguidance")
    folder = llama3_folder()
    plugin = tokenrail.load_tokenizer(folder, custom_tokenizer="glm_moe_dsa")
    bare = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    short = [each["messages"][0]["content"] for each in read_cases(EXTRACTION)]
    rows = []
    for name, texts in (
        ("Encode 64 short texts", short),
        ("Encode one long text", ["\n".join(short) * 10]),
    ):
        calls = (plugin.encode, lambda text: bare.encode(text, add_special_tokens=False).ids)
        times = [
            min(timeit.repeat(lambda c=call, t=texts: list(map(c, t)), number=1, repeat=30))
            for call in calls
        ]
        rows.append((name, "tokenizers", *times))
    first_mask(plugin)
    times = []
    for prepare in (first_mask, llguidance.hf.from_tokenizer):
        loaded, began = transformers.AutoTokenizer.from_pretrained(folder), time.perf_counter()
        prepare(loaded)
        times.append(time.perf_counter() - began)
    rows.append(("Ready for masks", "llguidance", *times))
    print_table(
        ["Task", "Peer", "tokenrail (ms)", "Peer (ms)", "Ratio"],
        (
            [task, peer, f"{1e3 * a:.1f}", f"{1e3 * b:.1f}", f"{a / b:.2f}x"]
            for task, peer, a, b in rows
        ),
    )


if __name__ == "__main__":
    main()
