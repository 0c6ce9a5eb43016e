"""What the benchmarks print: the machine, and Markdown tables."""

import importlib.metadata
import platform
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch


def print_machine(*packages: str) -> None:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = [line.partition(": ")[2] for line in lines if line.startswith("model name")]
    parts = [names[0] if names else platform.processor(), f"{torch.get_num_threads()} threads"]
    if torch.cuda.is_available():
        parts.append(torch.cuda.get_device_name())
    parts += [f"{name} {importlib.metadata.version(name)}" for name in ("torch", *packages)]
    print(", ".join(parts), end="\n\n")


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print("| " + " | ".join(header) + " |")
    print("|" + "---|" * len(header))
    for row in rows:
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
    print()
