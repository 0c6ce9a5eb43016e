"""The tools of Responses, as the function and custom tools of chat completions."""

from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import Annotated, Any, Literal, NamedTuple

import pydantic
from pydantic import Field

from tokenrail.server.chat import skip_hosted_tool
from tokenrail.server.content import Data, Part
from tokenrail.server.errors import Refusal

_TEXT = {"type": "string"}
_TEXTS = {"type": "array", "items": _TEXT, "minItems": 1}


def _object(optional: Data | None = None, **required: Data) -> Data:
    closed = {"required": list(required), "additionalProperties": False}
    return {"type": "object", "properties": required | (optional or {}), **closed}


class BuiltIn(NamedTuple):
    """A tool that the client runs, and whose parameters OpenAI's own models know by heart."""

    description: str
    parameters: Data
    # The key under which a call has the arguments, and what else they must have there.
    key: str
    fixed: Mapping[str, Any] = MappingProxyType({})


BUILT_INS = {
    "shell": BuiltIn(
        "Run shell commands, one after the other.",
        _object({"timeout_ms": {"type": "integer"}}, commands=_TEXTS),
        "action",
    ),
    "local_shell": BuiltIn(
        "Run a program. `command` is its name and then its arguments.",
        _object({"working_directory": _TEXT}, command=_TEXTS),
        "action",
        {"type": "exec", "env": {}},
    ),
    "apply_patch": BuiltIn(
        "Create, update or delete a file. In `diff`, @@ begins a hunk, and each line begins with "
        "+ if it is added, - if it is removed, or else a space.",
        _object(
            {"diff": _TEXT},
            type={"enum": ["create_file", "update_file", "delete_file"]},
            path=_TEXT,
        ),
        "operation",
        {"diff": ""},
    ),
    "tool_search": BuiltIn("Search for more tools.", _object(query=_TEXT), "arguments"),
}


class _Named(Part):
    name: str
    description: str | None = None
    allowed_callers: list[str] | None = None


class FunctionTool(_Named):
    type: Literal["function"]
    parameters: Data | None = None
    strict: bool | None = None


class CustomTool(_Named):
    type: Literal["custom"]
    format: Data | None = None


class Namespace(_Named):
    type: Literal["namespace"]
    tools: list[Annotated[FunctionTool | CustomTool, Field(discriminator="type")]]


class BuiltInTool(Part):
    type: Literal["shell", "local_shell", "apply_patch", "tool_search"]
    description: str | None = None
    parameters: Data | None = None
    environment: Data | None = None
    execution: str | None = None

    @property
    def is_hosted(self) -> bool:
        if self.type == "tool_search":
            return self.execution != "client"
        return (self.environment or {}).get("type", "local") != "local"


class HostedTool(Part):
    type: Literal[
        "web_search",
        "web_search_2025_08_26",
        "web_search_preview",
        "web_search_preview_2025_03_11",
        "file_search",
        "code_interpreter",
        "mcp",
        "image_generation",
        "programmatic_tool_calling",
        "clock",
    ]


Tool = Annotated[
    FunctionTool | CustomTool | Namespace | BuiltInTool | HostedTool, Field(discriminator="type")
]


class ToolChoice(Part):
    type: str
    name: str | None = None
    namespace: str | None = None
    mode: Literal["auto", "required"] = "auto"
    tools: "list[ToolChoice]" = Field(default_factory=list)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _of_mode(cls, given: Any) -> Any:
        if not isinstance(given, str):
            return given
        is_mode = given in ("none", "auto", "required")
        return {"type": given} if is_mode else {"type": "function", "name": given}


def full_name(name: str, namespace: str | None) -> str:
    """What the model calls a tool."""
    return f"{namespace}.{name}" if namespace else name


class Toolbox:
    """A request's tools as the model is shown them, and how the client knows each.

    Tools that a client would load later are all shown at once.
    """

    def __init__(self, given: Iterable[Tool], added: Iterable[Tool]) -> None:
        """`added` came with the input. Each counts only if no other has its name."""
        self.tools: list[Data] = []
        # For each name, the fields that name the tool in a call. A built-in one has none.
        self.names: dict[str, Data] = {}
        for tool in given:
            self._add(tool, None, may_repeat=False)
        for tool in added:
            self._add(tool, None, may_repeat=True)

    def _add(self, tool: Tool, namespace: Namespace | None, may_repeat: bool) -> None:
        if isinstance(tool, Namespace):
            for each in tool.tools:
                self._add(each, tool, may_repeat)
        elif isinstance(tool, HostedTool) or (isinstance(tool, BuiltInTool) and tool.is_hosted):
            skip_hosted_tool(tool.type)
        elif isinstance(tool, BuiltInTool):
            description, parameters, *_ = BUILT_INS[tool.type]
            fields: Data = {"description": tool.description or description}
            self._show(
                "function",
                tool.type,
                fields | {"parameters": tool.parameters or parameters},
                {},
                may_repeat,
            )
        elif "direct" not in (tool.allowed_callers or ["direct"]):
            skip_hosted_tool("programmatic_tool_calling")
        else:
            fields = tool.model_dump(exclude={"type", "name", "allowed_callers"}, exclude_none=True)
            if fields.get("format", {}).get("type") == "grammar":
                fields["format"] = {"type": "grammar", "grammar": fields["format"]}
            known = {"name": tool.name}
            if namespace:
                known["namespace"] = namespace.name
                fields["description"] = " ".join(
                    filter(None, [namespace.description, tool.description])
                )
            self._show(
                tool.type, full_name(tool.name, known.get("namespace")), fields, known, may_repeat
            )

    def _show(self, kind: str, name: str, fields: Data, known: Data, may_repeat: bool) -> None:
        if not (may_repeat and name in self.names):
            self.tools.append({"type": kind, kind: {"name": name, **fields}})
            self.names[name] = known

    def chosen(self, choice: ToolChoice | None) -> str | Data | None:
        """A `tool_choice` as chat completions have it."""
        if choice is None or choice.type in ("none", "auto", "required"):
            return choice.type if choice else None
        if choice.type != "allowed_tools":
            if not (named := self._named(choice)):
                raise Refusal(
                    f"tool_choice asks for {choice.type!r:.80}, which this server does not run. "
                    "Choose a function or a custom tool.",
                    "tool_choice",
                )
            return named
        allowed = list(filter(None, map(self._named, choice.tools)))
        return {"allowed_tools": {"mode": choice.mode, "tools": allowed}}

    def _named(self, choice: ToolChoice) -> Data | None:
        if choice.type in ("function", "custom"):
            name = full_name(choice.name or "", choice.namespace)
        elif self.names.get(name := choice.type) != {}:
            return None
        return {"type": "function", "function": {"name": name}}
