"""The words of dates and amounts in many languages, from the Unicode CLDR by way of Babel."""

import collections
import functools
import unicodedata
from collections.abc import Iterator
from typing import NamedTuple

import babel
import regex

WORD = regex.compile(r"[\p{L}\p{M}]+")
_LOCALES = (
    "en en_GB de de_AT fr es it pt nl da sv nb fi pl cs ro hu tr id ms ru uk el ar he hi zh ja ko"
)
# Common words that tell apart the languages whose numbers can be read when they are spelled out.
# That takes the language: "once" is 11 in Spanish, "due" is 2 in Italian, and "to" in Danish.
_COMMON_WORDS = {
    "en": "the and of to for is are with on at by from this that we you it be will was due once",
    "de": "der die das und ist für mit von den dem wir sie bis zum zur vom nicht wird ich bitte",
    "fr": "le les des et est pour du au avec une nous vous dans sur par à sont je",
    "es": "el los las y es para por con del una que su al hasta está",
    "it": "il gli di è per con della del che una sono alle dal nel",
    "pt": "os da do dos das para com uma não em é que são até",
    "nl": "het een van voor met op zijn wij niet wordt tot ik",
    "da": "og er til på af det ikke jeg vi fra skal",
}
SPELLED_LANGUAGES = tuple(_COMMON_WORDS)


class Month(NamedTuple):
    number: int
    # The languages that have this name, whole or shortened.
    languages: frozenset[str]
    is_whole: bool


def folded(word: str) -> str:
    """A word in lower case and with no accents, as it is looked up."""
    if word.isascii():
        return word.lower()
    letters = unicodedata.normalize("NFKD", word.casefold())
    return "".join(letter for letter in letters if not unicodedata.combining(letter))


def languages_of(text: str) -> tuple[str, ...]:
    """The languages whose common words the text has most. None has any in a few bare words."""
    counts = collections.Counter(WORD.findall(unicodedata.normalize("NFC", text).lower()))
    votes = {
        language: sum(counts[word] for word in words.split())
        for language, words in _COMMON_WORDS.items()
    }
    most = max(votes.values())
    return tuple(language for language, count in votes.items() if 2 * count > most)


@functools.cache
def months() -> dict[str, Month]:
    """Each month by its folded names."""
    found: dict[str, Month] = {}
    for locale in _locales():
        for name, number, is_whole in _month_names(locale):
            known = found.setdefault(name, Month(number, frozenset(), is_whole))
            if known.number == number:
                languages = known.languages | {locale.language}
                found[name] = Month(number, languages, known.is_whole or is_whole)
    return found


def _month_names(locale: babel.Locale) -> Iterator[tuple[str, int, bool]]:
    for context in ("format", "stand-alone"):
        for width in ("wide", "abbreviated"):
            for number, name in locale.months[context][width].items():
                if WORD.fullmatch(name := name.rstrip(".")):
                    yield folded(name), number, width == "wide"


@functools.cache
def scales() -> dict[str, dict[str, int]]:
    """For each folded word such as "million" or "Mrd", its power of ten in each language."""
    found = collections.defaultdict(dict, {"bn": {"en": 9}, "mn": {"en": 6}})
    found["hundred"] = {"en": 2}
    found |= {"lakh": {"en": 5}, "lakhs": {"en": 5}, "crore": {"en": 7}, "crores": {"en": 7}}
    for locale in _locales():
        for patterns in locale.compact_decimal_formats.values():
            for size, pattern in (pair for each in patterns.values() for pair in each.items()):
                words = WORD.findall(pattern.pattern)
                if len(words) == 1 and "0" in pattern.pattern:
                    power = len(size) - pattern.pattern.count("0")
                    found[folded(words[0])].setdefault(locale.language, power)
    return dict(found)


@functools.cache
def currency_codes() -> frozenset[str]:
    """What is written in letters for a currency, such as "EUR", "RM" and "kr"."""
    symbols = (symbol for locale in _locales() for symbol in locale.currency_symbols.values())
    return frozenset(filter(WORD.fullmatch, [*_locales()[0].currencies, *symbols]))


@functools.cache
def _locales() -> list[babel.Locale]:
    return [babel.Locale.parse(name) for name in _LOCALES.split()]
