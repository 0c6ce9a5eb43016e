"""The answer of /v1/messages, whole or as events."""

import secrets
from collections.abc import Iterator

from tokenrail.engine.request import Request
from tokenrail.server.anthropic.body import MessagesBody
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
from tokenrail.types.results import Output, Piece

_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class MessagesAnswer(BlockAnswer):
    def __init__(self, dispatcher: Dispatcher, request: Request, body: MessagesBody) -> None:
        super().__init__(dispatcher, request)
        self._hides_thinking = bool(body.thinking and body.thinking.display == "omitted")
        self._has_less_room = request.max_tokens < (body.max_tokens or 0)
        self._begun: Data = {
            "id": f"msg_{secrets.token_hex(12)}",
            "type": "message",
            "role": "assistant",
            "model": dispatcher.settings.served_model_name,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(0, 0),
        }

    def _usage(self, cached: int, written: int) -> Data:
        # Clients add the three counts of the input up.
        return {
            "input_tokens": len(self.request.prompt) - cached,
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": written,
        }

    def _signature(self, block: Block) -> str:
        """Clients drop thinking that has none. It brings hidden thinking back to the model."""
        return packed(block.text if self._hides_thinking else "")

    def _content(self, block: Block) -> Data:
        if block.kind == "call":
            arguments = arguments_in(block.text) or {}
            return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": arguments}
        if block.kind == "text":
            return {"type": "text", "text": block.text}
        thinking = "" if self._hides_thinking else block.text
        return {
            "type": "thinking",
            "thinking": thinking,
            "signature": self._signature(block) if block.text else "",
        }

    def _ending(self, last: Piece, output: Output) -> Data:
        if last.stop_string is not None and not (output.tool_calls and output.valid):
            return {"stop_reason": "stop_sequence", "stop_sequence": last.stop_string}
        reason = "tool_use" if output.tool_calls else "end_turn"
        if is_cut_off(output):
            reason = "model_context_window_exceeded" if self._has_less_room else "max_tokens"
        return {"stop_reason": reason, "stop_sequence": None}

    def finished(self, last: Piece, output: Output) -> Data:
        content = list(map(self._content, self.blocks.all))
        usage = self._usage(cached_tokens(last), len(output.token_ids))
        ending = self._ending(last, output) | verdict_of(output)
        return self._begun | ending | {"content": content, "usage": usage}

    def first_events(self) -> list[Data]:
        return [{"type": "message_start", "message": self._begun}]

    def events_of(self, event: Event) -> Iterator[Data]:
        stage, block, text = event
        place, is_thinking = {"index": block.index}, block.kind == "reasoning"
        if stage == "start":
            yield {"type": "content_block_start", **place, "content_block": self._content(block)}
        elif stage == "stop":
            if is_thinking:
                delta = {"type": "signature_delta", "signature": self._signature(block)}
                yield {"type": "content_block_delta", **place, "delta": delta}
            yield {"type": "content_block_stop", **place}
        elif not (is_thinking and self._hides_thinking):
            kind, key = _DELTAS[block.kind]
            yield {"type": "content_block_delta", **place, "delta": {"type": kind, key: text}}

    def last_events(self, whole: Data) -> list[Data]:
        names = ("stop_reason", "stop_sequence", "valid", "invalid_reason")
        ending = {name: whole[name] for name in names if name in whole}
        delta = {"type": "message_delta", "delta": ending, "usage": whole["usage"]}
        return [delta, {"type": "message_stop"}]

    def error_events(self, refusal: Refusal) -> list[Data]:
        return [refusal.body()]
