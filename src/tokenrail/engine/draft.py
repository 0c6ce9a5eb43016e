"""The tokens that one sequence adds to a pass, and what becomes of them.

Forced tokens are drafts that are certain. Those that need no logits are written at once.
"""

from dataclasses import dataclass, replace

import numpy as np

from tokenrail.bitmask import Mask, allows, forbid
from tokenrail.cursor.cursor import Cursor, Mode
from tokenrail.cursor.jump import NO_JUMP, Jump
from tokenrail.engine.sequence import Sequence
from tokenrail.engine.trace import UNKNOWN_PREFERENCE, without_blanks
from tokenrail.kernels.options import NO_TOKEN
from tokenrail.sampling.draws import DrawRow, Draws, chance_and_kept
from tokenrail.speculation.drafter import Question
from tokenrail.types.results import Logprob

# No guess is added to a draft of this length.
_LONGEST_DRAFT = 256


@dataclass(slots=True)
class _Place:
    """One position. It has a `row` if it needs logits."""

    # Forced or guessed, and in the end drawn. Only the last place can be without one.
    token: int | None
    is_forced: bool
    row: DrawRow | None
    logprob: Logprob | None = None
    # The log of the probability that the mask left.
    kept: float = 0.0
    # Of a drawn token, among those that the mask left.
    chance: float | None = None
    # What those two are worked out from.
    figures: tuple[float, ...] = ()
    # Near the limit: what the model would have written without the budget.
    preferred: bytes | None = None


_FORCED = _Place(None, True, None)


class Draft:
    """The forced and guessed tokens after a sequence's end, and the draw that follows them.

    The sequence's cursor runs ahead with it, until `commit`.
    """

    def __init__(self, sequence: Sequence, free_mask: Mask) -> None:
        self.sequence, self._free_mask = sequence, free_mask
        # It becomes a list of its own when the draft runs ahead.
        self.tokens = sequence.tokens
        self._places: list[_Place] = []
        # The rows of the places that have one.
        self.rows: list[DrawRow] = []
        # The constraint's own guess at the last place's token.
        self.likely: int | None = None
        # Whether a guess may be added.
        self.is_open = False
        # The last place's mask is filled late, so that a GPU can work meanwhile.
        self.is_filled = True
        self._add_places()

    @property
    def may_look_up(self) -> bool:
        """Whether it is one draw and no more, after which a state table may know the way on."""
        sequence = self.sequence
        if self.tokens is not sequence.tokens or not sequence.request.is_plain:
            return False
        return not sequence.cursor or sequence.cursor.takes_steps

    @property
    def _length(self) -> int:
        return len(self.tokens) - len(self.sequence.request.prompt)

    @property
    def room(self) -> int:
        """How many more tokens fit after it."""
        cursor = self.sequence.cursor
        return cursor.room if cursor else self.sequence.request.max_tokens - self._length

    def _new_row(self, forced: int | None = None) -> DrawRow:
        sequence, request, free = self.sequence, self.sequence.request, self._free_mask
        is_constrained = bool(sequence.cursor) or request.last_mask is not None
        row = DrawRow(
            *(request.params, sequence.seed, self.tokens, len(self.tokens), len(request.prompt)),
            *(free.words, is_constrained, forced),
            watched=request.watched_tokens,
            mask_number=free.number,
            bias=self._call_bias() if forced is None else None,
        )
        if request.last_mask is not None and self.room == 1:
            row.mask, row.mask_number = request.last_mask, None
        if sequence.cursor:
            self._take_known_mask(row, sequence.cursor)
        elif self._length < request.params.min_tokens:
            self._forbid_stopping(row)
        self.rows.append(row)
        return row

    def _call_bias(self) -> dict[int, float] | None:
        sequence, request = self.sequence, self.sequence.request
        if not request.call_bias or request.cursor_options.is_thinking(sequence.data):
            return None
        ahead = map(request.bytes_of, self.tokens[len(sequence.tokens) :])
        return request.call_bias.after(b"".join([sequence.data, *ahead]))

    def _take_known_mask(self, row: DrawRow, cursor: Cursor) -> None:
        mask = cursor.known_mask()
        self.is_filled = mask is not None
        if mask:
            row.mask, row.mask_number = mask.words, mask.number
            if self._length < row.params.min_tokens:
                self._forbid_stopping(row)

    def fill_last_mask(self) -> None:
        cursor, row = self.sequence.cursor, self.rows[-1] if self.rows else None
        if self.is_filled or not (cursor and row):
            return
        cursor.fill(words := np.empty_like(self._free_mask.words))
        # The state's table may have it now, and then it need reach the device only once.
        self._take_known_mask(row, cursor)
        if self.is_filled:
            return
        row.mask, row.mask_number, self.is_filled = words, None, True
        if self._length < row.params.min_tokens:
            self._forbid_stopping(row)
        unbudgeted = cursor.unbudgeted_mask()
        if unbudgeted is not None and row.forced is None:
            row.wider_mask = row.mask.copy()
            row.wider_mask[: len(unbudgeted)] |= unbudgeted

    def _forbid_stopping(self, row: DrawRow) -> None:
        """Take the stop tokens out of the row's mask, unless it allows nothing else."""
        mask = row.mask.copy()
        for token in self.sequence.request.stop_ids:
            if allows(mask, token):
                forbid(mask, token)
        if mask.any():
            row.mask, row.mask_number = mask, None

    def _forced(self) -> Jump:
        if self.sequence.cursor:
            return self.sequence.cursor.forced()
        scored = self.sequence.request.scored_tokens
        return Jump(scored[self._length :]) if scored else NO_JUMP

    def _add_places(self) -> None:
        """Add the forced places, and the free one after them unless the output ends first."""
        has_logprobs = self.sequence.request.params.logprobs is not None
        self.is_open, was_taken = False, True
        while was_taken and (jump := self._forced()).certain:
            for token in jump.certain:
                if not (was_taken := self._add_forced(token, has_logprobs)):
                    break
                # Each scored token has a row of logits, so many of them take several passes.
                is_full = (
                    self.sequence.request.scored_tokens and len(self._places) == _LONGEST_DRAFT
                )
                if self._has_ended() or is_full:
                    return
        self._places.append(_Place(None, False, self._new_row()))
        self.likely = jump.likely[0] if was_taken and jump.likely else None
        self.is_open = len(self._places) < _LONGEST_DRAFT

    def _add_forced(self, token: int, has_logprobs: bool) -> bool:
        """Add a forced token, unless the cursor refuses it."""
        cursor = self.sequence.cursor
        if cursor and not (has_logprobs or self._places):
            if is_taken := cursor.accept(token):
                self._write(token, _FORCED)
            return is_taken
        self._places.append(_Place(token, True, self._new_row(token) if has_logprobs else None))
        if not (is_taken := self._run_ahead(token)) and self._places.pop().row:
            self.rows.pop()
        return is_taken

    def _run_ahead(self, token: int) -> bool:
        self.fill_last_mask()
        if self.sequence.cursor and not self.sequence.cursor.accept(token):
            return False
        if self.tokens is self.sequence.tokens:
            self.tokens = self.tokens.copy()
        self.tokens.append(token)
        return True

    def _has_ended(self) -> bool:
        sequence = self.sequence
        is_stop = self.tokens[-1] in sequence.request.stop_ids
        return self.room <= 0 or is_stop or sequence.finish_reason is not None

    @property
    def last_place(self) -> _Place:
        return self._places[-1]

    def drop_places(self) -> None:
        """Give up its draw, as a look-up has found that the output needs no more."""
        self._places, self.rows = [], []

    def question(self) -> Question:
        """Ask for a guess at the last place. The draft must be open, with its last mask filled."""
        row, likely = self._places[-1].row, self.likely
        assert row
        is_allowed = likely is not None and allows(row.mask, likely)
        return Question(self.sequence, row, likely if is_allowed else None)

    def add_guess(self, token: int) -> None:
        self.is_open = False
        if self._run_ahead(token):
            self._places[-1].token = token
            if not self._has_ended():
                self._add_places()

    def rests_on(self, rows: set[int], draws: Draws, first_row: int) -> bool:
        """Whether `read` would use any of `rows`, which it does not after a wrong guess."""
        places = (place for place in self._places if place.row)
        for index, place in enumerate(places, first_row):
            if index in rows:
                return True
            if not place.is_forced and place.token != draws.tokens[index]:
                break
        return False

    def read(self, draws: Draws, first_row: int) -> None:
        """Keep the places that the draws bear out, and the first that they do not."""
        sequence, index = self.sequence, first_row
        count = sequence.request.params.logprobs
        for number, place in enumerate(self._places, 1):
            if place.row is None:
                continue
            drafted = place.token
            token = drafted if place.is_forced and drafted is not None else draws.tokens[index]
            place.token = token
            if place.row.is_constrained:
                place.figures = draws.logit(index), *draws.log_masses(index)
                chance, place.kept = chance_and_kept(*place.figures)
                if not place.is_forced and token != NO_TOKEN:
                    place.chance = chance
                    place.preferred = self._preference(place.row, draws.preferred_tokens.get(index))
            if count is not None and token != NO_TOKEN:
                place.logprob = draws.logprob(index, count)
            if token != drafted:
                del self._places[number:]
                return
            index += 1

    def _preference(self, row: DrawRow, token: int | None) -> bytes | None:
        if token is None or allows(row.mask, token):
            return None
        return self.sequence.request.bytes_of(token)

    def commit(self) -> None:
        """Write the places, after `read` if any has a row. The draft is then spent."""
        sequence, cursor = self.sequence, self.sequence.cursor
        for place in self._places:
            if place.token is None or place.token == NO_TOKEN or sequence.finish_reason:
                break
            self._write(place.token, place)
        if cursor:
            self._rewind_cursor()
        if self.rows:
            # The pass has put the draft into the cache, and only the last token can differ from it.
            sequence.unchanged = len(sequence.tokens) - 1
        self.tokens = sequence.tokens
        if sequence.finish_reason:
            return
        if (self._places and self._places[-1].token == NO_TOKEN) or self.room <= 0:
            self._end_or_retreat()

    def _write(self, token: int, place: _Place) -> None:
        sequence, request = self.sequence, self.sequence.request
        cursor, data, logprob = sequence.cursor, request.bytes_of(token), place.logprob
        preferred = (
            UNKNOWN_PREFERENCE if cursor and cursor.mode is Mode.FOLLOWING else place.preferred
        )
        written = len(request.cursor_options.begun) + len(sequence.data)
        is_steered = bool(cursor and cursor.rewrite and written < len(cursor.rewrite.text))
        if logprob and cursor and cursor.rewrite and is_steered and cursor.rewrite.cut is None:
            # It is what the output had already, in another layout.
            logprob = replace(logprob, drawn_as=sequence.trace.logprob_within(data))
        elif logprob and (is_steered or self._overrules(preferred, data)):
            logprob = replace(logprob, pushed=True)
        if request.cursor_options.is_json:
            # Any other blank is only layout.
            decides = not is_steered and (data.strip() or sequence.data.endswith(b":"))
            if logprob and data.strip() and not (is_steered or place.is_forced):
                sequence.trace.keep_logprob(logprob)
            sequence.trace.add(data, place.chance if decides else None, preferred, place.kept)
        sequence.append(token, logprob, 0.0 if is_steered else place.kept)
        if request.params.stop and sequence.length > request.params.min_tokens:
            sequence.cut_at_stop_string()
        is_over = request.is_over and request.is_over(
            sequence.data, [*filter(None, sequence.logprobs)]
        )
        if token in request.stop_ids or sequence.cut is not None or is_over:
            self._finish()

    def _overrules(self, preferred: bytes | None, data: bytes) -> bool:
        """Whether the budget had `data` written against the model's wish, beyond JSON's layout."""
        if preferred is None or not self.sequence.request.cursor_options.is_json:
            return preferred is not None
        wish, written = without_blanks(preferred), without_blanks(data)
        # A line break can stand only between values, whereas a space may be part of a string.
        return not (written == wish or (b"\n" in preferred and written.startswith(wish)))

    def _rewind_cursor(self) -> None:
        """Bring the cursor from the draft's end to the output's.

        Only the last token that was written can differ from the draft.
        """
        sequence, cursor = self.sequence, self.sequence.cursor
        assert cursor
        length = sequence.length
        last_differs = length > 0 and cursor.tokens[length - 1 : length] != sequence.tokens[-1:]
        agreed = length - 1 if last_differs else length
        cursor.rollback(len(cursor.tokens) - agreed)
        if agreed < length and not cursor.accept(sequence.tokens[-1]):
            raise AssertionError("a mask allowed a token that the parser refuses")

    def _finish(self) -> None:
        cursor = self.sequence.cursor
        self.sequence.finish_reason = "length" if cursor and cursor.was_cut_short else "stop"

    def _end_or_retreat(self) -> None:
        """End the output or go back, when there is no room or no allowed token to go on with."""
        sequence, cursor = self.sequence, self.sequence.cursor
        has_room = self.room > 0
        if cursor and cursor.is_whole and (has_room or not cursor.can_go_on):
            return self._finish()
        may_retreat = has_room or sequence.request.cursor_options.must_finish
        if cursor and not cursor.is_whole and may_retreat and cursor.retreat():
            self._follow_retreat(cursor)
        elif has_room:
            sequence.fail(
                "no token satisfies the constraint's run-time checks, even after backtracking"
            )
        else:
            sequence.finish_reason = "length"

    def _follow_retreat(self, cursor: Cursor) -> None:
        sequence, rewrite = self.sequence, cursor.rewrite
        begun, old = len(sequence.request.cursor_options.begun), bytes(sequence.data)
        sequence.truncate(len(cursor.tokens))
        if rewrite is None:
            sequence.trace.go_back(sequence.data, sequence.data, b"")
        elif rewrite.cut is None:
            sequence.trace.go_back(sequence.data, rewrite.text, b"")
        else:
            sequence.trace.go_back(
                sequence.data, old[: rewrite.cut - begun], old[rewrite.cut - begun :]
            )
