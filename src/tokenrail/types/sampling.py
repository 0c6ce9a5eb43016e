"""The options of one request."""

from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import Field

from tokenrail.errors import RequestError
from tokenrail.types.validation import Settings

DEFAULT_MAX_TOKENS = 1024
# Where the model may reason first.
THINKING_MAX_TOKENS = 8192


class SamplingParams(Settings):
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
