import math

import numpy as np
import pytest
import torch

from tests.support import EXTRACTION, tiny_model
from tokenrail import (
    LLM,
    Regex,
)
from tokenrail.sampling.draws import DrawRow, Draws
from tokenrail.sampling.masks import MaskTable
from tokenrail.types.backend import BackendType
from tokenrail.types.sampling import SamplingParams


def first(results):
    return results[0].outputs[0]


@pytest.mark.parametrize("jump_forward", [True, False])
def test_logprobs_equal_a_recomputation(jump_forward, tokenizer):
    from tokenrail.integrations.trl import constrained_logprobs, sequence_bitmask

    model, schema = tiny_model(), EXTRACTION[2]["schema"]
    options = {
        "constraint": schema,
        "seed": 1,
        "temperature": 0.7,
        "presence_penalty": 1,
        "jump_forward": jump_forward,
    }
    llm = LLM(model, tokenizer=tokenizer)
    result = llm.generate("Review\n", logprobs=3, **options)[0]
    output, ids = result.outputs[0], result.outputs[0].token_ids
    logits = (
        model(torch.tensor([result.prompt_token_ids + ids])).logits[0, -len(ids) - 1 : -1].detach()
    )
    raw = logits.log_softmax(1)
    masked = constrained_logprobs(logits, sequence_bitmask(schema, tokenizer, ids), ids)
    assert [entry.logprob for entry in output.logprobs] == pytest.approx(
        raw[range(len(ids)), ids].tolist(), abs=1e-3
    )
    assert [entry.constrained_logprob for entry in output.logprobs] == pytest.approx(
        masked.tolist(), abs=1e-3
    )
    assert [[other.token_id for other in entry.top] for entry in output.logprobs] == raw.topk(
        3
    ).indices.tolist()
    assert any(entry.forced for entry in output.logprobs) == jump_forward
    assert first(llm.generate("Review\n", **options)).token_ids == ids


def test_the_removed_probability_shows_where_the_model_was_pushed(smol):
    schema = {
        "properties": {
            "full_name": {"type": "string"},
            "age_in_years": {"enum": ["kumquat", "zebra"]},
        },
        "type": "object",
    }
    schema |= {"required": list(schema["properties"]), "additionalProperties": False}
    output = first(
        smol.chat(EXTRACTION[0]["messages"], constraint=schema, temperature=0, logprobs=0)
    )
    assert (
        output.removed_by_field["/full_name"]
        < 0.9
        < 0.99
        < output.removed_by_field["/age_in_years"]
    )
    kept = sum(entry.logprob - entry.constrained_logprob for entry in output.logprobs)
    assert output.removed_probability == pytest.approx(1 - math.exp(kept))


def test_frequency_and_presence_penalties(tiny):
    def text(**options):
        return first(
            tiny.generate(
                "x", constraint=Regex("[01]{30}"), temperature=0, logit_bias={32: 20}, **options
            )
        ).text

    assert text() == text(presence_penalty=2) == "0" * 30
    assert 5 < text(frequency_penalty=2).count("1") < 15


def test_watched_tokens_are_reported_for_each_row_alone():
    logits, mask = torch.randn(2, 64), np.full(2, -1, np.int32)
    params = SamplingParams(logprobs=0, temperature=0)
    rows = [DrawRow(params, 0, [1], 1, 1, mask, watched=each) for each in [(7, 3, 60), ()]]
    draws = Draws(logits, rows, MaskTable(logits.device), BackendType.CPU).fetch()
    found = {entry.token_id: entry.logprob for entry in draws.logprob(0, 0).top}
    expected = {token: logits[0].log_softmax(0)[token].item() for token in (7, 3, 60)}
    assert found == pytest.approx(expected, abs=1e-4)
    assert draws.logprob(1, 0).top == ()


@pytest.mark.parametrize(
    "options",
    [{"temperature": 1e6}, {"temperature": 1e-300}, {"top_p": 1e-300}, {"top_k": 2**62}],
)
def test_options_past_the_kernels_types_still_draw(tiny, options):
    (result,) = tiny.generate("a", constraint=Regex("[01]{3}"), seed=2**70, **options)
    assert result.outputs[0].valid
