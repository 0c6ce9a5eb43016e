"""What the processor that numba compiles for can do."""

from llvmlite import binding
from numba import config

_LISTED = config.CPU_FEATURES or (
    "" if config.CPU_NAME else binding.get_host_cpu_features().flatten()
)
FEATURES = frozenset(each[1:] for each in _LISTED.split(",") if each.startswith("+"))
# The floats that the kernels treat as one register.
WIDTH = 16 if "avx512f" in FEATURES else 8
# Without this, LLVM converts float16 by calling a routine that numba does not link.
HAS_FLOAT16 = "f16c" in FEATURES or binding.get_process_triple().startswith(("aarch64", "arm64"))
