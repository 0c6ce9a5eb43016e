"""Nested objects and lists of records, on a model whose beliefs the test sets."""

import json
from decimal import Decimal
from typing import Literal

import pydantic
import pytest

from tests.support import model_that_answers
from tokenrail import LLM, Quote


class Drug(pydantic.BaseModel):
    name: Quote
    how_often: Quote | None = None


class Doctor(pydantic.BaseModel):
    name: Quote
    city: Quote | None = None


def believer(tokenizer, *answers):
    """It follows whichever of these answers it has begun. Each is a pair with its weight."""
    model = model_that_answers(lambda _: dict(answers), tokenizer)
    return LLM(model, tokenizer=tokenizer, backend="pytorch")


def drugs(names, how_often):
    """The answers that list the names, and those that give one's other field."""
    listed = json.dumps({"drugs": [{"name": name} for name in [*names, None]]})
    each = [json.dumps({"drugs": [{"name": name, "how_often": how_often}]}) for name in names]
    return [(listed, 1.0), *((answer, 0.001) for answer in each)]


class Note(pydantic.BaseModel):
    drugs: list[Drug] = []


def test_an_items_fields_come_from_its_own_line(tokenizer):
    text = "Walk daily.\nZorvex daily\nPlaxil\nMirad daily\nRest daily."
    llm = believer(tokenizer, *drugs(["Zorvex", "Plaxil", "Mirad"], "daily"))
    (output,) = llm.extract(text, Note)
    assert [(each.name, each.how_often) for each in output.value.drugs] == [
        ("Zorvex", "daily"),
        ("Plaxil", None),
        ("Mirad", "daily"),
    ]
    spans = [output.fields[f"/drugs/{index}/how_often"].span for index in range(3)]
    assert spans == [(19, 24), None, (38, 43)]
    assert len(output.fields["/drugs/0/how_often"].spans) == 4
    assert tokenizer.decode(output.token_ids, skip_special_tokens=True) == output.text


def test_an_item_that_is_only_mentioned_again_is_no_new_one(tokenizer):
    llm = believer(tokenizer, *drugs(["Zorvex", "Zorvex"], "daily"))
    again, twice = llm.extract(["Zorvex daily\nStore Zorvex", "Zorvex daily\nZorvex daily"], Note)
    assert (len(again.value.drugs), len(twice.value.drugs)) == (1, 2)


def test_a_text_with_no_item_gives_an_empty_list(tokenizer):
    (output,) = believer(tokenizer, *drugs([], None)).extract("All is well", Note)
    assert output.value == Note() and output.fields["/drugs"].confidence > 0.9


def test_a_small_budget_drops_whole_items_and_says_so(tokenizer):
    names = ["Zorvex", "Plaxil", "Mirad"]
    llm = believer(tokenizer, *drugs(names, None))
    (output,) = llm.extract("\n".join(names), Note, max_tokens=32)
    assert 0 < len(output.value.drugs) < 3 and len(output.token_ids) <= 32
    assert output.fields["/drugs"].origin == "cut"


@pytest.mark.parametrize("name", ["Li", None])
def test_an_optional_object_is_absent_or_has_its_fields_near_each_other(tokenizer, name):
    record = pydantic.create_model("Visit", doctor=(Doctor | None, None))
    fields = {"name": name, "city": name and "Oslo"}
    llm = believer(tokenizer, *((json.dumps({"doctor": {k: v}}), 1) for k, v in fields.items()))
    (output,) = llm.extract("From Oslo by train, and then seen by Li in Oslo", record)
    assert output.value.doctor == (name and Doctor(**fields))
    assert not name or output.fields["/doctor/city"].span == (43, 47)


def test_items_in_the_models_own_words_are_left_to_it(tokenizer):
    step = pydantic.create_model("Step", action=(str, ...))
    record = pydantic.create_model("Plan", steps=(list[step], ...))
    answer = {"steps": [{"action": "Boil water"}, {"action": "Pour it"}]}
    (output,) = believer(tokenizer, (json.dumps(answer), 1)).extract("Make tea", record)
    assert output.value.model_dump() == answer


@pytest.mark.parametrize("wished", ["14:07", "17-06-2018 14:07"])
def test_a_quoted_date_is_one_of_the_texts_dates(tokenizer, wished):
    record = pydantic.create_model("Slip", date=(Quote | None, None))
    llm = believer(tokenizer, (json.dumps({"date": wished}), 1), ('{"date": "17-06-2018"}', 1e-6))
    (output,) = llm.extract("Till 4, 17-06-2018 14:07", record)
    assert (output.value.date, output.fields["/date"].span) == ("17-06-2018", (8, 18))


@pytest.mark.parametrize(("dates", "found"), [("123", "17-06-2018"), ("12 ", None), ("12", None)])
def test_a_date_that_every_example_has_is_kept_though_it_is_unlikely(tokenizer, dates, found):
    record = pydantic.create_model("Slip", date=(Quote | None, None))
    days = [day.strip() and f"0{day}-05-2017" for day in dates]
    examples = [(f"Till 9, {day}", {"date": day or None}) for day in days]
    llm = believer(tokenizer, ('{"date": "01-05-2017"}', 1), ('{"date": "17-06-2018"}', 1e-9))
    dated, undated = llm.extract(["Till 4, 17-06-2018", "Till 4"], record, examples=examples)
    assert (dated.value.date, undated.value.date) == (found, None)
    assert not found or dated.fields["/date"].confidence < 0.1


def test_an_items_numbers_come_from_its_own_line(tokenizer):
    line = pydantic.create_model("Line", name=(Quote, ...), price=(Decimal, ...))
    record = pydantic.create_model("Bill", items=(list[line], ...))
    listed = json.dumps({"items": [{"name": "Tea"}, {"name": "Tea"}]})
    (output,) = believer(tokenizer, (listed, 1)).extract("No. 77\nTea 2\nTea 3\nTotal 5", record)
    assert [each.price for each in output.value.items] == [2, 3]
    assert output.fields["/items/1/price"].span == (17, 18)


@pytest.mark.parametrize(
    ("text", "counts"),
    [
        ("We need 2 lamps on Monday and 3 lamps on Friday.", 2),
        ("Monday: two lamps.\nFriday: five lamps.", 2),
        ("We need 2 lamps, and the lamps must be red.", 1),
    ],
)
def test_equal_items_are_two_if_each_has_a_number_of_its_own(tokenizer, text, counts):
    line = pydantic.create_model("Line", name=(Quote, ...), count=(int, ...))
    record = pydantic.create_model("Order", items=(list[line], ...))
    listed = json.dumps({"items": [{"name": "lamps"}, {"name": "lamps"}]})
    (output,) = believer(tokenizer, (listed, 1)).extract(text, record)
    assert len(output.value.items) == counts


def test_an_optional_object_may_have_only_a_label(tokenizer):
    fields = {"method": (Literal["card", "cash"], ...), "reference": (Quote | None, None)}
    record = pydantic.create_model(
        "Bill", pay=(pydantic.create_model("Pay", **fields) | None, None)
    )
    answers = ({"pay": {"method": "card"}}, 1), ({"pay": {"reference": None}}, 0.1)
    llm = believer(tokenizer, *((json.dumps(answer), weight) for answer, weight in answers))
    assert llm.extract("I paid by card", record)[0].value.pay.method == "card"
