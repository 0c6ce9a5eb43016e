"""How much memory this process may still take."""

import os
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch

# Of cgroups v2 and v1: where they are mounted, the files of the limit and the usage, and the line
# of memory.stat with the page cache that the kernel would drop first.
_UNIFIED = ("sys/fs/cgroup", "memory.max", "memory.current", "inactive_file")
_LEGACY = (
    "sys/fs/cgroup/memory",
    "memory.limit_in_bytes",
    "memory.usage_in_bytes",
    "total_inactive_file",
)


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    return available_bytes()


def available_bytes(root: Path = Path("/")) -> int:
    """The free memory of the host, or of the container if that has less."""
    return min([psutil.virtual_memory().available, *_room_in_cgroups(root)])


def _room_in_cgroups(root: Path) -> Iterator[int]:
    """What each of Linux's limits leaves. Other systems lack these files, and so have none."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, limit_file, usage_file, droppable = _LEGACY if controllers else _UNIFIED
        # A limit on any ancestor binds too, and a container may see its own group as the root.
        group = Path(name.lstrip("/"))
        for folder in (root / mount / each for each in (group, *group.parents)):
            limit = _read(folder / limit_file)
            if limit.isdigit():
                figures = dict(row.split() for row in _read(folder / "memory.stat").splitlines())
                used = int(_read(folder / usage_file) or 0) - int(figures.get(droppable, 0))
                yield max(int(limit) - used, 0)


def _read(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes()).strip()
    except OSError:
        return ""
