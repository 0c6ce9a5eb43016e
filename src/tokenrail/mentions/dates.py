"""Find dates as they are written, and have dateutil read them."""

import datetime
import itertools
import unicodedata
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import regex
from dateutil import parser

from tokenrail.mentions import lexicon
from tokenrail.pacing import checkpoint
from tokenrail.types.results import Span

Order = Literal["DMY", "MDY", "YMD"]

# The year of a date in a document that names none. It is a leap year, so that any day fits.
NO_YEAR = 2000
# A year of two digits is in the hundred that begin so long before the document's, or before 2020.
_YEARS_BACK, _USUAL_YEAR = 70, 2020
_DOUBTFUL = 0.3

_OTHER_FIGURE = regex.compile(r"[^\D0-9]|[／．－]")
_FULL_YEAR = r"(?:1[5-9]|2[01])\d\d"
_FIGURES = regex.compile(
    "|".join(
        rf"""(?<!\d|\d{mark})
        (?:(?P<year>{_FULL_YEAR}) (?P<mark>{mark})[ ]? (?P<month>\d\d?) {mark}[ ]? (?P<day>\d\d?)
          |(?P<one>\d\d?) (?P<mark>{mark})[ ]? (?P<two>\d\d?) {mark}[ ]? (?P<year>{_FULL_YEAR}|\d\d)
        )(?!{mark}?\d)"""
        for mark in (r"\.", "/", "[-–]")
    ),
    regex.VERBOSE,
)
# "3/4" and "3.4."
_FIGURES_WITHOUT_YEAR = regex.compile(
    r"""(?<![\w/.,]) (?P<one>\d\d?)
    (?:(?P<mark>/) (?P<two>\d\d?) (?![\w/]|[.,]\d)
      |(?P<mark>\.) (?P<two>\d\d?) \. (?![ ]?\d{4}|\d))""",
    regex.VERBOSE,
)
_COMPACT = regex.compile(r"(?<![\w.,-])(?P<year>(?:19|20)\d\d)(?P<month>\d\d)(?P<day>\d\d)(?!\d)")

# The patterns below see a spelled number as its digits, filled up to its length with \0, and a
# month's name as a run of \x01.
_EAST_ASIAN = regex.compile(
    rf"""(?<!\d) (?:(?P<year>{_FULL_YEAR}) \0*[ ]?[年년][ ]?)? (?P<month>\d\d?) \0*[ ]?[月월]
    (?:[ ]? (?P<day>\d\d?) \0*[ ]?[日号號일])?""",
    regex.VERBOSE,
)
_MONTH = r"(?<!\x01)(?P<month>\x01++)"
_ORDINAL = r"(?:\0++|(?i:st|nd|rd|th|er|\.?[º°]))?"
_DAY = rf"(?<!\d|\d[.,:])(?P<day>\d\d?)(?!\d){_ORDINAL}(?P<day_end>)"
_YEAR = rf"(?P<year>{_FULL_YEAR})(?!\d|\.\d)\0*"
_OF = r"(?i:(?:day\s)?of|de|del)\s{1,3}"
_TO = r"\s?(?:[-–—]|(?i:to|through|until|and|bis(?:\szum)?|und|au|et|al|a|y|tot))\s?"
_DAY_MONTH = rf"""(?:(?<![\w.,:/-]) (?P<first_day>\d\d?) {_ORDINAL}\.? {_TO})?
    {_DAY} (?:\s{{1,3}}{_OF}|\.?\s{{0,3}}|[-/]) {_MONTH}"""
_MONTH_DAY = rf"""{_MONTH} \.? (?:\s{{0,3}}(?i:the\s)?|[-/])
    {_DAY} (?![\w%]|[:.]\d|,\d{{1,3}}(?!\d))
    (?:{_TO} (?P<last_day>\d\d?) {_ORDINAL} (?![\w%]|[:.]\d|[ ]?(?i:[ap]\.?m\b)))?"""
_THEN_YEAR = rf"\.? (?:,?\s{{0,3}}(?:{_OF})?|[-/]) {_YEAR}"
# After a space, two digits may begin a time or count something.
_THEN_SHORT_YEAR = r"""\.? (?:(?:[-/]|,?[ ]?['’]|) (?P<year>\d\d) (?![\d:])
    |[ ] (?P<year>\d\d) (?![\w\0%]|[:.,]\d|[ ](?:\p{Ll}|[AP]M|Uhr)))"""
_NAMED = regex.compile(
    rf"""{_DAY_MONTH} {_THEN_YEAR}
    |{_MONTH_DAY} {_THEN_YEAR}
    |{_DAY_MONTH} (?!{_THEN_SHORT_YEAR}{_ORDINAL},[ ]\d{{4}}) {_THEN_SHORT_YEAR}
    |(?<![\d.,]) {_YEAR} (?:\.?[ ]|[-/]) {_MONTH_DAY}
    |{_MONTH} {_THEN_YEAR}
    |{_DAY_MONTH} (?!\.?[ ]\d\d?{_ORDINAL},?[ ]\d{{4}})
    |{_MONTH_DAY}""",
    regex.VERBOSE,
)


class WrittenDate(NamedTuple):
    """The parts of a date, before any convention says what they mean."""

    span: Span
    # The day and the month as dateutil takes them: "3 May", or "07/05" in either order.
    words: str
    # Four digits, two, or none.
    year: str = ""
    # "/", "." or "-" if the day and the month may be the other way round.
    mark: str = ""
    plausibility: float = 1.0
    # With the month's name and a day: whether the day comes first.
    is_day_first: bool | None = None

    @property
    def has_day(self) -> bool:
        return self.words[0].isdecimal()

    def read(self, order: Order = "DMY", year: int | None = None) -> datetime.date | None:
        """The day, or None if the calendar has none such. `year` is that of the document.

        Figures that fit only another order than `order` are read in that.
        """
        try:
            return parser.parse(
                f"{self.words}/{self.year}".rstrip("/").replace(" ", "/"),
                _Century(year or _USUAL_YEAR),
                default=datetime.datetime(year or NO_YEAR, 1, 1),
                dayfirst=order == "DMY",
                yearfirst=order == "YMD",
            ).date()
        except parser.ParserError:
            return None


class _Century(parser.parserinfo):
    """Takes the century from the document's year, where dateutil would take it from today's."""

    def __init__(self, year: int) -> None:
        super().__init__()
        self._first = year - _YEARS_BACK

    def convertyear(self, year: int, century_specified: bool = False) -> int:
        return year if year >= 100 else self._first + (year - self._first) % 100


def written_dates(text: str, languages: Sequence[str]) -> list[WrittenDate]:
    """All that has the form of a date, in order. No calendar has checked it."""
    found, text = [], _OTHER_FIGURE.sub(_in_ascii, text)
    for date in itertools.chain(_in_figures(text), _with_names(text, languages)):
        checkpoint()
        # Without a year, dateutil would take "45 May" for May 1945.
        if all(1 <= int(figure) <= 31 for figure in regex.findall(r"\d+", date.words)):
            found.append(date)
    return sorted(found, key=lambda date: date.span)


def _in_ascii(figure: regex.Match[str]) -> str:
    return str(unicodedata.decimal(figure[0], unicodedata.normalize("NFKC", figure[0])))


def _words(day: str | None, month: int) -> str:
    name = parser.parserinfo.MONTHS[month - 1][0]
    return f"{day} {name}" if day else name


def _in_figures(text: str) -> Iterator[WrittenDate]:
    for pattern in (_FIGURES, _FIGURES_WITHOUT_YEAR, _COMPACT, _EAST_ASIAN):
        for match in pattern.finditer(text):
            parts = match.groupdict()
            year, mark = parts.get("year") or "", parts.get("mark")
            if parts.get("one") and mark:
                # "1.2.10" is more often a version or a section.
                is_sure = year and (mark != "." or len(year) == 4 or len(match[0]) >= 8)
                words = f"{match['one']}/{match['two']}"
                yield WrittenDate(match.span(), words, year, mark, 1.0 if is_sure else _DOUBTFUL)
            elif 1 <= int(match["month"]) <= 12 and (year or match["day"]):
                words = _words(match["day"], int(match["month"]))
                plausibility = _DOUBTFUL if pattern is _COMPACT else 1.0
                yield WrittenDate(match.span(), words, year, plausibility=plausibility)


def _with_names(text: str, languages: Sequence[str]) -> Iterator[WrittenDate]:
    months = lexicon.months()

    def marked(word: regex.Match[str]) -> str:
        checkpoint(0)
        return "\x01" * len(word[0]) if lexicon.folded(word[0]) in months else word[0]

    for match in _NAMED.finditer(lexicon.WORD.sub(marked, text.replace("\x01", " "))):
        name = text[slice(*match.span("month"))]
        month, year = months[lexicon.folded(name)], match["year"] or ""
        is_native = not month.languages.isdisjoint(["en", *languages])
        # In lower case, these are verbs.
        is_sure = (is_native or (month.is_whole and not languages)) and name not in ("may", "march")
        is_sure |= bool(match["day"]) and len(year) == 4
        if is_sure or month.is_whole:
            is_day_first = match.start("day") < match.start("month") if match["day"] else None
            for span, day in _days(match):
                words, plausibility = _words(day, month.number), 1.0 if is_sure else _DOUBTFUL
                yield WrittenDate(span, words, year, "", plausibility, is_day_first)


def _days(match: regex.Match[str]) -> Iterator[tuple[Span, str | None]]:
    """The day with its span, or the two of a range such as "3–7 May"."""
    day, first, last = match.group("day", "first_day", "last_day")
    if first:
        if int(first) < int(day):
            yield match.span("first_day"), first
        yield (match.start("day"), match.end()), day
    elif last:
        yield (match.start(), match.start("day_end")), day
        if int(last) > int(day):
            yield (match.start("last_day"), match.end()), last
    else:
        yield match.span(), day
