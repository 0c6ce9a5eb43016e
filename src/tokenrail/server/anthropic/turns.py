"""Anthropic's turns and their content blocks, as the messages of chat completions."""

import itertools
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import Field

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
)

_BY_TYPE = Field(discriminator="type")


class _Citations(Part):
    enabled: Literal[False] | None = None


class _TextSource(Part):
    type: Literal["text"]
    data: str

    def shown(self) -> list[Shown]:
        return [self.data]


class _ContentSource(Part):
    type: Literal["content"]
    content: Annotated[list[Annotated[TextPart | ImagePart, _BY_TYPE]], MAY_BE_TEXT]

    def shown(self) -> list[Shown]:
        return [each for part in self.content for each in part.shown()]


class Document(Part):
    type: Literal["document"]
    source: Annotated[_TextSource | _ContentSource, _BY_TYPE]
    title: str | None = None
    context: str | None = None
    citations: _Citations | None = None

    def shown(self) -> list[Shown]:
        return [*filter(None, [self.title, self.context]), *self.source.shown()]


class SearchResult(Part):
    type: Literal["search_result"]
    source: str
    title: str
    content: list[TextPart]
    citations: _Citations | None = None

    def shown(self) -> list[Shown]:
        return [f"{self.title} ({self.source})", *(part.text for part in self.content)]


class ToolReference(Part):
    type: Literal["tool_reference"]
    tool_name: str

    def shown(self) -> list[Shown]:
        return [f"The tool {self.tool_name} can now be called."]


class Compaction(Part):
    """A summary, which takes the place of all that came before it."""

    type: Literal["compaction"]
    content: str | None = None


_Visible = TextPart | ImagePart | Document | SearchResult


class ToolResult(Part):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[
        list[Annotated[_Visible | ToolReference, _BY_TYPE, TEXT_BY_DEFAULT]], MAY_BE_TEXT
    ] = Field(default_factory=list)
    is_error: bool | None = None

    def as_message(self) -> Data:
        content = content_of(self.content)
        if self.is_error:
            mark = {"type": "text", "text": "Error: "}
            content = f"Error: {content}" if isinstance(content, str) else [mark, *content]
        return {"role": "tool", "tool_call_id": self.tool_use_id, "content": content}


class ToolUse(Part):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Data | str


class Thinking(Part):
    # Redacted thinking is Anthropic's own, and nobody else can read it.
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""
    signature: str | None = None


_Block = Annotated[
    _Visible | ToolResult | ToolUse | Thinking | Compaction, _BY_TYPE, TEXT_BY_DEFAULT
]


class Turn(Part):
    role: str
    content: Annotated[list[_Block], MAY_BE_TEXT]


def messages_of(turns: list[Turn]) -> Iterator[Data]:
    """Translate the turns. Those of one role in a row are one, as Anthropic's API has it."""
    blocks = [(turn.role, block) for turn in turns for block in turn.content]
    for index, (_, block) in reversed(list(enumerate(blocks))):
        if isinstance(block, Compaction) and block.content:
            blocks = [("user", TextPart(text=block.content)), *blocks[index + 1 :]]
            break
    for role, run in itertools.groupby(blocks, lambda pair: pair[0]):
        yield from _messages_of_turn(role, [block for _, block in run])


def _messages_of_turn(role: str, blocks: list[Any]) -> Iterator[Data]:
    yield from (block.as_message() for block in blocks if isinstance(block, ToolResult))
    parts = [block for block in blocks if isinstance(block, _Visible)]
    calls = [
        {"id": block.id, "function": {"name": block.name, "arguments": block.input}}
        for block in blocks
        if isinstance(block, ToolUse)
    ]
    thinking = (each for each in blocks if isinstance(each, Thinking))
    thoughts = list(filter(None, (each.thinking or unpacked(each.signature) for each in thinking)))
    if parts or calls or thoughts:
        message = {"role": role, "content": content_of(parts), "tool_calls": calls}
        yield message | ({"reasoning": "\n".join(thoughts)} if thoughts else {})
