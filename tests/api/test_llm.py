import concurrent.futures
import enum
import json
import logging
import re

import jsonschema
import pydantic
import pytest
import torch

import tokenrail
from tests.support import EXTRACTION, GRAMMAR_BACKENDS, SMOL, tiny_model
from tokenrail import (
    LLM,
    Choice,
    ConfigError,
    ConstraintError,
    Grammar,
    JsonSchema,
    Regex,
    RequestError,
)

YEAR = Regex(r" \d{4}")


def first(results):
    return results[0].outputs[0]


@pytest.mark.parametrize("max_tokens", [160, 48])
def test_the_extraction_workload_is_all_valid(smol, max_tokens):
    # Each budget gets half of the requests, with all the schemas.
    half = EXTRACTION[:32] if max_tokens == 160 else EXTRACTION[32:]
    conversations, schemas = ([request[key] for request in half] for key in ("messages", "schema"))
    results = smol.chat(conversations, constraint=schemas, temperature=0, max_tokens=max_tokens)
    for result, schema in zip(results, schemas, strict=True):
        output = result.outputs[0]
        jsonschema.validate(
            json.loads(output.text), schema, format_checker=jsonschema.FormatChecker()
        )
        assert (
            output.valid
            and output.value == json.loads(output.text)
            and len(output.token_ids) <= max_tokens
        )
    assert max_tokens == 48 or first(results).value == EXTRACTION[0]["expected"]


@pytest.mark.parametrize("backend", GRAMMAR_BACKENDS)
def test_constrained_and_free_rows_mix(backend, tiny_folder):
    llm = LLM(tiny_folder, grammar_backend=backend, max_batch_size=3)
    constraints = [
        YEAR,
        None,
        Choice(["a", "ab"]),
        Grammar('root ::= "<" [x-z]{2} ">"'),
        JsonSchema(list[bool]),
    ]
    outputs = [
        r.outputs[0] for r in llm.generate(["x"] * 5, constraint=constraints, max_tokens=9, seed=0)
    ]
    assert [output.valid for output in outputs] == [True, None, True, True, True]
    assert re.fullmatch(YEAR.pattern, outputs[0].text) and len(outputs[1].token_ids) == 9


def test_a_seeded_sample_is_the_same_alone_in_a_batch_and_in_threads(tiny):
    def run(prompts, n=3):
        results = tiny.generate(prompts, constraint=Regex("[a-z ]{30}"), n=n, seed=7, top_p=0.9)
        return [output.token_ids for output in results[-1].outputs]

    alone = run("Hello there")
    assert len(set(map(tuple, alone))) == 3
    assert run(["other", "a longer one " * 9, "Hello there"]) == alone
    assert run("Hello there", n=1) == alone[:1]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert list(pool.map(run, ["Hello there"] * 8)) == [alone] * 8


@pytest.mark.parametrize("model_type", ["llama", "glm_moe_dsa"])
def test_samples_share_their_prompts_prefill(model_type, tokenizer):
    model, counts = tiny_model(model_type), []
    model.get_input_embeddings().register_forward_hook(
        lambda _, inputs, __: counts.append(inputs[0].numel())
    )
    llm = LLM(model, tokenizer=tokenizer)
    # The hook has seen the trial that chose the runner.
    counts.clear()
    llm.generate([list(range(10, 110))], n=6, max_tokens=1)
    assert sum(counts) == 100 + 5


def test_the_prefix_cache_is_used_and_nothing_leaks(tiny_folder):
    llm = LLM(tiny_folder)
    runner, system = llm._engine.runner, list(range(10, 510))
    llm.generate([[*system, token] for token in range(600, 664)], max_tokens=4)
    assert runner.cells < 2 * len(system) + 64 * 5
    stream = llm.stream(system, max_tokens=500)
    next(stream)
    stream.close()
    llm.reset_prefix_cache()
    assert (runner.cells_in_use, llm._engine.running) == (0, [])


def test_score_uses_each_labels_whole_sequence(tokenizer):
    model, labels = tiny_model(), [" yes", " yes indeed", " unquestionably not"]
    prompt, totals = tokenizer.encode("Is it?"), []
    for ids in map(tokenizer.encode, labels):
        logits = model(torch.tensor([prompt + ids])).logits[0, len(prompt) - 1 : -1]
        totals.append(logits.log_softmax(1)[range(len(ids)), ids].sum())
    scores = LLM(model, tokenizer=tokenizer).score("Is it?", labels)
    assert list(scores) == labels
    assert list(scores.values()) == pytest.approx(torch.stack(totals).softmax(0).tolist(), rel=1e-3)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"constraint": Regex("[🙂-🙏好]{9}")},
        {"stop": ["e ", "ing"]},
        {"constraint": EXTRACTION[0]["schema"]},
    ],
    ids=["free", "split characters", "stop strings", "shortened"],
)
@pytest.mark.parametrize("seed", range(3))
def test_streamed_pieces_join_to_the_text(options, seed, tiny):
    output = first(tiny.generate("Hello", max_tokens=48, seed=seed, **options))
    pieces = list(tiny.stream("Hello", max_tokens=48, seed=seed, **options))
    assert "".join(piece.text for piece in pieces) == output.text
    assert [token for piece in pieces for token in piece.token_ids] == output.token_ids
    assert pieces[-1].output == output
    assert not any(stop in output.text for stop in options.get("stop", ()))


class Colour(enum.Enum):
    RED = "red"


class Even(pydantic.BaseModel):
    number: int = pydantic.Field(ge=1, le=1)

    @pydantic.field_validator("number")
    @classmethod
    def _is_even(cls, number):
        raise ValueError("it is odd")


def test_one_call_gives_the_value(tiny_folder):
    assert tokenrail.generate(tiny_folder, "x", Choice(Colour)) is Colour.RED
    assert (
        len(tokenrail.generate(tiny_folder, "x", JsonSchema(tuple[bool, bool]), raw=True, n=3)) == 3
    )
    with pytest.raises(RequestError, match="it is odd"):
        tokenrail.generate(tiny_folder, "x", Even, max_tokens=20)


def test_a_row_of_nan_fails_alone(tiny_folder, tmp_path):
    from tests.support import save_checkpoint

    model = tiny_model()
    model.get_input_embeddings().weight.data[77] = torch.nan
    for llm in (LLM(save_checkpoint(model, tmp_path)), LLM(model, tokenizer=tiny_folder)):
        bad, good = (
            r.outputs[0]
            for r in llm.generate([[77], [78]], constraint=Regex("[a-z]{9}"), logprobs=1)
        )
        assert (bad.valid, bad.token_ids, bad.finish_reason, good.valid) == (
            False,
            [],
            "error",
            True,
        )
        assert "NaN" in bad.error


@pytest.mark.parametrize(
    ("prompt", "options", "error", "message"),
    [
        ("", {}, RequestError, "prompt is empty"),
        ("word " * 3000, {}, RequestError, "max_seq_len"),
        ([[10**6]], {}, RequestError, "token id"),
        ("\ud800", {}, RequestError, "surrogate"),
        ([{"role": "user"}], {}, RequestError, "use chat"),
        ("x", {"temperature": -1}, RequestError, "temperature=-1"),
        ("x", {"top_p": float("nan")}, RequestError, "top_p"),
        ("x", {"max_token": 5}, RequestError, "Did you mean 'max_tokens'"),
        ("x", {"logit_bias": {10**6: 1}}, RequestError, "logit_bias"),
        ("x", {"stop": ""}, RequestError, "stop"),
        ("x", {"constraint": [YEAR, YEAR]}, RequestError, "2 for 1 prompts"),
        ("x", {"constraint": r"\d"}, ConstraintError, "Wrap it in Regex"),
        (["x", "y"], {"constraint": [YEAR, Regex("(")]}, ConstraintError, "position 0"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_requests_fail_before_any_work(prompt, options, error, message, tiny):
    passes = tiny._engine.passes
    with pytest.raises(error, match=message):
        tiny.generate(prompt, **options)
    assert tiny._engine.passes == passes


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model": "/no/such/model"}, "Cannot load model '/no/such/model'"),
        ({}, "model"),
        ({"model": SMOL, "max_batch_size": 0}, "max_batch_size=0"),
        ({"model": SMOL, "dtype": "int3"}, "dtype"),
        ({"model": SMOL, "custom_tokeniser": "x"}, "Did you mean 'custom_tokenizer'"),
        pytest.param(
            {"model": SMOL, "backend": "cuda"},
            "needs a CUDA GPU",
            marks=pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU"),
        ),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(ConfigError, match=message):
        LLM.from_config(settings)


def test_the_default_backend_is_logged_once(tiny_folder, caplog):
    from tokenrail.kernels.backends import _announce_default

    _announce_default.cache_clear()
    with caplog.at_level(logging.INFO, "tokenrail"):
        backends = [LLM(tiny_folder).backend for _ in range(2)]
    assert caplog.text.count(f"using {backends[0].display_name}") == 1
