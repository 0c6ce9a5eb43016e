"""What generation gives back."""

from dataclasses import dataclass, field
from typing import Any

from tokenrail.types.tools import ToolCall


@dataclass(frozen=True, slots=True)
class Logprob:
    """Both figures are taken before penalties and temperature."""

    token_id: int
    logprob: float
    # Renormalised over the tokens that the mask allowed; -inf for the others.
    constrained_logprob: float
    # The likeliest tokens by `logprob`, and the likeliest allowed ones.
    top: tuple["Logprob", ...] = ()
    top_allowed: tuple["Logprob", ...] = ()
    # Whether the engine wrote the token without a draw.
    forced: bool = False


@dataclass
class Output:
    text: str
    token_ids: list[int]
    # "stop", "length", "tool_calls", or "error" if no token could be drawn.
    finish_reason: str
    # None without a constraint.
    valid: bool | None = None
    value: Any = None
    # Why the output is not valid.
    error: str | None = None
    logprobs: list[Logprob] | None = None
    reasoning: str | None = None
    tool_calls: list[ToolCall] = field(default_factory=list)
    # The chance that the model, left alone, would have strayed at some token that it was asked for.
    removed_probability: float | None = None
    # The same for each field of a JSON output, by its JSON pointer.
    removed_by_field: dict[str, float] = field(default_factory=dict)


@dataclass
class Result:
    prompt_token_ids: list[int]
    outputs: list[Output]


@dataclass
class Piece:
    """What a sample has added since its previous piece. Its last piece has the whole `output`."""

    text: str
    reasoning: str
    token_ids: list[int]
    logprobs: list[Logprob] | None
    index: int
    output: Output | None = None
