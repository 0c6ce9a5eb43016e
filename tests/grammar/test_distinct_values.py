import itertools
import json

import jsonschema
import pytest
from hypothesis import example, given, settings

from tests.grammar.test_schema import SCHEMAS, VALUES, compile_or_none
from tests.support import walks
from tokenrail import JsonSchema
from tokenrail.grammar.recognizer import recognizer_of
from tokenrail.grammar.schema.atoms import identity

FLAG = {"type": "boolean"}
CLOSED = {"type": "object", "additionalProperties": False}


def values_of(schema, most):
    distinct = recognizer_of(JsonSchema(schema)).symbol.node.distinct
    return distinct, [value.text.decode() for value in itertools.islice(distinct.besides(()), most)]


@pytest.mark.parametrize(
    ("schema", "count"),
    [
        ({"type": "integer", "minimum": -3, "maximum": 120}, 124),
        ({"enum": [1, 1.0, "1", None, [1], {"a": 1}]}, 5),
        ({"type": "string", "pattern": "^[ab!é]{1,2}$"}, 20),
        (CLOSED | {"properties": {"a": FLAG, "b": {"enum": [1, 2, 3]}}, "required": ["b"]}, 9),
        (CLOSED | {"properties": {"a": FLAG, "b": FLAG}, "minProperties": 1}, 8),
        (CLOSED | {"properties": {"a": FLAG, "b": FLAG}, "maxProperties": 1}, 5),
        ({"type": "array", "items": FLAG, "maxItems": 3}, 15),
        ({"type": "array", "items": {"enum": [1, 2, 3]}, "uniqueItems": True, "minItems": 2}, 12),
        ({"type": "string", "pattern": r"^([abc])\1$"}, 3),
    ],
    ids=str,
)
def test_finitely_many_values_are_counted_exactly(schema, count):
    distinct, texts = values_of(schema, 1000)
    assert (len(texts), distinct.is_exhaustive) == (count, True)


@settings(max_examples=300)
@given(SCHEMAS)
@example({"not": {"prefixItems": [{"uniqueItems": True}]}})
def test_values_are_valid_distinct_and_all_there(schema):
    is_valid = jsonschema.Draft202012Validator(schema).is_valid
    if compile_or_none(schema) is None:
        assert not any(map(is_valid, VALUES))
        return
    distinct, texts = values_of(schema, 25)
    values = list(map(json.loads, texts))
    assert all(walks(JsonSchema(schema, whitespace="compact"), text) for text in texts)
    assert all(map(is_valid, values)) and len(set(map(identity, values))) == len(values)
    if len(values) < 25 and distinct.is_exhaustive:
        assert {identity(v) for v in VALUES if is_valid(v)} <= set(map(identity, values))


def test_endless_keys_with_no_valid_value_end_the_search():
    never = {"type": "string", "pattern": "^(?<=ab)c$"}
    schema = {"type": "object", "additionalProperties": never, "minProperties": 1}
    distinct, texts = values_of({"type": "object", "additionalProperties": never}, 3)
    assert (texts, distinct.is_exhaustive) == (["{}"], False) and compile_or_none(schema)


def test_the_item_with_the_fewest_values_chooses_first():
    schema = {"prefixItems": [{"enum": [1, 2]}, {"const": 1}], "minItems": 2, "uniqueItems": True}
    assert walks(schema | {"type": "array"}, "[2, 1]")
