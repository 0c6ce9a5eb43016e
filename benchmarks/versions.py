"""Run a function with tokenrail as it is now, or as it was at some commit."""

import concurrent.futures
import io
import multiprocessing
import subprocess
import sys
import tarfile
import unittest.mock
from collections.abc import Callable
from typing import Any, TypeVar

from benchmarks.data import CACHE

T = TypeVar("T")


def source_at(commit: str) -> str:
    """A folder with that commit's package."""
    folder = CACHE / commit
    if not folder.exists():
        archive = subprocess.run(["git", "archive", commit], capture_output=True, check=True).stdout
        with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
            tar.extractall(folder, filter="data")
    return str(folder / "src")


def in_own_process(commit: str | None, function: Callable[..., T], *arguments: Any) -> T:
    """Call `function` in a new process, which imports the tokenrail of `commit` if one is given."""
    # A spawned process takes its parent's path.
    path = [source_at(commit), *sys.path] if commit else sys.path
    context = multiprocessing.get_context("spawn")
    with (
        unittest.mock.patch.object(sys, "path", path),
        concurrent.futures.ProcessPoolExecutor(1, context) as pool,
    ):
        return pool.submit(function, *arguments).result()
