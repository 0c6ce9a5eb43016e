"""The scanner's short cuts change no mask, and its work is bounded."""

import json
import logging
import re

import jsonschema
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tokenrail
from benchmarks.data import constraint_of
from benchmarks.grammar_cases import HARD, REGEXES
from tests.cursor.walks import AWKWARD, draw, uniformly
from tests.support import BYTES, SMOL, allowed_tokens, walks
from tokenrail import ConstraintError, Grammar, Regex, RequestError, compile_constraint
from tokenrail.pacing import current_meter

CASES = {name: Regex(pattern) for name, pattern in REGEXES.items()}
CASES |= {name: constraint_of({"kind": k, "constraint": c}) for name, (k, c) in HARD.items()}
CASES["unicode words"] = Grammar('start: (/\\w+/ | "(" start ")" | /[^\\w()]{1,5}/)+')
CASES["comments"] = Grammar('start: (/[a-z]+\\b/ | "(" start ")")+\n%ignore /#.*/\n%ignore /\\s/')
# About a tenth of a second.
QUICK = 10_000


@pytest.fixture(scope="module")
def smol():
    return tokenrail.load_tokenizer(SMOL)


def checked_walk(constraint, tokenizer, seed, steps):
    """Each mask agrees with the parser on a sample of tokens. Gives the work of each mask."""
    matcher, random = (
        compile_constraint(constraint, tokenizer).matcher(),
        np.random.default_rng(seed),
    )
    odd = [t for t, data in enumerate(tokenizer.token_bytes) if data and not data.strip().isalpha()]
    work = []
    for _ in range(steps):
        began = current_meter().work
        allowed = allowed_tokens(matcher, tokenizer)
        work.append(current_meter().work - began)
        members = set(allowed.tolist())
        sample = [*random.integers(len(tokenizer), size=60), *random.choice(odd, 150)]
        for token in [*sample, *random.choice(allowed, 40)]:
            assert matcher.fork().accept(token) == (token in members), tokenizer.token_bytes[token]
        going_on = allowed[allowed != tokenizer.stop_ids[0]]
        if not len(going_on):
            break
        assert matcher.accept(random.choice(going_on[: random.choice([100, 3000, len(going_on)])]))
    return work


@pytest.mark.parametrize("name", CASES)
def test_masks_agree_with_the_parser_at_a_small_cost(name, smol):
    assert max(checked_walk(CASES[name], smol, 0, 12)) < QUICK


@pytest.mark.parametrize("name", CASES)
def test_an_output_closes_within_its_budget(name, smol):
    compiled = compile_constraint(CASES[name], smol)
    budget = compiled.fewest_tokens() + 5
    text = draw(compiled.matcher(budget), smol, uniformly, 0, budget, probes=2)
    assert text is not None
    assert compiled.recognizer.first_fault(text) is None


def bodies(atoms, joiner):
    counts = st.sampled_from(["({})*", "({})+", "({})?", "({}){{2,7}}", "({}){{0,300}}"])
    pairs = st.sampled_from(["{}" + joiner + "{}", "({}|{})"])
    return st.recursive(
        st.sampled_from(atoms),
        lambda inner: (
            st.builds(str.format, counts, inner) | st.builds(str.format, pairs, inner, inner)
        ),
        max_leaves=6,
    )


RULES = bodies(["[a-z]", "[a-z]+", '[^"(]{1,9}', '" "', '"the"', '"(" root ")"', "x"], " ")
PATTERNS = bodies(["[a-z]", r"\w+", "[^.]{2,5}", "[a-z]{4}", " ", "t", r"\.", "é"], "")


@settings(max_examples=40)
@given(RULES, RULES)
def test_a_random_grammar_gives_its_masks_or_is_refused_by_name(smol, root, x):
    try:
        checked_walk(Grammar(f'root ::= {root}\nx ::= {x} | "."'), smol, 0, 3)
    except ConstraintError as error:
        assert re.search("past the limit on|No text can satisfy", str(error))


@settings(max_examples=60)
@given(PATTERNS, st.lists(st.text("ta .é", max_size=9), min_size=20, max_size=20))
def test_a_random_regex_gives_its_masks_and_agrees_with_re(smol, pattern, texts):
    try:
        checked_walk(Regex(pattern), smol, 0, 3)
    except ConstraintError as error:
        assert "past the limit on" in str(error)
        return
    for text in texts:
        assert walks(Regex(pattern), text) == bool(re.fullmatch(pattern, text))


KINDS = [{"type": "integer"}, {"type": "string"}, {"minimum": 3}, {"type": "null"}, False]
PATTERNED = dict(zip(["ab", "b$", "^a", "cc", "bc"], KINDS, strict=True))


@pytest.mark.parametrize("others", [True, False, {"type": "boolean"}])
def test_many_pattern_properties_agree_with_a_validator(others):
    schema = {"type": "object", "patternProperties": PATTERNED, "additionalProperties": others}
    random = np.random.default_rng(0)
    for _ in range(150):
        key = "".join(random.choice(list("abcx"), random.integers(5)))
        value = {key: [1, 4, "s", None, True][random.integers(5)]}
        is_valid = jsonschema.Draft202012Validator(schema).is_valid(value)
        assert walks(schema, json.dumps(value)) == is_valid, value
    compiled = compile_constraint(schema | {"minProperties": 2}, BYTES)
    for seed in range(5):
        text = draw(compiled.matcher(40), BYTES, uniformly, seed, 40, probes=2)
        jsonschema.validate(json.loads(text), schema)


def test_a_key_may_need_the_patterns_of_several_schemas():
    closed = [{"patternProperties": {p: True}, "additionalProperties": False} for p in "abc"]
    assert walks({"allOf": closed, "minProperties": 1, "type": "object"}, '{"cab": 1}')


def test_a_listed_number_may_begin_an_array():
    assert walks({"items": {"enum": [13, 17]}}, "[13, 17]")


def test_a_mask_past_the_limit_on_work_is_an_error_that_names_it(smol, monkeypatch):
    matcher = compile_constraint(Grammar('root ::= ([a-y]+ | "[" root "]")+'), smol).matcher()
    with monkeypatch.context() as patch, pytest.raises(ConstraintError, match="work for one mask"):
        patch.setattr("tokenrail.grammar.limits.STEP_WORK", 3)
        allowed_tokens(matcher, smol)
    assert len(allowed_tokens(matcher, smol)) > 1000


def test_a_request_past_the_limit_on_work_harms_no_other(tiny, monkeypatch):
    monkeypatch.setattr("tokenrail.grammar.limits.STEP_WORK", 3)
    constraints = [Grammar('root ::= ([b-y]+ | "{" root "}")+'), None]
    failed, other = tiny.generate(["a", "b"], constraint=constraints, max_tokens=4)
    assert "past the limit on units of work" in failed.outputs[0].error
    assert other.outputs[0].error is None


def test_a_part_that_is_never_written_is_reported(caplog):
    parts = {"long": {"type": "array", "minItems": 10**7}, "odd": {"const": 1, "type": "string"}}
    compiled = compile_constraint({"type": "object", "properties": parts | {"no": False}}, BYTES)
    with caplog.at_level(logging.WARNING):
        report = compiled.recognizer.never_written()
    assert sorted(report) == ["#/properties/long", "#/properties/odd"]
    assert "#/properties/long of the schema are never written" in caplog.text


def test_a_budget_that_is_plainly_too_small_is_refused_without_a_plan():
    compiled = compile_constraint({"type": "string", "minLength": 1_000_000}, BYTES)
    began = current_meter().work
    with pytest.raises(RequestError, match="needs 1000002 tokens"):
        compiled.matcher(50)
    assert current_meter().work - began < QUICK


def test_a_long_chain_of_references_is_refused():
    chain = {str(at): {"$ref": f"#/$defs/{at + 1}"} for at in range(6000)} | {"6000": {}}
    with pytest.raises(ConstraintError, match="references that follow one another"):
        compile_constraint({"$defs": chain, "$ref": "#/$defs/0"}, BYTES)


PLATFORMS = "^(windows|macos|android|linux)$"
FIELDS = {f"^field{at}:(en|nl):[0-3]$": {"type": "string"} for at in range(40)}
HOST = r"^(?!.*://)(?=.{1,255}$)(.{1,63}\.){1,127}(?![0-9]*$)[a-z0-9-]+$"


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"type": "string", "pattern": HOST}, "www.example.com"),
        (
            {"patternProperties": {PLATFORMS: {}}, "additionalProperties": False},
            {"windows": 1, "android": 2, "linux": 3},
        ),
        ({"patternProperties": FIELDS, "additionalProperties": False}, {"field7:nl:2": "a"}),
    ],
    ids=["a host name", "few keys", "many patterns"],
)
def test_the_slowest_kinds_of_real_schema_stay_quick(schema, value, smol):
    matcher = compile_constraint(schema, smol).matcher()
    for token in smol.encode(json.dumps(value)):
        began = current_meter().work
        assert token in allowed_tokens(matcher, smol)
        assert current_meter().work - began < 2 * QUICK
        assert matcher.accept(token)


def test_a_key_that_is_taken_cannot_be_begun_in_any_spelling():
    schema = {"patternProperties": {PLATFORMS: {}}, "additionalProperties": False}
    matcher = compile_constraint(schema, BYTES).matcher()
    assert all(map(matcher.accept, b'{"android": 1, "'))
    assert set(allowed_tokens(matcher, BYTES).tolist()) == set(b"wml\\")


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "array", "items": {"type": "string", "pattern": "[0-9a-f]{3}"}},
        {"type": "array", "items": {"type": "string", "pattern": 'a"|é$'}},
        {"type": "array", "items": {"type": "string", "not": {"enum": ["a", "abc"]}}},
        {"type": "array", "items": {"type": "string", "pattern": "a", "not": {"pattern": "bc"}}},
    ],
)
def test_a_string_that_no_text_spoils_gets_the_parsers_own_mask(schema):
    matcher = compile_constraint(schema, AWKWARD).matcher()
    for byte in '["abé\\u0061'.encode():
        assert matcher.accept(byte)
        accepted = [token for token in range(len(AWKWARD)) if matcher.fork().accept(token)]
        assert allowed_tokens(matcher, AWKWARD).tolist() == accepted
