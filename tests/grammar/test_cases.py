"""The reported cases, and the two public suites."""

import collections

import pytest

import tokenrail
from benchmarks.data import SHARED, constraint_of, read_cases
from tests.support import GRAMMAR_BACKENDS, ROOT, needs_shared, walks
from tokenrail.tokenizer.bytewise import ByteTokenizer

REPORTED = read_cases(ROOT / "tests" / "data" / "reported-cases.jsonl")
# These are recursive, or have too many states.
BEYOND_OUTLINES = (
    "recursive-root-ref",
    "large-max-length",
    "gbnf-indirect-left-recursion",
    "gbnf-greedy-rule-before-delimiter",
)


def verdict(case, tokenizer, backend="auto"):
    try:
        constraint = constraint_of(case)
        tokenrail.compile_constraint(constraint, tokenizer, grammar_backend=backend)
    except tokenrail.ConstraintError:
        return "pass" if case["expect"] == "error" else "refused"
    if any(walks(constraint, text, tokenizer, backend) for text in case["reject"]):
        return "invalid"
    return (
        "pass"
        if all(walks(constraint, text, tokenizer, backend) for text in case["accept"])
        else "narrow"
    )


@pytest.mark.parametrize("backend", GRAMMAR_BACKENDS)
@pytest.mark.parametrize("case", REPORTED, ids=lambda case: case["id"])
def test_reported_case(case, backend, tokenizer):
    is_beyond = backend == "outlines" and case["id"] in BEYOND_OUTLINES
    assert verdict(case, tokenizer, backend) == ("refused" if is_beyond else "pass")


@needs_shared
def test_json_schema_test_suite(tokenizer):
    cases = read_cases(SHARED / "data" / "json-schema-test-suite.jsonl.gz")
    counts = collections.Counter(verdict(case, tokenizer) for case in cases)
    assert counts["invalid"] == 0
    assert counts["pass"] >= 315


@needs_shared
def test_a_third_of_the_maskbench_sample(tokenizer):
    cases = read_cases(SHARED / "data" / "maskbench-sample.jsonl.gz")[::3]
    counts = collections.Counter(verdict(case, tokenizer) for case in cases)
    assert counts["invalid"] == 0
    assert counts["pass"] >= 0.97 * len(cases)


def test_a_back_end_that_is_too_old_says_so(monkeypatch):
    monkeypatch.setattr("importlib.metadata.version", lambda name: "0.1.26")
    with pytest.raises(tokenrail.ConfigError, match="needs outlines-core 0.2.14, and 0.1.26"):
        tokenrail.compile_constraint(
            tokenrail.Regex("a"), ByteTokenizer(), grammar_backend="outlines"
        )
