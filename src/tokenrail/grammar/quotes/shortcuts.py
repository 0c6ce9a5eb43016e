"""The parts of a text that are only its layout, and that a quote may write more plainly."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import regex

from tokenrail.grammar.quotes.units import UNSPACED
from tokenrail.pacing import checkpoint

_HYPHEN = r"[\-\u2010]"
_LETTER = r"[\p{L}\p{M}]"
_LINE_END = r"\n\r\v\f\x85\u2028\u2029"
# A run of white space that holds the end of a line.
_BREAK = rf"[^\S{_LINE_END}]*+[{_LINE_END}]\s*+"
# The scripts without spaces, and their full-width punctuation.
_UNSPACED = rf"[{UNSPACED}\u3001-\u301f\uff01-\uff20]"

_BLANKS = regex.compile(r"(?! \S)(?<=\S)\s++(?=\S)")
_SOFT_HYPHENS = regex.compile(rf"\xad(?<={_LETTER}.)\xad*+\s*+(?=\p{{L}})")
_SPLIT_WORDS = regex.compile(
    rf"{_HYPHEN}(?<=(?P<first>{_LETTER}++).){_BREAK}(?=(?P<second>\p{{L}}{_LETTER}*+))"
)
_NEEDLESS_BREAK = regex.compile(
    rf"(?<=[{_LETTER}\p{{N}}][{_HYPHEN}\xad]){_BREAK}(?=[\p{{L}}\p{{N}}])"
    rf"|(?<={_UNSPACED}\p{{M}}*){_BREAK}(?={_UNSPACED})",
    regex.V1,
)
_COMPOUNDS = regex.compile(rf"{_HYPHEN}(?<=({_LETTER}++).)(?=({_LETTER}++))")
_KOREAN = regex.compile(r"\p{Hangul}")
_LAYOUT = regex.compile(rf"[\s\xad{_HYPHEN}]", regex.V1)
_SHORTCUTS_PER_UNIT = 4


class Shortcut(NamedTuple):
    """A quote that has characters on both sides of `start:end` may have `written` in its place."""

    start: int
    end: int
    # One space, or nothing.
    written: str
    # Whether the plain spelling takes it, where it has taken no earlier one.
    is_plain: bool = True


def shortcuts(text: str) -> list[Shortcut]:
    """The shortcuts of `text` in order, and the shorter spelling first where two start together."""
    found = []
    soft_hyphens = (Shortcut(*match.span(), "") for match in _SOFT_HYPHENS.finditer(text))
    for shortcut in itertools.chain(_at_blanks(text), soft_hyphens, _at_split_words(text)):
        found.append(shortcut)
        if not len(found) % _SHORTCUTS_PER_UNIT:
            checkpoint()
    return sorted(found)


def is_layout(character: str) -> bool:
    """Whether some shortcut could add or drop this character."""
    return bool(_LAYOUT.match(character))


def _at_blanks(text: str) -> Iterator[Shortcut]:
    """White space may be one space. After a hyphen or in Chinese, a line break may be nothing."""
    for blanks in _BLANKS.finditer(text):
        start, end = blanks.span()
        yield Shortcut(start, end, " ")
        if _NEEDLESS_BREAK.match(text, start):
            # Korean has spaces between words, though its lines may end inside one.
            yield Shortcut(start, end, "", is_plain=not _KOREAN.match(text, end))


def _at_split_words(text: str) -> Iterator[Shortcut]:
    """A hyphen at a line's end may go with the break.

    The plain spelling keeps it before a capital, as in "Jean-Paul", and in a compound that has it
    elsewhere in the text.
    """
    if not (splits := list(_SPLIT_WORDS.finditer(text))):
        return
    compounds = set(_COMPOUNDS.findall(text.casefold()))
    for split in splits:
        first, second = split["first"], split["second"]
        is_name = second[0].isupper() and not first[-1].isupper()
        is_compound = (first.casefold(), second.casefold()) in compounds
        yield Shortcut(*split.span(), "", is_plain=not (is_name or is_compound))
