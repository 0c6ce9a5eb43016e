"""How characters are written as bytes: in UTF-8, or inside a JSON string."""

import functools
from typing import NamedTuple

from tokenrail.grammar.regex import charsets
from tokenrail.grammar.regex.charsets import Charset
from tokenrail.pacing import cached_property, checkpoint

# Ranges of code points, each with the index of its charset.
_Spans = tuple[tuple[int, int, int], ...]


class Digit:
    """One byte of a character: any of `written[v]` says that the bits from `shift` up are `v`."""

    def __init__(self, shift: int, written: list[bytes], then: "Digit | None") -> None:
        self.shift, self.written, self.then = shift, written, then


class Form(NamedTuple):
    """One way to write the characters of `covered`, whose digits count from `origin`."""

    covered: Charset
    first: Digit
    origin: int = 0


def _form(covered: Charset, *digits: tuple[int, list[bytes]], origin: int = 0) -> Form:
    first = None
    for shift, written in reversed(digits):
        first = Digit(shift, written, first)
    assert first is not None
    return Form(covered, first, origin)


def _from(base: int, count: int) -> list[bytes]:
    return [bytes([base + value]) for value in range(count)]


def _fixed(*options: bytes) -> list[tuple[int, list[bytes]]]:
    return [(24, [option]) for option in options]


_HEX = [bytes(sorted({*f"{value:x}{value:X}".encode()})) for value in range(16)]
_TAIL = _from(0x80, 64)
_ASTRAL: Charset = ((0x10000, charsets.LAST),)
_MULTIBYTE = (
    _form(((0x80, 0x7FF),), (6, _from(0xC0, 32)), (0, _TAIL)),
    _form(((0x800, 0xFFFF),), (12, _from(0xE0, 16)), (6, _TAIL), (0, _TAIL)),
    _form(_ASTRAL, (18, _from(0xF0, 8)), (12, _TAIL), (6, _TAIL), (0, _TAIL)),
)
_SHORT = {'"': b'"', "\\": b"\\", "\b": b"b", "\f": b"f", "\n": b"n", "\r": b"r", "\t": b"t"}
_SHORT_DIGIT = (0, [{**_SHORT, "/": b"/"}.get(chr(value), b"") for value in range(128)])
_ALWAYS_ESCAPED: Charset = ((0, 0x1F), (0x22, 0x22), (0x5C, 0x5C))
_UNESCAPED = _form(((0x20, 0x21), (0x23, 0x5B), (0x5D, 0x7F)), (0, _from(0, 128)))
_UNICODE_DIGITS = (*_fixed(b"\\", b"u"), (12, _HEX), (8, _HEX), (4, _HEX), (0, _HEX))
_SURROGATE_PAIR = _form(
    _ASTRAL,
    *_fixed(b"\\", b"u", b"Dd"),
    *((18, _HEX[8:12]), (14, _HEX), (10, _HEX)),
    *_fixed(b"\\", b"u", b"Dd"),
    *((8, _HEX[12:]), (4, _HEX), (0, _HEX)),
    origin=0x10000,
)


class Encoding:
    """All the forms in which a character may be written."""

    def __init__(self, *forms: Form) -> None:
        self.forms = forms


UTF8 = Encoding(_form(((0, 0x7F),), (0, _from(0, 128))), *_MULTIBYTE)
JSON = Encoding(
    _UNESCAPED,
    *_MULTIBYTE,
    _form(charsets.of_text([*_SHORT, "/"]), *_fixed(b"\\"), _SHORT_DIGIT),
    _form(((0, 0xFFFF),), *_UNICODE_DIGITS),
    _SURROGATE_PAIR,
)
# Escapes only what must be escaped, so that the fixed parts of a date or a UUID are forced.
MINIMAL_JSON = Encoding(
    _UNESCAPED,
    *_MULTIBYTE,
    _form(charsets.of_text(_SHORT), *_fixed(b"\\"), _SHORT_DIGIT),
    _form(((0, 0x1F), (0x80, 0xFFFF)), *_UNICODE_DIGITS),
    _SURROGATE_PAIR,
)


class CharacterState:
    """A place within one character. Each move leads to a state, or to the index of a charset."""

    # These are set before a character. The first says that any character may come.
    takes_any = False
    # Whether a backslash begins only other spellings of characters that need none.
    has_needless_escapes = False

    def __init__(self, ways: tuple[tuple[_Spans, Digit], ...]) -> None:
        self._ways = ways
        self.charsets = sorted({index for spans, _ in ways for _, _, index in spans})

    @cached_property
    def moves(self) -> list[tuple[bytes, "CharacterState | int"]]:
        onward: dict[int, list] = {}
        for spans, digit in self._ways:
            checkpoint(len(spans) // 8)
            for value, rest in _split(spans, digit.shift).items():
                for byte in digit.written[value]:
                    onward.setdefault(byte, []).append((tuple(rest), digit.then))
        grouped: dict[CharacterState | int, bytearray] = {}
        for byte, ways in onward.items():
            target = ways[0][0][0][2] if ways[0][1] is None else _state(tuple(ways))
            grouped.setdefault(target, bytearray()).append(byte)
        return [(bytes(written), target) for target, written in grouped.items()]

    @cached_property
    def steps(self) -> dict[int, "CharacterState | int"]:
        return {byte: target for written, target in self.moves for byte in written}

    @cached_property
    def first(self) -> int:
        return sum(1 << byte for byte in self.steps)


def _split(spans: _Spans, shift: int) -> dict[int, list[tuple[int, int, int]]]:
    blocks: dict[int, list[tuple[int, int, int]]] = {}
    last = (1 << shift) - 1
    for low, high, index in spans:
        for value in range(low >> shift, (high >> shift) + 1):
            base = value << shift
            blocks.setdefault(value, []).append((max(low - base, 0), min(high - base, last), index))
    return blocks


_state = functools.lru_cache(maxsize=65536)(CharacterState)


@functools.lru_cache(maxsize=8192)
def start(classes: tuple[Charset, ...], encoding: Encoding) -> CharacterState:
    """The state before a character that belongs to one of the disjoint `classes`."""
    ways = []
    checkpoint(len(classes) // 2)
    for covered, first, origin in encoding.forms:
        spans = sorted(
            (low - origin, high - origin, index)
            for index, charset in enumerate(classes)
            for low, high in charsets.intersect(charset, covered)
        )
        if spans:
            ways.append((tuple(spans), first))
    state = CharacterState(tuple(ways))
    every = charsets.of(span for charset in classes for span in charset)
    state.takes_any = every == charsets.ANY
    state.has_needless_escapes = encoding is not UTF8 and not charsets.intersect(
        every, _ALWAYS_ESCAPED
    )
    return state
