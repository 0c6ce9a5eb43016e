"""/v1/tokenrail/query, by which tokenrail's own client gets what a local model would give it."""

import contextlib
import dataclasses
import json
from collections.abc import AsyncIterator, Iterator
from typing import Any

import fastapi
import pydantic

from tokenrail.engine.request import Request
from tokenrail.errors import RequestError, TokenrailError, describe
from tokenrail.models.remote import wire
from tokenrail.server.answers import EventStream
from tokenrail.server.bodies import MOST_LOGPROBS, MOST_STOPS, ChatFields
from tokenrail.server.dispatch import Dispatcher
from tokenrail.server.errors import Refusal, json_response
from tokenrail.tasks.driver import Task, only
from tokenrail.types.query import Query, Scoring
from tokenrail.types.results import Result


class QueryBody(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid")

    model: str | None = None
    format: int
    query: dict[str, Any]
    stream: bool = False


def advertisement(dispatcher: Dispatcher) -> dict[str, Any]:
    """What /v1/models adds to the model's entry, so that the client knows of the route."""
    abilities = dataclasses.asdict(dispatcher.model.abilities)
    if abilities["tuning"]:
        # With these, a client could tell whether some text was among the examples.
        abilities["tuning"]["texts"] = []
    return {wire.CARD_KEY: {"format": wire.FORMAT, **abilities}}


def query_route(dispatcher: Dispatcher) -> fastapi.APIRouter:
    router = fastapi.APIRouter(prefix="/v1")

    @router.post(wire.PATH, include_in_schema=False)
    async def answer(body: QueryBody, client: fastapi.Request) -> fastapi.Response:
        dispatcher.require_model(body.model)
        try:
            query = _query_of(dispatcher, body)
            if body.stream:
                return await _streamed(dispatcher, query, client)
            call = only(_result_of(query))
            result = await dispatcher.run_tasks(call, client, 1, "query", query.sampling.n)
        except TokenrailError as error:
            described = Refusal(str(error)).body()
            described["error"] |= wire.error_to_json(error)
            return json_response(described, 400)
        return json_response(wire.result_to_json(query, result))

    return router


def _query_of(dispatcher: Dispatcher, body: QueryBody) -> Query:
    """The query, if it is within what the other routes allow."""
    if body.format != wire.FORMAT:
        raise Refusal(f"This server takes queries of format {wire.FORMAT} only.", "format")
    try:
        query = wire.query_from_json(body.query)
    except RecursionError:
        raise Refusal("The request is nested too deeply. Flatten it.") from None
    options = ChatFields(chat_template_kwargs=dict(query.chat_template_kwargs or {}))
    options.template_options(dispatcher.settings.allow_chat_template)
    if (query.sampling.logprobs or 0) > MOST_LOGPROBS:
        raise Refusal(f"logprobs is above the limit of {MOST_LOGPROBS}. Ask for fewer.", "logprobs")
    if len(query.sampling.stop) > MOST_STOPS:
        raise Refusal(f"stop has more than {MOST_STOPS} strings. Give fewer.", "stop")
    most = dispatcher.settings.max_prompts
    if isinstance(query.goal, Scoring) and len(query.goal.labels) > most:
        raise Refusal(f"There are more than {most} labels (--max-prompts). Give fewer.", "query")
    if query.goal and (body.stream or query.sampling.n > 1):
        raise Refusal("A query with a goal has one output, which cannot be streamed.", "query")
    return query


@contextlib.contextmanager
def _blaming_the_query() -> Iterator[None]:
    """No Python type made the facts in this schema, so they may be malformed in any way."""
    try:
        yield
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise RequestError(f"The query is malformed: {describe(error)}.") from error


def _result_of(query: Query) -> Task[Result[Any]]:
    with _blaming_the_query():
        (result,) = yield [query]
    return result


async def _streamed(
    dispatcher: Dispatcher, query: Query, client: fastapi.Request
) -> fastapi.Response:
    def build() -> list[Request]:
        with _blaming_the_query():
            request = dispatcher.model.prepare(query)
        assert isinstance(request, Request)
        return [request]

    requests = await dispatcher.prepare(build, 1, query.sampling.n, client)

    async def events() -> AsyncIterator[str]:
        try:
            async with contextlib.aclosing(dispatcher.pieces(requests, is_streamed=True)) as pieces:
                async for piece in pieces:
                    yield f"data: {json.dumps(wire.piece_to_json(query, piece))}\n\n"
        except Refusal as refusal:
            yield f"data: {json.dumps(refusal.body())}\n\n"

    return EventStream(events())
