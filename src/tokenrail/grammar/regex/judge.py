"""Match a finished text against a regex with an engine that is not tokenrail's own."""

import math
import re
from collections.abc import Iterator
from typing import Any

import regex

from tokenrail.grammar.regex import python

_SECONDS = 1.0
# `regex` writes out each round that a count asks for, and cannot be interrupted at it.
_MOST_UNROLLED_ITEMS = 300_000
_MOST_BACKTRACKS = 10_000_000
_REPEATS = ("MAX_REPEAT", "MIN_REPEAT", "POSSESSIVE_REPEAT")


def fullmatch(pattern: str, flags: int, text: str) -> bool | None:
    """Whether `pattern` matches all of `text`, or None if no engine can be trusted to tell soon.

    `re` can backtrack for ever. `regex` has a clock, but differs from it on a few characters.
    """
    tree, spelled = python.syntax_tree(pattern, flags), python.portable(pattern)
    if _ways_to_try(tree, len(text)) <= _MOST_BACKTRACKS:
        return re.fullmatch(spelled, text, flags) is not None
    if _unrolled_size(tree) > _MOST_UNROLLED_ITEMS:
        return None
    same_flags = sum(regex.RegexFlag[flag.name or ""] for flag in re.RegexFlag(flags))
    try:
        found = regex.fullmatch(spelled, text, same_flags, concurrent=True, timeout=_SECONDS)
    except (TimeoutError, MemoryError, regex.error):
        return None
    return True if found else None


def _inner_trees(name: str, value: Any) -> list[Any]:
    if name == "BRANCH":
        return value[1]
    if name in (*_REPEATS, "SUBPATTERN", "ASSERT", "ASSERT_NOT"):
        return [value[-1]]
    return [value] if name == "ATOMIC_GROUP" else []


def _items(tree: Any) -> Iterator[tuple[str, Any, list[Any]]]:
    for operator, value in tree:
        yield str(operator), value, _inner_trees(str(operator), value)


def _unrolled_size(tree: Any) -> int:
    size = 0
    for name, value, inner in _items(tree):
        rounds = value[0] + 1 if name in _REPEATS else 1
        size += 1 + rounds * sum(map(_unrolled_size, inner))
    return size


def _ways_to_try(tree: Any, length: int) -> float:
    """An upper bound on the paths that a backtracking engine takes through a text that long."""
    total = 1.0
    for name, value, inner in _items(tree):
        ways = sum(_ways_to_try(each, length) for each in inner) or 1.0
        if name in _REPEATS:
            low, high = value[:2]
            rounds = min(high, low + length)
            # The rounds that are owed take time too, even where they read nothing.
            if rounds * math.log(ways) > math.log(_MOST_BACKTRACKS):
                return math.inf
            ways = ways**rounds * (rounds + 1 if inner[0].getwidth()[0] == 0 else rounds - low + 1)
        total *= ways
    return total
