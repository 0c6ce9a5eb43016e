import json
import re

import jsonschema
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from tests.grammar.test_regex import TEXTS, is_atomic, patterns
from tests.grammar.test_schema import SCHEMAS, VALUES
from tests.support import EXTRACTION
from tokenrail import LLM, Choice, JsonSchema, Regex, RequestError

SCHEMA = EXTRACTION[1]["schema"]


def tightest(llm, constraint, slack, seed):
    """Outputs whose budget is `slack` above the least that the engine asks for."""
    needed = 1
    try:
        llm.generate([[50]], constraint=constraint, max_tokens=1)
    except RequestError as error:
        needed = int(re.search(r"needs (\d+) tokens", str(error))[1])
    (result,) = llm.generate(
        [[50]], constraint=constraint, max_tokens=needed + slack, n=2, seed=seed
    )
    assert all(len(output.token_ids) <= needed + slack for output in result.outputs)
    return result.outputs


@settings(max_examples=100)
@given(patterns(), st.integers(0, 3), st.integers(0, 99))
def test_a_regex_always_finishes(tiny, pattern, slack, seed):
    whole = f"(?:{pattern})[xé]+12"
    assume(not is_atomic(pattern) and any(re.fullmatch(whole, text + "x12") for text in TEXTS))
    for output in tightest(tiny, Regex(whole), slack, seed):
        assert output.valid and re.fullmatch(whole, output.text)


@settings(max_examples=40)
@given(st.lists(st.text(min_size=1), min_size=1), st.integers(0, 2))
def test_a_choice_always_finishes(tiny, values, slack):
    spellable = [
        value for value in values if all(c >= " " and c < "\U00020000" for c in value)
    ] or ["a b c"]
    assert all(
        output.valid and output.text in spellable
        for output in tightest(tiny, Choice(spellable), slack, 0)
    )


@settings(max_examples=100)
@given(SCHEMAS, st.sampled_from(["default", "indented", "flexible"]))
def test_a_schema_always_finishes(tiny, schema, whitespace):
    assume(any(map(jsonschema.Draft202012Validator(schema).is_valid, VALUES)))
    constraint = JsonSchema(
        {"type": "array", "minItems": 1, "items": schema}, whitespace=whitespace
    )
    for output in tightest(tiny, constraint, 8, 0):
        assert output.valid, output.error
        jsonschema.validate(json.loads(output.text), json.loads(constraint.source))


@pytest.mark.parametrize("seed", range(1, 6))
@pytest.mark.parametrize("whitespace", ["default", "spaced"])
def test_an_output_that_just_fits_is_unchanged(tiny, seed, whitespace):
    def run(**options):
        schema = JsonSchema(SCHEMA, whitespace=whitespace)
        return tiny.generate("x", constraint=schema, seed=seed, **options)[0].outputs[0]

    free = run(on_length="truncate")
    exact, short = run(max_tokens=len(free.token_ids) - 1), run(max_tokens=len(free.token_ids) - 3)
    assert (exact.text, exact.finish_reason) == (free.text, "stop")
    assert short.valid and len(short.token_ids) <= len(free.token_ids) - 3
    assert short.value["order_number"] == free.value["order_number"]
    if whitespace == "spaced":
        assert short.finish_reason == "length" and short.token_ids[:12] == free.token_ids[:12]
    cut = run(max_tokens=20, on_length="truncate")
    assert (cut.token_ids, cut.valid, cut.value, cut.finish_reason) == (
        free.token_ids[:20],
        False,
        None,
        "length",
    )


def test_the_end_of_the_context_is_a_budget(tiny_folder):
    llm = LLM(tiny_folder, max_seq_len=40)
    output = llm.generate([[50] * 30], constraint=Regex('"[a-z ]{9,}"'), max_tokens=999, seed=0)[
        0
    ].outputs[0]
    assert output.valid and len(output.token_ids) <= 10
    with pytest.raises(RequestError, match="needs 12 tokens.*Shorten the prompt"):
        llm.generate([[50] * 30], constraint=Regex(r"\d{12}"))


def test_a_stop_string_is_marked_when_it_breaks_the_output(tiny):
    broken, whole = (
        r.outputs[0]
        for r in tiny.generate(
            ["x"] * 2, constraint=[Regex("a-b"), Regex("a(-b)?-?")], stop="-", logit_bias={29: 100}
        )
    )
    assert (broken.text, broken.valid, whole.text, whole.valid) == ("a", False, "a", True)


@pytest.mark.parametrize(
    "schema",
    [
        {
            "type": "array",
            "items": {"type": "integer", "minimum": 1, "maximum": 4},
            "uniqueItems": True,
            "minItems": 4,
        },
        {"type": "integer", "multipleOf": 997, "minimum": 1000, "maximum": 9999},
        {
            "type": "string",
            "pattern": r"^([ab])\1$",
            "maxLength": 2,
            "allOf": [{"pattern": "^[a-c]*$"}],
        },
    ],
    ids=str,
)
def test_the_engine_gets_past_run_time_checks(tiny, schema):
    for output in tiny.generate("x", constraint=schema, n=8, seed=0, max_tokens=60)[0].outputs:
        assert output.valid
        jsonschema.validate(output.value, schema)


@pytest.mark.parametrize("max_tokens", [24, 60])
def test_unique_objects_finish(tiny, max_tokens):
    name = {"properties": {"name": {"type": "string"}}, "additionalProperties": False}
    schema = {"type": "array", "minItems": 3, "uniqueItems": True}
    schema["items"] = name | {"type": "object", "required": ["name"]}
    (result,) = tiny.generate("a", constraint=schema, max_tokens=max_tokens, n=16, seed=0)
    for output in result.outputs:
        assert output.valid and len(output.token_ids) <= max_tokens
        jsonschema.validate(output.value, schema)


@pytest.mark.parametrize("max_tokens", range(7, 14))
def test_a_healed_prompt_costs_no_room(tiny, max_tokens):
    (result,) = tiny.generate("Say ", constraint=Regex("[a-z]+[.][.]1"), max_tokens=max_tokens, n=8)
    assert all(output.valid and len(output.token_ids) <= max_tokens for output in result.outputs)


def test_past_its_bound_the_engine_says_why(tiny):
    output = tiny.generate("x", constraint={"type": "string", "pattern": r"^(?<=ab)c$"}, seed=0)[
        0
    ].outputs[0]
    assert output.valid is False and "run-time checks" in output.error
