"""Sets of code points, as sorted inclusive ranges. No set holds a surrogate."""

import bisect
import functools
import itertools
import re
import string
from collections import defaultdict
from collections.abc import Iterable, Iterator

import numpy as np
import regex

from tokenrail.pacing import checkpoint

Charset = tuple[tuple[int, int], ...]

LAST = 0x10FFFF
ANY: Charset = ((0, 0xD7FF), (0xE000, LAST))
DIGITS: Charset = ((0x30, 0x39),)
LINE_FEED: Charset = ((0x0A, 0x0A),)
_RANGES_PER_UNIT = 32
# A search of all characters for those with a property.
_UNITS_PER_PROPERTY = 1000
_READABLE = string.ascii_lowercase + string.digits + string.ascii_uppercase


def united(ranges: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    """Inclusive ranges in order, with those that overlap or touch made one."""
    merged: list[tuple[int, int]] = []
    ordered = sorted(ranges)
    if len(ordered) > _RANGES_PER_UNIT:
        checkpoint(len(ordered) // _RANGES_PER_UNIT)
    for low, high in ordered:
        if merged and low <= merged[-1][1] + 1:
            merged[-1] = (merged[-1][0], max(high, merged[-1][1]))
        else:
            merged.append((low, high))
    return merged


def of(ranges: Iterable[tuple[int, int]]) -> Charset:
    merged = united(ranges)
    at = bisect.bisect(merged, (0xE000,))
    if at and merged[at - 1][1] >= 0xD800:
        return intersect(tuple(merged[:at]), ANY) + tuple(merged[at:])
    return tuple(merged)


def of_text(characters: Iterable[str]) -> Charset:
    return of((ord(character), ord(character)) for character in characters)


def intersect(first: Charset, second: Charset) -> Charset:
    shared = []
    i = j = 0
    while i < len(first) and j < len(second):
        low, high = max(first[i][0], second[j][0]), min(first[i][1], second[j][1])
        if low <= high:
            shared.append((low, high))
        if first[i][1] < second[j][1]:
            i += 1
        else:
            j += 1
    if i + j > _RANGES_PER_UNIT:
        checkpoint((i + j) // _RANGES_PER_UNIT)
    return tuple(shared)


def complement(charset: Charset) -> Charset:
    starts = [0, *(high + 1 for _, high in charset)]
    ends = [*(low - 1 for low, _ in charset), LAST]
    return of((low, high) for low, high in zip(starts, ends, strict=True) if low <= high)


def contains(charset: Charset, code_point: int) -> bool:
    at = bisect.bisect(charset, (code_point, LAST))
    return at > 0 and code_point <= charset[at - 1][1]


@functools.lru_cache(maxsize=8192)
def partition(charsets: tuple[Charset, ...]) -> list[tuple[Charset, tuple[int, ...]]]:
    """Disjoint sets that cover `charsets`, each with the indices of those it lies in."""
    toggles = defaultdict(list)
    checkpoint(sum(map(len, charsets)) // 4)
    for index, charset in enumerate(charsets):
        for low, high in charset:
            toggles[low].append(index)
            toggles[high + 1].append(index)
    classes = defaultdict(list)
    inside: set[int] = set()
    start = 0
    for point in sorted(toggles):
        if len(inside) > _RANGES_PER_UNIT:
            checkpoint(len(inside) // _RANGES_PER_UNIT)
        if inside:
            classes[tuple(sorted(inside))].append((start, point - 1))
        inside.symmetric_difference_update(toggles[point])
        start = point
    return [(tuple(ranges), members) for members, ranges in classes.items()]


@functools.lru_cache(maxsize=8192)
def plainest(charset: Charset) -> str:
    """The member to write where any will do: readable, and one byte with no escape if possible."""
    for preferred in ((0x61, 0x7A), (0x30, 0x39), (0x41, 0x5A), (0x23, 0x5B), (0x5D, 0x7E)):
        if shared := intersect(charset, (preferred,)):
            return chr(shared[0][0])
    return chr((intersect(charset, ((0x20, LAST),)) or charset)[0][0])


def members(charset: Charset) -> Iterator[str]:
    return (chr(point) for low, high in charset for point in range(low, high + 1))


@functools.lru_cache(maxsize=8192)
def plain_members(charset: Charset) -> str:
    """The ASCII letters and digits of `charset`, or else a few others, the plainest first."""
    readable = [c for c in _READABLE if contains(charset, ord(c))]
    others = itertools.islice(members(charset), len(_READABLE))
    return "".join(readable or dict.fromkeys([plainest(charset), *others]))


@functools.cache
def every_character() -> str:
    """A string with each code point at its own index."""
    return np.arange(LAST + 1, dtype="<u4").tobytes().decode("utf-32-le", "surrogatepass")


@functools.cache
def matching(character_class: str) -> Charset:
    """What a class such as `\\w` matches in this Python's `re`."""
    runs = re.finditer(f"{character_class}+", every_character())
    return of((run.start(), run.end() - 1) for run in runs)


@functools.lru_cache(maxsize=256)
def with_property(name: str) -> Charset:
    checkpoint(_UNITS_PER_PROPERTY)
    try:
        runs = regex.finditer(rf"\p{{{name}}}+", every_character())
    except regex.error:
        raise ValueError(f"{name} is not a Unicode property") from None
    return of((run.start(), run.end() - 1) for run in runs)


def spell(charset: Charset) -> str:
    def one(point: int) -> str:
        return f"\\x{point:02x}" if point < 0x100 and not chr(point).isalnum() else chr(point)

    checkpoint(len(charset) // 4)
    ranges = [one(low) if low == high else f"{one(low)}-{one(high)}" for low, high in charset]
    return f"[{''.join(ranges)}]" if ranges else "(?!)"
