"""What `tune` trains on: the answers, their tokens and their masks."""

import datetime
import json
from typing import Literal

import pydantic
import pytest

from tokenrail import LLM, Quote, RequestError
from tokenrail.tasks.examples import checked_examples, schema_of_record
from tokenrail.tuning import data
from tokenrail.tuning.answers import Answers, form_for
from tokenrail.tuning.sequences import allowed_by, sequence_of
from tokenrail.types.tuning import Tuning


class Item(pydantic.BaseModel):
    name: Quote
    count: int = 1


class Order(pydantic.BaseModel):
    buyer: Quote | None = None
    kind: Literal["food", "fuel"] | None = None
    note: str | None = "none"
    day: datetime.date | None = None
    items: list[Item] = []


class Names(pydantic.BaseModel):
    people: list[Quote] = []
    cities: list[Quote] = []


def answers_to(llm, record, text, expected):
    schema = schema_of_record(record)
    examples = checked_examples(schema, [(text, expected)])
    tuning = Tuning({}, form_for(schema, examples))
    return list(Answers(schema, tuning, llm._model.abilities).to(*examples[0]))


def test_an_answer_leaves_out_only_what_means_the_same_if_absent(tiny):
    record = {"items": [{"count": 2, "name": "green\ntea"}]}
    ((_, answer),) = answers_to(tiny, Order, "Two of green\ntea", record)
    assert answer == '{"kind": null, "note": "none", "items": [{"name": "green tea", "count": 2}]}'


def test_lists_of_names_are_marked_unless_they_overlap(tiny):
    text = "Lea Roth left Oslo for Roth. Oslo!"
    ((_, answer),) = answers_to(
        tiny, Names, text, Names(people=["Lea Roth"], cities=["Oslo", "Roth"])
    )
    assert answer == "[Lea Roth](people) left [Oslo](cities) for [Roth](cities). [Oslo](cities)!"
    ((_, answer),) = answers_to(
        tiny, Names, "Jack London", Names(people=["Jack London"], cities=["London"])
    )
    assert answer == '{"people": ["Jack London"], "cities": ["London"]}'


def test_items_that_no_mark_could_begin_with_are_written_as_json(tiny):
    ((_, answer),) = answers_to(tiny, Names, "Ask @lea in Oslo", {"people": ["@lea"]})
    assert answer == '{"people": ["@lea"]}'


def test_an_example_may_be_spelt_in_any_way_that_its_class_takes(tiny):
    class Card(pydantic.BaseModel):
        kind: Literal["card"]
        number: int

    class Payment(pydantic.BaseModel):
        is_paid: bool
        by: Item | Card
        tags: set[str]

    record = {"is_paid": "yes", "by": {"number": 3.0, "kind": "card"}, "tags": ["b", "a", "c"]}
    ((query, answer),) = answers_to(tiny, Payment, "c a b", record)
    assert (
        answer == '{"is_paid": true, "by": {"kind": "card", "number": 3}, "tags": ["c", "a", "b"]}'
    )
    assert sequence_of(tiny._model, query, answer).masks


def test_a_text_that_is_too_long_for_the_context_is_split_until_it_fits(tiny_folder):
    class Line(pydantic.BaseModel):
        name: Quote
        price: float

    record = pydantic.create_model("Bill", kind=(Literal["a", "b"], ...), lines=(list[Line], []))
    schema, model = schema_of_record(record), LLM(tiny_folder, max_seq_len=512)._model
    text = f"Tea costs 4.55. {'Nothing else is agreed. ' * 200}Thanks for buying Tea."
    example = text, {"kind": "a", "lines": [{"name": "Tea", "price": 4.55}]}
    sequences = data.sequences_of(model, schema, Tuning({}, "json"), {0: example})
    answers = [model.tokenizer.decode(each.tokens[each.prompt_length :]) for each in sequences]
    assert "4.55" in answers[0] and set(answers[1:]) == {'{"kind": "a"}'}


def test_each_part_of_a_long_text_has_its_own_values(smol):
    class Deal(pydantic.BaseModel):
        buyer: Quote
        day: datetime.date | None = None
        items: list[Item] = []

    filler = "Nothing else is agreed here. " * 150
    text = f"Lea buys tea. {filler}{filler}Signed on 3 May 2024, with cake."
    record = {"buyer": "Lea", "day": "2024-05-03", "items": [{"name": "tea"}, {"name": "cake"}]}
    assert [json.loads(answer) for _, answer in answers_to(smol, Deal, text, record)] == [
        {"buyer": "Lea", "items": [{"name": "tea"}]},
        {},
        {"day": "2024-05-03", "items": [{"name": "cake"}]},
    ]


@pytest.mark.parametrize(
    ("record", "text", "expected"),
    [
        (Order, 'Zoë "Z" buys 北京 😀 tea', {"buyer": 'Zoë "Z"', "items": [{"name": "北京 😀"}]}),
        (Order, "Nothing", {"note": "𝔘 é\n", "day": "2024-05-03", "kind": "fuel"}),
        (Names, "李雷 left [北京] for Oslo", {"people": ["李雷"], "cities": ["北京", "Oslo"]}),
        (Literal["food", "fuel"], "Diesel", "fuel"),
        (int, "Twelve", 12),
    ],
)
def test_the_tokens_spell_the_answer_and_only_choices_have_masks(tiny, record, text, expected):
    ((query, answer),) = answers_to(tiny, record, text, expected)
    tokens, start, masks = sequence_of(tiny._model, query, answer)
    assert tiny.tokenizer.decode(tokens[start:], skip_special_tokens=True) == answer
    for at, mask in masks.items():
        allowed = allowed_by(mask, len(tiny.tokenizer))
        assert allowed[tokens[at]] and allowed.sum() > 1
    assert masks


def test_it_trains_on_the_very_choices_that_decoding_makes(smol):
    ((query, _),) = answers_to(smol, Item, "Two of green tea", {"name": "tea"})
    options = {"constraint": query.constraint, "temperature": 0, "logprobs": 0}
    (result,) = smol.chat(query.prompt, **options)
    (output,) = result.outputs
    tokens, start, masks = sequence_of(smol._model, query, output.text)
    assert tokens[:start] == result.prompt_token_ids
    drawn = [
        (start + at, entry.token_id)
        for at, entry in enumerate(output.logprobs)
        if not entry.forced and entry.constrained_logprob < 0
    ]
    assert [(at, tokens[at]) for at in masks] == drawn
    assert len(masks) < len(tokens) - start


def test_bad_examples_are_named():
    schema = schema_of_record(Order)
    examples = [("Lea", {"buyer": "Lea"}), (" ", {}), ("Lea", {"buyer": "Leo"})]
    with pytest.raises(
        RequestError, match="Example 2 has an empty.*Example 3 has 'Leo' at #/buyer"
    ):
        data.usable(schema, examples)
    with pytest.warns(UserWarning, match="within a word.*: 2"):
        assert data.usable(schema, [examples[0], ("Leander", {"buyer": "Lea"})]) == [0]


def test_copies_of_a_text_are_held_out_together():
    examples = [(f"Text {n % 40}" + " " * (n // 40), {}) for n in range(120)]
    trained, held_out = data.split(examples, list(range(120)))
    assert len(held_out) == 18 and not {n % 40 for n in trained} & {n % 40 for n in held_out}
    with pytest.raises(RequestError, match="at least 10 different texts, and has 9"):
        data.split(examples, list(range(9)))
