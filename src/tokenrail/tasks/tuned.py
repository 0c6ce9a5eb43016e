"""Read a record with a model that `tune` has trained for it: a short prompt, and one question.

A change to what it asks needs a new `PROMPT_VERSION`, as tuned folders must go on working.
"""

import dataclasses
import json
from typing import Any

from tokenrail.convert.subschemas import subschemas
from tokenrail.grammar.quotes import Source
from tokenrail.grammar.schema.validator import pointer_of
from tokenrail.tasks.driver import Task
from tokenrail.tasks.excerpts import leaves_of
from tokenrail.tasks.extract_choices import members_of
from tokenrail.tasks.extract_prompt import ExtractPrompt
from tokenrail.tasks.finders import Finders
from tokenrail.tasks.findings import FieldGroup, Finding, Place
from tokenrail.tasks.lists import labels_of, lists_of
from tokenrail.tasks.marks import Mention, marks_in, passages_of
from tokenrail.tasks.record import RecordReader
from tokenrail.tasks.splitting import size_of
from tokenrail.types.constraints import JsonSchema
from tokenrail.types.messages import Message
from tokenrail.types.query import Marking, Query
from tokenrail.types.results import FieldReport, Output
from tokenrail.types.sampling import DEFAULT_MAX_TOKENS
from tokenrail.types.tuning import Tuning

# These also keep a chat template from putting a longer one of its own there.
_SYSTEM = {"json": "Extract as JSON.", "marks": "Mark the mentions."}
_ANNOTATIONS = ("title", "description", "examples", "$comment", "$schema")


def is_tuned_for(tuning: Tuning, schema: JsonSchema) -> bool:
    """Whether the record is the one that was trained on, whatever its titles and descriptions."""
    return _rules_of(tuning.schema) == _rules_of(recorded_schema(schema))


def recorded_schema(schema: JsonSchema) -> Any:
    """The JSON Schema that a tuned folder keeps, which has no bound that moves with the clock."""
    return json.loads(schema.identity()[1])


def _rules_of(schema: Any) -> tuple[Any, list[list[str]]]:
    """The schema without its annotations, and the order of each object's keys."""
    root = json.loads(json.dumps(schema))
    for each in subschemas(root):
        for name in _ANNOTATIONS:
            each.pop(name, None)
        if isinstance(each.get("enum"), list):
            # A `Literal`, an Enum and `--choice` spell the same labels differently.
            each.pop("type", None)
            each["enum"].sort(key=json.dumps)
    return root, sorted(list(each.get("properties", ())) for each in subschemas(root))


def tuning_warning(tuning: Tuning, schema: JsonSchema, is_told: bool) -> str | None:
    """What to tell the caller. `is_told` says whether they gave examples or instructions."""
    if not is_tuned_for(tuning, schema):
        fields = tuning.schema.get("properties") if isinstance(tuning.schema, dict) else None
        which = f", with the fields {', '.join(fields):.200}" if fields else ""
        return (
            f"The model was tuned for another record{which}. It is asked as an untuned model is, "
            "and may do worse than one. Give that record, or tune a model for this one."
        )
    if is_told:
        return (
            "The model was tuned for this record, so its prompt has no examples or instructions. "
            "Leave them out, or tune it again with the new examples."
        )
    return None


class TunedReader:
    """Reads the record that the model was tuned for."""

    def __init__(self, schema: JsonSchema, tuning: Tuning) -> None:
        self._tuning, self._members = tuning, members_of(schema)
        finder = MarkFinder if tuning.form == "marks" else Finders
        self._reader = RecordReader(schema, ExtractPrompt(schema, [], None), None, None, finder)

    def messages_about(self, text: str) -> list[Message]:
        return _messages(self._tuning.form, text)

    def read(self, place: Place) -> Task[Output[Any]]:
        if self._tuning.form == "json":
            # The finders then ask nothing, and only give the spans of numbers and dates.
            abilities = dataclasses.replace(place.abilities, can_probe=False, can_score=False)
            place = dataclasses.replace(place, abilities=abilities, query=json_query(place.query))
        output = yield from self._reader.read(place)
        output.valid = bool(output.valid)
        record = json.loads(output.text) if output.valid else None
        values = {pointer_of(path)[1:]: value for path, value in leaves_of(record)}
        output.fields = {
            at: self._calibrated(at, values.get(at), each) for at, each in output.fields.items()
        }
        return output

    def _calibrated(self, pointer: str, value: Any, report: FieldReport) -> FieldReport:
        if report.confidence is None:
            return report
        chance, shares = self._tuning.calibration.chance(report.confidence), report.probabilities
        if shares:
            rest = sum(share for option, share in shares.items() if option != value)
            members = self._members.get(pointer, {})
            # The other options share what is left, in their own proportions.
            shares = {
                members.get(option, option): chance
                if option == value
                else (1 - chance) * (share / rest if rest else 1 / (len(shares) - 1))
                for option, share in shares.items()
            }
        return dataclasses.replace(report, confidence=chance, probabilities=shares)


def _messages(form: str, text: str) -> list[Message]:
    return [{"role": "system", "content": _SYSTEM[form]}, {"role": "user", "content": text}]


def json_query(query: Query) -> Query:
    """The query for a whole record, in the one layout that the model was trained on."""
    assert isinstance(query.constraint, JsonSchema)
    schema = query.constraint.replace(whitespace="spaced", key_order="schema")
    # The default budget is for a record with short lists.
    budget = query.sampling.max_tokens or DEFAULT_MAX_TOKENS + size_of(query.source or "")
    params = query.sampling.model_copy(update={"max_tokens": budget})
    return dataclasses.replace(query, constraint=schema, sampling=params, is_trained=True)


class MarkFinder:
    """Finds lists of quotes, which a tuned model marks in the text."""

    def __init__(self, group: FieldGroup) -> None:
        self._fields, self.labels = group.fields, labels_of(group.fields)
        self.names = [field.name for field in group.fields]

    def queries(self, place: Place) -> dict[int, Query]:
        """The query about each passage, by the passage's start."""
        goal = Marking(tuple(self.labels.values()))
        asked = dataclasses.replace(place.query, constraint=None, goal=goal, is_trained=True)
        return {
            start: dataclasses.replace(asked, prompt=_messages("marks", text), source=text)
            for start, text in passages_of(place)
        }

    def find(self, place: Place) -> Task[dict[str, Finding]]:
        queries = self.queries(place)
        results = yield list(queries.values())
        mentions = [
            Mention((start + mark.start, start + mark.end), {mark.label: chance}, True)
            for start, result in zip(queries, results, strict=True)
            for mark in marks_in(result)
            for chance in [(mark.opening or 0) * (mark.extent or 0) * (mark.share or 0)]
        ]
        found = lists_of(self._fields, mentions, Source.of(place.source), place.is_part)
        return {field.name: finding for field, finding in found}
