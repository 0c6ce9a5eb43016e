import itertools
import json
import random
import re
from typing import Annotated

import pydantic
import pytest

import tokenrail
from tests.cursor.walks import AWKWARD, draw, every_text, uniformly
from tests.support import BYTES, GRAMMAR_BACKENDS, walks
from tokenrail import ConstraintError, JsonSchema, Quote
from tokenrail.cursor.backends import grammar_backend_named
from tokenrail.cursor.compiler import compiler_for
from tokenrail.grammar.quotes import Source
from tokenrail.grammar.recognizer import recognizer_of
from tokenrail.integrations.transformers import LogitsProcessor

QUOTE = {"type": "string", "x-quote": True}


def compiled(schema, source, tokenizer=BYTES, backend="auto"):
    recognizer = recognizer_of(JsonSchema(schema, whitespace="spaced"), Source.of(source))
    return compiler_for(tokenizer).compile(recognizer, *grammar_backend_named(backend))


def every_value(schema, source):
    return sorted(set(map(json.loads, every_text(compiled(schema, source).matcher(), BYTES))))


def whole_words(source):
    """The oracle, for scripts with spaces and for a text with no split word."""
    cuts = [m.start() for m in re.finditer(r"(?<!\w)|(?!\w)|(?<=\d)(?!\d)|(?<!\d)(?=\d)", source)]
    found = set()
    for start, end in itertools.combinations(cuts, 2):
        if (part := source[start:end]) == part.strip():
            runs = [{run, " " if run.isspace() else run} for run in re.split(r"(\s+)", part)]
            found.update(map("".join, itertools.product(*runs)))
    return sorted(found)


@pytest.mark.parametrize("seed", range(20))
def test_the_masks_allow_exactly_the_runs_of_whole_words(seed):
    pieces = ["a", "ab", "é", "1", " ", " ", ",", '"', "\\", "\n", "\x01", "ß", "\\u"]
    source = "".join(random.Random(seed).choices(pieces, k=12)) + "z"
    assert every_value(QUOTE, source) == whole_words(source)
    assert sorted(set(Source(source).quotes())) == whole_words(source)


@pytest.mark.parametrize(
    "rules",
    [
        {"maxLength": 5},
        {"minLength": 7},
        {"minLength": 4, "maxLength": 6},
        {"pattern": "^[0-9]+$"},
        {"pattern": "é$", "minLength": 5, "maxLength": 14},
        {"format": "date"},
        {"enum": ["café", "caf", "tea"]},
        {"not": {"const": "on"}},
    ],
)
def test_other_keywords_hold_too(rules):
    import jsonschema

    source = 'A "café" on 2024-02-29, 12 é\n2023-02-29'
    judge = jsonschema.Draft202012Validator(rules, format_checker=jsonschema.FormatChecker())
    assert every_value(QUOTE | rules, source) == list(filter(judge.is_valid, whole_words(source)))


@pytest.mark.parametrize(
    ("source", "allowed", "refused"),
    [
        ("我住在北京市", ["北京", "住", "我住在北京市"], ["北市"]),
        (
            "買ったiPhone15は東京タワーで",
            ["iPhone15", "iPhone", "東京タワー"],
            ["Phone", "iPhone1"],
        ),
        ("서울에서 만나요", ["서울", "서울에서"], ["서울 "]),
        ("ฉันอยู่กรุงเทพ", ["กรุงเทพ"], ["กร"]),
        ("go 👩‍👩‍👧 🇫🇷🇩🇪 now", ["👩‍👩‍👧", "🇩🇪", "go 👩‍👩‍👧"], ["👩", "🇷🇩"]),
        ("cafe\u0301 नमस्ते", ["cafe\u0301", "नमस्ते"], ["cafe", "नम"]),
        ("Newark, New York", ["New", "Newark,"], ["ark", "new york", " New", ""]),
    ],
)
def test_boundaries_follow_the_script(source, allowed, refused):
    values = every_value(QUOTE, source)
    assert set(allowed) <= set(values) and not set(refused) & set(values)
    for value in values:
        assert all(source[start:end] == value for start, end in Source(source).spans(value))


class Note(pydantic.BaseModel):
    who: Annotated[Quote, pydantic.Field(max_length=6)]
    tags: Annotated[set[Quote], pydantic.Field(min_length=3)]
    counts: dict[Quote, int]
    maybe: Quote | None


@pytest.mark.parametrize("backend", GRAMMAR_BACKENDS)
def test_random_draws_end_in_time_with_quotes_alone(backend):
    source = 'ab a, 12 "b" é 1'
    for seed in range(12):
        matcher = compiled(Note, source, AWKWARD, backend).matcher(max_tokens=70)
        note = json.loads(draw(matcher, AWKWARD, uniformly, seed, 70))
        quotes = [note["who"], *note["tags"], *note["counts"], *filter(None, [note["maybe"]])]
        assert set(quotes) <= set(whole_words(source)) and len(set(note["tags"])) >= 3


def test_a_source_of_20000_words(tiny):
    known = list(map("".join, itertools.product("abcdefgh", repeat=4)))
    words = random.Random(0).choices(known, k=20_000)
    source = " ".join(words)
    matcher = compiled(tuple[Quote, Quote], source, tiny.tokenizer).matcher(max_tokens=60)
    quotes = json.loads(draw(matcher, tiny.tokenizer, uniformly, 3, 60))
    assert quotes and all(f" {quote} " in f" {source} " for quote in quotes)


def test_the_source_is_the_last_user_message_or_the_raw_prompt(tiny):
    messages = [
        {"role": "system", "content": "one"},
        {"role": "user", "content": "two"},
        {"role": "assistant", "content": "three"},
        {"role": "user", "content": [{"type": "text", "text": "four"}]},
    ]
    assert tiny.chat(messages, constraint=Quote)[0].outputs[0].value == "four"
    results = tiny.generate(["five", tiny.tokenizer.encode("six")], constraint=Quote)
    assert [result.outputs[0].value for result in results] == ["five", "six"]
    tool = {"name": "f", "parameters": {"properties": {"q": QUOTE}, "required": ["q"]}}
    output = tiny.chat(messages, tools=[tool], tool_choice="f")[0].outputs[0]
    assert output.tool_calls[0].arguments == {"q": "four"}


def test_a_quote_is_never_a_plain_string_in_silence(tiny, cli):
    with pytest.raises(ConstraintError, match="needs a text to quote from"):
        tokenrail.compile_constraint(Note, BYTES)
    with pytest.raises(ConstraintError, match="needs a text to quote from"):
        LogitsProcessor(Note, tiny.tokenizer)
    with pytest.raises(ConstraintError, match="no text for the quote at #/properties/who"):
        tiny.generate("Unquestionably", constraint=Note)
    with pytest.raises(ConstraintError, match="#/x-quote. Make it true or false"):
        walks({"x-quote": "yes"}, '"a"')
    assert "Not checked" in cli("check", "--schema", json.dumps(QUOTE)).output
    judge = recognizer_of(JsonSchema(QUOTE), Source.of("Newark")).problem
    assert judge('"Newark"') is None and "does not stand in the source" in judge('"New"')
