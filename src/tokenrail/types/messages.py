"""The types of messages and tools.

What users give is typed loosely, so that a plain list of dicts and the `openai` package's own
types both pass a type checker. It is checked when it is used, and then has the precise types.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NotRequired, Protocol, TypeAlias, TypedDict


class Function(Protocol):
    """Any `def`. A type checker finds no callable type for a list of functions that differ."""

    @property
    def __code__(self) -> object: ...


# In OpenAI's form: a "role", a "content", and perhaps "tool_calls" and others.
Message: TypeAlias = Mapping[str, Any]
# In OpenAI's form, or a Python function with type hints and a docstring.
Tool: TypeAlias = Mapping[str, Any] | Callable[..., object] | Function
# A mode, one tool or its name, or OpenAI's "allowed_tools".
ToolChoice: TypeAlias = Literal["none", "auto", "required"] | str | Tool

# A tool's result that is not text, which some templates render in their own way.
StructuredResult: TypeAlias = Sequence[object] | Mapping[str, object]


class CalledFunction(TypedDict):
    name: str
    # JSON text only for a template that takes it so.
    arguments: dict[str, Any] | str


class NormalisedCall(TypedDict):
    id: str
    type: Literal["function"]
    function: CalledFunction


class NormalisedMessage(TypedDict):
    """A message as templates expect it. It keeps any other keys that it came with."""

    role: str
    content: str | StructuredResult
    tool_calls: NotRequired[list[NormalisedCall]]
    tool_call_id: NotRequired[str]
    name: NotRequired[str]
    # Clients and templates have three names for it.
    reasoning_content: NotRequired[str]
    reasoning: NotRequired[str]
    thinking: NotRequired[str]
    # DeepSeek's format has these in a message.
    tools: NotRequired[Sequence[Mapping[str, Any]]]
    response_format: NotRequired[Mapping[str, Any]]
