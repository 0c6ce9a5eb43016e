"""The queries that `extract` will put to the tuned model about an example, and their answers."""

import functools
import itertools
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

from tokenrail.grammar.quotes import Source
from tokenrail.grammar.recognizer import recognizer_of, root_of
from tokenrail.grammar.schema.containers import Array, Object
from tokenrail.grammar.schema.nodes import Node
from tokenrail.grammar.schema.options import default_of, options_of
from tokenrail.grammar.schema.text_fields import (
    is_quote,
    list_shape,
    may_be,
    only_shape,
    record_shape,
)
from tokenrail.mentions.conventions import Conventions
from tokenrail.mentions.find import find_mentions
from tokenrail.mentions.mention import Mention
from tokenrail.models.base import Abilities
from tokenrail.models.marking import Copy
from tokenrail.tasks import marking_prompt
from tokenrail.tasks.example_quotes import with_plain_quotes
from tokenrail.tasks.examples import Example, as_validated
from tokenrail.tasks.extract import Extraction
from tokenrail.tasks.findings import (
    Field,
    FieldGroup,
    Place,
    as_json,
    fields_of,
    is_plain_quote,
    value_in,
)
from tokenrail.tasks.lists import LONGEST_TERM
from tokenrail.tasks.parts import is_stated
from tokenrail.tasks.pointed_fields import PointedField, kinds_of
from tokenrail.tasks.record import top_fields
from tokenrail.tasks.tuned import MarkFinder, TunedReader, json_query
from tokenrail.types.constraints import JsonSchema
from tokenrail.types.query import Query
from tokenrail.types.results import Span
from tokenrail.types.tuning import AnswerForm, Tuning

# Marks cannot overlap, and must be able to show this share of the examples' values.
_MARKABLE = 0.95
_EXACT = 2**53


def form_for(schema: JsonSchema, examples: Sequence[Example]) -> AnswerForm:
    """Marks if the record is only lists of names or terms, which a model learns far sooner so."""
    fields, shape = top_fields(schema), record_shape(root_of(schema))
    arrays = [list_shape(field.node) for field in fields]
    if not fields or not all(
        each and is_plain_quote(each.rest) and not each.low for each in arrays
    ):
        return "json"
    if shape and len(fields) < len(shape.names):
        return "json"
    lengths, marked = [], 0
    for text, record in examples:
        values = {field.name: value_in(record, field.name) or [] for field in fields}
        lengths += [len(item.split()) for items in values.values() for item in items if item]
        mentions = _markable(text, values)
        marked += len({(text[slice(*span)], label) for span, label in mentions})
    are_terms = lengths and statistics.median(lengths) <= LONGEST_TERM
    return "marks" if are_terms and marked >= _MARKABLE * len(lengths) else "json"


def _markable(text: str, values: dict[str, list[Any]]) -> list[tuple[Span, str]]:
    """The mentions of each label's values that begin with a letter or a digit, as a mark must."""
    given = {label: list(filter(None, items)) for label, items in values.items()}
    mentions = marking_prompt.mentions_of(marking_prompt.Example(text, given))
    words = Source.of(text).units()
    starts, ends = {a for a, _ in words if text[a].isalnum()}, {b for _, b in words}
    return [(span, label) for span, label in mentions if span[0] in starts and span[1] in ends]


class Answers:
    """Makes the right answers for one record."""

    def __init__(self, schema: JsonSchema, tuning: Tuning, abilities: Abilities) -> None:
        self._schema, self._abilities = schema, abilities
        self._extraction, self._reader = Extraction(schema), TunedReader(schema, tuning)
        is_marked = tuning.form == "marks"
        self._marks = MarkFinder(FieldGroup(top_fields(schema), (), [])) if is_marked else None

    def to(self, text: str, record: Any, size: int | None = None) -> Iterator[tuple[Query, str]]:
        """Each query about the text, or its parts of that `size`, with the right answer."""
        if recognizer_of(self._schema).problem(as_json(record)):
            # A class takes more than the model may write, such as "yes" for true.
            record = as_validated(self._schema, record)
        root, conventions = root_of(self._schema), Conventions.of(text)
        mentions = functools.cache(lambda: find_mentions(text, conventions))
        for query in self._extraction.queries_about(self._abilities, self._reader, text, size):
            part = query.source or ""
            if self._marks:
                yield from self._marked(self._marks, Place(self._abilities, query, text), record)
                continue
            own = (
                record
                if part == text
                else _Part(part, conventions, mentions()).share_of(root, record)
            )
            assert isinstance(query.constraint, JsonSchema)
            plain = with_plain_quotes(self._schema, part, own)
            yield json_query(query), as_json(_shortest(root_of(query.constraint), plain, part))

    def _marked(self, marks: MarkFinder, place: Place, record: Any) -> Iterator[tuple[Query, str]]:
        lists = {label: value_in(record, field.name) or [] for field, label in marks.labels.items()}
        for query in marks.queries(place).values():
            passage = query.source or ""
            yield query, Copy(passage).marked(_markable(passage, lists))


def _shortest(node: Node, value: Any, text: str) -> Any:
    """The value in the schema's order, without the keys that mean the same if they are left out."""
    if isinstance(value, float) and value.is_integer() and abs(value) < _EXACT:
        return int(value)
    if isinstance(value, list) and (array := only_shape(node, Array)):
        if array.is_unique and not array.first and all(isinstance(item, str) for item in value):
            # A set has no order of its own.
            value = sorted(value, key=lambda item: (text.find(item), item))
        nodes = itertools.chain(array.first, itertools.repeat(array.rest))
        return [_shortest(own, item, text) for own, item in zip(nodes, value, strict=False)]
    if not isinstance(value, dict):
        return value
    # Of a union, the first kind of object that has all the keys.
    objects = (each for each in node.live_shapes if isinstance(each, Object))
    if not (shape := next((each for each in objects if all(map(each.member_nodes, value))), None)):
        return value
    short = {}
    for name in [
        *filter(value.__contains__, shape.names),
        *(k for k in value if k not in shape.indices),
    ]:
        member = next(iter(shape.member_nodes(name)), None)
        is_optional = name in shape.indices and shape.indices[name] not in shape.required
        is_blank = value[name] in (None, []) and default_of(member) in (None, value[name])
        # Only a choice that is written has its options' probabilities.
        if not (is_optional and is_blank) or (member and options_of(member)):
            short[name] = _shortest(member, value[name], text) if member else value[name]
    return short


class _Part:
    """One part of a long example."""

    def __init__(self, part: str, conventions: Conventions, of_text: list[Mention]) -> None:
        self._source, self._mentions = Source.of(part), find_mentions(part, conventions)
        self._of_text = of_text

    def share_of(self, node: Node, value: Any) -> Any:
        """The value without the quotes, numbers and dates that this part does not have."""
        if isinstance(value, list) and (array := list_shape(node)):
            return [
                self.share_of(array.rest, item) for item in value if self._has(array.rest, item)
            ]
        if not (isinstance(value, dict) and (shape := only_shape(node, Object))):
            return value
        share = {}
        for name, member in value.items():
            inner = shape.node(shape.indices[name]) if name in shape.indices else None
            if inner is None or self._has(inner, member):
                share[name] = self.share_of(inner, member) if inner else member
            elif may_be(inner, "null"):
                share[name] = None
        return share

    def _has(self, node: Node, value: Any) -> bool:
        """Whether the part states the value. An object needs its first and its required fields."""
        if isinstance(value, dict) and (shape := only_shape(node, Object)):
            given = [field for field in fields_of(shape) if value.get(field.name) is not None]
            needed = [*filter(is_stated, given)][:1] + [f for f in given if not f.is_optional]
            return all(self._has(field.node, value[field.name]) for field in needed)
        if value is None or isinstance(value, list | dict):
            return True
        if is_quote(node):
            return self._source.has(" ".join(value.split()))
        if kinds_of(field := Field("", node, True)):
            meanings = functools.partial(PointedField(field, [], find_mentions).meanings, [value])
            # A value that no part states is judged or computed, and every part has it.
            return any(meanings(self._mentions)) or not any(meanings(self._of_text))
        return True
