"""The body of /v1/messages."""

from typing import Annotated, Literal, Self

import pydantic
from pydantic import Field

from tokenrail.server.anthropic.tools import Tool, ToolChoice, functions_of
from tokenrail.server.anthropic.turns import Turn, messages_of
from tokenrail.server.bodies import MOST_STOPS, SingleAnswerBody
from tokenrail.server.chat import Conversation, skip_hosted_tool
from tokenrail.server.content import MAY_BE_TEXT, Data, Part, TextPart, content_of
from tokenrail.server.errors import Refusal

# The input tokens from which Anthropic makes each edit, unless the request says otherwise.
_TRIGGERS = {"clear_tool_uses_20250919": 100_000, "compact_20260112": 150_000}


class ThinkingOptions(Part):
    type: Literal["enabled", "disabled", "adaptive", "between_tools"]
    budget_tokens: int | None = Field(None, ge=0)
    display: str | None = None


class OutputOptions(Part):
    effort: str | None = None
    format: Data | None = None
    task_budget: None = None


class Amount(Part):
    type: str
    value: int = 0


class ClearThinking(Part):
    type: Literal["clear_thinking_20251015"]
    keep: Amount | Literal["all"] = Amount(type="thinking_turns", value=1)

    def apply(self, messages: list[Data]) -> None:
        """Take the reasoning out of all but the last turns. A turn begins with a user's words."""
        if self.keep == "all" or self.keep.type == "all":
            return
        turns, is_counted = 0, False
        for message in reversed(messages):
            if message["role"] == "user":
                is_counted = False
            elif "reasoning" in message:
                turns, is_counted = turns + (not is_counted), True
                if turns > self.keep.value:
                    del message["reasoning"]


class Shortening(Part):
    """An edit that this server cannot make. Below its trigger it changes nothing."""

    type: Literal["clear_tool_uses_20250919", "compact_20260112"]
    trigger: Amount | None = None


class ContextManagement(Part):
    edits: list[Annotated[ClearThinking | Shortening, Field(discriminator="type")]] = Field(
        default_factory=list
    )


class Resumption(Part):
    type: Literal["disabled"]


class MessagesBody(SingleAnswerBody):
    """Its own names for the options of chat completions are copied to those."""

    harmless = SingleAnswerBody.harmless | {
        *("cache_control", "betas", "diagnostics", "inference_geo", "speed", "billing_policy"),
        *("user_profile_id", "workspace_id", "server_timeout_minutes"),
        # They name models for the case that this one declines to answer.
        *("fallbacks", "fallback_credit_token"),
    }
    unreported = (*SingleAnswerBody.unreported, "logprobs", "top_logprobs")

    messages: list[Turn]
    system: Annotated[list[TextPart], MAY_BE_TEXT] = Field(default_factory=list)
    stop_sequences: list[Annotated[str, Field(min_length=1)]] | None = Field(
        None, max_length=MOST_STOPS
    )
    thinking: ThinkingOptions | None = None
    output_config: OutputOptions | None = None
    output_format: Data | None = None
    tools: list[Tool] | None = None
    tool_choice: ToolChoice | None = None
    mcp_servers: list[Data] | None = None
    context_management: ContextManagement | None = None
    resumption: Resumption | None = None

    @pydantic.model_validator(mode="after")
    def _copy_options(self) -> Self:
        config = self.output_config or OutputOptions()
        self.stop = self.stop or self.stop_sequences
        self.reasoning_effort = self.reasoning_effort or config.effort
        self.take_format(self.output_format, "output_format")
        self.take_format(config.format, "output_config.format")
        if self.thinking:
            if self.thinking_budget is None:
                self.thinking_budget = self.thinking.budget_tokens
            own = {"enable_thinking": self.thinking.type != "disabled"}
            self.chat_template_kwargs = own | (self.chat_template_kwargs or {})
        if self.tool_choice and self.tool_choice.disable_parallel_tool_use:
            self.parallel_tool_calls = False
        return self

    @property
    def _edits(self) -> list[ClearThinking | Shortening]:
        return self.context_management.edits if self.context_management else []

    def conversation(self) -> Conversation:
        """The request as chat completions have it. A last turn of the model's is continued."""
        system, tools = content_of(self.system), self.tools or []
        messages = [{"role": "system", "content": system}] if system else []
        messages += messages_of(self.messages)
        for edit in self._edits:
            if isinstance(edit, ClearThinking):
                edit.apply(messages)
        if messages and messages[-1]["role"] == "assistant":
            self.continue_final_message = True
        if self.mcp_servers:
            skip_hosted_tool("mcp_servers")
        return Conversation(
            messages, functions_of(tools), self.tool_choice and self.tool_choice.among(tools)
        )

    def require_no_shortening(self, prompt_length: int, messages: list[Data]) -> None:
        sizes = {"tool_uses": sum(len(message.get("tool_calls", ())) for message in messages)}
        for edit in (each for each in self._edits if isinstance(each, Shortening)):
            trigger = edit.trigger or Amount(type="input_tokens", value=_TRIGGERS[edit.type])
            if sizes.get(trigger.type, prompt_length) > trigger.value:
                raise Refusal(
                    f"context_management has {edit.type}, whose trigger is reached, and this "
                    "server cannot make that edit. Shorten the messages.",
                    "context_management",
                )
