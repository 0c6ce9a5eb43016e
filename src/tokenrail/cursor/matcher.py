"""The matcher: one output's place in its constraint."""

import copy
from collections.abc import Iterator
from typing import Any, Protocol, Self

import numpy as np

from tokenrail.errors import RequestError
from tokenrail.grammar import machine
from tokenrail.grammar.machine import Position
from tokenrail.grammar.masks.scanner import Scanner
from tokenrail.grammar.recognizer import Recognizer

_MOST_FORCED_BYTES = 512
# The matcher keeps this many recent positions, and one in this many of the older ones.
_KEPT_POSITIONS = 64
_STOPPED = Position({}, False)


class MaskSource(Protocol):
    """A back end's matcher. It supplies masks, and never sees a stop token."""

    def fill(self, words: np.ndarray) -> None:
        """Write the mask of the next token into the int32 array `words`."""

    def accept(self, token: int) -> bool: ...

    def rollback(self, count: int) -> None: ...

    def fork(self) -> Self: ...


class Matcher:
    """Whatever supplies the masks, tokenrail's own parser decides what `accept` takes."""

    def __init__(self, recognizer: Recognizer, scanner: Scanner, source: MaskSource | None) -> None:
        self._recognizer, self._scanner, self._source = recognizer, scanner, source
        self._vocabulary = scanner.vocabulary
        self._text = bytearray()
        self._position = recognizer.start
        # By the number of tokens accepted: the text's length, and some of the positions.
        self._lengths = [0]
        self._positions = {0: recognizer.start}
        # How many tokens the back end has taken. Once it refuses one, the masks are our own.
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
        vocabulary, count = self._vocabulary, len(self._lengths)
        if not 0 <= token < vocabulary.size:
            return False
        if spelled := vocabulary.token_bytes[token]:
            position = self._position.after(spelled, self._text)
            if position is None or not (position.threads or self._satisfies(position)):
                self._trim_text()
                return False
            if self._source and self._fed == count - 1 and self._source.accept(int(token)):
                self._fed = count
        elif token in vocabulary.stop_ids and self._is_complete():
            position = _STOPPED
        else:
            return False
        self._lengths.append(len(self._text))
        self._position = self._positions[count] = position
        if count % _KEPT_POSITIONS:
            self._positions.pop(count - _KEPT_POSITIONS, None)
        return True

    def rollback(self, count: int = 1) -> None:
        """Undo the last `count` accepted tokens."""
        lengths, positions = self._lengths, self._positions
        kept = len(lengths) - 1 - count
        if count < 0 or kept < 0:
            raise RequestError(
                f"Cannot roll back {count} tokens. Give at most the number accepted."
            )
        for undone in range(kept + 1, len(lengths)):
            positions.pop(undone, None)
        del lengths[kept + 1 :]
        if kept not in positions:
            first, whole = kept - kept % _KEPT_POSITIONS, self._text
            self._text = whole[: lengths[first]]
            for index in range(first, kept):
                data = bytes(whole[lengths[index] : lengths[index + 1]])
                positions[index + 1] = positions[index].after(data, self._text) or _STOPPED
        self._position = positions[kept]
        self._trim_text()
        if self._source and kept < self._fed:
            self._source.rollback(self._fed - kept)
            self._fed = kept

    def fork(self) -> "Matcher":
        """An independent matcher at the same place."""
        twin = copy.copy(self)
        twin._text, twin._lengths = self._text.copy(), self._lengths.copy()
        twin._positions, twin._source = self._positions.copy(), self._source and self._source.fork()
        return twin

    def _trim_text(self) -> None:
        """Drop what was read past the accepted tokens."""
        del self._text[self._lengths[-1] :]

    def _fill(self, words: np.ndarray) -> None:
        words.fill(0)
        (threads, is_final), words = self._position, words[: self._vocabulary.words]
        source = self._source if threads and self._fed == len(self._lengths) - 1 else None
        if source:
            source.fill(words)
            words &= self._vocabulary.ordinary
        if not (source and words.any()):
            self._scanner.allow(words, threads, self._text)
        if is_final and self._is_complete():
            self._vocabulary.allow_stop(words)

    def _is_complete(self) -> bool:
        return self._satisfies(self._position)

    def _satisfies(self, position: Position) -> bool:
        """Whether the text, which has led to `position`, is a whole valid output."""
        if not position.is_final or not self._recognizer.is_judged_at_end:
            return position.is_final
        if self._judged[0] is not position:
            self._judged = position, self._recognizer.problem(self._text.decode()) is None
        return self._judged[1]


class Lookahead(Matcher):
    """What the engine also asks of a matcher. These questions leave it unchanged."""

    fill = Matcher._fill
    is_complete = property(Matcher._is_complete)

    @property
    def can_go_on(self) -> bool:
        return bool(self._position.threads)

    def forced_bytes(self) -> tuple[bytes, int]:
        """The bytes that must come next, and a bit for each byte that may follow them."""
        position, length = self._position, len(self._text)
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
        if self._position.is_final:
            yield b""
        elif not self._text:
            # This one was chosen with the run-time checks in mind.
            yield self._recognizer.symbol.shortest()
        yield from machine.completions(self._position.threads)

    def is_completed_by(self, data: bytes) -> bool:
        position = self._position.after(data, self._text)
        is_valid = position is not None and self._satisfies(position)
        self._trim_text()
        return is_valid
