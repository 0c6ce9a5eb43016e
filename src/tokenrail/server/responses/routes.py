"""The routes under /v1/responses."""

import functools
import json
import re
from typing import NamedTuple

import fastapi

from tokenrail.engine.request import Request
from tokenrail.errors import PromptTooLong, RequestError
from tokenrail.server.block_answer import event_text
from tokenrail.server.bodies import json_bytes, parsed
from tokenrail.server.chat import Conversation, chat_request, count_tokens
from tokenrail.server.content import Data
from tokenrail.server.dispatch import Dispatcher
from tokenrail.server.errors import Refusal, json_response
from tokenrail.server.responses.answer import ResponsesAnswer, begun_response, failed_event
from tokenrail.server.responses.body import ResponsesBody
from tokenrail.server.responses.history import ITEMS, messages_in, truncated, whole_input
from tokenrail.server.responses.items import AddedTools, FoundTools, Item
from tokenrail.server.responses.store import ResponseStore, Stored
from tokenrail.server.responses.tools import Toolbox
from tokenrail.types.sampling import DEFAULT_MAX_TOKENS

# A conversation may grow to so many times the largest body.
_STORED_BODIES = 4
# Truncation leaves at most this share of the context for the output.
_OUTPUT_SHARE = 0.25


class _Asked(NamedTuple):
    """A request, with all that it refers to."""

    sent: Data
    body: ResponsesBody
    items: list[Item]
    toolbox: Toolbox
    conversation: Conversation


def _read(dispatcher: Dispatcher, store: ResponseStore, data: bytes) -> _Asked:
    sent, body = parsed(ResponsesBody, data)
    dispatcher.require_model(body.model)
    items = whole_input(body, store, _STORED_BODIES * dispatcher.settings.max_body_bytes)
    with_tools = (item for item in items if isinstance(item, AddedTools | FoundTools))
    toolbox = Toolbox(body.tools or (), (tool for item in with_tools for tool in item.tools))
    choice = toolbox.chosen(body.tool_choice)
    return _Asked(
        sent, body, items, toolbox, Conversation(messages_in(body, items), toolbox.tools, choice)
    )


def _request_for(
    dispatcher: Dispatcher, body: ResponsesBody, conversation: Conversation
) -> Request:
    def build(messages: list[Data]) -> Request:
        return chat_request(dispatcher, body, conversation._replace(messages=messages))

    room = min(
        int(dispatcher.requests.context * _OUTPUT_SHARE), body.max_tokens or DEFAULT_MAX_TOKENS
    )
    try:
        is_cut = body.truncation == "auto"
        request = (
            truncated(conversation.messages, build, room)
            if is_cut
            else build(conversation.messages)
        )
    except PromptTooLong:
        raise
    except RequestError as error:
        raise Refusal(re.sub(r"\bmax_tokens\b", "max_output_tokens", str(error))) from None
    body.require_no_compaction(len(request.prompt))
    return request


def _answer_to(
    dispatcher: Dispatcher, store: ResponseStore, data: bytes
) -> tuple[ResponsesAnswer, bool]:
    """Also return whether it is to be streamed."""
    sent, body, items, toolbox, conversation = _read(dispatcher, store, data)
    request = _request_for(dispatcher, body, conversation)
    given = (
        None
        if body.store is False
        else json.dumps(ITEMS.dump_python(items, exclude_none=True)).encode()
    )

    def keep(response: Data) -> bool:
        return given is not None and store.add(given, response)

    return ResponsesAnswer(dispatcher, request, sent, toolbox, keep), bool(body.stream)


def _failed_stream(dispatcher: Dispatcher, error: PromptTooLong) -> fastapi.Response:
    """Codex CLI compacts its history on this event, and gives up on a status of 400."""
    begun = begun_response(dispatcher.settings.served_model_name, {})
    event = failed_event(begun, Refusal.of(error)) | {"sequence_number": 0}
    return fastapi.Response(event_text(event), media_type="text/event-stream")


def responses_routes(dispatcher: Dispatcher) -> fastapi.APIRouter:
    router, settings = fastapi.APIRouter(prefix="/v1/responses"), dispatcher.settings
    store = ResponseStore(settings.max_stored_bytes, settings.stored_seconds)

    def stored(response_id: str) -> Stored:
        if not (found := store.response(response_id)):
            raise Refusal(
                f"No response {response_id!r:.80} is stored. It may have expired.", status=404
            )
        return found

    @router.post("")
    async def respond(client: fastapi.Request) -> fastapi.Response:
        build = functools.partial(_answer_to, dispatcher, store, await json_bytes(client))
        try:
            answer, is_streamed = await dispatcher.prepare(build, 1, 1, client)
        except PromptTooLong as error:
            if client.headers.get("originator", "").startswith("codex"):
                return _failed_stream(dispatcher, error)
            raise
        return await answer.respond(client, is_streamed)

    @router.post("/input_tokens")
    async def count(client: fastapi.Request) -> Data:
        data = await json_bytes(client)

        def length() -> int:
            asked = _read(dispatcher, store, data)
            return count_tokens(dispatcher, asked.body, asked.conversation)

        return {
            "object": "response.input_tokens",
            "input_tokens": await dispatcher.prepare(length, 1, 1, client),
        }

    @router.get("/{response_id}")
    async def retrieve(response_id: str, stream: bool = False) -> fastapi.Response:
        if stream:
            raise Refusal("stream cannot replay a stored response. Leave it out.", "stream")
        return fastapi.Response(stored(response_id).response, media_type="application/json")

    @router.delete("/{response_id}")
    async def delete(response_id: str) -> fastapi.Response:
        stored(response_id)
        store.remove(response_id)
        return json_response({"id": response_id, "object": "response.deleted", "deleted": True})

    return router
