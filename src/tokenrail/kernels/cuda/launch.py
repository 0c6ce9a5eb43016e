"""Start a Triton kernel on the device that its tensors are on."""

from typing import Any

import torch

# Stated, because Triton's default changes between releases.
COMPILE_OPTIONS = {"enable_fp_fusion": True}

# A compiled kernel and its constants in order, by all that Triton may have specialised it on.
_builds: dict[tuple, tuple[Any, list[Any]]] = {}
_MOST_BUILDS = 4096


def launch(kernel: Any, programs: int, /, *arguments: Any, **constants: Any) -> None:
    """Run `programs` instances of `kernel` on the device of the first argument, a tensor.

    Grids have one axis, as CUDA keeps the others short.
    """
    first = arguments[0]
    # The meta device has shapes and no values, so there is nothing to compute.
    if first.is_meta or not programs:
        return
    if not first.is_cuda:
        kernel[(programs,)](*arguments, **constants, **COMPILE_OPTIONS)
    elif (device := first.get_device()) == torch.cuda.current_device():
        _launch_on_current_device(kernel, programs, device, arguments, constants)
    else:
        with torch.cuda.device(device):
            _launch_on_current_device(kernel, programs, device, arguments, constants)


def _launch_on_current_device(
    kernel: Any, programs: int, device: int, arguments: tuple, constants: dict[str, Any]
) -> None:
    """Launch a known build directly, as Triton takes longer to find it than to run it."""
    plain = list(arguments)
    traits: list[object] = []
    for index, value in enumerate(arguments):
        if isinstance(value, torch.Tensor):
            plain[index] = address = value.data_ptr()
            traits += value.dtype, value.get_device(), address % 16
        elif type(value) is not float:
            traits.append(kernel.params[index].do_not_specialize or value)
    key = (id(kernel), device, *constants.values(), *traits)
    if known := _builds.get(key):
        build, ordered_constants = known
        build[programs, 1, 1](*plain, *ordered_constants)
        return
    build = kernel[(programs,)](*arguments, **constants, **COMPILE_OPTIONS)
    # For AMD's GPUs, Triton also specialises a kernel on its tensors' sizes.
    if len(_builds) < _MOST_BUILDS and not torch.version.hip:
        _builds[key] = build, [constants[name] for name in kernel.arg_names[len(arguments) :]]


def power_of_two(size: int) -> int:
    """The smallest that is at least `size`. Triton's own is slow to call from Python."""
    return 1 << (size - 1).bit_length()


def blocks_in(size: int, block: int) -> int:
    return -(-size // block)
