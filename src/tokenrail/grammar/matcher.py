"""The matcher: one output's place in its constraint."""

import copy
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from tokenrail.errors import RequestError
from tokenrail.grammar import machine
from tokenrail.grammar.language import Language
from tokenrail.grammar.machine import Position
from tokenrail.grammar.masks.scanner import Scanner

_MOST_FORCED_BYTES = 512


class MaskSource(Protocol):
    """A back end's matcher. It supplies masks, and never sees a stop token."""

    def fill(self, words: np.ndarray) -> None:
        """Write the mask of the next token into the int32 array `words`."""

    def accept(self, token: int) -> bool: ...

    def rollback(self, count: int) -> None: ...

    def fork(self) -> Self: ...


class _Link(NamedTuple):
    position: Position
    length: int
    previous: "_Link | None"
    # How many tokens the back end has taken, or -1 once it has refused one.
    fed: int


_STOPPED = Position({}, False)


class Matcher:
    """Whatever supplies the masks, tokenrail's own parser decides what `accept` takes."""

    def __init__(self, language: Language, scanner: Scanner, source: MaskSource | None) -> None:
        self._language, self._scanner, self._source = language, scanner, source
        self._vocabulary = scanner.vocabulary
        self._text = bytearray()
        self._link = _Link(Position.start(language.symbol), 0, None, 0 if source else -1)
        self._fed = 0
        self._judged: tuple[Position | None, bool] = (None, False)

    def fill_bitmask(self, bitmask: Any, row: int = 0) -> None:
        """Overwrite `row` of an int32 tensor on the CPU with the tokens that may come next."""
        try:
            words = (bitmask if isinstance(bitmask, np.ndarray) else bitmask.numpy())[row]
            is_usable = words.dtype == np.int32 and len(words) >= self._vocabulary.words
        except (AttributeError, IndexError, TypeError):
            is_usable = False
        if not is_usable:
            raise RequestError(
                f"bitmask must be an int32 tensor on the CPU with a row {row} "
                f"and at least {self._vocabulary.words} columns."
            )
        self._fill(words)

    def accept(self, token: int) -> bool:
        """Take `token` if the constraint allows it here. Otherwise nothing changes."""
        link = self._link
        if not 0 <= token < self._vocabulary.size:
            return False
        spelled = self._vocabulary.token_bytes[token]
        if not spelled:
            if token not in self._vocabulary.stop_ids or not self._is_complete():
                return False
            self._link = _Link(_STOPPED, link.length, link, link.fed)
            return True
        position = self._read(spelled)
        if position is None:
            return False
        fed = -1
        if link.fed >= 0 and self._source and self._source.accept(int(token)):
            fed = self._fed = link.fed + 1
        self._link = _Link(position, len(self._text), link, fed)
        return True

    def rollback(self, count: int = 1) -> None:
        """Undo the last `count` accepted tokens."""
        link: _Link | None = self._link
        for _ in range(count):
            link = link and link.previous
            if link is None:
                break
        if link is None or count < 0:
            raise RequestError(
                f"Cannot roll back {count} tokens. Give at most the number accepted."
            )
        self._link = link
        del self._text[link.length :]
        if self._source and 0 <= link.fed < self._fed:
            self._source.rollback(self._fed - link.fed)
            self._fed = link.fed

    def fork(self) -> "Matcher":
        """An independent matcher at the same place."""
        twin = copy.copy(self)
        twin._text = self._text.copy()
        twin._source = self._source and self._source.fork()
        return twin

    def _fill(self, words: np.ndarray) -> None:
        words.fill(0)
        link, words = self._link, words[: self._vocabulary.words]
        if link.fed >= 0 and self._source and link.position.threads:
            self._source.fill(words)
            words &= self._vocabulary.ordinary
        if link.fed < 0 or not words.any():
            self._scanner.allow(words, link.position.threads, self._text)
        if self._is_complete():
            self._vocabulary.allow_stop(words)

    def _read(self, data: bytes) -> Position | None:
        position = self._link.position.after(data, self._text)
        if position and not position.threads and not self._satisfies(position):
            del self._text[self._link.length :]
            return None
        return position

    def _is_complete(self) -> bool:
        return self._satisfies(self._link.position)

    def _satisfies(self, position: Position) -> bool:
        """Whether the text, which has led to `position`, is a whole valid output."""
        if not position.is_final or not self._language.is_judged_at_end:
            return position.is_final
        if self._judged[0] is not position:
            self._judged = position, self._language.problem(self._text.decode()) is None
        return self._judged[1]


class Lookahead(Matcher):
    """What the engine also asks of a matcher. These questions leave it unchanged."""

    fill = Matcher._fill
    is_complete = property(Matcher._is_complete)

    @property
    def can_go_on(self) -> bool:
        return bool(self._link.position.threads)

    def forced_bytes(self) -> tuple[bytes, int]:
        """The bytes that must come next, and a bit for each byte that may follow them."""
        position, length = self._link.position, self._link.length
        while (next_bytes := position.next_bytes).bit_count() == 1 and not position.is_final:
            if len(self._text) - length == _MOST_FORCED_BYTES:
                break
            following = position.after(bytes([next_bytes.bit_length() - 1]), self._text)
            if following is None:
                break
            position = following
        forced = bytes(self._text[length:])
        del self._text[length:]
        return forced, next_bytes

    def completions(self) -> Iterator[bytes]:
        """A few short texts that should make the output whole. `is_completed_by` makes sure."""
        if self._link.position.is_final:
            yield b""
        elif not self._text:
            # This one was chosen with the run-time checks in mind.
            yield self._language.symbol.shortest()
        yield from machine.completions(self._link.position.threads)

    def is_completed_by(self, data: bytes) -> bool:
        position = self._link.position.after(data, self._text)
        is_valid = position is not None and self._satisfies(position)
        del self._text[self._link.length :]
        return is_valid
