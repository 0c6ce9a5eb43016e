"""The settings of a config of transformers, for a described decoder."""

from typing import Any

import numpy as np

from tokenrail.errors import Unsuited
from tokenrail.weights.architectures import Architecture
from tokenrail.weights.decoder import (
    Attention,
    Decoder,
    GatedDelta,
    Layer,
    Malformed,
    ShortConvolution,
    plain_frequencies,
)

_BASE = 10_000.0
_FULL, _SLIDING = "full_attention", "sliding_attention"
# A GGUF file divides a frequency by 1e30 to make it 0.
_LEAST_FREQUENCY = 1e-20


def config_settings(decoder: Decoder, traits: Architecture) -> dict[str, Any]:
    layers = decoder.layers
    first_mlp = next((layer.mlp for layer in layers if layer.mlp), None)
    settings: dict[str, Any] = {
        "vocab_size": decoder.embedding.shape[0],
        "hidden_size": decoder.hidden_size,
        "num_hidden_layers": len(layers),
        "rms_norm_eps": decoder.epsilon,
        "max_position_embeddings": decoder.context,
        "tie_word_embeddings": decoder.head.weight is decoder.embedding,
        **dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"]),
        **_of_attention(decoder, traits),
        **_of_recurrence(decoder),
        **_of_experts(layers),
    }
    settings["intermediate_size"] = (
        first_mlp.width if first_mlp else settings["moe_intermediate_size"]
    )
    if traits.has_local_rope:
        settings["final_logit_softcapping"] = decoder.logit_cap
    elif decoder.logit_cap:
        raise Unsuited("its logits have a soft cap")
    if traits.has_multipliers:
        settings["embedding_multiplier"] = decoder.embedding_scale
    if traits.has_layer_extras:
        settings |= _of_gemma4(decoder)
    return settings


def _type_of(layer: Layer) -> str:
    if isinstance(layer.mixer, Attention):
        return _SLIDING if layer.mixer.window else _FULL
    return "conv" if isinstance(layer.mixer, ShortConvolution) else "linear_attention"


def _of_attention(decoder: Decoder, traits: Architecture) -> dict[str, Any]:
    mixers = decoder.attentions
    by_type = {_SLIDING if each.window else _FULL: each for each in mixers if each.rope}
    if not by_type:
        raise Unsuited("it has no RoPE")
    if traits.has_layer_extras:
        ropes = {kind: _proportional_rope(each) for kind, each in by_type.items()}
    else:
        ropes = {kind: _long_rope(decoder, each, traits) for kind, each in by_type.items()}
    usual, heads = ropes.get(_FULL) or ropes[_SLIDING], by_type.get(_SLIDING, mixers[0]).heads
    settings: dict[str, Any] = {
        "num_attention_heads": heads.query_heads,
        "num_key_value_heads": heads.key_heads,
        "head_dim": heads.size,
        "rope_parameters": usual,
    }
    if traits.gguf_window_period or traits.recurrence:
        settings["layer_types"] = [_type_of(layer) for layer in decoder.layers]
    if traits.gguf_window_period:
        settings["sliding_window"] = max(each.window or 0 for each in mixers) or decoder.context
    elif _SLIDING in by_type:
        raise Malformed("its sliding window needs backend='cpu'")
    if traits.has_local_rope:
        settings["rope_parameters"] = dict.fromkeys([_FULL, _SLIDING], usual) | ropes
    if traits.has_partial_rope:
        settings["original_max_position_embeddings"] = usual["original_max_position_embeddings"]
    if traits.has_layers_without_rope:
        settings["no_rope_layers"] = [int(each.rope is not None) for each in mixers]
    return settings


def _proportional_rope(mixer: Attention) -> dict[str, Any]:
    """A RoPE of Gemma 4, whose config takes no LongRoPE. Its last frequencies may be 0."""
    assert mixer.rope
    size, frequencies = mixer.heads.size, mixer.rope.frequencies
    count = int((frequencies > _LEAST_FREQUENCY).sum())
    base = float(frequencies[count - 1]) ** (-size / 2 / (count - 1)) if count > 1 else _BASE
    is_plain = np.allclose(plain_frequencies(base, size)[:count], frequencies[:count], 1e-4, 0)
    if not is_plain or mixer.rope.scale != 1 or 2 * len(frequencies) != size:
        raise Malformed("its scaled RoPE needs backend='cpu'")
    share = 2 * count / size
    return {"rope_type": "proportional", "rope_theta": base, "partial_rotary_factor": share}


def _long_rope(decoder: Decoder, mixer: Attention, traits: Architecture) -> dict[str, Any]:
    """Any RoPE as LongRoPE, which is the one kind that takes a factor for each frequency."""
    rope = mixer.rope
    assert rope
    rotary_dim, original = 2 * len(rope.frequencies), min(rope.short_up_to, decoder.context)
    if rotary_dim < mixer.heads.size and not traits.has_partial_rope:
        raise Unsuited("its RoPE covers only a part of each head")
    plain = plain_frequencies(_BASE, rotary_dim)
    long = rope.frequencies if rope.long_frequencies is None else rope.long_frequencies
    return {
        "rope_type": "longrope",
        "rope_theta": _BASE,
        "short_factor": (plain / rope.frequencies).tolist(),
        "long_factor": (plain / long).tolist(),
        "factor": decoder.context / original,
        "attention_factor": float(rope.scale),
        "original_max_position_embeddings": original,
        "partial_rotary_factor": rotary_dim / mixer.heads.size,
    }


def _of_recurrence(decoder: Decoder) -> dict[str, Any]:
    for mixer in (layer.mixer for layer in decoder.layers):
        if isinstance(mixer, GatedDelta):
            return {
                "linear_conv_kernel_dim": mixer.convolution.taps.shape[1],
                "linear_num_key_heads": mixer.heads.key_heads,
                "linear_num_value_heads": mixer.heads.value_heads,
                "linear_key_head_dim": mixer.heads.key_size,
                "linear_value_head_dim": mixer.heads.value_size,
            }
        if isinstance(mixer, ShortConvolution):
            return {
                "conv_L_cache": mixer.convolution.taps.shape[1],
                "norm_eps": decoder.epsilon,
                "block_auto_adjust_ff_dim": False,
            }
    return {}


def _of_experts(layers: list[Layer]) -> dict[str, Any]:
    """Each family reads some of these names, and keeps the others unused."""
    if not (mixture := next((layer.mixture for layer in layers if layer.mixture), None)):
        return {}
    dense = [index for index, layer in enumerate(layers) if not layer.mixture]
    return {
        "num_experts": mixture.routing.experts,
        "num_experts_per_tok": mixture.routing.active,
        "top_k_experts": mixture.routing.active,
        "norm_topk_prob": mixture.routing.normalises,
        "routed_scaling_factor": float(mixture.routing.factor),
        "moe_intermediate_size": mixture.experts[0].width,
        "shared_expert_intermediate_size": mixture.shared[1].width if mixture.shared else 0,
        "mlp_only_layers": dense,
        "num_dense_layers": len(dense),
        "enable_moe_block": True,
    }


def _of_gemma4(decoder: Decoder) -> dict[str, Any]:
    mixers, embeddings = decoder.attentions, decoder.layer_embeddings
    widths = {layer.mlp.width for layer in decoder.layers if layer.mlp}
    return {
        "per_layer_config": {
            index: {"head_dim": each.heads.size, "num_key_value_heads": each.heads.key_heads}
            for index, each in enumerate(mixers)
            if not each.window
        },
        "attention_k_eq_v": any(each.key and each.key is each.value for each in mixers),
        "num_kv_shared_layers": sum(each.key is None for each in mixers),
        "use_double_wide_mlp": len(widths) > 1,
        "hidden_size_per_layer_input": len(embeddings.norm) if embeddings else 0,
        "vocab_size_per_layer_input": decoder.embedding.shape[0],
    }
