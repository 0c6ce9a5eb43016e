"""Anthropic's tools, as the functions of chat completions."""

import json
from typing import Literal

from tokenrail.server.chat import skip_hosted_tool
from tokenrail.server.content import Data, Part
from tokenrail.server.errors import Refusal

_HOSTED = (
    "web_search",
    "web_fetch",
    "code_execution",
    "tool_search_tool",
    "advisor",
    "mcp_",
    "wait",
)
_TEXT, _NUMBER = {"type": "string"}, {"type": "integer"}
_EDITS = ["view", "create", "str_replace", "insert"]
_OF_FILES: Data = dict.fromkeys(["path", "file_text", "old_str", "new_str", "insert_text"], _TEXT)
_OF_FILES |= {"insert_line": _NUMBER, "view_range": {"type": "array", "items": _NUMBER}}
_OF_MEMORY = _OF_FILES | dict.fromkeys(["old_path", "new_path"], _TEXT)
# The tools that the client runs, and whose parameters Anthropic's own models know by heart. Each
# has a description, its parameters, and those that are required.
_BUILT_INS: dict[str, tuple[str, Data, list[str]]] = {
    "bash": ("Run a command in a shell.", {"command": _TEXT}, ["command"]),
    "text_editor": (
        "View, create or edit a file.",
        {"command": {"enum": _EDITS}, **_OF_FILES},
        ["command", "path"],
    ),
    "memory": (
        "View or change the notes in the folder /memories.",
        {"command": {"enum": [*_EDITS, "delete", "rename"]}, **_OF_MEMORY},
        ["command"],
    ),
}


class Tool(Part):
    type: str | None = None
    name: str | None = None
    description: str | None = None
    input_schema: Data | None = None
    input_examples: list[Data] | None = None
    allowed_callers: list[str] | None = None

    @property
    def is_hosted(self) -> bool:
        is_direct = "direct" in (self.allowed_callers or ["direct"])
        return not is_direct or (self.input_schema is None and str(self.type).startswith(_HOSTED))

    def as_function(self) -> Data:
        description, parameters = self.description, self.input_schema
        if parameters is None:
            description, parameters = self._built_in()
        if self.input_examples:
            examples = json.dumps(self.input_examples, ensure_ascii=False)
            description = f"{description or ''} Examples of its input: {examples}".lstrip()
        function = {"name": self.name} | ({"description": description} if description else {})
        return {"type": "function", "function": function | {"parameters": parameters}}

    def _built_in(self) -> tuple[str, Data]:
        if self.type in (None, "custom"):
            raise Refusal(f"The tool {self.name!r:.80} has no input_schema. Give it one.", "tools")
        if not (known := _BUILT_INS.get(str(self.type).rpartition("_")[0])):
            raise Refusal(
                f"tools has one of the type {self.type!r:.80}, which is not supported. Describe it "
                "with an input_schema.",
                "tools",
            )
        return known[0], {"type": "object", "properties": known[1], "required": known[2]}


class ToolChoice(Part):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None

    def among(self, tools: list[Tool]) -> str | Data:
        if self.type != "tool":
            return "required" if self.type == "any" else self.type
        if not self.name:
            raise Refusal("tool_choice of type tool has no name. Give it one.", "tool_choice")
        if any(tool.name == self.name and tool.is_hosted for tool in tools):
            raise Refusal(
                f"tool_choice asks for {self.name!r:.80}, which this server does not run. Choose a "
                "tool with an input_schema.",
                "tool_choice",
            )
        return {"type": "function", "function": {"name": self.name}}


def functions_of(tools: list[Tool]) -> list[Data]:
    for tool in tools:
        if tool.is_hosted:
            skip_hosted_tool(tool.type or tool.name)
    return [tool.as_function() for tool in tools if not tool.is_hosted]
