"""One sample of a request, as data."""

import bisect
import itertools
import secrets
from collections.abc import Iterable
from dataclasses import dataclass, field

from tokenrail.chat.call_ids import call_id
from tokenrail.cursor.cursor import Cursor
from tokenrail.cursor.states import Step
from tokenrail.engine.request import Request
from tokenrail.engine.trace import Trace
from tokenrail.types.results import Logprob


@dataclass(eq=False)
class Sequence:
    request: Request
    seed: int
    # The prompt and the output.
    tokens: list[int]
    # It is at the output's end, or ahead of it with a draft.
    cursor: Cursor | None = None
    # How many of `tokens` have stayed as they are since the last pass.
    unchanged: int = 0
    data: bytearray = field(default_factory=bytearray)
    # For each output token: where its bytes end, its logprobs, and the log of the allowed mass.
    ends: list[int] = field(default_factory=list)
    logprobs: list[Logprob | None] = field(default_factory=list)
    kept: list[float] = field(default_factory=list)
    trace: Trace = field(default_factory=Trace)
    call_ids: dict[int, str] = field(default_factory=dict)
    finish_reason: str | None = None
    error: str | None = None
    # The stop string that ended the answer, and where it begins in `data`.
    stop_string: str | None = None
    cut: int | None = None

    @property
    def length(self) -> int:
        return len(self.ends)

    def append(self, token: int, logprob: Logprob | None, kept: float) -> None:
        self.tokens.append(token)
        self.data += self.request.bytes_of(token)
        self.ends.append(len(self.data))
        self.logprobs.append(logprob)
        self.kept.append(kept)

    def spell(
        self, tokens: list[int], steps: list[Step], draws: Iterable[tuple[float, float]]
    ) -> None:
        """Work out the rest for the last `tokens`, which look-ups have added with no logprobs.

        Under a constraint they are those of `steps`, and `draws` has each one's `chance_and_kept`.
        """
        index, after_colon = len(self.kept), self.data.endswith(b":")
        parts = list(map(self.request.bytes_of, tokens)) if not steps else []
        for step in steps:
            parts += step.parts
        self.ends += [*itertools.accumulate(map(len, parts), initial=len(self.data))][1:]
        self.data += b"".join(parts)
        self.logprobs += [None] * len(tokens)
        self.kept += [0.0] * len(tokens)
        for step, (chance, kept) in zip(steps, draws, strict=True):
            self.kept[index] = kept
            index += len(step.tokens)
            if self.request.cursor_options.is_json:
                # Any other blank is only layout.
                decides = after_colon or not step.starts_blank
                self.trace.add_step(step.size, chance if decides else None, kept)
                after_colon = step.parts[-1].endswith(b":")

    def truncate(self, length: int) -> None:
        del self.tokens[len(self.request.prompt) + length :]
        del self.ends[length:], self.logprobs[length:], self.kept[length:]
        del self.data[self.ends[-1] if self.ends else 0 :]
        self.unchanged = min(self.unchanged, len(self.tokens))

    def cut_at_stop_string(self) -> None:
        """Note the stop string that the last token completes, unless that is in the reasoning."""
        request = self.request
        # Splitting reads the whole output, so it waits until some stop string is there.
        if not request.stops.find(self.data, self.ends, self.tokens, 0):
            return
        first = request.reply.starts_in(self.data, request.cursor_options.healed_size).answer
        if first is None:
            return
        if found := request.stops.find(self.data, self.ends, self.tokens, first):
            self.cut, self.stop_string = found

    def id_of_call(self, number: int, name: str) -> str:
        """The id of a tool call. It is kept, as a stream gives it out before the call is whole."""
        fresh = call_id(self.request.reply.id_form, name, number, secrets.token_hex(12))
        return self.call_ids.setdefault(number, fresh)

    def fail(self, error: str) -> None:
        self.finish_reason, self.error = "error", error

    def reported_tokens(self, start: int, end: int) -> list[int]:
        """The output's tokens in that range, spelled without what they repeat of the prompt."""
        request, size, respelled = self.request, self.request.cursor_options.healed_size, None
        joint = bisect.bisect_left(self.ends, size) if size else -1
        if start <= joint < end and request.compiled:
            respelled = request.compiled.vocabulary.fewest_tokens(
                bytes(self.data[size : self.ends[joint]])
            )
        first = len(request.prompt)
        return [*(respelled or ()), *self.tokens[first + max(start, joint + 1) : first + end]]
