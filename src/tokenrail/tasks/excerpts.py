"""A long document as an example: the passages around its values, and the record that they give."""

import datetime
import functools
import re
from collections.abc import Iterator, Mapping
from decimal import Decimal
from typing import Any

from tokenrail.grammar.schema.validator import pointer_of
from tokenrail.mentions.find import find_mentions
from tokenrail.types.results import Span

# All these are numbers of characters. A text up to this length is its own excerpt.
_LONGEST = 1200
# Kept on either side of a value, and of the document's start, which says what kind it is.
_CONTEXT, _OPENING = 80, 200
_GAP = "\n[…]\n"
# Keys and indices that lead into a record.
Path = tuple[str | int, ...]


def excerpt(text: str, record: Any, spans: Mapping[str, Span]) -> tuple[str, Any]:
    """Shorten an example. `spans` says where values stand, by their JSON pointers.

    Every value outside a list stays, and so does the first item of each list. Further items are
    added while there is room. The record keeps just those items that the passages show.
    """
    if len(text) <= _LONGEST:
        return text, record
    # The spans of each item of an outermost list, and under () those of all other values.
    groups: dict[Path, list[Span]] = {(): []}
    mentions = functools.cache(lambda: _mentions_in(text))
    for path, value in leaves_of(record):
        found = groups.setdefault(_item_of(path), [])
        span = spans.get(pointer_of(path)[1:]) or _find(text, value)
        if span := span or (None if value is None else mentions().get(_as_read(value))):
            found.append(span)
    passages = [_whole_words(text, 0, _OPENING)]
    # The lists take turns.
    for item in sorted(groups, key=lambda path: path[-1:]):
        around = [_whole_words(text, a - _CONTEXT, b + _CONTEXT) for a, b in groups[item]]
        merged = _merged([*passages, *around])
        if item[-1:] in ((), (0,)) or sum(end - start for start, end in merged) <= _LONGEST:
            passages = merged
    if not any(groups.values()):
        # Nothing shows where the answer comes from, as for a label.
        ending = _whole_words(text, len(text) - _LONGEST // 3, len(text))
        passages = _merged([_whole_words(text, 0, 2 * _LONGEST // 3), ending])
    shown = [text[start:end] for start, end in passages]

    def is_shown(span: Span) -> bool:
        return any(start <= span[0] and span[1] <= end for start, end in passages)

    dropped = {item for item, found in groups.items() if not all(map(is_shown, found))}
    # An example that passes over a name in its own text would teach the model to do so.
    dropped -= {
        path
        for path, value in leaves_of(record)
        if path in dropped and any(_find(passage, value) for passage in shown)
    }
    return _GAP.join(shown), _without(record, dropped)


def passages_around(text: str, spans: list[Span], context: int) -> str:
    """The spans with so many characters on either side, in the text's order. Gaps are marked."""
    passages = _merged([_whole_words(text, a - context, b + context) for a, b in spans])
    return _GAP.join(text[start:end].strip() for start, end in passages)


def leaves_of(data: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Each value of some JSON data that is no list or object, with its path."""
    if isinstance(data, dict | list):
        for key, part in data.items() if isinstance(data, dict) else enumerate(data):
            yield from leaves_of(part, (*path, key))
    else:
        yield path, data


def _item_of(path: Path) -> Path:
    """The path up to its first index, or () if it has none."""
    return next((path[: at + 1] for at, key in enumerate(path) if isinstance(key, int)), ())


def _find(text: str, value: Any) -> Span | None:
    """The first place where a string or a number stands as whole words."""
    if value is None or isinstance(value, bool) or not (words := str(value).split()):
        return None
    pattern = r"\s+".join(map(re.escape, words))
    # Only ASCII counts, as other scripts may put no space between words.
    found = re.search(rf"(?<![A-Za-z0-9]){pattern}(?![A-Za-z0-9])", text)
    return found.span() if found else None


def _mentions_in(text: str) -> dict[Any, Span]:
    """The first place of each number, date and time, however the text spells it."""
    mentions = reversed(find_mentions(text))
    return {_as_read(reading[0]): each.span for each in mentions for reading in each.readings}


def _as_read(value: Any) -> Any:
    """A number as a Decimal, and a date or a time as JSON has it."""
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    return Decimal(str(value)) if re.fullmatch(r"-?\d+(\.\d+)?", str(value)) else str(value)


def _whole_words(text: str, start: int, end: int) -> Span:
    """Widen a passage to the nearest white space, if there is some nearby."""
    start, end = max(start, 0), min(end, len(text))
    before = re.search(r"(?:^|(?<=\s))\S{0,30}\Z", text[max(start - 31, 0) : start])
    after = re.match(r"\S{0,30}(?!\S)", text[end : end + 31])
    return start - (len(before[0]) if before else 0), end + (len(after[0]) if after else 0)


def _merged(passages: list[Span]) -> list[Span]:
    merged: list[Span] = []
    for start, end in sorted(passages):
        if merged and start <= merged[-1][1] + len(_GAP):
            merged[-1] = merged[-1][0], max(end, merged[-1][1])
        else:
            merged.append((start, end))
    return merged


def _without(data: Any, dropped: set[Path], path: Path = ()) -> Any:
    if isinstance(data, dict):
        return {key: _without(part, dropped, (*path, key)) for key, part in data.items()}
    if isinstance(data, list):
        return [item for index, item in enumerate(data) if (*path, index) not in dropped]
    return data
