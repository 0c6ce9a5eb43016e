"""The parser's states along one output."""

import copy
import functools
import itertools

from tokenrail.cursor.states import ENTRY_BYTES, ParserState, StateTable
from tokenrail.errors import RequestError
from tokenrail.grammar import limits
from tokenrail.grammar.core import tokens
from tokenrail.grammar.core.machine import Position, Threads
from tokenrail.grammar.core.recognizer import Recognizer
from tokenrail.pacing import OutOfWork, current_meter

# This many recent states are kept, and one in this many of the older ones.
_KEPT_STATES = 64
_MOST_FORCED_BYTES = 512
# The threads after the stop token.
_STOPPED: Threads = {}
_NOTHING_FORESEEN: tuple[bytes, list[Position | None]] = (b"", [])


class Parse:
    """The text of one output so far, with the parser's position in it.

    `begun` stands before the first token, and must be the start of a valid output.
    """

    def __init__(
        self, recognizer: Recognizer, begun: bytes = b"", table: StateTable | None = None
    ) -> None:
        self.recognizer, self.text = recognizer, bytearray()
        self.table = table or StateTable(recognizer)
        self.state = self.table.start()
        if begun:
            start = limits.to_judge(begun, functools.partial(self.position.after, begun, self.text))
            assert start is not None
            self.state = self.table.state_of(start, self.text)
        # By the number of tokens read: the text's length, and the state unless it was let go.
        self.lengths = [len(begun)]
        self._states: list[ParserState | None] = [self.state]
        # What each token spells as text, and its id. They are kept only where ids matter.
        self._tokens: list[tuple[bytes, int | None]] = []
        self._is_whole: bool | None = None
        # Forced bytes that follow the text, and the position after each where that is known.
        self._foreseen = _NOTHING_FORESEEN

    @property
    def position(self) -> Position:
        return self.state

    @property
    def is_whole(self) -> bool:
        """Whether the text is a complete, valid output."""
        if self._is_whole is None:
            self._is_whole = self.recognizer.is_whole(self.state, self.text)
        return self._is_whole

    @property
    def has_stopped(self) -> bool:
        return self.state.threads is _STOPPED

    def _stopped(self) -> ParserState:
        return ParserState(_STOPPED, False, self.table.closures)

    def note_text_read(self) -> None:
        """Say that the result under way depends on the text, so that no table keeps it."""
        self.table.closures.text_reads += 1

    def peek(self, data: bytes, token: int | None = None) -> tuple[Position, bytearray] | None:
        """The position and the text after `data`, if it can be read. Nothing changes."""
        text = self.text.copy()
        position = self._after(self.state, data, token, text)
        return (position, text) if position and self._may_end_so(position, text) else None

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
            self._add(self._stopped(), b"", token)
        return may_stop

    def push(self, data: bytes, token: int | None = None) -> bool:
        """Read one token. If it cannot be read, nothing changes."""
        if token is not None and (state := self.table.transitions.get(self.state.number + token)):
            self.text += data
        elif not (state := self._read(data, token)):
            return False
        if not state.threads and not self._may_end_so(state, self.text):
            del self.text[self.lengths[-1] :]
            return False
        self._add(state, data, token)
        return True

    def _read(self, data: bytes, token: int | None) -> ParserState | None:
        """Add a token that is new in this state to the text, and return the state after it."""
        table, (forced, ahead) = self.table, self._foreseen
        reads, position = table.closures.text_reads, None
        if data and forced.startswith(data) and (position := ahead[len(data) - 1]):
            self.text += data
        else:
            # This is `limits.within_work`, which would cost each token one more call.
            meter = current_meter()
            outer, meter.most_work = meter.most_work, meter.work + limits.STEP_WORK
            try:
                position = self._after(self.state, data, token, self.text)
            except OutOfWork:
                raise limits.too_much_work("for one token", limits.STEP_WORK) from None
            except RecursionError:
                raise limits.exceeded("nesting", limits.NESTING) from None
            finally:
                meter.most_work = outer
                if position is None:
                    del self.text[self.lengths[-1] :]
        if position is None:
            return None
        state = table.state_of(position, self.text)
        is_shared = table.closures.text_reads == reads
        if token is not None and is_shared and table.has_room_for(ENTRY_BYTES):
            table.transitions[self.state.number + token] = state
        return state

    def _add(self, state: ParserState, data: bytes, token: int | None) -> None:
        if self.recognizer.token_names:
            self._tokens.append((data, token))
        forced, ahead = self._foreseen
        if forced:
            is_along = data and forced.startswith(data)
            rest = forced[len(data) :], ahead[len(data) :]
            self._foreseen = rest if is_along else _NOTHING_FORESEEN
        count = len(self.lengths)
        self.lengths.append(len(self.text))
        self._states.append(state)
        self.state, self._is_whole = state, None
        if count > _KEPT_STATES and count % _KEPT_STATES:
            self._states[count - _KEPT_STATES] = None

    def skip_to(self, state: ParserState, parts: list[bytes]) -> None:
        """Add some tokens' bytes, which are known to lead to `state`."""
        self.lengths += [*itertools.accumulate(map(len, parts), initial=len(self.text))][1:]
        self.text += b"".join(parts)
        self._states += [None] * (len(parts) - 1) + [state]
        self.state, self._is_whole, self._foreseen = state, None, _NOTHING_FORESEEN

    def _after(
        self, position: Position, data: bytes, token: int | None, text: bytearray
    ) -> Position | None:
        if (names := self.recognizer.token_names) is None or token is None:
            return position.after(data, text) if data else None
        return tokens.after_token(position, token, data, names.spellings[token], text)

    def _may_end_so(self, position: Position, text: bytearray) -> bool:
        """Whether something can follow, or else the validator agrees where it must be asked."""
        if position.threads or not self.recognizer.needs_proof():
            return True
        self.note_text_read()
        return self.recognizer.is_whole(position, text)

    def pop(self, count: int) -> None:
        """Undo the last `count` tokens, reading again from the nearest state that was kept."""
        lengths, states = self.lengths, self._states
        kept = len(lengths) - 1 - count
        if count < 0 or kept < 0:
            raise RequestError(
                f"Cannot roll back {count} tokens. Give at most the number accepted."
            )
        if not count:
            return
        del lengths[kept + 1 :], states[kept + 1 :], self._tokens[kept:], self.text[lengths[-1] :]
        first = kept
        while (state := states[first]) is None:
            first -= 1
        if first < kept:
            whole, self.text = self.text, self.text[: lengths[first]]
            for index in range(first, kept):
                data, token = bytes(whole[lengths[index] : lengths[index + 1]]), None
                if self._tokens:
                    data, token = self._tokens[index]
                reached = self._after(state, data, token, self.text)
                state = self.table.state_of(reached, self.text) if reached else self._stopped()
                states[index + 1] = state
        self.state, self._is_whole, self._foreseen = state, None, _NOTHING_FORESEEN

    def fork(self) -> "Parse":
        twin = copy.copy(self)
        twin.text, twin.lengths = self.text.copy(), self.lengths.copy()
        twin._states, twin._tokens = self._states.copy(), self._tokens.copy()
        return twin

    def forced_bytes(self, first: bytes = b"") -> tuple[bytes, int]:
        """`first` and the bytes forced after it, and a bit for each byte that may follow those."""
        if not first and (known := self.state.forced):
            return known
        length = len(self.text)
        try:
            return limits.within_work("for one token", limits.STEP_WORK, self._read_forced, first)
        finally:
            del self.text[length:]

    def _read_forced(self, first: bytes) -> tuple[bytes, int]:
        length, meter = len(self.text), current_meter()
        ahead: list[Position | None] = []
        reads = self.table.closures.text_reads
        # Where each byte is costly, the rest can be forced in later steps.
        enough_work = meter.work + limits.STEP_WORK // 2
        position = (self.state.after(first, self.text) if first else None) or self.state
        while (next_bytes := position.next_bytes).bit_count() == 1 and not position.is_final:
            room = _MOST_FORCED_BYTES - (len(self.text) - length)
            if room <= 0 or next_bytes >> tokens.MARK or meter.work > enough_work:
                break
            data = _inside_of_word(position)[:room] or bytes([next_bytes.bit_length() - 1])
            if (following := position.after(data, self.text)) is None:
                break
            ahead += [None] * (len(data) - 1)
            ahead.append(position := following)
        forced = bytes(self.text[length:])
        if not first and self.table.closures.text_reads == reads:
            if self.table.has_room_for(ENTRY_BYTES + len(forced)):
                self.state.forced = forced, next_bytes
            # Where ids matter, a token is more than its bytes.
            if not self.recognizer.token_names:
                self._foreseen = forced, ahead
        return forced, next_bytes


def _inside_of_word(position: Position) -> bytes:
    """Forced bytes that can be read in one go, as no lexeme ends in them."""
    if len(position.threads) > 1:
        return b""
    (lexeme,) = position.threads
    return lexeme.common_prefix()[:-1]
