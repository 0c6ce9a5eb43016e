"""Compare rendered texts in pieces, so that no marker or word is ever cut in two."""

import itertools
import re

PLACEHOLDER = re.compile(r"\{(?:name|id|index)\}")
_MARKER = r"<[^<>\s=]+>|\[[A-Z_/ ]{2,}\]"
_PIECE = re.compile(rf"{PLACEHOLDER.pattern}|{_MARKER}|\w+|.", re.DOTALL)


def pieces(text: str) -> list[str]:
    """The text, cut into placeholders, markers, words and single characters."""
    return _PIECE.findall(text)


def is_marker(piece: str) -> bool:
    return bool(re.fullmatch(_MARKER, piece))


def _shared(lists: list[list[str]]) -> list[str]:
    same = itertools.takewhile(lambda each: len(set(each)) == 1, zip(*lists, strict=False))
    return [each[0] for each in same]


def common_start(*texts: str) -> str:
    return "".join(_shared([pieces(text) for text in texts]))


def common_end(*texts: str) -> str:
    return "".join(_shared([pieces(text)[::-1] for text in texts])[::-1])


def split_gap(text: str) -> tuple[int, str]:
    """How many blanks `text` begins with, and the rest. A word keeps those before it."""
    rest = text.lstrip(" \n")
    return (0, text) if rest[:1].isalnum() else (len(text) - len(rest), rest)
