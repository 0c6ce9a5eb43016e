"""/v1/extract: one record for each text, as `LLM.extract` gives it."""

import asyncio
import dataclasses
import json
from typing import Any

import fastapi
import pydantic
from pydantic import Field

from tokenrail.server.bodies import ChatTemplateFields, SampledBody
from tokenrail.server.dispatch import Dispatcher
from tokenrail.tasks.example_quotes import misquote_warning
from tokenrail.tasks.extract import extract
from tokenrail.types.constraints import JsonSchema
from tokenrail.types.results import Output


class Example(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid")

    text: str
    record: Any


class ExtractBody(SampledBody, ChatTemplateFields):
    """The body of /v1/extract."""

    texts: str | list[str]
    record_schema: dict[str, Any] | pydantic.StrictBool = Field(alias="schema")
    examples: list[Example] | None = None
    instructions: str | None = None


def _as_json(output: Output[Any]) -> str:
    """One output as JSON. Its value is the model's own text, so no digit of a number is lost."""
    fields = {pointer: dataclasses.asdict(report) for pointer, report in output.fields.items()}
    rest = {"valid": output.valid, "error": output.error, "fields": fields}
    value = output.text if output.valid else "null"
    return f'{{"value": {value}, {json.dumps(rest).removeprefix("{")}'


def _warnings_about(body: ExtractBody) -> list[str]:
    """What `extract` warns a program of, as a client cannot see the server's own warnings."""
    schema = JsonSchema(body.record_schema).for_generation()
    examples = enumerate(body.examples or (), 1)
    found = (misquote_warning(schema, each.text, each.record, number) for number, each in examples)
    return list(filter(None, found))


def extract_routes(dispatcher: Dispatcher) -> fastapi.APIRouter:
    router = fastapi.APIRouter(prefix="/v1")

    @router.post("/extract")
    async def extract_records(body: ExtractBody, client: fastapi.Request) -> fastapi.Response:
        dispatcher.require_model(body.refuse_unsupported().model)
        texts = [body.texts] if isinstance(body.texts, str) else body.texts
        call = extract(
            dispatcher.model.abilities,
            texts,
            body.record_schema,
            examples=[(example.text, example.record) for example in body.examples or ()],
            instructions=body.instructions,
            chat_template_kwargs=body.template_options(dispatcher.settings.allow_chat_template),
            sampling=body.sampling_options(),
        )
        outputs = await dispatcher.run_tasks(call, client, len(texts), "texts")
        warnings = await asyncio.to_thread(_warnings_about, body) if body.examples else []
        rest = f', "warnings": {json.dumps(warnings)}' if warnings else ""
        content = f'{{"outputs": [{", ".join(map(_as_json, outputs))}]{rest}}}'
        return fastapi.Response(content, media_type="application/json")

    return router
