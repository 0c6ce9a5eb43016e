"""The routes under /v1/messages."""

import functools

import fastapi

from tokenrail.server.anthropic.answer import MessagesAnswer
from tokenrail.server.anthropic.body import MessagesBody
from tokenrail.server.bodies import json_bytes, parsed
from tokenrail.server.chat import chat_request, count_tokens
from tokenrail.server.content import Data
from tokenrail.server.dispatch import Dispatcher


def _body_of(dispatcher: Dispatcher, data: bytes) -> MessagesBody:
    _, body = parsed(MessagesBody, data)
    dispatcher.require_model(body.model)
    return body


def _answer_to(dispatcher: Dispatcher, data: bytes) -> tuple[MessagesAnswer, bool]:
    """Also return whether it is to be streamed."""
    body = _body_of(dispatcher, data)
    request = chat_request(dispatcher, body, conversation := body.conversation())
    body.require_no_shortening(len(request.prompt), conversation.messages)
    return MessagesAnswer(dispatcher, request, body), bool(body.stream)


def _length_of(dispatcher: Dispatcher, data: bytes) -> int:
    body = _body_of(dispatcher, data)
    return count_tokens(dispatcher, body, body.conversation())


def anthropic_routes(dispatcher: Dispatcher) -> fastapi.APIRouter:
    router = fastapi.APIRouter(prefix="/v1/messages")

    @router.post("")
    async def respond(client: fastapi.Request) -> fastapi.Response:
        build = functools.partial(_answer_to, dispatcher, await json_bytes(client))
        answer, is_streamed = await dispatcher.prepare(build, 1, 1, client)
        return await answer.respond(client, is_streamed)

    @router.post("/count_tokens")
    async def count(client: fastapi.Request) -> Data:
        length = functools.partial(_length_of, dispatcher, await json_bytes(client))
        return {"input_tokens": await dispatcher.prepare(length, 1, 1, client)}

    return router
