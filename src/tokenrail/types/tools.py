"""A call of a tool."""

import json
from dataclasses import dataclass, field
from typing import Any, Self

from tokenrail.errors import RequestError


@dataclass(frozen=True)
class ToolCall:
    """One call that a model made: a tool's name, its arguments, and an id."""

    name: str
    arguments: dict[str, Any]
    id: str = field(default="", compare=False)

    @classmethod
    def from_openai(cls, call: Any) -> Self:
        """Read an entry of an assistant message's `tool_calls`. Its arguments may be JSON text."""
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
