"""Start a Triton kernel on the device that its tensors are on."""

from typing import Any

import torch

# Stated, because Triton's default changes between releases.
COMPILE_OPTIONS = {"enable_fp_fusion": True}


def launch(kernel: Any, programs: int, /, *arguments: Any, **constants: Any) -> None:
    """The first argument is a tensor. Grids have one axis, as CUDA keeps the others short."""
    first = arguments[0]
    # The meta device has shapes and no values, so there is nothing to compute.
    if first.is_meta or not programs:
        return
    if first.is_cuda and first.device.index != torch.cuda.current_device():
        with torch.cuda.device(first.device):
            kernel[(programs,)](*arguments, **constants, **COMPILE_OPTIONS)
    else:
        kernel[(programs,)](*arguments, **constants, **COMPILE_OPTIONS)


def power_of_two(size: int) -> int:
    """The smallest that is at least `size`. Triton's own is slow to call from Python."""
    return 1 << (size - 1).bit_length()


def blocks_in(size: int, block: int) -> int:
    return -(-size // block)
