import datetime
import decimal
import enum
import json
import pickle
import uuid
from typing import Annotated, Literal

import jsonschema
import numpy as np
import pydantic
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from tests.support import BYTES, GRAMMAR_BACKENDS, allowed_tokens, sample_text, walks
from tokenrail import ConstraintError, JsonSchema, compile_constraint
from tokenrail.grammar.schema.formats import format_named
from tokenrail.registry.plugins import installed

DRAFT_4 = {"$schema": "http://json-schema.org/draft-04/schema#"}
DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}
VALUES = [
    None,
    True,
    0,
    1,
    2,
    -3,
    2.5,
    12,
    "",
    "a",
    "ab",
    "ba1",
    [],
    [1],
    [1, 1],
    ["a", 2],
    {},
    {"a": 1},
    {"b": "a"},
    {"c": []},
]
NAMES = st.sampled_from("abc")
COUNTS = st.integers(0, 2)
BOUNDS = st.sampled_from([-3, 0, 1, 2.5, 12])
LEAVES = st.one_of(
    st.fixed_dictionaries({keyword: values})
    for keyword, values in {
        "type": st.sampled_from(
            [
                "null",
                "boolean",
                "integer",
                "number",
                "string",
                "array",
                "object",
                ["string", "integer"],
            ]
        ),
        "enum": st.lists(st.sampled_from(VALUES), min_size=1, max_size=3, unique_by=json.dumps),
        "multipleOf": st.sampled_from([2, 0.5, 250]),
        "pattern": st.sampled_from(["a", "^a", "b$", "^[a-c]*$", "^(?!a)"]),
        "required": st.lists(NAMES, max_size=2, unique=True),
        "uniqueItems": st.just(True),
        "dependentRequired": st.just({"a": ["b"]}),
        **dict.fromkeys(["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"], BOUNDS),
        **{
            end + noun: COUNTS
            for end in ("min", "max")
            for noun in ("Length", "Items", "Properties")
        },
    }.items()
)


def _nested(inner):
    lists, anything = st.lists(inner, min_size=1, max_size=3), inner | st.booleans()
    keywords = {
        **dict.fromkeys(["allOf", "anyOf", "oneOf", "prefixItems"], lists),
        **dict.fromkeys(
            ["not", "items", "contains", "additionalProperties", "propertyNames"], anything
        ),
        **dict.fromkeys(["unevaluatedProperties", "unevaluatedItems"], anything),
        **dict.fromkeys(
            ["properties", "patternProperties", "dependentSchemas"],
            st.dictionaries(NAMES, anything, max_size=2),
        ),
    }
    return st.one_of(
        st.one_of(st.fixed_dictionaries({keyword: values}) for keyword, values in keywords.items()),
        st.fixed_dictionaries({"if": inner, "then": inner, "else": inner}),
        st.builds(lambda a, b, c: a | b | c, inner, inner, inner),
    )


SCHEMAS = st.recursive(LEAVES, _nested, max_leaves=8)


def compile_or_none(schema, backend="auto"):
    try:
        return compile_constraint(JsonSchema(schema), BYTES, grammar_backend=backend)
    except ConstraintError:
        return None


@pytest.mark.parametrize("backend", GRAMMAR_BACKENDS)
@settings(max_examples=50)
@given(schema=SCHEMAS)
def test_every_sampled_text_is_valid(schema, backend):
    compiled, random = compile_or_none(schema, backend), np.random.default_rng(0)
    if compiled is None:
        is_valid = jsonschema.Draft202012Validator(schema).is_valid
        assert backend == "outlines" or not any(map(is_valid, VALUES))
    texts = [sample_text(compiled, BYTES, random) for _ in range(4)] if compiled else []
    # Hypothesis fails a test that passes over most of its examples.
    assume(any(texts))
    for text in filter(None, texts):
        jsonschema.validate(json.loads(text), schema)


@settings(max_examples=500)
@given(SCHEMAS)
def test_the_parser_alone_agrees_with_jsonschema(schema):
    """Without the final validator, which would hide a fault of the masks."""
    from tokenrail.grammar.core.machine import Position
    from tokenrail.grammar.recognizer import recognizer_of

    is_valid = jsonschema.Draft202012Validator(schema).is_valid
    if compile_or_none(schema) is None:
        assert not any(map(is_valid, VALUES))
        return
    start = Position.start(recognizer_of(JsonSchema(schema)).symbol)
    for value in VALUES:
        position = start.after(json.dumps(value).encode(), bytearray())
        assert bool(position and position.is_final) == is_valid(value), value


NUMBERS = (
    st.integers(-2000, 2000)
    | st.floats(-50, 50).map(lambda x: round(x, 3))
    | st.sampled_from([1e-7, 1e22, -1e300])
)


@settings(max_examples=150)
@given(
    NUMBERS,
    NUMBERS,
    st.booleans(),
    st.sampled_from(["integer", "number"]),
    st.lists(NUMBERS, max_size=8),
)
def test_numeric_bounds(first, second, is_exclusive, kind, others):
    low, high = sorted([first, second])
    names = ("exclusiveMinimum", "exclusiveMaximum") if is_exclusive else ("minimum", "maximum")
    schema = {"type": kind, names[0]: low, names[1]: high}
    compiled = compile_or_none(schema)
    for value in [low, high, low + 1, high - 1, low - 0.001, high + 0.001, *others]:
        if abs(value) < 1e15 and abs(value) > 1e-4 and (kind == "number" or isinstance(value, int)):
            is_valid = jsonschema.Draft202012Validator(schema).is_valid(value)
            assert (compiled is not None and walks(schema, json.dumps(value))) == is_valid, value


@pytest.mark.parametrize(
    "name", [name for name in installed().formats.claims if not format_named(name).is_loose]
)
def test_a_format_is_in_the_masks_and_never_leads_to_a_dead_end(name):
    compiled = compile_constraint(DRAFT_4 | {"type": "string", "format": name}, BYTES)
    assert compiled.run_time_checks == []
    random = np.random.default_rng(1)
    for _ in range(15):
        matcher, allowed = compiled.matcher(), []
        while 256 not in allowed:
            allowed = allowed_tokens(matcher, BYTES)
            assert matcher.accept(
                34 if 34 in allowed and random.random() < 0.3 else random.choice(allowed)
            )


@pytest.mark.parametrize(
    ("schema", "accepted", "rejected"),
    [
        (DRAFT_4 | {"format": "uuid"}, f'"{uuid.UUID(int=7)}"', '"7"'),
        (DRAFT_4 | {"minimum": 1, "exclusiveMinimum": True}, "2", "1"),
        ({"items": [{"type": "integer"}], "additionalItems": False}, "[1]", "[1, 2]"),
        (DRAFT_7 | {"dependencies": {"a": ["b"]}}, '{"a": 1, "b": 2}', '{"a": 1}'),
        ({"type": "string", "enum": ["a"], "nullable": True}, "null", "1"),
        (
            {"$defs": {"n": {"type": "integer"}}, "$ref": "#/$defs/n", "nullable": True},
            "null",
            '"a"',
        ),
        ({"$defs": {"n": {"$anchor": "n", "type": "integer"}}, "$ref": "#n"}, "1", '"a"'),
        ({"type": "object"}, '{"a": 1, "b": {"a": 2}}', '{"a": 1, "\\u0061": 2}'),
        ({"type": "string"}, '"\\ud83d\\ude42"', '"\\ud83d"'),
        ({"pattern": "^A$"}, '"\\u0041"', '"A\\n"'),
        ({"pattern": r"^[\w-.]+\p{Lu}$"}, '"a-.É"', '"é-.É"'),
        ({"pattern": r"^(a|b)\1$"}, '"aa"', '"ab"'),
        ({"patternProperties": {"^{x}$": {"type": "null"}}}, '{"{x}": null}', '{"{x}": 1}'),
        ({"multipleOf": 0.01}, "19.99", "19.991"),
        ({"exclusiveMaximum": 1}, "0.999", "0.99999999999999999999"),
        ({"type": "number", "minimum": 0}, "1e-05", "1e999"),
        ({"uniqueItems": True}, "[1, true, [1]]", '[{"a": 1}, {"a": 1.0}]'),
        ({"const": {"a": 1, "b": [None]}}, '{"b": [null], "a": 1}', '{"a": 1}'),
    ],
    ids=str,
)
def test_keywords(schema, accepted, rejected, tokenizer):
    assert walks(schema, accepted, tokenizer)
    assert not walks(schema, rejected, tokenizer)


def test_whitespace_modes():
    record = {"a": [1, {"b": []}]}
    texts = {
        "spaced": json.dumps(record),
        "compact": json.dumps(record, separators=(",", ":")),
        "indented": json.dumps(record, indent=2),
        "odd": '{ "a"\t:[1 ,\r\n{"b":[ ] }] }',
    }
    wider = {"default": {"spaced", "indented"}, "flexible": set(texts)}
    for mode in ("default", "spaced", "compact", "indented", "flexible"):
        admitted = {
            name for name, text in texts.items() if walks(JsonSchema(True, whitespace=mode), text)
        }
        assert admitted == wider.get(mode, {mode})


def test_run_time_checks_name_their_places():
    tags = {"type": "array", "uniqueItems": True}
    schema = {"properties": {"a/b": tags, "listed": tags | {"items": {"enum": ["x", "y"]}}}}
    assert compile_constraint(schema, BYTES).run_time_checks == ["#/properties/a~1b/uniqueItems"]


class Size(enum.Enum):
    SMALL = "s"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]


class Home(pydantic.BaseModel):
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]
    since: datetime.datetime
    rent: decimal.Decimal
    rooms: dict[str, tuple[int, Size]]
    neighbour: "Home | None" = None


def test_what_pydantic_emits():
    since = datetime.datetime(2030, 1, 2, tzinfo=datetime.UTC)
    home = Home(pet=Dog(kind="dog"), since=since, rent="1.50", rooms={"hall": (1, Size.SMALL)})
    text = json.dumps(home.model_copy(update={"neighbour": home}).model_dump(mode="json"))
    constraint = pickle.loads(pickle.dumps(JsonSchema(Home)))
    assert walks(constraint, text)
    assert constraint.value_of(text).neighbour == home
    assert compile_constraint(constraint, BYTES).run_time_checks == []


def nested(depth):
    schema = {"type": "null"}
    for _ in range(depth):
        schema = {"type": "object", "properties": {"a": schema}, "required": ["a"]}
    return schema


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"$ref": "https://example.com/a.json"}, r"remote \$ref.*\$defs"),
        ({"$ref": "#/$defs/missing"}, "missing"),
        ({"properties": {"a": {"type": "text"}}}, "#/properties/a/type"),
        (
            {
                "type": "object",
                "required": ["a"],
                "properties": {"a": {"type": "integer", "minimum": 0.2, "maximum": 0.8}},
            },
            "at #/properties/a",
        ),
        (
            {"type": "object", "required": ["a"], "properties": {"a": {"$ref": "#"}}},
            "No JSON value",
        ),
        ({"$ref": "#"}, "No JSON value"),
        (
            {"type": "array", "uniqueItems": True, "minItems": 3, "items": {"type": "boolean"}},
            "No JSON value",
        ),
        ({"type": "array", "contains": False}, "No JSON value"),
        ({"type": "string", "minLength": 10**9}, "limit on bytes"),
        (nested(400), "limit on nesting"),
        ("{'a': 1}", "line 1 column 2"),
        ({"maximum": float("nan")}, "cannot be read"),
        ([1], "not an object"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_refusals_name_the_cause(schema, message):
    with pytest.raises(ConstraintError, match=message):
        compile_constraint(JsonSchema(schema), BYTES)


def test_nesting_50_deep_works():
    assert walks(nested(50), '{"a": ' * 50 + "null" + "}" * 50)


def test_the_work_to_compile_is_limited(monkeypatch):
    monkeypatch.setattr("tokenrail.grammar.limits.COMPILE_WORK", -1)
    with pytest.raises(ConstraintError, match="units of work to compile"):
        compile_constraint(nested(7), BYTES)


def test_references_that_double_at_each_level_do_not_hang():
    levels = {str(n): {"anyOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(40)}
    assert walks({"$defs": levels | {"40": {"type": "null"}}, "$ref": "#/$defs/0"}, "null")
