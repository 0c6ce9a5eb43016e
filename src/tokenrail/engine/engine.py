"""Continuous batching. A step is: schedule, launch the pass, launch the draw, wait, commit.

Only the commit stands between two passes, and for most rows it is a look-up. On a GPU the host does
the rest while the device runs: it fills masks, streams, judges outputs and admits requests.

The steps run on a thread of the engine's own. Other threads only put calls into its inbox, so
nothing that happens to a caller, such as Ctrl-C, can harm another's request.
"""

import collections
import contextlib
import functools
import logging
import os
import queue
import threading
from collections.abc import Callable

import torch

from tokenrail import pacing
from tokenrail.engine.callers import Caller, Item
from tokenrail.engine.drawing import Drawing
from tokenrail.engine.helpers import Helpers, Waiting, Work
from tokenrail.engine.request import Request
from tokenrail.engine.sample import Sample
from tokenrail.engine.scheduler import Scheduler, is_ready
from tokenrail.engine.submission import Listener, Submission
from tokenrail.errors import describe
from tokenrail.kernels.openmp import release_workers
from tokenrail.runner.base import Runner
from tokenrail.sampling.masks import MaskTable
from tokenrail.speculation.drafter import Drafter
from tokenrail.types.backend import BackendType

logger = logging.getLogger("tokenrail")

_CANCELLED = "the request was cancelled"
_NOT_A_NUMBER = (
    "the model's logits are NaN or infinite for the tokens that may come next; check its weights, "
    "its dtype and logit_bias"
)


class Engine:
    def __init__(
        self,
        runner: Runner,
        drafter: Drafter | None,
        backend: BackendType,
        *,
        vocab_size: int,
        max_batch_size: int,
        has_shared_weights: bool,
    ) -> None:
        self.runner, self._drafter, self._backend = runner, drafter, backend
        self.max_batch_size, self.has_shared_weights = max_batch_size, has_shared_weights
        self._vocab_size, self._masks = vocab_size, MaskTable(runner.device)
        self.passes = 0
        # Whether the host works on while a pass runs. On a CPU the pass has the cores.
        self.overlaps = runner.device.type != "cpu"
        # The type that the last caller's `torch.autocast` asked for, if any.
        self._autocast: torch.dtype | None = None
        self._is_closed = False
        self._start()

    def _start(self) -> None:
        self._process = os.getpid()
        self._inbox: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._wake = functools.partial(self._inbox.put, None)
        # Whether the inbox may hold a call that should not wait for a slow mask.
        self._is_wanted = False
        # The open callers that have submitted anything. With none, the engine is idle.
        self._callers: set[Caller] = set()
        self._submissions: set[Submission] = set()
        # Those that are over, and not yet retired. Any thread adds to it.
        self._over: collections.deque[Submission] = collections.deque()
        self._scheduler = Scheduler(self.max_batch_size, self._vocab_size)
        # The samples of a pass that failed. Each then has a pass alone, to find the one at fault.
        self._suspects: list[Sample] = []
        # The samples for which a look-up has left something to do.
        self._behind: list[Sample] = []
        self._helpers = Helpers(self._wake)
        self._thread = threading.Thread(target=self._run, name="tokenrail-engine", daemon=True)
        self._thread.start()

    @property
    def running(self) -> list[Sample]:
        return self._scheduler.running

    def open_caller(self) -> Caller:
        """Begin a call of a user's, with this thread's torch threads and autocast."""
        release_workers()
        device = self.runner.device.type
        has_autocast = (
            self.has_shared_weights
            and torch.amp.is_autocast_available(device)
            and torch.is_autocast_enabled(device)
        )
        return Caller(
            torch.get_num_threads(),
            torch.get_autocast_dtype(device) if has_autocast else None,
            lambda caller: self._post(functools.partial(self._end_caller, caller)),
            lambda item: self._inbox.put(functools.partial(self._end_item, item)),
        )

    def submit(
        self,
        requests: list[Request],
        listener: Listener,
        is_streamed: bool = False,
        item: Item | None = None,
    ) -> Submission:
        """Start the requests. `listener` gets exactly one piece with an `output` for each sample.

        With `is_streamed` it also gets the pieces before that one. Without an `item`, the
        submission is a caller of its own.
        """
        self._restart_if_forked()
        is_whole_call, item = item is None, item or self.open_caller().open_item()
        submission = Submission(
            requests, listener, is_streamed, item, is_whole_call, self._note_over
        )
        post = self._inbox.put if item.caller in self._callers else self._post
        post(functools.partial(self._receive, submission))
        if self._is_closed:
            submission.fail_rest("the engine is closed")
        return submission

    def reset_prefix_cache(self) -> None:
        self._call(self._forget_prefixes)

    def wait_for_step(self) -> None:
        """Wait until the model is no longer in use for any submission that was cancelled."""
        self._call(lambda: None)

    def close(self) -> None:
        self._is_closed = True
        self._post(None)
        if self._process == os.getpid() and threading.current_thread() is not self._thread:
            self._thread.join()

    def _post(self, call: Callable[[], object] | None) -> None:
        """Have the engine's thread make the call soon, even if that leaves a slow mask behind."""
        self._inbox.put(call)
        self._is_wanted = True

    def _note_over(self, submission: Submission) -> None:
        self._over.append(submission)
        if submission.job.is_cancelled:
            self._post(None)

    def _call(self, function: Callable[[], object]) -> None:
        """Run the function between two steps, and wait for that."""
        self._restart_if_forked()
        done = threading.Event()
        for call in (self._retire, function, done.set):
            self._post(call)
        # The collector may close an abandoned stream on the engine's own thread.
        while threading.current_thread() is not self._thread and self._thread.is_alive():
            if done.wait(1):
                return

    def _restart_if_forked(self) -> None:
        """Start the engine's thread in a forked child, which has none.

        The caches are emptied, as the parent may have been in the middle of a step.
        """
        if self._process != os.getpid():
            pacing.forget_other_threads()
            self._start()
            self._inbox.put(self._empty_caches)

    # All that follows runs on the engine's thread.

    def _run(self) -> None:
        has_worked = False
        with torch.inference_mode():
            while not self._is_closed:
                batch: list[Sample] = []
                was_idle, has_worked = not has_worked, True
                try:
                    self._read_inbox(may_wait=was_idle)
                    batch = self._next_batch()
                    if has_worked := bool(batch):
                        self._step(batch)
                except BaseException as error:
                    self._recover(batch, error)
        self._read_inbox(may_wait=False)
        for submission in self._submissions:
            submission.cancel()
            submission.fail_rest("the engine is closed")
        self._helpers.close()

    def _who_waits(self) -> Waiting:
        has_mail = not self._inbox.empty()
        if len(self._callers) > 1 or (has_mail and self._is_wanted):
            return Waiting.OTHERS
        return Waiting.SAME_CALLER if has_mail or len(self._submissions) > 1 else Waiting.NOBODY

    def _read_inbox(self, may_wait: bool) -> None:
        if may_wait and self._inbox.empty():
            release_workers()
        while may_wait or not self._inbox.empty():
            try:
                call, may_wait = self._inbox.get(timeout=self._scheduler.longest_sleep), False
            except queue.Empty:
                break
            self._is_wanted = False
            if call:
                call()

    def _receive(self, submission: Submission) -> None:
        item, caller = submission.item, submission.item.caller
        if item.is_closed or submission.is_over:
            submission.fail_rest(_CANCELLED)
            return
        if caller not in self._callers and (self._over or not self._callers):
            self._retire()
        was_idle = not self._callers
        self._callers.add(caller)
        caller.items.add(item)
        item.submissions.add(submission)
        self._submissions.add(submission)
        self._scheduler.waiting.add(submission)
        # It may have been cancelled since the check above, and passed over by `_retire`.
        if submission.is_over:
            self._over.append(submission)
        if caller.threads != torch.get_num_threads():
            torch.set_num_threads(caller.threads)
        if was_idle:
            self._autocast = caller.autocast
            self._catch_up_with_models()

    def _end_caller(self, caller: Caller) -> None:
        for item in list(caller.items):
            self._end_item(item)
        self._callers.discard(caller)

    def _end_item(self, item: Item) -> None:
        item.caller.items.discard(item)
        self._scheduler.room.unpin(item, self.runner)
        for submission in item.submissions:
            submission.cancel()

    def _catch_up_with_models(self) -> None:
        """Take in what the models' owner has trained or changed since the last call."""
        if self.has_shared_weights:
            self._forget_prefixes()
        with self._casting():
            if successor := self.runner.successor():
                self.runner, self._masks = successor, MaskTable(successor.device)
                self.overlaps = successor.device.type != "cpu"
            if self._drafter:
                self._drafter.catch_up_with_model()

    def _retire(self) -> None:
        """Free what the ended samples and submissions hold."""
        over = [self._over.popleft() for _ in range(len(self._over))]
        for sample in self._scheduler.take_ended(self.runner):
            if sample.slot:
                self.runner.close(sample.slot)
            if self._drafter:
                self._drafter.forget(sample.sequence)
        for submission in over:
            if submission in self._submissions:
                self._submissions.remove(submission)
                submission.item.submissions.remove(submission)
                self._scheduler.waiting.discard(submission)
                submission.fail_rest(_CANCELLED)
                if submission.is_whole_call:
                    self._end_caller(submission.item.caller)

    def _next_batch(self) -> list[Sample]:
        is_urgent = self.overlaps and not self._suspects
        if is_urgent and (batch := self._scheduler.next_batch(self.runner, is_urgent)):
            return batch
        self._catch_up()
        self._suspects = [sample for sample in self._suspects if is_ready(sample)]
        return self._suspects[:1] or self._scheduler.next_batch(self.runner, is_urgent=False)

    def _step(self, batch: list[Sample]) -> None:
        """Make one forward pass for the batch, and commit what is drawn.

        `batch` loses the samples that end, or whose helper is left behind, as it goes.
        """
        with pacing.foreground():
            self._on_helpers([s for s in batch if not s.draft], Sample.advance, batch)
            self._add_guesses(batch)
            queued = self._scheduler.queue_pass(self.runner, batch)
            if not self.runner.has_work:
                return self._catch_up()
            with self._casting():
                logits = self.runner.run()
            self.passes += 1
            drawing = Drawing(queued)
            self._on_helpers(_unfilled(queued), Sample.fill_mask, batch)
            drawing.launch(logits, set(batch), self._masks, self._backend)
            if self.overlaps:
                self._work_ahead(batch)
            self._commit(drawing, batch)
            if not self.overlaps:
                self._catch_up()

    def _on_helpers(self, samples: list[Sample], work: Work, batch: list[Sample]) -> None:
        """Do `work` for the samples, and take those that are then not ready out of `batch`."""
        if samples:
            self._helpers.run(samples, work, self._who_waits)
            batch[:] = filter(is_ready, batch)

    def _catch_up(self) -> None:
        """Finish and stream what the look-ups have left, and free what has ended."""
        if behind := self._behind:
            free: list[Sample] = []
            self._behind = []
            for sample in behind:
                (self._behind if sample.submission.is_busy else free).append(sample)
            with pacing.foreground():
                self._helpers.run(free, Sample.catch_up, self._who_waits)
        self._retire()

    def _work_ahead(self, batch: list[Sample]) -> None:
        """While the device runs: catch up with the last step, and fill the free places."""
        self._catch_up()
        batch[:] = filter(is_ready, batch)
        taken = sum(map(is_ready, self.running))
        self._on_helpers(self._scheduler.admit(self.runner, taken), Sample.advance, batch)

    def _casting(self) -> contextlib.AbstractContextManager:
        if self._autocast is None:
            return contextlib.nullcontext()
        # A CUDA graph must not keep the address of a cast that is cached for one call only.
        return torch.autocast(self.runner.device.type, self._autocast, cache_enabled=False)

    def _add_guesses(self, batch: list[Sample]) -> None:
        drafter = self._drafter
        if drafter is None or len(batch) > drafter.most_sequences:
            return
        asking = [s for s in batch if s.draft and s.draft.is_open]
        self._on_helpers(_unfilled(asking), Sample.fill_mask, batch)
        for _ in range(drafter.most_guesses):
            drafts = {s: s.draft for s in asking if s in batch and s.draft and s.draft.is_open}
            asking = [s for s, draft in drafts.items() if len(draft.tokens) < drafter.longest]
            if not asking:
                return
            with self._casting():
                guesses = drafter.guess([drafts[sample].question() for sample in asking])
            for sample, guess in zip(asking, guesses, strict=True):
                sample.guess, drafts[sample].is_open = guess, False
            self._on_helpers([s for s in asking if s.guess is not None], Sample.fill_mask, batch)
        for sample in asking:
            if sample in batch and sample.draft:
                sample.draft.is_open = False

    def _commit(self, drawing: Drawing, batch: list[Sample]) -> None:
        slow, behind, spoilt, cured = drawing.commit(set(batch))
        self._behind += behind
        for sample in spoilt:
            self._retry_or_fail(sample)
        for sample in cured:
            # The NaN was not its own, so it is in a cached prefix.
            sample.shuns_cache = False
            self._forget_prefixes()
        # One that fails twice in company stays alone, as the batch itself may be too large.
        passed = drawing.first_rows.keys() - spoilt if self._suspects else set()
        self._suspects = [s for s in self._suspects if s not in passed or s.failed_passes > 1]
        self._on_helpers(slow, Sample.advance, batch)

    def _retry_or_fail(self, sample: Sample) -> None:
        """Deal with a sample whose logits are NaN.

        They may be another's fault. Attention weighs a later token by 0, and 0 times NaN is NaN,
        so a bad token spoils the cells before it, which others share.
        """
        if sample.shuns_cache:
            sample.fail(_NOT_A_NUMBER)
        elif sample.slot:
            self.runner.close(sample.slot)
            sample.slot, sample.shuns_cache = None, True

    def _recover(self, batch: list[Sample], error: BaseException) -> None:
        """Go on after a failed step: try each sample alone, and fail one that was alone."""
        logger.error("A step of the model failed.", exc_info=error)
        self._empty_caches()
        reason = f"the model's step failed: {describe(error)}"
        for sample in batch:
            sample.failed_passes += 1
        if len(batch) > 1:
            self._suspects = batch
        elif batch:
            batch[0].submission.model_error = error
            batch[0].submission.model_failures += 1
            batch[0].fail(reason)
        else:
            for submission in self._submissions:
                submission.fail_rest(reason)

    def _empty_caches(self) -> None:
        """Forget all that is cached. Each sample that goes on reads its tokens again."""
        for sample in self.running:
            sample.slot = None
        self._scheduler.take_pinned_slots()
        self.runner.reset()
        if self._drafter:
            self._drafter.reset()

    def _forget_prefixes(self) -> None:
        for slot in self._scheduler.take_pinned_slots():
            self.runner.close(slot)
        self.runner.forget_prefixes()
        if self._drafter:
            self._drafter.forget_prefixes()


def _unfilled(samples: list[Sample]) -> list[Sample]:
    return [sample for sample in samples if sample.draft and not sample.draft.is_filled]
