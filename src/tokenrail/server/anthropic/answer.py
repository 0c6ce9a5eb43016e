"""Anthropic's /v1/messages."""

import json
import secrets
from collections.abc import Iterator
from typing import Annotated

import fastapi

from tokenrail.server.blocks import Block, Event, is_cut_off, verdict_of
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

_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


def _as_chat(body: Data) -> Data:
    system = text_parts(body.pop("system", None), "system")
    messages = [{"role": "system", "content": system}] if system else []
    messages += [message for turn in body.pop("messages") for message in _messages_of(turn)]
    choice, thinking = body.pop("tool_choice", None) or {}, body.pop("thinking", None) or {}
    config = body.pop("output_config", None) or {}
    own_format = body.pop("output_format", None) or config.get("format")
    # Every prompt's start is cached anyway.
    body.pop("cache_control", None)
    options = {"enable_thinking": thinking["type"] != "disabled"} if thinking else {}
    return {
        "stop": body.pop("stop_sequences", None),
        "thinking_budget": thinking.get("budget_tokens"),
        "reasoning_effort": config.get("effort"),
        "response_format": as_response_format(own_format),
        **body,
        "messages": messages,
        "continue_final_message": (bool(messages) and messages[-1]["role"] == "assistant") or None,
        "chat_template_kwargs": options | (body.get("chat_template_kwargs") or {}),
        "tools": list(map(_tool, body.get("tools") or ())),
        "tool_choice": (choice and _choice(choice)) or None,
        "parallel_tool_calls": not choice.get("disable_parallel_tool_use"),
    }


def _choice(choice: Data) -> str | Data:
    return _CHOICES.get(choice["type"]) or {
        "type": "function",
        "function": {"name": choice["name"]},
    }


def _tool(tool: Data) -> Data:
    if "input_schema" not in tool:
        raise Refusal(f"The tool {tool.get('name')!r} has no input_schema. Give it one.", "tools")
    function = {name: tool[name] for name in ("name", "description") if tool.get(name)}
    return {"type": "function", "function": function | {"parameters": tool["input_schema"]}}


def _messages_of(turn: Data) -> Iterator[Data]:
    if isinstance(turn["content"], str):
        yield {"role": turn["role"], "content": turn["content"]}
        return
    texts, calls, thoughts = [], [], []
    for block in turn["content"]:
        if block["type"] == "tool_result":
            text = text_parts(block.get("content"), "messages")
            if block.get("is_error"):
                text = f"Error: {text}"
            yield {"role": "tool", "tool_call_id": block["tool_use_id"], "content": text}
        elif block["type"] == "tool_use":
            function = {"name": block["name"], "arguments": block["input"]}
            calls.append({"id": block["id"], "function": function})
        elif block["type"] == "thinking":
            thoughts.append(block["thinking"])
        else:
            texts.append(block)
    if texts or calls or thoughts:
        message = {
            "role": turn["role"],
            "content": content_of(texts, "messages"),
            "tool_calls": calls,
        }
        yield message | ({"reasoning": "\n".join(thoughts)} if thoughts else {})


def _content(block: Block) -> Data:
    if block.kind == "call":
        arguments = json.loads(block.text or "{}")
        return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": arguments}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    return {"type": "text", "text": block.text}


class _Answer(BlockAnswer):
    """The response of /v1/messages."""

    def _begun(self) -> Data:
        return {
            "id": f"msg_{secrets.token_hex(12)}",
            "type": "message",
            "role": "assistant",
            "model": self.dispatcher.settings.served_model_name,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(0),
        }

    def _usage(self, written: int) -> Data:
        return {"input_tokens": len(self.request.prompt), "output_tokens": written}

    def _ending(self, output: Output) -> Data:
        if is_cut_off(output) or output.tool_calls:
            reason = "max_tokens" if is_cut_off(output) else "tool_use"
            return {"stop_reason": reason, "stop_sequence": None}
        # The ids still spell the stop string, which the text lacks.
        rest = self.dispatcher.tokenizer.decode(output.token_ids).rpartition(output.text or "\0")[2]
        stop = next((text for text in self.request.params.stop if rest.startswith(text)), None)
        return {"stop_reason": "stop_sequence" if stop else "end_turn", "stop_sequence": stop}

    def whole(self, output: Output) -> Data:
        content = list(map(_content, self.blocks.all))
        verdict = verdict_of(output)
        usage = self._usage(len(output.token_ids))
        return self._begun() | self._ending(output) | verdict | {"content": content, "usage": usage}

    def first_events(self) -> list[Data]:
        return [{"type": "message_start", "message": self._begun()}]

    def events_of(self, event: Event) -> list[Data]:
        stage, block, text = event
        data: Data = {"type": f"content_block_{stage}", "index": block.index}
        if stage == "start":
            data["content_block"] = _content(block)
        elif stage == "delta":
            data["delta"] = {"type": _DELTAS[block.kind][0], _DELTAS[block.kind][1]: text}
        return [data]

    def last_events(self, output: Output) -> list[Data]:
        usage = self._usage(len(output.token_ids))
        delta = {"type": "message_delta", "delta": self._ending(output), "usage": usage}
        return [delta, {"type": "message_stop"}]

    def error_event(self, refusal: Refusal) -> Data:
        return refusal.body()


def anthropic_routes(dispatcher: Dispatcher) -> fastapi.APIRouter:
    router = fastapi.APIRouter(prefix="/v1")

    @router.post("/messages")
    async def respond(
        body: Annotated[Data, fastapi.Body()], client: fastapi.Request
    ) -> fastapi.Response:
        chat, request = await prepared(dispatcher, body, _as_chat, client)
        return await _Answer(dispatcher, chat, request).respond(client)

    @router.post("/messages/count_tokens")
    async def count(body: Annotated[Data, fastapi.Body()], client: fastapi.Request) -> Data:
        _, request = await prepared(dispatcher, body, _as_chat, client)
        return {"input_tokens": len(request.prompt)}

    return router
