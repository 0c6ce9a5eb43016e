"""What the ways of finding a field's value have in common.

Writing a whole record, a small model fills absent fields, passes over present ones, and then
copies its own mistakes. So a *finder* asks for each field of its kind alone, as a short
continuation of the cached prompt. The record is then written under what was found.
"""

import dataclasses
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, NamedTuple, Protocol

from tokenrail.grammar.schema.containers import Object
from tokenrail.grammar.schema.nodes import Node
from tokenrail.grammar.schema.text_fields import is_quote, may_be, strings_of
from tokenrail.grammar.schema.validator import pointer_of
from tokenrail.models.base import Abilities
from tokenrail.tasks.driver import Task
from tokenrail.types.query import Probe, Query, Scoring
from tokenrail.types.results import FieldReport, Span

# Reports on a value and its parts, by their JSON pointers from that value. Its own is "".
Reports = Mapping[str, FieldReport]


class Field(NamedTuple):
    """A key of an object. A record that is no object has one field, whose name is empty."""

    name: str
    node: Node
    # Whether it may be null or left out.
    is_optional: bool


class FieldGroup(NamedTuple):
    """The fields of one object of the schema: the record, a nested object or a list's item."""

    fields: list[Field]
    # The keys that lead to the object from the record's top, through any lists.
    path: tuple[str, ...]
    # Each such object of the caller's examples, with its example's text.
    examples: list[tuple[str, Any]]
    instructions: str | None = None


def fields_of(shape: Object) -> list[Field]:
    """The object's fields that can have a value."""
    nodes = {name: shape.node(index) for name, index in shape.indices.items()}
    return [
        Field(name, node, shape.indices[name] not in shape.required or may_be(node, "null"))
        for name, node in nodes.items()
        if node.example() is not None
    ]


def is_plain_quote(node: Node) -> bool:
    """Whether the value is a quote with no rule of its own, such as a pattern or a length."""
    return is_quote(node) and all(shape.is_plain for shape in strings_of(node))


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def exact_number(numeral: str, otherwise: Callable[[str], Any]) -> Any:
    """A JSON number as a float, or as `otherwise` reads it if a float would lose digits."""
    is_exact = Decimal(repr(float(numeral))) == Decimal(numeral)
    return float(numeral) if is_exact else otherwise(numeral)


def overlaps(first: Span, second: Span) -> bool:
    return first[0] < second[1] and second[0] < first[1]


def distance(first: Span, second: Span) -> int:
    return max(first[0] - second[1], second[0] - first[1])


def value_in(record: Any, name: str) -> Any:
    """The value of a field in an example's object, or None."""
    if isinstance(record, dict):
        return record.get(name)
    return None if name else record


@dataclass(frozen=True)
class Place:
    """Where the fields of one object are asked for."""

    abilities: Abilities
    # It asks for the whole record. Its `source` is the text, or one part of a long one.
    query: Query
    # The whole text, and what finders have worked out about it, which all its parts share.
    document: str
    known: dict[Any, Any] = field(default_factory=dict)
    # The answer up to the place of a key, such as `{"items": [{"name": "Tea", `.
    before: str = "{"
    # The part of the source that a list's item must come from.
    window: Span | None = None
    # The words that name that item. Of several mentions of a value, the nearest is its own.
    anchor: Span | None = None
    # The words that are about that item and no other. Its lists of terms come from there.
    stretch: Span | None = None

    @property
    def source(self) -> str:
        return self.query.source or ""

    @property
    def is_part(self) -> bool:
        """Whether the source is one part of a longer text, which may lack even a required field."""
        return len(self.source) < len(self.document)

    @property
    def bounds(self) -> Span:
        """The window, or else all of the source."""
        return self.window or (0, len(self.source))

    def inside(self, name: str, opening: str) -> "Place":
        """The place after `opening`, with which the field's value begins."""
        return dataclasses.replace(self, before=f"{self.up_to(name)} {opening}".lstrip())

    def up_to(self, name: str) -> str:
        """The answer up to the field's colon. A tokenizer joins the space to the value."""
        return self.before and f"{self.before}{as_json(name)}:"

    def asking(self, goal: Probe | Scoring, beginning: str) -> Query:
        """The query that continues the answer from `beginning`."""
        return dataclasses.replace(self.query, goal=goal, beginning=beginning)


class Finding(NamedTuple):
    """What a finder found of one field. Spans count from the start of the place's source."""

    # A JSON Schema that the value must satisfy too. True leaves it all to the model.
    rule: Any
    # Given the value as JSON data once it is written, the reports on it. Unless it was settled,
    # their confidences are multiplied by those of the writing.
    reports: Callable[[Any], Reports]
    # Whether the rule allows one value alone.
    is_settled: bool = False
    # Whether the value is known to be there, although the model has yet to write some of it.
    is_found: bool = False
    # For a list that has items: the finding without its least likely ones, for a small budget.
    shortened: "Callable[[], Finding] | None" = None

    @staticmethod
    def of(value: Any, reports: Reports) -> "Finding":
        """A value as JSON data. With None the field is null, or is left out."""
        return Finding({"const": value}, lambda _: reports, is_settled=True)

    @staticmethod
    def absent(confidence: float | None) -> "Finding":
        return Finding.of(None, {"": FieldReport(confidence)})

    @property
    def is_absent(self) -> bool:
        return self.rule == {"const": None}

    @property
    def is_present(self) -> bool:
        """Whether the field must be written, as its rule rests on what was found in the text."""
        return not self.is_absent and (self.is_settled or self.is_found)

    @property
    def is_empty(self) -> bool:
        return self.is_absent or self.rule == {"const": []}


class Finder(Protocol):
    """Finds those fields of a group that are of its kind. It is made once for a call."""

    # The fields that it takes. No later finder is offered them.
    names: list[str]

    def __init__(self, group: FieldGroup) -> None: ...

    def find(self, place: Place) -> Task[dict[str, Finding]]:
        """Each field's finding. One that has none is written in the ordinary way."""


def reports_under(key: str | int, reports: Reports) -> dict[str, FieldReport]:
    """The reports on a member or an item, by their pointers from the value that holds it."""
    prefix = pointer_of([key])[1:]
    return {prefix + pointer: report for pointer, report in reports.items()}
