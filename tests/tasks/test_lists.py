"""Lists of strings: on a real model, and on one whose beliefs the test sets."""

import json
import re
from typing import Annotated

import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import model_that_answers
from tokenrail import LLM, Quote
from tokenrail.grammar.quotes import Source
from tokenrail.models.marking import Copy, MarkedCopy
from tokenrail.tasks.mention_kinds import chances_of, kind_of
from tokenrail.types.query import Mark, Marking, Query


class Names(pydantic.BaseModel):
    people: list[Quote] = pydantic.Field([], description="Name of a person")
    cities: list[Quote] = pydantic.Field([], description="Name of a city")


def test_a_small_model_fills_only_the_right_lists(smol):
    text = "Last year Maria Lopez moved from Madrid to Paris, and she still likes Paris."
    full, empty = smol.extract([text, "the printer is out of paper again"], Names)
    assert full.value == Names(people=["Maria Lopez"], cities=["Madrid", "Paris"])
    assert full.fields["/cities/1"].spans == ((43, 48), (70, 75))
    assert smol.tokenizer.decode(full.token_ids, skip_special_tokens=True) == full.text
    assert empty.value == Names() and 0 < empty.fields["/people"].confidence <= 1


@pytest.mark.parametrize("has_examples", [False, True])
def test_a_list_that_is_named_for_a_role_gets_its_items(smol, has_examples):
    field = pydantic.Field([], description="People at the meeting")
    record = pydantic.create_model("Minutes", attendees=(list[Quote], field))
    names = ["Maria Lopez", "John Smith", "Wei Chen", "Priya Nair", "Tom Okoye", "Lea Roth"]
    text = f"The meeting was attended by {', '.join(names[:-1])} and {names[-1]}."
    examples = [("Ben and Carla came to the meeting.", {"attendees": ["Ben", "Carla"]})]
    (output,) = smol.extract(text, record, examples=examples if has_examples else [])
    assert output.value.attendees == names
    assert text[slice(*output.fields["/attendees/5"].span)] == names[5]


def test_a_written_item_joins_the_marks_unless_every_list_has_it(tokenizer):
    llm = marker(tokenizer, KINDS, {"people": ["mum", "dad"], "cities": ["dad"]})
    (output,) = llm.extract("so mum, dad and Ana Ruiz saw Oslo", Names)
    assert output.value == Names(people=["mum", "Ana Ruiz"], cities=["Oslo"])


@pytest.mark.parametrize(
    ("text", "written", "kept"),
    [
        ("mum, dad and gran met us", ["mum", "dad", "gran"], ["mum", "dad", "gran"]),
        ("mum, dad and gran met us", ["mum", "dad"], ["mum", "dad"]),
        ("mum, dad and gran met us", ["mum", "gran", "us"], ["mum"]),
        ("mum met dad and gran", ["mum", "dad", "gran"], ["mum"]),
        ("mum said:\n- mum\n- dad", ["mum", "dad"], ["mum", "dad"]),
    ],
)
def test_a_written_list_ends_with_the_texts_enumeration(tokenizer, text, written, kept):
    (output,) = marker(tokenizer, KINDS, {"people": written}).extract(text, Names)
    assert output.value == Names(people=kept)


def test_the_list_of_an_item_is_written_too(tokenizer):
    person = pydantic.create_model("Person", name=(Quote, ...), guests=(list[Quote], []))
    llm = marker(tokenizer, KINDS, {"people": [{"name": "aunt", "guests": ["mum", "dad"]}]})
    record = pydantic.create_model("Parties", people=(list[person], ...))
    (output,) = llm.extract("my aunt invited mum and dad", record)
    assert output.value.model_dump() == {"people": [{"name": "aunt", "guests": ["mum", "dad"]}]}


@pytest.mark.parametrize(
    ("text", "cities"),
    [
        ("Ana saw Oslo and Lima, and Ben saw Rome.", [["Oslo", "Lima"], ["Rome"]]),
        ("Oslo has Ana and Rome has Ben.", [["Oslo"], ["Rome"]]),
        ("Ana and Ben saw Oslo.", [["Oslo"], ["Oslo"]]),
        ("Ana\n- Oslo\n- Lima\nBen\n- Rome", [["Oslo", "Lima"], ["Rome"]]),
        ("Ana\nBen\n- Rome", [[], ["Rome"]]),
        ("In: Oslo\nWho: Ana\n\nIn: Rome\nWho: Ben", [["Oslo"], ["Rome"]]),
    ],
)
def test_an_items_list_has_neither_its_name_nor_another_items_terms(tokenizer, text, cities):
    person = pydantic.create_model("Person", name=(Quote, ...), cities=(list[Quote], []))
    kinds = dict.fromkeys(["Oslo", "Lima", "Rome"], "cities")
    kinds |= dict.fromkeys(["Ana", "Ben"], "other" if "Ana and Ben" in text else "cities")
    llm = marker(tokenizer, kinds, {"people": [{"name": "Ana"}, {"name": "Ben"}]})
    (output,) = llm.extract(text, pydantic.create_model("Trips", people=(list[person], ...)))
    assert [each.cities for each in output.value.people] == cities


def marker(tokenizer, kinds, first_items=()):
    """It marks the words that `kinds` has, calls each its kind, and gives these first items."""

    def marked(text):
        return re.sub("|".join(kinds), lambda found: f"[{found[0]}]({kinds[found[0]]})", text)

    def answers(prompt):
        return {json.dumps(dict([pair])): 1.0 for pair in dict(first_items).items()} | {
            f'"{words}" is the name of{kind_of(kind)}': 1.0 for words, kind in kinds.items()
        }

    def decode(ids):
        """A marking's answer begins with its own prompt, which is moved before it."""
        prompt, _, done = tokenizer.decode(ids).rpartition("assistant\n")
        begun, found, copied = done.rpartition("\nMarked:\n")
        return f"{begun}\0assistant\n{copied}" if found else f"{prompt}assistant\n{done}"

    def all_answers(prompt):
        if prompt.endswith("\0"):
            return {marked(prompt[:-1].rpartition("Text: ")[2]): 1.0}
        return answers(prompt)

    reader = type("Reader", (), {"__len__": lambda _: len(tokenizer)})()
    reader.encode, reader.decode = tokenizer.encode, decode
    model = model_that_answers(all_answers, reader)
    return LLM(model, tokenizer=tokenizer, backend="pytorch")


KINDS = {"Ana Ruiz": "people", "Oslo": "cities", "Lima": "cities", "May": "other"}


def test_fields_compete_and_nothing_is_repeated(tokenizer):
    text = "so Ana\nRuiz left Oslo for [Lima] in May, and then came back to Oslo"
    llm = marker(tokenizer, {"Ana\nRuiz": "people"} | KINDS)
    (output,) = llm.extract(
        text, Names, examples=[("to Oslo, Lima, Oslo, Lima", {"cities": ["Oslo", "Lima"]})]
    )
    assert output.value == Names(people=["Ana Ruiz"], cities=["Oslo", "Lima"])
    assert [text[slice(*span)] for span in output.fields["/cities/0"].spans] == ["Oslo", "Oslo"]
    assert text[slice(*output.fields["/people/0"].span)] == "Ana\nRuiz"


def test_an_items_rules_and_the_lists_bounds_hold(tokenizer):
    item = pydantic.Field(max_length=5)
    record = pydantic.create_model(
        "Few",
        cities=(pydantic.conlist(Quote, max_length=1), ...),
        people=(list[Annotated[Quote, item]] | None, None),
    )
    examples = [("to Oslo, Oslo, Oslo, Oslo, Olav", {"cities": ["Oslo"], "people": ["Olav"]})]
    (output,) = marker(tokenizer, KINDS).extract(
        "so Ana Ruiz saw Oslo and Lima", record, examples=examples
    )
    assert output.value.people is None and len(output.value.cities) == 1


def test_a_list_in_the_models_own_words_is_left_to_it(tokenizer):
    record = pydantic.create_model("Tags", tags=(list[str], ...))
    llm = marker(tokenizer, KINDS, {"tags": ["travel", "winter"]})
    assert llm.extract("we went to Oslo", record)[0].value.tags == ["travel", "winter"]


def test_a_list_of_sentences_is_written_or_empty(tokenizer):
    record = pydantic.create_model("Proof", evidence=(list[Quote], ...), claims=(list[Quote], ...))
    llm = marker(tokenizer, KINDS, {"evidence": ["we went to Oslo"], "claims": []})
    value = llm.extract("we went to Oslo", record)[0].value
    assert (value.evidence, value.claims) == (["we went to Oslo"], [])


def test_a_pattern_guides_the_items_of_a_long_text(tokenizer):
    code = Annotated[Quote, pydantic.Field(pattern="^K[0-9]$")]
    record = pydantic.create_model("Codes", codes=(list[code], ...))
    model = model_that_answers(
        lambda prompt: {json.dumps({"codes": re.findall("K[0-9]", prompt)}): 1.0}, tokenizer
    )
    llm = LLM(model, tokenizer=tokenizer, backend="pytorch", max_seq_len=256)
    text = "".join(f"{'Nothing stands here. ' * 30}See K{number}. " for number in range(3))
    (output,) = llm.extract(text, record)
    assert output.value.codes == ["K0", "K1", "K2"]
    assert output.fields["/codes/2"].span == (len(text) - 4, len(text) - 2)


def test_a_context_too_small_for_marking_still_gives_a_record(tiny_folder):
    (output,) = LLM(tiny_folder, max_seq_len=160).extract("so Ana saw Oslo", Names, max_tokens=30)
    assert output.valid


PIECES = ["Oslo", "the", "[", "](x)", ")", '"', "\\", " ", " ", "\n", "北京", "4", "\x08", "é"]


@settings(max_examples=40)
@given(st.lists(st.sampled_from(PIECES), max_size=12).map("".join), st.randoms())
def test_marks_come_back_as_the_spans_that_were_marked(text, random):
    text = f"a {text}"
    units = Source.of(text).units()
    starts = [at for at, (start, _) in enumerate(units) if text[start].isalnum()]
    first = random.choice(starts)
    span = units[first][0], units[random.randrange(first, len(units))][1]
    copy = MarkedCopy(Query("", source=text), Marking(("a b", "c")))
    (mark,) = copy.output(Copy(text).marked([(span, "a b")]), []).value
    assert ((mark.start, mark.end), mark.label) == (span, "a b")
    assert copy.output(Copy(text).marked() + " more", []).value is None


def test_a_name_must_be_marked_whole_even_in_the_longest_passage():
    text = "we met at the Red Cross. " * 64
    copy = MarkedCopy(Query("", source=text), Marking(("x",), marks_names=True))
    for written, is_allowed in [
        ("the [Red Cross](x)", True),
        ("the Red Cross", False),
        ("[the Red Cross](x)", False),
        ("the [Red](x) [Cross](x)", False),
    ]:
        marked = text.replace("the Red Cross", written).strip()
        assert (copy.output(marked, []).value is not None) == is_allowed


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("Dear all,\nPlease send it to\nLima. It is late.", ["Lima"]),
        (
            "Amnesty International wrote to us. The Times did not.",
            ["Amnesty", "International", "Times"],
        ),
        ("TEA AND CAKE", []),
    ],
)
def test_a_capital_shows_a_name_unless_a_common_word_opens_a_sentence(text, names):
    copy = Copy(text)
    assert [copy.words[index] for index in sorted(copy.names)] == names


def test_a_mark_that_the_model_calls_other_goes_by_its_kind():
    mark = Mark(0, 7, "other", opening=0.9, extent=0.8, share=0.999)
    (fitting,), (unfitting,) = (chances_of(mark, "Toronto", ["cities"], [fit]) for fit in (3, -9))
    assert fitting > 0.5 and unfitting < 0.1


def test_words_that_fit_every_type_are_less_likely_to_be_of_the_best():
    mark, labels = Mark(0, 7, "city", opening=0.9, extent=0.8, share=0.999), ["city", "band", "law"]
    clear, vague = (chances_of(mark, "Toronto", labels, [0, fit, fit])[0] for fit in (-11, -3))
    assert clear > vague + 0.2


@pytest.mark.parametrize(
    ("passage", "whole", "piece"),
    [
        ("She left the Bank of Japan.", "Bank of Japan", "Bank"),
        ("She left the Bank of Japan.", "Bank of Japan", "Japan"),
        ("He saw Oslo and Bergen.", "Oslo", "Oslo and Bergen"),
        ("It is a German film about Berlin.", "Berlin", "German"),
    ],
)
def test_a_whole_name_is_likelier_than_a_piece_or_a_pair(passage, whole, piece):
    def chance(words):
        start = passage.index(words)
        mark = Mark(start, start + len(words), "place", opening=0.9, extent=0.8, share=0.9)
        return chances_of(mark, passage, ["place"], [0.0])[0]

    assert chance(whole) > chance(piece) + 0.1


def test_a_mention_ends_before_a_stray_quote_or_colon(tokenizer):
    llm = marker(tokenizer, {'Lea"': "people", "Oslo:": "cities"}, {"people": ["Lea"]})
    (output,) = llm.extract('We call her "Lea" in Oslo: a short name', Names)
    assert output.value == Names(people=["Lea"], cities=["Oslo"])


@pytest.mark.parametrize(
    ("label", "kind"),
    [
        ("companies", " a company"),
        ("people", " a person"),
        ("address", " an address"),
        ("university", " a university"),
        ("author names", " an author"),
        ("virus", " a virus"),
    ],
)
def test_a_label_becomes_a_kind(label, kind):
    assert kind_of(label) == kind
