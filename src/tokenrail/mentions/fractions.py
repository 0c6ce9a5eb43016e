"""Numbers with a fraction in words: "two and a half", "half a million", "a million and a half"."""

from collections.abc import Sequence
from decimal import Decimal

import regex

from tokenrail.mentions import lexicon
from tokenrail.mentions.mention import Mention, Reading, in_order
from tokenrail.mentions.numerals import power_of, with_scale, with_unit
from tokenrail.mentions.spelled import find_spelled
from tokenrail.pacing import checkpoint

# One line break may only wrap a sentence.
_GAP = r"(?:[^\S\n]?\n|[^\S\n]|-)"
_FRACTION = regex.compile(
    rf"""\b(?:
    (?:(?:a|eine?[nr]?|een|en|une?){_GAP})?
      (?:half|(?P<foreign>halve|halb(?:e[nr]?)?|halvt?|demie?|medi[oa]|mezz[oa]|mei[oa]))
    # Without the flag, Turkish "İ" would pass for "i".
    |(?P<above>a|one|two|three){_GAP}(?P<part>half|th(?-i:[iI])rd|quarter|fourth)s?
    |(?P<part>quarter)
    |(?P<one_and_half>anderthalb|anderhal(?:f|ve)|halvanden)
    # "zweieinhalb" and "tweeënhalf"
    |(?P<stem>\p{{L}}{{3,16}}?)(?:(?:und)?einhalb|[eë]n(?:een)?hal(?:f|ve))
    )\b""",
    regex.VERBOSE | regex.IGNORECASE,
)
_AND = regex.compile(rf"(?ir){_GAP}(?:and|und|et|y|e|en|og){_GAP}")
# What may stand between a fraction and its scale, as in "a quarter of a million".
_BEFORE_SCALE = regex.compile(rf"(?i)(?:{_GAP}of)?(?:{_GAP}a\b)?-?")
# "A third party", "a quarter of them" and "a half-day" are no part of the number before them.
_NEW_PHRASE = regex.compile(r"(?i)(?<!half)\s+(?:of|party|time)\b|(?<!-\p{L}+)-\p{L}")
_LAST_WORD = regex.compile(r"(?r)\p{L}+")
_ABOVE = {"a": 1, "one": 1, "two": 2, "three": 3}
_BELOW = {"half": 2, "third": 3, "quarter": 4, "fourth": 4}
# A year or a code takes no fraction.
_LARGEST_WHOLE = 999


def with_fractions(text: str, numbers: list[Mention], languages: Sequence[str]) -> list[Mention]:
    """The numbers in order, with one mention in place of the pieces of each such phrase."""
    # Of the numbers that end in one place, the longest.
    by_end = {number.span[1]: number for number in reversed(in_order(numbers))}
    phrases = []
    for match in _FRACTION.finditer(text):
        checkpoint(2)
        # "Media" and "halve" are English words too.
        if match["foreign"] and list(languages) == ["en"]:
            continue
        joint = _AND.match(text, 0, match.start())
        if phrase := _phrase(match, by_end.get(joint.start()) if joint else None, languages):
            phrases.append(phrase)
    covered = {at for phrase in phrases for at in range(*phrase.span)}
    return in_order([*phrases, *(each for each in numbers if each.span[0] not in covered)])


def _phrase(
    match: regex.Match[str], before: Mention | None, languages: Sequence[str]
) -> Mention | None:
    """The number that a fraction belongs to. `before` is one that "and" joins it to."""
    text, (start, end) = match.string, match.span()
    if (value := _value_of(match)) is None:
        return None
    gap = _BEFORE_SCALE.match(text, end)
    scale_start = gap.end() if gap else end
    has_scale = with_scale(text, _number(start, scale_start, value), languages).value != value
    if before and value < 1 and (has_scale or not _NEW_PHRASE.match(text, end)):
        whole, unit = Decimal(str(before.value)), _unit_of(text, before, languages)
        if unit and not has_scale:
            return _rounded(_number(before.span[0], end, whole + value * unit))
        if not unit and whole == int(whole) and 0 < whole <= _LARGEST_WHOLE:
            start, value = before.span[0], whole + value
    # Alone, "a half" and "three quarters" are more often words than figures. "Two-thirds" is one.
    is_figure = value > 1 or (match["above"] and "-" in match[0])
    if not (has_scale or is_figure):
        return None
    number = _number(start, scale_start if has_scale else end, value)
    return _rounded(with_unit(text, number, languages))


def _value_of(match: regex.Match[str]) -> Decimal | None:
    """None for a word that only ends as "zweieinhalb" does."""
    if stem := match["stem"]:
        wholes = [each for each in find_spelled(stem, ("de", "nl")) if each.span == (0, len(stem))]
        return Decimal(str(wholes[0].value)) + Decimal("0.5") if wholes else None
    if match["one_and_half"]:
        return Decimal("1.5")
    above, part = match["above"] or "a", match["part"] or "half"
    return Decimal(_ABOVE[above.lower()]) / _BELOW[part.lower()]


def _unit_of(text: str, number: Mention, languages: Sequence[str]) -> int | None:
    """The scale that a number ends with: in "two million and a half", the half is of that."""
    word = _LAST_WORD.match(text, *number.span)
    power = word and power_of(lexicon.folded(word[0]), languages)
    return 10**power if power and 10**power > _LARGEST_WHOLE else None


def _number(start: int, end: int, value: Decimal) -> Mention:
    return Mention("number", (start, end), (Reading(value),))


def _rounded(number: Mention) -> Mention:
    """With six decimal places at most, as a third has no end, and with none if it is whole."""
    readings = []
    for reading in number.readings:
        digits = f"{reading.value:.6f}".rstrip("0").removesuffix(".")
        readings.append(reading._replace(value=Decimal(digits)))
    return number._replace(readings=tuple(readings))
