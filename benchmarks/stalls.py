"""How long a cheap request takes on a real server, beside requests that are costly to get ready.

The model is tiny and has random weights, so that all of the time is the server's own.
"""

import argparse
import contextlib
import itertools
import json
import socket
import statistics
import sys
import tempfile
import time
import urllib.parse
import urllib.request
from collections.abc import Iterator
from typing import Any

from benchmarks.data import save_random_model
from benchmarks.engines import local_server
from benchmarks.report import print_machine, print_table

CHEAP = {"prompt": "a", "max_tokens": 8}
UNIQUE = {"type": "array", "minItems": 100_000, "uniqueItems": True}
COSTLY: dict[str, dict[str, Any]] = {
    "A prompt of 3.6 MB": {"prompt": "lorem ipsum " * 300_000},
    "The same, with `truncate_prompt_tokens`": {
        "prompt": "lorem ipsum " * 300_000,
        "truncate_prompt_tokens": 100,
    },
    "An ambiguous grammar": {"guided_grammar": "root ::= root root | [a-z ]", "max_tokens": 2000},
    "`minItems: 100000` with `uniqueItems`": {"guided_json": UNIQUE},
}


@contextlib.contextmanager
def under_way(address: str, body: dict[str, Any]) -> Iterator[None]:
    """Send a request and never read its answer. Leaving cancels it."""
    data, parts = json.dumps(CHEAP | body).encode(), urllib.parse.urlsplit(address)
    head = "POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Type: application/json\r\n"
    with socket.create_connection((parts.hostname, parts.port)) as connection:
        connection.sendall(f"{head}Content-Length: {len(data)}\r\n\r\n".encode() + data)
        yield


def cheap_seconds(address: str, duration: float) -> list[float]:
    request = urllib.request.Request(
        f"{address}/v1/completions",
        json.dumps(CHEAP).encode(),
        {"Content-Type": "application/json"},
    )
    times = [time.perf_counter()]
    while times[-1] - times[0] < duration:
        urllib.request.urlopen(request).read()
        times.append(time.perf_counter())
    return [after - before for before, after in itertools.pairwise(times)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=3, help="of cheap requests, for each case")
    parser.add_argument("--model", help="in place of the tiny one")
    arguments = parser.parse_args()
    print_machine()
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        model = arguments.model or save_random_model(folder)
        with local_server(
            [sys.executable, "-m", "tokenrail", "serve", "--model", model]
        ) as address:
            for name, body in {"Another cheap one": {}, **COSTLY}.items():
                with under_way(address, body):
                    seconds = cheap_seconds(address, arguments.seconds)
                rows.append([name, f"{statistics.median(seconds):.3f}", f"{max(seconds):.3f}"])
    print_table(["Beside", "Median (s)", "Slowest (s)"], rows)


if __name__ == "__main__":
    main()
