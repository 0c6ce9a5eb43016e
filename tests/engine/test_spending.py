"""What an output gives up when it meets its budget, and what it says about that."""

import json
import types
import typing

import pydantic
import pytest
import torch

import tokenrail
from tests.support import EXTRACTION, tiny_model
from tokenrail import LLM, JsonSchema

QUESTION = [{"role": "user", "content": "Go."}]


class Invoice(pydantic.BaseModel):
    keywords: list[str]
    note: str
    currency: typing.Literal["USD", "EUR"]
    total: float


WORDS = [f"{first}{second}" for first in ("al", "be", "ce", "do", "el") for second in "fghkmnprst"]
SHORT = {"keywords": ["tea", "milk"], "note": "paid", "currency": "EUR", "total": 311.85}


def writer_of(record, tokenizer, indent=None, **settings):
    """It knows each field's value, and goes on with the next field if one is closed for it."""
    whole = json.dumps(record, indent=indent)

    def wish_after(done):
        text = json.dumps(record, separators=(",", ":")) if '":[' in done else whole
        start, key = max((done.rfind(f'"{key}"'), key) for key in record)
        rest, written = (
            (text[text.index(f'"{key}"') :], done[start:]) if start >= 0 else (text, done)
        )
        return rest[len(written) :] if rest.startswith(written) else ","

    def forward(input_ids, **_):
        logits = torch.zeros(1, input_ids.shape[1], len(tokenizer))
        done = tokenizer.decode(input_ids[0]).rpartition("assistant\n")[2]
        logits[0, :, [*tokenizer.encode(wish_after(done)), 2][0]] = 30
        return types.SimpleNamespace(logits=logits)

    model = tiny_model("gpt2")
    model.forward = forward
    return LLM(model, tokenizer=tokenizer, backend="pytorch", **settings)


def answer(llm, max_tokens, constraint=Invoice, **options):
    options |= {"constraint": constraint, "temperature": 0, "max_tokens": max_tokens}
    output = llm.chat(QUESTION, **options)[0].outputs[0]
    assert output.valid and len(output.token_ids) <= max_tokens
    assert llm.tokenizer.decode(output.token_ids, skip_special_tokens=True) == output.text
    assert "".join(piece.text for piece in llm.stream(QUESTION, **options)) == output.text
    return output


def doubts(output):
    return {key: each.origin for key, each in output.fields.items() if each.origin != "model"}


@pytest.mark.parametrize("jump_forward", [True, False])
@pytest.mark.parametrize("indent", [None, 2])
def test_a_list_is_cut_where_it_began_to_repeat(tokenizer, indent, jump_forward):
    record = SHORT | {"keywords": ["tea", "milk", *["jam", "ham", "rum"] * 50]}
    output = answer(writer_of(record, tokenizer, indent, jump_forward=jump_forward), 140)
    assert json.loads(output.text) == SHORT | {"keywords": ["tea", "milk", "jam", "ham", "rum"]}
    assert (doubts(output), output.finish_reason) == ({"/keywords": "cut"}, "length")


def test_a_list_keeps_as_many_repeats_as_it_must(tokenizer):
    schema = Invoice.model_json_schema()
    schema["properties"]["keywords"]["minItems"] = 3
    output = answer(writer_of(SHORT | {"keywords": ["tea"] * 99}, tokenizer), 200, schema)
    assert output.value == SHORT | {"keywords": ["tea"] * 3}


def test_each_value_that_repeats_is_cut(tokenizer):
    record = SHORT | {"keywords": ["tea"] * 99, "note": "paid by card" + " and so on" * 99}
    output = answer(writer_of(record, tokenizer), 120)
    assert json.loads(output.text) == SHORT | {
        "keywords": ["tea"],
        "note": "paid by card and so on",
    }
    assert doubts(output) == {"/keywords": "cut", "/note": "cut"}


@pytest.mark.parametrize("max_tokens", [90, 101, 112])
@pytest.mark.parametrize("long", [{"keywords": WORDS}, {"note": " ".join(WORDS)}], ids=list)
def test_a_long_value_leaves_room_for_the_fields_after_it(tokenizer, long, max_tokens):
    (key,) = long
    output = answer(writer_of(SHORT | long, tokenizer), max_tokens)
    record = json.loads(output.text)
    assert record | long == SHORT | long and doubts(output) == {f"/{key}": "cut"}
    kept = record[key] if key == "keywords" else record[key].split()
    assert len(kept) >= 8 and kept == WORDS[: len(kept)]


def test_whitespace_goes_first(tokenizer):
    llm = writer_of(SHORT, tokenizer, indent=2)
    roomy = answer(llm, 200)
    tight = answer(llm, len(roomy.token_ids) - 10, logprobs=0)
    assert tight.text == json.dumps(SHORT, separators=(",", ":")) and "\n" in roomy.text
    assert (doubts(tight), tight.finish_reason) == ({}, "stop")
    assert [entry.token_id for entry in tight.logprobs] == tight.token_ids
    assert not any(entry.pushed for entry in tight.logprobs)
    drawn = tokenizer.decode(
        [(e.drawn_as or e).token_id for e in tight.logprobs if e.drawn_as or not e.forced]
    )
    assert all(word in drawn for word in ("tea", "paid", "311.85")) and "keywords" not in drawn
    # A layout that the caller chose is kept.
    chosen = answer(llm, len(roomy.token_ids) - 10, JsonSchema(Invoice, whitespace="indented"))
    assert "\n" in chosen.text and doubts(chosen)


def test_items_that_share_their_keys_are_no_repeat(tokenizer):
    rows = [{"first_long_key": "x", "second_long_key": number} for number in range(3)]
    record = {"rows": rows, "a": 1, "b": 2, "c": 3}
    schema = {"type": "object", "properties": dict.fromkeys(record, True), "required": ["rows"]}
    assert answer(writer_of(record, tokenizer, indent=2), 76, schema).value == record


def test_every_value_that_differs_from_the_wish_is_reported(tokenizer):
    llm, constraint = writer_of(SHORT, tokenizer), JsonSchema(Invoice, whitespace="spaced")
    needed, seen = len(answer(llm, 200, constraint).token_ids), set()
    for max_tokens in range(needed - 13, needed + 1):
        output = answer(llm, max_tokens, constraint, logprobs=0)
        wrong = {key for key, value in json.loads(output.text).items() if value != SHORT[key]}
        assert {pointer.split("/")[1] for pointer in doubts(output)} == wrong, output.text
        assert any(entry.pushed for entry in output.logprobs) == bool(wrong)
        seen |= set(doubts(output).values())
    assert seen == {"cut", "filled"}


def test_fields_that_the_budget_left_out_are_reported_on_the_record(tokenizer):
    schema = {"properties": {key: {"type": "boolean"} for key in "abcdef"}, "type": "object"}
    llm = writer_of(dict.fromkeys("abcdef", True), tokenizer)
    output = answer(llm, 14, JsonSchema(schema, whitespace="spaced"))
    assert len(output.value) < 6 and doubts(output) == {"": "cut"}


def test_generate_warns_of_a_cut_value(tokenizer):
    llm = writer_of(SHORT | {"keywords": ["tea"] * 99}, tokenizer)
    with pytest.warns(UserWarning, match="/keywords was cut. Raise max_tokens"):
        assert tokenrail.generate(llm, "Go.", Invoice, temperature=0, max_tokens=90).total == 311.85
    with pytest.warns(UserWarning, match="closed early"):
        tokenrail.generate(llm, "Go.", tokenrail.Regex("[^!]+!"), temperature=0, max_tokens=5)


@pytest.mark.filterwarnings("error")
def test_generate_is_silent_when_all_is_the_models_own(tokenizer):
    value = tokenrail.generate(writer_of(SHORT, tokenizer), "Go.", Invoice, temperature=0)
    assert value.model_dump() == SHORT


@pytest.mark.parametrize("max_tokens", [45, 60, 100])
def test_a_stream_ends_as_the_whole_output_does(tiny, max_tokens):
    for seed, case in enumerate([Invoice, list[int], *(c["schema"] for c in EXTRACTION[:4])] * 2):
        options = {"constraint": case, "seed": seed, "max_tokens": max_tokens}
        output = tiny.generate("JSON: ", **options)[0].outputs[0]
        pieces = list(tiny.stream("JSON: ", **options))
        assert output.valid and len(output.token_ids) <= max_tokens
        assert "".join(piece.text for piece in pieces) == output.text
        assert [token for piece in pieces for token in piece.token_ids] == output.token_ids


def test_confidence_is_the_chance_of_the_fields_own_tokens(tiny):
    schema = {"properties": {"a/b": {"enum": ["x", "y"]}, "c": {"const": 1}}, "type": "object"}
    schema = JsonSchema(schema | {"required": ["a/b", "c"]}, whitespace="spaced")
    passes = tiny._engine.passes
    output = tiny.generate([[50]], constraint=schema, temperature=0)[0].outputs[0]
    assert tiny._engine.passes == passes + 1
    logged = tiny.generate([[50]], constraint=schema, temperature=0, logprobs=0)[0].outputs[0]
    (drawn,) = [entry for entry in logged.logprobs if not entry.forced]
    expected = torch.tensor((drawn.logprob + drawn.constrained_logprob) / 2).exp().item()
    assert {key: each.confidence for key, each in output.fields.items()} == pytest.approx(
        {"/a~1b": expected, "/c": 1.0}, rel=1e-3
    )


def test_a_quote_has_its_span_in_characters(tiny):
    class Pair(pydantic.BaseModel):
        quotes: tuple[tokenrail.Quote, tokenrail.Quote]
        other: typing.Literal["北京"]

    source = '👩‍👩‍👧 "我" 住在北京 🇫🇷 café\n北京'
    for output in tiny.generate(source, constraint=Pair, n=16, seed=0)[0].outputs:
        spans = [output.fields[f"/quotes/{index}"].span for index in (0, 1)]
        for (start, end), quote in zip(spans, output.value.quotes, strict=True):
            assert quote in (source[start:end], source[start:end].replace("\n", " "))
        assert output.fields["/other"].span is None
    twice = {
        "type": "array",
        "items": {"const": "北京", "x-quote": True},
        "minItems": 2,
        "maxItems": 2,
    }
    fields = tiny.generate(source, constraint=twice)[0].outputs[0].fields
    assert fields["/0"].span[0] == source.index("北京") and fields["/1"].span[1] == len(source)
    assert fields["/0"].spans == fields["/1"].spans == (fields["/0"].span, fields["/1"].span)
    assert fields[""].spans == ()
