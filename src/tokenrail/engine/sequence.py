"""One sample of a request, from its first token to its last.

A sequence draws freely for as long as it might end well. If it meets the end of its budget or a
dead end, it goes back to the last place from which it could finish, and from there on takes only
tokens that keep a way to finish. So an output that fits is never touched.
"""

import bisect
import math
import sys
from collections.abc import Callable

import numpy as np

from tokenrail.cursor.jump import NO_JUMP, Jump
from tokenrail.engine.guide import Guide
from tokenrail.engine.request import Request
from tokenrail.kernels.options import NO_TOKEN
from tokenrail.runner.base import Slot
from tokenrail.sampling import masks
from tokenrail.sampling.draws import DrawRow, Draws, seed_for
from tokenrail.types.results import Logprob

_MOST_REDRAWS = 12
_MOST_BLIND_RETREATS = 64


class Sequence:
    def __init__(self, request: Request, index: int = 0) -> None:
        self.request, self.index = request, index
        self.guide = Guide(request.rails) if request.rails else None
        self.slot: Slot | None = None
        self.tokens = list(request.prompt)
        # How many of `tokens` have stayed as they are since the last pass.
        self.unchanged = len(self.tokens)
        self.data = bytearray()
        # For each output token: where its bytes end, its logprobs, and the log of the allowed mass.
        self.ends: list[int] = []
        self.logprobs: list[Logprob | None] = []
        self.kept: list[float] = []
        self.finish_reason: str | None = None
        self.error: str | None = None
        # Where a stop string begins in `data`.
        self.cut: int | None = None
        # Called after each step that the sequence was in, on the thread that made the step.
        self.listener: Callable[[Sequence], None] | None = None
        self.plan: list[int] | None = None
        self._was_shortened = False
        self._seed = seed_for(request.params.seed, index)
        self._stops = [stop.encode(errors="replace") for stop in request.params.stop]
        self._settled = self._retreats = 0
        self._banned: dict[int, list[int]] = {}

    @property
    def length(self) -> int:
        return len(self.ends)

    @property
    def room(self) -> int:
        used = len(self.reported_tokens(self.length)) if self.request.healed else self.length
        return max(self.request.max_tokens - used, 0)

    def reported_tokens(self, count: int) -> list[int]:
        """The first `count` output tokens, spelled without what they repeat of the prompt."""
        request, size = self.request, self.request.healed_size
        tokens = self.tokens[len(request.prompt) : len(request.prompt) + count]
        if not size or not request.rails:
            return tokens
        joint = bisect.bisect_left(self.ends, size)
        if joint >= count:
            return []
        own = request.rails.vocabulary.fewest_tokens(bytes(self.data[size : self.ends[joint]]))
        return [*(own or ()), *tokens[joint + 1 :]]

    def row(self, tokens: list[int], mask: int) -> DrawRow:
        return DrawRow(
            self.request.params, self._seed, tokens, len(tokens), len(self.request.prompt), mask
        )

    def bytes_of(self, token: int) -> bytes:
        request = self.request
        is_text = token < len(request.token_bytes) and token not in request.stop_ids
        return (is_text and request.token_bytes[token]) or b""

    def fill(self, words: np.ndarray, length: int) -> None:
        """The mask after `length` output tokens, which the matcher has taken."""
        assert self.guide
        self.guide.matcher.fill(words)
        for token in self._banned.get(length, ()):
            masks.forbid(words, token)

    def jump(self, ahead: list[int]) -> Jump:
        """The forced tokens after the output and then `ahead`, which the matcher has taken too."""
        request, length = self.request, self.length + len(ahead)
        if self.guide is None:
            return Jump(request.script[length:]) if request.script else NO_JUMP
        if self.guide.jumps and not self.guide.matcher.can_go_on:
            return Jump(self._stop_token())
        if self.plan is not None or length in self._banned:
            return NO_JUMP
        budget, marker = request.params.thinking_budget, (request.reply.think_close or "").encode()
        if marker and budget is not None and length >= budget:
            written = b"".join([self.data, *map(self.bytes_of, ahead)])
            if marker not in written:
                return Jump(self.guide.tokens_through(marker, written))
        return self.guide.jump(self.bytes_of((ahead or self.tokens)[-1]))

    def _stop_token(self) -> tuple[int, ...]:
        """The one to write where the model is not asked, if there is any."""
        bias = self.request.params.logit_bias
        return tuple(
            sorted(self.request.stop_ids, key=lambda token: (-bias.get(token, 0), token))[:1]
        )

    def take_forced(self) -> None:
        """Write the tokens that need no logits."""
        while self.request.params.logprobs is None and not self.finish_reason:
            certain, plan = self.jump([]).certain, self.plan
            for token in certain:
                if not self.take(token) or self.finish_reason or self.plan is not plan:
                    return
            if not certain:
                return

    def take(self, token: int, draws: Draws | None = None, index: int = 0) -> bool:
        """Write the forced `token`. False if the output turned elsewhere."""
        if not self._admit(token):
            self._retreat()
            return False
        return self._write(token, draws, index, is_forced=True)

    def take_drawn(self, draws: Draws, index: int, words: np.ndarray) -> bool:
        """Write the token of row `index`, or a later draw. False if the output turned elsewhere."""
        token = draws.tokens[index]
        if token == NO_TOKEN and words.any():
            self.fail("every allowed token has a logit of NaN or -inf")
            return False
        allowed = None
        for attempt in range(1, _MOST_REDRAWS + 2):
            if token == NO_TOKEN or (is_admitted := self._admit(token)):
                break
            if allowed is None:
                # Logprobs are those under the whole mask.
                allowed, _ = words.copy(), draws.log_masses
            masks.forbid(words, token)
            token = draws.redraw(index, attempt) if attempt <= _MOST_REDRAWS else NO_TOKEN
        if allowed is not None:
            words[:] = allowed
        if token != NO_TOKEN and is_admitted:
            return self._write(token, draws, index, is_forced=False)
        if self.plan is not None:
            return self.take((self.plan or self._stop_token())[0], draws, index)
        self._retreat()
        return False

    def fail(self, error: str) -> None:
        self.finish_reason, self.error = "error", error

    def settled(self) -> int:
        """How many output tokens can no longer be taken back."""
        is_final = self.guide is None or self.plan is not None or self.finish_reason
        if is_final or self._plan_here() is not None:
            self._settled = self.length
        return self._settled

    def _plan_here(self, used: int = 0) -> list[int] | None:
        assert self.guide
        is_bounded = self.request.params.on_length == "finish"
        return self.guide.plan(self.room - used if is_bounded else sys.maxsize)

    def _admit(self, token: int) -> bool:
        if self.guide is None:
            return True
        if not self.guide.matcher.accept(token):
            return False
        if self.plan is not None and token not in self.request.stop_ids:
            plan = self.plan[1:] if self.plan[:1] == [token] else self._plan_here(used=1)
            if plan is None:
                self.guide.matcher.rollback(1)
                return False
            self.plan = plan
        return True

    def _write(self, token: int, draws: Draws | None, index: int, is_forced: bool) -> bool:
        request, searched = self.request, len(self.data)
        self.tokens.append(token)
        self.data += self.bytes_of(token)
        self.ends.append(len(self.data))
        entry, kept = None, 0.0
        if draws and self.guide:
            total, allowed = draws.log_masses[index]
            kept = min(allowed - total, 0.0) if math.isfinite(allowed - total) else 0.0
        if draws and request.params.logprobs is not None:
            entry = draws.logprob(
                index, token, request.params.logprobs, bool(self.guide), is_forced
            )
        self.logprobs.append(entry)
        self.kept.append(kept)
        first = request.healed_size
        found = [self.data.find(stop, max(searched - len(stop) + 1, first)) for stop in self._stops]
        self.cut = min((place for place in found if place >= 0), default=None)
        matcher = self.guide and self.guide.matcher
        has_no_way_on = matcher and not matcher.can_go_on and not (self.room and request.stop_ids)
        if (
            (token in request.stop_ids and not request.script)
            or self.cut is not None
            or has_no_way_on
        ):
            self.finish_reason = "length" if self._was_shortened else "stop"
        elif not self.room:
            must_finish = (
                matcher and request.params.on_length == "finish" and not matcher.is_complete
            )
            if must_finish and self._go_back_to_plan():
                self._was_shortened = True
                return False
            self.finish_reason = "length"
        return True

    def _go_back_to_plan(self) -> bool:
        """Go back to the last place that has a plan. If there is none, nothing changes."""
        assert self.guide
        output, undone = self.tokens[len(self.request.prompt) :], 0
        while (plan := self._plan_here(-undone)) is None and self.length - undone > self._settled:
            self.guide.matcher.rollback(1)
            undone += 1
        if plan is None:
            for token in output[self.length - undone :]:
                self.guide.matcher.accept(token)
            return False
        self.plan = plan
        self._drop(undone)
        return True

    def _retreat(self) -> None:
        """No token can follow. Go back to a plan, or else try another token a little earlier."""
        assert self.guide
        if self.plan is None and self._go_back_to_plan():
            return
        self._retreats += 1
        count = min(1 + self._retreats // 4, self.length - self._settled)
        if self._retreats > _MOST_BLIND_RETREATS or not count:
            self.fail(
                "no token satisfies the constraint's run-time checks, even after backtracking"
            )
            return
        self._banned = {
            at: tokens for at, tokens in self._banned.items() if at <= self.length - count
        }
        self._banned.setdefault(self.length - count, []).append(self.tokens[-count])
        self.guide.matcher.rollback(count)
        self._drop(count)

    def _drop(self, count: int) -> None:
        length = self.length - count
        del self.tokens[len(self.tokens) - count :]
        del self.ends[length:], self.logprobs[length:], self.kept[length:]
        del self.data[self.ends[-1] if self.ends else 0 :]
        self.unchanged = min(self.unchanged, len(self.tokens))
