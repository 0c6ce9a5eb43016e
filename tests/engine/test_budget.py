import json
import re

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.grammar.test_regex import patterns
from tests.grammar.test_schema import SCHEMAS
from tests.support import EXTRACTION
from tokenrail import LLM, Choice, ConstraintError, JsonSchema, Regex, RequestError

SCHEMA = EXTRACTION[1]["schema"]


def tightest(llm, constraint, slack, seed):
    """Outputs whose budget is `slack` above the least that the engine asks for."""
    needed = 1
    try:
        llm.generate([[50]], constraint=constraint, max_tokens=1)
    except RequestError as error:
        needed = int(re.search(r"needs (\d+) tokens", str(error))[1])
    except ConstraintError:
        return []
    return llm.generate([[50]], constraint=constraint, max_tokens=needed + slack, n=2, seed=seed)[
        0
    ].outputs


@settings(max_examples=100)
@given(patterns(), st.integers(0, 3), st.integers(0, 99))
def test_a_regex_always_finishes(tiny, pattern, slack, seed):
    for output in tightest(tiny, Regex(f"(?:{pattern})[xé]+12"), slack, seed):
        assert output.valid and re.fullmatch(f"(?:{pattern})[xé]+12", output.text)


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
def test_valid_is_never_wrongly_true(tiny, schema, whitespace):
    constraint = JsonSchema(
        {"type": "array", "minItems": 1, "items": schema}, whitespace=whitespace
    )
    for output in tightest(tiny, constraint, 8, 0):
        assert output.valid or output.error
        if output.valid:
            jsonschema.validate(json.loads(output.text)[0], schema)


@pytest.mark.parametrize("seed", range(1, 6))
def test_an_output_that_just_fits_is_unchanged(tiny, seed):
    def run(**options):
        return tiny.generate("x", constraint=SCHEMA, seed=seed, **options)[0].outputs[0]

    free = run(on_length="truncate")
    exact, short = run(max_tokens=len(free.token_ids) - 1), run(max_tokens=len(free.token_ids) - 4)
    assert (exact.text, exact.finish_reason) == (free.text, "stop")
    assert (short.valid, short.finish_reason) == (True, "length")
    assert (
        len(short.token_ids) <= len(free.token_ids) - 4
        and short.token_ids[:12] == free.token_ids[:12]
    )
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


def test_past_its_bound_the_engine_says_why(tiny):
    output = tiny.generate("x", constraint={"type": "string", "pattern": r"^(?<=ab)c$"}, seed=0)[
        0
    ].outputs[0]
    assert output.valid is False and "run-time checks" in output.error
