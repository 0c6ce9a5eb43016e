"""Check the conversations that users give, and put them in one form."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Final, cast

from tokenrail.errors import RequestError
from tokenrail.types.messages import Message, NormalisedCall, NormalisedMessage, Tool
from tokenrail.types.tools import ToolCall

# The names that clients and templates have for a message's reasoning.
REASONING_FIELDS: Final = ("reasoning_content", "reasoning", "thinking")
_TEXT_TYPES = ("text", "input_text", "output_text")


def is_batch(conversation: object) -> bool:
    """Whether it is a list of conversations."""
    return _starts_with(conversation, list | tuple)


def is_chat(prompt: object) -> bool:
    """Whether it is a list of messages."""
    return _starts_with(prompt, Mapping)


def _starts_with(items: object, kind: Any) -> bool:
    return isinstance(items, list | tuple) and len(items) > 0 and isinstance(items[0], kind)


def checked(conversation: object) -> list[Message]:
    """The messages, each of which has a role. Anything else raises RequestError."""
    if not isinstance(conversation, list | tuple) or not conversation:
        raise RequestError(
            'A conversation must be a non-empty list of messages such as {"role": "user", '
            '"content": "Hello"}.'
        )
    for index, message in enumerate(conversation):
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise RequestError(f'Message {index} must be a mapping with a "role" and a "content".')
    return list(conversation)


def text_of(content: object) -> str:
    """The text of a message's `content`, which may be null or a list of parts."""
    if content is None or isinstance(content, str):
        return content or ""
    parts = content if isinstance(content, list | tuple) else [content]
    return "".join(map(_text_of_part, parts))


def _text_of_part(part: object) -> str:
    text = part.get("text", part.get("refusal")) if isinstance(part, Mapping) else part
    if not isinstance(text, str):
        raise RequestError("A message's content must be a string or a list of text parts.")
    return text


def is_result(message: Message) -> bool:
    """Whether a message is a tool's result, in the new role or the old."""
    return message.get("role") in ("tool", "function")


def result_text(content: object) -> str:
    """The text of a tool's result, which for structured data is its JSON."""
    if not _is_structured(content):
        return text_of(content)
    try:
        return json.dumps(content, ensure_ascii=False)
    except (TypeError, ValueError) as error:
        raise RequestError(f"A tool's result is not JSON: {error}. Give it as text.") from None


def joined(messages: Sequence[Message]) -> Message:
    """Messages of one role as one, with all their text, reasoning and calls."""
    if len(messages) == 1:
        return messages[0]
    whole = {key: value for message in reversed(messages) for key, value in message.items()}
    whole["content"] = _paragraphs(text_of(message.get("content")) for message in messages)
    if reasoning := _paragraphs(text_of(reasoning_of(message)) for message in messages):
        whole |= dict.fromkeys(REASONING_FIELDS, reasoning)
    if calls := [call for message in messages for call in message.get("tool_calls") or ()]:
        whole["tool_calls"] = calls
    return whole


def _paragraphs(texts: Iterable[str]) -> str:
    return "\n\n".join(filter(None, texts))


def last_user_text(conversation: object) -> str:
    questions = [message for message in checked(conversation) if message["role"] == "user"]
    return text_of(questions[-1].get("content")) if questions else ""


def reasoning_of(message: Message) -> str | None:
    return next(filter(None, map(message.get, REASONING_FIELDS)), None)


def described(tool: Tool) -> Any:
    """A Python function's description in OpenAI's form. Any other tool stays as it is."""
    if not callable(tool):
        return tool
    from transformers.utils import get_json_schema

    try:
        return get_json_schema(tool)
    except Exception as error:
        raise RequestError(f"tools has a function that cannot be described: {error}") from None


def normalised(conversation: object) -> list[NormalisedMessage]:
    """Copies of OpenAI-style messages, with text for content and mappings for arguments.

    The old `function_call` and `function` role become a tool's call and result, and a `refusal`
    becomes content.
    """
    return list(map(_normalised_message, checked(conversation)))


def _normalised_message(given: Message) -> NormalisedMessage:
    message, content = dict(given), given.get("content")
    if message["role"] == "function":
        message["role"] = "tool"
    if message["role"] != "tool" or not _is_structured(content):
        texts = text_of(content), text_of(message.pop("refusal", None))
        message["content"] = _paragraphs(dict.fromkeys(texts))
    calls = message.pop("tool_calls", None) or ()
    if not isinstance(calls, list | tuple):
        raise RequestError("A message's tool_calls must be a list of calls.")
    calls = list(map(_normalised_call, calls))
    if old := message.pop("function_call", None):
        # Some clients give one call in both forms.
        call = _normalised_call({"function": old})
        calls += [] if any(each["function"] == call["function"] for each in calls) else [call]
    if calls:
        message["tool_calls"] = calls
    return cast(NormalisedMessage, message)


def _is_structured(content: object) -> bool:
    """Whether a tool's result has anything but parts of text."""
    if isinstance(content, list):
        return not all(map(_is_text_part, content))
    return isinstance(content, Mapping) and not _is_text_part(content)


def _is_text_part(part: object) -> bool:
    """Whether it is a part of text, and not a record that has a "text" among its fields."""
    if not isinstance(part, Mapping) or not isinstance(part.get("text"), str):
        return False
    return part.get("type") in _TEXT_TYPES or len(part) == 1


def _normalised_call(given: object) -> NormalisedCall:
    """The call as one of a function, whose arguments are a mapping."""
    if isinstance(given, Mapping):
        function = given.get("function") or given
        if isinstance(custom := given.get("custom"), Mapping):
            function = {"name": custom.get("name"), "arguments": {"input": custom.get("input", "")}}
        elif isinstance(function, Mapping) and _is_broken(text := function.get("arguments")):
            # Arguments that were cut off stay in the history, so that the model can try again.
            function = {**function, "arguments": {"invalid_json": text}}
        given = given if function is given else {**given, "function": function}
    call = ToolCall.from_openai(given)
    return {
        "id": call.id,
        "type": "function",
        "function": {"name": call.name, "arguments": call.arguments},
    }


def _is_broken(arguments: object) -> bool:
    """Whether they are a text that is no JSON object."""
    if not isinstance(arguments, str) or not arguments:
        return False
    try:
        return not isinstance(json.loads(arguments), dict)
    except (ValueError, RecursionError):
        return True
