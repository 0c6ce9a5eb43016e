"""Every kind of model batches, and gives what transformers gives."""

import logging

import pytest
import torch
import transformers

from tests.runner.oracle import (
    JUMPY,
    assert_logprobs_agree,
    assert_ragged_passes_agree,
    ragged_prompts,
    runner_of,
    stock_logits,
)
from tests.support import ARCHITECTURES, PADDED, RECURRENT, save_checkpoint, tiny_model
from tokenrail import LLM
from tokenrail.runner.padded.runner import Caching

LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 10000.0,
    "short_factor": [1.0] * 4,
    "long_factor": [9.0] * 4,
}


@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_a_ragged_batch_with_jumps_and_rollbacks(model_type):
    model = tiny_model(model_type, vocab_size=256)
    runner = runner_of(model)
    kind = "Hybrid" if model_type in RECURRENT else "Padded" if model_type in PADDED else "Packed"
    assert type(runner).__name__ == f"{kind}Runner"
    assert getattr(runner, "caching", Caching.JOINED) is Caching.JOINED
    assert_ragged_passes_agree(runner, model)


@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_sixteen_requests_share_their_passes(model_type, tokenizer):
    model, calls = tiny_model(model_type), []
    llm = LLM(model, tokenizer=tokenizer)
    model.get_input_embeddings().register_forward_hook(lambda *_: calls.append(1))
    results = llm.generate(ragged_prompts(16), constraint=JUMPY, seed=0, logprobs=0)
    # Nothing may be padded behind these two's tokens, so each prompt has a pass of its own.
    passes = len(calls) - 15 * (model_type in ("deepseek_v4", "qwen4_text"))
    assert passes <= 20 < sum(len(result.outputs[0].token_ids) for result in results) / 10
    assert_logprobs_agree(results[::5], model)


@pytest.mark.parametrize("model_type", ["qwen3_5_text", "mamba", "glm_moe_dsa", "bloom"])
def test_speculation_and_chunks_change_no_token(model_type, tokenizer):
    model, prompts = tiny_model(model_type), [[7, 8, 9] * 9, [7, 8, 9] * 7 + [5]]
    options = {"temperature": 0, "max_tokens": 12, "logit_bias": {7: 3, 8: 3, 9: 3}, "logprobs": 0}
    guessing = {"method": "draft_model", "model": tiny_model(), "num_speculative_tokens": 3}
    llm = LLM(model, tokenizer=tokenizer, speculative=guessing)
    llm._engine.runner.step_tokens = 8
    results = llm.generate(prompts, n=2, **options)
    assert_logprobs_agree(results, model)
    plain = LLM(model, tokenizer=tokenizer).generate(prompts, **options)
    for result, other in zip(results, plain, strict=True):
        assert [each.token_ids for each in result.outputs] == [other.outputs[0].token_ids] * 2


def test_a_layer_without_an_indexer_takes_the_last_selection():
    model = tiny_model("glm_moe_dsa", vocab_size=256, indexer_types=["full", "shared"])
    assert_ragged_passes_agree(runner_of(model), model)


def test_the_cache_of_latent_attention_holds_only_the_latents():
    runner = runner_of(tiny_model("glm_moe_dsa", vocab_size=256))
    latent, turned, index = 16, 8, 16
    assert runner._cache.cell_bytes == 2 * 4 * (latent + turned + index)


def test_a_recurrent_model_reads_a_shared_prefix_once(tokenizer):
    model, read = tiny_model("qwen3_5_text"), []
    llm = LLM(model, tokenizer=tokenizer)
    model.get_input_embeddings().register_forward_hook(
        lambda _, ids, __: read.append(ids[0].numel())
    )
    prompts = [[*range(100, 200), last, 9] for last in range(10, 20)]
    results = llm.generate(prompts, max_tokens=2, logprobs=0)
    # The second prompt shows what is shared.
    assert sum(read) < 250
    assert_logprobs_agree(results[-2:], model)


@pytest.mark.parametrize(("longest", "kind"), [(2048, "PaddedRunner"), (64, "PackedRunner")])
def test_longrope_gives_each_sequence_its_own_rotations(longest, kind):
    limit = 16 if longest > 64 else 64
    model = tiny_model(
        "phi3",
        vocab_size=256,
        rope_parameters=dict(LONGROPE),
        original_max_position_embeddings=limit,
    )
    runner = runner_of(model, longest=longest)
    assert type(runner).__name__ == kind
    assert_ragged_passes_agree(runner, model)


def test_a_model_that_is_not_causal_is_run_as_generate_runs_it(tokenizer, caplog):
    model = tiny_model(is_causal=False)
    with caplog.at_level(logging.WARNING, "tokenrail"):
        llm = LLM(model, tokenizer=tokenizer)
    assert "one sequence at a time, because its attention is not causal" in caplog.text
    prompts = ragged_prompts(4)[2:]
    for prompt, result in zip(
        prompts, llm.generate(prompts, temperature=0, max_tokens=6), strict=True
    ):
        ids = torch.tensor([prompt])
        expected = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=6)
        assert result.outputs[0].token_ids == expected[0, len(prompt) :].tolist()


@pytest.mark.parametrize("model_type", ["gemma3", "llava"])
def test_the_text_side_of_a_multimodal_checkpoint(model_type, tmp_path):
    text = tiny_model("gemma3_text" if model_type == "gemma3" else "llama").config
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    vision = sizes | {"num_attention_heads": 1, "image_size": 32, "patch_size": 2}
    config = transformers.AutoConfig.for_model(model_type, text_config=text, vision_config=vision)
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    llm = LLM(save_checkpoint(model, tmp_path), backend="pytorch")
    assert type(llm._engine.runner).__name__ == "PackedRunner"
    results = llm.generate(ragged_prompts(5), temperature=0, max_tokens=4, logprobs=0)
    assert_logprobs_agree(results, model)
    assert results[0].outputs[0].token_ids[0] == stock_logits(model, [50, 51, 52])[-1].argmax()


def test_a_mask_that_looks_for_images_leaves_a_model_packed():
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "head_dim": 32}
    text = sizes | {"vocab_size": 256, "sliding_window": 20, "global_head_dim": 32}
    text |= {"use_bidirectional_attention": "vision", "initializer_range": 0.1}
    text |= {"layer_types": ["sliding_attention", "full_attention"]}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model("gemma4_unified", text_config=text)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    runner = runner_of(model)
    assert type(runner).__name__ == "PackedRunner"
    assert_ragged_passes_agree(runner, model)
