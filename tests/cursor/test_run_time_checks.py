"""The masks are exact where a run-time check applies, and finish on time there too."""

import itertools
import json

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.cursor.walks import AWKWARD, draw, every_text, like_a_parrot, uniformly
from tests.support import BYTES, GRAMMAR_BACKENDS, allowed_tokens, walks
from tokenrail import JsonSchema, compile_constraint
from tokenrail.grammar.schema.validator import read_json

FLAG, TEXT = {"type": "boolean"}, {"type": "string"}
DIGITS = {"type": "integer", "minimum": 1, "maximum": 3}


def record(required=(), **properties):
    closed = {"type": "object", "additionalProperties": False}
    return closed | {"properties": properties, "required": list(required or properties)}


def unique(items, least=0, **more):
    return {"type": "array", "items": items, "uniqueItems": True, "minItems": least, **more}


CHECKED = {
    "integers": unique({"type": "integer"}, 4),
    "few integers": unique(DIGITS, 3),
    "two digits": unique({"type": "integer", "minimum": 10, "maximum": 14}, 4),
    "numbers": unique({"type": "number"}, 3),
    "strings": unique(TEXT, 3),
    "short strings": unique(TEXT | {"maxLength": 1}, 4),
    "patterned strings": unique(TEXT | {"pattern": "^[ab]{1,2}$"}, 5),
    "anything": unique(True, 3),
    "named objects": unique(record(name=TEXT), 3),
    "a text and a flag": unique(record(name=TEXT, on=FLAG), 3),
    "few objects": unique(record(["a"], a=FLAG, b={"enum": ["x"]}), 3),
    "open objects": unique({"type": "object"}, 3),
    "nested": unique(unique(DIGITS, 1, maxItems=2), 4),
    "rival items": unique(DIGITS, 3, prefixItems=[DIGITS, {"enum": [1, 2]}, {"const": 1}]),
    "keys": {"type": "object", "properties": {"a": FLAG}, "minProperties": 4},
    "few keys": record() | {"patternProperties": {"^[ab]$": FLAG}, "minProperties": 1},
    "multiples": {"type": "integer", "multipleOf": 997, "minimum": 1000, "maximum": 9_999_999},
    "any multiple": {"type": "number", "multipleOf": 86.401, "exclusiveMaximum": 0},
    "unique multiples": unique({"type": "integer", "multipleOf": 101, "minimum": 1}, 3),
    "backreference": TEXT | {"pattern": r"^([a-c])-([xy])\1\2$"},
    "not a date": TEXT | {"not": {"format": "date"}, "maxLength": 10},
    "contains": {"type": "array", "prefixItems": [DIGITS], "items": DIGITS, "maxItems": 3}
    | {"contains": {"const": 2}},
    "not unique": {"type": "array", "items": DIGITS, "maxItems": 3, "not": {"uniqueItems": True}},
}


@pytest.fixture(params=["bytes", "awkward", "smol"])
def vocabulary(request, tokenizer):
    return {"bytes": BYTES, "awkward": AWKWARD, "smol": tokenizer}[request.param]


def assert_valid(text, schema):
    # `read_json` refuses a repeated key. jsonschema divides in floats, which 86.401 upsets.
    value = read_json(text)
    if schema.get("multipleOf") == 86.401:
        assert value < 0 and round(value * 1000) % 86401 == 0
    else:
        jsonschema.validate(value, schema, format_checker=jsonschema.FormatChecker())


@pytest.mark.parametrize("name", CHECKED)
def test_no_mask_is_empty_and_no_allowed_token_is_refused(name, vocabulary):
    compiled = compile_constraint(CHECKED[name], vocabulary)
    for seed, choose in enumerate([uniformly, like_a_parrot, like_a_parrot]):
        if (text := draw(compiled.matcher(), vocabulary, choose, seed, 40)) is not None:
            assert_valid(text, CHECKED[name])


@pytest.mark.parametrize("name", CHECKED)
def test_every_output_finishes_within_the_budget(name, vocabulary):
    compiled = compile_constraint(CHECKED[name], vocabulary)
    for slack, choose in itertools.product([0, 2, 9], [uniformly, like_a_parrot]):
        budget = compiled.fewest_tokens() + slack
        text = draw(
            compiled.matcher(max_tokens=budget), vocabulary, choose, slack, budget, probes=2
        )
        assert text is not None
        assert_valid(text, CHECKED[name])


@pytest.mark.parametrize("name", CHECKED)
def test_accept_takes_nothing_that_the_mask_lacks(name):
    matcher, compared = compile_constraint(CHECKED[name], AWKWARD).matcher(), []

    def compare_and_choose(allowed, *others):
        taken = [token for token in range(32, len(AWKWARD)) if matcher.fork().accept(token)]
        compared.append(taken == [token for token in allowed if token >= 32])
        return like_a_parrot(allowed, *others)

    draw(matcher, AWKWARD, compare_and_choose, 0, 12)
    assert compared and all(compared)


def arrays(values, longest):
    return [list(each) for n in range(longest + 1) for each in itertools.product(values, repeat=n)]


@pytest.mark.parametrize(
    ("name", "candidates"),
    [
        ("few integers", arrays([1, 2, 3], 4)),
        ("rival items", arrays([1, 2, 3], 4)),
        ("contains", arrays([1, 2, 3], 3)),
        ("not unique", arrays([1, 2, 3], 3)),
        ("few objects", arrays([{"a": a} | b for a in (True, False) for b in ({}, {"b": "x"})], 5)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_masks_lead_to_exactly_the_valid_texts(name, candidates):
    compiled = compile_constraint(JsonSchema(CHECKED[name], whitespace="spaced"), BYTES)
    valid = filter(jsonschema.Draft202012Validator(CHECKED[name]).is_valid, candidates)
    assert sorted(every_text(compiled.matcher(), BYTES)) == sorted(map(json.dumps, valid))


@settings(max_examples=60)
@given(st.integers(101, 90_000), st.sampled_from([1, 10, 1000]), st.integers(-3000, 3000))
def test_no_multiple_is_lost(modulus, scale, count):
    step, value = modulus / scale, modulus * count / scale
    schema = {"type": "number", "multipleOf": step, "minimum": -1e9, "maximum": 1e9}
    assert walks(schema, json.dumps(value))
    assert not walks(schema, json.dumps((modulus * count + 1) / scale))


@pytest.mark.parametrize("backend", GRAMMAR_BACKENDS)
@pytest.mark.parametrize("name", ["few integers", "named objects", "few keys"])
def test_another_back_end_is_exact_too(backend, name):
    compiled = compile_constraint(CHECKED[name], BYTES, grammar_backend=backend)
    for seed in range(4):
        assert_valid(draw(compiled.matcher(70), BYTES, like_a_parrot, seed, 70), CHECKED[name])


def test_a_declared_key_cannot_come_in_disguise():
    schema = {"type": "object", "properties": {"a": {"const": 1}}}
    matcher = compile_constraint(schema, AWKWARD).matcher()
    assert all(map(matcher.accept, b'{"\\u00'))
    spelled = {AWKWARD.token_bytes[token] for token in allowed_tokens(matcher, AWKWARD)}
    assert b"61" in spelled and b'12"' in spelled and b'61"' not in spelled
