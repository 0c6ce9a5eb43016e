"""/v1/extract: one record for each text, as `LLM.extract` gives it."""

import asyncio
import dataclasses
import json
from typing import Any, Literal

import fastapi
import pydantic
from pydantic import Field

from tokenrail.server.bodies import ChatTemplateFields, SampledBody
from tokenrail.server.dispatch import Dispatcher
from tokenrail.tasks.example_quotes import misquote_warnings
from tokenrail.tasks.extract import extract
from tokenrail.tasks.tuned import tuning_warning
from tokenrail.types.constraints import JsonSchema
from tokenrail.types.document import Document
from tokenrail.types.results import Output
from tokenrail.types.tuning import Tuning


class Example(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid")

    text: str
    record: Any


class ImageUrl(pydantic.BaseModel):
    url: str


class ImagePart(pydantic.BaseModel):
    """An image in place of a text, as in OpenAI's chat completions."""

    type: Literal["image_url"]
    image_url: ImageUrl


class ExtractBody(SampledBody, ChatTemplateFields):
    """The body of /v1/extract."""

    texts: str | list[str | ImagePart]
    record_schema: dict[str, Any] | pydantic.StrictBool = Field(alias="schema")
    examples: list[Example] | None = None
    instructions: str | None = None


def _pictured(part: ImagePart) -> Document:
    return Document("", pictured=part.image_url.url)


def _as_json(output: Output[Any], given: str | ImagePart) -> str:
    """One output as JSON. Its value is the model's own text, so no digit of a number is lost."""
    fields = {pointer: dataclasses.asdict(report) for pointer, report in output.fields.items()}
    rest = {"valid": output.valid, "error": output.error, "fields": fields}
    if isinstance(given, ImagePart):
        rest["source"] = output.source
    value = output.text if output.valid else "null"
    return f'{{"value": {value}, {json.dumps(rest).removeprefix("{")}'


def _warnings_about(body: ExtractBody, tuning: Tuning | None) -> list[str]:
    """What `extract` warns a program of, as a client cannot see the server's own warnings."""
    schema = JsonSchema(body.record_schema).for_generation()
    examples = [(example.text, example.record) for example in body.examples or ()]
    warning = tuning and tuning_warning(tuning, schema, bool(examples or body.instructions))
    return misquote_warnings(schema, examples) + ([warning] if warning else [])


def extract_routes(dispatcher: Dispatcher) -> fastapi.APIRouter:
    router = fastapi.APIRouter(prefix="/v1")

    @router.post("/extract")
    async def extract_records(body: ExtractBody, client: fastapi.Request) -> fastapi.Response:
        dispatcher.require_model(body.refuse_unsupported().model)
        texts = [body.texts] if isinstance(body.texts, str) else body.texts
        call = extract(
            dispatcher.model.abilities,
            [each if isinstance(each, str) else _pictured(each) for each in texts],
            body.record_schema,
            examples=[(example.text, example.record) for example in body.examples or ()],
            instructions=body.instructions,
            chat_template_kwargs=body.template_options(dispatcher.settings.allow_chat_template),
            sampling=body.sampling_options(),
        )
        outputs = await dispatcher.run_tasks(call, client, len(texts), "texts")
        tuning = dispatcher.model.abilities.tuning
        may_warn = body.examples or tuning
        warnings = await asyncio.to_thread(_warnings_about, body, tuning) if may_warn else []
        rest = f', "warnings": {json.dumps(warnings)}' if warnings else ""
        content = f'{{"outputs": [{", ".join(map(_as_json, outputs, texts))}]{rest}}}'
        return fastapi.Response(content, media_type="application/json")

    return router
