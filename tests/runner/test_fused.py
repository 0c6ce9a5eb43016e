"""The fused CPU kernels, from each kind of file, against the model's own forward pass."""

import json
import logging
from unittest import mock

import numpy as np
import peft
import pytest
import safetensors.torch
import torch
import transformers

from tests.runner.oracle import (
    JUMPY,
    assert_logprobs_agree,
    assert_ragged_passes_agree,
    ragged_prompts,
    stock_logits,
)
from tests.support import BYTES, run_python, tiny_model
from tests.weights.gguf_files import write_gguf
from tokenrail import LLM, ConfigError
from tokenrail.kernels.cpu import processor, threads
from tokenrail.runner.fused import runner as fused_module
from tokenrail.runner.fused.runner import FusedRunner

pytestmark = pytest.mark.usefixtures("two_threads")

STRETCHED = {"max_position_embeddings": 64}
ORIGINAL = {"factor": 4.0, "original_max_position_embeddings": 16, "rope_theta": 500.0}
LLAMA3 = ORIGINAL | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONGROPE = ORIGINAL | {"rope_type": "longrope", "partial_rotary_factor": 0.75}
LONGROPE |= {"short_factor": [1.5] * 6, "long_factor": [1.0, 2, 3, 4, 5, 6]}
GEMMA_ROPES = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
}
MULTIPLIERS = {"embedding_multiplier": 12.0, "attention_multiplier": 0.1}
MULTIPLIERS |= {"residual_multiplier": 0.22, "logits_scaling": 8.0, "rms_norm_eps": 0.1}
EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
DELTA = {"num_hidden_layers": 3, "linear_value_head_dim": 32}
DELTA |= {"layer_types": ["linear_attention", "full_attention", "linear_attention"]}
GEMMA4 = {"final_logit_softcapping": 5.0, "tie_word_embeddings": True}
GEMMA4 |= {"vocab_size_per_layer_input": 300, "hidden_size_per_layer_input": 32}
GEMMA4_EXPERTS = GEMMA4 | {"hidden_size_per_layer_input": 0, "num_kv_shared_layers": 0}
GEMMA4_EXPERTS |= {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
GEMMA4_EXPERTS |= {"enable_moe_block": True, "top_k_experts": 2} | EXPERTS
LFM2 = {"layer_types": ["conv", "full_attention", "conv"], "num_hidden_layers": 3}
LFM2 |= {"tie_word_embeddings": True}
FAMILIES = {
    "mixtral": ("mixtral", {}),
    "qwen3 with experts": ("qwen3_moe", {"norm_topk_prob": True}),
    # Its weights are large enough to meet the clamp.
    "gpt-oss": ("gpt_oss", {"initializer_range": 0.4}),
    "qwen3.5": ("qwen3_5_text", DELTA),
    "qwen3.5 with experts": ("qwen3_5_moe_text", DELTA | EXPERTS),
    "lfm2": ("lfm2", LFM2),
    "lfm2 with experts": ("lfm2_moe", LFM2 | EXPERTS | {"routed_scaling_factor": 1.5}),
    "gemma4": ("gemma4_text", GEMMA4 | {"use_double_wide_mlp": True}),
    "gemma4 with experts": ("gemma4_text", GEMMA4_EXPERTS),
}
# As a GGUF file can describe them.
MODELS = FAMILIES | {
    "llama": ("llama", {}),
    "llama 3": ("llama", STRETCHED | {"rope_parameters": LLAMA3, "tie_word_embeddings": True}),
    "qwen2": ("qwen2", {"num_attention_heads": 14, "head_dim": 48}),
    "qwen3": ("qwen3", STRETCHED | {"rope_parameters": ORIGINAL | {"rope_type": "yarn"}}),
    "gemma3": (
        "gemma3_text",
        {"num_hidden_layers": 6, "layer_types": None, "rope_parameters": GEMMA_ROPES}
        | {"query_pre_attn_scalar": 32, "tie_word_embeddings": True},
    ),
    "phi3": ("phi3", {}),
    "phi3 with LongRoPE": (
        "phi3",
        STRETCHED | {"rope_parameters": LONGROPE, "original_max_position_embeddings": 16},
    ),
    "granite": ("granite", MULTIPLIERS),
    "smollm3": ("smollm3", {"num_hidden_layers": 4, "no_rope_layers": None}),
}
OTHERS = {
    "mistral": ("mistral", {}),
    "qwen3 with a dense layer": ("qwen3_moe", {"mlp_only_layers": [0]}),
    "lfm2 with biases": ("lfm2", {"conv_bias": True, "conv_L_cache": 4}),
    "qwen2 with windows": (
        "qwen2",
        {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1},
    ),
    "gemma3 with a cap": ("gemma3_text", {"final_logit_softcapping": 3.0}),
    "phi3 with a window": ("phi3", {"sliding_window": 5}),
}
WIDE = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64, "initializer_range": 0.05}


def small(model_type="llama", **overrides):
    model = tiny_model(model_type, **{"vocab_size": 300} | overrides)
    for name, tensor in model.state_dict().items():
        # They begin as all zeros or all ones.
        if name.endswith(("_bias", "layer_scalar")):
            tensor += 0.1 * torch.randn_like(tensor)
        # Gemma 4 does not scale its scores, so a trained one has small weights here.
        if model_type == "gemma4_text" and name.endswith("k_norm.weight"):
            tensor *= 0.15
    return model


def fused(name, **settings):
    runner = LLM(name, tokenizer=BYTES, backend="cpu", **settings)._engine.runner
    assert isinstance(runner, FusedRunner)
    return runner


def saved(model, folder, **options):
    model.save_pretrained(folder, **options)
    return folder


def logits_of(runner, *texts):
    runner.reset()
    for text in texts:
        runner.queue(runner.open(text), text, list(range(len(text))))
    return runner.run().clone()


def error_of(runner, model):
    """As a share of the logits' spread."""
    expected = stock_logits(model, text := list(range(5, 45)))
    return float((logits_of(runner, text) - expected).std() / expected.std())


@pytest.mark.parametrize("name", MODELS | OTHERS)
def test_a_checkpoint(name, tmp_path):
    model_type, settings = (MODELS | OTHERS)[name]
    model = small(model_type, **settings)
    assert_ragged_passes_agree(fused(saved(model, tmp_path, max_shard_size="100KB")), model, 10)


@pytest.mark.parametrize("name", MODELS)
def test_a_gguf_file(name, tmp_path):
    model = small(MODELS[name][0], **MODELS[name][1])
    path = write_gguf(model, tmp_path / "model.gguf", lambda name: "F16" if "up" in name else "F32")
    assert_ragged_passes_agree(fused(path), model, 10)


@pytest.mark.parametrize("name", MODELS)
def test_a_gguf_file_on_the_stock_layers(name, tmp_path):
    model = small(MODELS[name][0], **MODELS[name][1])
    llm = LLM(write_gguf(model, tmp_path / "m.gguf", "Q8_0"), tokenizer=BYTES, backend="pytorch")
    results = llm.generate([[5, 6, 7], list(range(5, 45))], max_tokens=3, logprobs=0)
    assert_logprobs_agree(results, model)


def mixed(name):
    """As in a Q4_K_M file, and with one matrix of floats beside integers."""
    return "Q6_K" if "attn_v" in name or "embd" in name else "F16" if "gate" in name else "Q4_K"


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_0", "Q5_1", "Q5_K", "Q3_K", mixed])
def test_a_quantised_file_gives_the_same_bits_alone_and_in_a_batch(kind, tmp_path):
    model = small(**WIDE, tie_word_embeddings=True)
    runner = fused(write_gguf(model, tmp_path / "model.gguf", kind))
    assert error_of(runner, model) < 0.04
    texts = ragged_prompts(12)
    together = logits_of(runner, *texts)
    assert together.equal(torch.cat([logits_of(runner, text) for text in texts]))
    slot = runner.open(texts[-1])
    for position, token in enumerate(texts[-1]):
        runner.queue(slot, [token], [position])
        assert runner.run()[0].equal(together[position - len(texts[-1])])


@pytest.mark.parametrize("name", FAMILIES)
def test_a_quantised_family_gives_the_same_bits_however_its_tokens_come(name, tmp_path):
    model = small(FAMILIES[name][0], **FAMILIES[name][1] | {"initializer_range": 0.05})
    runner = fused(write_gguf(model, tmp_path / "model.gguf", "Q8_0"))
    assert "integer" in runner.arithmetic and error_of(runner, model) < 0.1
    # So many tokens that an expert takes its rows in several bands.
    texts = [list(range(5, 290)), *ragged_prompts(12)]
    together = logits_of(runner, *texts)
    assert together.equal(torch.cat([logits_of(runner, text) for text in texts]))
    text, expected = texts[0], together[: len(texts[0])]
    runner.reset()
    first = runner.open(text, 101)
    runner.queue(first, text[:-3], [])
    runner.share_prefix(first, len(text) - 3)
    # It begins from what the first slot has yet to compute, in the same pass.
    second = runner.open(text[:120], 101)
    assert len(second.tokens) >= 100
    runner.queue(second, text[len(second.tokens) : 120], [119])
    assert runner.run()[0].equal(expected[119])
    for position in range(len(text) - 3, len(text)):
        runner.queue(first, [text[position], 7, 8], [position, position + 2])
        assert runner.run()[0].equal(expected[position])
        runner.rewind(first, position + 1)
        assert len(first.tokens) == position + 1


@pytest.mark.parametrize("name", ["qwen3.5 with experts", "lfm2", "gemma4", "gpt-oss"])
def test_jump_forward_and_guesses_in_the_engine(name, tmp_path):
    model = small(FAMILIES[name][0], **FAMILIES[name][1])
    llm = LLM(saved(model, tmp_path), tokenizer=BYTES, backend="cpu")
    assert isinstance(llm._engine.runner, FusedRunner)
    for prompts in (ragged_prompts(5), [list(b"0123456789 red" * 3)]):
        results = llm.generate(prompts, constraint=JUMPY, max_tokens=60, logprobs=0, seed=0)
        assert_logprobs_agree(results, model)


def test_a_router_whose_logits_are_nan_harms_no_other_sequence(tmp_path):
    model = small("mixtral")
    model.model.embed_tokens.weight.data[9] = torch.nan
    runner = fused(saved(model, tmp_path))
    logits = logits_of(runner, [9, 5], [6, 7])
    assert logits[:2].isnan().all() and logits[2:].equal(logits_of(runner, [6, 7]))


@pytest.mark.parametrize("name", ["gemma4 with experts", "lfm2 with experts", "mixtral"])
def test_a_family_that_only_transformers_can_read(name, tmp_path):
    model = small(FAMILIES[name][0], **FAMILIES[name][1])
    model.config.save_pretrained(tmp_path)
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    assert_ragged_passes_agree(fused(tmp_path), model, 2)


def test_the_text_sides_of_qwen3_5_and_gemma4(tmp_path):
    tower = {"hidden_size": 16, "intermediate_size": 16}
    configs = [
        transformers.Qwen3_5Config(
            text_config=small("qwen3_5_text").config.to_dict(),
            vision_config=tower | {"depth": 1, "num_heads": 2, "out_hidden_size": 64},
        ),
        transformers.Gemma4Config(
            text_config=small("gemma4_text", **GEMMA4).config,
            vision_config=tower | {"num_hidden_layers": 1, "position_embedding_size": 4},
        ),
    ]
    for config in configs:
        model = transformers.AutoModelForImageTextToText.from_config(config).eval()
        folder = saved(model, tmp_path / config.model_type)
        assert_ragged_passes_agree(fused(folder), model, 2, tolerance=1e-4)


def test_gpt_oss_in_mxfp4(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    model = small("gpt_oss", initializer_range=0.05)
    tensors = model.state_dict()
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, inputs, outputs = (weights := tensors.pop(name)).shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(120, 123, blocks.shape[:3], dtype=torch.uint8)
        weights.copy_(convert_moe_packed_tensors(blocks, scales, dtype=torch.float32))
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
    safetensors.torch.save_file(tensors, tmp_path / "model.safetensors")
    settings = model.config.to_dict() | {"quantization_config": {"quant_method": "mxfp4"}}
    (tmp_path / "config.json").write_text(json.dumps(settings))
    assert error_of(fused(tmp_path), model) < 0.1


@pytest.mark.parametrize("name", ["llama", "qwen2", "qwen2 with windows", "long window", "int8"])
def test_shared_prefixes_change_no_bit(name, tmp_path):
    long_window = ("mistral", {"sliding_window": 100, "num_key_value_heads": 4})
    model_type, settings = (MODELS | OTHERS | {"long window": long_window}).get(name, ("llama", {}))
    model = small(model_type, **settings)
    runner = fused(saved(model, tmp_path), quantization="int8" if name == "int8" else None)
    random = np.random.default_rng(0)
    documents = [random.integers(3, 300, length).tolist() for length in (200, 128, 30)]
    # They take turns, so that a group's tokens are not neighbours in the pass.
    texts = [
        document + random.integers(3, 300, length).tolist()
        for length in (2, 70, 5, 3, 21)
        for document in documents
    ]
    alone = [logits_of(runner, text)[-2:] for text in texts]
    if name != "int8":
        expected = torch.cat([stock_logits(model, text)[-2:] for text in texts])
        torch.testing.assert_close(torch.cat(alone), expected, atol=2e-3, rtol=0)
    runner.reset()
    slots = []
    for text in texts:
        slots.append(slot := runner.open(text[:-1]))
        runner.queue(slot, text[len(slot.tokens) : -1], [len(text) - 2])
        runner.share_prefix(slot, len(text) - 1)
    assert runner.run().equal(torch.stack(alone)[:, 0])
    for slot, text in zip(slots, texts, strict=True):
        runner.queue(slot, text[-1:], [len(text) - 1])
    with mock.patch.object(fused_module, "_grouped", wraps=fused_module._grouped) as grouped:
        assert runner.run().equal(torch.stack(alone)[:, 1])
    tokens = grouped.call_args.args[0]
    assert len(set(tokens["group"])) == 2 + 5 and set(tokens["shared"]) == {0, 128, 200}


@pytest.mark.parametrize(("quantization", "error", "bits"), [("int8", 0.04, 9), ("int4", 0.3, 5.6)])
def test_quantization(quantization, error, bits, tmp_path):
    model = small(**WIDE)
    for name in (saved(model, tmp_path), write_gguf(model, tmp_path / "model.gguf", "Q8_0")):
        runner = fused(name, quantization=quantization)
        assert error / 5 < error_of(runner, model) < error
        assert 8 * runner._weights.weight_bytes / model.num_parameters() < bits


def test_quantization_that_cannot_apply_is_refused(tmp_path):
    model = small("gpt2")
    with pytest.raises(ConfigError, match="cannot change a loaded model"):
        LLM(model, tokenizer=BYTES, quantization="int8")
    with pytest.raises(ConfigError, match="because its type is gpt2"):
        fused(saved(model, tmp_path), quantization="int8")
    with pytest.raises(ConfigError, match="is for backend 'cpu'"):
        LLM(tmp_path, backend="pytorch", quantization="int8")
    with pytest.raises(ConfigError, match="'int8' or 'int4'"):
        LLM(tmp_path, quantization="awq")


def test_dtype_rounds_the_weights(tmp_path):
    runner = fused(saved(model := small(), tmp_path), dtype="bfloat16")
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16().float()
    assert_ragged_passes_agree(runner, model)


def test_what_only_transformers_can_read(tmp_path):
    model = small(tie_word_embeddings=True)
    model.config.save_pretrained(tmp_path / "inner")
    torch.save(model.state_dict(), tmp_path / "inner" / "pytorch_model.bin")
    assert_ragged_passes_agree(fused(tmp_path / "inner"), model)
    assert_ragged_passes_agree(fused(tmp_path, model_kwargs={"subfolder": "inner"}), model)


def test_the_text_side_of_gemma3(tmp_path):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    config = transformers.Gemma3Config(
        text_config=small("gemma3_text").config, vision_config=vision | {"num_attention_heads": 2}
    )
    model = transformers.Gemma3ForConditionalGeneration(config).eval()
    assert_ragged_passes_agree(fused(saved(model, tmp_path)), model)


@pytest.mark.parametrize(
    ("settings", "is_merged"),
    [
        ({"target_modules": "all-linear", "rank_pattern": {"q_proj": 2}, "use_rslora": True}, True),
        (
            {"target_modules": ["v_proj", "lm_head"], "alpha_pattern": {"1.self_attn.v_proj": 3}},
            True,
        ),
        ({"use_dora": True}, False),
        ({"modules_to_save": ["lm_head"]}, True),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_lora_adapter(settings, is_merged, tmp_path):
    base = transformers.AutoModelForCausalLM.from_pretrained(saved(small(), tmp_path / "base"))
    model = peft.get_peft_model(base, peft.LoraConfig(init_lora_weights=False, **settings)).eval()
    folder = saved(model, tmp_path / "adapter", save_embedding_layers=False)
    runner = LLM(folder, tokenizer=BYTES, backend="cpu")._engine.runner
    assert isinstance(runner, FusedRunner) == is_merged
    assert_ragged_passes_agree(runner, model)


def test_the_log_says_why_the_kernels_do_not_serve_a_model(tmp_path, caplog):
    folder = saved(small(hidden_act="relu"), tmp_path)
    with caplog.at_level(logging.INFO, "tokenrail"):
        for _ in range(2):
            LLM(folder, tokenizer=BYTES, backend="cpu")
    assert caplog.text.count("without the fused CPU kernels, because its activation is relu") == 1


def test_a_long_prompt_gives_its_room_to_the_next(tmp_path):
    llm = LLM(saved(small(), tmp_path), tokenizer=BYTES, backend="cpu")
    llm._engine.runner.cached_tokens = 100
    for token in range(3, 7):
        llm.generate([[token] * 900], max_tokens=2, n=3)
    assert llm._engine.runner.cells < 1100


def test_a_cache_that_outgrows_its_reserve_keeps_what_it_has(tmp_path):
    runner, text = fused(saved(small(), tmp_path)), list(range(5, 45))
    expected = logits_of(runner, text)[-1]
    slot = runner.open(text)
    runner.queue(slot, text[:-1], [0])
    runner.run()
    places = []
    for _ in range(12):
        runner.queue(runner.open([7]), [7] * 500, [499])
        runner.run()
        places.append(runner._caches[0].data_ptr())
    runner.queue(slot, text[-1:], [len(text) - 1])
    assert torch.equal(runner.run()[0], expected)
    assert len(set(places)) == 2


def test_another_pool_gives_the_same_bits(tmp_path, monkeypatch):
    runner, texts = fused(saved(small(**WIDE), tmp_path)), ragged_prompts(8)
    expected = logits_of(runner, *texts)
    monkeypatch.setattr(threads, "_LAUNCHER", 0)
    assert threads.current_pool()[1] == 2
    assert logits_of(runner, *texts).equal(expected)


def test_a_start_imports_no_model_of_transformers(tiny_folder):
    code = "import sys, tokenrail; tokenrail.LLM(sys.argv[1], backend='cpu'); print(*sys.modules)"
    unwanted = {"transformers.activations", "triton.compiler", "torch._dynamo", "gguf"}
    assert not unwanted & set(run_python("-c", code, tiny_folder).split())


@pytest.mark.parametrize("backend", ["cpu", "pytorch"])
@pytest.mark.parametrize("saved_whole", [None, ["embed_tokens", "lm_head"]])
def test_an_adapter_with_a_config_and_added_tokens(backend, saved_whole, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(saved(small(), tmp_path / "base"))
    model.config.save_pretrained(tmp_path / "adapter")
    model.resize_token_embeddings(320)
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", init_lora_weights=False, modules_to_save=saved_whole
    )
    adapted = peft.get_peft_model(model, config)
    llm = LLM(saved(adapted, tmp_path / "adapter"), tokenizer=BYTES, backend=backend)
    assert isinstance(llm._engine.runner, FusedRunner) == (backend == "cpu")
    assert_logprobs_agree(llm.generate([[5, 310, 7]], max_tokens=3, logprobs=0), adapted)


@pytest.mark.parametrize("backend", ["cpu", "pytorch"])
def test_a_checkpoint_that_lacks_a_tensor_is_refused(backend, tmp_path):
    model, name = small(), "model.layers.1.mlp.down_proj.weight"
    saved(model, tmp_path, state_dict={k: v for k, v in model.state_dict().items() if k != name})
    with pytest.raises(ConfigError, match=f"no tensor {name}"):
        LLM(tmp_path, tokenizer=BYTES, backend=backend)


@pytest.mark.parametrize(
    ("triple", "name", "has_it"),
    [
        ("arm64-apple-darwin24.0.0", "apple-m1", True),
        ("aarch64-unknown-linux-gnu", "neoverse-n1", True),
        ("aarch64-unknown-linux-gnu", "cortex-a72", False),
    ],
)
def test_arm_s_dot_products_are_known_by_the_processor_s_name(triple, name, has_it):
    assert processor.has_arm_dot(triple, name, "") == has_it
