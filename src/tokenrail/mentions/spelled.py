"""Numbers that are spelled out, as text2num and cn2an read them."""

import unicodedata
from collections.abc import Iterator, Sequence
from decimal import Decimal

import regex
import text_to_num

from tokenrail.mentions import lexicon
from tokenrail.mentions.mention import Mention, Reading, in_order
from tokenrail.mentions.numerals import with_scale
from tokenrail.pacing import checkpoint

# A blank line parts two numbers, as a mark does. One line break may only wrap a sentence.
# The "two" of "two-and-a-half" is a word of its own.
_TOKEN = regex.compile(
    r"[\p{L}\p{M}]+(?:-(?!(?i:and-\w+-(?:half|third|quarter)))[\p{L}\p{M}]+)*|\d+|\n\s*\n|\S"
)
_HAN_NUMBER = regex.compile(
    r"(?<![\d〇零一二两兩三四五六七八九十百千万萬亿億])"
    r"[〇零一二两兩三四五六七八九十][〇零一二两兩三四五六七八九十百千万萬亿億]{0,23}"
)
_SIMPLIFIED = str.maketrans("兩萬億〇", "两万亿零")
# An ordinal, or a word for 1, is more often an article or a manner of speaking than a figure.
_DOUBTFUL = 0.5


class _Token:
    """A word or a mark, as text2num takes it."""

    def __init__(self, match: regex.Match[str]) -> None:
        self.span, self._text = match.span(), unicodedata.normalize("NFC", match[0])

    def text(self) -> str:
        # It would read the letter O as a zero, pass over a blank line, and panic at a surrogate.
        return "." if self._text in ("o", "O") or not self._text.isprintable() else self._text

    def nt_separated(self, previous: "_Token") -> bool:
        return False

    def not_a_number_part(self) -> bool:
        return False


def find_spelled(text: str, languages: Sequence[str]) -> list[Mention]:
    """The spelled numbers in order. With no `languages`, all are tried, and English counts most."""
    tokens = list(map(_Token, _TOKEN.finditer(text)))
    found: dict[tuple[int, int], Mention] = {}
    for language in languages or lexicon.SPELLED_LANGUAGES:
        checkpoint(len(tokens) // 8)
        for number in text_to_num.find_numbers(tokens, language, 0):
            span = tokens[number.start].span[0], tokens[number.end - 1].span[1]
            value = Decimal(str(number.value).removesuffix(".0"))
            mention = Mention("number", span, (Reading(value),))
            if not number.is_ordinal:
                # text2num stops before the scale of "one point five million" and "five lakh".
                mention = with_scale(text, mention, languages)
            if not (languages or language == "en") or number.is_ordinal or mention.value == 1:
                mention = mention._replace(plausibility=_DOUBTFUL)
            found.setdefault(mention.span, mention)
    kept: list[Mention] = []
    for mention in in_order([*found.values(), *_han_numbers(text)]):
        # One language may read a part of what another reads whole.
        if not kept or mention.span[0] >= kept[-1].span[1]:
            kept.append(mention)
    return kept


def _han_numbers(text: str) -> Iterator[Mention]:
    for match in _HAN_NUMBER.finditer(text):
        # Few texts need it, and it is slow to import.
        import cn2an

        checkpoint(4)
        try:
            value = Decimal(int(cn2an.cn2an(match[0].translate(_SIMPLIFIED), "normal")))
        except ValueError:
            # Such characters also make up words and idioms.
            continue
        yield Mention("number", match.span(), (Reading(value),), _DOUBTFUL if value == 1 else 1.0)
