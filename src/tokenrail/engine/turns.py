"""Keep each conversation's latest turns cached, so that its next turn reads only what is new."""

from dataclasses import dataclass

import numpy as np

from tokenrail.engine.request import Request
from tokenrail.engine.room import CacheRoom
from tokenrail.engine.sample import Sample
from tokenrail.engine.submission import Submission
from tokenrail.runner.base import Runner, Slot
from tokenrail.runner.prefixes import common_length

_MOST_TURNS = 256
# A batch of questions with tools has only first turns, and must neither fill the memory with them
# nor push out the conversations that are under way.
_MOST_FIRST_TURNS = 8


@dataclass(eq=False)
class _KeptTurn:
    # The bytes of the tokens with which a later turn of the conversation begins.
    start: bytes
    is_question: bool
    is_first: bool
    # Pinned slots. The output may come back changed, and a recurrent model then needs the state
    # from before it.
    prompt: Slot
    output: Slot | None = None


class KeptTurns:
    """Pins the prompt and the output of each request that has a `turn`.

    A conversation keeps its latest turn, and its latest question too: a template that drops
    reasoning changes the prompt from there on. A turn gives way as soon as a request needs its
    room. For the engine's thread alone.
    """

    def __init__(self, room: CacheRoom) -> None:
        self._room = room
        # The least recently used first.
        self._turns: dict[_KeptTurn, None] = {}
        self._running: dict[Sample, _KeptTurn] = {}

    def keep_prompt(self, sample: Sample, runner: Runner) -> None:
        """Keep a prompt that has just been queued, in place of its conversation's earlier ones."""
        request = sample.sequence.request
        if not (turn := request.turn) or sample.shuns_cache:
            return
        prefix = request.prompt_array[: turn.shared_length]
        if not len(prefix) or not (slot := self._pin(prefix, runner)):
            return
        # The last token may be joined to the output's first.
        kept = _KeptTurn(prefix[:-1].tobytes(), turn.is_question, turn.is_first, slot)
        for earlier in self._continued_by(request):
            if earlier.is_question and not turn.is_question:
                self._unpin(earlier.output, runner)
                earlier.output, earlier.is_first = None, False
                self._turns[earlier] = self._turns.pop(earlier)
            else:
                self._drop(earlier, runner)
        self._turns[kept], self._running[sample] = None, kept
        for first in [each for each in self._turns if each.is_first][:-_MOST_FIRST_TURNS]:
            self._drop(first, runner)
        if len(self._turns) > _MOST_TURNS:
            self._drop(next(iter(self._turns)), runner)

    def keep_output(self, sample: Sample, runner: Runner) -> None:
        """Keep what an ended sample has written, before its slot is closed."""
        kept, slot, sequence = self._running.pop(sample, None), sample.slot, sample.sequence
        if not (kept and kept in self._turns and slot) or sequence.error or sample.shuns_cache:
            return
        # The slot may also have guesses that did not stand.
        start = len(sequence.request.prompt)
        written = common_length(np.array(slot.tokens[start:]), np.array(sequence.tokens[start:]))
        runner.rewind(slot, start + written)
        if len(slot.tokens) > start and runner.shares_cells(len(slot.tokens)):
            runner.share_prefix(slot, len(slot.tokens))
            kept.output = self._pin(np.array(slot.tokens, np.int32), runner)

    def make_room(self, submission: Submission, runner: Runner) -> bool:
        """Drop other conversations until the submission's next sample fits. Say whether it does."""
        if self._room.fits(submission, runner):
            return True
        own = self._continued_by(submission.samples[submission.started][0])
        for other in [each for each in self._turns if each not in own]:
            self._drop(other, runner)
            if self._room.fits(submission, runner):
                return True
        return False

    def take_slots(self) -> list[Slot]:
        """Forget all turns, and return their slots."""
        slots = [slot for each in self._turns for slot in (each.prompt, each.output) if slot]
        for slot in slots:
            self._room.release(slot)
        self._turns = {}
        return slots

    def _continued_by(self, request: Request) -> list[_KeptTurn]:
        prompt = request.prompt_array.tobytes()
        return [each for each in self._turns if prompt.startswith(each.start)]

    def _pin(self, tokens: np.ndarray, runner: Runner) -> Slot | None:
        if slot := runner.pin(tokens.tolist()):
            self._room.count(slot, tokens, 0, runner)
        return slot

    def _unpin(self, slot: Slot | None, runner: Runner) -> None:
        if slot:
            self._room.release(slot)
            runner.close(slot)

    def _drop(self, turn: _KeptTurn, runner: Runner) -> None:
        """Leave a turn to the prefix cache, which may then drop it."""
        del self._turns[turn]
        self._unpin(turn.output, runner)
        self._unpin(turn.prompt, runner)
