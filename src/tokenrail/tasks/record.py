"""Read one record from a text that fits the context: find its fields, and have the rest written."""

import dataclasses
import json
from collections.abc import Callable, Iterator
from typing import Any

from tokenrail.convert.subschemas import REFERENCES, subschemas
from tokenrail.errors import PromptTooLong, TokenrailError
from tokenrail.grammar.recognizer import root_of
from tokenrail.grammar.schema.field_list import description_of
from tokenrail.grammar.schema.text_fields import list_shape, may_be, record_shape
from tokenrail.tasks.driver import Task, together
from tokenrail.tasks.extract_choices import Choices
from tokenrail.tasks.extract_prompt import ExtractPrompt
from tokenrail.tasks.finders import Finders
from tokenrail.tasks.findings import (
    Field,
    FieldGroup,
    Finder,
    Finding,
    Place,
    as_json,
    fields_of,
    reports_under,
)
from tokenrail.types.constraints import JsonSchema
from tokenrail.types.messages import Message
from tokenrail.types.query import Query
from tokenrail.types.results import FieldReport, Output
from tokenrail.types.sampling import DEFAULT_MAX_TOKENS

Findings = dict[str, Finding]


def top_fields(schema: JsonSchema) -> list[Field]:
    """The fields that can be changed at the schema's top, with no effect on any other part."""
    node, root = root_of(schema), json.loads(schema.source)
    if not isinstance(root, dict) or _refers_to_its_top(root):
        return []
    if shape := record_shape(node):
        is_plain = "properties" in root and shape.indices.keys() <= root["properties"].keys()
        return fields_of(shape) if is_plain else []
    return [Field("", node, may_be(node, "null"))] if list_shape(node) else []


def _refers_to_its_top(root: Any) -> bool:
    """Whether some reference in a schema leads to the whole of it, or into one of its fields."""
    targets = [str(each.get(keyword)) for each in subschemas(root) for keyword in REFERENCES]
    return any(target == "#" or target.startswith("#/properties/") for target in targets)


class RecordReader:
    """Reads records of one schema. A `finder` takes the place of the usual ones."""

    def __init__(
        self,
        schema: JsonSchema,
        prompt: ExtractPrompt,
        choices: Choices | None,
        instructions: str | None,
        finder: Callable[[FieldGroup], Finder] = Finders,
    ) -> None:
        self._prompt, self._choices = prompt, choices
        self._is_object = record_shape(root_of(schema)) is not None
        self._chosen = choices.names if choices else []
        fields = [field for field in top_fields(schema) if field.name not in self._chosen]
        said = "\n\n".join(filter(None, [description_of(root_of(schema)), instructions]))
        self._finder, self._group = finder, FieldGroup(fields, (), prompt.examples, said or None)
        self._finders = finder(self._group)
        self._lone_finders: dict[str, Finder] = {}
        # One window of a text need not have what the whole record requires.
        self._asked_schema = loosened(schema, {field.name for field in fields})

    def messages_about(self, text: str) -> list[Message]:
        return [{"role": "user", "content": self._prompt.about(text)}]

    def read(self, place: Place) -> Task[Output[Any]]:
        """The record that `place.query` asks for, under that query's schema."""
        query, schema = place.query, place.query.constraint
        assert isinstance(schema, JsonSchema)
        if self._choices and (whole := (yield from self._choices.of_whole(place))):
            return output_of_text(schema, as_json(whole.value), whole.reports)
        asked = self._for_finders(place)
        choosing = [self._choices.find(asked)] if self._choices else []
        *decided, found = yield from together([*choosing, self._finders.find(asked)])
        chosen = decided[0] if decided else {}
        # With no mask to hold a model to it, a tighter schema would only fail good records.
        has_mask = place.abilities.can_probe or place.abilities.can_score
        is_tightened = chosen or (self._finders.names and has_mask)
        for findings, has_room in _attempts(chosen | found) if is_tightened else ():
            try:
                (result,) = yield [self._under(query, schema, findings, has_room)]
            except PromptTooLong:
                raise
            except TokenrailError:
                continue
            return self._with_reports(result.outputs[0], findings)
        (result,) = yield [query]
        return self._with_reports(result.outputs[0], {} if is_tightened else found)

    def find_alone(self, place: Place, name: str) -> Task[Any]:
        """The value of one field at the top, or None unless its finder settles it."""
        if name not in self._lone_finders:
            fields = [field for field in self._group.fields if field.name == name]
            self._lone_finders[name] = self._finder(self._group._replace(fields=fields))
        finding = (yield from self._lone_finders[name].find(self._for_finders(place))).get(name)
        return finding.rule.get("const") if finding and finding.is_settled else None

    def _for_finders(self, place: Place) -> Place:
        return dataclasses.replace(
            place,
            query=dataclasses.replace(place.query, constraint=self._asked_schema),
            before="{" if self._is_object else "",
        )

    def _under(self, query: Query, schema: JsonSchema, findings: Findings, has_room: bool) -> Query:
        """The query with the findings in its schema. If they settle it all, it needs no pass."""
        root = json.loads(schema.source)
        if self._is_object:
            self._tighten(root, findings, has_room)
        elif findings:
            root["allOf"] = [*root.get("allOf", ()), findings[""].rule]
        settled = sum(each.is_settled for each in findings.values())
        has_items = any(each.shortened for each in findings.values())
        whitespace = schema.whitespace
        if whitespace == "default" and not has_room:
            whitespace = "compact"
        elif whitespace == "default" and (
            has_items or settled == len(root.get("properties", [""]))
        ):
            whitespace = "spaced"
        rules = [each.rule for each in findings.values() if each.rule is not True]
        tighter = schema.replace(
            source=json.dumps(root),
            whitespace=whitespace,
            key_order="schema",
            is_one_off=bool(rules),
        )
        params = query.sampling
        if params.max_tokens is None and (size := _size_of_lists(findings)):
            # The default budget is for a record with short lists. No token is smaller than a byte.
            params = params.model_copy(update={"max_tokens": DEFAULT_MAX_TOKENS + size})
        return dataclasses.replace(query, constraint=tighter, sampling=params)

    def _tighten(self, root: dict[str, Any], findings: Findings, has_room: bool) -> None:
        """With room, each field that may be null is written, as it is in the examples."""
        properties, required = root["properties"], dict.fromkeys(root.get("required", ()))
        for name in self._prompt.nullable:
            field = properties.get(name)
            is_null_by_default = isinstance(field, dict) and field.get("default") is None
            # Left out, a choice of null would take its default.
            if (has_room and is_null_by_default) or (name in findings and name in self._chosen):
                required[name] = None
        for name, finding in findings.items():
            if finding.is_absent and name not in required:
                properties[name] = False
            elif finding.rule is not True:
                properties[name] = {"allOf": [properties[name], finding.rule]}
                required |= {name: None} if finding.is_present else {}
        if findings and all(each is False for each in properties.values()):
            # A schema whose properties are all `false` lists no keys, and would let in any.
            root["properties"] = {name: {"not": {}} for name in properties}
        root |= {"required": list(required)} if required else {}

    def _with_reports(self, output: Output[Any], findings: Findings) -> Output[Any]:
        """Put the findings' reports in place of those of the tokens that were forced for them."""
        record = json.loads(output.text) if output.valid else {}
        for name, finding in findings.items() if output.valid else ():
            if not self._is_object:
                reports = finding.reports(record)
            elif name in record:
                reports = reports_under(name, finding.reports(record[name]))
            else:
                continue
            for pointer, report in reports.items():
                if written := output.fields.get(pointer):
                    output.fields[pointer] = _combined(report, written, finding.is_settled)
        return output


def output_of_text(schema: JsonSchema, text: str, reports: dict[str, FieldReport]) -> Output[Any]:
    """The output of a record that was put together here, and so has no tokens."""
    try:
        value = schema.value_of(text)
    except ValueError as error:
        return Output(text, [], "stop", valid=False, error=" ".join(str(error).split()))
    return Output(text, [], "stop", valid=True, value=value, fields=reports)


def loosened(schema: JsonSchema, names: set[str]) -> JsonSchema:
    """The schema for a piece of a text: these fields are not required, and lists may be short."""
    root = json.loads(schema.source)
    for each in subschemas(root):
        if not ("prefixItems" in each or isinstance(each.get("items"), list)):
            each.pop("minItems", None)
    if names and isinstance(root.get("required"), list):
        root["required"] = [name for name in root["required"] if name not in names]
    return schema.replace(source=json.dumps(root))


def _attempts(findings: Findings) -> Iterator[tuple[Findings, bool]]:
    """The findings, and whether to lay them out with room, in ever fewer tokens."""
    yield findings, True
    yield findings, False
    while lists := {name: each for name, each in findings.items() if each.shortened}:
        longest = max(lists, key=lambda name: len(json.dumps(lists[name].rule)))
        findings = findings | {longest: lists[longest].shortened()}  # type: ignore[misc]
        yield findings, False


def _size_of_lists(findings: Findings) -> int:
    """More bytes than the items that were found take."""
    rules = [each.rule for each in findings.values() if each.shortened]
    return len(as_json(rules).encode()) if rules else 0


def _combined(found: FieldReport, written: FieldReport, is_settled: bool) -> FieldReport:
    confidence = found.confidence
    if confidence is None:
        confidence = None if is_settled else written.confidence
    elif not is_settled and written.confidence is not None:
        confidence *= written.confidence
    has_evidence = found.span or found.spans
    return dataclasses.replace(
        found,
        confidence=confidence,
        span=found.span if has_evidence else written.span,
        spans=found.spans if has_evidence else written.spans,
        origin=found.origin if written.origin == "model" else written.origin,
    )
