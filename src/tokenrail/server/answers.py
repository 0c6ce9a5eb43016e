"""The responses of the two OpenAI routes, whole or as a stream."""

import contextlib
import dataclasses
import json
import secrets
import time
from collections.abc import AsyncIterator
from typing import Any

import fastapi
from fastapi.responses import StreamingResponse

from tokenrail.engine.request import Request
from tokenrail.server.bodies import OpenAIBody
from tokenrail.server.dispatch import Dispatcher
from tokenrail.server.errors import Refusal, json_response
from tokenrail.server.logprobs import LogprobWriter
from tokenrail.types.results import Logprob, Output, Piece


class Answer:
    id_prefix = whole_object = chunk_object = ""

    def __init__(self, dispatcher: Dispatcher, body: OpenAIBody, requests: list[Request]) -> None:
        self.dispatcher, self.body, self.requests = dispatcher, body, requests
        self._writers: dict[int, LogprobWriter] = {}
        self._envelope = {
            "id": self.id_prefix + secrets.token_hex(12),
            "created": int(time.time()),
            "model": dispatcher.settings.served_model_name,
        }

    def content(
        self, piece: Piece, is_first: bool, writer: LogprobWriter, entries: list[Logprob] | None
    ) -> dict[str, Any]:
        raise NotImplementedError

    def top_level(self) -> dict[str, Any]:
        return {}

    def _choice(self, piece: Piece) -> dict[str, Any]:
        body, is_first = self.body, piece.index not in self._writers
        if is_first:
            is_constrained = self.dispatcher.settings.logprobs_mode == "constrained"
            details = bool(getattr(body, "return_mask_details", None))
            self._writers[piece.index] = LogprobWriter(
                self.dispatcher.tokenizer,
                is_constrained,
                bool(body.return_tokens_as_token_ids),
                details,
            )
        entries = piece.logprobs
        if entries is not None and not body.is_rollout:
            # As at OpenAI, the entries spell the text, which the stop token is no part of.
            entries = [
                entry for entry in entries if entry.token_id not in self.requests[0].stop_ids
            ]
        choice: dict[str, Any] = {"index": piece.index, "finish_reason": None}
        choice |= self.content(piece, is_first, self._writers[piece.index], entries)
        choice |= {"token_ids": piece.token_ids} if body.return_token_ids else {}
        if output := piece.output:
            # Clients know no other way to say that an output is not whole.
            is_broken = output.valid is False and output.finish_reason != "tool_calls"
            choice["finish_reason"] = "length" if is_broken else output.finish_reason
            choice |= (
                {}
                if output.valid is None
                else {"valid": output.valid, "invalid_reason": output.error}
            )
            if body.return_fields:
                choice["fields"] = {
                    k: dataclasses.asdict(each) for k, each in output.fields.items()
                }
        return choice

    def _usage(self, outputs: list[Output]) -> dict[str, int]:
        prompt = sum(len(request.given_prompt) for request in self.requests)
        completion = sum(len(output.token_ids) for output in outputs)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
        }

    async def respond(self, client: fastapi.Request) -> fastapi.Response:
        if self.body.stream:
            return _EventStream(
                self._events(),
                media_type="text/event-stream",
                headers={"Cache-Control": "no-cache"},
            )
        outputs = await self.dispatcher.outputs(self.requests, client)
        choices = [
            self._choice(
                Piece(each.text, each.reasoning or "", each.token_ids, each.logprobs, index, each)
            )
            for index, each in enumerate(outputs)
        ]
        fields = {"object": self.whole_object, "choices": choices, "usage": self._usage(outputs)}
        return json_response(self._envelope | fields | self.top_level())

    async def _events(self) -> AsyncIterator[str]:
        has_usage = bool(self.body.stream_options and self.body.stream_options.include_usage)
        envelope = (
            self._envelope | {"object": self.chunk_object} | ({"usage": None} if has_usage else {})
        )
        outputs, once = [], self.top_level()
        try:
            async with contextlib.aclosing(
                self.dispatcher.pieces(self.requests, is_streamed=True)
            ) as pieces:
                async for piece in pieces:
                    outputs += [piece.output] if piece.output else []
                    yield _event(envelope | once | {"choices": [self._choice(piece)]})
                    once = {}
            if has_usage:
                yield _event(envelope | {"choices": [], "usage": self._usage(outputs)})
        except Refusal as refusal:
            yield _event(refusal.body())
        yield "data: [DONE]\n\n"


def _event(data: dict[str, Any]) -> str:
    return f"data: {json.dumps(data)}\n\n"


class _EventStream(StreamingResponse):
    async def __call__(self, *arguments: Any) -> None:
        # Starlette leaves the generator open when the client goes, and its slots with it.
        async with contextlib.aclosing(self.body_iterator):  # type: ignore[type-var]
            await super().__call__(*arguments)


class ChatAnswer(Answer):
    id_prefix, whole_object, chunk_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def content(
        self, piece: Piece, is_first: bool, writer: LogprobWriter, entries: list[Logprob] | None
    ) -> dict[str, Any]:
        calls = [call.to_openai() for call in piece.output.tool_calls] if piece.output else []
        message: dict[str, Any] = {"role": "assistant"} if is_first else {}
        message["content"] = piece.text or (None if calls else "")
        if piece.reasoning:
            message["reasoning"] = message["reasoning_content"] = piece.reasoning
        if calls:
            numbered = [{"index": index, **call} for index, call in enumerate(calls)]
            message["tool_calls"] = numbered if self.body.stream else calls
        logprobs = None if entries is None else writer.for_chat(entries)
        return {"delta" if self.body.stream else "message": message, "logprobs": logprobs}

    def top_level(self) -> dict[str, Any]:
        return {"prompt_token_ids": self.requests[0].prompt} if self.body.return_token_ids else {}


class CompletionAnswer(Answer):
    id_prefix, whole_object, chunk_object = "cmpl-", "text_completion", "text_completion"

    def content(
        self, piece: Piece, is_first: bool, writer: LogprobWriter, entries: list[Logprob] | None
    ) -> dict[str, Any]:
        request = self.requests[piece.index // self.requests[0].params.n]
        fields: dict[str, Any] = {
            "text": piece.text,
            "logprobs": None if entries is None else writer.for_completion(entries),
        }
        if is_first and getattr(self.body, "echo", None):
            fields["text"] = self.dispatcher.tokenizer.decode(request.given_prompt) + piece.text
        if is_first and self.body.return_token_ids:
            fields["prompt_token_ids"] = request.given_prompt
        return fields | ({"reasoning": piece.reasoning} if piece.reasoning else {})
