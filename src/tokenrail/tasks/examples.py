"""Check pairs of a text and its record: the examples of a prompt, or the cases of a test."""

import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import pydantic_core

from tokenrail.documents import read_document
from tokenrail.errors import RequestError, TokenrailError
from tokenrail.grammar.recognizer import recognizer_of, root_of
from tokenrail.grammar.schema.options import default_of
from tokenrail.grammar.schema.text_fields import may_be, record_shape
from tokenrail.pacing import checkpoint
from tokenrail.types.constraints import Constraint, JsonSchema

# A text, and its record as JSON data.
Example = tuple[str, Any]


def schema_of_record(record: Any) -> JsonSchema:
    """The schema under which a caller's class, `Literal` or JSON Schema is written."""
    if isinstance(record, Constraint) and not isinstance(record, JsonSchema):
        raise RequestError(
            f"record is a {type(record).__name__}. Give a class, a Literal or a JSON Schema, "
            "or use chat."
        )
    return (record if isinstance(record, JsonSchema) else JsonSchema(record)).for_generation()


def checked_pairs(schema: JsonSchema, given: Any, noun: str) -> list[tuple[str | Path, Any]]:
    """Each text or file with its record as JSON data. A bad pair is named by `noun` and number."""
    if isinstance(given, Mapping):
        given = given.items()
    pairs = list(given) if isinstance(given, Iterable) else [given] if given else []
    checker, checked = RecordChecker(schema), []
    for number, pair in enumerate(pairs, 1):
        checkpoint()
        is_pair = isinstance(pair, tuple | list) and len(pair) == 2
        if not (is_pair and isinstance(pair[0], str | os.PathLike)):
            raise RequestError(
                f"{noun} {number} is {pair!r:.60}. Give a pair of a text and its record."
            )
        text = pair[0] if isinstance(pair[0], str) else Path(pair[0])
        checked.append((text, checker.as_data(pair[1], f"{noun} {number}")))
    return checked


def checked_examples(schema: JsonSchema, given: Any) -> list[Example]:
    """The caller's examples, with the text of any file."""
    examples = []
    for number, (text, record) in enumerate(checked_pairs(schema, given, "Example"), 1):
        try:
            examples.append((text if isinstance(text, str) else read_document(text).text, record))
        except TokenrailError as error:
            raise RequestError(f"Example {number} cannot be read: {error}") from None
    return examples


def as_validated(schema: JsonSchema, data: Any) -> Any:
    """Some JSON data as its class gives it back, after any coercion and validators."""
    if not schema.is_of_type:
        return data
    try:
        value = schema.value_of(json.dumps(data, default=str))
        return pydantic_core.to_jsonable_python(value, by_alias=True)
    except ValueError:
        # A class need not be able to dump all that it takes.
        return data


class RecordChecker:
    """Checks the records that a caller gives for one schema."""

    def __init__(self, schema: JsonSchema) -> None:
        self._schema = schema
        self._shape = shape = record_shape(root_of(schema))
        self.nullable = (
            [name for name, at in shape.indices.items() if may_be(shape.node(at), "null")]
            if shape
            else []
        )
        self._defaults = {
            name: default_of(shape.node(shape.indices[name])) for name in self.nullable if shape
        }

    def as_data(self, record: Any, name: str) -> Any:
        """As the model is to write it: in order, and with null or the default for what it lacks."""
        problems = []
        # An instance is written under its aliases, unless they serve only for output.
        for by_alias in (True, False):
            try:
                data = pydantic_core.to_jsonable_python(record, by_alias=by_alias)
                if self._shape and isinstance(data, dict):
                    data = self._defaults | data
                    data = {key: data[key] for key in self._shape.names if key in data} | data
                self.require_valid(data)
                return data
            except ValueError as error:
                problems.append(" ".join(str(error).split()))
        raise RequestError(f"{name} is not a valid record: {problems[0]}. Correct it.")

    def require_valid(self, data: Any) -> None:
        """Raise a ValueError that says what is wrong with some JSON data, if anything is."""
        for name in data if self._shape and isinstance(data, dict) else ():
            if self._shape and not self._shape.member_nodes(name):
                raise ValueError(f"it has {name!r}, and the fields are {self._shape.names}")
        text = json.dumps(data)
        if self._schema.is_of_type:
            self._schema.value_of(text)
        elif problem := recognizer_of(self._schema).problem(text):
            raise ValueError(problem)
