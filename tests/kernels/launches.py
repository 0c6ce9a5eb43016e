"""Record the Triton launches of some code on the meta device, and build them for a real GPU."""

import contextlib
import re
import subprocess
import tempfile
from typing import NamedTuple
from unittest import mock

import torch

from tokenrail.kernels.cuda.launch import COMPILE_OPTIONS

MODULES = [f"tokenrail.kernels.cuda.{name}" for name in ("attention", "layers", "sampler")]
_POINTERS = {
    torch.float32: "*fp32",
    torch.float16: "*fp16",
    torch.bfloat16: "*bf16",
    torch.int32: "*i32",
    torch.int64: "*i64",
}


class Launch(NamedTuple):
    kernel: object
    arguments: tuple
    constants: dict


@contextlib.contextmanager
def recorded_launches(launches):
    def record(kernel, programs, *arguments, **constants):
        if programs:
            launches.append(Launch(kernel, arguments, constants))

    with contextlib.ExitStack() as stack:
        for module in MODULES:
            stack.enter_context(mock.patch(f"{module}.launch", record))
        yield launches


def build(launch, capability):
    """As Triton would on that GPU: it knows which pointers and sizes are multiples of 16."""
    import triton
    from triton.backends.compiler import GPUTarget

    kernel, signature, aligned = launch.kernel, {}, {}
    for index, (parameter, value) in enumerate(zip(kernel.params, launch.arguments, strict=False)):
        if isinstance(value, torch.Tensor):
            signature[parameter.name], is_aligned = _POINTERS[value.dtype], True
        else:
            signature[parameter.name] = parameter.annotation_type or "i32"
            is_aligned = isinstance(value, int) and value % 16 == 0
        is_general = parameter.do_not_specialize or parameter.do_not_specialize_on_alignment
        if is_aligned and not is_general:
            aligned[index,] = [["tt.divisibility", 16]]
    options = {name: value for name, value in launch.constants.items() if name.startswith("num_")}
    constants = {name: value for name, value in launch.constants.items() if name not in options}
    signature |= dict.fromkeys(kernel.arg_names[len(signature) :], "constexpr")
    source = triton.compiler.ASTSource(kernel, signature, constants, aligned)
    return triton.compile(source, GPUTarget("cuda", capability, 32), options | COMPILE_OPTIONS)


def resources(compiled):
    """`REG` is a thread's registers, and `STACK` the bytes that did not fit in them."""
    import triton

    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return {name: int(value) for name, value in re.findall(r"\b([A-Z]+):(\d+)", report)}
