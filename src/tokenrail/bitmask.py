"""One row of a bitmask, in which bit `t % 32` of word `t // 32` allows token `t`."""

import itertools

import numpy as np

_BITS = np.int32(1) << np.arange(32, dtype=np.int32)


class Mask:
    """A row that never changes. Its `number` is never used again, so a device can keep a copy."""

    __slots__ = ("__weakref__", "data", "number", "words")

    def __init__(self, data: bytes) -> None:
        self.data, self.words, self.number = data, np.frombuffer(data, np.int32), next(_numbers)


_numbers = itertools.count()


def word_count(vocab_size: int) -> int:
    """The words of a row for so many tokens."""
    return (vocab_size + 31) // 32


def allows(words: np.ndarray, token: int) -> bool:
    return token >> 5 < len(words) and bool(int(words[token >> 5]) >> (token & 31) & 1)


def allowed_among(words: np.ndarray, tokens: np.ndarray) -> list[int]:
    return tokens[words[tokens >> 5] & _BITS[tokens & 31] != 0].tolist()


def allow(words: np.ndarray, token: int) -> None:
    words[token >> 5] |= _BITS[token & 31]


def forbid(words: np.ndarray, token: int) -> None:
    words[token >> 5] &= ~_BITS[token & 31]


def first_allowed(words: np.ndarray) -> int:
    return int(np.unpackbits(words.view(np.uint8), bitorder="little").argmax())
