"""A reply as blocks that grow one after the other. All three APIs are written from their events."""

import dataclasses
import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from tokenrail.engine.request import Request
from tokenrail.types.results import CallPiece, Output, Piece

Kind = Literal["reasoning", "text", "call", "custom"]
# Fewer are only a template's first words. As at OpenAI and Anthropic, so short a prefix is no hit.
_FEWEST_CACHED_TOKENS = 64


@dataclass
class Block:
    """One part of a reply: its reasoning, its text, or a tool call."""

    kind: Kind
    index: int
    # Of a call, its arguments in JSON. Of a custom tool's, that until it is over.
    text: str = ""
    name: str = ""
    call_id: str = ""
    # Whether the output ran out of tokens in it.
    is_cut_off: bool = False


class Event(NamedTuple):
    stage: Literal["start", "delta", "stop"]
    block: Block
    text: str = ""


def as_whole(last: Piece) -> Piece:
    """A last piece with all of its output in it."""
    assert last.output
    output = last.output
    calls = [
        CallPiece(at, call.id, call.name, json.dumps(call.arguments, ensure_ascii=False))
        for at, call in enumerate(output.tool_calls)
    ]
    return dataclasses.replace(
        last,
        text=output.text,
        reasoning=output.reasoning or "",
        token_ids=output.token_ids,
        logprobs=output.logprobs,
        calls=calls,
    )


def cached_tokens(last: Piece) -> int:
    return last.cached_tokens if last.cached_tokens >= _FEWEST_CACHED_TOKENS else 0


def arguments_in(text: str) -> dict[str, Any] | None:
    """A call's arguments, or None if their JSON was cut off."""
    try:
        return json.loads(text)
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
        """Yield each event while its block is as that finds it."""
        yield from self._add("reasoning", piece.reasoning) if piece.reasoning else ()
        yield from self._add("text", piece.text) if piece.text else ()
        for _, call_id, name, text in piece.calls:
            yield from self._add("custom" if name in self._custom else "call", text, name, call_id)
        if not piece.output:
            return
        if self.all:
            self.all[-1].is_cut_off = is_cut_off(piece.output)
        if all(block.kind == "reasoning" for block in self.all):
            yield from self._add("text", "")
            self.all[-1].is_cut_off = is_cut_off(piece.output)
        yield from self._stop()

    def _add(self, kind: Kind, text: str, name: str = "", call_id: str = "") -> Iterator[Event]:
        if not self.all or (self.all[-1].kind, self.all[-1].call_id) != (kind, call_id):
            yield from self._stop()
            self.all.append(Block(kind, len(self.all), "", name, call_id))
            yield Event("start", self.all[-1])
        self.all[-1].text += text
        if text and kind != "custom":
            yield Event("delta", self.all[-1], text)

    def _stop(self) -> Iterator[Event]:
        for block in self.all[-1:]:
            if block.kind == "custom":
                arguments, block.text = arguments_in(block.text), ""
                if arguments is not None:
                    block.text = arguments["input"]
                    yield Event("delta", block, block.text)
            yield Event("stop", block)
