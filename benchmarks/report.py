"""What the benchmarks print: the machine, and Markdown tables."""

import importlib.metadata
import platform
from collections.abc import Callable, Iterable, Sequence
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


def plot_bars(
    panels: dict[str, dict[str, float]], path: Path, is_marked: Callable[[str], bool]
) -> None:
    """One panel of labelled bars above another."""
    from matplotlib import pyplot

    pyplot.rcParams["svg.fonttype"] = "none"
    heights = [len(bars) for bars in panels.values()]
    size = (8, 0.3 * sum(heights) + 0.6 * len(panels))
    figure, axes = pyplot.subplots(
        len(panels), squeeze=False, figsize=size, height_ratios=heights, layout="constrained"
    )
    for (axis,), (title, bars) in zip(axes, panels.items(), strict=True):
        colours = ["#1f6feb" if is_marked(name) else "#8b949e" for name in bars]
        axis.bar_label(
            axis.barh(list(bars), list(bars.values()), color=colours), fmt="%.3g", padding=2
        )
        axis.set(title=title, xticks=[], xlim=(0, 1.1 * max(bars.values())))
        axis.spines[["top", "right", "bottom"]].set_visible(False)
        axis.invert_yaxis()
    figure.savefig(path, metadata={"Date": None})
