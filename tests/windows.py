"""Windows' rule for files, on Linux: one that is open or mapped cannot be moved or removed."""

import errno
import os
from pathlib import Path

import psutil


def _is_in_use(path):
    name = os.path.realpath(path)
    # On Windows, filelock removes its own file.
    if name.endswith(".lock"):
        return False
    if any(file.path == name for file in psutil.Process().open_files()):
        return True
    maps = Path("/proc/self/maps")
    return maps.exists() and os.fsencode(f" {name}\n") in maps.read_bytes()


def lock_open_files(monkeypatch):
    def guarded(function):
        def call(*paths, **options):
            for path in filter(_is_in_use, paths):
                raise PermissionError(errno.EACCES, "The file is in use", os.fspath(path))
            return function(*paths, **options)

        return call

    for name in ("replace", "rename", "remove", "unlink"):
        monkeypatch.setattr(os, name, guarded(getattr(os, name)))
