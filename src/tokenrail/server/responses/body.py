"""The body of /v1/responses."""

from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import Field

from tokenrail.server.bodies import SingleAnswerBody
from tokenrail.server.content import Data, Part
from tokenrail.server.errors import Refusal
from tokenrail.server.responses.items import Item
from tokenrail.server.responses.tools import Tool, ToolChoice


def _as_items(given: Any) -> Any:
    return [{"role": "user", "content": given}] if isinstance(given, str) else given or []


class TextOptions(Part):
    format: Data | None = None


class ReasoningOptions(Part):
    effort: str | None = None
    context: Literal["auto", "current_turn", "all_turns"] | None = None
    mode: Literal["standard"] | None = None


class CacheOptions(Part):
    prewarm: Literal[False] | None = None


class Compaction(Part):
    compact_threshold: int | None = None


class ResponsesBody(SingleAnswerBody):
    """Its own names for the options of chat completions are copied to those."""

    harmless = SingleAnswerBody.harmless | {
        *("client_metadata", "access_programs", "storage_routing", "background_options", "image"),
        # It counts the calls of hosted tools alone.
        "max_tool_calls",
    }

    input: Annotated[list[Item], pydantic.BeforeValidator(_as_items)] = Field(default_factory=list)
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool | None = None
    metadata: Data | None = None
    include: list[str] | None = None
    max_output_tokens: int | None = Field(None, ge=1)
    text: TextOptions | None = None
    reasoning: ReasoningOptions | None = None
    tools: list[Tool] | None = None
    tool_choice: ToolChoice | None = None
    truncation: Literal["auto", "disabled"] | None = None
    context_management: list[Compaction] | None = None
    prompt_cache_options: CacheOptions | None = None

    @pydantic.model_validator(mode="after")
    def _copy_options(self) -> Self:
        if self.max_tokens is None:
            self.max_tokens = self.max_output_tokens
        if self.reasoning:
            self.reasoning_effort = self.reasoning_effort or self.reasoning.effort
        if self.text:
            self.take_format(self.text.format, "text.format")
        has_logprobs = "message.output_text.logprobs" in (self.include or ())
        self.logprobs = bool(self.logprobs or self.top_logprobs or has_logprobs)
        return self

    def require_no_compaction(self, prompt_length: int) -> None:
        for each in self.context_management or ():
            if prompt_length > (each.compact_threshold or prompt_length):
                raise Refusal(
                    f"context_management asks to compact these {prompt_length} tokens, which this "
                    "server cannot do. Shorten the input, or use truncation.",
                    "context_management",
                )
