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
    defaults = {"logits_processor": [processor], "max_new_tokens": 12}
    ids = model.generate(**inputs, **defaults | options)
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


TAGGED = r"<[a-z ]+>\d\d"
# SmolLM2's tokenizer stops at 2. 0 is another control token.
CLOSER, SEVEN = 46, 39
MODES = {
    "greedy": {},
    "sampled": {"do_sample": True},
    "beams": {"num_beams": 3, "num_return_sequences": 2},
    "sampled beams": {"num_beams": 2, "do_sample": True},
    "lookup": {"prompt_lookup_num_tokens": 3},
}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "options",
    [
        {"eos_token_id": 0},
        {"eos_token_id": [0, SEVEN, 2]},
        {"eos_token_id": SEVEN},
        {"eos_token_id": None},
        {"eos_token_id": -1},
        {"max_new_tokens": 6},
        {"max_new_tokens": None, "max_length": 13},
        {"forced_eos_token_id": 2},
        {"suppress_tokens": [SEVEN], "repetition_penalty": 1.5, "remove_invalid_values": True},
    ],
    ids=str,
)
def test_generates_own_options_leave_it_valid(options, mode, parts):
    processor = LogitsProcessor(Regex(TAGGED), parts[1], max_new_tokens=9)
    prompts = ["Say <ab ab ab ab", "Hi"][: 1 if mode == "lookup" else 2]
    torch.manual_seed(0)
    texts = generate(parts, processor, prompts, **MODES[mode] | options)
    assert texts and all(re.fullmatch(TAGGED, text) for text in texts)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"min_new_tokens": 8}, "min_new_tokens"),
        ({"no_repeat_ngram_size": 2}, "no_repeat_ngram_size"),
        ({"bad_words_ids": [[SEVEN, SEVEN]]}, "bad_words_ids"),
        ({"suppress_tokens": [SEVEN]}, "suppress_tokens"),
        ({"begin_suppress_tokens": [SEVEN], "remove_invalid_values": True}, "suppress_tokens"),
        ({"max_new_tokens": 3}, "needs 4 tokens, and the budget is 3"),
        ({"eos_token_id": SEVEN}, "eos_token_id"),
        ({"max_time": 1e-9}, "before it was whole"),
    ],
    ids=str,
)
def test_an_option_that_leaves_no_valid_output_raises(options, cause, mode, parts):
    with pytest.raises(RequestError, match=cause):
        generate(parts, LogitsProcessor(Regex("7777"), parts[1]), ["Hi"], **MODES[mode] | options)


def test_the_output_ends_with_generates_stop_token(parts):
    model, tokenizer = parts
    processor, prompt = LogitsProcessor(Regex("77>"), tokenizer), torch.tensor([[50]])
    for stop, ending in ((0, [CLOSER, 0]), (CLOSER, [CLOSER]), (None, [CLOSER, 2])):
        ids = model.generate(
            prompt, logits_processor=[processor], max_new_tokens=9, eos_token_id=stop
        )
        assert ids[0, 1:].tolist() == [SEVEN, SEVEN, *ending]


def test_a_stop_string_may_end_only_a_whole_output(parts):
    processor = LogitsProcessor([Regex("7>7?"), Regex("1234")], parts[1])
    options = {"tokenizer": parts[1], "pad_token_id": 0}
    assert generate(parts, processor, ["a", "b"], stop_strings=">", **options) == ["7>", "1234"]
    with pytest.raises(RequestError, match="constraint 1 after 2 tokens.*stop_strings"):
        generate(parts, processor, ["a", "b"], stop_strings="2", **options)


def test_a_later_processor_cannot_break_it_in_silence(parts):
    processors = [LogitsProcessor(Regex("7777"), parts[1]), lambda ids, scores: -scores.sigmoid()]
    with pytest.raises(RequestError, match="processor last"):
        generate(parts, None, ["Hi"], logits_processor=processors)


@pytest.mark.parametrize("options", [{"do_sample": True}, {"length_penalty": 0.0}], ids=str)
def test_beams_return_no_more_outputs_than_there_are(options, parts):
    beams = {"num_beams": 3, "num_return_sequences": 3}
    two, three = (LogitsProcessor(Regex(each), parts[1]) for each in ("[12]7", "[123]7"))
    assert set(generate(parts, two, ["Hi"], **beams)) == {"17", "27"}
    assert sorted(generate(parts, three, ["Hi"], **beams | options)) == ["17", "27", "37"]
    with pytest.raises(RequestError, match="found 2. Lower num_return_sequences"):
        generate(parts, two, ["Hi"], **beams | options)


def test_cold_beams_return_no_empty_output(parts):
    # At this temperature the chance of every beam but the best rounds to 0.
    options = {"num_beams": 3, "num_return_sequences": 3, "do_sample": True, "temperature": 1e-4}
    with pytest.raises(RequestError, match="Lower num_return_sequences"):
        generate(parts, LogitsProcessor(Regex("[1-9]7"), parts[1]), ["Hi"], **options)


@pytest.mark.parametrize("do_sample", [False, True])
def test_with_an_assistant(do_sample, parts):
    processor, options = LogitsProcessor(Regex(TAGGED), parts[1]), {"do_sample": do_sample}
    (text,) = generate(parts, processor, ["Hi"], assistant_model=tiny_model(seed=1), **options)
    assert re.fullmatch(TAGGED, text)
    assert do_sample or [text] == generate(parts, processor, ["Hi"])


def test_with_an_assistant_of_another_vocabulary(parts):
    other = transformers.AutoTokenizer.from_pretrained("openai-community/gpt2")
    options = {"tokenizer": parts[1], "assistant_tokenizer": other}
    options["assistant_model"] = tiny_model(vocab_size=len(other))
    processor = LogitsProcessor(Regex(TAGGED), parts[1])
    assert generate(parts, processor, ["Hi"], **options) == generate(parts, processor, ["Hi"])


def test_a_prompt_may_go_on_from_an_earlier_call(parts):
    processor = LogitsProcessor(Regex("1234"), parts[1])
    for prompt in ("Say", "Say12", "Say1234<|im_end|>"):
        assert generate(parts, processor, [prompt]) == ["1234"]


def test_in_a_loop_of_ones_own(parts):
    processor = LogitsProcessor(Regex("7+>"), parts[1], max_new_tokens=4)
    scores = torch.zeros(1, 49152).index_fill(1, torch.tensor(SEVEN), 1)
    ids = [50]
    for _ in range(8):
        ids.append(int(processor(torch.tensor([ids]), scores).argmax()))
    assert ids[1:] == [SEVEN, SEVEN, CLOSER, 2] * 2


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
