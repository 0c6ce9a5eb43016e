"""OpenAI's `tools` and `tool_choice`, as what a reply must be."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

from tokenrail.chat.family import Family
from tokenrail.chat.tool_syntax import ToolSyntax
from tokenrail.errors import RequestError, unknown_name
from tokenrail.reply import Reply
from tokenrail.types.constraints import Constraint, Grammar, JsonSchema, Regex

_NAME = re.compile(r"[^\s\"<>\\\x00-\x1f]+")
_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}
_DESCRIPTIVE = {"type", "properties", "required", "title", "description", "$schema"}


def _custom_of(tool: Any) -> Mapping[str, Any] | None:
    is_custom = isinstance(tool, Mapping) and tool.get("type") == "custom"
    return tool["custom"] if is_custom and isinstance(tool.get("custom"), Mapping) else None


def _grammar_of(custom: Mapping[str, Any]) -> Constraint | None:
    given = custom.get("format") or {"type": "text"}
    try:
        if given["type"] == "text":
            return None
        return {"lark": Grammar, "regex": Regex}[given["grammar"]["syntax"]](
            given["grammar"]["definition"]
        )
    except (KeyError, TypeError):
        raise RequestError(
            'A custom tool\'s format must be {"type": "text"}, or {"type": "grammar", "grammar": '
            '{"syntax": "lark" or "regex", "definition": ...}}.'
        ) from None


def as_function(tool: Any) -> Any:
    """A tool as a function, which is all that models know. A custom one takes a single string."""
    if (custom := _custom_of(tool)) is None:
        return tool
    rules = _grammar_of(custom) and custom["format"]["grammar"]["definition"]
    text = {
        "type": "string",
        "description": f"It obeys this grammar: {rules}" if rules else "Text.",
    }
    parameters = {"type": "object", "properties": {"input": text}, "required": ["input"]}
    function = {name: custom[name] for name in ("name", "description") if name in custom}
    return {"type": "function", "function": function | {"parameters": parameters}}


def _function_of(tool: Any) -> Mapping[str, Any]:
    if callable(tool):
        from transformers.utils import get_json_schema

        try:
            tool = get_json_schema(tool)
        except Exception as error:
            raise RequestError(f"tools has a function that cannot be described: {error}") from None
    tool = as_function(tool)
    function = tool.get("function", tool) if isinstance(tool, Mapping) else None
    name = function.get("name") if isinstance(function, Mapping) else None
    if (
        not isinstance(name, str)
        or not _NAME.fullmatch(name)
        or tool.get("type", "function") != "function"
    ):
        raise RequestError(
            'Each of tools must be {"type": "function", "function": {"name": ..., "parameters": '
            "...}}, "
            "with no space, quote or angle bracket in its name."
        )
    assert function is not None
    return function


def functions_of(tools: Any) -> list[Mapping[str, Any]]:
    if not isinstance(tools, list | tuple | None):
        raise RequestError("tools must be a list of tools.")
    return list(map(_function_of, tools or ()))


def _schema_of(function: Mapping[str, Any], syntax: ToolSyntax) -> JsonSchema:
    parameters = function.get("parameters") or _NO_PARAMETERS
    if not isinstance(parameters, Mapping):
        raise RequestError(
            f"The parameters of tool {function['name']!r} must be a JSON Schema object."
        )
    # A function with no parameters is described by an empty list of them.
    if parameters.get("properties") == {} and parameters.keys() <= _DESCRIPTIVE:
        parameters = {**parameters, "additionalProperties": False}
    order = "any" if syntax.is_sorted else "schema"
    return JsonSchema(
        {"type": "object", **parameters}, whitespace=syntax.whitespace, key_order=order
    )


def with_tools(reply: Reply, tools: Any, choice: Any, is_parallel: bool, family: Family) -> Reply:
    functions, syntax = functions_of(tools), family.syntax or ToolSyntax()
    schemas = {function["name"]: _schema_of(function, syntax) for function in functions}
    if len(schemas) < len(functions):
        raise RequestError("Two of tools have the same name. Rename one.")
    mode, names, is_named = choice or "auto", list(schemas), False
    if isinstance(choice, Mapping) and isinstance(allowed := choice.get("allowed_tools"), Mapping):
        mode, listed = allowed.get("mode"), allowed.get("tools")
        names = [
            _function_of(tool)["name"]
            for tool in (listed if isinstance(listed, list) else [listed])
        ]
    elif mode not in ("none", "auto", "required"):
        mode, is_named = "required", True
        names = [choice if isinstance(choice, str) else _function_of(choice)["name"]]
    for name in names:
        if name not in schemas:
            raise RequestError(
                unknown_name("tool_choice", name, ["none", "auto", "required", *schemas])
            )
    if mode == "required" and not names:
        raise RequestError("A tool_choice that requires a call needs tools. Give some.")
    if mode == "none" or not names:
        return reply
    customs = filter(None, map(_custom_of, tools))
    if family.syntax is None:
        raise RequestError(
            "This model's syntax for tool calls cannot be read from its chat template, and it is "
            "never forced into another. Give a chat_template that writes tool calls, or a "
            "custom_tokenizer that declares a tool_syntax."
        )
    return dataclasses.replace(
        reply,
        # Agents send their final answer's format with every turn, and a required call wins.
        constraint=None if mode == "required" else reply.constraint,
        id_form=family.id_form,
        tools=tuple((name, schemas[name]) for name in dict.fromkeys(names)),
        custom_tools=tuple((each["name"], _grammar_of(each)) for each in customs),
        syntax=syntax,
        least_calls=int(mode == "required"),
        most_calls=None if is_parallel and not is_named else 1,
    )
