"""ECMA-262 patterns, as JSON Schema uses them, rewritten into syntax that Python shares."""

import collections
import functools
import re

from tokenrail.errors import ConstraintError
from tokenrail.grammar import limits
from tokenrail.grammar.regex import charsets, python
from tokenrail.grammar.regex.charsets import Charset, spell
from tokenrail.grammar.regex.terms import Term
from tokenrail.pacing import checkpoint

_ESCAPE = (
    r"\\(?:u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w|[upP]\{[^}]{0,99}\}|u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}"
    r"|c[a-zA-Z]|.)"
)
_PIECES = re.compile(
    rf"{_ESCAPE}|\[(?:\\.|[^\]\\])*\]|\(\?<(?![=!])|\{{\d+(?:,\d*)?\}}|.", re.DOTALL
)
_MEMBERS = re.compile(rf"{_ESCAPE}|.", re.DOTALL)
_CONTROLS = {"t": 9, "n": 10, "v": 11, "f": 12, "r": 13, "0": 0, "b": 8}
_SHORTHANDS = {
    "d": charsets.DIGITS,
    "w": charsets.of([(0x30, 0x39), (0x41, 0x5A), (0x5F, 0x5F), (0x61, 0x7A)]),
    "s": charsets.of(
        [
            (0x2000, 0x200A),
            *charsets.of_text("\t\n\v\f\r \xa0\u1680\u2028\u2029\u202f\u205f\u3000\ufeff"),
        ]
    ),
}
_DOT = charsets.complement(charsets.of_text("\n\r\u2028\u2029"))


@functools.lru_cache(maxsize=4096)
def parse(pattern: str, loose: bool = False) -> Term | None:
    """The strings in which `pattern` finds a match, or None if no automaton can tell.

    With `loose`, the term may allow other strings too.
    """
    try:
        return python.parse(portable(pattern, end=r"\Z"), re.ASCII, search=True, loose=loose)
    except (ConstraintError, ValueError):
        return None


def portable(pattern: str, end: str = "$") -> str:
    """The same pattern with each class spelled out and each stray bracket escaped."""
    limits.require(len(pattern), "characters of a regex", limits.PATTERN_CHARACTERS)
    renamed = {"$": end, "{": r"\{", "}": r"\}", "]": r"\]", "(?<": "(?P<", r"\A": "^"}
    renamed |= {r"\Z": end, r"\z": end}
    pieces = []
    for match in _PIECES.finditer(pattern):
        piece = match[0]
        # For a bracket that is not closed, all the rest has been read.
        checkpoint(1 + (len(pattern) - match.end()) // 256 if piece == "[" else 1)
        if piece in renamed:
            piece = renamed[piece]
        elif piece == ".":
            piece = spell(_DOT)
        elif piece[0] == "[" and len(piece) > 1:
            piece = spell(_class(piece[1:-1]))
        elif piece[0] == "\\" and piece[1:] not in "bBk123456789":
            piece = spell(_member(piece))
        pieces.append(piece)
    return "".join(pieces)


def _class(body: str) -> Charset:
    members = collections.deque(_MEMBERS.findall(body.removeprefix("^")))
    ranges: list[tuple[int, int]] = []
    while members:
        first = _member(members.popleft())
        if len(members) > 1 and members[0] == "-" and _is_single(first):
            last = _member(members[1])
            if _is_single(last):
                first = ((first[0][0], last[0][0]),)
                members.popleft()
                members.popleft()
        checkpoint(len(first) // 32)
        ranges += first
    return charsets.complement(charsets.of(ranges)) if body[:1] == "^" else charsets.of(ranges)


def _is_single(charset: Charset) -> bool:
    return len(charset) == 1 and charset[0][0] == charset[0][1]


def _member(text: str) -> Charset:
    letter, argument = text[1:2], text[2:].strip("{}")
    if letter.lower() in _SHORTHANDS or (letter in ("p", "P") and argument):
        charset = charsets.with_property(argument) if argument else _SHORTHANDS[letter.lower()]
        return charsets.complement(charset) if letter.isupper() else charset
    if not argument:
        point = _CONTROLS.get(letter, ord(text[-1]))
    elif letter == "c":
        point = ord(argument) % 32
    elif "\\" in argument:
        point = ord(bytes.fromhex(text.replace("\\u", "")).decode("utf-16-be"))
    else:
        point = int(argument, 16)
    return ((point, point),)
