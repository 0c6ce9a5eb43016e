"""Describe a decoder from a config of transformers, and tensors under transformers' names."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from tokenrail.checkpoint.checkpoint import as_ids
from tokenrail.errors import Unsuited
from tokenrail.kernels.cpu.matmul import CLAMP_ALPHA, CLAMP_LIMIT
from tokenrail.weights import expert_layouts
from tokenrail.weights.architectures import ARCHITECTURES, WITH_ANY_TEXT_SIDE, Architecture
from tokenrail.weights.decoder import (
    Activation,
    Decoder,
    DeltaHeads,
    Heads,
    Linear,
    Mlp,
    Rope,
    Routing,
    plain_frequencies,
)
from tokenrail.weights.reader import AttentionSettings, Reader, Settings
from tokenrail.weights.stored import FLOAT_TYPES, Stored, in_memory
from tokenrail.weights.tensor_names import Names
from tokenrail.weights.tensors import Tensors

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
# Where the text side of a multimodal checkpoint has its tensors.
_TEXT_PREFIXES = {"language_model.": "", "model.language_model.": "model."}
_TEXT_PREFIXES |= {"model.text_model.": "model."}
# The parts for images and sound, and the layer that guesses a further token.
_UNUSED = (
    *("vision_tower.", "multi_modal_projector.", "visual.", "embed_vision."),
    *("vision_model.", "connector."),
    *("audio_tower.", "embed_audio.", "mtp.", ".rotary_emb.inv_freq"),
)
_ACTIVATIONS: dict[str, Activation] = {"silu": "silu", "gelu_pytorch_tanh": "gelu_tanh"}
_RECURRENT_TYPES = ("conv", "linear_attention")


def architecture_of(model_type: object) -> Architecture:
    """Look up a `model_type`, and raise `Unsuited` if the fused kernels do not serve it."""
    if not isinstance(model_type, str) or model_type not in ARCHITECTURES:
        raise Unsuited(f"its type is {model_type}")
    return ARCHITECTURES[model_type]


def require_served(settings: Mapping[str, Any]) -> None:
    """Raise `Unsuited` unless the fused kernels serve the model of a config, or its text side."""
    if settings.get("model_type") not in WITH_ANY_TEXT_SIDE:
        architecture_of(settings.get("model_type"))
        return
    traits = architecture_of((settings.get("text_config") or {}).get("model_type", "llama"))
    if traits.scales_embedding or traits.has_multipliers:
        raise Unsuited("its text side scales its embeddings")


def is_causal(config: Any) -> bool:
    """Whether a text token attends only to those before it."""
    config = config.get_text_config()
    # Gemma 4 has "vision" here, which leaves text causal.
    sees_ahead = getattr(config, "use_bidirectional_attention", None) in (True, "all")
    return getattr(config, "is_causal", True) and not sees_ahead


def text_tensors(config: Any, tensors: Mapping[str, Stored]) -> dict[str, Stored]:
    """Pick the text side's tensors and its head, under the names of a model for text alone."""
    found = renamed_for_text(tensors)
    if config.tie_word_embeddings and EMBEDDING in found:
        found.setdefault(HEAD, found[EMBEDDING])
    return found


def renamed_for_text(tensors: Mapping[str, Stored]) -> dict[str, Stored]:
    found = {}
    for name, tensor in tensors.items():
        for prefix, replacement in _TEXT_PREFIXES.items():
            name = replacement + name.removeprefix(prefix) if name.startswith(prefix) else name
        if not any(part in name for part in _UNUSED):
            if tensor.kind not in (*FLOAT_TYPES, "MXFP4"):
                raise Unsuited(f"its tensor {name} is of the type {tensor.kind}")
            # Mixtral's files have an older name than its class.
            found[name.replace(".block_sparse_moe.", ".mlp.")] = tensor
    return found


def describe(whole_config: Any, text: Mapping[str, Stored]) -> Decoder:
    """Describe the decoder whose tensors are `text`, as `text_tensors` gives them."""
    config = whole_config.get_text_config()
    decoder = _Reader(whole_config, Tensors(text)).decoder()
    decoder.stop_ids = as_ids(config.eos_token_id)
    decoder.n_predict = getattr(config, "n_predict", None)
    return decoder


def describe_loaded(model: Any) -> Decoder:
    """Describe a model that only transformers can read, such as one in a `.bin` file."""
    require_served(model.config.to_dict())
    if not type(model).__module__.startswith("transformers."):
        raise Unsuited(f"its class {type(model).__name__} is not one of transformers' own")
    if any("forward" in vars(module) for module in model.modules()):
        raise Unsuited("its layers are wrapped")
    if not all(parameter.is_cpu for parameter in model.parameters()):
        raise Unsuited("its weights are not all on the CPU")
    if getattr(model.config, "quantization_config", None):
        raise Unsuited("it is already quantised")
    # This lists a tied head only as the embedding.
    tensors = {name: in_memory(each) for name, each in model.named_parameters()}
    saved = model.state_dict()
    tensors |= {name: in_memory(each) for name, each in model.named_buffers() if name in saved}
    decoder = describe(model.config, text_tensors(model.config, tensors))
    decoder.stop_ids = as_ids(model.generation_config.eos_token_id) + decoder.stop_ids
    return decoder


def read_rope(config: Any, head_size: int, layer_type: str | None = None) -> Rope:
    rope = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
    kind, share = rope.get("rope_type", "default"), rope.get("partial_rotary_factor", 1.0)
    # Proportional RoPE has frequencies of 0 for the rest of a head.
    is_partial = share != 1.0 and kind != "proportional"
    if is_partial and not architecture_of(config.model_type).has_partial_rope:
        raise Unsuited("its RoPE covers only a part of each head")
    # Dynamic RoPE changes only past the context.
    if kind in ("default", "dynamic"):
        return Rope(plain_frequencies(rope["rope_theta"], int(head_size * share)))
    if kind not in ("linear", "llama3", "yarn", "longrope", "proportional"):
        raise Unsuited(f"its RoPE is of the type {kind}")
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    compute = functools.partial(ROPE_INIT_FUNCTIONS[kind], config, layer_type=layer_type)
    frequencies, scale = compute()
    found = Rope(frequencies.numpy(), scale)
    if kind == "longrope":
        found.short_up_to = rope["original_max_position_embeddings"]
        found.long_frequencies = compute(seq_len=found.short_up_to + 1)[0].numpy()
    if 2 * len(frequencies) > head_size:
        raise Unsuited("its RoPE is wider than its heads")
    return found


def _activation(config: Any, traits: Architecture) -> Activation:
    if traits.activation == "clamped_swiglu":
        limit = getattr(config, "swiglu_limit", CLAMP_LIMIT)
        if (limit, getattr(config, "swiglu_alpha", CLAMP_ALPHA)) != (CLAMP_LIMIT, CLAMP_ALPHA):
            raise Unsuited("its SwiGLU has another limit or alpha than gpt-oss's")
        return traits.activation
    if traits.recurrence == "short convolution":
        return traits.activation
    name = config.hidden_activation if traits.activation == "gelu_tanh" else config.hidden_act
    # The gated delta rule's convolution has the same one.
    if name not in _ACTIVATIONS or (traits.recurrence and name != "silu"):
        raise Unsuited(f"its activation is {name}")
    return _ACTIVATIONS[name]


def _head_size(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def _attention_scale(config: Any, traits: Architecture) -> float:
    if traits.has_gemma3_settings:
        if config.attn_logit_softcapping:
            raise Unsuited("its attention has a soft cap")
        return config.query_pre_attn_scalar**-0.5
    if traits.has_multipliers:
        return config.attention_multiplier
    return 1.0 if traits.normalises_values else _head_size(config) ** -0.5


def _settings_of(whole_config: Any, traits: Architecture) -> Settings:
    config = whole_config.get_text_config()
    if not is_causal(whole_config):
        raise Unsuited("its attention is not causal")
    multipliers = delta_heads = None
    if traits.has_multipliers:
        multipliers = config.embedding_multiplier, config.residual_multiplier, config.logits_scaling
    if traits.recurrence == "gated delta":
        delta_heads = DeltaHeads(
            config.linear_num_key_heads,
            config.linear_num_value_heads,
            config.linear_key_head_dim,
            config.linear_value_head_dim,
        )
    # Gemma 3's class for text and images leaves the cap out.
    has_cap = traits.has_layer_extras or (traits.has_gemma3_settings and config is whole_config)
    is_lfm2, has_extras = traits.recurrence == "short convolution", traits.has_layer_extras
    return Settings(
        name=config.model_type,
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        layer_count=config.num_hidden_layers,
        activation=_activation(config, traits),
        epsilon=config.norm_eps if is_lfm2 else config.rms_norm_eps,
        attention_scale=_attention_scale(config, traits),
        logit_cap=config.final_logit_softcapping if has_cap else None,
        context=config.max_position_embeddings,
        multipliers=multipliers,
        delta_heads=delta_heads,
        sharing_layers=config.num_kv_shared_layers if has_extras else 0,
        layer_input_size=(config.hidden_size_per_layer_input or 0) if has_extras else 0,
    )


class _Reader(Reader):
    def __init__(self, whole_config: Any, tensors: Tensors) -> None:
        self._config = config = whole_config.get_text_config()
        traits = architecture_of(config.model_type)
        super().__init__(tensors, Names(traits, is_gguf=False), _settings_of(whole_config, traits))
        self._rope_of = functools.cache(functools.partial(read_rope, config))
        self._transposed = expert_layouts.transposer()

    def _attention_settings(self, index: int) -> AttentionSettings | None:
        config, traits = self._config, self._traits
        if traits.recurrence and config.layer_types[index] in _RECURRENT_TYPES:
            return None
        if traits.windows == "by layer type":
            layer_type = config.layer_types[index]
        else:
            layer_type = "sliding_attention" if traits.windows == "all" else "full_attention"
        is_full, own = layer_type == "full_attention", config
        if traits.has_layer_extras:
            own = config.per_layer_config[index]
        heads = Heads(own.num_attention_heads, own.num_key_value_heads, _head_size(own))
        # Despite its name, the list is true for the layers that have RoPE.
        has_rope = not traits.has_layers_without_rope or config.no_rope_layers[index]
        rope_type = layer_type if traits.has_local_rope else None
        return AttentionSettings(
            heads,
            self._rope_of(heads.size, rope_type) if has_rope else None,
            None if is_full else config.sliding_window,
            values_are_keys=traits.has_layer_extras and is_full and config.attention_k_eq_v,
        )

    def _routing(self, index: int) -> Routing | None:
        config = self._config
        if self._traits.has_layer_extras and config.enable_moe_block:
            return Routing(config.num_experts, config.top_k_experts)
        is_dense = (
            index < getattr(config, "num_dense_layers", 0)
            or index in getattr(config, "mlp_only_layers", ())
            or (index + 1) % getattr(config, "decoder_sparse_step", 1)
        )
        if not self._traits.has_experts or is_dense:
            return None
        return Routing(
            config.num_experts,
            config.num_experts_per_tok,
            getattr(config, "norm_topk_prob", True),
            getattr(config, "routed_scaling_factor", 1.0),
        )

    def _experts(self, prefix: str, count: int) -> list[Mlp]:
        if f"{prefix}.down_proj" not in self._tensors:
            is_numbered = f"{prefix}.0.w1.weight" in self._tensors
            parts = ("w1", "w3", "w2") if is_numbered else ("gate_proj", "up_proj", "down_proj")
            return [
                self._named_mlp(*(f"{prefix}.{expert}.{part}" for part in parts))
                for expert in range(count)
            ]
        downs = self._stack(f"{prefix}.down_proj", count, self._hidden, None)
        width = downs[0].weight.shape[1]
        joined = self._stack(f"{prefix}.gate_up_proj", count, 2 * width, self._hidden)
        if self._traits.interleaves_experts:
            evens = np.arange(0, 2 * width, 2)
            pairs = [[each.picked(evens), each.picked(evens + 1)] for each in joined]
        else:
            pairs = [each.split(width, width) for each in joined]
        return [Mlp(gate, up, down) for (gate, up), down in zip(pairs, downs, strict=True)]

    def _stack(self, name: str, count: int, outputs: int, inputs: int | None) -> list[Linear]:
        tensors = self._tensors
        if not self._traits.interleaves_experts or tensors.kind_of(name) == "MXFP4":
            return tensors.stack(name, f"{name}_bias", count, outputs, inputs)
        weights = map(self._transposed, tensors.take(name, count, inputs, outputs).matrices())
        return list(map(Linear, weights, tensors.take(f"{name}_bias", count, outputs).floats()))

    def _taps(self, name: str, channels: int) -> np.ndarray:
        return self._tensors.take(name, channels, 1, None).floats()[:, 0]

    def _decay_rates(self, name: str, heads: int) -> np.ndarray:
        return -np.exp(super()._decay_rates(name, heads))
