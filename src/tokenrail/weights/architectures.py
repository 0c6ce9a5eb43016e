"""The architectures of the fused kernels, each as a row of traits that both loaders read."""

from typing import Literal, NamedTuple


class Architecture(NamedTuple):
    """How an architecture differs from Llama's."""

    # Its `general.architecture` in a GGUF file.
    gguf_name: str
    # The queries, keys and values have one matrix, and so have the gate and `up`.
    joins_projections: bool = False
    # An RMS norm of each query and key head.
    has_head_norms: bool = False
    # Norms of the attention's and the MLP's outputs.
    has_post_norms: bool = False
    # What transformers adds to a norm's stored weights. A GGUF file has it added already.
    norm_offset: int = 0
    # Embeddings are multiplied by the root of the hidden size.
    scales_embedding: bool = False
    # Its config has `hidden_activation`, `query_pre_attn_scalar` and soft caps.
    has_gemma_settings: bool = False
    # Granite's factors on the embedding, the attention's scores, the residuals and the logits.
    has_multipliers: bool = False
    # Which layers have the config's `sliding_window`.
    windows: Literal["none", "all", "by layer type"] = "none"
    # The layers with a window have another RoPE than the rest.
    has_local_rope: bool = False
    has_partial_rope: bool = False
    has_layers_without_rope: bool = False
    # In a GGUF file RoPE pairs a head's neighbouring numbers, where the kernels pair its halves.
    gguf_interleaves_rope: bool = False


# By `model_type` in transformers.
ARCHITECTURES = {
    "llama": Architecture("llama", gguf_interleaves_rope=True),
    "mistral": Architecture("llama", windows="all", gguf_interleaves_rope=True),
    "qwen2": Architecture("qwen2", windows="by layer type"),
    "qwen3": Architecture("qwen3", has_head_norms=True, windows="by layer type"),
    "gemma3_text": Architecture(
        "gemma3",
        has_head_norms=True,
        has_post_norms=True,
        norm_offset=1,
        scales_embedding=True,
        has_gemma_settings=True,
        windows="by layer type",
        has_local_rope=True,
    ),
    "phi3": Architecture("phi3", joins_projections=True, windows="all", has_partial_rope=True),
    "granite": Architecture("granite", has_multipliers=True, gguf_interleaves_rope=True),
    "smollm3": Architecture(
        "smollm3", windows="by layer type", has_layers_without_rope=True, gguf_interleaves_rope=True
    ),
}
# The checkpoint for text and images has the same text side.
ARCHITECTURES["gemma3"] = ARCHITECTURES["gemma3_text"]


def model_type_of(gguf_name: str) -> str | None:
    return next((key for key, each in ARCHITECTURES.items() if each.gguf_name == gguf_name), None)
