"""What macOS and Windows do otherwise, by simulation."""

import ast
import ctypes
import json
import mmap
import os
import queue
import signal
import sys
import threading
import types
from pathlib import Path

import click
import pytest

from tests.support import ROOT
from tests.windows import lock_open_files
from tokenrail.batch.inputs import Documents
from tokenrail.kernels import openmp
from tokenrail.kernels.cpu import dots, threads
from tokenrail.kernels.cpu.arm_features import arm_features
from tokenrail.server.shutdown import exit_cleanly_after_draining
from tokenrail.waiting import next_from

LONG, ADDRESS = ctypes.c_int64, ctypes.c_void_p


def system_library(features):
    """The three systems' functions, as C sees them, on a processor with those features."""
    has_dot, has_i8mm = "dotprod" in features, "i8mm" in features

    @ctypes.CFUNCTYPE(ctypes.c_ulong, ctypes.c_ulong)
    def getauxval(entry):
        # Every other bit is set.
        return {16: ~0x100000 | 0x100000 * has_dot, 26: ~0x2000 | 0x2000 * has_i8mm}[entry] % 2**32

    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ADDRESS, ADDRESS, ADDRESS, ctypes.c_size_t)
    def sysctlbyname(name, value, size, new_value, new_size):
        # An older macOS does not know the name at all.
        known = {b"hw.optional.arm.FEAT_DotProd": has_dot}
        known |= {b"hw.optional.arm.FEAT_I8MM": True} if has_i8mm else {}
        if name not in known or ctypes.c_size_t.from_address(size).value != 4:
            return -1
        ctypes.c_int.from_address(value).value = known[name]
        return 0

    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_uint32)
    def is_present(feature):
        return {43: has_dot, 66: has_i8mm}.get(feature, True)

    return types.SimpleNamespace(
        getauxval=getauxval, sysctlbyname=sysctlbyname, IsProcessorFeaturePresent=is_present
    )


@pytest.mark.parametrize("system", ["linux", "darwin", "win32"])
@pytest.mark.parametrize(
    ("features", "chosen"),
    [(set(), "portable"), ({"dotprod"}, "arm"), ({"dotprod", "i8mm"}, "arm_i8mm")],
)
def test_arm_s_features_are_asked_of_the_system(system, features, chosen, monkeypatch):
    library = system_library(features)
    monkeypatch.setattr(ctypes, "CDLL", lambda name: library)
    found = arm_features(system)
    assert found == features
    assert next(dot.name for dot in dots.DOTS if dot.runs_with(found)) == chosen


def test_an_unknown_system_has_no_arm_features():
    assert arm_features("freebsd14") == set()


def test_windows_has_torch_s_openmp_in_a_library_of_its_own(tmp_path):
    extension = tmp_path / "_C.pyd"
    assert threads.launcher_in(openmp.find_runtime(extension, "win32")) == 0
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib" / "libiomp5md.dll").symlink_to(openmp.RUNTIME._name)
    assert threads.launcher_in(openmp.find_runtime(extension, "win32"))


class WithoutGnu:
    """A runtime as it is on Windows."""

    def __init__(self, functions):
        self._functions = functions

    def __getattr__(self, name):
        if not name.startswith("__kmpc_"):
            raise AttributeError(name)
        return getattr(self._functions, name)


def imitated_runtime():
    wanted = {}

    @ctypes.CFUNCTYPE(None, ADDRESS, ctypes.c_int, ctypes.c_int)
    def push(place, caller, count):
        wanted[caller] = count

    @ctypes.CFUNCTYPE(None, ADDRESS, ctypes.c_int, ADDRESS, ADDRESS, ADDRESS)
    def fork(place, count, address, *arguments):
        task = ctypes.CFUNCTYPE(None, *[ADDRESS] * (2 + count))(address)
        team = [threading.Thread(None, task, args=(0, 0, *arguments)) for _ in range(wanted[7])]
        for each in team:
            each.start()
        for each in team:
            each.join()

    caller = ctypes.CFUNCTYPE(ctypes.c_int, ADDRESS)(lambda place: 7)
    names = ["__kmpc_global_thread_num", "__kmpc_push_num_threads", "__kmpc_fork_call"]
    return types.SimpleNamespace(**dict(zip(names, [caller, push, fork], strict=True)))


@pytest.mark.parametrize("runtime", ["imitated", "torch's"])
def test_a_job_runs_on_each_thread_of_a_runtime_without_gnu_s_entry(runtime):
    functions = imitated_runtime() if runtime == "imitated" else openmp.RUNTIME
    if not hasattr(functions, "__kmpc_fork_call"):
        pytest.skip("this torch has GNU's OpenMP; conda-forge's has LLVM's")
    calls, together = [], threading.Barrier(3)

    @ctypes.CFUNCTYPE(ctypes.c_int, LONG)
    def worker(job):
        calls.append((job, together.wait(60)))
        return 0

    signature = ctypes.CFUNCTYPE(None, type(worker), LONG, ctypes.c_int, ctypes.c_int)
    signature(threads.launcher_in(WithoutGnu(functions)))(worker, 1 << 40, 3, 0)
    assert sorted(calls) == [(1 << 40, 0), (1 << 40, 1), (1 << 40, 2)]


def test_a_wait_hears_a_signal_that_does_not_end_it():
    """On Windows another thread gets Ctrl-C, and only leaves a note for the main one."""

    class Deaf(queue.SimpleQueue):
        def get(self, timeout=None):
            assert timeout, "this wait would never end"
            if self.empty():
                threading.Thread(target=signal.raise_signal, args=[signal.SIGINT]).start()
            return super().get(timeout=timeout)

    before, items = signal.signal(signal.SIGINT, signal.default_int_handler), Deaf()
    try:
        items.put("first")
        assert next_from(items) == "first"
        with pytest.raises(KeyboardInterrupt):
            next_from(items)
    finally:
        signal.signal(signal.SIGINT, before)


def test_the_server_outlives_the_signal_with_which_windows_stops_it(monkeypatch):
    handlers = {}
    monkeypatch.setattr(signal, "SIGBREAK", 21, raising=False)
    monkeypatch.setattr(signal, "signal", handlers.__setitem__)
    exit_cleanly_after_draining()
    assert handlers.keys() == {signal.SIGTERM, 21}


def test_a_regex_is_not_expanded_as_a_file_s_name(tmp_path, monkeypatch, capsys):
    from tokenrail.cli import main

    (tmp_path / "notes").touch()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(click.core, "os", types.SimpleNamespace(**vars(os) | {"name": "nt"}))
    monkeypatch.setattr(sys, "argv", ["tokenrail", "check", "--regex", "[a-z]*", "tea"])
    with pytest.raises(SystemExit, match="0"):
        main()
    assert "The text is valid." in capsys.readouterr().out


def test_documents_may_lie_on_another_drive_than_their_output(tmp_path, monkeypatch):
    def relpath(path, start):
        raise ValueError("path is on mount 'D:', start on mount 'C:'")

    with monkeypatch.context() as patch:
        patch.setattr(os.path, "relpath", relpath)
        documents = Documents(tmp_path, [], Path("out.csv"), ["text"], None, lambda: False)
    assert tmp_path.as_posix() in json.dumps(documents.stamp)


def test_the_imitation_of_windows_locks_open_and_mapped_files(tmp_path, monkeypatch):
    lock_open_files(monkeypatch)
    path = tmp_path / "file"
    path.write_bytes(b"x")
    with path.open("rb") as file:
        with pytest.raises(PermissionError):
            path.replace(tmp_path / "other")
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    with mapped, pytest.raises(PermissionError):
        path.unlink()
    path.unlink()


ONLY_ON_UNIX = {
    *("fcntl", "resource", "termios", "tty", "pty", "pwd", "grp", "syslog"),
    *("os.fork", "os.getuid", "os.geteuid", "os.killpg", "os.setsid", "os.nice", "os.uname"),
    *("os.sched_getaffinity", "os.sched_setaffinity", "os.sysconf", "os.pread", "os.preadv"),
    *("os.posix_fadvise", "os.fdatasync", "os.mkfifo", "os.O_NONBLOCK", "socket.AF_UNIX"),
    *("signal.SIGKILL", "signal.SIGHUP", "signal.SIGPIPE", "signal.SIGALRM", "signal.SIGUSR1"),
    *("signal.alarm", "signal.setitimer", "mmap.MAP_PRIVATE", "mmap.MAP_SHARED", "mmap.PROT_READ"),
}


def test_the_source_names_nothing_that_only_unix_has():
    used = set()
    for path in [*(ROOT / "src").rglob("*.py"), *(ROOT / "plugins").rglob("*.py")]:
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                used |= {each.name for each in node.names}
            elif isinstance(node, ast.ImportFrom):
                used |= {node.module, *(f"{node.module}.{each.name}" for each in node.names)}
            elif isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
                used.add(f"{node.value.id}.{node.attr}")
    assert "os.getpid" in used
    assert not used & ONLY_ON_UNIX
