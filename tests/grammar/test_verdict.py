"""Texts that were written with no mask."""

import datetime
import itertools
import json

import pydantic
import pytest

from tokenrail import Choice, Grammar, JsonSchema, Quote, Regex, StructuralTag
from tokenrail.grammar.quotes import Source
from tokenrail.grammar.recognizer import recognizer_of
from tokenrail.grammar.verdict import problem_with, spans_in


class Item(pydantic.BaseModel):
    name: Quote
    day: datetime.date | None = None


class Order(pydantic.BaseModel):
    items: list[Item]
    count: int

    @pydantic.field_validator("count")
    @classmethod
    def is_lucky(cls, count):
        assert count != 13, "unlucky"
        return 1 // count and count


SOURCE = "tea and green tea"


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        (' {\n\t"count" :1, "items":[ {"day": null, "na\\u006de": "green tea"}]}\n', None),
        ('{"items": [{"name": "gree"}], "count": 1}', "does not stand in the source"),
        ('{"items": [{"name": "tea", "x": 1}], "count": 1}', "#/items/0/x is not declared"),
        ('{"items": [{"name": "tea", "day": "soon"}], "count": 1}', "day"),
        ('{"items": [], "count": 13}', "unlucky"),
        ('{"items": [], "count": 0}', "a validator raised"),
        ('{"items": [], "count": 1, "count": 2}', "repeats a key"),
        ('{"items": [], "count": NaN}', "not JSON"),
        ('{"items": [{"name": "\ud800"}], "count": 1}', "cannot be validated"),
        ('{"items": []}', "required"),
        ("[" * 100_000, "not JSON"),
    ],
    ids=range(11),
)
def test_json(text, problem):
    found = problem_with(JsonSchema(Order), text, Source.of(SOURCE))
    assert found is None if problem is None else problem in found


def keyed(**members):
    return {"type": "object", "properties": members}


@pytest.mark.parametrize(
    "schema",
    [
        keyed(a={}),
        keyed(a={}) | {"additionalProperties": True},
        keyed(a={}) | {"patternProperties": {"^b": {}}},
        {"type": "object"},
        {"allOf": [keyed(a={}), keyed(b={})]},
        {"anyOf": [keyed(a={}), keyed(b={})]},
        {"anyOf": [keyed(a={"const": 1}, b={}), keyed(a={"const": 2}, c={})]},
        {"oneOf": [keyed(a={}, b={}) | {"required": ["a"]}, keyed(c={}) | {"required": ["c"]}]},
        keyed(a={"anyOf": [keyed(a={}), keyed(b={})]}, b={"$ref": "#"}),
        keyed(a={"items": keyed(a={})}),
    ],
)
def test_keys_are_refused_just_where_the_masks_refuse_them(schema):
    masks = recognizer_of(JsonSchema(schema, key_order="any").for_generation())
    values = [None, 1, 2, {"a": 1}, {"a": 1, "b": 1}, [{"c": 1}]]
    for chosen in itertools.product(values, values, values[:2]):
        text = json.dumps({key: each for key, each in zip("abc", chosen, strict=True) if each})
        assert (problem_with(JsonSchema(schema), text) is None) == (not masks.first_fault(text))
    assert problem_with(JsonSchema(keyed(a={}), undeclared_keys=True), '{"z": 1}') is None


def test_other_constraints():
    tag = {"type": "tag", "begin": "<", "content": {"type": "regex", "pattern": "a+"}, "end": ">"}
    for constraint, good, bad in [
        (Regex("(a|aa)+b"), "a" * 60 + "b", "a" * 60),
        (Choice(["yes", "no"]), "no", "no "),
        (Grammar('root ::= "(" root ")" | ""'), "(())", "(()"),
        (StructuralTag({"format": tag}), "<aa>", "<>"),
    ]:
        assert problem_with(constraint, good) is None and problem_with(constraint, bad)
    assert "names tokens" in problem_with(Grammar("root ::= <[5]>"), "a")


def test_spans():
    value = {"items": [{"name": "tea"}, {"name": "green tea"}], "count": 1}
    spans = spans_in(JsonSchema(Order), value, Source.of(SOURCE))
    assert spans == {"/items/0/name": (0, 3), "/items/1/name": (8, 17)}
    assert spans_in(JsonSchema(Quote), "and", Source.of(SOURCE)) == {"": (4, 7)}
