"""Find all the mentions in a text, and settle those that overlap."""

from collections.abc import Iterable, Iterator, Sequence

import regex

from tokenrail.mentions import lexicon
from tokenrail.mentions.conventions import Conventions
from tokenrail.mentions.dates import Order, WrittenDate, written_dates
from tokenrail.mentions.fractions import with_fractions
from tokenrail.mentions.mention import Mention, in_order
from tokenrail.mentions.numerals import find_numerals
from tokenrail.mentions.spelled import find_spelled
from tokenrail.mentions.times import find_datetimes, find_times
from tokenrail.pacing import checkpoint

# The plausibility of a date's or a time's figures as numbers of their own.
_PART = 0.05
# What stands between the words and the digits of "thirty (30)" or "five hundred dollars ($500)".
_RESTATING = regex.compile(r"(?:\s\p{L}{1,12}){0,2}\s?(?:\(\p{Lu}{0,3}\p{Sc}? ?)?")
_FARTHEST_RESTATEMENT = 32
# "3 May" takes its year from a date that begins so soon after it, as in "3 May to 7 June 2014".
_FARTHEST_RANGE = 12
_NEXT_WORD = regex.compile(r" \p{L}")


def find_mentions(text: str, conventions: Conventions | None = None) -> list[Mention]:
    """Every number, date, time, and date with a time, in the order of their spans.

    For a part of a document, give the `conventions` of the whole.
    """
    conventions = conventions or Conventions.of(text)
    languages = conventions.languages
    numerals = list(find_numerals(text, conventions.point_chance, languages))
    # The word in "2.5 million" is no number of its own.
    in_numerals = _covered(text, numerals)
    spelled = [each for each in find_spelled(text, languages) if not in_numerals[each.span[0]]]
    in_digits = _with_digits(text, spelled)
    dates = list(_dates(in_digits, conventions))
    in_dates = _covered(text, dates)
    clocks = find_times(in_digits, may_be_twelve_hour=not languages or "en" in languages)
    times = [time for time in clocks if not in_dates[time.span[0]]]
    in_moments = _covered(text, [*dates, *times])
    joined = with_fractions(text, [*numerals, *spelled], languages)
    numbers = [
        number._replace(plausibility=_PART) if in_moments[number.span[1] - 1] else number
        for number in _without_restatements(text, joined)
    ]
    return in_order([*numbers, *dates, *times, *find_datetimes(text, dates, times)])


def _covered(text: str, mentions: Iterable[Mention]) -> bytearray:
    """For each character, whether it is in one of the mentions that are not in doubt."""
    flags = bytearray(len(text))
    for mention in mentions:
        if mention.plausibility == 1:
            start, end = mention.span
            flags[start:end] = b"\1" * (end - start)
    return flags


def _with_digits(text: str, spelled: Sequence[Mention]) -> str:
    """The text with digits for its spelled whole numbers, filled up so that no span moves."""
    pieces, done = [], 0
    for mention in spelled:
        (start, end), digits = mention.span, str(mention.value)
        # "sept" and "dez" are months too, but not before another word.
        is_month = lexicon.folded(text[start:end]) in lexicon.months()
        if is_month and not _NEXT_WORD.match(text, end):
            continue
        if digits.isdecimal() and len(digits) <= end - start:
            pieces += [text[done:start], digits.ljust(end - start, "\0")]
            done = end
    return "".join([*pieces, text[done:]])


def _dates(text: str, conventions: Conventions) -> Iterator[Mention]:
    written = written_dates(text, conventions.languages)
    for date, following in zip(written, [*written[1:], None], strict=False):
        checkpoint(2)
        if readings := conventions.readings_of(_with_year_of(date, following)):
            yield Mention("date", date.span, readings, date.plausibility)


def _with_year_of(date: WrittenDate, following: WrittenDate | None) -> WrittenDate:
    """Give a date that has no year that of the range which it begins."""
    if date.year or not (following and following.year):
        return date
    if not 0 <= following.span[0] - date.span[1] <= _FARTHEST_RANGE:
        return date
    # Figures may be read in either order, unless one is past 12.
    one, two = map(int, date.words.split("/")) if date.mark else (13, 0)
    order: Order = "DMY" if one > 12 else "MDY"
    first, last, is_known = date.read(order), following.read(order), max(one, two) > 12
    if first and last and is_known and first.month > last.month:
        return date._replace(year=str(last.year - 1))
    return date._replace(year=following.year)


def _without_restatements(text: str, numbers: Sequence[Mention]) -> list[Mention]:
    """Make one mention of a spelled number and its digits in parentheses."""
    kept: list[Mention] = []
    for number in numbers:
        checkpoint()
        if kept and _restates(text, kept[-1], number):
            end = number.span[1] + text.startswith(")", number.span[1])
            kept[-1] = kept[-1]._replace(span=(kept[-1].span[0], end), plausibility=1.0)
        else:
            kept.append(number)
    return kept


def _restates(text: str, words: Mention, digits: Mention) -> bool:
    end, start = words.span[1], digits.span[0]
    return (
        0 <= start - end <= _FARTHEST_RESTATEMENT
        and text[words.span[0]].isalpha()
        and "(" in text[end : start + 1]
        and any(reading.value == words.value for reading in digits.readings)
        and _RESTATING.fullmatch(text, end, start) is not None
    )
