"""Put a conversation so that the chat template shows all of it."""

import hashlib
import json
from typing import Any

from tokenrail.chat.call_ids import ID_FORMS, call_id
from tokenrail.chat.dummy_chats import THOUGHT_FIELDS
from tokenrail.chat.family import Family
from tokenrail.chat.messages import text_of
from tokenrail.chat.tool_syntax import ToolSyntax
from tokenrail.types.tools import ToolCall

Message = dict[str, Any]


def fitted(messages: list[Message], functions: list[Any], family: Family) -> list[Message]:
    """`messages` are normalised, and `functions` describe the tools."""
    messages = _with_own_ids([dict(message) for message in messages], family)
    for message in messages:
        _fit_calls(message, family)
        # Clients and templates have several names for it.
        if thought := next(filter(None, map(message.get, THOUGHT_FIELDS)), None):
            message |= dict.fromkeys(THOUGHT_FIELDS, thought)
        if message["role"] == "developer" and not family.shows_developer:
            message["role"] = "system"
    if functions and not family.shows_tools:
        messages = _with_system_text(messages, _described(functions, family.syntax or ToolSyntax()))
    return _with_shown_roles(messages, family)


def _with_own_ids(messages: list[Message], family: Family) -> list[Message]:
    """Each id gets the form that the template takes, and each result its call's name."""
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
    return messages


def _fit_calls(message: Message, family: Family) -> None:
    functions = [call["function"] for call in message.get("tool_calls", ())]
    if functions and not family.shows_calls:
        calls = [ToolCall(each["name"], each["arguments"]) for each in functions]
        written = (family.syntax or ToolSyntax()).render(calls)
        message["content"] = "\n".join(filter(None, [message["content"], written]))
        del message["tool_calls"]
    elif family.arguments_as_text:
        for function in functions:
            function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)


def _described(functions: list[Any], syntax: ToolSyntax) -> str:
    listed = "\n".join(json.dumps(function, ensure_ascii=False) for function in functions)
    example = syntax.render([ToolCall("tool_name", {"parameter": "value"})]).strip()
    return f"You can call these tools:\n{listed}\n\nTo call one, write:\n{example}"


def _with_system_text(messages: list[Message], text: str) -> list[Message]:
    if messages[0]["role"] != "system":
        return [{"role": "system", "content": text}, *messages]
    return [{**messages[0], "content": f"{messages[0]['content']}\n\n{text}"}, *messages[1:]]


def _with_shown_roles(messages: list[Message], family: Family) -> list[Message]:
    """What the template would drop is said by the user, in one turn with its neighbours."""
    shown: list[Message] = []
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
