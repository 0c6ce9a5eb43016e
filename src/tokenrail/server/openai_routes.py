"""/v1/chat/completions, /v1/completions and /v1/models."""

import dataclasses
import time
from typing import Any

import fastapi

from tokenrail.engine.request import Request
from tokenrail.models.local.requests import ChatOptions
from tokenrail.reply import Reply
from tokenrail.server.answers import ChatAnswer, CompletionAnswer
from tokenrail.server.bodies import ChatBody, CompletionBody, OpenAIBody
from tokenrail.server.dispatch import Dispatcher
from tokenrail.server.errors import Refusal
from tokenrail.server.query_route import advertisement

# The default of both OpenAI and vLLM, which is too short to be of use under a constraint.
_COMPLETION_TOKENS = 16


def _with_stop_ids(request: Request, body: OpenAIBody) -> Request:
    if not body.ignore_eos and not body.stop_token_ids:
        return request
    if request.compiled:
        name = "ignore_eos" if body.ignore_eos else "stop_token_ids"
        raise Refusal(f"{name} cannot be combined with a constraint or tools. Remove it.", name)
    default_ids = () if body.ignore_eos else request.stop_ids
    return dataclasses.replace(
        request, stop_ids=frozenset([*default_ids, *(body.stop_token_ids or ())])
    )


def chat_request(dispatcher: Dispatcher, body: ChatBody) -> Request:
    requests, tokenizer = dispatcher.requests, dispatcher.tokenizer
    if body.top_logprobs and not body.logprobs:
        raise Refusal("top_logprobs needs logprobs to be true.", "top_logprobs")
    if body.max_completion_tokens is not None:
        body.max_tokens = body.max_completion_tokens
    params = body.sampling(
        masks_alone=body.is_rollout, logprobs=(body.top_logprobs or 0) if body.logprobs else None
    )
    options = body.template_options(dispatcher.settings.allow_chat_template)
    if body.reasoning_effort is not None:
        if not tokenizer.family.format.think_close and body.reasoning_effort != "none":
            raise Refusal(
                "reasoning_effort is of no use to this model, which does not reason.",
                "reasoning_effort",
            )
        options = {
            "reasoning_effort": body.reasoning_effort,
            "enable_thinking": body.reasoning_effort != "none",
            **options,
        }
    options |= body.model_dump(
        include={"add_generation_prompt", "continue_final_message", "documents"}, exclude_none=True
    )
    is_parallel = body.parallel_tool_calls is not False
    chat = ChatOptions(
        body.tools, body.tool_choice, is_parallel, options, body.truncate_prompt_tokens
    )
    return _with_stop_ids(requests.of_chat(body.messages, body.constraint(), params, chat), body)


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
        built.append(_with_stop_ids(requests.build(ids, reply, params, prompt, may_heal), body))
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
            lambda: [chat_request(dispatcher, body)], 1, body.n or 1, client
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
