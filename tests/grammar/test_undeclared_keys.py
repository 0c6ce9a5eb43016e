import json

import jsonschema
import pydantic
import pytest
from hypothesis import assume, given, settings

from tests.cursor.walks import draw, like_a_parrot
from tests.grammar.test_schema import SCHEMAS, VALUES
from tests.support import BYTES, model_that_wishes, walks
from tokenrail import LLM, ConstraintError, JsonSchema, compile_constraint

A, B = ({"properties": {name: {"type": "integer"}}} for name in "ab")
OBJECT = {"type": "object"}
ASK = [{"role": "user", "content": "Go."}]


@pytest.mark.parametrize(
    ("schema", "accepted", "rejected"),
    [
        (A, {"a": 1}, {"a": 1, "z": 1}),
        ({"items": A}, [{}], [{"z": 1}]),
        ({"allOf": [A, B]}, {"a": 1, "b": 1}, {"z": 1}),
        (A | {"$ref": "#/$defs/b", "$defs": {"b": B}}, {"a": 1, "b": 1}, {"z": 1}),
        (A | {"oneOf": [B | {"required": ["b"]}, {"required": ["c"]}]}, {"c": 1}, {"c": 1, "z": 1}),
        (A | {"required": ["c"]}, {"c": 1}, {"c": 1, "z": 1}),
        (A | {"dependentRequired": {"a": ["c"]}}, {"a": 1, "c": 1}, {"z": 1}),
        (A | {"patternProperties": {"^x": True}}, {"a": 1, "x1": 1}, {"z": 1}),
        (A | {"minProperties": 1}, {"a": 1}, {"z": 1}),
        # These say something of other keys, list none, or cannot do without them.
        (A | {"additionalProperties": True}, {"z": 1}, {"a": "x"}),
        (A | {"additionalProperties": {}}, {"z": 1}, {"a": "x"}),
        (A | {"unevaluatedProperties": {"const": 1}}, {"z": 1}, {"z": 2}),
        (A | {"propertyNames": {"maxLength": 1}}, {"z": 1}, {"zz": 1}),
        (OBJECT, {"z": 1}, 1),
        (OBJECT | {"not": {"properties": {"a": {"const": 1}}}}, {"a": 2, "z": 1}, {"a": 1}),
        (A | {"minProperties": 2}, {"a": 1, "z": 1}, {"a": 1}),
        (A | {"not": {"additionalProperties": False, **A}}, {"z": 1}, {"a": 1}),
        (
            {"type": "array", "uniqueItems": True, "minItems": 3}
            | {"items": OBJECT | {"properties": {"a": {"const": 1}}}},
            [{}, {"a": 1}, {"z": 1}],
            [{}, {}, {}],
        ),
    ],
    ids=str,
)
def test_a_closed_object(schema, accepted, rejected):
    closed = JsonSchema(schema, undeclared_keys=False)
    assert walks(closed, json.dumps(accepted)) and not walks(closed, json.dumps(rejected))


@settings(max_examples=200)
@given(SCHEMAS)
def test_closing_never_makes_a_schema_unsatisfiable(schema):
    assume(any(map(jsonschema.Draft202012Validator(schema).is_valid, VALUES)))
    matcher = compile_constraint(JsonSchema(schema, undeclared_keys=False), BYTES).matcher(40)
    jsonschema.validate(json.loads(draw(matcher, BYTES, like_a_parrot, 0, 40, probes=1)), schema)


class Closed(pydantic.BaseModel):
    a: int


class Open(Closed, extra="allow"):
    pass


@pytest.mark.parametrize(
    ("constraint", "is_open_to_check", "is_open_to_write"),
    [
        (A, True, False),
        (JsonSchema(A, undeclared_keys=True), True, True),
        (JsonSchema(A, undeclared_keys=False), False, False),
        (Closed, False, False),
        (JsonSchema(Closed, undeclared_keys=True), True, True),
        (Open, True, True),
    ],
)
def test_the_default_depends_on_the_use(constraint, is_open_to_check, is_open_to_write, tokenizer):
    wish = '{"a": 1, "z": 2}'
    llm = LLM(model_that_wishes(wish, tokenizer), tokenizer=tokenizer)
    output = llm.chat(ASK, constraint=constraint, temperature=0, jump_forward=False)[0].outputs[0]
    assert output.valid and output.text == (wish if is_open_to_write else '{"a": 1}')
    assert walks(constraint, wish) == is_open_to_check


def find_train(to: str):
    """Find a train.

    Args:
        to: The town.
    """


def stop_train():
    """Stop the train."""


@pytest.mark.parametrize(("tool", "arguments"), [(find_train, {"to": "Bern"}), (stop_train, {})])
def test_a_function_gets_no_argument_that_it_lacks(tool, arguments, tokenizer):
    call = {"name": tool.__name__, "arguments": arguments | {"via": "Olten"}}
    llm = LLM(model_that_wishes(f"<tool_call>\n{json.dumps(call)}", tokenizer), tokenizer=tokenizer)
    options = {"tool_choice": tool.__name__, "temperature": 0, "jump_forward": False}
    output = llm.chat(ASK, tools=[tool], max_tokens=80, **options)[0].outputs[0]
    assert [call.arguments for call in output.tool_calls] == [arguments]


def test_keys_in_any_order():
    schema = {"properties": {"a": True, "b": True}, "required": ["a"]}
    text = '{"z": 0, "b": 1, "a": 2}'
    assert walks(JsonSchema(schema, key_order="any"), text) and not walks(schema, text)
    assert not walks(JsonSchema(schema, key_order="any"), '{"b": 1}')
    with pytest.raises(ConstraintError, match="Unknown key_order"):
        JsonSchema(schema, key_order="sorted")


def test_check_keeps_the_standards_reading_unless_told(cli):
    arguments = ["check", "--schema", json.dumps(A | {"required": ["a"]}), '{"z": 1, "a": 1}']
    assert cli(*arguments).exit_code == 0
    assert "position 2" in cli(*arguments, "--no-undeclared-keys").output
