"""Rewrite a conversation so that the chat template shows all of it."""

import json
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, cast

from tokenrail.chat.family import Family
from tokenrail.chat.messages import REASONING_FIELDS, joined, reasoning_of, result_text, text_of
from tokenrail.chat.results import no_result, paired, tagged
from tokenrail.chat.tool_syntax import ToolSyntax
from tokenrail.pacing import checkpoint
from tokenrail.types.messages import NormalisedMessage
from tokenrail.types.tools import ToolCall

# Hides the markers in a value's strings.
Escape = Callable[[Any], Any]
# What the assistant says where a template lets the user speak only after an answer.
_ACKNOWLEDGEMENT = "OK."


def fitted(
    conversation: object,
    functions: Sequence[Mapping[str, Any]],
    family: Family,
    escape: Escape,
    is_whole: bool = True,
) -> list[NormalisedMessage]:
    """Normalised messages, with what the family's template would drop said in a way that it shows.

    `functions` describe the tools. Tools and calls go through `escape` before they are written
    into a message's content, where markers may count. `is_whole` says that no result is yet to
    come.
    """
    keeps_lone = family.shows_lone_results or not family.shows_results
    messages = paired(
        conversation, is_whole=is_whole, keeps_lone=keeps_lone, id_form=family.id_form
    )
    names = {
        call["id"]: call["function"]["name"]
        for message in messages
        for call in message.get("tool_calls", ())
    }
    for message in messages:
        checkpoint()
        _fit_calls(message, family, escape)
        if reasoning := reasoning_of(message):
            for name in REASONING_FIELDS:
                message[name] = reasoning
        if message["role"] == "developer" and not family.shows_developer:
            message["role"] = "system"
        elif message["role"] == "tool":
            _fit_result(message, names.get(message["tool_call_id"]), family)
    if functions and not family.shows_tools:
        text = _tools_text(escape(functions), family.syntax or ToolSyntax())
        messages = _with_system_text(messages, text)
    messages = _with_shown_roles(messages, family)
    if "assistant" not in family.alternating_roles:
        messages = list(_with_shown_text(messages, family))
    if not family.shows_user_after_results:
        messages = list(_with_answers(messages))
    if not family.shows_parallel_calls:
        messages = list(_with_single_calls(messages))
    for message in messages:
        if family.needs_reasoning and message["role"] == "assistant" and not reasoning_of(message):
            message["reasoning_content"] = message["reasoning"] = message["thinking"] = ""
    return messages


def _fit_result(result: NormalisedMessage, name: str | None, family: Family) -> None:
    """Give a result its call's name, and write its data as JSON if the template needs that."""
    if name and not result.get("name"):
        result["name"] = name
    is_mapping = isinstance(result["content"], Mapping)
    if not (family.shows_mapping_results if is_mapping else family.shows_list_results):
        result["content"] = result_text(result["content"])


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
    """Let the user say what the template would drop, in one turn with the neighbours.

    Other neighbours of one role are joined only if the template wants the roles to alternate.
    """
    turns: list[list[NormalisedMessage]] = []
    is_first, was_moved = True, False
    for message in messages:
        role, content = message["role"], message["content"]
        if role == "tool" and not family.shows_results:
            role, content = "user", tagged(content)
        elif role == "system" and not (
            family.shows_system and (is_first or family.shows_later_system)
        ):
            role = "user"
        is_moved = role != message["role"]
        is_second_system = role == "system" and is_first and not family.shows_later_system
        joins = is_moved or was_moved or is_second_system or role in family.alternating_roles
        if not (joins and turns and turns[-1][0]["role"] == role):
            turns.append([])
        turns[-1].append({"role": role, "content": content} if is_moved else message)
        is_first, was_moved = is_first and role == "system", is_moved
    return [cast(NormalisedMessage, joined(turn)) for turn in turns]


def _with_shown_text(
    messages: list[NormalisedMessage], family: Family
) -> Iterator[NormalisedMessage]:
    """Give the assistant's text a turn before its calls, if the template hides it beside them."""
    for message in messages:
        is_shown = family.shows_text_beside_calls[bool(reasoning_of(message))]
        if "tool_calls" in message and text_of(message["content"]).strip() and not is_shown:
            yield {"role": "assistant", "content": message["content"]}
            message["content"] = ""
        yield message


def _with_answers(messages: list[NormalisedMessage]) -> Iterator[NormalisedMessage]:
    """Let the assistant answer wherever the user would speak right after calls or results."""
    last: NormalisedMessage = {"role": "system", "content": ""}
    for message in messages:
        calls = last.get("tool_calls", ())
        if message["role"] == "user" and (calls or last["role"] == "tool"):
            yield from (no_result(each["id"]) for each in calls)
            yield {"role": "assistant", "content": _ACKNOWLEDGEMENT}
        yield message
        last = last if message["role"] in ("system", "developer") else message


def _with_single_calls(messages: list[NormalisedMessage]) -> Iterator[NormalisedMessage]:
    """Give each call a turn of its own, which its result follows."""
    later: deque[NormalisedMessage] = deque()
    for message in messages:
        if message["role"] == "tool":
            yield message
            if later:
                yield later.popleft()
            continue
        yield from later
        calls = message.get("tool_calls", [])
        yield {**message, "tool_calls": calls[:1]} if calls else message
        later = deque({"role": "assistant", "content": "", "tool_calls": [c]} for c in calls[1:])
    yield from later
