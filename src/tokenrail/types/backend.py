"""The names of the kernel back ends."""

from enum import StrEnum
from typing import Self

from tokenrail.errors import ConfigError, unknown_name


class BackendType(StrEnum):
    """Which kernels run. `BackendType(name)` takes a value or an alias, in any case."""

    display_name: str
    aliases: tuple[str, ...]

    CUDA = "cuda", "CUDA (Triton)", ("gpu", "triton")
    CPU = "cpu", "CPU (numba)", ("numba",)
    PYTORCH = "pytorch", "PyTorch", ("torch",)

    def __new__(cls, value: str, display_name: str = "", aliases: tuple[str, ...] = ()) -> Self:
        member = str.__new__(cls, value)
        member._value_ = value
        member.display_name = display_name
        member.aliases = aliases
        return member

    @classmethod
    def _missing_(cls, value: object) -> Self:
        members = {name: member for member in cls for name in (member.value, *member.aliases)}
        member = members.get(str(value).strip().lower())
        if member is None:
            raise ConfigError(unknown_name("backend", value, members))
        return member
