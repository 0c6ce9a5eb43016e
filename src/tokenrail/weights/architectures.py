"""The architectures of the fused kernels, each as a row of traits that both loaders read."""

from collections.abc import Mapping
from typing import Literal, NamedTuple


class Architecture(NamedTuple):
    """How an architecture differs from Llama's."""

    # Its `general.architecture` in a GGUF file.
    gguf_name: str
    # The tensors that it names otherwise than `tensor_names` does, by their roles.
    names: Mapping[str, str] = {}
    gguf_names: Mapping[str, str] = {}
    # The queries, keys and values have one matrix, and so have the gate and `up`.
    joins_projections: bool = False
    # What transformers adds to a norm's stored weights. A GGUF file has it added already.
    norm_offset: int = 0
    # Norms of the attention's and the MLP's outputs.
    has_post_norms: bool = False
    # Embeddings are multiplied by the root of the hidden size.
    scales_embedding: bool = False
    # Granite's factors on the embedding, the attention's scores, the residuals and the logits.
    has_multipliers: bool = False
    # Gemma 4's factor on each layer's output, layers that use an earlier one's KV cache, an
    # embedding for each layer, and heads whose size depends on the layer.
    has_layer_extras: bool = False
    # The MLP's activation, where the config does not name it.
    activation: Literal["silu", "gelu_tanh", "clamped_swiglu"] = "silu"

    # An RMS norm of each query and key head.
    has_head_norms: bool = False
    # The values have a norm with no weights, and the scores are not scaled.
    normalises_values: bool = False
    # Its config has `query_pre_attn_scalar` and a soft cap for the scores.
    has_gemma3_settings: bool = False
    # Each head has a learnt score that takes weight, but has no value.
    has_sinks: bool = False
    # The queries' matrix also gives a gate for each number of the attention's output.
    gates_attention: bool = False
    # Which layers have the config's `sliding_window`.
    windows: Literal["none", "all", "by layer type"] = "none"
    # Where a GGUF file has no pattern, one layer in so many has no window. With 0, all have one.
    gguf_window_period: int | None = None
    # The layers with a window have another RoPE than the rest.
    has_local_rope: bool = False
    has_partial_rope: bool = False
    has_layers_without_rope: bool = False
    # In a GGUF file RoPE pairs a head's neighbouring numbers, where the kernels pair its halves.
    gguf_interleaves_rope: bool = False

    # What its layers without attention have.
    recurrence: Literal["short convolution", "gated delta"] | None = None

    # Whether a mixture of experts takes the MLP's place. Gemma 4's may stand beside it.
    has_experts: bool = False
    # All tokens also go through one more expert, which has a gate of its own.
    has_shared_expert: bool = False
    # Experts are scored by a sigmoid and chosen with a bias, and not by a softmax.
    routes_by_sigmoid: bool = False
    # transformers keeps an expert's matrices transposed, and the gate's and `up`'s rows in turn.
    interleaves_experts: bool = False


_GEMMA_NAMES = {"mlp_norm": "pre_feedforward_layernorm"}
_NORM_AFTER_ATTENTION = {"mlp_norm": "post_attention_norm"}
_QWEN2 = Architecture("qwen2", windows="by layer type")
_QWEN3 = Architecture("qwen3", has_head_norms=True, windows="by layer type")
_QWEN3_5 = Architecture(
    "qwen35",
    gguf_names=_NORM_AFTER_ATTENTION,
    norm_offset=1,
    has_head_norms=True,
    gates_attention=True,
    has_partial_rope=True,
    recurrence="gated delta",
)
_LFM2 = Architecture(
    "lfm2",
    names={
        "final_norm": "model.embedding_norm",
        "mixer_norm": "operator_norm",
        "output": "self_attn.out_proj",
        "query_norm": "self_attn.q_layernorm",
        "key_norm": "self_attn.k_layernorm",
        "mlp_norm": "ffn_norm",
        "gate": "feed_forward.w1",
        "up": "feed_forward.w3",
        "down": "feed_forward.w2",
        "router": "feed_forward.gate",
        "experts": "feed_forward.experts",
    },
    gguf_names={"final_norm": "token_embd_norm"},
    has_head_norms=True,
    gguf_window_period=0,
    recurrence="short convolution",
)
_GEMMA = Architecture(
    "gemma",
    names=_GEMMA_NAMES,
    has_post_norms=True,
    scales_embedding=True,
    activation="gelu_tanh",
    has_head_norms=True,
    windows="by layer type",
    gguf_window_period=6,
    has_local_rope=True,
)

# By `model_type` in transformers.
ARCHITECTURES = {
    "llama": Architecture("llama", gguf_interleaves_rope=True),
    "mistral": Architecture("llama", windows="all", gguf_interleaves_rope=True),
    "mixtral": Architecture("llama", windows="all", gguf_interleaves_rope=True, has_experts=True),
    "qwen2": _QWEN2,
    "qwen2_vl_text": _QWEN2,
    "qwen2_5_vl_text": _QWEN2,
    "qwen3": _QWEN3,
    "qwen3_vl_text": _QWEN3._replace(windows="none"),
    "qwen3_moe": _QWEN3._replace(gguf_name="qwen3moe", windows="all", has_experts=True),
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe_text": _QWEN3_5._replace(
        gguf_name="qwen35moe", has_experts=True, has_shared_expert=True
    ),
    "gemma3_text": _GEMMA._replace(gguf_name="gemma3", norm_offset=1, has_gemma3_settings=True),
    "gemma4_text": _GEMMA._replace(
        gguf_name="gemma4",
        names=_GEMMA_NAMES | {"router": "router.proj", "experts": "experts"},
        has_layer_extras=True,
        normalises_values=True,
    ),
    "gpt_oss": Architecture(
        "gpt-oss",
        names={"router": "mlp.router"},
        gguf_names=_NORM_AFTER_ATTENTION,
        activation="clamped_swiglu",
        has_sinks=True,
        windows="by layer type",
        gguf_window_period=2,
        has_experts=True,
        interleaves_experts=True,
    ),
    "lfm2": _LFM2,
    "lfm2_moe": _LFM2._replace(gguf_name="lfm2moe", has_experts=True, routes_by_sigmoid=True),
    "phi3": Architecture(
        "phi3",
        gguf_names={"gate_and_up": "ffn_up"},
        joins_projections=True,
        windows="all",
        has_partial_rope=True,
    ),
    "granite": Architecture("granite", has_multipliers=True, gguf_interleaves_rope=True),
    "smollm3": Architecture(
        "smollm3", windows="by layer type", has_layers_without_rope=True, gguf_interleaves_rope=True
    ),
}
# A checkpoint for text and images has the same text side.
_WITH_OWN_TEXT_SIDE = {
    name.removesuffix("_text"): row for name, row in ARCHITECTURES.items() if name.endswith("_text")
}
ARCHITECTURES |= _WITH_OWN_TEXT_SIDE
# The vision-language models whose text side is any causal model, as it is.
WITH_ANY_TEXT_SIDE = ("idefics3", "smolvlm", "llava", "mistral3", "lfm2_vl")
WITH_IMAGES = (*WITH_ANY_TEXT_SIDE, *_WITH_OWN_TEXT_SIDE)


def model_type_of(gguf_name: str, has_experts: bool = False) -> str | None:
    """The `model_type` of a GGUF file. Mixtral's files differ from Llama's only by the experts."""
    found = [key for key, each in ARCHITECTURES.items() if each.gguf_name == gguf_name]
    fitting = [key for key in found if ARCHITECTURES[key].has_experts == has_experts]
    return next(iter(fitting or found), None)
