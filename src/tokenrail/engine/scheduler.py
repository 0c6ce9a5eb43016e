"""Which samples have a place in the batch."""

import time

import numpy as np

from tokenrail.bitmask import Mask, word_count
from tokenrail.engine import prefill
from tokenrail.engine.room import CacheRoom
from tokenrail.engine.sample import Sample
from tokenrail.engine.submission import Submission
from tokenrail.engine.turns import KeptTurns
from tokenrail.engine.waiting import WaitingLine
from tokenrail.runner.base import Runner, Slot

# How long items with nothing to run may keep a request out of the cache. Most are between two
# rounds, but their caller may also be waiting for that very request.
_PIN_SECONDS = 2.0
_NEARLY_FULL = 0.75


class Scheduler:
    """Starts samples as places and cache room come free. For the engine's thread alone."""

    def __init__(self, max_batch_size: int, vocab_size: int) -> None:
        self._max_batch_size = max_batch_size
        is_token = np.arange(32 * word_count(vocab_size)) < vocab_size
        self._free_mask = Mask(np.packbits(is_token, bitorder="little").tobytes())
        self.waiting, self.room = WaitingLine(), CacheRoom()
        self.turns = KeptTurns(self.room)
        # In the order of their starts.
        self.running: list[Sample] = []
        self._turn = 0
        # Since when nothing has run, and only other items' prefixes have kept a request waiting.
        self._stalled_since: float | None = None

    @property
    def longest_sleep(self) -> float | None:
        """The seconds after which `next_batch` has work even if nothing else happens, if any."""
        if self._stalled_since is None:
            return None
        return max(self._stalled_since + _PIN_SECONDS - time.monotonic(), 0)

    def next_batch(self, runner: Runner, is_urgent: bool) -> list[Sample]:
        """The samples for the next step. One whose helper was left behind has no place in it.

        With `is_urgent` a device is waiting, so a nearly full batch goes without newcomers.
        """
        self._turn += 1
        batch = [sample for sample in self.running if is_ready(sample)]
        if len(batch) > self._max_batch_size:
            # Some have come back to find their places taken, so all take turns at sitting out.
            first = self._turn % len(batch)
            return (batch[first:] + batch[:first])[: self._max_batch_size]
        if is_urgent and len(batch) > _NEARLY_FULL * self._max_batch_size:
            return batch
        return batch + self.admit(runner, len(batch))

    def admit(self, runner: Runner, taken_places: int) -> list[Sample]:
        """Start as many waiting samples as there are places and room for, and return them."""
        started: list[Sample] = []
        while taken_places + len(started) < self._max_batch_size and (
            submission := self._next_to_start(runner)
        ):
            sample = Sample(submission, self.waiting.take_turn(submission), self._free_mask)
            self.room.reserve(sample, runner)
            self.running.append(sample)
            started.append(sample)
        return started

    def queue_pass(self, runner: Runner, batch: list[Sample]) -> list[Sample]:
        """Queue the batch's tokens. Return the samples whose drafts are in the pass, in order."""
        decoding, prefilling, room = prefill.queue_drafts(runner, batch)
        if not prefilling:
            return decoding
        finished = prefill.queue_prefill(runner, prefilling, room, self._turn)
        for sample in finished:
            self.room.pin(sample, runner)
            self.turns.keep_prompt(sample, runner)
        return decoding + finished

    def take_ended(self, runner: Runner) -> list[Sample]:
        ended = [s for s in self.running if s.sequence.finish_reason or s.submission.is_over]
        if gone := set(ended):
            self.running = [sample for sample in self.running if sample not in gone]
        for sample in ended:
            self.turns.keep_output(sample, runner)
            self.room.release(sample)
        return ended

    def take_pinned_slots(self) -> list[Slot]:
        """Give up all the slots that only keep a prefix cached."""
        return self.room.take_pinned_slots() + self.turns.take_slots()

    def _next_to_start(self, runner: Runner) -> Submission | None:
        stalled_since, self._stalled_since = self._stalled_since, None
        heads = (each for each in self.waiting.heads() if not self._must_queue(each, runner))
        head = next(heads, None)
        if head is None or self.turns.make_room(head, runner):
            return head
        # Nothing new may pass the head, or small requests would keep a large one out for ever.
        # Items that are under way do, as they free their room only by finishing.
        under_way = list(filter(None, map(self.waiting.head_of, self.room.pins)))
        if fitting := next((each for each in under_way if self.room.fits(each, runner)), None):
            return fitting
        if self.running:
            return None
        if under_way:
            head = under_way[0]
        elif self.room.pins:
            self._stalled_since = stalled_since or time.monotonic()
            if self.longest_sleep:
                return None
            self._stalled_since = None
        self._make_room(head, runner)
        return head

    def _must_queue(self, submission: Submission, runner: Runner) -> bool:
        """Whether the next sample has a long prefill ahead, and so has another of its caller's.

        That one fills the passes by itself, and may be reading the same tokens. To start this
        one too would only take a place from a short prompt.
        """
        request, caller = submission.samples[submission.started][0], submission.item.caller
        most = runner.step_tokens
        if len(request.prompt) <= most or prefill.uncached(runner, request) <= most:
            return False
        return any(
            sample.submission.item.caller is caller
            and is_ready(sample)
            and prefill.unread(runner, sample) > most
            for sample in self.running
        )

    def _make_room(self, submission: Submission, runner: Runner) -> None:
        """Unpin other items' prefixes, the latest first, until the submission's sample fits."""
        for item in reversed(list(self.room.pins)):
            if item is not submission.item and not self.room.fits(submission, runner):
                self.room.unpin(item, runner)


def is_ready(sample: Sample) -> bool:
    submission = sample.submission
    return not (
        submission.is_busy
        or submission.is_over
        or sample.is_ending
        or sample.sequence.finish_reason
    )
