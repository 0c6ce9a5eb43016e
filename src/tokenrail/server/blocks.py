"""A reply as a list of blocks that grow one after the other, as Responses and Messages send it."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from tokenrail.engine.request import Request
from tokenrail.types.results import CallPiece, Output, Piece

Kind = Literal["reasoning", "text", "call", "custom"]


@dataclass
class Block:
    """One part of a reply: its reasoning, its text, or a tool call."""

    kind: Kind
    index: int
    # Of a call, its arguments in JSON. Of a custom tool's, that until it is over.
    text: str = ""
    name: str = ""
    call_id: str = ""


Event = tuple[Literal["start", "delta", "stop"], Block, str]


def as_piece(output: Output, index: int = 0) -> Piece:
    """A finished output as one piece of a stream."""
    calls = [
        CallPiece(at, call.id, call.name, json.dumps(call.arguments, ensure_ascii=False))
        for at, call in enumerate(output.tool_calls)
    ]
    reasoning = output.reasoning or ""
    return Piece(output.text, reasoning, output.token_ids, output.logprobs, index, output, calls)


def custom_input(arguments: str) -> str | None:
    """The input in a custom tool's arguments, or None until the call is whole."""
    try:
        return json.loads(arguments)["input"]
    except ValueError:
        return None


def is_cut_off(output: Output) -> bool:
    """Whether to report that the output ran out of tokens.

    An invalid output is reported so too, as clients know no other way to say that it is not whole.
    """
    is_broken = output.valid is False and output.finish_reason != "tool_calls"
    return is_broken or output.finish_reason == "length"


def verdict_of(output: Output) -> dict[str, Any]:
    """The fields that every route adds where there is a constraint."""
    return {} if output.valid is None else {"valid": output.valid, "invalid_reason": output.error}


class Blocks:
    """Gathers an output's pieces into blocks, and gives the events of each."""

    def __init__(self, request: Request) -> None:
        self._custom = dict(request.reply.custom_tools)
        self.all: list[Block] = []

    def events(self, piece: Piece) -> Iterator[Event]:
        yield from self._add("reasoning", piece.reasoning) if piece.reasoning else ()
        yield from self._add("text", piece.text) if piece.text else ()
        for _, call_id, name, text in piece.calls:
            yield from self._add("custom" if name in self._custom else "call", text, name, call_id)
        if piece.output:
            if all(block.kind == "reasoning" for block in self.all):
                yield from self._add("text", "")
            yield from self._stop()

    def _add(self, kind: Kind, text: str, name: str = "", call_id: str = "") -> Iterator[Event]:
        if not self.all or (self.all[-1].kind, self.all[-1].call_id) != (kind, call_id):
            yield from self._stop()
            self.all.append(Block(kind, len(self.all), "", name, call_id))
            yield "start", self.all[-1], ""
        self.all[-1].text += text
        if text and kind != "custom":
            yield "delta", self.all[-1], text

    def _stop(self) -> Iterator[Event]:
        for block in self.all[-1:]:
            if block.kind == "custom":
                block.text = custom_input(block.text) or ""
                yield "delta", block, block.text
            yield "stop", block, ""
