"""Write models as GGUF files, in the way that llama.cpp's converter does."""

import functools
import json

import gguf
import numpy as np
import torch
import transformers

from tests.support import SMOL

ARCHITECTURES = {"gemma3_text": "gemma3", "gemma4_text": "gemma4", "gpt_oss": "gpt-oss"}
ARCHITECTURES |= {"mistral": "llama", "mixtral": "llama", "qwen3_moe": "qwen3moe"}
ARCHITECTURES |= {"qwen3_5_text": "qwen35", "qwen3_5_moe_text": "qwen35moe", "lfm2_moe": "lfm2moe"}
# Where a block's float16 scales are, for the types that the gguf package cannot write.
_SCALES_AT = {"Q4_K": (0, 2), "Q5_K": (0, 2), "Q6_K": (208,), "Q3_K": (108,), "Q2_K": (80, 82)}
# The tensors that are neither a weight nor a bias.
_BARE = {"sinks": "attn_sinks.weight", "A_log": "ssm_a", "dt_bias": "ssm_dt.bias"}
_BARE |= {"expert_bias": "exp_probs_b.bias", "layer_scalar": "layer_output_scale.weight"}
_BARE |= {"scale": "ffn_gate_inp.scale", "per_expert_scale": "ffn_down_exps.scale"}
# As in llama.cpp, these matrices stay float32.
_UNQUANTISED = (".bias", "ffn_gate_inp", "conv1d", "shortconv.conv")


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
    return blocks.reshape(*weights.shape[:-1], -1)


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


def _add_layer_settings(out, config):
    """Those of experts, recurrent layers and Gemma 4."""
    kind = config.model_type
    if getattr(config, "num_experts", None):
        out.add_expert_count(config.num_experts)
        is_gemma = kind == "gemma4_text"
        out.add_expert_used_count(config.top_k_experts if is_gemma else config.num_experts_per_tok)
    if kind == "lfm2_moe":
        out.add_expert_gating_func(gguf.ExpertGatingFuncType.SIGMOID)
        out.add_expert_weights_scale(config.routed_scaling_factor)
        out.add_leading_dense_block_count(config.num_dense_layers)
    if kind.startswith("qwen3_5"):
        out.add_ssm_state_size(config.linear_key_head_dim)
        out.add_ssm_group_count(config.linear_num_key_heads)
        out.add_ssm_time_step_rank(config.linear_num_value_heads)
        out.add_ssm_inner_size(config.linear_num_value_heads * config.linear_value_head_dim)
        out.add_full_attention_interval(config.layer_types.index("full_attention") + 1)
    if kind == "gemma4_text":
        out.add_shared_kv_layers(config.num_kv_shared_layers)
        out.add_embedding_length_per_layer_input(config.hidden_size_per_layer_input)
        out.add_sliding_window_pattern([each == "sliding_attention" for each in config.layer_types])
        out.add_key_length_swa(config.per_layer_config[0].head_dim)
        out.add_final_logit_softcapping(config.final_logit_softcapping)


def _add_settings(out, config):
    layers = [config] * config.num_hidden_layers
    if config.model_type == "gemma4_text":
        layers = [config.per_layer_config[index] for index in range(len(layers))]
    head_size = getattr(layers[-1], "head_dim", config.hidden_size // config.num_attention_heads)
    types = getattr(config, "layer_types", None) or [None] * len(layers)
    key_heads = [
        0 if kind == "conv" else each.num_key_value_heads
        for each, kind in zip(layers, types, strict=True)
    ]
    out.add_block_count(config.num_hidden_layers)
    out.add_context_length(config.max_position_embeddings)
    out.add_embedding_length(config.hidden_size)
    out.add_head_count(config.num_attention_heads)
    out.add_head_count_kv(key_heads if len(set(key_heads)) > 1 else key_heads[0])
    out.add_key_length(head_size)
    out.add_layer_norm_rms_eps(getattr(config, "norm_eps", None) or config.rms_norm_eps)
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    out.add_rope_freq_base(rope["rope_theta"])
    share = 1 if rope["rope_type"] == "proportional" else rope.get("partial_rotary_factor", 1)
    out.add_rope_dimension_count(int(head_size * share))
    _add_layer_settings(out, config)
    if config.model_type == "granite":
        out.add_embedding_scale(config.embedding_multiplier)
        out.add_attention_scale(config.attention_multiplier)
        out.add_residual_scale(config.residual_multiplier)
        out.add_logit_scale(config.logits_scaling)
    if config.model_type in ("gemma3_text", "gemma4_text", "gpt_oss"):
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
    if rope["rope_type"] == "proportional":
        is_rotated = rotary.full_attention_inv_freq.numpy() > 0
        yield "rope_freqs.weight", np.where(is_rotated, 1, 1e30).astype(np.float32)
    if rope["rope_type"] == "longrope":
        out.add_rope_scaling_attn_factors(rotary.attention_scaling)
        for length in ("long", "short"):
            yield f"rope_factors_{length}.weight", np.float32(rope[f"{length}_factor"])


def _views(model):
    """The model's tensors as the converter cuts and names them. Each shares the model's memory."""
    kind, saved = model.config.model_type, model.state_dict()
    if model.config.tie_word_embeddings:
        del saved["lm_head.weight"]
    for key, tensor in saved.items():
        stem, _, part = key.rpartition(".")
        layer = f"blk.{key.split('.')[2]}" if ".layers." in key else None
        if stem.endswith("experts"):
            suffix = "bias" if part.endswith("bias") else "weight"
            if kind == "gpt_oss" and suffix == "weight":
                tensor = tensor.transpose(1, 2)
            if part.startswith("down") or kind == "gemma4_text":
                yield f"{layer}.ffn_{part.partition('_proj')[0]}_exps.{suffix}", tensor
            else:
                halves = (
                    (tensor[:, ::2], tensor[:, 1::2]) if kind == "gpt_oss" else tensor.chunk(2, 1)
                )
                yield f"{layer}.ffn_gate_exps.{suffix}", halves[0]
                yield f"{layer}.ffn_up_exps.{suffix}", halves[1]
        elif part in _BARE:
            yield f"{layer}.{_BARE[part]}", tensor
        else:
            yield key, tensor.squeeze() if tensor.ndim == 3 or "expert_gate" in key else tensor


def _delta_order(config, name):
    """The axis on which a tensor has value heads, and their order in a file. Else None."""
    keys, size = config.linear_num_key_heads, config.linear_value_head_dim
    heads = torch.arange(config.linear_num_value_heads).view(keys, -1).T.flatten()
    values = (heads[:, None] * size + torch.arange(size)).flatten()
    start = 2 * keys * config.linear_key_head_dim
    channels = torch.cat([torch.arange(start), start + values])
    orders = {"attn_qkv": (0, channels), "ssm_conv1d": (0, channels), "attn_gate": (0, values)}
    orders |= dict.fromkeys(["ssm_a", "ssm_dt", "ssm_alpha", "ssm_beta"], (0, heads))
    return (orders | {"ssm_out": (1, values)}).get(name.split(".")[2])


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
    for key, tensor in _views(model):
        name = key if key.startswith("blk.") else names.get_name(key, (".weight", ".bias"))
        is_float = tensor.ndim == 1 or any(part in name for part in _UNQUANTISED)
        own = "F32" if is_float else kind(name) if callable(kind) else kind
        is_delta = architecture.startswith("qwen35") and name.startswith("blk.")
        axis, order = (is_delta and _delta_order(config, name)) or (0, torch.arange(len(tensor)))
        data = encoded(tensor.index_select(axis, order).numpy(), own)
        tensor.index_copy_(axis, order, torch.tensor(decoded(data, own)))
        has_offset = architecture in ("gemma3", "qwen35", "qwen35moe") and "ssm_norm" not in name
        if has_offset and key.endswith("norm.weight"):
            data = data + 1
        if name.endswith("ssm_a"):
            data = -np.exp(data)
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
