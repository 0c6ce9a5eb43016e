"""The routes of TRL's own server, which its client used up to release 1.10."""

from collections.abc import Callable
from typing import Any

import fastapi

from tokenrail.engine.request import Request
from tokenrail.reply import Reply
from tokenrail.server.bodies import RolloutBody, RolloutChatsBody, RolloutPromptsBody
from tokenrail.server.dispatch import Dispatcher
from tokenrail.server.errors import Refusal, json_response
from tokenrail.server.logprobs import alternatives, figure
from tokenrail.types.results import Logprob
from tokenrail.types.sampling import SamplingParams

_DEFAULT_TOKENS = 16
# Of both of TRL's protocols.
_WEIGHT_SYNC_PATHS = (
    *("get_tensor_parallel_size", "get_world_size", "init_communicator", "update_named_param"),
    *("close_communicator", "server_info", "init_weight_transfer_engine", "start_weight_update"),
    *("update_weights", "finish_weight_update"),
)


def trl_routes(dispatcher: Dispatcher) -> fastapi.APIRouter:
    router = fastapi.APIRouter()
    is_constrained = dispatcher.settings.logprobs_mode == "constrained"

    def candidates(entry: Logprob) -> list[Logprob]:
        top = alternatives(entry, is_constrained)
        return [*top, *([] if any(other.token_id == entry.token_id for other in top) else [entry])]

    async def roll_out(
        body: RolloutBody,
        inputs: list,
        build_one: Callable[[Any, Reply, SamplingParams], Request],
        client: fastapi.Request,
    ) -> fastapi.Response:
        def build() -> list[Request]:
            params = body.sampling(
                masks_alone=True, logprobs=body.logprobs, max_tokens=_DEFAULT_TOKENS
            )
            reply = Reply(body.constraint())
            return [build_one(each, reply, params) for each in inputs]

        requests = await dispatcher.prepare(build, len(inputs), body.n or 1, client)
        outputs = await dispatcher.outputs(requests, client)
        ranked = [list(map(candidates, output.logprobs or ())) for output in outputs]
        logprobs: Any = [
            [[figure(c, is_constrained) for c in place] for place in row] for row in ranked
        ]
        token_ids: Any = [[[c.token_id for c in place] for place in row] for row in ranked]
        if "logprobs" not in body.model_fields_set:
            # Clients before 0.29 do not send the field, and read one number for each token.
            logprobs = [[place[0] for place in row] for row in logprobs]
        elif body.logprobs is None:
            logprobs = token_ids = None
        return json_response(
            {
                "prompt_ids": [request.prompt for request in requests],
                "completion_ids": [output.token_ids for output in outputs],
                "logprobs": logprobs,
                "logprob_token_ids": token_ids,
            }
        )

    @router.post("/generate/")
    async def generate(body: RolloutPromptsBody, client: fastapi.Request) -> fastapi.Response:
        resolved, requests = body.resolved(), dispatcher.requests

        def build_one(prompt: Any, reply: Reply, params: SamplingParams) -> Request:
            ids = requests.encode(prompt, keep_last=resolved.truncate_prompt_tokens)
            return requests.build(ids, reply, params, prompt)

        return await roll_out(resolved, body.prompts, build_one, client)

    @router.post("/chat/")
    async def chat(body: RolloutChatsBody, client: fastapi.Request) -> fastapi.Response:
        options = body.template_options(dispatcher.settings.allow_chat_template)
        resolved, requests = body.resolved(), dispatcher.requests

        def build_one(messages: Any, reply: Reply, params: SamplingParams) -> Request:
            ids = requests.encode_chat(
                messages, body.tools, options, resolved.truncate_prompt_tokens
            )
            continued = requests.continued_text(messages, options, ids)
            return requests.build(ids, reply, params, messages, continued=continued)

        return await roll_out(resolved, body.messages, build_one, client)

    @router.post("/reset_prefix_cache")
    @router.post("/reset_prefix_cache/", include_in_schema=False)
    def reset_prefix_cache() -> dict[str, str]:
        dispatcher.model.reset_prefix_cache()
        return {"message": "The prefix cache is empty."}

    async def refuse_weight_sync() -> None:
        raise Refusal(
            "Weight sync over NCCL is not supported. Train in process with "
            "tokenrail.integrations.trl.rollout_func, as docs/training.md shows.",
            status=501,
        )

    for path in _WEIGHT_SYNC_PATHS:
        for route in (f"/{path}", f"/{path}/"):
            router.add_api_route(
                route, refuse_weight_sync, methods=["GET", "POST"], include_in_schema=False
            )
    return router
