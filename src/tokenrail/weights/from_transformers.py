"""Describe a decoder from a config of transformers, and tensors under transformers' names."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tokenrail.checkpoint.checkpoint import as_ids
from tokenrail.errors import Unsuited
from tokenrail.weights.architectures import ARCHITECTURES, Architecture
from tokenrail.weights.decoder import (
    Decoder,
    Layer,
    Linear,
    Rope,
    Sizes,
    Tensors,
    plain_frequencies,
)
from tokenrail.weights.stored import FLOAT_TYPES, Stored, in_memory

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
# Where the text side of a multimodal checkpoint has its tensors, and where the rest are.
_TEXT_PREFIXES = {"language_model.": "", "model.language_model.": "model."}
_UNUSED = ("vision_tower.", "multi_modal_projector.", ".rotary_emb.inv_freq")


def architecture_of(model_type: object) -> Architecture:
    """Look up a `model_type`, and raise `Unsuited` if the fused kernels do not serve it."""
    if not isinstance(model_type, str) or model_type not in ARCHITECTURES:
        raise Unsuited(f"its type is {model_type}")
    return ARCHITECTURES[model_type]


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
            if tensor.kind not in FLOAT_TYPES:
                raise Unsuited(f"its tensor {name} is of the type {tensor.kind}")
            found[name] = tensor
    return found


def describe(whole_config: Any, text: Mapping[str, Stored]) -> Decoder:
    """Describe the decoder whose tensors are `text`, as `text_tensors` gives them."""
    config, tensors = whole_config.get_text_config(), Tensors(text)
    traits = architecture_of(config.model_type)
    is_gemma = traits.has_gemma_settings
    activation = config.hidden_activation if is_gemma else config.hidden_act
    if activation not in ("silu", "gelu_pytorch_tanh"):
        raise Unsuited(f"its activation is {activation}")
    if not is_causal(whole_config):
        raise Unsuited("its attention is not causal")
    if is_gemma and config.attn_logit_softcapping:
        raise Unsuited("its attention has a soft cap")
    if getattr(whole_config, "quantization_config", None):
        raise Unsuited("it is already quantised")
    heads = config.num_attention_heads
    head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
    sizes = Sizes(
        config.hidden_size, config.intermediate_size, heads, config.num_key_value_heads, head_size
    )
    sizes.require_fit()
    rope_of = functools.cache(functools.partial(read_rope, config, head_size))
    head = tensors.linear("lm_head", config.vocab_size, sizes.hidden)
    decoder = Decoder(
        name=config.model_type,
        sizes=sizes,
        embedding=tensors.take(EMBEDDING, config.vocab_size, sizes.hidden),
        embedding_scale=sizes.hidden**0.5 if traits.scales_embedding else 1.0,
        layers=[
            _layer(config, index, sizes, tensors, rope_of)
            for index in range(config.num_hidden_layers)
        ],
        final_norm=tensors.vector("model.norm.weight", sizes.hidden) + traits.norm_offset,
        head=head,
        activation="silu" if activation == "silu" else "gelu_tanh",
        epsilon=config.rms_norm_eps,
        attention_scale=(config.query_pre_attn_scalar if is_gemma else head_size) ** -0.5,
        # The class for text and images leaves it out.
        logit_cap=config.final_logit_softcapping if is_gemma and config is whole_config else None,
        context=config.max_position_embeddings,
        stop_ids=as_ids(config.eos_token_id),
        n_predict=getattr(config, "n_predict", None),
    )
    if traits.has_multipliers:
        decoder.attention_scale = config.attention_multiplier
        factors = config.embedding_multiplier, config.residual_multiplier, config.logits_scaling
        decoder.fold_multipliers(*factors)
    tensors.require_all_taken()
    return decoder


def describe_loaded(model: Any) -> Decoder:
    """Describe a model that only transformers can read, such as one in a `.bin` file."""
    architecture_of(model.config.model_type)
    if not type(model).__module__.startswith("transformers."):
        raise Unsuited(f"its class {type(model).__name__} is not one of transformers' own")
    if any("forward" in vars(module) for module in model.modules()):
        raise Unsuited("its layers are wrapped")
    if not all(parameter.is_cpu for parameter in model.parameters()):
        raise Unsuited("its weights are not all on the CPU")
    # This lists a tied head only as the embedding.
    tensors = {name: in_memory(each) for name, each in model.named_parameters()}
    decoder = describe(model.config, text_tensors(model.config, tensors))
    decoder.stop_ids = as_ids(model.generation_config.eos_token_id) + decoder.stop_ids
    return decoder


def read_rope(config: Any, head_size: int, layer_type: str | None = None) -> Rope:
    rope = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
    kind, share = rope.get("rope_type", "default"), rope.get("partial_rotary_factor", 1.0)
    if share != 1.0 and not architecture_of(config.model_type).has_partial_rope:
        raise Unsuited("its RoPE covers only a part of each head")
    # Dynamic RoPE changes only past the context.
    if kind in ("default", "dynamic"):
        return Rope(plain_frequencies(rope["rope_theta"], int(head_size * share)))
    if kind not in ("linear", "llama3", "yarn", "longrope"):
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


def _layer(
    config: Any,
    index: int,
    sizes: Sizes,
    tensors: Tensors,
    rope_of: Callable[[str | None], Rope],
) -> Layer:
    traits = architecture_of(config.model_type)
    prefix, hidden = f"model.layers.{index}.", sizes.hidden
    has_head_norms, has_post_norms = traits.has_head_norms, traits.has_post_norms

    def linear(name: str, outputs: int, inputs: int = hidden) -> Linear:
        return tensors.linear(prefix + name, outputs, inputs)

    def norm(name: str, size: int = hidden) -> np.ndarray:
        return tensors.vector(f"{prefix}{name}.weight", size) + traits.norm_offset

    widths = (sizes.queries, sizes.keys, sizes.keys)
    if traits.joins_projections:
        query, key, value = linear("self_attn.qkv_proj", sum(widths)).split(*widths)
        gate, up = linear("mlp.gate_up_proj", 2 * sizes.inner).split(sizes.inner, sizes.inner)
    else:
        query, key, value = map(linear, (f"self_attn.{each}_proj" for each in "qkv"), widths)
        gate, up = linear("mlp.gate_proj", sizes.inner), linear("mlp.up_proj", sizes.inner)
    if traits.windows == "by layer type":
        layer_type = config.layer_types[index]
    else:
        layer_type = "sliding_attention" if traits.windows == "all" else "full_attention"
    # Despite its name, the list is true for the layers that have RoPE.
    has_rope = not traits.has_layers_without_rope or config.no_rope_layers[index]
    return Layer(
        attention_norm=norm("input_layernorm"),
        query=query,
        key=key,
        value=value,
        query_norm=norm("self_attn.q_norm", sizes.head) if has_head_norms else None,
        key_norm=norm("self_attn.k_norm", sizes.head) if has_head_norms else None,
        rope=rope_of(layer_type if traits.has_local_rope else None) if has_rope else None,
        window=None if layer_type == "full_attention" else config.sliding_window,
        output=linear("self_attn.o_proj", hidden, sizes.queries),
        after_attention_norm=norm("post_attention_layernorm") if has_post_norms else None,
        mlp_norm=norm(
            "pre_feedforward_layernorm" if has_post_norms else "post_attention_layernorm"
        ),
        gate=gate,
        up=up,
        down=linear("mlp.down_proj", hidden, sizes.inner),
        after_mlp_norm=norm("post_feedforward_layernorm") if has_post_norms else None,
    )
