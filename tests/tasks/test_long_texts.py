"""A long text is read in parts, whose records are merged."""

import json
from typing import Annotated, Literal

import pydantic
import pytest

from tests.support import tokens_read
from tokenrail import LLM, FieldReport, JsonSchema, Output, Quote
from tokenrail.grammar.quotes import Source
from tokenrail.grammar.recognizer import root_of
from tokenrail.tasks.extract import Extraction
from tokenrail.tasks.merge import merged
from tokenrail.tasks.parts import Part
from tokenrail.types.document import Document

FILLER = "The rest of this page is left blank. "


class Order(pydantic.BaseModel):
    number: Annotated[Quote, pydantic.Field(pattern="^K[0-9]{4}$")]
    code: Annotated[Quote, pydantic.Field(pattern="^Z[0-9]$")]


@pytest.fixture(scope="module")
def narrow(tiny_folder):
    return LLM(tiny_folder, max_seq_len=256)


def test_required_quotes_come_from_different_parts(narrow):
    text = f"Code Z7. {FILLER * 40}Your order is K4821. {FILLER * 20}Again: Z7"
    (output,) = narrow.extract(text, Order)
    assert output.value == Order(number="K4821", code="Z7") and output.source == text
    assert json.loads(output.text) == output.value.model_dump()
    assert output.fields["/number"].span == (text.index("K4"), text.index("K4") + 5)
    assert output.fields["/code"].spans == ((5, 7), (len(text) - 2, len(text)))


def test_a_field_has_the_page_of_its_span(narrow):
    pages = [f"Code Z7. {FILLER * 20}", FILLER * 20, "Your order is K4821."]
    document = Document("".join(pages), (0, len(pages[0]), len(pages[0] + pages[1])))

    def call():
        (outcome,) = yield [Extraction(Order).task(narrow._model.abilities, document)]
        return outcome.unwrap()

    fields = narrow._run(call(), False).fields
    assert (fields["/code"].page, fields["/number"].page) == (1, 3)


def test_a_path_is_read_and_a_bad_file_fails_alone(narrow, tmp_path):
    (good := tmp_path / "order.md").write_text("Order K4821, code Z7")
    first, missing, named = narrow.extract([good, tmp_path / "lost.txt", str(good)], Order)
    assert first.value == Order(number="K4821", code="Z7") and "K4821" in first.source
    assert missing.valid is False and "lost.txt" in missing.error
    assert named.source == str(good)


def test_validators_judge_only_the_merged_record(narrow):
    seen = []

    class Checked(Order):
        @pydantic.model_validator(mode="after")
        def refuse(self):
            seen.append(self.code)
            raise ValueError("no such order")

    (output,) = narrow.extract(f"Z7. {FILLER * 40}K4821.", Checked)
    assert output.valid is False and "no such order" in output.error and seen == ["Z7"]


def test_examples_that_fill_the_context_are_refused_at_once(narrow, monkeypatch):
    asked, prepare = [], narrow._model.prepare
    monkeypatch.setattr(narrow._model, "prepare", lambda query: asked.append(1) or prepare(query))
    examples = [(f"Z1 K1111 {FILLER * 40}", {"number": "K1111", "code": "Z1"})]
    (output,) = narrow.extract(FILLER * 20_000, Order, examples=examples)
    assert output.valid is False and "shorter examples" in output.error and len(asked) < 100


def test_a_text_that_fits_is_split_only_for_fields_that_stand_in_it(tiny_folder, monkeypatch):
    llm, text = LLM(tiny_folder), f"K4821 Z7. {FILLER * 180}"
    read = tokens_read(llm, monkeypatch)
    in_parts = llm.extract(text, Order)[0]
    assert in_parts.valid and not in_parts.token_ids
    assert sum(read) < 1.2 * len(llm.tokenizer.encode(text))
    summed_up = pydantic.create_model("Summed", __base__=Order, summary=(str, ...))
    assert llm.extract(text, summed_up, max_tokens=40)[0].token_ids


def merge(kind, text, *parts):
    """Each part is a record, and the confidence and the span of some of its fields."""
    outputs = [
        Output(
            json.dumps(record),
            [],
            "stop",
            fields={
                pointer: FieldReport(confidence, span, spans=(span,) if span else ())
                for pointer, (confidence, span) in reports.items()
            },
        )
        for record, reports in parts
    ]
    root = root_of(JsonSchema(kind).for_generation())
    data, reports = merged([Part(0, output) for output in outputs], root, Source.of(text))
    return json.loads(data), reports


def test_single_values_compete():
    class Note(pydantic.BaseModel):
        city: Quote | None = None
        seats: int | None = None
        is_urgent: bool
        kind: Literal["a", "b"]

    def part(city, seats, is_urgent, kind):
        fields = {"city": city, "seats": seats, "is_urgent": is_urgent, "kind": kind}
        values = {name: each[0] for name, each in fields.items()}
        return values, {f"/{name}": each[1:] for name, each in fields.items()}

    record, reports = merge(
        Note,
        "Oslo Lima 4",
        part(("Oslo", 0.3, (0, 4)), (9, 0.99, None), (False, 0.9, None), ("a", 0.9, None)),
        part((None, 0.99, None), (4, 0.2, (10, 11)), (True, 0.6, None), ("b", 0.6, None)),
        part(("Lima", 0.5, (5, 9)), (None, 0.9, None), (False, 0.9, None), ("b", 0.6, None)),
    )
    assert record == {"city": "Lima", "seats": 4, "is_urgent": True, "kind": "b"}
    assert (reports["/city"].confidence, reports["/city"].span) == (0.5, (5, 9))


def test_lists_are_joined_without_repeats():
    text = "Oslo, New York, OSLO, Lima, Oslo"
    first = ["Oslo", "New"], {"/0": (0.5, (0, 4)), "/1": (0.4, (6, 9))}
    second = (
        ["New York", "OSLO", "Lima"],
        {"/0": (0.9, (6, 14)), "/1": (0.7, (16, 20)), "/2": (0.1, (22, 26))},
    )
    record, reports = merge(list[Quote], text, first, second)
    assert record == ["Oslo", "New York", "Lima"]
    assert reports["/0"] == FieldReport(0.7, (0, 4), spans=((0, 4), (16, 20), (28, 32)))
    shorter = Annotated[list[Quote], pydantic.Field(max_length=2)]
    assert merge(shorter, text, first, second)[0] == ["Oslo", "New York"]


def test_equal_line_items_are_two_unless_they_are_the_same_words():
    class Line(pydantic.BaseModel):
        name: Quote
        price: int

    def lines(*starts):
        reports = {}
        for index, start in enumerate(starts):
            reports[f"/{index}/name"] = 0.9, (start, start + 3)
            reports[f"/{index}/price"] = 0.9, (start + 4, start + 5)
        return [{"name": "Tea", "price": 2}] * len(starts), reports

    record, reports = merge(list[Line], "Tea 2\n" * 3, lines(0, 6), lines(6, 12))
    assert len(record) == 3
    assert [reports[f"/{index}/price"].span for index in range(3)] == [(4, 5), (10, 11), (16, 17)]
