"""GGUF files with no constraint and no speculation, beside llama.cpp's own tools."""

import argparse
import functools
import json
import math
import re
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

import tokenrail
from benchmarks.data import SMOL, public_text
from benchmarks.report import print_machine, print_table
from benchmarks.versions import in_own_process

_READ, _WRITTEN, _ROUNDS = 512, 128, 3
PERPLEXITY_HEADER = ["File", "tokenrail", "llama.cpp", "Difference", "Exact"]


def _seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def run(*command: object) -> str:
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError(f"{command[0]} failed: {done.stderr[-2000:]}")
    return done.stdout + "\0" + done.stderr


def memory_rate() -> float:
    """Bytes a second, of the faster of two ways to read a gigabyte on all threads."""
    # numpy asks for huge pages, as the weights have.
    values = torch.from_numpy(np.ones(1 << 28, np.float32))
    ways = (values.sum, lambda: values.view(-1, 4096) @ values[:4096])
    return values.nbytes / min(_seconds(way) for way in ways for _ in range(5))


def arithmetic_rate() -> float:
    """Products of bytes a second, in oneDNN's product of matrices, which has no scales to apply."""
    ones = torch.ones(2048, 2048, dtype=torch.int8)
    return 2048**3 / min(_seconds(lambda: torch._int_mm(ones, ones)) for _ in range(20))


def own_rates(llm: Any) -> list[float]:
    def seconds(prompt: list[int], count: int) -> float:
        llm.reset_prefix_cache()
        options = {"max_tokens": count, "min_tokens": count, "temperature": 0}
        return _seconds(lambda: llm.generate([prompt], **options))

    prompt = list(range(100, 100 + _READ))
    # llama-bench warms up too.
    seconds(prompt, 1)
    return [_READ / seconds(prompt, 1), _WRITTEN / seconds([100], _WRITTEN)]


def peer_rates(tools: Path, path: Path, *settings: str) -> np.ndarray:
    """The best rates of `llama-bench` over the settings, which may list several values."""
    sizes = ["-p", _READ, "-n", _WRITTEN, "-r", 1, "-t", torch.get_num_threads(), *settings]
    report = run(tools / "llama-bench", "-m", path, *sizes, "-o", "json").partition("\0")[0]
    return np.reshape([each["avg_ts"] for each in json.loads(report)], (-1, 2)).max(axis=0)


def _own_round(path: Path) -> list[float]:
    """The two rates, and the process's peak memory in bytes."""
    rates = own_rates(tokenrail.LLM(path, backend="cpu", speculative=False))
    return [*rates, 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss]


def _ik_rates(tools: Path, path: Path) -> np.ndarray:
    """The best with and without repacking, or 0 for an architecture that it lacks."""
    try:
        return np.max([peer_rates(tools, path, "-rtr", each) for each in "01"], axis=0)
    except RuntimeError as error:
        if "failed to load model" not in str(error):
            raise
        return np.zeros(2)


def _beside(own: float, peers: list[float], digits: int) -> str:
    others = (f"{each:,.{digits}f} (**{own / each:.2f}x**)" if each else "none" for each in peers)
    return " / ".join([f"{own:,.{digits}f}", *others])


def speed_row(path: Path, arguments: argparse.Namespace) -> list[str]:
    def one_round() -> list[float]:
        found = [*in_own_process(None, _own_round, path)]
        found += [*peer_rates(arguments.tools, path, "-fa", "0,1")]
        return found + ([*_ik_rates(arguments.ik_tools, path)] if arguments.ik_tools else [])

    read, written, peak, *peers = np.max([one_round() for _ in range(arguments.rounds)], axis=0)
    rates = _beside(read, peers[::2], 0), _beside(written, peers[1::2], 1)
    return [path.stem, *rates, f"{path.stat().st_size / 1e6:,.0f}", f"{peak / 1e6:,.0f}"]


def _perplexity(path: Path, backend: str, text: str, chunks: int) -> float:
    """As llama.cpp has it: over the second half of each chunk."""
    llm = tokenrail.LLM(path, backend=backend, dtype="float32")
    ids, runner, losses = llm.tokenizer.encode(text), llm._engine.runner, []
    for start in range(0, chunks * _READ, _READ):
        chunk, slot = ids[start : start + _READ], runner.open([])
        runner.queue(slot, chunk, list(range(_READ // 2, _READ - 1)))
        following = torch.tensor(chunk[_READ // 2 + 1 :])
        losses.append(torch.nn.functional.cross_entropy(runner.run().cpu(), following))
        runner.close(slot)
    return math.exp(np.mean(losses))


def perplexity_row(path: Path, arguments: argparse.Namespace) -> list[str]:
    """The exact one is transformers', on the file's weights as float32."""
    text = public_text()[: 8 * _READ * arguments.chunks]
    own, exact = (_perplexity(path, each, text, arguments.chunks) for each in ("cpu", "pytorch"))
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "text")).write_text(text, encoding="utf-8")
        sizes = ["-c", _READ, "--chunks", arguments.chunks, "-t", torch.get_num_threads()]
        report = run(
            arguments.tools / "llama-perplexity", "-m", path, "-f", file, "--no-escape", *sizes
        )
    peer = float(re.findall(r"PPL = ([\d.]+)", report)[0])
    return [path.stem, f"{own:.3f}", f"{peer:.3f}", f"{own / peer - 1:+.2%}", f"{exact:.3f}"]


def start_row(model: object) -> list[str]:
    asked = ["generate", "-m", model, "What is the capital of France?", "--choice", "Paris"]
    commands = [["-c", "import torch"], ["-m", "tokenrail", *asked, "--choice", "Rome"]]
    runs = [functools.partial(run, sys.executable, *command) for command in commands]
    least, own = map(statistics.median, zip(*(map(_seconds, runs) for _ in range(7)), strict=True))
    return [Path(str(model)).name, f"{own:.1f}", f"{least:.1f}", f"{own / least:.1f}x"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["speed", "perplexity", "start"])
    parser.add_argument("files", type=Path, nargs="*")
    parser.add_argument("--tools", type=Path, help="the folder of llama.cpp's programs")
    parser.add_argument("--ik-tools", type=Path, help="the folder of ik_llama.cpp's programs")
    parser.add_argument("--rounds", type=int, default=_ROUNDS, help="the best of so many counts")
    parser.add_argument("--chunks", type=int, default=8, help="of 512 tokens, for the perplexity")
    arguments = parser.parse_args()
    print_machine("numba")
    if arguments.part == "start":
        header = ["Model", "`tokenrail generate` (s)", "`import torch` (s)", "Ratio"]
        return print_table(header, map(start_row, [SMOL, *arguments.files]))
    if not arguments.tools:
        parser.error("Give --tools.")
    if arguments.part == "speed":
        engines = "tokenrail / llama.cpp" + (" / ik_llama.cpp" if arguments.ik_tools else "")
        header = ["File", f"Reading: {engines}", f"Writing: {engines}", "File MB", "Peak MB"]
        print_table(header, (speed_row(path, arguments) for path in arguments.files))
        # Only now, as a child's peak memory starts from its parent's.
        products, bandwidth = arithmetic_rate() / 1e9, memory_rate() / 1e9
        print(f"The machine's limits: {products:.0f} G products and {bandwidth:.0f} GB a second")
    else:
        print_table(
            PERPLEXITY_HEADER, (perplexity_row(path, arguments) for path in arguments.files)
        )


if __name__ == "__main__":
    main()
