import enum
import itertools
from typing import Literal

import pytest
import torch
import transformers

from tests.support import SMOL, model_that_answers, save_checkpoint, tiny_model, tokens_read
from tokenrail import LLM, RequestError


def asked(text):
    question = f"Is this review positive or negative? Answer in one word.\n\n{text}"
    return [{"role": "user", "content": question}]


def test_a_longer_label_can_beat_its_own_start(smol):
    prompt = "Topic: billing dispute\nTopic: billing dispute\nTopic:"
    labels = ["billing", "billing dispute"]
    assert smol.classify(prompt, labels)[0]["billing dispute"] > 0.9
    assert smol.classify([prompt + " "], labels)[0]["billing dispute"] > 0.9
    assert smol.classify(prompt.replace(" dispute", ""), labels)[0]["billing"] > 0.9


def test_the_shares_are_those_that_transformers_gives(smol):
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype="float32")
    tokenizer, messages = smol.tokenizer, asked("It broke at once.")
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    marks = torch.from_numpy(smol._model.requests._label_ends)[:, None] >> torch.arange(32) & 1
    is_end = marks.flatten().bool()
    assert all(is_end[tokenizer.encode(text)[0]] for text in (".", "\n", "<|im_end|>"))
    assert not any(is_end[tokenizer.encode(text)[0]] for text in ("ly", " but", "-"))

    def chance(text):
        own = tokenizer.encode(text)
        with torch.no_grad():
            rows = model(torch.tensor([prompt + own])).logits[0, len(prompt) - 1 :].softmax(-1)
        return rows[range(len(own)), own].prod() * rows[-1, is_end].sum()

    labels = ["positive", "very negative"]
    weights = torch.tensor([chance(label) + chance(label.capitalize()) for label in labels])
    expected = dict(zip(labels, (weights / weights.sum()).tolist(), strict=True))
    assert smol.classify([messages], labels) == [pytest.approx(expected, abs=1e-3)]


def test_many_prompts_share_a_batch_and_keep_their_order(tiny):
    class Mood(enum.Enum):
        GOOD, BAD = "good", "bad"

    prompts, passes = [f"Text {number}:" for number in range(8)], tiny._engine.passes
    together = tiny.classify(prompts, Mood)
    assert tiny._engine.passes - passes < len(prompts)
    assert together == [pytest.approx(tiny.classify(each, Mood)[0], abs=1e-4) for each in prompts]
    assert all(sum(each.values()) == pytest.approx(1) and Mood.BAD in each for each in together)


def test_the_prior_is_divided_out(tiny):
    prompts, labels = [asked("Great"), asked("Awful"), asked("N/A")], ["yes", "no"]
    plain = torch.tensor([list(each.values()) for each in tiny.classify(prompts, labels)]).double()
    for calibrate, prior in [(True, plain.mean(0)), (prompts[2], plain[2])]:
        found = [
            list(each.values()) for each in tiny.classify(prompts, labels, calibrate=calibrate)
        ]
        expected = plain / prior / (plain / prior).sum(1, keepdim=True)
        torch.testing.assert_close(torch.tensor(found).double(), expected, atol=1e-3, rtol=0)


def test_bad_input_names_its_fix(tiny):
    assert tiny.classify([], ["a"]) == []
    with pytest.raises(RequestError, match="empty string"):
        tiny.classify("x", ["a", ""])
    with pytest.raises(RequestError, match="no content"):
        tiny.classify("x", ["a", "b"], calibrate=True)


WORDS = ["card", "top up", "transfer", "fee"]
# Many begin alike, and some are the beginnings of others.
MANY = [" ".join(each) for count in (1, 2, 3) for each in itertools.permutations(WORDS, count)]


@pytest.mark.parametrize("architecture", ["llama", "lfm2"])
def test_the_trie_gives_what_each_label_alone_would(architecture, tokenizer):
    model = tiny_model(architecture, initializer_range=0.5)
    llm, prompt = LLM(model, tokenizer=tokenizer), tokenizer.encode("It is about")
    marks = torch.from_numpy(llm._model.requests._label_ends)[:, None] >> torch.arange(32) & 1

    def logs(text):
        own = tokenizer.encode(text)
        with torch.no_grad():
            rows = model(torch.tensor([prompt + own])).logits[0, len(prompt) - 1 :].double()
        rows = rows.log_softmax(-1)
        return rows[range(len(own)), own].sum(), rows[-1, marks.flatten().bool()].logsumexp(0)

    def shares(scores):
        expected = dict(zip(MANY, torch.stack(scores).softmax(0).tolist(), strict=True))
        return pytest.approx(expected, rel=2e-3, abs=2e-5)

    assert llm.score(prompt, MANY) == shares([logs(label)[0] for label in MANY])
    whole = [
        torch.logaddexp(*(sum(logs(f" {text}")) for text in (label, label.capitalize())))
        for label in MANY
    ]
    assert llm.classify("It is about ", MANY) == [shares(whole)]


def test_unlikely_branches_are_not_read(tokenizer, monkeypatch):
    answers = {"card fee": 0.6, "Card fee": 0.1, "top up card fee": 0.2, "card": 0.1}
    llm = LLM(model_that_answers(lambda _: answers, tokenizer), tokenizer=tokenizer)
    requests, submit = [], llm._engine.submit
    monkeypatch.setattr(llm._engine, "submit", lambda *a: requests.extend(a[0]) or submit(*a))
    (shares,) = llm.classify(asked("x"), MANY)
    expected = {"card fee": 0.7, "top up card fee": 0.2, "card": 0.1}
    assert shares == pytest.approx(dict.fromkeys(MANY, 0) | expected, abs=1e-4)
    assert len(requests) < 10 and min(shares.values()) > 0


def test_a_prior_keeps_a_branch_that_it_makes_likely(tokenizer):
    def answers(prompt):
        return {"card": 1, "fee transfer card": 1e-9 if "N/A" in prompt else 1e-7}

    llm = LLM(model_that_answers(answers, tokenizer), tokenizer=tokenizer)
    (shares,) = llm.classify(asked("x"), MANY, calibrate=asked("N/A"))
    assert shares["fee transfer card"] / shares["card"] == pytest.approx(100, rel=0.01)


def test_punctuation_within_a_label_does_not_end_a_shorter_one(tokenizer):
    model = model_that_answers(lambda _: {"1.5": 0.8, "1": 0.2}, tokenizer)
    shares = LLM(model, tokenizer=tokenizer).classify(asked("x"), ["1", "1.5"])
    assert shares == [pytest.approx({"1": 0.2, "1.5": 0.8}, abs=1e-4)]


def test_what_labels_begin_with_is_read_once(tiny_folder, monkeypatch):
    llm = LLM(tiny_folder)
    read = tokens_read(llm, monkeypatch)
    llm.score("It is", [f"{' very' * 20} {word}" for word in WORDS])
    assert sum(read) < 70


def test_the_labels_may_be_a_literal(tiny):
    assert list(tiny.classify("It was", Literal["hot", "cold"])[0]) == ["hot", "cold"]
    assert list(tiny.score("It was", Literal[1, 2] | Literal["many"])) == [1, 2, "many"]


@pytest.mark.parametrize("calibrate", [False, True, "N/A"])
def test_a_prompt_that_cannot_be_scored_fails_alone(tiny_folder, calibrate, caplog):
    llm, labels = LLM(tiny_folder, max_seq_len=64), ["good", "bad"]
    bad = {"": "empty", "word " * 90: "Shorten", "\ud800": "surrogate"}
    first, *failed, last = llm.classify(["Fine.", *bad, "No."], labels, calibrate=calibrate)
    alone = llm.classify(["Fine.", "No."], labels, calibrate=calibrate)
    assert [first, last] == list(map(pytest.approx, alone)) and first.error is None
    for number, (shares, reason) in enumerate(zip(failed, bad.values(), strict=True), 2):
        assert shares == {} and reason in shares.error and reason in repr(shares)
        assert f"prompt {number}. {shares.error}" in caplog.text
    with pytest.raises(RequestError, match="empty"):
        llm.classify(list(bad), labels, calibrate=calibrate)
    with pytest.raises(RequestError, match="prompt of calibrate.*empty"):
        llm.classify("Fine.", labels, calibrate="")


def test_nan_is_never_an_answer(tmp_path, cli):
    model = tiny_model()
    model.model.layers[0].mlp.up_proj.weight.data[0, 0] = torch.nan
    llm, labels = LLM(folder := save_checkpoint(model, tmp_path / "model")), ["good", "bad"]
    for method in (llm.classify, llm.score):
        with pytest.raises(RequestError, match="NaN"):
            method("It broke.", labels)
    for record in (Literal["good", "bad"], set[Literal["good", "bad"]]):
        for output in llm.extract(["It broke.", "It works."], record):
            assert (output.valid, output.value) == (False, None) and "NaN" in output.error
    source, target = tmp_path / "in.csv", tmp_path / "out.jsonl"
    source.write_text("review\nIt broke.\n")
    flags = ["--classify", "review", "--choice", "good", "--choice", "bad"]
    cli("batch", source, target, "--model", folder, *flags)
    assert '"valid": false' in target.read_text() and '"label": null' in target.read_text()
