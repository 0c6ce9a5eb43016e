"""What the processor that numba compiles for can do."""

from llvmlite import binding
from numba import config
from numba.core.codegen import get_host_cpu_features

from tokenrail.kernels.cpu.arm_features import arm_features

_IS_ARM = binding.get_process_triple().startswith(("aarch64", "arm64"))
_LISTED = config.CPU_FEATURES or ("" if config.CPU_NAME else get_host_cpu_features())

FEATURES = frozenset(each[1:] for each in _LISTED.split(",") if each.startswith("+"))
# Features that the user gives numba, or its processor "generic", are taken as they are.
if _IS_ARM and config.CPU_FEATURES is None:
    FEATURES |= arm_features()
# The floats that the kernels treat as one register.
WIDTH = 16 if "avx512f" in FEATURES else 8
# Without this, LLVM converts float16 by calling a routine that numba does not link.
HAS_FLOAT16 = "f16c" in FEATURES or _IS_ARM
