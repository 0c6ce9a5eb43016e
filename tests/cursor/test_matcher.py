import numpy as np
import pytest
import torch

import tokenrail
from tests.support import EXTRACTION, GRAMMAR_BACKENDS, allowed_tokens
from tokenrail import ConfigError, Grammar, JsonSchema, Regex, RequestError, compile_constraint

OPEN_OBJECT = {"properties": {"a": {"type": "integer"}, "": False}, "type": "object"}
CONSTRAINTS = [
    *(JsonSchema(request["schema"]) for request in EXTRACTION[:2]),
    JsonSchema({"type": "string", "pattern": "^([a-zé]{3} )+$", "minLength": 7, "maxLength": 14}),
    JsonSchema(
        {"type": "array", "items": {"enum": ["é", "ab", "abc"]}, "uniqueItems": True},
        whitespace="flexible",
    ),
    Regex(r"\w{1,4}(?: 🙂)+"),
    Grammar.builtin("arithmetic"),
]


@pytest.mark.parametrize("constraint", CONSTRAINTS, ids=lambda each: repr(each)[:40])
def test_the_mask_is_exactly_what_accept_takes(constraint, tokenizer):
    random, matcher = np.random.default_rng(3), compile_constraint(constraint, tokenizer).matcher()
    has_marks = [
        t for t, data in enumerate(tokenizer.token_bytes) if not data or not data.strip().isalpha()
    ]
    for _ in range(14):
        allowed = allowed_tokens(matcher, tokenizer)
        if not len(allowed):
            break
        probes = {*has_marks, *random.integers(len(tokenizer), size=800).tolist()}
        assert {token for token in probes if matcher.fork().accept(token)} == probes.intersection(
            allowed.tolist()
        )
        assert matcher.accept(random.choice(allowed))


def test_a_repeated_key_cannot_be_closed(tokenizer):
    matcher = compile_constraint(OPEN_OBJECT, tokenizer).matcher()
    assert all(map(matcher.accept, tokenizer.encode('{"a": 1, "b": 2, "b')))
    assert not any(
        tokenizer.token_bytes[token].startswith(b'"')
        for token in allowed_tokens(matcher, tokenizer)
    )


@pytest.mark.parametrize("backend", GRAMMAR_BACKENDS)
def test_rollback_fork_and_stop(backend, tokenizer):
    compiled = compile_constraint(Regex("[0-9]{2}(<.*)?"), tokenizer, grammar_backend=backend)
    assert compiled is compile_constraint(
        Regex("[0-9]{2}(<.*)?"), tokenizer, grammar_backend=backend
    )
    matcher, (digit, stop) = compiled.matcher(), (tokenizer.encode("7")[0], tokenizer.stop_ids[0])
    at_start = allowed_tokens(matcher, tokenizer).tolist()
    assert not any(map(matcher.accept, [stop, -1, 10**6, tokenizer.encode("x")[0]]))
    assert matcher.accept(digit)
    twin = matcher.fork()
    assert matcher.accept(digit)
    assert [t for t in allowed_tokens(matcher, tokenizer) if tokenizer.token_bytes[t] is None] == [
        stop
    ]
    assert matcher.accept(stop)
    assert not matcher.accept(digit)
    assert not twin.accept(stop)
    matcher.rollback(3)
    assert (
        allowed_tokens(matcher, tokenizer).tolist()
        == at_start
        == allowed_tokens(twin, tokenizer).tolist()
    )
    with pytest.raises(RequestError, match="roll back"):
        matcher.rollback(1)


def test_fill_writes_one_whole_row(tokenizer):
    bitmask = torch.full((2, 1600), -1, dtype=torch.int32)
    matcher = compile_constraint(Regex("(?s).+"), tokenizer).matcher()
    matcher.fill_bitmask(bitmask, 1)
    assert (bitmask[0] == -1).all()
    assert not bitmask[1, len(tokenizer) // 32 :].any()
    with pytest.raises(RequestError, match="1536 columns"):
        matcher.fill_bitmask(bitmask[:, :10], 0)


def test_backend_errors(tokenizer):
    with pytest.raises(ConfigError, match="Did you mean 'xgrammar'"):
        compile_constraint(Regex("a"), tokenizer, grammar_backend="xgramar")
    with pytest.raises(tokenrail.ConstraintError, match=r"'outlines'.*recursive"):
        compile_constraint(Grammar.builtin("json"), tokenizer, grammar_backend="outlines")


def test_rollback_reaches_any_earlier_token(tokenizer):
    schema = {"type": "array", "items": {"type": "integer"}, "uniqueItems": True}
    tokens = tokenizer.encode(str(list(range(90))))
    matcher, masks = compile_constraint(schema, tokenizer).matcher(), []
    for token in tokens:
        masks.append(allowed_tokens(matcher, tokenizer).tolist())
        assert matcher.accept(token)
    for count in (1, 70, 130, len(tokens)):
        matcher.rollback(count)
        assert allowed_tokens(matcher, tokenizer).tolist() == masks[-count]
        assert all(map(matcher.accept, tokens[-count:]))
