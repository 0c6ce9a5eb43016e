"""Stand-ins for the characters of a text that a chat template must not see as they are."""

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
    if isinstance(value, Mapping):
        pairs = list(value.items())
        changed_pairs = map_strings(change, pairs)
        return value if changed_pairs is pairs else dict(changed_pairs)
    if isinstance(value, list | tuple | set | frozenset):
        items = [map_strings(change, item) for item in value]
        is_same = all(new is old for new, old in zip(items, value, strict=True))
        return value if is_same else items
    return value
