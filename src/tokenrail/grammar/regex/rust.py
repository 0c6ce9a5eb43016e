"""Patterns of Rust's regex crate, which pydantic uses, rewritten into Python's syntax.

pydantic is asked what each class holds. So POSIX names, set operations and case folding mean just
what they do there, in its own version of Unicode.
"""

import functools
import re
from collections.abc import Callable, Iterator

import pydantic_core

from tokenrail.errors import ConstraintError
from tokenrail.grammar.regex import charsets, python
from tokenrail.grammar.regex.charsets import Charset
from tokenrail.grammar.regex.terms import Term
from tokenrail.pacing import checkpoint

_PIECE = re.compile(
    r"\\(?:[pPxuUb]\{[^}]{0,99}\}|[pP].|x\w{2}|u\w{4}|U\w{8}|.)|\(\?P?<[^>(]*>|\(\?[-a-zA-Z]*[:)]"
    r"|\{\s*\d+\s*(?:,\s*\d*\s*)?\}|.",
    re.DOTALL,
)
_CLASS_PIECE = re.compile(r"\\.|\[:\^?[a-z]+:\]|\[\^?\]?|.", re.DOTALL)
# These mean the same to Python, unless case is ignored.
_PLAIN = re.compile(
    r"[^\\.\[]|\\[-d./+*?()\[\]{}|^$\\]|\[(?:[0-9A-Za-z](?:-[0-9A-Za-z])?|[ _.+])+-?\]"
)
# W stands for a character of a word, of which Python has another idea.
_STARTS, _ENDS = "(?<!W)(?=W)", "(?<=W)(?!W)"
_ANCHORS = {r"\b": f"{_STARTS}|{_ENDS}", r"\B": "(?<=W)(?=W)|(?<!W)(?!W)"}
_ANCHORS |= {r"\<": _STARTS, r"\>": _ENDS, r"\b{start}": _STARTS, r"\b{end}": _ENDS}


def searcher(pattern: str) -> Callable[[str], bool]:
    """A function that says whether pydantic finds a match of `pattern` in a text."""
    schema = pydantic_core.core_schema.str_schema(pattern=pattern, regex_engine="rust-regex")
    return pydantic_core.SchemaValidator(schema).isinstance_python


@functools.lru_cache(maxsize=1024)
def parse(pattern: str) -> Term | None:
    """The strings in which `pattern` finds a match, or None if it cannot be rewritten."""
    try:
        return python.parse(in_pythons_syntax(pattern), search=True)
    except ConstraintError:
        return None


def in_pythons_syntax(pattern: str) -> str:
    try:
        return "".join(_rewritten(pattern))
    except (pydantic_core.SchemaError, IndexError):
        raise ConstraintError(f"The regex {pattern!r:.60} is malformed. Correct it.") from None


def _rewritten(pattern: str) -> Iterator[str]:
    # The flags of each open group. A group that only sets flags changes those of its parent.
    scopes, at, previous = [frozenset("u")], 0, ""
    while match := _PIECE.match(pattern, at):
        piece, flags = (
            pattern[at : _class_end(pattern, at)] if match[0] == "[" else match[0],
            scopes[-1],
        )
        at += len(piece)
        checkpoint()
        if "x" in flags and (piece.isspace() or piece == "#"):
            if piece == "#":
                line_end = pattern.find("\n", at)
                at = len(pattern) if line_end < 0 else line_end
            continue
        if piece[0] == "(":
            if piece[-1] in ":)":
                added, _, removed = piece[2:-1].partition("-")
                flags = flags.union(added).difference(removed)
            scopes[len(scopes) - (piece[-1] == ")") :] = [flags]
            yield "" if piece[-1] == ")" else "(?:"
        elif piece == ")":
            scopes.pop()
            yield piece
        elif piece in "^$":
            yield f"(?m:{piece})" if "m" in flags else {"^": r"\A", "$": r"\Z"}[piece]
        elif piece == "+" and previous in ("*", "+", "?", "}"):
            raise ConstraintError("Python would read it as possessive")
        elif piece in "|*+?" or piece[0] == "{":
            yield "".join(piece.split())
        elif piece in (r"\A", r"\z"):
            yield r"\A" if piece == r"\A" else r"\Z"
        elif piece in _ANCHORS:
            word = charsets.spell(_members(r"\w", flags & {"u"}))
            yield f"(?:{_ANCHORS[piece].replace('W', word)})"
        elif _PLAIN.fullmatch(piece) and not flags & {"i", "x"}:
            yield piece
        else:
            yield charsets.spell(_members(piece, flags & set("isuxR")))
        previous = "}" if piece[0] == "{" else piece


def _class_end(pattern: str, start: int) -> int:
    depth = 0
    for piece in _CLASS_PIECE.finditer(pattern, start):
        depth += (piece[0][0] == "[" and piece[0][1:2] != ":") - (piece[0] == "]")
        if depth <= 0:
            return piece.end()
    return len(pattern)


@functools.lru_cache(maxsize=1024)
def _members(piece: str, flags: frozenset[str]) -> Charset:
    """The characters that `piece` matches, by halving each range until all or none of it does."""
    pattern = f"(?{''.join(sorted(flags))}{'' if 'u' in flags else '-u'}:{piece})"
    has_any, has_only = searcher(pattern), searcher(rf"\A{pattern}+\z")
    members, ranges = [], list(charsets.ANY)
    for low, high in ranges:
        text = charsets.every_character()[low : high + 1]
        checkpoint(1 + len(text) // 2048)
        if has_only(text):
            members.append((low, high))
        elif has_any(text):
            ranges += [(low, (low + high) // 2), ((low + high) // 2 + 1, high)]
    return charsets.of(members)
