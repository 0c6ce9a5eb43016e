"""What the processor that numba compiles for can do."""

from llvmlite import binding
from numba import config
from numba.core.codegen import get_host_cpu_features

from tokenrail.kernels.cpu.arm_features import arm_features

_IS_ARM = binding.get_process_triple().startswith(("aarch64", "arm64"))
_LISTED = config.CPU_FEATURES or ("" if config.CPU_NAME else get_host_cpu_features())
_SUM_OF_PRODUCTS = """
declare i32 @llvm.vector.reduce.add.v16i32(<16 x i32>)
define i32 @dot(<16 x i8> %a, <16 x i8> %b) {
  %wide_a = sext <16 x i8> %a to <16 x i32>
  %wide_b = sext <16 x i8> %b to <16 x i32>
  %products = mul <16 x i32> %wide_a, %wide_b
  %sum = call i32 @llvm.vector.reduce.add.v16i32(<16 x i32> %products)
  ret i32 %sum
}
"""


def has_arm_dot(triple: str, name: str, listed: str) -> bool:
    """Whether LLVM knows a processor, by its name, to have Arm's dot products."""
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    machine = binding.Target.from_triple(triple).create_target_machine(name, listed)
    return "sdot" in machine.emit_assembly(binding.parse_assembly(_SUM_OF_PRODUCTS))


FEATURES = frozenset(each[1:] for each in _LISTED.split(",") if each.startswith("+"))
# Features that the user gives numba, or its processor "generic", are taken as they are.
if _IS_ARM and config.CPU_FEATURES is None:
    FEATURES |= arm_features()
    # A system may give no answer.
    _NAME = config.CPU_NAME or binding.get_host_cpu_name()
    if "dotprod" not in FEATURES and has_arm_dot(binding.get_process_triple(), _NAME, _LISTED):
        FEATURES |= {"dotprod"}
# The floats that the kernels treat as one register.
WIDTH = 16 if "avx512f" in FEATURES else 8
# Without this, LLVM converts float16 by calling a routine that numba does not link.
HAS_FLOAT16 = "f16c" in FEATURES or _IS_ARM
