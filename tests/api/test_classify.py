import enum

import pytest
import torch
import transformers

from tests.support import SMOL
from tokenrail import RequestError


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
    assert tiny._engine.passes - passes <= 3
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
