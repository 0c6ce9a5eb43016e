"""Read the objects of a structural tag. A field that is unknown or of the wrong type is refused."""

from typing import Any

from tokenrail.errors import ConstraintError

_REQUIRED: Any = object()
_KIND_NAMES = {
    str: "a string",
    int: "an integer",
    bool: "true or false",
    list: "a list",
    dict: "an object",
}


class PlacedError(ConstraintError):
    """An error whose message already says where in the tag it is."""


class Fields:
    """One JSON object of a structural tag, whose fields are taken and checked one by one."""

    def __init__(self, given: Any, place: str) -> None:
        self.place = place
        if not isinstance(given, dict):
            raise self.error("it must be an object")
        self._unread = {name: value for name, value in given.items() if value is not None}

    def error(self, problem: str) -> ConstraintError:
        return PlacedError(f"The structural tag is malformed at {self.place}: {problem}.")

    def has(self, name: str) -> bool:
        return name in self._unread

    def take(self, name: str, *kinds: type, default: Any = _REQUIRED) -> Any:
        value = self._unread.pop(name, default)
        if value is _REQUIRED:
            raise self.error(f"{name} is missing")
        if value is not default and type(value) not in kinds:
            raise self.error(f"{name} must be {_named(kinds)}")
        return value

    def flag(self, name: str, default: bool = False) -> bool:
        return self.take(name, bool, default=default)

    def count(self, name: str) -> int | None:
        value = self.take(name, int, default=None)
        if value is not None and value < 0:
            raise self.error(f"{name} must be 0 or more")
        return value

    def items(self, name: str, *kinds: type, default: Any = _REQUIRED) -> list[Any]:
        values = self.take(name, list, default=default)
        if any(type(value) not in kinds or value == "" for value in values):
            raise self.error(f"each of {name} must be {_named(kinds)}, and not empty")
        return list(values)

    def inner(self, name: str) -> "Fields":
        return Fields(self.take(name, dict), f"{self.place}/{name}")

    def each(self, name: str) -> list["Fields"]:
        values = self.take(name, list)
        return [Fields(value, f"{self.place}/{name}/{at}") for at, value in enumerate(values)]

    def require_all_read(self) -> None:
        for name in self._unread:
            raise self.error(f"{name!r} is not one of its fields; remove it")


def _named(kinds: tuple[type, ...]) -> str:
    return " or ".join(_KIND_NAMES[kind] for kind in kinds)
