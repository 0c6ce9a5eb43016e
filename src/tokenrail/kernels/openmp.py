"""torch's OpenMP runtime, on whose threads the CPU kernels run."""

import contextlib
import ctypes
import os
from typing import Any

import torch

_PAUSE_SOFT = 1


def symbol(name: str) -> Any:
    """The function as torch links it, or None where torch has another runtime."""
    with contextlib.suppress(OSError, AttributeError):
        return getattr(ctypes.CDLL(torch._C.__file__), name)
    return None


_pause = symbol("omp_pause_resource_all")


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
