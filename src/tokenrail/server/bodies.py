"""The bodies of requests. A field that would change the output is honoured or refused by name."""

import json
from typing import Any, ClassVar, Self, TypeVar

import fastapi
import pydantic
from pydantic import Field

from tokenrail.server.constraints import constraint_of
from tokenrail.server.errors import Refusal
from tokenrail.types.constraints import Constraint
from tokenrail.types.sampling import SamplingParams

MOST_LOGPROBS = 20
MOST_STOPS = 1024
# Unsupported, but taken at the value that changes nothing.
_NEUTRAL: dict[str, Any] = {
    "skip_special_tokens": True,
    "spaces_between_special_tokens": True,
    "best_of": 1,
}
_NEUTRAL |= {"modalities": ["text"], "length_penalty": 1}
_SAMPLING_FIELDS = SamplingParams.model_fields.keys() - {"logprobs"}


class SampledBody(pydantic.BaseModel):
    """The model's name and the sampling options."""

    model_config = pydantic.ConfigDict(extra="allow", protected_namespaces=())

    # These fields cannot change the output. Every back end gives the same guarantee.
    harmless: ClassVar[frozenset[str]] = frozenset(
        {
            *("user", "metadata", "store", "service_tier", "safety_identifier", "request_id"),
            *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "priority"),
            *("prediction", "verbosity", "guided_decoding_backend"),
        }
    )

    model: str | None = None
    n: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[str, float] | None = None
    stop: str | list[str] | None = Field(None, max_length=MOST_STOPS)
    max_tokens: int | None = None
    min_tokens: int | None = None
    seed: int | None = None
    on_length: str | None = None
    thinking_budget: int | None = None
    jump_forward: bool | None = None

    def refuse_unsupported(self) -> Self:
        for name, value in (self.model_extra or {}).items():
            is_neutral = value is None or (
                value == _NEUTRAL[name] if name in _NEUTRAL else not value
            )
            if not is_neutral and name not in self.harmless:
                raise Refusal(
                    f"{name} is not supported, and would not be honoured. Remove it.", name
                )
        return self

    def sampling_options(self) -> dict[str, Any]:
        """The sampling options that were given."""
        return self.model_dump(include=_SAMPLING_FIELDS, exclude_none=True)


class Body(SampledBody):
    """A request to generate, with its constraint in any of its spellings."""

    truncate_prompt_tokens: int | None = Field(None, ge=1)
    response_format: dict[str, Any] | None = None
    structured_outputs: dict[str, Any] | None = None
    guided_json: Any = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None
    # llama.cpp's.
    grammar: str | None = None
    json_schema: Any = None
    # What the client calls `response_format`.
    _format_name: str = "response_format"

    def constraint(self) -> Constraint | None:
        guided = {
            kind: getattr(self, f"guided_{kind}") for kind in ("json", "regex", "choice", "grammar")
        }
        given = [("json", self.json_schema), ("grammar", self.grammar or None)]
        return constraint_of(
            self.response_format,
            self.structured_outputs,
            [*guided.items(), *given],
            self._format_name,
        )

    def sampling(self, *, masks_alone: bool, **defaults: Any) -> SamplingParams:
        """The request's sampling options, over `defaults`.

        With `masks_alone`, the samples are the policy's own, as RL needs.
        """
        if masks_alone:
            defaults |= {"on_length": "truncate", "jump_forward": False}
        return SamplingParams(**defaults | self.sampling_options())


class ChatTemplateFields(pydantic.BaseModel):
    """The fields that choose a chat template and its arguments."""

    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    def template_options(self, allows_template: bool) -> dict[str, Any]:
        options = dict(self.chat_template_kwargs or {})
        options |= {"chat_template": self.chat_template} if self.chat_template else {}
        if "chat_template" in options and not allows_template:
            raise Refusal(
                "chat_template is refused unless the server runs with --allow-chat-template.",
                "chat_template",
            )
        return options


class ChatFields(ChatTemplateFields):
    tools: list[dict[str, Any]] | None = None


class StreamOptions(pydantic.BaseModel):
    include_usage: bool | None = None


class OpenAIBody(Body):
    """The fields that OpenAI's two completion routes share."""

    stream: bool | None = None
    stream_options: StreamOptions | None = None
    ignore_eos: bool | None = None
    stop_token_ids: list[int] | None = None
    return_token_ids: bool | None = None
    return_tokens_as_token_ids: bool | None = None
    # Adds `fields`, the reports on a JSON output's values, to each choice.
    return_fields: bool | None = None
    prompt_logprobs: int | None = Field(None, ge=0, le=MOST_LOGPROBS)

    @property
    def is_rollout(self) -> bool:
        return bool(self.return_token_ids or self.return_tokens_as_token_ids)


class ConversationBody(OpenAIBody, ChatTemplateFields):
    """The options of chat completions, which the other routes for a conversation take too."""

    max_completion_tokens: int | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = Field(None, ge=0, le=MOST_LOGPROBS)
    parallel_tool_calls: bool | None = None
    reasoning_effort: str | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    documents: list[dict[str, str]] | None = None
    # Adds `forced`, `pushed`, `constrained_logprob`, `top_unmasked` and `drawn_as` to logprobs.
    return_mask_details: bool | None = None


class ChatBody(ConversationBody, ChatFields):
    """The body of /v1/chat/completions."""

    messages: list[dict[str, Any]]
    tool_choice: str | dict[str, Any] | None = None


class SingleAnswerBody(ConversationBody):
    """The body of a route that gives one answer, as a list of blocks."""

    # Chat completions have these, and the route has nowhere to put their results.
    unreported: ClassVar[tuple[str, ...]] = ("prompt_logprobs", "return_token_ids", "return_fields")

    def refuse_unsupported(self) -> Self:
        names = [name for name in self.unreported if getattr(self, name)]
        for name in ["n"] if self.n not in (None, 1) else names:
            raise Refusal(f"{name} is not supported on this route. Use /v1/chat/completions.", name)
        return super().refuse_unsupported()

    def take_format(self, given: dict[str, Any] | None, name: str) -> None:
        """Make a format whose schema stands beside its type the `response_format`."""
        if given and given.get("type") == "json_schema":
            if "schema" not in given:
                raise Refusal(f"{name} of type json_schema has no schema. Give it one.", name)
            given = {"type": "json_schema", "json_schema": {"schema": given["schema"]}}
        if given and not self.response_format:
            self.response_format, self._format_name = given, name


B = TypeVar("B", bound=SampledBody)


async def json_bytes(client: fastapi.Request) -> bytes:
    """A body that is yet to be parsed. Any web page could send one of another type."""
    if "json" not in client.headers.get("content-type", "").partition(";")[0].lower():
        raise Refusal("The body must be JSON. Send it with Content-Type: application/json.")
    return await client.body()


def parsed(kind: type[B], data: bytes) -> tuple[dict[str, Any], B]:
    """Read and check a body. Return it as it was sent too."""
    try:
        sent = json.loads(data)
    except ValueError as error:
        raise Refusal(f"The JSON body: {error}.") from None
    try:
        return sent, kind.model_validate(sent).refuse_unsupported()
    except pydantic.ValidationError as error:
        raise Refusal.of_validation(error.errors(include_input=False)[0], sent) from None


class CompletionBody(OpenAIBody):
    """The body of /v1/completions."""

    prompt: str | list[str] | list[pydantic.StrictInt] | list[list[pydantic.StrictInt]]
    logprobs: int | None = Field(None, ge=0, le=MOST_LOGPROBS)
    echo: bool | None = None
    add_special_tokens: bool = True

    @property
    def is_echo_alone(self) -> bool:
        return bool(self.echo) and self.max_tokens == 0

    @pydantic.field_validator("logprobs", mode="before")
    @classmethod
    def _count_of_flag(cls, value: Any) -> Any:
        return (0 if value else None) if isinstance(value, bool) else value


class RolloutBody(Body):
    """What TRL's older client sends."""

    logprobs: int | None = Field(0, ge=0, le=100)
    guided_decoding_regex: str | None = None
    structured_outputs_regex: str | None = None
    generation_kwargs: dict[str, Any] | None = None

    def resolved(self) -> Self:
        """The body with `generation_kwargs` laid over its other fields, and the regex over both."""
        fields = self.model_dump(exclude_unset=True) | (self.generation_kwargs or {})
        if "guided_decoding" in fields:
            fields["structured_outputs"] = fields.pop("guided_decoding")
        if regex := self.structured_outputs_regex or self.guided_decoding_regex:
            fields["structured_outputs"] = {"regex": regex}
        try:
            return self.model_validate(fields).refuse_unsupported()
        except pydantic.ValidationError as error:
            first = error.errors()[0]
            raise Refusal(
                f"generation_kwargs.{first['loc'][0]}: {first['msg']}.", "generation_kwargs"
            ) from None


class RolloutPromptsBody(RolloutBody):
    prompts: list[str] | list[list[pydantic.StrictInt]]


class RolloutChatsBody(RolloutBody, ChatFields):
    messages: list[list[dict[str, Any]]]
