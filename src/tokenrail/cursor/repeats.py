"""The few tokens that could make a key or an item repeat an earlier one.

A token that makes a string or a number differ from all the others cannot. So of the thousands that
leave the parser in one state, only these need a look of their own. Naming too many is harmless.
"""

import contextlib
import functools
import json
import re
from collections.abc import Collection, Iterable, Iterator

from tokenrail.grammar.core import encodings, lexemes
from tokenrail.grammar.masks.scanner import Scanner
from tokenrail.grammar.masks.scans import Branch
from tokenrail.grammar.masks.vocabulary import Trie, Vocabulary
from tokenrail.grammar.regex import terms
from tokenrail.grammar.schema.written import last_bare, open_string

_UP_TO_QUOTE = re.compile(rb'((?:[^"\\]+|\\.)*+)"', re.DOTALL)
_UNESCAPED_ASCII = re.compile(rb"[^\\\x80-\xff]*")
_NUMERAL = re.compile(rb"-?\d+(?:\.\d+)?(?:[eE][-+]?\d+)?")
_LONGEST_NUMERAL = 400


def closing_a_repeat(
    branch: Branch, text: bytearray, taken: Iterable[Collection], vocabulary: Vocabulary
) -> dict[str, list[int]] | None:
    """The tokens that close the branch's string as one of `taken`, by the text that they add.

    None if the string is inside a character.
    """
    start = _decoded(_written(branch, text, vocabulary))
    if start is None:
        return None
    ends, found = _string_ends(branch.trie, vocabulary), []
    for values in taken:
        if len(values) > len(ends):
            found += [end for end in ends if start + end in values]
        else:
            texts = (value for value in tuple(values) if isinstance(value, str))
            found += [value[len(start) :] for value in texts if value.startswith(start)]
    return {end: ends[end] for end in found if end in ends}


def spelling_a_string(branch: Branch, text: bytearray, others: bytes, scanner: Scanner) -> set[int]:
    """The tokens that continue the branch's string towards one in `others`, or a declared key."""
    written = _written(branch, text, scanner.vocabulary)
    start = (_UNESCAPED_ASCII.match(written) or [b""])[0].decode()
    # What lies between two strings counts too, as reasoning may have left a quote unpaired.
    values = set(map(_decoded, set(_UP_TO_QUOTE.findall(others))))
    values.update(value for then in branch.thens for each in then.taken() or () for value in each)
    tokens: set[int] = set()
    for value in (each for each in values if isinstance(each, str) and each.startswith(start)):
        if rest := _only(value[len(start) :]).after(written[len(start) :]):
            tokens.update(scanner.tokens_along(rest, branch.trie))
    return tokens


def spelling_a_number(
    tokens: list[int], text: bytearray, ending: bytes, vocabulary: Vocabulary
) -> Iterator[int]:
    """The tokens that, put between `text` and `ending`, repeat a number from either."""
    numbers, start = set(map(float, _NUMERAL.findall(text + b" " + ending))), last_bare(text)
    for token in tokens:
        data, rest = bytes(start) + vocabulary.token_bytes[token], ending[:_LONGEST_NUMERAL]
        touched = [m[0] for m in _NUMERAL.finditer(data + rest) if m.start() <= len(data)]
        if not numbers.isdisjoint(map(float, touched)):
            yield token


@functools.lru_cache(maxsize=4096)
def _only(text: str) -> lexemes.Lexeme:
    """The lexeme for the rest of a JSON string that is `text`, in any spelling."""
    return lexemes.text(terms.literal(text), encodings.JSON)


def _written(branch: Branch, text: bytearray, vocabulary: Vocabulary) -> bytes:
    """The branch's string so far. It is empty if the string begins inside the token."""
    return open_string(text) if branch.trie is vocabulary.trie else b""


def _decoded(written: bytes) -> str | None:
    """The value of a JSON string's inside, or None if it ends within a character or an escape."""
    with contextlib.suppress(ValueError):
        text = json.loads(b'"' + written + b'"') if b"\\" in written else written.decode()
        # Half of a surrogate pair cannot be encoded.
        return text.encode().decode()
    return None


def _string_ends(trie: Trie, vocabulary: Vocabulary) -> dict[str, list[int]]:
    """The tokens of `trie` that close a JSON string, by the text that they add to it first."""
    if trie.string_ends is None:
        ends: dict[str, list[int]] = {}
        for token, data in vocabulary.entries_with_quote(trie):
            match = _UP_TO_QUOTE.match(data)
            if match and (end := _decoded(match[1])) is not None:
                ends.setdefault(end, []).append(token)
        trie.string_ends = ends
    return trie.string_ends
