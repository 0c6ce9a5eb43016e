"""The values that a long text's parts offer for a field meet in a run-off."""

import json

import pydantic
import pytest

from tokenrail import LLM, FieldReport, JsonSchema, Output, Quote
from tokenrail.errors import PromptTooLong
from tokenrail.grammar.quotes import Source
from tokenrail.grammar.recognizer import root_of
from tokenrail.tasks.merge import merged
from tokenrail.tasks.parts import Part
from tokenrail.tasks.record import RecordReader
from tokenrail.tasks.run_off import run_offs

FILLER = "The rest of this page is left blank. " * 20
CITIES = {"Oslo": 0.1, "Lima": 0.9, "Rome": 0.5, "Kyiv": 0.2, "Bern": 0.6, "Doha": 0.7}


class Trip(pydantic.BaseModel):
    city: Quote | None = None


def outcome_of(llm, offers, answer):
    """The merged record and its reports, and the passages that the run-off was asked about."""
    text, parts, asked = "", [], []
    for city, confidence in offers:
        report = FieldReport(confidence, (3, 7), spans=((3, 7),))
        output = Output(json.dumps({"city": city}), [], "stop", fields={"/city": report})
        parts.append(Part(len(text), output))
        text += f"To {city}. {FILLER}"

    def ask(name, passages):
        asked.append(passages)
        yield from ()
        if isinstance(answer, Exception):
            raise answer
        return answer

    def call():
        (outcome,) = yield [run_offs(ask, text, parts)]
        return outcome.unwrap()

    root, winners = root_of(JsonSchema(Trip).for_generation()), llm._run(call(), False)
    record, reports = merged(parts, root, Source.of(text), winners)
    assert text[slice(*reports["/city"].span)] == json.loads(record)["city"]
    return json.loads(record)["city"], reports["/city"].confidence, asked


def test_the_winner_keeps_its_own_report(tiny):
    assert outcome_of(tiny, CITIES.items(), "ROME")[:2] == ("Rome", 0.5)


@pytest.mark.parametrize("answer", [None, "blank", PromptTooLong(300, 256)])
def test_with_no_winner_the_surest_stays(tiny, answer):
    assert outcome_of(tiny, CITIES.items(), answer)[0] == "Lima"


def test_the_opening_s_value_and_the_surest_take_part_in_the_text_s_order(tiny):
    (passages,) = outcome_of(tiny, CITIES.items(), None)[2]
    shown = [city for passage in passages.split("[…]") for city in CITIES if city in passage]
    assert shown == ["Oslo", "Lima", "Rome", "Bern", "Doha"] and len(passages) < 1700


def test_parts_that_agree_need_none(tiny):
    assert outcome_of(tiny, [("Oslo", 0.2), ("OSLO", 0.4)], "Oslo") == ("OSLO", 0.4, [])


def test_extract_asks_the_model_and_takes_its_answer(tiny_folder, monkeypatch):
    class Order(pydantic.BaseModel):
        number: Quote = pydantic.Field(pattern="^K[0-9]$")

    answers, find_alone = [], RecordReader.find_alone

    def other_than_the_model_s(self, place, name):
        answers.append((yield from find_alone(self, place, name)))
        return wanted

    monkeypatch.setattr(RecordReader, "find_alone", other_than_the_model_s)
    llm = LLM(tiny_folder, max_seq_len=1024)
    for wanted in ("K1", "K2"):
        (output,) = llm.extract(f"Order K1. {FILLER * 9}Order K2.", Order)
        assert output.value.number == wanted
    assert len(answers) == 2 and set(answers) <= {"K1", "K2"}
