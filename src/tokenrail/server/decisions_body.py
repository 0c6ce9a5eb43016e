"""The body of /v1/decisions, and its input and instructions as plain text."""

import json
from typing import Annotated, Any, Literal

import pydantic
from pydantic import Field, StrictBool, StrictStr

from tokenrail.server.errors import Refusal

_MOST_QUESTIONS, _MOST_OPTIONS = 400, 255
_TEXT_KEYS = {"input_text": "text", "output_text": "text", "refusal": "refusal"}

Data = dict[str, Any]


class _Strict(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid")


class _Question(_Strict):
    instructions: str | list[Data]
    name: str | None = None


class Predicate(_Question):
    type: Literal["predicate"]


class Choice(_Strict):
    value: StrictStr | StrictBool
    description: str | None = None


class ChoiceQuestion(_Question):
    type: Literal["choice"]
    choices: list[Choice] = Field(min_length=2, max_length=_MOST_OPTIONS)


class Level(_Strict):
    label: str
    description: str | None = None


class ScoreQuestion(_Question):
    type: Literal["score"]
    levels: list[Level] = Field(min_length=2, max_length=_MOST_OPTIONS)


Asked = Annotated[Predicate | ChoiceQuestion | ScoreQuestion, Field(discriminator="type")]


class DecisionsBody(_Strict):
    model: str | None = None
    input: str | list[Data]
    questions: list[Asked] = Field(min_length=1, max_length=_MOST_QUESTIONS)
    # These do not change the answers.
    prompt_cache_key: str | None = None
    prompt_cache_options: Data | None = None
    safety_identifier: str | None = None


def text_of_input(given: str | list[Data]) -> str:
    """The text to decide about. A conversation becomes a transcript, as none of it is an order."""
    if isinstance(given, str):
        return given
    calls: dict[str, str] = {}
    turns = [_turn(item, f"input.{index}", calls) for index, item in enumerate(given)]
    if len(turns) == 1 and turns[0][0] == "user":
        return turns[0][1]
    return "\n\n".join(f"{speaker}: {text}" for speaker, text in turns)


def _turn(item: Data, place: str, calls: dict[str, str]) -> tuple[str, str]:
    """Who speaks in an item, and what they say. `calls` has the tools' names by call id."""
    kind = item.get("type") or "message"
    if kind == "message":
        if (role := item.get("role")) not in ("user", "assistant", "system", "developer"):
            raise Refusal(
                f"{place}.role is {role!r:.60}. Give user, assistant, system or developer.",
                f"{place}.role",
            )
        return role, text_of_parts(item.get("content"), f"{place}.content")
    if kind in ("function_call", "custom_tool_call"):
        namespace = f"{_string(item, 'namespace', place)}." if item.get("namespace") else ""
        name = calls[_string(item, "call_id", place)] = namespace + _string(item, "name", place)
        arguments = _string(item, "arguments" if kind == "function_call" else "input", place)
        return f"assistant calls {name}", arguments
    if kind in ("function_call_output", "custom_tool_call_output"):
        if (call_id := _string(item, "call_id", place)) not in calls:
            raise Refusal(
                f"{place}.call_id is that of no earlier call. Send the call too.",
                f"{place}.call_id",
            )
        return f"{calls[call_id]} returns", text_of_parts(item.get("output"), f"{place}.output")
    raise Refusal(
        f"{place} is of type {kind!r:.60}. Send messages, calls and their outputs.", place
    )


def text_of_parts(content: Any, place: str) -> str:
    """A string, or a list of text and JSON parts."""
    if isinstance(content, str):
        return content
    if not (isinstance(content, list) and all(isinstance(part, dict) for part in content)):
        raise Refusal(f"{place} must be a string or a list of parts. Correct it.", place)
    return "\n\n".join(_part(part, f"{place}.{index}") for index, part in enumerate(content))


def _part(part: Data, place: str) -> str:
    kind = str(part.get("type"))
    if kind in _TEXT_KEYS:
        return _string(part, _TEXT_KEYS[kind], place)
    if kind != "input_json":
        raise Refusal(f"{place} is of type {kind!r:.60}. Send only text and JSON.", place)
    if not isinstance(part.get("data"), dict | list):
        raise Refusal(f"{place}.data must be an object or a list. Correct it.", f"{place}.data")
    return json.dumps(part["data"], ensure_ascii=False)


def _string(data: Data, key: str, place: str) -> str:
    if not isinstance(value := data.get(key), str):
        raise Refusal(f"{place}.{key} must be a string. Correct it.", f"{place}.{key}")
    return value
