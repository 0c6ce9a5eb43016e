"""A request that has been checked and compiled, and can no longer fail for being malformed."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tokenrail.cursor.compiler import CompiledConstraint
from tokenrail.cursor.options import CursorOptions
from tokenrail.engine.call_bias import CallBias
from tokenrail.engine.stops import StopStrings
from tokenrail.reply import Reply
from tokenrail.runner.images import PromptImages
from tokenrail.types.results import Logprob
from tokenrail.types.sampling import SamplingParams


class Turn(NamedTuple):
    """A request's place in a conversation that is likely to go on."""

    # How many of the prompt's first tokens the next turn's will have too.
    shared_length: int
    # Whether it answers the user, and not a tool. At the user's next message, a template may drop
    # all the reasoning from here on.
    is_question: bool
    # Whether the assistant has yet to speak.
    is_first: bool


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    params: SamplingParams
    max_tokens: int
    token_bytes: Sequence[bytes | None]
    stop_ids: frozenset[int]
    reply: Reply
    stops: StopStrings = field(default_factory=StopStrings)
    # None if nothing constrains the output. Otherwise each sample gets a cursor.
    compiled: CompiledConstraint | None = None
    cursor_options: CursorOptions = field(default_factory=CursorOptions)
    # The prompt's last token, if it was taken off for the output to write again. It is ASCII.
    healed: tuple[int, ...] = ()
    # Tokens to score in place of drawing any.
    scored_tokens: tuple[int, ...] = ()
    # The mask for the last of them.
    last_mask: np.ndarray | None = None
    # The tokens that each logprob lists as its `top`, in place of the likeliest.
    watched_tokens: tuple[int, ...] = ()
    # Given the output so far and its logprobs, whether to stop there.
    is_over: Callable[[bytearray, list[Logprob]], bool] | None = None
    # How many of the prompt's first tokens other requests have too, if that is known. They stay
    # cached while the request's item is open.
    shared_length: int = 0
    # Whether a field's confidence leaves out the probability that the masks removed.
    ignores_removed: bool = False
    images: PromptImages | None = None
    # If it is set, the prompt and the output stay cached for the conversation's next turn.
    turn: Turn | None = None
    call_bias: CallBias | None = None

    def with_prompt(self, prompt: list[int]) -> "Request":
        """The same request for another prompt, several times as fast as `dataclasses.replace`."""
        twin = object.__new__(Request)
        vars(twin).update(vars(self), prompt=prompt)
        vars(twin).pop("prompt_array", None)
        return twin

    @functools.cached_property
    def prompt_array(self) -> np.ndarray:
        """The prompt as a runner knows it, with each image's key in place of its placeholders."""
        return self.images.keyed(self.prompt) if self.images else np.array(self.prompt, np.int32)

    def for_runner(self, tokens: list[int], start: int, stop: int) -> list[int]:
        """Some of `tokens`, which begin with the prompt, as a runner knows them."""
        if not self.images:
            return tokens[start:stop]
        return self.prompt_array[start:stop].tolist() + tokens[max(start, len(self.prompt)) : stop]

    @property
    def is_plain(self) -> bool:
        """Whether nothing needs to see each token: no logprobs, call bias or unusual stop."""
        params = self.params
        return not (
            params.logprobs is not None
            or params.stop
            or params.min_tokens
            or self.is_over
            or self.call_bias
            or self.scored_tokens
            or self.last_mask is not None
        )

    @property
    def longest(self) -> int:
        """The most tokens that a sample can have, with its prompt."""
        return len(self.prompt) + self.max_tokens

    @property
    def given_prompt(self) -> list[int]:
        return [*self.prompt, *self.healed]

    def bytes_of(self, token: int) -> bytes:
        """What a token adds to the text, which for a stop or control token is nothing."""
        if token >= len(self.token_bytes) or token in self.stop_ids:
            return b""
        return self.token_bytes[token] or b""
