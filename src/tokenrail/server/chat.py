"""From a conversation in any of the three APIs to the engine's request."""

import dataclasses
import functools
import logging
import re
from typing import Any, NamedTuple

from tokenrail.engine.request import Request
from tokenrail.models.local.requests import ChatOptions
from tokenrail.server.bodies import ConversationBody, OpenAIBody
from tokenrail.server.content import Data
from tokenrail.server.dispatch import Dispatcher
from tokenrail.server.errors import Refusal

logger = logging.getLogger("tokenrail")

# Claude Code begins its system prompt with this line, which differs in each request. It is meant
# for billing, and would keep the prefix cache from ever matching.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:[^\n]*\n*")


class Conversation(NamedTuple):
    """Messages, tools and the choice among them, as chat completions have them."""

    messages: list[Data]
    tools: list[Data] | None = None
    tool_choice: Any = None


@functools.lru_cache(maxsize=256)
def skip_hosted_tool(kind: str) -> None:
    """Log, once for each kind, that the model is not offered a tool."""
    logger.warning("A request offers the hosted tool %.80r, which this server skips.", kind)


def with_stop_ids(request: Request, body: OpenAIBody) -> Request:
    if not body.ignore_eos and not body.stop_token_ids:
        return request
    if request.compiled:
        name = "ignore_eos" if body.ignore_eos else "stop_token_ids"
        raise Refusal(f"{name} cannot be combined with a constraint or tools. Remove it.", name)
    default_ids = () if body.ignore_eos else request.stop_ids
    return dataclasses.replace(
        request, stop_ids=frozenset([*default_ids, *(body.stop_token_ids or ())])
    )


def chat_request(dispatcher: Dispatcher, body: ConversationBody, given: Conversation) -> Request:
    if body.top_logprobs and not body.logprobs:
        raise Refusal("top_logprobs needs logprobs to be true.", "top_logprobs")
    if body.max_completion_tokens is not None:
        body.max_tokens = body.max_completion_tokens
    params = body.sampling(
        masks_alone=body.is_rollout, logprobs=(body.top_logprobs or 0) if body.logprobs else None
    )
    messages, options = _without_nonce(given.messages), _options(dispatcher, body, given)
    return with_stop_ids(
        dispatcher.requests.of_chat(messages, body.constraint(), params, options), body
    )


def count_tokens(dispatcher: Dispatcher, body: ConversationBody, given: Conversation) -> int:
    """The length of the prompt, also where that is past the context."""
    messages, options = _without_nonce(given.messages), _options(dispatcher, body, given)
    return dispatcher.requests.count_chat(messages, options)


def _options(dispatcher: Dispatcher, body: ConversationBody, given: Conversation) -> ChatOptions:
    return ChatOptions(
        given.tools,
        given.tool_choice,
        body.parallel_tool_calls is not False,
        _template_options(dispatcher, body),
        body.truncate_prompt_tokens,
    )


def _template_options(dispatcher: Dispatcher, body: ConversationBody) -> Data:
    options = body.template_options(dispatcher.settings.allow_chat_template)
    # Agents send an effort whatever the model, and it cannot change one that does not reason.
    effort, may_reason = body.reasoning_effort, dispatcher.tokenizer.family.format.think_close
    if effort is not None and (may_reason or effort == "none"):
        options = {"reasoning_effort": effort, "enable_thinking": effort != "none", **options}
    return options | body.model_dump(
        include={"add_generation_prompt", "continue_final_message", "documents"}, exclude_none=True
    )


def _without_nonce(messages: list[Data]) -> list[Data]:
    if not messages or messages[0].get("role") not in ("system", "developer"):
        return messages
    content = messages[0].get("content")
    parts = content if isinstance(content, list) else [{"type": "text", "text": content}]
    text = parts[0].get("text") if parts and isinstance(parts[0], dict) else None
    if not (isinstance(text, str) and (line := _BILLING_LINE.match(text))):
        return messages
    kept = [{"type": "text", "text": rest} for rest in [text[line.end() :]] if rest] + parts[1:]
    return [messages[0] | {"content": kept}, *messages[1:]] if kept else messages[1:]
