"""The responses of the two OpenAI routes, whole or as a stream."""

import collections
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
from tokenrail.server.blocks import Block, Blocks, as_whole, cached_tokens, is_cut_off, verdict_of
from tokenrail.server.bodies import CompletionBody, OpenAIBody
from tokenrail.server.dispatch import Dispatcher
from tokenrail.server.errors import Refusal, json_response
from tokenrail.server.logprobs import LogprobWriter, by_token_id
from tokenrail.types.results import Logprob, Piece


class Answer:
    """Writes the response to one request of an OpenAI route, whole or as a stream."""

    id_prefix = whole_object = chunk_object = ""

    def __init__(self, dispatcher: Dispatcher, body: OpenAIBody, requests: list[Request]) -> None:
        self.dispatcher, self.body, self.requests = dispatcher, body, requests
        self._writers: dict[int, LogprobWriter] = {}
        # For each request, if they are asked for: the logprobs of its prompt's later tokens.
        self.prompt_entries: list[list[Logprob]] = []
        self.blocks: dict[int, Blocks] = collections.defaultdict(lambda: Blocks(requests[0]))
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
            choice["finish_reason"] = "length" if is_cut_off(output) else output.finish_reason
            choice |= verdict_of(output)
            if piece.stop_string is not None:
                choice["stop_reason"] = piece.stop_string
            if body.return_fields:
                choice["fields"] = {
                    k: dataclasses.asdict(each) for k, each in output.fields.items()
                }
        return choice

    def _usage(self, lasts: list[Piece]) -> dict[str, Any]:
        prompt = sum(len(request.given_prompt) for request in self.requests)
        completion = sum(len(last.output.token_ids) for last in lasts if last.output)
        # A prompt counts once, however many samples it has, and all but one find it cached.
        cached, samples = 0, self.requests[0].params.n
        for index in range(len(self.requests)):
            cached += min(cached_tokens(last) for last in lasts if last.index // samples == index)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": cached},
        }

    async def _score_prompts(self, client: fastapi.Request) -> None:
        body, count = self.body, self.body.prompt_logprobs
        if isinstance(body, CompletionBody) and body.echo and body.logprobs is not None:
            count = max(count or 0, body.logprobs)
        if count is None:
            return
        for request in self.requests:
            if request.images:
                raise Refusal(
                    "An image has no logprobs. Leave out prompt_logprobs.", "prompt_logprobs"
                )
            prompt, entries = request.given_prompt, []
            if len(prompt) > 1:
                scoring = self.dispatcher.requests.of_prompt_logprobs(prompt, count)
                entries = (await self.dispatcher.outputs([scoring], client))[0].logprobs or []
            self.prompt_entries.append(entries)

    def prompt_logprobs(self, number: int) -> dict[str, Any]:
        if (count := self.body.prompt_logprobs) is None:
            return {}
        return {
            "prompt_logprobs": by_token_id(
                self.dispatcher.tokenizer, self.prompt_entries[number], count
            )
        }

    async def respond(self, client: fastapi.Request) -> fastapi.Response:
        await self._score_prompts(client)
        if self.body.stream:
            return EventStream(self._events())
        lasts = await self.dispatcher.last_pieces(self.requests, client)
        choices = [self._choice(as_whole(last)) for last in lasts]
        fields = {"object": self.whole_object, "choices": choices, "usage": self._usage(lasts)}
        return json_response(self._envelope | fields | self.top_level())

    async def _events(self) -> AsyncIterator[str]:
        has_usage = bool(self.body.stream_options and self.body.stream_options.include_usage)
        envelope = (
            self._envelope | {"object": self.chunk_object} | ({"usage": None} if has_usage else {})
        )
        lasts, once = [], self.top_level()
        try:
            async with contextlib.aclosing(
                self.dispatcher.pieces(self.requests, is_streamed=True)
            ) as pieces:
                async for piece in pieces:
                    lasts += [piece] if piece.output else []
                    yield _event(envelope | once | {"choices": [self._choice(piece)]})
                    once = {}
            if has_usage:
                yield _event(envelope | {"choices": [], "usage": self._usage(lasts)})
        except Refusal as refusal:
            yield _event(refusal.body())
        yield "data: [DONE]\n\n"


def _event(data: dict[str, Any]) -> str:
    return f"data: {json.dumps(data)}\n\n"


class EventStream(StreamingResponse):
    """A response of server-sent events, whose generator is closed if the client leaves."""

    def __init__(self, events: AsyncIterator[str]) -> None:
        super().__init__(
            events, media_type="text/event-stream", headers={"Cache-Control": "no-cache"}
        )

    async def __call__(self, *arguments: Any) -> None:
        # Starlette leaves the generator open when the client goes, and its slots with it.
        async with contextlib.aclosing(self.body_iterator):  # type: ignore[type-var]
            await super().__call__(*arguments)


class ChatAnswer(Answer):
    """The response of /v1/chat/completions."""

    id_prefix, whole_object, chunk_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def content(
        self, piece: Piece, is_first: bool, writer: LogprobWriter, entries: list[Logprob] | None
    ) -> dict[str, Any]:
        blocks, texts = self.blocks[piece.index], {"reasoning": "", "text": ""}
        calls: dict[int, dict[str, Any]] = {}
        for stage, block, text in blocks.events(piece):
            if not block.call_id:
                texts[block.kind] += text
            elif block.kind == "custom":
                if stage == "delta":
                    custom = {"name": block.name, "input": text}
                    calls[block.index] = self._call(blocks, block, "custom") | {"custom": custom}
            elif stage == "start":
                function = {"name": block.name, "arguments": ""}
                calls[block.index] = self._call(blocks, block, "function") | {"function": function}
            elif stage == "delta":
                more = self._call(blocks, block, None) | {"function": {"arguments": ""}}
                calls.setdefault(block.index, more)["function"]["arguments"] += text
        message: dict[str, Any] = {"role": "assistant"} if is_first else {}
        message["content"] = texts["text"] or (None if calls else "")
        if texts["reasoning"]:
            message["reasoning"] = message["reasoning_content"] = texts["reasoning"]
        if calls:
            message["tool_calls"] = list(calls.values())
        logprobs = None if entries is None else writer.for_chat(entries)
        return {"delta" if self.body.stream else "message": message, "logprobs": logprobs}

    def _call(self, blocks: Blocks, block: Block, kind: str | None) -> dict[str, Any]:
        """What identifies a call. Only its first part, which has a `kind`, repeats its id."""
        first = next(each.index for each in blocks.all if each.call_id)
        place: dict[str, Any] = {"index": block.index - first} if self.body.stream else {}
        return place | {"id": block.call_id, "type": kind} if kind else place

    def top_level(self) -> dict[str, Any]:
        ids = {"prompt_token_ids": self.requests[0].prompt} if self.body.return_token_ids else {}
        return ids | self.prompt_logprobs(0)


class CompletionAnswer(Answer):
    """The response of /v1/completions."""

    id_prefix, whole_object, chunk_object = "cmpl-", "text_completion", "text_completion"

    def content(
        self, piece: Piece, is_first: bool, writer: LogprobWriter, entries: list[Logprob] | None
    ) -> dict[str, Any]:
        body, number = self.body, piece.index // self.requests[0].params.n
        assert isinstance(body, CompletionBody)
        request, text = self.requests[number], "" if body.is_echo_alone else piece.text
        entries = entries and ([] if body.is_echo_alone else entries)
        first = None
        if is_first and body.echo:
            text = self.dispatcher.tokenizer.decode(request.given_prompt) + text
            if entries is not None:
                first, entries = request.given_prompt[0], self.prompt_entries[number] + entries
        logprobs = None if entries is None else writer.for_completion(entries, first)
        fields: dict[str, Any] = {"text": text, "logprobs": logprobs} | (
            self.prompt_logprobs(number) if is_first else {}
        )
        if is_first and self.body.return_token_ids:
            fields["prompt_token_ids"] = request.given_prompt
        return fields | ({"reasoning": piece.reasoning} if piece.reasoning else {})
