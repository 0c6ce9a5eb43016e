"""`extract`: probe a record's optional texts, and then have the model write the rest."""

import functools
import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from tokenrail.engine.request import Request
from tokenrail.errors import PromptTooLong, RequestError, TokenrailError
from tokenrail.grammar.quotes import Source
from tokenrail.grammar.recognizer import root_of
from tokenrail.grammar.reply import Reply
from tokenrail.grammar.schema.text_fields import TextField, record_shape, text_fields
from tokenrail.grammar.schema.validator import pointer_of
from tokenrail.models.local.requests import ChatOptions, RequestBuilder
from tokenrail.tasks import probes
from tokenrail.tasks.extract_prompt import ExtractPrompt
from tokenrail.tasks.generate import Steps, without_thinking
from tokenrail.tasks.probes import Verdict
from tokenrail.types.constraints import Constraint, JsonSchema
from tokenrail.types.results import FieldReport, Output, Result
from tokenrail.types.sampling import SamplingParams

# Each text has a grammar of its own while it is under way.
_TEXTS_AT_ONCE = 128


class Extraction:
    """What is the same for all the texts of one call."""

    def __init__(
        self,
        record: Any,
        examples: Any,
        instructions: str | None,
        template_options: Mapping[str, Any] | None,
        sampling: dict[str, Any],
    ) -> None:
        if isinstance(record, Constraint) and not isinstance(record, JsonSchema):
            raise RequestError(
                f"record is a {type(record).__name__}. Give a class or a JSON Schema, or use chat."
            )
        given = {name: value for name, value in sampling.items() if value is not None}
        given.setdefault("temperature", 0)
        self.params = SamplingParams(**given)
        if self.params.n > 1:
            raise RequestError("extract gives one output for each text. Leave n out.")
        schema = record if isinstance(record, JsonSchema) else JsonSchema(record)
        self.schema = schema.for_generation()
        self.prompt = ExtractPrompt(self.schema, examples, instructions)
        self.is_plain_record = _is_plain_record(self.schema)
        self.sharing = probes.sharing_fields(self.prompt.examples)
        self.template_options = (
            template_options if self.params.thinking_budget else without_thinking(template_options)
        )

    def steps(self, requests: RequestBuilder, texts: Any, seeds: list[int] | None = None) -> Steps:
        """With `seeds`, each text is sampled with its own."""
        texts = _as_list(texts)
        outputs: list[Output] = []
        for first in range(0, len(texts), _TEXTS_AT_ONCE):
            records = [
                _Record(self, requests, text, seeds[index] if seeds else self.params.seed)
                for index, text in enumerate(texts[first : first + _TEXTS_AT_ONCE], first)
            ]
            results = iter(
                (yield [probe for record in records for probe in record.probes.values()])
            )
            last = [record.last_request(results) for record in records]
            results = iter((yield list(filter(None, last))))
            outputs += [record.output(results) for record in records]
        return outputs


def extract(requests: RequestBuilder, texts: Any, *arguments: Any) -> Steps:
    """`arguments` are those of `Extraction`."""
    return (yield from Extraction(*arguments).steps(requests, texts))


class _Record:
    """One text on its way. Whatever is wrong with it ends it alone, as `_error`."""

    def __init__(
        self, job: Extraction, requests: RequestBuilder, text: str, seed: int | None
    ) -> None:
        self._job, self._requests, self._text = job, requests, text
        self._params = job.params.model_copy(update={"seed": seed})
        self._schema = job.schema
        self._error: str | None = None
        self._source: Source | None = None
        self.probes: dict[TextField, Request] = {}
        self._verdicts: dict[str, Verdict] = {}
        try:
            self._begin()
        except TokenrailError as error:
            self._fail(error)

    def _fail(self, error: TokenrailError) -> None:
        self._error, self.probes = str(error).rstrip("."), {}
        if isinstance(error, PromptTooLong):
            self._error = (
                f"the text is too long: with the fields and examples it has {error.count} tokens, "
                f"and the context (max_seq_len) holds {error.context} with the output; split the "
                "text, or use a model with a longer context"
            )

    def _begin(self) -> None:
        if not self._text.strip():
            raise RequestError("the text is empty")
        requests, question = self._requests, self._job.prompt.about(self._text)
        self._messages = [{"role": "user", "content": question}] if requests.has_chat else None
        if self._messages:
            prompt = requests.encode_chat(self._messages, None, self._job.template_options)
            prompt = prompt if requests.opens_reasoning(prompt) else requests.up_to_answer(prompt)
        else:
            prompt = requests.encode(question)
        requests.room_after(prompt)
        # A model that is about to reason gives its fields after that.
        if not self._job.is_plain_record or requests.opens_reasoning(prompt):
            return
        source = Source.of(self._text)
        root = root_of(self._schema, source)
        fields = list(text_fields(root))
        if not any(field.is_optional for field in fields):
            return
        self._source = source
        for field in fields:
            key = json.dumps(field.name, ensure_ascii=False)
            if field.value is None:
                self._verdicts[field.name] = Verdict(None, None, 1.0)
                continue
            self.probes[field] = requests.of_probe(
                prompt,
                f"{{{key}:" if self._messages else f" {{{key}:",
                probes.recognizer_for(field.value, source),
                self._params,
                functools.partial(probes.is_over, field, source),
            )

    def last_request(self, results: Iterator[Result]) -> Request | None:
        """It takes its probes' results from `results`."""
        outputs = {field: next(results).outputs[0] for field in self.probes}
        self._error = next((each.error for each in outputs.values() if each.error), self._error)
        if self._error:
            return None
        if self._source:
            self._verdicts |= probes.verdicts(outputs, self._source, self._job.sharing)
        # Each of these needs fewer tokens than the one before.
        for has_room in (True, False) if self._job.is_plain_record else ():
            try:
                return self._request(self._as_settled(has_room))
            except TokenrailError:
                continue
        self._verdicts = {}
        try:
            return self._request(self._schema)
        except TokenrailError as error:
            self._fail(error)
            return None

    def _request(self, schema: JsonSchema) -> Request:
        reply = Reply(schema).quoting(Source.of(self._text))
        if self._messages:
            options = ChatOptions(template_options=self._job.template_options)
            return self._requests.of_chat(self._messages, reply, self._params, options)
        return self._requests.of_prompt(
            f"{self._job.prompt.about(self._text)} ", reply, self._params
        )

    def _as_settled(self, has_room: bool) -> JsonSchema:
        """The schema with the probes' verdicts in it. If it has no other field, it needs no pass.

        With room, each field that may be null is written, as it is in the examples.
        """
        root = json.loads(self._schema.source)
        properties, required = root["properties"], dict.fromkeys(root.get("required", ()))
        for name in self._job.prompt.nullable if has_room else ():
            own = properties.get(name)
            if isinstance(own, dict) and own.get("default") is None:
                required[name] = None
        settled = {name: each for name, each in self._verdicts.items() if not each.is_open}
        for name, verdict in settled.items():
            if verdict.text or name in required:
                properties[name] = {"allOf": [properties[name], {"const": verdict.text}]}
                required[name] = None
            else:
                properties[name] = False
        whitespace = self._schema.whitespace
        if whitespace == "default" and not has_room:
            whitespace = "compact"
        elif whitespace == "default" and len(settled) == len(properties):
            whitespace = "spaced"
        source = json.dumps(root | ({"required": list(required)} if required else {}))
        return self._schema.replace(
            source=source, whitespace=whitespace, key_order="schema", is_one_off=bool(settled)
        )

    def output(self, results: Iterator[Result]) -> Output:
        if self._error:
            return Output("", [], "error", valid=False, error=self._error)
        output = next(results).outputs[0]
        for name, verdict in self._verdicts.items():
            if report := output.fields.get(pointer := pointer_of([name])[1:]):
                # A settled field is forced, so that its report has a confidence of 1.
                confidence = verdict.confidence * report.confidence
                span = report.span and (verdict.span or report.span)
                output.fields[pointer] = FieldReport(confidence, span, report.origin)
        return output


def _is_plain_record(schema: JsonSchema) -> bool:
    """Whether each field can be changed at the schema's top, with no effect on any other part."""
    shape, root = record_shape(root_of(schema)), json.loads(schema.source)
    is_referred_to = '"#"' in schema.source or '"#/properties/' in schema.source
    if shape is None or is_referred_to or "properties" not in root:
        return False
    return shape.indices.keys() <= root["properties"].keys()


def _as_list(texts: Any) -> list[str]:
    is_many = isinstance(texts, Iterable) and not isinstance(texts, str | bytes | Mapping)
    texts = list(texts) if is_many else [texts]
    for number, text in enumerate(texts, 1):
        if not isinstance(text, str):
            raise RequestError(f"Text {number} is a {type(text).__name__}. Give strings.")
    return texts
