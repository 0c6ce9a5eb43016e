"""What the routes share that translate a request into a chat completion's, and its answer back."""

import contextlib
import itertools
import json
from collections.abc import AsyncIterator, Callable, Iterable
from typing import Any

import fastapi
import pydantic

from tokenrail.chat.images import is_image
from tokenrail.engine.request import Request
from tokenrail.server.answers import EventStream
from tokenrail.server.blocks import Blocks, Event, as_piece
from tokenrail.server.bodies import ChatBody
from tokenrail.server.dispatch import Dispatcher
from tokenrail.server.errors import Refusal, json_response
from tokenrail.server.openai_routes import chat_request
from tokenrail.types.results import Output

Data = dict[str, Any]
# Chat completions have these, and these routes have nowhere to put their results.
_UNREPORTED = ("logprobs", "top_logprobs", "prompt_logprobs", "return_token_ids", "return_fields")


def text_parts(content: Any, field: str) -> str:
    """The text of `content`, which is a string or a list of parts that are all text."""
    if content is None or isinstance(content, str):
        return content or ""
    for part in content:
        if not isinstance(part.get("text"), str):
            raise Refusal(
                f"{field} has a part of type {part.get('type')!r}. Send only text.", field
            )
    return "\n\n".join(part["text"] for part in content)


def content_of(content: Any, field: str) -> Any:
    """The content of a message: its text, or its parts if some of them are images."""
    if not (isinstance(content, list) and any(map(is_image, content))):
        return text_parts(content, field)
    parts: list[Any] = []
    for are_images, group in itertools.groupby(content, is_image):
        run = list(group)
        parts += run if are_images else [text_parts(run, field)]
    return parts


def as_response_format(given: Data | None) -> Data | None:
    """Translate a format whose schema stands beside its type into a `response_format`."""
    if given and given["type"] == "json_schema":
        return {"type": "json_schema", "json_schema": {"schema": given["schema"]}}
    return given


async def prepared(
    dispatcher: Dispatcher, body: Data, translate: Callable[[Data], Data], client: fastapi.Request
) -> tuple[ChatBody, Request]:
    try:
        fields = translate(dict(body))
        chat = ChatBody.model_validate(fields).refuse_unsupported()
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        raise Refusal(f"{first['loc'][0]}: {first['msg']}.", str(first["loc"][0])) from None
    except KeyError as error:
        raise Refusal(f"The request lacks {error} where it is needed. Add it.") from None
    except (TypeError, AttributeError) as error:
        raise Refusal(f"A part of the request has the wrong type: {error}. Correct it.") from None
    unsupported = ["n"] if chat.n is not None and chat.n > 1 else []
    unsupported += [name for name in _UNREPORTED if getattr(chat, name)]
    if unsupported:
        name = unsupported[0]
        raise Refusal(f"{name} is not supported on this route. Use /v1/chat/completions.", name)
    dispatcher.require_model(chat.model)
    (request,) = await dispatcher.prepare(lambda: [chat_request(dispatcher, chat)], 1, 1, client)
    return chat, request


class BlockAnswer:
    """Writes a response that is made of blocks, whole or as a stream."""

    def __init__(self, dispatcher: Dispatcher, chat: ChatBody, request: Request) -> None:
        self.dispatcher, self.chat, self.request = dispatcher, chat, request
        self.blocks = Blocks(request)

    def whole(self, output: Output) -> Data:
        raise NotImplementedError

    def first_events(self) -> Iterable[Data]:
        raise NotImplementedError

    def events_of(self, event: Event) -> Iterable[Data]:
        raise NotImplementedError

    def last_events(self, output: Output) -> Iterable[Data]:
        raise NotImplementedError

    def error_event(self, refusal: Refusal) -> Data:
        raise NotImplementedError

    def written(self, data: Data) -> str:
        return f"event: {data['type']}\ndata: {json.dumps(data)}\n\n"

    async def respond(self, client: fastapi.Request) -> fastapi.Response:
        if self.chat.stream:
            return EventStream(self._stream())
        (output,) = await self.dispatcher.outputs([self.request], client)
        list(self.blocks.events(as_piece(output)))
        return json_response(self.whole(output))

    async def _stream(self) -> AsyncIterator[str]:
        yield "".join(map(self.written, self.first_events()))
        try:
            async with contextlib.aclosing(self.dispatcher.pieces([self.request], True)) as pieces:
                async for piece in pieces:
                    events = [e for each in self.blocks.events(piece) for e in self.events_of(each)]
                    events += self.last_events(piece.output) if piece.output else ()
                    if events:
                        yield "".join(map(self.written, events))
        except Refusal as refusal:
            yield self.written(self.error_event(refusal))
