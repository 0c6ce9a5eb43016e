"""OpenAI's /v1/responses, with no stored state."""

import itertools
import secrets
import time
from collections.abc import Iterator
from typing import Annotated, Any

import fastapi

from tokenrail.engine.request import Request
from tokenrail.server.blocks import Block, Event, is_cut_off, verdict_of
from tokenrail.server.bodies import ChatBody
from tokenrail.server.dispatch import Dispatcher
from tokenrail.server.errors import Refusal
from tokenrail.server.translated import (
    BlockAnswer,
    Data,
    as_response_format,
    content_of,
    prepared,
    text_parts,
)
from tokenrail.types.results import Output

_STATEFUL = ("previous_response_id", "conversation", "prompt", "background")
_ECHOED: Data = {"instructions": None, "metadata": {}, "temperature": 1, "top_p": 1, "tools": []}
_ECHOED |= {"tool_choice": "auto", "parallel_tool_calls": True, "max_output_tokens": None}
# For each kind of block: its events' name, its item's type, and the key of its text.
_NAMES = {
    "reasoning": ("reasoning_text", "reasoning", "text"),
    "text": ("output_text", "message", "text"),
    "call": ("function_call_arguments", "function_call", "arguments"),
    "custom": ("custom_tool_call_input", "custom_tool_call", "input"),
}


def _as_chat(body: Data) -> Data:
    for name in _STATEFUL:
        if body.pop(name, None):
            raise Refusal(f"{name} needs stored state, and there is none. Send all as input.", name)
    given, instructions = body.pop("input"), body.pop("instructions", None)
    messages = [{"role": "system", "content": instructions}] if instructions else []
    for item in [{"role": "user", "content": given}] if isinstance(given, str) else given:
        _add_item(messages, item)
    text, reasoning = body.pop("text", None) or {}, body.pop("reasoning", None) or {}
    # Reasoning comes whole and in plain text, whatever summary or encryption is asked for.
    included = set(body.pop("include", None) or ()) - {"reasoning.encrypted_content"}
    truncation, choice = body.pop("truncation", None), body.pop("tool_choice", None)
    return {
        "max_tokens": body.pop("max_output_tokens", None),
        "reasoning_effort": reasoning.get("effort"),
        "response_format": as_response_format(text.get("format")),
        "verbosity": text.get("verbosity"),
        **body,
        "messages": messages,
        "include": sorted(included),
        "truncation": None if truncation == "disabled" else truncation,
        "tools": list(map(_tool, body.get("tools") or ())),
        "tool_choice": _choice(choice) if isinstance(choice, dict) else choice,
        "stream_options": None,
    }


def _tool(tool: Data) -> Data:
    kind, fields = tool["type"], {key: value for key, value in tool.items() if key != "type"}
    if kind not in ("function", "custom"):
        raise Refusal(f"tools has one of type {kind!r}. Use function or custom tools.", "tools")
    if (fields.get("format") or {}).get("type") == "grammar":
        fields["format"] = {"type": "grammar", "grammar": fields["format"]}
    return {"type": kind, kind: {key: value for key, value in fields.items() if value is not None}}


def _choice(choice: Data) -> Data:
    if choice["type"] != "allowed_tools":
        return _tool(choice)
    return {"allowed_tools": {"mode": choice["mode"], "tools": list(map(_tool, choice["tools"]))}}


def _add_item(messages: list[Data], item: Data) -> None:
    """Add an item of `input` to `messages`. Those of one turn of the model's make one message."""
    kind = item.get("type") or "message"
    if kind in ("function_call_output", "custom_tool_call_output"):
        content = text_parts(item["output"], "input")
        return messages.append(
            {"role": "tool", "tool_call_id": item["call_id"], "content": content}
        )
    if kind == "message" and item["role"] != "assistant":
        return messages.append(
            {"role": item["role"], "content": content_of(item["content"], "input")}
        )
    if not messages or messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant", "content": "", "tool_calls": []})
    if kind == "message":
        messages[-1]["content"] += text_parts(item["content"], "input")
    elif kind == "reasoning":
        messages[-1]["reasoning"] = text_parts(item.get("content") or item.get("summary"), "input")
    elif kind in ("function_call", "custom_tool_call"):
        arguments = item["arguments"] if kind == "function_call" else {"input": item["input"]}
        function = {"name": item["name"], "arguments": arguments}
        messages[-1]["tool_calls"].append({"id": item["call_id"], "function": function})
    else:
        raise Refusal(f"input has an item of type {kind!r}, which is not supported.", "input")


class _Answer(BlockAnswer):
    """The response of /v1/responses."""

    def __init__(
        self, dispatcher: Dispatcher, chat: ChatBody, request: Request, body: Data
    ) -> None:
        super().__init__(dispatcher, chat, request)
        self._id, self._numbers = secrets.token_hex(12), itertools.count()
        self._begun = {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": int(time.time()),
            "model": dispatcher.settings.served_model_name,
            **{k: default if body.get(k) is None else body[k] for k, default in _ECHOED.items()},
            **dict.fromkeys(["error", "incomplete_details", "usage"]),
            "status": "in_progress",
            "output": [],
        }

    def _part(self, block: Block) -> Data:
        part: Data = {"type": _NAMES[block.kind][0], "text": block.text}
        return part | ({"annotations": [], "logprobs": []} if block.kind == "text" else {})

    def _item(self, block: Block, is_done: bool = True) -> Data:
        _, kind, key = _NAMES[block.kind]
        item: Data = {"id": f"item_{self._id}_{block.index}", "type": kind}
        item["status"] = "completed" if is_done else "in_progress"
        if block.call_id:
            return item | {"call_id": block.call_id, "name": block.name, key: block.text}
        item["content"] = [self._part(block)] if is_done else []
        fields: Data = {"role": "assistant"} if block.kind == "text" else {"summary": []}
        return item | fields

    def whole(self, output: Output) -> Data:
        read, written = len(self.request.prompt), len(output.token_ids)
        thought = len(self.dispatcher.tokenizer.encode_plain(output.reasoning or ""))
        usage: Data = {
            "input_tokens": read,
            "output_tokens": written,
            "total_tokens": read + written,
        }
        usage["input_tokens_details"] = {"cached_tokens": 0, "cache_write_tokens": 0}
        usage["output_tokens_details"] = {"reasoning_tokens": min(thought, written)}
        return self._begun | {
            "status": "incomplete" if is_cut_off(output) else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut_off(output) else None,
            "output": list(map(self._item, self.blocks.all)),
            "usage": usage,
            **verdict_of(output),
        }

    def written(self, data: Data) -> str:
        return super().written(data | {"sequence_number": next(self._numbers)})

    def first_events(self) -> list[Data]:
        return [
            {"type": f"response.{n}", "response": self._begun} for n in ("created", "in_progress")
        ]

    def events_of(self, event: Event) -> Iterator[Data]:
        stage, block, delta = event
        name, _, key = _NAMES[block.kind]
        item = self._item(block, stage == "stop")
        place: Data = {"output_index": block.index, "item_id": item["id"]}
        place |= {} if block.call_id else {"content_index": 0}
        extra: Any = {"logprobs": []} if block.kind == "text" else {}
        if stage == "start":
            yield {"type": "response.output_item.added", "output_index": block.index, "item": item}
            if not block.call_id:
                yield {"type": "response.content_part.added", **place, "part": self._part(block)}
        elif stage == "delta":
            yield {"type": f"response.{name}.delta", **place, "delta": delta, **extra}
        else:
            extra |= {"name": block.name} if block.kind == "call" else {}
            yield {"type": f"response.{name}.done", **place, key: block.text, **extra}
            if not block.call_id:
                yield {"type": "response.content_part.done", **place, "part": self._part(block)}
            yield {"type": "response.output_item.done", "output_index": block.index, "item": item}

    def last_events(self, output: Output) -> list[Data]:
        response = self.whole(output)
        return [{"type": f"response.{response['status']}", "response": response}]

    def error_event(self, refusal: Refusal) -> Data:
        return {"type": "error", "code": None, "message": str(refusal), "param": refusal.param}


def responses_routes(dispatcher: Dispatcher) -> fastapi.APIRouter:
    router = fastapi.APIRouter(prefix="/v1")

    @router.post("/responses")
    async def respond(
        body: Annotated[Data, fastapi.Body()], client: fastapi.Request
    ) -> fastapi.Response:
        chat, request = await prepared(dispatcher, body, _as_chat, client)
        return await _Answer(dispatcher, chat, request, body).respond(client)

    return router
