"""Rewrite a conversation so that the chat template shows all of it."""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tokenrail.chat.call_ids import ID_FORMS, call_id
from tokenrail.chat.family import Family
from tokenrail.chat.messages import REASONING_FIELDS, reasoning_of, text_of
from tokenrail.chat.tool_syntax import ToolSyntax
from tokenrail.types.messages import NormalisedMessage
from tokenrail.types.tools import ToolCall

# Hides the markers in a value's strings.
Escape = Callable[[Any], Any]


def fitted(
    messages: list[NormalisedMessage],
    functions: Sequence[Mapping[str, Any]],
    family: Family,
    escape: Escape,
) -> list[NormalisedMessage]:
    """The messages, with what the family's template would drop said in a way that it shows.

    `messages` are changed on the way. `functions` describe the tools. Tools and calls go through
    `escape` before they are written into a message's content, where markers may count.
    """
    _fit_ids(messages, family)
    for message in messages:
        _fit_calls(message, family, escape)
        if reasoning := reasoning_of(message):
            for name in REASONING_FIELDS:
                message[name] = reasoning
        if message["role"] == "developer" and not family.shows_developer:
            message["role"] = "system"
    if functions and not family.shows_tools:
        text = _tools_text(escape(functions), family.syntax or ToolSyntax())
        messages = _with_system_text(messages, text)
    return _with_shown_roles(messages, family)


def _fit_ids(messages: list[NormalisedMessage], family: Family) -> None:
    """Give each id the form that the template takes, and each result its call's name."""
    known: dict[str, tuple[str, str]] = {}
    for message in messages:
        for call in message.get("tool_calls", ()):
            name, given = call["function"]["name"], str(call["id"])
            is_kept = family.id_form == ID_FORMS[0] or (len(given) == 9 and given.isalnum())
            digits = hashlib.sha256(given.encode()).hexdigest()[:24]
            call["id"] = given if is_kept else call_id(family.id_form, name, len(known), digits)
            known[given] = call["id"], name
        if message["role"] == "tool" and (found := known.get(str(message.get("tool_call_id")))):
            message["tool_call_id"] = found[0]
            message.setdefault("name", found[1])


def _fit_calls(message: NormalisedMessage, family: Family, escape: Escape) -> None:
    """Write the calls into the content, or their arguments as JSON, if the template needs that."""
    calls = message.get("tool_calls", [])
    if calls and not family.shows_calls:
        escaped = [ToolCall.from_openai(call["function"]) for call in escape(calls)]
        written = (family.syntax or ToolSyntax()).render(escaped)
        message["content"] = "\n".join(filter(None, [text_of(message["content"]), written]))
        del message["tool_calls"]
    elif family.arguments_as_text:
        for function in (call["function"] for call in calls):
            function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)


def _tools_text(functions: Sequence[Mapping[str, Any]], syntax: ToolSyntax) -> str:
    listed = "\n".join(json.dumps(function, ensure_ascii=False) for function in functions)
    example = syntax.render([ToolCall("tool_name", {"parameter": "value"})]).strip()
    return f"You can call these tools:\n{listed}\n\nTo call one, write:\n{example}"


def _with_system_text(messages: list[NormalisedMessage], text: str) -> list[NormalisedMessage]:
    if messages[0]["role"] != "system":
        return [{"role": "system", "content": text}, *messages]
    messages[0]["content"] = f"{messages[0]['content']}\n\n{text}"
    return messages


def _with_shown_roles(messages: list[NormalisedMessage], family: Family) -> list[NormalisedMessage]:
    """Let the user say what the template would drop, in one turn with the neighbours."""
    shown: list[NormalisedMessage] = []
    was_moved = False
    for message in messages:
        role, content = message["role"], message["content"]
        is_first = all(each["role"] == "system" for each in shown)
        if role == "tool" and not family.shows_results:
            text = content if isinstance(content, str) else json.dumps(content, ensure_ascii=False)
            role, content = "user", f"<tool_response>\n{text}\n</tool_response>"
        elif role == "system" and not (
            family.shows_system and (is_first or family.shows_later_system)
        ):
            role = "user"
        is_moved = role != message["role"]
        is_second_system = role == "system" and is_first and not family.shows_later_system
        if shown and shown[-1]["role"] == role and (is_moved or was_moved or is_second_system):
            shown[-1]["content"] = f"{text_of(shown[-1]['content'])}\n\n{text_of(content)}"
        else:
            shown.append({"role": role, "content": content} if is_moved else message)
        was_moved = is_moved
    return shown
