"""What generation gives back."""

import reprlib
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, NamedTuple

from typing_extensions import TypeVar

from tokenrail.types.tools import ToolCall
from tokenrail.view.static import marked_html

Origin = Literal["model", "cut", "filled"]
# A start and an end in a text, in characters.
Span = tuple[int, int]
# The type of an output's value: the class that was its constraint, if one was.
T = TypeVar("T", default=Any)

_BRIEFLY = reprlib.Repr()
_BRIEFLY.maxstring = _BRIEFLY.maxother = 200
_BRIEFLY.maxdict = _BRIEFLY.maxlist = 12


@dataclass(frozen=True, slots=True)
class Logprob:
    """How likely the model found one token, before penalties and temperature."""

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
    # If the budget had the text written again without its white space: the draw that chose it.
    drawn_as: "Logprob | None" = None

    def __setstate__(self, state: list[Any]) -> None:
        # A pickle of an earlier release lacks the last fields, which then get their defaults.
        Logprob.__init__(self, *state)


@dataclass(frozen=True, slots=True)
class FieldReport:
    """What is known of one value of a JSON output."""

    # How likely the model found the field's tokens, from 0 to 1. None if it gives no logprobs.
    confidence: float | None
    # Where in the source the value came from.
    span: Span | None = None
    # "cut" if the budget ended the value early, and "filled" if the budget chose all of it.
    origin: Origin = "model"
    # For a field that is a choice or a boolean: each option's probability.
    probabilities: dict[Any, float] | None = field(default=None, hash=False)
    # Every mention of the value in the source, in order. `span` is among them.
    spans: tuple[Span, ...] = ()
    # The page on which `span` starts, counted from 1, if the source has pages.
    page: int | None = None

    def __setstate__(self, state: list[Any]) -> None:
        # As for `Logprob`.
        FieldReport.__init__(self, *state)


@dataclass
class Output(Generic[T]):
    """One sample of a model's answer, and the verdict on it."""

    text: str
    token_ids: list[int]
    # "stop", "length", "tool_calls", or "error" if no token could be drawn.
    finish_reason: str
    # None without a constraint.
    valid: bool | None = None
    # What the text means. It is None if the output is not valid.
    value: T = None  # type: ignore[assignment]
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
    # For `extract`, the text that spans index: the caller's own, or what was read from the file.
    source: str | None = None

    def __repr__(self) -> str:
        """Show the value, or else the text, and only what is out of the ordinary besides."""
        shown: dict[str, Any] = {"value": self.value} if self.valid else {"text": self.text}
        if self.tool_calls:
            shown = {"text": self.text, "tool_calls": self.tool_calls}
        shown["valid"], shown["error"] = self.valid, self.error
        if self.finish_reason not in ("stop", "tool_calls"):
            shown["finish_reason"] = self.finish_reason
        parts = [
            f"{name}={_BRIEFLY.repr(each)}"
            for name, each in shown.items()
            if each is not None or name == "value"
        ]
        return f"Output({', '.join(parts)})"

    def _repr_html_(self) -> str | None:
        """For a notebook: the source with the values marked. With no source it shows the repr."""
        if self.source is None:
            return None
        record = self.text if self.valid else None
        return marked_html(self.source, record, self.fields, self.error or "")


@dataclass
class Result(Generic[T]):
    """The outputs for one prompt: one for each of its `n` samples."""

    prompt_token_ids: list[int]
    outputs: list[Output[T]]

    def __repr__(self) -> str:
        return f"Result(outputs={self.outputs!r})"


class Shares(dict[Any, float]):
    """Each label's probability for one prompt. It is empty if the prompt could not be scored."""

    # Why it is empty.
    error: str | None = None

    def __repr__(self) -> str:
        return f"Shares(error={self.error!r})" if self.error else super().__repr__()


class CallPiece(NamedTuple):
    """More of the JSON text of one call's arguments."""

    number: int
    id: str
    name: str
    arguments: str


@dataclass
class Piece(Generic[T]):
    """What a sample has added since its previous piece. Its last piece has the whole `output`."""

    text: str
    reasoning: str
    token_ids: list[int]
    logprobs: list[Logprob] | None
    index: int
    output: Output[T] | None = None
    calls: list[CallPiece] = field(default_factory=list)
    # Of a local model's last piece: the stop string that ended the answer, if one did, and how many
    # of the prompt's tokens came from the prefix cache.
    stop_string: str | None = None
    cached_tokens: int = 0
