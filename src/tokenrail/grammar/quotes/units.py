"""Where a reader sees a boundary in a text, so that a quote may start or end there."""

from collections.abc import Iterator

import regex

from tokenrail.grammar.core.recognizer import Span

# These put no space between words, or none before a particle, so any character may be the first.
_UNSPACED_SCRIPTS = ["Han", "Hiragana", "Katakana", "Bopomofo", "Hangul", "Yi", "Tibetan"]
_UNSPACED_SCRIPTS += ["Thai", "Lao", "Khmer", "Myanmar", "Javanese", "Balinese"]
UNSPACED = r"[\u30fc\uff70" + "".join(rf"\p{{{name}}}" for name in _UNSPACED_SCRIPTS) + "]"
_DIGIT = rf"[\p{{N}}--{UNSPACED}]"
_LETTER = rf"[\w--[\p{{N}}\p{{Pc}}{UNSPACED}]]"
# Arabic and Hebrew join a prefix to a foreign name too, so their letters make words of their own.
_SEMITIC = rf"[{_LETTER}&&[\p{{Arabic}}\p{{Hebrew}}\u0640]]"
_OTHER_LETTER = rf"[{_LETTER}--{_SEMITIC}]"


def _word_of(letter: str) -> str:
    """A run of letters with their accents. A soft hyphen is no boundary, even at a line's end."""
    return rf"(?={letter})\X(?:(?:\xad++\s*+)?(?={letter})\X)*+"


_UNITS = regex.compile(
    rf"{_word_of(_OTHER_LETTER)}|(?P<semitic>{_word_of(_SEMITIC)})|(?:(?={_DIGIT})\X)++|(?!\s)\X",
    regex.V1,
)

# The prefixes of a word, in their order: "and", a conjunction, a preposition, and the article.
# Two more letters must follow, as no name is shorter.
_VOWELS = r"[\p{M}\u0640]*+"
_ARABIC_PREFIXES = [
    "[\N{ARABIC LETTER WAW}\N{ARABIC LETTER FEH}]",
    "[\N{ARABIC LETTER BEH}\N{ARABIC LETTER KAF}\N{ARABIC LETTER LAM}]",
    f"\N{ARABIC LETTER ALEF}{_VOWELS}\N{ARABIC LETTER LAM}"
    f"|(?<=\N{ARABIC LETTER LAM}{_VOWELS})\N{ARABIC LETTER LAM}",
]
_HEBREW_PREFIXES = [
    "\N{HEBREW LETTER VAV}",
    f"[\N{HEBREW LETTER KAF}\N{HEBREW LETTER MEM}](?={_VOWELS}\N{HEBREW LETTER SHIN})",
    "\N{HEBREW LETTER SHIN}",
    "[\N{HEBREW LETTER BET}\N{HEBREW LETTER KAF}\N{HEBREW LETTER LAMED}\N{HEBREW LETTER MEM}]",
    "\N{HEBREW LETTER HE}",
]
_PREFIXES = regex.compile(
    "".join(rf"((?:{each}){_VOWELS})?" for each in _ARABIC_PREFIXES + _HEBREW_PREFIXES)
    + rf"(?=(?:\p{{L}}{_VOWELS}){{2}})"
)
_INSIDE_WORD = regex.compile(rf"(?<=[\w--{UNSPACED}])(?=[\w--{UNSPACED}])", regex.V1)


def units(text: str) -> Iterator[Span]:
    """Yield the pieces that a quote takes whole or not at all, in order.

    A piece is a word, a joined prefix, a run of digits, or else one character with its accents.
    """
    for unit in _UNITS.finditer(text):
        start, end = unit.span()
        if unit.lastgroup and (prefixes := _PREFIXES.match(text, start, end)):
            for prefix in filter(None, prefixes.groups()):
                yield start, start + len(prefix)
                start += len(prefix)
        yield start, end


def cuts_a_word(text: str, span: Span) -> bool:
    """Whether a letter or a digit is joined to either end of `span`, as in the 5 of "A5"."""
    return any(_INSIDE_WORD.match(text, edge) for edge in span)
