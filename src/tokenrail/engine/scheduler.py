"""Which samples have a place in the batch, and which of their tokens go into the next pass."""

import numpy as np

from tokenrail.engine.sample import Sample
from tokenrail.engine.submission import Submission
from tokenrail.engine.waiting import WaitingLine
from tokenrail.runner.base import Runner


class Scheduler:
    """For the engine's thread alone."""

    def __init__(self, max_batch_size: int, vocab_size: int) -> None:
        self._max_batch_size = max_batch_size
        is_token = np.arange((vocab_size + 31) // 32 * 32) < vocab_size
        self._free_mask = np.packbits(is_token, bitorder="little").view(np.int32)
        self.waiting = WaitingLine()
        self.running: list[Sample] = []

    def next_batch(self, runner: Runner) -> list[Sample]:
        """A sample whose helper was left behind keeps its cache, and gives up its place."""
        batch = [sample for sample in self.running if is_ready(sample)]
        while self.waiting and len(batch) < self._max_batch_size:
            submission = next(self.waiting.heads(), None)
            if submission is None or not self._has_room(submission, runner):
                break
            batch.append(Sample(submission, self.waiting.take_turn(submission), self._free_mask))
            self.running.append(batch[-1])
        return batch[: self._max_batch_size]

    def _has_room(self, submission: Submission, runner: Runner) -> bool:
        requests = [sample.sequence.request for sample in self.running]
        requests.append(submission.samples[submission.started][0])
        cells = sum(len(r.prompt) + r.max_tokens + runner.slot_cells for r in requests)
        return not self.running or cells <= runner.capacity

    def take_ended(self) -> list[Sample]:
        ended = [s for s in self.running if s.sequence.finish_reason or s.submission.is_over]
        if ended:
            self.running = [sample for sample in self.running if sample not in ended]
        return ended


def is_ready(sample: Sample) -> bool:
    return not (
        sample.submission.is_busy or sample.submission.is_over or sample.sequence.finish_reason
    )


def queue_pass(runner: Runner, batch: list[Sample]) -> list[Sample]:
    """Returns the samples whose drafts are in the pass, in its order.

    Those that are under way go first. Prompts fill it up, and a long one waits for the short.
    """
    drawing = [sample for sample in batch if _unread(sample) <= 0]
    used = sum(_queue_draft(runner, sample) for sample in drawing)
    room = max(runner.step_tokens - used, runner.step_tokens // 4)
    for sample in sorted((each for each in batch if each not in drawing), key=_unread):
        if room <= 0:
            break
        request = sample.sequence.request
        shared = len(request.prompt) - 1 if request.params.n > 1 else request.shared_length
        slot = sample.slot = sample.slot or runner.open(request.prompt, shared)
        if _unread(sample) > room and runner.splits_prompts:
            runner.queue(slot, request.prompt[len(slot.tokens) :][:room], [])
            break
        room -= _queue_draft(runner, sample)
        runner.share_prefix(slot, len(request.prompt))
        drawing.append(sample)
    return drawing


def _unread(sample: Sample) -> int:
    """How many of the prompt's tokens the cache lacks."""
    return len(sample.sequence.request.prompt) - (len(sample.slot.tokens) if sample.slot else 0)


def _queue_draft(runner: Runner, sample: Sample) -> int:
    """Returns how many tokens it adds to the pass."""
    slot, draft, sequence = sample.slot, sample.draft, sample.sequence
    assert slot and draft
    wanted = [row.length - 1 for row in draft.rows]
    runner.rewind(slot, min(sequence.unchanged, len(sequence.tokens) - 1))
    # Forced tokens after the last draw are needed by no one.
    fresh = draft.tokens[len(slot.tokens) : wanted[-1] + 1]
    runner.queue(slot, fresh, wanted)
    sequence.unchanged = len(sequence.tokens)
    return len(fresh)
