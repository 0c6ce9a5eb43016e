"""The values that `extract` scores and does not have written: labels, booleans and sets of labels.

Such a value is the whole record, or a field at its top.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import pydantic_core

from tokenrail.grammar.recognizer import root_of
from tokenrail.grammar.schema.containers import Object
from tokenrail.grammar.schema.field_list import description_of
from tokenrail.grammar.schema.nodes import Node
from tokenrail.grammar.schema.options import (
    Option,
    OptionList,
    alternatives_of,
    option_list_of,
    options_of,
)
from tokenrail.grammar.schema.text_fields import may_be, record_shape
from tokenrail.grammar.schema.validator import pointer_of
from tokenrail.models.base import Abilities
from tokenrail.tasks import questions
from tokenrail.tasks.decide import Decider, Decision, Question
from tokenrail.tasks.driver import Task
from tokenrail.tasks.extract_prompt import ExtractPrompt
from tokenrail.tasks.findings import Field, Finding, Place
from tokenrail.tasks.votes import Votes
from tokenrail.types.constraints import JsonSchema
from tokenrail.types.results import FieldReport
from tokenrail.types.sampling import SamplingParams

# A small model picks a field's label far better from a prompt that asks for nothing else. That
# reads the text again, so it is only for a text of up to this many characters.
_SHORT_TEXT = 500


class ChoiceField(NamedTuple):
    """A value to be decided. A set has one question for each label, and any other has one."""

    # None for the whole record.
    name: str | None
    questions: list[Question]
    # The Enum's member for each value that has one.
    members: dict[Any, Any]
    is_nullable: bool
    labels: OptionList | None = None
    # A question with a prompt of its own, to ask in their place where the text is short.
    alone: Question | None = None
    # What the nearest of many examples say. The question then has only their shortlist.
    votes: Votes | None = None


class Chosen(NamedTuple):
    """A field's value as JSON data, with the reports on it and its items by their pointers."""

    value: Any
    reports: dict[str, FieldReport]


class Choices:
    """Decides the record as a whole, or those of its `fields` that are choices.

    With `votes`, by the fields' names, it is for one text, and the prompt has examples like that.
    """

    def __init__(
        self,
        schema: JsonSchema,
        fields: list[Field],
        prompt: ExtractPrompt,
        instructions: str | None,
        params: SamplingParams,
        template_options: Any,
        votes: Mapping[str, Votes] | None = None,
    ) -> None:
        options = template_options
        may_reason = not isinstance(options, Mapping) or options.get("enable_thinking") is not False
        self._fields: list[ChoiceField] = []
        # Scoring draws no token, so it could honour none of these.
        if params.temperature or params.logit_bias or may_reason:
            pass
        elif fields and record_shape(root_of(schema)):
            self._fields = list(_choice_fields(schema, prompt, instructions, votes or {}))
        elif params.logprobs is None:
            whole = _whole_choice(schema, prompt, instructions, (votes or {}).get(""))
            self._fields = [whole] if whole else []
        self._is_whole = any(field.name is None for field in self._fields)
        self.names = [field.name or "" for field in self._fields]
        asked = [question for field in self._fields for question in field.questions]
        # The liking that a text's own examples give the model is evidence, and stays.
        self._decider = self._short_decider = Decider(asked, options, is_corrected=votes is None)
        if any(field.alone for field in self._fields):
            short = ([each.alone] if each.alone else each.questions for each in self._fields)
            self._short_decider = Decider([*itertools.chain(*short)], options)

    def measure_priors(self, abilities: Abilities, lengths: Iterable[int]) -> Task[None]:
        """Ask the model once for what texts of these lengths would each have to. With none, any."""
        needed = [*map(self._decider_for, lengths)] or [self._decider, self._short_decider]
        for decider in dict.fromkeys(needed):
            yield from decider.measure_priors(abilities)

    def of_whole(self, place: Place) -> Task[Chosen | None]:
        """Decide a record that is one choice. A model that cannot score writes a set as JSON."""
        if not self._is_whole:
            return None
        if self._fields[0].labels:
            decisions = yield from self._decider.score(place.abilities, place.source)
        else:
            params = place.query.sampling
            decisions = yield from self._decider.decide(place.abilities, place.source, params)
        return _chosen(self._fields[0], decisions) if decisions else None

    def find(self, place: Place) -> Task[dict[str, Finding]]:
        """Decide the fields, if the model can score."""
        if self._is_whole or not self._fields:
            return {}
        decider = self._decider_for(len(place.source))
        decisions = yield from decider.score(place.abilities, place.source)
        made = iter(decisions or ())
        return {
            name: Finding.of(*_chosen(field, list(itertools.islice(made, len(field.questions)))))
            for name, field in zip(self.names, self._fields, strict=True)
            if decisions
        }

    def _decider_for(self, length: int) -> Decider:
        return self._short_decider if length <= _SHORT_TEXT else self._decider


def _whole_choice(
    schema: JsonSchema, prompt: ExtractPrompt, instructions: str | None, votes: Votes | None
) -> ChoiceField | None:
    """None unless the record is no more than a label, a boolean or a set of labels."""
    root = root_of(schema)
    if not (options := options_of(root)):
        return _label_set(schema, prompt, None, root)
    task = "\n\n".join(filter(None, [description_of(root), instructions]))
    if len(options) == 2 and all(type(value) is bool and not text for value, text in options):
        question = questions.yes_or_no(task, prompt.examples)
    else:
        question = questions.which_label(
            votes.shortlist if votes else options, task, prompt.examples
        )
    return ChoiceField(None, [question], _members(schema, root), may_be(root, "null"), votes=votes)


def choices_in(schema: JsonSchema) -> dict[str, list[Option]]:
    """The options of each field at the top that is one choice, or under "" the whole record's."""
    if not (shape := record_shape(root := root_of(schema))):
        return {"": options} if (options := options_of(root)) else {}
    return {name: options for name in shape.indices if (options := _options_at(shape, name))}


def _options_at(shape: Object, name: str) -> list[Option]:
    node = shape.node(shape.indices[name])
    options = options_of(node)
    has_default = any("default" in atom for atoms in alternatives_of(node) for atom in atoms)
    is_always_there = shape.indices[name] in shape.required or has_default
    if not options or is_always_there or any(option.value is None for option in options):
        return options
    # None then stands for leaving the field out.
    return [*options, Option(None)]


def _choice_fields(
    schema: JsonSchema, prompt: ExtractPrompt, instructions: str | None, votes: Mapping[str, Votes]
) -> Iterator[ChoiceField]:
    """Those of a record's fields that are to be decided."""
    shape = record_shape(root := root_of(schema))
    assert shape
    for name, index in shape.indices.items():
        node = shape.node(index)
        if options := _options_at(shape, name):
            own = votes.get(name)
            values = [option.value for option in (own.shortlist if own else options)]
            question = questions.field_value(prompt.about, name, values)
            alone = None
            if not (prompt.examples or own) and all(isinstance(value, str) for value in values):
                said = [description_of(root), instructions, description_of(node)]
                alone = questions.which_label(options, "\n\n".join(filter(None, said)), field=name)
            members, is_nullable = _members(schema, node), may_be(node, "null")
            yield ChoiceField(name, [question], members, is_nullable, alone=alone, votes=own)
        elif field := _label_set(schema, prompt, name, node):
            yield field


def _label_set(
    schema: JsonSchema, prompt: ExtractPrompt, name: str | None, node: Node
) -> ChoiceField | None:
    if (labels := option_list_of(node)) is None:
        return None
    asked = [questions.has_label(prompt.about, name, value) for value, _ in labels.options]
    return ChoiceField(name, asked, _members(schema, labels.item), may_be(node, "null"), labels)


def members_of(schema: JsonSchema) -> dict[str, dict[Any, Any]]:
    """For the record and each field at its top, by their pointers: any Enum's members by value."""
    shape = record_shape(root := root_of(schema))
    indices = shape.indices.items() if shape else ()
    nodes = {pointer_of([name])[1:]: shape.node(at) for name, at in indices if shape}
    return {pointer: _members(schema, node) for pointer, node in (nodes | {"": root}).items()}


def _members(schema: JsonSchema, node: Node) -> dict[Any, Any]:
    titles = [atom.get("title") for atoms in alternatives_of(node) for atom in atoms]
    return {
        pydantic_core.to_jsonable_python(member): member
        for kind in schema.enums()
        if kind.__name__ in titles
        for member in kind
        if isinstance(member.value, str | int | float | None)
    }


def _chosen(field: ChoiceField, decisions: list[Decision]) -> Chosen:
    if field.labels:
        return _chosen_set(field, field.labels, decisions)
    (decision,) = decisions
    if field.votes:
        decision = field.votes.joined(decision)
    report = _report(field, decision.confidence, decision.probabilities)
    return Chosen(decision.value, {"": report})


def _chosen_set(field: ChoiceField, labels: OptionList, decisions: list[Decision]) -> Chosen:
    """The labels that got a yes, or as many of the likeliest as the schema asks for."""
    chances = {
        option.value: (decision.probabilities or {})[True]
        for option, decision in zip(labels.options, decisions, strict=True)
    }
    count = sum(chance > 0.5 for chance in chances.values())
    is_null = field.is_nullable and count == 0 < labels.fewest
    ranked = sorted(chances, key=chances.__getitem__, reverse=True)
    kept = set() if is_null else set(ranked[: max(count, labels.fewest)][: labels.most])
    values = [value for value in chances if value in kept]
    confidence = math.prod(each if value in kept else 1 - each for value, each in chances.items())
    reports = {"": _report(field, confidence, chances)}
    reports |= {f"/{at}": FieldReport(chances[value]) for at, value in enumerate(values)}
    return Chosen(None if is_null else values, reports)


def _report(
    field: ChoiceField, confidence: float | None, probabilities: dict[Any, float] | None
) -> FieldReport:
    if probabilities is not None:
        probabilities = {field.members.get(key, key): each for key, each in probabilities.items()}
    return FieldReport(confidence, probabilities=probabilities)
