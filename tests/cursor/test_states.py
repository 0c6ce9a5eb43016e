"""The state tables change no mask, stay within their memory, and die with their constraints."""

import gc
import json
import random
import weakref

import numpy as np
import pytest

import tokenrail
from tests.cursor.walks import AWKWARD
from tests.support import BYTES, EXTRACTION
from tokenrail import Choice, Grammar, JsonSchema, Regex
from tokenrail.cursor import state_masks, states
from tokenrail.cursor.compiler import compiler_for
from tokenrail.grammar.backends.native import NativeBackend
from tokenrail.grammar.masks.scanner import Scanner
from tokenrail.grammar.recognizer import recognizer_of

WORD = {"type": "string", "maxLength": 2, "pattern": "^[ab]*$"}
PAIR = {"type": "object", "properties": {"a": WORD}, "required": ["a"]}
# Most have a run-time check, so that one state is reached by texts with different fates.
CONSTRAINTS = [
    JsonSchema(EXTRACTION[1]["schema"]),
    JsonSchema({"type": "object", "properties": {"a": WORD, "ab": {"type": "null"}}}),
    JsonSchema({"type": "object", "propertyNames": WORD, "additionalProperties": {"const": 1}}),
    JsonSchema({"type": "array", "items": WORD, "uniqueItems": True, "minItems": 3}),
    JsonSchema({"type": "array", "items": PAIR, "uniqueItems": True}),
    JsonSchema({"type": "array", "items": {"type": "integer", "maximum": 99, "multipleOf": 7}}),
    JsonSchema({"anyOf": [{"type": "array", "items": WORD, key: 1} for key in ("maxItems", "x")]}),
    JsonSchema({"type": "array", "items": WORD, "not": {"uniqueItems": True}}),
    JsonSchema({"oneOf": [PAIR, {"type": "object", "minProperties": 2}]}),
    Regex(r"(ab?)+\d{0,3}"),
    Choice(["a", "ab", "abba"]),
    Grammar('root ::= "(" root ")" root | ""'),
]
SIZES = {"off": 0, "on": states.MOST_BYTES, "overflowing": 40_000}


def compiled_afresh(constraint, tokenizer):
    return compiler_for(tokenizer).compile_once(recognizer_of(constraint), "native", NativeBackend)


def history(compiled, tokenizer, seed):
    """The masks and verdicts along some random walks, with rollbacks, forks and budgets."""
    rng, events = random.Random(seed), []
    bitmask = np.zeros((1, (len(tokenizer) + 31) // 32), np.int32)
    short = ['"', "a", "b", "ab", '"a', '",', '":', '"}', '"]', "1", "4", "7", *"[]{},:()", " "]
    few = np.array([*(tokenizer.encode(text)[0] for text in short), *tokenizer.stop_ids])
    if tokenizer is AWKWARD:
        few = np.append(few, range(256, len(tokenizer), 7))
    for walk in range(12):
        matcher, length = compiled.matcher(60 if walk % 3 == 2 else None), 0
        for _ in range(30):
            matcher.fill_bitmask(bitmask, 0)
            bits = np.unpackbits(bitmask.view(np.uint8), bitorder="little")
            liked = few[bits[few] == 1]
            if not len(allowed := liked if len(liked) else np.flatnonzero(bits)):
                break
            token = int(rng.choice(few if rng.random() < 0.15 else allowed))
            is_taken = matcher.accept(token)
            assert is_taken == bool(bits[token])
            events.append((hash(bitmask.tobytes()), token))
            length += is_taken
            if length and rng.random() < 0.1:
                matcher = matcher.fork()
                matcher.rollback(count := rng.randint(1, length))
                length -= count
    return events


@pytest.mark.parametrize("is_awkward", [False, True])
@pytest.mark.parametrize("constraint", CONSTRAINTS, ids=range(len(CONSTRAINTS)))
def test_the_masks_are_the_same_with_tables_on_off_and_overflowing(
    constraint, is_awkward, tokenizer, monkeypatch
):
    found, tokenizer = {}, AWKWARD if is_awkward else tokenizer
    for name, size in SIZES.items():
        monkeypatch.setattr(states, "MOST_BYTES", size)
        compiled = compiled_afresh(constraint, tokenizer)
        found[name] = history(compiled, tokenizer, 0) + history(compiled, tokenizer, 1)
        (table,) = compiled._tables.values()
        assert table.size <= size and bool(table.size) == bool(size)
    assert found["on"] == found["off"] == found["overflowing"] and len(found["on"]) > 40


def walk(compiled, text):
    matcher, bitmask = compiled.matcher(), np.zeros((1, (len(BYTES) + 31) // 32), np.int32)
    for token in BYTES.encode(text):
        matcher.fill_bitmask(bitmask, 0)
        assert matcher.accept(token)


@pytest.mark.parametrize("undeclared_keys", [False, True])
def test_a_record_with_other_values_meets_no_new_state(undeclared_keys, monkeypatch):
    schema = {"type": "object", "properties": {key: {"type": "string"} for key in ("id", "name")}}
    compiled = compiled_afresh(JsonSchema(schema, undeclared_keys=undeclared_keys), BYTES)
    walk(compiled, json.dumps({"id": "one", "name": "Ana"}))
    # Other constraints push this one's closures out of the shared cache.
    for number in range(300):
        walk(tokenrail.compile_constraint({"const": [number]}, BYTES), f"[{number}]")
    monkeypatch.setattr(Scanner, "allow", None)
    walk(compiled, json.dumps({"id": "another", "name": "Lea Roth"}))


def test_all_tables_together_keep_to_the_limit(monkeypatch):
    monkeypatch.setattr(states, "MOST_BYTES", 200_000)
    every = [compiled_afresh(Regex(f"{number}[a-z]{{20}}"), BYTES) for number in range(50)]
    for number, compiled in enumerate(every):
        walk(compiled, f"{number}" + "x" * 20)
    sizes = [table.size for compiled in every for table in compiled._tables.values()]
    assert sum(sizes) <= 200_000 and sizes[0] == 0 < sizes[-1]


def test_a_table_needs_no_collector_to_free_its_masks():
    compiled = compiled_afresh(Regex("[%-+]+!"), BYTES)
    walk(compiled, "%%%")
    mask = weakref.ref(compiled.matcher()._cursor.known_mask())
    gc.disable()
    try:
        del compiled
        assert mask() is None
    finally:
        gc.enable()


def test_masks_and_states_whose_hashes_collide_stay_apart(tokenizer, monkeypatch):
    expected = history(compiled_afresh(CONSTRAINTS[1], tokenizer), tokenizer, 0)
    monkeypatch.setattr(state_masks.walk, "digest", lambda words: 0)
    monkeypatch.setattr(states, "hash", lambda position: 0, raising=False)
    assert history(compiled_afresh(CONSTRAINTS[1], tokenizer), tokenizer, 0) == expected
