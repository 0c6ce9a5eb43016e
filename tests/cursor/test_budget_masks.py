import itertools
import json
import re

import jsonschema
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from benchmarks import budget as benchmark
from benchmarks.data import SHARED, read_cases
from tests.cursor.walks import AWKWARD, draw, every_text, like_a_parrot, uniformly
from tests.grammar.test_regex import is_atomic, patterns
from tests.grammar.test_schema import SCHEMAS, VALUES, compile_or_none
from tests.support import BYTES, EXTRACTION, allowed_tokens, needs_shared
from tokenrail import Choice, Grammar, JsonSchema, Regex, RequestError, compile_constraint

LAYOUTS = st.sampled_from(["default", "compact", "indented", "flexible"])
CHOOSERS = st.sampled_from([uniformly, like_a_parrot])


@settings(max_examples=250)
@given(SCHEMAS, LAYOUTS, st.integers(0, 16), CHOOSERS, st.sampled_from([BYTES, AWKWARD]))
def test_any_schema_finishes_on_time(schema, whitespace, slack, choose, vocabulary):
    examples = list(filter(jsonschema.Draft202012Validator(schema).is_valid, VALUES))
    assume(examples)
    assert compile_or_none(schema)
    compiled = compile_constraint(JsonSchema(schema, whitespace=whitespace), vocabulary)
    indent = 2 if whitespace == "indented" else None
    budget = min(len(json.dumps(example, indent=indent)) for example in examples) + slack
    text = draw(compiled.matcher(max_tokens=budget), vocabulary, choose, slack, budget, probes=2)
    assert text is not None
    jsonschema.validate(json.loads(text), schema)


@settings(max_examples=80)
@given(patterns(), st.integers(0, 5))
def test_any_regex_finishes_on_time(tokenizer, pattern, slack):
    assume(re.fullmatch(pattern, "") or any(re.fullmatch(pattern, text) for text in "ab1 "))
    assume(not is_atomic(pattern))
    compiled = compile_constraint(Regex(pattern), tokenizer)
    text = draw(compiled.matcher(max_tokens=1 + slack), tokenizer, uniformly, slack, 1 + slack)
    assert text is not None and re.fullmatch(pattern, text)


@pytest.mark.parametrize("name", ["json", "jsonl", "csv", "arithmetic", "sql", "python_literal"])
def test_each_builtin_grammar_finishes_on_time(name, tokenizer):
    compiled = compile_constraint(Grammar.builtin(name), tokenizer)
    for seed, budget in enumerate([8, 14, 30]):
        assert draw(compiled.matcher(budget), tokenizer, uniformly, seed, budget) is not None


@needs_shared
def test_real_schemas_finish_on_time(tokenizer):
    cases = [
        c for c in read_cases(SHARED / "data" / "maskbench-sample.jsonl.gz")[5::25] if c["accept"]
    ]
    verdicts = [benchmark.verdict(benchmark.draw_uniformly, tokenizer, case, 0) for case in cases]
    assert set(verdicts) <= {"valid", "does not compile"} and verdicts.count("valid") > 70


@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        (Regex("a+(bb|cccc)*"), "a+(bb|cccc)*"),
        (Choice(["a", "abc", "abcabca", "cc"]), "a|abc|abcabca|cc"),
        (Grammar('root ::= "a" root "b" | "c"'), "c|acb|aacbb|aaacbbb"),
        (Grammar('root ::= root root "b" | "a"'), "a|aab|aaabb|aabab"),
    ],
    ids=str,
)
@pytest.mark.parametrize("budget", [1, 2, 4, 7])
def test_exactly_the_texts_that_fit_with_their_stop_token(constraint, pattern, budget):
    # The stop token is given up only if nothing else fits.
    lengths = range(max(budget, 2))
    texts = ["".join(each) for n in lengths for each in itertools.product("abc", repeat=n)]
    found = every_text(compile_constraint(constraint, BYTES).matcher(max_tokens=budget), BYTES)
    assert sorted(found) == sorted(text for text in texts if re.fullmatch(pattern, text))


@pytest.mark.parametrize("case", EXTRACTION[:4], ids=lambda case: next(iter(case["expected"])))
def test_far_from_the_limit_the_masks_are_unchanged(case, tokenizer):
    compiled = compile_constraint(case["schema"], tokenizer)
    free, budgeted = compiled.matcher(), compiled.matcher(max_tokens=300)
    for token in [*tokenizer.encode(json.dumps(case["expected"])), tokenizer.stop_ids[0]]:
        assert (allowed_tokens(free, tokenizer) == allowed_tokens(budgeted, tokenizer)).all()
        assert free.accept(token) and budgeted.accept(token)


def test_accept_keeps_the_budget_without_a_mask_and_rollback_returns_it():
    matcher = compile_constraint(Regex("a*bb"), BYTES).matcher(max_tokens=6)
    assert [matcher.accept(token) for token in b"aaaa"] == [True, True, True, False]
    twin = matcher.fork()
    matcher.rollback(2)
    assert [matcher.accept(token) for token in b"aaa"] == [True, True, False]
    assert all(map(twin.accept, [*b"bb", 256]))
    twin.rollback(3)
    assert allowed_tokens(twin, BYTES).tolist() == [ord("b")]


@pytest.mark.parametrize(
    ("budget", "message"), [(3, "needs 4 tokens"), (0, "1 or more"), (4.5, "4.5"), (True, "True")]
)
def test_a_budget_that_cannot_be_kept_is_refused(budget, message):
    with pytest.raises(RequestError, match=message):
        compile_constraint(Regex(r"\d{4}"), BYTES).matcher(max_tokens=budget)
