"""`extract` of labels, booleans and sets of labels."""

import enum
import json
from typing import Annotated, Literal

import pydantic
import pytest
from pydantic import Field

from tests.support import model_that_answers, tiny_model, tokens_read, write_lines
from tokenrail import LLM, Quote, RequestError

BEGUN = 'The label that fits best is "'


class Mood(enum.Enum):
    GOOD, BAD = "good", "bad"


class Ticket(pydantic.BaseModel):
    city: Quote | None = None
    kind: Literal["billing", "billing dispute"]
    mood: Mood | None = Mood.GOOD
    is_urgent: bool = Field(False, alias="urgent/now")
    tags: set[Literal["card", "fee", "app"]] = set()


@pytest.fixture
def answering(tokenizer):
    """Make an LLM from a function of the prompt. It has no liking of its own, unless that says."""

    def make(answers_to, prior=None):
        def answers(prompt):
            own = answers_to(prompt)
            return (prior or dict.fromkeys(own, 1.0)) if "Text: N/A" in prompt else own

        return LLM(model_that_answers(answers, tokenizer), tokenizer=tokenizer)

    return make


def labelled(**chances):
    return {f'{BEGUN}{name.replace("_", " ")}".': chance for name, chance in chances.items()}


def asked_of(llm, monkeypatch):
    queries, prepare = [], llm._model.prepare
    monkeypatch.setattr(
        llm._model, "prepare", lambda query: queries.append(query) or prepare(query)
    )
    return queries


def test_a_small_model_gives_right_labels(smol):
    texts = ["Will it rain in Oslo tomorrow?", "Book a table for two at noon"]
    labels = ["weather_forecast", "book_restaurant"]
    assert [output.value for output in smol.extract(texts, Literal[*labels])] == labels


@pytest.mark.parametrize(
    ("record", "good", "bad"),
    [
        (Mood, Mood.GOOD, Mood.BAD),
        (Literal["good", "bad"], "good", "bad"),
        ({"enum": ["good", "bad"]}, "good", "bad"),
    ],
)
def test_a_label_has_each_options_probability(answering, record, good, bad):
    (output,) = answering(lambda _: labelled(good=0.3, bad=0.1, other=0.6)).extract("x", record)
    assert (output.valid, output.value, output.text) == (True, good, '"good"')
    assert output.fields[""].probabilities == pytest.approx({good: 0.75, bad: 0.25}, abs=1e-4)
    assert output.fields[""].confidence == pytest.approx(0.75, abs=1e-4)


def test_the_prior_is_corrected_once_and_no_text_affects_another(answering, monkeypatch):
    def answers(prompt):
        return labelled(good=0.9, bad=0.1) if "Great" in prompt else labelled(good=0.6, bad=0.4)

    llm = answering(answers, prior=labelled(good=0.8, bad=0.2))
    queries = asked_of(llm, monkeypatch)
    outputs = llm.extract(["Great", "Awful", "Awful"], Mood)
    assert [output.value for output in outputs] == [Mood.GOOD, Mood.BAD, Mood.BAD]
    assert len(queries) == 2 * 4
    assert llm.extract("Awful", Mood) == outputs[1:2]


def test_few_labels_are_asked_for_with_their_list_and_without(answering):
    def answers(prompt):
        return labelled(good=0.9, bad=0.1) if '- "good"' in prompt else labelled(good=0.5, bad=0.5)

    assert answering(answers).extract("x", Mood)[0].fields[""].confidence == pytest.approx(0.75)


def test_of_many_labels_only_the_likeliest_are_read_whole(answering, monkeypatch):
    labels = [f"{first}_{second}_now" for first in "abcdefgh" for second in "stuvw"]
    chances = dict.fromkeys(labels, 1e-3) | {"a_s_now": 0.2, "b_t_now": 0.1}
    prior = labelled(**dict.fromkeys(labels, 1.0))
    # The likeliest stem mostly goes on as no label does.
    llm = answering(lambda _: labelled(**chances | {"a_s_now": 0.02, "a_s_if": 0.18}), prior)
    queries = asked_of(llm, monkeypatch)
    (output,) = llm.extract("x", Literal[*labels])
    probabilities = output.fields[""].probabilities
    assert output.value == "b_t_now" and sum(probabilities.values()) == pytest.approx(1)
    assert probabilities["b_t_now"] / probabilities["a_s_now"] == pytest.approx(5, rel=1e-3)
    assert [len(query.goal.labels) for query in queries] == [40, 40, 40, 5]
    assert "a s now" not in queries[-1].prompt[0]["content"]


def test_an_answer_that_is_right_for_an_empty_text_can_still_win(answering):
    sure = {"No": 0.99, "Yes": 0.01}
    llm = answering(lambda _: sure, prior={"No": 1, "Yes": 1e-6})
    assert llm.extract("Hello", bool, instructions="Is it spam?")[0].value is False
    answers = labelled(none_of_these=0.6, good=0.2, bad=0.2)
    llm = answering(lambda _: answers, prior=labelled(none_of_these=1, good=1e-3, bad=1e-3))
    (output,) = llm.extract("Hello", Mood | None)
    assert output.valid and output.value is None
    assert output.fields[""].probabilities[None] == pytest.approx(0.6, abs=1e-3)


def test_the_prompt_has_the_descriptions_and_examples(tiny, monkeypatch):
    record = Annotated[Literal["top_up"], Field(description="Adding money")] | Literal["AskFee"]
    queries = asked_of(tiny, monkeypatch)
    tiny.extract("{x}", record, examples=[("Add 5", "top_up")], instructions="Be fair.")
    assert queries[-1].prompt[0]["content"].split("\n\n") == [
        "Be fair.",
        'Classify the text with one of these labels:\n- "top up": Adding money\n- "ask fee"',
        "Text: Add 5\nLabel: top up",
        "Text: {x}",
        "Which label fits this text best?",
    ]
    tiny.extract("x", pydantic.create_model("Record", kind=(record, ...)))
    assert '"top_up", "AskFee")\n  - "top_up": Adding money\n' in queries[-1].prompt[0]["content"]
    with pytest.raises(RequestError, match="Example 1"):
        tiny.extract("x", record, examples=[("Add 5", "top up")])


@pytest.mark.parametrize(
    "values",
    [
        ["a_b", "a b"],
        ["", " ", "a"],
        [1, "1", 1.5],
        [True, "true", None],
        ['"', "\n", "北京"],
        ["x"],
    ],
    ids=repr,
)
def test_any_options_are_told_apart(tiny, values):
    options = {"enum": values}
    record = {"type": "object", "properties": {"a": options}, "required": ["a"]}
    (label,), (whole,) = tiny.extract("x", options), tiny.extract("x", record)
    for value, report in [(label.value, label.fields[""]), (whole.value["a"], whole.fields["/a"])]:
        assert list(report.probabilities) == values
        assert sum(report.probabilities.values()) == pytest.approx(1)
        assert (
            report.probabilities[value] == report.confidence == max(report.probabilities.values())
        )


def ticket_answers(_):
    tags = {
        f'{start}{{"{label}": {value}}}': chance
        for start in ("", '{"tags": ')
        for label, yes in {"card": 0.9, "fee": 0.2, "app": 0.7}.items()
        for value, chance in [("true", yes), ("false", 1 - yes)]
    }
    return tags | {
        '{"city": "Oslo"}': 1,
        '{"kind": "billing"}': 0.25,
        '{"kind": "billing dispute"}': 0.75,
        '{"mood": null}': 0.5,
        '{"mood": "good"}': 0.2,
        '{"mood": "bad"}': 0.3,
        '{"urgent/now": true}': 0.8,
        '{"urgent/now": false}': 0.2,
    }


@pytest.mark.parametrize("is_long", [False, True])
def test_a_records_choices_are_scored(answering, is_long):
    def answers(prompt):
        if "Which kind fits" not in prompt:
            return ticket_answers(prompt)
        assert "Fields:" not in prompt and not is_long
        begun = 'The kind that fits best is "billing'
        return {f'{begun}".': 0.25, f'{begun} dispute".': 0.75}

    (output,) = answering(answers).extract("In Oslo" + " again" * 90 * is_long, Ticket)
    expected = {"city": "Oslo", "kind": "billing dispute", "mood": None, "urgent/now": True}
    assert json.loads(output.text) == expected | {"tags": ["card", "app"]}
    assert output.value == Ticket(**expected, tags={"card", "app"})
    for pointer, confidence, probabilities in [
        ("/kind", 0.75, {"billing": 0.25, "billing dispute": 0.75}),
        ("/mood", 0.5, {Mood.GOOD: 0.2, Mood.BAD: 0.3, None: 0.5}),
        ("/urgent~1now", 0.8, {True: 0.8, False: 0.2}),
        ("/tags", 0.9 * 0.8 * 0.7, {"card": 0.9, "fee": 0.2, "app": 0.7}),
    ]:
        assert output.fields[pointer].probabilities == pytest.approx(probabilities, abs=1e-3)
        assert output.fields[pointer].confidence == pytest.approx(confidence, abs=1e-3)
    assert output.fields["/tags/1"].confidence == pytest.approx(0.7, abs=1e-3)
    assert (output.fields["/city"].span, output.fields["/city"].probabilities) == ((3, 7), None)


@pytest.mark.parametrize(
    ("bounds", "expected"),
    [({}, ["app", "card"]), ({"maxItems": 1}, ["card"]), ({"minItems": 3}, ["app", "fee", "card"])],
)
def test_a_set_keeps_to_its_bounds(answering, bounds, expected):
    record = {"type": "array", "items": {"enum": ["app", "fee", "card"]}, **bounds}
    assert answering(ticket_answers).extract("x", record)[0].value == expected


def test_a_fields_prior_does_not_turn_a_clear_answer_round(answering):
    def paid(chance):
        return {'{"is_paid": true}': chance, '{"is_paid": false}': 1 - chance}

    llm = answering(lambda prompt: paid(0.64 if "unpaid" in prompt else 0.86), prior=paid(0.87))
    schema = {"type": "object", "properties": {"is_paid": {"type": "boolean"}}}
    outputs = llm.extract(["It is paid", "It is unpaid"], schema | {"required": ["is_paid"]})
    assert [output.value["is_paid"] for output in outputs] == [True, False]


def test_a_field_that_need_not_be_there_can_be_left_out(answering):
    record = {"type": "object", "properties": {"mood": {"enum": ["good", "bad"]}}}
    assert answering(ticket_answers).extract("x", record)[0].value == {}


@pytest.mark.parametrize("record", [Ticket, Mood])
def test_a_document_is_read_once(tiny_folder, monkeypatch, record):
    llm, texts = LLM(tiny_folder), [f"{number} " + "word " * 1500 for number in range(3)]
    read = tokens_read(llm, monkeypatch)
    assert all(output.valid for output in llm.extract(texts, record, max_tokens=80))
    assert 4500 < sum(read) < 1.2 * 4500


@pytest.mark.parametrize("record", [Mood, bool, Ticket, list[Mood]])
def test_a_text_that_cannot_be_used_fails_alone(tiny_folder, record):
    llm = LLM(tiny_folder, max_seq_len=300)
    texts = ["In Oslo", "word " * 400, " ", "\ud800"]
    good, long, *bad = llm.extract(texts, record, max_tokens=80)
    assert long.valid
    assert good.valid and good.value == llm.extract("In Oslo", record, max_tokens=80)[0].value
    for output, reason in zip(bad, ["empty", "surrogate"], strict=True):
        assert output.valid is False and reason in output.error


def test_a_validator_still_judges_a_label(tiny):
    def refuse(_):
        raise ValueError("not today")

    (output,) = tiny.extract("x", Annotated[Mood, pydantic.AfterValidator(refuse)])
    assert (output.valid, output.value) == (False, None) and "not today" in output.error


def test_sampling_has_the_model_write_the_label(tiny):
    outputs = tiny.extract(["x"] * 12, Literal["a", "b", "c"], temperature=100)
    assert len({output.value for output in outputs}) > 1
    assert all(output.token_ids and not output.fields[""].probabilities for output in outputs)


def test_a_model_that_must_reason_first_writes_the_label(tiny_folder):
    template = "{% for each in messages %}{{ each.content }}{% endfor %}<think>\n"
    llm = LLM(tiny_folder, chat_template=template + "{% if false %}</think>{% endif %}")
    for output in llm.extract(["x", "y"], Mood, max_tokens=20):
        assert output.value in Mood and output.fields[""].probabilities is None
        assert 0 <= output.fields[""].confidence <= 1


def test_without_a_chat_template():
    llm = LLM(tiny_model("gpt2", vocab_size=50257), tokenizer="openai-community/gpt2")
    assert llm.extract("x", Mood)[0].fields[""].probabilities.keys() == set(Mood)
    assert llm.extract("In Oslo", Ticket, max_tokens=80)[0].fields["/tags"].probabilities


def test_a_batch_classifies_as_extract_does(cli, tiny, tiny_folder, tmp_path):
    source = write_lines(tmp_path / "in.jsonl", [{"body": "It broke."}])

    def run(name, *flags):
        choices = ["--classify", "body", "--choice", "a", "--choice", "b"]
        result = cli("batch", source, tmp_path / name, "--model", tiny_folder, *choices, *flags)
        return result.stderr, json.loads((tmp_path / name).read_text())

    (output,) = tiny.extract("It broke.", Literal["a", "b"])
    _, row = run("corrected.jsonl")
    assert row["label"] == output.value
    assert row["label_confidence"] == pytest.approx(output.fields[""].confidence, abs=1e-3)
    assert run("raw.jsonl", "--no-calibrate")[1]["label_confidence"] != row["label_confidence"]
    assert "another no_calibrate" in run("corrected.jsonl", "--no-calibrate")[0]
