"""Tool calls, and the syntax in which a model family writes them."""

import itertools
import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from tokenrail.errors import RequestError

_MOST_READINGS = 256


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]
    id: str = field(default="", compare=False)

    @classmethod
    def from_openai(cls, call: Any) -> Self:
        """An entry of an assistant message's `tool_calls`. Its arguments may be a JSON string."""
        try:
            function = call.get("function") or call
            arguments = function.get("arguments") or {}
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
            return cls(function["name"], {**arguments}, call.get("id") or "")
        except (AttributeError, KeyError, TypeError, ValueError):
            raise RequestError(
                f"The tool call {call!r:.200} is malformed. Give it a name, and a JSON object as "
                "its arguments."
            ) from None

    def to_openai(self) -> dict[str, Any]:
        """The call as it stands in an assistant message."""
        function = {"name": self.name, "arguments": json.dumps(self.arguments, ensure_ascii=False)}
        return {"id": self.id, "type": "function", "function": function}


@dataclass(frozen=True)
class TaggedArguments:
    """Arguments written one by one: strings as they are, and other values as JSON."""

    before_key: str
    before_string: str
    before_json: str
    after_value: str
    separator: str = ""


@dataclass(frozen=True)
class ToolSyntax:
    """The fixed texts around tool calls. Without `arguments`, they are one JSON object.

    `trigger` is the start of the first call's text, which ordinary content never holds. `lead`
    stands between content and the calls.
    """

    trigger: str = "<tool_call>"
    before_name: str = '<tool_call>\n{"name": "'
    after_name: str = '", "arguments": '
    after_call: str = "}\n</tool_call>"
    separator: str = "\n"
    lead: str = ""
    before_calls: str = ""
    after_calls: str = ""
    arguments: TaggedArguments | None = None

    def render(self, calls: Iterable[ToolCall]) -> str:
        written = [
            self.before_name
            + call.name
            + self.after_name
            + self._render_arguments(call)
            + self.after_call
            for call in calls
        ]
        return self.lead + self.before_calls + self.separator.join(written) + self.after_calls

    def _render_arguments(self, call: ToolCall) -> str:
        tags = self.arguments
        if tags is None:
            return json.dumps(call.arguments, ensure_ascii=False)
        written = []
        for key, value in call.arguments.items():
            is_string = isinstance(value, str)
            text = value if is_string else json.dumps(value, ensure_ascii=False)
            opening = tags.before_string if is_string else tags.before_json
            written.append(tags.before_key + key + opening + text + tags.after_value)
        return tags.separator.join(written)

    def parse(
        self, text: str, tools: Mapping[str, Callable[[dict[str, Any]], bool]]
    ) -> tuple[str, list[ToolCall]]:
        """The content and the whole calls of a reply.

        `tools` maps each name to a test of its arguments, which also tells the string "42" from
        the number where the syntax writes both alike.
        """
        content, trigger, rest = text.partition(self.trigger)
        rest = (trigger + rest).removeprefix(self.before_calls)
        calls = []
        while rest.startswith(self.before_name):
            rest = rest.removeprefix(self.before_name)
            name = max(
                (n for n in tools if rest.startswith(n + self.after_name)), key=len, default=None
            )
            if name is None:
                break
            try:
                arguments, rest = self._read_arguments(
                    rest.removeprefix(name + self.after_name), tools[name]
                )
            except ValueError:
                break
            if not rest.startswith(self.after_call):
                break
            calls.append(ToolCall(name, arguments))
            rest = rest.removeprefix(self.after_call).removeprefix(self.separator)
        return content.removesuffix(self.lead) if trigger else content, calls

    def _read_arguments(
        self, text: str, is_valid: Callable[[dict[str, Any]], bool]
    ) -> tuple[Any, str]:
        tags = self.arguments
        if tags is None:
            arguments, end = json.JSONDecoder().raw_decode(text)
            return arguments, text[end:]
        readings: dict[str, list[Any]] = {}
        while text.startswith(tags.before_key):
            openings = [o for o in (tags.before_string, tags.before_json) if o in text]
            key, opening, text = text.removeprefix(tags.before_key).partition(
                min(openings, key=text.find)
            )
            end = text.index(tags.after_value)
            readings[key] = [text[:end]] * (opening == tags.before_string)
            if opening == tags.before_json and (parsed := _leading_json(text, tags.after_value)):
                value, json_end = parsed
                if not (readings[key] and isinstance(value, str)):
                    readings[key] = [value, *(readings[key] if json_end == end else [])]
                    end = json_end
            if not readings[key]:
                raise ValueError(key)
            text = text[end + len(tags.after_value) :]
            if text.startswith(tags.separator + tags.before_key):
                text = text.removeprefix(tags.separator)
        combinations = itertools.islice(itertools.product(*readings.values()), _MOST_READINGS)
        candidates = [dict(zip(readings, values, strict=True)) for values in combinations]
        candidates.append({key: values[-1] for key, values in readings.items()})
        return next(filter(is_valid, candidates), candidates[0]), text


def _leading_json(text: str, closer: str) -> tuple[Any, int] | None:
    def refuse(constant: str) -> None:
        raise ValueError(constant)

    try:
        value, end = json.JSONDecoder(parse_constant=refuse).raw_decode(text)
    except (ValueError, RecursionError):
        return None
    return (value, end) if text.startswith(closer, end) else None
