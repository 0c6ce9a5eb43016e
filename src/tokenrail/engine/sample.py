"""A sequence that has a place in the batch, and the work on it that needs no model."""

import logging

from tokenrail.bitmask import Mask
from tokenrail.engine.draft import Draft
from tokenrail.engine.look_ups import LookUps
from tokenrail.engine.outputs import output_of
from tokenrail.engine.sequence import Sequence
from tokenrail.engine.streaming import Streamer
from tokenrail.engine.submission import Submission
from tokenrail.errors import describe
from tokenrail.runner.base import Slot

logger = logging.getLogger("tokenrail")


class Sample:
    """One output under way. Its methods run on a helper thread.

    `slot`, `failed_passes` and `shuns_cache` are for the engine's thread alone.
    """

    def __init__(self, submission: Submission, index: int, free_mask: Mask) -> None:
        self.submission, self.index, self._free_mask = submission, index, free_mask
        request, seed = submission.samples[index]
        self.sequence = Sequence(request, seed, list(request.prompt), unchanged=len(request.prompt))
        # An output that is not streamed needs one only at its end.
        self._streamer = Streamer(self.sequence, index) if submission.is_streamed else None
        # What it adds to its next pass. It waits here for as many steps as that takes.
        self.draft: Draft | None = None
        # Set while that is a single draw, from which a look-up may lead on.
        self.look_ups: LookUps | None = None
        self.guess: int | None = None
        self.slot: Slot | None = None
        # After a look-up: whether it has only to be finished, and whether a stream is behind.
        self.is_ending = self.has_news = False
        self.failed_passes = 0
        # How many of the prompt's tokens came from the prefix cache.
        self.cached_tokens = 0
        # After a NaN it reads all its tokens itself, to learn whether that came from shared cells.
        self.shuns_cache = False

    def advance(self) -> None:
        """Commit the draft that has had its pass, if any, and go on to one that needs a pass."""
        sequence, request = self.sequence, self.sequence.request
        if request.compiled and not sequence.cursor:
            sequence.cursor = request.compiled.cursor(request.cursor_options)
        if not request.prompt:
            sequence.fail("the prompt is empty, and the model needs a token to go on from")
        elif request.max_tokens <= 0 and not sequence.cursor:
            sequence.finish_reason = "length"
        draft, self.has_news = self.draft, False
        if self.look_ups and self.look_ups.learn():
            return self._stream()
        self._write_back()
        self.draft = self.look_ups = None
        while True:
            if draft:
                draft.commit()
            if sequence.finish_reason:
                break
            self._stream()
            draft = Draft(sequence, self._free_mask)
            if draft.rows:
                self.draft, self.look_ups = draft, LookUps(draft) if draft.may_look_up else None
                return
        if sequence.cursor:
            sequence.cursor.table.note_output_ended()
        self._send_output()

    def catch_up(self) -> None:
        """Do what a look-up has left: finish the output, or send a stream its next piece."""
        if self.is_ending:
            self.is_ending = False
            self.advance()
        elif self.has_news:
            self.has_news = False
            self._stream()

    def _write_back(self) -> None:
        if self.look_ups:
            self.look_ups.write_back()

    def _stream(self) -> None:
        if self._streamer:
            self._write_back()
            if piece := self._streamer.next_piece():
                self.submission.send(piece)

    def _send_output(self) -> None:
        streamer = self._streamer or Streamer(self.sequence, self.index)
        piece = streamer.last_piece(output_of(self.sequence))
        piece.cached_tokens = self.cached_tokens
        self.submission.send(piece)

    def fill_mask(self) -> None:
        """Add the guess, if there is one, and fill the draft's last mask."""
        assert self.draft
        # A guess takes the cursor past the output's end, where a stream needs it.
        self.catch_up()
        guess, self.guess = self.guess, None
        if guess is not None:
            self._write_back()
            self.look_ups = None
            self.draft.add_guess(guess)
        elif self.look_ups:
            self.look_ups.move_cursor()
        self.draft.fill_last_mask()

    def fail(self, error: str) -> None:
        """End it with what it has written so far."""
        self.draft = None
        self.sequence.fail(error)
        try:
            self._write_back()
            self._send_output()
        except Exception as second:
            logger.exception("A failed request has no output to show.")
            self.submission.fail(self.index, f"{error}, and then {describe(second)}")
