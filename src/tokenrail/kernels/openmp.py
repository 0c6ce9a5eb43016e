"""torch's OpenMP runtime, on whose threads the CPU kernels run."""

import ctypes
import os
import sys
from pathlib import Path

import torch

_PAUSE_SOFT = 1


def find_runtime(extension: Path, system: str = sys.platform) -> ctypes.CDLL | None:
    """A library in which to look up the OpenMP functions that torch's `extension` links."""
    # Windows looks a name up in one library alone, and other systems in all that it links.
    path = extension.parent / "lib" / "libiomp5md.dll" if system == "win32" else extension
    try:
        return ctypes.CDLL(str(path))
    except OSError:
        return None


RUNTIME = find_runtime(Path(torch._C.__file__))
_pause = getattr(RUNTIME, "omp_pause_resource_all", None)


def release_workers() -> None:
    """End the calling thread's idle workers. Its next parallel loop starts new ones.

    Each thread has workers of its own. With more of them than cores, GNU OpenMP makes all of them
    sleep between loops, which slows a pass by a fifth.
    """
    if _pause:
        _pause(_PAUSE_SOFT)


if hasattr(os, "register_at_fork"):
    # A child has none of the workers, and would wait for them for ever.
    os.register_at_fork(before=release_workers)
