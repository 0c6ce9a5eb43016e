"""What generation gives back."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from tokenrail.types.tools import ToolCall

Origin = Literal["model", "cut", "filled"]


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
    # Whether the budget decided it, against the model's own choice.
    pushed: bool = False


@dataclass(frozen=True, slots=True)
class FieldReport:
    # How likely the model found the field's tokens, from 0 to 1.
    confidence: float
    # A quote's start and end in its source, in characters.
    span: tuple[int, int] | None = None
    # "cut" if the budget ended the value early, and "filled" if the budget chose all of it.
    origin: Origin = "model"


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
    # For each value of a valid JSON output, by its JSON pointer.
    fields: dict[str, FieldReport] = field(default_factory=dict)


@dataclass
class Result:
    prompt_token_ids: list[int]
    outputs: list[Output]


class CallPiece(NamedTuple):
    """More of the JSON text of one call's arguments."""

    number: int
    id: str
    name: str
    arguments: str


@dataclass
class Piece:
    """What a sample has added since its previous piece. Its last piece has the whole `output`."""

    text: str
    reasoning: str
    token_ids: list[int]
    logprobs: list[Logprob] | None
    index: int
    output: Output | None = None
    calls: list[CallPiece] = field(default_factory=list)
