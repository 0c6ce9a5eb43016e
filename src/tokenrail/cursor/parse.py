"""The parser's positions along one output."""

import copy
import functools

from tokenrail.errors import RequestError
from tokenrail.grammar import limits
from tokenrail.grammar.core import tokens
from tokenrail.grammar.core.machine import Position
from tokenrail.grammar.core.recognizer import Recognizer
from tokenrail.pacing import OutOfWork, current_meter

# This many recent positions are kept, and one in this many of the older ones.
_KEPT_POSITIONS = 64
_MOST_FORCED_BYTES = 512
_STOPPED = Position({}, False)
_NOTHING_FORESEEN: tuple[bytes, list[Position]] = (b"", [])


class Parse:
    """The text of one output so far, with the parser's position in it.

    `begun` stands before the first token, and must be the start of a valid output.
    """

    def __init__(self, recognizer: Recognizer, begun: bytes = b"") -> None:
        self.recognizer, self.text = recognizer, bytearray()
        start: Position | None = recognizer.start
        if begun:
            read = functools.partial(recognizer.start.after, begun, self.text)
            start = limits.to_judge(begun, read)
        assert start is not None
        self.position = start
        # By the number of tokens read: the text's length, and some of the positions.
        self.lengths = [len(begun)]
        self._positions = {0: start}
        # What each token spells as text, and its id. They are kept only where ids matter.
        self._tokens: list[tuple[bytes, int | None]] = []
        self._judged: tuple[Position | None, bool] = (None, False)
        # Forced bytes that follow the text, and the position after each, so none is read twice.
        self._foreseen = _NOTHING_FORESEEN

    @property
    def is_whole(self) -> bool:
        """Whether the text is a complete, valid output."""
        if self.position.is_final and self._judged[0] is not self.position:
            self._judged = self.position, self.recognizer.is_whole(self.position, self.text)
        return self.position.is_final and self._judged[1]

    @property
    def has_stopped(self) -> bool:
        return self.position is _STOPPED

    def peek(self, data: bytes, token: int | None = None) -> tuple[Position, bytearray] | None:
        """The position and the text after `data`, if it can be read. Nothing changes."""
        text = self.text.copy()
        position = self._read(data, token, text)
        return None if position is None else (position, text)

    def may_stop_with(self, token: int) -> bool:
        """Whether the stop token `token` may come next. A grammar may also name it as its end."""
        if self.is_whole or not self.recognizer.token_names:
            return self.is_whole
        reached = self.peek(b"", token)
        return reached is not None and reached[0].is_final

    def stop(self, token: int) -> bool:
        """End the output with the stop token `token`. Returns False if it cannot end here."""
        may_stop = self.may_stop_with(token)
        if may_stop:
            self._add(_STOPPED, b"", token)
        return may_stop

    def push(self, data: bytes, token: int | None = None) -> bool:
        """Read one token. If it cannot be read, nothing changes."""
        forced, ahead = self._foreseen
        # A position that nothing can follow may still need the validator's word.
        if data and forced.startswith(data) and ahead[len(data) - 1].threads:
            self.text += data
            self._add(ahead[len(data) - 1], data, token)
            self._foreseen = forced[len(data) :], ahead[len(data) :]
            return True
        # This is `limits.within_work`, which would cost each token one more call.
        position, meter = None, current_meter()
        outer, meter.most_work = meter.most_work, meter.work + limits.STEP_WORK
        try:
            position = self._read(data, token, self.text)
        except OutOfWork:
            raise limits.too_much_work("for one token", limits.STEP_WORK) from None
        except RecursionError:
            raise limits.exceeded("nesting", limits.NESTING) from None
        finally:
            meter.most_work = outer
            if position is None:
                del self.text[self.lengths[-1] :]
        if position is not None:
            self._add(position, data, token)
        return position is not None

    def _add(self, position: Position, data: bytes, token: int | None) -> None:
        if self.recognizer.token_names:
            self._tokens.append((data, token))
        count, self._foreseen = len(self.lengths), _NOTHING_FORESEEN
        self.lengths.append(len(self.text))
        self.position = self._positions[count] = position
        if count % _KEPT_POSITIONS:
            self._positions.pop(count - _KEPT_POSITIONS, None)

    def _after(
        self, position: Position, data: bytes, token: int | None, text: bytearray
    ) -> Position | None:
        if (names := self.recognizer.token_names) is None or token is None:
            return position.after(data, text) if data else None
        return tokens.after_token(position, token, data, names.spellings[token], text)

    def _read(self, data: bytes, token: int | None, text: bytearray) -> Position | None:
        """The position after one token, or None.

        If nothing can follow, the validator must agree.
        """
        position, recognizer = self._after(self.position, data, token, text), self.recognizer
        if position is None or position.threads or not recognizer.needs_proof():
            return position
        return position if recognizer.is_whole(position, text) else None

    def pop(self, count: int) -> None:
        """Undo the last `count` tokens, reading again from the nearest position that was kept."""
        lengths, positions = self.lengths, self._positions
        kept = len(lengths) - 1 - count
        if count < 0 or kept < 0:
            raise RequestError(
                f"Cannot roll back {count} tokens. Give at most the number accepted."
            )
        for undone in range(kept + 1, len(lengths)):
            positions.pop(undone, None)
        del lengths[kept + 1 :], self._tokens[kept:]
        if kept not in positions:
            first, whole = kept - kept % _KEPT_POSITIONS, self.text
            self.text = whole[: lengths[first]]
            for index in range(first, kept):
                data, token = bytes(whole[lengths[index] : lengths[index + 1]]), None
                if self._tokens:
                    data, token = self._tokens[index]
                reached = self._after(positions[index], data, token, self.text)
                positions[index + 1] = reached or _STOPPED
        self.position, self._foreseen = positions[kept], _NOTHING_FORESEEN
        del self.text[lengths[-1] :]

    def fork(self) -> "Parse":
        twin = copy.copy(self)
        twin.text, twin.lengths = self.text.copy(), self.lengths.copy()
        twin._positions, twin._tokens = self._positions.copy(), self._tokens.copy()
        return twin

    def forced_bytes(self, first: bytes = b"") -> tuple[bytes, int]:
        """`first` and the bytes forced after it, and a bit for each byte that may follow those."""
        length = len(self.text)
        try:
            return limits.within_work("for one token", limits.STEP_WORK, self._read_forced, first)
        finally:
            del self.text[length:]

    def _read_forced(self, first: bytes) -> tuple[bytes, int]:
        length, ahead, meter = len(self.text), [], current_meter()
        # Where each byte is costly, the rest can be forced in later steps.
        enough_work = meter.work + limits.STEP_WORK // 2
        position = self.position.after(first, self.text) or self.position
        while (next_bytes := position.next_bytes).bit_count() == 1 and not position.is_final:
            if len(self.text) - length >= _MOST_FORCED_BYTES or next_bytes >> tokens.MARK:
                break
            if meter.work > enough_work:
                break
            following = position.after(bytes([next_bytes.bit_length() - 1]), self.text)
            if following is None:
                break
            ahead.append(position := following)
        forced = bytes(self.text[length:])
        # Where ids matter, a token is more than its bytes.
        if not first and not self.recognizer.token_names:
            self._foreseen = forced, ahead
        return forced, next_bytes
