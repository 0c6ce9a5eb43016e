"""Split a text where a reader would: between paragraphs, or else sentences, lines or words."""

import itertools
from collections.abc import Iterator

import regex

from tokenrail.types.results import Span

# A full stop after an initial, or after a short word such as "Mr", ends no sentence.
_SENTENCE_END = (
    r"(?<!\b\p{Lu}\p{Ll}{0,2})[.!?…؟।][\"')\]”’»]*\s+(?![\p{Ll}\s])|[。！？][”’」』）]*\s*"
)
# From the strongest to the weakest. A piece of text begins where a match ends.
_PARAGRAPH, _SENTENCE, _LINE, _CLAUSE, _WORD, _CHARACTER = _BOUNDARIES = [
    regex.compile(pattern)
    for pattern in (
        r"(?:\n[^\S\n]*\n|\f)\s*",
        _SENTENCE_END,
        r"\n\s*",
        r"[;:,]\s+|[；，、]",
        r"\s+",
        r"\X",
    )
]
_AND = r"\b(?:and|or|und|oder|et|ou|y|e)\b"
_CONJUNCTION = regex.compile(rf"{_AND}\s+")
# What stands between two items of one enumeration.
ENUMERATES = regex.compile(rf"(?: *(?:[,;/&、•*\r\n-]|{_AND}))+ *(?:(?:an?|the) )?")


def size_of(text: str) -> int:
    """The text's bytes, which say more than its characters about how many tokens it has."""
    return len(text.encode(errors="replace"))


def split(text: str, size: int, overlap: int) -> Iterator[Span]:
    """Yield spans of about `size` bytes at most, which cover the text.

    Each repeats the whole sentences or lines among the last `overlap` bytes of the one before, or
    the words there if it starts within a line.
    """
    start = 0
    while size_of(head := text[start : start + size + 1]) > size:
        scale = len(head) / size_of(head)
        limit = start + max(int(size * scale), 1)
        end, boundary = _cut(text, start + (limit - start) // 3, limit)
        yield start, end
        start = _restart(
            text, max(end - int(overlap * scale), (start + end + 1) // 2), end, boundary
        )
    yield start, len(text)


def _cut(text: str, earliest: int, latest: int) -> tuple[int, regex.Pattern[str]]:
    """The last boundary of the strongest kind that there is in a range, and that kind."""
    for boundary in _BOUNDARIES:
        if ends := _ends(boundary, text, earliest, latest):
            return ends[-1], boundary
    return latest, _CHARACTER


def _restart(text: str, earliest: int, end: int, cut: regex.Pattern[str]) -> int:
    """The first boundary from `earliest` on that is a line's, or as strong as the cut at `end`."""
    kinds = {_PARAGRAPH, _SENTENCE, _LINE, cut}
    return min((at for kind in kinds for at in _ends(kind, text, earliest, end)), default=end)


def _ends(boundary: regex.Pattern[str], text: str, start: int, end: int) -> list[int]:
    # One more character is shown, as it decides whether a match ends at `end`.
    return [each.end() for each in boundary.finditer(text, start, end + 1) if each.end() <= end]


def segments(text: str) -> list[Span]:
    """The text's lines, each split into its sentences."""
    ends = {each.end() for boundary in (_SENTENCE, _LINE) for each in boundary.finditer(text)}
    ordered = sorted(ends | {0, len(text)})
    return list(itertools.pairwise(ordered))


def last_boundary(text: str, start: int, end: int) -> int:
    """The start of a range's last paragraph, or else line, sentence or clause, or else `end`."""
    for kinds in ((_PARAGRAPH,), (_SENTENCE, _LINE), (_CLAUSE, _CONJUNCTION)):
        if ends := [at for kind in kinds for at in _ends(kind, text, start, end)]:
            return max(ends)
    return end
