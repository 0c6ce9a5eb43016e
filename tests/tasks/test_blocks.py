"""Quotes that fill several lines."""

import json

import pydantic
import pytest

from tests.support import model_that_answers
from tokenrail import LLM, JsonSchema, Quote
from tokenrail.tasks.blocks import line_field
from tokenrail.tasks.record import top_fields


class Shop(pydantic.BaseModel):
    name: Quote | None = pydantic.Field(None, description="Name of the shop")
    address: Quote | None = pydantic.Field(None, description="Address of the shop")


@pytest.mark.parametrize(
    ("label", "gap"), [("", " "), ("Address: ", " "), ("Address:\n", " "), ("", "\n")]
)
def test_an_address_has_all_its_lines_and_no_more(tokenizer, label, gap):
    address = "14 Harbour Lane, Old Town Bristol BS1 4DJ"
    kinds = {
        "Corner Books": "address",
        f"{label}14 Harbour Lane,".rpartition("\n")[2]: "address",
        "Address:": "address",
        "Old Town": "address",
        "Bristol BS1 4DJ": "address",
        "Bristol": "address",
        "Call 0117 496": "phone",
    }

    def answers(prompt):
        if "What is each line" in prompt:
            return {f'"{line}" is part of the {kind}': 1.0 for line, kind in kinds.items()}
        return {
            '{"name": "Corner Books"}': 1.0,
            '{"address": "Old Town"}': 0.6,
            f'{{"address": "{address}"}}': 0.4,
        }

    llm = LLM(model_that_answers(answers, tokenizer), tokenizer=tokenizer, backend="pytorch")
    text = f"Corner Books\n{label}14 Harbour Lane,\nOld Town\nBristol{gap}BS1 4DJ\nCall 0117 496"
    (output,) = llm.extract(text, Shop)
    assert output.value == Shop(name="Corner Books", address=address)
    start, end = output.fields["/address"].span
    assert text[start:end] == f"14 Harbour Lane,\nOld Town\nBristol{gap}BS1 4DJ"


@pytest.mark.parametrize("after", ["VAT no 4417702931", "Old branch: Bath"])
def test_a_poor_guess_of_the_model_does_not_stretch_or_lose_an_address(tokenizer, after):
    kinds = {"14 Harbour Lane": "address", "Bristol": "address", "Old branch: Bath": "address"}
    kinds |= {"Corner Books": "company", "Mill Estate": "company"}

    def answers(prompt):
        if "What is each line" in prompt:
            return {f'"{line}" is part of the {kind}': 1.0 for line, kind in kinds.items()}
        return {'{"name": "Corner Books"}': 1.0, '{"address": "no"}': 0.5, '{"address": "?"}': 0.5}

    llm = LLM(model_that_answers(answers, tokenizer), tokenizer=tokenizer, backend="pytorch")
    (output,) = llm.extract(f"Corner Books\n14 Harbour Lane\nMill Estate\nBristol\n{after}", Shop)
    assert output.value.address == "14 Harbour Lane Mill Estate Bristol"


def test_an_address_within_a_sentence_takes_no_other_words(smol):
    text = "Hello Anna,\nour shop is now at 14 Harbour Lane, Bristol.\nBest wishes"
    (output,) = smol.extract(text, Shop)
    assert output.value.address in ("14 Harbour Lane, Bristol", "14 Harbour Lane")


@pytest.mark.parametrize(
    ("name", "text", "noun"),
    [
        ("billing_address", None, "address"),
        ("email_address", None, None),
        ("address_line_1", None, None),
        ("letter_signature", None, None),
        ("letter_signature", "Yours,\nLea Roth\nHead of Sales\n", "signature"),
        ("letter_signature", "It was signed by Lea Roth\nHead of Sales, last week", None),
    ],
)
def test_the_name_or_the_examples_show_that_a_field_fills_lines(name, text, noun):
    (field,) = top_fields(JsonSchema(pydantic.create_model("Letter", **{name: (Quote, ...)})))
    examples = [(text, {name: "Lea Roth Head of Sales"})] if text else []
    lines = line_field(field, examples)
    assert (lines and lines.noun) == noun


def receipt(name, address, first="Receipt"):
    return f"{first}\n{name}\n{address}\nTill 4\nMilk 1.20\nThank you"


RECEIPTS = [
    (receipt(name, address), {"name": name, "address": address.replace("\n", " ")})
    for name, address in [
        ("Corner Books Trading Ltd", "14 Harbour Street\nBristol BS1 4DJ"),
        ("Hill Farm Trading Ltd", "3 Mill Street\nLeeds LS1 2AB"),
        ("Blue Fern Trading Ltd", "61 Park Street\nYork YO1 7HH"),
    ]
]


def guesser(tokenizer, **guesses):
    """It is half sure of these words, and finds that any line may be a part of an address."""

    def answers(prompt):
        if "What is each line" in prompt:
            lines = prompt.rpartition("Text: ")[2].splitlines()
            kinds = {"address": 1, "thing": 20}
            return {f'"{line}" is part of the {k}': kinds[k] for line in lines for k in kinds}
        return {json.dumps({name: w}): 1 for name, guess in guesses.items() for w in (guess, "?")}

    return LLM(model_that_answers(answers, tokenizer), tokenizer=tokenizer, backend="pytorch")


@pytest.mark.parametrize("name", ["Oak Trading Ltd", "Oak Trading Ltd (0457-A)"])
@pytest.mark.parametrize("guess", ["Welcome back", "Receipt", "Oak", "Till 4"])
def test_lines_like_those_of_the_examples_beat_a_poor_guess(tokenizer, name, guess):
    text = receipt(name, "82 King Street\nBath BA1 2AB", "Receipt\nWelcome back")
    llm = guesser(tokenizer, name=guess, address="Milk")
    (output,) = llm.extract(text, Shop, examples=RECEIPTS)
    assert output.value == Shop(name="Oak Trading Ltd", address="82 King Street Bath BA1 2AB")
    assert text[slice(*output.fields["/name"].span)] == "Oak Trading Ltd"


def test_the_models_line_stands_where_none_is_like_the_examples(tokenizer):
    llm = guesser(tokenizer, name="Chez Zoé", address="Receipt")
    (output,) = llm.extract("Receipt\nChez Zoé\nTill 7\nThank you", Shop, examples=RECEIPTS)
    assert output.value == Shop(name="Chez Zoé")


def test_of_two_addresses_the_one_that_the_model_meant_is_taken(tokenizer):
    text = receipt("Oak Ltd", "14 Harbour Street\nBristol BS1 4DJ\n\n82 King Street\nBath BA1 2AB")
    (output,) = guesser(tokenizer, address="King Street").extract(text, Shop, examples=RECEIPTS)
    assert output.value.address == "82 King Street Bath BA1 2AB"


def test_brackets_stay_if_an_example_has_them(tokenizer):
    examples = [*RECEIPTS, (receipt("Elm Ltd (12)", ""), {"name": "Elm Ltd (12)"})]
    llm = guesser(tokenizer, name="Oak")
    (output,) = llm.extract(receipt("Oak Ltd (34)", ""), Shop, examples=examples)
    assert output.value.name == "Oak Ltd (34)"


@pytest.mark.parametrize(
    "examples",
    [
        RECEIPTS[:1],
        [(name, {"name": name}) for name in ("Corner Books", "Hill Farm", "Blue Fern")],
        [(f"a\nb\nI like {name}.", {"name": name}) for name in ("Corner Books", "Hill Farm")],
        [(f"Total\n{total}\nThanks\nBye", {"name": total}) for total in ("1.20", "$3")],
    ],
)
def test_only_several_values_on_lines_among_others_teach_anything(examples):
    assert line_field(top_fields(JsonSchema(Shop))[0], examples) is None


@pytest.mark.parametrize(
    "examples",
    [
        # Two orders, each of which also names an older one.
        [(f"Order\nAB-{n}1\nReplaces\nAB-{n}0\nThanks", {"name": f"AB-{n}1"}) for n in (3, 4)],
        # The items of one list.
        [
            ("Order\nAB-31\nTea\nMilk\nof\nthese\ngoods\nwith\nThanks", {"name": name})
            for name in ("AB-31", "Tea", "Milk")
        ],
    ],
)
def test_a_line_that_is_like_a_value_is_no_part_of_the_layout(examples):
    shown = line_field(top_fields(JsonSchema(Shop))[0], examples).shown
    assert not shown.is_fixed("AB-77")
    assert shown.is_fixed("Thanks") == (len(dict(examples)) > 1)
