"""Quotes that fill several lines."""

import pydantic
import pytest

from tests.support import model_that_answers
from tokenrail import LLM, JsonSchema, Quote
from tokenrail.tasks.blocks import block_noun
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
    assert block_noun(field, examples) == noun
