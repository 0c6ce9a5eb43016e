"""A stand-in for `GOMP_parallel` on Intel's or LLVM's OpenMP, which lack it on Windows."""

import ctypes
from typing import Any

from llvmlite import binding, ir

_INT, _ADDRESS = ir.IntType(32), ir.IntType(8).as_pointer()
# The runtime's `ident_t`: four integers, and the place in the source for its messages.
_PLACE = ir.LiteralStructType([_INT] * 4 + [_ADDRESS])
_IS_FROM_C = 2
_WORKER = ir.FunctionType(_INT, [_ADDRESS]).as_pointer()


class Launcher:
    """A C function `(worker, job, threads, flags)`, at `address` for as long as this lives."""

    def __init__(self, runtime: ctypes.CDLL) -> None:
        self._runtime, module = runtime, ir.Module()
        self._emit_launch(module)
        binding.initialize_native_target()
        binding.initialize_native_asmprinter()
        target = binding.Target.from_triple(binding.get_process_triple())
        machine = target.create_target_machine(jit=True)
        self._engine = binding.create_mcjit_compiler(binding.parse_assembly(str(module)), machine)
        self._engine.finalize_object()
        self.address: int = self._engine.get_function_address("launch")

    def _emit_launch(self, module: Any) -> None:
        signature = ir.FunctionType(ir.VoidType(), [_WORKER, _ADDRESS, _INT, _INT])
        launch = ir.Function(module, signature, "launch")
        worker, job, threads, _ = launch.args
        builder, place = ir.IRBuilder(launch.append_basic_block()), _emit_place(module)

        def call(name: str, result: Any, *operands: Any, further: tuple[Any, ...] = ()) -> Any:
            kind = ir.FunctionType(result, [each.type for each in operands], var_arg=bool(further))
            address = ctypes.cast(getattr(self._runtime, name), ctypes.c_void_p).value
            function = builder.inttoptr(ir.IntType(64)(address), kind.as_pointer())
            return builder.call(function, [*operands, *further])

        caller = call("__kmpc_global_thread_num", _INT, place)
        call("__kmpc_push_num_threads", ir.VoidType(), place, caller, threads)
        task = _emit_task(module)
        call("__kmpc_fork_call", ir.VoidType(), place, _INT(2), task, further=(worker, job))
        builder.ret_void()


def _emit_place(module: Any) -> Any:
    text = bytearray(b";tokenrail;launch;0;0;;\0")
    source = ir.GlobalVariable(module, ir.ArrayType(ir.IntType(8), len(text)), "source")
    source.initializer = source.value_type(text)
    place = ir.GlobalVariable(module, _PLACE, "place")
    place.initializer = _PLACE([0, _IS_FROM_C, 0, 0, source.bitcast(_ADDRESS)])
    return place


def _emit_task(module: Any) -> Any:
    """What each thread runs. The runtime gives it two addresses of its own first."""
    signature = ir.FunctionType(ir.VoidType(), [_ADDRESS, _ADDRESS, _WORKER, _ADDRESS])
    task = ir.Function(module, signature, "task")
    builder = ir.IRBuilder(task.append_basic_block())
    builder.call(task.args[2], [task.args[3]])
    builder.ret_void()
    return task
