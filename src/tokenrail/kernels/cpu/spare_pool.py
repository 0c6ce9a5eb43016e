"""A stand-in for `GOMP_parallel` on numba's own threads, for a torch without OpenMP."""

from typing import Any

import numba
import torch
from llvmlite import ir
from numba import types

from tokenrail.jit import c_function
from tokenrail.kernels.cpu import simd

_LONG = ir.IntType(64)


@simd.instruction(types.void, types.int64, types.int64)
def _call(builder: Any, worker: Any, job: Any) -> None:
    builder.call(
        builder.inttoptr(worker, ir.FunctionType(ir.IntType(32), [_LONG]).as_pointer()), [job]
    )


@simd.instruction(types.int64, types.int64)
def _swap_busy(builder: Any, value: Any) -> Any:
    """Set a flag of this module, and return what it was."""
    flag = builder.module.globals.get("tokenrail_pool_is_busy")
    if flag is None:
        flag = ir.GlobalVariable(builder.module, _LONG, "tokenrail_pool_is_busy")
        flag.initializer, flag.linkage = _LONG(0), "internal"
    return builder.atomic_rmw("xchg", flag, value, "seq_cst")


@numba.njit(parallel=True)
def _on_all_threads(worker: int, job: int, threads: int) -> None:
    for _ in numba.prange(threads):
        _call(worker, job)


def _launch(worker: int, job: int, threads: int, flags: int) -> None:
    # numba's plainest pool ends the process if two threads use it at once. One worker alone takes
    # all the items of a job.
    if _swap_busy(1):
        _call(worker, job)
    else:
        _on_all_threads(worker, job, threads & 0xFFFF)
        _swap_busy(0)


def _start_threads() -> None:
    """Start numba's threads, which code from the cache does not do by itself."""
    before = torch.get_num_threads()
    numba.get_num_threads()
    # numba gives OpenMP its own count of threads, and torch may share that setting.
    torch.set_num_threads(before)


_start_threads()
LAUNCHER = c_function(_launch, "pool")
