"""`extract`: decide a record's choices, probe its optional texts, and have the rest written."""

import dataclasses
import itertools
import json
import math
from collections.abc import Iterable, Mapping
from typing import Any

from tokenrail.convert.subschemas import REFERENCES, subschemas
from tokenrail.errors import MustReason, PromptTooLong, RequestError, TokenrailError, reason_of
from tokenrail.grammar.quotes import Source
from tokenrail.grammar.recognizer import root_of
from tokenrail.grammar.schema.text_fields import record_shape, text_fields
from tokenrail.grammar.schema.validator import pointer_of
from tokenrail.models.base import Abilities
from tokenrail.tasks import probes
from tokenrail.tasks.decide import Decider
from tokenrail.tasks.driver import Call, Task
from tokenrail.tasks.extract_choices import ChoiceField, Chosen, choice_fields, chosen, whole_choice
from tokenrail.tasks.extract_prompt import ExtractPrompt
from tokenrail.tasks.inputs import listed, without_thinking
from tokenrail.tasks.probes import Verdict
from tokenrail.types.constraints import Constraint, JsonSchema
from tokenrail.types.document import Document
from tokenrail.types.query import Probe, Query
from tokenrail.types.results import Output
from tokenrail.types.sampling import SamplingParams

# A small model picks a field's label far better from a prompt that asks for nothing else. That
# reads the text again, so it is only for a text of up to this many characters.
_SHORT_TEXT = 500


def extract(
    abilities: Abilities, texts: Any, record: Any, **options: Any
) -> Call[list[Output[Any]]]:
    """One output for each text. `options` are those of `Extraction`."""
    extraction = Extraction(record, **options)
    texts = _texts(texts)
    if extraction.has_choices and len(texts) > 1:
        yield [extraction.measure_priors(abilities, texts)]
    outcomes = yield [extraction.task(abilities, text) for text in texts]
    return [_failed(each.error) if each.error else each.unwrap() for each in outcomes]


def _texts(given: Any) -> list[str]:
    texts = listed(given, "texts")
    # A column of a table has None or NaN where a cell is empty, which is that row's fault alone.
    if hasattr(given, "dtype") or hasattr(given, "type"):
        texts = ["" if _is_missing(text) else text for text in texts]
    for number, text in enumerate(texts, 1):
        if not isinstance(text, str):
            raise RequestError(f"Text {number} is a {type(text).__name__}. Give strings.")
    return texts


def _is_missing(cell: Any) -> bool:
    is_nan = isinstance(cell, float) and math.isnan(cell)
    return cell is None or is_nan or type(cell).__name__ == "NAType"


def _failed(error: Exception) -> Output[Any]:
    reason = reason_of(error).rstrip(".")
    if isinstance(error, PromptTooLong):
        reason = (
            f"the text is too long: with the fields and examples it has {error.count} tokens, "
            f"and the context (max_seq_len) holds {error.context} with the output; split the "
            "text, or use a model with a longer context"
        )
    return Output("", [], "error", valid=False, error=reason)


class Extraction:
    """What is the same for all the texts of one call. Bad input raises when it is made."""

    def __init__(
        self,
        record: Any,
        examples: Any = None,
        instructions: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        sampling: Mapping[str, Any] | None = None,
    ) -> None:
        if isinstance(record, Constraint) and not isinstance(record, JsonSchema):
            raise RequestError(
                f"record is a {type(record).__name__}. Give a class, a Literal or a JSON Schema, "
                "or use chat."
            )
        given = {name: value for name, value in (sampling or {}).items() if value is not None}
        self._params = SamplingParams(**{"temperature": 0, **given})
        if self._params.n > 1:
            raise RequestError("extract gives one output for each text. Leave n out.")
        schema = record if isinstance(record, JsonSchema) else JsonSchema(record)
        self._schema = schema.for_generation()
        self._prompt = ExtractPrompt(self._schema, examples, instructions)
        self._is_plain_record = _is_plain_record(self._schema)
        self._text_fields = list(text_fields(root_of(self._schema)))
        self._sharing = probes.sharing_fields(self._prompt.examples)
        self._template_options = chat_template_kwargs
        if not self._params.thinking_budget:
            self._template_options = without_thinking(chat_template_kwargs)
        self._choices = self._find_choices(instructions)
        questions = [question for field in self._choices for question in field.questions]
        self._decider = self._short_decider = Decider(questions, self._template_options)
        if any(field.alone for field in self._choices):
            asked = ([each.alone] if each.alone else each.questions for each in self._choices)
            self._short_decider = Decider([*itertools.chain(*asked)], self._template_options)

    def _find_choices(self, instructions: str | None) -> list[ChoiceField]:
        params, options = self._params, self._template_options
        may_reason = not isinstance(options, Mapping) or options.get("enable_thinking") is not False
        # Scoring draws no token, so it could honour none of these.
        if params.temperature or params.logit_bias or may_reason:
            return []
        if self._is_plain_record:
            return list(choice_fields(self._schema, self._prompt, instructions))
        whole = whole_choice(self._schema, self._prompt, instructions)
        return [whole] if whole and params.logprobs is None else []

    @property
    def has_choices(self) -> bool:
        return bool(self._choices)

    def measure_priors(self, abilities: Abilities, texts: Iterable[str] = ()) -> Task[None]:
        """Ask the model once for what each text would otherwise have to. Without `texts`, any."""
        needed = [*map(self._decider_for, texts)] or [self._decider, self._short_decider]
        for decider in dict.fromkeys(needed):
            yield from decider.measure_priors(abilities)

    def _decider_for(self, text: str) -> Decider:
        return self._short_decider if len(text) <= _SHORT_TEXT else self._decider

    def task(
        self, abilities: Abilities, given: str | Document, seed: int | None = None
    ) -> Task[Output[Any]]:
        """Extract from one text. `seed` takes the place of the call's own."""
        document = Document(given) if isinstance(given, str) else given
        try:
            output = yield from self._record(abilities, document.text, seed)
        except TokenrailError as error:
            output = _failed(error)
        output.source = document.text
        for pointer, report in output.fields.items():
            if report.span and (page := document.page_at(report.span[0])):
                output.fields[pointer] = dataclasses.replace(report, page=page)
        return output

    def _record(self, abilities: Abilities, text: str, seed: int | None) -> Task[Output[Any]]:
        if not text.strip():
            raise RequestError("the text is empty")
        params = self._params if seed is None else self._params.model_copy(update={"seed": seed})
        query = Query(
            [{"role": "user", "content": self._prompt.about(text)}],
            is_chat=True,
            constraint=self._schema,
            sampling=params,
            chat_template_kwargs=self._template_options,
            source=text,
            is_from_task=True,
        )
        choices = yield from self._choose(abilities, text, params)
        if choices and not self._is_plain_record:
            return self._output_with(choices[0])
        # With no mask to hold a model to it, a tighter schema would only fail good records.
        if not (self._is_plain_record and (abilities.can_probe or choices)):
            return (yield from _output_of(query))
        verdicts = (yield from self._probe(query, text)) if abilities.can_probe else {}
        # Each of these needs fewer tokens than the one before.
        for has_room in (True, False):
            schema = self._as_settled(choices, verdicts, has_room)
            try:
                output = yield from _output_of(dataclasses.replace(query, constraint=schema))
            except PromptTooLong:
                raise
            except TokenrailError:
                continue
            return _with_verdicts(_with_choices(output, choices), verdicts)
        return (yield from _output_of(query))

    def _choose(
        self, abilities: Abilities, text: str, params: SamplingParams
    ) -> Task[list[Chosen]]:
        """Decide the choices. A model that cannot score writes any but a lone label as JSON."""
        if not self._choices:
            return []
        if self._is_plain_record or self._choices[0].labels:
            decisions = yield from self._decider_for(text).score(abilities, text)
        else:
            decisions = yield from self._decider.decide(abilities, text, params)
        return chosen(self._choices, decisions) if decisions else []

    def _output_with(self, whole: Chosen) -> Output[Any]:
        """The output of a record that is decided as a whole, for which no token was written."""
        text = json.dumps(whole.value, ensure_ascii=False)
        try:
            value = self._schema.value_of(text)
        except ValueError as error:
            return Output(text, [], "stop", valid=False, error=" ".join(str(error).split()))
        return Output(text, [], "stop", valid=True, value=value, fields=whole.reports)

    def _probe(self, query: Query, text: str) -> Task[dict[str, Verdict]]:
        """Ask for each text field on its own, if any of them is optional."""
        fields = self._text_fields
        if not any(field.is_optional for field in fields):
            return {}
        try:
            results = yield [
                dataclasses.replace(
                    query,
                    goal=Probe(field.name, probes.LEAST_LIKELY),
                    beginning=f"{{{json.dumps(field.name, ensure_ascii=False)}:",
                )
                for field in fields
            ]
        except MustReason:
            # A model that is about to reason gives its fields after that.
            return {}
        outputs = {field: result.outputs[0] for field, result in zip(fields, results, strict=True)}
        for output in outputs.values():
            if output.error:
                raise RequestError(output.error)
        absent = {f.name: Verdict(None, None, 1.0) for f in fields if not outputs[f].logprobs}
        written = {field: output for field, output in outputs.items() if output.logprobs}
        return absent | probes.verdicts(written, Source.of(text), self._sharing)

    def _as_settled(
        self, choices: list[Chosen], verdicts: dict[str, Verdict], has_room: bool
    ) -> JsonSchema:
        """The schema with the choices and verdicts in it. With no other field, it needs no pass.

        With room, each field that may be null is written, as it is in the examples.
        """
        root = json.loads(self._schema.source)
        properties, required = root["properties"], dict.fromkeys(root.get("required", ()))
        for name in self._prompt.nullable if has_room else ():
            field = properties.get(name)
            if isinstance(field, dict) and field.get("default") is None:
                required[name] = None
        settled = {name: each.text for name, each in verdicts.items() if not each.is_open}
        for field, value, _ in choices:
            assert field.name is not None
            settled[field.name] = value
            if field.is_nullable:
                # Left out, it would take its default.
                required[field.name] = None
        for name, value in settled.items():
            if value is not None or name in required:
                properties[name] = {"allOf": [properties[name], {"const": value}]}
                required[name] = None
            else:
                properties[name] = False
        if settled and all(each is False for each in properties.values()):
            # A schema whose properties are all `false` lists no keys, and would let in any.
            root["properties"] = {name: {"not": {}} for name in properties}
        whitespace = self._schema.whitespace
        if whitespace == "default" and not has_room:
            whitespace = "compact"
        elif whitespace == "default" and len(settled) == len(properties):
            whitespace = "spaced"
        source = json.dumps(root | ({"required": list(required)} if required else {}))
        return self._schema.replace(
            source=source, whitespace=whitespace, key_order="schema", is_one_off=bool(settled)
        )


def _output_of(query: Query) -> Task[Output[Any]]:
    (result,) = yield [query]
    return result.outputs[0]


def _with_choices(output: Output[Any], choices: list[Chosen]) -> Output[Any]:
    """Put the decisions' reports in place of those of the tokens that were forced for them."""
    for choice in choices:
        output.fields |= {key: each for key, each in choice.reports.items() if key in output.fields}
    return output


def _with_verdicts(output: Output[Any], verdicts: dict[str, Verdict]) -> Output[Any]:
    """Put the probes' confidences and spans into the fields' reports."""
    for name, verdict in verdicts.items():
        pointer = pointer_of([name])[1:]
        if report := output.fields.get(pointer):
            # A settled field is forced, so that its own report has a confidence of 1 or none.
            written = 1.0 if report.confidence is None else report.confidence
            output.fields[pointer] = dataclasses.replace(
                report,
                confidence=verdict.confidence * written,
                span=report.span and (verdict.span or report.span),
            )
    return output


def _is_plain_record(schema: JsonSchema) -> bool:
    """Whether each field can be changed at the schema's top, with no effect on any other part."""
    shape, root = record_shape(root_of(schema)), json.loads(schema.source)
    if shape is None or "properties" not in root or _refers_to_its_top(root):
        return False
    return shape.indices.keys() <= root["properties"].keys()


def _refers_to_its_top(root: Any) -> bool:
    """Whether some reference in a schema leads to the whole of it, or into one of its fields."""
    targets = [str(each.get(keyword)) for each in subschemas(root) for keyword in REFERENCES]
    return any(target == "#" or target.startswith("#/properties/") for target in targets)
