"""The options of one request."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, Self, TypedDict

import pydantic
from pydantic import Field

from tokenrail.errors import RequestError
from tokenrail.types.validation import Settings

DEFAULT_MAX_TOKENS = 1024
# Where the model may reason first.
THINKING_MAX_TOKENS = 8192


def derived_seed(seed: int, index: object) -> int:
    """The seed of one of several things that share `seed`, such as a sample or a row."""
    digest = hashlib.blake2b(f"{seed} {index!a}".encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)


class SampleOptions(TypedDict, total=False):
    """The keyword arguments that shape each sample, for type checkers. None is the default."""

    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: Mapping[int, float] | None
    stop: str | Sequence[str] | None
    max_tokens: int | None
    min_tokens: int | None
    seed: int | None
    logprobs: int | None
    on_length: Literal["finish", "truncate"] | None
    thinking_budget: int | None
    jump_forward: bool | None


class SamplingOptions(SampleOptions, total=False):
    """All the fields of `SamplingParams` as keyword arguments."""

    n: int | None


class SamplingParams(Settings):
    """How one request is sampled. docs/python.md describes each option."""

    error_type = RequestError
    noun = "sampling option"

    n: int = Field(default=1, ge=1, le=65536)
    temperature: float = Field(default=1.0, ge=0, le=1e6)
    top_k: int = Field(default=0, ge=-1, lt=2**63)
    top_p: float = Field(default=1.0, gt=0, le=1)
    min_p: float = Field(default=0.0, ge=0, le=1)
    repetition_penalty: float = Field(default=1.0, gt=0, le=1e6)
    presence_penalty: float = Field(default=0.0, ge=-2, le=2)
    frequency_penalty: float = Field(default=0.0, ge=-2, le=2)
    logit_bias: dict[
        Annotated[int, Field(ge=0)], Annotated[float, Field(allow_inf_nan=True, lt=1e30)]
    ] = Field(default_factory=dict)
    stop: tuple[Annotated[str, Field(min_length=1)], ...] = ()
    max_tokens: int | None = Field(default=None, ge=1)
    min_tokens: int = Field(default=0, ge=0)
    seed: int | None = None
    logprobs: int | None = Field(default=None, ge=0)
    on_length: Literal["finish", "truncate"] = "finish"
    thinking_budget: int | None = Field(default=None, ge=0)
    # None leaves it to the `LLM`.
    jump_forward: bool | None = None

    @pydantic.model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, values: dict[str, Any]) -> dict[str, Any]:
        given = {k: v for k, v in values.items() if v is not None or k not in cls.model_fields}
        if isinstance(given.get("stop"), str):
            given["stop"] = [given["stop"]]
        return given

    @pydantic.model_validator(mode="after")
    def _check_lengths(self) -> Self:
        if self.min_tokens > (self.max_tokens or self.min_tokens):
            raise RequestError("min_tokens is above max_tokens. Lower it.")
        return self

    @property
    def adjusts_logits(self) -> bool:
        penalties = (self.repetition_penalty - 1, self.presence_penalty, self.frequency_penalty)
        return bool(self.logit_bias) or any(penalties)
