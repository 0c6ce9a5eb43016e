"""A source is no part of its schema, and nothing keeps it once its outputs are done."""

import gc
import json
import time
import weakref

import pytest

from tests.cursor.walks import AWKWARD, draw, uniformly
from tokenrail import JsonSchema, RequestError, StructuralTag
from tokenrail.cursor.backends import grammar_backend_named
from tokenrail.cursor.compiler import compiler_for
from tokenrail.grammar.core.words import Words
from tokenrail.grammar.quotes import Source
from tokenrail.grammar.recognizer import recognizer_of, root_of
from tokenrail.reply import Reply, recognizer_of_reply

QUOTE = {"type": "string", "x-quote": True}
RECORD = {
    "type": "object",
    "properties": {
        "who": QUOTE | {"maxLength": 9},
        "kind": {"enum": ["a", "b"]},
        "tags": {"type": "array", "items": {"$ref": "#/$defs/tag"}, "uniqueItems": True},
        "counts": {"type": "object", "propertyNames": QUOTE, "additionalProperties": {"const": 1}},
        "maybe": QUOTE,
    },
    "required": ["who", "kind", "tags", "counts"],
    "$defs": {"tag": QUOTE},
}


def live_sources(mark):
    gc.collect()
    return [each for each in gc.get_objects() if type(each) is Source and mark in each.text]


def write(reply, seed=0):
    recognizer = recognizer_of_reply(reply, "a")
    compiled = compiler_for(AWKWARD).compile(recognizer, *grammar_backend_named(None))
    return json.loads(draw(compiled.matcher(max_tokens=90), AWKWARD, uniformly, seed, 90)[1:])


def test_a_text_has_one_source_while_it_is_held():
    source = Source.of("ab a")
    assert Source.of("ab " + "a") is source and Source.of("ab") is not source
    with pytest.raises(RequestError, match="lone surrogate"):
        Source.of("\ud800")


def test_texts_share_all_that_does_not_rest_on_them():
    schema, first, second = JsonSchema(RECORD), Source.of("ab a"), Source.of("b 12")
    assert recognizer_of(schema, first) is recognizer_of(JsonSchema(RECORD), first)
    one, other = (root_of(schema, each).live_shapes[0] for each in (first, second))
    assert one.node(0).normaliser.document is other.node(0).normaliser.document
    assert [one.node(at) is other.node(at) for at in range(3)] == [False, True, False]
    plain = JsonSchema({"type": "string"})
    assert recognizer_of(plain, first) is recognizer_of(plain)
    assert Reply(plain).quoting(first) == Reply(plain)


def test_each_text_is_judged_by_its_own_source():
    schema = JsonSchema({"type": "array", "items": QUOTE})
    first, second = (recognizer_of(schema, Source.of(text)) for text in ("ab a", "b 12"))
    for _ in range(2):
        assert first.problem('["ab"]') is None and second.problem('["ab"]')
        assert second.problem('["12"]') is None and first.problem('["12"]')


def test_no_cache_keeps_a_source():
    for seed in range(6):
        text = f"ab a, 12 b kept{seed}"
        record = write(Reply(JsonSchema(RECORD)).quoting(Source.of(text)), seed)
        assert all(each in text for each in [record["who"], *record["tags"], *record["counts"]])
    assert not live_sources("kept")


@pytest.mark.parametrize("has_source", [True, False])
def test_no_cache_keeps_a_one_off_schema(has_source):
    schema = JsonSchema({"const": "ab ab 12 a"}).replace(is_one_off=True)
    assert schema.identity() == JsonSchema({"const": "ab ab 12 a"}).identity()
    reply = Reply(schema).quoting(Source.of("ab ab 12 a")) if has_source else Reply(schema)
    assert write(reply) == "ab ab 12 a"
    root = weakref.ref(root_of(schema, reply.source))
    del reply
    gc.collect()
    lists = [each for each in gc.get_objects() if type(each) is Words]
    assert root() is None and not any(b'ab ab 12 a"' in each.words for each in lists)


def test_extract_keeps_no_document(tiny):
    outputs = tiny.extract([f"letter {n} to nobody" for n in range(5)], RECORD, max_tokens=60)
    assert all(output.valid for output in outputs)
    # The engine's thread may still be in the step that ended the last output.
    deadline = time.monotonic() + 10
    while live_sources("to nobody"):
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.parametrize(
    ("schema", "has_quotes"),
    [
        ({"properties": {"x-quote": True}}, False),
        ({"description": '"x-quote": true'}, False),
        ({"default": {"x-quote": True}, "x-notes": {"x-quote": True}}, False),
        ({"dependentRequired": {"x-quote": ["a"]}}, False),
        ({"x-quote": False}, False),
        ({"properties": {"x-quote": QUOTE}}, True),
        ({"properties": {"default": {"anyOf": [QUOTE]}}}, True),
        ({"$ref": "#/components/a", "components": {"a": QUOTE}}, True),
    ],
)
def test_only_the_keyword_makes_a_quote(schema, has_quotes):
    assert JsonSchema(schema).has_quotes is has_quotes
    assert (recognizer_of(JsonSchema(schema), Source.of("a")).scope is not None) is has_quotes


def test_a_tag_mentions_a_marker_only_in_its_layout():
    described = {"type": "json_schema", "json_schema": {"description": "</think>"}}
    assert not StructuralTag({"format": described}).mentions("</think>")
    assert StructuralTag({"format": {"type": "const_string", "value": '<a b="c">'}}).mentions(
        'b="c"'
    )
