"""The values that `extract` scores and does not have written: labels, booleans and sets of labels.

Such a value is the whole record, or a field at its top.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import pydantic_core

from tokenrail.grammar.recognizer import root_of
from tokenrail.grammar.schema.field_list import description_of
from tokenrail.grammar.schema.nodes import Node
from tokenrail.grammar.schema.options import OptionList, alternatives_of, option_list_of, options_of
from tokenrail.grammar.schema.text_fields import may_be, record_shape
from tokenrail.grammar.schema.validator import pointer_of
from tokenrail.tasks import questions
from tokenrail.tasks.decide import Decision, Question
from tokenrail.tasks.extract_prompt import ExtractPrompt
from tokenrail.types.constraints import JsonSchema
from tokenrail.types.results import FieldReport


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


class Chosen(NamedTuple):
    """A field's value as JSON data, with the reports on it and its items by their pointers."""

    field: ChoiceField
    value: Any
    reports: dict[str, FieldReport]


def whole_choice(
    schema: JsonSchema, prompt: ExtractPrompt, instructions: str | None
) -> ChoiceField | None:
    """None unless the record is no more than a label, a boolean or a set of labels."""
    root = root_of(schema)
    if not (options := options_of(root)):
        return _label_set(schema, prompt, None, root)
    task = "\n\n".join(filter(None, [description_of(root), instructions]))
    if len(options) == 2 and all(type(value) is bool and not text for value, text in options):
        question = questions.yes_or_no(task, prompt.examples)
    else:
        question = questions.which_label(options, task, prompt.examples)
    return ChoiceField(None, [question], _members(schema, root), may_be(root, "null"))


def choice_fields(
    schema: JsonSchema, prompt: ExtractPrompt, instructions: str | None
) -> Iterator[ChoiceField]:
    """Those of a record's fields that are to be decided."""
    shape = record_shape(root := root_of(schema))
    assert shape
    for name, index in shape.indices.items():
        node = shape.node(index)
        if options := options_of(node):
            values = [option.value for option in options]
            has_default = any(
                "default" in atom for atoms in alternatives_of(node) for atom in atoms
            )
            # None then stands for leaving the field out.
            if not (index in shape.required or has_default or None in values):
                values.append(None)
            question = questions.field_value(prompt.about, name, values)
            alone = None
            if not prompt.examples and all(isinstance(value, str) for value in values):
                said = [description_of(root), instructions, description_of(node)]
                alone = questions.which_label(options, "\n\n".join(filter(None, said)), field=name)
            members, is_nullable = _members(schema, node), may_be(node, "null")
            yield ChoiceField(name, [question], members, is_nullable, alone=alone)
        elif field := _label_set(schema, prompt, name, node):
            yield field


def _label_set(
    schema: JsonSchema, prompt: ExtractPrompt, name: str | None, node: Node
) -> ChoiceField | None:
    if (labels := option_list_of(node)) is None:
        return None
    asked = [questions.has_label(prompt.about, name, value) for value, _ in labels.options]
    return ChoiceField(name, asked, _members(schema, labels.item), may_be(node, "null"), labels)


def _members(schema: JsonSchema, node: Node) -> dict[Any, Any]:
    titles = [atom.get("title") for atoms in alternatives_of(node) for atom in atoms]
    return {
        pydantic_core.to_jsonable_python(member): member
        for kind in schema.enums()
        if kind.__name__ in titles
        for member in kind
        if isinstance(member.value, str | int | float | None)
    }


def chosen(fields: Sequence[ChoiceField], decisions: Sequence[Decision]) -> list[Chosen]:
    """Each field's value, from the answers to all the fields' questions in order."""
    made = iter(decisions)
    return [_chosen(field, list(itertools.islice(made, len(field.questions)))) for field in fields]


def _chosen(field: ChoiceField, decisions: list[Decision]) -> Chosen:
    pointer = "" if field.name is None else pointer_of([field.name])[1:]
    if field.labels:
        return _chosen_set(field, field.labels, pointer, decisions)
    (decision,) = decisions
    report = _report(field, decision.confidence, decision.probabilities)
    return Chosen(field, decision.value, {pointer: report})


def _chosen_set(
    field: ChoiceField, labels: OptionList, pointer: str, decisions: list[Decision]
) -> Chosen:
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
    reports = {pointer: _report(field, confidence, chances)}
    reports |= {f"{pointer}/{at}": FieldReport(chances[value]) for at, value in enumerate(values)}
    return Chosen(field, None if is_null else values, reports)


def _report(
    field: ChoiceField, confidence: float | None, probabilities: dict[Any, float] | None
) -> FieldReport:
    if probabilities is not None:
        probabilities = {field.members.get(key, key): each for key, each in probabilities.items()}
    return FieldReport(confidence, probabilities=probabilities)
