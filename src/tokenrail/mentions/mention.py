"""A place in a text that gives a number, a date or a time."""

import datetime
from collections.abc import Iterable
from decimal import Decimal
from typing import Literal, NamedTuple

from tokenrail.types.results import Span

Kind = Literal["number", "date", "time", "datetime"]
Value = Decimal | datetime.date | datetime.time | datetime.datetime
# How else a field may want a number: "12%" as 0.12, "2.5 million" as 2.5, or "-5" as 5.
Form = Literal["", "fraction", "unscaled", "unsigned"]


class Reading(NamedTuple):
    """One value that a mention may have, and the chance that it is the one meant."""

    value: Value
    weight: float = 1.0
    form: Form = ""


class Mention(NamedTuple):
    """Some characters and what they may mean. Mentions may overlap, as a date and its year do."""

    kind: Kind
    span: Span
    # The likeliest comes first. The weights sum to less than 1 if a part of the value is a guess.
    readings: tuple[Reading, ...]
    # Below 1 if the characters may well be something else, such as a part of a code or of a date.
    plausibility: float = 1.0

    @property
    def value(self) -> Value:
        return self.readings[0].value


def ranked(readings: Iterable[Reading]) -> tuple[Reading, ...]:
    """Each value once, with the sum of its weights, and the likeliest first."""
    by_value: dict[Value, Reading] = {}
    for reading in readings:
        known = by_value.get(reading.value, reading._replace(weight=0.0))
        by_value[reading.value] = known._replace(weight=known.weight + reading.weight)
    return tuple(sorted(by_value.values(), key=lambda reading: -reading.weight))


def in_order(mentions: Iterable[Mention]) -> list[Mention]:
    """By their starts, and the longer first."""
    return sorted(mentions, key=lambda mention: (mention.span[0], -mention.span[1]))
