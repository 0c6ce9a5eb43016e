"""Ask the system which of Arm's optional instructions the processor has.

LLVM lists none on macOS, and leaves these out on Linux.
"""

import ctypes
import sys
from typing import NamedTuple


class _Names(NamedTuple):
    """What each system calls a feature."""

    # An entry of the auxiliary vector, AT_HWCAP or AT_HWCAP2, and a bit of it.
    linux: tuple[int, int]
    sysctl: bytes
    # One of the constants PF_ARM_*_INSTRUCTIONS_AVAILABLE.
    windows: int


# By LLVM's names.
_FEATURES = {
    "dotprod": _Names((16, 20), b"hw.optional.arm.FEAT_DotProd", 43),
    "i8mm": _Names((26, 13), b"hw.optional.arm.FEAT_I8MM", 66),
}


def arm_features(system: str = sys.platform) -> frozenset[str]:
    """The features that the kernels can use. A system that is not known here reports none."""
    has = {"linux": _on_linux, "darwin": _on_macos, "win32": _on_windows}.get(system)
    return frozenset(name for name, names in _FEATURES.items() if has and has(names))


def _on_linux(names: _Names) -> bool:
    entry, bit = names.linux
    getauxval = ctypes.CDLL(None).getauxval
    getauxval.restype = ctypes.c_ulong
    return bool(getauxval(ctypes.c_ulong(entry)) >> bit & 1)


def _on_macos(names: _Names) -> bool:
    value = ctypes.c_int()
    size = ctypes.c_size_t(ctypes.sizeof(value))
    failure = ctypes.CDLL(None).sysctlbyname(
        names.sysctl, ctypes.byref(value), ctypes.byref(size), None, ctypes.c_size_t(0)
    )
    return not failure and bool(value.value)


def _on_windows(names: _Names) -> bool:
    return bool(ctypes.CDLL("kernel32").IsProcessorFeaturePresent(names.windows))
