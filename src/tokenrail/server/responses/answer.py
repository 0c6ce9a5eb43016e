"""The answer of /v1/responses, whole or as events."""

import itertools
import secrets
import time
from collections.abc import Callable, Iterable, Iterator

from tokenrail.engine.request import Request
from tokenrail.server.block_answer import BlockAnswer
from tokenrail.server.blocks import (
    Block,
    Event,
    arguments_in,
    cached_tokens,
    is_cut_off,
    verdict_of,
)
from tokenrail.server.content import Data, packed
from tokenrail.server.dispatch import Dispatcher
from tokenrail.server.errors import Refusal
from tokenrail.server.logprobs import LogprobWriter
from tokenrail.server.responses.logprobs import TextLogprobs
from tokenrail.server.responses.tools import BUILT_INS, Toolbox
from tokenrail.types.results import Output, Piece

# The fields of the request that a response repeats, with their defaults.
_ECHOED: Data = {"metadata": {}, "temperature": 1, "top_p": 1, "tools": [], "tool_choice": "auto"}
_ECHOED |= {"parallel_tool_calls": True, "truncation": "disabled", "store": True}
_ECHOED |= dict.fromkeys(["instructions", "max_output_tokens", "previous_response_id"])
_ECHOED |= {"text": {"format": {"type": "text"}}, "reasoning": None}
# For each kind of block: its events' name, its item's type, its text's key, and its ids' start.
_NAMES = {
    "reasoning": ("reasoning_text", "reasoning", "text", "rs"),
    "text": ("output_text", "message", "text", "msg"),
    "call": ("function_call_arguments", "function_call", "arguments", "fc"),
    "custom": ("custom_tool_call_input", "custom_tool_call", "input", "ctc"),
}


def new_id(prefix: str) -> str:
    """An id that nobody can guess, as it gives access to what is stored."""
    return f"{prefix}_{secrets.token_hex(24)}"


def begun_response(model: str, sent: Data) -> Data:
    """A response with no output yet. `sent` is the request's body."""
    return {
        "id": new_id("resp"),
        "object": "response",
        "created_at": int(time.time()),
        "model": model,
        **{
            name: usual if sent.get(name) is None else sent[name] for name, usual in _ECHOED.items()
        },
        **dict.fromkeys(["error", "incomplete_details", "usage"]),
        "status": "in_progress",
        "output": [],
    }


def failed_event(begun: Data, refusal: Refusal) -> Data:
    error = {"code": refusal.code or "server_error", "message": str(refusal)}
    return {"type": "response.failed", "response": begun | {"status": "failed", "error": error}}


class ResponsesAnswer(BlockAnswer):
    """`keep` is given the finished response, and says whether it has stored that."""

    def __init__(
        self,
        dispatcher: Dispatcher,
        request: Request,
        sent: Data,
        toolbox: Toolbox,
        keep: Callable[[Data], bool],
    ) -> None:
        super().__init__(dispatcher, request)
        self._begun = begun_response(dispatcher.settings.served_model_name, sent)
        self._toolbox, self._keep, self._numbers = toolbox, keep, itertools.count()
        self._packs_reasoning = "reasoning.encrypted_content" in (sent.get("include") or ())
        self._ids: list[str] = []
        self._text_logprobs = TextLogprobs(request)
        is_constrained = dispatcher.settings.logprobs_mode == "constrained"
        self._writer = LogprobWriter(dispatcher.tokenizer, is_constrained, as_ids=False)
        # Those of the text so far.
        self._logprobs: list[Data] = []

    def _is_built_in(self, block: Block) -> bool:
        return block.kind == "call" and not self._toolbox.names[block.name]

    def _part(self, block: Block) -> Data:
        part: Data = {"type": _NAMES[block.kind][0], "text": block.text}
        own = {"annotations": [], "logprobs": list(self._logprobs)}
        return part | own if block.kind == "text" else part

    def _item(self, block: Block, is_done: bool = True) -> Data:
        _, kind, key, _ = _NAMES[block.kind]
        status = "incomplete" if block.is_cut_off else "completed"
        item = {
            "id": self._ids[block.index],
            "type": kind,
            "status": status if is_done else "in_progress",
        }
        if self._is_built_in(block):
            tool = BUILT_INS[block.name]
            own = {
                "type": f"{block.name}_call",
                tool.key: {**tool.fixed, **(arguments_in(block.text) or {})},
            }
            runs = {"execution": "client"} if block.name == "tool_search" else {}
            return item | {"call_id": block.call_id} | own | runs
        if block.call_id:
            return item | {
                "call_id": block.call_id,
                **self._toolbox.names[block.name],
                key: block.text,
            }
        content: Data = {"content": [self._part(block)] if is_done else []}
        if block.kind == "text":
            return item | content | {"role": "assistant"}
        opaque = (
            {"encrypted_content": packed(block.text)} if self._packs_reasoning and is_done else {}
        )
        return item | content | {"summary": []} | opaque

    def finished(self, last: Piece, output: Output) -> Data:
        read, written = len(self.request.prompt), len(output.token_ids)
        thought = len(self.dispatcher.tokenizer.encode_plain(output.reasoning or ""))
        usage: Data = {
            "input_tokens": read,
            "output_tokens": written,
            "total_tokens": read + written,
        }
        usage["input_tokens_details"] = {
            "cached_tokens": cached_tokens(last),
            "cache_write_tokens": 0,
        }
        usage["output_tokens_details"] = {"reasoning_tokens": min(thought, written)}
        response = self._begun | {
            "status": "incomplete" if is_cut_off(output) else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut_off(output) else None,
            "output": list(map(self._item, self.blocks.all)),
            "usage": usage,
            **verdict_of(output),
        }
        return response | {"store": self._keep(response)}

    def written(self, events: Iterable[Data]) -> str:
        return super().written(each | {"sequence_number": next(self._numbers)} for each in events)

    def first_events(self) -> list[Data]:
        return [
            {"type": f"response.{n}", "response": self._begun} for n in ("created", "in_progress")
        ]

    def events_in(self, piece: Piece) -> list[Data]:
        self._text_logprobs.add(piece.logprobs or [])
        return super().events_in(piece)

    def events_of(self, event: Event) -> Iterator[Data]:
        stage, block, _ = event
        if stage == "start":
            self._ids.append(new_id(_NAMES[block.kind][3]))
        # The call of a built-in tool has no events for its parts, so it comes whole.
        is_built_in, place = self._is_built_in(block), {"output_index": block.index}
        if stage == ("stop" if is_built_in else "start"):
            yield {"type": "response.output_item.added", **place, "item": self._item(block, False)}
        if not is_built_in:
            yield from self._inner_events(event, place | {"item_id": self._ids[block.index]})
        if stage == "stop":
            yield {"type": "response.output_item.done", **place, "item": self._item(block)}

    def _inner_events(self, event: Event, place: Data) -> Iterator[Data]:
        (stage, block, delta), extra = event, {}
        name, _, key, _ = _NAMES[block.kind]
        if not block.call_id:
            place = place | {"content_index": 0}
        if stage == "delta":
            if block.kind == "text":
                extra["logprobs"] = self._logprobs_of(delta)
            yield {"type": f"response.{name}.delta", **place, "delta": delta, **extra}
            return
        if stage == "stop":
            own: Data = {
                "text": {"logprobs": self._logprobs},
                "call": self._toolbox.names.get(block.name),
            }
            yield {
                "type": f"response.{name}.done",
                **place,
                key: block.text,
                **own.get(block.kind, {}),
            }
        if not block.call_id:
            ending = "added" if stage == "start" else "done"
            yield {"type": f"response.content_part.{ending}", **place, "part": self._part(block)}

    def _logprobs_of(self, delta: str) -> list[Data]:
        entries = self._writer.for_chat(self._text_logprobs.take(delta))["content"]
        self._logprobs += entries
        return entries

    def last_events(self, whole: Data) -> list[Data]:
        return [{"type": f"response.{whole['status']}", "response": whole}]

    def error_events(self, refusal: Refusal) -> list[Data]:
        error = {"code": refusal.code, "message": str(refusal), "param": refusal.param}
        return [{"type": "error", **error}, failed_event(self._begun, refusal)]
