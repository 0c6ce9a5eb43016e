import json
import re

import jsonschema
import pytest
import torch
import transformers

from tests.support import EXTRACTION, ROOT, SMOL, run_python, tiny_model
from tokenrail import Choice, Regex, RequestError
from tokenrail.integrations.transformers import LogitsProcessor

PATTERN = r" [a-c]{2}-\d{2}"


@pytest.fixture(scope="module")
def parts():
    return tiny_model(), transformers.AutoTokenizer.from_pretrained(SMOL, padding_side="left")


def generate(parts, processor, prompts, **options):
    model, tokenizer = parts
    inputs = tokenizer(prompts, return_tensors="pt", padding=True)
    ids = model.generate(**inputs, logits_processor=[processor], max_new_tokens=12, **options)
    return tokenizer.batch_decode(ids[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"do_sample": True, "num_return_sequences": 3},
        {"num_beams": 3, "num_return_sequences": 2},
        {"prompt_lookup_num_tokens": 4},
    ],
    ids=str,
)
def test_each_mode_and_each_call_is_valid(options, parts):
    processor = LogitsProcessor(Regex(PATTERN), parts[1])
    for prompts in (
        ["Say ab-12 or ca-34, or ab-x", "Hi"],
        ["Say ab-12 or ca-34, or ab-x", "Hi"],
        ["Say", "it again"],
    ):
        texts = generate(
            parts,
            processor,
            prompts[: 1 if "prompt_lookup_num_tokens" in options else 2],
            **options,
        )
        assert texts and all(re.fullmatch(PATTERN, text) for text in texts)


@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True, "num_return_sequences": 3},
        {"num_beams": 3},
        {"prompt_lookup_num_tokens": 4},
    ],
    ids=str,
)
def test_each_mode_closes_within_the_budget(options, parts):
    processor = LogitsProcessor(Regex(r"<[a-z ]+>\d\d"), parts[1], max_new_tokens=12)
    for _ in range(2):
        texts = generate(parts, processor, ["Say <ab ab ab ab"], **options)
        assert texts and all(re.fullmatch(r"<[a-z ]+>\d\d", text) for text in texts)
    with pytest.raises(RequestError, match="needs 13 tokens"):
        LogitsProcessor(Regex(r"\d{13}"), parts[1], max_new_tokens=12)


def test_the_extraction_workload_closes_at_48_tokens(parts):
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype="float32")
    # Four requests for each of its schemas.
    cases = EXTRACTION[:16]
    tokenizer, schemas = parts[1], [case["schema"] for case in cases]
    inputs = tokenizer.apply_chat_template(
        [case["messages"] for case in cases],
        add_generation_prompt=True,
        padding=True,
        return_tensors="pt",
    )
    processor = LogitsProcessor(schemas, tokenizer, max_new_tokens=48)
    ids = model.generate(**inputs, logits_processor=[processor], max_new_tokens=48, do_sample=False)
    texts = tokenizer.batch_decode(ids[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    for text, schema in zip(texts, schemas, strict=True):
        jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.FormatChecker())


def test_an_unconstrained_row_is_untouched(parts):
    texts = generate(parts, LogitsProcessor([Choice(["a"]), None], parts[1]), ["One", "Two"])
    assert texts == ["a", generate(parts, lambda ids, scores: scores, ["Two"])[0]]


def test_the_raw_logits_stay(parts):
    scores = torch.zeros(1, 49152)
    assert LogitsProcessor(Choice(["a"]), parts[1])(torch.tensor([[50]]), scores).isinf().any()
    assert not scores.any()


def test_in_a_pipeline(parts):
    pipeline = transformers.pipeline("text-generation", model=parts[0], tokenizer=parts[1])
    processor = LogitsProcessor(Regex(PATTERN), parts[1])
    for (answer,) in pipeline(["One", "Two"], logits_processor=[processor], return_full_text=False):
        assert re.fullmatch(PATTERN, answer["generated_text"])


def test_an_encoder_decoder():
    tokenizer = transformers.AutoTokenizer.from_pretrained("google/flan-t5-small")
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained("google/flan-t5-small")
    processor = LogitsProcessor(Choice(["negative", "positive"]), tokenizer)
    for review, label in (("I love it", "positive"), ("I hate it", "negative")):
        inputs = tokenizer(f"Is this review positive or negative? {review}", return_tensors="pt")
        ids = model.generate(**inputs, logits_processor=[processor], num_beams=2)
        assert tokenizer.decode(ids[0], skip_special_tokens=True) == label


@pytest.mark.parametrize("flags", [[], ["--lora"]], ids=["full", "lora"])
def test_the_grpo_example(flags):
    report = run_python(ROOT / "examples" / "grpo.py", *flags)
    steps = re.findall(r"step (\d): all valid True, logprob gap (\S+)", report)
    # TRL computes in bfloat16 by default.
    assert [step for step, _ in steps] == ["0", "1"] and all(float(gap) < 5e-3 for _, gap in steps)
    assert re.findall(r"CausalLM runs (.*packed|.*)", report) == ["on its stock layers, packed"]
