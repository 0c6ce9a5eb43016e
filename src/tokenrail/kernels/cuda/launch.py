"""Start a Triton kernel on the device that its tensors are on."""

from typing import Any

import torch

# A compiled kernel and its constants in order, by all that Triton may have specialised it on.
_builds: dict[tuple, tuple[Any, list[Any]]] = {}
_MOST_BUILDS = 4096


def launch(kernel: Any, programs: int, /, *arguments: Any, **constants: Any) -> None:
    """The first argument is a tensor. Grids have one axis, as CUDA keeps the others short."""
    first = arguments[0]
    # The meta device has shapes and no values, so there is nothing to compute.
    if first.is_meta or not programs:
        return
    if not first.is_cuda:
        kernel[(programs,)](*arguments, **constants, enable_fp_fusion=True)
    elif (index := first.get_device()) == torch.cuda.current_device():
        _launch_here(kernel, programs, index, arguments, constants)
    else:
        with torch.cuda.device(index):
            _launch_here(kernel, programs, index, arguments, constants)


def _launch_here(
    kernel: Any, programs: int, device: int, arguments: tuple, constants: dict
) -> None:
    """Triton takes longer to find a kernel's build than a small kernel takes to run."""
    plain, traits = list(arguments), []
    for index, value in enumerate(arguments):
        if type(value) is int:
            traits.append(kernel.params[index].do_not_specialize or value)
        elif type(value) is not float:
            plain[index] = address = value.data_ptr()
            traits += value.dtype, address & 15
    key = (id(kernel), device, *constants.values(), *traits)
    if known := _builds.get(key):
        known[0][programs, 1, 1](*plain, *known[1])
        return
    build = kernel[(programs,)](*arguments, **constants, enable_fp_fusion=True)
    # For AMD's GPUs, Triton also looks at the tensors' sizes.
    if len(_builds) < _MOST_BUILDS and not torch.version.hip:
        _builds[key] = build, [constants[name] for name in kernel.arg_names[len(arguments) :]]


def power_of_two(size: int) -> int:
    """The smallest that is at least `size`. Triton's own is slow to call from Python."""
    return 1 << (size - 1).bit_length()


def blocks_in(size: int, block: int) -> int:
    return -(-size // block)
