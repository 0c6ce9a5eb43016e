"""Continuous batching. A step is: schedule, draft, run the model, fill the masks, draw, commit."""

import collections
import contextlib
import itertools
import logging
import threading
from collections.abc import Collection, Iterable, Iterator

import numpy as np
import torch

from tokenrail.engine.draft import Draft
from tokenrail.engine.sequence import Sequence
from tokenrail.runner.base import Runner
from tokenrail.sampling.draws import Draws
from tokenrail.sampling.masks import MaskRows
from tokenrail.speculation.drafter import Drafter
from tokenrail.types.backend import BackendType

logger = logging.getLogger("tokenrail")


class Engine:
    """Any thread may add sequences and make steps; a step advances everyone's."""

    def __init__(
        self,
        runner: Runner,
        drafter: Drafter | None,
        backend: BackendType,
        *,
        vocabulary_size: int,
        max_batch_size: int,
        has_shared_weights: bool,
    ) -> None:
        self.runner, self._drafter, self._backend = runner, drafter, backend
        self.max_batch_size, self._has_shared_weights = max_batch_size, has_shared_weights
        self._masks = MaskRows((vocabulary_size + 31) // 32, runner.device)
        is_token = np.arange(32 * self._masks.words.shape[1]) < vocabulary_size
        self._free_words = np.packbits(is_token, bitorder="little").view(np.int32)
        self._lock = threading.RLock()
        # Held only for a moment, so that adding never waits for a step.
        self._arrivals = threading.RLock()
        self._is_stepping = False
        self.waiting: collections.deque[Sequence] = collections.deque()
        self.running: list[Sequence] = []
        self._cancelled: collections.deque[Sequence] = collections.deque()
        self.passes = 0

    def add(self, sequences: Iterable[Sequence]) -> None:
        with self._arrivals:
            self.waiting.extend(sequences)

    def cancel(self, sequences: Iterable[Sequence]) -> None:
        """It never waits: if a step is under way, the sequences leave at its end."""
        self._cancelled.extend(list(sequences))
        if self._lock.acquire(blocking=False):
            try:
                # The collector may close an abandoned stream in the middle of this thread's step.
                if not self._is_stepping:
                    self._retire()
            finally:
                self._lock.release()

    def reset_prefix_cache(self) -> None:
        with self._lock:
            self.runner.forget_prefixes()
            if self._drafter:
                self._drafter.forget_prefixes()

    def step_and_collect(self, own: Collection[Sequence]) -> list[Sequence]:
        """Make a step, and return those of `own` that have ended, whichever thread ended them."""
        with self._lock:
            self.step()
            return [sequence for sequence in own if sequence.finish_reason]

    def step(self) -> None:
        with self._lock, torch.inference_mode():
            self._is_stepping = True
            try:
                self._step()
            except BaseException as error:
                # The cache is in an unknown state, so nothing that uses it can go on.
                for sequence in self.running:
                    if not sequence.finish_reason:
                        sequence.fail(f"the model's step failed: {error!r}")
                self.reset_prefix_cache()
                raise
            finally:
                for sequence in self.running:
                    if sequence.listener:
                        with _isolated(sequence):
                            sequence.listener(sequence)
                self._is_stepping = False
                self._retire()

    def _step(self) -> None:
        self._masks.count = 0
        drafts = self._schedule()
        if not self.runner.has_work:
            return
        logits = self.runner.run()
        self.passes += 1
        # On a GPU the pass is still under way.
        for draft in drafts:
            with _isolated(draft.sequence):
                draft.fill_last_mask()
        rows = [row for draft in drafts for row in draft.rows]
        draws = Draws(logits, rows, self._masks, self._backend) if rows else None
        first = 0
        for draft in drafts:
            sequence = draft.sequence
            with _isolated(sequence):
                if not sequence.finish_reason:
                    draft.commit(draws, itertools.count(first))
                    sequence.take_forced()
            first += len(draft.rows)

    def _schedule(self) -> list[Draft]:
        """Queue the next pass. Sequences that are under way go first, and prompts fill it up."""
        runner, drafts = self.runner, []
        decoding = [
            each
            for each in self.running
            if each.slot and len(each.slot.tokens) >= len(each.request.prompt)
        ]
        for sequence in decoding:
            drafts += self._begin_draft(sequence)
        self._add_guesses(drafts)
        budget = max(runner.step_tokens - sum(map(self._queue, drafts)), runner.step_tokens // 4)
        prefilling = [sequence for sequence in self.running if sequence not in decoding]
        for sequence in itertools.chain(prefilling, iter(self._admit, None)):
            if (slot := sequence.slot) is None:
                continue
            prompt, start = sequence.request.prompt, len(slot.tokens)
            if len(prompt) - start > budget:
                runner.queue(slot, prompt[start : start + budget], [])
                break
            begun = self._begin_draft(sequence)
            self._add_guesses(begun)
            for draft in begun:
                budget -= self._queue(draft)
                runner.share_prefix(slot, len(prompt))
            drafts += begun
            if budget <= 0:
                break
        return drafts

    def _admit(self) -> Sequence | None:
        if not self.waiting or len(self.running) >= self.max_batch_size:
            return None
        requests = [sequence.request for sequence in (*self.running, self.waiting[0])]
        if (
            self.running
            and sum(len(r.prompt) + r.max_tokens for r in requests) > self.runner.capacity
        ):
            return None
        sequence, request = self.waiting.popleft(), requests[-1]
        self.running.append(sequence)
        with _isolated(sequence):
            sequence.take_forced()
        if not sequence.finish_reason:
            sequence.slot = self.runner.open(
                request.prompt, request.params.n > 1 or bool(request.script)
            )
        return sequence

    def _begin_draft(self, sequence: Sequence) -> list[Draft]:
        with _isolated(sequence):
            return [Draft(sequence, self._masks, self._free_words)]
        return []

    def _add_guesses(self, drafts: list[Draft]) -> None:
        drafter = self._drafter
        batch = min(len(self.running) + len(self.waiting), self.max_batch_size)
        if drafter is None or batch > drafter.most_sequences:
            return
        for _ in range(drafter.most_guesses):
            asking, questions = [], []
            for draft in drafts:
                if (
                    draft.is_open
                    and len(draft.tokens) < drafter.longest
                    and not draft.sequence.finish_reason
                ):
                    with _isolated(draft.sequence):
                        questions.append(draft.question())
                        asking.append(draft)
            if not asking:
                return
            for draft, token in zip(asking, drafter.guess(questions, self._masks), strict=True):
                with _isolated(draft.sequence):
                    draft.add_guess(token)

    def _queue(self, draft: Draft) -> int:
        """Returns how many tokens the draft adds to the pass."""
        sequence, wanted = draft.sequence, [row.length - 1 for row in draft.rows]
        assert sequence.slot
        self.runner.rewind(sequence.slot, min(sequence.unchanged, len(sequence.tokens) - 1))
        # Forced tokens after the last draw are needed by no one.
        fresh = draft.tokens[
            len(sequence.slot.tokens) : max(wanted, default=len(sequence.tokens) - 1) + 1
        ]
        self.runner.queue(sequence.slot, fresh, wanted)
        sequence.unchanged = len(sequence.tokens)
        return len(fresh)

    def _retire(self) -> None:
        while self._cancelled:
            sequence = self._cancelled.pop()
            if not sequence.finish_reason:
                sequence.fail("the request was cancelled")
                with self._arrivals, contextlib.suppress(ValueError):
                    self.waiting.remove(sequence)
        for sequence in self.running:
            if sequence.finish_reason and sequence.slot:
                self.runner.close(sequence.slot)
                sequence.slot = None
                if self._drafter:
                    self._drafter.forget(sequence)
        self.running = [sequence for sequence in self.running if not sequence.finish_reason]
        if self._has_shared_weights and not self.running and not self.waiting:
            # Their owner may train them before the next call.
            self.reset_prefix_cache()


@contextlib.contextmanager
def _isolated(sequence: Sequence) -> Iterator[None]:
    """A fault in one sequence's constraint ends that sequence alone."""
    try:
        yield
    except Exception as error:
        logger.exception("A request failed.")
        sequence.fail(f"{type(error).__name__}: {error}")
