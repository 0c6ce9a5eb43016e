"""NaN never becomes an answer, and never spreads from one request to another."""

import math

import numpy as np
import pytest
import torch

from tests.engine.driving import outputs_of, random_tokens, request_for
from tests.support import BYTES, tiny_model
from tokenrail import LLM, JsonSchema, Regex

BAD, PREFIX = 300, random_tokens(41, 0)


def spoilt(model_type="llama"):
    model = tiny_model(model_type, vocab_size=512)
    model.get_input_embeddings().weight.data[BAD] = torch.nan
    return model


@pytest.fixture(scope="module", params=["fused", "llama", "lfm2", "bloom"])
def llm(request, tmp_path_factory):
    if request.param == "fused":
        spoilt().save_pretrained(folder := tmp_path_factory.mktemp("spoilt"))
        return LLM(folder, tokenizer=BYTES, backend="cpu")
    # The trial that chooses the runner must not meet the bad token.
    model = tiny_model(request.param, vocab_size=512)
    llm = LLM(model, tokenizer=BYTES)
    model.get_input_embeddings().weight.data[BAD] = torch.nan
    return llm


def scoring(prompt, tokens, **fields):
    return request_for(prompt, len(tokens), logprobs=1, scored_tokens=tuple(tokens), **fields)


def test_whatever_needs_a_logit_that_is_nan_ends_with_an_error(llm):
    requests = [
        request_for([5, BAD]),
        scoring([5, BAD], [7, 8]),
        scoring([5, BAD], [7], last_mask=np.array([1 << 7], np.int32)),
        # As the logprobs of a prompt are asked for.
        scoring([5], [6, BAD, 7]),
        request_for([5, BAD], 9, Regex("forced"), logprobs=0),
        request_for([5, BAD], 9, JsonSchema({"type": "boolean"})),
    ]
    for output in outputs_of(llm._engine, requests):
        assert output.finish_reason == "error" and "NaN" in output.error
        assert not (output.valid or output.fields or output.logprobs)


@pytest.mark.parametrize("is_in_the_same_pass", [True, False])
def test_a_bad_token_spoils_no_request_that_shares_its_prefix_or_cells(is_in_the_same_pass, llm):
    engine, shared = llm._engine, {"shared_length": len(PREFIX)}
    good = [scoring([*PREFIX, 9], [7, 8], **shared), scoring([4, 5], [7, 8])]
    bad = request_for([*PREFIX, BAD, 9], **shared)
    expected = outputs_of(engine, good)
    llm.reset_prefix_cache()
    caller = engine.open_caller()
    item = caller.open_item()
    if is_in_the_same_pass:
        failed, *found = outputs_of(engine, [bad, *good], item)
    else:
        (failed,), found = outputs_of(engine, [bad], item), outputs_of(engine, good, item)
    assert "NaN" in failed.error
    for output, other in zip(found, expected, strict=True):
        logprobs = [entry.logprob for entry in output.logprobs]
        assert logprobs == pytest.approx([entry.logprob for entry in other.logprobs], abs=1e-3)
    # The cache is clean again, so nobody needs a second try.
    passes = engine.passes
    outputs_of(engine, good, item)
    assert engine.passes == passes + 1
    caller.close()


@pytest.mark.parametrize(("logit", "is_error"), [(math.nan, 1), (math.inf, 1), (-math.inf, 0)])
def test_one_odd_logit_of_a_scored_token(logit, is_error):
    model = tiny_model(vocab_size=512)
    llm = LLM(model, tokenizer=BYTES)
    model.lm_head.register_forward_hook(
        lambda _, __, logits: logits.index_fill(-1, torch.tensor(7), logit)
    )
    (output,) = outputs_of(llm._engine, [scoring([5], [7], last_mask=np.array([1 << 7], np.int32))])
    assert bool(output.error) == is_error
    if not is_error:
        assert (output.logprobs[0].logprob, output.logprobs[0].constrained_logprob) == (
            logit,
            logit,
        )


def test_an_empty_prompt_or_nothing_to_score_needs_no_pass(llm, caplog):
    passes = llm._engine.passes
    requests = [request_for([]), scoring([], [7]), scoring([5], [])]
    *empty, nothing = outputs_of(llm._engine, requests)
    assert all("the prompt is empty" in output.error for output in empty)
    assert (nothing.error, nothing.token_ids, nothing.logprobs) == (None, [], [])
    assert llm._engine.passes == passes and not caplog.records


def test_a_watched_token_whose_logit_is_nan_is_not_left_out_in_silence():
    model = tiny_model(vocab_size=512)
    llm = LLM(model, tokenizer=BYTES)
    model.lm_head.weight.data[8] = torch.nan
    requests = [scoring([5], [7], watched_tokens=(7, other)) for other in (8, 9)]
    bad, good = outputs_of(llm._engine, requests)
    assert "NaN" in bad.error and good.error is None
