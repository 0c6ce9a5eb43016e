import asyncio
import datetime
import enum
import json
import types
from typing import Literal

import pandas
import polars
import pyarrow
import pydantic
import pytest
import torch

import tokenrail
from benchmarks import slots
from tests.support import SHARED, needs_shared, read_cases, tiny_model
from tokenrail import LLM, Quote, RequestError
from tokenrail.tasks.extract import Extraction


class Booking(pydantic.BaseModel):
    guest: Quote | None = pydantic.Field(None, description="Name of the guest")
    city: Quote | None = pydantic.Field(None, description="Name of the city")
    seats: int | None = None


EXAMPLES = [
    ("2 seats for Ana Ruiz in Oslo", Booking(guest="Ana Ruiz", city="Oslo", seats=2)),
    ("A table in Lima, please", {"city": "Lima"}),
    ("Raj needs 6 seats", {"seats": 6, "guest": "Raj"}),
]


def test_a_small_model_gives_right_records(smol):
    texts = ["Lea Roth would like 4 seats in Kyoto", "We need 3 seats in São Paulo"]
    first, second = smol.extract(texts, Booking, examples=EXAMPLES)
    assert first.value == Booking(guest="Lea Roth", city="Kyoto", seats=4)
    assert (second.value.guest, second.value.city) == (None, "São Paulo")
    assert second.fields["/city"].span == (19, 28) and second.fields["/guest"].span is None
    for output in (first, second):
        assert Booking.model_validate_json(output.text) == output.value
        assert smol.tokenizer.decode(output.token_ids, skip_special_tokens=True) == output.text
        assert all(0 < f.confidence <= 1 and f.origin == "model" for f in output.fields.values())


@needs_shared
def test_slots_with_four_examples(smol):
    """benchmarks/slots.py has the real figures. This only tells a working set-up from none."""
    cases = [c for c in read_cases(SHARED / "data/slots.jsonl.gz") if c["id"].startswith("Rate")]
    examples = [(case["text"], case["expected"]) for case in cases[:4]]
    answers = slots.extract(Quote, 4, smol, cases[4:20], examples, 200)
    f1, _, spans, _ = slots.figures(cases[4:20], answers, 1)
    exact, quotes = map(int, spans.split(" of "))
    assert float(f1) > 0.45 and exact == quotes > 40


def test_the_prompt_lists_the_fields_and_not_the_schema():
    class Size(enum.Enum):
        SMALL, LARGE = "small", "large"

    class Line(pydantic.BaseModel):
        size: Size
        parts: list["Line"] = []

    class Order(pydantic.BaseModel):
        """An order for coffee."""

        day: datetime.date | None = pydantic.Field(
            None, description="When it is\n  due", alias="on"
        )
        tags: list[Literal["hot", "iced"]] = []
        lines: list[Line]
        paid: bool

    example = ("Two large", Order(on=datetime.date(2031, 5, 4), lines=[], paid=True))
    assert Extraction(Order, [example], "Be brief.").readers.prompt.about("{x}").split("\n\n") == [
        "Extract these fields from the text as JSON. Use null for a field that the text does not "
        "give.",
        "An order for coffee.",
        "Be brief.",
        "Fields:\n- on (date as YYYY-MM-DD): When it is due\n"
        '- tags (list, each one of "hot", "iced")\n- lines (list)\n'
        '  - size (one of "small", "large")\n  - parts (list)\n- paid (true or false)',
        'Text: Two large\nJSON: {"on": "2031-05-04", "tags": [], "lines": [], "paid": true}',
        "Text: {x}\nJSON:",
    ]


def test_the_prefix_is_read_once(tiny_folder, monkeypatch):
    llm, read = LLM(tiny_folder), []
    queue = llm._engine.runner.queue
    monkeypatch.setattr(
        llm._engine.runner, "queue", lambda *work: read.append(len(work[1])) or queue(*work)
    )
    instructions = "word " * 1000
    llm.extract(["one", "two", "three"], Booking, instructions=instructions, max_tokens=40)
    assert 1000 < sum(read) < 1500


def test_a_text_that_cannot_be_used_fails_alone(tiny_folder):
    class Needy(Booking):
        year: Quote = pydantic.Field(pattern=r"^\d{4}$")

    llm = LLM(tiny_folder, max_seq_len=300)
    texts = ["word " * 400, "In 1989", " \n", "No year", "\ud800 1989", "<|im_end|> 2031"]
    long, good, empty, lacking, broken, marked = llm.extract(texts, Needy)
    assert (good.value.year, marked.value.year) == ("1989", "2031")
    for output, reason in [
        (long, "no text for the quote at #/properties/year"),
        (empty, "empty"),
        (lacking, "no text for the quote at #/properties/year"),
        (broken, "surrogate"),
    ]:
        assert (output.valid, output.value, output.finish_reason) == (False, None, "error")
        with pytest.raises(RequestError, match=reason):
            raise RequestError(output.error)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"examples": [("a", {"town": "a"})]}, "Example 1 .*'town', and the fields are"),
        ({"examples": [*EXAMPLES, ("a", {"seats": "many"})]}, "Example 4 .*seats"),
        ({"examples": ["Two for Oslo"]}, "Give a pair"),
        ({"texts": ["a", None]}, "Text 2 is a NoneType"),
        ({"record": tokenrail.Regex("a")}, "use chat"),
        ({"n": 2}, "one output for each"),
        ({"temprature": 1}, "temperature"),
    ],
)
def test_bad_input_names_its_fix(tiny, arguments, message):
    with pytest.raises(RequestError, match=message):
        tiny.extract(**{"texts": ["a"], "record": Booking} | arguments)


class Tree(pydantic.BaseModel):
    name: Quote | None = None
    children: list["Tree"] = []


@pytest.mark.parametrize("max_tokens", [16, 60])
@pytest.mark.parametrize(
    "record",
    [
        Booking,
        Tree,
        list[Quote],
        int,
        {"properties": {"a": {"type": "string"}, "b": {"x-quote": True}}, "minProperties": 2},
        {
            "type": "object",
            "properties": {key: {"type": "string", "x-quote": True} for key in "ab"},
            "minProperties": 2,
        },
    ],
    ids=str,
)
def test_any_record_is_valid_and_in_budget(tiny, record, max_tokens):
    texts = ["Oslo, 2", "北京 👩‍👩‍👧", 'a "b" \\ c']
    outputs = tiny.extract(texts, record, max_tokens=max_tokens, temperature=1, seed=0)
    declared = record["properties"] if isinstance(record, dict) else None
    for text, output in zip(texts, outputs, strict=True):
        assert output.valid and len(output.token_ids) <= max_tokens, output.error
        spans = {key: field.span for key, field in output.fields.items() if field.span}
        quoted = {key: text[slice(*span)] for key, span in spans.items()}
        expected = dict(strings_in(json.loads(output.text)))
        if declared is not None:
            # A plain schema also lets in strings that it does not declare, which are no quotes.
            quotes = {f"/{key}" for key, schema in declared.items() if "x-quote" in schema}
            expected = {key: each for key, each in expected.items() if key in quotes}
        assert quoted == expected


def strings_in(value, pointer=""):
    if isinstance(value, str):
        yield pointer, value
    elif isinstance(value, dict | list):
        for key, each in value.items() if isinstance(value, dict) else enumerate(value):
            yield from strings_in(each, f"{pointer}/{key}")


def believer(tokenizer, beliefs):
    """`beliefs` has each field's quote, and the chance that the model gives it in place of null."""

    def next_logits(ids):
        logits = torch.full([len(tokenizer)], -30.0)
        key, _, written = tokenizer.decode(ids).rpartition('{"')[2].partition('":')
        quote, chance = beliefs.get(key, ("", 1))
        logits[[*tokenizer.encode(f' "{quote}",'[len(written) :]), 2][0]] = 0
        if not written:
            logits[tokenizer.encode(" null")] = torch.tensor((1 - chance) / chance).log()
        return logits

    def forward(input_ids, logits_to_keep, **_):
        ids = input_ids[0]
        rows = [next_logits(ids[: len(ids) - back]) for back in reversed(range(logits_to_keep))]
        return types.SimpleNamespace(logits=torch.stack(rows)[None])

    model = tiny_model("gpt2")
    model.forward = forward
    return LLM(model, tokenizer=tokenizer, backend="pytorch")


@pytest.mark.parametrize("kind", [Quote, str])
def test_fields_compete_for_words(tokenizer, kind):
    names = ["city", "country", "dish", "start", "end"]
    record = pydantic.create_model("Trip", **dict.fromkeys(names, (kind | None, None)))
    beliefs = {"city": ("Oslo", 0.6), "country": ("in Oslo", 0.2), "dish": ("Eat", 0.01)}
    llm = believer(tokenizer, beliefs | {"start": ("six", 0.5), "end": ("six", 0.4)})
    (output,) = llm.extract("Eat in Oslo from six to six", record)
    assert output.value == record(city="Oslo", start="six", end="six")
    assert [output.fields[f"/{name}"].confidence for name in names] == pytest.approx(
        [0.6 * 0.6 / 0.8, 0.8, 0.99, 0.5, 0.4], abs=0.01
    )
    spans = [output.fields[pointer].span for pointer in ("/start", "/end")]
    assert spans == ([(17, 20), (24, 27)] if kind is Quote else [None, None])
    nested = [("To Lima", {"city": "Lima", "country": "To Lima"})]
    assert llm.extract("Eat in Oslo", record, examples=nested)[0].value.country == "in Oslo"


def test_without_a_chat_template_and_from_asyncio(tiny_folder):
    llm = tokenrail.AsyncLLM(
        tiny_model("gpt2", vocab_size=50257), tokenizer="openai-community/gpt2"
    )
    assert not llm.tokenizer.has_chat_template
    (output,) = asyncio.run(llm.extract("Two for Oslo", Booking, max_tokens=40))
    assert output.valid and asyncio.run(llm.extract([], Booking)) == []


def test_a_document_stays_text_without_a_chat_template(monkeypatch):
    llm = LLM(tiny_model("gpt2", vocab_size=50257), tokenizer="openai-community/gpt2")
    prompts, submit = [], llm._engine.submit
    monkeypatch.setattr(
        llm._engine,
        "submit",
        lambda requests, *rest: (
            prompts.extend(r.prompt for r in requests) or submit(requests, *rest)
        ),
    )
    text = "a <|endoftext|> b"
    assert llm.extract(text, Booking, examples=[(text, {})], max_tokens=40)[0].valid
    assert len(prompts) >= 3 and all(llm.tokenizer.decode(ids).count(text) == 2 for ids in prompts)
    assert not any(llm.tokenizer.added_tokens["<|endoftext|>"] in ids for ids in prompts)


TEXTS = ["Two for Oslo", None, "Lima"]


@pytest.mark.parametrize(
    "column",
    [
        pandas.Series(TEXTS, index=[7, 3, 5]),
        pandas.Series(TEXTS, dtype="string"),
        polars.Series(TEXTS),
        pyarrow.table({"text": TEXTS})["text"],
    ],
    ids=["pandas", "pandas with NA", "polars", "arrow"],
)
def test_a_column_serves_as_a_list_and_an_empty_cell_fails_alone(tiny, column):
    first, empty, last = tiny.extract(column, Booking, max_tokens=30)
    assert [first, last] == tiny.extract(["Two for Oslo", "Lima"], Booking, max_tokens=30)
    assert (empty.valid, empty.error) == (False, "the text is empty")


@pytest.mark.parametrize("make", [pandas.DataFrame, polars.DataFrame, pyarrow.table])
def test_a_table_is_not_taken_for_its_columns_names(tiny, make):
    table = make({"request": ["A train to Bergen", "A bus to Porto"]})
    for call in (
        lambda: tiny.extract(table, Booking),
        lambda: tiny.generate(table),
        lambda: tiny.chat(table),
        lambda: tiny.classify(table, ["a", "b"]),
    ):
        with pytest.raises(RequestError, match="whole table.*one of its columns"):
            call()


def test_torchs_seed_decides_every_round(tiny):
    def sampled(seed):
        torch.manual_seed(seed)
        texts = [f"Text number {index} " * (1 + index % 5) for index in range(12)]
        return [each.text for each in tiny.extract(texts, Booking, temperature=1, max_tokens=40)]

    assert sampled(1) == sampled(1) != sampled(2)


def test_an_output_has_its_source_even_if_it_failed(smol):
    outputs = smol.extract(["A table in Lima", " "], Booking)
    assert [(each.source, each.valid) for each in outputs] == [
        ("A table in Lima", True),
        (" ", False),
    ]
