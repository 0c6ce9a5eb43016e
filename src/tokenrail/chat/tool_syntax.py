"""The syntax in which a model family writes tool calls."""

import itertools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from tokenrail.chat.call_reader import read_calls
from tokenrail.chat.notations import JSON, Notation
from tokenrail.chat.tags import Container, TaggedArguments, Tags
from tokenrail.types.tools import ToolCall

_MOST_READINGS = 256


@dataclass(frozen=True)
class ToolSyntax:
    """The fixed texts around tool calls. Without `arguments`, they are one JSON object.

    `trigger` is the start of the first call's text, which ordinary content never holds. `lead`
    stands between content and the calls. In the other texts, {name} is the tool's name again, {id}
    any id, and {index} any number.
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
    # Whether calls can only begin a reply, so that content may hold the trigger further on.
    is_at_start: bool = False
    is_parallel: bool = True
    # What stands between the name and `after_call` if there are no arguments, where that differs.
    without_arguments: str | None = None
    whitespace: str = "spaced"
    # Whether the model writes the keys of JSON in an order of its own.
    is_sorted: bool = False
    notation: Notation = JSON

    @property
    def tags(self) -> Tags | None:
        """`arguments`, with all else that it takes to write and read them."""
        if self.arguments is None:
            return None
        return Tags(**vars(self.arguments), notation=self.notation, end=self.after_call)

    def string_stops(self, closer: str) -> list[str]:
        """What a bare string cannot hold."""
        return self.tags.string_stops(closer) if self.tags else [closer]

    def render(self, calls: Iterable[ToolCall]) -> str:
        """The calls, as the model would write them."""
        written = []
        for index, call in enumerate(calls):
            before, after = (self.before_name + "{name}" + self.after_name), self.after_call
            values = {"{id}": call.id or index, "{index}": index, "{name}": call.name}
            for word, text in values.items():
                before, after = before.replace(word, str(text)), after.replace(word, str(text))
            written.append(before + (self.tags or self.notation).write(call.arguments) + after)
        return self.lead + self.before_calls + self.separator.join(written) + self.after_calls

    def calls_start(self, text: str) -> int:
        """Where in a reply the trigger is, or -1."""
        return text.find(self.trigger, 0, len(self.trigger) if self.is_at_start else None)

    def parse(
        self, text: str, tools: Mapping[str, Callable[[dict[str, Any]], bool]]
    ) -> tuple[str, list[ToolCall]]:
        """The content and the whole calls of a reply.

        `tools` maps each name to a test of its arguments, which also tells the string "42" from
        the number where the syntax writes both alike.
        """
        if (start := self.calls_start(text)) < 0:
            return text, []
        calls = [
            ToolCall(call.name, _first_valid(call.arguments, tools[call.name]))
            for call in read_calls(self, text[start:], tools)
        ]
        return text[:start].removesuffix(self.lead), calls


def _first_valid(arguments: Any, is_valid: Callable[[dict[str, Any]], bool]) -> Any:
    """Choose among the ways to read some arguments, where only a test of them all is known."""
    if not isinstance(arguments, Container):
        return arguments
    readings = dict(arguments.members)
    combinations = itertools.islice(itertools.product(*readings.values()), _MOST_READINGS)
    candidates = [dict(zip(readings, values, strict=True)) for values in combinations]
    candidates.append({key: values[-1] for key, values in readings.items()})
    return next(filter(is_valid, candidates), candidates[0])
