"""The padded runner, which any model gets that is spread over several devices.

These tests run on a GPU where there is one.
"""

import pytest
import torch
import transformers

from tests.runner.oracle import assert_ragged_passes_agree, runner_of
from tests.support import ARCHITECTURES, tiny_model
from tokenrail.runner import choice
from tokenrail.runner.padded.runner import Caching
from tokenrail.runner.trial import Trial

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def padded_runner_of(model):
    with torch.inference_mode():
        return choice._padded(model, Trial(model))


def small(model_type):
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no {model_type}")
    return tiny_model(model_type, vocab_size=256).to(DEVICE)


def model_of(model_type, **sizes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, vocab_size=256, pad_token_id=2, **sizes)
    return transformers.AutoModelForCausalLM.from_config(config).eval().to(DEVICE)


@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_every_architecture_batches(model_type):
    model = small(model_type)
    runner = padded_runner_of(model)
    assert runner.caching is Caching.JOINED
    # These drop their state when they are given several tokens.
    assert runner.splits_prompts == (model_type not in ("mamba", "falcon_mamba", "jamba"))
    assert_ragged_passes_agree(runner, model)


@pytest.mark.parametrize("model_type", ["marian", "plbart", "blenderbot-small"])
def test_positions_that_count_the_padding_are_noticed_in_16_bits(model_type):
    sizes = {"d_model": 64, "decoder_layers": 2, "decoder_attention_heads": 4}
    model = model_of(model_type, **sizes, encoder_layers=2, decoder_ffn_dim=64).bfloat16()
    assert runner_of(model).caching is Caching.SEPARATE


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_attention_that_sees_the_padding_is_noticed(dtype):
    # GIT shifts its mask by the tokens of an image, even where there is none.
    sizes = {"hidden_size": 256, "num_hidden_layers": 1, "num_attention_heads": 4}
    vision = sizes | {"intermediate_size": 32}
    model = model_of("git", **vision, vision_config=vision).to(dtype)
    assert runner_of(model).caching is Caching.SEPARATE


@pytest.mark.parametrize(
    "model_type", ARCHITECTURES if DEVICE == "cuda" else ["llama", "bloom", "deepseek_v3", "jamba"]
)
def test_rounding_is_not_taken_for_a_fault(model_type):
    model = small(model_type).bfloat16()
    assert padded_runner_of(model).caching is Caching.JOINED


def test_sparse_attention_whose_blocks_count_the_padding_is_not_padded():
    model = model_of(
        "minimax_m3_vl_text",
        **ARCHITECTURES["mixtral"] | {"dense_intermediate_size": 32},
        **{"index_n_heads": 2, "index_head_dim": 32, "index_block_size": 4, "index_topk_blocks": 4},
        layer_types=["full_attention", "indexed_attention"],
        initializer_range=0.2,
    )
    runner = runner_of(model)
    assert runner.caching is Caching.SEPARATE
    assert_ragged_passes_agree(runner, model, passes=3)


def test_a_cache_of_an_unknown_kind_is_kept_but_never_joined():
    model = model_of("rwkv", hidden_size=32, num_hidden_layers=2)
    runner = runner_of(model)
    assert runner.caching is Caching.SEPARATE
    assert_ragged_passes_agree(runner, model, passes=3)


def test_padded_batches_have_a_memory_limit(monkeypatch):
    monkeypatch.setattr("tokenrail.runner.memory.available_bytes", lambda: 10_000_000)
    token_bytes = 2 * 2 * 64 * 4
    assert 0 < runner_of(tiny_model("bloom", vocab_size=256)).capacity * token_bytes < 2_000_000
