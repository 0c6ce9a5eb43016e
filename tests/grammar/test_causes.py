"""A message names what is wrong, and not the union around it."""

import json

import pytest

import tokenrail
from tests.support import BYTES
from tokenrail.grammar.recognizer import recognizer_of

TYPES = "Choose from: array, boolean, integer, null, number, object, string."
DRAFTS = [None, *(f"http://json-schema.org/draft-0{number}/schema#" for number in (4, 6, 7))]
DRAFTS += [f"https://json-schema.org/draft/{name}/schema" for name in ("2019-09", "2020-12")]


def refusal(schema):
    with pytest.raises(tokenrail.ConstraintError) as caught:
        tokenrail.compile_constraint(tokenrail.JsonSchema(schema), BYTES)
    return str(caught.value)


@pytest.mark.parametrize("draft", DRAFTS)
@pytest.mark.parametrize(
    ("schema", "place"),
    [
        ({"type": "int"}, "type"),
        ({"type": ["null", "int"]}, "type/1"),
        ({"properties": {"type": {"type": "int"}}}, "properties/type/type"),
        ({"items": {"items": {"type": "int"}}}, "items/items/type"),
        (
            {"additionalProperties": {"anyOf": [{"type": "int"}]}},
            "additionalProperties/anyOf/0/type",
        ),
        ({"dependencies": {"a": {"type": "int"}}}, "dependencies/a/type"),
        ({"$ref": "#/components/a", "components": {"a": {"type": "int"}}}, "components/a/type"),
    ],
)
def test_an_unknown_type_lists_the_types(draft, schema, place):
    assert refusal(schema | ({"$schema": draft} if draft else {})) == (
        f'The schema is malformed at #/{place}: "int" is not a type. '
        f'Did you mean "integer"? {TYPES}'
    )


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ("str", "string"),
        ("bool", "boolean"),
        ("float", "number"),
        ("List", "array"),
        (None, "null"),
    ],
)
def test_another_languages_type_is_translated(given, meant):
    assert refusal({"type": given}).endswith(f'Did you mean "{meant}"? {TYPES}')


def test_an_older_syntax_is_not_blamed_for_an_unknown_type():
    assert '#/items/0/type: "int" is not a type' in refusal({"items": [{"type": "int"}]})


@pytest.mark.parametrize("draft", DRAFTS[1:])
@pytest.mark.parametrize(
    "schema",
    [
        {"type": []},
        {"type": 5},
        {"items": 5},
        {"dependencies": {"a": 5}},
        {"items": {"minimum": "1"}},
    ],
)
def test_no_malformed_schema_blames_a_union(draft, schema):
    assert "anyOf" not in refusal(schema | {"$schema": draft})


def pet(kind, field):
    properties = {"kind": {"const": kind}, field: {"type": "integer"}}
    return {"type": "object", "properties": properties, "required": [field]}


@pytest.mark.parametrize(
    ("options", "value", "message"),
    [
        ([{"type": "integer"}, {"type": "null"}], "a", '"a" is not of type "integer" or "null"'),
        ([{"type": "null"}, {"type": "integer", "minimum": 3}], 1, "less than the minimum of 3"),
        ([{"enum": [*"abcde"]}, {"const": "f"}], "g", 'not one of "a", "b", "c", "d", "e", "f"'),
        (
            [pet("cat", "age"), pet("dog", "legs")],
            {"kind": "dog", "age": 1},
            '"legs" is a required',
        ),
    ],
)
@pytest.mark.parametrize("keyword", ["anyOf", "oneOf"])
def test_a_value_is_told_what_the_nearest_alternative_wants(keyword, options, value, message):
    recognizer = recognizer_of(tokenrail.JsonSchema({keyword: options}))
    assert message in recognizer.problem(json.dumps(value))


def test_the_command_line_lists_the_types(cli, tmp_path):
    (schema := tmp_path / "schema.json").write_text('{"type": "int"}')
    assert TYPES in cli("check", "--schema", schema, "1").stderr
