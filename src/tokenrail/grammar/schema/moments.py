"""The dates, times and durations that pydantic reads, within their bounds."""

import contextlib
import datetime
import functools
from collections.abc import Iterator
from typing import Any

import pydantic

from tokenrail.grammar.regex import terms
from tokenrail.grammar.regex.terms import (
    EMPTY,
    EVERYTHING,
    NOTHING,
    Term,
    both,
    cat,
    either,
    literal,
)
from tokenrail.grammar.schema import numbers
from tokenrail.grammar.schema.formats import ascii_term
from tokenrail.grammar.schema.standard_formats import CLOCK, DATE

_SECOND, _DAY = datetime.timedelta(seconds=1), datetime.timedelta(days=1)
_SOME_DAY = datetime.date(2000, 1, 1)
_FRACTION = r"(?:\.\d{1,9})?"
_SECONDS = rf"{CLOCK}:[0-5]\d"
# Each unit's seconds, how it is written, and what may follow it and still be less than one more.
_UNITS = [
    (86400, "P", "D", r"(?:T(?:1?\d|2[0-3])H(?:[0-5]?\dM)?)?"),
    (3600, "PT", "H", r"(?:[0-5]?\dM)?(?:[0-5]?\dS)?"),
    (60, "PT", "M", r"(?:[0-5]?\dS)?"),
    (1, "PT", "S", ""),
]
# pydantic reads a count of up to 32 bits, and a time part of that many seconds.
_MOST_DAYS, _MOST_SECONDS = 999_999_998, 2**32 - 3601
_ANY_DURATION = (
    r"-?P(?=.)(?:\d{1,4}Y)?(?:\d{1,4}M)?(?:\d{1,4}W)?(?:\d{1,7}D)?"
    r"(?:T(?=.)(?:\d{1,5}H)?(?:\d{1,7}M)?(?:\d{1,9}(?:\.\d{1,6})?S)?)?"
)


def _bounds(facts: dict[str, Any], kind: type) -> dict[str, Any]:
    names = [name for name in ("ge", "gt", "le", "lt") if name in facts]
    return {name: pydantic.TypeAdapter(kind).validate_python(facts[name]) for name in names}


def _beyond(text: str, is_later: bool) -> Term:
    """The texts in the layout of `text` that sort after it, or with `is_later` False before it."""
    term = NOTHING
    for character in reversed(text):
        digits = (ord(character) + 1, ord("9")) if is_later else (ord("0"), ord(character) - 1)
        has_others = character.isdigit() and digits[0] <= digits[1]
        others = cat(terms.chars((digits,)), EVERYTHING) if has_others else NOTHING
        term = either(others, cat(literal(character), term))
    return term


def date_term(facts: dict[str, Any]) -> Term:
    parts = [DATE.term]
    for name, day in _bounds(facts, datetime.date).items():
        same = literal(day.isoformat()) if name[1] == "e" else NOTHING
        parts.append(either(_beyond(day.isoformat(), name[0] == "g"), same))
    return both(*parts)


def _offsets(wanted: str | int | None, zone: datetime.tzinfo | None = None) -> Term:
    """The UTC offsets that `wanted` allows. With `zone`, only that zone's."""
    if isinstance(wanted, int):
        zone = datetime.timezone(wanted * _SECOND)
    offset = ascii_term(f"Z|[-+]{CLOCK}")
    if zone:
        written = datetime.time(tzinfo=zone).isoformat()[len("00:00:00") :]
        offset = either(literal(written), literal("Z") if written == "+00:00" else NOTHING)
    return EMPTY if wanted == "naive" else terms.optional(offset) if wanted is None else offset


def moment_term(facts: dict[str, Any]) -> Term:
    """A datetime or a time. With bounds it is written in full, so that it sorts as it compares."""
    has_day, wanted = facts["type"] == "datetime", facts.get("tz_constraint")
    day = DATE.term if has_day else EMPTY
    bounds = _bounds(facts, datetime.datetime if has_day else datetime.time)
    if not bounds:
        separator = "[T ]" if has_day else ""
        clock = ascii_term(rf"{separator}{CLOCK}(?::[0-5]\d{_FRACTION})?")
        return cat(day, clock, _offsets(wanted))
    if not has_day:
        bounds = {name: datetime.datetime.combine(_SOME_DAY, at) for name, at in bounds.items()}
    offsets = [at.utcoffset() for at in bounds.values() if at.tzinfo]
    offsets = [wanted * _SECOND] if offsets and isinstance(wanted, int) else offsets
    zone = datetime.timezone(offsets[0]) if offsets else None
    local = {
        k: at.astimezone(zone) if at.tzinfo and wanted != "naive" else at
        for k, at in bounds.items()
    }
    separator = "T" if has_day else ""
    whole = cat(day, ascii_term(f"{separator}{_SECONDS}{_FRACTION}"))
    # pydantic compares a value that has no offset with each bound's own clock.
    wanted_near = wanted or ("aware" if len(set(offsets)) > 1 else None)
    near = cat(both(whole, *_within(local, has_day)), _offsets(wanted_near, zone))
    if not (zone and has_day):
        return near
    with contextlib.suppress(OverflowError):
        inner = {name: at + (2 if name[0] == "g" else -2) * _DAY for name, at in local.items()}
        return either(near, cat(both(whole, *_within(inner, has_day)), _offsets(wanted)))
    return near


def _within(bounds: dict[str, datetime.datetime], has_day: bool) -> Iterator[Term]:
    for name, at in bounds.items():
        text = (at if has_day else at.time()).replace(microsecond=0, tzinfo=None).isoformat()
        same = NOTHING
        if name == "ge" and not at.microsecond:
            same = cat(literal(text), EVERYTHING)
        elif name == "le" or (name == "lt" and at.microsecond):
            same = literal(text)
        yield either(_beyond(text, name[0] == "g"), same)


def duration_term(facts: dict[str, Any]) -> Term:
    bounds = _bounds(facts, datetime.timedelta)
    if not bounds:
        return ascii_term(rf"{_ANY_DURATION}|{_SECONDS}")
    seconds = numbers.Interval()
    for name, span in bounds.items():
        narrow = seconds.above if name[0] == "g" else seconds.below
        seconds = narrow((span.total_seconds(), name[1] == "t"))
    negated = numbers.Interval(*(end and (-end[0], end[1]) for end in reversed(seconds)))
    return either(_durations(seconds), cat(literal("-"), _durations(negated)))


def _durations(seconds: numbers.Interval) -> Term:
    """The unsigned durations that lie in `seconds`."""
    options = []
    for size, start, unit, smaller in _UNITS:
        most = _MOST_DAYS if unit == "D" else _MOST_SECONDS // size
        low, high = (end and (end[0] / size, end[1]) for end in seconds)
        counts = numbers.Interval(low, high).above((0, False)).below((most, False))
        with_room = counts.below((high[0] - 1, False)) if high else counts
        written = functools.partial(cat, literal(start))
        options.append(written(numbers.integers(counts), literal(unit)))
        options.append(written(numbers.integers(with_room), literal(unit), ascii_term(smaller)))
    return either(*options)
