"""/v1/chat/completions, /v1/completions and /v1/models."""

import time
from typing import Any

import fastapi

from tokenrail.engine.request import Request
from tokenrail.reply import Reply
from tokenrail.server.answers import ChatAnswer, CompletionAnswer
from tokenrail.server.bodies import ChatBody, CompletionBody
from tokenrail.server.chat import Conversation, chat_request, with_stop_ids
from tokenrail.server.dispatch import Dispatcher
from tokenrail.server.errors import Refusal
from tokenrail.server.query_route import advertisement

# The default of both OpenAI and vLLM, which is too short to be of use under a constraint.
_COMPLETION_TOKENS = 16


def _conversation_in(body: ChatBody) -> Conversation:
    for index, message in enumerate(body.messages):
        content = message.get("content")
        parts = content if isinstance(content, list) and message.get("role") != "tool" else []
        kinds = [part.get("type") for part in parts if isinstance(part, dict)]
        for kind in [*kinds, "audio" if message.get("audio") else None]:
            if kind in ("file", "input_audio", "audio"):
                raise Refusal(
                    f"messages.{index} has {kind}, which no model here takes. Send text parts.",
                    f"messages.{index}",
                )
    return Conversation(body.messages, body.tools, body.tool_choice)


def _completion_requests(
    dispatcher: Dispatcher, body: CompletionBody, prompts: list[Any]
) -> list[Request]:
    requests, reply = dispatcher.requests, Reply(body.constraint())
    default_tokens = None if reply.constraint and not body.is_rollout else _COMPLETION_TOKENS
    if body.is_echo_alone:
        body = body.model_copy(update={"max_tokens": 1})
    params = body.sampling(
        masks_alone=body.is_rollout, logprobs=body.logprobs, max_tokens=default_tokens
    )
    built = []
    for prompt in prompts:
        ids = requests.encode(prompt, body.add_special_tokens, body.truncate_prompt_tokens)
        may_heal = isinstance(prompt, str)
        built.append(with_stop_ids(requests.build(ids, reply, params, prompt, may_heal), body))
    return built


def openai_routes(dispatcher: Dispatcher) -> fastapi.APIRouter:
    router = fastapi.APIRouter(prefix="/v1")
    name = dispatcher.settings.served_model_name
    card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "tokenrail"}
    card |= advertisement(dispatcher)

    @router.get("/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [card]}

    @router.get("/models/{model:path}")
    async def one_model(model: str) -> dict[str, Any]:
        dispatcher.require_model(model)
        return card

    @router.post("/chat/completions")
    async def chat(body: ChatBody, client: fastapi.Request) -> fastapi.Response:
        dispatcher.require_model(body.refuse_unsupported().model)
        requests = await dispatcher.prepare(
            lambda: [chat_request(dispatcher, body, _conversation_in(body))], 1, body.n or 1, client
        )
        return await ChatAnswer(dispatcher, body, requests).respond(client)

    @router.post("/completions")
    async def complete(body: CompletionBody, client: fastapi.Request) -> fastapi.Response:
        dispatcher.require_model(body.refuse_unsupported().model)
        is_one = isinstance(body.prompt, str) or any(
            isinstance(first, int) for first in body.prompt[:1]
        )
        prompts = [body.prompt] if is_one else list(body.prompt)
        requests = await dispatcher.prepare(
            lambda: _completion_requests(dispatcher, body, prompts),
            len(prompts),
            body.n or 1,
            client,
        )
        return await CompletionAnswer(dispatcher, body, requests).respond(client)

    return router
