"""The items of a response's input, as the messages of chat completions."""

import itertools
import json
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, Field

from tokenrail.server.content import (
    MAY_BE_TEXT,
    TEXT_BY_DEFAULT,
    Data,
    ImagePart,
    Part,
    Shown,
    TextPart,
    content_of,
    unpacked,
    with_type,
)
from tokenrail.server.responses.tools import BUILT_INS, Tool, full_name


class RefusalPart(Part):
    type: Literal["refusal"]
    refusal: str

    def shown(self) -> list[Shown]:
        return [self.refusal]


_AnyPart = Annotated[
    TextPart | ImagePart | RefusalPart, Field(discriminator="type"), TEXT_BY_DEFAULT
]
Content = Annotated[list[_AnyPart], MAY_BE_TEXT]


class Message(Part):
    type: Literal["message"]
    role: str
    content: Content


class Reasoning(Part):
    type: Literal["reasoning"]
    id: str | None = None
    content: Annotated[list[TextPart], MAY_BE_TEXT] = Field(default_factory=list)
    summary: Annotated[list[TextPart], MAY_BE_TEXT] = Field(default_factory=list)
    encrypted_content: str | None = None

    @property
    def text(self) -> str:
        whole = content_of(self.content) or unpacked(self.encrypted_content)
        return str(whole or content_of(self.summary))


class _Call(Part):
    call_id: str
    name: str
    namespace: str | None = None


class FunctionCall(_Call):
    type: Literal["function_call"]
    arguments: str | Data

    def function(self) -> Data:
        return {"name": full_name(self.name, self.namespace), "arguments": self.arguments}


class CustomCall(_Call):
    type: Literal["custom_tool_call"]
    input: str

    def function(self) -> Data:
        return {"name": full_name(self.name, self.namespace), "arguments": {"input": self.input}}


class BuiltInCall(Part):
    type: Literal["shell_call", "local_shell_call", "apply_patch_call", "tool_search_call"]
    call_id: str | None = None
    action: Data | None = None
    operation: Data | None = None
    arguments: Data | None = None

    def function(self) -> Data:
        tool = BUILT_INS[name := self.type.removesuffix("_call")]
        given = (getattr(self, tool.key) or {}).items()
        own = {key: value for key, value in given if value not in (None, tool.fixed.get(key))}
        return {"name": name, "arguments": own}


class Result(Part):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: Content

    def content(self) -> Any:
        return content_of(self.output)


class BuiltInResult(Part):
    type: Literal["shell_call_output", "local_shell_call_output", "apply_patch_call_output"]
    call_id: str | None = Field(None, validation_alias=AliasChoices("call_id", "id"))
    output: str | list[Data] | None = None
    status: str | None = None

    def content(self) -> str:
        is_text = isinstance(self.output, str | None)
        text = self.output if is_text else json.dumps(self.output, ensure_ascii=False)
        return f"Error: {text or ''}" if self.status == "failed" else str(text or "Done.")


class FoundTools(Part):
    type: Literal["tool_search_output"]
    call_id: str | None = None
    tools: list[Tool]

    def content(self) -> str:
        names = (getattr(tool, "name", tool.type) for tool in self.tools)
        return f"These tools can now be called: {', '.join(names) or 'none'}."


class AddedTools(Part):
    type: Literal["additional_tools"]
    tools: list[Tool]


class Reference(Part):
    type: Literal["item_reference"]
    id: str


_OfModel = Reasoning | FunctionCall | CustomCall | BuiltInCall
Item = Annotated[
    Message | _OfModel | Result | BuiltInResult | FoundTools | AddedTools | Reference,
    Field(discriminator="type"),
    with_type(lambda item: "item_reference" if item.keys() <= {"id", "type"} else "message"),
]


def _is_of_model(item: Item) -> bool:
    return item.role == "assistant" if isinstance(item, Message) else isinstance(item, _OfModel)


def messages_of(items: Iterable[Item]) -> Iterator[Data]:
    """Translate items with no references among them. One turn of the model's is one message."""
    shown = (item for item in items if not isinstance(item, AddedTools | Reference))
    for is_of_model, run in itertools.groupby(shown, _is_of_model):
        if is_of_model:
            yield _turn_of(list(run))
            continue
        for item in run:
            if isinstance(item, Message):
                yield {"role": item.role, "content": content_of(item.content)}
            elif isinstance(item, Result | BuiltInResult | FoundTools):
                yield {"role": "tool", "tool_call_id": item.call_id, "content": item.content()}


def _turn_of(items: list[Any]) -> Data:
    parts = [part for item in items if isinstance(item, Message) for part in item.content]
    calls = [
        {"id": item.call_id, "function": item.function()}
        for item in items
        if not isinstance(item, Message | Reasoning)
    ]
    message = {"role": "assistant", "content": content_of(parts), "tool_calls": calls}
    thoughts = list(filter(None, (item.text for item in items if isinstance(item, Reasoning))))
    return message | ({"reasoning": "\n\n".join(thoughts)} if thoughts else {})
