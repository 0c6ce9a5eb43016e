"""How a document writes its numbers and dates, as its own unambiguous mentions show."""

import collections
from collections.abc import Sequence
from typing import NamedTuple

import regex

from tokenrail.mentions import lexicon
from tokenrail.mentions.dates import Order, WrittenDate, written_dates
from tokenrail.mentions.mention import Reading, ranked
from tokenrail.mentions.numerals import decimal_marks
from tokenrail.mentions.times import find_times
from tokenrail.pacing import checkpoint

_MOST_YEARS = 3
_LONE_YEAR = regex.compile(r"(?<![\w\p{Sc}.,#/-])(?:19|20)\d\d(?![\w/-]|[.,]\d| ?\p{Sc})")
_EAST_ASIAN = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}]")
# The weight of a value of which a part is not in the text at all.
_GUESS = 0.2
# The chance of what the language suggests, and of what is all but certain.
_USUAL, _SURE = 0.9, 0.98
# What the language suggests counts as this fraction of one unambiguous mention.
_WEIGHT_OF_LANGUAGE = 0.1


class Conventions(NamedTuple):
    """What settles the readings of a document's mentions. The defaults know nothing."""

    # Empty if the text is too short to tell, or in no language whose spelled numbers are read.
    languages: tuple[str, ...] = ()
    # The chance that the decimal mark is a point, and not a comma.
    point_chance: float = 0.5
    # The chance that 05/07 is the fifth of July.
    day_first_chance: float = 0.5
    # Whether 14/05/07 may begin with its year.
    is_year_first: bool = False
    # The years that a date without one may have, each with its chance, and the likeliest first.
    years: tuple[tuple[int, float], ...] = ()

    @classmethod
    def of(cls, text: str) -> "Conventions":
        """Read the conventions from a whole document."""
        languages = lexicon.languages_of(text)
        dates = [date for date in written_dates(text, languages) if date.plausibility == 1]
        is_east_asian = 10 * len(_EAST_ASIAN.findall(text)) > len(text)
        return cls(
            languages,
            _point_chance(text, dates, ("en",) if is_east_asian else languages),
            _day_first_chance(text, dates, languages, is_east_asian),
            is_east_asian,
            _years(text, dates),
        )

    def readings_of(self, date: WrittenDate) -> tuple[Reading, ...]:
        """The days of the calendar that a written date may be."""
        years: Sequence[tuple[int | None, float]] = self.years or [(None, _GUESS)]
        if date.year:
            years = [(years[0][0], 1.0)]
        orders = self._orders(date)
        scale = (1.0 if date.has_day else _GUESS) / sum(orders.values())
        return ranked(
            Reading(day, weight * chance * scale)
            for order, weight in orders.items()
            for year, chance in years
            if (day := date.read(order, year))
        )

    def _orders(self, date: WrittenDate) -> dict[Order, float]:
        if not date.mark:
            return {"DMY": 1.0}
        chance = self.day_first_chance
        if date.mark == "." and chance > 1 - _USUAL:
            # Hardly anyone puts the month first between points.
            chance = max(chance, _SURE)
        orders: dict[Order, float] = {"DMY": chance, "MDY": 1 - chance}
        if self.is_year_first and len(date.year) == 2:
            orders["YMD"] = 4.0
        return orders


def _after_votes(usual: float, votes_for: int, votes_against: int) -> float:
    """The chance of a convention, from what the language suggests and what the mentions show."""
    total = votes_for + votes_against + _WEIGHT_OF_LANGUAGE
    return (votes_for + usual * _WEIGHT_OF_LANGUAGE) / total


def _point_chance(text: str, dates: Sequence[WrittenDate], languages: Sequence[str]) -> float:
    if list(languages) == ["en"]:
        usual = _USUAL
    elif languages and "en" not in languages:
        usual = 1 - _USUAL
    else:
        usual = 0.3 if any(date.mark == "." for date in dates) else 0.5
    # The point of "14.30 Uhr" or "3.5." is no decimal mark.
    starts = {date.span[0] for date in written_dates(text, languages)}
    starts |= {time.span[0] for time in find_times(text, may_be_twelve_hour=False)}
    votes = collections.Counter(mark for at, mark in decimal_marks(text) if at not in starts)
    return _after_votes(usual, votes["."], votes[","])


def _day_first_chance(
    text: str, dates: Sequence[WrittenDate], languages: Sequence[str], is_east_asian: bool
) -> float:
    if is_east_asian:
        usual = 1 - _USUAL
    elif languages and "en" not in languages:
        usual = _SURE
    elif named := [date.is_day_first for date in dates if date.is_day_first is not None]:
        usual = 0.2 + 0.6 * sum(named) / len(named)
    else:
        # Most of the world puts the day first, and the United States the month.
        usual = 0.4 if "$" in text else 0.6
    figures = [[*map(int, date.words.split("/"))] for date in dates if date.mark]
    day_first = sum(second <= 12 < first for first, second in figures)
    month_first = sum(first <= 12 < second for first, second in figures)
    return _after_votes(usual, day_first, month_first)


def _years(text: str, dates: Sequence[WrittenDate]) -> tuple[tuple[int, float], ...]:
    """The commonest years of the dates, or else of the numbers that look like years."""
    counts: collections.Counter[int] = collections.Counter()
    for date in dates:
        checkpoint(2)
        if date.year and (day := date.read()):
            counts[day.year] += 1
    trust = _USUAL if counts else 0.5
    counts = counts or collections.Counter(map(int, _LONE_YEAR.findall(text)))
    total = counts.total()
    return tuple((year, trust * count / total) for year, count in counts.most_common(_MOST_YEARS))
