"""Parallel loops for numba code, on torch's own OpenMP threads.

numba's `prange` starts a second pool. The idle workers of each pool spin, so the two fight for
the cores at every switch between torch and a kernel. One pool also means one thread setting.
"""

import ctypes
from collections.abc import Callable
from typing import Any

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from tokenrail.kernels import openmp
from tokenrail.kernels.cpu.kmp_pool import Launcher
from tokenrail.kernels.cpu.simd import helper

# The address of `GOMP_parallel` or its stand-in, and how many threads to give it.
Pool = tuple[int, int]


_launchers: dict[ctypes.CDLL, Launcher] = {}


def launcher_in(runtime: ctypes.CDLL | None) -> int:
    """The address of a function that runs a job on that runtime's threads, or 0 if it has none."""
    if runtime and hasattr(runtime, "GOMP_parallel"):
        return ctypes.cast(runtime.GOMP_parallel, ctypes.c_void_p).value or 0
    if runtime and hasattr(runtime, "__kmpc_fork_call"):
        # Its code is freed with it.
        return _launchers.setdefault(runtime, Launcher(runtime)).address
    return 0


_LAUNCHER = launcher_in(openmp.RUNTIME)


def current_pool() -> Pool:
    if _LAUNCHER:
        return _LAUNCHER, torch.get_num_threads()
    from tokenrail.kernels.cpu import spare_pool

    return spare_pool.LAUNCHER.address, torch.get_num_threads()


def threaded(function: Callable[..., None]) -> Any:
    """Turn `function(item, thread, *arguments)` into `loop(pool, count, arguments)` for numba code.

    The loop calls it for each item in `range(count)`. `thread` is below the pool's size, and no
    two calls that run at once share it. `function` must not raise.
    """
    body = helper(function)

    @intrinsic
    def loop(typing_context: Any, pool: Any, count: Any, arguments: Any) -> Any:
        compiled = body.get_compile_result(
            types.void(types.int64, types.int64, *map(types.unliteral, arguments))
        )

        def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            pool_value, count_value, packed = values
            zero = count_value.type(0)
            job = cgutils.make_anonymous_struct(builder, [zero, zero, count_value, packed])
            context.add_linking_libs([compiled.library])

            def call_body(inner: Any, values: Any) -> None:
                context.call_internal_no_propagate(
                    inner, compiled.fndesc, compiled.signature, values
                )

            worker = _emit_worker(builder.module, job.type, call_body)
            job_address = builder.bitcast(
                cgutils.alloca_once_value(builder, job), cgutils.voidptr_t
            )
            _emit_launch(builder, pool_value, count_value, worker, job_address)
            return context.get_dummy_value()

        return types.void(pool, types.int64, arguments), lower

    return loop


def _emit_worker(module: Any, job_type: Any, call_body: Any) -> Any:
    """A C function that takes items from a job (next thread, next item, count, arguments)."""
    worker_type = ir.FunctionType(ir.IntType(32), [cgutils.voidptr_t])
    worker = ir.Function(module, worker_type, module.get_unique_name("worker"))
    worker.linkage = "internal"
    builder = ir.IRBuilder(worker.append_basic_block())
    job = builder.bitcast(worker.args[0], job_type.as_pointer())
    next_thread, next_item, count, packed = (
        cgutils.gep_inbounds(builder, job, 0, field) for field in range(4)
    )
    one = ir.IntType(64)(1)
    thread = builder.atomic_rmw("add", next_thread, one, "monotonic")
    take, run, done = (worker.append_basic_block() for _ in range(3))
    builder.branch(take)
    builder.position_at_end(take)
    item = builder.atomic_rmw("add", next_item, one, "monotonic")
    builder.cbranch(builder.icmp_signed("<", item, builder.load(count)), run, done)
    builder.position_at_end(run)
    call_body(builder, [item, thread, *cgutils.unpack_tuple(builder, builder.load(packed))])
    builder.branch(take)
    builder.position_at_end(done)
    builder.ret(ir.IntType(32)(0))
    return worker


def _emit_launch(builder: Any, pool: Any, count: Any, worker: Any, job: Any) -> None:
    launcher, threads = cgutils.unpack_tuple(builder, pool)
    one, int32 = count.type(1), ir.IntType(32)
    is_parallel = builder.and_(
        builder.icmp_signed(">", threads, one), builder.icmp_signed(">", count, one)
    )
    with builder.if_else(is_parallel) as (parallel, serial):
        with parallel:
            launcher_type = ir.FunctionType(ir.VoidType(), [worker.type, job.type, int32, int32])
            launch = builder.inttoptr(launcher, launcher_type.as_pointer())
            builder.call(launch, [worker, job, builder.trunc(threads, int32), int32(0)])
        with serial:
            builder.call(worker, [job])
