"""All work on a constraint counts against a limit, so each operation ends or is refused.

Work that is not counted shows here as a test that runs into its time-out.
"""

import contextlib
import re

import numpy as np
import pytest

from tests.grammar import costly
from tests.support import BYTES, allowed_tokens, walks
from tokenrail import ConstraintError, Grammar, JsonSchema, Regex, RequestError, compile_constraint
from tokenrail.grammar import limits
from tokenrail.grammar.backends.export import ExportedGrammar
from tokenrail.grammar.verdict import problem_with
from tokenrail.pacing import current_meter

SMALL_LIMIT = 5000
TOO_MUCH_WORK = "the text takes too much work to judge"
_REFUSAL = "past the limit on|needs .* tokens|malformed|not closed|unclosed|names the token"


@pytest.fixture
def small_limits(monkeypatch):
    for name in ("COMPILE_WORK", "STEP_WORK", "PLAN_WORK"):
        monkeypatch.setattr(limits, name, SMALL_LIMIT)
    monkeypatch.setattr(limits, "WORK_PER_CHARACTER", 0)
    monkeypatch.setattr("tokenrail.grammar.regex.judge._SECONDS", 0.01)


@contextlib.contextmanager
def done_or_refused():
    began = current_meter().work
    try:
        yield
    except (ConstraintError, RequestError) as error:
        assert re.search(_REFUSAL, str(error))
    # One operation may meet several limits, and a loop is charged for a batch of rounds at once.
    assert current_meter().work - began < 20 * SMALL_LIMIT


def walk(compiled, budget, steps=3):
    """Fill masks, accept tokens and read forced text."""
    matcher, random = compiled.matcher(budget), np.random.default_rng(0)
    for _ in range(steps):
        token = random.choice(allowed_tokens(matcher, BYTES))
        assert matcher.accept(token)
        if token in BYTES.stop_ids:
            break
        matcher._cursor._parse.forced_bytes()


@pytest.mark.parametrize("name", costly.MASKED)
def test_what_only_looks_costly_gets_its_masks(name, small_limits):
    compiled = compile_constraint(costly.MASKED[name](), BYTES)
    for budget in (None, 40):
        assert len(allowed_tokens(compiled.matcher(budget), BYTES))
        walk(compiled, budget)


@pytest.mark.timeout(120)
@pytest.mark.parametrize("name", costly.COSTLY)
def test_each_operation_on_a_costly_constraint_ends(name, small_limits):
    constraint, compiled = costly.COSTLY[name](), None
    with done_or_refused():
        compiled = compile_constraint(constraint, BYTES)
    if compiled is None:
        return
    for operation in (
        lambda: walk(compiled, None),
        lambda: walk(compiled, 40),
        lambda: compiled.run_time_checks,
        compiled.recognizer.never_written,
        lambda: problem_with(constraint, "<" + "a" * 30),
        ExportedGrammar(compiled.recognizer.symbol).gbnf,
    ):
        with done_or_refused():
            operation()


def test_nested_optionals_allow_exactly_their_count():
    grammar = costly.gbnf("N? N?", 4)
    allowed = [count for count in range(20) if walks(grammar, f"<{'a' * count}>")]
    assert allowed == list(range(17))


def test_a_verdict_does_not_follow_every_route_to_explain_itself():
    schema = JsonSchema({"type": "object", "properties": {"k": {"allOf": [{"$ref": "#"}] * 2}}})
    assert problem_with(schema, '{"k":' * 40 + "{}" + "}" * 40) is None
    assert "does not satisfy" in problem_with(schema, '{"k":' * 40 + "1" + "}" * 40)


@pytest.mark.parametrize(("depth", "problem"), [(19, None), (40, TOO_MUCH_WORK)])
def test_the_validator_is_not_asked_where_the_routes_to_a_value_are_too_many(depth, problem):
    schema = costly.schema(lambda ref: costly.fields(1, {"allOf": [ref, ref]}), depth)
    assert problem_with(schema, '{"k0":' * depth + "1" + "}" * depth) == problem


def test_a_reference_that_leads_back_is_explained_at_once():
    schema = JsonSchema({"anyOf": [{"$ref": "#"}, {"type": "null"}], "maximum": 3})
    assert problem_with(schema, "null") is None
    began = current_meter().work
    assert "the value at # breaks" in problem_with(schema, "4")
    assert current_meter().work - began < 100


def test_a_verdict_does_not_backtrack_for_ever(small_limits):
    assert problem_with(Regex("(?:a|aa)+b|a+"), "a" * 60) is None


def test_a_text_that_is_too_costly_to_judge_is_not_valid(small_limits):
    grammar = Grammar('root ::= root root root | root "a" root | "a"')
    assert problem_with(grammar, "a" * 5) is None
    assert problem_with(grammar, "a" * 400) == TOO_MUCH_WORK
