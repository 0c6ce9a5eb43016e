"""Checks on conversations, which come straight from users."""

import json
from collections.abc import Mapping
from typing import Any

from tokenrail.errors import RequestError
from tokenrail.types.tools import ToolCall


def is_batch(conversation: Any) -> bool:
    return isinstance(conversation, list | tuple) and any(
        isinstance(first, list | tuple) for first in conversation[:1]
    )


def is_chat(prompt: Any) -> bool:
    return isinstance(prompt, list | tuple) and any(
        isinstance(first, Mapping) for first in prompt[:1]
    )


def checked(conversation: Any) -> list[Mapping[str, Any]]:
    if not isinstance(conversation, list | tuple) or not conversation:
        raise RequestError(
            'A conversation must be a non-empty list of messages such as {"role": "user", '
            '"content": "Hello"}.'
        )
    for index, message in enumerate(conversation):
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise RequestError(f'Message {index} must be a mapping with a "role" and a "content".')
    return list(conversation)


def text_of(content: Any) -> str:
    """The text of a message's `content`, which may be null or a list of parts."""
    if content is None or isinstance(content, str):
        return content or ""
    parts = content if isinstance(content, list | tuple) else [content]
    texts = [part.get("text") if isinstance(part, Mapping) else part for part in parts]
    if not all(isinstance(text, str) for text in texts):
        raise RequestError("A message's content must be a string or a list of text parts.")
    return "".join(texts)  # type: ignore[arg-type]


def last_user_text(conversation: Any) -> str:
    own = [message for message in checked(conversation) if message["role"] == "user"]
    return text_of(own[-1].get("content")) if own else ""


def has_own_parts(content: Any) -> bool:
    """Whether a tool's result is structured, which some templates render in their own way."""
    parts = (
        content if isinstance(content, list) else [content] if isinstance(content, Mapping) else []
    )
    return not all(isinstance(part, Mapping) and "text" in part for part in parts)


def normalised(conversation: Any) -> list[dict[str, Any]]:
    """OpenAI-style messages as templates expect them: text for content, and mappings for
    arguments."""
    plain = []
    for message in map(dict, checked(conversation)):
        content = message.get("content")
        if message["role"] != "tool" or not has_own_parts(content):
            message["content"] = text_of(content)
        if calls := message.pop("tool_calls", None):
            if not isinstance(calls, list | tuple):
                raise RequestError("A message's tool_calls must be a list of calls.")
            message["tool_calls"] = list(map(_normalised_call, calls))
        plain.append(message)
    return plain


def _normalised_call(given: Any) -> dict[str, Any]:
    """Arguments that were cut off stay in the history as text, so that the model can try again."""
    if isinstance(given, Mapping) and isinstance(custom := given.get("custom"), Mapping):
        arguments = {"input": custom.get("input", "")}
        given = {**given, "function": {"name": custom.get("name"), "arguments": arguments}}
    function = (given.get("function") or given) if isinstance(given, Mapping) else None
    if isinstance(function, Mapping) and isinstance(text := function.get("arguments"), str):
        try:
            is_object = not text or isinstance(json.loads(text), dict)
        except (ValueError, RecursionError):
            is_object = False
        if not is_object:
            given = {**given, "function": {**function, "arguments": {"invalid_json": text}}}
    call = ToolCall.from_openai(given)
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": call.id, "type": "function", "function": function}
