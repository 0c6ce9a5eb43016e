"""Valid records per second on the extraction workload, beside other engines.

Each engine runs in a process of its own, one after the other, greedy and with equal threads.
"""

import argparse
import collections
import itertools
import json
import resource
import time
from pathlib import Path
from typing import Any, NamedTuple

import jsonschema
import tokenizers

from benchmarks import engines
from benchmarks.data import EXTRACTION, SMOL, public_text, read_cases
from benchmarks.report import plot_bars, print_machine, print_table
from benchmarks.versions import in_own_process

BATCH_SIZES = (1, 16)
_WARMING = [{"role": "user", "content": "Make up a short record as JSON."}]


class Measurement(NamedTuple):
    valid: int
    valid_per_second: float
    right_share: float
    peak_megabytes: float


def record_of(text: str, schema: dict[str, Any]) -> Any:
    try:
        record = json.loads(text)
        jsonschema.validate(record, schema, format_checker=jsonschema.FormatChecker())
    except (ValueError, jsonschema.ValidationError):
        return None
    return record


def is_same(found: Any, expected: Any) -> bool:
    """Case does not count, as the texts begin sentences with some of the values."""
    return json.dumps(found).lower() == json.dumps(expected).lower()


def as_documents(requests: list[dict[str, Any]], tokens: int) -> list[dict[str, Any]]:
    """Each comes after a passage of its own."""
    tokenizer = tokenizers.Tokenizer.from_pretrained(SMOL)
    ids = tokenizer.encode(public_text()).ids
    passages = (tokenizer.decode(ids[at : at + tokens]) for at in range(0, len(ids), tokens))
    return [
        each | {"messages": [{"role": "user", "content": f"{passage}\n\n{text}"}]}
        for each, passage in zip(requests, passages, strict=False)
        for text in [each["messages"][0]["content"]]
    ]


def measure(name: str, batch: int, arguments: argparse.Namespace) -> Measurement:
    cases = read_cases(arguments.data)
    requests = cases[: arguments.requests * batch] * arguments.repeat
    if arguments.document_tokens:
        requests = as_documents(requests, arguments.document_tokens)
    with engines.ENGINES[name](batch, arguments) as run:
        # Other texts than the timed ones, of which no engine's cache may know.
        run([each | {"messages": _WARMING} for each in cases[:4]])
        start = time.perf_counter()
        texts = run(requests)
        seconds = time.perf_counter() - start
    records = [record_of(text, each["schema"]) for text, each in zip(texts, requests, strict=True)]
    right = [
        is_same((record or {}).get(key), expected)
        for record, each in zip(records, requests, strict=True)
        for key, expected in each["expected"].items()
    ]
    valid = sum(record is not None for record in records)
    is_server = "llama.cpp" in name or name == "http"
    who = resource.RUSAGE_CHILDREN if is_server else resource.RUSAGE_SELF
    peak = resource.getrusage(who).ru_maxrss / 1024
    return Measurement(valid, valid / seconds, sum(right) / len(right), peak)


def measure_apart(name: str, batch: int, arguments: argparse.Namespace) -> Measurement:
    name, _, commit = name.partition("@")
    return in_own_process(commit, measure, name, batch, arguments)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--config", type=Path, help="a config file, for tokenrail")
    parser.add_argument("--data", type=Path, default=EXTRACTION)
    parser.add_argument("--requests", type=int, default=16, help="for each place in the batch")
    parser.add_argument("--repeat", type=int, default=1, help="run the requests this many times")
    parser.add_argument("--max-tokens", type=int, default=160)
    parser.add_argument("--batch", type=int, nargs="+", default=list(BATCH_SIZES))
    parser.add_argument("--engines", nargs="+", choices=engines.ENGINES)
    parser.add_argument("--against", metavar="COMMIT", help="also run tokenrail as it was then")
    parser.add_argument("--rounds", type=int, default=1, help="take the best of this many, in turn")
    parser.add_argument("--llama-server", help="llama.cpp's server program")
    parser.add_argument("--llama-flags", default="", help="more flags for it")
    parser.add_argument("--ik-server", help="ik_llama.cpp's server program")
    parser.add_argument("--ik-flags", default="", help="more flags for it")
    parser.add_argument("--openvino-properties", default="{}", help="as JSON")
    parser.add_argument("--gguf", help="run this file, beside llama.cpp and OpenVINO GenAI")
    parser.add_argument("--document-tokens", type=int, default=0, help="put before each request")
    parser.add_argument("--plot", type=Path)
    arguments = parser.parse_args()
    print_machine("transformers", "xgrammar")
    usual = engines.COMPARED_ON_GGUF if arguments.gguf else engines.COMPARED
    names = arguments.engines or [
        *usual,
        *(engines.COMPARED_WITH_IK if arguments.ik_server else []),
    ]
    if not arguments.llama_server and any(name.startswith("llama.cpp") for name in names):
        parser.error("Give --llama-server, or --engines without llama.cpp.")
    if not arguments.ik_server and any(name.startswith("ik_") for name in names):
        parser.error("Give --ik-server, or --engines without ik_llama.cpp.")
    names += [f"tokenrail@{arguments.against}"] if arguments.against else []
    runs: dict[tuple[str, int], list[Measurement]] = collections.defaultdict(list)
    for _, batch, name in itertools.product(range(arguments.rounds), arguments.batch, names):
        runs[name, batch].append(measure_apart(name, batch, arguments))
    results = {
        name: {b: max(runs[name, b], key=lambda m: m.valid_per_second) for b in arguments.batch}
        for name in names
    }

    def rows() -> Any:
        for name, own in results.items():
            for batch, found in own.items():
                speed, right = f"{found.valid_per_second:.2f}", f"{found.right_share:.1%}"
                yield name, batch, found.valid, speed, right, f"{found.peak_megabytes:,.0f}"

    print_table(["Engine", "Batch", "Valid", "Valid per second", "Right fields", "Peak MB"], rows())
    if arguments.plot:
        panels = {
            f"Valid records per second, batch {batch}": {
                name: own[batch].valid_per_second for name, own in results.items()
            }
            for batch in arguments.batch
        }
        plot_bars(panels, arguments.plot, lambda name: name.startswith("tokenrail"))


if __name__ == "__main__":
    main()
