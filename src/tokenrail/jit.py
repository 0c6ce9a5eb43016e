"""How numba's entry points are compiled and kept on disk."""

import functools
import hashlib
import inspect
import logging
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba.core import event

logger = logging.getLogger("tokenrail")

# Each entry point, and whether it is cached on disk.
_entry_points: dict[Any, bool] = {}


def entry_point(function: Callable[..., Any], *, releases_gil: bool = True) -> Any:
    """Compile a function that Python may call. It, and all it calls, must live in one folder."""
    _mark_version(function)
    options = {"error_model": "numpy", "nogil": releases_gil, "no_cfunc_wrapper": True}
    try:
        compiled, is_cached = numba.njit(function, cache=True, **options), True
    except RuntimeError:
        # No folder can be written. A shared one such as /tmp is no answer: the cache holds code.
        compiled, is_cached = numba.njit(function, **options), False
    _entry_points[compiled] = is_cached
    return compiled


def c_function(function: Any, variant: str, **names: Any) -> Any:
    """A C function of integers, which sees `names` in place of its module's own.

    `variant` must tell it from the others that are made of `function`, as it names the cache.
    """
    twin = types.FunctionType(function.__code__, function.__globals__ | names)
    twin.__qualname__ += "_" + variant
    _mark_version(twin)
    signature = numba.void(*[numba.int64] * function.__code__.co_argcount)
    try:
        return _announced_c_function(twin, signature, is_cached=True)
    except RuntimeError:
        return _announced_c_function(twin, signature, is_cached=False)


def _announced_c_function(function: Any, signature: Any, is_cached: bool) -> Any:
    with event.install_listener("numba:run_pass", _PassListener(is_cached)):
        return numba.cfunc(signature, cache=is_cached, error_model="numpy")(function)


def _mark_version(function: Any) -> None:
    """Put a digest of the function's folder into its name, and so into that of its cache file.

    numba watches only the function's own file, and pip leaves cache files behind. An upgrade could
    otherwise load an older version's code.
    """
    function.__qualname__ += "_" + _digest(Path(inspect.getfile(function)).parent)


@functools.cache
def _digest(folder: Path) -> str:
    sources = [path.read_bytes() for path in sorted(folder.glob("*.py"))]
    return hashlib.sha256(b"".join(sources)).hexdigest()[:16]


@functools.cache
def _announce(is_cached: bool) -> None:
    later = (
        "Later runs load them from disk."
        if is_cached
        else "No folder can be written, so every run does this. Set NUMBA_CACHE_DIR to one."
    )
    logger.warning("tokenrail is compiling its kernels, which can take half a minute. %s", later)


class _CompileListener(event.Listener):
    """Announces a compilation. numba calls it only when the cache does not have the code."""

    def on_start(self, started: Any) -> None:
        if (is_cached := _entry_points.get(started.data["dispatcher"])) is not None:
            _announce(is_cached)

    def on_end(self, ended: Any) -> None:
        pass


class _PassListener(event.Listener):
    """Announces that a C function is compiled, for which numba tells only of each pass."""

    def __init__(self, is_cached: bool) -> None:
        self._is_cached = is_cached

    def on_start(self, started: Any) -> None:
        _announce(self._is_cached)

    def on_end(self, ended: Any) -> None:
        pass


event.register("numba:compile", _CompileListener())
