"""Stand-ins for the characters of a text that a chat template must not see as they are."""

import operator
import re
import secrets
from collections.abc import Callable, Mapping
from typing import Any

# Digits survive any template's escaping and change of case.
_NONCE = f"{secrets.randbelow(10**24):024d}"
_PLACEHOLDER = re.compile(rf"{_NONCE}(\d{{7}})")


def hide(text: str) -> str:
    """A placeholder for each character of the text."""
    return "".join(f"{_NONCE}{ord(character):07d}" for character in text)


def has_hidden(text: str) -> bool:
    return _NONCE in text


def reveal(text: str) -> str:
    return _PLACEHOLDER.sub(lambda match: chr(int(match[1])), text)


def map_strings(change: Callable[[str], str], value: Any) -> Any:
    """`value` with each of its strings changed, keys too. What has no change keeps its type."""
    if isinstance(value, str):
        changed = change(value)
        return value if changed == value else changed
    if isinstance(value, list | tuple | set | frozenset):
        items = [map_strings(change, item) for item in value]
        return value if all(map(operator.is_, items, value)) else items
    if isinstance(value, Mapping):
        parts = [*value.keys(), *value.values()]
        if (mapped := map_strings(change, parts)) is not parts:
            return dict(zip(mapped[: len(value)], mapped[len(value) :], strict=True))
    return value
