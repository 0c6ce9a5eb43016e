"""Find times of day, alone and with a date."""

import bisect
import datetime
from collections.abc import Iterator, Sequence

import regex

from tokenrail.mentions.mention import Mention, Reading, ranked
from tokenrail.pacing import checkpoint

_HALF = r"""(?:\s? (?P<half>(?i:[ap])) (?i:m\b|\.[ ]?m\b\.?)
    |\s (?i:in[ ]the|at)[ ] (?P<half>morning|afternoon|evening|night))"""
_ZONE = r"""(?P<zone>Z\b
    |(?:[ ]?(?:UTC|GMT))? [-+]\d\d:?\d\d (?![\d:])
    |[ ]?(?:UTC|GMT) (?:[-+]\d\d?)?\b)"""
_MINUTE = r"(?P<minute>\d\d)"
# The "-4 pm" of "2-4 pm". It is also a part of a verbose pattern.
_END_OF_RANGE = regex.compile(
    r"[ ]?(?:[-–]|to[ ])[ ]?(?P<end_hour>\d\d?)(?::\d\d)?\s?(?P<end_half>(?i:[ap]))(?i:\.?m\b)"
)
# A spelled number is seen as its digits, filled up to its length with \0.
_TIME = regex.compile(
    rf"""(?<![\d:]|\d[.,]|:\d\d:\d\d[-+]) (?P<hour>\d\d?) \0* (?:
    # 14:30:15.5+02:00
    :{_MINUTE} :(?P<second>\d\d) (?:\.(?P<fraction>\d{{1,9}}))? (?![\d:]) {_HALF}?
      (?:{_ZONE}|[ ](?P<zone>[-+](?:0\d|1[0-4])[034][05])(?![\d.,:]))?
    # 2:30 pm. After the minutes, "-17:00" ends a range and is no zone.
    |[:：]{_MINUTE} (?![\d:]) {_HALF}? (?:(?!-){_ZONE}|[ ]Uhr\b)?
    # 2 pm, 14.30 Uhr, two o'clock
    |(?:\.{_MINUTE})? (?:{_HALF}|\s?(?:Uhr|uur)\b|\so['’]clock{_HALF}?)
    # 14 h 30, 14 horas
    |(?P<unit>[ ]?h) (?:[ ]?{_MINUTE})?\b
    |(?P<unit>\s(?:heures|horas))\b
    # 下午2点30分
    |(?<=(?P<half>[上下]午|午[前後]|晚上|早上|오[전후])?[ ]?\d+\0*) [時时点點시] (?![間间])
      (?:[ ]?(?P<minute>\d\d?)\0*[分분]|(?P<and_half>半))?
    # 2 of 2-4 pm
    |(?={_END_OF_RANGE.pattern})
    # at 2
    |(?<=\b(?i:at|um|las|alle|às|om)[ ]\d+\0*) (?P<bare>) (?:\.{_MINUTE})? (?![\w\0%]|[.,:/]\d)
    )""",
    regex.VERBOSE,
)
_NAMED = regex.compile(
    r"(?i)\b(?:(?P<noon>noon|midday|midi|mediodía)|midnight|minuit|medianoche|mitternacht)\b"
)
_LATER_HALVES = ("p", "afternoon", "evening", "night", "下午", "午後", "晚上", "오후")
# What may stand between a date and its time: a few marks, and words such as "at" or "a las".
_BETWEEN = regex.compile(r"[\s,@–-]{0,3}(?:\p{L}{1,8}[\s:]{0,3}){0,2}")
_DAWN = 6
_FARTHEST = 25
_DOUBTFUL = 0.3


def find_times(text: str, may_be_twelve_hour: bool) -> Iterator[Mention]:
    """Yield the times. On a twelve-hour clock, "7:30" may be in the evening."""
    for match in _TIME.finditer(text):
        checkpoint(2)
        if readings := _readings(match, may_be_twelve_hour):
            # "2 h" may be a duration, and "at 5" a price.
            is_doubtful = match["bare"] is not None or (match["unit"] and not match["minute"])
            start = min(match.start(), match.start("half")) if match["half"] else match.start()
            span = start, match.end()
            yield Mention("time", span, readings, _DOUBTFUL if is_doubtful else 1.0)
    for match in _NAMED.finditer(text):
        checkpoint()
        yield Mention("time", match.span(), (Reading(datetime.time(12 if match["noon"] else 0)),))


def _readings(match: regex.Match[str], may_be_twelve_hour: bool) -> tuple[Reading, ...]:
    hour, minute, second = (int(match[name] or 0) for name in ("hour", "minute", "second"))
    minute = 30 if match["and_half"] else minute
    hours = {0 if (hour, minute) == (24, 0) else hour: 1.0}
    if match["half"] and hour <= 12:
        is_small_hours = match["half"] == "night" and hour % 12 < _DAWN
        is_later = match["half"].lower().startswith(_LATER_HALVES) and not is_small_hours
        hours = {hour % 12 + 12 * is_later: 1.0}
    elif 0 < hour <= 12 and (end := _END_OF_RANGE.match(match.string, match.end())):
        # "11-1 pm" begins in the other half of the day.
        is_later = (end["end_half"] in "pP") != (hour % 12 > int(end["end_hour"]) % 12)
        hours = {hour % 12 + 12 * is_later: 1.0}
    elif may_be_twelve_hour and len(match["hour"]) == 1 and hour and not match["second"]:
        # Little happens before seven in the morning.
        later = 0.7 if hour < 7 else 0.3
        hours = {hour: 1 - later, hour + 12: later}
    microsecond = int((match["fraction"] or "").ljust(6, "0")[:6])
    try:
        zone = _zone(match["zone"])
        return ranked(
            Reading(datetime.time(each, minute, second, microsecond, zone), weight)
            for each, weight in hours.items()
        )
    except ValueError:
        # No clock shows it.
        return ()


def _zone(written: str | None) -> datetime.timezone | None:
    """The offset as people mean it. dateutil reads "UTC+2" as POSIX does, two hours behind."""
    if written is None:
        return None
    if not (offset := regex.search(r"([-+])(\d\d?):?(\d\d)?", written)):
        return datetime.UTC
    shift = datetime.timedelta(hours=int(offset[2]), minutes=int(offset[3] or 0))
    return datetime.timezone(-shift if offset[1] == "-" else shift)


def find_datetimes(
    text: str, dates: Sequence[Mention], times: Sequence[Mention]
) -> Iterator[Mention]:
    """Yield each date with the time that follows it closely, or else with the one before it."""
    times = sorted(times, key=lambda time: time.span)
    starts = [time.span[0] for time in times]
    for date in dates:
        checkpoint()
        at = bisect.bisect_left(starts, date.span[1])
        for time in [*times[at : at + 1], *times[max(at - 1, 0) : at]]:
            first, last = sorted([date.span, time.span])
            if 0 <= last[0] - first[1] <= _FARTHEST and _BETWEEN.fullmatch(text, first[1], last[0]):
                plausibility = min(date.plausibility, max(time.plausibility, 0.9))
                yield Mention("datetime", (first[0], last[1]), _joined(date, time), plausibility)
                break


def _joined(date: Mention, time: Mention) -> tuple[Reading, ...]:
    return ranked(
        Reading(datetime.datetime.combine(day.value, clock.value), day.weight * clock.weight)
        for day in date.readings
        for clock in time.readings
        if isinstance(day.value, datetime.date) and isinstance(clock.value, datetime.time)
    )
