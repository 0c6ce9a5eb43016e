"""Build a model of transformers from a described decoder, for a device that has no fused kernels.

transformers' own reader of GGUF files drops their RoPE scaling.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from tokenrail.errors import Unsuited
from tokenrail.weights.architectures import ARCHITECTURES, Architecture
from tokenrail.weights.decoder import Decoder, Layer, Linear, Rope, plain_frequencies

_BASE = 10_000.0
_FULL, _SLIDING = "full_attention", "sliding_attention"


def build_model(decoder: Decoder, model_type: str, device: torch.device, dtype: Any) -> Any:
    """Each tensor goes to the device as it is read, so the host never has all of them as floats."""
    import accelerate
    import transformers

    traits = ARCHITECTURES[model_type]
    config = transformers.AutoConfig.for_model(model_type, **_settings(decoder, traits))
    with accelerate.init_empty_weights(include_buffers=False):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)

    def put(module: Any, name: str, values: np.ndarray | None) -> None:
        tensor = None if values is None else torch.tensor(values).to(device, model.dtype)
        setattr(module, name, None if tensor is None else torch.nn.Parameter(tensor))

    def put_linears(module: Any, parts: list[Linear]) -> None:
        put(module, "weight", np.concatenate([each.weight.floats() for each in parts]))
        biases = [each.bias for each in parts if each.bias is not None]
        put(module, "bias", np.concatenate(biases) if biases else None)

    for stock, layer in zip(model.model.layers, decoder.layers, strict=True):
        stock.self_attn.scaling = decoder.attention_scale
        for name, parts in _linears(layer, traits).items():
            put_linears(stock.get_submodule(name), parts)
        for name, norm in _norms(layer, traits):
            put(stock.get_submodule(name), "weight", norm - traits.norm_offset)
    put(model.model.norm, "weight", decoder.final_norm - traits.norm_offset)
    put(model.model.embed_tokens, "weight", decoder.embedding.floats())
    if config.tie_word_embeddings:
        model.lm_head.weight = model.model.embed_tokens.weight
    else:
        put_linears(model.lm_head, [decoder.head])
    return model.to(device).eval()


def _settings(decoder: Decoder, traits: Architecture) -> dict[str, Any]:
    sizes, layers = decoder.sizes, decoder.layers
    types = [_SLIDING if layer.window else _FULL for layer in layers]
    ropes = {kind: layer.rope for kind, layer in zip(types, layers, strict=True) if layer.rope}
    if not ropes:
        raise Unsuited("it has no RoPE")
    parameters = {kind: _rope_parameters(decoder, rope, traits) for kind, rope in ropes.items()}
    usual = parameters.get(_FULL) or parameters[_SLIDING]
    settings: dict[str, Any] = {
        "vocab_size": decoder.embedding.shape[0],
        "hidden_size": sizes.hidden,
        "intermediate_size": sizes.inner,
        "num_hidden_layers": len(layers),
        "num_attention_heads": sizes.query_heads,
        "num_key_value_heads": sizes.key_heads,
        "head_dim": sizes.head,
        "rms_norm_eps": decoder.epsilon,
        "max_position_embeddings": decoder.context,
        "tie_word_embeddings": decoder.head.weight is decoder.embedding,
        "rope_parameters": usual,
        **dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"]),
    }
    if traits.has_local_rope:
        settings["rope_parameters"] = dict.fromkeys([_FULL, _SLIDING], usual) | parameters
        window = max(layer.window or 0 for layer in layers) or decoder.context
        settings |= {"layer_types": types, "sliding_window": window}
    if traits.has_partial_rope:
        settings["original_max_position_embeddings"] = usual["original_max_position_embeddings"]
    if traits.has_layers_without_rope:
        settings["no_rope_layers"] = [int(layer.rope is not None) for layer in layers]
    if traits.has_gemma_settings:
        settings["final_logit_softcapping"] = decoder.logit_cap
    elif decoder.logit_cap:
        raise Unsuited("its logits have a soft cap")
    if traits.has_multipliers:
        settings["embedding_multiplier"] = decoder.embedding_scale
    return settings


def _rope_parameters(decoder: Decoder, rope: Rope, traits: Architecture) -> dict[str, Any]:
    """Any RoPE as LongRoPE, which is the one kind that takes a factor for each frequency."""
    rotary_dim, original = 2 * len(rope.frequencies), min(rope.short_up_to, decoder.context)
    if rotary_dim < decoder.sizes.head and not traits.has_partial_rope:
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
        "partial_rotary_factor": rotary_dim / decoder.sizes.head,
    }


def _linears(layer: Layer, traits: Architecture) -> dict[str, list[Linear]]:
    linears = {"self_attn.o_proj": [layer.output], "mlp.down_proj": [layer.down]}
    if traits.joins_projections:
        joined = [layer.query, layer.key, layer.value]
        return linears | {"self_attn.qkv_proj": joined, "mlp.gate_up_proj": [layer.gate, layer.up]}
    return linears | {
        "self_attn.q_proj": [layer.query],
        "self_attn.k_proj": [layer.key],
        "self_attn.v_proj": [layer.value],
        "mlp.gate_proj": [layer.gate],
        "mlp.up_proj": [layer.up],
    }


def _norms(layer: Layer, traits: Architecture) -> Iterator[tuple[str, np.ndarray]]:
    before_mlp = "pre_feedforward" if traits.has_post_norms else "post_attention"
    norms = [
        ("input_layernorm", layer.attention_norm),
        ("self_attn.q_norm", layer.query_norm),
        ("self_attn.k_norm", layer.key_norm),
        ("post_attention_layernorm", layer.after_attention_norm),
        (f"{before_mlp}_layernorm", layer.mlp_norm),
        ("post_feedforward_layernorm", layer.after_mlp_norm),
    ]
    return ((name, norm) for name, norm in norms if norm is not None)
