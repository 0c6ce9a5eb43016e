"""Numbers and amounts that are written in digits, of any script."""

import contextlib
import functools
import itertools
import unicodedata
from collections.abc import Iterator, Sequence
from decimal import Decimal

import regex
from babel import numbers

from tokenrail.mentions import lexicon
from tokenrail.mentions.mention import Form, Mention, Reading, ranked
from tokenrail.pacing import checkpoint
from tokenrail.types.results import Span

# Digits with the marks between them. A plain space counts only in a well-grouped number.
_NUMERAL = regex.compile(
    r"""(?:\d{1,3}(?:[ ]\d{3}){1,6}(?!\d)(?:[.,]\d+)?(?![.,:/]?\d)
    |(?<![\w.,)])\.\d+(?![.,]?\d)
    |\d+(?:[.,٫٬．]\d+|['’\u00a0\u202f\u2009，]\d{3}(?!\d))*)
    (?:[eE][-+]?\d{1,2}(?![\w-]))?""",
    regex.VERBOSE,
)
_FRACTION = regex.compile(
    r"(?<![\d/.,])(?:(?P<whole>\d{1,6})[ -]??)??"
    r"(?:(?P<vulgar>[¼-¾⅐-⅞])|(?<!\d)(?P<above>[1-9])[/⁄](?P<below>[2348]|16)(?![\d/]))"
)
_PLAIN_MARKS = str.maketrans("٫٬．，", ".,.,", " '’\u00a0\u202f\u2009")
# Babel's locales that have each decimal mark. India's groups two digits at a time.
_LOCALES = {".": ("en", "en_IN"), ",": ("de",)}
# A longer run of digits is a code, and is past what a Decimal holds exactly.
_LONGEST = 28
# How far from a numeral its sign and its currency may begin.
_REACH = 8

_CURRENCY = r"(?:\p{Lu}{0,2}\p{Sc}|\p{Lu}{2,3})"
_MINUS_BEFORE = regex.compile(rf"(?<![\w%)/.+-])[-−–](?:{_CURRENCY} ?)?\Z")
_AFTER_NUMBER = regex.compile(r"\d \Z")
_MINUS_AFTER = regex.compile(r"-(?!\S)")
_OPENING = regex.compile(rf"\((?:{_CURRENCY} ?)?\Z")
_CLOSING = regex.compile(rf"(?: ?{_CURRENCY})?\)(?P<ends_cell>[ ]*(?:[\r\n\t|]|\Z)|  )?")
_CURRENCY_BEFORE = regex.compile(r"(?:(?P<symbol>\p{Sc})|(?<!\p{L})(?P<code>\p{L}{1,3}))\s?\Z")
_PERCENT = regex.compile(r"\s?[%％٪]| (?i:per ?cent|prozent|pour ?cent|por ciento)\b")
_SCALE = regex.compile(r"(?P<gap>\s?)(?P<word>[万萬億亿만억]|[\p{L}\p{M}]+)")
# In "2 M $15" the symbol is the next number's.
_SYMBOL_BEFORE, _SYMBOL_AFTER = regex.compile(r"\p{Sc}\Z"), regex.compile(r"\s?\p{Sc}(?!\s?\d)")
# "T-shirt" and "B&B", but not "$5m-a-year".
_JOINED_WORD = regex.compile(r"(?<=\s\p{L})[-&]\p{L}")
# "1億2000万" and "3万5000"
_HAN_PARTS = regex.compile(
    r"(?<![\d.,])(?:\d{1,4}[兆조億亿억万萬만]){1,3}(?:\d{1,4}(?![\d.,]?\d))?"
)
_HAN_PART = regex.compile(r"(\d+)(\D?)")
_HAN_POWERS = (
    {"": 0} | dict.fromkeys("万萬만", 4) | dict.fromkeys("億亿억", 8) | dict.fromkeys("兆조", 12)
)
_CODE_LETTER = regex.compile(r"[\p{Latin}_]")
# A clause's number at the start of a line, and citations in square brackets.
_NO_AMOUNT = regex.compile(
    r"(?<=(?:\A|\n)[ \t]{0,8})\d\d?\.\d\d?\.?[ \t]+\p{Lu}\p{L}{2}|(?<=\[)[\d,]+\]"
)

# The weight of a number's other forms: 5 for "-5", 0.12 for "12%" and 2.5 for "2.5 million".
_OTHER_FORM = 0.02
_DOUBTFUL = 0.2
# Three digits after a mark are so many times more often a group than a fraction.
_ODDS_OF_GROUP = 3


def decimal_marks(text: str) -> Iterator[tuple[int, str]]:
    """Yield the start and the decimal mark of each numeral that can be read in only one way."""
    for match in _NUMERAL.finditer(text):
        checkpoint()
        if len(values := _values_by_mark(match[0])) == 1 and not _NO_AMOUNT.match(
            text, match.start()
        ):
            yield match.start(), next(iter(values))


def find_numerals(text: str, point_chance: float, languages: Sequence[str]) -> Iterator[Mention]:
    """Yield the numbers in digits. `point_chance` is the chance that the decimal mark is "."."""
    sums, fractions = list(_han_sums(text)), []
    for match in _FRACTION.finditer(text):
        if (scaled := with_scale(text, fraction := _fraction(match), languages)) == fraction:
            fractions.append(fraction)
        else:
            # "3/4 million" is no date, and has no "4 million" in it.
            sums.append(scaled._replace(plausibility=1.0))
    yield from sums
    in_sums = {at for each in sums for at in range(*each.span)}
    for match in _NUMERAL.finditer(text):
        for span, plausibility in _numerals_in(match, point_chance):
            checkpoint(4)
            if span[0] in in_sums:
                continue
            if readings := _readings(text[slice(*span)], point_chance):
                bare = Mention("number", span, readings, plausibility)
                yield _with_sign(text, with_unit(text, _unless_code(text, bare), languages))
    yield from fractions


def _han_sums(text: str) -> Iterator[Mention]:
    """Numbers of several parts, each with a smaller power of ten than the one before."""
    for match in _HAN_PARTS.finditer(text):
        checkpoint()
        parts = [(int(digits), _HAN_POWERS[unit]) for digits, unit in _HAN_PART.findall(match[0])]
        if parts[1:] and all(a[1] > b[1] for a, b in itertools.pairwise(parts)):
            value = Decimal(sum(number * 10**power for number, power in parts))
            yield Mention("number", match.span(), (Reading(value),))


def _readings(numeral: str, point_chance: float) -> tuple[Reading, ...]:
    values, chances = _values_by_mark(numeral), {".": point_chance, ",": 1 - point_chance}
    odds = {mark: chances[mark] * (1 if mark in numeral else _ODDS_OF_GROUP) for mark in values}
    return ranked(Reading(value, odds[mark] / sum(odds.values())) for mark, value in values.items())


def _numerals_in(match: regex.Match[str], point_chance: float) -> Iterator[tuple[Span, float]]:
    """The match and, where it may be several numbers, each of those, with its plausibility."""
    written, values = match[0], _values_by_mark(match[0])
    if " " in written:
        # "2 100.00" is more often a quantity and a price than one amount.
        separator, is_whole = " ", "." not in written
    elif "," in written and (not values or (point_chance > 0.95 and "." not in values)):
        separator, is_whole = ",", False
    else:
        yield match.span(), 1.0
        return
    yield match.span(), 1.0 if is_whole else 0.5
    for part in regex.finditer(f"[^{separator}]+", written):
        start, end = (match.start() + at for at in part.span())
        yield (start, end), _DOUBTFUL if is_whole else 1.0


@functools.lru_cache(maxsize=4096)
def _read(numeral: str) -> dict[str, Decimal]:
    digits, _, exponent = numeral.translate(_PLAIN_MARKS).lower().partition("e")
    digits = "".join(str(unicodedata.decimal(each, each)) for each in digits)
    values = {}
    for mark, locales in _LOCALES.items():
        for locale in locales:
            with contextlib.suppress(numbers.NumberFormatError):
                value = numbers.parse_decimal(digits, locale, strict=True)
                values[mark] = value.scaleb(int(exponent)) if exponent else value
                break
    # A number that is grouped by spaces or apostrophes has no other mark between its groups.
    if len(digits) < len(numeral) and not exponent and any(mark in digits for mark in values):
        return {mark: value for mark, value in values.items() if mark in digits}
    return values


def _values_by_mark(numeral: str) -> dict[str, Decimal]:
    """The numeral's value under each decimal mark that makes it well-formed."""
    return _read(numeral) if len(numeral) <= _LONGEST else {}


def _unless_code(text: str, mention: Mention) -> Mention:
    """Doubt digits that follow a letter, as in "A4", unless the letters name a currency."""
    start, end = mention.span
    if not (start and _CODE_LETTER.match(text, start - 1)) or _follows_currency(text, start):
        return mention
    doubt = _DOUBTFUL**2 if _CODE_LETTER.match(text, end) else _DOUBTFUL
    return mention._replace(plausibility=mention.plausibility * doubt)


def _follows_currency(text: str, start: int) -> bool:
    match = _before(_CURRENCY_BEFORE, text, start)
    return bool(match and (match["symbol"] or match["code"] in lexicon.currency_codes()))


def with_unit(text: str, mention: Mention, languages: Sequence[str]) -> Mention:
    """Take in a per cent sign, or a word such as "million"."""
    start, end = mention.span
    if percent := _PERCENT.match(text, end):
        fractions = _multiplied(mention, Decimal("0.01"))
        return _in_two_forms((start, percent.end()), mention, fractions, "fraction")
    return with_scale(text, mention, languages)


def with_scale(text: str, mention: Mention, languages: Sequence[str]) -> Mention:
    """Take in a word such as "million", or two that rise, such as "hundred thousand"."""
    if not (first := _scale_after(text, mention.span, languages)):
        return mention
    start, (power, end) = mention.span[0], first
    if (second := _scale_after(text, (start, end), languages)) and second[0] > power:
        power, end = power + second[0], second[1]
    scaled = _multiplied(mention, Decimal(10**power))
    return _in_two_forms((start, end), scaled, mention, "unscaled")


def _scale_after(text: str, span: Span, languages: Sequence[str]) -> tuple[int, int] | None:
    """The power of ten and the end of the scale that follows a number."""
    scale = _SCALE.match(text, span[1])
    if not (scale and (power := power_of(word := lexicon.folded(scale["word"]), languages))):
        return None
    # Without a currency, "5 m" is a length, and "12B" a flat.
    is_short = len(word) <= 2 and word.isascii() and (word != "k" or bool(scale["gap"]))
    if is_short and not _is_amount(text, (span[0], scale.end())):
        return None
    return power, scale.end()


def power_of(word: str, languages: Sequence[str]) -> int | None:
    """The power of ten that a folded word stands for. A short one must be of those languages."""
    powers = lexicon.scales().get(word, {})
    power = next((powers[each] for each in (*languages, "en") if each in powers), None)
    if len(word) > 5 or not word.isascii():
        return power or next(iter(powers.values()), None)
    return power


def _is_amount(text: str, span: Span) -> bool:
    """Whether a currency's symbol belongs to the span, and its last letter begins no word."""
    has_symbol = _before(_SYMBOL_BEFORE, text, span[0]) or _SYMBOL_AFTER.match(text, span[1])
    return bool(has_symbol) and not _JOINED_WORD.match(text, span[1])


def _with_sign(text: str, mention: Mention) -> Mention:
    """Take in a minus, or the parentheses in which accounts put a negative amount."""
    (start, end), negative = mention.span, _multiplied(mention, Decimal(-1))
    if minus := _before(_MINUS_BEFORE, text, start):
        # "5 -10" may be a range, and "1 -50.00" is a row of a table.
        is_range = text[start:end].isdecimal() and _before(_AFTER_NUMBER, text, minus.start())
        if is_range:
            return _in_two_forms(mention.span, mention, negative, "", _DOUBTFUL)
        return _in_two_forms((minus.start(), end), negative, mention, "unsigned")
    is_amount = not text[start:end].isdecimal() or _follows_currency(text, start)
    if is_amount and _MINUS_AFTER.match(text, end):
        return _in_two_forms((start, end + 1), negative, mention, "unsigned", 0.2)
    opening, closing = _before(_OPENING, text, start), _CLOSING.match(text, end)
    if is_amount and opening and closing and not _PERCENT.match(text, end - 1):
        # Within a sentence, parentheses around a price more often hold an aside.
        has_currency = opening[0] != "(" or text[end] != ")"
        is_aside = has_currency and closing["ends_cell"] is None
        span = opening.start(), text.index(")", end) + 1
        return _in_two_forms(span, negative, mention, "unsigned", 0.8 if is_aside else 0.3)
    return mention


def _in_two_forms(
    span: Span, usual: Mention, other: Mention, form: Form, chance: float = _OTHER_FORM
) -> Mention:
    """One mention over `span`, which with that chance has the readings of `other`."""
    readings = [each._replace(weight=each.weight * (1 - chance)) for each in usual.readings]
    readings += [Reading(each.value, each.weight * chance, form) for each in other.readings]
    return usual._replace(span=span, readings=ranked(readings))


def _multiplied(mention: Mention, factor: Decimal) -> Mention:
    readings = tuple(
        reading._replace(value=_times(reading.value, factor))
        for reading in mention.readings
        if isinstance(reading.value, Decimal)
    )
    return mention._replace(readings=readings)


def _times(value: Decimal, factor: Decimal) -> Decimal:
    product = value * factor
    if not product:
        # Zero has no sign.
        return value
    # 2.5 million has no decimal place.
    return Decimal(int(product)) if factor > 1 and product == int(product) else product


def _fraction(match: regex.Match[str]) -> Mention:
    checkpoint()
    above, below = match["above"], match["below"]
    if match["vulgar"]:
        above, below = unicodedata.normalize("NFKD", match["vulgar"]).split("⁄")
    value = int(match["whole"] or 0) + round(Decimal(above) / Decimal(below), 6).normalize()
    # "3/4" may be a date or a score too.
    is_sure = match["vulgar"] or match["whole"]
    return Mention("number", match.span(), (Reading(value),), 1.0 if is_sure else 0.5)


def _before(pattern: regex.Pattern[str], text: str, end: int) -> regex.Match[str] | None:
    return pattern.search(text, max(end - _REACH, 0), end)
