"""Write models as GGUF files, in the way that llama.cpp's converter does."""

import functools
import json

import gguf
import numpy as np
import torch
import transformers

from tests.support import SMOL

ARCHITECTURES = {"gemma3_text": "gemma3", "mistral": "llama"}
# Where a block's float16 scales are, for the types that the gguf package cannot write.
_SCALES_AT = {"Q4_K": (0, 2), "Q5_K": (0, 2), "Q6_K": (208,), "Q3_K": (108,), "Q2_K": (80, 82)}


def encoded(weights, kind):
    """The tensor's bytes. A type that cannot be written gets random blocks of a like size."""
    code = gguf.GGMLQuantizationType[kind]
    if kind not in _SCALES_AT:
        return gguf.quantize(weights, code)
    size, block_bytes = gguf.GGML_QUANT_SIZES[code]
    chance = np.random.default_rng(int(weights.view(np.uint32).flat[0]))
    blocks = chance.integers(0, 256, (weights.size // size, block_bytes), np.uint8)
    scales = [blocks[:, at : at + 2].view(np.float16) for at in _SCALES_AT[kind]]
    for scale, share in zip(scales, (1, 8), strict=False):
        scale[:] = chance.uniform(0.5, 1, scale.shape) * share
    factor = weights.std() / gguf.dequantize(blocks, code).std()
    for scale in scales:
        scale[:] = scale * np.float32(factor)
    return blocks.reshape(len(weights), -1)


def decoded(data, kind):
    return gguf.dequantize(data, gguf.GGMLQuantizationType[kind])


@functools.cache
def _tokenizer_and_merges():
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    return tokenizer, json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]


def add_vocabulary(out, size):
    """The first tokens of SmolLM2's, which has the bytes and the special ones first."""
    tokenizer, merges = _tokenizer_and_merges()
    tokens = tokenizer.convert_ids_to_tokens(list(range(size)))
    known = set(tokens)
    out.add_tokenizer_model("gpt2")
    out.add_tokenizer_pre("smollm")
    out.add_token_list(tokens)
    out.add_token_types([3 if i in tokenizer.added_tokens_decoder else 1 for i in range(size)])
    out.add_token_merges([" ".join(pair) for pair in merges if "".join(pair) in known])
    out.add_eos_token_id(tokenizer.eos_token_id)
    out.add_chat_template(tokenizer.chat_template)


def _add_settings(out, config):
    head_size = getattr(config, "head_dim", config.hidden_size // config.num_attention_heads)
    out.add_block_count(config.num_hidden_layers)
    out.add_context_length(config.max_position_embeddings)
    out.add_embedding_length(config.hidden_size)
    out.add_feed_forward_length(config.intermediate_size)
    out.add_head_count(config.num_attention_heads)
    out.add_head_count_kv(config.num_key_value_heads)
    out.add_key_length(head_size)
    out.add_layer_norm_rms_eps(config.rms_norm_eps)
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    out.add_rope_freq_base(rope["rope_theta"])
    out.add_rope_dimension_count(int(head_size * rope.get("partial_rotary_factor", 1)))
    if config.model_type == "granite":
        out.add_embedding_scale(config.embedding_multiplier)
        out.add_attention_scale(config.attention_multiplier)
        out.add_residual_scale(config.residual_multiplier)
        out.add_logit_scale(config.logits_scaling)
    if config.model_type == "gemma3_text":
        out.add_sliding_window(config.sliding_window)
    if rope["rope_type"] in ("linear", "yarn"):
        out.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
        out.add_rope_scaling_factor(rope["factor"])
    if rope["rope_type"] in ("yarn", "longrope"):
        out.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
    return head_size, rope


def _rope_tensors(out, model, head_size, rope):
    rotary = model.model.rotary_emb
    if rope["rope_type"] == "llama3":
        plain = rope["rope_theta"] ** -(torch.arange(0, head_size, 2) / head_size)
        yield "rope_freqs.weight", (plain / rotary.inv_freq).numpy()
    if rope["rope_type"] == "longrope":
        out.add_rope_scaling_attn_factors(rotary.attention_scaling)
        for length in ("long", "short"):
            yield f"rope_factors_{length}.weight", np.float32(rope[f"{length}_factor"])


def write_gguf(model, path, kind="F32", change=None, **options):
    """The model's weights become those that the file holds.

    `kind` is the matrices' type, or a function of a tensor's name. `change(writer, tensors)` may
    alter what is written.
    """
    config = model.config
    architecture = ARCHITECTURES.get(config.model_type, config.model_type)
    out = gguf.GGUFWriter(path, architecture, **options)
    head_size, rope = _add_settings(out, config)
    add_vocabulary(out, config.vocab_size)
    codes = {name: code for code, name in gguf.MODEL_ARCH_NAMES.items()}
    names = gguf.get_tensor_name_map(codes[architecture], config.num_hidden_layers)
    tensors = {name: (data, "F32") for name, data in _rope_tensors(out, model, head_size, rope)}
    for key, parameter in model.named_parameters():
        name = names.get_name(key, try_suffixes=(".weight", ".bias"))
        own = "F32" if parameter.ndim == 1 else kind(name) if callable(kind) else kind
        data = encoded(parameter.detach().numpy().copy(), own)
        parameter.data = torch.tensor(decoded(data, own))
        if architecture == "gemma3" and key.endswith("norm.weight"):
            data = data + 1
        if architecture in ("llama", "smollm3", "granite") and key.split(".")[-2] in (
            "q_proj",
            "k_proj",
        ):
            halves = data.reshape(-1, 2, head_size // 2, *data.shape[1:])
            data = halves.swapaxes(1, 2).reshape(data.shape)
        tensors[name] = data, own
    if change:
        change(out, tensors)
    for name, (data, own) in tensors.items():
        out.add_tensor(name, data, raw_dtype=gguf.GGMLQuantizationType[own])
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()
    return str(path)
